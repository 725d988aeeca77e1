"""Whether an op can take a form, and if not, the nearest form that it can take."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from tflite_quantizer.algorithms import float16, registry
from tflite_quantizer.algorithms.grid import (
    MAX_BLOCK_SCALE,
    MIN_BLOCK_SCALE,
    PER_CHANNEL,
    PER_TENSOR,
)
from tflite_quantizer.ops.table import LOWERED, NO_KERNELS, OPS, row_of
from tflite_quantizer.planning.special_cases import STATIC_OBSTACLES
from tflite_quantizer.planning.weights import Weight
from tflite_quantizer.recipe.rule import BLOCK_SIZES, FLOAT16, WEIGHT_BITS, Form
from tflite_quantizer.targets.profile import CPU, Target
from tflite_quantizer.utils.graph.ir import Op

SAMPLED_ROWS = 256
NO_KERNEL = "no kernel is right for"
MIN_BLOCKWISE_ROWS = 4  # The builtin FULLY_CONNECTED kernel is wrong with fewer.


def obstacle(op: Op, weights: Sequence[Weight], form: Form, target: Target) -> str | None:
    """Why the kernels would reject `op` in this form or get it wrong. None if they are right."""
    if reason := _missing_kernel(op.kind, bool(weights), form, target):
        return reason
    if weights and op.outputs[0].type != "FLOAT32" and form.mode != "dynamic":
        return "it does not work in float32"
    if form.activations and op.kind in STATIC_OBSTACLES:
        return STATIC_OBSTACLES[op.kind](op, weights, form, target)
    layout = row_of(op).weights
    if form.mode != "dynamic" or layout is None:
        return None
    if op.kind == "GATHER" and (weights[0].axis or op.options.get("batch_dims")):
        return "only rows of a table can be looked up"
    for weight in weights:
        shape = weight.constant.shape
        if size := form.block_size:
            if len(shape) != 2 or shape[1] % size:
                return f"blocks of {size} do not divide its rows"
            if not layout.is_table and shape[0] < MIN_BLOCKWISE_ROWS:
                return f"blocks need at least {MIN_BLOCKWISE_ROWS} output channels"
        if layout.is_table and weight.constant.size // weight.channels * form.bits % 8:
            return f"its rows would not fill whole bytes at {form.bits} bits"
    return None


@cache
def _missing_kernel(kind: str, has_weights: bool, form: Form, target: Target) -> str | None:
    row, where = OPS.get(kind, NO_KERNELS), "" if target is CPU else f" on {target.name}"
    if form.mode == "weight_only":
        if target.integer_only or (target.is_micro and form.weight_format != "8t"):
            return f"{NO_KERNEL} {form.describe()}{where}"
        return "DEQUANTIZE cannot read blocks" if form.block_size else None
    if form.activations:
        if not form.activations.signed:
            return "only the model's inputs and outputs can be uint8"
        is_lowered = kind in LOWERED and target is not CPU
        if not (target.has_width(row, form.activations.bits) or is_lowered):
            return f"it has no {form.activations.type.lower()} kernel{where}"
    if has_weights and not form.symmetric:
        return "integer kernels need symmetric weights"
    if has_weights and form.weight_format not in target.weight_kernels(row, form.kernel):
        return f"{NO_KERNEL} {form.describe()}{where}"
    return None


def without_activations(form: Form) -> Form:
    return replace(form, mode="dynamic", activations=None) if form.activations else form


def _weight_variants(form: Form) -> Iterator[Form]:
    """None has fewer bits."""
    widths = [bits for bits in WEIGHT_BITS if bits >= form.bits]
    if form.block_size and not form.activations:
        for bits in widths:
            for size in reversed(BLOCK_SIZES[: BLOCK_SIZES.index(form.block_size) + 1]):
                yield replace(form, mode="dynamic", bits=bits, block=(1, size), symmetric=True)
    if form.block_size:  # Whole channels at 4 bits are far worse than blocks.
        form, widths = replace(form, bits=8, block=PER_CHANNEL), [8]
    for bits in widths:
        for block in (form.block, PER_TENSOR):
            symmetric = form.symmetric or form.mode != "weight_only"
            yield replace(form, bits=bits, block=block, symmetric=symmetric)


def _alternatives(form: Form, has_weights: bool, target: Target) -> Iterator[Form]:
    """Forms in order of nearness."""
    if form.activations:
        form = replace(form, activations=replace(form.activations, signed=True))
    yield from _weight_variants(form)
    if form.activations and (target.integer_only or (target.is_micro and has_weights)):
        narrow = replace(form.activations, bits=8, symmetric=False)
        yield from _weight_variants(replace(form, activations=narrow))
    if has_weights and target is CPU:
        yield from _weight_variants(replace(form, mode="dynamic", activations=None))
        yield from _weight_variants(replace(form, mode="weight_only", activations=None))


def nearest_form(
    op: Op, weights: Sequence[Weight], form: Form, target: Target
) -> tuple[Form | None, str]:
    """`form` or else the nearest that is right for `op`, if any, and the reason for a change."""
    reason = obstacle(op, weights, form, target)
    if reason is None:
        return form, ""
    others = () if form.is_float16 else _alternatives(form, bool(weights), target)
    return next((f for f in others if not obstacle(op, weights, f, target)), None), reason


def preferred_form(
    op: Op, weights: Sequence[Weight], form: Form, target: Target
) -> tuple[Form, str]:
    """The form that serves the intent of a wildcard rule better, and why, or else `form`."""
    layout = row_of(op).weights
    if layout is None or not weights or form.is_float16:
        return form, ""
    if layout.is_fragile and form.activations and form.bits < 8:
        return replace(form, bits=8), "depthwise weights are few and fragile"
    if layout.is_fragile and not form.activations and target is CPU:
        slow = ", and the dynamic kernel is slow" if form.mode == "dynamic" else ""
        if registry.find(form.algorithm).keeps_values:
            return replace(form, mode="weight_only"), "the dynamic kernel is slow" if slow else ""
        return FLOAT16, f"depthwise weights are few and fragile{slow}"
    looked_up = without_activations(form)
    if layout.is_table and form.activations and not obstacle(op, weights, looked_up, target):
        return looked_up, "a static lookup would have one scale for the whole table"
    if form.block_size and not obstacle(op, weights, form, target):
        scale = np.abs(weights[0].constant.sample(8)).max() / form.spec.highest
        if 0 < scale < MIN_BLOCK_SCALE or scale > MAX_BLOCK_SCALE:
            reason = "float16 block scales cannot reach the size of its weights"
            return replace(form, bits=8, block=PER_CHANNEL), reason
    return form, ""


def adapted_form(op: Op, weights: Sequence[Weight], form: Form, target: Target) -> Form:
    """`form` at the narrowest width that will do, if its algorithm picks widths."""
    suffices = None if form.is_float16 else registry.find(form.algorithm).suffices
    if suffices is None or not weights:
        return form
    samples = [(w.constant.sample(SAMPLED_ROWS, w.axis), w.span()) for w in weights]
    for bits in WEIGHT_BITS:
        candidate = nearest_form(op, weights, replace(form, bits=bits), target)[0]
        is_same_mode = candidate and (candidate.mode == form.mode or bits == WEIGHT_BITS[-1])
        if (
            candidate
            and is_same_mode
            and all(suffices(*s, candidate.spec, dict(form.options)) for s in samples)
        ):
            return candidate
    return (
        FLOAT16 if target is CPU and not form.activations else replace(form, bits=WEIGHT_BITS[-1])
    )


def with_full_range(op: Op, form: Form) -> Form:
    """Dynamic FULLY_CONNECTED gets -8 wrong, and a table may be tied to one. Kernels on ARM
    assume that -128 never occurs."""
    if form.is_float16 or not registry.find(form.algorithm).full_range:
        return form
    is_safe = form.mode == "weight_only" or (
        form.bits == 4 and (form.activations or "CONV" in op.kind)
    )
    return replace(form, full_range=bool(is_safe))


def float16_loss(weights: Sequence[Weight]) -> str | None:
    """Why these weights must not become float16, if so."""
    for weight in weights:
        peak = weight.peak()
        if weight.constant.origin.type != "FLOAT32":
            return "its weights have 16 bits already"
        if peak > float16.MAX or 0 < peak < float16.MIN_NORMAL:
            return "its weights are beyond the range of float16"
    return None
