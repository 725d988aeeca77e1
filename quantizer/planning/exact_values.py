"""Finds floats that are no signal, or whose range calibration cannot know.

A signal bears rounding. An id, a count or a loop's clock does not, and is wrong when it is nearly
right.
"""

from collections.abc import Container, Iterator

from tflite_quantizer.ops.macs import macs
from tflite_quantizer.ops.row import Fixed
from tflite_quantizer.ops.table import row_of, selects
from tflite_quantizer.planning.flow import Flow, Region, carries_values, is_layer
from tflite_quantizer.planning.reasons import Reason
from tflite_quantizer.planning.whole_numbers import INDEX_TYPES
from tflite_quantizer.utils.graph.ir import Op, Subgraph, Tensor

Found = Iterator[tuple[Region, Reason]]

ADDING = ("ADD", "SUB", "ADD_N")
# Layers around an unreached branch leave the recipe while they are this share of all
# multiply-accumulates, or too few to matter. Beyond that, only the nearest do. Round figures.
MAX_SHARE, FEW_MACS = 0.2, 10**6


def ids(flow: Flow) -> Found:
    """Floats that are cast to an index or tested for equality, with no layer before them."""

    def raw_floats(op: Op) -> list[Tensor]:
        floats = [tensor for tensor in flow.computed(op) if tensor.type == "FLOAT32"]
        return floats if floats and flow.signals.isdisjoint(floats) else []

    def leading_to(ops: list[Op]) -> Region:
        region = flow.back((tensor for op in ops for tensor in raw_floats(op)), carries_values)
        return Region(region.ops.union(filter(raw_floats, ops)), region.tensors)

    region = leading_to([op for op in flow.ops("CAST") if op.outputs[0].type in INDEX_TYPES])
    yield region, Reason.IDS
    # Features that share a tensor with ids must be cut out before they get a scale.
    mixed = (t for t in region.tensors if t.type == "FLOAT32" and t not in flow.constants)
    yield (
        Region(flow.on(mixed, lambda op: row_of(op).copies and not row_of(op).joins).ops),
        Reason.IDS,
    )
    # A test for equality may only make a mask for padding, so its input may still be an integer.
    yield Region(leading_to(flow.ops("EQUAL", "NOT_EQUAL")).ops), Reason.IDS


def angles(flow: Flow) -> Found:
    """What turns positions into sines. Samples show only the first positions of a long text."""
    for op in flow.ops("SIN", "COS"):
        if flow.signals.isdisjoint(op.operands):
            region = flow.back(op.operands, carries_values)
            if any("INT" in t.type and t.data is None for t in region.tensors):
                yield Region(region.ops), Reason.POSITIONS


def loop_conditions(flow: Flow) -> Found:
    """A loop whose condition is nearly right may never end."""
    graphs = flow.model.subgraphs
    for loop in flow.ops("WHILE"):
        inside = {op for index in loop.callees for op in graphs[index].ops}

        def takes(op: Op, inside: Container[Op] = inside) -> bool:
            is_choice = (row_of(op).scale == "none" and not row_of(op).compares) or selects(op)
            return not is_choice and (op in inside or not is_layer(op))

        yield flow.back(graphs[loop.callees[0]].outputs, takes), Reason.LOOP_CONDITION


def accumulators(flow: Flow) -> Found:
    """A state that small amounts are added to would lose each of them to rounding."""
    variables = [op.outputs[0] for op in flow.ops("READ_VARIABLE")]
    carried = [t for op in flow.ops("WHILE") for t in flow.model.subgraphs[op.callees[1]].inputs]

    def keeps(op: Op) -> bool:
        row, is_scaled = row_of(op), op.kind in ("MUL", "DIV") and len(flow.computed(op)) == 1
        is_in_place = row.copies and not row.joins and op.operands[-1].size == op.outputs[0].size
        return bool(
            op.kind in ADDING
            or is_scaled
            or row.layout
            or is_in_place
            or row.calls
            or row.uses_variable
        )

    def limits(op: Op) -> bool:
        is_weighted = is_layer(op) and op.operand(1) in flow.constants
        return is_weighted or isinstance(row_of(op).scale, Fixed)

    for state in (tensor for tensor in (*variables, *carried) if tensor.type == "FLOAT32"):
        cycle = flow.on([state], keeps).ops & flow.back([state], keeps).ops
        if any(op.kind in ADDING for op in cycle):
            yield Region(cycle), Reason.ACCUMULATES
            # It outgrows the range of the samples, also if it decays slowly, and so does what is
            # computed from it. A loop, in contrast, runs to its end on each sample.
            if state in variables:
                yield flow.on([state], lambda op: True, limits), Reason.ACCUMULATES


def unreached_branches(flow: Flow, seen: Container[Tensor]) -> Found:
    """The inputs that take such a branch are unlike the samples, and so is what it gives."""

    def is_unreached(graph: Subgraph) -> bool:
        made = (*graph.inputs, *(tensor for op in graph.ops for tensor in op.outputs))
        floats = [t for t in made if t.type == "FLOAT32" and t not in flow.constants]
        return bool(floats) and not any(tensor in seen for tensor in floats)

    for op in flow.ops("IF"):
        if sum(is_unreached(flow.model.subgraphs[index]) for index in op.callees) != 1:
            continue
        most = max(MAX_SHARE * sum(map(macs, flow.model.ops())), FEW_MACS)
        condition, data = op.operands[:1], op.operands[1:]
        walks = [(flow.back, condition), (flow.on, op.outputs)]
        # Data that has a say in the condition is unusual too when the condition is.
        deciding, given = (flow.back(ends, carries_values).tensors for ends in (condition, data))
        if any(t.data is None and t not in flow.constants for t in deciding & given):
            walks.append((flow.back, data))
        for walk, starts in walks:
            region = walk(starts, carries_values)
            if sum(map(macs, region.ops)) > most:
                region = walk(starts, carries_values, is_layer)
            yield Region(region.ops | {op}, region.tensors), Reason.UNREACHED_BRANCH
