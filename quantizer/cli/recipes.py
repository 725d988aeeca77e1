"""`tflq recipes`"""

import argparse
import json

from tflite_quantizer.cli.options import Output
from tflite_quantizer.recipe import loading
from tflite_quantizer.recipe.rule import ANY_OP, Rule
from tflite_quantizer.utils import text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="print this recipe, ready to edit")


def run(arguments: argparse.Namespace) -> Output:
    if arguments.name:
        rules = loading.recipes_to_json(loading.load_recipes(arguments.name))
        if arguments.json:
            return {"name": arguments.name, "rules": rules}
        return json.dumps(rules, indent=2)
    described = {name: _describe_all(name) for name in loading.recipe_names()}
    return {"recipes": described} if arguments.json else "\n".join(text.table(described.items()))


def _describe_all(name: str) -> str:
    return ". ".join(
        f"{section}: " * (section != loading.DEFAULT_SECTION) + "; ".join(map(_describe, rules))
        for section, rules in loading.load_recipes(name).items()
    )


def _describe(rule: Rule) -> str:
    form = rule.form.describe() if rule.form else "float"
    if rule.min_weight_elements:
        form += f", from {rule.min_weight_elements:,} elements"
    if rule.regex != ".*":
        form += f" for {rule.regex!r}"
    return form if rule.operation == ANY_OP else f"{rule.operation} {form}"
