"""The types of a model's own inputs and outputs."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from tflite_quantizer.planning.bounds import Bounds
from tflite_quantizer.planning.formats import Port
from tflite_quantizer.planning.plan import Decision, Edge
from tflite_quantizer.recipe.matching import Matcher, scope_of
from tflite_quantizer.recipe.rule import ANY_OP, Activations, spelt
from tflite_quantizer.targets.profile import Target
from tflite_quantizer.utils.errors import DataError, RecipeError
from tflite_quantizer.utils.graph.ir import Model, Tensor
from tflite_quantizer.utils.text import quoted

IO_TYPES = {
    "float32": None,
    "int8": Activations(8),
    "uint8": Activations(8, signed=False),
    "int16": Activations(16, symmetric=True),
}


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


def check_interface(interface: Iterable[Tensor | Port], bounds: Bounds) -> None:
    for place in interface:
        tensor = place if isinstance(place, Tensor) else place[0].outputs[place[1]]
        if reason := bounds.range_obstacle(tensor):
            raise DataError(
                f"{quoted(tensor.name)} cannot become an integer input or output: {reason.value}. "
                "Calibrate every signature, or use --io float32"
            )
