"""From a model, a recipe and statistics to a plan."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tflite_quantizer.algorithms.activations.observer import Observed
from tflite_quantizer.ops.constants import find_constants
from tflite_quantizer.planning import boundaries, scales, storage
from tflite_quantizer.planning.bounds import Bounds
from tflite_quantizer.planning.choosing import EXCLUDED, Chooser
from tflite_quantizer.planning.formats import Port
from tflite_quantizer.planning.interface import check_interface, integer_interface
from tflite_quantizer.planning.plan import Decision, Plan
from tflite_quantizer.recipe.loading import RecipeLike, load_recipe
from tflite_quantizer.recipe.matching import Matcher
from tflite_quantizer.recipe.rule import Activations
from tflite_quantizer.source import ModelLike, open_source
from tflite_quantizer.targets.profile import find_target
from tflite_quantizer.utils.graph.ir import Model, Op, Tensor


class ParamsGenerator:
    """Plans the quantization of one model for one target.

    `observed` holds the statistics of its activations. Without them, a plan for a static recipe
    says what each op becomes, but has no scales.
    """

    def __init__(
        self,
        model: ModelLike | Model,
        target: str = "cpu",
        observed: Mapping[Tensor, Observed] | None = None,
    ) -> None:
        self.model = model if isinstance(model, Model) else open_source(model).model
        self.target = find_target(target)
        self.constants = [find_constants(graph) for graph in self.model.subgraphs]
        self.bounds = None if observed is None else Bounds(self.model, self.constants, observed)

    def plan(self, recipe: RecipeLike, *, exact: bool = False, io: str | None = None) -> Plan:
        """`exact` turns off the choices made for accuracy, speed or size."""
        return with_scales(self.decide(recipe, exact=exact, io=io), self.bounds)

    def decide(
        self,
        recipe: RecipeLike,
        *,
        exact: bool = False,
        io: str | None = None,
        fragile: Mapping[Op, str] | None = None,
    ) -> Plan:
        """A plan without scales. `fragile` gives the reasons why some ops should keep more bits."""
        model, rules = self.model, tuple(load_recipe(recipe))
        matcher = Matcher(rules)
        chooser = Chooser(matcher, self.target, exact, self.bounds, fragile or {})
        decisions = list(chooser.decide(model, self.constants))
        if any(rule.form and rule.form.activations for rule in rules):
            decisions = boundaries.agree(model, decisions)
            free = {
                d.op for d in decisions if d.rule is not None and chooser.is_free(rules[d.rule])
            }
            decisions = boundaries.drop_islands(model, decisions, free)
        if not exact:
            decisions = self._economize(decisions)
        interface, winners = integer_interface(model, decisions, matcher, self.target, io)
        warnings = matcher.idle_rules(winners | {decision.rule for decision in decisions})
        observed = self.bounds.seen if self.bounds else {}
        return Plan(
            model, self.target, rules, tuple(decisions), interface, None, observed, tuple(warnings)
        )

    def _economize(self, decisions: list[Decision]) -> list[Decision]:
        readers = storage.count_readers(self.model, self.constants)
        # Excluding one reader of a shared weight is asking for a second copy.
        excluded = (decision for decision in decisions if decision.note == EXCLUDED)
        readers.subtract(weight.constant.storage for d in excluded for weight in d.weights)
        shared = storage.share_ranges(storage.share_formats(decisions, self.target))
        return storage.drop_growth(shared, readers)


def bounds_of(plan: Plan) -> Bounds:
    constants = [find_constants(graph) for graph in plan.model.subgraphs]
    return Bounds(plan.model, constants, plan.observed)


def with_scales(
    plan: Plan, bounds: Bounds | None = None, tie: Sequence[Sequence[str]] = ()
) -> Plan:
    """The plan with the formats of its activations, if it has integer ones and statistics.

    `tie` lists groups of inputs and outputs, as "signature/name", that get the same format.
    """
    if not (plan.observed and (plan.interface or any(d.is_static for d in plan.decisions))):
        unused = "the ties were not used: only static recipes quantize activations"
        return replace(plan, warnings=(*plan.warnings, unused)) if tie else plan
    model = plan.model
    if bounds is None or bounds.seen is not plan.observed:
        bounds = bounds_of(plan)
    interface: dict[Tensor | Port, Activations] = {}
    for (index, side, position), activations in plan.interface.items():
        graph = model.subgraphs[index]
        interface[graph.inputs[position] if side == "INPUT" else (graph, position)] = activations
    check_interface(interface, bounds)
    return replace(plan, formats=scales.solve(model, plan.decisions, bounds, interface, tie))
