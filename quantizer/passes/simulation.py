"""The float model with the rounding and clipping of its integer activations."""

from collections.abc import Mapping
from dataclasses import replace

from tflite_quantizer.planning.formats import Format
from tflite_quantizer.targets.versions import dequantize_version
from tflite_quantizer.utils.graph.edit import GraphEditor
from tflite_quantizer.utils.graph.ir import Model, Op, Tensor


def with_rounding(model: Model, formats: Mapping[Tensor, Format]) -> Model:
    """Each of these tensors keeps its identity, and now holds the rounded values. int16 is fine
    enough to leave out."""
    editor = GraphEditor(model)
    for op in model.ops():
        outputs = list(op.outputs)
        for at, tensor in enumerate(op.outputs):
            if (given := formats.get(tensor)) and given.type == "INT8":
                outputs[at] = exact = editor.like(tensor, "exact")
                codes = editor.like(tensor, "codes", type="INT8", quantization=given.quantization())
                back = Op("DEQUANTIZE", (codes,), (tensor,), version=dequantize_version("INT8"))
                editor.insert(Op("QUANTIZE", (exact,), (codes,)), op, after=True)
                editor.insert(back, op, after=True)
                editor.edited[op] = replace(op, outputs=tuple(outputs))
    return editor.finish(lambda op: False)
