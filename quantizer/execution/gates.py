"""The limits that users set on a score, for `quantize`, `compare` and `auto`."""

import math
import operator
from collections.abc import Mapping
from numbers import Real
from typing import TYPE_CHECKING

from tflite_quantizer.utils.errors import QuantizerError

if TYPE_CHECKING:
    from tflite_quantizer.execution.evaluator import Score

# For each gate: its figure, the test that must pass, and what a model without the figure lacks.
GATES = {
    "min_sqnr": ("sqnr_db", operator.ge, ""),
    "min_agreement": ("agreement", operator.ge, "an output with several classes"),
    "max_kl": ("kl", operator.le, "an output of probabilities or logits"),
    "min_accuracy": ("accuracy", operator.ge, "`labels` in the data that fit an output"),
    "min_metric": ("metric", operator.ge, "a metric function"),
}

Gates = Mapping[str, float]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def read_gates(**limits: float | None) -> Gates:
    given = {name: limit for name, limit in limits.items() if limit is not None}
    if any(not isinstance(limit, Real) or math.isnan(limit) for limit in given.values()):
        raise QuantizerError("a quality floor must be a number")
    for name in ("min_agreement", "min_accuracy"):
        if not 0 <= given.get(name, 0) <= 1:
            raise QuantizerError(f"{name} is a share from 0 to 1, such as 0.98")
    return given


def lacking(score: "Score", gates: Gates) -> list[str]:
    """A sentence for each gate whose figure the score does not have."""
    absent = (name for name in gates if getattr(score, GATES[name][0]) is None)
    return [f"{flag(name)} ({name} in Python) needs {GATES[name][2]}" for name in absent]


def missed(score: "Score", gates: Gates) -> list[str]:
    """A sentence for each gate that the score does not pass."""
    found = []
    for name, limit in gates.items():
        figure, passes, _ = GATES[name]
        if (value := getattr(score, figure)) is not None and not passes(value, limit):
            found.append(f"{figure} is {value:.4g}, which misses {flag(name)} {limit:g}")
    return found
