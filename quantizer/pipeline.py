"""One build of one model: the passes in their order."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tflite_quantizer.algorithms.activations.observer import Observed
from tflite_quantizer.passes.reopening import reopened
from tflite_quantizer.passes.tidying import tidied
from tflite_quantizer.planning.draft import Draft, Request
from tflite_quantizer.planning.params_generator import ParamsGenerator
from tflite_quantizer.planning.reasons import Reason
from tflite_quantizer.planning.rotation import wants_gains
from tflite_quantizer.planning.speed import gains_after_layers
from tflite_quantizer.utils.graph.ir import Tensor
from tflite_quantizer.utils.system import log

if TYPE_CHECKING:
    from tflite_quantizer.data.calls import Call


@dataclass(frozen=True)
class Pass:
    """A function from a draft to a draft. It is imported when first needed, because imports are
    most of a small job."""

    path: str
    is_needed: Callable[[Draft], object] = lambda draft: True

    def __call__(self, draft: Draft) -> Draft:
        module, _, name = self.path.rpartition(".")
        with log.step(name) as outcome:
            run = getattr(importlib.import_module(f"tflite_quantizer.{module}"), name)
            new: Draft = run(draft)
            outcome.append(new.changes_from(draft))
        return new


def _protects(draft: Draft) -> bool:
    return draft.effort is not None


def _protects_in_integers(draft: Draft) -> bool:
    return _protects(draft) and draft.plan.target.fallback.fragile != "float"


def _asks_for(step: str, static: bool = False) -> Callable[[Draft], bool]:
    return lambda draft: any(
        step in d.steps and d.is_static >= static for d in draft.plan.decisions
    )


def _is_free_to_rotate(draft: Draft) -> bool:
    return _asks_for("rotation")(draft) and not draft.request.exact


def _has_unlike_columns(draft: Draft) -> bool:
    return any(decision.reason is Reason.RESCALED for decision in draft.plan.decisions)


def _has_frequent_rows(draft: Draft) -> bool:
    return any(decision.int8_rows for decision in draft.plan.decisions)


def _has_gains_to_fold(draft: Draft) -> bool:
    plan = draft.plan
    return bool(plan.target.costs) and not draft.request.exact and any(gains_after_layers(plan))


PASSES = (
    # Static rules: keep fragile ops wider, and make the rest easier to quantize.
    Pass("passes.widening.widen_elementwise_ops", _protects),
    Pass("passes.fusion.fuse_activations", _protects),
    Pass("passes.absorption.absorb_biases", _protects),
    Pass("passes.gates.open_gates", _protects_in_integers),
    Pass("passes.balancing.balance_channels", _protects),
    Pass("passes.gates.balance_excitations", _protects_in_integers),
    Pass("passes.widening.widen_products", _protects),
    Pass("passes.widening.reject_repeats", _protects),
    Pass("passes.refining.give_room", lambda draft: draft.effort and draft.effort.room > 1),
    Pass("passes.refining.ask_for_fitting", lambda draft: draft.effort and draft.effort.fits),
    # What the target and the algorithms ask for.
    Pass("passes.folding.fold_gains", _has_gains_to_fold),
    Pass("passes.lowering.lower_ops", lambda draft: draft.bounds.seen and draft.plan.is_static),
    Pass("passes.columns.even_out_columns", _has_unlike_columns),
    Pass("passes.common_row.split_common_rows", _is_free_to_rotate),
    Pass("passes.frequent_rows.split_frequent_rows", _has_frequent_rows),
    Pass("passes.scaling.scale_columns", lambda draft: any(map(wants_gains, draft.plan.decisions))),
    Pass("passes.rotation.rotate_columns", _asks_for("rotation")),
    Pass("passes.rotation.observe_rotations", _asks_for("rotation", static=True)),
    # From the float model to the quantized one.
    Pass("passes.activation_scales.solve_scales", lambda d: d.bounds.seen or d.request.tie),
    Pass("passes.fitting.fit_weights", _asks_for("hessian")),
    Pass("transformer.transform.transform"),
    Pass("passes.batch.correct_batches", lambda draft: draft.plan.target.reads_stored_shapes),
    Pass("passes.batch.pin_batch", lambda draft: draft.plan.target.fixed_shapes),
    Pass("passes.verifier.verify"),
    Pass("passes.describing.describe"),
)


def build(draft: Draft, passes: Sequence[Pass] = PASSES) -> Draft:
    """Run the passes. One that finds fragile ops has planned afresh, so the others start over."""
    for step in passes:
        if step.is_needed(draft):
            before, draft = draft, step(draft)
            if draft.fragile is not before.fragile:
                return build(draft, [other for other in passes if other is not step])
    return draft


def planner(request: Request, seen: Mapping[Tensor, Observed]) -> ParamsGenerator:
    """For the source, or a copy that is tidied or has fixed shapes. `seen` is of the source."""
    model, rules = reopened(request), request.rules
    if seen:
        from tflite_quantizer.planning.unseen import anticipated  # Runs without data skip it.

        seen = anticipated(model, seen, request.exact)
    if seen and request.target.reads_stored_shapes:
        from tflite_quantizer.passes.shapes import with_fixed_shapes  # Likewise.

        model, successors = with_fixed_shapes(model)
        seen = _inherited(seen, successors)
    if not request.exact and any(rule.is_wildcard for rule in rules):
        model, successors = tidied(model, {rule.operation for rule in rules})
        seen = _inherited(seen, successors)
    return ParamsGenerator(model, request.target, seen)


def _inherited(
    seen: Mapping[Tensor, Observed], successors: Mapping[Tensor, Tensor]
) -> dict[Tensor, Observed]:
    return {new: seen[old] for old, new in successors.items() if old in seen} | dict(seen)


def start(request: Request, generator: ParamsGenerator, calls: "Sequence[Call]" = ()) -> Draft:
    with log.step("plan") as outcome:
        draft = Draft.of(request, generator, calls)
        outcome.append(f"{sum(bool(d.form) for d in draft.plan.decisions)} ops to quantize")
    return draft
