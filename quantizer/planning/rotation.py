"""Where a rotation pays, and where an earlier layer can do it for nothing.

Transformers keep a few channels far larger than the rest, and those set the scale with which a
dynamic kernel rounds all of them. Other networks gain too little for the added ops.
"""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from tflite_quantizer.ops.constants import find_constants, integers
from tflite_quantizer.ops.table import fused_activation, row_of
from tflite_quantizer.planning.applicability import rotation_size
from tflite_quantizer.planning.columns import source_of
from tflite_quantizer.planning.normalization import activations, normalized_input
from tflite_quantizer.planning.plan import Decision
from tflite_quantizer.planning.reasons import Reason
from tflite_quantizer.recipe.rule import Form, Rule
from tflite_quantizer.utils.graph.index import GraphIndex
from tflite_quantizer.utils.graph.ir import Model, Op, Tensor
from tflite_quantizer.utils.grouping import connected, group_by

ROTATION, DEFAULT_FORM = "HADAMARD_ROTATION", Form("dynamic", 8)
# The values that are mixed, each at that many float products. On SmolLM2 at int8, 16, 32, 64 and
# 128 left 30%, 23%, 19% and 19% of the error.
MIN_SIZE, MAX_SIZE = 16, 64
# Output channels for each of those products. With fewer, the layer would be slower than float.
MIN_CHANNELS_PER_PRODUCT = 2


def invites_rotation(rule: Rule) -> bool:
    """The default recipe's rule does, and one that fits weights. Others keep their algorithm."""
    if not (rule.is_wildcard and rule.form) or rule.min_weight_elements:
        return False
    steps = rule.form.steps
    is_fitted = rule.form.mode != "weight_only" and "hessian" in steps and "rotation" not in steps
    return rule.form == DEFAULT_FORM or is_fitted


def wants_gains(decision: Decision) -> bool:
    return "scaling" in decision.steps or decision.reason is Reason.ROTATED


def with_rotations(
    model: Model, decisions: Sequence[Decision], inviting: Container[int | None]
) -> list[Decision]:
    """`inviting` are the indices of the rules that leave this choice open."""
    roots = [op for op in model.ops() if op.kind in ("RSQRT", "SQRT")]
    index, known = GraphIndex(*model.subgraphs if roots else ()), find_constants(model)
    if not any(normalized_input(root, index, known) for root in roots):
        return list(decisions)

    def is_able(d: Decision) -> bool:
        rounds_inputs = d.rule in inviting and d.form and d.form.mode != "weight_only"
        if not rounds_inputs or row_of(d.op).is_convolution or d.weights[0].constant.grid:
            return False
        return rotation_size(d, MAX_SIZE) >= MIN_SIZE

    readers = group_by((d for d in decisions if d.weights), lambda d: d.storage)
    able = (d for own in readers.values() if all(map(is_able, own)) for d in own)
    changed = {}
    for group in connected((d, [d.storage, source_of(d) or d.op]) for d in able):
        layers = {d.storage: d for d in group if source_of(d)}.values()
        most = min(MAX_SIZE, sum(d.weights[0].channels for d in layers) // MIN_CHANNELS_PER_PRODUCT)
        trails = (trace_back(source, index, known) for d in layers if (source := source_of(d)))
        # Attention averages its values, which leaves few outliers: only a free rotation pays.
        is_idle = any(trail.has_attention and not trail.maker for trail in trails)
        if most < MIN_SIZE or is_idle:
            continue
        for d in group:
            assert d.form is not None
            options = (*d.form.options, ("max_hadamard_size", 1 << most.bit_length() - 1))
            form = replace(d.form, algorithm=f"{ROTATION}+{d.form.algorithm}", options=options)
            changed[d.op] = replace(d, form=form) if d.reason else d.becomes(form, Reason.ROTATED)
    return [changed.get(decision.op, decision) for decision in decisions]


@dataclass(frozen=True)
class Trail:
    """The way back from a tensor, through ops that treat all of its channels alike."""

    ops: tuple[Op, ...]  # The last first.
    has_attention: bool
    maker: Op | None = None  # The dense layer at its start, if nothing else sees those channels.
    run: int = 0  # So many neighbouring channels stay together on the way.


def trace_back(tensor: Tensor, index: GraphIndex, known: Container[Tensor]) -> Trail:
    ops, axis, run, has_attention = list[Op](), len(tensor.shape) - 1, tensor.shape[-1], False
    while (op := index.producers.get(tensor)) and len(op.outputs) == 1:
        row, data = row_of(op), activations(op, known)
        is_attention = len(data) > 1 and (row.use == "matmul" or row.calls)
        has_attention |= is_attention
        if len(index.users[tensor]) > 1 or tensor in index.outputs or -1 in tensor.signature[1:]:
            break
        ops.append(op)
        if row.use == "dense" and op.operand(1) in known:
            is_linear = axis == len(tensor.shape) - 1 and not fused_activation(op)
            return Trail(tuple(ops), has_attention, op if is_linear else None, run)
        if not data or (earlier := _axis_before(op, data[-1], axis)) is None:
            break
        tensor, axis, run = data[-1], earlier, math.gcd(run, data[-1].shape[earlier])
    return Trail(tuple(ops), has_attention)


def _axis_before(op: Op, source: Tensor, axis: int) -> int | None:
    """The axis of `source` along which an output's axis begins."""
    row, shape, rank = row_of(op), op.outputs[0].shape, len(source.shape)
    if row.layout == "permuted":
        return order[axis] % rank if (order := integers(op.operand(1))) else None
    if row.layout and row.copies:
        step = math.prod(shape[axis + 1 :])
        return next((a for a in range(rank) if math.prod(source.shape[a + 1 :]) == step), None)
    if row.copies == "all":  # It repeats the values, along this axis or others.
        earlier = axis + rank - len(shape)
        return earlier if earlier >= 0 else None
    if row.use == "matmul" and source is op.operand(1) and source is not op.operand(0):
        return rank - 1 - bool(op.options.get("adj_y")) if axis == len(shape) - 1 else None
    return None
