"""Decides op by op: which rule wins, and what form it gives."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tflite_quantizer.algorithms.grid import PER_CHANNEL
from tflite_quantizer.ops.table import row_of
from tflite_quantizer.planning import forms
from tflite_quantizer.planning.bounds import Bounds
from tflite_quantizer.planning.flow import is_layer
from tflite_quantizer.planning.formats import is_conversion
from tflite_quantizer.planning.guards import WEIGHT_MODES
from tflite_quantizer.planning.kernel_faults import named_fault
from tflite_quantizer.planning.plan import Decision
from tflite_quantizer.planning.reasons import Reason
from tflite_quantizer.planning.scales import data_ports
from tflite_quantizer.planning.speed import Speeds
from tflite_quantizer.planning.weights import Weight, find_weights
from tflite_quantizer.recipe.matching import Matcher, scope
from tflite_quantizer.recipe.rule import ANY_OP, FLOAT16, Form, Rule
from tflite_quantizer.targets.profile import Target
from tflite_quantizer.utils.errors import RecipeError
from tflite_quantizer.utils.graph.ir import Op
from tflite_quantizer.utils.text import quoted


@dataclass(frozen=True)
class Chooser:
    matcher: Matcher
    target: Target
    exact: bool
    bounds: Bounds  # Without statistics in a dry run.
    fragile: Mapping[int, Reason]  # By `Op.identity`.
    guarded: Mapping[int, Reason]  # Likewise. These stay float where the target allows that.
    speeds: Speeds

    def is_free(self, rule: Rule) -> bool:
        """Whether the planner may depart from a rule for accuracy, speed or size."""
        return rule.is_wildcard and not self.exact

    def decide(self) -> Iterator[Decision]:
        known = self.bounds.constants
        floating: dict[int, Decision] = {}  # Decompositions, by the composite that stays float.
        for index, graph in enumerate(self.bounds.model.subgraphs):
            for op in graph.ops:
                if (op.outputs and op.outputs[0] in known) or is_conversion(op):
                    continue
                if decision := self._decide(index, op, floating.get(index)):
                    if op.kind == "STABLEHLO_COMPOSITE" and not decision.form:
                        floating |= dict.fromkeys(op.callees, decision)
                    yield decision

    def _decide(self, graph: int, op: Op, composite: Decision | None) -> Decision | None:
        layout, known = row_of(op).weights, self.bounds.constants
        found = find_weights(op, layout, known) if layout else Reason.COMPUTED
        weights, lack = ((), found) if isinstance(found, Reason) else (found, None)
        text = scope(op)
        index = self._winner(op, text, weights)
        if composite and composite.reason is Reason.EXCLUDED:
            index = composite.rule
        bias = op.operand(layout.bias) if layout and layout.bias else None
        decision = Decision(
            graph, op, index, None, weights, known.get(bias) if bias else None, scope=text
        )
        if index is None:
            return (
                None if lack is Reason.COMPUTED else decision.becomes(None, lack or Reason.NO_RULE)
            )
        rule = self.matcher.rules[index]
        if (form := rule.form) is None:
            return decision.becomes(None, Reason.EXCLUDED)
        guard = self._guard(op, form) if self.is_free(rule) else None
        has_floats = form.activations and any(
            t.type == "FLOAT32" for t in (*op.operands, *op.outputs)
        )
        if guard and (weights or has_floats) and "float" in self.target.support(op.kind).modes:
            return self._guarded(decision, form, guard)
        reason = None  # For leaving the activations float.
        if form.activations and has_floats:
            reason = self._static_obstacle(decision, composite)
            reason = guard if guard is Reason.BEYOND_INT8 else reason
            fragile = self.fragile.get(op.identity) if self.is_free(rule) and not reason else None
            fragile = fragile or (None if reason else guard)
            if fragile and self.target.fallback.fragile == "a8":
                return self._formed(decision, form, None).wanting(fragile)
            if fragile and self.target.fallback.fragile == "a16":
                widened = self._formed(decision, forms.with_int16(form), fragile)
                if widened.form and widened.form.kernel != form.kernel:
                    return widened
            elif fragile:
                reason = fragile
                if row_of(op).is_convolution:  # A dynamic one has one scale for the whole image.
                    form = replace(form, mode="weight_only", activations=None)
            if not reason:
                return self._formed(decision, form, None)
        if any(weight.constant.origin.quantization for weight in weights):
            lack = Reason.QUANTIZED
        if lack or (reason and self.target.is_static_only):
            is_idle = not reason and lack is Reason.COMPUTED
            return None if is_idle else decision.becomes(None, reason or lack)
        return self._formed(decision, forms.without_activations(form), reason)

    def _guard(self, op: Op, form: Form) -> Reason | None:
        guard = self.guarded.get(op.identity)
        if not form.activations or guard not in (Reason.RESCALED, Reason.UNLIKE_COLUMNS):
            return guard
        # Balancing evens out the columns of an int8 layer. Wider activations would not.
        is_balanced = guard is Reason.RESCALED and form.activations.bits == 8
        return None if is_balanced or not self.target.has_float else guard

    def _guarded(self, decision: Decision, form: Form, guard: Reason) -> Decision:
        mode, op, weights = WEIGHT_MODES.get(guard), decision.op, decision.weights
        if not (mode and weights) or (form.is_float16 and guard is Reason.RESCALED):
            return decision.becomes(None, guard)
        kept = forms.without_activations(form)
        if mode == "float16":
            kept = FLOAT16
        elif mode == "weight_only" and not form.is_float16 and is_layer(op):
            bits = 8 if form.block_size or guard is Reason.MAGNIFIED else form.bits
            kept = replace(kept, mode="weight_only", bits=max(bits, form.bits), block=PER_CHANNEL)
            is_settled = form.mode == "weight_only" or weights[0].trained_scales(kept) is not None
            if not is_settled and (safe := self._on_floats(op, kept)) != kept:
                # Once its columns are even, its inputs round as well as any layer's.
                kept = replace(kept, mode="dynamic") if guard is Reason.RESCALED else safe
        if self.target.is_static_only and forms.obstacle(op, weights, kept, self.target):
            return decision.becomes(None, guard)
        if guard is Reason.RESCALED and weights[0].trained_scales(kept) is not None:
            guard = Reason.UNLIKE_COLUMNS  # On their trained grid the columns lose nothing.
        return self._formed(
            decision, kept, guard if kept != form or guard is Reason.RESCALED else None
        )

    def _fault_elsewhere(self, op: Op, form: Form) -> Reason | None:
        """On the other device on which apps run the same file."""
        other = self.target.also_on
        return named_fault(op, form, other) if other and row_of(op).use != "lookup" else None

    def _on_floats(self, op: Op, form: Form) -> Form:
        """A weight-only form of the planner's own choosing, or float16 where that is safer."""
        is_wrong = named_fault(op, form, self.target) or self._fault_elsewhere(op, form)
        return FLOAT16 if is_wrong else form

    def _static_obstacle(self, decision: Decision, composite: Decision | None) -> Reason | None:
        """What keeps an op's activations float, other than a missing kernel."""
        op, row, known = decision.op, row_of(decision.op), self.bounds.constants
        if composite:
            return Reason.IN_FLOAT_COMPOSITE
        if row.scale == "free" and not row.calls and op.outputs[0].type != "FLOAT32":
            return Reason.NOT_FLOAT32
        if not decision.weights and op.kind != "CAST":
            widths = {t.type for t in (*op.operands, *op.outputs) if "FLOAT" in t.type}
            if len(widths) > 1:
                return Reason.MIXED_FLOATS
        if decision.weights and row.weights and not row.weights.is_table:
            others = (t for i, t in enumerate(op.inputs) if t and i != row.weights.source)
            if any(t.type == "FLOAT32" and t not in known and not t.is_variable for t in others):
                return Reason.COMPUTED_BIAS
        if not (self.bounds.seen and (row.scale or self.target.support(op.kind).lowered)):
            return None
        data = [tensor for _, tensor in data_ports(decision)]
        data += [tensor for tensor in op.outputs if tensor.type == "FLOAT32"]
        if op.kind == "SVDF":
            data += op.operands[-1:]  # Its state.
        return self.bounds.obstacle(op, data)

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

    def _formed(self, decision: Decision, form: Form, reason: Reason | None) -> Decision:
        """The decision with `form`, or with the nearest form that is right."""
        op, weights, target = decision.op, decision.weights, self.target
        assert decision.rule is not None
        rule = self.matcher.rules[decision.rule]
        if weights and max(weight.constant.size for weight in weights) < rule.min_weight_elements:
            return decision.becomes(None, Reason.FEW_WEIGHTS, least=rule.min_weight_elements)
        form, preference = forms.as_stored(form, target), None
        if self.is_free(rule):
            form, preference = forms.preferred_form(op, weights, form, target)
            is_plain = form.mode == "dynamic" and form.bits == 8 and weights
            is_narrow = is_plain and self.speeds.is_narrow(decision)
            if is_plain and (
                why := Reason.NARROW if is_narrow else self._fault_elsewhere(op, form)
            ):
                form, preference = self._on_floats(op, replace(form, mode="weight_only")), why
        form = forms.adapted_form(op, weights, form, target)
        nearest, obstacle = forms.nearest_form(op, weights, form, target)
        facts = forms.facts(form, target) if obstacle else {}
        # Other tools' recipes give GATHER any weight config, since they never read it.
        if obstacle and rule.operation != ANY_OP and not (form.activations and op.kind == "GATHER"):
            remedy = f"Ask for {nearest.describe(bool(weights))}, or use" if nearest else "Use"
            raise RecipeError(
                f"{self.matcher.label(decision.rule)} cannot be met for {op.kind} "
                f"{quoted(decision.scope)}: {obstacle.value.format(**facts)}. {remedy} the "
                "operation '*' to get the nearest safe form"
            )
        if nearest and nearest.is_float16 and (loss := forms.float16_loss(decision)):
            return decision.becomes(None, loss)
        if nearest and not nearest.activations and weights[0].constant.origin.quantization:
            return decision.becomes(None, Reason.QUANTIZED)
        if nearest and weights:
            nearest = forms.with_full_range(op, nearest)
        return decision.becomes(nearest, reason or preference or obstacle, **facts)
