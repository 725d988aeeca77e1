"""Runs one subgraph three ways, a few ops at a time, and tallies the differences.

The float model and the quantized one give the error that has accumulated. The third run gives each
float layer the inputs that its quantized twin had, so what differs then is the layer's own doing.
"""

from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from dataclasses import replace

from tflite_quantizer.comparison import rescaling
from tflite_quantizer.comparison.layer_error import Measured
from tflite_quantizer.comparison.matching import Segment, computed
from tflite_quantizer.data.calls import Call
from tflite_quantizer.execution import sweep as sweeps
from tflite_quantizer.execution.sweep import Sweep, Values
from tflite_quantizer.utils.graph.codes import Array, from_real, to_real
from tflite_quantizer.utils.graph.ir import Op, Tensor
from tflite_quantizer.utils.system.progress import Progress
from tflite_quantizer.utils.system.spool import Parked, Spool

Shelf = list[dict[Tensor, Parked]]  # For each sample, what later stages need.


class _Follower:
    """Gives the quantized model's tensors in the float model's order, which may be another."""

    def __init__(self, sweep: Sweep, tensors: Container[Tensor]) -> None:
        self._sweep = sweep
        self._ahead = {t: op for t, op in computed(sweep.graph).items() if t in tensors}
        self._early: Shelf = [{} for _ in range(len(sweep))]

    def values(self, wanted: Collection[Tensor]) -> Iterator[Values]:
        ahead, spool = list(self._ahead), Spool()
        last = [self._ahead[tensor] for tensor in ahead if tensor in wanted][-1:]
        end = max((at + 1 for at, t in enumerate(ahead) if self._ahead[t] in last), default=0)
        self._ahead = {tensor: self._ahead[tensor] for tensor in ahead[end:]}
        for values, early in zip(self._sweep.values(ahead[:end]), self._early, strict=True):
            early |= {t: spool.park(value) for t, value in values.items() if t not in wanted}
            yield {t: values[t] if t in values else early.pop(t).load() for t in wanted}


class _Replay:
    """The float ops of the changed layers, each reading the quantized model's tensors."""

    def __init__(
        self, sweep: Sweep, calls: Sequence[Call], segments: list[Segment], changed: set[Segment]
    ) -> None:
        self._sweep, self._layout = sweep, sweeps.constant_ops(sweep.graph)
        self._fed = {segment.tensor: replace(segment.tensor) for segment in segments}
        self._shapes = sweep.shapes | {
            self._fed[t]: n for t, n in sweep.shapes.items() if t in self._fed
        }
        self._wanted = {segment.tensor for segment in segments if segment in changed}
        needed, self._ops = set(self._wanted), dict[Op, Op]()
        for op in reversed(sweep.graph.ops):
            if not op.outputs or not needed.isdisjoint(op.outputs):
                inputs = tuple(tensor and self._fed.get(tensor, tensor) for tensor in op.inputs)
                self._ops[op] = replace(op, inputs=inputs)
                needed.update(self._ops[op].operands)
        self._shelf: Shelf = [
            dict(zip((tensor for _, tensor in call.entry.inputs), call.feeds, strict=True))
            for call in calls
            if call.entry.subgraph == sweep.index
        ]

    def begin(self, stage: Sequence[Op]) -> None:
        ops = [self._ops.pop(op) for op in stage if op in self._ops]
        self._later = {tensor for op in self._ops.values() for tensor in op.operands}
        kept = [t for op in ops for t in op.outputs if t in self._wanted or t in self._later]
        model, graph = self._sweep.model, self._sweep.graph
        if any(tensor.type in sweeps.STATE_TYPES for op in ops for tensor in op.operands):
            ops = [*sweeps.with_setup(model, self._sweep.index).ops[: -len(graph.ops)], *ops]
        given = {*self._fed.values(), *self._shelf[0]}
        self._stage = sweeps.cut(graph, ops, self._layout, kept, given)
        self._runner = sweeps.standalone(model, self._stage, shapes=self._shapes) if kept else None
        self._spool = Spool()

    def _feeds(self, actual: Values) -> Values:
        return {self._fed[tensor]: from_real(value, tensor) for tensor, value in actual.items()}

    def run(self, number: int, actual: Values) -> Values:
        if not self._runner:
            return {}
        shelf = self._shelf[number]
        values = self._feeds(actual)
        values |= {t: shelf[t].load() for t in self._stage.inputs if t not in values}
        inputs = {t: values[t] for t in self._sweep.graph.inputs if t in values}
        return inputs | sweeps.run_stage(self._runner, self._stage, values, number)

    def shelve(self, number: int, actual: Values, own: Values) -> None:
        new = own | self._feeds(actual)
        kept = {t: parked for t, parked in self._shelf[number].items() if t in self._later}
        kept |= {t: self._spool.park(value) for t, value in new.items() if t in self._later}
        self._shelf[number] = kept


