"""From a model, a recipe and statistics to a plan."""

from collections.abc import Mapping

from tflite_quantizer.algorithms.activations.observer import Observed
from tflite_quantizer.planning import boundaries, storage
from tflite_quantizer.planning.applicability import applicable
from tflite_quantizer.planning.bounds import Bounds
from tflite_quantizer.planning.choosing import Chooser
from tflite_quantizer.planning.guards import Guards, find_guards
from tflite_quantizer.planning.host import head_and_tail
from tflite_quantizer.planning.interface import integer_interface, widened
from tflite_quantizer.planning.io import Io, input_grids
from tflite_quantizer.planning.plan import Decision, Plan
from tflite_quantizer.planning.reasons import Reason
from tflite_quantizer.planning.rotation import invites_rotation, with_rotations
from tflite_quantizer.planning.speed import Speeds
from tflite_quantizer.recipe.loading import RecipeLike, load_recipe
from tflite_quantizer.recipe.matching import Matcher
from tflite_quantizer.source import ModelLike, open_source
from tflite_quantizer.targets.loading import DEFAULT_TARGET, TargetLike, find_target
from tflite_quantizer.utils.graph.ir import Model, Op, Tensor


class ParamsGenerator:
    """Plans the quantization of one model for one target.

    `observed` holds the statistics of its activations. Without them, a plan for a static recipe
    says what each op becomes as far as shapes can tell.
    """

    def __init__(
        self,
        model: ModelLike | Model,
        target: TargetLike = DEFAULT_TARGET,
        observed: Mapping[Tensor, Observed] | None = None,
    ) -> None:
        self.model = model if isinstance(model, Model) else open_source(model).model
        self.target = find_target(target)
        self.bounds = Bounds(self.model, observed or {})
        self.speeds = Speeds(self.model, self.target)
        self._guards: dict[bool, Guards] = {}

    def plan(
        self,
        recipe: RecipeLike,
        *,
        exact: bool = False,
        io: Io | None = None,
        fragile: Mapping[int, Reason] | None = None,
    ) -> Plan:
        """`exact` turns off the choices made for accuracy, speed or size. `fragile` lists the ops
        that should keep more bits, by their identity."""
        model, rules = self.model, tuple(load_recipe(recipe))
        matcher = Matcher(rules)
        is_static = any(rule.is_static for rule in rules)
        guards = Guards() if exact else self.guards(is_static)
        chooser = Chooser(
            matcher, self.target, exact, self.bounds, fragile or {}, guards.ops, self.speeds
        )
        decisions = list(chooser.decide())
        on_host: set[Op] = set()
        if is_static and not self.target.has_float:
            on_host = head_and_tail(model, decisions, guards.ops)
            decisions = [
                d.becomes(None, Reason.ON_HOST) if d.form and d.op in on_host else d
                for d in decisions
            ]
        if is_static:
            decisions = boundaries.agree(model, decisions)
            free = {
                d.op for d in decisions if d.rule is not None and chooser.is_free(rules[d.rule])
            }
            decisions = boundaries.drop_islands(model, decisions, free)
        if not exact:
            decisions = self._store_once(decisions)
        # The ops that rotate are meant to be float ones.
        is_open = not exact and self.target.fallback.fragile == "float"
        if inviting := {at for at, rule in enumerate(rules) if is_open and invites_rotation(rule)}:
            decisions = with_rotations(model, decisions, inviting)
        io = io or Io()
        interface, winners = integer_interface(model, decisions, matcher, self.target, io, on_host)
        named = {side for side, given in io.types.items() if given or winners[side]}
        interface, remarks = widened(interface, self.bounds, guards, self.target, named)
        used = {d.rule for d in decisions}.union(*winners.values())
        warnings = [*matcher.idle_rules(used), *remarks]
        has_steps = any(rule.form and any(rule.form.steps) for rule in rules)
        final = applicable(decisions) if has_steps else tuple(decisions)
        grids, host = input_grids(model, interface, io), frozenset(op.identity for op in on_host)
        return Plan(model, self.target, rules, final, interface, grids, host).warned(*warnings)

    def guards(self, is_static: bool) -> Guards:
        if is_static not in self._guards:
            self._guards[is_static] = find_guards(self.model, self.bounds.seen, is_static)
        return self._guards[is_static]

    def _store_once(self, decisions: list[Decision]) -> list[Decision]:
        readers = storage.count_readers(self.model)
        # Excluding one reader of a shared weight is asking for a second copy.
        excluded = (decision for decision in decisions if decision.reason is Reason.EXCLUDED)
        readers.subtract(weight.constant.storage for d in excluded for weight in d.weights)
        shared = storage.share_ranges(storage.share_formats(decisions, self.target))
        return storage.drop_growth(shared, readers)
