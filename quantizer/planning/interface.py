"""The types of a model's own inputs and outputs."""

import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from tflite_quantizer.planning.bounds import INT16_HEADROOM, Bounds
from tflite_quantizer.planning.formats import Formats
from tflite_quantizer.planning.guards import INT16_MAX, Guards
from tflite_quantizer.planning.io import IO_TYPES, Io
from tflite_quantizer.planning.plan import Decision, Edge, Plan
from tflite_quantizer.planning.reasons import Reason
from tflite_quantizer.recipe.matching import Matcher, scope_of
from tflite_quantizer.recipe.rule import ANY_OP, Activations
from tflite_quantizer.targets.profile import Target
from tflite_quantizer.utils.errors import DataError, RecipeError
from tflite_quantizer.utils.graph.ir import Model, Op, Port, Tensor
from tflite_quantizer.utils.grouping import group_by
from tflite_quantizer.utils.text import quoted

NEVER_INTEGERS = {
    ("INPUT", Reason.IDS),
    ("OUTPUT", Reason.ACCUMULATES),
    ("OUTPUT", Reason.UNREACHED_BRANCH),
}
WHOLE_HEADROOM = 2  # For class numbers and counts that no sample showed. A round figure.
MIN_LEVELS = 4  # Of each part of an output, such as the scores beside boxes.


def integer_interface(
    model: Model,
    decisions: Sequence[Decision],
    matcher: Matcher,
    target: Target,
    io: Io,
    on_host: Container[Op],
) -> tuple[dict[Edge, Activations], dict[str, set[int]]]:
    """The inputs and outputs that become integers, and for each side the rules that had a say.

    `io` comes first, then a rule that names INPUT or OUTPUT, then the target's default.
    """
    near: dict[Tensor, Activations] = {}
    for d in decisions:
        asked = matcher.rules[d.rule].form if d.rule is not None else None
        if d.form and d.form.activations and asked and asked.activations:
            # An input has the recipe's width, even if the op that reads it got more bits.
            is_widened = d.form.activations.bits > asked.activations.bits
            read = asked.activations if is_widened else d.form.activations
            near.update((tensor, read) for tensor in d.op.operands if tensor not in near)
            near.update((tensor, d.form.activations) for tensor in d.op.outputs)
    usual = next(iter(near.values()), None)
    if io.has_integers and not usual:
        raise RecipeError("integer inputs and outputs need a static recipe, such as static_wi8_ai8")
    hosted = {t for op in model.ops() if op in on_host for t in (*op.operands, *op.outputs)}
    chosen: dict[Edge, Activations] = {}
    winners: dict[str, set[int]] = {side: set() for side in io.types}
    for index in dict.fromkeys(entry.subgraph for entry in model.entry_points()):
        graph = model.subgraphs[index]
        for side, tensors in (("INPUT", graph.inputs), ("OUTPUT", graph.outputs)):
            matches = matcher.matches(side, scope_of(tensors))
            named = next((m for m in matches if matcher.rules[m].operation != ANY_OP), None)
            for position, tensor in enumerate(tensors):
                is_integer = target.io == "integer" and tensor not in hosted
                given = near.get(tensor, usual) if is_integer else None
                if name := io.types[side]:
                    given = IO_TYPES[name]
                elif named is not None:
                    winners[side].add(named)
                    given = form.activations if (form := matcher.rules[named].form) else None
                if why := io.floats.get((index, side, position)):
                    if given and tensor.type == "FLOAT32" and (name or named is not None):
                        what = f"the {side.lower()} {quoted(tensor.name)}"
                        raise RecipeError(f"{what} must stay float32: {why}. Leave out its type")
                elif given and tensor.type == "FLOAT32":
                    method = near.get(tensor, usual or given).method
                    chosen[index, side, position] = replace(given, method=method)
    return chosen, winners


def widened(
    interface: Mapping[Edge, Activations],
    bounds: Bounds,
    guards: Guards,
    target: Target,
    chosen_sides: Container[str],
) -> tuple[dict[Edge, Activations], list[str]]:
    """The interface with more bits where integers would be wrong, and a warning for each change.
    If the user has chosen the types, that is an error instead."""
    result, warnings = dict(interface), []
    for (index, side, position), given in interface.items():
        graph = bounds.model.subgraphs[index]
        tensor = (graph.inputs if side == "INPUT" else graph.outputs)[position]
        is_chosen = side in chosen_sides
        io, why = _least_io(tensor, side, given.bits, bounds, guards, is_chosen)
        if target.fallback.fragile == "a8" and io == "int16":
            io = "float32"
        elif io == "float32" and not (target.has_float or is_chosen):
            io = "int16" if target.fallback.fragile == "a16" else io
        if not why or given.bits >= (wider.bits if (wider := IO_TYPES[io]) else 32):
            continue
        what = f"the {side.lower()} {quoted(tensor.name)}"
        if is_chosen:
            raise RecipeError(
                f"{what} cannot be {given.type.lower()}: {why}. Use {option(side, io)}"
            )
        warnings.append(f"{what} is {io}: {why}")
        if wider:
            result[index, side, position] = replace(wider, method=given.method)
        else:
            del result[index, side, position]
    return result, warnings


def option(side: str, io: str) -> str:
    """How a user asks for this type."""
    flag = side.lower()
    return f"--{flag}-type {io} ({flag}_type={io!r} in Python), or --io {io} for both sides"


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
