"""What a search is for."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real

from tflite_quantizer.comparison.trials import Trial
from tflite_quantizer.execution.evaluator import Score
from tflite_quantizer.execution.gates import lacking, missed, read_gates
from tflite_quantizer.utils.decibels import MAX_DB
from tflite_quantizer.utils.errors import QuantizerError

Size = int | float | str

MAX_ERROR = 1e6  # Stands for NaN, which would not sort.
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def parse_size(size: Size) -> int:
    """Bytes, from a number or from text such as "80MB". 1 MB is 10^6 bytes."""
    match = re.fullmatch(r"\s*(\d+\.?\d*(?:e\+?\d\d?)?|\.\d+)\s*([kmg]i?)?b?\s*", str(size).lower())
    if not match or not float(match[1]):
        raise QuantizerError(f"{size!r} is not a size; write it like 80MB, 1.5GB or 300kB")
    return round(float(match[1]) * _UNITS[match[2] or ""])


@dataclass(frozen=True)
class Goal:
    """The most accurate model within the budgets, or with a floor the smallest that clears it."""

    max_size: int | None
    floors: Mapping[str, float]
    max_latency: float | None = None  # As a share of the float model's time.
    max_arena: int | None = None

    @classmethod
    def of(
        cls,
        max_size: Size | None,
        max_latency: float | None,
        max_arena: Size | None,
        **floors: float | None,
    ) -> "Goal":
        given = read_gates(**floors)
        if not given and (max_size, max_latency, max_arena) == (None, None, None):
            names = ", ".join(["max_latency", "max_arena", *floors])
            raise QuantizerError(f"auto needs a goal: max_size, or one of {names}")
        if max_latency is not None and not (isinstance(max_latency, Real) and max_latency > 0):
            raise QuantizerError("max_latency is a share of the float model's time, such as 0.7")
        size, arena = (None if own is None else parse_size(own) for own in (max_size, max_arena))
        return cls(size, given, max_latency, arena)

    def affords(self, trial: Trial) -> bool:
        is_quick = trial.latency is None or trial.latency <= (self.max_latency or math.inf)
        return (
            self.fits(trial.size)
            and is_quick
            and (trial.arena or 0) <= (self.max_arena or math.inf)
        )

    def fits(self, size: int) -> bool:
        return self.max_size is None or size <= self.max_size

    def is_met_by(self, score: Score) -> bool:
        """Whether the score clears the quality floors. `fits` checks the size."""
        if lacks := lacking(score, self.floors):
            raise QuantizerError(lacks[0])
        return not missed(score, self.floors)

    def uses_kl(self, score: Score) -> bool:
        """Whether error is best measured as KL divergence, which ignores shifts of all logits."""
        judged = [output for output in score.outputs if output.kind != "state"]
        is_asked = "max_kl" in self.floors
        has_kl = (o.kl is not None and (is_asked or o.kind == "scores") for o in judged)
        return "min_sqnr" not in self.floors and all(has_kl)

    def error(self, score: Score) -> float:
        """A figure that grows about in proportion to the noise of all layers together."""
        if score.quality_db <= -MAX_DB:
            return MAX_ERROR
        if self.uses_kl(score):
            return sum(output.kl or 0 for output in score.outputs if output.kind != "state")
        if "min_sqnr" in self.floors:
            return sum(10 ** (-output.sqnr_db / 10) for output in score.outputs)
        return sum(10 ** (-finding.quality_db / 10) for finding in score.findings)
