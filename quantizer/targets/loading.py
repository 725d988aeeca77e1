"""Finds and reads profiles: ours by name, and a user's by path."""

import json
import os
from collections import abc
from contextlib import suppress
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from tflite_quantizer.ops.table import OPS
from tflite_quantizer.recipe.rule import ANY_OP
from tflite_quantizer.targets import costs
from tflite_quantizer.targets.profile import LOWERED, Fallback, Kernel, Support, Target
from tflite_quantizer.targets.versions import releases
from tflite_quantizer.utils import limits
from tflite_quantizer.utils.errors import TargetError, shown, unknown
from tflite_quantizer.utils.modelfile.schema import OPERATORS
from tflite_quantizer.utils.system.files import StrPath, read_json

DEFAULT_TARGET = "cpu"  # Also where calibration and probes run.
FORMAT_VERSION = 1
FOLDER = Path(__file__).parent
Json = dict[str, Any]
TargetLike = StrPath | Target


def target_names() -> list[str]:
    return sorted(file.stem for file in FOLDER.glob("*.json"))


def find_target(target: TargetLike = DEFAULT_TARGET) -> Target:
    if isinstance(target, Target):
        return target
    path = locate(target)
    return _ours(path.stem) if path.parent == FOLDER else _target(path.stem, _checked(path))


def locate(target: object) -> Path:
    """The file of one of our names, in any letter case, or else the user's."""
    if isinstance(target, str) and (name := target.strip().lower()) in target_names():
        return FOLDER / f"{name}.json"
    if isinstance(target, str | os.PathLike) and (Path(target).suffix or os.path.exists(target)):  # noqa: PTH110 (a long name is no error)
        return Path(target)
    raise TargetError(f"{unknown('target', target, target_names())} (or give a JSON file)")


@cache
def _ours(name: str) -> Target:
    """The tests check these, so that a run need not."""
    return _target(name, _json(FOLDER / f"{name}.json"))


def _json(path: Path) -> Any:
    return read_json(path, TargetError, limits.MAX_RECIPE_BYTES)


def _inherited(own: Json) -> Json:
    """A profile's entries follow those of the one that it extends. What was run is its own."""
    if "extends" not in own:
        return own
    base = _inherited(_json(FOLDER / f"{own['extends']}.json")) | {"ran": "", "read": ""}
    joined = {"ops": base["ops"] + own.get("ops", [])}
    return base | own | joined | {"fallback": base["fallback"] | own.get("fallback", {})}


def _target(name: str, own: Json) -> Target:
    given = {k: v for k, v in _inherited(own).items() if k not in ("version", "extends")}
    given["also_on"] = given.get("also_on") and _ours(given["also_on"])
    given["fallback"] = Fallback(**given["fallback"])
    return Target(name, **given)


def _checked(path: Path) -> Json:
    """A user's profile, with each word in our spelling."""
    own = _json(path)
    if not isinstance(own, dict) or "version" not in own:
        raise TargetError(f'{path} is no profile: it must be an object with "version": 1')
    if _unquoted(own["version"]) != FORMAT_VERSION:
        found = shown(own["version"])
        raise TargetError(f"{path} has format version {found}; upgrade tflite-quantizer")
    try:
        own = _conformed(own, _shape(), "the profile")
        whole: Json = {"name": path.stem} | _inherited(own)
        _require(Target, whole)
        _require(Fallback, whole["fallback"])
        for entry in own.get("ops", ()):
            _check_entry(entry)
        if whole.get("bias_bits", 32) < 32:
            raise TargetError("bias_bits must be at least 32")
    except TargetError as error:
        raise TargetError(f"{path}: {error}") from None
    checked: Json = own
    return checked


def _shape() -> Json:
    """What each key may hold: a type, an object of those, a list of one, or a set of words."""
    kinds = {ANY_OP, "FLEX", *OPERATORS.numbers}
    own = {key: hint for key, hint in get_type_hints(Target).items() if key != "name"}
    return own | {
        "version": int,
        "extends": set(target_names()),
        "also_on": {None, *target_names()},
        "costs": {None, *costs.table_names()},
        "oldest_release": {None, *releases()},
        "safe_from": {None, *releases()},
        "ops": [get_type_hints(Support) | {"kinds": [kinds], "weights": abc.Mapping[Kernel, str]}],
    }


def _conformed(value: Any, shape: Any, key: str) -> Any:
    origin, parts = get_origin(shape), get_args(shape)
    if origin in (Union, UnionType):
        return value if value is None else _conformed(value, parts[0], key)
    if origin is Literal or isinstance(shape, set):
        words = {str(word).lower(): word for word in parts or shape}
        if str(value).strip().lower() not in words:
            raise TargetError(
                unknown(
                    "key" if key == "a key" else f"value of {key}",
                    value,
                    filter(None, words.values()),
                )
            )
        return words[str(value).strip().lower()]
    if is_dataclass(shape):
        shape = get_type_hints(shape)
    wanted = {abc.Sequence: list, abc.Mapping: dict, None: shape}[origin]
    wanted = wanted if isinstance(wanted, type) else type(wanted)
    value = _unquoted(value) if wanted in (bool, int, float) else value
    if type(value) is not wanted and (type(value), wanted) != (int, float):
        raise TargetError(f"{key} must be {_KINDS[wanted]}, not {shown(value)}")
    if wanted is list:
        return [_conformed(item, (parts or shape)[0], key) for item in value]
    if wanted is dict:
        keys = {
            name: _conformed(name, parts[0] if parts else set(shape), "a key") for name in value
        }
        return {
            own: _conformed(value[name], parts[1] if parts else shape[own], own)
            for name, own in keys.items()
        }
    return value


def _unquoted(value: Any) -> Any:
    """A number or a truth value, however it was written: 1, 1.0 or "1"."""
    with suppress(ValueError, RecursionError):
        value = json.loads(value.lower()) if isinstance(value, str) else value
    return int(value) if isinstance(value, float) and value.is_integer() else value


_KINDS = {
    list: "a list",
    dict: "an object",
    str: "text",
    bool: "true or false",
    int: "a whole number",
    float: "a number",
}


def _require(kind: type, given: Json) -> None:
    for field in fields(kind):
        if field.name not in given and field.default is field.default_factory is MISSING:
            raise TargetError(f'it lacks the key "{field.name}"; add that, or "extends"')


def _check_entry(entry: Json) -> None:
    if not entry.get("kinds"):
        raise TargetError('each entry of ops needs "kinds"')
    if not all(key.isdecimal() for key in entry.get("operand_types", ())):
        raise TargetError("the keys of operand_types must be the numbers of operands")
    for kind in entry["kinds"]:
        if entry.get("lowered") and kind not in LOWERED:
            raise TargetError(f"{kind} cannot be lowered; only {', '.join(LOWERED)} can")
        layout = OPS[kind].weights if kind in OPS else None
        for mode, formats in entry.get("weights", {}).items():
            known = layout.kernels.get(mode, "") if layout else ""
            if more := set(formats.split()) - set(known.split()):
                raise TargetError(f"no {mode} kernel of {kind} takes the weights {min(more)!r}")
