"""Reads user data in any supported form once, checks it, and keeps it on disk as calls."""

import itertools
import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tflite_quantizer.data import binding, recording, streams, tables
from tflite_quantizer.data.array_files import StoredArray, open_arrays
from tflite_quantizer.data.binding import Shape
from tflite_quantizer.data.calls import Call, Size, with_held_out
from tflite_quantizer.data.listing import SampleFile, sample_files
from tflite_quantizer.data.media import MEDIA, read_media
from tflite_quantizer.data.reading import Reading
from tflite_quantizer.data.spreadsheets import read_sheet
from tflite_quantizer.data.streams import Routes
from tflite_quantizer.utils import limits
from tflite_quantizer.utils.errors import DataError, unknown
from tflite_quantizer.utils.graph.codes import Array, from_real
from tflite_quantizer.utils.graph.ir import Model, Signature
from tflite_quantizer.utils.grouping import group_by
from tflite_quantizer.utils.system.files import StrPath
from tflite_quantizer.utils.system.spool import Spool
from tflite_quantizer.utils.text import quoted

LABELS = "labels"

DataLike = StrPath | Array | Mapping[str, Any] | Iterable[Any] | Callable[[], Iterable[Any]]
Given = Array | StoredArray
Feeds = Mapping[str, Any] | Sequence[Any]  # A value for each input, by name or by position.
Owners = Mapping[Signature, tuple[Model, Signature]]
"""For a model that stands for several: the one that each signature is of, and its own there."""


def read_samples(
    data: DataLike, model: Model, reading: Reading | None = None, owners: Owners | None = None
) -> list[Call]:
    """The calls that `data` describes, in order. The states of a stream are left at zero."""
    reader = _Reader(model, reading or Reading(), owners or {})
    reader.read(data, model.entry_points(), stacked=True)
    if not reader.calls:
        inputs = ", ".join(repr(name) for name, _ in model.entry_points()[0].inputs)
        raise DataError(f"the data holds no samples for the input {inputs}")
    return with_held_out(reader.calls)


@contextmanager
def _naming(file: Path) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(str(error) if str(file) in str(error) else f"{file}: {error}") from None


def _is_array(data: object) -> bool:
    """Tensors of TensorFlow, PyTorch and JAX count, and so do nested lists of numbers."""
    while isinstance(data, list | tuple) and data:
        if any(hasattr(item, "__array__") and np.ndim(item) for item in data):
            return False
        data = data[0]
    return isinstance(data, StoredArray | int | float) or hasattr(data, "__array__")


