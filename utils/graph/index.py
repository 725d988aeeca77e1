"""Who makes each tensor, and who reads it."""

from collections import defaultdict
from collections.abc import Container, Iterable

from tflite_quantizer.utils.graph.ir import Op, Subgraph, Tensor


class GraphIndex:
    """An index of one or more subgraphs. Ops are listed in the order in which they run."""

    def __init__(self, *graphs: Subgraph) -> None:
        self.producers: dict[Tensor, Op] = {}
        self.users: defaultdict[Tensor, list[Op]] = defaultdict(list)  # Once for each operand.
        self.outputs = {tensor for graph in graphs for tensor in graph.outputs}
        for op in (op for graph in graphs for op in graph.ops):
            for tensor in op.outputs:
                self.producers[tensor] = op
            for tensor in op.operands:
                self.users[tensor].append(op)


def ancestors(graph: Subgraph, wanted: Iterable[Tensor], given: Container[Tensor] = ()) -> list[Op]:
    """The ops that it takes to compute `wanted` from `given` and the inputs, in order."""
    needed, ops = {tensor for tensor in wanted if tensor not in given}, []
    for op in reversed(graph.ops):
        if not needed.isdisjoint(op.outputs):
            ops.append(op)
            needed.update(tensor for tensor in op.operands if tensor not in given)
    return ops[::-1]
