"""Gives fragile ops more bits. The draft's `effort` says how many of them."""

import math
from dataclasses import replace

from tflite_quantizer.planning.draft import Draft, RejectedError
from tflite_quantizer.planning.fragile import FragileOps
from tflite_quantizer.planning.reasons import Reason


def widen_elementwise_ops(draft: Draft) -> Draft:
    assert draft.effort is not None
    finder = FragileOps(draft.plan, draft.bounds)
    found = finder.by_structure()
    if (
        draft.plan.target.fallback.fragile == "float"
    ):  # int16 is dear, so there balancing goes first.
        found = finder.among_elementwise(draft.effort) | found
    found = finder.with_neighbours(found)
    return draft.replanned({**draft.fragile, **found}) if found else draft


def widen_products(draft: Draft) -> Draft:
    """How much noise a product adds shows only once its channels are balanced."""
    assert draft.effort is not None
    fragile, finder = dict(draft.fragile), FragileOps(draft.plan, draft.bounds)
    before = FragileOps(draft.plain, draft.generator.bounds)
    if draft.effort.budget is not None:
        fragile = finder.within_budget(draft.effort, before) | fragile
    elif draft.effort.product_limit > -math.inf:
        found = finder.among_products(draft.effort)
        if draft.plan.target.fallback.fragile != "float":
            found |= finder.among_elementwise(draft.effort)
        fragile = before.with_neighbours(fragile | found) if found else fragile
    # Now that the float islands are known, their conversions can be weighed.
    plain, rules = draft.plain, draft.plain.rules
    free = {d.op for d in plain.decisions if d.rule is not None and rules[d.rule].is_wildcard}
    quickest = draft.generator.speeds.better_in_float(plain, fragile, free) | fragile
    if quickest != fragile:
        quick = draft.replanned(quickest)
        if any(decision.form for decision in quick.plan.decisions):  # Something must be left to do.
            return quick
    return draft.replanned(fragile) if fragile != draft.fragile else draft


def reject_repeats(draft: Draft) -> Draft:
    assert draft.effort is not None
    decided = frozenset((d.subgraph, d.op.position, d.form) for d in draft.plan.decisions)
    forms = decided, draft.effort.room, draft.effort.fits
    if not (draft.plan.is_static or Reason.CONVERSIONS in draft.fragile.values()):
        raise RejectedError("no op would stay static")
    if forms in draft.tried:
        raise RejectedError("an earlier attempt gave every op the same form")
    return replace(draft, tried=draft.tried | {forms})
