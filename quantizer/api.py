"""The entry point for Python users."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from tflite_quantizer.best import in_mode_of, spelt_out
from tflite_quantizer.calibration.statistics import Statistics
from tflite_quantizer.data.reading import Reading, ReadingOptions, Ties
from tflite_quantizer.execution.gates import read_gates
from tflite_quantizer.passes.checkpoints import kept_until_done
from tflite_quantizer.passes.reopening import reopened
from tflite_quantizer.planning.draft import Request
from tflite_quantizer.planning.io import GridsLike, Io
from tflite_quantizer.planning.params_generator import ParamsGenerator
from tflite_quantizer.planning.plan import Plan
from tflite_quantizer.recipe.loading import RecipeLike, Recipes, load_recipes
from tflite_quantizer.recipe.rule import Rule
from tflite_quantizer.result import Result
from tflite_quantizer.sections import quantize_sections, rules_by_section
from tflite_quantizer.source import Input, ModelLike, ModelSection, Source, open_input
from tflite_quantizer.targets.loading import DEFAULT_TARGET, TargetLike, find_target
from tflite_quantizer.utils.errors import (
    QuantizerError,
    QuantizerWarning,
    expect,
    expect_count,
)
from tflite_quantizer.utils.system.progress import Progress
from tflite_quantizer.utils.system.threads import thread_limit

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from tflite_quantizer.calibration.calibrate import Calibration
    from tflite_quantizer.data.samples import DataLike
    from tflite_quantizer.execution.metrics import Metric


class Quantizer:
    """Quantizes a .tflite model or a .litertlm container, given as a path or as bytes, for one
    target: a name such as cpu or micro, or the path of a profile."""

    def __init__(
        self,
        model: ModelLike | Source | Input,
        target: TargetLike = DEFAULT_TARGET,
        *,
        threads: int | None = None,
    ) -> None:
        expect_count("threads", threads)
        self._input = open_input(model)
        self._target = find_target(target)
        self._threads = threads

    def quantize(
        self,
        recipe: RecipeLike | None = None,
        *,
        calibration: "DataLike | Statistics | None" = None,
        samples: int | None = None,
        algorithm: str | None = None,
        ranges: str | None = None,
        io: str | None = None,
        input_type: str | None = None,
        output_type: str | None = None,
        input_scale: GridsLike | None = None,
        tie: Ties = (),
        exact: bool = False,
        check: bool = True,
        min_sqnr: float | None = None,
        min_agreement: float | None = None,
        max_kl: float | None = None,
        min_accuracy: float | None = None,
        **options: "Unpack[ReadingOptions]",
    ) -> Result:
        """Apply a recipe: a name, the path of a JSON file, a list of rules, or for a container a
        mapping from section types to those. The default is `dynamic_wi8_afp32`, or on a target of
        integers only `static_wi8_ai8`.

        `calibration` is sample inputs, of which `samples` are used, or their statistics. The
        `options`, such as `normalize` and `tokenizer`, say how to read files of them.
        `algorithm` and `ranges` replace the weight algorithm and the range method of every rule.
        `exact` turns off the choices made for accuracy, speed or size, but never those that a
        kernel needs to be right.

        `io` is the type of the model's inputs and outputs, and `input_type` and `output_type` that
        of one side. `input_scale` is (scale, zero point), for all inputs or by name. `tie` lists
        groups of inputs and outputs, each as "signature/name", that get the same parameters.

        The result is checked, and refused if it is badly damaged or misses one of the limits from
        `min_sqnr` on. Without samples some are made up. `check=False` skips the check.
        """
        gates = read_gates(
            min_sqnr=min_sqnr, min_agreement=min_agreement, max_kl=max_kl, min_accuracy=min_accuracy
        )
        if gates and not check:
            raise QuantizerError("a quality floor needs the check; leave out --no-check (check=)")
        recipes = self._recipes(recipe, algorithm, ranges)
        reading = Reading.of(samples, tie, options)
        ends = Io.of(io, input_type, output_type, input_scale)
        with self._running():
            requests = {
                section: Request(
                    section.source, self._target, rules, ends, exact, reading.tie, gates, check
                )
                for section, rules in rules_by_section(self._input, recipes).items()
            }
            models = quantize_sections(
                self._input, requests, self._calibrations(calibration, reading)
            )
        return _flagged(Result(self._input, models, recipes, self._threads))

    def auto(
        self,
        calibration: "DataLike | Statistics | None" = None,
        *,
        max_size: int | float | str | None = None,
        max_latency: float | None = None,
        max_arena: int | float | str | None = None,
        min_sqnr: float | None = None,
        min_agreement: float | None = None,
        max_kl: float | None = None,
        min_accuracy: float | None = None,
        metric: "Metric | None" = None,
        min_metric: float | None = None,
        samples: int | None = None,
        io: str | None = None,
        input_type: str | None = None,
        output_type: str | None = None,
        input_scale: GridsLike | None = None,
        tie: Ties = (),
        **options: "Unpack[ReadingOptions]",
    ) -> Result:
        """The most accurate model within the budgets, or the smallest that clears every floor.

        `max_latency` is a share of the float model's time. Budgets alone need no samples.
        `metric(expected, actual)` is averaged over the samples of each output, and the worst
        output's must reach `min_metric`. A quarter of the samples are held out to verify with.
        """
        from tflite_quantizer.auto.goal import Goal
        from tflite_quantizer.auto.sections import auto

        floors = {"min_sqnr": min_sqnr, "min_agreement": min_agreement, "max_kl": max_kl}
        goal = Goal.of(
            max_size,
            max_latency,
            max_arena,
            **floors,
            min_accuracy=min_accuracy,
            min_metric=min_metric,
        )
        reading = Reading.of(samples, tie, options)
        ends = Io.of(io, input_type, output_type, input_scale)
        with self._running():
            shares = self._calibrations(calibration, reading)
            result = auto(self._input, shares, self._target, ends, reading.tie, goal, metric)
        return _flagged(replace(result, _threads=self._threads))

    def plan(
        self,
        recipe: RecipeLike | None = None,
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
        recipe: RecipeLike | None = None,
        *,
        algorithm: str | None = None,
        exact: bool = False,
    ) -> dict[str, Plan]:
        """The plan for each model that has a recipe, by its label. A bare model's is empty."""
        chosen = rules_by_section(self._input, self._recipes(recipe, algorithm, None))
        plans = {}
        with self._input.unchanged():
            for section, rules in chosen.items():
                request = spelt_out(Request(section.source, self._target, rules, exact=exact))
                generator = ParamsGenerator(reopened(request), self._target)
                plans[section.label] = generator.plan(request.rules, exact=exact)
        return plans

    def calibrate(
        self,
        data: "DataLike | Statistics",
        recipe: RecipeLike | None = None,
        *,
        samples: int | None = None,
        resume: Statistics | None = None,
        tie: Ties = (),
        **options: "Unpack[ReadingOptions]",
    ) -> Statistics:
        """Observe the model on sample inputs. The result serves any recipe as `calibration`.

        `resume` adds to earlier statistics. A `recipe` is only checked, ahead of the long part.
        """
        from tflite_quantizer.calibration.routing import Routes

        expect("resume", resume, Statistics | None, "Statistics")
        if recipe is not None:
            self.plans(recipe)
        with self._input.unchanged(), thread_limit(self._threads), Progress():
            statistics = Routes(self._input).statistics(data, Reading.of(samples, tie, options))
        return resume.merge(statistics) if resume else statistics

    @contextmanager
    def _running(self) -> Iterator[None]:
        limit = thread_limit(self._threads, uses_blas=True)
        with self._input.unchanged(), limit, kept_until_done(), Progress():
            yield

    def _recipes(
        self, recipe: RecipeLike | None, algorithm: str | None, ranges: str | None
    ) -> Recipes:
        def adjusted(rule: Rule) -> Rule:
            rule = in_mode_of(self._target, rule)
            rule = rule.with_algorithm(algorithm) if algorithm else rule
            rule.check_options()
            return rule.with_ranges(ranges) if ranges else rule

        recipes = load_recipes(self._target.default_recipe if recipe is None else recipe)
        return {key: tuple(map(adjusted, rules)) for key, rules in recipes.items()}

    def _calibrations(
        self, given: "DataLike | Statistics | None", reading: Reading
    ) -> "dict[ModelSection, Calibration]":
        if given is None:
            return {}
        from tflite_quantizer.calibration.routing import Routes  # Data-free runs skip it.

        return Routes(self._input).calibrations(given, reading)


def _flagged(result: Result) -> Result:
    for warning in result.warnings:
        warnings.warn(warning, QuantizerWarning, stacklevel=3)
    return result
