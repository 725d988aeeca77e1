"""The graph editor as the transformer uses it: one subgraph, op by op, in running order."""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from tflite_quantizer.ops.constants import find_constants
from tflite_quantizer.utils.graph.edit import GraphEditor
from tflite_quantizer.utils.graph.ir import Model, Op, Subgraph, Tensor


class Emitter(GraphEditor):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.constants = find_constants(model)

    def begin(self, graph: Subgraph, replaced: Iterable[Tensor | None]) -> None:
        """`replaced` lists the operands that will get a successor. A tensor that loses all of its
        readers passes its name on."""
        self.graph, self.serial = graph, itertools.count(2)
        self.place: Op | Subgraph = graph  # Emitted ops go ahead of this op, or at the end.
        self.made: dict[Hashable, Tensor] = {}  # For tensors that several ops share.
        readers = Counter(tensor for op in graph.ops for tensor in op.inputs)
        readers.update(graph.outputs)
        self._vacant = {tensor for tensor, n in Counter(replaced).items() if n == readers[tensor]}

    def successor_name(self, tensor: Tensor, suffix: str) -> str:
        """The tensor's own name if that is free to take, or else a new one."""
        if tensor in self._vacant:
            self._vacant.remove(tensor)
            return tensor.name
        return self.new_name(tensor, suffix)

    def indices(self, near: Tensor, suffix: str, values: Sequence[int]) -> Tensor:
        return self.constant(near, suffix, np.array(values, "<i4"))

    def emit(self, kind: str, inputs: Sequence[Tensor], output: Tensor, **fields: Any) -> Tensor:
        new = Op(kind, tuple(inputs), (output,), **fields)
        return self.insert(new, self.place, after=self.place is self.graph)
