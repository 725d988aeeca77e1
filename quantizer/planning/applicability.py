"""Where an algorithm cannot do its work, the plan names the one that is really used."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tflite_quantizer.algorithms import registry
from tflite_quantizer.ops.table import row_of
from tflite_quantizer.planning.columns import group_count, source_of
from tflite_quantizer.planning.plan import Decision
from tflite_quantizer.planning.reasons import Reason
from tflite_quantizer.utils.graph.ir import Tensor

MIN_ROTATION = 4
MAX_FITTED_WIDTH = 1 << 14  # Unless in pieces, a wider layer's Hessian would take gigabytes.
REASONS = {"rotation": Reason.UNROTATED, "scaling": Reason.UNSCALED, "hessian": Reason.UNFITTED}


def applicable(decisions: Sequence[Decision]) -> tuple[Decision, ...]:
    """As far as shapes can tell. The passes that need data add what they had to skip."""
    rotating = (d for d in decisions if "rotation" in d.steps)
    stuck = {d.storage for d in rotating if rotation_size(d, MIN_ROTATION) < MIN_ROTATION}
    decisions = skipping(decisions, "rotation", lambda d: d.storage not in stuck)
    return skipping(skipping(decisions, "hessian", can_fit), "scaling", source_of)


def skipping(
    decisions: Sequence[Decision], step: str, gets_it: Callable[[Decision], object]
) -> tuple[Decision, ...]:
    """Take `step` out of the algorithm of each weight none of whose readers gets it."""
    wanting = [decision for decision in decisions if step in decision.steps]
    served, changed = {d.storage for d in wanting if gets_it(d)}, {}
    for d in (d for d in wanting if d.storage not in served):
        if d.form and (key := registry.without(d.form.algorithm, step)) != d.form.algorithm:
            form = replace(d.form, algorithm=key)
            changed[d.op] = replace(d, form=form) if d.reason else d.becomes(form, REASONS[step])
    return tuple(changed.get(decision.op, decision) for decision in decisions)


def can_fit(decision: Decision) -> bool:
    weight, source = decision.weights[0], source_of(decision)
    is_narrow = weight.constant.size <= MAX_FITTED_WIDTH * weight.channels
    return bool(source and (is_narrow or takes_pieces(decision, source)))


def takes_pieces(decision: Decision, source: Tensor) -> bool:
    """Whether its columns can be fitted a run at a time."""
    is_ours = decision.form and decision.form.method.key.endswith(registry.FITTED)
    return bool(is_ours) and group_count(decision, source) == 1


def rotation_size(decision: Decision, default_limit: int) -> int:
    """The largest power of two that divides the weight's last axis, or 0 if that is not what
    the op sums over or copies."""
    (weight, *others), form, source = decision.weights, decision.form, source_of(decision)
    shape, layout = weight.constant.shape, row_of(decision.op).weights
    is_table = layout and layout.is_table and decision.op.outputs[0].type == "FLOAT32"
    is_matrix = source and group_count(decision, source) == 1
    if not (is_table or is_matrix) or others or weight.flipped or weight.axis == len(shape) - 1:
        return 0
    limit = (form and form.method.plan_options.get("max_hadamard_size")) or default_limit
    return min(shape[-1] & -shape[-1], 1 << int(limit).bit_length() - 1)
