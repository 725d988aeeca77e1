"""What the structure of a model keeps from a wildcard rule, whatever its error would seem to be."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from tflite_quantizer.algorithms.activations.observer import Observed
from tflite_quantizer.algorithms.activations.ranges import Range
from tflite_quantizer.planning import exact_values, whole_numbers, wide_values
from tflite_quantizer.planning.flow import Flow, Region
from tflite_quantizer.planning.reasons import Reason
from tflite_quantizer.utils.graph.ir import Model, Tensor

INT16_MAX = 2**15 - 1
# What is left for the weights of a guarded op. With any other reason they stay float.
WEIGHT_MODES = {
    Reason.LOOP_CONDITION: "weight_only",
    Reason.ACCUMULATES: "dynamic",
    Reason.UNREACHED_BRANCH: "dynamic",
    Reason.MAGNIFIED: "weight_only",
    Reason.SPECTRUM: "float16",
    Reason.RESCALED: "weight_only",
}


@dataclass(frozen=True)
class Guards:
    ops: dict[int, Reason] = field(default_factory=dict)  # By `Op.identity`.
    tensors: dict[Tensor, Reason] = field(default_factory=dict)  # Unfit for an 8-bit interface.
    whole: set[Tensor] = field(default_factory=set)  # They lead to outputs of whole numbers,
    partly_whole: set[Tensor] = field(default_factory=set)  # or to outputs that hold some.
    limits: dict[Tensor, Range] = field(default_factory=dict)  # Of those, where they are known.
    # For outputs that join parts: how many times as wide the whole is as the narrowest.
    unevenness: dict[Tensor, float] = field(default_factory=dict)

    def reach(self, tensor: Tensor, extent: Range | None, most: float = INT16_MAX) -> Range:
        """What a grid must span, with the whole numbers up to `most` that no sample showed."""
        (low, high), (least, greatest) = extent or (0, 0), self.limits.get(tensor, (0, 0))
        return min(low, max(least, -most), 0), max(high, min(greatest, most), 0)


def find_guards(model: Model, seen: Mapping[Tensor, Observed], is_static: bool) -> Guards:
    flow, guards = Flow(model), Guards()
    for region, reason in (
        *exact_values.loop_conditions(flow),
        *wide_values.magnified(flow, seen),
        *(_for_static(flow, seen, guards) if is_static else ()),
        *wide_values.unlike_columns(flow, is_static),
    ):
        for op in region.ops:
            guards.ops.setdefault(op.identity, reason)
        for tensor in region.tensors:
            guards.tensors.setdefault(tensor, reason)
    return guards


def _for_static(
    flow: Flow, seen: Mapping[Tensor, Observed], guards: Guards
) -> Iterator[tuple[Region, Reason]]:
    yield from exact_values.ids(flow)
    yield from exact_values.angles(flow)
    whole, some = whole_numbers.find_whole_numbers(flow)
    if outputs := [tensor for tensor in flow.outputs if tensor in some]:
        region = flow.back(outputs, lambda op: some.intersection(op.outputs))
        guards.whole.update(region.tensors & whole)
        guards.partly_whole.update(region.tensors & some)
        guards.limits.update(whole_numbers.find_limits(flow))
        for op in (op for op in region.ops if op.kind == "CAST"):
            # As an int8 op it would wrap around at a class that no sample showed.
            if guards.reach(op.outputs[0], None)[1] > 127:
                yield Region({op}), Reason.BEYOND_INT8
        yield Region(region.ops), Reason.WHOLE_NUMBERS
    yield from exact_values.accumulators(flow)
    if seen:
        guards.unevenness.update(wide_values.joined_outputs(flow, seen))
        yield from exact_values.unreached_branches(flow, seen)
        raw = wide_values.raw_values(flow, seen)
        yield from sorted(raw, key=lambda found: found[1] is not Reason.ERASED)  # The first holds.
