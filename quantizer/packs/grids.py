"""Chooses each weight's step: the formula's, or a finer one where noise would be too high."""

import math
from collections.abc import Sequence
from functools import partial

from tflite_quantizer.algorithms.adaquant import MAX_BITS, Spread, formula_bits, measure_spread
from tflite_quantizer.packs.format import MAX_STEP, MIN_STEP, round_step
from tflite_quantizer.packs.spans import ByteRange
from tflite_quantizer.packs.tiles import Grid
from tflite_quantizer.utils.system.mapping import Bytes
from tflite_quantizer.utils.system.threads import Task, run_tasks

# A weight of the model's typical size clears the noise floor by this much, and smaller ones by
# more, since their precision is cheap. 6 dB cost one bit a value, and most models come to about
# 7 bits (docs/pack.md). How the exact figure was chosen is not recorded.
MARGIN_DB = 8.8
# An update keeps the base's values if they are within this many half steps. Margins shift when
# layers come and go, and unchanged weights should not be sent again. Both are round figures.
MARGIN_SLACK = 1.5
MAX_UNEVENNESS = 256  # Columns that are further apart would need most of a float's bits anyway.
ROUNDING_SLACK = 1 + 1 / 32  # Allows for float32 rounding, in the base and in this pack.


def choose_grids(
    data: Bytes, spans: Sequence[ByteRange], weight: float, noise_floor: float
) -> dict[ByteRange, Grid]:
    """A span that gets no grid is stored without loss."""
    lossy = [span for span in spans if span.is_lossy]
    spreads: dict[ByteRange, Spread] = {}

    def measure(span: ByteRange) -> None:
        spreads[span] = measure_spread(span.of(data).view("<f4"))

    run_tasks([Task(span.size, partial(measure, span)) for span in lossy], "Measuring")
    typical = {
        model: _typical([span.size for span in lossy if span.model == model])
        for model in {span.model for span in lossy}
    }
    grids = {}
    for span, spread in spreads.items():
        margin = max(MARGIN_DB + 10 * (typical[span.model] - math.log10(span.size)), 0)
        if span.unevenness > 1:  # The signal lies under the largest column, which is margin enough.
            margin = max(margin - MARGIN_DB, 0)
        floor = noise_floor + 20 * math.log10(span.unevenness)
        if span.unevenness <= MAX_UNEVENNESS and (grid := _grid(spread, weight, floor, margin)):
            grids[span] = grid
    return grids


def _typical(sizes: Sequence[int]) -> float:
    total = sum(sizes)
    return sum(size / total * math.log10(size) for size in sizes)


def _grid(spread: Spread, weight: float, noise_floor: float, margin: float) -> Grid | None:
    if not math.isfinite(spread.span) or (bits := formula_bits(spread.span, 32, weight)) > MAX_BITS:
        return None
    widest = min(spread.span / (2**bits - 1), spread.floor_step(noise_floor))
    step = min(widest, spread.floor_step(noise_floor + margin))
    if not MIN_STEP <= step <= MAX_STEP:  # For example, all values are equal.
        return None
    return Grid(round_step(step), min(step * MARGIN_SLACK, widest * ROUNDING_SLACK) / 2)
