"""Checks a finished graph against the kernels' and the target's rules, before it is written.

It looks at the graph alone, so it also catches the planner's own mistakes.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator

from tflite_quantizer.ops.table import (
    CALLERS,
    COMPARISONS,
    RECURRENT_OPS,
    Fixed,
    input_step,
    row_of,
)
from tflite_quantizer.planning import boundaries
from tflite_quantizer.planning.formats import Format, fixed_format
from tflite_quantizer.planning.forms import NO_KERNEL
from tflite_quantizer.planning.plan import Decision, Plan
from tflite_quantizer.recipe.matching import scope
from tflite_quantizer.targets.profile import CPU, Target
from tflite_quantizer.utils import text
from tflite_quantizer.utils.errors import TargetError
from tflite_quantizer.utils.graph.ir import Model, Op, Tensor

# How many output steps one step of the inputs may make. The planner stays well below.
GAIN_LIMITS = {"largest": 256.0, "product": 256.0, "square": 2.0**12}
# Operands that give an output's shape, and so must be constant where shapes are fixed.
SHAPE_OPERANDS = {
    "RESHAPE": 1, "BROADCAST_TO": 1, "FILL": 0, "TILE": 1, "PAD": 1, "PADV2": 1, "SLICE": 2,
    "RESIZE_BILINEAR": 1, "RESIZE_NEAREST_NEIGHBOR": 1, "TRANSPOSE_CONV": 0, "RANGE": 1,
    "WHERE": 0, "UNIQUE": 0,
}  # fmt: skip
# Operands that Micro reads while it loads the model.
MICRO_CONSTANTS = {
    "BROADCAST_TO": (1,), "EXPAND_DIMS": (1,), "FILL": (0,), "PAD": (1,), "PADV2": (1,),
    "RESIZE_BILINEAR": (1,), "RESIZE_NEAREST_NEIGHBOR": (1,), "SPLIT": (0,), "SPLIT_V": (2,),
    "STRIDED_SLICE": (1, 2, 3), "TRANSPOSE": (1,),
}  # fmt: skip


def verify(model: Model, plan: Plan) -> None:
    """Raise one error that lists every problem."""
    decided = {(d.subgraph, d.op.position): d for d in plan.decisions}
    problems: defaultdict[str, list[Op]] = defaultdict(list)
    for index, graph in enumerate(model.subgraphs):
        for op in graph.ops:
            decision = None if op.position is None else decided.get((index, op.position))
            if decision and decision.form:
                for problem in _kernel_problems(op, model, plan.target):
                    problems[f"{problem}, which is a fault in tflite-quantizer"].append(op)
            if plan.target is not CPU and (blocker := _blocker(op, plan.target, decision)):
                problems[blocker].append(op)
    for ops in _disagreeing_variables(model):
        problems["they give one variable different formats"] += ops
    if problems:
        lines = [f"  {_named(ops)}: {problem}" for problem, ops in problems.items()]
        raise TargetError(
            "\n".join([f"the model would not be right on {plan.target.name}:", *lines])
        )


def _named(ops: list[Op]) -> str:
    firsts = {op.label: op for op in reversed(ops)}
    counts = Counter(op.label for op in ops)
    return ", ".join(
        f"{text.shorten(label)} '{text.shorten(scope(firsts[label]), 40)}'"
        + (f" and {count - 1} more" if count > 1 else "")
        for label, count in counts.items()
    )


def _blocker(op: Op, target: Target, decision: Decision | None) -> str | None:
    if not target.has_op(op.kind) or (target.is_micro and op.label.startswith("Flex")):
        return f"{target.name} lacks this op"
    left = decision.note if decision and not decision.form else ""
    if target.is_micro:
        return _micro_blocker(op, left)
    tensors = (*op.operands, *op.outputs)
    at_edge = op.kind in ("QUANTIZE", "DEQUANTIZE")  # The float ops beyond are listed themselves.
    if not at_edge and any(re.match("B?FLOAT|COMPLEX", tensor.type) for tensor in tensors):
        return f"it would run in float ({left or 'no static rule covers it'})"
    shape = op.operand(SHAPE_OPERANDS[op.kind]) if op.kind in SHAPE_OPERANDS else None
    if (shape and shape.data is None) or any(-1 in tensor.signature for tensor in tensors):
        return "its shapes are chosen at run time; export the model with fixed shapes"
    return None


def _micro_blocker(op: Op, left: str) -> str | None:
    """Micro runs float ops too, but few of the forms between float and fully integer."""
    if left.startswith(NO_KERNEL):
        return f"{left}; use a static recipe"
    if any(op.required(index).data is None for index in MICRO_CONSTANTS.get(op.kind, ())):
        return "micro needs its sizes and axes as constants; export the model with fixed shapes"
    if op.kind in ("GATHER", "GATHER_ND") and op.required(1).type != "INT32":
        return "micro takes only int32 indices"
    if op.kind == "DEQUANTIZE":
        (stored,) = op.operands
        if stored.type not in ("INT8", "UINT8", "INT16") or _scale_count(stored) != 1:
            return "micro dequantizes only 8- and 16-bit integers with one scale"
    layout = row_of(op).weights
    weights = op.operand(layout.operands[0]) if layout and not layout.is_table else None
    if weights and weights.quantization and op.outputs[0].type == "FLOAT32":
        return "micro has no kernel for integer weights on float values; use a static recipe"
    return None


def _scale_count(tensor: Tensor) -> int:
    given = tensor.quantization
    return given.scale.nbytes // 4 if given and given.scale is not None else 0


def _kernel_problems(op: Op, model: Model, target: Target) -> Iterator[str]:
    row = row_of(op)
    weights = op.operand(row.weights.operands[0]) if row.weights else None
    activations = [t for t in (*op.operands, *op.outputs) if t.data is None and Format.of(t)]
    kernel = f"a{16 if activations[0].type == 'INT16' else 8}" if activations else "dynamic"
    if (
        weights
        and weights.quantization
        and weights.data is not None
        and op.kind not in RECURRENT_OPS
    ):
        grouping = (
            "b" if weights.quantization.blocks else "t" if _scale_count(weights) == 1 else "c"
        )
        # A lone channel has one scale either way.
        accepted = " ".join(target.weight_kernels(row, kernel)).replace("c", "ct").split()
        bits = weights.type.removeprefix("INT")
        if bits != "16" and not any(k[0] == bits and grouping in k[1:] for k in accepted):
            yield f"no {kernel} kernel takes its weights"
        bias = op.operand(row.weights.bias) if row.weights and row.weights.bias else None
        if bias and bias.type != {"a8": "INT32", "a16": "INT64", "dynamic": "FLOAT32"}[kernel]:
            yield "its bias has the wrong type"
    if activations:
        yield from _scale_problems(op, model)


def _scale_problems(op: Op, model: Model) -> Iterator[str]:
    row = row_of(op)
    inputs, outputs = (
        [f for t in side if (f := Format.of(t))] for side in (op.operands, op.outputs)
    )
    if any(not 0 < f.scale < math.inf or (f.bits == 16 and f.zero_point) for f in inputs + outputs):
        yield "a scale or zero point is out of range"
    if op.kind in CALLERS:
        for channel in boundaries.channels(op, model):
            tensors = [tensor for _, tensor in channel.ports] + channel.tensors
            if len({(tensor.type, Format.of(tensor)) for tensor in tensors}) > 1:
                yield "it disagrees with its subgraph about a format"
    elif any(tensor.type == "FLOAT32" for tensor in (*op.operands, *op.outputs)):
        yield "it mixes float and integer values"
    elif (row.scale == "same" or op.kind in COMPARISONS) and len(set(inputs + outputs)) > 1:
        yield "its tensors need one format"
    elif isinstance(row.scale, Fixed) and outputs != [fixed_format(row.scale, outputs[0].bits)]:
        yield "its output needs the kernel's fixed format"
    elif row.floor and len(inputs) == sum(t.quantization is not None for t in op.operands):
        gain = input_step(op.kind, [f.scale for f in inputs]) / outputs[0].scale
        if gain >= GAIN_LIMITS[row.floor]:
            yield "its output scale is too small for its inputs'"


def _disagreeing_variables(model: Model) -> Iterator[list[Op]]:
    users: defaultdict[Hashable, list[Op]] = defaultdict(list)
    for op, name in boundaries.variables(model).items():
        users[name].append(op)
    for name, ops in users.items():
        if name and len({Format.of((*op.operands, *op.outputs)[-1]) for op in ops}) > 1:
            yield ops
