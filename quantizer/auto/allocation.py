"""Shares out bytes among layers, and writes the outcome as a recipe."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate

from tflite_quantizer.auto.menu import Option, WeightGroup
from tflite_quantizer.ops.table import row_of
from tflite_quantizer.planning.forms import obstacle
from tflite_quantizer.recipe.rule import Form, Rule
from tflite_quantizer.recipe.scopes import Scopes
from tflite_quantizer.targets.profile import Target
from tflite_quantizer.utils.graph.ir import Op

RUNG_SPACING = 0.03  # Sizes to try lie about 3% apart: closer means more trials. A round figure.

Allocation = dict[WeightGroup, Option]


@dataclass(frozen=True)
class Upgrade:
    layer: WeightGroup
    option: Option
    nbytes: int  # The bytes that it adds to the layer's previous option.
    gain: float  # The error that it removes.


class Ladder:
    """Upgrades from each layer's smallest form to its best, sorted by error removed per byte."""

    def __init__(
        self, sensitivity: Mapping[WeightGroup, float], is_allowed: Callable[[Option], bool]
    ) -> None:
        self.bottom: Allocation = {}
        self.upgrades: list[Upgrade] = []
        for layer, weight in sensitivity.items():
            options = list(filter(is_allowed, layer.options)) or [*layer.options[:1]]
            current = self.bottom[layer] = min(options, key=lambda o: (o.nbytes, o.noise))
            # Along the lower convex hull, so that each upgrade pays less than the one before.
            while steps := [
                Upgrade(layer, o, o.nbytes - current.nbytes, weight * (current.noise - o.noise))
                for o in options
                if o.noise < current.noise and o.nbytes > current.nbytes
            ]:
                self.upgrades.append(max(steps, key=_worth))
                current = self.upgrades[-1].option
        self.upgrades.sort(key=_worth, reverse=True)

    @property
    def least_bytes(self) -> int:
        return sum(option.nbytes for option in self.bottom.values())

    @property
    def most_bytes(self) -> int:
        return self.least_bytes + sum(upgrade.nbytes for upgrade in self.upgrades)

    def within(self, budget: float) -> Allocation:
        """The best allocation whose weights take at most `budget` bytes, or else the smallest."""
        chosen, room, stuck = dict(self.bottom), budget - self.least_bytes, set()
        for upgrade in self.upgrades:
            if upgrade.nbytes > room or upgrade.layer in stuck:
                stuck.add(upgrade.layer)
            else:
                chosen[upgrade.layer], room = upgrade.option, room - upgrade.nbytes
        return chosen

    def rungs(self) -> list[int]:
        """Budgets at which whole runs of upgrades fit, a few percent apart."""
        totals = list(accumulate((u.nbytes for u in self.upgrades), initial=self.least_bytes))
        spaced = {round(math.log(max(total, 1)) / RUNG_SPACING): total for total in totals[1:]}
        return [totals[0], *spaced.values()]


def _worth(upgrade: Upgrade) -> float:
    return upgrade.gain / upgrade.nbytes


def weight_bytes(allocation: Allocation) -> int:
    return sum(option.nbytes for option in allocation.values())


def rules_for(
    forms: Mapping[WeightGroup, Form | None], scopes: Scopes, base: Rule | None
) -> tuple[Rule, ...]:
    """One rule for each form, after the rule for all other ops."""
    ops: defaultdict[Form | None, list[Op]] = defaultdict(list)
    for layer, form in forms.items():
        if form != (base.form if base else None):
            ops[form] += layer.ops
    # The search has weighed each form, so the planner is not to pick another for accuracy.
    own = [
        Rule(form, scopes.regex(ops[form]), skip_checks=not (form and form.activations))
        for form in ops
    ]
    return (*([base] if base else []), *own)


def on_integer_kernels(layer: WeightGroup, form: Form | None, target: Target) -> Form | None:
    """The same 8-bit weights under a dynamic kernel, where that is a fast one."""
    if form is None or form.is_float16 or form.mode != "weight_only" or form.bits < 8:
        return form
    dynamic = replace(form, mode="dynamic")
    for decision in layer.decisions:
        is_slow = row_of(decision.op).use == "depthwise"
        if is_slow or obstacle(decision.op, decision.weights, dynamic, target):
            return form
    return dynamic
