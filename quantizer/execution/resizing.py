"""A model for shorter inputs than it was exported for, such as the used part of a KV cache.

Each op's new shapes follow from its operands' old and new ones, so any part of a graph can be
resized by itself.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tflite_quantizer.data.calls import Call
from tflite_quantizer.execution.runtime import RunError
from tflite_quantizer.ops.constants import integers
from tflite_quantizer.ops.table import row_of
from tflite_quantizer.utils.graph.edit import GraphEditor
from tflite_quantizer.utils.graph.ir import Model, Op, Subgraph, Tensor

Shape = tuple[int, ...]
Shapes = dict[Tensor, Shape]
Outcome = tuple[Shape, Mapping[int, Sequence[int]]]
"""The shape of an op's output, and new values for some of its integer operands."""


class ResizeError(RunError):
    """Some op depends on the length that the model was exported for."""


def short_inputs(calls: Iterable[Call]) -> Shapes:
    """The inputs that the calls feed at another length than the model allows."""
    firsts = {call.entry.subgraph: call for call in calls}.values()
    return {
        tensor: feed.shape
        for call in firsts
        for (_, tensor), feed in zip(call.entry.inputs, call.feeds, strict=True)
        if len(feed.shape) == len(tensor.shape) and feed.shape != tensor.shape
        if -1 not in tensor.signature
    }


def resized(model: Model, given: Mapping[Tensor, Shape]) -> Model:
    """`given` has the new shapes of some inputs."""
    if not given:
        return model
    editor, shapes = GraphEditor(model), Shapes()
    for graph in model.subgraphs:
        if own := {tensor: given[tensor] for tensor in graph.inputs if tensor in given}:
            shapes |= new_shapes(model, graph, own, editor)
    for tensor, shape in shapes.items():
        extra = {key: value for key, value in tensor.extra.items() if key != "shape_signature"}
        editor.swapped[tensor] = replace(tensor, shape=shape, extra=extra)
    return editor.finish(lambda op: False)


def new_shapes(
    model: Model, graph: Subgraph, given: Mapping[Tensor, Shape], editor: GraphEditor | None = None
) -> Shapes:
    """Of all tensors that change. An `editor` gets the operands that have to."""
    shapes = dict(given)
    for op in graph.ops if given else ():
        if shapes.keys().isdisjoint(op.operands):
            continue
        new = [shapes.get(tensor, tensor.shape) for tensor in op.operands]
        operands: Mapping[int, Sequence[int]] = {}
        try:
            if op.kind == "STABLEHLO_COMPOSITE":
                body = model.subgraphs[op.callees[0]]
                own = {t: n for t, n in zip(body.inputs, new, strict=True) if n != t.shape}
                shapes |= new_shapes(model, body, own, editor)
                made = [shapes.get(tensor, tensor.shape) for tensor in body.outputs]
            else:
                if op.kind not in _RULES:
                    new = _cropped(op, new, editor)
                shape, operands = _RULES.get(op.kind, _elementwise)(op, new)
                made = [shape]
            shapes |= {t: n for t, n in zip(op.outputs, made, strict=True) if n != t.shape}
        except (ValueError, TypeError, LookupError):
            raise ResizeError(f"a {op.label} op cannot take the shapes {new}") from None
        for index, values in operands.items():
            old, array = op.required(index), np.array(values, op.required(index).type.lower())
            if editor:
                editor.set_operand(op, index, editor.constant(old, "short", array))
    return shapes


def _cropped(op: Op, new: Sequence[Shape], editor: GraphEditor | None) -> list[Shape]:
    """The operands' shapes, once those are cut that still have the old length, as a mask has that
    the model makes from the positions."""
    pairs = zip((tensor.shape for tensor in op.operands), new, strict=True)
    lengths = {
        (at - len(a), a[at]): b[at] for a, b in pairs for at in range(len(a)) if a[at] != b[at]
    }
    wanted = [tuple(lengths.get((at - len(n), own), own) for at, own in enumerate(n)) for n in new]
    for tensor, shape, cut in zip(op.operands, new, wanted, strict=True):
        if editor and cut != shape:
            ends = (
                editor.constant(tensor, "crop", np.array(v, np.int32))
                for v in ([0] * len(cut), cut)
            )
            part = editor.like(tensor, "short", shape=cut, data=None, extra={})
            editor.insert(Op("SLICE", (tensor, *ends), (part,)), op)
            editor.set_operand(op, op.inputs.index(tensor), part)
    return wanted


