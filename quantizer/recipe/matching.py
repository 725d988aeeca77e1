"""Which rules apply to an op, in which order, and which rules turn out to do nothing."""

import re
from collections.abc import Collection, Iterable, Sequence

from tflite_quantizer.recipe.rule import ANY_OP, Rule, as_regex
from tflite_quantizer.utils.graph.ir import Op, Tensor
from tflite_quantizer.utils.limits import MAX_SCOPE
from tflite_quantizer.utils.text import quoted


def scope_of(tensors: Iterable[Tensor]) -> str:
    return "".join([f"{tensor.name};" for tensor in tensors if tensor.name])[:MAX_SCOPE]


def scope(op: Op) -> str:
    """The text that a rule's regex searches."""
    return scope_of(op.outputs) or scope_of(op.operands)


class Matcher:
    """Rules with the same regex form a group, which stands where that regex first appears. In a
    group, a `*` rule erases the earlier ones, and a named op replaces the earlier rule for it."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules = rules
        self._erased_by: dict[int, int] = {}
        self._matched: set[int] = set()
        groups: dict[str, dict[str, int]] = {}
        for index, rule in enumerate(rules):
            group = groups.setdefault(rule.regex, {})
            for operation, earlier in list(group.items()):
                if rule.operation in (ANY_OP, operation):
                    self._erased_by[earlier] = index
            if rule.operation == ANY_OP:
                group.clear()
            group[rule.operation] = index
        self._strongest_first = [
            (index, operation, re.compile(regex).search)
            for regex, group in groups.items()
            for operation, index in group.items()
        ][::-1]

    def matches(self, kind: str, text: str) -> list[int]:
        """The indices of the rules for an op of this kind and scope, the strongest first."""
        found = [
            index
            for index, operation, search in self._strongest_first
            if operation in (ANY_OP, kind) and search(text)
        ]
        self._matched.update(found)
        return found

    def label(self, index: int) -> str:
        rule = self.rules[index]
        return f"rule {index + 1} (regex {quoted(rule.regex)}, operation {rule.operation})"

    def idle_rules(self, winners: Collection[int | None]) -> list[str]:
        """A warning for each rule that is not among `winners`, after all ops have been matched."""
        return [
            f"{self.label(index)} {self._why_idle(index)}"
            for index in range(len(self.rules))
            if index not in winners
        ]

    def _why_idle(self, index: int) -> str:
        if index in self._erased_by:
            return f"is replaced by rule {self._erased_by[index] + 1}, which has the same regex"
        if index in self._matched:
            return "has no effect: the ops that it matches take another rule or have no weights"
        regex = self.rules[index].regex
        if regex.endswith("$") and not regex.endswith(";$"):
            return f"matches no op; scopes end in ';', so try {quoted(regex[:-1] + ';$')}"
        if meant := as_regex(regex):
            return f"matches no op; it looks like a glob, so try {quoted(meant)}"
        return "matches no op; `tflq inspect` lists the scopes"
