"""A recipe is a list of rules. A rule selects ops and gives them a form."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from numbers import Real
from typing import TYPE_CHECKING, Literal, TypedDict

from tflite_quantizer.algorithms import registry
from tflite_quantizer.algorithms.activations.ranges import DEFAULT_RANGE_METHOD, RANGE_METHODS
from tflite_quantizer.algorithms.grid import PER_CHANNEL, PER_TENSOR, Block, Spec
from tflite_quantizer.algorithms.registry import MIN_MAX
from tflite_quantizer.utils import limits
from tflite_quantizer.utils.errors import RecipeError, expect, unknown
from tflite_quantizer.utils.modelfile.schema import OPERATORS

if TYPE_CHECKING:
    from typing_extensions import Unpack

Mode = Literal["dynamic", "weight_only", "static"]
Granularity = Literal[
    "TENSORWISE", "CHANNELWISE", "BLOCKWISE_32", "BLOCKWISE_64", "BLOCKWISE_128", "BLOCKWISE_256"
]

BLOCK_SIZES = (32, 64, 128, 256)
GRANULARITIES: dict[str, Block] = {
    "TENSORWISE": PER_TENSOR,
    "CHANNELWISE": PER_CHANNEL,
    **{f"BLOCKWISE_{size}": (1, size) for size in BLOCK_SIZES},
}
WEIGHT_BITS = (2, 4, 8)
NO_QUANTIZE, FLOAT_CASTING = "no_quantize", "float_casting"
ANY_OP = "*"
VIRTUAL_OPS = ("INPUT", "OUTPUT")
# The names that recipes have for some of the schema's ops.
RECIPE_OP_NAMES = {"TRANSPOSE_CONV": "CONV_2D_TRANSPOSE", "CUSTOM": "CUSTOM_OP"}

_ONE_CHARACTER = r"\\.|\[\^?\]?(?:\\.|[^\]\\]){0,200}\]"
# A repeated group that can split one text in many ways: (a+)+, (\w+/?)* or (.*/)*.
_NESTED_REPEAT = (
    r"\((?:\?:)?(?:(?:[^()][?*])?[^()][*+]\??(?:[^()][?*]){0,9}|[^()]{0,99}\.[*+][^()]{0,99})\)"
    r"(?:[*+]|\{\d*,\})"
)


def spelt(word: object, valid: Iterable[str], what: str) -> str:
    """The member of `valid` that `word` names, in any letter case."""
    spellings = {name.lower(): name for name in valid}
    if not isinstance(word, str) or word.strip().lower() not in spellings:
        raise RecipeError(unknown(what, word, spellings.values()))
    return spellings[word.strip().lower()]


def algorithm_key(word: str) -> str:
    special, key = (NO_QUANTIZE, FLOAT_CASTING), word.strip().lower()
    return key if key in special else registry.find(word, special).key


@dataclass(frozen=True, slots=True)
class Activations:
    """The integer type of the values that flow between ops."""

    bits: int = 8
    symmetric: bool = False
    signed: bool = True
    method: str = DEFAULT_RANGE_METHOD  # How ranges are chosen.

    def __post_init__(self) -> None:
        object.__setattr__(self, "method", spelt(self.method, RANGE_METHODS, "range method"))
        if self.bits not in (8, 16):
            raise RecipeError(f"activations take 8 or 16 bits, not {self.bits}")
        if self.bits == 16 and not (self.symmetric and self.signed):
            raise RecipeError("16-bit activations must be signed and symmetric")

    @property
    def type(self) -> str:
        return f"INT{self.bits}" if self.signed else "UINT8"


@dataclass(frozen=True, slots=True)
class Form:
    """What an op becomes. `bits`, `block` and `symmetric` describe its weights."""

    mode: Mode
    bits: int
    block: Block = PER_CHANNEL
    symmetric: bool = True
    algorithm: str = MIN_MAX
    activations: Activations | None = None
    options: tuple[tuple[str, object], ...] = ()  # For the algorithm.
    full_range: bool = False  # The planner sets it where the algorithm and the kernel agree.
    unpacked: bool = False  # Likewise, where the target needs a byte for each code.

    @property
    def is_float16(self) -> bool:
        return self.algorithm == FLOAT_CASTING

    @property
    def method(self) -> registry.Algorithm:
        """The algorithm of its integer weights, with its options."""
        return registry.find(self.algorithm).configured(self.options)

    @property
    def steps(self) -> tuple[str | None, ...]:
        return () if self.is_float16 else registry.find(self.algorithm).steps

    @property
    def spec(self) -> Spec:
        return Spec(self.bits, self.block, self.symmetric, self.full_range)

    @property
    def stored_bits(self) -> int:
        return max(self.bits, 8) if self.unpacked else self.bits

    @property
    def block_size(self) -> int:
        return max(self.block[1], 0)

    @property
    def kernel(self) -> str:
        """The op table's name for the mode."""
        return f"a{self.activations.bits}" if self.activations else self.mode

    @property
    def weight_format(self) -> str:
        """The op table's name for the bits and the granularity."""
        grouping = "b" if self.block_size else "t" if self.block == PER_TENSOR else "c"
        return f"{self.stored_bits}{grouping}"

    @property
    def granularity(self) -> str:
        return next(name for name, block in GRANULARITIES.items() if block == self.block)

    def describe(self, has_weights: bool = True) -> str:
        if self.is_float16:
            return "float16 weights"
        grouping = {PER_TENSOR: "per-tensor", PER_CHANNEL: "per-channel"}.get(self.block)
        weights = f"int{self.bits} {grouping or f'block-{self.block_size}'}"
        if self.stored_bits != self.bits:
            weights += " in bytes"
        if not self.symmetric:
            weights += " asymmetric"
        if self.algorithm != MIN_MAX:
            weights += f" ({self.algorithm})"
        if self.activations is None:
            return f"{self.mode.replace('_', '-')} {weights}"
        static = f"static {self.activations.type.lower()}"
        return f"{static}, weights {weights}" if has_weights else static


