"""What a score means: its grade, whether a model is ruined, and the gates that users set."""

import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tflite_quantizer.execution.evaluator import Score
from tflite_quantizer.ops.table import row_of
from tflite_quantizer.utils import text
from tflite_quantizer.utils.decibels import MAX_DB
from tflite_quantizer.utils.graph.ir import Model

GOOD_DB, DAMAGED_DB = 20, 10
# The least SQNR for each grade.
VERDICTS = (
    (MAX_DB, "good", "The outputs are identical"),
    (30, "good", "The outputs are very close"),
    (GOOD_DB, "good", "The outputs are close"),
    (DAMAGED_DB, "fair", "The outputs differ noticeably"),
    (-MAX_DB, "poor", "The outputs are badly damaged"),
)
RUINED_DB, RUINED_KL, RUINED_AGREEMENT = 5.0, 2.5, 0.3
HARMLESS_PROBABILITY_ERROR = 0.02  # A detector's "no" is no less a no at 0.002 than at 0.001.
# For each gate: its figure, the test that must pass, and what a model without the figure lacks.
GATES = {
    "min_sqnr": ("sqnr_db", operator.ge, ""),
    "min_agreement": ("agreement", operator.ge, "an output with several classes"),
    "max_kl": ("kl", operator.le, "an output of probabilities or logits"),
    "min_accuracy": ("accuracy", operator.ge, "`labels` in the data that fit an output"),
    "min_metric": ("metric", operator.ge, "a metric function"),
}


def verdict(sqnr_db: float) -> tuple[str, str]:
    """A grade and a sentence."""
    return next((grade, words) for least, grade, words in VERDICTS if sqnr_db >= least)


def missed(score: Score, gates: Mapping[str, float]) -> Iterator[tuple[str, float | None]]:
    """The gates that the score does not pass, each with its figure if it has that."""
    for name, limit in gates.items():
        figure, passes, _ = GATES[name]
        if (value := getattr(score, figure)) is None or not passes(value, limit):
            yield name, value


@dataclass(frozen=True)
class Check:
    """How the worst output of a quantized model did on some of the calibration samples."""

    samples: int
    output: str
    sqnr_db: float
    agreement: float | None
    is_ruined: bool

    def describe(self) -> str:
        agreement = "" if self.agreement is None else f", {self.agreement:.0%} top-1 agreement"
        samples = text.count(self.samples, "calibration sample")
        return f"{text.quoted(self.output)} has {self.sqnr_db:.1f} dB{agreement} on {samples}"


def judge(score: Score, model: Model, samples: int) -> Check | None:
    """The worst output that holds real numbers rather than indices, if there is one."""
    squashed = {op.outputs[0] for op in model.ops() if row_of(op).yields == "probability"}
    pairs = zip(score.tensors, score.outputs, strict=True)
    real = {t: figures for t, figures in pairs if "FLOAT" in t.type or t.quantization}
    telling = [
        figures
        for tensor, figures in real.items()
        if tensor not in squashed or not figures.mse < HARMLESS_PROBABILITY_ERROR**2
    ]
    worst = min(telling or real.values(), key=lambda figures: figures.sqnr_db, default=None)
    if worst is None:
        return None
    # Logits can share a large offset, which keeps their SQNR high while every choice is wrong.
    is_lost = (worst.kl or 0) > RUINED_KL and (worst.agreement or 0) < RUINED_AGREEMENT
    is_ruined = bool(telling) and (worst.sqnr_db < RUINED_DB or is_lost)
    agreement = None if worst.kl is None else worst.agreement
    return Check(samples, worst.name, worst.sqnr_db, agreement, is_ruined)
