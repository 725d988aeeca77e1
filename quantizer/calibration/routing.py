"""Calibration for an input of several models, whose signatures are read as those of one."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tflite_quantizer.calibration.calibrate import Calibration, is_file_list, read_calibration
from tflite_quantizer.calibration.observation import Seen
from tflite_quantizer.calibration.statistics import Statistics
from tflite_quantizer.data.calls import Call
from tflite_quantizer.data.listing import sample_files
from tflite_quantizer.data.reading import Reading
from tflite_quantizer.data.samples import DataLike
from tflite_quantizer.execution.outputs import with_states
from tflite_quantizer.source import Input, ModelSection, Source
from tflite_quantizer.utils.errors import DataError
from tflite_quantizer.utils.graph.ir import Model, Signature, Subgraph


class Routes:
    """Maps signature keys to sections. A key that several sections have is spelt "label:key"."""

    def __init__(self, given: Input) -> None:
        self.given, self.sections = given, given.sections
        self.targets: dict[str, tuple[ModelSection, Signature]] = {}
        sources = [section.source for section in given.sections]
        uses = Counter(_key(entry) for source in sources for entry in source.model.entry_points())
        graphs: list[Subgraph] = []
        self.owners: dict[Signature, tuple[Model, Signature]] = {}
        for section, source in zip(given.sections, sources, strict=True):
            for entry in source.model.entry_points():
                key = f"{section.label}:" * (uses[_key(entry)] > 1) + _key(entry)
                self.targets[key] = section, entry
                joined = replace(entry, key=key, subgraph=len(graphs) + entry.subgraph)
                self.owners[joined] = source.model, entry
            graphs += source.model.subgraphs
        # It only names and numbers the tensors of all sections, and is never run.
        joint = Model(tuple(graphs), tuple(self.owners))
        files = tuple(path for source in sources for path in source.paths)
        self.whole = sources[0] if len(sources) == 1 else Source(None, given.data, joint, (), files)

    def calibrations(
        self, data: DataLike | Statistics, reading: Reading
    ) -> dict[ModelSection, Calibration]:
        """A calibration for each section that the data covers. The data is read once."""
        texts, rest = texts_among(data)
        parts = (
            {}
            if rest is None
            else self._split(read_calibration(self.whole, rest, reading, self.owners))
        )
        if texts:
            from tflite_quantizer.language.texts import read_text  # Other samples skip it.

            text = read_text(self.given, texts, reading, is_varied=True)
            known = parts.get(text.section, Calibration(text.section.source))
            if known.calls and text.decoder:
                raise DataError("text and recorded calls cannot calibrate one decoder together")
            parts[text.section] = replace(known, fresh=[*known.fresh, *text.calls])
        return {
            s: replace(own, fresh=with_states(s.source.model, own.fresh))
            for s, own in parts.items()
        }

    def statistics(self, data: DataLike | Statistics, reading: Reading) -> Statistics:
        """The statistics of all sections together."""
        parts = self.calibrations(data, reading)
        if len(self.sections) == 1:
            return parts[self.sections[0]].statistics()
        seen, rest, calls, samples = Seen(), Seen(), list[Call](), 0
        for section, own in parts.items():
            seen |= (statistics := own.statistics()).bind(own.source)
            rest |= statistics.without_held_out.bind(own.source)
            calls += self._joined(section, own.calls)
            samples = max(samples, sum(saved.samples for saved in own.saved if not saved.calls))
        return Statistics.of(self.whole, seen, calls, samples + len(calls), rest)

    def _split(self, whole: Calibration) -> dict[ModelSection, Calibration]:
        if len(self.sections) == 1:
            return {self.sections[0]: whole}
        parts = {}
        for section in self.sections:
            known = (self._share(section, statistics) for statistics in whole.saved)
            saved, fresh = [s for s in known if s.tensors], self._own(section, whole.fresh)
            if saved or fresh:
                parts[section] = Calibration(section.source, saved, fresh)
        return parts

    def _joined(self, section: ModelSection, calls: Sequence[Call]) -> list[Call]:
        keys = {
            _key(entry): key for key, (owner, entry) in self.targets.items() if owner is section
        }
        return [
            replace(call, entry=replace(call.entry, key=keys[_key(call.entry)])) for call in calls
        ]

    def _share(self, section: ModelSection, whole: Statistics) -> Statistics:
        own = self._own(section, whole.calls)
        seen, rest = whole.bind(self.whole), whole.without_held_out.bind(self.whole)
        return Statistics.of(section.source, seen, own, len(own) or whole.samples, rest)

    def _own(self, section: ModelSection, calls: Sequence[Call]) -> list[Call]:
        routed = ((call, *self.targets[_key(call.entry)]) for call in calls)
        return [
            replace(call, entry=replace(entry, outputs=call.entry.outputs))
            for call, owner, entry in routed
            if owner is section
        ]


def texts_among(data: Any) -> tuple[list[Path], Any]:
    """The text files that `data` names, and the rest of it, or None if that was all."""
    items = [data] if isinstance(data, str | os.PathLike) else data if is_file_list(data) else []
    texts, rest = list[Path](), []
    for item in items:
        files = () if isinstance(item, Statistics) else sample_files(Path(item))
        if files and files[0].kind == "text":
            texts += (file.path for file in files)
        else:
            rest.append(item)
    return (texts, rest or None) if texts else ([], data)


def _key(entry: Signature) -> str:
    return entry.key or "serving_default"
