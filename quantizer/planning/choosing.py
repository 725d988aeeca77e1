"""Decides op by op: which rule wins, and what form it gives."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tflite_quantizer.ops.constants import Constant
from tflite_quantizer.ops.table import LOWERED, row_of
from tflite_quantizer.planning import forms
from tflite_quantizer.planning.bounds import Bounds
from tflite_quantizer.planning.formats import is_conversion
from tflite_quantizer.planning.plan import Decision
from tflite_quantizer.planning.scales import data_ports
from tflite_quantizer.planning.weights import COMPUTED, QUANTIZED, Weight, find_weights
from tflite_quantizer.recipe.matching import Matcher, scope
from tflite_quantizer.recipe.rule import ANY_OP, Form, Rule
from tflite_quantizer.targets.profile import CPU, Target
from tflite_quantizer.utils.errors import RecipeError
from tflite_quantizer.utils.graph.ir import Model, Op, Tensor
from tflite_quantizer.utils.text import quoted

EXCLUDED = "the recipe says no_quantize"


@dataclass(frozen=True)
class Chooser:
    matcher: Matcher
    target: Target
    exact: bool
    bounds: Bounds | None  # None without statistics, as in a dry run.
    fragile: Mapping[Op, str]

    def is_free(self, rule: Rule) -> bool:
        """Whether the planner may depart from a rule for accuracy, speed or size."""
        return rule.operation == ANY_OP and not (self.exact or rule.skip_checks)

    def decide(
        self, model: Model, constants: Sequence[Mapping[Tensor, Constant]]
    ) -> Iterator[Decision]:
        floating: dict[int, Decision] = {}  # Decompositions, by the composite that stays float.
        for index, (graph, known) in enumerate(zip(model.subgraphs, constants, strict=True)):
            for op in graph.ops:
                if (op.outputs and op.outputs[0] in known) or is_conversion(op):
                    continue
                if decision := self._decide(index, op, known, floating.get(index)):
                    if op.kind == "STABLEHLO_COMPOSITE" and not decision.form:
                        floating |= dict.fromkeys(op.callees, decision)
                    yield decision

    def _decide(
        self, graph: int, op: Op, known: Mapping[Tensor, Constant], composite: Decision | None
    ) -> Decision | None:
        layout = row_of(op).weights
        found = find_weights(op, layout, known) if layout else COMPUTED
        weights, lack = ((), found) if isinstance(found, str) else (found, "")
        text = scope(op)
        index = self._winner(op, text, weights)
        if composite and composite.note == EXCLUDED:
            index = composite.rule
        bias = op.operand(layout.bias) if layout and layout.bias else None
        decision = Decision(
            graph, op, index, None, weights, known.get(bias) if bias else None, scope=text
        )
        if index is None:
            return (
                None if lack == COMPUTED else replace(decision, note=lack or "no rule matches it")
            )
        form = self.matcher.rules[index].form
        if form is None:
            return replace(decision, note=EXCLUDED)
        note = ""
        if form.activations and any(t.type == "FLOAT32" for t in (*op.operands, *op.outputs)):
            note = self._static_obstacle(decision, known, composite)
            reason = self.fragile.get(op, "") if self.is_free(self.matcher.rules[index]) else ""
            if reason and not note and self.target is not CPU:
                wide = replace(form, activations=replace(form.activations, bits=16, symmetric=True))
                widened = self._formed(decision, wide, reason)
                if widened.form and widened.form.kernel != form.kernel:
                    return widened
            elif reason and not note:
                note = reason
                if "CONV" in op.kind:  # A dynamic one has a single scale for the whole image.
                    form = replace(form, mode="weight_only", activations=None)
            if not note:
                return self._formed(decision, form, "")
        if any(weight.constant.origin.quantization for weight in weights):
            lack = QUANTIZED
        if lack or (note and self.target is not CPU):
            return replace(decision, note=note or lack) if note or lack != COMPUTED else None
        return self._formed(decision, forms.without_activations(form), note)

    def _static_obstacle(
        self, decision: Decision, known: Mapping[Tensor, Constant], composite: Decision | None
    ) -> str:
        """What keeps an op's activations float, other than a missing kernel."""
        op, layout = decision.op, row_of(decision.op).weights
        if composite:
            return "it is part of a composite that stays float"
        if row_of(op).scale == "free" and not op.callees and op.outputs[0].type != "FLOAT32":
            return "it does not work in float32"
        if not decision.weights and op.kind != "CAST":
            widths = {t.type for t in (*op.operands, *op.outputs) if "FLOAT" in t.type}
            if len(widths) > 1:
                return "it mixes floats of different widths"
        if decision.weights and layout and not layout.is_table:
            others = (t for i, t in enumerate(op.inputs) if t and i != layout.source)
            if any(t.type == "FLOAT32" and t not in known and not t.is_variable for t in others):
                return "its bias or state is computed at run time"
        if self.bounds is None or not (row_of(op).scale or op.kind in LOWERED):
            return ""
        data = [tensor for _, tensor in data_ports(decision)]
        data += [tensor for tensor in op.outputs if tensor.type == "FLOAT32"]
        if op.kind == "SVDF":
            data += op.operands[-1:]  # Its state.
        return self.bounds.obstacle(op, data) or ""

    def _winner(self, op: Op, text: str, weights: Sequence[Weight]) -> int | None:
        """The strongest rule that the op can follow as it is written, or else the strongest."""
        matches = self.matcher.matches(op.kind, text)
        for index in matches:
            rule = self.matcher.rules[index]
            form, named = rule.form, rule.operation != ANY_OP
            if form and named and not (form.activations or row_of(op).weights):
                raise RecipeError(
                    f"{self.matcher.label(index)} quantizes weights only, and {op.kind} has none"
                )
            if form is None or named or len(matches) == 1:
                return index
            if (weights or form.activations) and not forms.obstacle(op, weights, form, self.target):
                return index
        return matches[0] if matches else None

    def _formed(self, decision: Decision, form: Form, note: str) -> Decision:
        op, weights = decision.op, decision.weights
        assert decision.rule is not None
        rule = self.matcher.rules[decision.rule]
        if weights and max(weight.constant.size for weight in weights) < rule.min_weight_elements:
            note = f"its weights have fewer than {rule.min_weight_elements:,} elements"
            return replace(decision, note=note)
        preference = ""
        if self.is_free(rule):
            form, preference = forms.preferred_form(op, weights, form, self.target)
        form = forms.adapted_form(op, weights, form, self.target)
        nearest, reason = forms.nearest_form(op, weights, form, self.target)
        # Other tools' recipes give GATHER any weight config, since they never read it.
        if reason and rule.operation != ANY_OP and not (form.activations and op.kind == "GATHER"):
            remedy = f"Ask for {nearest.describe(bool(weights))}, or use" if nearest else "Use"
            raise RecipeError(
                f"{self.matcher.label(decision.rule)} cannot be met for {op.kind} "
                f"{quoted(decision.scope)}: {reason}. {remedy} the operation '*' to get the "
                "nearest safe form"
            )
        if nearest and nearest.is_float16 and (loss := forms.float16_loss(weights)):
            return replace(decision, note=loss)
        if nearest and not nearest.activations and weights[0].constant.origin.quantization:
            return replace(decision, note=QUANTIZED)
        if nearest and weights:
            nearest = forms.with_full_range(op, nearest)
        return replace(decision, form=nearest, note=note or preference or reason)
