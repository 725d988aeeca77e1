"""Why a layer adds error, and the recipe rule that would mend it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from tflite_quantizer.algorithms.activations.observer import MASK_LEVEL
from tflite_quantizer.comparison.layer_error import Coverage, Measured
from tflite_quantizer.comparison.matching import Segment
from tflite_quantizer.ops.table import row_of
from tflite_quantizer.recipe.rule import Rule
from tflite_quantizer.recipe.scopes import Scopes
from tflite_quantizer.utils.graph.index import GraphIndex
from tflite_quantizer.utils.graph.ir import Op, Subgraph, Tensor
from tflite_quantizer.utils.modelfile.schema import type_bits

# Round figures, not tuned. Lower thresholds name these two causes more often.
OUTLIER = 8.0  # A channel this many times a typical one takes three bits from the others.
MAX_SLACK = 4.0  # A range this many times what the values span wastes two bits.
MAX_READERS = 8  # A suggested rule stops taking in downstream ops at about this many.

# The remedies, before they get a regex.
FLOAT, FLOAT16, A16 = Rule.no_quantize(), Rule.float16(), Rule.static(activation_bits=16)
INT8 = {"static": Rule.static(), "dynamic": Rule.dynamic(), "weight-only": Rule.weight_only()}

Outliers = Mapping[Tensor, tuple[int, float]]


@dataclass(frozen=True)
class Diagnosis:
    """`cause` is a fixed word for programs, and `explanation` a sentence for people."""

    cause: str
    explanation: str
    rule: Rule | None


class Diagnoser:
    """Diagnoses the layers of one subgraph."""

    def __init__(self, graph: Subgraph, scopes: Scopes) -> None:
        self._users, self._scopes = GraphIndex(graph).users, scopes

    def diagnose(self, measured: Measured, weights: Tensor | None, outliers: Outliers) -> Diagnosis:
        """`weights` are as the quantized model stores them. `outliers` is for earlier tensors."""
        segment = measured.segment
        if segment.op.callees:
            return Diagnosis("subgraph", "The error arises in the subgraphs that it runs.", None)
        if found := _of_input(measured.input_coverage, segment):
            return self._for(found, segment.ops)
        if found := self._of_output(measured, weights):
            return found
        found = _of_weights(segment, weights, outliers) if weights else None
        if found is None:
            is_wide = "INT16" in {tensor.type for op in segment.twin_ops for tensor in op.outputs}
            explanation = "Its operands are rounded or clipped to integers."
            found = Diagnosis("arithmetic", explanation, _wider(segment.ops, is_wide))
        return self._for(found, segment.ops)

    def _for(self, found: Diagnosis, ops: Iterable[Op]) -> Diagnosis:
        assert found.rule is not None
        return replace(found, rule=replace(found.rule, regex=self._scopes.regex(ops)))

    def _of_output(self, measured: Measured, weights: Tensor | None) -> Diagnosis | None:
        """Causes that lie in the range of the output, if those explain most of the error."""
        segment, own, coverage = measured.segment, measured.own, measured.coverage
        if coverage.limits is None:
            return None
        (low, high), bits = coverage.limits, type_bits(segment.coded.type) or 8
        error, step = float(own.error.sum()), (high - low) / (2**bits - 1)
        ops = [*segment.ops, *self._readers(segment.tensor)]  # They would only round it again.
        if coverage.clipping_error > error / 2:
            return self._for(_clipping(coverage, "output"), ops)
        if weights and own.count * step**2 / 12 < error / 3:
            return None
        rule = _wider(ops, bits > 8)
        slack = _slack(coverage)
        channel, ratio = own.outlier()
        if low <= MASK_LEVEL and slack > MAX_SLACK:
            cause, rule = "mask", FLOAT
            explanation = f"A mask stretches the range down to {low:.3g}."
        elif MAX_SLACK < slack < 1e20 and row_of(segment.ops[-1]).scale in ("free", "same"):
            is_shared = any(row_of(op).scale == "same" and _merges(op) for op in ops)
            cause = "shared range" if is_shared else "wide range"
            why = "it is shared with a much larger tensor" if is_shared else "calibration saw more"
            explanation = f"The range is {slack:,.0f} times what the values span: {why}."
        elif ratio > OUTLIER and not segment.is_rescaled and not own.plain:
            cause, times = "outlier channel", f"{ratio:,.0f} times a typical one"
            explanation = f"Channel {channel} is {times}, and sets the range."
        else:
            cause = "activation rounding"
            size = math.sqrt(float(own.signal.sum()) / max(own.count, 1)) / max(step, 1e-30)
            explanation = f"A typical value is only {size:,.1f} steps of its {bits}-bit output."
        return self._for(Diagnosis(cause, explanation, rule), ops)

    def _readers(self, tensor: Tensor) -> list[Op]:
        """The ops that read a tensor, directly or through ops that keep their input's scale."""
        found = list(self._users[tensor])
        for op in found:
            if row_of(op).scale == "same" and len(found) < MAX_READERS:
                found += [user for output in op.outputs for user in self._users[output]]
        return found


