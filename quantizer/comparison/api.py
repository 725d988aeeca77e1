"""`compare`, and what it returns."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING

from tflite_quantizer.calibration.routing import Routes, texts_among
from tflite_quantizer.comparison.explorer import node_data
from tflite_quantizer.comparison.findings import STRUCTURE, Findings, Side
from tflite_quantizer.comparison.layers import compare_layers
from tflite_quantizer.comparison.random_inputs import random_calls
from tflite_quantizer.comparison.wording import summary
from tflite_quantizer.data.calls import Call, first_calls
from tflite_quantizer.data.reading import Reading, ReadingOptions, Ties
from tflite_quantizer.data.samples import DataLike
from tflite_quantizer.execution.evaluator import Evaluator
from tflite_quantizer.execution.metrics import Metric
from tflite_quantizer.execution.outputs import Run, Speed, Timed, TimedRun, has_loop
from tflite_quantizer.execution.pairing import counterpart
from tflite_quantizer.execution.runtime import RunError, require_runtime
from tflite_quantizer.ops.macs import mac_shares
from tflite_quantizer.source import Input, ModelLike, ModelSection, Source, open_input
from tflite_quantizer.utils.errors import DataError, ModelError, expect
from tflite_quantizer.utils.system.files import StrPath, atomic_output
from tflite_quantizer.utils.system.progress import Progress
from tflite_quantizer.utils.system.threads import thread_limit

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from tflite_quantizer.comparison.charts import Point

# Default sample counts: more give steadier figures and take longer. Round figures.
RANDOM_SAMPLES = 4
LAYER_SAMPLES = 8
TEXT_SAMPLES = 32


class Comparison(Findings):
    """How two models differ, with the ways to show and to save that."""

    def summary(self, top: int = 5) -> str:
        """For a terminal, with the `top` worst layers."""
        return summary(self, top)

    def to_html(self, points: "Sequence[Point]" = (), figure: str = "Error") -> str:
        """One page that needs no network. `points` add a curve of size against `figure`."""
        from tflite_quantizer.comparison.page import render  # Jinja is slow to import.

        return render(self, points, figure)

    def save_html(
        self,
        path: StrPath,
        overwrite: bool = False,
        *,
        points: "Sequence[Point]" = (),
        figure: str = "Error",
    ) -> None:
        self._save(path, overwrite, self.to_html(points, figure))

    def save_model_explorer(self, path: StrPath, overwrite: bool = False) -> None:
        """Each layer's own SQNR, as node data for the graph of either model."""
        self._save(path, overwrite, json.dumps(node_data(self.layers)))

    def _save(self, path: StrPath, overwrite: bool, content: str) -> None:
        models = [side.path for side in (self.before, self.after) if side.path]
        with atomic_output(path, overwrite, models) as file:
            file.write(content.encode(errors="backslashreplace"))

    def __repr__(self) -> str:
        return f"<Comparison: {self.summary().splitlines()[0]}>"


def compare(
    float_model: ModelLike | Source | Input,
    quantized_model: ModelLike | Source,
    data: DataLike | None = None,
    *,
    samples: int | None = None,
    layer_samples: int = LAYER_SAMPLES,
    metric: Metric | None = None,
    logits: bool | None = None,
    threads: int | None = None,
    tie: Ties = (),
    **options: "Unpack[ReadingOptions]",
) -> Comparison:
    """Run two models with one interface, given as paths or as bytes, and say how they differ.

    Outputs are compared on the first `samples` of `data`, or without data on random inputs.
    Layers are compared on the first `layer_samples` of those; 0 leaves them out.
    `metric(expected, actual)` is averaged over the samples of each output. `logits` says whether
    the outputs are logits, in place of a guess from the graph. Of a container, the largest model
    that the data has samples for is compared. `tie` and the `options` say how to read the data.
    """
    require_runtime()
    reading = Reading.of(samples, tie, options)
    expect("layer_samples", layer_samples, Integral, "a whole number", DataError)
    if layer_samples < 0:
        raise DataError(f"layer_samples cannot be negative, and is {layer_samples}")
    given, other = open_input(float_model), open_input(quantized_model)
    with given.unchanged(), other.unchanged(), thread_limit(threads), Progress():
        texts, rest = texts_among(data)
        if texts and rest is None:
            return _compare_on_text(given, other, texts, reading, layer_samples, metric, logits)
        found = {} if data is None else Routes(given).calibrations(data, reading)
        section = max(found or given.sections, key=lambda section: section.source.size)
        before, after = section.source, _same_section(section, other)
        if data is None:
            calls = random_calls(before.model, after.model, samples or RANDOM_SAMPLES)
        elif not (calls := list(found[section].calls)):
            raise DataError("a comparison needs samples, and saved statistics hold none")
        comparison = compare_on(before, after, calls, layer_samples, metric, logits)
    return replace(comparison, random_inputs=data is None)


