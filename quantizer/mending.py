"""The last tries at a ruined model. They leave the recipe, so each comes with a warning."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from tflite_quantizer.attempts import MIN_GAIN_DB
from tflite_quantizer.data.calls import Call
from tflite_quantizer.execution.check import Check
from tflite_quantizer.planning.draft import Draft, Request
from tflite_quantizer.planning.interface import option
from tflite_quantizer.recipe.rule import Rule
from tflite_quantizer.refusal import explain_refusal, worst_layers
from tflite_quantizer.utils import text
from tflite_quantizer.utils.errors import AccuracyError, QuantizerError
from tflite_quantizer.utils.modelfile.writer import lay_out
from tflite_quantizer.utils.system import log

Finish = Callable[[Request], Draft]
"""Gives the best checked model for a request."""

WIDER_IO = {"int16": 16, "float32": 32}
# A few layers may leave the recipe to save a model, while the file stays near the size asked for.
ROUNDS, MAX_GROWTH = 2, 1.5
BLAMELESS_DB = 20  # A layer this far above the worst adds a hundredth of its error.


def mended(ruined: Draft, finish: Finish, calls: Sequence[Call]) -> Draft:
    """A draft that is not ruined, or else the refusal."""
    if _check(ruined).made_up:
        is_narrow = any(d.form and d.form.bits < 8 for d in ruined.plan.decisions)
        if draft := not is_narrow and _with_wider_layers(ruined, finish, calls, math.inf):
            return draft
    elif draft := _with_wider_io(ruined, finish) or _with_wider_layers(ruined, finish, calls):
        return draft
    raise AccuracyError(explain_refusal(ruined, calls))


def _check(draft: Draft) -> Check:
    assert draft.plan.check is not None
    return draft.plan.check


def _tried(finish: Finish, request: Request, what: str) -> Draft | None:
    with suppress(QuantizerError), log.step(what):
        return finish(request)
    return None


def _with_wider_io(ruined: Draft, finish: Finish) -> Draft | None:
    """Perhaps only the integer inputs or outputs ruin it. If the user chose their type, the one
    that works is named and not taken."""
    request, bits = ruined.request, {"OUTPUT": 32, "INPUT": 32}
    for (_, side, _), given in ruined.plan.interface.items():
        bits[side] = min(bits[side], given.bits)
    finding = _check(ruined).findings[0].describe()
    for io, width in WIDER_IO.items():
        narrow = [side for side in bits if bits[side] < width]
        if width == 16 and request.target.fallback.fragile == "a8":
            continue
        for sides in dict.fromkeys(
            [*((side,) for side in narrow), *[tuple(narrow)] * bool(narrow)]
        ):
            what = " and ".join(f"{side.lower()}s" for side in reversed(sides))
            wider = replace(request, io=request.io.with_type(io, sides))
            other = _tried(finish, wider, f"try {io} {what}")
            if not other or _check(other).is_ruined:
                continue
            why = f"with {min(bits[side] for side in sides)}-bit ones {finding}"
            if not any(map(request.chooses_type_of, sides)) and wider.io.grids == request.io.grids:
                return other.warned(f"the {what} are {io}, since {why}")
            remedy = f"--io {io} (io={io!r} in Python)" if sides[1:] else option(sides[0], io)
            raise AccuracyError(
                f"the model needs wider {what}, so none was written: {why}, which is badly "
                f"damaged. It works with {remedy}. --exact writes it all the same"
            )
    return None


def _with_wider_layers(
    ruined: Draft, finish: Finish, calls: Sequence[Call], growth: float = MAX_GROWTH
) -> Draft | None:
    """Perhaps a few layers ruin it. Then they get the rules that `compare` would suggest."""
    draft, most = ruined, growth * lay_out(ruined.output).size
    for _ in range(0 if ruined.fitted else ROUNDS):  # Fitting is slow to repeat.
        rules = _remedies(draft, calls)
        request = replace(draft.request, rules=draft.request.rules + rules)
        other = _tried(finish, request, f"give {len(rules)} layers more bits") if rules else None
        if not other or lay_out(other.output).size > most:
            break
        if not _check(other).is_ruined:
            count = text.count(len(request.rules) - len(ruined.request.rules), "layer")
            why = _check(ruined).findings[0].describe()
            # The added rules may leave the user's idle, which is no fault of the recipe.
            other = replace(other, plan=other.plan.reported(warnings=ruined.plan.warnings))
            return other.warned(
                f"{count} got more bits than the recipe says, since otherwise {why}"
            )
        if _check(other).quality_db < _check(draft).quality_db + MIN_GAIN_DB:
            break
        draft = other
    return None


def _remedies(draft: Draft, calls: Sequence[Call]) -> tuple[Rule, ...]:
    """For the worst layers among those that no rule names."""
    rules = draft.plan.rules
    free = {
        d.scope for d in draft.plan.decisions if d.rule is not None and rules[d.rule].is_wildcard
    }
    layers = [layer for layer in worst_layers(draft, calls) if layer.rule and layer.scope in free]
    limit = min((layer.own_sqnr_db for layer in layers), default=0) + BLAMELESS_DB
    return tuple(layer.rule for layer in layers if layer.rule and layer.own_sqnr_db < limit)
