"""What calibration found, in a form that can be saved, merged and used again."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tflite_quantizer.algorithms.activations.observer import BINS, MASK_LEVEL, Channels, Observed
from tflite_quantizer.source import Source
from tflite_quantizer.utils.errors import DataError, expect
from tflite_quantizer.utils.graph.ir import Model, Tensor
from tflite_quantizer.utils.system.files import StrPath, as_path, atomic_output

if TYPE_CHECKING:
    from tflite_quantizer.data.calls import Call

FORMAT_KEY, FORMAT_VERSION = "tflq_statistics_version", 1
_SCALARS = ("low", "high", "unmasked_low", "average_low", "average_high")
_PER_CHANNEL = ("low", "high", "total", "squares")
_FLOAT_MAX, _MAX_COUNT = float(np.finfo(np.float32).max), 1 << 50

TensorIndex = tuple[int, int]
"""The index of a subgraph, and of a tensor in it."""


@dataclass(frozen=True, repr=False)
class Statistics:
    """The ranges and histograms of one model's activations. A saved file holds no samples."""

    samples: int
    tensors: Mapping[TensorIndex, Observed]
    _model: Source | str  # Or its SHA-256, which takes a while and is seldom needed.
    calls: Sequence["Call"] = field(default=(), compare=False)
    _without_held_out: "Statistics | None" = field(default=None, compare=False)

    @classmethod
    def of(
        cls,
        source: Source,
        seen: Mapping[Tensor, Observed],
        calls: Sequence["Call"],
        samples: int,
        without_held_out: Mapping[Tensor, Observed] | None = None,
    ) -> "Statistics":
        tensors = {place: seen[t] for place, t in _places(source.model).items() if t in seen}
        rest = cls.of(source, without_held_out, (), samples) if without_held_out else None
        return cls(samples, tensors, source, calls, rest)

    @property
    def without_held_out(self) -> "Statistics":
        """Blind to the calls that are held out for the check, while those are at hand."""
        return self._without_held_out or self

    @property
    def model_sha256(self) -> str:
        return self._model if isinstance(self._model, str) else self._model.sha256

    def bind(self, source: Source) -> dict[Tensor, Observed]:
        """The statistics by tensor, if they are this model's."""
        if self._model is not source and self.model_sha256 != source.sha256:
            raise DataError("the statistics were made for another model; calibrate this one")
        return {t: self.tensors[p] for p, t in _places(source.model).items() if p in self.tensors}

    def calls_for(self, source: Source) -> Sequence["Call"]:
        """The samples behind the statistics, while they are at hand."""
        entries = {entry.key: entry for entry in source.model.entry_points()}
        return [replace(call, entry=entries[call.entry.key]) for call in self.calls]

    def merge(self, *others: "Statistics") -> "Statistics":
        """The statistics of all the samples together."""
        tensors = dict(self.tensors)
        for other in others:
            expect("what is merged", other, Statistics, "Statistics", DataError)
            if other._model is not self._model and other.model_sha256 != self.model_sha256:
                raise DataError("statistics of different models cannot be merged")
            for place, seen in other.tensors.items():
                tensors[place] = tensors[place].merged(seen) if place in tensors else seen
        parts = (self, *others)
        calls = [call for part in parts for call in part.calls]
        rest = None
        if any(part._without_held_out for part in parts):
            rest = self.without_held_out.merge(*(other.without_held_out for other in others))
        return Statistics(sum(part.samples for part in parts), tensors, self._model, calls, rest)

    def save(self, path: StrPath, overwrite: bool = False) -> None:
        """Write a .npz archive, laid out as docs/calibration.md describes."""
        all_seen = list(self.tensors.values())
        channels = [seen.channels for seen in all_seen if seen.channels]
        index = [
            (*place, seen.samples, len(seen.bins), len(c.low) if c else 0, c.count if c else 0)
            for place, seen in self.tensors.items()
            for c in [seen.channels]
        ]
        columns = [np.stack([getattr(c, name) for name in _PER_CHANNEL], 1) for c in channels]
        arrays: dict[str, Any] = {
            FORMAT_KEY: FORMAT_VERSION,
            "model_sha256": np.frombuffer(bytes.fromhex(self.model_sha256), np.uint8),
            "samples": self.samples,
            "index": np.array(index, np.int64).reshape(-1, 6),
            "ranges": np.array([[getattr(seen, name) for name in _SCALARS] for seen in all_seen]),
            "bins": np.concatenate([np.zeros(0, np.uint16), *(seen.bins for seen in all_seen)]),
            "counts": np.concatenate([np.zeros(0, np.int64), *(seen.counts for seen in all_seen)]),
            "channels": np.concatenate([np.zeros((0, 4)), *columns]),
        }
        inputs = self._model.paths if isinstance(self._model, Source) else ()
        with atomic_output(path, overwrite, inputs) as file:
            np.savez_compressed(file, **arrays)

    @classmethod
    def load(cls, path: StrPath) -> "Statistics":
        if statistics := read_saved(as_path(path, "the statistics file", DataError)):
            return statistics
        raise DataError(f"{path} is not a statistics file; `tflq calibrate` writes them")

    def __repr__(self) -> str:
        return f"<Statistics of {len(self.tensors):,} tensors from {self.samples:,} samples>"