FLOAT16 = Form("weight_only", 16, PER_TENSOR, algorithm=FLOAT_CASTING)


class Selection(TypedDict, total=False):
    """Which ops a rule is for. The default is all of them."""

    regex: str
    operation: str
    min_weight_elements: int


@dataclass(frozen=True, slots=True)
class Rule:
    """Gives `form` to the ops of one `operation` whose scope `regex` finds. None leaves them float.

    Build rules with the class methods.
    """

    form: Form | None
    regex: str = ".*"
    operation: str = ANY_OP
    min_weight_elements: int = 0
    skip_checks: bool = False

    def __post_init__(self) -> None:
        aliases = {alias: kind for kind, alias in RECIPE_OP_NAMES.items()}
        names = [ANY_OP, *VIRTUAL_OPS, *aliases, *OPERATORS.numbers]
        operation = spelt(self.operation, names, "operation")
        object.__setattr__(self, "operation", aliases.get(operation, operation))
        _check_regex(self.regex)
        expect("min_weight_elements", self.min_weight_elements, Real, "a number", RecipeError)
        expect("a rule's form", self.form, Form | None, "a Form or None", RecipeError)
        if self.min_weight_elements < 0:
            raise RecipeError("min_weight_elements cannot be negative")
        if self.form and not self.form.is_float16:
            _check_weights(self.form)

    @classmethod
    def dynamic(
        cls,
        bits: int = 8,
        granularity: Granularity = "CHANNELWISE",
        *,
        algorithm: str = MIN_MAX,
        **selection: "Unpack[Selection]",
    ) -> "Rule":
        """Integer weights and kernels. Activations stay float, and are quantized on the fly."""
        return cls(weight_form("dynamic", bits, granularity, algorithm), **selection)

    @classmethod
    def weight_only(
        cls,
        bits: int = 8,
        granularity: Granularity = "CHANNELWISE",
        *,
        symmetric: bool = True,
        algorithm: str = MIN_MAX,
        **selection: "Unpack[Selection]",
    ) -> "Rule":
        """Integer weights in the file, and float kernels."""
        form = weight_form("weight_only", bits, granularity, algorithm)
        return cls(replace(form, symmetric=symmetric), **selection)

    @classmethod
    def static(
        cls,
        bits: int = 8,
        granularity: Granularity = "CHANNELWISE",
        *,
        activation_bits: int = 8,
        ranges: str = DEFAULT_RANGE_METHOD,
        algorithm: str = MIN_MAX,
        **selection: "Unpack[Selection]",
    ) -> "Rule":
        """Integer weights and activations. Needs calibration data."""
        form = weight_form("static", bits, granularity, algorithm)
        activations = Activations(activation_bits, symmetric=activation_bits == 16, method=ranges)
        return cls(replace(form, activations=activations), **selection)

    @classmethod
    def float16(cls, **selection: "Unpack[Selection]") -> "Rule":
        return cls(FLOAT16, **selection)

    @classmethod
    def no_quantize(cls, regex: str = ".*", operation: str = ANY_OP) -> "Rule":
        return cls(None, regex, operation)

    @property
    def is_static(self) -> bool:
        return bool(self.form and self.form.activations)

    @property
    def is_wildcard(self) -> bool:
        """Whether it leaves the planner free to choose for accuracy, speed or size."""
        return self.operation == ANY_OP and not self.skip_checks

    @property
    def may_be_narrow(self) -> bool:
        """Whether weights may get fewer than 8 bits."""
        form = self.form
        return bool(form and not form.is_float16 and (form.bits < 8 or form.method.suffices))

    @property
    def needs_data(self) -> bool:
        if self.form is None or self.form.is_float16:
            return False
        return bool(self.form.activations) or self.form.method.needs_data

    @property
    def uses_data(self) -> bool:
        form = self.form
        return self.needs_data or bool(form and not form.is_float16 and form.method.uses)

    def with_algorithm(self, key: str) -> "Rule":
        """This rule with another way to choose its integer weights, if it has any."""
        key = _algorithm(key)
        if self.form is None or self.form.is_float16:
            return self
        stale = self.form.method.defaults.keys() - registry.find(key).defaults.keys()
        options = tuple(option for option in self.form.options if option[0] not in stale)
        return replace(self, form=replace(self.form, algorithm=key, options=options))

    def check_options(self) -> None:
        """Refuse options that the algorithm lacks. Call it after any `with_algorithm`."""
        for name, _ in self.form.options if self.form else ():
            if self.form and name not in self.form.method.defaults:
                raise RecipeError(f"{self.form.algorithm} has no option {name}; remove it")

    def with_ranges(self, method: str) -> "Rule":
        """This rule with another way to choose the ranges of its activations, if it has any."""
        method = spelt(method, RANGE_METHODS, "range method")
        if self.form is None or self.form.activations is None:
            return self
        activations = replace(self.form.activations, method=method)
        return replace(self, form=replace(self.form, activations=activations))


