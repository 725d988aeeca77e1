"""A model as the user gave it: a path or bytes, of a `.tflite` file or of a container."""

import os
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, partial
from mmap import mmap
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tflite_quantizer.ops.operands import check_operands
from tflite_quantizer.recipe.loading import DEFAULT_SECTION, Recipes
from tflite_quantizer.recipe.rule import Rule
from tflite_quantizer.utils import limits
from tflite_quantizer.utils.errors import ModelError, expect
from tflite_quantizer.utils.graph.ir import Model
from tflite_quantizer.utils.modelfile.identify import is_bundle, is_container
from tflite_quantizer.utils.modelfile.reader import read_model
from tflite_quantizer.utils.modelfile.writer import ModelFile
from tflite_quantizer.utils.system.files import StrPath, as_path
from tflite_quantizer.utils.system.mapping import Bytes, map_file, sha256, unchanged
from tflite_quantizer.utils.text import quoted

if TYPE_CHECKING:
    from tflite_quantizer.utils.modelfile.bundle import Bundle, BundleFile
    from tflite_quantizer.utils.modelfile.container import Container, ContainerFile, Section

ModelLike = StrPath | bytes | bytearray | memoryview


@dataclass(frozen=True)
class Source:
    """One model. It has a `path` only if that file holds all of it and nothing else."""

    path: Path | None
    data: Bytes
    model: Model
    external: tuple[Bytes, ...] = ()  # Weights that are not in `data`.
    files: tuple[Path, ...] = ()  # What it was read from, if it has no `path`.

    @property
    def paths(self) -> list[Path]:
        """The files that no output may replace."""
        return [self.path] if self.path else list(self.files)

    @property
    def size(self) -> int:
        return sum(part.size for part in (self.data, *self.external))

    @cached_property
    def sha256(self) -> str:
        with unchanged(self.data, *self.external):
            return sha256(self.data, *self.external).hex()


@dataclass(frozen=True, eq=False)
class ModelSection:
    """A model at bytes `start` to `end` of an input. A bare model has the label ""."""

    label: str
    start: int
    end: int
    _read: Callable[[], Source]
    entry: "Section | None" = None

    @cached_property
    def source(self) -> Source:
        """Parsed on first use, so a section that is only copied need not be readable."""
        return self._read()

    @property
    def type(self) -> str:
        """The key of its recipe in a mapping."""
        return (self.entry and self.entry.model_type) or DEFAULT_SECTION

    @property
    def prefix(self) -> str:
        """The start of a message about this model."""
        return f"section {quoted(self.label)}: " if self.label else ""

    def rules(self, recipes: Recipes) -> tuple[Rule, ...]:
        return recipes.get(self.type, recipes.get(DEFAULT_SECTION, ()))


@dataclass(frozen=True)
class Input:
    """A container, or a bare model as a container of one section."""

    path: Path | None
    data: Bytes
    sections: tuple[ModelSection, ...]
    container: "Container | Bundle | None" = None

    @property
    def size(self) -> int:
        return self.data.size if self.container else self.sections[0].source.size

    def unchanged(self) -> AbstractContextManager[None]:
        """Raises if one of its files has been written to since it was opened."""
        read = (section.source for section in self.sections if "source" in vars(section))
        return unchanged(self.data, *(part for source in read for part in source.external))

    def with_files(
        self, files: Mapping[ModelSection, ModelFile]
    ) -> "ModelFile | ContainerFile | BundleFile":
        """The input's file, with these models in place of their sections."""
        if not (container := self.container):
            return files[self.sections[0]]
        changes: dict[Section, ModelFile | None] = {s.entry: f for s, f in files.items() if s.entry}
        others = [section for section in self.sections if section not in files]
        # Quantized models hold their own weights, so a weights section that only they read can go.
        unread = {container.weights_for(entry) for entry in changes}
        unread -= {container.weights_for(section.entry) for section in others if section.entry}
        return container.with_changes(changes | dict.fromkeys(filter(None, unread)))


def open_bytes(model: ModelLike) -> tuple[Path | None, Bytes]:
    if not isinstance(model, str | os.PathLike):
        buffers = bytes | bytearray | memoryview | mmap
        expect("a model", model, buffers, "a path or bytes", ModelError)
        view = memoryview(model)
        return None, np.frombuffer(view if view.c_contiguous else view.tobytes(), np.uint8)
    path = as_path(model, "a model", ModelError)
    try:
        if path.is_fifo() or path.is_char_device():
            raise ModelError(f"{model} is a pipe or a device; save the model to a file first")
        if path.stat().st_size > limits.MAX_MODEL_BYTES:
            raise ModelError(limits.over(str(model), limits.MAX_MODEL_BYTES, "bytes"))
        with path.open("rb") as file:
            return path.absolute(), map_file(file)
    except OSError as error:
        raise ModelError(f"cannot read {model}: {error.strerror}") from error


def open_source(model: ModelLike | Source) -> Source:
    """Open a `.tflite` model. A container is refused."""
    if isinstance(model, Source):
        return model
    path, data = open_bytes(model)
    return _read(path, data, str(model) if path else "the model")


def open_input(model: ModelLike | Source | Input) -> Input:
    """A bare model or a container, whichever its content says."""
    if isinstance(model, Input):
        return model
    if not isinstance(model, Source):
        path, data = open_bytes(model)
        name = str(model) if path else "the model"
        if is_container(data) or is_bundle(data):
            return _open_container(path, data, name)
        model = _read(path, data, name)
    source = model
    section = ModelSection("", 0, source.data.size, lambda: source)
    return Input(source.path, section.source.data, (section,))


def _open_container(path: Path | None, data: Bytes, name: str) -> Input:
    # Imported here, since bare models do not need them.
    from tflite_quantizer.utils.modelfile.bundle import read_bundle
    from tflite_quantizer.utils.modelfile.container import MODEL, read_container

    container = read_bundle(data, name) if is_bundle(data) else read_container(data, name)
    sections, seen = [], Counter[str]()
    for entry in (section for section in container.sections if section.kind == MODEL):
        label = entry.model_type or "model"
        while seen[label]:
            seen[label] += 1
            label = f"{label}#{seen[label]}"
        seen[label] = 1
        section = container.weights_for(entry)
        weights = container.content(section) if section else None
        title = f"the section {quoted(label)} of {name}"
        read = partial(_read, path, container.content(entry), title, weights, is_whole=False)
        sections.append(ModelSection(label, entry.start, entry.end, read, entry))
    if not sections:
        what = "a zip archive" if is_bundle(data) else "a container"
        raise ModelError(f"{name} is {what} without a TFLite model")
    return Input(path, data, tuple(sections), container)


def _read(
    path: Path | None, data: Bytes, name: str, weights: Bytes | None = None, is_whole: bool = True
) -> Source:
    files, external = [path] if path else [], []

    def open_group(group: str) -> Bytes:
        from tflite_quantizer.utils.modelfile.external import SECTION_GROUP, map_beside

        content = weights
        if content is None or group != SECTION_GROUP:
            file, content = map_beside(path, group)
            files.append(file)
        external.append(content)
        return content

    with unchanged(data):
        model = read_model(data, name, open_group, check_operands)
    own_path = path if is_whole and not external else None
    return Source(own_path, data, model, tuple(external), tuple(files))
