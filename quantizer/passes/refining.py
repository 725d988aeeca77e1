"""What a retry can do for a static model without giving any op more bits."""

from dataclasses import replace

from tflite_quantizer.algorithms.activations.observer import Observed
from tflite_quantizer.algorithms.registry import FITTED, MIN_MAX
from tflite_quantizer.passes.editor import Editor
from tflite_quantizer.planning.applicability import can_fit
from tflite_quantizer.planning.bounds import Bounds
from tflite_quantizer.planning.draft import Draft, RejectedError
from tflite_quantizer.planning.plan import Decision

FEW_POSITIONS = 64  # Of a channel in one sample, as in the last blocks of an image network.


def give_room(draft: Draft) -> Draft:
    """Late channels each answer to one kind of input. Balancing takes their ranges from the few
    samples of that kind, and other inputs then clip."""
    assert draft.effort is not None
    room, seen = draft.effort.room, dict(draft.bounds.seen)
    for op in draft.plan.model.ops():
        for tensor in op.outputs:
            own = seen.get(tensor)
            is_balanced = own and own.channels and own.channels.is_likely
            if own and is_balanced and tensor.size <= FEW_POSITIONS * tensor.shape[-1]:
                # A low end that is small beside the high one is the floor of an activation.
                low = own.low * (room if -2 * own.low > own.high else 1)
                seen[tensor] = Observed.spanning(low, own.high * room, own.channels)
    if all(own is draft.bounds.seen[tensor] for tensor, own in seen.items()):
        raise RejectedError("no range rests on few values")
    return replace(draft, bounds=Bounds(draft.plan.model, seen))


def ask_for_fitting(draft: Draft) -> Draft:
    plan, fixed = draft.plan, Editor(draft).shared

    def fitted(decision: Decision) -> Decision:
        form, rule = decision.form, decision.rule
        is_free = rule is not None and plan.rules[rule].is_wildcard and decision.weights
        if not (form and is_free and form.algorithm == MIN_MAX and decision.storage not in fixed):
            return decision
        return (
            replace(decision, form=replace(form, algorithm=FITTED))
            if can_fit(decision)
            else decision
        )

    decisions = tuple(map(fitted, plan.decisions))
    if decisions == plan.decisions:
        raise RejectedError("no weight can be fitted")
    remark = "Fitted the weights to the rounded activations."
    return replace(draft, plan=replace(plan, decisions=decisions)).remarked(remark)