def _algorithm(word: str) -> str:
    expect("the algorithm", word, str, "a name", RecipeError)
    return registry.find(word).key


def weight_form(mode: Mode, bits: int, granularity: str, algorithm: str) -> Form:
    block = GRANULARITIES[spelt(granularity, GRANULARITIES, "granularity")]
    return Form(mode, bits, block, algorithm=_algorithm(algorithm))


def _check_weights(form: Form) -> None:
    if form.bits not in WEIGHT_BITS:
        raise RecipeError(
            f"integer weights take 2, 4 or 8 bits, not {form.bits}; "
            f"for float16, use the algorithm {FLOAT_CASTING!r}"
        )
    if not (form.symmetric or registry.find(form.algorithm).asymmetric):
        raise RecipeError(f"{form.algorithm} needs symmetric weights")


def _check_regex(regex: str) -> None:
    expect("a regex", regex, str, "a string", RecipeError)
    if len(regex) > limits.MAX_REGEX_LENGTH:
        raise RecipeError(limits.over("a regex", limits.MAX_REGEX_LENGTH, "characters"))
    if ")" in regex and re.search(_NESTED_REPEAT, re.sub(_ONE_CHARACTER, "x", regex)):
        raise RecipeError(
            f"the regex {regex!r} repeats a repetition, which can take forever to match; "
            "drop the outer * or +"
        )
    try:
        re.compile(regex)
    except (re.error, OverflowError, RecursionError, ValueError) as error:
        hint = f"; it looks like a glob, so try {as_regex(regex)!r}" if as_regex(regex) else ""
        raise RecipeError(f"the regex {regex!r} is not valid ({error}){hint}") from None


def as_regex(glob: str) -> str | None:
    """What a pattern would be as a regex, if it reads like a shell's."""
    if not re.search(r"(?<![.\\\])])\*", glob):
        return None
    return ".*".join(re.escape(part) for part in re.split(r"\*+", glob))
