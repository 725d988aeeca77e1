"""From whatever the user passed as calibration to samples and statistics."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tflite_quantizer.calibration import statistics as formats
from tflite_quantizer.calibration.observation import observe
from tflite_quantizer.calibration.statistics import Statistics
from tflite_quantizer.data.array_files import rereadable
from tflite_quantizer.data.calls import Call
from tflite_quantizer.data.listing import spread_over
from tflite_quantizer.data.reading import Reading
from tflite_quantizer.data.samples import DataLike, Owners, read_samples
from tflite_quantizer.execution.runtime import require_runtime
from tflite_quantizer.ops.macs import macs
from tflite_quantizer.source import Source
from tflite_quantizer.utils.errors import DataError
from tflite_quantizer.utils.graph.ir import Model
from tflite_quantizer.utils.grouping import group_by
from tflite_quantizer.utils.system import log
from tflite_quantizer.utils.system.files import read_json, sample_kind

# A channel's mean size settles early. A model that takes this much work has seen many values.
MEANS_MACS, MEANS_SAMPLES = 10**11, 8
READ_MACS = 8  # What reading a weight costs, which is most of a decode step.


@dataclass(frozen=True)
class Calibration:
    """Saved statistics, samples, or both. The model runs only when its statistics are needed."""

    source: Source
    saved: Sequence[Statistics] = ()
    fresh: Sequence[Call] = ()
    made_up: str = ""  # What the samples are, if they are not the user's.

    @property
    def calls(self) -> Sequence[Call]:
        return [*(c for saved in self.saved for c in saved.calls_for(self.source)), *self.fresh]

    def statistics(self, everything: bool = True, is_rough: bool = False) -> Statistics:
        """Without `everything`, only the channels of the inputs of weight ops are observed. If it
        `is_rough` too, as will do ahead of fitting, a large model sees only some of the samples."""
        parts = list(self.saved)
        if calls := self.fresh:
            some = (
                _enough_for_means(self.source.model, calls)
                if is_rough and not everything
                else calls
            )
            with log.step(f"calibrate on {len(some)} samples"):
                seen, rest = observe(self.source.model, some, everything)
            parts.append(Statistics.of(self.source, seen, calls, len(calls), rest))
        return parts[0].merge(*parts[1:])


def _enough_for_means(model: Model, calls: Sequence[Call]) -> list[Call]:
    kept = set[int]()
    for index, own in group_by(calls, lambda call: call.entry.subgraph).items():
        graph = model.subgraphs[index]
        work = sum(map(macs, graph.ops)) + READ_MACS * sum(
            t.size for t in graph.tensors if t.data is not None
        )
        kept.update(map(id, spread_over(own, max(MEANS_MACS // (work + 1), MEANS_SAMPLES))))
    return [call for call in calls if id(call) in kept]


def read_calibration(
    source: Source, given: DataLike | Statistics, reading: Reading, owners: Owners
) -> Calibration:
    is_files = is_file_list(given)
    with ExitStack() as stack:
        listed: list[Any] = [*given] if isinstance(given, list | tuple) and is_files else [given]
        items = [stack.enter_context(rereadable(item)) for item in listed]
        known = [_as_statistics(item, source) for item in items]
        saved = [statistics for statistics in known if statistics]
        for statistics in saved:
            statistics.bind(source)
        data = [item for item, statistics in zip(items, known, strict=True) if not statistics]
        if saved and not data:
            return Calibration(source, saved)
        require_runtime()
        calls = read_samples(data if is_files else data[0], source.model, reading, owners)
        return Calibration(source, saved, calls)


def is_file_list(given: object) -> bool:
    return isinstance(given, list | tuple) and all(
        isinstance(item, str | os.PathLike | Statistics) for item in given
    )


def _as_statistics(item: Any, source: Source) -> Statistics | None:
    if isinstance(item, str | os.PathLike) and not (path := Path(item)).is_dir():
        if path.suffix.lower() != ".json":
            return formats.read_saved(path) if sample_kind(path) in (None, "arrays") else None
        item = read_json(path, DataError)
        if not formats.is_named_ranges(item):
            raise DataError(f"{path} is not a calibration result of litert-quantizer")
    if formats.is_named_ranges(item):
        return formats.from_named_ranges(item, source)
    return item if isinstance(item, Statistics) else None
