"""Collects edits to a plan's float model, and applies them at once.

Changed weights are not stored anywhere. They are computed from the file's, tile by tile.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tflite_quantizer.algorithms.activations.observer import Doubles
from tflite_quantizer.algorithms.grid import Floats
from tflite_quantizer.algorithms.methods.hadamard import rotate
from tflite_quantizer.ops.constants import Constant, adjusted, find_constants, stored_constant
from tflite_quantizer.ops.table import row_of
from tflite_quantizer.planning.plan import Decision, Plan
from tflite_quantizer.planning.weights import Weight, find_weights
from tflite_quantizer.recipe.rule import Form
from tflite_quantizer.transformer.emitter import Rewriter
from tflite_quantizer.utils.graph.ir import Data, Op, Tensor


@dataclass(frozen=True)
class Change:
    """Of a constant: factors that broadcast against it, then a rotation along its last axis."""

    factors: tuple[Floats, ...] = ()
    rotation: int = 0

    @property
    def key(self) -> Hashable:
        return (tuple((f.shape, f.tobytes()) for f in self.factors), self.rotation)

    def apply(self, shape: tuple[int, ...], rows: Floats, first: int) -> Floats:
        values = rows.reshape(-1, *shape[1:])
        for factor in self.factors:
            by_row = factor.ndim == len(shape) and len(factor) > 1
            values = values * (factor[first : first + len(values)] if by_row else factor)
        return (rotate(values, self.rotation) if self.rotation else values).reshape(rows.shape)


class Editor:
    """Edits name the ops and tensors of the plan as it was given."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        graphs = plan.model.subgraphs
        self.decisions = {decision.op: decision for decision in plan.decisions}
        self.observed = dict(plan.observed)
        self.constants = {t: c for graph in graphs for t, c in find_constants(graph).items()}
        self.producers = {t: op for graph in graphs for t, op in graph.producers().items()}
        self.users = {t: ops for graph in graphs for t, ops in graph.users().items()}
        self.exposed = {tensor for graph in graphs for tensor in graph.outputs}
        self._names = Rewriter(graphs[0], {t.name for graph in graphs for t in graph.tensors})
        self._operands: defaultdict[Op, dict[int, Tensor]] = defaultdict(dict)
        self._changes: defaultdict[Op, dict[int, Change]] = defaultdict(dict)
        self._options: dict[Op, dict[str, Any]] = {}
        self._outputs: dict[Op, Tensor] = {}
        self._before: defaultdict[Op, list[Op]] = defaultdict(list)
        self._after: defaultdict[Op, list[Op]] = defaultdict(list)
        self._removed: set[Op] = set()
        self._added: dict[Op, Decision] = {}
        self._derived: dict[Hashable, Data] = {}

    def like(self, tensor: Tensor, suffix: str, **changes: Any) -> Tensor:
        return replace(tensor, name=self._names.new_name(tensor, suffix), **changes)

    def constant(self, near: Tensor, suffix: str, values: NDArray[Any]) -> Tensor:
        name, kind = self._names.new_name(near, suffix), values.dtype.name.upper()
        return Tensor(name, kind, values.shape, values)

    def operand(self, op: Op, index: int) -> Tensor:
        """As edited so far."""
        return self._operands[op].get(index) or op.required(index)

    def output(self, op: Op) -> Tensor:
        return self._outputs.get(op, op.outputs[0])

    def is_static(self, op: Op) -> bool:
        return op in self.decisions and self.decisions[op].is_static

    def set_operand(self, op: Op, index: int, tensor: Tensor) -> None:
        self._operands[op][index] = tensor

    def set_output(self, op: Op, tensor: Tensor, **options: Any) -> None:
        self._outputs[op], self._options[op] = tensor, {**op.options, **options}

    def multiply(self, op: Op, index: int, factor: Doubles) -> None:
        """Multiply a constant operand by something that broadcasts against it."""
        change = self._changes[op].get(index, Change())
        self._changes[op][index] = replace(change, factors=(*change.factors, factor.astype("f4")))

    def rotate(self, op: Op, index: int, size: int) -> None:
        self._changes[op][index] = replace(self._changes[op].get(index, Change()), rotation=size)

    def insert(
        self, new: Op, beside: Op, form: Form | None = None, after: bool = False, note: str = ""
    ) -> Tensor:
        """Add an op, float unless it has a form. Returns its output."""
        (self._after if after else self._before)[beside].append(new)
        if near := self.decisions.get(beside):
            weights = _own_weights(new) if form else ()
            self._added[new] = Decision(
                near.subgraph, new, near.rule, form, weights, note=note, scope=near.scope
            )
        return new.outputs[0]

    def remove(self, op: Op) -> None:
        self._removed.add(op)

    def finish(self) -> Plan:
        if not (self._operands or self._changes or self._outputs or self._added):
            return self.plan
        graphs, decisions = [], []
        for graph in self.plan.model.subgraphs:
            rewriter = Rewriter(graph, set())
            made = [pair for op in graph.ops for pair in self._ops_for(op)]
            rewriter.ops = [op for op, _ in made]
            graphs.append(rewriter.finish())
            known = find_constants(graphs[-1])
            decisions += [_refreshed(decision, op, known) for op, decision in made if decision]
        model = replace(self.plan.model, subgraphs=tuple(graphs))
        return replace(self.plan, model=model, decisions=tuple(decisions), observed=self.observed)

    def _ops_for(self, op: Op) -> list[tuple[Op, Decision | None]]:
        operands = dict(self._operands.get(op, {}))
        for index, change in self._changes.get(op, {}).items():
            operands[index] = self._changed(self.operand(op, index), change)
        new = op.with_operands(operands) if operands else op
        if op in self._outputs:
            new = replace(
                new, outputs=(self._outputs[op],), options=self._options.get(op, op.options)
            )
        own = [] if op in self._removed else [(new, self.decisions.get(op))]
        before, after = (
            [(o, self._added.get(o)) for o in side.get(op, ())]
            for side in (self._before, self._after)
        )
        return before + own + after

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
        return Tensor(
            self._names.new_name(tensor, "rescaled"), "FLOAT32", shape, self._derived[key]
        )


def _own_weights(op: Op) -> tuple[Weight, ...]:
    """Of an added op, which reads its constants directly."""
    layout = row_of(op).weights
    known = {tensor: constant for tensor in op.operands if (constant := stored_constant(tensor))}
    found = find_weights(op, layout, known) if layout else ()
    return () if isinstance(found, str) else found


def _refreshed(decision: Decision, op: Op, known: Mapping[Tensor, Constant]) -> Decision:
    if op is decision.op or not (layout := row_of(op).weights) or not decision.weights:
        return replace(decision, op=op)
    weights, bias = (
        find_weights(op, layout, known),
        op.operand(layout.bias) if layout.bias else None,
    )
    assert not isinstance(weights, str)
    return replace(decision, op=op, weights=weights, bias=known.get(bias) if bias else None)
