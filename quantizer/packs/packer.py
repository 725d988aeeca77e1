"""`pack`: a model's bytes to records, a tile at a time."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from numbers import Real
from typing import BinaryIO

import numpy as np

from tflite_quantizer.algorithms.adaquant import DEFAULT_WEIGHT, NOISE_FLOOR_DB, check_options
from tflite_quantizer.packs import format as layout
from tflite_quantizer.packs.format import COPY, TILE_BYTES, Record
from tflite_quantizer.packs.grids import choose_grids
from tflite_quantizer.packs.matching import cover, match_spans
from tflite_quantizer.packs.report import PackReport, TensorError
from tflite_quantizer.packs.spans import ByteRange, find_spans
from tflite_quantizer.packs.tiles import Grid, encode_exact, encode_floats, energy, peak
from tflite_quantizer.source import ModelLike, open_bytes
from tflite_quantizer.utils.decibels import decibels
from tflite_quantizer.utils.errors import expect
from tflite_quantizer.utils.system.files import StrPath, atomic_output
from tflite_quantizer.utils.system.mapping import Bytes, release, sha256, unchanged
from tflite_quantizer.utils.system.progress import Progress
from tflite_quantizer.utils.system.threads import in_order, thread_limit

_Error = tuple[float, float, float]  # Signal energy, noise energy, largest error.


@dataclass(frozen=True, slots=True)
class _Job:
    span: ByteRange
    start: int
    shifts: list[int]
    grid: Grid | None


@dataclass(frozen=True, slots=True)
class _Tile:
    span: ByteRange
    record: Record
    unpacked: Bytes
    error: _Error = (0, 0, 0)


def pack(
    model: ModelLike,
    output: StrPath,
    *,
    base: ModelLike | None = None,
    weight: float = DEFAULT_WEIGHT,
    noise_floor: float = NOISE_FLOOR_DB,
    overwrite: bool = False,
    threads: int | None = None,
) -> PackReport:
    """Write a small download of `model`, which `unpack` turns back into a model.

    `base` is the very file that the device holds: if that came in a pack, the unpacked one.
    Float weights get ADAQUANT's levels for `weight`, and more until their rounding noise is at
    least `noise_floor` dB below them. All else, and all of a quantized model, is kept exactly.
    """
    for name, value in (("weight", weight), ("noise_floor", noise_floor)):
        expect(name, value, Real, "a number")
    check_options(weight, noise_floor)
    path, data = open_bytes(model)
    base_path, old = open_bytes(b"" if base is None else base)
    layout.check_limits(max(data.size, old.size))
    spans = find_spans(data, str(model) if path else "the model")
    old_spans = [] if base is None else find_spans(old, str(base) if base_path else "the base")
    inputs = filter(None, (path, base_path))
    with (
        thread_limit(threads),
        atomic_output(output, overwrite, inputs) as file,
        unchanged(data, old),
    ):
        grids = choose_grids(data, spans, weight, noise_floor)
        parts = cover(spans, match_spans(data, spans, old, old_spans), data.size, old.size)
        jobs = (
            _Job(span, start, shifts, grids.get(span))
            for span, shifts in parts
            for start in range(span.start, span.end, TILE_BYTES)
        )
        return _write(file, in_order(partial(_encode, data, old), jobs), data.size, old)


def _encode(data: Bytes, base: Bytes, job: _Job) -> _Tile:
    tile = data[job.start : min(job.start + TILE_BYTES, job.span.end)]
    starts = (job.start + shift for shift in job.shifts)
    size = len(tile)
    references = [(at, base[at : at + size]) for at in starts if 0 <= at <= base.size - size]
    with np.errstate(all="ignore"):
        if job.grid and (coded := encode_floats(tile, job.grid, references)):
            values = tile.view("<f4")
            noise = values - coded[1].view("<f4")
            result = _Tile(job.span, *coded, (energy(values), energy(noise), peak(noise)))
        else:
            result = _Tile(job.span, encode_exact(tile, job.span.width, references), tile)
    for view in (tile, *(view for _, view in references)):
        release(view)
    return result


def _write(file: BinaryIO, tiles: Iterable[_Tile], size: int, base: Bytes) -> PackReport:
    checksum, model_hash, reused = hashlib.sha256(), hashlib.sha256(), 0
    errors: defaultdict[ByteRange, list[_Error]] = defaultdict(list)

    def records() -> Iterator[Record]:
        nonlocal reused
        with Progress("Packing", size) as progress:
            for tile in tiles:
                model_hash.update(tile.unpacked.data)
                release(tile.unpacked)
                errors[tile.span].append(tile.error)
                reused += tile.record.size * (tile.record.kind == COPY)
                progress.advance(tile.record.size)
                yield tile.record

    def put(content: bytes) -> None:
        checksum.update(content)
        file.write(content)

    base_hash = sha256(base) if base.size else b""
    put(layout.HEADER.pack(layout.MAGIC, layout.VERSION, size, base.size, base_hash))
    for count, record in enumerate(_join_copies(records()), 1):
        layout.check_limits(size, count)
        put(record.to_bytes())
    put(model_hash.digest())
    file.write(checksum.digest())
    return PackReport(file.tell(), size, model_hash.hexdigest(), reused, _worst_first(errors))


def _join_copies(records: Iterable[Record]) -> Iterator[Record]:
    """One record for each unchanged stretch, however many tensors it holds."""
    held = None
    for record in chain(records, [None]):
        both_copy = held and record and held.kind == record.kind == COPY
        if held and record and both_copy and held.base_at + held.size == record.base_at:
            held = replace(held, size=held.size + record.size)
            continue
        if held:
            yield held
        held = record


def _worst_first(errors: dict[ByteRange, list[_Error]]) -> tuple[TensorError, ...]:
    found = []
    for span, tiles in errors.items():
        signal, noise, largest = zip(*tiles, strict=True)
        if max(largest):
            found.append(TensorError(span.name, decibels(sum(signal), sum(noise)), max(largest)))
    return tuple(sorted(found, key=lambda error: error.sqnr_db))
