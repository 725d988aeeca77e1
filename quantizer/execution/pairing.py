"""Pairs the inputs and outputs of two models, which may differ in names and in number formats."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tflite_quantizer.data.calls import Call
from tflite_quantizer.utils.errors import ModelError
from tflite_quantizer.utils.graph.codes import from_real, real_range, to_real
from tflite_quantizer.utils.graph.ir import Model, Signature, Tensor
from tflite_quantizer.utils.system.spool import Parked, Spool
from tflite_quantizer.utils.text import count, quoted

Ports = tuple[tuple[str, Tensor], ...]
_REMEDY = "compare a model with one that was made from it"


def counterpart(entry: Signature, model: Model, other: Model) -> Signature:
    """The entry point of `other` that stands for `entry`, with its ports in the same order."""
    entries = other.entry_points()
    found = [candidate for candidate in entries if candidate.key == entry.key]
    if not found and len(entries) == len(model.entry_points()) == 1:
        found = list(entries)
    if not found:
        raise ModelError(f"the quantized model has no signature {entry.key!r}; {_REMEDY}")
    theirs = found[0]
    graph, other_graph = model.subgraphs[entry.subgraph], other.subgraphs[theirs.subgraph]
    return replace(
        theirs,
        inputs=_paired("input", entry.inputs, graph.inputs, theirs.inputs, other_graph.inputs),
        outputs=_paired(
            "output", entry.outputs, graph.outputs, theirs.outputs, other_graph.outputs
        ),
    )


def _paired(
    side: str,
    ours: Ports,
    order: tuple[Tensor, ...],
    theirs: Ports,
    their_order: tuple[Tensor, ...],
) -> Ports:
    """By name where the names agree, and else by position in the subgraph."""
    if len(ours) < len(order) == len(theirs) and dict(ours).keys() < dict(theirs).keys():
        theirs = tuple(port for port in theirs if port[0] in dict(ours))  # Only these are wanted.
    if len(ours) != len(theirs):
        raise ModelError(
            f"the float model has {count(len(ours), side)} and the quantized one {len(theirs)}; "
            + _REMEDY
        )
    named = dict(theirs)
    if len(named) == len(theirs) and named.keys() == dict(ours).keys():
        paired = tuple((name, named[name]) for name, _ in ours)
    else:
        ranked = sorted(range(len(ours)), key=lambda i: order.index(ours[i][1]))
        by_position = sorted(theirs, key=lambda port: their_order.index(port[1]))
        paired = tuple(by_position[ranked.index(i)] for i in range(len(ours)))
    for (name, a), (_, b) in zip(ours, paired, strict=True):
        is_fixed = a.shape and b.shape and -1 not in a.signature + b.signature
        if is_fixed and a.size != b.size:
            raise ModelError(
                f"the {side} {quoted(name)} has shape {list(a.shape)} in the float model and "
                f"{list(b.shape)} in the quantized one; {_REMEDY}"
            )
    return paired


def translated(calls: Sequence[Call], entry_for: Callable[[Signature], Signature]) -> list[Call]:
    """The calls as another model takes them. `entry_for` gives the counterpart of an entry."""
    spool, entries = Spool(), {entry: entry_for(entry) for entry in {c.entry for c in calls}}

    def feed(given: Parked, ours: Tensor, theirs: Tensor) -> Parked:
        if len({(t.type, t.shape, real_range(t)) for t in (ours, theirs)}) == 1:
            return given
        values = given.load()
        if values.shape == ours.shape and ours.size == theirs.size:
            values = values.reshape(theirs.shape)
        return spool.park(from_real(to_real(values, ours), theirs))

    def translate(call: Call) -> Call:
        entry = entries[call.entry]
        ours, theirs = ([tensor for _, tensor in e.inputs] for e in (call.entry, entry))
        return replace(call, entry=entry, feeds=tuple(map(feed, call.feeds, ours, theirs)))

    return list(map(translate, calls))
