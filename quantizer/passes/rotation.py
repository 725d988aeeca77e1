"""Hadamard rotation: a weight's columns and its inputs are rotated alike, which cancels out.

The inputs are rotated by builtin ops, with one small matrix that all layers share.
"""

from dataclasses import replace
from functools import cache

import numpy as np

from tflite_quantizer.algorithms.grid import PER_TENSOR, Floats
from tflite_quantizer.algorithms.methods.hadamard import rotate
from tflite_quantizer.passes.editor import Editor
from tflite_quantizer.planning.applicability import rotation_size
from tflite_quantizer.planning.bounds import Bounds
from tflite_quantizer.planning.columns import source_of
from tflite_quantizer.planning.draft import Draft
from tflite_quantizer.planning.plan import Decision
from tflite_quantizer.recipe.rule import Form
from tflite_quantizer.utils.errors import DataError
from tflite_quantizer.utils.graph.ir import Op, Tensor
from tflite_quantizer.utils.modelfile.schema import TYPES

# A larger rotation spreads outliers further. Its matrix takes 4 * size^2 bytes, and `size`
# multiplications for each input value, so by default it stays within 3% of the weights' bytes.
DEFAULT_SIZES, MATRIX_SHARE = (16, 128), 1 / 32


def rotate_columns(draft: Draft) -> Draft:
    editor, matrix = Editor(draft), cache(_matrix)
    rotated: dict[tuple[Tensor, int, Form | None], Tensor] = {}
    wanting = [decision for decision in draft.plan.decisions if "rotation" in decision.steps]
    nbytes = sum(d.weights[0].nbytes(d.form) for d in wanting if d.form)
    default = int(np.clip(np.sqrt(MATRIX_SHARE * nbytes / 4), *DEFAULT_SIZES))
    sizes: dict[int, int] = {}  # The readers of a weight agree, or it would be stored twice.
    for decision in wanting:
        storage, size = decision.storage, rotation_size(decision, default)
        sizes[storage] = min(sizes.get(storage, size), size)
    for decision in wanting:
        size = sizes[decision.storage]
        op, source, form = decision.op, source_of(decision), _form(decision, editor)
        editor.rotate(op, decision.weights[0].operand, size)
        if source is None:  # A table: its rows are turned back after the lookup.
            (result,) = op.outputs
            editor.set_output(op, rows := editor.like(result, "rotated"))
            for step in _rotation(rows, result, matrix(size, True), editor):
                editor.add(step, op, form, after=True)
            continue
        if (key := (source, size, form)) not in rotated:
            rotated[key] = editor.like(source, "rotated")
            for step in _rotation(source, rotated[key], matrix(size, False), editor):
                editor.add(step, op, form)
        editor.set_operand(op, op.inputs.index(source), rotated[key])
    return editor.done()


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
