"""Hadamard rotation: a weight's columns and its inputs are rotated alike, which cancels out.

Where only attention and reshapes lie between two layers, the first one's rows do the rotating.
Other inputs are rotated by builtin ops, with one small matrix that all layers share.
"""

import math
from collections.abc import Container
from dataclasses import replace
from functools import cache, partial

import numpy as np

from tflite_quantizer.algorithms.grid import PER_TENSOR, Floats
from tflite_quantizer.algorithms.methods.hadamard import rotate
from tflite_quantizer.ops.constants import Constant, adjusted
from tflite_quantizer.passes import channels
from tflite_quantizer.passes.editor import Editor
from tflite_quantizer.planning.applicability import MIN_ROTATION, rotation_size
from tflite_quantizer.planning.bounds import Bounds
from tflite_quantizer.planning.columns import source_of
from tflite_quantizer.planning.draft import Draft
from tflite_quantizer.planning.plan import Decision
from tflite_quantizer.planning.rotation import trace_back
from tflite_quantizer.recipe.rule import Form
from tflite_quantizer.utils.errors import DataError
from tflite_quantizer.utils.graph.ir import Op, Tensor
from tflite_quantizer.utils.modelfile.schema import TYPES

# A larger rotation spreads outliers further. Its matrix takes 4 * size^2 bytes, and `size`
# multiplications for each input value, so by default it stays within 3% of the weights' bytes.
DEFAULT_SIZES, MATRIX_SHARE = (16, 128), 1 / 32


def rotate_columns(draft: Draft) -> Draft:
    editor = Editor(draft)
    rotated: dict[tuple[Tensor, int, Form | None], Tensor] = {}
    wanting = [decision for decision in draft.plan.decisions if "rotation" in decision.steps]
    nbytes = sum(d.weights[0].nbytes(d.form) for d in wanting if d.form)
    default = int(np.clip(np.sqrt(MATRIX_SHARE * nbytes / 4), *DEFAULT_SIZES))
    sizes: dict[int, int] = {}  # The readers of a weight agree, or it would be stored twice.
    for decision in wanting:
        storage, size = decision.storage, rotation_size(decision, default)
        sizes[storage] = min(sizes.get(storage, size), size)
    fixed = editor.shared
    for decision in wanting:
        size = sizes[decision.storage]
        op, source, form = decision.op, source_of(decision), _form(decision, editor)
        can_fold = not (draft.request.exact or decision.is_static or decision.storage in fixed)
        folded = _fold(source, size, fixed, editor) if can_fold and source else 0
        editor.rotate(op, decision.weights[0].operand, folded or size)
        if folded:
            continue
        if source is None:  # A table: its rows are turned back after the lookup.
            (result,) = op.outputs
            editor.set_output(op, rows := editor.like(result, "rotated"))
            for step in _rotation(rows, result, _matrix(size, True), editor):
                editor.add(step, op, form, after=True)
            continue
        if (key := (source, size, form)) not in rotated:
            rotated[key] = editor.like(source, "rotated")
            for step in _rotation(source, rotated[key], _matrix(size, False), editor):
                editor.add(step, op, form)
        editor.set_operand(op, op.inputs.index(source), rotated[key])
    return editor.done()


def _fold(source: Tensor, size: int, fixed: Container[int], editor: Editor) -> int:
    """Lets an earlier layer rotate `source`, if one can. Returns the size, or else 0."""
    trail = trace_back(source, editor.index, editor.constants)
    maker = editor.decisions.get(trail.maker) if trail.maker else None
    if not (maker and channels.has_rows(maker)) or maker.storage in fixed:
        return 0
    if (size := math.gcd(size, trail.run)) < MIN_ROTATION or any(map(editor.is_static, trail.ops)):
        return 0
    weights, old = maker.weights[0].constant, editor.current(maker.op)
    turned = adjusted(weights, partial(_turn_rows, weights, size))
    new = Tensor(editor.new_name(old.required(1), "rotated"), "FLOAT32", weights.shape, turned)
    editor.set_operand(maker.op, 1, new)
    if maker.bias:
        editor.rotate(maker.op, 2, size)
    for earlier in trail.ops:  # `compare` pairs tensors by name, and these hold other values now.
        editor.swapped[earlier.outputs[0]] = editor.like(earlier.outputs[0], "rotated")
    return size


def _turn_rows(weights: Constant, size: int, rows: Floats, first: int) -> Floats:
    """A tile may begin or end within a run of rows, and is then cut from the whole weight."""
    if first % size or len(rows) % size:
        return _turn_rows(weights, size, weights.floats(), 0)[first:][: len(rows)]
    return (_matrix(size, False) @ rows.reshape(-1, size, rows.shape[1])).reshape(rows.shape)


def observe_rotations(draft: Draft) -> Draft:
    """No statistics of a tensor tell its range after a rotation, so the model runs again."""
    from tflite_quantizer.calibration.observation import observe  # Data-free runs skip it.

    model = draft.plan.model
    if not draft.calls:
        raise DataError("a static rotation needs the samples themselves, not saved statistics")
    return replace(
        draft, bounds=Bounds(model, {**observe(model, draft.calls)[0], **draft.bounds.seen})
    )


def _form(decision: Decision, editor: Editor) -> Form | None:
    """The form of the ops that rotate. They keep their input's width, so that its outliers are
    spread before it is rounded. One int8 scale holds the matrix exactly."""
    source = source_of(decision)
    maker = editor.index.producers.get(source) if source else decision.op
    if maker and editor.is_static(maker) and decision.is_static:
        decision = editor.decisions[maker]
    elif editor.draft.plan.target.fallback.fragile == "float":
        return None
    activations = decision.form.activations if decision.form else None
    return Form("static", 8, PER_TENSOR, activations=activations) if activations else None


@cache
def _matrix(size: int, inverse: bool) -> Floats:
    forward = rotate(np.eye(size, dtype=np.float32), size)
    return np.ascontiguousarray(forward if inverse else forward.T)


def _rotation(source: Tensor, result: Tensor, matrix: Floats, editor: Editor) -> list[Op]:
    size = len(matrix)
    runs, turned = (
        editor.like(source, suffix, shape=(source.size // size, size), extra={})
        for suffix in ("runs", "turned")
    )
    flat = editor.constant(result, "runs_shape", np.array([-1, size], np.int32))
    weights = editor.constant(result, "hadamard", matrix)
    ops = [
        Op("RESHAPE", (source, flat), (runs,)),
        Op("FULLY_CONNECTED", (runs, weights, None), (turned,), "FullyConnectedOptions"),
    ]
    wanted = source.signature if -1 in source.signature else (-1, *source.shape[1:])
    if wanted.count(-1) == 1:
        shape = editor.constant(result, "shape", np.array(wanted, np.int32))
    else:
        shape = Tensor(editor.like(result, "shape").name, "INT32", (len(wanted),))
        options = {"out_type": TYPES.number("INT32")}
        ops.append(Op("SHAPE", (source,), (shape,), "ShapeOptions", options))
    return [*ops, Op("RESHAPE", (turned, shape), (result,))]
