"""The plan: for each op, the rule that won, what the op becomes, and why."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from tflite_quantizer.algorithms.registry import Algorithm
from tflite_quantizer.ops.constants import Constant
from tflite_quantizer.planning.formats import Format
from tflite_quantizer.planning.reasons import Reason
from tflite_quantizer.planning.weights import Weight
from tflite_quantizer.recipe.rule import Activations, Form, Rule
from tflite_quantizer.targets.profile import Target
from tflite_quantizer.utils.graph.ir import Model, Op

if TYPE_CHECKING:
    from tflite_quantizer.data.doubts import InputRange
    from tflite_quantizer.execution.check import Check
    from tflite_quantizer.execution.timing import Timing
    from tflite_quantizer.utils.graph.ends import End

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
    reason: Reason | None = None  # Why the op stays, or does not get the form of its rule.
    note: str = ""  # The reason in words.
    scope: str = ""  # In the source model.
    lack: Reason | None = None  # Why it should have more bits than the target can give it.

    def becomes(self, form: Form | None, reason: Reason | None, /, **facts: object) -> "Decision":
        """`facts` fill the blanks in the reason's text."""
        note = reason.value.format(**facts) if reason else ""
        return replace(self, form=form, reason=reason, note=note)

    def wanting(self, lack: Reason) -> "Decision":
        return replace(self, lack=lack)

    @property
    def storage(self) -> int:
        """Identifies the stored bytes of its first weight."""
        return self.weights[0].constant.storage

    @property
    def is_int8(self) -> bool:
        """Of its activations."""
        return bool(self.form and self.form.kernel == "a8")

    @property
    def int8_rows(self) -> int:
        """So many of the first rows of its narrower weights are to keep 8 bits."""
        is_narrow = self.form and self.form.bits < 8 and self.form.options
        return (
            int(self.form.method.plan_options.get("int8_rows", 0)) if self.form and is_narrow else 0
        )

    @property
    def algorithm(self) -> Algorithm | None:
        """The one that chooses its integer weights, if it has any."""
        if self.form is None or self.form.is_float16 or not self.weights:
            return None
        return self.form.method

    @property
    def is_static(self) -> bool:
        return bool(self.form and self.form.activations)

    @property
    def steps(self) -> tuple[str | None, ...]:
        """What its algorithm needs done first: "scaling", "rotation" or a "hessian"."""
        return self.form.steps if self.form and self.weights else ()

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
class Report:
    """What a run has to tell beside its decisions. No pass reads it."""

    warnings: tuple[str, ...] = ()
    remarks: tuple[str, ...] = ()  # For the summary.
    check: "Check | None" = None
    timing: "Timing | None" = None
    inputs: "tuple[InputRange, ...]" = ()
    # Of the finished model.
    ends: "tuple[End, ...]" = ()
    oldest_runtime: str | None = None


@dataclass(frozen=True)
class Plan:
    """Decisions for the ops that have weights or that a rule applies to, in running order."""

    model: Model  # In float, with the rewrites so far.
    target: Target
    rules: tuple[Rule, ...]
    decisions: tuple[Decision, ...]
    interface: Mapping[Edge, Activations]  # The inputs and outputs that become integers.
    grids: Mapping[Edge, Format] = field(default_factory=dict)  # The inputs whose scale is given.
    on_host: frozenset[int] = frozenset()  # The head and the tail, by `Op.identity`.
    report: Report = field(default_factory=Report)

    @property
    def warnings(self) -> tuple[str, ...]:
        return self.report.warnings

    @property
    def check(self) -> "Check | None":
        return self.report.check

    @property
    def is_static(self) -> bool:
        return any(decision.is_static for decision in self.decisions)

    def reported(self, **changes: Any) -> "Plan":
        return replace(self, report=replace(self.report, **changes))

    def warned(self, *warnings: str) -> "Plan":
        return self.reported(warnings=(*self.warnings, *warnings))

    def remarked(self, remark: str) -> "Plan":
        return self.reported(remarks=(*self.report.remarks, remark))

    def to_json(self) -> list[dict[str, Any]]:
        return [decision.to_json() for decision in self.decisions]
