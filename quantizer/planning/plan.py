"""The plan: for each op, the rule that won, what the op becomes, and why."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tflite_quantizer.algorithms import registry
from tflite_quantizer.algorithms.activations.observer import Observed
from tflite_quantizer.algorithms.registry import Algorithm
from tflite_quantizer.ops.constants import Constant
from tflite_quantizer.planning.fitted import Fitted
from tflite_quantizer.planning.formats import Formats
from tflite_quantizer.planning.weights import Weight
from tflite_quantizer.recipe.rule import Activations, Form, Rule
from tflite_quantizer.targets.profile import Target
from tflite_quantizer.utils import text
from tflite_quantizer.utils.graph.ir import Model, Op, Tensor

Edge = tuple[int, str, int]
"""An input or output of the model: the subgraph, "INPUT" or "OUTPUT", and the position."""


@dataclass(frozen=True, slots=True)
class Decision:
    subgraph: int
    op: Op
    rule: int | None  # An index into the recipe.
    form: Form | None  # None: the op stays as it is.
    weights: tuple[Weight, ...] = ()
    bias: Constant | None = None
    note: str = ""  # Why the op stays, or does not get the form of its rule.
    scope: str = ""  # In the source model.

    @property
    def algorithm(self) -> Algorithm | None:
        """The one that chooses its integer weights, if it has any."""
        if self.form is None or self.form.is_float16 or not self.weights:
            return None
        return registry.find(self.form.algorithm)

    @property
    def is_static(self) -> bool:
        return bool(self.form and self.form.activations)

    @property
    def prepares(self) -> str | None:
        return self.algorithm.prepares if self.algorithm else None

    def describe(self) -> str:
        return self.form.describe(bool(self.weights)) if self.form else "unchanged"

    def to_json(self) -> dict[str, Any]:
        return {
            "subgraph": self.subgraph,
            "index": self.op.position,
            "op": self.op.label,
            "scope": self.scope,
            "rule": None if self.rule is None else self.rule + 1,
            "becomes": self.describe(),
            "note": self.note,
        }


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


@dataclass(frozen=True)
class Plan:
    """Decisions for the ops that have weights or that a rule applies to, in running order."""

    model: Model
    target: Target
    rules: tuple[Rule, ...]
    decisions: tuple[Decision, ...]
    interface: Mapping[Edge, Activations]  # The inputs and outputs that become integers.
    formats: Formats | None = None  # Of the activations, under a static recipe.
    observed: Mapping[Tensor, Observed] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    fitted: Mapping[Hashable, Fitted] = field(default_factory=dict)  # By `Weight.key`.
    corrects_biases: bool = False
    remarks: tuple[str, ...] = ()  # For the summary.
    check: Check | None = None

    def warned(self, warning: str) -> "Plan":
        return replace(self, warnings=(*self.warnings, warning))

    def remarked(self, remark: str) -> "Plan":
        return replace(self, remarks=(*self.remarks, remark))

    def to_json(self) -> list[dict[str, Any]]:
        return [decision.to_json() for decision in self.decisions]
