"""What a user must know of the finished model: where it runs, and how to call it."""

from collections.abc import Iterator
from dataclasses import replace

from tflite_quantizer.planning.draft import Draft
from tflite_quantizer.targets.versions import Release, first_release, release_for, releases
from tflite_quantizer.utils.graph.ends import ends


def describe(draft: Draft) -> Draft:
    """Where op versions would let a release load what it gets wrong, the file also lists a version
    that this release lacks. Runtimes look up every listed op, used or not."""
    model, target = draft.output, draft.plan.target
    by_versions = max(
        (first_release(*pair) for pair in {(op.kind, op.version) for op in model.ops()}),
        default=min(releases().values()),
    )
    oldest = max([by_versions, *_needs(draft)])
    if target.safe_from and oldest > max(by_versions, releases()[target.safe_from]):
        model = replace(model, required_op=next(iter(oldest.adds.items())))
    plan = draft.plan.reported(ends=tuple(ends(model)), oldest_runtime=oldest.name)
    return replace(draft, output=model, plan=plan)


def _needs(draft: Draft) -> Iterator[Release]:
    for decision in draft.plan.decisions:
        if decision.form:
            yield release_for(decision.op, decision.form, bool(decision.weights))
    for op in draft.output.ops() if draft.formats else ():
        if op.kind == "QUANTIZE" and (op.required(0).type, op.outputs[0].type) == ("INT8", "INT16"):
            yield first_release(op.kind, given=frozenset(["widens"]))
