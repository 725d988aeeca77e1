"""Writes the pages that derive from the code: `python docs/generate.py`. A test compares them."""

import json
from pathlib import Path

from tflite_quantizer.algorithms.activations.ranges import RANGE_METHODS
from tflite_quantizer.ops.row import Fixed
from tflite_quantizer.ops.table import OPS
from tflite_quantizer.recipe import json_format, rule
from tflite_quantizer.targets.loading import find_target
from tflite_quantizer.utils.modelfile.schema import OPERATORS

OPS_INTRODUCTION = """\
# Ops

<!-- Made by docs/generate.py from quantizer/ops/table.py and the targets' profiles. -->

A combination that is not listed has no kernel, or one that returns wrong numbers. Ops that are not
listed stay float, as do custom ops.

## Ops with weights

Each entry gives the bits of the weights, then their scales: per **t**ensor, **c**hannel or
**b**lock. On `cpu`, every op here also takes float16 weights and weight-only int8, int4 and int2,
per tensor or per channel. In dynamic mode a GATHER of rows becomes an EMBEDDING_LOOKUP.
"""
SCALES = {"free": "any", "same": "that of the inputs", "none": "none: no real numbers"}
JSON_TYPES = {str: "string", dict: "object", bool: "boolean", int: "integer", float: "number"}


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + "\n"


def ops_page():
    modes = [("cpu", "dynamic"), *((t, f"a{bits}") for t in ("cpu", "micro") for bits in (8, 16))]
    with_weights = [
        [kind, *(" ".join(find_target(t).weight_kernels(kind, mode)) for t, mode in modes)]
        for kind, row in OPS.items()
        if row.weights
    ]

    def widths(kind, target):
        return ", ".join(str(bits) for bits in (8, 16) if find_target(target).has_width(kind, bits))

    def scale(given):
        if isinstance(given, Fixed):
            return f"fixed: 1/{1 / given.scale:g}, zero point {given.zero_point}"
        return SCALES[given]

    static = [
        [kind, widths(kind, "cpu"), widths(kind, "micro"), scale(row.scale)]
        for kind, row in sorted(OPS.items())
        if row.scale
    ]
    return "\n".join(
        [
            OPS_INTRODUCTION,
            table(
                ["Op", "Dynamic", "Static int8", "Static int16", "Micro int8", "Micro int16"],
                with_weights,
            ),
            f"## The {len(static)} ops with integer activations\n",
            table(
                ["Op", "Bits on cpu and npu", "Bits on micro", "Scale of an int8 output"], static
            ),
        ]
    )


def level(keys, **details):
    properties = {}
    for key, (kind, default) in keys.items():
        stated = {} if default is None else {"default": default}
        properties[key] = {"type": JSON_TYPES[kind], **stated, **details.get(key, {})}
    return {"type": "object", "properties": properties, "additionalProperties": False}


def recipe_schema():
    def tensor(bits, options):
        return {"required": ["num_bits"]} | level(
            json_format.TENSOR_KEYS | json_format.option_keys(),
            num_bits={"enum": bits},
            granularity={"enum": list(rule.GRANULARITIES)},
            dtype={"enum": ["INT", "UINT", "FLOAT"]},
            block_size={"enum": [0, *rule.BLOCK_SIZES]},
            algorithm_params=options,
        )

    methods = level(json_format.ACTIVATION_OPTION_KEYS, range_method={"enum": list(RANGE_METHODS)})
    config = level(
        json_format.OP_CONFIG_KEYS,
        weight_tensor_config=tensor([*rule.WEIGHT_BITS, 16], level(json_format.option_keys())),
        activation_tensor_config=tensor([8, 16], methods),
        compute_precision={"enum": ["INTEGER", "FLOAT"]},
        min_weight_elements={"minimum": 0},
    )
    names = [rule.ANY_OP, *rule.VIRTUAL_OPS, *rule.RECIPE_OP_NAMES.values(), *OPERATORS.numbers]
    one = level(
        json_format.RULE_KEYS,
        operation={"pattern": f"^({'|'.join(names)})$".replace("*", r"\*")},
        op_config=config,
    )
    rules = {"type": "array", "items": {"$ref": "#/$defs/rule"}, "minItems": 1}
    schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "A tflite-quantizer recipe",
        "anyOf": [
            rules,
            {"$ref": "#/$defs/rule"},
            {"type": "object", "additionalProperties": {"anyOf": [rules, {"type": "string"}]}},
        ],
        "$defs": {"rule": one},
    }
    return json.dumps(schema, indent=2) + "\n"


PAGES = {"ops.md": ops_page, "recipe.schema.json": recipe_schema}

if __name__ == "__main__":
    for name, content in PAGES.items():
        Path(__file__).with_name(name).write_text(content(), encoding="utf-8")