def _constant(op: Op, index: int) -> list[int]:
    if (values := integers(op.operand(index))) is None:
        raise ValueError
    return values


def _elementwise(op: Op, new: Sequence[Shape]) -> Outcome:
    row, old = row_of(op), np.broadcast_shapes(*(tensor.shape for tensor in op.operands))
    has_axes = any(integers(tensor) is not None for tensor in op.operands[1:]) and not row.compares
    if row.inputs is None or row.weights or has_axes or old != op.outputs[0].shape:
        raise ValueError
    return np.broadcast_shapes(*new), {}


def _product(op: Op, new: Sequence[Shape]) -> Outcome:
    (rows, inner), (other, columns) = (
        shape[-2:][:: -1 if op.options.get(flag) else 1]
        for shape, flag in zip(new, ("adj_x", "adj_y"), strict=True)
    )
    if inner != other:
        raise ValueError
    return (*np.broadcast_shapes(new[0][:-2], new[1][:-2]), rows, columns), {}


def _update(op: Op, new: Sequence[Shape]) -> Outcome:
    if any(part > whole for whole, part in zip(new[0], new[1], strict=True)):
        raise ValueError
    return new[0], {}


def _join(op: Op, new: Sequence[Shape]) -> Outcome:
    axis = op.options.get("axis", 0) % len(new[0])
    (rest,) = {shape[:axis] + shape[axis + 1 :] for shape in new}
    return (*rest[:axis], sum(shape[axis] for shape in new), *rest[axis:]), {}


def _changes(op: Op, new: Sequence[Shape]) -> list[tuple[int, int, int]]:
    """Each axis of the first operand that changes, with its old and its new length."""
    pairs = enumerate(zip(op.operands[0].shape, new[0], strict=True))
    return [(axis, before, after) for axis, (before, after) in pairs if before != after]


def _reshape(op: Op, new: Sequence[Shape]) -> Outcome:
    """An axis that changes must stay one axis."""
    old, shape = op.operands[0].shape, list(made := op.outputs[0].shape)
    places = {(math.prod(made[:axis]), length): axis for axis, length in enumerate(made)}
    for axis, before, after in _changes(op, new):
        shape[places[math.prod(old[:axis]), before]] = after
    return tuple(shape), {1: shape} if op.kind == "RESHAPE" else {}


def _repeat(op: Op, new: Sequence[Shape]) -> Outcome:
    shape = list(op.outputs[0].shape)
    for axis, before, after in _changes(op, new):
        if shape[axis - len(new[0])] != before:
            raise ValueError
        shape[axis - len(new[0])] = after
    return tuple(shape), {1: shape} if op.kind == "BROADCAST_TO" else {}


def _reduction(op: Op, new: Sequence[Shape]) -> Outcome:
    axes, keeps = {axis % len(new[0]) for axis in _constant(op, 1)}, op.options.get("keep_dims")
    return tuple(1 if a in axes else n for a, n in enumerate(new[0]) if keeps or a not in axes), {}


def _slice(op: Op, new: Sequence[Shape]) -> Outcome:
    """What was left out lies at the front: a slice that starts there shrinks, and others move."""
    starts, shape = _constant(op, 1), list(op.outputs[0].shape)
    for axis, before, after in _changes(op, new):
        (starts if starts[axis] else shape)[axis] -= before - after
        if starts[axis] < 0 or shape[axis] < 1:
            raise ValueError
    return tuple(shape), {1: starts, 2: shape}


_RULES: dict[str, Callable[[Op, Sequence[Shape]], Outcome]] = {
    "BATCH_MATMUL": _product,
    "DYNAMIC_UPDATE_SLICE": _update,
    "CONCATENATION": _join,
    "TRANSPOSE": lambda op, new: (tuple(new[0][axis] for axis in _constant(op, 1)), {}),
    "SLICE": _slice,
    **dict.fromkeys(("RESHAPE", "SQUEEZE", "EXPAND_DIMS"), _reshape),
    **dict.fromkeys(("BROADCAST_TO", "TILE"), _repeat),
    **dict.fromkeys(("SUM", "REDUCE_MAX", "REDUCE_ANY", "REDUCE_ALL"), _reduction),
}