def _compare_on_text(
    given: Input,
    other: Input,
    paths: Sequence[Path],
    reading: Reading,
    layer_samples: int,
    metric: Metric | None,
    logits: bool | None,
) -> Comparison:
    from tflite_quantizer.comparison import language  # Other samples skip these.
    from tflite_quantizer.language.texts import read_text

    reading = replace(reading, samples=reading.samples or TEXT_SAMPLES)
    text = read_text(given, paths, reading, language.stepping(reading.samples or 0))
    before, after, calls = text.section.source, _same_section(text.section, other), text.calls
    runs: Sequence[Timed] = TimedRun(before), TimedRun(after)
    if text.decoder:
        runs = own, _ = (
            language.OwnCache(text.decoder, calls),
            language.OwnCache.like(text, after.model, other),
        )
        calls = own.steps
    readers = [language.Reader(run) for run in runs]
    found = compare_on(before, after, calls, layer_samples, metric, logits, runs, readers)
    if not text.passages:
        return found
    return replace(found, float_perplexity=readers[0].perplexity, perplexity=readers[1].perplexity)


def _same_section(section: ModelSection, other: Input) -> Source:
    if len(other.sections) == 1:
        return other.sections[0].source
    by_label = {own.label: own for own in other.sections}
    if section.label not in by_label:
        raise ModelError(f"the quantized container has no section {section.label!r}")
    return by_label[section.label].source


def compare_on(
    before: Source,
    after: Source,
    calls: Sequence[Call],
    layer_samples: int = LAYER_SAMPLES,
    metric: Metric | None = None,
    logits: bool | None = None,
    timed: Sequence[Timed] = (),
    runs: Sequence[Run] = (),
) -> Comparison:
    """`timed` has a way to run each model, and `runs` may wrap those."""
    for entry in {call.entry for call in calls}:  # Fail on unequal interfaces before the slow work.
        counterpart(entry, before.model, after.model)
    timed = timed or (TimedRun(before), TimedRun(after))
    runs = runs or timed
    evaluator = Evaluator(before.model, calls, runs[0], metric, logits)
    if has_loop(after.model):  # Only this run has a time limit, so it goes first.
        try:
            evaluator.scores(after.model)
        except RunError as error:
            raise RunError(f"the quantized model does not run: {error}") from None
    (scored,) = evaluator.scores(after.model, runs[1])
    sides = _side(before, timed[0].speed), _side(after, timed[1].speed)
    first = first_calls(calls, layer_samples)
    layers = tuple(compare_layers(before.model, after.model, first)) if first else ()
    return Comparison(*sides, scored, layers, len(calls), len(first), False)


def _side(source: Source, speed: Speed) -> Side:
    tensors = source.model.tensors()
    stored = {id(t.data): (t.type.lower(), t.data.nbytes) for t in tensors if t.data is not None}
    by_type: Counter[str] = Counter()
    for kind, nbytes in stored.values():
        by_type[kind] += nbytes
    sizes = dict(by_type.most_common()) | {STRUCTURE: max(source.data.size - by_type.total(), 0)}
    return Side(source.path, source.data.size, sizes, mac_shares(source.model), speed)
