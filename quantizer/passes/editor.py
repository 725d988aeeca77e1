"""The graph editor for passes on the float model. It keeps decisions and statistics in step.

Changed weights are not stored anywhere. They are computed from the file's, tile by tile.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from tflite_quantizer.algorithms.activations.observer import Doubles
from tflite_quantizer.algorithms.grid import Floats
from tflite_quantizer.algorithms.methods.hadamard import rotate
from tflite_quantizer.ops.constants import (
    Constant,
    adjusted,
    find_constants,
    is_layout,
    stored_constant,
)
from tflite_quantizer.ops.table import row_of
from tflite_quantizer.planning.bounds import Bounds
from tflite_quantizer.planning.draft import Draft
from tflite_quantizer.planning.plan import Decision
from tflite_quantizer.planning.reasons import Reason
from tflite_quantizer.planning.weights import Weight, find_weights
from tflite_quantizer.recipe.rule import Form
from tflite_quantizer.utils.graph.edit import GraphEditor
from tflite_quantizer.utils.graph.index import GraphIndex
from tflite_quantizer.utils.graph.ir import Data, Op, Tensor


@dataclass(frozen=True)
class Change:
    """A constant loses `offset`, is multiplied by `factors`, and is rotated along its last axis."""

    offset: Floats | None = None
    factors: tuple[Floats, ...] = ()
    rotation: int = 0

    @property
    def key(self) -> Hashable:
        arrays = (self.offset, *self.factors)
        return (tuple(a is None or (a.shape, a.tobytes()) for a in arrays), self.rotation)

    def apply(self, shape: tuple[int, ...], rows: Floats, first: int) -> Floats:
        values = rows.reshape(-1, *shape[1:])
        if self.offset is not None:
            values = values - self.offset
        for factor in self.factors:
            by_row = factor.ndim == len(shape) and len(factor) > 1
            values = values * (factor[first : first + len(values)] if by_row else factor)
        return (rotate(values, self.rotation) if self.rotation else values).reshape(rows.shape)


class Editor(GraphEditor):
    def __init__(self, draft: Draft) -> None:
        super().__init__(model := draft.plan.model)
        self.draft, self.index = draft, GraphIndex(*model.subgraphs)
        self.decisions = {decision.op: decision for decision in draft.plan.decisions}
        self.observed, self.constants = dict(draft.bounds.seen), find_constants(model)
        self.gates: Container[Tensor] = ()  # Factors through which a product takes its gains.
        self._changes: defaultdict[Op, dict[int, Change]] = defaultdict(dict)
        self._derived: dict[Hashable, Data] = {}

    @cached_property
    def shared(self) -> set[int]:
        """The storage of the weights that no gain may change."""
        decisions = self.draft.plan.decisions
        uses = Counter(weight.constant.storage for d in decisions for weight in d.weights)
        return {storage for storage, count in uses.items() if count > 1} | untouchable(decisions)

    def output(self, op: Op) -> Tensor:
        """As edited so far."""
        return self.current(op).outputs[0]

    def is_static(self, op: Op) -> bool:
        return op in self.decisions and self.decisions[op].is_static

    def multiply(self, op: Op, index: int, factor: Doubles) -> None:
        """Multiply a constant operand by something that broadcasts against it."""
        change = self._changes[op].get(index, Change())
        self._changes[op][index] = replace(change, factors=(*change.factors, factor.astype("f4")))

    def subtract(self, op: Op, index: int, row: Floats) -> None:
        self._changes[op][index] = replace(self._changes[op].get(index, Change()), offset=row)

    def rotate(self, op: Op, index: int, size: int) -> None:
        self._changes[op][index] = replace(self._changes[op].get(index, Change()), rotation=size)

    def add(self, new: Op, beside: Op, form: Form | None = None, after: bool = False) -> Tensor:
        """Insert an op, float unless it has a form. Returns its output."""
        if near := self.decisions.get(beside):
            weights, layout = _own_weights(new) if form else (), row_of(new).weights
            stored = new.operand(layout.bias) if weights and layout and layout.bias else None
            bias = stored_constant(stored) if stored else None
            self.decisions[new] = Decision(
                near.subgraph, new, near.rule, form, weights, bias, scope=near.scope
            )
        return self.insert(new, beside, after)

    def done(self) -> Draft:
        for op in (op for op in self.model.ops() if op in self._changes):
            for index, change in self._changes[op].items():
                self.set_operand(op, index, self._changed(self.current(op).required(index), change))
        if (model := self.finish(is_layout)) is self.model:
            return self.draft
        known, decided = find_constants(model), {d.op.identity: d for d in self.decisions.values()}
        decisions = tuple(
            _refreshed(decided[op.identity], op, known)
            for op in model.ops()
            if op.identity in decided
        )
        plan = replace(self.draft.plan, model=model, decisions=decisions)
        return replace(self.draft, plan=plan, bounds=Bounds(model, self.observed))

    def _changed(self, tensor: Tensor, change: Change) -> Tensor:
        """Equal changes to equal constants share their bytes."""
        constant = self.constants.get(tensor) or Constant(tensor, tensor.shape)
        shape = np.broadcast_shapes(constant.shape, *(factor.shape for factor in change.factors))
        key = (constant.key, shape, change.key)
        if key not in self._derived:
            if len(shape) < 2 or shape != constant.shape:
                values = np.broadcast_to(constant.floats(), shape)
                self._derived[key] = np.array(change.apply(shape, values, 0))
            else:
                self._derived[key] = adjusted(constant, partial(change.apply, shape))
        return Tensor(self.new_name(tensor, "rescaled"), "FLOAT32", shape, self._derived[key])


def untouchable(decisions: Iterable[Decision]) -> set[int]:
    """The storage of weights that gains would take off their grid, or would widen to float32."""
    return {
        weight.constant.storage
        for d in decisions
        for weight in d.weights
        if (d.algorithm and d.algorithm.keeps_values)
        or (d.form and weight.trained_scales(d.form) is not None)
        or (not d.form and weight.constant.origin.type != "FLOAT32")
    }


def _own_weights(op: Op) -> tuple[Weight, ...]:
    """The weights of an added op, which reads its constants with no layout op between."""
    layout = row_of(op).weights
    known = {tensor: constant for tensor in op.operands if (constant := stored_constant(tensor))}
    found = find_weights(op, layout, known) if layout else ()
    return () if isinstance(found, Reason) else found


def _refreshed(decision: Decision, op: Op, known: Mapping[Tensor, Constant]) -> Decision:
    if op is decision.op or not (layout := row_of(op).weights) or not decision.weights:
        return replace(decision, op=op)
    weights = find_weights(op, layout, known)
    bias = op.operand(layout.bias) if layout.bias else None
    assert not isinstance(weights, Reason)
    return replace(decision, op=op, weights=weights, bias=known.get(bias) if bias else None)
