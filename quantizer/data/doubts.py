"""Signs that samples are not what the model will meet, so that a check on them would mislead."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tflite_quantizer.data.calls import Call, Size
from tflite_quantizer.utils import text
from tflite_quantizer.utils.graph.ir import Model, Tensor
from tflite_quantizer.utils.grouping import group_by
from tflite_quantizer.utils.modelfile.metadata import declared_ranges

# A sample this much larger than all others takes four of their eight bits. A lone spike may be an
# event that the model looks for, so only its peak must be much further out.
MAX_SCALE_GAP, MAX_PEAK_GAP = 16, 100
MIN_TO_COMPARE, STRAY_SHARE = 4, 0.05  # With fewer samples or more strays, neither side is odd.
# Samples may pass a declared range by a quarter of its width, and must fill a twentieth of it.
# Pixels from 0 to 255 in place of 0 to 1, or the reverse, are far beyond either.
MAX_EXCESS, MIN_FILL = 0.25, 0.05


@dataclass(frozen=True)
class InputRange:
    """What the samples hold for one input. `sizes` goes by a sample's number in its signature."""

    name: str
    tensor: Tensor
    sizes: dict[int, Size]

    @property
    def low(self) -> float:
        return min(size.low for size in self.sizes.values())

    @property
    def high(self) -> float:
        return max(size.high for size in self.sizes.values())

    def describe(self) -> str:
        return f"{text.quoted(self.name)} {self.low:.4g} to {self.high:.4g}"


def input_ranges(model: Model, calls: Sequence[Call]) -> list[InputRange]:
    found = []
    for entry, own in group_by(calls, lambda call: call.entry).items():
        for at, (name, tensor) in enumerate(entry.inputs):
            if sizes := {
                n: size for n, call in enumerate(own) if call.sizes and (size := call.sizes[at])
            }:
                prefix = f"{entry.key}/" * (len(model.signatures) > 1)
                found.append(InputRange(prefix + name, tensor, sizes))
    return found


def doubts(model: Model, calls: Sequence[Call]) -> Iterator[str]:
    """A sentence for each, which names the input or the sample."""
    repeated = [own for own in group_by(calls, lambda call: call.entry).values() if own[1:]]
    if repeated and all(own[0].feeds and _are_alike(own) for own in repeated):
        name = text.quoted(repeated[0][0].entry.inputs[0][0])
        yield f"all {len(repeated[0])} samples for {name} are the same; give samples that vary"
    declared = declared_ranges(model)
    for seen in input_ranges(model, calls):
        if seen.tensor.type == "FLOAT32":
            yield from _contradictions(seen, declared.get(seen.tensor, []))
            yield from _strays(seen)


def _are_alike(calls: Sequence[Call]) -> bool:
    first = calls[0].load()
    return all(
        a.shape == b.shape
        and (np.allclose(a, b, 1e-5, 0) if a.dtype.kind == "f" else (a == b).all())
        for call in calls[1:]
        for a, b in zip(first, call.load(), strict=True)
    )


def _contradictions(seen: InputRange, declared: Sequence[tuple[float, float]]) -> Iterator[str]:
    """Metadata may give two ranges that disagree, and then either will do."""

    def fits(low: float, high: float) -> bool:
        excess, width = max(low - seen.low, seen.high - high), high - low
        return excess <= MAX_EXCESS * width and seen.high - seen.low >= MIN_FILL * width

    if declared and not any(fits(*ends) for ends in declared):
        low, high = declared[-1]
        yield (
            f"the samples for {text.quoted(seen.name)} run from {seen.low:.4g} to {seen.high:.4g}, "
            f"and the model's metadata says {low:.4g} to {high:.4g}; scale them as the app will"
        )


def _strays(seen: InputRange) -> Iterator[str]:
    """The gap must also exceed the spread among the other samples, which may be wide by nature."""
    for measure, most in (("root_mean_square", MAX_SCALE_GAP), ("peak", MAX_PEAK_GAP)):
        sizes = {n: value for n, size in seen.sizes.items() if (value := getattr(size, measure))}
        order = sorted(sizes, key=sizes.__getitem__, reverse=True)
        for count in range(1, math.ceil(STRAY_SHARE * len(order)) + 1):
            if len(order) < MIN_TO_COMPARE:
                break
            stray, rest, small = (
                sizes[order[at]] for at in (count - 1, count, -1 - len(order) // 4)
            )
            if stray / rest > max(most, rest / small):
                numbers = ", ".join(map(str, sorted(order[:count])[:8]))
                which = f"samples {numbers} are" if count > 1 else f"sample {numbers} is"
                yield (
                    f"for the input {text.quoted(seen.name)}, {which} {stray / rest:,.0f} times as "
                    "large as any other sample (counted from 0); rescale or remove what is wrong"
                )
                return
