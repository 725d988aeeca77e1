"""Makes a model that is int8 already, or computes in float16, a plain float one for the planner."""

from collections.abc import Hashable, Iterator
from dataclasses import replace

import numpy as np

from tflite_quantizer.ops.constants import Adjusted, Constant, adjusted, find_constants, is_layout
from tflite_quantizer.ops.table import row_of
from tflite_quantizer.planning.draft import Request
from tflite_quantizer.planning.params_generator import ParamsGenerator
from tflite_quantizer.utils.graph.edit import GraphEditor
from tflite_quantizer.utils.graph.ir import Model, Op, Tensor
from tflite_quantizer.utils.modelfile.schema import TYPES

HALF, SINGLE = "FLOAT16", "FLOAT32"


def reopened(request: Request) -> Model:
    """The source. Layers that the rules then leave alone stay just as they were.

    Int8 weights count only under rules that go below 8 bits, since each rounding adds its error.
    """
    model, is_narrow = request.source.model, any(rule.may_be_narrow for rule in request.rules)
    closed = {op for op in model.ops() if _is_half(op) or (is_narrow and any(_codes(op, model)))}
    if not closed:
        return model
    plan = ParamsGenerator(_opened(model, closed), request.target).plan(
        request.rules, exact=request.exact
    )
    bits = {d.op.identity: d.form.bits for d in plan.decisions if d.form}
    most = 8 if any(bits.get(op.identity, 8) < 8 for op in closed) else 0
    return _opened(
        model, {op for op in closed if bits.get(op.identity, 16) <= (8 if _is_half(op) else most)}
    )


def _is_half(op: Op) -> bool:
    """A layer of a mixed-precision export. No kernel has float16 values and integer weights."""
    layout = row_of(op).weights
    return bool(layout and layout.use != "recurrent" and op.outputs and op.outputs[0].type == HALF)


def _codes(op: Op, model: Model) -> Iterator[tuple[int, Constant]]:
    """The operands of a float op that are stored as bytes."""
    if (layout := row_of(op).weights) and op.outputs and op.outputs[0].type in (HALF, SINGLE):
        known = find_constants(model)
        for at in layout.operands:
            if (tensor := op.operand(at)) in known and tensor and known[tensor].origin.quantization:
                yield at, known[tensor]


def _opened(model: Model, ops: set[Op]) -> Model:
    editor, known = GraphEditor(model), find_constants(model)
    values: dict[Hashable, Adjusted] = {}  # Signatures share weights, through tensors of their own.
    widened: dict[Tensor, Tensor] = {}
    for op in (op for op in model.ops() if op in ops):
        for at, constant in _codes(op, model):
            assert constant.grid is not None
            numbers = (
                np.asarray(a).tobytes() for a in (constant.grid.scale, constant.grid.zero_point)
            )
            key = (
                constant.storage,
                constant.shape,
                constant.transposes,
                constant.grid.axis,
                *numbers,
            )
            data = values[key] = values.get(key) or _dequantized(constant)
            editor.set_operand(op, at, Tensor(constant.origin.name, SINGLE, constant.shape, data))
        for at, tensor in enumerate(editor.current(op).inputs) if _is_half(op) else ():
            if tensor and tensor.type == HALF:
                if tensor not in widened:
                    wide = editor.like(tensor, "float32", type=SINGLE, data=None)
                    is_stored = tensor in known and tensor.data is not None
                    step = (
                        Op("DEQUANTIZE", (tensor,), (wide,), version=3)
                        if is_stored
                        else _cast(tensor, wide)
                    )
                    widened[tensor] = editor.insert(step, op)
                editor.set_operand(op, at, widened[tensor])
        if _is_half(op):
            editor.set_output(op, wide := editor.like(op.outputs[0], "float32", type=SINGLE))
            editor.insert(_cast(wide, op.outputs[0]), op, after=True)
    return editor.finish(is_layout)


def _cast(source: Tensor, result: Tensor) -> Op:
    types = {"in_data_type": TYPES.number(source.type), "out_data_type": TYPES.number(result.type)}
    return Op("CAST", (source,), (result,), "CastOptions", types, version=5)


def _dequantized(constant: Constant) -> Adjusted:
    """A tile at a time, where the scales go by rows."""
    grid, origin = constant.grid, constant.origin
    assert grid is not None
    scale, zero_point = (np.asarray(a, np.float32)[:, None] for a in (grid.scale, grid.zero_point))
    if constant.transposes or constant.is_sparse or (len(scale) > 1 and constant.grid_axis != 0):
        return adjusted(constant, lambda rows, at: rows)
    scale, zero_point = (np.broadcast_to(a, (constant.shape[0], 1)) for a in (scale, zero_point))
    return adjusted(
        Constant(replace(origin, quantization=None), constant.shape),
        lambda rows, at: (rows - zero_point[at:][: len(rows)]) * scale[at:][: len(rows)],
    )
