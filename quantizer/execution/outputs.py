"""The ways to get a model's outputs: whole, a stage at a time, timed, or under a time limit."""

import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from tflite_quantizer.data.calls import Call
from tflite_quantizer.execution.resizing import resized, short_inputs
from tflite_quantizer.execution.runtime import MicroRunner, RunError, Runner
from tflite_quantizer.execution.sweep import Sweep
from tflite_quantizer.source import Source
from tflite_quantizer.utils.graph.codes import Array, from_real, to_real
from tflite_quantizer.utils.graph.ir import Model, Op
from tflite_quantizer.utils.modelfile.writer import lay_out
from tflite_quantizer.utils.system.child import arrays_from_child
from tflite_quantizer.utils.system.progress import Progress
from tflite_quantizer.utils.system.spool import Spool

Outputs = Iterator[tuple[int, int, Array]]
"""The number of a call, that of an output of its signature, and its values as real numbers."""
Run = Callable[[Model, Sequence[Call]], Outputs]

RUN_SHARE = 0.1  # Of the rest of the work, for the bar.
MAX_WHOLE_BYTES = 64 << 20  # A larger model runs in stages, so that memory does not follow it.
# The time that a model with loops gets: a few seconds to start, and this many times the float
# model's. The slowest kernels that we choose take 35 times as long as float.
START_SECONDS, MAX_SLOWDOWN = 3, 100


def in_stages(model: Model, calls: Sequence[Call]) -> Outputs:
    sweeps = [
        Sweep(model, index, calls) for index in dict.fromkeys(c.entry.subgraph for c in calls)
    ]
    stages = {sweep: list(sweep.stages()) for sweep in sweeps}
    with Progress("Running", sum(map(len, stages.values())), RUN_SHARE) as progress:
        for sweep in sweeps:
            own = [(n, c.entry) for n, c in enumerate(calls) if c.entry.subgraph == sweep.index]
            outputs = {
                tensor for entry in {entry for _, entry in own} for _, tensor in entry.outputs
            }
            for stage in stages[sweep]:
                wanted = [tensor for op in stage for tensor in op.outputs if tensor in outputs]
                for (number, entry), values in zip(own, sweep.values(wanted), strict=True):
                    for index, (_, tensor) in enumerate(entry.outputs):
                        if tensor in values:
                            yield number, index, to_real(values[tensor], tensor)
                progress.advance()


def fitted_to(model: Model, calls: Sequence[Call]) -> Model:
    return resized(model, short_inputs(calls))


def _whole(
    runner: Runner | MicroRunner,
    model: Model,
    calls: Sequence[Call],
    feeds: Iterable[Sequence[Array]],
    seconds: list[float],
) -> Outputs:
    """Appends the time of each call to `seconds`. Streams run on the model's own state."""
    last: dict[str | None, tuple[int, list[Array]]] = {}
    with Progress("Running", len(calls), RUN_SHARE) as progress:
        for number, (call, values) in enumerate(zip(calls, feeds, strict=True)):
            entry, graph = call.entry, model.subgraphs[call.entry.subgraph]
            inputs, outputs = ([t for _, t in side] for side in (entry.inputs, entry.outputs))
            # Without a signature, a runner goes by the subgraph's order.
            has_names = entry.key and isinstance(runner, Runner)
            order = (inputs, outputs) if has_names else (graph.inputs, graph.outputs)
            given = dict(zip(inputs, values, strict=True))
            before, earlier = last.get(entry.key, (None, []))
            for at, index in call.carried if before == call.number - 1 else ():
                given[inputs[at]] = from_real(earlier[index], inputs[at])
            start = time.perf_counter()
            try:
                results = runner.run(entry, [given[tensor] for tensor in order[0]])
            except RunError as error:
                raise RunError(f"sample {number}: {error}") from None
            seconds.append(time.perf_counter() - start)
            made = dict(zip(order[1], results, strict=True))
            last[entry.key] = call.number, [to_real(made[tensor], tensor) for tensor in outputs]
            yield from ((number, at, values) for at, values in enumerate(last[entry.key][1]))
            progress.advance()


