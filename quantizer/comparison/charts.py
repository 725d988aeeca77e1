"""The geometry of the page's charts. The template draws it, and so escapes every label."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tflite_quantizer.algorithms.activations.observer import bin_edges
from tflite_quantizer.comparison import wording
from tflite_quantizer.comparison.layers import Distribution, Layer
from tflite_quantizer.utils import text
from tflite_quantizer.utils.decibels import MAX_DB

# Margins and widths in pixels, and bar counts. They affect only the look.
LEFT, RIGHT, TOP, BOTTOM = 62, 18, 18, 24
WIDE, HALF = 1080, 520
MAX_BARS = 120
HISTOGRAM_BARS = 64


class Point(NamedTuple):
    """One candidate on a curve of size against error."""

    bytes: int
    error: float
    label: str
    is_chosen: bool = False


@dataclass(frozen=True)
class Mark:
    """A dot, or a bar if it has a width and a height. `style` is its CSS class."""

    x: float
    y: float
    style: str
    title: str = ""
    width: float = 0
    height: float = 0
    label: str = ""
    link: str = ""


@dataclass(frozen=True)
class Axis:
    """Maps values from `low` to `high` on pixels from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float

    def __call__(self, value: float) -> float:
        share = (value - self.low) / (self.high - self.low) if self.high > self.low else 0.5
        return round(self.start + min(max(share, 0), 1) * (self.end - self.start), 1)

    def ticks(self, show: Callable[[float], str], count: int, least: float = 0) -> dict[float, str]:
        """About `count` round values, by pixel."""
        rough = max((self.high - self.low) / count, least, 1e-30)
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next(unit * n for n in (1, 2, 5, 10) if unit * n >= rough)
        numbers = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return {self(n * step): show(n * step) for n in numbers}


@dataclass(frozen=True)
class Chart:
    x: Axis
    y: Axis
    x_ticks: dict[float, str]
    y_ticks: dict[float, str]
    marks: Sequence[Mark]
    line: Sequence[tuple[float, float]] = ()
    rules: dict[float, str] = field(default_factory=dict)  # Upright lines, by pixel.

    @property
    def box(self) -> str:
        return f"0 0 {self.x.end + RIGHT} {self.y.start + BOTTOM}"


def anchor(layer: Layer) -> str:
    return f"op-{layer.subgraph}-{layer.position}"


def _padded(values: Iterable[float], start: float, end: float) -> Axis:
    ordered = sorted(values)
    margin = (ordered[-1] - ordered[0]) * 0.06 or abs(ordered[0]) * 0.1 or 1
    return Axis(ordered[0] - margin, ordered[-1] + margin, start, end)


def _op_ticks(x: Axis, layers: Sequence[Layer]) -> dict[float, str]:
    return x.ticks(lambda at: f"#{wording.place(layers[int(at)])}", 10, least=1)


def _title(layer: Layer) -> str:
    return f"#{wording.place(layer)} {text.shorten(layer.op, 32)} {text.shorten(layer.scope, 60)}"


def depth(layers: Sequence[Layer], worst: Sequence[Layer]) -> Chart | None:
    """Each layer's own and accumulated SQNR. `layers` are in the order in which they run."""
    pairs = [(layer.own_sqnr_db, layer.accumulated_sqnr_db) for layer in layers]
    finite = [value for pair in pairs for value in pair if abs(value) < MAX_DB]
    if not finite:
        return None
    x, y = Axis(-0.5, len(layers) - 0.5, LEFT, WIDE - RIGHT), _padded(finite, 250, TOP)
    ranks = {anchor(layer): str(rank) for rank, layer in enumerate(worst, 1)}
    marks = [
        Mark(
            x(at),
            y(layer.own_sqnr_db),
            "worst" if anchor(layer) in ranks else "own" if len(layers) < 300 else "own small",
            f"{_title(layer)}: {wording.decibels(layer.own_sqnr_db)}",
            label=ranks.get(anchor(layer), ""),
            link=anchor(layer),
        )
        for at, layer in enumerate(layers)
        if layer.cause
    ]
    marks.sort(key=lambda mark: -int(mark.label or len(layers)))  # The worst is drawn on top.
    line = [(x(at), y(total)) for at, (_, total) in enumerate(pairs) if total < MAX_DB]
    return Chart(x, y, _op_ticks(x, layers), y.ticks("{:g} dB".format, 6), marks, line)


