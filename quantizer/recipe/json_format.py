"""Rules to and from JSON, in the format that litert-quantizer uses."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tflite_quantizer.algorithms.activations.ranges import DEFAULT_RANGE_METHOD
from tflite_quantizer.algorithms.grid import PER_TENSOR
from tflite_quantizer.algorithms.registry import MIN_MAX, all_options
from tflite_quantizer.recipe import rule as rules
from tflite_quantizer.recipe.rule import ANY_OP, NO_QUANTIZE, Activations, Form, Mode, Rule, spelt
from tflite_quantizer.utils.errors import RecipeError, shown

Json = dict[str, Any]

# The keys of each level, with their types and defaults.
Keys = Mapping[str, tuple[type, object]]
RULE_KEYS: Keys = {
    "regex": (str, ".*"),
    "operation": (str, ANY_OP),
    "algorithm_key": (str, MIN_MAX),
    "op_config": (dict, None),
}
OP_CONFIG_KEYS: Keys = {
    "weight_tensor_config": (dict, None),
    "activation_tensor_config": (dict, None),
    "compute_precision": (str, "FLOAT"),
    "explicit_dequantize": (bool, False),
    "skip_checks": (bool, False),
    "min_weight_elements": (int, 0),
}
ACTIVATION_OPTION_KEYS: Keys = {"range_method": (str, DEFAULT_RANGE_METHOD)}
TENSOR_KEYS: Keys = {
    "num_bits": (int, None),
    "symmetric": (bool, True),
    "granularity": (str, "TENSORWISE"),
    "dtype": (str, "INT"),
    "algorithm_params": (dict, {}),
    "block_size": (int, 0),
}
_TYPE_NAMES = {
    str: "a string", dict: "an object", bool: "true or false",
    int: "a whole number", float: "a number",
}  # fmt: skip


def option_keys() -> Keys:
    """The algorithms' options. Older recipes have them beside `num_bits`."""
    return {name: (type(default), None) for name, default in all_options().items()}


def _fields(given: object, keys: Keys, where: str) -> Json:
    """Every key of one level, with defaults filled in. null counts as absent."""
    if not isinstance(given, Mapping):
        raise RecipeError(f"{where} must be an object, not {shown(given)}")
    fields = {key: default for key, (_, default) in keys.items()}
    for word, value in given.items():
        key = spelt(word, keys, f"key in {where}:")
        expected = keys[key][0]
        if expected in (int, float) and isinstance(value, str):  # As templates and forms write it.
            with suppress(ValueError):
                value = float(value)
        if expected is int and isinstance(value, float) and value.is_integer():
            value = int(value)
        if expected is float and type(value) is int and abs(value) < 1e300:
            value = float(value)
        if value is None:
            continue
        if not isinstance(value, expected) or (expected is int and isinstance(value, bool)):
            raise RecipeError(f"{key} must be {_TYPE_NAMES[expected]}, not {shown(value)}")
        fields[key] = value
    return fields


def _tensor_config(given: object, where: str) -> Json:
    config = _fields(given, {**TENSOR_KEYS, **option_keys()}, where)
    if config["num_bits"] is None:
        raise RecipeError(f"{where} needs num_bits")
    if size := config["block_size"]:  # The older spelling, which overrides the granularity.
        if size not in rules.BLOCK_SIZES:
            raise RecipeError(f"block_size must be one of {rules.BLOCK_SIZES}, not {size}")
        config["granularity"] = f"BLOCKWISE_{size}"
    config["granularity"] = spelt(config["granularity"], rules.GRANULARITIES, "granularity")
    config["dtype"] = spelt(config["dtype"], ("INT", "UINT", "FLOAT"), "dtype")
    return config


def _activations(given: object) -> Activations:
    config = _tensor_config(given, "activation_tensor_config")
    if config["dtype"] == "FLOAT" or rules.GRANULARITIES[config["granularity"]] != PER_TENSOR:
        raise RecipeError(
            "activations must be TENSORWISE integers; for float ones, "
            "leave activation_tensor_config out"
        )
    options = _fields(config["algorithm_params"], ACTIVATION_OPTION_KEYS, "algorithm_params")
    signed = config["dtype"] == "INT"
    return Activations(config["num_bits"], config["symmetric"], signed, options["range_method"])


