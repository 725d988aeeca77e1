"""Follows an output back through the ops that leave its meaning as it is."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from tflite_quantizer.ops.constants import find_constants, integers
from tflite_quantizer.ops.table import fused_activation, row_of, selects
from tflite_quantizer.utils.graph.codes import Array, is_real
from tflite_quantizer.utils.graph.index import GraphIndex
from tflite_quantizer.utils.graph.ir import Model, Op, Tensor

MAX_JOINED, MAX_DEPTH = 1 << 24, 64  # Elements of an output, and ops, that a join is sought in.


@dataclass(frozen=True)
class Origin:
    """What the op behind a tensor makes. "logits" says only that it is a linear layer."""

    yields: Literal["logits", "distribution", "probability"] | None = None
    is_discrete: bool = False
    is_set: bool = False


class Tracer:
    def __init__(self, model: Model) -> None:
        self.index, self.constants = GraphIndex(*model.subgraphs), find_constants(model)
        self.selected: set[Tensor] = set()  # Their rows come in an order that the data decides.
        for op in model.ops():
            if selects(op) or not self.selected.isdisjoint(op.operands):
                self.selected.update(op.outputs)

    def data(self, op: Op) -> list[Tensor]:
        """The operands that hold the op's values and are computed."""
        values = op.inputs[row_of(op).values or slice(1)]
        return [t for t in values if t and t.data is None and t not in self.constants]

    def origin(self, tensor: Tensor) -> Origin:
        """Looks through copies, averages and constant factors."""
        keeps_rows, is_scaled, is_discrete = True, False, not is_real(tensor)
        while op := self.index.producers.get(tensor):
            row, data = row_of(op), self.data(op)
            if row.weights and not row.weights.is_table:
                is_linear = keeps_rows and row.use != "recurrent" and not fused_activation(op)
                return Origin("logits" if is_linear else None)
            if row.yields and not is_scaled:
                return Origin(row.yields)
            if op.kind == "CAST":  # Pixels or audio that were cast to integers are still real.
                is_discrete = not is_real(op.operands[0])
            scales = row.gain in ("all", "any") or op.kind == "DIV"
            is_capped = op.kind == "TANH" and is_scaled
            passes = row.copies or row.layout or row.sums or row.scale == "same" or is_capped
            if len(data) != 1 or fused_activation(op) or selects(op) or not (passes or scales):
                break
            keeps_rows &= row.layout != "permuted" and data[0].shape[-1:] == tensor.shape[-1:]
            tensor, is_scaled = data[0], is_scaled or scales
        if op and op.kind == "LOG_SOFTMAX":
            return Origin("logits" if keeps_rows else None)
        return Origin(None, is_discrete, is_discrete and tensor in self.selected)

    def is_count(self, tensor: Tensor) -> bool:
        """Whether it is the last result of a suppression, which says how many rows it kept."""
        while (op := self.index.producers.get(tensor)) and tensor.size == 1:
            if selects(op):
                return len(op.outputs) > 1 and tensor is op.outputs[-1] and op.outputs[0].size > 1
            if not (row_of(op).layout or op.kind in ("CAST", "QUANTIZE", "DEQUANTIZE")):
                break
            tensor = op.operands[0]
        return False

    def joined(self, tensor: Tensor) -> list[tuple[Tensor, Array]]:
        """The computed tensors that an output joins, and where their rows lie in it. Or none."""
        leaves: list[Tensor] = []
        if not 0 < tensor.size <= MAX_JOINED or -1 in tensor.signature[1:]:
            return []
        try:
            numbers = self._numbered(tensor, leaves, 0) if self._is_join(tensor) else None
        except ValueError:  # The stored shapes do not add up.
            return []
        if numbers is None or numbers.size != tensor.size:
            return []
        places = np.split(np.argsort(numbers, axis=None), np.cumsum([t.size for t in leaves])[:-1])
        return [
            (leaf, own.reshape(-1, *leaf.shape[-1:] or (1,)))
            for leaf, own in zip(leaves, places, strict=True)
            if leaf.size and leaf.data is None and leaf not in self.constants
        ]

    def _before(self, tensor: Tensor) -> Tensor | None:
        """The tensor whose elements this one holds, perhaps rearranged, scaled or shifted."""
        if (op := self.index.producers.get(tensor)) is None or len(data := self.data(op)) != 1:
            return None
        keeps = row_of(op).layout or row_of(op).gain in ("all", "any") or op.kind == "DIV"
        return data[0] if keeps and data[0].size == tensor.size else None

    def _is_join(self, tensor: Tensor) -> bool:
        while earlier := self._before(tensor):
            tensor = earlier
        return tensor in self.index.producers and row_of(self.index.producers[tensor]).joins

    def _numbered(self, tensor: Tensor, leaves: list[Tensor], depth: int) -> Array:
        """For each element its number, counted through the `leaves`, to which this adds."""
        if depth > MAX_DEPTH or not self._is_join(tensor):
            first = sum(leaf.size for leaf in leaves)
            leaves.append(tensor)
            return np.arange(first, first + tensor.size, dtype=np.int32).reshape(tensor.shape)
        op = self.index.producers[tensor]
        if earlier := self._before(tensor):
            numbers = self._numbered(earlier, leaves, depth + 1)
            if row_of(op).layout == "permuted":
                numbers = numbers.transpose(integers(op.operand(1)))
            return numbers.reshape(tensor.shape)
        parts = [self._numbered(operand, leaves, depth + 1) for operand in op.operands]
        join = np.stack if op.kind == "PACK" else np.concatenate
        return np.asarray(join(parts, axis=op.options.get("axis", 0)))
