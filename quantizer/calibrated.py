"""A run with data. It checks its own result, and gives more ops more bits while that helps."""

import json
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

from tflite_quantizer.algorithms.activations.observer import Observed
from tflite_quantizer.calibration.calibrate import Calibration
from tflite_quantizer.comparison.check import Checker
from tflite_quantizer.data.samples import Call
from tflite_quantizer.ops.macs import macs
from tflite_quantizer.passes.absorption import absorb_biases
from tflite_quantizer.passes.balancing import balance
from tflite_quantizer.passes.fusion import fuse_activations
from tflite_quantizer.pipeline import Request, build, result_of
from tflite_quantizer.planning.fragile import EFFORTS, Effort, FragileOps, starved_inputs
from tflite_quantizer.planning.params_generator import ParamsGenerator, bounds_of
from tflite_quantizer.planning.plan import Check, Plan
from tflite_quantizer.recipe.json_format import rule_to_json
from tflite_quantizer.result import Result
from tflite_quantizer.source import open_source
from tflite_quantizer.targets.profile import CPU
from tflite_quantizer.utils import text
from tflite_quantizer.utils.errors import AccuracyError
from tflite_quantizer.utils.graph.ir import Model, Op, Tensor

GOOD_DB = 20.0
MIN_GAIN_DB = 1.0  # For which it is worth leaving the recipe further behind.
# Beyond this many multiply-accumulates a retry takes seconds, and only a poor result gets one.
LARGE_MACS, GOOD_DB_IF_LARGE = 10**10, 12.0
FAULTY_LAYERS = 3


def run_calibrated(request: Request, calibration: Calibration) -> Result:
    is_static = any(rule.form and rule.form.activations for rule in request.rules)
    observed = calibration.statistics(everything=is_static).bind(request.source)
    calls = calibration.calls
    plan, model = best_attempt(request, observed, calls)
    plan = replace(plan, warnings=(*plan.warnings, *starved_inputs(plan)))
    if not calls:
        plan = plan.remarked("Not checked: that takes samples, and saved statistics hold none.")
    if (check := plan.check) and check.is_ruined:
        if not request.exact:
            raise AccuracyError(_diagnosis(request, result_of(request, plan, model), check, calls))
        plan = plan.warned(f"the output is ruined ({check.sqnr_db:.1f} dB); see `tflq compare`")
    return result_of(request, plan, model)


def best_attempt(
    request: Request,
    observed: Mapping[Tensor, Observed],
    calls: Sequence[Call],
    only_to_improve: bool = False,
) -> tuple[Plan, Model]:
    """The plan carries its check, unless that was wanted `only_to_improve` and could not."""
    source = request.source
    generator = ParamsGenerator(source.model, request.target.name, observed)
    plain = generator.decide(request.rules, exact=request.exact, io=request.io)
    attempts = _attempts(request, generator, plain)
    first, effort = next(attempts)
    plan, model = build(request, first, generator.bounds, calls)
    can_improve = effort is not None and not plan.fitted  # Fitting takes too long to repeat.
    if not calls or (only_to_improve and not can_improve):
        return plan, model

    checker = Checker(source.model, Checker.affordable(model, calls))
    check = checker.check(model)
    good = GOOD_DB_IF_LARGE if sum(map(macs, source.model.ops())) > LARGE_MACS else GOOD_DB
    while can_improve and check and (check.is_ruined or check.sqnr_db < good):
        attempt, effort = next(attempts, (None, None))
        if attempt is None or effort is None or (effort.is_last_resort and not check.is_ruined):
            break
        other_plan, other_model = build(request, attempt, generator.bounds, calls)
        other = checker.check(other_model)
        if other and (
            other.sqnr_db > check.sqnr_db + MIN_GAIN_DB or other.is_ruined < check.is_ruined
        ):
            plan, model, check = other_plan, other_model, other
    return replace(plan, check=check), model


def _attempts(
    request: Request, generator: ParamsGenerator, plain: Plan
) -> Iterator[tuple[Plan, Effort | None]]:
    """Plans from the one that is nearest to the recipe on. The first needs statistics alone."""
    if request.exact or not any(decision.is_static for decision in plain.decisions):
        yield plain, None
        return
    tried: list[set[Hashable]] = []
    for effort in EFFORTS:
        plan = protected(request, generator, plain, effort)
        wide: set[Hashable] = {(d.subgraph, d.op.position, d.form) for d in plan.decisions}
        if wide not in tried and any(decision.is_static for decision in plan.decisions):
            tried.append(wide)
            yield plan, effort
        elif not tried:  # Nothing would stay static, so leave it to the check to object.
            tried.append(set())
            yield plain, None


def protected(request: Request, generator: ParamsGenerator, plain: Plan, effort: Effort) -> Plan:
    """`plain` with its fragile ops kept wider, and the rest made easier to quantize."""
    bounds = generator.bounds
    assert bounds is not None

    def planned(fragile: Mapping[Op, str]) -> Plan:
        plan = generator.decide(request.rules, io=request.io, fragile=fragile)
        plan = replace(plan, corrects_biases=True)
        return balance(absorb_biases(fuse_activations(plan)))

    finder = FragileOps(plain, bounds)
    fragile = finder.with_neighbours(finder.light(effort))
    plan = planned(fragile)
    # How much noise a product adds shows only once its channels are balanced.
    places = {(d.subgraph, d.op.position): d.op for d in plain.decisions}
    heavy = {
        places[place]: why for place, why in FragileOps(plan, bounds_of(plan)).heavy(effort).items()
    }
    return planned(finder.with_neighbours(fragile | heavy)) if heavy else plan


def _diagnosis(request: Request, result: Result, check: Check, calls: Sequence[Call]) -> str:
    from tflite_quantizer.comparison.layers import compare_layers

    quantized = open_source(result.to_bytes()).model
    layers = compare_layers(request.source.model, quantized, calls[:4])[:FAULTY_LAYERS]
    lines = [
        f"the quantized model is ruined, so none was written: {check.describe()}. "
        "These layers add the most error:"
    ]
    for layer in layers:
        cause = f": {layer.explanation}" if layer.explanation else ""
        lines.append(f"  {layer.op} {text.quoted(layer.scope)}, {layer.own_sqnr_db:.1f} dB{cause}")
        if layer.rule:
            lines.append(f"    rule to append: {json.dumps(rule_to_json(layer.rule))}")
    model = request.source.paths[0] if request.source.paths else "MODEL"
    target = "" if request.target is CPU else f" --target {request.target.name}"
    is_coarse = any(d.form and d.weights and d.form.bits < 8 for d in result.plan.decisions)
    if is_coarse and not result.plan.fitted:
        lines.append("Weights this narrow need --algorithm GPTQ.")
    lines += [
        f"To find a recipe that works: tflq auto {model} --calibration FILE --min-sqnr 20{target}",
        "To write this model all the same, pass --exact (exact=True in Python).",
    ]
    return "\n".join(lines)
