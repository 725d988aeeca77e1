"""The last tries at a ruined model. They leave the recipe, so each comes with a warning."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from tflite_quantizer.attempts import MIN_GAIN_DB
from tflite_quantizer.data.samples import Call
from tflite_quantizer.execution.check import Check
from tflite_quantizer.planning.draft import Draft, Request
from tflite_quantizer.recipe.rule import Rule
from tflite_quantizer.refusal import explain_refusal, worst_layers
from tflite_quantizer.utils import text
from tflite_quantizer.utils.errors import AccuracyError, QuantizerError
from tflite_quantizer.utils.modelfile.writer import lay_out
from tflite_quantizer.utils.system import log

Finish = Callable[[Request], Draft]
"""Gives the best checked model for a request."""

WIDER_IO = ("int16", "float32")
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
    bits = min((given.bits for given in ruined.plan.interface.values()), default=32)
    why = f"with {bits}-bit ones {_check(ruined).findings[0].describe()}"
    for io in WIDER_IO[bits // 16 :]:
        other = _tried(finish, replace(ruined.request, io=io), f"try {io} inputs and outputs")
        if not other or _check(other).is_ruined:
            continue
        if not ruined.request.chooses_io:
            return other.warned(f"the inputs and outputs are {io}, since {why}")
        raise AccuracyError(
            f"the model needs wider inputs or outputs, so none was written: {why}, which is badly "
            f"damaged. --io {io} works (io={io!r} in Python), and --exact writes it all the same"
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
