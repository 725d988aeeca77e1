"""Tries allocations on the real runtime, and scores them on samples that they never saw."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from tflite_quantizer.attempts import best_attempt, can_retry, first_attempt
from tflite_quantizer.auto import allocation, menu
from tflite_quantizer.auto.allocation import Allocation, Ladder
from tflite_quantizer.auto.goal import Goal
from tflite_quantizer.auto.menu import WeightGroup
from tflite_quantizer.auto.sensitivity import sensitivities
from tflite_quantizer.best import in_mode_of, spelt_out
from tflite_quantizer.calibration.calibrate import Calibration
from tflite_quantizer.comparison.trials import Trial
from tflite_quantizer.data.calls import Call
from tflite_quantizer.data.doubts import doubts
from tflite_quantizer.execution.check import Checker, affordable, calls_for
from tflite_quantizer.execution.evaluator import Evaluator
from tflite_quantizer.execution.findings import CLOSE_DB, DAMAGED_DB
from tflite_quantizer.execution.metrics import Metric
from tflite_quantizer.execution.runtime import RunError
from tflite_quantizer.execution.timing import timing
from tflite_quantizer.firmware.arena import needed
from tflite_quantizer.ops.macs import macs
from tflite_quantizer.passes.reopening import reopened
from tflite_quantizer.pipeline import PASSES, build, planner, start
from tflite_quantizer.planning.draft import Draft, Request
from tflite_quantizer.planning.params_generator import ParamsGenerator
from tflite_quantizer.planning.speed import slow_ops
from tflite_quantizer.planning.storage import count_readers
from tflite_quantizer.recipe.loading import load_recipe
from tflite_quantizer.recipe.rule import Form, Rule
from tflite_quantizer.recipe.scopes import Scopes
from tflite_quantizer.result import Quantized
from tflite_quantizer.sections import run
from tflite_quantizer.targets.costs import read_costs
from tflite_quantizer.utils.errors import AccuracyError, DataError, RecipeError, TargetError
from tflite_quantizer.utils.graph.ir import Op
from tflite_quantizer.utils.modelfile.writer import lay_out
from tflite_quantizer.utils.system import log
from tflite_quantizer.utils.system.progress import Progress

# The figures here are round ones, not tuned.
# Holding more samples out makes scores steadier, and leaves fewer to calibrate on.
HELD_OUT_SHARE, MAX_HELD_OUT = 0.25, 256
# The smallest of many models that clear a floor is partly the luckiest, so it must clear it on
# each of several parts of the held-out samples.
PARTS = 4
MAX_PROBES = 64  # More runs tell more layers apart, and take longer. A large model gets half.
MAX_PROBE_SAMPLES = 8  # Per sensitivity probe: more are steadier and slower.
SIZE_ATTEMPTS = 4  # Builds to get under a size budget: more come closer and take longer.
# A model on integer kernels wins even with this much more error, or this many more bytes.
ERROR_TOLERANCE, SIZE_TOLERANCE = 1.1, 1.005
LARGE_MACS = 10**10  # Beyond this many multiply-accumulates, a static build takes many seconds.
RIVAL_SIZE = 0.95  # A recipe under this share of the best model's size is not more accurate.
SEARCHED = "search"
# Plain recipes, which the search has to beat.
NAMED_STATIC = ("static_wi8_ai8", "static_wi8_ai16")
NAMED_FITTED = ("int4", "int8")
NAMED = (
    "dynamic_wi8_afp32", "weight_only_wi8_afp32", "dynamic_wi4b32_afp32", "dynamic_wi4_afp32",
    "weight_only_wfp16_afp32", "static_wi8_ai8",
)  # fmt: skip


def split(calls: Sequence[Call]) -> tuple[list[Call], list[Call]]:
    """The samples to search with, and the last few of each signature to verify with."""
    counts = Counter(call.entry.key for call in calls)
    if max(counts.values(), default=0) < 2:
        raise DataError(
            "auto needs 2 samples or more, to hold some out; saved statistics hold none"
        )
    searched, held_out, seen = list[Call](), list[Call](), Counter[str | None]()
    for call in calls:
        total, seen[call.entry.key] = counts[call.entry.key], seen[call.entry.key] + 1
        spare = min(math.ceil(HELD_OUT_SHARE * total), MAX_HELD_OUT, total - 1)
        (held_out if seen[call.entry.key] > total - spare else searched).append(call)
    return searched, held_out


class Search:
    def __init__(
        self, request: Request, calibration: Calibration, goal: Goal, metric: Metric | None
    ) -> None:
        self.request, self.calibration, self.goal = request, calibration, goal
        model, is_static = request.source.model, request.target.is_static_only
        self.allows_float = not (is_static or request.io.has_integers)
        self.calls, self.held_out = split(calls := calls_for(request.target, calibration.calls))
        if doubt := not calibration.made_up and next(doubts(model, calibration.calls), None):
            raise DataError(doubt)
        self.evaluator = Evaluator(model, self.held_out, metric=metric, sequence=calls)
        self.checker = Checker(model, request.target, self.calls, {})
        self.is_large = sum(map(macs, model.ops())) > LARGE_MACS
        # On a large model a static recipe takes long, and seldom beats one with float inputs.
        self.tries_static = not (calibration.made_up or (self.allows_float and self.is_large))
        with Progress(share=0.15):
            known = Calibration(request.source, (), self.calls)
            statistics = known.statistics(self.tries_static, is_rough=True)
        self.seen = statistics.bind(request.source)
        # Every weight that could be narrowed is float in this model, also if it came as int8.
        opened = reopened(replace(request, rules=(Rule(replace(menu.PROBE, bits=4)),), exact=True))
        self.generator = (
            planner(request, self.seen)
            if opened is model
            else ParamsGenerator(opened, request.target, self.seen)
        )
        self.is_opened = opened is not model
        self.scopes = Scopes(model)
        self.trials: dict[tuple[Rule, ...], Trial | None] = {}
        self.base = None if self.allows_float else Rule.static()

    def run(self) -> tuple[Quantized, Trial]:
        """Search, then build the winner on all samples, so that `quantize` gives the same bytes."""
        goal = self.goal
        for name in NAMED if self.allows_float else NAMED_STATIC:
            self._try_named(name)
        if layers := self._layers():
            sensitivity = self._sensitivities(layers)
            self._climb(Ladder(sensitivity, lambda option: option.is_fast))
            is_found = any(trial.label.startswith(SEARCHED) for trial in self._ranked())
            if (goal.max_latency or 1) < 1 and not is_found:
                self._climb(Ladder(sensitivity, lambda own: own.is_fast and own.is_integer))
            # Slow kernels come in if there is time for them, or if nothing else fits and is good.
            has_slow = any(not option.is_fast for layer in layers for option in layer.options)
            is_forced = goal.max_size and not self._has_a_fair_result()
            if has_slow and (is_forced or (goal.max_latency or 1) > 1):
                self._climb(Ladder(sensitivity, lambda option: True))
        for name in NAMED_FITTED:
            self._try_named(name)
        for trial in self._ranked():
            with (
                suppress(AccuracyError),
                log.step(f"build {trial.label!r} on all samples") as outcome,
            ):
                draft = run(replace(self.request, rules=trial.rules), self.calibration)
                size, arena = (file := lay_out(draft.output)).size, self._arena(draft)
                if self.goal.affords(replace(trial, size=size, arena=arena)):
                    return (draft.plan, file), trial
                outcome.append(f"rejected: {file.size:,} bytes are over the budget")
        raise AccuracyError(self._why_not())

    def done(self) -> list[Trial]:
        return [trial for trial in self.trials.values() if trial]

    def _ranked(self) -> list[Trial]:
        """The trials that meet the goal and are not badly damaged, the best first."""
        goal = self.goal
        good = [t for t in self.done() if self._meets_goal(t) and t.score.quality_db >= DAMAGED_DB]

        def cost(trial: Trial) -> tuple[bool, float]:
            """The sort key. When two trials are nearly equal, the one on integer kernels wins."""
            forms = [rule.form for rule in trial.rules if rule.form and not rule.form.is_float16]
            is_slow = any(form.mode == "weight_only" for form in forms)
            if goal.floors:
                return not trial.is_safe, trial.size * (SIZE_TOLERANCE if is_slow else 1)
            is_searched = is_slow and trial.label == SEARCHED
            return False, goal.error(trial.score) * (ERROR_TOLERANCE if is_searched else 1)

        return sorted(good, key=cost)

    def _meets_goal(self, trial: Trial) -> bool:
        return self.goal.affords(trial) and self.goal.is_met_by(trial.score)

    def _has_a_fair_result(self) -> bool:
        return any(trial.score.quality_db >= CLOSE_DB for trial in self._ranked())

    def _why_not(self) -> str:
        goal, done = self.goal, self.done()
        if not done:
            return "no recipe applies to this model; `tflq quantize` says why"
        if fitting := [trial for trial in done if goal.affords(trial)]:
            best, what = min(fitting, key=lambda trial: goal.error(trial.score)), "the best model"
            what += " of that size" if goal.max_size else ""
        elif fitting := [trial for trial in done if goal.fits(trial.size)]:
            best = min(fitting, key=lambda trial: trial.latency or trial.arena or 0)
            what = "the quickest model" if goal.max_latency else "the model with the least arena"
        else:
            best, what = min(done, key=lambda trial: trial.size), "the smallest model"
        ruined = "every model that meets the goal is ruined"
        why = ruined if any(map(self._meets_goal, done)) else "the goal cannot be met"
        return f"{why}: {what} has {best.costs()}, and {best.score.describe()}"

    def _try_named(self, name: str) -> None:
        """On a large model, only if its size gives it a chance."""
        rules = tuple(in_mode_of(self.request.target, rule) for rule in load_recipe(name))
        if rules[0].is_static and not self.tries_static:
            return
        with suppress(RecipeError):
            rules = spelt_out(replace(self.request, rules=rules)).rules
            if not (self.is_large and self.allows_float) or self._could_win(self._size(rules)):
                self._try(name, rules)

    def _could_win(self, size: int) -> bool:
        if not self.goal.fits(size) or not (ranked := self._ranked()):
            return self.goal.fits(size)
        if self.goal.floors:
            return size < ranked[0].size or not ranked[0].is_safe
        return size > RIVAL_SIZE * ranked[0].size

    def _start(self, rules: tuple[Rule, ...]) -> Draft:
        request = replace(self.request, rules=rules)
        return start(
            request, planner(request, self.seen) if self.is_opened else self.generator, self.calls
        )

    def _size(self, rules: tuple[Rule, ...]) -> int:
        """Without fitting, which adds at most some biases."""
        passes = [step for step in PASSES if not step.path.startswith("passes.fitting")]
        return lay_out(build(self._start(rules), passes).output).size

    def _latency(self, draft: Draft) -> float | None:
        if not (self.goal.max_latency and self.request.target.costs):
            return None
        costs, is_slow = read_costs(self.request.target.costs), bool(slow_ops(draft.plan))
        found = timing(self.request.source.model, draft.output, self.calls[-1], costs, is_slow)
        return found.milliseconds / found.float_milliseconds if found else math.inf

    def _arena(self, draft: Draft) -> int | None:
        if not self.goal.max_arena:
            return None
        return needed(lay_out(draft.output).to_bytes(), draft.output)

    def _try(self, label: str, rules: tuple[Rule, ...]) -> Trial | None:
        if rules not in self.trials:
            self.trials[rules] = None
            # Skip a recipe that does not apply. A target error before any success is fatal.
            tolerated = (RecipeError, RunError, *[TargetError] * bool(self.done()))
            share = Progress(share=0.4 if label.startswith(SEARCHED) else 0.1)
            with suppress(*tolerated), share, log.step(f"trial {label!r}") as outcome:
                draft = self._start(rules)
                if can_retry(best := first_attempt(draft)):
                    best, _ = best_attempt(
                        draft, best, lambda d, _: self.checker.check(d.output, d.calls)
                    )
                count = len(self.held_out)
                parts = [range(at, count, PARTS) for at in range(min(PARTS, count))]
                scores = self.evaluator.scores(
                    best.output, subsets=parts if self.goal.floors else ()
                )
                is_safe = (
                    all(map(self.goal.is_met_by, scores)) and scores[0].quality_db >= DAMAGED_DB
                )
                size = lay_out(best.output).size
                self.trials[rules] = trial = Trial(
                    label, rules, size, scores[0], is_safe, self._latency(best), self._arena(best)
                )
                outcome.append(f"{size:,} bytes, {scores[0].describe()}")
                outcome += ["rejected: over the budget"] * (not self.goal.affords(trial))
                outcome += ["rejected: under a floor"] * (not self.goal.is_met_by(scores[0]))
        return self.trials[rules]

    def _layers(self) -> list[WeightGroup]:
        plan = self.generator.plan([self.base or Rule(menu.PROBE)], exact=True)
        # A weight that another op reads as it is would only be stored twice.
        readers = count_readers(plan.model)
        readers.subtract(w.constant.storage for d in plan.decisions for w in d.weights)
        planned = (d for d in plan.decisions if d.form)
        free = (d for d in planned if not any(readers[w.constant.storage] for w in d.weights))
        plan = replace(plan, decisions=tuple(free))
        return menu.find_layers(
            plan, self.generator.bounds.seen, not self.allows_float, self._rotated()
        )

    def _rotated(self) -> dict[Op, Form]:
        if not self.allows_float:
            return {}
        rules = spelt_out(replace(self.request, rules=tuple(load_recipe("int4")))).rules
        decisions = self.generator.plan(rules).decisions
        return {d.op: d.form for d in decisions if d.form and "rotation" in d.steps}

    def _sensitivities(self, layers: Sequence[WeightGroup]) -> dict[WeightGroup, float]:
        model = self.request.source.model
        calls = affordable(model, self.calls, least=1, most=MAX_PROBE_SAMPLES)
        evaluator = Evaluator(model, calls, sequence=self.calls)
        # Probes are weight-only, whatever the target.
        generator = ParamsGenerator(self.generator.model if self.is_opened else model)

        def probe(bundle: Sequence[WeightGroup]) -> float:
            rules = allocation.rules_for(dict.fromkeys(bundle, menu.PROBE), self.scopes, None)
            request = Request(self.request.source, generator.target, rules, exact=True)
            with suppress(RecipeError), log.step(f"probe {len(bundle)} layers"):
                probed = build(start(request, generator)).output
                return self.goal.error(evaluator.scores(probed)[0])
            return 0.0

        return sensitivities(layers, model, probe, MAX_PROBES // (1 + self.is_large))

    def _rules(self, chosen: Allocation, integer_kernels: bool = False) -> tuple[Rule, ...]:
        forms = {layer: option.form for layer, option in chosen.items()}
        if integer_kernels:
            target = self.request.target
            forms = {g: allocation.on_integer_kernels(g, form, target) for g, form in forms.items()}
        return allocation.rules_for(forms, self.scopes, self.base)

    def _try_allocation(self, chosen: Allocation, integer_kernels: bool = False) -> Trial | None:
        rules = self._rules(chosen, integer_kernels)
        return (
            self._try(SEARCHED + " on integer kernels" * integer_kernels, rules) if rules else None
        )

    def _climb(self, ladder: Ladder) -> None:
        chosen = self._smallest_good(ladder) if self.goal.floors else self._largest_fitting(ladder)
        if chosen and self.allows_float:
            self._try_allocation(chosen, integer_kernels=True)

    def _largest_fitting(self, ladder: Ladder) -> Allocation | None:
        """Retry with corrected budgets, since only a build shows the size of the non-weights."""
        most = self.goal.max_size or math.inf
        stored = sum(layer.options[0].nbytes for layer in ladder.bottom)
        rest: float = self.request.source.size - stored if self.allows_float else 0

        def within(rest: float) -> Allocation:
            # The top of the ladder may be the float model, which is no result.
            return ladder.within(min(most - rest, ladder.most_bytes - self.allows_float))

        for _ in range(2 * (self.is_large and self.allows_float)):  # Quicker than a fitted build.
            with suppress(RecipeError):
                size = self._size(self._rules(chosen := within(rest)))
                rest = 1.001 * size - allocation.weight_bytes(chosen)
        for attempt in range(SIZE_ATTEMPTS):
            if (trial := self._try_allocation(chosen := within(rest))) is None:
                return None
            spare = most - trial.size
            if spare >= 0 and (attempt or self.is_large or spare < 0.01 * trial.size):
                return chosen
            rest = trial.size - allocation.weight_bytes(chosen) + 0.001 * 4**attempt * trial.size
        return None

    def _smallest_good(self, ladder: Ladder) -> Allocation | None:
        budgets = [b for b in ladder.rungs() if self.goal.fits(b)] or [ladder.least_bytes]
        low, high, found = 0, len(budgets), None
        while low < high:
            middle = (low + high) // 2
            trial = self._try_allocation(chosen := ladder.within(budgets[middle]))
            if trial is None or trial.is_safe:  # None is the float model.
                high, found = middle, chosen
            else:
                low = middle + 1
        return found
