"""Splits a vocabulary's weights in two, so that the rows of its first tokens can keep 8 bits.

Tokenizers list frequent tokens first. The first 2% of SmolLM2's take half of what it predicts.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tflite_quantizer.algorithms.grid import PER_CHANNEL
from tflite_quantizer.ops.constants import Adjusted, Constant, adjusted
from tflite_quantizer.ops.table import row_of
from tflite_quantizer.passes.editor import Editor
from tflite_quantizer.planning.draft import Draft
from tflite_quantizer.planning.forms import MIN_BLOCKWISE_ROWS
from tflite_quantizer.planning.plan import Decision
from tflite_quantizer.recipe.rule import Form
from tflite_quantizer.utils.graph.ir import Data, Op, Tensor
from tflite_quantizer.utils.grouping import group_by


def split_frequent_rows(draft: Draft) -> Draft:
    editor = Editor(draft)
    asking = (d for d in draft.plan.decisions if d.weights)
    for readers in group_by(asking, lambda decision: decision.storage).values():
        count, weights = readers[0].int8_rows, readers[0].weights[0].constant
        if not (0 < count <= weights.shape[0] - MIN_BLOCKWISE_ROWS and _are_plain(readers)):
            continue
        runs = range(count), range(count, weights.shape[0])
        parts = [(len(run), _rows(weights, run)) for run in runs]
        for decision in readers:
            old = decision.op.required(decision.weights[0].operand)
            first, rest = (
                Tensor(editor.new_name(old, name), "FLOAT32", (rows, weights.shape[1]), data)
                for name, (rows, data) in zip(("first", "rest"), parts, strict=True)
            )
            assert decision.form is not None
            wide = replace(decision.form, bits=8, block=PER_CHANNEL, full_range=False)
            editor.set_operand(decision.op, decision.weights[0].operand, rest)
            split = _split_lookup if row_of(decision.op).use == "lookup" else _split_layer
            split(decision, first, wide, editor)
    return editor.done()


def _are_plain(readers: Sequence[Decision]) -> bool:
    """Dynamic lookups and dense layers without a bias, of one matrix as it is stored."""

    def is_plain(d: Decision) -> bool:
        weight, shape = d.weights[0], d.op.outputs[0].signature
        is_simple = row_of(d.op).use == "lookup" or (
            row_of(d.op).use == "dense" and not d.op.operand(2)
        )
        is_matrix = (
            len(weight.constant.shape) == 2 and not weight.axis and _is_sliceable(weight.constant)
        )
        is_dynamic = d.form and d.form.mode == "dynamic" and d.int8_rows == readers[0].int8_rows
        return bool(
            is_simple and is_matrix and is_dynamic and shape and d.op.outputs[0].type == "FLOAT32"
        )

    return all(map(is_plain, readers))


def _is_sliceable(constant: Constant) -> bool:
    data = constant.origin.data
    if isinstance(data, Adjusted):
        return data.base.shape == constant.shape and _is_sliceable(data.base)
    return constant.is_view


def _rows(constant: Constant, run: range) -> Data:
    """As float32, and without a copy."""
    data, shape = constant.origin.data, (len(run), constant.shape[1])
    base = data.base if isinstance(data, Adjusted) else constant
    stored = base.load()[run.start : run.stop]
    part = Constant(replace(base.origin, shape=shape, data=stored), shape)
    if isinstance(data, Adjusted):
        return adjusted(part, lambda rows, at: data.adjust(rows, run.start + at))
    return stored if constant.origin.type == "FLOAT32" else adjusted(part, lambda rows, at: rows)


def _twin(op: Op, operands: dict[int, Tensor], result: Tensor) -> Op:
    inputs = op.with_operands(operands).inputs
    return Op(op.kind, inputs, (result,), op.options_type, op.options, op.version)


def _split_layer(decision: Decision, first: Tensor, wide: Form, editor: Editor) -> None:
    op, (result,) = decision.op, decision.op.outputs

    def part(name: str, width: int) -> Tensor:
        extra = {"shape_signature": (*result.signature[:-1], width)}
        return editor.like(result, name, shape=(*result.shape[:-1], width), extra=extra)

    parts = part("first", first.shape[0]), part("rest", result.shape[-1] - first.shape[0])
    editor.add(_twin(op, {1: first}, parts[0]), op, wide)
    editor.set_output(op, parts[1])
    axis = {"axis": len(result.shape) - 1}
    editor.add(Op("CONCATENATION", parts, (result,), "ConcatenationOptions", axis), op, after=True)


def _split_lookup(decision: Decision, first: Tensor, wide: Form, editor: Editor) -> None:
    """Each id is looked up in both parts, and the right row is chosen."""
    op, (result,), layout = decision.op, decision.op.outputs, row_of(decision.op).weights
    assert layout is not None
    ids, count = op.required(layout.source), first.shape[0]

    def step(kind: str, source: Tensor, number: int, **changes: object) -> Tensor:
        operand = editor.constant(ids, "split", np.array(number, source.type.lower()))
        options = "SubOptions" if kind == "SUB" else None
        made = editor.like(source, kind.lower(), **changes)
        return editor.add(Op(kind, (source, operand), (made,), options), op)

    extra = {"shape_signature": (*ids.signature, 1)}
    column = step("EXPAND_DIMS", ids, -1, shape=(*ids.shape, 1), extra=extra)
    is_first = step("LESS", column, count, type="BOOL")
    rows = editor.like(result, "first"), editor.like(result, "rest")
    operands = {layout.source: step("MINIMUM", ids, count - 1), decision.weights[0].operand: first}
    editor.add(_twin(op, operands, rows[0]), op, wide)
    editor.set_operand(op, layout.source, step("SUB", step("MAXIMUM", ids, count), count))
    editor.set_output(op, rows[1])
    editor.add(Op("SELECT_V2", (is_first, *rows), (result,)), op, after=True)
