"""A plan in a few lines: what became what, and what was left alone and why."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from tflite_quantizer.ops.work import added_share, values
from tflite_quantizer.planning.kernel_faults import named_fault
from tflite_quantizer.planning.plan import Decision, Plan
from tflite_quantizer.planning.reasons import Reason
from tflite_quantizer.planning.speed import slow_ops
from tflite_quantizer.utils import text
from tflite_quantizer.utils.graph.ends import End

MAX_INPUTS = 12  # A language model has one for each cache. The JSON lists all.


def summarize(plan: Plan) -> list[str]:
    changed: defaultdict[tuple[str, str], list[Decision]] = defaultdict(list)
    for decision in plan.decisions:
        if decision.form:
            kind = decision.op.label if decision.weights else "other ops"
            changed[decision.describe(), kind].append(decision)
    order = sorted(changed, key=lambda key: not changed[key][0].weights)
    rows = ((len(changed[key]), key[1], key[0], _sizes(changed[key])) for key in order)
    lines = text.table(rows, right=[0])
    for title, is_changed in (("Not as the rule says:", True), ("Left as it was:", False)):
        noted = (d for d in plan.decisions if d.note and (d.form is not None) == is_changed)
        if reasons := by_reason(noted):
            lines += [title, *reasons]
    if slow := slow_ops(plan):
        forms = ", ".join(dict.fromkeys(decision.describe() for decision in slow))
        lines += [
            "Slower than float on this target:",
            f"  {_named(slow)}: no fast kernel for {forms}",
        ]
    lines += _elsewhere(plan) + _cost_of_int16(plan)
    lines += _interface(plan.report.ends)
    if plan.report.oldest_runtime:
        lines.append(f"Oldest runtime: {plan.report.oldest_runtime}.")
    if inputs := plan.report.inputs:
        ranges = ", ".join(seen.describe() for seen in inputs[:MAX_INPUTS])
        lines.append(f"Inputs in the samples: {ranges}{', ...' * (len(inputs) > MAX_INPUTS)}")
    checked = [f"Checked: {plan.check.describe()}."] if plan.check else []
    timed = [f"Time: {plan.report.timing.describe()}."] if plan.report.timing else []
    return [*lines, *plan.report.remarks, *timed, *checked]


def _elsewhere(plan: Plan) -> list[str]:
    """What the accelerator leaves to the CPU, and what another device would get wrong."""
    target, lines = plan.target, []

    def is_hosted(d: Decision) -> bool:
        is_excluded = d.reason is Reason.EXCLUDED and not target.has_float
        return is_excluded or d.op.identity in plan.on_host or target.support(d.op.kind).on_host

    if hosted := list(filter(is_hosted, plan.decisions)):
        lines.append(f"On the CPU beside the accelerator: {_named(hosted)}")
    if other := target.also_on:
        faults = ((d, named_fault(d.op, d.form, other)) for d in plan.decisions if d.form)
        if wrong := by_reason(d.becomes(None, fault) for d, fault in faults if fault):
            lines += [f"Wrong on {other.name}, unless made with --target {other.name}:", *wrong]
    return lines


def _cost_of_int16(plan: Plan) -> list[str]:
    """Of the ops that got it for accuracy. On a CPU the summary gives the whole time instead."""
    static = [decision for decision in plan.decisions if decision.is_static]
    wide, narrow = ([d.op for d in static if d.is_int8 is side] for side in (False, True))
    if plan.target.costs or not any(d.reason and not d.is_int8 for d in static) or not narrow:
        return []
    most = [max(sum(t.size for t in values(op)) for op in ops) for ops in (wide, narrow)]
    memory = max(2 * most[0], most[1]) / max(*most, 1) - 1
    return [
        f"int16 in {text.count(len(wide), 'op')} adds about {added_share(wide, narrow):.0%} to an "
        f"NPU's time, and {memory:.0%} to its memory."
    ]


def _interface(ends: Sequence[End]) -> list[str]:
    lines, is_ambiguous = [], len({end.signature for end in ends}) > 1
    for side in ("input", "output"):
        own = [end for end in ends if end.side == side]
        for end in own[:MAX_INPUTS]:
            name = text.quoted(f"{end.signature}/" * is_ambiguous + end.name)
            lines.append(f"{side.capitalize()} {name}: {end.describe()}")
        if len(own) > MAX_INPUTS:
            lines.append(f"... and {text.count(len(own) - MAX_INPUTS, f'more {side}')}")
    return lines


def by_reason(decisions: Iterable[Decision]) -> list[str]:
    groups: defaultdict[str, list[Decision]] = defaultdict(list)
    for decision in decisions:
        groups[decision.note].append(decision)
    return [f"  {_named(group)}: {note}" for note, group in groups.items()]


def _named(group: Sequence[Decision]) -> str:
    kinds = list(dict.fromkeys(text.shorten(decision.op.label) for decision in group))
    if len(group) == 1:
        return f"{kinds[0]} '{text.shorten(group[0].scope, 48)}'"
    return f"{len(group)} {', '.join(kinds[:6])}{', ...' if len(kinds) > 6 else ''}"


def _sizes(group: Sequence[Decision]) -> str:
    weights = [(weight, d.form) for d in group for weight in d.weights if d.form]
    before = {weight.constant.storage: weight.constant.stored_bytes for weight, _ in weights}
    after = {weight.key(form): weight.nbytes(form) for weight, form in weights}
    if not weights:
        return ""
    return f"{text.size(sum(before.values()))} -> {text.size(sum(after.values()))}"
