"""From the names of classes, as subfolders or table cells have them, to a model's numbers."""

import io
import unicodedata
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import suppress

from tflite_quantizer.utils.graph.ir import Model, Signature

MAX_LIST_BYTES = 1 << 22


def class_numbers(names: Collection[str], model: Model, entry: Signature) -> dict[str, int]:
    """By the model's own list of labels, or as the numbers that they are, or in alphabetical
    order, as Keras and PyTorch count. Empty if the names fit the model in none of these ways."""
    counts = {max((*tensor.shape[-1:], 2)) for _, tensor in entry.outputs}
    if not all(names):
        return {}
    for listed in _label_lists(model):
        if len(listed) in counts and all(_plain(name) in listed for name in names):
            return {name: listed.index(_plain(name)) for name in names}
    if all(name.isdecimal() and int(name[:12]) < max(counts, default=0) for name in names):
        return {name: int(name) for name in names}
    spellings = {_plain(name): name for name in sorted(names, reverse=True)}
    ordered = sorted(spellings, key=spellings.__getitem__)
    return {name: ordered.index(_plain(name)) for name in names} if len(ordered) in counts else {}


def _plain(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().casefold().replace("_", " ")


def _label_lists(model: Model) -> Iterator[list[str]]:
    if model.archive is None:
        return
    damage = (zipfile.BadZipFile, zlib.error, RuntimeError, ValueError, EOFError)
    with suppress(*damage), zipfile.ZipFile(io.BytesIO(model.archive)) as archive:
        for member in archive.infolist():
            with archive.open(member) as file:
                content = file.read(MAX_LIST_BYTES).decode("utf-8-sig", "replace")
            yield list(map(_plain, content.splitlines()))
