"""The error of each layer: what has accumulated there, and what the layer itself adds."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tflite_quantizer.algorithms.activations.observer import Observed
from tflite_quantizer.comparison.diagnosis import Diagnoser, Diagnosis, granularity, mode
from tflite_quantizer.comparison.layer_error import Measured
from tflite_quantizer.comparison.lockstep import measure
from tflite_quantizer.comparison.matching import Segment, find_segments
from tflite_quantizer.data.calls import Call
from tflite_quantizer.execution.control_flow import calls_by_subgraph
from tflite_quantizer.execution.pairing import counterpart, translated
from tflite_quantizer.execution.sweep import Sweep, constant_ops, nameless_entry
from tflite_quantizer.ops.macs import macs
from tflite_quantizer.ops.table import row_of
from tflite_quantizer.planning.bounds import Bounds
from tflite_quantizer.recipe.matching import scope
from tflite_quantizer.recipe.rule import Rule
from tflite_quantizer.recipe.scopes import Scopes
from tflite_quantizer.utils.decibels import MAX_DB
from tflite_quantizer.utils.graph.ir import Model, Op, Pending, Signature, Subgraph, Tensor
from tflite_quantizer.utils.system.mapping import release

EXACT_DB = 100.0  # Beyond this, the difference is float32's own rounding.


@dataclass(frozen=True)
class Distribution:
    """A layer's output before it is rounded, and the ends of the range that it must fit in."""

    low: float
    high: float
    limits: tuple[float, float] | None
    clipped: float  # A share of the values.
    histogram: Observed


@dataclass(frozen=True)
class Layer:
    """The ops between two tensors that both models have, named after the float model's main op.

    Both figures are SQNRs in which no single token or channel can dominate. `MAX_DB` is no error.
    """

    subgraph: int
    position: int
    op: str
    scope: str
    tensor: str
    positions: tuple[int, ...]  # The positions of all of its ops.
    form: str
    own_sqnr_db: float
    accumulated_sqnr_db: float
    float_bytes: int  # Constants that several layers share count for the first.
    bytes: int
    macs: int
    cause: str
    explanation: str
    rule: Rule | None  # To append to the recipe.
    quantized_tensor: str
    distribution: Distribution | None = field(repr=False, compare=False)


def compare_layers(model: Model, quantized: Model, calls: Sequence[Call]) -> list[Layer]:
    """The layers, from the one that adds the most error to those that add none."""
    scopes, seen = Scopes(model), (set[int](), set[int]())
    by_subgraph: Mapping[int, Sequence[Call]] = {call.entry.subgraph: calls for call in calls}
    has_callees = any(_calls_quantized(op, quantized) for op in quantized.ops())
    if has_callees and len(model.subgraphs) == len(quantized.subgraphs):
        by_subgraph = calls_by_subgraph(model, calls)

    def entry_for(entry: Signature) -> Signature:
        if entry.key is None and entry.subgraph:
            return nameless_entry(entry.subgraph, quantized.subgraphs[entry.subgraph])
        return counterpart(entry, model, quantized)

    layers = []
    for index, ours in by_subgraph.items():
        entry = next(call.entry for call in ours if call.entry.subgraph == index)
        other, theirs = entry_for(entry), translated(ours, entry_for)
        sweeps = Sweep(model, index, ours), Sweep(quantized, other.subgraph, theirs)
        pairs = zip(entry.inputs + entry.outputs, other.inputs + other.outputs, strict=True)
        ports = {a: b for (_, a), (_, b) in pairs}
        stores = _Store(sweeps[0].graph, seen[0]), _Store(sweeps[1].graph, seen[1])
        segments = find_segments(sweeps[0].graph, sweeps[1].graph, ports, Bounds(model, {}))
        changed = {segment for segment in segments if _is_changed(segment, stores)}
        diagnoser, outliers = Diagnoser(sweeps[0].graph, scopes), {}
        for measured in measure(*sweeps, ours, segments, changed):
            outliers[measured.segment.tensor] = measured.accumulated.outlier()
            diagnosis = Diagnosis("", "", None)
            weights = stores[1].weights(measured.segment.twin_op)
            if measured.own_db() < EXACT_DB:
                diagnosis = diagnoser.diagnose(measured, weights, outliers)
            layers.append(_layer(index, measured, weights, diagnosis, stores))
    # An op that runs subgraphs only sums up their layers, which say more.
    inner = len(by_subgraph) > len({call.entry.subgraph for call in calls})
    return sorted(layers, key=lambda x: (inner and x.cause == "subgraph", x.own_sqnr_db))


