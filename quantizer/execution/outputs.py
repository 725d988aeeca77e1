"""The ways to get a model's outputs: a stage at a time in bounded memory, or whole and timed."""

import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tflite_quantizer.data.samples import Call
from tflite_quantizer.execution.runtime import RunError, Runner
from tflite_quantizer.execution.sweep import Sweep
from tflite_quantizer.source import Source
from tflite_quantizer.utils.graph.codes import Array, to_real
from tflite_quantizer.utils.graph.ir import Model, Op
from tflite_quantizer.utils.system.progress import Progress

Outputs = Iterator[tuple[int, int, Array]]
"""The number of a call, that of an output of its signature, and its values as real numbers."""


def in_stages(model: Model, calls: Sequence[Call]) -> Outputs:
    for subgraph in dict.fromkeys(call.entry.subgraph for call in calls):
        own = [(n, call.entry) for n, call in enumerate(calls) if call.entry.subgraph == subgraph]
        sweep = Sweep(model, subgraph, calls)
        outputs = set(sweep.graph.outputs)
        for stage in list(sweep.stages()):
            wanted = [tensor for op in stage for tensor in op.outputs if tensor in outputs]
            for (number, entry), values in zip(own, sweep.values(wanted), strict=True):
                for index, (_, tensor) in enumerate(entry.outputs):
                    if tensor in values:
                        yield number, index, to_real(values[tensor], tensor)


@dataclass(frozen=True)
class Speed:
    """`builtin_ops` are the ops of the main subgraph that XNNPACK did not take."""

    milliseconds: float
    builtin_ops: tuple[Op, ...] | None  # None if this version of LiteRT does not tell.


class TimedRun:
    """Runs a whole model as an application would. `speed` is set once all outputs are taken."""

    speed: Speed

    def __init__(self, source: Source) -> None:
        content = source.data.base
        is_whole = isinstance(content, bytes) and len(content) == source.size
        self._file = source.path or (content if isinstance(content, bytes) and is_whole else None)

    def __call__(self, model: Model, calls: Sequence[Call]) -> Outputs:
        runner, seconds = Runner(self._file or model), []
        with Progress("Running", len(calls), "sample") as progress:
            for number, call in enumerate(calls):
                entry, graph = call.entry, model.subgraphs[call.entry.subgraph]
                inputs, outputs = ([t for _, t in side] for side in (entry.inputs, entry.outputs))
                # Without a signature, the runner goes by the subgraph's order.
                order = (inputs, outputs) if entry.key else (graph.inputs, graph.outputs)
                feeds, start = dict(zip(inputs, call.load(), strict=True)), time.perf_counter()
                try:
                    results = runner.run(entry, [feeds[tensor] for tensor in order[0]])
                except RunError as error:
                    raise RunError(f"sample {number}: {error}") from None
                seconds.append(time.perf_counter() - start)
                made = dict(zip(order[1], results, strict=True))
                yield from ((number, at, to_real(made[t], t)) for at, t in enumerate(outputs))
                progress.advance()
        ops, left = model.subgraphs[0].ops, runner.builtin_ops()
        builtin = None if left is None else tuple(ops[at] for at in left if at < len(ops))
        # The first run pays for setting up, so it counts only if there is no other.
        self.speed = Speed(1000 * statistics.median(seconds[1:] or seconds), builtin)
