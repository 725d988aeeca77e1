"""Choices for speed, from the target's table of costs. Nothing is timed, so they always repeat."""

from collections import defaultdict
from collections.abc import Container, Hashable, Iterator, Mapping
from functools import cached_property
from itertools import accumulate

from tflite_quantizer.algorithms.activations.observer import MASK_LEVEL
from tflite_quantizer.ops.constants import Constant, find_constants
from tflite_quantizer.ops.table import NO_ACTIVATION, RELU, RELU6, fused_activation, row_of
from tflite_quantizer.planning.plan import Decision, Plan
from tflite_quantizer.planning.reasons import Reason
from tflite_quantizer.targets.costs import read_costs
from tflite_quantizer.targets.profile import Target
from tflite_quantizer.utils.graph.index import GraphIndex
from tflite_quantizer.utils.graph.ir import Model, Op, Tensor
from tflite_quantizer.utils.min_cut import Network

FUSED_ACTIVATIONS = {"RELU": RELU, "RELU6": RELU6}
# A model that is quicker than this simply follows its recipe, since the call costs as much.
MIN_NANOSECONDS = 20_000
LOOP_TURNS = 32  # A guess, for how much an op in a loop counts.
# The table is of ops whose values are in the cache. In a whole model float ones, at four times the
# bytes, more often are not. So a static op stays unless float would be this much quicker.
STATIC_CREDIT = 1.15
MAX_NARROW_WEIGHTS = 1 << 16  # With more, reading the weights is what takes the time.


def fusion_partner(op: Op, index: GraphIndex) -> Op | None:
    """The op before a ReLU, if it could apply that itself."""
    if op.kind not in FUSED_ACTIVATIONS:
        return None
    earlier = index.producers.get(between := op.required(0))
    is_private = len(index.users[between]) == 1 and between not in index.outputs
    can_fuse = earlier and earlier.options_type and row_of(earlier).fuses
    return (
        earlier
        if earlier and is_private and can_fuse and fused_activation(earlier) == NO_ACTIVATION
        else None
    )


def padded_convolution(op: Op, index: GraphIndex) -> Op | None:
    """The one reader of a PAD, if that is a convolution."""
    readers = index.users[op.outputs[0]] if op.kind == "PAD" else []
    return readers[0] if len(readers) == 1 and row_of(readers[0]).is_convolution else None


def gains_after_layers(plan: Plan) -> Iterator[tuple[Decision, Op, Constant]]:
    """Each MUL of a layer's output by a moderate constant, one for all channels or one for each."""
    free = (d for d in plan.decisions if d.rule is not None and plan.rules[d.rule].is_wildcard)
    layers, known = {d.op.outputs[0]: d for d in free if d.weights}, find_constants(plan.model)
    for op in (op for op in plan.model.ops() if op.kind == "MUL"):
        (result,) = op.outputs
        for tensor, other in (op.operands, op.operands[::-1]):
            if not (tensor in layers and (factor := known.get(other))):
                continue
            is_by_channel = (
                factor.size == 1 or (factor.size,) == factor.shape[-1:] == tensor.shape[-1:]
            )
            is_plain = tensor.size == result.size and result.signature.count(-1) < 2
            if is_by_channel and is_plain and max(map(abs, factor.extent())) < -MASK_LEVEL:
                yield layers[tensor], op, factor


def slow_ops(plan: Plan) -> list[Decision]:
    """The ops whose form the target's fast backend lacks, though it has their float one."""

    def is_slow(decision: Decision) -> bool:
        form, slow = decision.form, plan.target.support(decision.op.kind).slow
        if form is None or form.is_float16:
            return False
        is_packed = bool(decision.weights) and form.bits < 8
        is_unpacked = form.mode == "weight_only" and decision.op.kind != "BATCH_MATMUL"
        return form.kernel in slow or (is_packed and (is_unpacked or f"w{form.bits}" in slow))

    return list(filter(is_slow, plan.decisions)) if plan.target.costs else []


