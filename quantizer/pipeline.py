"""One run of the quantizer on one model: calibrate, plan, rewrite, fit, transform, verify, check.

What needs data is imported only when there is some, so that data-free runs start quickly.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from tflite_quantizer.passes.batch import pin_batch
from tflite_quantizer.passes.verifier import verify
from tflite_quantizer.planning.bounds import Bounds
from tflite_quantizer.planning.params_generator import ParamsGenerator, with_scales
from tflite_quantizer.planning.plan import Plan
from tflite_quantizer.recipe.rule import Rule
from tflite_quantizer.result import Result
from tflite_quantizer.source import Source
from tflite_quantizer.summary import by_reason
from tflite_quantizer.targets.profile import CPU, Target
from tflite_quantizer.transformer import transform
from tflite_quantizer.utils.errors import DataError, RecipeError
from tflite_quantizer.utils.graph.ir import Model
from tflite_quantizer.utils.modelfile.writer import lay_out
from tflite_quantizer.utils.text import quoted

if TYPE_CHECKING:
    from tflite_quantizer.calibration.calibrate import Calibration
    from tflite_quantizer.data.samples import Call


@dataclass(frozen=True)
class Request:
    source: Source
    target: Target
    rules: tuple[Rule, ...]
    io: str | None = None
    exact: bool = False
    threads: int | None = None
    tie: tuple[tuple[str, ...], ...] = ()


def run(request: Request, calibration: "Callable[[], Calibration] | None") -> Result:
    source, rules = request.source, request.rules
    if calibration and any(rule.uses_data for rule in rules):
        from tflite_quantizer.calibrated import run_calibrated

        return run_calibrated(request, calibration())
    if needy := next((rule.form for rule in rules if rule.needs_data), None):
        what = "a static recipe" if needy.activations else needy.algorithm
        raise DataError(f"{what} needs sample inputs: pass --calibration (calibration= in Python)")
    generator = ParamsGenerator(source.model, request.target.name)
    plan = generator.decide(rules, exact=request.exact, io=request.io)
    if calibration:
        plan = plan.warned("the calibration data was not used: this recipe needs none")
    return result_of(request, *build(request, plan))


def build(
    request: Request, plan: Plan, bounds: Bounds | None = None, calls: "Sequence[Call]" = ()
) -> tuple[Plan, Model]:
    """Take a plan without scales to a verified model."""
    algorithms = {d.form.algorithm: a for d in plan.decisions if d.form and (a := d.algorithm)}
    if any(algorithm.prepares for algorithm in algorithms.values()) or plan.target is not CPU:
        from tflite_quantizer.passes import lowering, rotation, scaling

        unrotated = scaling.scale_columns(lowering.lower(plan))
        plan = rotation.rotate_columns(unrotated)
        if plan is not unrotated:
            plan = _with_rotated_ranges(plan, calls)
    if fitted := [key for key, algorithm in algorithms.items() if algorithm.uses == "hessian"]:
        from tflite_quantizer.passes.fitting import fit_weights

        if not calls:
            raise DataError(f"{fitted[0]} needs the samples themselves, not saved statistics")
        plan = fit_weights(plan, calls)
    plan = with_scales(plan, bounds, request.tie)
    model = transform(plan)
    if plan.target.integer_only and (pinned := pin_batch(model)) is not model:
        warning = f"{plan.target.name} needs fixed shapes, so the batch keeps its stored size"
        model, plan = pinned, plan.warned(warning)
    if plan.target.is_micro and (custom := {op.custom_code for op in model.ops()} - {None}):
        names = ", ".join(sorted(quoted(str(name)) for name in custom))
        plan = plan.warned(f"the application must register the custom ops {names}")
    verify(model, plan)
    _require_work(plan)
    return plan, model


def _with_rotated_ranges(plan: Plan, calls: "Sequence[Call]") -> Plan:
    """No statistics of a tensor tell its range after a rotation, so the model runs again."""
    if not any(d.is_static and d.prepares == "rotation" for d in plan.decisions):
        return plan
    from tflite_quantizer.calibration.observation import observe

    if not calls:
        raise DataError("a static rotation needs the samples themselves, not saved statistics")
    return replace(plan, observed={**observe(plan.model, calls), **plan.observed})


def result_of(request: Request, plan: Plan, model: Model) -> Result:
    return Result(plan, request.source, lay_out(model), request.threads)


def _require_work(plan: Plan) -> None:
    if any(decision.form for decision in plan.decisions):
        return
    reasons = by_reason(plan.decisions) or ["  the model has no op with constant float weights"]
    idle = [f"  {warning}" for warning in plan.warnings] if plan.decisions else []
    raise RecipeError("\n".join(["nothing would be quantized:", *reasons, *idle]))
