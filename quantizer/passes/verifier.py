"""Checks a finished graph against the kernels' and the target's rules, before it is written.

It looks at the graph alone, so it also catches the planner's own mistakes.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping

from tflite_quantizer.ops.row import Fixed
from tflite_quantizer.ops.table import row_of
from tflite_quantizer.planning import boundaries
from tflite_quantizer.planning.draft import Draft
from tflite_quantizer.planning.formats import Format, fixed_format
from tflite_quantizer.planning.plan import Decision
from tflite_quantizer.planning.reasons import Reason
from tflite_quantizer.planning.summary import by_reason
from tflite_quantizer.recipe.matching import scope
from tflite_quantizer.targets.profile import Target
from tflite_quantizer.utils import text
from tflite_quantizer.utils.errors import NothingToDoError, TargetError
from tflite_quantizer.utils.graph.codes import scale_count
from tflite_quantizer.utils.graph.ir import Model, Op, Tensor
from tflite_quantizer.utils.grouping import group_by

# How many output steps one step of the inputs may make. The planner stays well below.
GAIN_LIMITS = {"largest": 256.0, "product": 256.0, "square": 2.0**12}


def verify(draft: Draft) -> Draft:
    """Raise one error that lists every problem."""
    model, plan, target = draft.output, draft.plan, draft.plan.target
    decided = {decision.op.identity: decision for decision in plan.decisions}
    problems: defaultdict[str, list[Op]] = defaultdict(list)
    for op in model.ops():
        decision = decided.get(op.identity)
        if op.position is None or (decision and decision.form):  # Added or changed by a pass.
            for problem in _kernel_problems(op, model, target):
                problems[f"{problem}, which is a fault in tflite-quantizer"].append(op)
        # A float op that the transformer adds serves another, and runs where that one does.
        on_host = op.identity in plan.on_host or (op.position is None and not decision)
        if blocker := _blocker(op, target, decision, on_host):
            problems[blocker].append(op)
    for ops in _disagreeing_variables(model):
        problems["they give one variable different formats"] += ops
    _refuse(problems, target)
    if not any(decision.form for decision in plan.decisions):
        reasons = by_reason(plan.decisions) or ["  the model has no op with constant float weights"]
        idle = [f"  {warning}" for warning in plan.warnings] if plan.decisions else []
        raise NothingToDoError("\n".join(["nothing would be quantized:", *reasons, *idle]))
    custom = {op.custom_code for op in model.ops() if op.custom_code}
    if custom and target.support("CUSTOM").needs_registering:
        names = ", ".join(sorted(map(text.quoted, custom)))
        return draft.warned(f"the application must register the custom ops {names}")
    return draft


def verify_file(model: Model, target: Target) -> None:
    """For a finished model from anywhere."""
    problems = group_by(model.ops(), lambda op: _blocker(op, target, None, on_host=False))
    _refuse({problem: ops for problem, ops in problems.items() if problem}, target)


def _refuse(problems: Mapping[str, list[Op]], target: Target) -> None:
    if problems:
        lines = [f"  {_named(ops)}: {problem}" for problem, ops in problems.items()]
        raise TargetError("\n".join([f"the model would not be right on {target.name}:", *lines]))


def _named(ops: list[Op]) -> str:
    firsts = {op.label: op for op in reversed(ops)}
    counts = Counter(op.label for op in ops)
    return ", ".join(
        f"{text.shorten(label)} '{text.shorten(scope(firsts[label]), 40)}'"
        + (f" and {count - 1} more" if count > 1 else "")
        for label, count in counts.items()
    )


def _blocker(op: Op, target: Target, decision: Decision | None, on_host: bool) -> str | None:
    """Why the target cannot run the op as it now is."""
    row, name = row_of(op), target.name
    support = target.support("FLEX" if op.label.startswith("Flex") else op.kind)
    left = decision if decision and not decision.form else None
    if not support.modes:
        return f"{name} lacks this op"
    may_be_float = "float" in support.modes or on_host or (left and left.reason is Reason.EXCLUDED)
    if not may_be_float and any(map(_is_float, (*op.operands, *op.outputs))):
        return f"it would run in float ({(left and left.note) or 'no static rule covers it'})"
    if left and left.reason is Reason.NO_KERNEL and "float" not in target.fallback.with_weights:
        return f"{left.note}; use a static recipe"
    if target.fixed_shapes and not (on_host or op.kind in ("QUANTIZE", "DEQUANTIZE")):
        shape = None if row.shape_operand is None else op.operand(row.shape_operand)
        if (shape and shape.data is None and shape.size) or any(
            -1 in t.signature for t in (*op.operands, *op.outputs)
        ):
            return "its shapes are chosen at run time; export the model with fixed shapes"
    for index in support.constant_operands:
        if op.required(index).data is None:
            return f"{name} needs its sizes and axes as constants; export it with fixed shapes"
    for key, types in support.operand_types.items():
        if op.required(int(key)).type not in types:
            return f"{name} takes only {', '.join(types).lower()} as its operand {key}"
    if (
        op.kind == "DEQUANTIZE"
        and scale_count(op.operands[0]) > 1
        and "8c" not in target.weight_only
    ):
        return f"{name} dequantizes only tensors with one scale"
    if "dynamic" not in support.modes and row.weights and not row.weights.is_table:
        weights = op.operand(row.weights.operands[0])
        if weights and weights.quantization and op.outputs[0].type == "FLOAT32":
            return f"{name} has no kernel for integer weights on float values; use a static recipe"
    return None


def _is_float(tensor: Tensor) -> bool:
    return tensor.type.startswith(("FLOAT", "BFLOAT", "COMPLEX"))


def _kernel_problems(op: Op, model: Model, target: Target) -> Iterator[str]:
    row = row_of(op)
    weights = op.operand(row.weights.operands[0]) if row.weights else None
    activations = [t for t in (*op.operands, *op.outputs) if t.data is None and Format.of(t)]
    kernel = f"a{16 if activations[0].type == 'INT16' else 8}" if activations else "dynamic"
    if weights and weights.quantization and weights.data is not None and row.use != "recurrent":
        given = weights.quantization
        grouping = "b" if given.blocks else "t" if scale_count(weights) == 1 else "c"
        # A lone channel has one scale either way.
        accepted = " ".join(target.weight_kernels(op.kind, kernel)).replace("c", "ct").split()
        bits = weights.type.removeprefix("INT")
        if bits != "16" and not any(k[0] == bits and grouping in k[1:] for k in accepted):
            yield f"no {kernel} kernel takes its weights"
        bias = op.operand(row.weights.bias) if row.weights and row.weights.bias else None
        if bias and bias.type != {"a8": "INT32", "a16": "INT64", "dynamic": "FLOAT32"}[kernel]:
            yield "its bias has the wrong type"
    if activations and op.kind not in ("QUANTIZE", "DEQUANTIZE"):
        if not target.has_width(op.kind, int(kernel[1:])):
            yield f"it has no {kernel} kernel"
        yield from _scale_problems(op, model)


def _scale_problems(op: Op, model: Model) -> Iterator[str]:
    row = row_of(op)
    inputs, outputs = (
        [f for t in side if (f := Format.of(t))] for side in (op.operands, op.outputs)
    )
    if any(not 0 < f.scale < math.inf or (f.bits == 16 and f.zero_point) for f in inputs + outputs):
        yield "a scale or zero point is out of range"
    if row.calls:
        for crossing in boundaries.crossings(op, model):
            tensors = [tensor for _, tensor in crossing.ports] + crossing.tensors
            if len({(tensor.type, Format.of(tensor)) for tensor in tensors}) > 1:
                yield "it disagrees with its subgraph about a format"
    elif any(tensor.type == "FLOAT32" for tensor in (*op.operands, *op.outputs)):
        yield "it mixes float and integer values"
    elif (row.scale == "same" or row.compares) and len(set(inputs + outputs)) > 1:
        yield "its tensors need one format"
    elif isinstance(row.scale, Fixed) and outputs != [fixed_format(row.scale, outputs[0].bits)]:
        yield "its output needs the kernel's fixed format"
    elif row.floor and len(inputs) == sum(t.quantization is not None for t in op.operands):
        gain = row.input_step([f.scale for f in inputs]) / outputs[0].scale
        if gain >= GAIN_LIMITS[row.floor]:
            yield "its output scale is too small for its inputs'"


def _disagreeing_variables(model: Model) -> Iterator[list[Op]]:
    users: defaultdict[Hashable, list[Op]] = defaultdict(list)
    for op, name in boundaries.variables(model).items():
        users[name].append(op)
    for name, ops in users.items():
        if name and len({Format.of((*op.operands, *op.outputs)[-1]) for op in ops}) > 1:
            yield ops
