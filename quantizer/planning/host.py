"""The head and the tail of an accelerator's graph, which the CPU beside it runs in float."""

from collections.abc import Container, Sequence

from tflite_quantizer.ops.macs import macs
from tflite_quantizer.planning.flow import Flow
from tflite_quantizer.planning.plan import Decision
from tflite_quantizer.planning.reasons import Reason
from tflite_quantizer.utils.graph.ir import Model, Op, Tensor

# More bits are worth a float head or tail only where 8 would make the values wrong.
ONLY_NOISY = (None, Reason.COARSE, Reason.BESIDE_WIDER, Reason.RESIDUAL, Reason.NORMALIZATION)


def head_and_tail(model: Model, decisions: Sequence[Decision], guarded: Container[int]) -> set[Op]:
    """An op that cannot be right in integers goes to the CPU with all before it, or all after it,
    unless the accelerator's own layers are among those. `guarded` ops join a head."""
    flow = Flow(model)
    unfit = {d.op for d in decisions if _is_unfit(d)}
    layers = [d.op for d in decisions if d.is_static and macs(d.op) and d.op not in unfit]
    if not (unfit and layers):
        return set()

    def reach(ops: Sequence[Op], is_forward: bool) -> set[Op]:
        """These ops, and all that come after them or before them."""
        walk = flow.on if is_forward else flow.back
        starts = (t for op in ops for t in (op.outputs if is_forward else op.operands))
        tensors = walk(starts, lambda op: True).tensors
        beyond = (
            op for op in model.ops() if tensors & set(op.operands if is_forward else op.outputs)
        )
        return {*ops, *beyond}

    before, after = reach(layers, is_forward=False), reach(layers, is_forward=True)
    tail = reach(list(unfit - before), is_forward=True)
    head = reach(list(unfit - after - tail), is_forward=False)
    made: set[Tensor] = {tensor for op in head for tensor in op.outputs}
    for op in model.ops():
        computed = flow.computed(op)
        if op.identity in guarded and computed and made.issuperset(computed):
            head.add(op)
            made.update(op.outputs)
    return head | tail if set(layers) - head else tail


def _is_unfit(decision: Decision) -> bool:
    if decision.is_static:
        return decision.lack not in ONLY_NOISY
    has_floats = any(t.type == "FLOAT32" for t in (*decision.op.operands, *decision.op.outputs))
    # A recipe that says nothing of an op has not chosen the CPU for it.
    return has_floats and decision.rule is not None and decision.reason is not Reason.NO_KERNEL
