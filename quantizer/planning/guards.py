"""What the structure of a model keeps from a wildcard rule, whatever its error would seem to be."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from tflite_quantizer.algorithms.activations.observer import Observed
from tflite_quantizer.planning import exact_values, wide_values
from tflite_quantizer.planning.flow import Flow, Region
from tflite_quantizer.planning.reasons import Reason
from tflite_quantizer.utils.graph.ir import Model, Tensor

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


def find_guards(model: Model, seen: Mapping[Tensor, Observed], is_static: bool) -> Guards:
    flow, guards = Flow(model), Guards()
    for region, reason in (
        *exact_values.loop_conditions(flow),
        *wide_values.magnified(flow, seen),
        *(_for_static(flow, seen, guards) if is_static else wide_values.unlike_columns(flow)),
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
    whole, some = exact_values.whole_numbers(flow)
    if outputs := [t for entry in flow.model.entry_points() for _, t in entry.outputs if t in some]:
        region = flow.back(outputs, lambda op: some.intersection(op.outputs))
        guards.whole.update(region.tensors & whole)
        guards.partly_whole.update(region.tensors & some)
        yield Region(region.ops), Reason.WHOLE_NUMBERS
    yield from exact_values.accumulators(flow)
    if seen:
        yield from exact_values.unreached_branches(flow, seen)
        yield from wide_values.raw_values(flow, seen)
