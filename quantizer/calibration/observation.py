"""Observes every float activation of a model."""

from collections.abc import Container, Sequence
from dataclasses import replace

from tflite_quantizer.algorithms.activations.observer import Observed, Observer
from tflite_quantizer.data.samples import Call
from tflite_quantizer.execution.control_flow import calls_by_subgraph
from tflite_quantizer.execution.sweep import Sweep
from tflite_quantizer.ops.constants import find_constants
from tflite_quantizer.ops.table import row_of
from tflite_quantizer.utils.graph.ir import Model, Op, Subgraph, Tensor
from tflite_quantizer.utils.system.progress import Progress
from tflite_quantizer.utils.system.threads import read_ahead

# Wider tensors, such as a vocabulary's logits, get no per-channel statistics, to save memory.
MAX_CHANNELS = 1 << 15  # A round figure.


def observe(model: Model, calls: Sequence[Call], everything: bool = True) -> dict[Tensor, Observed]:
    """Statistics by tensor. Without `everything`, only for inputs of weight ops, no histograms."""
    sweeps = [Sweep(model, *pair) for pair in calls_by_subgraph(model, calls).items()]
    seen: dict[Tensor, Observed] = {}
    total = sum(len(sweep) * len(stage) for sweep in sweeps for stage in sweep.stages())
    with Progress("Calibrating", total, "op") as progress:
        for sweep in sweeps:
            seen |= _observe_subgraph(sweep, everything, progress)
    return seen


def _observe_subgraph(sweep: Sweep, everything: bool, progress: Progress) -> dict[Tensor, Observed]:
    multiplied, by_channel = _around_weights(sweep.graph, find_constants(sweep.model))
    seen: dict[Tensor, Observed] = {}
    for number, stage in enumerate(list(sweep.stages())):
        copies = {op.outputs[0]: op for op in stage if everything and _adds_nothing(op, by_channel)}
        observers = {
            tensor: Observer(everything, tensor in by_channel)
            for tensor in _activations(stage, () if number else sweep.graph.inputs)
            if tensor not in copies and (everything or tensor in multiplied)
        }
        # Leave one core free to compute the histograms.
        for values in read_ahead(sweep.values(observers), spare_cores=int(everything)):
            for tensor, observer in observers.items():
                observer.observe(values[tensor])
            progress.advance(len(stage))
        results = ((tensor, observer.result()) for tensor, observer in observers.items())
        seen |= {tensor: result for tensor, result in results if result.samples}
        for copy, op in copies.items():
            if original := seen.get(op.operands[0]):
                seen[copy] = original if _keeps_channels(op) else replace(original, channels=None)
    return seen


def _keeps_channels(op: Op) -> bool:
    return row_of(op).layout != "permuted" and op.operands[0].shape[-1:] == op.outputs[0].shape[-1:]


def _adds_nothing(op: Op, by_channel: Container[Tensor]) -> bool:
    """Whether the output holds just the input's values, so that its statistics can be copied."""
    return row_of(op).copies == "all" and (_keeps_channels(op) or op.outputs[0] not in by_channel)


def _activations(ops: Sequence[Op], inputs: Sequence[Tensor]) -> list[Tensor]:
    states = [tensor for op in ops for tensor in op.operands if tensor.is_variable]
    outputs = [tensor for op in ops for tensor in op.outputs]
    return [tensor for tensor in (*inputs, *states, *outputs) if tensor.type == "FLOAT32"]


def _around_weights(
    graph: Subgraph, constants: Container[Tensor]
) -> tuple[set[Tensor], set[Tensor]]:
    """The inputs of weight ops, and all tensors whose last axis may be a channel axis of one."""
    sources = {
        op: op.required(layout.source)
        for op in graph.ops
        if (layout := row_of(op).weights) and not layout.is_table
        if op.operand(1) in constants
    }
    widths = {t.shape[-1:] for op, source in sources.items() for t in (source, *op.outputs)}
    widths = {width for width in widths if width <= (MAX_CHANNELS,)}
    return set(sources.values()), {t for t in graph.tensors if t.shape[-1:] in widths}
