"""Whether an op can take a form, and if not, the nearest form that it can take."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from tflite_quantizer.algorithms import float16
from tflite_quantizer.algorithms.grid import (
    MAX_BLOCK_SCALE,
    MIN_BLOCK_SCALE,
    PER_CHANNEL,
    PER_TENSOR,
)
from tflite_quantizer.ops.table import row_of
from tflite_quantizer.planning.kernel_faults import kernel_fault, named_fault
from tflite_quantizer.planning.plan import Decision
from tflite_quantizer.planning.reasons import Reason
from tflite_quantizer.planning.weights import Weight
from tflite_quantizer.recipe.rule import BLOCK_SIZES, FLOAT16, WEIGHT_BITS, Form, Mode
from tflite_quantizer.targets.profile import Target
from tflite_quantizer.targets.versions import first_release, release_for, releases
from tflite_quantizer.utils.graph.ir import Op

MODES: dict[str, Mode] = {"dynamic": "dynamic", "weight_only": "weight_only"}
SAMPLED_ROWS = 256  # Of a weight, to estimate the noise of a width within a few percent.
MIN_BLOCKWISE_ROWS = 4  # The builtin kernel is wrong with fewer.


def obstacle(op: Op, weights: Sequence[Weight], form: Form, target: Target) -> Reason | None:
    """Why the kernels would reject `op` in this form or get it wrong. None if they are right."""
    if reason := _missing_kernel(op.kind, bool(weights), form, target):
        return reason
    if weights and op.outputs[0].type != "FLOAT32" and form.mode != "dynamic":
        return Reason.NOT_FLOAT32
    if reason := named_fault(op, form, target):
        return reason
    if _is_too_new(op, bool(weights), form, target):
        return Reason.TOO_NEW
    if form.activations:
        return kernel_fault(op, weights, form, target)
    layout = row_of(op).weights
    if form.mode != "dynamic" or layout is None:
        return None
    if op.kind == "GATHER" and (weights[0].axis or op.options.get("batch_dims")):
        return Reason.NOT_ROWS
    if not (layout.is_table or op.required(layout.source).shape):
        return Reason.UNKNOWN_RANK
    for weight in weights:
        shape = weight.constant.shape
        if size := form.block_size:
            if len(shape) != 2 or shape[1] % size:
                return Reason.UNEVEN_BLOCKS
            if not layout.is_table and shape[0] < MIN_BLOCKWISE_ROWS:
                return Reason.FEW_ROWS
        if layout.is_table and weight.constant.size // weight.channels * form.bits % 8:
            return Reason.PARTIAL_BYTES
    return None


def _is_too_new(op: Op, has_weights: bool, form: Form, target: Target) -> bool:
    """Than the target's oldest release, and than what the float op needs."""
    if not target.oldest_release or (form.activations and not row_of(op).scale):
        return False
    oldest = max(releases()[target.oldest_release], first_release(op.kind, op.version))
    return release_for(op, form, has_weights) > oldest


@cache
def _missing_kernel(kind: str, has_weights: bool, form: Form, target: Target) -> Reason | None:
    if form.mode == "weight_only":
        if form.weight_format in target.weight_only:
            return None
        lacks_only_blocks = form.block_size and f"{form.bits}c" in target.weight_only
        return Reason.DEQUANTIZED_BLOCKS if lacks_only_blocks else Reason.NO_KERNEL
    if form.activations:
        if not form.activations.signed:
            return Reason.UINT8_INSIDE
        if not (target.has_width(kind, form.activations.bits) or target.support(kind).lowered):
            return Reason.NO_WIDTH
    if has_weights and not form.symmetric:
        return Reason.ASYMMETRIC
    if has_weights and form.weight_format not in target.weight_kernels(kind, form.kernel):
        return Reason.NO_KERNEL
    return None


def facts(form: Form, target: Target) -> dict[str, object]:
    """What the text of an obstacle to `form` may mention."""
    named = {"form": form.describe(), "target": target.name}
    width = form.activations and form.activations.type.lower()
    return {**named, "type": width, "bits": form.bits, "block": form.block_size}


def as_stored(form: Form, target: Target) -> Form:
    return form if target.packs else replace(form, unpacked=True)


def with_int16(form: Form) -> Form:
    assert form.activations
    return replace(form, activations=replace(form.activations, bits=16, symmetric=True))


def without_activations(form: Form) -> Form:
    return replace(form, mode="dynamic", activations=None) if form.activations else form


def _weight_variants(form: Form) -> Iterator[Form]:
    """`form` with other weight formats, nearest first. None of them has fewer bits."""
    widths = [bits for bits in WEIGHT_BITS if bits >= form.bits]
    if form.block_size and not form.activations:
        for bits in widths:
            for size in reversed(BLOCK_SIZES[: BLOCK_SIZES.index(form.block_size) + 1]):
                yield replace(form, mode="dynamic", bits=bits, block=(1, size), symmetric=True)
    if form.block_size:  # Whole channels at 4 bits are far worse than blocks.
        form, widths = replace(form, bits=8, block=PER_CHANNEL), [8]
    for bits in widths:
        for block in (form.block, PER_TENSOR, PER_CHANNEL):
            symmetric = form.symmetric or form.mode != "weight_only"
            yield replace(form, bits=bits, block=block, symmetric=symmetric)


