"""What an output is, which decides how it is judged. The graph and the float values tell."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal

import numpy as np

from tflite_quantizer.algorithms.activations.observer import MASK_LEVEL
from tflite_quantizer.execution.tracing import Origin, Tracer
from tflite_quantizer.utils.graph.codes import Array
from tflite_quantizer.utils.graph.ir import Tensor

Values = Callable[[], Iterable[Array]]
"""The float model's values of an output, for one sample after another."""

# These limits are round figures that part the kinds of output in the benchmark and test models.
# Logits are confident: their softmax holds this share of what a one-hot row would. Rows that spread
# much wider than MAX_LOGIT_SPREAD are coordinates or the like.
MIN_CONFIDENCE, MAX_LOGIT_SPREAD = 0.2, 15.0
MANY_CLASSES = 100  # Such rows, as a vocabulary's, may have offsets that differ widely.
RARE_SHARE = 0.2  # Of the values, up to which those that differ from the rest are events.
MIN_PEAK = 0.2  # A probability that never reaches this has no peaks.
PEAK_DEVIATIONS = 8.0  # Real values this far from their mean are peaks. Noise stays within 6.
UNLIKE = 16.0  # Parts this far apart in size lose half of a shared int8 grid.
APART = 3.0  # Offsets this many spreads apart would pass for 10 dB of signal.
MAX_COLUMNS = 16  # Wider rows are an embedding or a signal, whose small entries matter little.
MIN_ROWS, MIN_VALUES = 8, 4  # To tell columns apart, and to measure one spread.
SURE_MASK = -1e8  # No measurement is this low.
DEAD = 1e-12  # A column this far below the largest is what is left of an unused output.
MIN_SPREAD = 1e-4  # Of the mean. Less may be the float model's own rounding noise.


@dataclass(frozen=True)
class Role:
    kind: Literal["scores", "indices", "regression"] = "regression"
    scores: Literal["logits", "distribution", "probability"] | None = None
    is_set: bool = False  # Indices whose order does not matter.
    background: float = 0.0  # The mean value, or the usual index or class.
    deviation: float = 0.0
    peak_level: float = math.inf  # Values this far from the background are rare events.
    offsets: tuple[float, ...] = ()  # Of each of many columns, if those dwarf how they vary.


@dataclass(frozen=True)
class Part:
    """The elements of an output that are judged together. Without `positions`, all of them."""

    role: Role
    label: str = ""
    positions: Array | None = None  # In one sample's flattened output, as rows.
    size: int = 0  # Of that output.

    def of(self, values: Array) -> Array:
        if self.positions is None or values.size % self.size:
            return values
        picked = values.reshape(-1, self.size)[:, self.positions.ravel()]
        return picked.reshape(-1, self.positions.shape[1])


def find_parts(tensor: Tensor, values: Values, tracer: Tracer, logits: bool | None) -> list[Part]:
    """One part, unless the output joins unlike ones. `logits` overrules the guess about those."""
    leaves = [] if logits else tracer.joined(tensor)
    parts = [
        _part(Part(Role(), leaf.name, positions, tensor.size), tracer.origin(leaf), values, logits)
        for leaf, positions in leaves
    ]
    if len(parts := _merge_alike(parts, values)) > 1:
        return parts
    origin = tracer.origin(leaves[0][0] if leaves else tensor)
    whole = _part(Part(Role()), origin, values, logits)
    if whole.role.kind != "regression" or len(tensor.shape) > 3:
        return [whole]
    return _unlike_columns(values) or [Part(replace(whole.role, offsets=_offsets(values)))]


def _part(part: Part, origin: Origin, values: Values, logits: bool | None) -> Part:
    return replace(part, role=_role(origin, lambda: map(part.of, values()), logits))


