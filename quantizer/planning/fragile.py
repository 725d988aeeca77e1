"""Finds the ops that integer activations would ruin, by structure and by measured statistics."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from tflite_quantizer.ops.macs import macs
from tflite_quantizer.ops.table import row_of
from tflite_quantizer.ops.work import added_share, work
from tflite_quantizer.planning.bounds import Bounds
from tflite_quantizer.planning.efforts import Effort
from tflite_quantizer.planning.normalization import activations, members, normalized_input
from tflite_quantizer.planning.plan import Decision, Plan
from tflite_quantizer.planning.reasons import Reason
from tflite_quantizer.planning.speed import fusion_partner, padded_convolution
from tflite_quantizer.planning.sqnr_estimate import SqnrEstimator
from tflite_quantizer.utils.graph.index import GraphIndex
from tflite_quantizer.utils.graph.ir import Op, Tensor
from tflite_quantizer.utils.text import quoted

# Parts of a join that are further apart lose over half of their 8 bits to the shared scale.
MAX_RANGE_RATIO = 16.0
MIN_LEVELS = 4  # A part of a join that is left fewer gets a warning.
MIN_LONG_SOFTMAX = 32  # From this length on, an average weight is at most 8 steps of 1/256.
MAX_CANDIDATES = 200  # For a budget of int16, so that the search stays quick.


def _widths(tensors: Iterable[Tensor], bounds: Bounds) -> dict[Tensor, float]:
    """What a grid would have to span for each of the tensors that vary."""
    extents = ((tensor, bounds.useful(tensor) or (0, 0)) for tensor in tensors)
    return {tensor: max(high, 0) - min(low, 0) for tensor, (low, high) in extents if low < high}


def starved_inputs(plan: Plan, bounds: Bounds) -> Iterator[str]:
    """A warning for each part of an int8 concatenation that the others leave hardly any levels."""
    for decision in (d for d in plan.decisions if row_of(d.op).joins and d.is_int8):
        widths = _widths((t for t in decision.op.operands if t in bounds.seen), bounds)
        for tensor, width in widths.items():
            if 255 * width < MIN_LEVELS * max(widths.values()):
                yield (
                    f"{decision.op.kind} {quoted(decision.scope)} leaves its input "
                    f"{quoted(tensor.name)} fewer than {MIN_LEVELS} levels; give it more bits"
                )


def _holds_state(op: Op) -> bool:
    return row_of(op).calls or row_of(op).uses_variable


class FragileOps:
    """Its methods give reasons by `Op.identity`, so they hold for rewritten models too."""

    def __init__(self, plan: Plan, bounds: Bounds) -> None:
        self.plan, self.bounds, self.index = plan, bounds, GraphIndex(*plan.model.subgraphs)
        self.static = {d.op: d for d in plan.decisions if d.is_static}
        self.estimator = SqnrEstimator(bounds, self.static, self.index.users)
        self.elementwise = [
            d for d in self.static.values() if d.is_int8 and not (macs(d.op) or d.weights)
        ]

    def by_structure(self) -> dict[int, Reason]:
        found: dict[int, Reason] = {}
        for decision in self.static.values():
            for op, reason in self._by_structure(decision):
                if op in self.static:
                    found.setdefault(op.identity, reason)
        return found

    def among_elementwise(self, effort: Effort) -> dict[int, Reason]:
        """The coarse ops without multiply-accumulates."""
        limit = effort.elementwise_limit
        return {
            d.op.identity: Reason.COARSE
            for d in (self.elementwise if limit > -math.inf else ())
            # A state's errors pile up over time, which no estimate shows.
            if (limit == math.inf if _holds_state(d.op) else self._of_elementwise(d) < limit)
        }

    def _of_elementwise(self, decision: Decision) -> float:
        is_exact = row_of(decision.op).scale in ("same", "none") or _holds_state(decision.op)
        return math.inf if is_exact else self.estimator.of_elementwise(decision)

    def within_budget(self, effort: Effort, plain: "FragileOps") -> dict[int, Reason]:
        """The ops whose int16 buys most for its time. `plain` is for the model as it was."""
        sqnr = {d.op: self._of_elementwise(d) for d in self.elementwise}
        sqnr |= {
            op: self.estimator.of_product(d)
            for op, d in self.static.items()
            if macs(op) and d.is_int8
        }
        ops = {op.identity: op for op, decision in plain.static.items() if decision.is_int8}
        depths = {identity: at / len(ops) for at, identity in enumerate(ops)}
        ranks = {
            ops[op.identity]: db
            + effort.cost_weight * math.log10(work(op) + 1)
            + effort.depth_weight * depths[op.identity]
            for op, db in sqnr.items()
            if db < effort.elementwise_limit and op.identity in ops
        }
        wide: set[Op] = set()
        for op in sorted(ranks, key=ranks.__getitem__)[:MAX_CANDIDATES]:
            # A tensor has 16 bits only if the ops at both of its ends do.
            near = [
                *map(plain.index.producers.get, op.operands),
                op,
                *plain.index.users[op.outputs[0]],
            ]
            more = wide | {o for o in near if o and o.identity in ops and not _holds_state(o)}
            if added_share(more, set(ops.values()) - more) <= (effort.budget or 0):
                wide = more
        return {op.identity: Reason.COARSE for op in wide}

    def among_products(self, effort: Effort) -> dict[int, Reason]:
        """The worst of the other ops, while enough of the work stays static."""
        products = [decision for decision in self.static.values() if macs(decision.op)]
        total = sum(map(macs, self.plan.model.ops()))
        room = sum(macs(decision.op) for decision in products) - effort.static_share * total
        sqnr = {d.op: self.estimator.of_product(d) for d in products if d.is_int8}
        ranks = {
            op: db
            + effort.cost_weight * math.log10(macs(op))
            + effort.depth_weight * at / len(sqnr)
            for at, (op, db) in enumerate(sqnr.items())
        }
        found = {}
        for op in sorted(ranks, key=ranks.__getitem__):
            if sqnr[op] < effort.product_limit and macs(op) <= room:
                room -= macs(op)
                found[op.identity] = Reason.COARSE
        return found

    def with_neighbours(self, fragile: Mapping[int, Reason]) -> dict[int, Reason]:
        """Adds the ops that have only wider ops before them, or only wider ops after them. They
        cost no conversion, and spare their values a rounding."""
        wide, index = dict(fragile), self.index
        floating = {None, *(d.op for d in self.plan.decisions if not d.is_static)}
        free = [decision.op for decision in self.elementwise if not _holds_state(decision.op)]

        def join(op: Op, neighbours: Sequence[Op | None]) -> None:
            others = [n for n in neighbours if n is None or n.identity not in wide]
            if len(others) < len(neighbours) and floating.issuperset(others):
                wide.setdefault(op.identity, Reason.BESIDE_WIDER)

        for _ in range(2):  # What the backward walk adds can let the forward walk go further.
            # A PAD rounds nothing, and costs no time if it has the form of its convolution.
            for op in (op for op in free if not padded_convolution(op, index)):
                join(op, [index.producers.get(t) for t in activations(op, self.bounds.constants)])
            for op in reversed(free):
                join(op, [user for tensor in op.outputs for user in index.users[tensor]])
        return wide

    def _by_structure(self, decision: Decision) -> Iterator[tuple[Op, Reason]]:
        op, row, index, constants = (
            decision.op,
            row_of(decision.op),
            self.index,
            self.bounds.constants,
        )
        if source := normalized_input(op, index, constants):
            yield from ((op, Reason.NORMALIZATION) for op in members(source, index, constants))
            if (entry := index.producers.get(source)) and entry.kind == "ADD":
                yield entry, Reason.RESIDUAL
        if not decision.is_int8:
            return
        if row.gain in ("all", "any") and any(map(self.bounds.is_masked, op.outputs)):
            yield op, Reason.MASK
        if row.yields == "distribution" and self._is_attention(op):
            yield op, Reason.ATTENTION
        widths = _widths(activations(op, constants), self.bounds).values() if row.joins else ()
        if widths and max(widths) > MAX_RANGE_RATIO * min(widths):
            yield op, Reason.UNLIKE_PARTS
        if "a8" in self.plan.target.support(op.kind).slow and not fusion_partner(op, index):
            yield op, Reason.SLOW_INT8

    def _is_attention(self, op: Op) -> bool:
        is_long = op.outputs[0].shape[-1:] >= (MIN_LONG_SOFTMAX,)
        is_inner = bool(self.index.users[op.outputs[0]])
        return is_inner and (is_long or self.bounds.is_masked(op.operands[0]))
