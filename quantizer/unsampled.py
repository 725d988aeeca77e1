"""A run without samples. It makes some up, to fit weights on and to check the result."""

from contextlib import suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING

from tflite_quantizer.ops.macs import macs
from tflite_quantizer.pipeline import build, planner, start
from tflite_quantizer.planning.draft import Draft, Request
from tflite_quantizer.recipe.rule import Rule
from tflite_quantizer.source import Input
from tflite_quantizer.targets.loading import DEFAULT_TARGET, find_target
from tflite_quantizer.utils.errors import DataError, ModelError, QuantizerError, UnfitError
from tflite_quantizer.utils.graph.ir import Model
from tflite_quantizer.utils.system import log

if TYPE_CHECKING:
    from tflite_quantizer.made_up.samples import MadeUp

# Up to here a check takes about a second, and so is made at 8 bits too.
QUICK_BYTES, QUICK_OPS, QUICK_MACS = 64 << 20, 3000, 2 * 10**9
GIVE_SAMPLES = "pass --calibration (calibration= in Python)"


def run_unsampled(request: Request, given: Input | None) -> Draft:
    """`given` is the input that the model is a section of."""
    if request.gates or any(rule.is_static for rule in request.rules):
        what = "a quality floor" if request.gates else "a static recipe"
        raise DataError(f"{what} needs sample inputs: {GIVE_SAMPLES}")
    if any(rule.needs_data for rule in request.rules):
        return _fitted(request, given)
    why = _why_unchecked(request)
    if not why:
        try:
            made_up = samples_for(request, given, to_fit=False)
        except (DataError, ModelError) as error:
            why = f"no samples can be made up ({error}). Give some as --calibration"
        else:
            return _checked(request, made_up)
    return build(start(request, planner(request, {}))).remarked(f"Not checked: {why}.")


def _why_unchecked(request: Request) -> str:
    if not request.check:
        return "--no-check was given"
    if not find_spec("ai_edge_litert"):
        return "that takes LiteRT, the extra `runtime`"
    model = request.source.model
    is_narrow = any(rule.may_be_narrow for rule in request.rules)
    is_quick = (
        request.source.size <= QUICK_BYTES
        and sum(len(graph.ops) for graph in model.subgraphs) <= QUICK_OPS
        and sum(map(macs, model.ops())) <= QUICK_MACS
    )
    return "" if is_narrow or is_quick else "at this size and 8 bits, that takes --calibration"


def _fitted(request: Request, given: Input | None) -> Draft:
    try:
        made_up = samples_for(request, given, to_fit=True)
    except QuantizerError as error:
        raise UnfitError(error) from None
    draft = _checked(request, made_up)
    if made_up.is_noise:
        why = "nothing tells what its inputs look like"
        draft = draft.warned(
            f"the weights were fitted on noise, since {why}; better {GIVE_SAMPLES}"
        )
    return draft.remarked(f"Fitted on made-up {made_up.description}.")


def samples_for(request: Request, given: Input | None, to_fit: bool) -> "MadeUp":
    from tflite_quantizer.made_up.samples import make_up  # Runs that make none skip its imports.

    def quick() -> Model:
        with suppress(QuantizerError):
            int8 = Request(request.source, find_target(DEFAULT_TARGET), (Rule.dynamic(),))
            return build(start(int8, planner(int8, {}))).output
        return request.source.model

    with log.step("make up samples") as outcome:
        made_up = make_up(request.source.model, given, quick if to_fit else None)
        outcome.append(f"{len(made_up.calls)} of {made_up.description}")
    return made_up


def _checked(request: Request, made_up: "MadeUp") -> Draft:
    from tflite_quantizer.calibration.calibrate import Calibration
    from tflite_quantizer.checked import run_checked

    calibration = Calibration(request.source, (), made_up.calls, made_up.description)
    return run_checked(request, calibration).warned(*made_up.warnings)
