"""Finds the tensors that two subgraphs have in common, and the layers that lie between them."""

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass

from tflite_quantizer.algorithms.activations.ranges import Range
from tflite_quantizer.execution.sweep import STATE_TYPES, constant_ops
from tflite_quantizer.ops.macs import macs
from tflite_quantizer.ops.table import row_of
from tflite_quantizer.passes.channels import RESCALED
from tflite_quantizer.planning.bounds import Bounds
from tflite_quantizer.utils.graph.codes import real_range
from tflite_quantizer.utils.graph.index import GraphIndex
from tflite_quantizer.utils.graph.ir import Op, Subgraph, Tensor
from tflite_quantizer.utils.grouping import group_by

CONVERSIONS = ("QUANTIZE", "DEQUANTIZE")


@dataclass(frozen=True, eq=False)
class Segment:
    """The ops of both models that lead to one common tensor from the common tensors before it."""

    tensor: Tensor
    twin: Tensor  # In the quantized model.
    ops: tuple[Op, ...]
    twin_ops: tuple[Op, ...]
    useful: Range  # Its readers cannot tell values beyond these bounds apart.
    input: tuple[Tensor, Range] | None  # An input of the model that it reads, if that gets a range.
    log_offset: float | None  # If it feeds a logarithm or a divisor: what is added to it before.

    @property
    def is_rescaled(self) -> bool:
        return self.twin.name == self.tensor.name + RESCALED

    @property
    def coded(self) -> Tensor:
        """The twin, or the codes that it is made from: a float output keeps the source's name."""
        last = self.twin_ops[-1]
        return last.operands[0] if last.kind == "DEQUANTIZE" else self.twin

    @property
    def op(self) -> Op:
        return main_op(self.ops)

    @property
    def twin_op(self) -> Op:
        alike = [op for op in self.twin_ops if op.kind == self.op.kind]
        # A rotation ahead of a matrix product is a matrix product too.
        return alike[-1] if alike else main_op(self.twin_ops)


def main_op(ops: tuple[Op, ...]) -> Op:
    """The op that a layer is named after: the one that does the most, or else the last."""
    return max(
        ops[::-1], key=lambda o: (macs(o), bool(row_of(o).weights), o.kind not in CONVERSIONS)
    )


def computed(graph: Subgraph) -> dict[Tensor, Op]:
    """The tensors that depend on more than constants, in the order in which they are made."""
    layout, producers = constant_ops(graph), GraphIndex(graph).producers
    return {tensor: op for tensor, op in producers.items() if tensor not in layout}


def find_segments(
    graph: Subgraph, other: Subgraph, ports: Mapping[Tensor, Tensor], bounds: Bounds
) -> list[Segment]:
    """The layers, in the order of `graph`. `ports` pairs the two graphs' inputs and outputs."""
    ours, theirs = computed(graph), computed(other)
    real, other_real = ([t for t in made if _is_real(t)] for made in (ours, theirs))
    if any(tensor.type in STATE_TYPES for tensor in graph.tensors):
        # A stateful graph runs in one piece, so gains cannot be fitted between its stages.
        other_real = [tensor for tensor in other_real if not tensor.name.endswith(RESCALED)]
    twins = _by_name(real, other_real)
    if len(twins) < len(real) / 2:
        twins = _by_order(ours, theirs) or twins
    taken = set(twins.values())
    twins = {a: b for a, b in ports.items() if b in theirs and b not in taken} | twins
    twins = {tensor: twins[tensor] for tensor in real if tensor in twins}
    ops, twin_ops = _ancestry(ours, twins), _ancestry(theirs, set(twins.values()))
    users = GraphIndex(other).users
    readers = GraphIndex(graph).users
    inputs = {a: input_range(ports[a], users) for a in graph.inputs if a in ports}

    def segment(a: Tensor, b: Tensor) -> Segment:
        read = ((t, limits) for op in ops[a] for t in op.operands if (limits := inputs.get(t)))
        return Segment(
            a,
            b,
            ops[a],
            twin_ops[b],
            bounds.needed(a),
            next(read, None),
            _log_offset(a, readers, bounds),
        )

    return [segment(*pair) for pair in twins.items()]


def _log_offset(tensor: Tensor, users: Mapping[Tensor, list[Op]], bounds: Bounds) -> float | None:
    offset = 0.0
    while readers := users[tensor]:
        op, row = readers[0], row_of(readers[0])
        if row.domain and row.domain.is_strict and op.operand(row.domain.operand) is tensor:
            return offset
        terms = [bounds.constants[t].extent()[0] for t in op.operands if t in bounds.constants]
        is_shift = terms and op.kind in ("ADD", "MAXIMUM")
        if readers[1:] or not (is_shift or row.layout or op.kind == "RELU"):
            break
        tensor, offset = op.outputs[0], max([offset, *terms])
    return None


def input_range(tensor: Tensor, users: Mapping[Tensor, list[Op]]) -> Range | None:
    """The range of a quantized input, or of the QUANTIZE op that reads a float one."""
    coded = (op.outputs[0] for op in users[tensor] if op.kind == "QUANTIZE")
    return next(filter(None, map(real_range, (tensor, *coded))), None)


def _is_real(tensor: Tensor) -> bool:
    return tensor.type in ("FLOAT32", "FLOAT16") or real_range(tensor) is not None


def _by_name(ours: list[Tensor], theirs: list[Tensor]) -> dict[Tensor, Tensor]:
    """Repeated and missing names pair up in order, if both sides have equally many."""
    twins: dict[Tensor, Tensor] = {}
    own, others = (group_by(side, lambda t: (t.name, t.size)) for side in (ours, theirs))
    for (name, size), group in own.items():
        candidates = others.get((name, size)) or others.get((name + RESCALED, size), [])
        if len(candidates) == len(group):
            twins |= zip(group, candidates, strict=True)
    return twins


def _by_order(ours: Mapping[Tensor, Op], theirs: Mapping[Tensor, Op]) -> dict[Tensor, Tensor]:
    """Pair tensors by position, for tools that rename everything but keep the ops."""
    a, b = (
        {t: (op.kind, t.size) for t, op in made.items() if op.kind not in CONVERSIONS}
        for made in (ours, theirs)
    )
    is_alike = list(a.values()) == list(b.values()) and not any(RESCALED in t.name for t in b)
    return dict(zip(a, b, strict=True)) if is_alike else {}


def _ancestry(made: Mapping[Tensor, Op], common: Container[Tensor]) -> dict[Tensor, tuple[Op, ...]]:
    """An op belongs to the first layer that needs it. A conversion belongs to all of them."""
    order = {op: at for at, op in enumerate(made.values())}
    claimed: set[Op] = set()

    def walk(op: Op) -> Iterator[Op]:
        unvisited = [op]
        while unvisited:
            yield (op := unvisited.pop())
            for tensor in op.operands:
                if tensor in made and tensor not in common and made[tensor] not in claimed:
                    unvisited.append(made[tensor])
                    if made[tensor].kind not in CONVERSIONS:
                        claimed.add(made[tensor])

    return {
        tensor: tuple(sorted(set(walk(op)), key=order.__getitem__))
        for tensor, op in made.items()
        if tensor in common
    }
