"""Evens out the channels of int8 activations, so that one scale suits them all.

Between two weight ops this is cross-layer equalization, and after a normalization SmoothQuant.
Where a group of tensors borders on wider ops, a MUL beside the conversion does the rest.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace

import numpy as np

from tflite_quantizer.algorithms.activations import gains as choice
from tflite_quantizer.algorithms.activations.observer import Doubles
from tflite_quantizer.ops.table import RELU6, fused_activation, row_of
from tflite_quantizer.passes import channels
from tflite_quantizer.passes.columns import powers_of_two
from tflite_quantizer.passes.editor import Editor
from tflite_quantizer.planning.draft import Draft
from tflite_quantizer.planning.formats import is_conversion
from tflite_quantizer.planning.forms import with_int16
from tflite_quantizer.planning.plan import Plan
from tflite_quantizer.planning.reasons import Reason
from tflite_quantizer.recipe.rule import Form
from tflite_quantizer.utils import text
from tflite_quantizer.utils.graph.ir import Op, Tensor
from tflite_quantizer.utils.grouping import connected

# The factor by which the predicted noise must fall. Gains from few samples fit those samples a
# little by chance, and an added MUL also costs time. Both come from trials on the benchmark models.
MIN_IMPROVEMENT, MIN_IMPROVEMENT_WITH_MUL = 1.4, 2.0
# Ahead of a ReLU6 a channel may grow until its calibrated peak is here, a sixth below the clamp.
RELU6_HEADROOM = 5.0


@dataclass
class _Group:
    """Tensors that must take the same gains, and the ops around them."""

    tensors: list[Tensor]
    # int8 ops that make the tensors. They pass the gains on, or take them into their weights.
    makers: list[Op] = field(default_factory=list)
    # Tensors that wider ops make, with their int8 readers.
    entries: dict[Tensor, list[Op]] = field(default_factory=dict)
    # int8 ops that divide the gains out again in their constants.
    sinks: list[tuple[Op, Tensor]] = field(default_factory=list)
    # Tensors that wider ops read, with those ops. A MUL restores their values.
    exits: dict[Tensor, list[Op]] = field(default_factory=dict)


def balance_channels(draft: Draft, gates: Collection[Tensor] = ()) -> Draft:
    """A product with one of the `gates` gets its gains through that, and not the other factor."""
    balancer = _Balancer(draft, gates)
    for tensors in balancer.linked_tensors():
        if group := balancer.survey(tensors):
            balancer.improve(group)
    draft, count = balancer.editor.done(), text.count(balancer.improved, "activation")
    is_news = balancer.improved and not gates
    return draft.remarked(f"Evened out the channels of {count}.") if is_news else draft


def _wide_edges(plan: Plan) -> tuple[set[Tensor], set[Tensor]]:
    """The inputs and outputs that a float MUL can stand beside, and the inputs for an int16 one."""
    bits: dict[tuple[str, Tensor], int] = {}
    for index in {entry.subgraph for entry in plan.model.entry_points()}:
        graph = plan.model.subgraphs[index]
        for side, tensors in (("INPUT", graph.inputs), ("OUTPUT", graph.outputs)):
            for position, tensor in enumerate(tensors):
                given = plan.interface.get((index, side, position))
                bits[side, tensor] = given.bits if given else 32
    least = 32 if plan.target.has_float else math.inf
    floats = {tensor for (_, tensor), count in bits.items() if count >= least}
    return floats, {
        t for (side, t), count in bits.items() if side == "INPUT" and count > 8
    } - floats


class _Balancer:
    def __init__(self, draft: Draft, gates: Collection[Tensor]) -> None:
        self.editor, self.improved = Editor(draft), 0
        self.editor.gates = gates
        self.guards = draft.generator.guards(is_static=True)
        # An op that is float only for speed passes gains on as it would in int8, and needs no MUL.
        self.narrow = {
            d.op: d
            for d in draft.plan.decisions
            if d.is_int8 or (d.reason is Reason.SLOW_INT8 and row_of(d.op).gain)
        }
        self.carried = {op: self._carried(op) for op in self.narrow}
        self.float_edge, self.wide_inputs = _wide_edges(draft.plan)

    def _carried(self, op: Op) -> list[Tensor] | None:
        """The activations whose gains the op passes on. None if its output cannot have any."""
        indices = channels.carriers(op, self.editor)
        operands = [op.required(index) for index in indices or ()]
        return None if indices is None else [t for t in operands if t not in self.editor.constants]

    def linked_tensors(self) -> list[list[Tensor]]:
        links: dict[Tensor, list[Op]] = {}
        for op in self.narrow:
            for tensor in (*op.operands, *op.outputs):
                if tensor.type == "FLOAT32" and tensor not in self.editor.constants:
                    links.setdefault(tensor, [])
            for tensor in (*carried, *op.outputs) if (carried := self.carried[op]) else ():
                links[tensor].append(op)
        return connected(links.items())

    def _owns_weights(self, op: Op) -> bool:
        return all(w.constant.storage not in self.editor.shared for w in self.narrow[op].weights)

    def _can_undo(self, op: Op, tensor: Tensor) -> bool:
        if op.kind == "MUL":
            return self.carried[op] == []  # Its other factor is a constant.
        return channels.has_columns(self.narrow[op], tensor) and self._owns_weights(op)

    def survey(self, tensors: list[Tensor]) -> _Group | None:
        """Sort the ops around the tensors. None if one can neither pass nor undo the gains."""
        editor, group = self.editor, _Group(tensors)
        for tensor in tensors:
            maker = editor.index.producers.get(tensor)
            users = list(dict.fromkeys(editor.index.users[tensor]))
            carrying = [op for op in users if tensor in (self.carried.get(op) or ())]
            undoing = [
                op
                for op in users
                if op in self.narrow and op not in carrying and self._can_undo(op, tensor)
            ]
            others = [op for op in users if op not in carrying + undoing]
            if any(op.inputs.count(tensor) > 1 for op in carrying) or not tensor.shape:
                return None
            group.sinks += [(op, tensor) for op in undoing]
            if maker not in self.narrow:
                is_wide = maker and not is_conversion(maker) and not row_of(maker).calls
                is_edge = tensor in self.float_edge or tensor in self.wide_inputs
                if not (carrying + undoing and (is_wide or is_edge)):
                    return None
                group.entries[tensor] = [op for op in users if op not in others]
                continue
            if editor.output(maker) is not tensor:  # Another group's gains were folded through it.
                return None
            has_rows = channels.has_rows(self.narrow[maker], allow_relu6=True)
            if not (self._owns_weights(maker) and (has_rows or self.carried[maker] is not None)):
                return None
            if any(op in self.narrow or is_conversion(op) for op in others):
                return None
            if tensor in editor.index.outputs and tensor not in self.float_edge:
                return None
            group.makers.append(maker)
            if others or tensor in editor.index.outputs:
                group.exits[tensor] = others
        return group

    def improve(self, group: _Group) -> None:
        editor = self.editor
        seen = [c for tensor in group.tensors if (c := channels.useful(tensor, editor))]
        if len(seen) < len(group.tensors):
            return
        sinks = [self.narrow[op] for op, _ in group.sinks]
        readers = [r for d in sinks if d.weights and (r := channels.as_reader(d))]
        limits = np.full(len(seen[0].low), np.inf)
        for op in group.makers:
            if fused_activation(op) == RELU6:
                peak = seen[group.tensors.index(op.outputs[0])].high
                limits = np.minimum(limits, np.maximum(RELU6_HEADROOM / np.maximum(peak, 1e-9), 1))
        folded = all(
            channels.fold(t, ops, editor, self.editor.shared) for t, ops in group.entries.items()
        )
        wanted = MIN_IMPROVEMENT if folded and not group.exits else MIN_IMPROVEMENT_WITH_MUL
        has_others = len(readers) < len(sinks) or bool(group.exits)
        if (first := self._by_columns(group, readers)) is None or np.isfinite(limits).any():
            gains = choice.for_activations(seen, readers, has_others, wanted, limits)
        else:
            evened = [replace(reader, rows=reader.rows / first.astype("f4")) for reader in readers]
            scaled = [channels.with_gains(useful, first) for useful in seen]
            rest = choice.for_activations(scaled, evened, has_others, MIN_IMPROVEMENT, limits)
            gains = first if rest is None else first * rest
        if gains is not None:
            for tensor, useful in zip(group.tensors, seen, strict=True):
                editor.observed[tensor] = replace(editor.observed[tensor], channels=useful)
            self._apply(group, gains)
            self.improved += len(group.tensors)

    def _by_columns(self, group: _Group, readers: list[choice.Reader]) -> Doubles | None:
        """For raw inputs of unlike sizes: the sizes of the columns that make up for them. The
        usual gains are bounded, since they rest on the samples alone, and would fall short."""
        is_raw = any(
            self.guards.ops.get(op.identity) in (Reason.RESCALED, Reason.UNLIKE_COLUMNS)
            and tensor in self.guards.tensors
            for op, tensor in group.sinks
        )
        if not (is_raw and readers):
            return None
        rows = readers[0].rows.astype(np.float64)
        return powers_of_two(np.sqrt(np.square(rows).mean(axis=(0, 1))))

    def _form_beside(self, op: Op | None) -> Form | None:
        """The form of a MUL that is added beside a wider op: that op's own."""
        decision = self.editor.decisions.get(op) if op else None
        return decision.form if decision and decision.is_static else None

    def _apply(self, group: _Group, gains: Doubles) -> None:
        editor = self.editor
        new = channels.apply_gains(group.makers, gains, editor)
        for tensor, readers in group.entries.items():
            form = self._form_beside(editor.index.producers.get(tensor))
            if tensor in self.wide_inputs and (narrow := self.narrow[readers[0]].form):
                form = with_int16(narrow)
            new[tensor] = channels.supply(tensor, readers, gains, editor, self.editor.shared, form)
            for op in readers:
                editor.set_operand(op, op.inputs.index(tensor), new[tensor])
        for op, tensor in group.sinks:
            editor.set_operand(op, op.inputs.index(tensor), new[tensor])
            if op.kind == "MUL":
                editor.multiply(op, 1 - op.inputs.index(tensor), 1 / gains)
            else:
                channels.undo_in_columns(self.narrow[op], gains, editor)
        for tensor, readers in group.exits.items():
            form = self._form_beside(readers[0] if readers else None)
            maker = editor.index.producers[tensor]
            channels.add_gains(new[tensor], 1 / gains, tensor, editor, maker, form, after=True)
