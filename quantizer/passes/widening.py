"""Gives fragile ops more bits. The draft's `effort` says how many of them."""

from dataclasses import replace

from tflite_quantizer.planning.draft import Draft, RejectedError
from tflite_quantizer.planning.fragile import FragileOps


def widen_elementwise_ops(draft: Draft) -> Draft:
    assert draft.effort is not None
    finder = FragileOps(draft.plan, draft.bounds)
    found = finder.with_neighbours(finder.among_elementwise(draft.effort))
    return draft.replanned({**draft.fragile, **found}) if found else draft


def widen_products(draft: Draft) -> Draft:
    """How much noise a product adds shows only once its channels are balanced."""
    assert draft.effort is not None
    if not (found := FragileOps(draft.plan, draft.bounds).among_products(draft.effort)):
        return draft
    finder = FragileOps(draft.plain, draft.generator.bounds)
    return draft.replanned(finder.with_neighbours({**draft.fragile, **found}))


def reject_repeats(draft: Draft) -> Draft:
    forms = frozenset((d.subgraph, d.op.position, d.form) for d in draft.plan.decisions)
    if not draft.plan.is_static:
        raise RejectedError("no op would stay static")
    if forms in draft.tried:
        raise RejectedError("an earlier attempt gave every op the same form")
    return replace(draft, tried=draft.tried | {forms})