def _places(model: Model) -> dict[TensorIndex, Tensor]:
    graphs = enumerate(model.subgraphs)
    return {(g, i): tensor for g, graph in graphs for i, tensor in enumerate(graph.tensors)}


def read_saved(path: Path) -> Statistics | None:
    """None if the file holds other arrays."""
    from tflite_quantizer.data.array_files import open_arrays  # It imports zipfile.

    with open_arrays(path) as stored:
        if not isinstance(stored, dict) or FORMAT_KEY not in stored:
            return None
        if (version := stored[FORMAT_KEY].whole().tolist()) != FORMAT_VERSION:
            raise DataError(f"{path} has format version {version}; upgrade tflite-quantizer")
        arrays = {name: array.whole() for name, array in stored.items()}
    try:
        return _from_arrays(arrays)
    except (LookupError, TypeError, ValueError, OverflowError):
        raise DataError(f"the statistics in {path} are damaged; calibrate again") from None


def _from_arrays(arrays: Mapping[str, Any]) -> Statistics:
    types = {"index": "i8", "ranges": "f8", "bins": "u2", "counts": "i8", "channels": "f8"}
    cast = (arrays[name].astype(dtype, casting="safe") for name, dtype in types.items())
    index, ranges, bins, counts, columns = cast
    columns, bin_total, widths = columns.reshape(-1, 4), index[:, 3].sum(), index[:, 4]
    lengths_fit = (bins.size, counts.size, len(columns)) == (bin_total, bin_total, widths.sum())
    if not lengths_fit or widths.max(initial=0) > len(columns):
        raise ValueError
    weights = np.ones_like(columns)
    weights[:, 2:] = np.repeat(index[:, 5], widths)[:, None]  # The last two are sums.
    if (
        min(index.min(initial=0), counts.min(initial=0)) < 0
        or bins.max(initial=0) >= BINS
        or np.isnan(ranges).any()
        or not (np.abs(columns) <= _FLOAT_MAX * np.maximum(weights, 1)).all()
        or not (np.abs(ranges[np.isfinite(ranges)]) <= _FLOAT_MAX).all()
        or (columns[:, 3] < 0).any()
        or max(index.max(initial=0), counts.max(initial=0)) > _MAX_COUNT
    ):
        raise ValueError
    tensors, bin_at, column_at = {}, 0, 0
    for row, scalars in zip(index.tolist(), ranges.reshape(-1, 5).tolist(), strict=True):
        graph, tensor, samples, bin_count, width, count = row
        own = slice(bin_at, bin_at + bin_count)
        low, high, total, squares = columns[column_at:][:width].T
        tensors[graph, tensor] = Observed(
            max(samples, 1),
            **dict(zip(_SCALARS, scalars, strict=True)),
            bins=bins.reshape(-1)[own],
            counts=counts.reshape(-1)[own],
            channels=Channels(low, high, total, squares, count) if width and count else None,
        )
        bin_at, column_at = own.stop, column_at + width
    digest = arrays["model_sha256"].tobytes().hex()
    return Statistics(int(arrays["samples"].item()), tensors, digest)


def is_named_ranges(data: object) -> bool:
    """Whether this is what litert-quantizer's calibration returns or saves."""
    if not isinstance(data, Mapping):
        return False
    return "model_qsvs" in data or any(
        isinstance(value, Mapping) and {"min", "max"} <= value.keys() for value in data.values()
    )


def from_named_ranges(data: Mapping[str, Any], source: Source) -> Statistics:
    """Ranges by tensor name. They carry no hash of their model, so the names must fit."""
    try:
        samples = int(data.get("metadata", {}).get("num_samples_calibrated", 1))
        ranges = {
            name: (float(np.min(entry["min"])), float(np.max(entry["max"])))
            for name, entry in data.get("model_qsvs", data).items()
            if entry
        }
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError):
        raise DataError("the calibration result must give each tensor a min and a max") from None
    tensors = _places(source.model).values()
    if strangers := ranges.keys() - {tensor.name for tensor in tensors}:
        raise DataError(
            f"the calibration result is for another model: there is no tensor {min(strangers)!r}"
        )
    seen = {}
    for tensor in tensors:
        low, high = ranges.get(tensor.name, (math.nan, math.nan))
        if low <= high and tensor.type == "FLOAT32" and tensor.data is None:
            unmasked = low if low > MASK_LEVEL else -abs(high)
            seen[tensor] = Observed(max(samples, 1), low, high, unmasked, low, high)
    return Statistics.of(source, seen, (), samples)