class Speeds:
    def __init__(self, model: Model, target: Target) -> None:
        self.model, self.costs = model, read_costs(target.costs) if target.costs else None
        self._losses: dict[Hashable, float] = {}  # By shapes, which most layers share with others.

    @cached_property
    def matter(self) -> bool:
        if (costs := self.costs) is None:
            return False
        known = find_constants(self.model)
        times = (
            costs.of(op, "float") * (LOOP_TURNS if index in self._loops else 1)
            for index, graph in enumerate(self.model.subgraphs)
            for op in graph.ops
            if not (op.outputs and op.outputs[0] in known)
        )
        return any(total >= MIN_NANOSECONDS for total in accumulate(times))

    @cached_property
    def _loops(self) -> set[int]:
        return {index for op in self.model.ops() if op.kind == "WHILE" for index in op.callees}

    @cached_property
    def _runs_sparsely(self) -> bool:
        """Float kernels skip the zeros of a pruned network, if all its convolutions are float."""
        return any(constant.is_sparse for constant in find_constants(self.model).values())

    @cached_property
    def _pads(self) -> dict[Tensor, Op]:
        """The backend merges a PAD into a convolution, unless a conversion stands between."""
        return {op.outputs[0]: op for op in self.model.ops() if op.kind == "PAD"}

    def is_narrow(self, decision: Decision) -> bool:
        """Whether rounding its input at run time costs a layer more than integer products save."""
        op, costs = decision.op, self.costs
        if not costs or row_of(op).use not in ("dense", "convolution", "transposed"):
            return False
        if row_of(op).is_convolution and self._runs_sparsely:
            return self.matter
        if decision.weights[0].constant.size > MAX_NARROW_WEIGHTS:
            return False
        # A matrix would take float16, at twice the bytes. Only a loop makes its time count.
        if row_of(op).use == "dense" and decision.subgraph not in self._loops:
            return False
        if (key := (op.kind, *[t.shape for t in (*op.operands, *op.outputs)])) not in self._losses:
            self._losses[key] = costs.of(op, "dynamic") - costs.of(op, "float")
        pad = self._pads.get(op.required(0)) if row_of(op).is_convolution else None
        return self._losses[key] + (costs.of(pad, "float") if pad else 0) > 0 and self.matter

    def better_in_float(
        self, plan: Plan, wide: Container[int], free: Container[Op]
    ) -> dict[int, Reason]:
        """The `free` int8 ops that should join the `wide` ones, by their identity."""
        index = GraphIndex(*plan.model.subgraphs)
        static = {d.op: d for d in plan.decisions if d.is_static and d.op.identity not in wide}
        partners = {op: fusion_partner(op, index) for op in static if op in free}
        found = {
            op.identity: Reason.SLOW_INT8
            for op, other in partners.items()
            if other and other not in static
        }
        if self.matter:
            network = Network(self._edges(plan, static, free, index))
            found |= {
                op.identity: Reason.CONVERSIONS
                for op in network.reaching("static", "float")
                if isinstance(op, Op)
            }
        return found if self.costs else {}

    def _edges(
        self, plan: Plan, static: Mapping[Op, Decision], free: Container[Op], index: GraphIndex
    ) -> Iterator[tuple[object, object, float]]:
        """A network whose cheapest cut between "static" and "float" gives the quickest model."""
        assert self.costs is not None
        costs, known, never = self.costs, find_constants(plan.model), float("inf")
        for op, decision in static.items():
            if (
                not (op in free and decision.is_int8)
                or row_of(op).calls
                or row_of(op).uses_variable
            ):
                yield "static", op, never
            elif partner := fusion_partner(op, index) or padded_convolution(op, index):
                partner = partner if partner in static else None
                yield from ((op, partner or "float", never), (partner or "float", op, never))
            else:
                modes = (
                    ("float", "dynamic")
                    if decision.weights and not row_of(op).is_convolution
                    else ("float",)
                )
                saved = STATIC_CREDIT * min(costs.of(op, mode) for mode in modes) - costs.of(
                    op, "a8"
                )
                yield ("static", op, saved) if saved > 0 else (op, "float", -saved)
        ends: defaultdict[Tensor, dict[Op | str, None]] = defaultdict(dict)
        for entry in plan.model.entry_points():
            for _, tensor in (*entry.inputs, *entry.outputs):
                ends[tensor]["static" if plan.interface else "float"] = None
        for op in plan.model.ops():
            for tensor in (*op.operands, *op.outputs):
                if tensor.type == "FLOAT32" and tensor not in known:
                    ends[tensor][op if op in static else "float"] = None
        # One conversion serves all readers, so each tensor is one edge that all its ends share.
        for tensor, own in ends.items():
            if len(own) > 1:
                yield (tensor, 0), (tensor, 1), costs.conversion(tensor.size)
                for end in own:
                    yield from ((end, (tensor, 0), never), ((tensor, 1), end, never))
