"""Pins an open batch axis, as Keras exports it, to its stored length for targets without
run-time shapes."""

from dataclasses import replace

import numpy as np

from tflite_quantizer.utils.graph.ir import Model, Op, Subgraph, Tensor

# An open axis is stored as 1, which is untrue after an op that multiplies it.
_KEEP_SIZE = ("RESHAPE", "CONCATENATION", "PACK")
_MULTIPLY = ("SPACE_TO_BATCH_ND", "TILE")
# The operand that spells out the result's shape, which Keras computes from the batch.
_SHAPE_OPERANDS = {"RESHAPE": 1, "TRANSPOSE_CONV": 0}


def pin_batch(model: Model) -> Model:
    """`model` itself if it has no open axis, or others than the batch."""
    tensors = [tensor for graph in model.subgraphs for tensor in graph.tensors]
    new = {t: replace(t, extra=_without_signature(t)) for t in tensors if -1 in t.signature}
    if not new or any(-1 in t.signature[1:] for t in new):
        return model
    if not all(_stored_shape_holds(op) for op in model.ops() if new.keys() & op.outputs):
        return model
    signatures = tuple(
        replace(
            signature,
            inputs=tuple((name, new.get(t, t)) for name, t in signature.inputs),
            outputs=tuple((name, new.get(t, t)) for name, t in signature.outputs),
        )
        for signature in model.signatures
    )
    graphs = tuple(_pinned(graph, new) for graph in model.subgraphs)
    return replace(model, subgraphs=graphs, signatures=signatures)


def _without_signature(tensor: Tensor) -> dict[str, object]:
    return {key: value for key, value in tensor.extra.items() if key != "shape_signature"}


def _stored_shape_holds(op: Op) -> bool:
    sources = op.operands[:1] if op.kind == "RESHAPE" else op.operands
    if op.kind in _KEEP_SIZE:
        return sum(tensor.size for tensor in sources) == op.outputs[0].size
    return op.kind not in _MULTIPLY


def _pinned(graph: Subgraph, new: dict[Tensor, Tensor]) -> Subgraph:
    def swapped(tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(new.get(tensor, tensor) for tensor in tensors)

    from_shapes: set[Tensor | None] = set()
    for op in graph.ops:
        computed = {tensor for tensor in op.operands if tensor.data is None}
        if op.kind == "SHAPE" or (computed and computed <= from_shapes):
            from_shapes.update(op.outputs)
    needed: set[Tensor | None] = set(graph.outputs)
    ops = []
    for op in reversed(graph.ops):
        if op.outputs and from_shapes.issuperset(op.outputs) and needed.isdisjoint(op.outputs):
            continue
        if op.kind in _SHAPE_OPERANDS and op.operand(at := _SHAPE_OPERANDS[op.kind]) in from_shapes:
            shape = np.array(op.outputs[0].shape, "<i4")
            op = op.with_operands({at: Tensor(op.required(at).name, "INT32", shape.shape, shape)})
        needed.update(op.inputs)
        inputs = tuple(tensor and new.get(tensor, tensor) for tensor in op.inputs)
        ops.append(replace(op, inputs=inputs, outputs=swapped(op.outputs)))
    return replace(graph, tensors=swapped(graph.tensors)).with_ops(
        reversed(ops), inputs=swapped(graph.inputs), outputs=swapped(graph.outputs)
    )
