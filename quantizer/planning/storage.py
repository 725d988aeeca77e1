"""Decisions that depend on who else reads a constant: store it once, and never grow the file."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from tflite_quantizer.ops.constants import find_constants
from tflite_quantizer.planning.forms import obstacle, with_full_range
from tflite_quantizer.planning.plan import Decision
from tflite_quantizer.planning.reasons import Reason
from tflite_quantizer.planning.weights import Weight
from tflite_quantizer.recipe.rule import Form
from tflite_quantizer.targets.profile import Target
from tflite_quantizer.utils.graph.ir import Model


def stored_weights(decision: Decision, form: Form) -> list[Weight]:
    """The weights that `form` changes. Vectors change only where a kernel insists."""
    integer_kernel = form.mode != "weight_only"
    return [w for w in decision.weights if integer_kernel or len(w.constant.shape) > 1]


def _grid(form: Form) -> Hashable:
    return form.bits, form.block, form.symmetric


def share_formats(decisions: Sequence[Decision], target: Target) -> list[Decision]:
    """Where one reader of a tied weight had to leave its rule's format, the others follow."""
    fallbacks: dict[Hashable, Form] = {
        (d.rule, d.weights[0].constant.key, d.weights[0].axis): d.form
        for d in sorted(decisions, key=lambda d: bool(d.form and d.form.activations))
        if d.reason and d.form and len(d.weights) == 1 and not d.form.is_float16
    }

    def follow(decision: Decision) -> Decision:
        if not decision.form or len(decision.weights) != 1:
            return decision
        (weight,) = decision.weights
        other = fallbacks.get((decision.rule, weight.constant.key, weight.axis))
        if other is None or _grid(other) == _grid(decision.form):
            return decision
        # If both readers left the rule, a dynamic one follows a static one, which has fewer forms.
        if decision.reason and (decision.form.activations or not other.activations):
            return decision
        form = replace(decision.form, bits=other.bits, block=other.block, symmetric=other.symmetric)
        if obstacle(decision.op, decision.weights, form, target):
            return decision
        form = with_full_range(decision.op, form)
        return decision.becomes(form, Reason.SHARED_WEIGHTS)

    return [follow(decision) for decision in decisions] if fallbacks else list(decisions)


def share_ranges(decisions: Sequence[Decision]) -> list[Decision]:
    """A tied weight gets the most negative code only if the kernels of all its readers take it."""

    def narrowed(decision: Decision) -> Decision:
        assert decision.form is not None
        return replace(decision, form=replace(decision.form, full_range=False))

    def keys(decision: Decision) -> set[Hashable]:
        return {w.key(decision.form) for w in decision.weights} if decision.form else set()

    if not (wide := {d.op for d in decisions if d.form and d.form.full_range}):
        return list(decisions)
    taken = {key for d in decisions if d.op not in wide for key in keys(d)}
    return [narrowed(d) if d.op in wide and keys(narrowed(d)) & taken else d for d in decisions]


def count_readers(model: Model) -> Counter[int]:
    """How many operands and outputs read each stored constant, through any layout ops."""
    known = find_constants(model)
    computing = (op for op in model.ops() if not (op.outputs and op.outputs[0] in known))
    read = [tensor for op in computing for tensor in op.operands]
    read += [tensor for graph in model.subgraphs for tensor in graph.outputs]
    return Counter(known[tensor].storage for tensor in read if tensor in known)


def drop_growth(decisions: Sequence[Decision], readers: Counter[int]) -> list[Decision]:
    """Leave alone the ops whose weights would take more room. `readers` counts the readers of
    each stored constant: its float values stay in the file unless all of them are quantized."""
    result = list(decisions)
    while True:
        unserved = readers.copy()
        formats: defaultdict[int, dict[Hashable, int]] = defaultdict(dict)
        changing = [(i, d, stored_weights(d, d.form)) for i, d in enumerate(result) if d.form]
        for _, decision, weights in changing:
            assert decision.form is not None
            for weight in weights:
                storage = weight.constant.storage
                unserved[storage] -= 1
                formats[storage][weight.key(decision.form)] = weight.nbytes(decision.form)
        settled = True
        for index, decision, weights in changing:
            if decision.form and decision.form.activations:
                continue  # An integer op needs integer weights, whatever they cost.
            stored = {weight.constant.storage: weight.constant for weight in weights}
            freed = sum(c.stored_bytes for key, c in stored.items() if unserved[key] <= 0)
            if sum(sum(formats[key].values()) for key in stored) < freed:
                continue
            reason = Reason.WOULD_GROW if freed else Reason.WOULD_DOUBLE
            result[index], settled = decision.becomes(None, reason), False
        if settled:
            return result
