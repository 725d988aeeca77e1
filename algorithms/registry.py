"""Algorithms by the keys that recipes use."""

import importlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, Literal

from tflite_quantizer.algorithms.grid import Floats, Spec, UniformQuantParams
from tflite_quantizer.utils.errors import RecipeError, unknown

MIN_MAX, BEST = "min_max_uniform_quantize", "BEST"
FITTED = "GPTQ"  # What a recipe or a retry takes to fit weights to samples.


@dataclass(frozen=True, eq=False)
class Algorithm:
    """A way to choose a grid.

    `choose` gets some whole rows of a weight, which it must not change, and may run on several
    threads at once. It gets all rows if they share one scale or are of several groups. Its
    `Inputs` are None without data, and for weights that multiply nothing, such as tables.
    """

    key: str
    choose: Callable[..., UniformQuantParams]  # Called as (rows, spec, inputs, **options).
    aliases: tuple[str, ...] = ()
    uses: Literal["importance", "hessian"] | None = None  # The statistics to collect for it.
    needs_data: bool = False
    # An exact change to the float model that comes first: see `quantizer/passes`.
    prepares: Literal["scaling", "rotation"] | None = None
    # The algorithm to use for a weight that cannot get its Hessian, or the change in `prepares`.
    fallback: str | None = None
    # Only for algorithms that pick each weight's bit width: whether a grid is accurate enough,
    # given some rows, the range of all values and the rule's options.
    suffices: Callable[[Floats, float, Spec, Mapping[str, Any]], bool] | None = None
    asymmetric: bool = False  # Whether it can choose zero points.
    full_range: bool = False  # Whether it wants the most negative code, where kernels allow.
    # The grid spans each group and depends on its extremes alone, so nothing is ever clipped.
    from_extremes: bool = False
    keeps_values: bool = False  # It needs the weights as they are, so no rewrite may touch them.
    # The options that a recipe may set, with their defaults. `choose` gets `options` by keyword.
    # `plan_options` are for `suffices` and for the pass that `prepares`.
    options: Mapping[str, float] = field(default_factory=dict)
    plan_options: Mapping[str, float] = field(default_factory=dict)

    @cached_property
    def steps(self) -> tuple[str | None, ...]:
        """What must be done for it first. "A+B" needs what both need."""
        parts = map(find, self.key.split("+")[1:])
        return self.prepares, self.uses, *(part.prepares for part in parts)

    @property
    def defaults(self) -> dict[str, float]:
        return {**self.options, **self.plan_options}

    def configured(self, given: Iterable[tuple[str, Any]]) -> "Algorithm":
        """A copy that uses a rule's options in place of the defaults."""
        if not self.defaults:
            return self
        values = self.defaults | {name: value for name, value in given if value is not None}
        choose = partial(self.choose, **{name: values[name] for name in self.options})
        return replace(self, choose=choose, plan_options={n: values[n] for n in self.plan_options})


_ALGORITHMS: dict[str, Algorithm] = {}


def register(algorithm: Algorithm) -> None:
    """Make an algorithm available to recipes, `--algorithm` and `quantize_array`."""
    for key in (algorithm.key, *algorithm.aliases):
        _ALGORITHMS[key] = algorithm


@cache
def _import_methods() -> None:
    own = dict(_ALGORITHMS)
    for file in sorted(Path(__file__).with_name("methods").glob("[a-z]*.py")):
        importlib.import_module(f"tflite_quantizer.algorithms.methods.{file.stem}")
    _ALGORITHMS.update(own)


def find(key: str, others: tuple[str, ...] = ()) -> Algorithm:
    """The algorithm for a key or an alias, in any letter case. "A+B" prepares as A does and then
    chooses as B does. `others` are further spellings to suggest after a typo."""
    _import_methods()
    if key in _ALGORITHMS:
        return _ALGORITHMS[key]
    first, plus, second = str(key).partition("+")
    if plus:
        return _composed(find(first), find(second))
    for known, algorithm in _ALGORITHMS.items():
        if known.lower() == first.strip().lower():
            return algorithm
    raise RecipeError(unknown("algorithm", key, [*_ALGORITHMS, *others]))


def without(key: str, step: str) -> str:
    """The key of what an algorithm amounts to without its "scaling", "rotation" or "hessian"."""
    algorithm, (first, plus, second) = find(key), key.partition("+")
    if plus:
        return second if step == algorithm.prepares else f"{first}+{without(second, step)}"
    defining = "hessian" if algorithm.uses == "hessian" else algorithm.prepares
    return algorithm.fallback if algorithm.fallback and step == defining else key


def all_options() -> dict[str, float]:
    """The options of all registered algorithms, with their defaults."""
    _import_methods()
    return dict(sorted(item for a in _ALGORITHMS.values() for item in a.defaults.items()))


@cache
def _composed(first: Algorithm, second: Algorithm) -> Algorithm:
    if first.prepares is None:
        raise RecipeError(f"{first.key} neither scales nor rotates, so it cannot come before '+'")
    return replace(
        second,
        key=f"{first.key}+{second.key}",
        prepares=first.prepares,
        plan_options={**first.plan_options, **second.plan_options},
        needs_data=second.needs_data or first.prepares == "scaling",
    )
