"""Weights that a model keeps elsewhere: in files beside it, or in a section of its container."""

from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from tflite_quantizer.utils.errors import ModelError
from tflite_quantizer.utils.system.mapping import Bytes, map_file
from tflite_quantizer.utils.text import quoted

OpenGroup = Callable[[str], Bytes]
"""Gives all the bytes of a group of external buffers, by the group's name."""

SECTION_GROUP = "tflite_weights"  # LiteRT-LM serves this group from the weights section.
_PLAIN_PACKINGS = ("", "unpacked")


def take_in(fields: dict[str, Any], buffers: list[Bytes | None], open_group: OpenGroup) -> None:
    """Turn the external buffers among a model's fields into ordinary ones."""
    groups = [group.get("name", "") for group in fields.pop("external_buffer_groups", ())]
    tables = {table.get("id", 0): table for table in fields.pop("external_buffers", ())[::-1]}
    opened = cache(open_group)

    @cache  # Tensors that name the same bytes share one buffer.
    def buffer(group: int, offset: int, length: int) -> int:
        if group >= len(groups):
            raise IndexError(f"there is no group {group} of external buffers")
        data = opened(groups[group])
        if offset + length > data.size:
            raise ModelError(
                f"its weights in {quoted(groups[group])} are cut short; download them again"
            )
        buffers.append(data[offset : offset + length])
        return len(buffers) - 1

    for graph in fields.get("subgraphs", ()):
        for tensor in graph.get("tensors", ()):
            if number := tensor.pop("external_buffer", 0):
                tensor["buffer"] = buffer(*_place(tables, number))


def _place(tables: Mapping[int, Mapping[str, Any]], number: int) -> tuple[int, ...]:
    if (table := tables.get(number)) is None:
        raise IndexError(f"there is no external buffer {number}")
    if (packing := table.get("packing", "")) not in _PLAIN_PACKINGS:
        raise ModelError(
            f"its external weights are packed as {quoted(packing)} for one backend; "
            "pass the model as it was before that step"
        )
    return tuple(table.get(field, 0) for field in ("group", "offset", "length"))


def map_beside(model: Path | None, name: str) -> tuple[Path, Bytes]:
    """A file of weights. The name comes from the model, so it must not lead out of its folder."""
    about = f"its weights are in the file {quoted(name)}"
    if model is None:
        raise ModelError(f"{about}; pass the model as a path, with that file beside it")
    try:
        folder = model.parent.resolve()
        path = (folder / name).resolve()
        if not path.is_relative_to(folder):
            problem = "leads out of the model's folder; only files inside it are read"
        elif not path.is_file():
            problem = "is missing; put it beside the model"
        else:
            with path.open("rb") as file:
                return path, map_file(file)
    except (OSError, RuntimeError, ValueError) as error:
        problem = f"cannot be read: {getattr(error, 'strerror', None) or 'the name is no path'}"
    raise ModelError(f"{about}, which {problem}")