def sizes(layers: Sequence[Layer]) -> Chart | None:
    """Each layer's bytes before and after. In a deep model, neighbours share a bar."""
    layers = [layer for layer in layers if layer.float_bytes or layer.bytes]
    if not layers:
        return None
    step = math.ceil(len(layers) / MAX_BARS)
    groups = [layers[at : at + step] for at in range(0, len(layers), step)]
    totals = [(sum(x.float_bytes for x in g), sum(x.bytes for x in g)) for g in groups]
    x = Axis(-0.5, len(groups) - 0.5, LEFT, WIDE - RIGHT)
    y = Axis(0, max(map(max, totals)), 140, TOP)
    width = round(min((x.end - x.start) / len(groups) * 0.8, 48), 1)
    marks = []
    for at, (group, (before, after)) in enumerate(zip(groups, totals, strict=True)):
        more = f" and {len(group) - 1} more" * (len(group) > 1)
        title = f"{_title(group[0])}{more}: {text.size(before)} to {text.size(after)}"
        for style, nbytes in (("before", before), ("after", after)):
            left, height = round(x(at) - width / 2, 1), round(y.start - y(nbytes), 1)
            marks.append(Mark(left, y(nbytes), style, title, width, height, link=anchor(group[0])))
    return Chart(x, y, _op_ticks(x, [g[0] for g in groups]), y.ticks(text.size, 4, 1), marks)


def histogram(values: Distribution) -> Chart:
    """Heights are logarithmic, or the few values that set a range would not show."""
    x = _padded((values.low, values.high, *(values.limits or ())), RIGHT, HALF - RIGHT)
    edges = np.linspace(x.low, x.high, HISTOGRAM_BARS + 1)
    inner, outer = bin_edges(values.histogram.bins)
    low, width = np.minimum(inner, outer), np.maximum(np.abs(outer - inner), 1e-45)
    below = np.clip((edges[:, None] - low) / width, 0, 1) @ values.histogram.counts
    counts = np.diff(below)
    for extreme in (values.low, values.high):  # The histogram is of a sample, which may lack them.
        at = np.searchsorted(edges, extreme) - 1
        counts[at] = max(counts[at], 1)
    heights = np.log1p(np.maximum(counts, 0))
    y = Axis(0, float(heights.max()), 104, TOP)
    bottom, top = values.limits or (-math.inf, math.inf)
    marks = [
        Mark(
            x(left),
            y(height),
            "after" if right >= bottom and left <= top else "clipped",
            width=round((x.end - x.start) / HISTOGRAM_BARS - 1, 1),
            height=round(y.start - y(height), 1),
        )
        for left, right, height in zip(edges[:-1], edges[1:], heights, strict=True)
        if height
    ]
    rules = {x(limit): f"{limit:.4g}" for limit in values.limits or ()}
    return Chart(x, y, x.ticks("{:g}".format, 7), {}, marks, rules=rules)


def curve(given: Iterable[Point]) -> Chart | None:
    points = sorted(p for p in map(Point._make, given) if math.isfinite(p.error))
    if not points:
        return None
    x = _padded((point.bytes for point in points), LEFT, WIDE - RIGHT)
    y = _padded((point.error for point in points), 220, TOP)
    marks = [
        Mark(
            x(point.bytes),
            y(point.error),
            "chosen" if point.is_chosen else "own",
            f"{text.shorten(point.label)}: {text.size(point.bytes)}, {point.error:.4g}",
            label=text.shorten(point.label, 32) if point.is_chosen else "",
        )
        for point in points
    ]
    line = [(mark.x, mark.y) for mark in marks]
    return Chart(x, y, x.ticks(text.size, 8, 1), y.ticks("{:.3g}".format, 5), marks, line)