class _Reader:
    def __init__(self, model: Model, reading: Reading, owners: Owners) -> None:
        self.model, self.reading, self.limit = model, reading, reading.samples or math.inf
        self.owners = {entry: owners.get(entry, (model, entry)) for entry in model.entry_points()}
        self.links = {e: streams.linked_states(*own, reading.tie) for e, own in self.owners.items()}
        self.spool = Spool()
        self.calls: list[Call] = []
        self.counts: Counter[str | None] = Counter()
        self.streaming: dict[Signature, Routes] = {}

    def read(self, data: Any, entries: Sequence[Signature], stacked: bool) -> None:
        """`stacked` is false inside a list, whose items are samples."""
        if isinstance(data, str | os.PathLike):
            self._read_paths([data], entries, stacked)
        elif (
            isinstance(data, list) and data and all(isinstance(p, str | os.PathLike) for p in data)
        ):
            self._read_paths(data, entries, stacked)
        elif isinstance(data, Mapping):
            self._read_mapping(data, entries, stacked)
        elif _is_array(data):
            self._add([data], None, entries, stacked)
        elif callable(data):
            self.read(data(), entries, stacked)
        elif not isinstance(data, Iterable) or isinstance(data, bytes):
            raise DataError(f"expected arrays, a path or an iterable, not {type(data).__name__}")
        elif stacked:
            for item in data:
                self.read(item, entries, stacked=isinstance(item, str | os.PathLike))
                if self._is_full(entries):
                    break
        elif len(item := list(data)) == 2 and isinstance(item[0], str):  # (signature, sample)
            self.read(item[1], [self._entry(item[0])], stacked=False)
        else:
            self._add(item, None, entries, stacked=False)

    def _is_full(self, entries: Sequence[Signature]) -> bool:
        return all(self.counts[entry.key] >= self.limit for entry in entries)

    def _entry(self, key: str) -> Signature:
        entries = {entry.key or "serving_default": entry for entry in self.model.entry_points()}
        if key not in entries:
            raise DataError(unknown("signature", key, entries))
        return entries[key]

    def _read_paths(
        self, paths: Sequence[StrPath], entries: Sequence[Signature], stacked: bool
    ) -> None:
        listed = (file for path in paths for file in sample_files(Path(path)))
        for kind, files in group_by(listed, lambda file: file.kind).items():
            if kind in MEDIA:
                self._read_media(kind, files, entries)
            for file in () if kind in MEDIA else files:
                if self._is_full(entries):
                    return
                with _naming(file.path):
                    if kind == "tables":
                        self._read_table(file.path, entries)
                    else:
                        self._read_arrays(file.path, entries, stacked)

    def _read_arrays(self, file: Path, entries: Sequence[Signature], stacked: bool) -> None:
        with open_arrays(file) as arrays:
            if isinstance(arrays, dict) and recording.FORMAT_KEY in arrays:
                self.read(recording.read_recording(arrays), entries, stacked=True)
            else:
                self.read(arrays, entries, stacked)

    def _read_media(
        self, kind: str, files: Sequence[SampleFile], entries: Sequence[Signature]
    ) -> None:
        """They go to each signature that has an input for them, and beside it only states."""
        takers = {
            entry: at
            for entry in entries
            for at, (_, tensor) in list(enumerate(entry.inputs))[::-1]
            if MEDIA[kind].takes(tensor) and at not in self.links[entry]
            if self._states(entry, [at]) is not None
        }
        if not takers:
            ports = (
                f"{quoted(n)} takes {t.type.lower()}{list(t.shape)}" for n, t in entries[0].inputs
            )
            raise DataError(
                f"{kind} such as {files[0].path} cannot feed a model whose input "
                f"{' and '.join(itertools.islice(ports, 4))}; give arrays in a .npz file"
            )
        for entry, at in takers.items():
            for file, values, labels in read_media(files, *self.owners[entry], at, self.reading):
                with _naming(file):
                    self._add({entry.inputs[at][0]: values}, labels, [entry], stacked=True)

    def _read_table(self, file: Path, entries: Sequence[Signature]) -> None:
        sheet, errors = read_sheet(file), []
        for entry in entries:
            inputs = [port for at, port in enumerate(entry.inputs) if at not in self.links[entry]]
            before = self.counts[entry.key]
            try:
                for feeds, labels in tables.read(
                    sheet, inputs, *self.owners[entry], self.reading.labels
                ):
                    if self._is_full([entry]):
                        break
                    self._add(feeds, labels, [entry], stacked=False)
            except DataError as error:
                if self.counts[entry.key] > before:
                    raise
                errors.append(error)
        if len(errors) == len(entries):
            raise errors[0]

    def _read_mapping(
        self, data: Mapping[Any, Any], entries: Sequence[Signature], stacked: bool
    ) -> None:
        keys = {entry.key or "serving_default" for entry in entries}
        inputs = {name for entry in entries for name, _ in entry.inputs}
        nested = any(
            isinstance(value, Mapping | Iterator)
            or (isinstance(value, list) and value and isinstance(value[0], Mapping))
            for value in data.values()
        )
        if nested or (data and keys.issuperset(data) and inputs.isdisjoint(data)):
            for key, value in data.items():
                entry = entries[0] if key is None else self._entry(key)
                self.read(value, [entry], stacked)
        elif data and inputs.isdisjoint(data) and keys >= {str(k).split("/")[0] for k in data}:
            groups: defaultdict[str, dict[str, Any]] = defaultdict(dict)
            for path, value in data.items():  # The form for files: "signature/input".
                key, _, name = str(path).partition("/")
                groups[key][name] = value
            self._read_mapping(groups, entries, stacked)
        elif data:
            arrays, name = dict(data), self.reading.labels or LABELS
            if self.reading.labels and name not in arrays:
                raise DataError(unknown("array of labels", name, map(str, arrays)))
            labels = None if name in inputs else arrays.pop(name, None)
            self._add(arrays, labels, entries, stacked)

    def _add(self, given: Feeds, labels: Any, entries: Sequence[Signature], stacked: bool) -> None:
        """Give the arrays to every signature that they fit."""
        errors = []
        for entry in entries:
            try:
                states = self._left_out(given, entry, stacked)
                arrays, shapes = self._fit(given, _without(entry, states), stacked)
            except DataError as error:
                errors.append(f"{self._place(entry)}: {error}")
            else:
                self._park(entry, states, arrays, shapes, labels)
        if len(errors) == len(entries):
            raise DataError("; ".join(errors[:4]))

    def _states(self, entry: Signature, signals: Sequence[int]) -> Routes | None:
        """What feeds all inputs but `signals`, or None if some of them are no states."""
        missing = [at for at in range(len(entry.inputs)) if at not in signals]
        if (known := self.streaming.get(entry, {})).keys() == set(missing):
            return known
        found = {at: self.links[entry][at] for at in missing if at in self.links[entry]}
        found = found or streams.likely_states(*self.owners[entry], missing)
        return found if len(found) == len(missing) else None

    def _left_out(self, given: Feeds, entry: Signature, stacked: bool) -> Routes:
        """The states that have no values in `given`, if nothing else is missing."""
        if len(given) >= len(entry.inputs):
            return {}
        ports, names = list(enumerate(entry.inputs)), given if isinstance(given, Mapping) else ()
        options = [[at for at, (name, t) in ports if name in names or t.name in names]]
        options.append([at for at, _ in ports if at not in self.links[entry]])
        options += [[at] for at, _ in ports]
        for signals in (own for own in options if len(own) == len(given)):
            if states := self._states(entry, signals):
                with suppress(DataError):
                    self._fit(given, _without(entry, states), stacked)
                    return states
                if signals in options[:2]:  # Then the fault is in the signal.
                    return states
        return {}

    def _place(self, entry: Signature) -> str:
        signature = f" of {entry.key!r}" if len(self.model.signatures) > 1 else ""
        return f"sample {self.counts[entry.key]}{signature}"

    def _fit(
        self, given: Feeds, entry: Signature, stacked: bool
    ) -> tuple[list[Given], list[Shape]]:
        if isinstance(given, Mapping):
            ordered = binding.by_name(entry, given)
        else:
            own = {tensor for _, tensor in entry.inputs}
            inputs = [t for t in self.model.subgraphs[entry.subgraph].inputs if t in own]
            ordered = binding.by_position(entry, inputs, given)
        try:
            arrays = [a if isinstance(a, StoredArray) else np.asarray(a) for a in ordered]
        except ValueError:
            raise DataError("samples of different shapes must come as a list of samples") from None
        shapes = [
            binding.sample_shape(array.shape, name, tensor, stacked)
            for array, (name, tensor) in zip(arrays, entry.inputs, strict=True)
        ]
        counts = dict(zip((n for n, _ in entry.inputs), map(_count, arrays, shapes), strict=True))
        if len(set(counts.values())) > 1:
            raise DataError(f"the inputs have different numbers of samples: {counts}")
        return arrays, shapes

    def _park(
        self,
        entry: Signature,
        states: Routes,
        arrays: list[Given],
        shapes: list[Shape],
        labels: Any,
    ) -> None:
        count = _count(arrays[0], shapes[0]) if arrays else 1
        room = int(min(count, self.limit - self.counts[entry.key]))
        if len(self.calls) + room > limits.MAX_SAMPLES:
            excess = limits.over("the data", limits.MAX_SAMPLES, "samples")
            raise DataError(f"{excess}; take some with --samples (samples= in Python)")
        pieces = [_pieces(array, shape) for array, shape in zip(arrays, shapes, strict=True)]
        answers: Iterator[Array | None] = itertools.repeat(None)
        if labels is not None and count:
            labels = labels if isinstance(labels, StoredArray) else np.asarray(labels)
            if not (size := math.prod(labels.shape)) or size % count:
                raise DataError(f"{size} labels do not go with {count} samples")
            answers = _pieces(labels, (size // count,))
        zeros = {t: from_real(np.zeros(t.shape), t) for t in (entry.inputs[at][1] for at in states)}
        if states and entry not in self.streaming and not self.links[entry]:
            streams.tell_likely(entry, states)
        for number in range(room):
            try:
                values = zeros | {
                    tensor: binding.converted(next(stream), name, tensor)
                    for stream, (name, tensor) in zip(
                        pieces, _without(entry, states).inputs, strict=True
                    )
                }
            except DataError as error:
                raise DataError(f"{self._place(entry)}: {error}") from None
            feeds = tuple(self.spool.park(values[t], t) for _, t in entry.inputs)
            sizes = tuple(None if t in zeros else Size.of(values[t]) for _, t in entry.inputs)
            label = None if (answer := next(answers)) is None else self.spool.park(answer)
            # An array of several samples is a stream of its own. Single samples make one together.
            goes_on = number or (count == 1 and self.streaming.get(entry) == states)
            carried = tuple(states.items()) if goes_on else ()
            self.calls.append(
                Call(entry, feeds, label, sizes, carried=carried, number=self.counts[entry.key])
            )
            self.streaming |= {entry: states} if states else {}
            self.counts[entry.key] += 1


def _without(entry: Signature, states: Routes) -> Signature:
    return replace(entry, inputs=tuple(p for at, p in enumerate(entry.inputs) if at not in states))


def _count(array: Given, shape: Shape) -> int:
    return math.prod(array.shape) // max(math.prod(shape), 1)


def _pieces(array: Given, shape: Shape) -> Iterator[Array]:
    if isinstance(array, StoredArray):
        return array.pieces(shape)
    return map(np.asarray, array.reshape(-1, *shape))
