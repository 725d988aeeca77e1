"""Collects the ops of a subgraph that is being rebuilt, and names its new tensors."""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from tflite_quantizer.ops.constants import SAME_VALUES, Constant, find_constants
from tflite_quantizer.utils.graph.ir import Op, Subgraph, Tensor

MAX_STEM = 64  # Converters make names of thousands of characters. New tensors need not.


class Rewriter:
    def __init__(self, graph: Subgraph, taken: set[str]) -> None:
        self.graph = graph
        self.ops: list[Op] = []
        self.made: dict[Hashable, Tensor] = {}  # For tensors that several ops share.
        self._taken = taken
        self._vacant: set[Tensor | None] = set()
        self._serial = itertools.count(2)

    @cached_property
    def constants(self) -> dict[Tensor, Constant]:
        return find_constants(self.graph)

    def vacate(self, replaced: Iterable[Tensor | None]) -> None:
        """Announce the operands that will be replaced. A tensor that loses all of its readers
        passes its name on."""
        readers = Counter(tensor for op in self.graph.ops for tensor in op.inputs)
        readers.update(self.graph.outputs)
        self._vacant = {tensor for tensor, n in Counter(replaced).items() if n == readers[tensor]}

    def successor_name(self, tensor: Tensor, suffix: str) -> str:
        """The tensor's own name if that is free to take, or else a new one."""
        if tensor in self._vacant:
            self._vacant.remove(tensor)
            return tensor.name
        return self.new_name(tensor, suffix)

    def new_name(self, tensor: Tensor, suffix: str) -> str:
        name = stem = f"{tensor.name[-MAX_STEM:]}_{suffix}"
        while name in self._taken:
            name = f"{stem}{next(self._serial)}"
        self._taken.add(name)
        return name

    def indices(self, near: Tensor, suffix: str, values: Sequence[int]) -> Tensor:
        """An int32 constant."""
        return Tensor(self.new_name(near, suffix), "INT32", (len(values),), np.array(values, "<i4"))

    def emit(self, kind: str, inputs: Sequence[Tensor], output: Tensor, **fields: Any) -> Tensor:
        self.ops.append(Op(kind, tuple(inputs), (output,), **fields))
        return output

    def finish(self, **changes: Any) -> Subgraph:
        """The new subgraph, without the layout ops that have lost their readers."""
        had_readers = {tensor for op in self.graph.ops for tensor in op.inputs}
        needed: set[Tensor | None] = set(changes.get("outputs", self.graph.outputs))
        kept = []
        for op in reversed(self.ops):
            removable = op.kind in SAME_VALUES or op.kind == "TRANSPOSE"
            if removable and needed.isdisjoint(op.outputs) and had_readers.issuperset(op.outputs):
                continue
            kept.append(op)
            needed.update(op.inputs)
        return self.graph.with_ops(reversed(kept), **changes)
