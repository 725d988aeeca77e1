"""Finds the part of the base that each part of a model resembles, wherever it has moved to."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from tflite_quantizer.packs.spans import MIN_SPAN_BYTES, ByteRange
from tflite_quantizer.utils.grouping import group_by
from tflite_quantizer.utils.system.mapping import Bytes, release

# Both trade packing time against the chance of finding the best match. Round figures.
WINDOWS = 4  # Constants are compared at this many places.
# Among constants of one size, only this many to either side are compared, and the one of the same
# name.
NEIGHBOURS = 256


def match_spans(
    data: Bytes, spans: Sequence[ByteRange], base: Bytes, old_spans: Sequence[ByteRange]
) -> dict[ByteRange, int]:
    """How far to shift each span to reach the most similar constant of its size in the base."""
    shifts, old_groups = {}, group_by(old_spans, lambda span: span.size)
    for size, group in group_by(spans, lambda span: span.size).items():
        if not (olds := old_groups.get(size)):
            continue
        samples = np.stack([_sample(old.of(base)) for old in olds])
        named = {old.name: index for index, old in enumerate(olds)}
        for rank, span in enumerate(group):
            rank = min(rank, len(olds) - 1)
            nearby = np.arange(len(olds))[max(rank - NEIGHBOURS, 0) : rank + NEIGHBOURS]
            # The first of equally good candidates wins.
            candidates = np.r_[named.get(span.name, rank), rank, nearby]
            distances = _distances(_sample(span.of(data)), samples[candidates], span.is_lossy)
            shifts[span] = olds[candidates[distances.argmin()]].start - span.start
    return shifts


def cover(
    spans: Sequence[ByteRange], shifts: dict[ByteRange, int], size: int, base_size: int
) -> Iterator[tuple[ByteRange, list[int]]]:
    """The spans and the gaps between them, each with the shifts into the base worth trying.

    A gap has probably moved with the constant before it or with the one after it.
    """
    at, before = 0, 0
    for span in [*spans, ByteRange(size, 0)]:
        shift = shifts.get(span) if span.size else base_size - size
        if span.start > at:
            tried = dict.fromkeys([before, before if shift is None else shift])
            yield ByteRange(at, span.start - at), list(tried)
        if span.size:
            yield span, [] if shift is None else [shift]
        at, before = span.end, before if shift is None else shift


def _sample(data: Bytes) -> Bytes:
    """A few short windows, since each one that is read maps the pages around it."""
    stride = len(data) // WINDOWS // 4 * 4
    sample = data[: WINDOWS * stride].reshape(WINDOWS, -1)[:, : MIN_SPAN_BYTES // WINDOWS].flatten()
    release(data)
    return sample


def _distances(sample: Bytes, samples: Bytes, as_floats: bool) -> NDArray[np.float64]:
    if not as_floats:
        return np.asarray(np.abs((samples - sample).view(np.int8), dtype=np.float64).sum(axis=1))
    with np.errstate(all="ignore"):
        gaps = np.abs(samples.view("<f4") - sample.view("<f4")).sum(axis=1, dtype=np.float64)
    return np.where(np.isnan(gaps), np.inf, gaps)