def _role(origin: Origin, values: Values, logits: bool | None) -> Role:
    if origin.is_discrete or next(iter(values())).dtype.kind in "SU":
        return _with_rare(Role("indices", is_set=origin.is_set), (v.ravel() for v in values()))
    rows = _some_rows(values)
    if not rows.size:
        return Role()
    is_unit = rows.min() >= 0 and rows.max() <= 1.001
    if origin.yields == "probability" and is_unit and not logits:
        highest = max(float(v.max(initial=0)) for v in values())
        level = min(highest / 2, 0.5) if highest >= MIN_PEAK else math.inf
        is_rare = np.mean([np.mean(v >= level) for v in values() if v.size]) <= RARE_SHARE
        return Role("scores", "probability", peak_level=level if is_rare else math.inf)
    is_distribution = is_unit and np.allclose(rows.sum(-1), 1, 0.01)
    is_logits = origin.yields == "logits" and _is_confident(rows) if logits is None else logits
    if rows.shape[1] > 1 and (is_distribution or is_logits):
        role = Role("scores", "distribution" if is_distribution else "logits")
        choices = (v.argmax(-1).ravel() for v in values() if v.size)
        return role if rows.shape[1] > MANY_CLASSES else _with_rare(role, choices)
    return _regression(values)


def _some_rows(values: Values) -> Array:
    """Up to 16 rows from each of the first samples, without rows that hold NaN."""
    first = [v.reshape(-1, v.shape[-1] if v.ndim else 1) for v in islice(values(), 16) if v.size]
    alike = [v[:: -(-len(v) // 16)] for v in first if v.shape[1] == first[0].shape[1]]
    rows = np.concatenate(alike or [np.zeros((0, 1))]).astype(np.float64)
    return np.asarray(rows[~np.isnan(rows).any(axis=1)])


def _is_confident(rows: Array) -> bool:
    """Whether a linear layer's rows look like logits, and not like a regression's targets."""
    rows = rows[:, (rows > MASK_LEVEL).all(axis=0) & np.isfinite(rows).all(axis=0)]
    if (classes := rows.shape[1]) < 2:
        return False
    spread, columns = float(np.sqrt(rows.var(axis=1).mean())), rows.std(axis=0)
    if classes > MANY_CLASSES:  # A vocabulary's unused tokens may lie far below the rest.
        upper = np.sort(rows, axis=1)[:, classes // 2 :]
        spread = min(spread, float(np.sqrt(np.square(upper - upper[:, :1]).mean())))
    if spread > MAX_LOGIT_SPREAD:
        return False
    if classes <= MAX_COLUMNS and len(rows) >= MIN_ROWS and columns.max() > UNLIKE * columns.min():
        return False
    has_one_winner = len(rows) >= MIN_ROWS and len(set(rows.argmax(axis=1))) == 1
    if classes <= MAX_COLUMNS and has_one_winner and rows.min() > spread:
        return False  # Training leaves logits around zero, and measurements lie above it.
    if classes <= MANY_CLASSES and rows.mean(axis=1).std() > 2 * spread:
        return False
    powers = np.exp(rows - rows.max(axis=1, keepdims=True))
    p = powers / powers.sum(axis=1, keepdims=True)
    entropy = -(p * np.log(p + 1e-300)).sum(axis=1).mean()
    return bool(entropy <= (1 - MIN_CONFIDENCE) * math.log(classes))


def _with_rare(role: Role, choices: Iterable[Array]) -> Role:
    """If nearly all choices are one class, the others are what the model exists to find."""
    counted = [np.unique(chosen, return_counts=True) for chosen in choices]
    if role.is_set or not counted or counted[0][0].dtype.kind in "SU":
        return role
    classes, inverse = np.unique(np.concatenate([c for c, _ in counted]), return_inverse=True)
    counts = np.bincount(inverse, np.concatenate([n for _, n in counted]))
    if not counts.size or counts.max() < (1 - RARE_SHARE) * counts.sum():
        return role
    return replace(role, background=float(classes[counts.argmax()]), peak_level=0.5)


def _regression(values: Values) -> Role:
    moments = []
    for sample in values():
        if not MASK_LEVEL < sample.min(initial=0) <= sample.max(initial=0) < math.inf:
            is_masked = np.mean(sample <= MASK_LEVEL) < 1 and sample.min() <= SURE_MASK
            sample = sample[
                np.isfinite(sample) & (sample > (SURE_MASK if is_masked else -math.inf))
            ]
        if sample.size:
            mean, variance = sample.mean(dtype=np.float64), sample.var(dtype=np.float64)
            moments.append((sample.size, mean, variance, sample.min(), sample.max()))
    if not moments:
        return Role()
    sizes, means, variances, lows, highs = np.array(moments, np.float64).T
    mean = float(np.average(means, weights=sizes))
    deviation = math.sqrt(np.average(variances + (means - mean) ** 2, weights=sizes))
    if sizes.sum() < MIN_VALUES or deviation <= MIN_SPREAD * abs(mean):
        return Role()
    peak = float(max(highs.max() - mean, mean - lows.min()))
    level = peak / 2 if peak > PEAK_DEVIATIONS * deviation else math.inf
    return Role(background=mean, deviation=deviation, peak_level=level)


def _merge_alike(parts: Sequence[Part], values: Values) -> list[Part]:
    """Parts of one kind and size, such as a detector's boxes at each scale, count as one."""
    groups: list[list[Part]] = []
    for part in sorted(parts, key=lambda part: -part.role.deviation):
        group = next((group for group in groups if _are_alike(group[0], part)), None)
        if group is None:
            groups.append(group := [])
        group.append(part)

    def merged(first: Part, *others: Part) -> Part:
        if not others:
            return first
        has_rows = first.role.scores in ("logits", "distribution")
        every = [p.positions for p in (first, *others) if p.positions is not None]
        rows = np.concatenate(every if has_rows else [p.reshape(-1, 1) for p in every])
        origin = Origin(first.role.scores, first.role.kind == "indices")
        return _part(replace(first, positions=rows), origin, values, None)

    return [merged(*group) for group in groups]


def _are_alike(larger: Part, other: Part) -> bool:
    a, b = larger.role, other.role
    if (a.kind, a.scores) != (b.kind, b.scores):
        return False
    if a.scores in ("logits", "distribution"):
        return np.shape(larger.positions)[1:] == np.shape(other.positions)[1:]  # type: ignore[arg-type]
    reach = max(a.deviation, abs(a.background - b.background))
    return a.kind != "regression" or not b.deviation or reach <= UNLIKE / 2 * b.deviation


def _offsets(values: Values) -> tuple[float, ...]:
    rows = _some_rows(values)
    if len(rows) < MIN_ROWS or not (rows > MASK_LEVEL).all() or not np.isfinite(rows).all():
        return ()
    spread, whole = math.sqrt(rows.var(axis=0).mean()), rows.std()
    return tuple(rows.mean(axis=0).tolist()) if MIN_SPREAD * whole < spread < whole / APART else ()


def _unlike_columns(values: Values) -> list[Part]:
    """Each column as a part, if a few targets of unlike sizes or offsets share a layer."""
    rows = _some_rows(values)
    if not 1 < (width := rows.shape[1]) <= MAX_COLUMNS or len(rows) < MIN_ROWS:
        return []
    with np.errstate(invalid="ignore"):
        spreads = rows.std(axis=0)
        is_live = (spreads > 1e-6 * np.abs(rows).max(axis=0)) & (np.mean(rows != 0, axis=0) > 0.5)
        live = np.flatnonzero(is_live & (spreads > DEAD * spreads.max()))
        if len(live) < 2:
            return []
        if not rows[:, live].std() > min(UNLIKE * spreads[live].min(), APART * spreads[live].max()):
            return []
    columns = (Part(Role(), f"column {at}", np.array([[at]]), width) for at in live)
    return [_part(column, Origin(), values, False) for column in columns]
