"""What `Quantizer.auto` returns."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, BinaryIO

from tflite_quantizer.auto.goal import Goal, describe
from tflite_quantizer.auto.search import Search, Trial
from tflite_quantizer.calibration.calibrate import Calibration
from tflite_quantizer.comparison.api import compare_on
from tflite_quantizer.comparison.charts import Point
from tflite_quantizer.execution.evaluator import Score
from tflite_quantizer.execution.metrics import Metric
from tflite_quantizer.pipeline import Request
from tflite_quantizer.recipe.rule import Rule
from tflite_quantizer.result import Result
from tflite_quantizer.sections import assemble, room_for, run_section, section_type
from tflite_quantizer.source import Input, ModelSection, Source, open_source
from tflite_quantizer.targets.profile import CPU
from tflite_quantizer.utils import text
from tflite_quantizer.utils.errors import AccuracyError
from tflite_quantizer.utils.system.files import StrPath, atomic_output


@dataclass(frozen=True, repr=False)
class AutoResult(Result):
    """`score` is that of the same recipe on samples that were held out from its calibration."""

    score: Score
    trials: tuple[Trial, ...]
    _whole: Result
    _search: Search
    _chosen: Trial

    @property
    def size(self) -> int:
        return self._whole.size

    @property
    def input_size(self) -> int:
        return self._whole.input_size

    @property
    def recipe(self) -> Any:
        """Plain JSON, from which `quantize` makes the same model on the same samples."""
        return self._whole.recipe

    @property
    def warnings(self) -> list[str]:
        return self._whole.warnings

    def save_recipe(self, path: StrPath, overwrite: bool = False) -> None:
        with atomic_output(path, overwrite, self._inputs()) as file:
            file.write(json.dumps(self.recipe, indent=2).encode() + b"\n")

    def save_html(self, path: StrPath, overwrite: bool = False) -> None:
        """The report of `compare` on the held-out samples, with every trial's size and error."""
        uses_kl = self._search.goal.uses_kl(self.score)
        points = [
            Point(
                t.size, t.score.kl or 0 if uses_kl else t.score.sqnr_db, t.label, t is self._chosen
            )
            for t in self.trials
        ]
        quantized = open_source(Result(*(getattr(self, f.name) for f in fields(Result))).to_bytes())
        comparison = compare_on(self._source, quantized, self._search.held_out)
        comparison.save_html(
            path, overwrite, points=points, figure="KL" if uses_kl else "SQNR in dB"
        )

    def _original(self) -> Source | Input:
        return self._whole._original()

    def _inputs(self) -> list[Path]:
        return self._whole._inputs()

    def _write(self, file: BinaryIO) -> None:
        self._whole._write(file)

    def _details(self) -> list[str]:
        samples = text.count(len(self._search.held_out), "held-out sample")
        tried = text.count(len(self.trials), "recipe")
        return [*self._whole._details(), f"Best of {tried}: {describe(self.score)} on {samples}."]

    def _json_details(self) -> dict[str, Any]:
        trials = [{"label": t.label, "bytes": t.size, **_figures(t.score)} for t in self.trials]
        found = {**_figures(self.score), "trials": trials, "recipe": self.recipe}
        return found | self._whole._json_details()


def _figures(score: Score) -> dict[str, float | None]:
    return {name: getattr(score, name) for name in ("sqnr_db", "kl", "agreement", "metric")}


def auto(
    given: Input,
    calibrations: Mapping[ModelSection, Calibration],
    request_for: Callable[[Source, tuple[Rule, ...]], Request],
    goal: Goal,
    metric: Metric | None,
) -> AutoResult:
    """In a container the largest model that has samples is searched, and the others get int8."""
    main = max(calibrations, key=lambda section: section.source.size)
    recipes, others = {}, {}
    for section in (section for section in given.sections if section is not main):
        on_cpu = request_for(section.source, ()).target is CPU
        request = request_for(section.source, (Rule.dynamic() if on_cpu else Rule.static(),))
        outcome = run_section(request, None if on_cpu else calibrations.get(section))
        if isinstance(outcome, Result):
            others[section], recipes[section_type(section)] = outcome, request.rules
    remark = ""
    if goal.max_size and given.container:
        room = max(room_for(main, given, others, goal.max_size), 1)
        goal, remark = replace(goal, max_size=room), f"; the other sections leave {text.size(room)}"
    search = Search(request_for(main.source, ()), calibrations[main], goal, metric)
    try:
        result, trial = search.run()
    except AccuracyError as error:
        raise AccuracyError(f"{error}{remark}") from None
    whole = result
    if given.container:
        whole = assemble(
            given, others | {main: result}, recipes | {section_type(main): trial.rules}
        )
    own = (getattr(result, field.name) for field in fields(Result))
    return AutoResult(*own, trial.score, tuple(search.done()), whole, search, trial)  # type: ignore[call-arg]
