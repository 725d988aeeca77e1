"""A target's profile. Code asks the profile what a target can do, and never tests its name.

docs/profiles.md describes the JSON form, whose keys are the fields below.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

from tflite_quantizer.ops.table import OPS, UNKNOWN
from tflite_quantizer.recipe.loading import DEFAULT_RECIPE, DEFAULT_STATIC_RECIPE
from tflite_quantizer.recipe.rule import ANY_OP

Kernel = Literal["float", "dynamic", "a8", "a16"]
WeightFormat = Literal["16t", "8t", "8c", "4t", "4c", "4b", "2t", "2c", "2b"]
Fault = Literal[
    "lstm_variants", "wrong_padding", "long_rows", "replaced_by_name", "groups",
    "strided_pointwise", "dequantized_matrix", "dequantized_groups", "dequantized_table",
    "coarse_table",
]  # fmt: skip
LOWERED = ("HARD_SWISH", "LEAKY_RELU", "SQUARE", "SQUARED_DIFFERENCE")  # By `passes/lowering.py`.


@dataclass(frozen=True)
class Support:
    """What a target does with one kind of op."""

    modes: Sequence[Kernel] = ()  # Without any it lacks the op.
    weights: Mapping[str, str] = field(default_factory=dict)  # If fewer than the op table's.
    slow: Sequence[Literal[Kernel, "w4", "w2"]] = ()  # What its fast backend lacks.
    faults: Sequence[Fault] = ()  # Uses that its kernel gets wrong: see `kernel_faults.py`.
    on_host: bool = False  # The CPU beside the accelerator runs it.
    lowered: bool = False  # Without an integer kernel, it is spelt out in other ops.
    scale_per_channel: bool = False  # The kernel reads one for each channel, even if all are equal.
    constant_operands: Sequence[int] = ()  # Read while the model loads.
    operand_types: Mapping[str, Sequence[str]] = field(default_factory=dict)
    needs_registering: bool = False


@dataclass(frozen=True)
class Fallback:
    """The modes that an op may take instead, in order, if it has no kernel for its rule's."""

    with_weights: Sequence[Literal["dynamic", "weight_only", "a8", "float"]]
    without_weights: Sequence[Literal["a8", "float"]]
    fragile: Literal["float", "a16", "a8"]  # For an op that int8 activations would ruin.


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    about: str
    runtime: Literal["litert", "micro"]  # What the check runs on, where that is installed.
    io: Literal["float32", "integer"]  # The default for the model's inputs and outputs.
    fixed_shapes: bool
    weight_only: Sequence[WeightFormat]  # The formats that it can dequantize. "16t" is float16.
    fallback: Fallback
    ops: Sequence[Mapping[str, Any]]  # `kinds` and fields of `Support`. Later entries win.
    costs: str | None = None  # The name of its table of costs. Without one, speed plays no part.
    ran: str = ""  # What its outputs were run on,
    read: str = ""  # and what is known only from sources and manuals.
    resizes: bool = True  # Whether a caller may resize inputs whose stored shape is fixed.
    packs: bool = True  # Whether weights of fewer than 8 bits may share a byte.
    bias_bits: int = 64  # What a bias must fit in, whatever its type.
    int16_budget: float | None = None  # The share of its time that fragile ops may add.
    oldest_release: str | None = None  # No form may need a later one.
    safe_from: str | None = None  # From this release on, each is right or refuses the file.
    also_on: "Target | None" = None  # Where apps run the same file.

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
