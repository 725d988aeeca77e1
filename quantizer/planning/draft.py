"""What a run is asked for, and the working state that its passes hand on."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from tflite_quantizer.planning.bounds import Bounds
from tflite_quantizer.planning.fitted import Fitted
from tflite_quantizer.planning.formats import Formats
from tflite_quantizer.planning.io import Io
from tflite_quantizer.planning.params_generator import ParamsGenerator
from tflite_quantizer.planning.plan import Plan
from tflite_quantizer.planning.reasons import Reason
from tflite_quantizer.recipe.rule import Rule
from tflite_quantizer.source import Source
from tflite_quantizer.targets.profile import Target
from tflite_quantizer.utils.graph.ir import Model

if TYPE_CHECKING:
    from tflite_quantizer.data.calls import Call
    from tflite_quantizer.planning.efforts import Effort


@dataclass(frozen=True)
class Request:
    source: Source
    target: Target
    rules: tuple[Rule, ...]
    io: Io = field(default_factory=Io)
    exact: bool = False
    tie: tuple[tuple[str, ...], ...] = ()
    gates: Mapping[str, float] = field(default_factory=dict)  # Limits on the check's figures.
    check: bool = True

    def chooses_type_of(self, side: str) -> bool:
        return bool(self.io.types[side]) or any(rule.operation == side for rule in self.rules)


class RejectedError(Exception):
    """An attempt is not worth finishing."""


@dataclass(frozen=True)
class Draft:
    """One attempt at a quantized model. Each pass takes a draft and returns the next."""

    request: Request
    generator: ParamsGenerator
    plain: Plan  # As the recipe says, before any pass.
    plan: Plan
    bounds: Bounds  # The statistics of `plan.model`, and the ranges that follow from them.
    output: Model  # The source, until the transformer has run.
    calls: Sequence["Call"] = ()
    effort: "Effort | None" = None  # None: keep no op wider, and rewrite nothing for accuracy.
    fragile: Mapping[int, Reason] = field(default_factory=dict)  # By `Op.identity`.
    tried: frozenset[Hashable] = frozenset()  # The forms of this and earlier attempts.
    fitted: Mapping[Hashable, Fitted] = field(default_factory=dict)  # By `Weight.key`.
    formats: Formats | None = None  # Of the activations, if any are integers.

    @classmethod
    def of(cls, request: Request, generator: ParamsGenerator, calls: Sequence["Call"]) -> "Draft":
        plan = generator.plan(request.rules, exact=request.exact, io=request.io)
        return cls(request, generator, plan, plan, generator.bounds, plan.model, calls)

    def replanned(self, fragile: Mapping[int, Reason]) -> "Draft":
        """Decided afresh on the source, with these ops kept wider."""
        plan = self.generator.plan(self.request.rules, io=self.request.io, fragile=fragile)
        return replace(self, plan=plan, bounds=self.generator.bounds, fragile=fragile)

    def changes_from(self, old: "Draft") -> str:
        """For the log."""
        counts = (
            {"fragile ops": len(d.fragile), "ops": d.op_count, "fitted weights": len(d.fitted)}
            | {
                "activations": len(d.bounds.seen),
                "scales": len(d.formats.made if d.formats else ()),
            }
            for d in (old, self)
        )
        before, after = counts
        found = [f"{what} {n} -> {after[what]}" for what, n in before.items() if n != after[what]]
        is_same = self.plan.model is old.plan.model and self.output is old.output
        return ", ".join(found) or ("no change" if is_same else "ops rewritten")

    @property
    def op_count(self) -> int:
        model = self.plan.model if self.output is self.plain.model else self.output
        return sum(len(graph.ops) for graph in model.subgraphs)

    def warned(self, *warnings: str) -> "Draft":
        return replace(self, plan=self.plan.warned(*warnings))

    def remarked(self, remark: str) -> "Draft":
        return replace(self, plan=self.plan.remarked(remark))
