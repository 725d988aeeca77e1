"""The figures of a comparison. `wording.py` and `page.py` present them."""

import math
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from tflite_quantizer.comparison.layers import Layer
from tflite_quantizer.execution.evaluator import Score
from tflite_quantizer.execution.outputs import Speed
from tflite_quantizer.execution.verdict import verdict_json
from tflite_quantizer.recipe.json_format import rule_to_json
from tflite_quantizer.recipe.matching import scope

STRUCTURE = "structure"


@dataclass(frozen=True)
class Side:
    """One of the two models."""

    path: Path | None
    bytes: int
    bytes_by_type: dict[str, int]  # Bytes outside constants are under STRUCTURE.
    mac_shares: dict[str, float]
    speed: Speed

    def to_json(self) -> dict[str, Any]:
        ops = self.speed.builtin_ops
        listed = [{"position": op.position, "op": op.label, "scope": scope(op)} for op in ops or ()]
        return {
            "bytes": self.bytes,
            "bytes_by_type": self.bytes_by_type,
            "mac_shares": self.mac_shares,
            "milliseconds": self.speed.milliseconds,
            "tokens_per_second": self.speed.tokens_per_second,
            "builtin_ops": None if ops is None else listed,
        }


@dataclass(frozen=True, repr=False)
class Findings:
    """`layers` starts with the one that adds the most error."""

    before: Side
    after: Side
    score: Score
    layers: tuple[Layer, ...]
    samples: int
    layer_samples: int
    random_inputs: bool
    perplexity: float | None = None  # On text, of the quantized model.
    float_perplexity: float | None = None

    @property
    def sqnr_db(self) -> float:
        """The SQNR of the worst output."""
        return self.score.sqnr_db

    def to_json(self) -> dict[str, Any]:
        """A figure that does not apply, or is not finite, is null."""
        headline = ("sqnr_db", "kl", "agreement", "accuracy", "float_accuracy")
        return {
            **finite({name: getattr(self.score, name) for name in headline}),
            **finite({"perplexity": self.perplexity, "float_perplexity": self.float_perplexity}),
            **verdict_json(self.score.findings),
            "samples": self.samples,
            "layer_samples": self.layer_samples,
            "random_inputs": self.random_inputs,
            "float": self.before.to_json(),
            "quantized": self.after.to_json(),
            "outputs": [finite(asdict(output)) for output in self.score.outputs],
            "layers": [_layer_json(layer) for layer in self.layers],
        }


def finite(figures: dict[str, Any]) -> dict[str, Any]:
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in figures.items()
    }


def _layer_json(layer: Layer) -> dict[str, Any]:
    plain = {f.name: getattr(layer, f.name) for f in fields(layer) if f.name != "distribution"}
    return plain | {"rule": layer.rule and rule_to_json(layer.rule)}
