"""Calibration for an input of several models, whose signatures are read as those of one."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from tflite_quantizer.calibration.calibrate import Calibration
from tflite_quantizer.calibration.observation import Seen
from tflite_quantizer.calibration.statistics import Statistics
from tflite_quantizer.data.samples import Call, DataLike
from tflite_quantizer.source import Input, ModelSection, Source
from tflite_quantizer.utils.graph.ir import Model, Signature, Subgraph


class Routes:
    """Maps signature keys to sections. A key that several sections have is spelt "label:key"."""

    def __init__(self, given: Input) -> None:
        self.sections = given.sections
        self.targets: dict[str, tuple[ModelSection, Signature]] = {}
        sources = [section.source for section in given.sections]
        uses = Counter(_key(entry) for source in sources for entry in source.model.entry_points())
        graphs: list[Subgraph] = []
        entries = []
        for section, source in zip(given.sections, sources, strict=True):
            for entry in source.model.entry_points():
                key = f"{section.label}:" * (uses[_key(entry)] > 1) + _key(entry)
                self.targets[key] = section, entry
                entries.append(replace(entry, key=key, subgraph=len(graphs) + entry.subgraph))
            graphs += source.model.subgraphs
        # It only names and numbers the tensors of all sections, and is never run.
        joint = Model(tuple(graphs), tuple(entries))
        files = tuple(path for source in sources for path in source.paths)
        self.whole = sources[0] if len(sources) == 1 else Source(None, given.data, joint, (), files)

    def calibrations(
        self, data: DataLike | Statistics, limit: int | None
    ) -> dict[ModelSection, Calibration]:
        """A calibration for each section that the data covers. The data is read once."""
        return self._split(Calibration(self.whole, data, limit))

    def statistics(self, data: DataLike | Statistics, limit: int | None) -> Statistics:
        """The statistics of all sections together."""
        whole = Calibration(self.whole, data, limit)
        if len(self.sections) == 1:
            return whole.statistics()
        seen, rest = Seen(), Seen()
        for own in self._split(whole).values():
            seen |= (statistics := own.statistics()).bind(own.source)
            rest |= statistics.without_held_out.bind(own.source)
        samples = sum(saved.samples for saved in whole.saved) + len(whole.fresh)
        return Statistics.of(self.whole, seen, whole.calls, samples, rest)

    def _split(self, whole: Calibration) -> dict[ModelSection, Calibration]:
        if len(self.sections) == 1:
            return {self.sections[0]: whole}
        parts = {}
        for section in self.sections:
            known = (self._share(section, statistics) for statistics in whole.saved)
            saved, fresh = [s for s in known if s.tensors], self._own(section, whole.fresh)
            if saved or fresh:
                parts[section] = whole.narrowed(section.source, saved, fresh)
        return parts

    def _share(self, section: ModelSection, whole: Statistics) -> Statistics:
        own = self._own(section, whole.calls)
        seen, rest = whole.bind(self.whole), whole.without_held_out.bind(self.whole)
        return Statistics.of(section.source, seen, own, len(own) or whole.samples, rest)

    def _own(self, section: ModelSection, calls: Sequence[Call]) -> list[Call]:
        routed = ((call, *self.targets[_key(call.entry)]) for call in calls)
        return [replace(call, entry=entry) for call, owner, entry in routed if owner is section]


def _key(entry: Signature) -> str:
    return entry.key or "serving_default"
