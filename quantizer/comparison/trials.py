"""The candidates of a search by `auto`, as its result reports them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tflite_quantizer.comparison.api import compare_on
from tflite_quantizer.comparison.charts import Point
from tflite_quantizer.comparison.findings import finite
from tflite_quantizer.data.calls import Call
from tflite_quantizer.execution.evaluator import Score
from tflite_quantizer.execution.verdict import verdict, verdict_json
from tflite_quantizer.recipe.rule import Rule
from tflite_quantizer.source import ModelSection, open_source
from tflite_quantizer.utils import text


@dataclass(frozen=True, eq=False)
class Trial:
    label: str
    rules: tuple[Rule, ...]
    size: int
    score: Score  # On the held-out samples.
    is_safe: bool  # Whether each part of those clears the floors too.


@dataclass(frozen=True)
class Trials:
    section: ModelSection  # The model that was searched.
    all: tuple[Trial, ...]
    chosen: Trial
    held_out: Sequence[Call]
    uses_kl: bool

    def summary(self) -> str:
        samples = text.count(len(self.held_out), "held-out sample")
        tried = text.count(len(self.all), "recipe")
        score = self.chosen.score
        return f"Best of {tried}: {score.describe()} on {samples}. {verdict(score.quality_db)[1]}."

    def to_json(self) -> dict[str, Any]:
        trials = [{"label": t.label, "bytes": t.size, **_figures(t.score)} for t in self.all]
        score = self.chosen.score
        return {**_figures(score), **verdict_json(score.findings), "trials": trials}

    def to_html(self, model: bytes) -> str:
        errors = {t: (t.score.kl or 0) if self.uses_kl else t.score.sqnr_db for t in self.all}
        points = [Point(t.size, error, t.label, t is self.chosen) for t, error in errors.items()]
        comparison = compare_on(self.section.source, open_source(model), self.held_out)
        figure = "KL" if self.uses_kl else "SQNR in dB"
        return comparison.to_html(points, figure)


def _figures(score: Score) -> dict[str, float | None]:
    return finite({name: getattr(score, name) for name in ("sqnr_db", "kl", "agreement", "metric")})
