"""From a draft with decisions and scales to the quantized graph."""

from dataclasses import replace

from tflite_quantizer.ops.constants import is_layout
from tflite_quantizer.ops.table import row_of
from tflite_quantizer.planning.draft import Draft
from tflite_quantizer.planning.formats import is_conversion
from tflite_quantizer.planning.plan import Decision
from tflite_quantizer.transformer.conversions import Converter
from tflite_quantizer.transformer.emitter import Emitter
from tflite_quantizer.transformer.encoding import Encodings
from tflite_quantizer.transformer.static import guard_float, rewrite_static
from tflite_quantizer.transformer.weights import rewrite_weights
from tflite_quantizer.utils.graph.ir import Op, Subgraph
from tflite_quantizer.utils.modelfile.metadata import mend_metadata

Decisions = dict[Op, Decision]


def transform(draft: Draft) -> Draft:
    model = draft.plan.model
    decisions = {decision.op: decision for decision in draft.plan.decisions if decision.form}
    emitter, encodings = Emitter(model), Encodings(draft)
    for graph in model.subgraphs:
        _rewrite(graph, draft, decisions, encodings, emitter)
    return replace(draft, output=mend_metadata(emitter.finish(is_layout), model))


def _rewrite(
    graph: Subgraph, draft: Draft, decisions: Decisions, encodings: Encodings, emitter: Emitter
) -> None:
    own, formats = [decisions[op] for op in graph.ops if op in decisions], draft.formats
    emitter.begin(graph, (d.op.inputs[weight.operand] for d in own for weight in d.weights))
    converter = Converter(emitter, formats, encodings) if formats else None
    for op in graph.ops:
        emitter.place = op
        if converter and is_conversion(op) and op.outputs[0] not in emitter.constants:
            converter.keep_conversion(op)
            emitter.edited[op] = None
            continue
        decision, new = decisions.get(op), converter.connect(op) if converter else op
        if decision:
            rewrite = rewrite_static if decision.is_static else rewrite_weights
            new = rewrite(new, decision, encodings, emitter)
        else:
            if formats and row_of(op).domain:
                new = guard_float(new, op, formats, draft.bounds.seen, emitter)
            new = new if draft.plan.target.has_float16 else _widened(new, emitter)
        emitter.edited[op] = new
    emitter.place = graph
    if converter:
        emitter.edges[graph] = converter.inputs, converter.outputs()


def _widened(op: Op, emitter: Emitter) -> Op:
    """For a target that cannot dequantize float16: the op with such constants as float32."""
    new = {}
    for index, tensor in enumerate(op.inputs):
        constant = emitter.constants.get(tensor) if tensor and tensor.type == "FLOAT32" else None
        is_folded = op.outputs and op.outputs[0] in emitter.constants
        if tensor and constant and constant.origin.type == "FLOAT16" and not is_folded:
            if tensor not in emitter.made:
                name = emitter.new_name(tensor, "float32")
                emitter.made[tensor] = replace(tensor, name=name, data=constant.floats())
            new[index] = emitter.made[tensor]
    return op.with_operands(new) if new else op
