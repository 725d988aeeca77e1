"""Reads user data in any supported form once, checks it, and keeps it on disk as calls."""

import itertools
import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tflite_quantizer.algorithms.activations.observer import MASK_LEVEL, thinned
from tflite_quantizer.data import binding, recording
from tflite_quantizer.data.array_files import StoredArray, array_files, open_arrays
from tflite_quantizer.data.binding import Shape
from tflite_quantizer.utils import limits
from tflite_quantizer.utils.errors import DataError, expect_count, unknown
from tflite_quantizer.utils.graph.codes import Array
from tflite_quantizer.utils.graph.ir import Model, Signature
from tflite_quantizer.utils.grouping import group_by
from tflite_quantizer.utils.system.files import StrPath
from tflite_quantizer.utils.system.spool import Parked, Spool

LABELS = "labels"
# A quarter of the samples is held out for the check, within these bounds. A small set spares half.
# The finished model is calibrated on all of them, so more costs only time.
MIN_HELD_OUT, MAX_HELD_OUT = 8, 32
_GOLDEN = (5**0.5 - 1) / 2

DataLike = StrPath | Array | Mapping[str, Any] | Iterable[Any] | Callable[[], Iterable[Any]]
Given = Array | StoredArray
Feeds = Mapping[str, Any] | Sequence[Any]  # A value for each input, by name or by position.


@dataclass(frozen=True, slots=True)
class Size:
    """The values of one input in one sample, without those of a mask."""

    low: float
    high: float
    mean: float
    root_mean_square: float

    @classmethod
    def of(cls, values: Array) -> "Size | None":
        if values.dtype.kind not in "biuf" or not values.size:
            return None
        if (low := float(values.min())) <= MASK_LEVEL and (low < -1e8 or values.max() <= 0):
            return cls.of(values[values > MASK_LEVEL])
        some = thinned(values, 1 << 12)[0].astype(np.float64)
        return cls(low, float(values.max()), float(some.mean()), math.sqrt(some @ some / some.size))

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)


@dataclass(frozen=True, slots=True)
class Call:
    """One sample, with a value for each input of `entry`."""

    entry: Signature
    feeds: tuple[Parked, ...]
    label: Parked | None = None
    sizes: tuple[Size | None, ...] = ()  # Of each input that holds numbers.
    is_held_out: bool = False  # From the calibration of the model that the check scores.

    @property
    def peak(self) -> float:
        return max((size.peak for size in self.sizes if size), default=0.0)

    @property
    def has_stored_shapes(self) -> bool:
        return all(
            f.shape == t.shape for f, (_, t) in zip(self.feeds, self.entry.inputs, strict=True)
        )

    def load(self) -> list[Array]:
        return [value.load() for value in self.feeds]


def read_samples(data: DataLike, model: Model, limit: int | None = None) -> list[Call]:
    """The calls that `data` describes, in order: all of them, or `limit` for each signature."""
    expect_count("samples", limit, DataError)
    reader = _Reader(model, limit)
    reader.read(data, model.entry_points(), stacked=True)
    if not reader.calls:
        inputs = ", ".join(repr(name) for name, _ in model.entry_points()[0].inputs)
        raise DataError(f"the data holds no samples for the input {inputs}")
    return with_held_out(reader.calls)