def measure(
    sweep: Sweep, twin: Sweep, calls: Sequence[Call], segments: list[Segment], changed: set[Segment]
) -> Iterator[Measured]:
    """`sweep` is the float model's, on `calls`. Layers come in the order in which they run."""
    by_tensor = {segment.tensor: segment for segment in segments}
    follower = _Follower(twin, {segment.twin for segment in segments})
    replay = _Replay(sweep, calls, segments, changed)
    # A rescaled tensor cannot feed a float op until all samples have shown its gains.
    stops = {segment.tensor for segment in segments if segment.is_rescaled}
    stages = [part for stage in sweep.stages() for part in _split(stage, stops)]
    with Progress("Comparing layers", sum(map(len, stages)) * len(sweep)) as progress:
        for stage in stages:
            here = [by_tensor[t] for op in stage for t in op.outputs if t in by_tensor]
            found = [Measured(segment, segment.tensor in sweep.graph.outputs) for segment in here]
            replay.begin(stage)
            runs = _runs(sweep, follower, replay, here)
            gains: dict[Tensor, rescaling.Rescaling] = {}
            if rescaled := [segment.tensor for segment in here if segment.is_rescaled]:
                runs, gains = _fitted(runs, rescaled)
            for number, (expected, actual, own) in enumerate(runs):
                actual |= {tensor: gain.undo(actual[tensor]) for tensor, gain in gains.items()}
                replay.shelve(number, actual, own)
                for measured in found:
                    t = measured.segment.tensor
                    ideal = to_real(own[t], t) if measured.segment in changed else None
                    measured.add(expected[t], actual[t], ideal, gains.get(t))
                    if (source := measured.segment.input) and source[0] in own:
                        measured.input_coverage.add(to_real(own[source[0]], source[0]))
                progress.advance(len(stage))
            yield from found


Run = tuple[Values, Values, Values]  # Expected, actual and replayed, by the float model's tensors.


def _runs(
    sweep: Sweep, follower: _Follower, replay: _Replay, segments: list[Segment]
) -> Iterator[Run]:
    twins = {segment.twin: segment.tensor for segment in segments}
    pairs = zip(sweep.values(list(twins.values())), follower.values(twins), strict=True)
    for number, (ours, theirs) in enumerate(pairs):
        actual = {t: _like(to_real(theirs[twin], twin), ours[t]) for twin, t in twins.items()}
        expected = {tensor: to_real(values, tensor) for tensor, values in ours.items()}
        yield expected, actual, replay.run(number, actual)


def _like(values: Array, example: Array) -> Array:
    return values.reshape(example.shape) if values.size == example.size else values


def _fitted(
    runs: Iterable[Run], tensors: Iterable[Tensor]
) -> tuple[Iterator[Run], dict[Tensor, rescaling.Rescaling]]:
    """Fit each tensor's gains to the replayed values, which are free of earlier layers' errors."""
    spool = Spool()
    parked = [[{t: spool.park(v) for t, v in values.items()} for values in run] for run in runs]
    gains = {
        tensor: rescaling.fit(
            (own.get(tensor, expected[tensor]).load(), actual[tensor].load())
            for expected, actual, own in parked
        )
        for tensor in tensors
    }
    return ((_load(a), _load(b), _load(c)) for a, b, c in parked), gains


def _load(parked: dict[Tensor, Parked]) -> Values:
    return {tensor: value.load() for tensor, value in parked.items()}


def _split(stage: Sequence[Op], stops: Container[Tensor]) -> Iterator[Sequence[Op]]:
    start = 0
    for end, op in enumerate(stage, 1):
        if end == len(stage) or any(tensor in stops for tensor in op.outputs):
            yield stage[start:end]
            start = end
