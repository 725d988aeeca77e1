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
    latency: float | None = None  # As a share of float's. This and the arena only if the goal asks.
    arena: int | None = None

    def costs(self) -> str:
        time = f", {self.latency:.2f} of float's time" if self.latency is not None else ""
        arena = f", an arena of {self.arena:,} bytes" if self.arena is not None else ""
        return f"{text.size(self.size)} ({self.size:,} bytes){time}{arena}"


@dataclass(frozen=True)
class Trials:
    section: ModelSection  # The model that was searched.
    all: tuple[Trial, ...]
    chosen: Trial
    held_out: Sequence[Call]
    uses_kl: bool
    is_made_up: bool = False

    def summary(self) -> str:
        samples = text.count(
            len(self.held_out), "made-up sample" if self.is_made_up else "held-out sample"
        )
        tried = text.count(len(self.all), "recipe")
        score = self.chosen.score
        arena = f"\nArena: {self.chosen.arena:,} bytes." if self.chosen.arena else ""
        figures = f"{score.describe()} on {samples}. {verdict(score.quality_db)[1]}"
        return f"Best of {tried}: {figures}.{arena}"

    def to_json(self) -> dict[str, Any]:
        trials = [
            {
                "label": t.label,
                "bytes": t.size,
                **finite({"latency": t.latency, "arena": t.arena}),
                **_figures(t.score),
            }
            for t in self.all
        ]
        score = self.chosen.score
        return {**_figures(score), **verdict_json(score.findings), "trials": trials}

    def to_html(self, model: bytes) -> str:
        errors = {t: (t.score.kl or 0) if self.uses_kl else t.score.sqnr_db for t in self.all}
        points = [Point(t.size, error, t.label, t is self.chosen) for t, error in errors.items()]
        comparison = compare_on(self.section.source, open_source(model), self.held_out)
        figure = "KL" if self.uses_kl else "SQNR in dB"
        return comparison.to_html(points, figure)


def _figures(score: Score) -> dict[str, float | None]:
    return finite(
        {
            name: getattr(score, name)
            for name in ("sqnr_db", "kl", "agreement", "accuracy", "metric")
        }
    )
