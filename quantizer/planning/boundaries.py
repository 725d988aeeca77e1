"""Places where bytes pass unconverted: into and out of called subgraphs, and through variables."""

from collections import defaultdict
from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass

from tflite_quantizer.ops.table import row_of
from tflite_quantizer.planning.plan import Decision
from tflite_quantizer.planning.reasons import Reason
from tflite_quantizer.utils.graph.ir import Model, Op, Port, Tensor


@dataclass(frozen=True)
class Crossing:
    """One value's way into or out of a subgraph. All its ports and tensors need one format."""

    ports: list[tuple[Port, Tensor]]
    tensors: list[Tensor]


def crossings(op: Op, model: Model) -> list[Crossing]:
    """For each operand and result of an op that calls subgraphs."""
    callees = [model.subgraphs[index] for index in op.callees]
    first = int(op.kind == "IF")  # Its first operand is the condition.
    returning = callees[1:] if op.kind == "WHILE" else callees
    into = [
        Crossing([((op, first + i), tensor)], [callee.inputs[i] for callee in callees])
        for i, tensor in enumerate(op.operands[first:])
    ]
    out = [
        Crossing([((callee, i), callee.outputs[i]) for callee in returning], [tensor])
        for i, tensor in enumerate(op.outputs)
    ]
    if op.kind == "WHILE":
        pairs = zip(into, out, strict=True)
        into, out = [Crossing(a.ports + b.ports, a.tensors + b.tensors) for a, b in pairs], []
    return into + out


def variables(model: Model) -> dict[Op, Hashable]:
    """The variable that each op uses, or None where its handle comes from another subgraph."""
    names = {
        op.outputs[0]: (op.options.get("container", ""), op.options.get("shared_name", ""))
        for op in model.ops()
        if op.kind == "VAR_HANDLE"
    }
    return {op: names.get(op.operands[0]) for op in model.ops() if row_of(op).uses_variable}


def agree(model: Model, decisions: Sequence[Decision]) -> list[Decision]:
    """All users of a variable or a subgraph take one width, or else all stay float."""
    of_variable = variables(model)
    anonymous = None in of_variable.values()
    users: defaultdict[Hashable, list[Op | None]] = defaultdict(list)
    for op, name in of_variable.items():
        users[name] += [op, None] if anonymous else [op]
    for op in model.ops():
        for index in op.callees:
            users[index].append(op)
    for entry in model.entry_points():
        users[entry.subgraph].append(None)

    kernels: dict[Op | None, str] = {d.op: d.form.kernel for d in decisions if d.form}
    demoted: set[Op | None] = set()
    while mixed := [ops for ops in users.values() if len(set(map(kernels.get, ops))) > 1]:
        demoted.update(op for ops in mixed for op in ops if kernels.pop(op, None))
    return [d.becomes(None, Reason.SHARED_STATE) if d.op in demoted else d for d in decisions]


def drop_islands(
    model: Model, decisions: Sequence[Decision], free: Container[Op]
) -> list[Decision]:
    """Ops that only move values between float ops would gain nothing but two conversions.
    Those among `free` stay float."""
    static = {d.op: d for d in decisions if d.is_static}
    moving = {
        op
        for op, d in static.items()
        if row_of(op).scale in ("same", "none") and not d.weights and not row_of(op).uses_variable
    }
    floating = {d.op for d in decisions} - static.keys()
    touching: defaultdict[Tensor, list[Op]] = defaultdict(list)
    for op in model.ops():
        for tensor in (*op.operands, *op.outputs):
            if tensor.type == "FLOAT32" and tensor.data is None:
                touching[tensor].append(op)
    dropped: set[Op] = set()
    while moving:
        island, neighbours = [moving.pop()], set()
        for op in island:
            near = {other for t in (*op.operands, *op.outputs) for other in touching.get(t, ())}
            neighbours |= near
            island += near & moving
            moving -= near
        if neighbours.difference(island) <= floating and not neighbours.isdisjoint(floating):
            dropped.update(op for op in island if op in free)
    return [d.becomes(None, Reason.ONLY_MOVES) if d.op in dropped else d for d in decisions]