def _alternatives(form: Form, has_weights: bool, target: Target) -> Iterator[Form]:
    """Forms in order of nearness."""
    if form.activations:
        form = replace(form, activations=replace(form.activations, signed=True))
    yield from _weight_variants(form)
    for mode in target.fallback.with_weights if has_weights else target.fallback.without_weights:
        if mode == "a8" and form.activations:
            narrow = replace(form.activations, bits=8, symmetric=False)
            yield from _weight_variants(replace(form, activations=narrow))
        elif mode in MODES:
            yield from _weight_variants(replace(form, mode=MODES[mode], activations=None))


def nearest_form(
    op: Op, weights: Sequence[Weight], form: Form, target: Target
) -> tuple[Form | None, Reason | None]:
    """`form` or else the nearest that is right for `op`, if any, and the reason for a change."""
    reason = obstacle(op, weights, form, target)
    if reason is None:
        return form, None
    others = () if form.is_float16 else _alternatives(form, bool(weights), target)
    return next((f for f in others if not obstacle(op, weights, f, target)), None), reason


def preferred_form(
    op: Op, weights: Sequence[Weight], form: Form, target: Target
) -> tuple[Form, Reason | None]:
    """The form that serves the intent of a wildcard rule better, and why, or else `form`."""
    layout = row_of(op).weights
    if layout is None or not weights or form.is_float16:
        return form, None
    if layout.use == "depthwise" and form.activations and form.bits < 8:
        return replace(form, bits=8), Reason.DEPTHWISE
    if layout.use == "depthwise" and not form.activations and target.has_float16:
        is_dynamic = form.mode == "dynamic"
        if form.method.keeps_values:
            return replace(form, mode="weight_only"), Reason.SLOW_DYNAMIC if is_dynamic else None
        return FLOAT16, Reason.SLOW_DEPTHWISE if is_dynamic else Reason.DEPTHWISE
    if layout.use == "dense" and form.mode == "dynamic" and weights[0].channels == 1:
        is_free = target.safe_from and target.has_float16 and not form.method.keeps_values
        return (FLOAT16, Reason.LONE_CHANNEL) if is_free else (form, None)
    looked_up = without_activations(form)
    if layout.is_table and form.activations and not obstacle(op, weights, looked_up, target):
        return looked_up, Reason.STATIC_TABLE
    if form.block_size and not obstacle(op, weights, form, target):
        scale = np.abs(weights[0].constant.sample(8)).max() / form.spec.highest
        if 0 < scale < MIN_BLOCK_SCALE or scale > MAX_BLOCK_SCALE:
            return replace(form, bits=8, block=PER_CHANNEL), Reason.BEYOND_BLOCK_SCALES
    return form, None


def adapted_form(op: Op, weights: Sequence[Weight], form: Form, target: Target) -> Form:
    """`form` at the narrowest width that will do, if its algorithm picks widths."""
    if form.is_float16 or not weights or (suffices := form.method.suffices) is None:
        return form
    samples = [(w.constant.sample(SAMPLED_ROWS, w.axis), w.span()) for w in weights]
    for bits in WEIGHT_BITS:
        candidate = nearest_form(op, weights, replace(form, bits=bits), target)[0]
        is_same_mode = candidate and (candidate.mode == form.mode or bits == WEIGHT_BITS[-1])
        if (
            candidate
            and is_same_mode
            and all(suffices(*s, candidate.spec, form.method.plan_options) for s in samples)
        ):
            return candidate
    return (
        FLOAT16
        if target.has_float16 and not form.activations
        else replace(form, bits=WEIGHT_BITS[-1])
    )


def with_full_range(op: Op, form: Form) -> Form:
    """Allow the most negative code where it is safe. Dynamic matrix products get -8 wrong, and a
    table may share its weights with one. Kernels on ARM assume that -128 never occurs."""
    if form.is_float16 or not form.method.full_range:
        return form
    is_safe = form.mode == "weight_only" or (
        form.bits == 4 and (form.activations or row_of(op).is_convolution)
    )
    return replace(form, full_range=bool(is_safe))


def float16_loss(decision: Decision) -> Reason | None:
    """Why the op's weights must not become float16, if so. A filter's bias goes with it."""
    bias = decision.bias if row_of(decision.op).is_convolution else None
    if bias and max(map(abs, bias.extent())) > float16.MAX:
        return Reason.BEYOND_FLOAT16
    for weight in decision.weights:
        peak = weight.peak()
        if weight.constant.origin.type != "FLOAT32":
            return Reason.HALF_ALREADY
        if peak > float16.MAX or 0 < peak < float16.MIN_NORMAL:
            return Reason.BEYOND_FLOAT16
    return None
