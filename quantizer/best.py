"""Spells out `int4` and `int8`: the best rules that we know at a width, for a model and target."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from tflite_quantizer.algorithms.grid import PER_CHANNEL
from tflite_quantizer.algorithms.registry import BEST, FITTED, MIN_MAX
from tflite_quantizer.ops.table import row_of
from tflite_quantizer.passes.reopening import reopened
from tflite_quantizer.planning.columns import source_of
from tflite_quantizer.planning.draft import Request
from tflite_quantizer.planning.flow import Flow, is_layer
from tflite_quantizer.planning.params_generator import ParamsGenerator
from tflite_quantizer.planning.plan import Decision, Plan
from tflite_quantizer.planning.rotation import ROTATION
from tflite_quantizer.recipe.rule import Activations, Form, Rule
from tflite_quantizer.recipe.scopes import Scopes
from tflite_quantizer.targets.profile import Target
from tflite_quantizer.utils.graph.ir import Op
from tflite_quantizer.utils.grouping import connected, group_by

# What the weights may grow by, so that the smallest layers keep 8 bits. Each layer adds about as
# much error as any other, so those are where a byte buys most.
SPARE_SHARE = 1 / 48
# Ahead of those come the rows of the most frequent tokens, which are this share of a vocabulary.
FREQUENT_SHARE, MIN_VOCABULARY = 1 / 48, 8192


def spelt_out(request: Request, can_fit: bool = True) -> Request:
    """The request with plain rules in place of each that asks for the best."""
    if not (asking := {at for at, rule in enumerate(request.rules) if asks_for_best(rule)}):
        return request
    rules = [_plain(r, can_fit) if asks_for_best(r) else r for r in request.rules]
    plan = ParamsGenerator(reopened(replace(request, rules=tuple(rules))), request.target).plan(
        rules, exact=request.exact
    )
    spelt = []
    for at, rule in enumerate(rules):
        own = [d for d in plan.decisions if d.rule == at and d.weights and d.form]
        spelt += _rules(rule, own, plan) if at in asking and own and rule.is_wildcard else [rule]
    return replace(request, rules=tuple(spelt))


def asks_for_best(rule: Rule) -> bool:
    return bool(rule.form and rule.form.algorithm == BEST)


def in_mode_of(target: Target, rule: Rule) -> Rule:
    """On a target of integers only, the best is static."""
    if not (rule.form and asks_for_best(rule) and target.is_static_only) or rule.is_static:
        return rule
    return replace(
        rule, form=Form("static", rule.form.bits, algorithm=BEST, activations=Activations())
    )


def _plain(rule: Rule, can_fit: bool) -> Rule:
    # A fitted model gets no second attempt with more int16 ops, which buy more than fitting does
    # for static int8.
    is_static_int8 = rule.is_static and rule.form and rule.form.bits == 8
    return rule.with_algorithm(FITTED if can_fit and not is_static_int8 else MIN_MAX)


def _rules(rule: Rule, layers: Sequence[Decision], plan: Plan) -> list[Rule]:
    """One for the commonest form, and one that names the layers of each other."""
    assert rule.form is not None
    groups = connected((d, [d.scope, d.storage]) for d in layers)
    forms = [_form(rule.form, group) for group in groups]
    for at, group in enumerate(groups):
        if count := _frequent_rows(group, forms[at], plan):
            forms[at] = replace(forms[at], options=(*forms[at].options, ("int8_rows", count)))
    for at in _smallest(groups, forms, plan):
        forms[at] = replace(forms[at], bits=8, block=PER_CHANNEL)
    usual, scopes = Counter(forms).most_common(1)[0][0], Scopes(plan.model)
    others = group_by((at for at, f in enumerate(forms) if f != usual), forms.__getitem__)
    return [replace(rule, form=usual)] + [
        replace(rule, form=form, regex=scopes.regex(d.op for at in own for d in groups[at]))
        for form, own in others.items()
    ]


def _form(asked: Form, group: Sequence[Decision]) -> Form:
    """Blocks where there is a kernel for them, and the rotation that the planner chose."""
    planned = [d.form for d in group if d.form]
    if asked.block_size and not all(form.block_size for form in planned):
        asked = replace(asked, block=PER_CHANNEL)
    if all(form.algorithm.startswith(ROTATION) for form in planned) and asked.algorithm == FITTED:
        return replace(asked, algorithm=f"{ROTATION}+{FITTED}", options=planned[0].options)
    return asked


def _frequent_rows(group: Sequence[Decision], form: Form, plan: Plan) -> int:
    """Of a language model's head, on a target that can look up in such a pair of tables."""
    (rows, *_), is_fitted = group[0].weights[0].constant.shape, form.algorithm.endswith(FITTED)
    has_head = any(row_of(d.op).use == "dense" and not d.bias for d in group)
    if not (is_fitted and form.block_size and has_head and rows >= MIN_VOCABULARY):
        return 0
    names = (name for entry in plan.model.entry_points() for name, _ in entry.inputs)
    tables = (d.weights[0].channels for d in plan.decisions if d.weights and not source_of(d))
    is_of_tokens = "embeddings" in names or rows in tables
    return int(rows * FREQUENT_SHARE) // 16 * 16 if is_of_tokens and plan.target.costs else 0


def _smallest(groups: Sequence[Sequence[Decision]], forms: Sequence[Form], plan: Plan) -> list[int]:
    """The groups that the spare bytes suffice for."""

    def size(at: int, form: Form) -> int:
        weights = {w.constant.storage: w for d in groups[at] for w in d.weights}
        return sum(weight.nbytes(form) for weight in weights.values())

    narrow = [
        at
        for at, group in enumerate(groups)
        if forms[at].bits < 8 and not all(d.form and d.form.is_float16 for d in group)
    ]
    spare, chosen = SPARE_SHARE * sum(size(at, forms[at]) for at in narrow), []
    for at in (at for at in narrow if "int8_rows" in dict(forms[at].options)):
        spare -= FREQUENT_SHARE * (size(at, Form("dynamic", 8)) - size(at, forms[at]))
    tolerant = _scoring_layers(plan) if narrow else set()
    costs = {
        at: size(at, Form("dynamic", 8)) - size(at, forms[at])
        for at in narrow
        if not any(d.op in tolerant for d in groups[at])
    }
    for at in sorted(costs, key=costs.__getitem__):
        if (spare := spare - costs[at]) >= 0:
            chosen.append(at)
    return chosen


def _scoring_layers(plan: Plan) -> set[Op]:
    """Attention's queries and keys. On SmolLM2 their errors cost a third of the values'."""
    flow = Flow(plan.model)

    def has_weights(op: Op) -> bool:
        return is_layer(op) and op.operand(1) in flow.constants

    inner = (op for op in plan.model.ops() if row_of(op).yields == "distribution")
    scores = [op.operands[0] for op in inner if op.outputs[0] not in flow.outputs]
    return set(filter(has_weights, flow.back(scores, lambda op: True, has_weights).ops))