class _Store:
    """The stored tensors behind the operands of a subgraph's ops."""

    def __init__(self, graph: Subgraph, counted: set[int]) -> None:
        self._layout, self._counted = constant_ops(graph), counted
        self.positions = {op: at for at, op in enumerate(graph.ops)}

    def _origin(self, tensor: Tensor) -> Tensor:
        while tensor in self._layout:
            tensor = self._layout[tensor].operands[0]
        return tensor

    def constants(self, ops: Iterable[Op]) -> list[Tensor]:
        origins = (self._origin(tensor) for op in ops for tensor in op.operands)
        return [tensor for tensor in origins if tensor.data is not None]

    def weights(self, op: Op) -> Tensor | None:
        layout = row_of(op).weights
        operands = filter(None, map(op.operand, layout.operands if layout else ()))
        return next((t for t in map(self._origin, operands) if t.data is not None), None)

    def new_bytes(self, ops: Iterable[Op]) -> int:
        parts = {id(t.data): t.data for t in _with_scales(self.constants(ops))}
        new = [data for key, data in parts.items() if key not in self._counted]
        self._counted.update(parts)
        return sum(data.nbytes for data in new if data is not None)


_Stores = tuple[_Store, _Store]  # The float model's, and the quantized model's.


def _with_scales(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    for tensor in tensors:
        yield tensor
        if (given := tensor.quantization) and given.blocks and given.blocks.scales:
            yield given.blocks.scales


def _is_reduced(tensor: Tensor) -> bool:
    return bool(granularity(tensor)) or tensor.type in ("FLOAT16", "BFLOAT16")


def _calls_quantized(op: Op, model: Model) -> bool:
    return any(any(map(_is_reduced, model.subgraphs[index].tensors)) for index in op.callees)


def _is_changed(segment: Segment, stores: _Stores) -> bool:
    """Whether a layer can have an error of its own. Replaying the others would waste time."""
    tensors = [t for op in segment.twin_ops for t in (*op.operands, *op.outputs)]
    if any(map(_is_reduced, tensors)) or any(op.callees for op in segment.twin_ops):
        return True
    ours, theirs = stores[0].constants(segment.ops), stores[1].constants(segment.twin_ops)
    is_alike = [op.kind for op in segment.ops] == [op.kind for op in segment.twin_ops]
    return not (is_alike and len(ours) == len(theirs) and all(map(_is_same, ours, theirs)))


def _is_same(a: Tensor, b: Tensor) -> bool:
    """Large constants count as changed, since reading them costs as much as running them."""
    if a.data is None or b.data is None or a.type != b.type:
        return False
    if isinstance(a.data, Pending) or isinstance(b.data, Pending) or a.data.nbytes > 1 << 20:
        return a.data is b.data
    is_equal = a.data.tobytes() == b.data.tobytes()
    release(a.data)
    release(b.data)
    return is_equal


def _form(segment: Segment, weights: Tensor | None) -> str:
    op = segment.twin_op
    kind = op.outputs[0].type.lower()
    if weights is None or weights.type == "FLOAT32":
        return kind
    stored = f"{weights.type.lower()} {granularity(weights)}".strip()
    how = mode(op, weights)
    return f"{kind}, weights {stored}" if how == "static" else f"{how} {stored}"


def _layer(
    index: int, measured: Measured, weights: Tensor | None, diagnosis: Diagnosis, stores: _Stores
) -> Layer:
    segment, coverage, positions = measured.segment, measured.coverage, stores[0].positions
    own, accumulated = measured.own_db(), measured.accumulated.sqnr_db()
    distribution = None
    if diagnosis.cause and coverage.low <= coverage.high:
        share, histogram = coverage.clipped / max(measured.own.count, 1), coverage.observer.result()
        distribution = Distribution(coverage.low, coverage.high, coverage.limits, share, histogram)
    return Layer(
        subgraph=index,
        position=positions[segment.op],
        op=segment.op.label,
        scope=scope(segment.op),
        tensor=segment.tensor.name,
        positions=tuple(positions[op] for op in segment.ops),
        form=_form(segment, weights),
        own_sqnr_db=own if own < EXACT_DB else MAX_DB,
        accumulated_sqnr_db=accumulated if accumulated < EXACT_DB else MAX_DB,
        float_bytes=stores[0].new_bytes(segment.ops),
        bytes=stores[1].new_bytes(segment.twin_ops),
        macs=sum(map(macs, segment.ops)),
        cause=diagnosis.cause,
        explanation=diagnosis.explanation,
        rule=diagnosis.rule,
        quantized_tensor=segment.twin.name,
        distribution=distribution,
    )
