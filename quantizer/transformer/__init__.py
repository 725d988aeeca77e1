"""Carries out a plan. Builds a new graph whose weights are computed as it is written."""

from collections.abc import Mapping
from dataclasses import replace

from tflite_quantizer.planning.formats import Formats, is_conversion
from tflite_quantizer.planning.plan import Decision, Plan
from tflite_quantizer.transformer.conversions import Converter
from tflite_quantizer.transformer.emitter import Rewriter
from tflite_quantizer.transformer.encoding import Encodings
from tflite_quantizer.transformer.static import DOMAINS, guard_float, rewrite_static
from tflite_quantizer.transformer.weights import rewrite_weights
from tflite_quantizer.utils.graph.ir import Model, Op, Signature, Subgraph
from tflite_quantizer.utils.modelfile.metadata import mend_metadata


def transform(plan: Plan) -> Model:
    model = plan.model
    decisions = {decision.op: decision for decision in plan.decisions if decision.form}
    encodings = Encodings(plan)
    taken = {tensor.name for graph in model.subgraphs for tensor in graph.tensors}
    graphs = tuple(
        _rewrite(Rewriter(graph, taken), decisions, plan.formats, encodings)
        for graph in model.subgraphs
    )
    signatures = tuple(
        _rebind(signature, model.subgraphs[signature.subgraph], graphs[signature.subgraph])
        for signature in model.signatures
    )
    result = replace(model, subgraphs=graphs, signatures=signatures)
    return mend_metadata(result, model)


def _rewrite(
    rewriter: Rewriter,
    decisions: Mapping[Op, Decision],
    formats: Formats | None,
    encodings: Encodings,
) -> Subgraph:
    graph = rewriter.graph
    own = [decisions[op] for op in graph.ops if op in decisions]
    rewriter.vacate(d.op.inputs[weight.operand] for d in own for weight in d.weights)
    converter = Converter(rewriter, formats, encodings) if formats else None
    for op in graph.ops:
        if converter and is_conversion(op):
            converter.keep_conversion(op)
            continue
        decision, connected = decisions.get(op), converter.connect(op) if converter else op
        if decision is None:
            if formats and op.kind in DOMAINS:
                connected = guard_float(connected, op, formats, encodings.observed, rewriter)
            rewriter.ops.append(_widened(connected, rewriter) if encodings.for_micro else connected)
        elif decision.form and decision.form.activations:
            rewrite_static(connected, decision, encodings, rewriter)
        else:
            rewrite_weights(connected, decision, encodings, rewriter)
    if converter:
        return rewriter.finish(inputs=converter.inputs, outputs=converter.outputs())
    return rewriter.finish()


def _widened(op: Op, rewriter: Rewriter) -> Op:
    """Micro cannot dequantize float16, so a float op gets such constants as float32."""
    new = {}
    for index, tensor in enumerate(op.inputs):
        constant = rewriter.constants.get(tensor) if tensor and tensor.type == "FLOAT32" else None
        is_folded = op.outputs and op.outputs[0] in rewriter.constants
        if tensor and constant and constant.origin.type == "FLOAT16" and not is_folded:
            if tensor not in rewriter.made:
                name = rewriter.new_name(tensor, "float32")
                rewriter.made[tensor] = replace(tensor, name=name, data=constant.floats())
            new[index] = rewriter.made[tensor]
    return op.with_operands(new) if new else op


def _rebind(signature: Signature, old: Subgraph, new: Subgraph) -> Signature:
    inputs = dict(zip(old.inputs, new.inputs, strict=True))
    outputs = dict(zip(old.outputs, new.outputs, strict=True))
    return replace(
        signature,
        inputs=tuple((name, inputs.get(tensor, tensor)) for name, tensor in signature.inputs),
        outputs=tuple((name, outputs.get(tensor, tensor)) for name, tensor in signature.outputs),
    )
