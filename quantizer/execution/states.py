"""Caches and states: outputs that the caller feeds back. They count through their effect."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from tflite_quantizer.data.calls import Call
from tflite_quantizer.execution.tracing import Tracer
from tflite_quantizer.ops.table import row_of
from tflite_quantizer.utils.graph.ir import Model, Tensor
from tflite_quantizer.utils.graph.links import find_links, tensor_at
from tflite_quantizer.utils.system.spool import Parked

MAX_STEPS = 4  # Each costs a run of both models. A few show whether a state is usable.
MAX_FOLLOWERS = 16  # Of one prefill. Each gives one row of logits, and a few would mislead.

Stored = Mapping[tuple[int, int], Parked]
"""Outputs as real numbers, by the number of the call and that of the output."""
Step = tuple[int, Call, dict[int, int]]
"""The number of a call, a later call, and which output of the first feeds each state input."""


def find_states(
    model: Model, tracer: Tracer, calls: Sequence[Call], sequence: Sequence[Call], expected: Stored
) -> dict[Tensor, set[Tensor]]:
    """The outputs that are states, each with the inputs that it goes to. `calls` are among those
    of `sequence`."""
    states: defaultdict[Tensor, set[Tensor]] = defaultdict(set)
    for link in find_links(model):
        for port in (end for end in link if not isinstance(end, Tensor)):
            states[tensor_at(port)].update(end for end in link if isinstance(end, Tensor))
    for entry in {call.entry for call in calls}:
        inputs = {tensor for _, tensor in entry.inputs}
        for _, output in entry.outputs:
            if (source := _updated(output, tracer)) in inputs and source:
                states[output].add(source)
    # In a recorded loop, a state's values come back as the next call's input.
    after = dict(zip(map(id, sequence), sequence[1:], strict=False))
    for number, call in list(enumerate(calls))[:MAX_STEPS]:
        later = after.get(id(call))
        for index, (_, output) in enumerate(call.entry.outputs):
            if later and output not in states and (made := expected.get((number, index))):
                feeds = zip(later.entry.inputs, later.feeds, strict=True)
                if same := {tensor for (_, tensor), feed in feeds if _is_same(made, feed)}:
                    states[output] = same
    return dict(states)


def _updated(tensor: Tensor, tracer: Tracer) -> Tensor | None:
    """The tensor of which this one is a copy with a slice replaced, or with new rows appended."""
    is_updated, shape = False, tensor.shape
    while op := tracer.index.producers.get(tensor):
        row, data = row_of(op), tracer.data(op)
        is_appended = row.joins and data and 2 * data[0].size > op.outputs[0].size
        if is_appended and data[0].shape[:-1] == shape[:-1] and data[0].size < math.prod(shape):
            return None  # New columns are features beside the input, and cannot be fed back.
        is_updated |= op.kind == "DYNAMIC_UPDATE_SLICE" or bool(is_appended and len(data) == 2)
        if not (data and (row.copies or row.layout)):
            return None
        tensor = data[0]
    return tensor if is_updated else None


def _is_same(made: Parked, feed: Parked) -> bool:
    if (made.shape, made.dtype) != (feed.shape, feed.dtype) or made.dtype.kind != "f":
        return False
    a, b = made.load(), feed.load()
    return a.size > 1 and bool(a.any()) and np.allclose(a, b, 1e-3, 1e-4 * np.abs(a).max())


def next_steps(
    states: Mapping[Tensor, set[Tensor]],
    calls: Sequence[Call],
    sequence: Sequence[Call],
    expected: Stored,
) -> list[Step]:
    """For a few calls, what follows them, reads their states and has other outputs to show: the
    next call, or all later ones of the same passage."""
    found, places = dict[int, list[Step]](), {id(call): at for at, call in enumerate(sequence)}
    for number, call in enumerate(calls):
        rest = (sequence[at] for at in range(places[id(call)] + 1, len(sequence)))
        followers = (
            [next(rest, call)]
            if call.passage is None
            else (c for c in rest if c.passage == call.passage)
        )
        for later in (own for own in followers if not own.carried):  # A stream shows it by itself.
            routes = {
                at: index
                for index, (_, output) in enumerate(call.entry.outputs)
                for at, ((_, tensor), feed) in enumerate(
                    zip(later.entry.inputs, later.feeds, strict=True)
                )
                if tensor in states.get(output, ()) and (made := expected.get((number, index)))
                if made.shape == feed.shape
            }
            if routes and any(output not in states for _, output in later.entry.outputs):
                found.setdefault(number, []).append((number, later, routes))
    # Each signature's states get a turn before any gets a second.
    firsts = {calls[number].entry.key: number for number in reversed(found)}
    chosen = islice(dict.fromkeys([*firsts.values(), *found]), MAX_STEPS)
    return [step for number in chosen for step in found[number][:MAX_FOLLOWERS]]


def continued(steps: Sequence[Step], outputs: Stored) -> list[Call]:
    """The later calls, on the states among one model's own `outputs`."""
    return [
        replace(
            later,
            feeds=tuple(
                outputs.get((number, routes.get(at, -1)), feed)
                for at, feed in enumerate(later.feeds)
            ),
        )
        for number, later, routes in steps
    ]
