"""The entry point for Python users."""

import warnings
from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from tflite_quantizer.calibration.statistics import Statistics
from tflite_quantizer.pipeline import Request, run
from tflite_quantizer.planning.params_generator import ParamsGenerator
from tflite_quantizer.planning.plan import Plan
from tflite_quantizer.recipe.loading import (
    DEFAULT_RECIPE,
    RecipeLike,
    Recipes,
    default_rules,
    load_recipes,
)
from tflite_quantizer.recipe.rule import Rule
from tflite_quantizer.result import Result
from tflite_quantizer.source import Input, ModelLike, ModelSection, Source, open_input
from tflite_quantizer.targets.profile import find_target
from tflite_quantizer.utils.errors import (
    DataError,
    QuantizerWarning,
    RecipeError,
    expect,
    expect_count,
)

if TYPE_CHECKING:
    from tflite_quantizer.auto.result import AutoResult
    from tflite_quantizer.calibration.calibrate import Calibration
    from tflite_quantizer.data.samples import DataLike
    from tflite_quantizer.execution.metrics import Metric

AnyResult = TypeVar("AnyResult", bound=Result)


class Quantizer:
    """Quantizes a .tflite model or a .litertlm container, given as a path or as bytes, for one
    target: cpu, npu or micro."""

    def __init__(
        self, model: ModelLike | Source | Input, target: str = "cpu", *, threads: int | None = None
    ) -> None:
        expect_count("threads", threads)
        self._input = open_input(model)
        self._target = find_target(target)
        self._threads = threads

    def quantize(
        self,
        recipe: RecipeLike = DEFAULT_RECIPE,
        *,
        calibration: "DataLike | Statistics | None" = None,
        samples: int | None = None,
        algorithm: str | None = None,
        ranges: str | None = None,
        io: str | None = None,
        tie: Iterable[Sequence[str]] = (),
        exact: bool = False,
    ) -> Result:
        """Apply a recipe: a name, the path of a JSON file, a list of rules, or for a container a
        mapping from section types to those.

        `calibration` is sample inputs, of which the first `samples` are used, or their statistics.
        `algorithm` and `ranges` replace the weight algorithm and the range method of every rule.
        `io` is the type of the model's inputs and outputs. `tie` lists groups of them, each as
        "signature/name", that get the same parameters. `exact` turns off the choices made for
        accuracy, speed or size, but never those that a kernel needs to be right.
        """
        recipes, ties = _recipes(recipe, algorithm, ranges), _ties(tie)

        def request(source: Source, rules: tuple[Rule, ...]) -> Request:
            return Request(source, self._target, rules, io, exact, self._threads, ties)

        if self._input.container:
            from tflite_quantizer.sections import quantize_sections  # Bare models skip it.

            shares = self._calibrations(calibration, samples)
            result: Result = quantize_sections(self._input, recipes, request, shares)
        else:
            data = None if calibration is None else partial(self._calibration, calibration, samples)
            result = run(request(self._input.sections[0].source, default_rules(recipes)), data)
        return _flagged(result)

    def auto(
        self,
        calibration: "DataLike | Statistics",
        *,
        max_size: int | float | str | None = None,
        min_sqnr: float | None = None,
        min_agreement: float | None = None,
        max_kl: float | None = None,
        metric: "Metric | None" = None,
        min_metric: float | None = None,
        samples: int | None = None,
    ) -> "AutoResult":
        """The most accurate model within `max_size`, or the smallest that clears every floor.

        `metric(expected, actual)` is averaged over the samples of each output, and the worst
        output's must reach `min_metric`. A quarter of the samples are held out to verify with.
        """
        from tflite_quantizer.auto.goal import Goal
        from tflite_quantizer.auto.result import auto

        if calibration is None:
            raise DataError("auto needs sample inputs, and calibration is None")
        floors = {"min_sqnr": min_sqnr, "min_agreement": min_agreement, "max_kl": max_kl}
        goal = Goal.of(max_size, **floors, min_metric=min_metric)

        def request(source: Source, rules: tuple[Rule, ...]) -> Request:
            return Request(source, self._target, rules, threads=self._threads)

        shares = self._calibrations(calibration, samples)
        return _flagged(auto(self._input, shares, request, goal, metric))

    def plan(
        self,
        recipe: RecipeLike = DEFAULT_RECIPE,
        *,
        algorithm: str | None = None,
        exact: bool = False,
    ) -> Plan:
        """What `quantize` would do, as far as that can be told without data. In a container: to
        the largest model that has a recipe."""
        plans = self.plans(recipe, algorithm=algorithm, exact=exact)
        sizes = {s.label: s.source.size for s in self._input.sections if s.label in plans}
        return plans[max(sizes, key=sizes.__getitem__)]

    def plans(
        self,
        recipe: RecipeLike = DEFAULT_RECIPE,
        *,
        algorithm: str | None = None,
        exact: bool = False,
    ) -> dict[str, Plan]:
        """The plan for each model that has a recipe, by its label. A bare model's is empty."""
        from tflite_quantizer.sections import rules_by_section

        chosen = rules_by_section(self._input, _recipes(recipe, algorithm, None))
        return {
            s.label: ParamsGenerator(s.source.model, self._target.name).plan(rules, exact=exact)
            for s, rules in chosen.items()
        }

    def calibrate(
        self,
        data: "DataLike | Statistics",
        recipe: RecipeLike | None = None,
        *,
        samples: int | None = None,
        resume: Statistics | None = None,
    ) -> Statistics:
        """Observe the model on sample inputs. The result serves any recipe as `calibration`.

        `resume` adds to earlier statistics. A `recipe` is only checked, ahead of the long part.
        """
        from tflite_quantizer.calibration.routing import Routes

        expect("resume", resume, Statistics | None, "Statistics")
        if recipe is not None:
            self.plans(recipe)
        statistics = Routes(self._input).statistics(data, samples)
        return resume.merge(statistics) if resume else statistics

    def _calibration(self, given: "DataLike | Statistics", samples: int | None) -> "Calibration":
        from tflite_quantizer.calibration.calibrate import Calibration  # Data-free runs skip it.

        return Calibration(self._input.sections[0].source, given, samples)

    def _calibrations(
        self, given: "DataLike | Statistics | None", samples: int | None
    ) -> "dict[ModelSection, Calibration]":
        if given is None:
            return {}
        from tflite_quantizer.calibration.routing import Routes

        return Routes(self._input).calibrations(given, samples)


def _flagged(result: AnyResult) -> AnyResult:
    for warning in result.warnings:
        warnings.warn(warning, QuantizerWarning, stacklevel=3)
    return result


def _recipes(recipe: RecipeLike, algorithm: str | None, ranges: str | None) -> Recipes:
    def adjusted(rule: Rule) -> Rule:
        rule = rule.with_algorithm(algorithm) if algorithm else rule
        return rule.with_ranges(ranges) if ranges else rule

    return {key: tuple(map(adjusted, rules)) for key, rules in load_recipes(recipe).items()}


def _ties(tie: Iterable[Sequence[str]]) -> tuple[tuple[str, ...], ...]:
    expect("tie", tie, Iterable, "a list of lists", RecipeError)
    groups = list(tie)
    if any(isinstance(group, str) or not isinstance(group, Iterable) for group in groups):
        raise RecipeError('tie takes a list of lists, such as [["prefill/k_out", "decode/k_in"]]')
    return tuple(map(tuple, groups))
