"""Regexes that name single ops, for the rules that we write."""

import os
import re
from collections.abc import Iterable
from itertools import pairwise

from tflite_quantizer.recipe.matching import scope
from tflite_quantizer.utils.graph.ir import Model, Op

SHORT_SCOPE = 48  # A regex keeps at least this much of a scope, to stay readable.


class Scopes:
    """Short regexes that each find one scope of a model."""

    def __init__(self, model: Model) -> None:
        scopes = {scope(op) for op in model.ops()}
        self._heads = _unique_lengths(scopes)
        self._tails = _unique_lengths(text[::-1] for text in scopes)

    def regex(self, ops: Iterable[Op]) -> str:
        return "|".join(dict.fromkeys(self._one(scope(op)) for op in ops))

    def _one(self, text: str) -> str:
        head, tail = (max(n, SHORT_SCOPE) for n in (self._heads[text], self._tails[text[::-1]]))
        if min(head, tail) >= len(text):
            return f"^{re.escape(text)}$"
        return f"{re.escape(text[-tail:])}$" if tail <= head else f"^{re.escape(text[:head])}"


def _unique_lengths(texts: Iterable[str]) -> dict[str, int]:
    """How much of each text's start no other text shares."""
    ordered = sorted(texts)
    shared = [0, *map(len, map(os.path.commonprefix, pairwise(ordered))), 0]
    return {text: max(shared[at : at + 2]) + 1 for at, text in enumerate(ordered)}
