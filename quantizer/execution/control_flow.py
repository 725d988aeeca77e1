"""Samples for the subgraphs that ops call. LiteRT shows only a loop's last turn, so each call is
recorded and replayed."""

from collections.abc import Container, Iterator, Sequence

from tflite_quantizer.data.calls import Call
from tflite_quantizer.execution.runtime import Runner
from tflite_quantizer.execution.sweep import (
    STATE_TYPES,
    Sweep,
    nameless_entry,
    standalone,
    with_setup,
)
from tflite_quantizer.ops.table import row_of
from tflite_quantizer.utils.graph.codes import Array
from tflite_quantizer.utils.graph.ir import Model, Op
from tflite_quantizer.utils.system.spool import Spool


def subgraphs_with_weights(model: Model) -> set[int]:
    """Those that have an op with weights, or that call one which has."""
    found = {at for at, g in enumerate(model.subgraphs) if any(row_of(op).weights for op in g.ops)}
    callees = [{index for op in graph.ops for index in op.callees} for graph in model.subgraphs]
    while more := {at for at, own in enumerate(callees) if own & found} - found:
        found |= more
    return found


def calls_by_subgraph(
    model: Model, calls: Sequence[Call], among: Container[int] | None = None
) -> dict[int, Sequence[Call]]:
    """What to sweep each subgraph with. One that never runs is absent, and so may be the called
    ones that are not `among` some."""
    found: dict[int, Sequence[Call]] = {call.entry.subgraph: calls for call in calls}
    recorder = _Recorder(model, range(len(model.subgraphs)) if among is None else among)
    wave = dict(found)
    for _ in model.subgraphs:  # Calls nest no deeper, unless they are recursive.
        deeper: dict[int, list[Call]] = {}
        for index, outer in wave.items():
            for call in recorder.calls_from(Sweep(model, index, outer)):
                deeper.setdefault(call.entry.subgraph, []).append(call)
        if not deeper:
            break
        wave = dict(deeper)
        found |= {index: [*found.get(index, ()), *new] for index, new in deeper.items()}
    return found


class _Recorder:
    def __init__(self, model: Model, among: Container[int]) -> None:
        self.model, self.among, self.spool = model, among, Spool()
        self.entries = [nameless_entry(i, graph) for i, graph in enumerate(model.subgraphs)]

    def calls_from(self, sweep: Sweep) -> Iterator[Call]:
        for stage in list(sweep.stages()):
            callers = [op for op in stage if row_of(op).calls and _is_replayable(op)]
            callers = [op for op in callers if any(index in self.among for index in op.callees)]
            wanted = {tensor for op in callers for tensor in op.operands if sweep.has(tensor)}
            if not callers:
                continue
            fixed = {t: sweep.constant(t) for op in callers for t in op.operands if t not in wanted}
            loops = {op: self._loop(op) for op in callers if op.kind == "WHILE"}
            for values in sweep.values(wanted):
                for op in callers:
                    operands = [values[t] if t in values else fixed[t] for t in op.operands]
                    if op.kind == "WHILE":
                        yield from self._turns(op, operands, *loops[op])
                    elif op.kind == "IF":
                        yield self._call(op.callees[0 if operands[0].all() else 1], operands[1:])
                    else:
                        yield self._call(op.callees[0], operands)

    def _call(self, index: int, operands: Sequence[Array]) -> Call:
        return Call(self.entries[index], tuple(map(self.spool.park, operands)))

    def _loop(self, op: Op) -> list[Runner]:
        return [standalone(self.model, with_setup(self.model, index)) for index in op.callees]

    def _turns(self, op: Op, state: list[Array], condition: Runner, body: Runner) -> Iterator[Call]:
        condition_index, body_index = op.callees
        while True:
            call = self._call(condition_index, state)
            yield call
            if not condition.run(self.entries[condition_index], state)[0].all():
                return
            yield Call(self.entries[body_index], call.feeds)
            state = body.run(self.entries[body_index], state)


def _is_replayable(op: Op) -> bool:
    """Handles of variables and tensor lists cannot pass through Python."""
    return all(tensor.type not in STATE_TYPES for tensor in op.operands)
