"""Finds floats that hold class numbers or counts, and how far the model's structure lets them go.

The samples cannot tell that: they may show five of a thousand classes.
"""

import math
from collections.abc import Sequence

import numpy as np

from tflite_quantizer.algorithms.activations.ranges import Range
from tflite_quantizer.ops.constants import Constant, integers
from tflite_quantizer.ops.table import DETECTION_OP, row_of
from tflite_quantizer.planning.flow import Flow
from tflite_quantizer.utils.graph.ir import Op, Tensor

INDEX_TYPES = ("INT32", "INT64")  # Narrower integers hold pixels or sound.
ROUNDING, ARITHMETIC = ("ROUND", "FLOOR", "CEIL"), ("ADD", "SUB", "MUL", "SUM", "ABS", "NEG")
CHOOSING = ("GATHER", "GATHER_ND", "SELECT", "SELECT_V2")  # Among labels, if those are constant.
MAX_LABELS = 1 << 17  # A larger table is not read, since it holds weights.


def find_whole_numbers(flow: Flow) -> tuple[set[Tensor], set[Tensor]]:
    """The float tensors that hold only whole numbers, and those that hold some."""
    whole = _sources(flow)
    some = set(whole)

    def is_whole(tensor: Tensor) -> bool:
        return tensor in whole or _is_whole(flow.constants.get(tensor))

    for op in flow.model.ops() if whole else ():
        floats, results, copies = _floats(op.operands), _floats(op.outputs), row_of(op).copies
        if not some.isdisjoint(floats) and (copies or op.kind in ARITHMETIC):
            whole.update(results if all(map(is_whole, floats)) else ())
            some.update(results if copies else whole.intersection(results))
    return whole, some


def _sources(flow: Flow) -> set[Tensor]:
    ops = flow.ops(*ROUNDING)
    ops += [op for op in flow.ops("CAST") if op.operands[0].type in (*INDEX_TYPES, "BOOL")]
    ops += [
        op
        for op in flow.ops(*CHOOSING)
        if all(_is_whole(flow.constants.get(tensor)) for tensor in _floats(op.operands))
    ]
    detections = (op for op in flow.ops("CUSTOM") if op.custom_code == DETECTION_OP)
    made = [op.outputs[0] for op in ops] + [t for op in detections for t in op.outputs[1::2]]
    return set(_floats(made))


def _floats(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.type == "FLOAT32"]


def _is_whole(constant: Constant | None) -> bool:
    if constant is None or constant.size > MAX_LABELS:
        return False
    values = constant.floats()
    return bool(np.isfinite(values).all() and not np.modf(values)[0].any())


def find_limits(flow: Flow) -> dict[Tensor, Range]:
    """The least and the most that indices, counts and what holds them can be, where that shows."""
    limits: dict[Tensor, Range] = {}

    def of(tensor: Tensor) -> Range | None:
        if tensor.type == "BOOL":
            return 0, 1
        if tensor in limits or tensor.size > MAX_LABELS:
            return limits.get(tensor)
        if _is_whole(constant := flow.constants.get(tensor)) and constant:
            return constant.extent()
        return (min(values), max(values)) if (values := integers(tensor)) else None

    for op in flow.model.ops():
        row = row_of(op)
        if op.kind in ("ARG_MAX", "ARG_MIN"):
            limits[op.outputs[0]] = 0, op.operands[0].size // max(op.outputs[0].size, 1) - 1
        elif op.kind == "TOPK_V2" and op.operands[0].shape:
            limits[op.outputs[1]] = 0, op.operands[0].shape[-1] - 1
        elif row.copies or op.kind in ("CAST", "ADD", "SUB", "SUM"):
            operands = op.operands[row.values or slice(1)]
            if found := _after(op, [of(tensor) for tensor in operands]):
                limits |= dict.fromkeys(op.outputs, found)
    return limits


def _after(op: Op, operands: Sequence[Range | None]) -> Range | None:
    known = [limits for limits in operands if limits]
    if not known or (len(known) < len(operands) and not row_of(op).copies):
        return None
    lows, highs = zip(*known, strict=True)
    if op.kind == "ADD":
        return math.fsum(lows), math.fsum(highs)
    if op.kind == "SUB":
        return lows[0] - highs[1], highs[0] - lows[1]
    terms = op.operands[0].size // max(op.outputs[0].size, 1) if op.kind == "SUM" else 1
    return terms * min(lows), terms * max(highs)
