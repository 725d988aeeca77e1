"""A plan in a few lines: what became what, and what was left alone and why."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from tflite_quantizer.planning.plan import Decision, Plan
from tflite_quantizer.planning.speed import slow_ops
from tflite_quantizer.utils import text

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
    if inputs := plan.report.inputs:
        ranges = ", ".join(seen.describe() for seen in inputs[:MAX_INPUTS])
        lines.append(f"Inputs in the samples: {ranges}{', ...' * (len(inputs) > MAX_INPUTS)}")
    checked = [f"Checked: {plan.check.describe()}."] if plan.check else []
    timed = [f"Time: {plan.report.timing.describe()}."] if plan.report.timing else []
    return [*lines, *plan.report.remarks, *timed, *checked]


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
