"""The types of a model's own inputs and outputs."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from tflite_quantizer.planning.bounds import INT16_HEADROOM, Bounds
from tflite_quantizer.planning.formats import Formats
from tflite_quantizer.planning.guards import INT16_MAX, Guards
from tflite_quantizer.planning.plan import Decision, Edge, Plan
from tflite_quantizer.planning.reasons import Reason
from tflite_quantizer.recipe.matching import Matcher, scope_of
from tflite_quantizer.recipe.rule import ANY_OP, Activations, spelt
from tflite_quantizer.targets.profile import Target
from tflite_quantizer.utils.errors import DataError, RecipeError
from tflite_quantizer.utils.graph.ir import Model, Op, Port, Tensor
from tflite_quantizer.utils.grouping import group_by
from tflite_quantizer.utils.text import quoted

IO_TYPES = {
    "float32": None,
    "int8": Activations(8),
    "uint8": Activations(8, signed=False),
    "int16": Activations(16, symmetric=True),
}
NEVER_INTEGERS = {
    ("INPUT", Reason.IDS),
    ("OUTPUT", Reason.ACCUMULATES),
    ("OUTPUT", Reason.UNREACHED_BRANCH),
}
WHOLE_HEADROOM = 2  # For class numbers and counts that no sample showed. A round figure.
MIN_LEVELS = 4  # Of each part of an output, such as the scores beside boxes.


def integer_interface(
    model: Model, decisions: Sequence[Decision], matcher: Matcher, target: Target, io: str | None
) -> tuple[dict[Edge, Activations], set[int]]:
    """The inputs and outputs that become integers, and the rules that had a say.

    `io` comes first, then a rule that names INPUT or OUTPUT, then the target's default.
    """
    static = [(d.op, d.form.activations) for d in decisions if d.form and d.form.activations]
    if io and IO_TYPES[io := spelt(io, IO_TYPES, "io type")] and not static:
        raise RecipeError(f"{io} inputs and outputs need a static recipe, such as static_wi8_ai8")
    near = {tensor: given for op, given in static for tensor in (*op.operands, *op.outputs)}
    usual = static[0][1] if static else None
    chosen: dict[Edge, Activations] = {}
    winners = set()
    for index in dict.fromkeys(entry.subgraph for entry in model.entry_points()):
        graph = model.subgraphs[index]
        for side, tensors in (("INPUT", graph.inputs), ("OUTPUT", graph.outputs)):
            matches = matcher.matches(side, scope_of(tensors))
            named = next((m for m in matches if matcher.rules[m].operation != ANY_OP), None)
            for position, tensor in enumerate(tensors):
                given = near.get(tensor, usual) if target.io == "integer" else None
                if io:
                    given = IO_TYPES[io]
                elif named is not None:
                    winners.add(named)
                    given = form.activations if (form := matcher.rules[named].form) else None
                if given and tensor.type == "FLOAT32":
                    method = near.get(tensor, usual or given).method
                    chosen[index, side, position] = replace(given, method=method)
    return chosen, winners


def widened(
    interface: Mapping[Edge, Activations],
    bounds: Bounds,
    guards: Guards,
    target: Target,
    is_chosen: bool,
) -> tuple[dict[Edge, Activations], list[str]]:
    """The interface with more bits where integers would be wrong, and a warning for each change.
    If the user has chosen the types, that is an error instead."""
    result, warnings = dict(interface), []
    for (index, side, position), given in interface.items():
        graph = bounds.model.subgraphs[index]
        tensor = (graph.inputs if side == "INPUT" else graph.outputs)[position]
        io, why = _least_io(tensor, side, given.bits, bounds, guards, is_chosen)
        io = "int16" if io == "float32" and not (target.has_float or is_chosen) else io
        if not why or given.bits >= (wider.bits if (wider := IO_TYPES[io]) else 32):
            continue
        what = f"the {side.lower()} {quoted(tensor.name)}"
        if is_chosen:
            raise RecipeError(
                f"{what} cannot be {given.type.lower()}: {why}. Use --io {io} (io={io!r} in Python)"
            )
        warnings.append(f"{what} is {io}: {why}")
        if wider:
            result[index, side, position] = replace(wider, method=given.method)
        else:
            del result[index, side, position]
    return result, warnings


def _least_io(
    tensor: Tensor, side: str, bits: int, bounds: Bounds, guards: Guards, is_chosen: bool
) -> tuple[str, str | None]:
    """The narrowest type that will do, and why. Where it may go well, the user's choice stands,
    and the check has the last word."""
    reason = guards.tensors.get(tensor)
    is_certain = (side, reason) in NEVER_INTEGERS or (reason is Reason.ERASED and bits == 8)
    if reason and (is_certain or not is_chosen):
        return "float32", reason.value
    if side == "INPUT":
        return "int8", None
    levels, reason = MIN_LEVELS * guards.unevenness.get(tensor, 1), Reason.UNLIKE_PARTS
    if tensor in guards.partly_whole:
        low, high = guards.reach(
            tensor, bounds.extent(tensor), INT16_MAX if is_chosen else math.inf
        )
        needed = (high - low) * (1 if is_chosen or tensor in guards.limits else WHOLE_HEADROOM)
        if not (is_chosen or tensor in guards.whole):  # Steps of 1 are too coarse for the rest.
            needed = max(needed, 256)
        if needed > levels:
            levels, reason = needed, Reason.WHOLE_NUMBERS
    if levels <= 255:
        return "int8", None
    return "int16" if levels <= INT16_MAX else "float32", reason.value


def check_interface(interface: Iterable[Tensor | Port], bounds: Bounds) -> None:
    for place in interface:
        tensor = place if isinstance(place, Tensor) else place[0].outputs[place[1]]
        if reason := bounds.range_obstacle(tensor):
            raise DataError(
                f"{quoted(tensor.name)} cannot become an integer input or output: {reason.value}. "
                "Calibrate every signature, or use --io float32"
            )


def dead_inputs(plan: Plan, formats: Formats | None, bounds: Bounds) -> Iterator[str]:
    """A sentence for each input that never varied, and whose grid holds nothing but that value.
    An input that is joined to others shares their grid, and one of ones is a mask."""
    if formats is None:
        return
    grids = [*formats.made.items()]
    grids += [(op.required(at), f) for (op, at), f in formats.read.items() if isinstance(op, Op)]
    spans = group_by(grids, lambda pair: pair[0])
    for entry in plan.model.entry_points():
        for name, tensor in entry.inputs:
            seen = bounds.seen.get(tensor)
            if (
                not seen
                or seen.low != seen.high
                or seen.low == 1
                or (seen.low and seen.samples < 2)
            ):
                continue
            reach = max(2 * INT16_HEADROOM * abs(seen.low), 1e-5)
            if any(f.span[1] - f.span[0] <= reach * (f.bits / 8) for _, f in spans.get(tensor, ())):
                yield (
                    f"the input {quoted(name)} is {seen.low + 0:g} throughout and does not vary, "
                    "so it gets no scale; give samples from real runs, as `Recorder` takes them"
                )
