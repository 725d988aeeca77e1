"""A sample, as the call of a signature whose inputs wait on disk."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tflite_quantizer.algorithms.activations.observer import MASK_LEVEL, thinned
from tflite_quantizer.data.listing import spread_over
from tflite_quantizer.utils.graph.codes import Array
from tflite_quantizer.utils.graph.ir import Signature
from tflite_quantizer.utils.grouping import group_by
from tflite_quantizer.utils.system.spool import Parked

# A quarter of the samples is held out for the check, within these bounds. A small set spares half.
# The finished model is calibrated on all of them, so more costs only time.
MIN_HELD_OUT, MAX_HELD_OUT = 8, 32


@dataclass(frozen=True, slots=True)
class Size:
    """The values of one input in one sample, without those of a mask."""

    low: float
    high: float
    mean: float
    root_mean_square: float

    @classmethod
    def of(cls, values: Array) -> "Size | None":
        if values.dtype.kind not in "biuf" or not values.size:
            return None
        if (low := float(values.min())) <= MASK_LEVEL and (low < -1e8 or values.max() <= 0):
            return cls.of(values[values > MASK_LEVEL])
        some = thinned(values, 1 << 12)[0].astype(np.float64)
        return cls(low, float(values.max()), float(some.mean()), math.sqrt(some @ some / some.size))

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)


@dataclass(frozen=True, slots=True)
class Call:
    """One sample, with a value for each input of `entry`."""

    entry: Signature
    feeds: tuple[Parked, ...]
    label: Parked | None = None
    sizes: tuple[Size | None, ...] = ()  # Of each input that holds numbers.
    is_held_out: bool = False  # From the calibration of the model that the check scores.
    passage: int | None = None  # The number of the text that it is of. Such calls stay together.
    # In a stream: the inputs that hold outputs of the call before, each with that output's number.
    carried: tuple[tuple[int, int], ...] = ()
    number: int = 0  # Among the samples of its signature, which tells what the call before is.
    # Calls that enter another signature near its end, for fitting the weights that only it has.
    shortcuts: "tuple[Call, ...]" = ()

    @property
    def peak(self) -> float:
        return max((size.peak for size in self.sizes if size), default=0.0)

    @property
    def has_stored_shapes(self) -> bool:
        return all(
            f.shape == t.shape for f, (_, t) in zip(self.feeds, self.entry.inputs, strict=True)
        )

    def load(self) -> list[Array]:
        return [value.load() for value in self.feeds]


def with_held_out(calls: Sequence[Call]) -> list[Call]:
    held_out = set[int]()
    for own in group_by(calls, lambda call: call.entry.key).values():
        count = MIN_HELD_OUT if len(own) >= 2 * MIN_HELD_OUT else len(own) // (2 if own[7:] else 4)
        held_out.update(map(id, spread_over(own, min(max(count, len(own) // 4), MAX_HELD_OUT))))
    return [replace(call, is_held_out=id(call) in held_out) for call in calls]


def first_calls(calls: Sequence[Call], limit: int) -> list[Call]:
    """The first `limit` calls of each signature."""
    counts: Counter[str | None] = Counter()
    kept = []
    for call in calls:
        counts[call.entry.key] += 1
        if counts[call.entry.key] <= limit:
            kept.append(call)
    return kept
