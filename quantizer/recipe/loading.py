"""Recipes from names, files and Python objects."""

import os
from collections.abc import Mapping, Sequence
from itertools import filterfalse
from pathlib import Path
from typing import Any

from tflite_quantizer.recipe.json_format import RULE_KEYS, rule_from_json, rule_to_json
from tflite_quantizer.recipe.rule import Rule
from tflite_quantizer.recipes import FOLDER
from tflite_quantizer.utils import limits
from tflite_quantizer.utils.errors import RecipeError, shown, unknown
from tflite_quantizer.utils.system.files import StrPath, read_json

DEFAULT_RECIPE, DEFAULT_STATIC_RECIPE = "dynamic_wi8_afp32", "static_wi8_ai8"
DEFAULT_SECTION = "default"

RuleLike = Rule | Mapping[str, Any]
RecipeLike = StrPath | RuleLike | Sequence[RuleLike]
Recipes = Mapping[str, tuple[Rule, ...]]
"""Rules by the type of a container's section. A plain recipe is the `DEFAULT_SECTION`'s."""


def recipe_names() -> list[str]:
    return sorted(file.stem for file in FOLDER.glob("*.json"))


def load_recipe(recipe: RecipeLike) -> list[Rule]:
    """The rules of a named recipe, a JSON file, or a list of `Rule`s or of their JSON objects."""
    return list(default_rules(load_recipes(recipe)))


def load_recipes(recipe: RecipeLike) -> Recipes:
    """A recipe, or a mapping from section types to recipes, whose files may be beside its own."""
    given, source, folder = _content(recipe, "the recipe", Path())
    if not _is_mapping(given):
        return {DEFAULT_SECTION: tuple(_rules(given, source))}
    if len(given) > limits.MAX_HEADER_ENTRIES:
        raise RecipeError(limits.over(source, limits.MAX_HEADER_ENTRIES, "section types"))
    loaded = {}
    for key, value in given.items():
        try:
            inner, name, _ = _content(value, "its recipe", folder)
            if _is_mapping(inner):
                raise RecipeError(f"{name} must be a list of rules, and is a mapping itself")
            loaded[str(key)] = tuple(_rules(inner, name))
        except RecipeError as error:
            raise RecipeError(f"{source}, section type {key!r}: {error}") from None
    return loaded


def default_rules(recipes: Recipes) -> tuple[Rule, ...]:
    """The rules for a bare model."""
    if DEFAULT_SECTION not in recipes:
        raise RecipeError(
            f"the recipe is for sections of a .litertlm container ({', '.join(recipes)}); "
            f"for a bare model, pass a plain recipe or add the key {DEFAULT_SECTION!r}"
        )
    return recipes[DEFAULT_SECTION]


def recipes_to_json(recipes: Recipes) -> Any:
    """A list of rules if that says it all, or else an object of them."""
    listed = {key: [rule_to_json(rule) for rule in rules] for key, rules in recipes.items()}
    return listed[DEFAULT_SECTION] if listed.keys() == {DEFAULT_SECTION} else listed


def _content(recipe: object, name: str, beside: Path) -> tuple[Any, str, Path]:
    """What a recipe holds, what to call it in a message, and its folder."""
    if not isinstance(recipe, str | os.PathLike):
        return recipe, name, beside
    path = locate(recipe, beside)
    return read_json(path, RecipeError, limits.MAX_RECIPE_BYTES), str(path), path.parent


def _is_mapping(given: object) -> bool:
    """A lone rule is an object too."""
    keys = {str(key).lower() for key in given} if isinstance(given, Mapping) else set()
    return bool(keys) and keys.isdisjoint(RULE_KEYS)


def locate(recipe: StrPath, beside: Path = Path()) -> Path:
    """A recipe's name wins over a file, and a file over the file name of a named recipe."""
    name, names = os.fspath(recipe), recipe_names()
    places = (beside / name, Path(name)) if name not in names else ()
    if files := list(filterfalse(os.path.isdir, filter(os.path.exists, places))):  # Pipes too.
        return files[0]
    stem = name.lower().removesuffix(".json").removesuffix("_recipe")
    if stem in names:
        return FOLDER / f"{stem}.json"
    if name.lstrip().startswith(("[", "{")):
        raise RecipeError("the recipe is JSON text; save it to a file, or pass json.loads(text)")
    if name.lower().endswith(".json") or Path(name).name != name:
        raise RecipeError(f"there is no recipe file {name}")
    raise RecipeError(f"{unknown('recipe', name, names)} (`tflq recipes` lists them)")


def _rules(given: object, source: str) -> list[Rule]:
    entries = [given] if isinstance(given, Rule | Mapping) else given
    if not isinstance(entries, Sequence) or isinstance(entries, str | bytes) or not entries:
        raise RecipeError(f"{source} must be a list of one or more rules, not {shown(given)}")
    if len(entries) > limits.MAX_RULES:
        raise RecipeError(limits.over(source, limits.MAX_RULES, "rules"))
    rules = []
    for number, entry in enumerate(entries, 1):
        try:
            rules.append(entry if isinstance(entry, Rule) else rule_from_json(entry))
        except RecipeError as error:
            raise RecipeError(f"{source}, rule {number}: {error}") from None
    return rules