def with_held_out(calls: Sequence[Call]) -> list[Call]:
    held_out = set[int]()
    for own in group_by(calls, lambda call: call.entry.key).values():
        count = MIN_HELD_OUT if len(own) >= 2 * MIN_HELD_OUT else len(own) // (2 if own[7:] else 4)
        held_out.update(map(id, spread_over(own, min(max(count, len(own) // 4), MAX_HELD_OUT))))
    return [replace(call, is_held_out=id(call) in held_out) for call in calls]


def spread_over(calls: Sequence[Call], count: int) -> list[Call]:
    """Up to `count` calls, one from each equal stretch of them. Its place in the stretch varies, so
    that data which repeats with a period is not sampled at one phase."""
    count = min(count, len(calls))
    ends = [len(calls) * at // count for at in range(count + 1)] if count > 0 else []
    stretches = enumerate(itertools.pairwise(ends), 1)
    return [
        calls[start + int((end - start) * (at * _GOLDEN % 1))] for at, (start, end) in stretches
    ]


def first_calls(calls: Sequence[Call], limit: int) -> list[Call]:
    """The first `limit` calls of each signature."""
    counts: Counter[str | None] = Counter()
    kept = []
    for call in calls:
        counts[call.entry.key] += 1
        if counts[call.entry.key] <= limit:
            kept.append(call)
    return kept


def _is_array(data: object) -> bool:
    """Tensors of TensorFlow, PyTorch and JAX count, and so do nested lists of numbers."""
    while isinstance(data, list | tuple) and data:
        if any(hasattr(item, "__array__") and np.ndim(item) for item in data):
            return False
        data = data[0]
    return isinstance(data, StoredArray | int | float) or hasattr(data, "__array__")


class _Reader:
    def __init__(self, model: Model, limit: int | None) -> None:
        self.model, self.limit = model, limit or math.inf
        self.spool = Spool()
        self.calls: list[Call] = []
        self.counts: Counter[str | None] = Counter()

    def read(self, data: Any, entries: Sequence[Signature], stacked: bool) -> None:
        """`stacked` is false inside a list, whose items are samples."""
        if isinstance(data, str | os.PathLike):
            self._read_path(Path(data), entries, stacked)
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

    def _read_path(self, path: Path, entries: Sequence[Signature], stacked: bool) -> None:
        for file in array_files(path) if path.is_dir() else [path]:
            if self._is_full(entries):
                return
            with open_arrays(file) as arrays:
                try:
                    if isinstance(arrays, dict) and recording.FORMAT_KEY in arrays:
                        self.read(recording.read_recording(arrays), entries, stacked=True)
                    else:
                        self.read(arrays, entries, stacked)
                except DataError as error:
                    named = str(file) in str(error)
                    raise DataError(str(error) if named else f"{file}: {error}") from None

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
            arrays = dict(data)
            labels = None if LABELS in inputs else arrays.pop(LABELS, None)
            self._add(arrays, labels, entries, stacked)

    def _add(self, given: Feeds, labels: Any, entries: Sequence[Signature], stacked: bool) -> None:
        """Give the arrays to every signature that they fit."""
        errors = []
        for entry in entries:
            try:
                arrays, shapes = self._fit(given, entry, stacked)
            except DataError as error:
                errors.append(f"{self._place(entry)}: {error}")
            else:
                self._park(entry, arrays, shapes, labels)
        if len(errors) == len(entries):
            raise DataError("; ".join(errors[:4]))

    def _place(self, entry: Signature) -> str:
        signature = f" of {entry.key!r}" if len(self.model.signatures) > 1 else ""
        return f"sample {self.counts[entry.key]}{signature}"

    def _fit(
        self, given: Feeds, entry: Signature, stacked: bool
    ) -> tuple[list[Given], list[Shape]]:
        if isinstance(given, Mapping):
            ordered = binding.by_name(entry, given)
        else:
            ordered = binding.by_position(entry, self.model.subgraphs[entry.subgraph].inputs, given)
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
        self, entry: Signature, arrays: list[Given], shapes: list[Shape], labels: Any
    ) -> None:
        count = _count(arrays[0], shapes[0]) if arrays else 1
        room = int(min(count, self.limit - self.counts[entry.key]))
        if len(self.calls) + room > limits.MAX_SAMPLES:
            excess = limits.over("the data", limits.MAX_SAMPLES, "samples")
            raise DataError(f"{excess}; take some with --samples (samples= in Python)")
        streams = [_pieces(array, shape) for array, shape in zip(arrays, shapes, strict=True)]
        answers: Iterator[Array | None] = itertools.repeat(None)
        if labels is not None and count:
            labels = labels if isinstance(labels, StoredArray) else np.asarray(labels)
            if not (size := math.prod(labels.shape)) or size % count:
                raise DataError(f"{size} labels do not go with {count} samples")
            answers = _pieces(labels, (size // count,))
        for _ in range(room):
            try:
                values = {
                    tensor: binding.converted(next(stream), name, tensor)
                    for stream, (name, tensor) in zip(streams, entry.inputs, strict=True)
                }
            except DataError as error:
                raise DataError(f"{self._place(entry)}: {error}") from None
            feeds = tuple(self.spool.park(values[t], t) for _, t in entry.inputs)
            sizes = tuple(Size.of(values[t]) for _, t in entry.inputs)
            label = None if (answer := next(answers)) is None else self.spool.park(answer)
            self.calls.append(Call(entry, feeds, label, sizes))
            self.counts[entry.key] += 1


def _count(array: Given, shape: Shape) -> int:
    return math.prod(array.shape) // max(math.prod(shape), 1)


def _pieces(array: Given, shape: Shape) -> Iterator[Array]:
    if isinstance(array, StoredArray):
        return array.pieces(shape)
    return map(np.asarray, array.reshape(-1, *shape))
