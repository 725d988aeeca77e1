"""Scores models by their outputs, against reference outputs that wait on disk."""

import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from tflite_quantizer.data.samples import Call
from tflite_quantizer.execution.metrics import Metric, OutputFigures, OutputMeter
from tflite_quantizer.execution.pairing import counterpart, feeds_for
from tflite_quantizer.execution.runtime import RunError, Runner
from tflite_quantizer.source import ModelLike, Source, open_source
from tflite_quantizer.utils.errors import ModelError
from tflite_quantizer.utils.graph.codes import Array, to_real
from tflite_quantizer.utils.graph.ir import Model, Op, Signature
from tflite_quantizer.utils.system.progress import Progress
from tflite_quantizer.utils.system.spool import Parked, Spool

Runnable = Model | Source | ModelLike


@dataclass(frozen=True)
class Speed:
    """`builtin_ops` are the ops of the main subgraph that XNNPACK did not take."""

    milliseconds: float
    builtin_ops: tuple[Op, ...]


@dataclass(frozen=True)
class Reference:
    """A model's outputs for each call, in real numbers."""

    model: Model
    calls: Sequence[Call]
    outputs: tuple[tuple[Parked, ...], ...]
    speed: Speed


@dataclass(frozen=True)
class Score:
    """The properties give the figure of the worst output that has one."""

    outputs: tuple[OutputFigures, ...]
    speed: Speed

    @property
    def sqnr_db(self) -> float:
        return min(output.sqnr_db for output in self.outputs)

    @property
    def kl(self) -> float | None:
        return max((o.kl for o in self.outputs if o.kl is not None), default=None)

    @property
    def agreement(self) -> float | None:
        """Of the outputs that are known to hold class scores, or else of the first."""
        scores = [o for o in self.outputs if o.kl is not None] or self.outputs[:1]
        return min((o.agreement for o in scores if o.agreement is not None), default=None)

    @property
    def metric(self) -> float | None:
        return min((o.metric for o in self.outputs if o.metric is not None), default=None)

    @property
    def accuracy(self) -> float | None:
        """Of the first output that the labels fit."""
        return next((o.accuracy for o in self.outputs if o.accuracy is not None), None)

    @property
    def float_accuracy(self) -> float | None:
        return next((o.float_accuracy for o in self.outputs if o.accuracy is not None), None)


class _Timed:
    """A model that is loaded once and timed while it runs."""

    def __init__(self, given: Runnable, threads: int | None) -> None:
        if isinstance(given, Model):
            self.model, self._runner = given, Runner(given, threads)
        else:
            source = open_source(given)
            content = source.data.base if isinstance(source.data.base, bytes) else None
            is_whole = content and len(content) == source.size
            self.model = source.model
            self._runner = Runner(
                source.path or (content if content and is_whole else source.model), threads
            )
        self._seconds: list[float] = []

    def outputs(self, calls: Sequence[Call], model: Model) -> Iterator[list[Array]]:
        """For calls of `model`, in the order of its outputs."""
        entry_for = cache(lambda entry: counterpart(entry, model, self.model))
        with Progress("Running", len(calls), "sample") as progress:
            for number, call in enumerate(calls):
                entry = entry_for(call.entry)
                try:
                    yield self._run(entry, feeds_for(call, entry))
                except RunError as error:
                    raise RunError(f"sample {number}: {error}") from None
                progress.advance()

    def _run(self, entry: Signature, feeds: list[Array]) -> list[Array]:
        graph, tensors = self.model.subgraphs[entry.subgraph], [t for _, t in entry.outputs]
        if not entry.key:  # Then the runner goes by the subgraph's order.
            given = {tensor: feed for (_, tensor), feed in zip(entry.inputs, feeds, strict=True)}
            feeds = [given[tensor] for tensor in graph.inputs]
        start = time.perf_counter()
        results = self._runner.run(entry, feeds)
        self._seconds.append(time.perf_counter() - start)
        made = dict(zip(tensors if entry.key else graph.outputs, results, strict=True))
        return [to_real(made[tensor], tensor) for tensor in tensors]

    def speed(self) -> Speed:
        """The first run pays for setting up, so it counts only if there is no other."""
        ops = self.model.subgraphs[0].ops
        builtin = tuple(ops[at] for at in self._runner.builtin_ops() if at < len(ops))
        return Speed(1000 * statistics.median(self._seconds[1:] or self._seconds), builtin)


def run_reference(
    model: Runnable, calls: Sequence[Call], *, threads: int | None = None
) -> Reference:
    """Run the float model once. `calls` must have been read for this very `Model` or `Source`."""
    timed, spool = _Timed(model, threads), Spool()
    outputs = tuple(tuple(map(spool.park, values)) for values in timed.outputs(calls, timed.model))
    return Reference(timed.model, calls, outputs, timed.speed())


def score(
    reference: Reference,
    model: Runnable,
    *,
    metric: Metric | None = None,
    logits: bool | None = None,
    threads: int | None = None,
) -> Score:
    """Run another model with the same interface on the reference's calls."""
    timed = _Timed(model, threads)
    meters: dict[tuple[str | None, int], OutputMeter] = {}
    has_many = len(reference.model.signatures) > 1
    results = timed.outputs(reference.calls, reference.model)
    for call, expected, actual in zip(reference.calls, reference.outputs, results, strict=True):
        labels = call.label.load() if call.label else None
        for at, (name, _) in enumerate(call.entry.outputs):
            if expected[at].dtype.kind not in "biuf":
                continue
            if (key := (call.entry.key, at)) not in meters:
                full_name = f"{call.entry.key}/{name}" if has_many else name
                meters[key] = OutputMeter(full_name, metric, logits)
            meters[key].add(expected[at].load(), actual[at], labels)
    if not meters:
        raise ModelError("the model has no output of real numbers to compare")
    return Score(tuple(meter.figures() for meter in meters.values()), timed.speed())
