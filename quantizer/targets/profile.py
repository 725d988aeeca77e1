"""A target's profile. Code asks the profile what a target can do, and never tests its name.

CONTRIBUTING.md describes the JSON form, whose keys are the fields below.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal

from tflite_quantizer.ops.table import OPS, UNKNOWN
from tflite_quantizer.recipe.loading import DEFAULT_RECIPE, DEFAULT_STATIC_RECIPE
from tflite_quantizer.recipe.rule import ANY_OP, spelt
from tflite_quantizer.utils.errors import TargetError

DEFAULT_TARGET = "cpu"  # Also where calibration and probes run.
FORMAT_VERSION = 1
FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class Support:
    """What a target does with one kind of op."""

    modes: Sequence[str] = ()  # Of "float", "dynamic", "a8" and "a16". Without any it lacks the op.
    weights: Mapping[str, str] = field(default_factory=dict)  # Where narrower than the op table's.
    slow: Sequence[str] = ()  # The modes and weight widths ("w4") that its fast backend lacks.
    faults: Sequence[str] = ()  # Uses that its integer kernel gets wrong: see `kernel_faults.py`.
    lowered: bool = False  # Without an integer kernel, it is spelt out in other ops.
    scale_per_channel: bool = False  # The kernel reads one for each channel, even if all are equal.
    constant_operands: Sequence[int] = ()  # Read while the model loads.
    operand_types: Mapping[str, Sequence[str]] = field(default_factory=dict)
    needs_registering: bool = False


@dataclass(frozen=True)
class Fallback:
    """The modes that an op may take instead, in order, if it has no kernel for its rule's."""

    with_weights: Sequence[str]
    without_weights: Sequence[str]
    fragile: Literal["float", "a16"]  # For an op that int8 activations would ruin.


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    about: str
    runtime: Literal["litert", "micro"]  # What the check runs on, where that is installed.
    io: Literal["float32", "integer"]  # The default for the model's inputs and outputs.
    fixed_shapes: bool
    weight_only: Sequence[str]  # The formats that it can dequantize. "16t" is float16.
    fallback: Fallback
    ops: Sequence[Mapping[str, Any]]  # `kinds` and fields of `Support`. Later entries win.
    costs: str | None = None  # The name of its table of costs. Without one, speed plays no part.

    @cache  # noqa: B019 (targets live as long as the process)
    def support(self, kind: str) -> Support:
        entries = (entry for entry in self.ops if {kind, ANY_OP}.intersection(entry["kinds"]))
        return Support(**{k: v for entry in entries for k, v in entry.items() if k != "kinds"})

    @property
    def has_float16(self) -> bool:
        return "16t" in self.weight_only

    @property
    def has_float(self) -> bool:
        return "float" in self.support("ADD").modes

    @property
    def reads_stored_shapes(self) -> bool:
        """Whether it takes each tensor's shape from the file, and does not work it out."""
        return self.fixed_shapes or self.runtime == "micro"

    @property
    def default_recipe(self) -> str:
        return DEFAULT_STATIC_RECIPE if self.is_static_only else DEFAULT_RECIPE

    @property
    def is_static_only(self) -> bool:
        """Whether ops with weights are meant to have integer activations too."""
        return "dynamic" not in self.fallback.with_weights

    def has_width(self, kind: str, bits: int) -> bool:
        """Whether the op has a kernel for activations of this width."""
        row = OPS.get(kind, UNKNOWN)
        return bool(row.a8 if bits == 8 else row.a16) and f"a{bits}" in self.support(kind).modes

    def weight_kernels(self, kind: str, mode: str) -> list[str]:
        """The weight formats under "dynamic", "a8" or "a16", in the op table's notation."""
        layout, support = OPS.get(kind, UNKNOWN).weights, self.support(kind)
        if layout is None or mode not in support.modes:
            return []
        return {**layout.kernels, **support.weights}.get(mode, "").split()


def target_names() -> list[str]:
    return sorted(file.stem for file in FOLDER.glob("*.json"))


def find_target(name: str | Target = DEFAULT_TARGET) -> Target:
    if isinstance(name, Target):
        return name
    return read_profile(FOLDER / f"{spelt(name, target_names(), 'target')}.json")


@cache
def read_profile(path: Path) -> Target:
    fields = json.loads(path.read_bytes())
    if (version := fields.pop("version", None)) != FORMAT_VERSION:
        raise TargetError(f"{path} has format version {version}; upgrade tflite-quantizer")
    return Target(path.stem, **fields | {"fallback": Fallback(**fields["fallback"])})
