"""Observes every float activation of a model."""

from collections.abc import Container, Sequence
from dataclasses import replace

from tflite_quantizer.algorithms.activations.observer import Observed, Observer
from tflite_quantizer.data.calls import Call
from tflite_quantizer.execution.batches import Batches
from tflite_quantizer.execution.control_flow import calls_by_subgraph, subgraphs_with_weights
from tflite_quantizer.execution.sweep import Sweep
from tflite_quantizer.ops.constants import find_constants
from tflite_quantizer.ops.table import row_of
from tflite_quantizer.utils.graph.ir import Model, Op, Subgraph, Tensor
from tflite_quantizer.utils.system.progress import Progress
from tflite_quantizer.utils.system.threads import read_ahead

# Wider tensors, such as a vocabulary's logits, get no per-channel statistics, to save memory.
MAX_CHANNELS = 1 << 15  # A round figure.


Seen = dict[Tensor, Observed]


def observe(model: Model, calls: Sequence[Call], everything: bool = True) -> tuple[Seen, Seen]:
    """Statistics by tensor: from all calls, and from those that are not held out.

    Without `everything`, only for inputs of weight ops, and without histograms.
    """
    by_subgraph = calls_by_subgraph(
        model, calls, None if everything else subgraphs_with_weights(model)
    )
    sweeps = [sweep for pair in by_subgraph.items() for sweep in Batches(model, *pair).sweeps]
    found: tuple[Seen, Seen] = {}, {}
    total = sum(len(sweep) * len(stage) for sweep in sweeps for stage in sweep.stages())
    with Progress("Calibrating", total, share=0.4 if everything else 0.2) as progress:
        for sweep in sweeps:
            parts: tuple[Seen, Seen] = {}, {}
            _observe_subgraph(sweep, everything, progress, parts)
            for seen, new in zip(found, parts, strict=True):
                seen.update(
                    {t: seen[t].merged(own) if t in seen else own for t, own in new.items()}
                )
    return found


def _observe_subgraph(
    sweep: Sweep, everything: bool, progress: Progress, found: Sequence[Seen]
) -> None:
    multiplied, by_channel = _around_weights(sweep.graph, find_constants(sweep.model))
    by_channel -= {t for t, shape in sweep.shapes.items() if shape[-1] != t.shape[-1]}
    for number, stage in enumerate(list(sweep.stages())):
        copies = {op.outputs[0]: op for op in stage if everything and _adds_nothing(op, by_channel)}
        observers = {
            tensor: [Observer(everything, tensor in by_channel) for _ in found]
            for tensor in _activations(stage, () if number else sweep.graph.inputs)
            if tensor not in copies and (everything or tensor in multiplied)
        }
        # Leave one core free to compute the histograms.
        samples = read_ahead(sweep.values(observers), spare_cores=int(everything))
        for call, values in zip(sweep.own_calls, samples, strict=True):
            for tensor, (whole, *partial) in observers.items():
                whole.observe(values[tensor], *([] if call.is_held_out else partial))
            progress.advance(len(stage))
        for at, seen in enumerate(found):
            results = ((tensor, own[at].result()) for tensor, own in observers.items())
            seen.update((tensor, result) for tensor, result in results if result.samples)
            for copy, op in copies.items():
                if original := seen.get(op.operands[0]):
                    seen[copy] = (
                        original if _keeps_channels(op) else replace(original, channels=None)
                    )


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
