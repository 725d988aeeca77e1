"""Detections after non-maximum suppression. Their order and number follow the scores, so they are
matched by box and class, and not by position."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tflite_quantizer.execution.findings import INEXACT_DB, Finding, broken, share_db
from tflite_quantizer.utils.decibels import MAX_DB, decibels
from tflite_quantizer.utils.graph.codes import Array

MIN_OVERLAP = 0.5  # Intersection over union, as detection benchmarks have it.
# A detection this near to the cut-off, as a share of the range of scores, may come or go.
MARGIN = 0.15
MAX_ROWS, MAX_WIDTH = 1000, 7  # Rows beyond are not matched. The width: box, score, class, batch.

Sample = Mapping[int, Array]
"""One call's selected outputs, by their number."""


@dataclass(frozen=True)
class Detections:
    """How to read the outputs. Columns count through `columns`, side by side."""

    columns: Mapping[int, int]  # The width of each output that has a row for each detection.
    box: int  # The first of its four columns.
    is_centred: bool  # Centre and size, and not two corners.
    classes: Sequence[int]
    score: int | None
    scores: tuple[float, float]  # The lowest and the highest that were seen.
    count: int | None  # The output that says how many rows are filled.

    def rows(self, sample: Sample) -> Array:
        return _filled(sample, self.columns, self.count)

    def table(self, sample: Sample) -> Array:
        """The rows that hold a box, with corners. Padding may repeat one, which counts once."""
        rows = np.unique(self.rows(sample)[:MAX_ROWS], axis=0)
        first, second = rows[:, self.box : self.box + 2], rows[:, self.box + 2 : self.box + 4]
        if self.is_centred:
            first[:], second[:] = first - second / 2, first + second / 2
        return np.asarray(rows[(second > first).all(axis=1)])

    def is_sure(self, rows: Array, is_full: bool) -> Array:
        if self.score is None or not len(rows):
            return np.ones(len(rows), bool)
        (low, high), own = self.scores, rows[:, self.score]
        return np.asarray(own >= (max(own.min(), low) if is_full else low) + MARGIN * (high - low))

    def overlaps(self, a: Array, b: Array) -> Array:
        """[rows of a, rows of b], and zero where the class differs or the score has halved."""
        x, y = a[:, None, self.box : self.box + 4], b[None, :, self.box : self.box + 4]
        sides = np.minimum(x[..., 2:], y[..., 2:]) - np.maximum(x[..., :2], y[..., :2])
        areas = [(box[..., 2:] - box[..., :2]).prod(axis=-1) for box in (x, y)]
        common = sides.clip(0).prod(axis=-1)
        is_same = (np.abs(a[:, None, self.classes] - b[None, :, self.classes]) < 0.5).all(axis=-1)
        if self.score is not None:
            s, t = a[:, None, self.score], b[None, :, self.score]
            is_same &= 2 * np.minimum(s, t) >= np.maximum(s, t)
        return np.asarray(is_same * common / (sum(areas) - common))


def _filled(sample: Sample, columns: Mapping[int, int], count: int | None) -> Array:
    """Past the count, TFLite_Detection_PostProcess leaves whatever its memory held before."""
    end = None if count is None else int(np.nan_to_num(sample[count]).clip(0, MAX_ROWS).item())
    return np.hstack([sample[at].reshape(-1, n)[:end].astype(float) for at, n in columns.items()])


def find_detections(samples: Sequence[Sample], counter: int | None) -> Detections | None:
    """None if the outputs hold no list of boxes. The output `counter` says how many there are."""
    fullest = max(samples, key=lambda sample: sum(values.size for values in sample.values()))
    lists = [at for at, v in fullest.items() if v.ndim > 1 and 4 <= v.shape[-1] <= MAX_WIDTH]
    if not lists or fullest[lists[0]].dtype.kind != "f":
        return None
    boxes = fullest[lists[0]]
    if (count := math.prod(boxes.shape[:-1])) < 2:
        return None
    aligned = [at for at, v in fullest.items() if count in v.shape and at != lists[0]]
    columns = {at: fullest[at].size // count for at in (lists[0], *aligned)}
    try:
        rows = np.concatenate([_filled(sample, columns, counter) for sample in samples])
    except ValueError:  # Their numbers of rows differ, so they are not one list.
        return None
    rows = rows[np.isfinite(rows).all(axis=1) & rows.any(axis=1)]
    is_whole = (rows == np.rint(rows)).all(axis=0)
    box = int(boxes.shape[-1] == MAX_WIDTH and is_whole[0])  # Behind the number of the image.
    narrow = np.repeat([n == 1 or at == lists[0] for at, n in columns.items()], [*columns.values()])
    others = [at for at in np.flatnonzero(narrow).tolist() if not box <= at < box + 4]
    unit = [at for at in others if not is_whole[at] and np.abs(rows[:, at] - 0.5).max() <= 0.5]
    seen = rows[:, unit[0]][rows[:, unit[0]] > 0] if unit else np.zeros(1)
    is_centred = bool((rows[:, box + 2 : box + 4] < rows[:, box : box + 2]).sum() > len(rows) / 10)
    classes, score = [at for at in others if is_whole[at]], unit[0] if unit else None
    return Detections(columns, box, is_centred, classes, score, (seen.min(), seen.max()), counter)


def judge_detections(
    name: str, layout: Detections, pairs: Iterable[Sequence[Sample]]
) -> tuple[Finding, float]:
    """The finding, and the share of either model's sure detections that the other has too."""
    hits, total, is_exact, matched = 0, 0, True, []
    for expected, actual in pairs:
        want, got = layout.rows(expected), layout.rows(actual)
        if np.isfinite(want).all() > np.isfinite(got).all():
            return broken(name, "detections"), 0.0
        is_exact &= np.array_equal(want, got)
        a, b = layout.table(expected), layout.table(actual)
        first, width = next(iter(layout.columns.items()))
        overlaps, room = layout.overlaps(a, b), expected[first].size // width
        for rows, own in ((a, overlaps), (b, overlaps.T)):
            sure = layout.is_sure(rows, is_full=len(rows) >= room)
            hits += int((own[sure].max(axis=1, initial=0) >= MIN_OVERLAP).sum())
            total += int(sure.sum())
        if overlaps.size:
            found = overlaps.max(axis=1) >= MIN_OVERLAP
            matched.append((a[found], b[overlaps.argmax(axis=1)][found]))
    # Each miss among pairs shows twice, once from either side.
    quality, share = share_db(hits / 2, total / 2), hits / total if total else 1.0
    quality = min(quality, _of_extras(layout, matched), INEXACT_DB)
    detail = f"has {share:.0%} of its detections matched in box and class"
    return Finding(name, "detections", MAX_DB if is_exact else quality, detail), share


def _of_extras(layout: Detections, matched: Sequence[tuple[Array, Array]]) -> float:
    """The worst SQNR, on matched rows, of what comes with each detection, such as key points."""
    if not matched:
        return MAX_DB
    a, b = (np.concatenate(side) for side in zip(*matched, strict=True))
    ends = np.cumsum([*layout.columns.values()]).tolist()
    extras = [np.s_[:, start:end] for start, end in pairwise(ends) if end - start > 1]
    sqnrs = (decibels(np.square(a[e]).sum(), np.square(a[e] - b[e]).sum()) for e in extras)
    return min(sqnrs, default=MAX_DB)
