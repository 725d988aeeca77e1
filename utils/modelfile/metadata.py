"""Metadata that describes a graph, and so goes stale when the graph changes."""

import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from tflite_quantizer.utils.errors import ModelError
from tflite_quantizer.utils.graph.codes import Array, from_real
from tflite_quantizer.utils.graph.ir import Model, Tensor
from tflite_quantizer.utils.modelfile.flatbuffer import Decoder, Kind, Table, Tables, Vector
from tflite_quantizer.utils.modelfile.schema import U8, U32
from tflite_quantizer.utils.system.mapping import Bytes

OFFLINE_PLAN = "OfflineMemoryAllocation"
# Derived from op versions and tensor sizes. Runtimes work without them.
DROPPED = ("min_runtime_version", OFFLINE_PLAN)
CONTROL_DEPENDENCIES = "model_control_dependencies"
INTERFACE_DESCRIPTION = "TFLITE_METADATA"


def mend_metadata(model: Model, source: Model) -> Model:
    """`model`, which was made from `source`, with metadata that is true again."""
    metadata = []
    for name, data in model.metadata:
        if data is not None and name == CONTROL_DEPENDENCIES:
            data = _renumber(model, data)
        elif data is not None and name == INTERFACE_DESCRIPTION:
            data = _restate_extremes(model, source, data)
        if name not in DROPPED:
            metadata.append((name, data))
    return replace(model, metadata=tuple(metadata))


def _path_to(name: str, **kinds: tuple[int, Kind]) -> Table:
    """A table of which only some slots are of interest."""
    by_slot = {slot: (field, kind) for field, (slot, kind) in kinds.items()}
    return Table(name, dict(by_slot.get(slot, (str(slot), U8)) for slot in range(32)))


_STATS = _path_to("Stats", max=(0, Vector("<f4")), min=(1, Vector("<f4")))
_NORMALIZATION = 1  # Among the types of a process unit's options, of which no other is read.
_OPTIONS = _path_to("NormalizationOptions", mean=(0, Vector("<f4")), std=(1, Vector("<f4")))
_UNITS = Tables(_path_to("ProcessUnit", type=(0, U8), options=(1, _OPTIONS)))

_AUDIO = 4  # Among the types of a tensor's content.
_CONTENT = _path_to("Content", type=(0, U8), audio=(1, _path_to("AudioProperties", rate=(0, U32))))


def _description(**of_tensors: tuple[int, Kind]) -> Table:
    tensors = Tables(_path_to("TensorMetadata", stats=(5, _STATS), **of_tensors))
    subgraphs = Tables(_path_to("SubGraphMetadata", inputs=(2, tensors), outputs=(3, tensors)))
    return _path_to("ModelMetadata", subgraphs=(3, subgraphs))


def _described_inputs(
    model: Model, **fields: tuple[int, Kind]
) -> list[tuple[Tensor, dict[str, Any]]]:
    """The inputs of the main subgraph, if the metadata can be read and is of these."""
    if (data := dict(model.metadata).get(INTERFACE_DESCRIPTION)) is not None:
        with suppress(struct.error, LookupError, ValueError):
            (graph, *_) = Decoder(data).root(_description(**fields))["subgraphs"]
            return list(zip(model.subgraphs[0].inputs, graph["inputs"], strict=True))
    return []


def normalizations(model: Model) -> dict[Tensor, tuple[Array, Array]]:
    """For inputs of pixels, the mean and the deviation: one of each, or one for each channel."""
    found = {}
    for tensor, entry in _described_inputs(model, units=(4, _UNITS)):
        for unit in entry.get("units", ()) if len(tensor.shape) == 4 else ():
            options = unit.get("options", {}) if unit.get("type") == _NORMALIZATION else {}
            mean, deviation = (options.get(key, np.zeros(0)) for key in ("mean", "std"))
            is_whole = mean.size and deviation.size in (1, mean.size)
            if is_whole and np.isfinite([*mean, *deviation]).all() and deviation.min() > 1e-30:
                found[tensor] = mean, deviation
    return found


def sample_rates(model: Model) -> dict[Tensor, int]:
    """For inputs of sound."""
    contents = (
        (t, own.get("content", {})) for t, own in _described_inputs(model, content=(3, _CONTENT))
    )
    return {t: c.get("audio", {}).get("rate", 0) for t, c in contents if c.get("type") == _AUDIO}


def declared_ranges(model: Model) -> dict[Tensor, list[tuple[float, float]]]:
    """For inputs of the main subgraph, the ranges that the metadata gives or implies."""
    found, pixels = {}, normalizations(model)
    for tensor, entry in _described_inputs(model):
        stats = entry.get("stats", {})
        ends = [(stats["min"], stats["max"])] if {"min", "max"} <= stats.keys() else []
        if tensor in pixels:
            mean, deviation = (values.astype(np.float64) for values in pixels[tensor])
            ends.append((-mean / deviation, (255 - mean) / deviation))
        ranges = ((float(a.min()), float(b.max())) for a, b in ends if a.size and b.size)
        found[tensor] = [(low, high) for low, high in ranges if 0 < high - low < np.inf]
    return found


def _restate_extremes(model: Model, source: Model, data: Bytes) -> Bytes:
    """The least and greatest value of an input or output that became an integer, as codes."""
    copy, old, new = data.copy(), source.subgraphs[0], model.subgraphs[0]
    try:
        (described, *_) = Decoder(copy).root(_description())["subgraphs"]
    except (struct.error, LookupError, ValueError):
        return data  # Nothing can read it, so nothing is misled.
    for side in ("inputs", "outputs"):
        tensors = zip(described.get(side, ()), getattr(old, side), getattr(new, side), strict=False)
        for entry, before, after in tensors:
            for end in ("min", "max"):
                if before.type != after.type and end in entry.get("stats", {}):
                    entry["stats"][end][:] = from_real(entry["stats"][end], after)
    return data if np.array_equal(copy, data) else copy


def _renumber(model: Model, data: Bytes) -> Bytes:
    """Varints: a version, a subgraph count, and for each a count and pairs of op positions."""
    numbers = _read_varints(data.tobytes())
    try:
        mended = [next(numbers), subgraph_count := next(numbers)]
        for graph in model.subgraphs[:subgraph_count]:
            # Positions are zigzag-coded, which doubles them.
            moved = {op.position: 2 * now for now, op in enumerate(graph.ops)}
            edges = [(next(numbers) // 2, next(numbers) // 2) for _ in range(next(numbers))]
            kept = [(moved[a], moved[b]) for a, b in edges if a in moved and b in moved]
            mended += [len(kept), *(position for edge in kept for position in edge)]
    except StopIteration:
        raise ModelError(f"the metadata entry {CONTROL_DEPENDENCIES} is damaged") from None
    return np.array([byte for number in mended for byte in _varint(number)], np.uint8)


def _read_varints(data: bytes) -> Iterator[int]:
    number = shift = 0
    for byte in data:
        number |= (byte & 0x7F) << shift
        shift = min(shift + 7, 35)
        if byte < 0x80:
            yield number
            number = shift = 0


def _varint(number: int) -> Iterator[int]:
    while number >= 0x80:
        yield number & 0x7F | 0x80
        number >>= 7
    yield number
