"""Finds the ops that integer activations would ruin, by structure and by measured statistics."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tflite_quantizer.ops.macs import macs
from tflite_quantizer.ops.table import CALLERS, row_of
from tflite_quantizer.planning.boundaries import VARIABLE_OPS
from tflite_quantizer.planning.bounds import Bounds
from tflite_quantizer.planning.params_generator import bounds_of
from tflite_quantizer.planning.plan import Decision, Plan
from tflite_quantizer.planning.sqnr_estimate import SqnrEstimator
from tflite_quantizer.targets.profile import CPU
from tflite_quantizer.utils.graph.ir import Op, Tensor
from tflite_quantizer.utils.text import quoted

MAX_RANGE_RATIO = 16.0  # Between the parts of a concatenation.
MIN_LEVELS = 4  # For each of those parts, or there is a warning.
MIN_LONG_SOFTMAX = 32
UNCLEAR = "8 bits resolve its values too coarsely"

_JOINS = ("CONCATENATION", "PACK")
_NORM_OPS = (
    *("MEAN", "SUM", "ADD", "SUB", "MUL", "DIV", "SQUARE", "SQUARED_DIFFERENCE", "POW", "RSQRT"),
    *("SQRT", "RESHAPE", "ABS", "MAXIMUM", "NEG"),
)
_MAX_NORM_DEPTH = 12


@dataclass(frozen=True)
class Effort:
    """How far a plan goes for accuracy. Ops whose clarity is below a limit keep more bits."""

    light_limit: float  # For ops without multiply-accumulates.
    heavy_limit: float
    thrift: float = 10.0  # The dB of clarity that weigh as much as ten times the work.
    lead: float = (
        0.0  # The dB by which the first op goes before the last, whose noise none amplify.
    )
    static_share: float = 0.8  # Of the multiply-accumulates, that stay as the recipe says.

    @property
    def is_last_resort(self) -> bool:
        return self.static_share < 0.8


EFFORTS = (
    Effort(24, 24),
    Effort(30, math.inf, thrift=3, lead=20),
    Effort(30, math.inf, thrift=0),
    Effort(30, math.inf, lead=30),
    Effort(math.inf, math.inf),
    Effort(math.inf, math.inf, thrift=3, static_share=0.5),
    Effort(math.inf, math.inf, thrift=0, static_share=0.1),
)


def _is_narrow(decision: Decision) -> bool:
    return bool(decision.form and decision.form.kernel == "a8")


def _widths(tensors: Iterable[Tensor], bounds: Bounds) -> dict[Tensor, float]:
    """What a grid would have to span for each of the tensors that vary."""
    extents = ((tensor, bounds.useful(tensor) or (0, 0)) for tensor in tensors)
    return {tensor: max(high, 0) - min(low, 0) for tensor, (low, high) in extents if low < high}


def starved_inputs(plan: Plan) -> Iterator[str]:
    """A warning for each part of an int8 concatenation that the others leave hardly any levels."""
    if not (joins := [d for d in plan.decisions if d.op.kind in _JOINS and _is_narrow(d)]):
        return
    bounds = bounds_of(plan)
    for decision in joins:
        widths = _widths((t for t in decision.op.operands if t in plan.observed), bounds)
        for tensor, width in widths.items():
            if 255 * width < MIN_LEVELS * max(widths.values()):
                yield (
                    f"{decision.op.kind} {quoted(decision.scope)} leaves its input "
                    f"{quoted(tensor.name)} fewer than {MIN_LEVELS} levels; give it more bits"
                )


class FragileOps:
    def __init__(self, plan: Plan, bounds: Bounds) -> None:
        self.plan, self.bounds = plan, bounds
        self.static = {d.op: d for d in plan.decisions if d.is_static}
        graphs = plan.model.subgraphs
        self.producers = {t: op for graph in graphs for t, op in graph.producers().items()}
        self.users = {t: ops for graph in graphs for t, ops in graph.users().items()}
        self.clarity = SqnrEstimator(bounds, self.static, self.users)

    def light(self, effort: Effort) -> dict[Op, str]:
        """The fragile ops without multiply-accumulates, each with the reason."""
        found: dict[Op, str] = {}
        for decision in self.static.values():
            for op, reason in self._by_structure(decision):
                if op in self.static:
                    found.setdefault(op, reason)
        for op, decision in self.static.items():
            if op in found or macs(op) or decision.weights or not _is_narrow(decision):
                continue
            if op.kind in (*CALLERS, *VARIABLE_OPS):  # Their errors pile up over time.
                is_fragile = effort.light_limit == math.inf
            else:
                computes = row_of(op).scale not in ("same", "none")
                is_fragile = computes and self.clarity.of_light(decision) < effort.light_limit
            if is_fragile:
                found[op] = UNCLEAR
        return found

    def heavy(self, effort: Effort) -> dict[tuple[int, int | None], str]:
        """The worst of the other ops, by subgraph and position, while enough work stays static."""
        heavy = [decision for decision in self.static.values() if macs(decision.op)]
        total = sum(map(macs, self.plan.model.ops()))
        room = sum(macs(decision.op) for decision in heavy) - effort.static_share * total
        clarities = {d.op: self.clarity.of_product(d) for d in heavy if _is_narrow(d)}
        ranks = {
            op: clarity + effort.thrift * math.log10(macs(op)) + effort.lead * at / len(clarities)
            for at, (op, clarity) in enumerate(clarities.items())
        }
        found = {}
        for op in sorted(ranks, key=ranks.__getitem__):
            if clarities[op] < effort.heavy_limit and macs(op) <= room:
                room -= macs(op)
                found[self.static[op].subgraph, op.position] = UNCLEAR
        return found

    def with_neighbours(self, fragile: Mapping[Op, str]) -> dict[Op, str]:
        """Adds the ops that have only wider ops before them, or only wider ops after them. They
        cost no conversion, and spare their values a rounding."""
        wide = dict(fragile)
        floating = {None, *(d.op for d in self.plan.decisions if not d.is_static)}
        free = [
            op
            for op, decision in self.static.items()
            if _is_narrow(decision) and not (macs(op) or decision.weights)
            if op.kind not in (*CALLERS, *VARIABLE_OPS)
        ]

        def join(op: Op, neighbours: Sequence[Op | None]) -> None:
            others = [neighbour for neighbour in neighbours if neighbour not in wide]
            if len(others) < len(neighbours) and floating.issuperset(others):
                wide.setdefault(op, "it lies beside ops that keep more bits")

        for _ in range(2):
            for op in free:
                join(op, [self.producers.get(tensor) for tensor in self._activations(op)])
            for op in reversed(free):
                join(op, [user for tensor in op.outputs for user in self.users.get(tensor, ())])
        return wide

    def _activations(self, op: Op) -> list[Tensor]:
        floats = (t for t in op.operands if t.type == "FLOAT32" and not t.is_variable)
        return [tensor for tensor in floats if tensor not in self.bounds.constants]

    def _by_structure(self, decision: Decision) -> Iterator[tuple[Op, str]]:
        op = decision.op
        if op.kind in ("RSQRT", "SQRT") and (source := self._normalized(op)):
            yield from (
                (member, "it is part of a normalization") for member in self._made_from(source)
            )
            if (entry := self.producers.get(source)) and entry.kind == "ADD":
                yield entry, "it carries the residual stream"
        if not _is_narrow(decision):
            return
        if any(map(self.bounds.is_masked, op.outputs)) and op.kind in ("ADD", "SUB", "MUL"):
            yield op, "it applies an attention mask"
        if op.kind == "SOFTMAX" and self._is_attention(op):
            yield op, "attention weights are mostly too small for steps of 1/256"
        if op.kind in _JOINS and self._is_lopsided(op):
            yield op, "it joins values of very different sizes"
        producer = self.producers.get(op.operands[0]) if op.operands else None
        if op.kind == "HARD_SWISH" and self.plan.target is CPU and producer and macs(producer):
            yield op, "its int8 kernel is slow, and would tie all channels to one scale"

    def _is_attention(self, op: Op) -> bool:
        is_long = op.outputs[0].shape[-1:] >= (MIN_LONG_SOFTMAX,)
        is_inner = bool(self.users.get(op.outputs[0]))
        return is_inner and (is_long or self.bounds.is_masked(op.operands[0]))

    def _is_lopsided(self, op: Op) -> bool:
        widths = _widths(self._activations(op), self.bounds).values()
        return bool(widths) and max(widths) > MAX_RANGE_RATIO * min(widths)

    def _normalized(self, root: Op) -> Tensor | None:
        """If `root` is the square root of a sum of squares: what was squared, before centring."""
        tensor, is_summed, is_squared = root.operands[0], False, False
        for _ in range(_MAX_NORM_DEPTH):
            op = self.producers.get(tensor)
            inputs = self._activations(op) if op else []
            if not (
                op
                and inputs
                and op.kind in (("SUB", "ABS", "RESHAPE") if is_squared else _NORM_OPS)
            ):
                break
            is_summed |= op.kind in ("MEAN", "SUM")
            is_squared |= op.kind in ("SQUARE", "SQUARED_DIFFERENCE", "POW")
            is_squared |= op.kind == "MUL" and op.inputs[0] is op.inputs[1]
            tensor = inputs[0]
        return tensor if is_summed and is_squared else None

    def _made_from(self, source: Tensor) -> list[Op]:
        """All that is computed from one tensor by elementwise ops and reductions alone."""
        region, inside = [], [source]
        for tensor in inside:
            for op in self.users.get(tensor, ()):
                is_closed = op.kind in _NORM_OPS and set(self._activations(op)) <= set(inside)
                if is_closed and op not in region:
                    region.append(op)
                    inside += op.outputs
        return region
