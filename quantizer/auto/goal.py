"""What a search is for."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real

from tflite_quantizer.execution.evaluator import Score
from tflite_quantizer.execution.verdict import GATES, missed
from tflite_quantizer.utils.errors import QuantizerError

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def parse_size(size: int | float | str) -> int:
    """Bytes, from a number or from text such as "80MB". 1 MB is 10^6 bytes."""
    match = re.fullmatch(r"\s*(\d+\.?\d*(?:e\+?\d\d?)?|\.\d+)\s*([kmg]i?)?b?\s*", str(size).lower())
    if not match or not float(match[1]):
        raise QuantizerError(f"{size!r} is not a size; write it like 80MB, 1.5GB or 300kB")
    return round(float(match[1]) * _UNITS[match[2] or ""])


@dataclass(frozen=True)
class Goal:
    """The most accurate model within `max_size`, or with a floor the smallest that clears it."""

    max_size: int | None
    floors: Mapping[str, float]

    @classmethod
    def of(cls, max_size: int | float | str | None, **floors: float | None) -> "Goal":
        given = {name: limit for name, limit in floors.items() if limit is not None}
        if max_size is None and not given:
            raise QuantizerError(f"auto needs a goal: max_size, or one of {', '.join(floors)}")
        if any(not isinstance(limit, Real) or math.isnan(limit) for limit in given.values()):
            raise QuantizerError("a quality floor must be a number")
        if not 0 <= given.get("min_agreement", 0) <= 1:
            raise QuantizerError("min_agreement is a share from 0 to 1, such as 0.98")
        return cls(None if max_size is None else parse_size(max_size), given)

    def fits(self, size: int) -> bool:
        return self.max_size is None or size <= self.max_size

    def is_met_by(self, score: Score) -> bool:
        """Whether the score clears the quality floors. `fits` checks the size."""
        failed = dict(missed(score, self.floors))
        if lacking := [name for name, value in failed.items() if value is None]:
            raise QuantizerError(f"{lacking[0]} needs {GATES[lacking[0]][2]}")
        return not failed

    def uses_kl(self, score: Score) -> bool:
        """Whether error is best measured as KL divergence, which ignores shifts of all logits."""
        return "min_sqnr" not in self.floors and all(o.kl is not None for o in score.outputs)

    def error(self, score: Score) -> float:
        """A figure that grows about in proportion to the noise of all layers together."""
        if self.uses_kl(score):
            return sum(output.kl or 0 for output in score.outputs)
        return sum(10 ** (-output.sqnr_db / 10) for output in score.outputs)
