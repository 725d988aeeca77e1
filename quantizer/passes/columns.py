"""Evens out the columns of a first layer that makes up for inputs of unlike sizes."""

import numpy as np

from tflite_quantizer.algorithms.activations.observer import Doubles
from tflite_quantizer.passes import channels
from tflite_quantizer.passes.editor import Editor
from tflite_quantizer.planning.columns import group_count, source_of
from tflite_quantizer.planning.draft import Draft
from tflite_quantizer.planning.flow import Flow
from tflite_quantizer.planning.reasons import Reason
from tflite_quantizer.planning.wide_values import first_layers


def powers_of_two(sizes: Doubles) -> Doubles:
    """Near each size's share of the largest. A column of zeros takes the smallest."""
    shares = np.maximum(sizes, sizes[sizes > 0].min()) / sizes.max()
    gains: Doubles = np.exp2(np.rint(np.log2(shares.clip(2.0**-60))))
    return gains


def even_out_columns(draft: Draft) -> Draft:
    """A MUL takes each column's size over, as a power of two, which changes no float's digits."""
    editor = Editor(draft)
    for op, _, sizes in first_layers(Flow(draft.plan.model)):
        decision = editor.decisions.get(op)
        if not decision or decision.reason is not Reason.RESCALED or not decision.form:
            continue
        source = source_of(decision)
        if source and channels.has_columns(decision, source) and group_count(decision, source) == 1:
            gains = powers_of_two(sizes)
            scaled = channels.rescaled(source, gains, editor)
            editor.add(channels.multiplication(source, gains, scaled, editor), op)
            editor.set_operand(op, op.inputs.index(source), scaled)
            channels.undo_in_columns(decision, gains, editor)
    return editor.done()
