"""Widens statistics for what the samples did not show, and other inputs will."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tflite_quantizer.algorithms.activations.observer import MASK_LEVEL, Observed
from tflite_quantizer.algorithms.activations.ranges import Histogram
from tflite_quantizer.ops.constants import find_constants
from tflite_quantizer.ops.table import row_of
from tflite_quantizer.planning.flow import Flow
from tflite_quantizer.utils.graph.ir import Model, Op, Tensor

# The figures here are round ones.
# If a tensor's peak is this many times that of an average sample, further samples will top it.
UNSETTLED = 1.6
FEW_SAMPLES, FEWEST_SAMPLES = 64, 4  # Ranges from fewer keep room, and from the fewest always do.
MANY_SAMPLES, LEAST_GROWTH = 256, 0.05  # The room is for this many, and from the fewest this share.
RARE_SHARE = 1e-4  # Of an output's values. One in a thousand is usual for a classifier's best.


def anticipated(
    model: Model, observed: Mapping[Tensor, Observed], exact: bool
) -> dict[Tensor, Observed]:
    """With `exact`, only as far as the model would be wrong otherwise."""
    seen = dict(observed)
    if not exact:
        rare = _behind_rare_events(model, observed)
        seen = {t: replace(_with_room(own), keeps_extremes=t in rare) for t, own in seen.items()}
    _add_idle_masks(model, seen)
    return seen


def with_no_more_room(
    fewer: Mapping[Tensor, Observed], whole: Mapping[Tensor, Observed]
) -> dict[Tensor, Observed]:
    """For a rehearsal. If its fewer samples earned it room that the finished model does not get,
    it would hide that model's clipping."""
    enough = {tensor for tensor, seen in whole.items() if seen.samples >= FEW_SAMPLES}
    return {
        t: replace(own, samples=whole[t].samples) if t in enough else own
        for t, own in fewer.items()
    }


def _with_room(seen: Observed) -> Observed:
    if seen.samples >= FEW_SAMPLES:
        return seen
    peak, usual = max(-seen.low, seen.high), max(-seen.average_low, seen.average_high)
    growth = LEAST_GROWTH if seen.samples < FEWEST_SAMPLES else 0.0
    if UNSETTLED * usual < peak < math.inf:  # Peaks rise with the logarithm of the sample count.
        growth = (1 - usual / peak) * math.log(MANY_SAMPLES / seen.samples, seen.samples + 1)
    channels = seen.channels and replace(seen.channels, growth=min(growth, 1))
    return replace(seen, channels=channels, room=1 - seen.samples / FEW_SAMPLES)


def _behind_rare_events(model: Model, seen: Mapping[Tensor, Observed]) -> set[Tensor]:
    """What feeds an output that exists to find rare events. There the outliers are the signal."""
    outputs = (tensor for entry in model.entry_points() for _, tensor in entry.outputs)
    rare = [tensor for tensor in outputs if tensor in seen and _is_rare(seen[tensor])]
    return (
        Flow(model).back(rare, lambda op: row_of(op).yields != "distribution").tensors
        if rare
        else set()
    )


def _is_rare(seen: Observed) -> bool:
    """Whether hardly any values come near the extreme."""
    if not (seen.bins.size and math.isfinite(seen.high - seen.low)):
        return False
    histogram = Histogram.of(seen, seen.low, seen.high)
    peak = max(-seen.low, seen.high)
    near = histogram.counts[np.abs(histogram.centres) > peak / 2].sum()
    return bool(near < RARE_SHARE * seen.counts.sum())


def _add_idle_masks(model: Model, seen: dict[Tensor, Observed]) -> None:
    """A mask that hid nothing in any sample must still work, as for a first padded input."""
    constants = find_constants(model)
    masks: dict[Tensor, float] = {}  # The level that each would reach.
    mirrored: dict[Tensor, Op] = {}  # Products that are masks if they are subtracted.

    def levels(op: Op) -> list[float]:
        return [end for t in op.operands if t in constants for end in constants[t].extent()]

    def switch_on(product: Op) -> None:
        seen.update({t: Observed.spanning(0, 1) for t in product.operands if t in seen})

    for op in model.ops() if seen else ():
        known = seen.get(op.outputs[0]) if op.outputs else None
        if not known or known.low <= MASK_LEVEL:
            continue
        passed = op.operands if row_of(op).copies or op.kind == "ADD" else ()
        found = [masks[tensor] for tensor in passed if tensor in masks]
        is_idle_product = op.kind == "MUL" and known.low == known.high == 0
        if is_idle_product or op.kind in ("SELECT", "SELECT_V2"):
            found += levels(op)
        if is_idle_product and max(found, default=0) >= -MASK_LEVEL:
            mirrored[op.outputs[0]] = op
        if op.kind == "SUB" and (product := mirrored.get(op.operands[1])):
            found = [-max(levels(product))]
            seen[op.operands[1]] = Observed.spanning(0, -found[0])
            switch_on(product)
        if (level := min(found, default=0)) <= MASK_LEVEL:
            masks[op.outputs[0]] = level
            seen[op.outputs[0]] = replace(known, low=level, channels=None)
            if is_idle_product:
                switch_on(op)
