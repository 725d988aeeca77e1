"""From whatever the user passed as calibration to samples and statistics."""

import copy
import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tflite_quantizer.calibration import statistics as formats
from tflite_quantizer.calibration.observation import observe
from tflite_quantizer.calibration.statistics import Statistics
from tflite_quantizer.data.array_files import rereadable
from tflite_quantizer.data.samples import Call, DataLike, read_samples
from tflite_quantizer.execution.runtime import require_runtime
from tflite_quantizer.source import Source
from tflite_quantizer.utils.errors import DataError
from tflite_quantizer.utils.system import log
from tflite_quantizer.utils.system.files import read_json


class Calibration:
    """Saved statistics, samples, or both. The model runs only when its statistics are needed."""

    made_up = ""  # What the samples are, if they are not the user's.

    def __init__(self, source: Source, given: DataLike | Statistics, limit: int | None) -> None:
        self.source = source
        is_files = isinstance(given, list | tuple) and all(
            isinstance(item, str | os.PathLike | Statistics) for item in given
        )
        items: list[Any] = [*given] if isinstance(given, list | tuple) and is_files else [given]
        with ExitStack() as stack:
            self._read([stack.enter_context(rereadable(item)) for item in items], is_files, limit)

    @classmethod
    def of_made_up(cls, source: Source, calls: list[Call], description: str) -> "Calibration":
        new = cls.__new__(cls).narrowed(source, [], calls)
        new.made_up = description
        return new

    def _read(self, items: list[Any], is_files: bool, limit: int | None) -> None:
        known = [self._as_statistics(item) for item in items]
        self.saved = [statistics for statistics in known if statistics]
        for statistics in self.saved:
            statistics.bind(self.source)
        data = [item for item, statistics in zip(items, known, strict=True) if not statistics]
        self.fresh: list[Call] = []
        if data or not self.saved:
            require_runtime()
            self.fresh = read_samples(data if is_files else data[0], self.source.model, limit)

    @property
    def calls(self) -> Sequence[Call]:
        return [*(c for saved in self.saved for c in saved.calls_for(self.source)), *self.fresh]

    def statistics(self, everything: bool = True) -> Statistics:
        """Without `everything`, only the channels of the inputs of weight ops are observed."""
        parts = list(self.saved)
        if calls := self.fresh:
            with log.step(f"calibrate on {len(calls)} samples"):
                seen, rest = observe(self.source.model, calls, everything)
            parts.append(Statistics.of(self.source, seen, calls, len(calls), rest))
        return parts[0].merge(*parts[1:])

    def narrowed(self, source: Source, saved: list[Statistics], fresh: list[Call]) -> "Calibration":
        """A copy with only the statistics and samples of one model in a container."""
        part = copy.copy(self)
        part.source, part.saved, part.fresh = source, saved, fresh
        return part

    def _as_statistics(self, item: Any) -> Statistics | None:
        if isinstance(item, str | os.PathLike) and not (path := Path(item)).is_dir():
            if path.suffix.lower() != ".json":
                return formats.read_saved(path)
            item = read_json(path, DataError)
            if not formats.is_named_ranges(item):
                raise DataError(f"{path} is not a calibration result of litert-quantizer")
        if formats.is_named_ranges(item):
            return formats.from_named_ranges(item, self.source)
        return item if isinstance(item, Statistics) else None
