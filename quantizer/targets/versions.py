"""Op versions, and the oldest release of the runtime that runs a form.

Versions make older releases refuse what they lack. They cover few quantized forms, so
`history/releases.json` also lists the forms that each release was the first to get right.
`tests/device_matrix.py` holds that table against the releases themselves.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from tflite_quantizer.ops.table import OPS
from tflite_quantizer.recipe.rule import Form
from tflite_quantizer.utils.graph.ir import Op

Features = frozenset[str]
"""How an op is used: its mode, the bits and the grouping of its weights, and so on."""

_DEQUANTIZE = {"INT8": 2, "INT16": 3, "FLOAT16": 3, "INT4": 6, "INT2": 7}
_DEQUANTIZE_PER_CHANNEL = 5


@dataclass(frozen=True, order=True)
class Release:
    number: int  # Its place among the releases, from the oldest on.
    name: str = field(compare=False)
    # For each op, the lowest version that no earlier release has.
    adds: Mapping[str, int] = field(default_factory=dict, compare=False)
    # For each op, the uses that some earlier release accepts and then gets wrong or fails on.
    mends: Mapping[str, Sequence[str]] = field(default_factory=dict, compare=False)


@cache
def releases() -> dict[str, Release]:
    table = json.loads((Path(__file__).with_name("history") / "releases.json").read_bytes())
    return {row["name"]: Release(number, **row) for number, row in enumerate(table)}


def features(op: Op, form: Form, has_weights: bool = True) -> Features:
    if not has_weights:
        return frozenset([form.kernel])
    found = [form.kernel, f"w{form.stored_bits}", form.weight_format[-1]]
    found += ["lone"] * (op.outputs[0].shape[-1:] == (1,))
    found += ["rows"] * (len(op.outputs[0].shape) > 2)
    found += ["batches"] * (len((op.operand(1) or op.outputs[0]).shape) > 2)
    return frozenset(found)


def _is_met(use: str, given: Features) -> bool:
    return given.issuperset(use.split())


@cache
def version(kind: str, given: Features) -> int:
    """The lowest that covers the use."""
    row = OPS[kind]
    versions = {"a8": row.a8 or 1, "a16": row.a16 or 1, **row.versions}
    return max((number for use, number in versions.items() if _is_met(use, given)), default=1)


def dequantize_version(tensor_type: str, per_channel: bool = False) -> int:
    return max(_DEQUANTIZE.get(tensor_type, 1), _DEQUANTIZE_PER_CHANNEL if per_channel else 1)


@cache
def first_release(kind: str, op_version: int = 0, given: Features = frozenset()) -> Release:
    """The oldest from which on all releases load this version and get this use right."""
    oldest, *later = releases().values()
    news = (
        release
        for release in later
        if op_version >= release.adds.get(kind, op_version + 1)
        or any(_is_met(use, given) for use in release.mends.get(kind, ()))
    )
    return max(news, default=oldest)


def release_for(op: Op, form: Form, has_weights: bool) -> Release:
    """The oldest that runs an op in this form, of those that run it at all."""
    if form.mode == "weight_only":
        stored = "FLOAT16" if form.is_float16 else f"INT{form.stored_bits}"
        return first_release("DEQUANTIZE", dequantize_version(stored))
    kind = "EMBEDDING_LOOKUP" if op.kind == "GATHER" and form.mode == "dynamic" else op.kind
    given = features(op, form, has_weights)
    return first_release(kind, version(kind, given), given)