def as_shipped(model: Model, calls: Sequence[Call]) -> Outputs:
    """The very file that would be written, unless it is large."""
    if model.constant_bytes() > MAX_WHOLE_BYTES:
        return in_stages(model, calls)
    return _whole(Runner(fitted_to(model, calls)), model, calls, map(Call.load, calls), [])


def with_states(model: Model, calls: Sequence[Call]) -> list[Call]:
    """The calls, with the states that the model really has in each stream."""
    if not any(call.carried for call in calls):
        return list(calls)
    filled, spool, last = list(calls), Spool(), dict[tuple[str | None, int], Array]()
    for number, index, values in _whole(Runner(model), model, calls, map(Call.load, calls), []):
        if not index:  # All of `last` is still of earlier calls.
            call, feeds = calls[number], list(calls[number].feeds)
            for at, source in call.carried:
                feeds[at] = spool.park(
                    from_real(last[call.entry.key, source], call.entry.inputs[at][1])
                )
            filled[number] = replace(call, feeds=tuple(feeds))
        last[calls[number].entry.key, index] = values
    return filled


def isolated(
    model: Model, calls: Sequence[Call], seconds: float, on_micro: bool = False
) -> Outputs:
    """In a process of its own, since nothing else stops a loop or survives an abort."""
    # The child must not read our temporary files, whose positions it would move.
    content, feeds = lay_out(fitted_to(model, calls)).to_bytes(), [call.load() for call in calls]

    def work() -> Iterator[Array]:
        runner = MicroRunner(content, model) if on_micro else Runner(content)
        for number, index, values in _whole(runner, model, calls, feeds, []):
            yield from (np.array([number, index]), values)

    try:
        arrays = arrays_from_child(work, seconds)
        yield from ((int(place[0]), int(place[1]), next(arrays)) for place in arrays)
    except ChildProcessError as error:
        raise RunError(str(error)) from None


def has_loop(model: Model) -> bool:
    return any(op.kind in ("WHILE", "STABLEHLO_WHILE") for op in model.ops())


def limited(float_seconds: float) -> Run:
    """`as_shipped`, and under a time limit if the model has a loop, which might never end."""

    def run(model: Model, calls: Sequence[Call]) -> Outputs:
        if has_loop(model):
            return isolated(model, calls, START_SECONDS + MAX_SLOWDOWN * float_seconds)
        return as_shipped(model, calls)

    return run


@dataclass(frozen=True)
class Speed:
    """`builtin_ops` are the ops of the main subgraph that XNNPACK did not take."""

    milliseconds: float | None  # None for a language model that is too large to load whole.
    builtin_ops: tuple[Op, ...] | None  # None if this version of LiteRT does not tell.
    tokens_per_second: Mapping[str, float] | None = None  # For "prefill" and "decode".


class Timed(Protocol):
    """A `Run` that knows its `speed` afterwards."""

    @property
    def speed(self) -> Speed: ...

    def __call__(self, model: Model, calls: Sequence[Call]) -> Outputs: ...


class TimedRun:
    """Runs a whole model as an application would. `speed` is set by the first run."""

    speed: Speed

    def __init__(self, source: Source) -> None:
        content = source.data.base
        is_whole = isinstance(content, bytes) and len(content) == source.size
        self._file = source.path or (content if isinstance(content, bytes) and is_whole else None)

    def __call__(self, model: Model, calls: Sequence[Call]) -> Outputs:
        own, seconds = fitted_to(model, calls), list[float]()
        runner = Runner(self._file if self._file and own is model else own)
        yield from _whole(runner, model, calls, map(Call.load, calls), seconds)
        if hasattr(self, "speed"):
            return
        ops, left = own.subgraphs[0].ops, runner.builtin_ops()
        builtin = None if left is None else tuple(ops[at] for at in left if at < len(ops))
        # The first run pays for setting up, so it counts only if there is no other.
        self.speed = Speed(1000 * statistics.median(seconds[1:] or seconds), builtin)
