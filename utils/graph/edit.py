"""The one way to change a model: collect edits, then build the new model at once."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from tflite_quantizer.utils.graph.ir import Model, Op, Signature, Subgraph, Tensor

MAX_STEM = 40  # New names keep this much of the old one, which can be very long.


class GraphEditor:
    """Edits name the ops and tensors of the model as it was given, which never changes."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.edited: dict[Op, Op | None] = {}  # None removes the op.
        self.swapped: dict[Tensor, Tensor] = {}  # Wherever the tensor appears.
        self.edges: dict[Subgraph, tuple[tuple[Tensor, ...], tuple[Tensor, ...]]] = {}
        self._before: defaultdict[Op | Subgraph, list[Op]] = defaultdict(list)
        self._after: defaultdict[Op | Subgraph, list[Op]] = defaultdict(list)
        self._taken = {tensor.name for tensor in model.tensors()}
        self.serial = itertools.count(2)

    def new_name(self, near: Tensor, suffix: str) -> str:
        name = stem = f"{near.name[-MAX_STEM:]}_{suffix}"
        while name in self._taken:
            name = f"{stem}{next(self.serial)}"
        self._taken.add(name)
        return name

    def like(self, tensor: Tensor, suffix: str, **changes: Any) -> Tensor:
        return replace(tensor, name=self.new_name(tensor, suffix), **changes)

    def constant(self, near: Tensor, suffix: str, values: NDArray[Any]) -> Tensor:
        return Tensor(self.new_name(near, suffix), values.dtype.name.upper(), values.shape, values)

    def current(self, op: Op) -> Op:
        """The op with the edits made so far."""
        return self.edited.get(op) or op

    def set_operand(self, op: Op, index: int, tensor: Tensor) -> None:
        self.edited[op] = self.current(op).with_operands({index: tensor})

    def set_output(self, op: Op, tensor: Tensor, **options: Any) -> None:
        old = self.current(op)
        self.edited[op] = replace(old, outputs=(tensor,), options={**old.options, **options})

    def insert(self, new: Op, beside: Op | Subgraph, after: bool = False) -> Tensor:
        """Add an op before or after an op, or after a whole subgraph. Returns its output."""
        (self._after if after else self._before)[beside].append(new)
        return new.outputs[0]

    def finish(self, is_removable: Callable[[Op], object]) -> Model:
        """The new model, without the removable ops that have lost all their readers."""
        old = self.model
        if not (self.edited or self.swapped or self.edges or self._before or self._after):
            return old
        graphs = tuple(self._rebuilt(graph, is_removable) for graph in old.subgraphs)
        signatures = (
            _rebound(s, old.subgraphs[s.subgraph], graphs[s.subgraph]) for s in old.signatures
        )
        return replace(old, subgraphs=graphs, signatures=tuple(signatures))

    def _ops(self, graph: Subgraph) -> Iterator[Op]:
        for op in graph.ops:
            yield from self._before.get(op, ())
            if new := self.edited.get(op, op):
                yield new
            yield from self._after.get(op, ())
        yield from self._after.get(graph, ())

    def _swap(self, tensors: Iterable[Any]) -> tuple[Any, ...]:
        return tuple([self.swapped.get(tensor, tensor) for tensor in tensors])

    def _with_swaps(self, op: Op) -> Op:
        if self.swapped.keys().isdisjoint((*op.inputs, *op.outputs)):
            return op
        return replace(op, inputs=self._swap(op.inputs), outputs=self._swap(op.outputs))

    def _rebuilt(self, graph: Subgraph, is_removable: Callable[[Op], object]) -> Subgraph:
        inputs, outputs = self.edges.get(graph, (graph.inputs, graph.outputs))
        had_readers = {tensor for op in graph.ops for tensor in op.inputs}
        needed: set[Tensor | None] = set(outputs)
        kept = []
        for op in reversed(list(self._ops(graph))):
            is_unread = needed.isdisjoint(op.outputs) and had_readers.issuperset(op.outputs)
            if not (is_unread and is_removable(op)):
                kept.append(op)
                needed.update(op.inputs)
        if self.swapped:
            graph = replace(graph, tensors=self._swap(graph.tensors))
            kept = list(map(self._with_swaps, kept))
        return graph.with_ops(kept[::-1], inputs=self._swap(inputs), outputs=self._swap(outputs))


def _rebound(signature: Signature, old: Subgraph, new: Subgraph) -> Signature:
    inputs = dict(zip(old.inputs, new.inputs, strict=True))
    outputs = dict(zip(old.outputs, new.outputs, strict=True))
    return replace(
        signature,
        inputs=tuple((name, inputs[tensor]) for name, tensor in signature.inputs),
        outputs=tuple((name, outputs[tensor]) for name, tensor in signature.outputs),
    )