def _slack(coverage: Coverage) -> float:
    low, high = coverage.limits or (0, 0)
    return (high - low) / max(max(coverage.high, 0) - min(coverage.low, 0), 1e-30)


def _clipping(coverage: Coverage, side: str) -> Diagnosis:
    low, high = coverage.limits or (0, 0)
    explanation = (
        f"Its {side} spans {coverage.low:.3g} to {coverage.high:.3g}, and is clipped at {low:.3g} "
        f"and {high:.3g}. Calibrate on data more like this."
    )
    return Diagnosis("clipping", explanation, FLOAT)


def _of_input(coverage: Coverage, segment: Segment) -> Diagnosis | None:
    """An input of the model that is far from its range, as after other preprocessing."""
    if not (coverage.limits and coverage.count):
        return None
    step = (coverage.limits[1] - coverage.limits[0]) / 255
    if coverage.clipping_error > coverage.count * step**2:  # Twelve times what rounding costs.
        return _clipping(coverage, "input")
    if MAX_SLACK < (slack := _slack(coverage)) < 1e20 and segment.coded.type != "INT16":
        explanation = f"The input's range is {slack:,.0f} times what these samples span."
        return Diagnosis("wide range", explanation, _wider(segment.ops, is_wide=False))
    return None


def _merges(op: Op) -> bool:
    return sum("FLOAT" in tensor.type for tensor in (*op.operands, *op.outputs)) > 2


def _wider(ops: Sequence[Op], is_wide: bool) -> Rule:
    has_kernels = all(row_of(op).a16 for op in ops)
    return A16 if has_kernels and not is_wide else FLOAT


def granularity(weights: Tensor) -> str:
    given = weights.quantization
    if given and given.blocks:
        return f"block-{given.blocks.block_size}"
    if given is None or given.scale is None:
        return ""
    return "per-channel" if given.scale.nbytes > 4 else "per-tensor"


def mode(op: Op, weights: Tensor) -> str:
    if op.outputs[0].quantization and "INT" in op.outputs[0].type:
        return "static"
    return "dynamic" if weights in op.operands else "weight-only"


def _of_weights(segment: Segment, weights: Tensor, outliers: Outliers) -> Diagnosis | None:
    op, bits = segment.twin_op, type_bits(weights.type) or 8
    how, layout = mode(op, weights), row_of(segment.op).weights
    if "INT" not in weights.type or layout is None:
        return Diagnosis("weight rounding", f"Its weights have {bits} bits.", FLOAT)
    int8 = A16 if op.outputs[0].type == "INT16" else INT8[how]
    if bits < 8:
        return Diagnosis("few bits", f"Its weights have only {bits} bits.", int8)
    has_channels = "8c" in layout.kernels.get("a8" if how == "static" else "dynamic", "")
    is_one_scale = granularity(weights) == "per-tensor" and segment.tensor.shape[-1:] != (1,)
    if is_one_scale and (has_channels or how == "weight-only"):
        return Diagnosis("one scale", "All channels of its weights share one scale.", int8)
    if how == "static" and len(segment.twin_ops) > 1:  # Values are converted on the way in or out.
        return None
    channel, ratio = outliers.get(segment.op.required(layout.source), (0, 1.0))
    if how == "dynamic" and ratio > OUTLIER:
        explanation = (
            f"Channel {channel} of its input is {ratio:,.0f} times a typical one, and the kernel "
            "rounds all channels with one scale."
        )
        return Diagnosis("outlier channel", explanation, INT8["weight-only"])
    rounded = "weights and its input" if how == "dynamic" and not layout.is_table else "weights"
    rule = FLOAT if how == "static" else FLOAT16
    return Diagnosis("weight rounding", f"Its {rounded} are rounded to 8 bits.", rule)