def _form(algorithm: str, config: Json) -> Form:
    integer = spelt(config["compute_precision"], ("INTEGER", "FLOAT"), "compute_precision")
    mode: Mode = "dynamic" if integer == "INTEGER" else "weight_only"
    activations = None
    if config["activation_tensor_config"] is not None:
        if mode != "dynamic":
            raise RecipeError("quantized activations need compute_precision INTEGER")
        mode, activations = "static", _activations(config["activation_tensor_config"])
    if config["weight_tensor_config"] is None:
        if activations is None:
            raise RecipeError("op_config needs a weight_tensor_config")
        config["weight_tensor_config"] = {"num_bits": 8, "granularity": "CHANNELWISE"}
    weights = _tensor_config(config["weight_tensor_config"], "weight_tensor_config")

    if algorithm == rules.FLOAT_CASTING or weights["dtype"] == "FLOAT":
        asked = (algorithm, mode, weights["num_bits"], weights["dtype"])
        if asked != (rules.FLOAT_CASTING, "weight_only", 16, "FLOAT"):
            raise RecipeError(
                f"float16 weights need the algorithm {rules.FLOAT_CASTING!r}, num_bits 16, "
                "dtype FLOAT and compute_precision FLOAT"
            )
        return rules.FLOAT16
    if weights["dtype"] == "UINT":
        raise RecipeError("weights are signed; use dtype INT, with symmetric false for zero points")
    if mode != "weight_only" and config["explicit_dequantize"]:
        raise RecipeError("explicit_dequantize means float kernels; set compute_precision FLOAT")
    listed = _fields(weights["algorithm_params"], option_keys(), "algorithm_params")
    merged = {key: weights[key] if value is None else value for key, value in listed.items()}
    options = tuple((key, value) for key, value in merged.items() if value is not None)
    if any(not 0 <= value < math.inf for _, value in options):
        raise RecipeError("algorithm_params must be finite and not negative")
    form = rules.weight_form(mode, weights["num_bits"], weights["granularity"], algorithm)
    return replace(form, symmetric=weights["symmetric"], activations=activations, options=options)


def rule_from_json(given: object) -> Rule:
    fields = _fields(given, RULE_KEYS, "the rule")
    algorithm = rules.algorithm_key(fields["algorithm_key"])
    if algorithm == NO_QUANTIZE:
        return Rule(None, fields["regex"], fields["operation"])
    if fields["op_config"] is None:
        raise RecipeError(f"the rule needs an op_config, or the algorithm_key {NO_QUANTIZE!r}")
    config = _fields(fields["op_config"], OP_CONFIG_KEYS, "op_config")
    form, least = _form(algorithm, config), config["min_weight_elements"]
    return Rule(form, fields["regex"], fields["operation"], least, config["skip_checks"])


def rule_to_json(rule: Rule) -> Json:
    form = rule.form
    fields: Json = {
        "regex": rule.regex,
        "operation": rules.RECIPE_OP_NAMES.get(rule.operation, rule.operation),
        "algorithm_key": form.algorithm if form else NO_QUANTIZE,
    }
    if form is None:
        return fields
    dtype = "FLOAT" if form.is_float16 else "INT"
    weights = _tensor_json(form.bits, form.symmetric, form.granularity, dtype)
    if form.options:
        weights["algorithm_params"] = dict(form.options)
    config: Json = {"weight_tensor_config": weights}
    if given := form.activations:
        dtype = "INT" if given.signed else "UINT"
        activations = _tensor_json(given.bits, given.symmetric, "TENSORWISE", dtype)
        if given.method != DEFAULT_RANGE_METHOD:
            activations["algorithm_params"] = {"range_method": given.method}
        config["activation_tensor_config"] = activations
    config["compute_precision"] = "FLOAT" if form.mode == "weight_only" else "INTEGER"
    config["explicit_dequantize"] = form.mode == "weight_only"
    optional = {"min_weight_elements": rule.min_weight_elements, "skip_checks": rule.skip_checks}
    return fields | {"op_config": config | {key: v for key, v in optional.items() if v}}


def _tensor_json(bits: int, symmetric: bool, granularity: str, dtype: str) -> Json:
    return {"num_bits": bits, "symmetric": symmetric, "granularity": granularity, "dtype": dtype}
