"""What `Quantizer.quantize` and `Quantizer.auto` return, for a bare model and for a container."""

import io
import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from tflite_quantizer.planning.plan import Plan, Report
from tflite_quantizer.planning.summary import summarize
from tflite_quantizer.recipe.loading import DEFAULT_SECTION, Recipes, recipes_to_json
from tflite_quantizer.source import Input, ModelSection, open_input
from tflite_quantizer.utils import text
from tflite_quantizer.utils.errors import QuantizerError
from tflite_quantizer.utils.modelfile.writer import ModelFile
from tflite_quantizer.utils.system import log
from tflite_quantizer.utils.system.files import StrPath, atomic_output
from tflite_quantizer.utils.system.threads import thread_limit

if TYPE_CHECKING:
    from tflite_quantizer.comparison.api import Comparison
    from tflite_quantizer.comparison.trials import Trial, Trials
    from tflite_quantizer.data.samples import DataLike
    from tflite_quantizer.execution.evaluator import Score
    from tflite_quantizer.utils.modelfile.bundle import BundleFile
    from tflite_quantizer.utils.modelfile.container import ContainerFile

Quantized = tuple[Plan, ModelFile]


@dataclass(frozen=True, repr=False)
class Result:
    """Quantized models in the form of their input. Their weights are computed, a tile at a time,
    whenever the result is written."""

    _input: Input
    _models: Mapping[ModelSection, Quantized]
    _recipes: Recipes
    _threads: int | None = None
    _trials: "Trials | None" = None

    @cached_property
    def _file(self) -> "ModelFile | ContainerFile | BundleFile":
        return self._input.with_files({s: file for s, (_, file) in self._models.items()})

    @property
    def size(self) -> int:
        """In bytes."""
        return self._file.size

    @property
    def input_size(self) -> int:
        return self._input.size

    @property
    def plan(self) -> Plan:
        """In a container, that of the largest model."""
        return self._models[max(self._models, key=lambda section: section.source.size)][0]

    @property
    def sections(self) -> dict[str, "Result"]:
        """Each quantized model as a bare model's result, by its label."""
        parts = ((s, open_input(s.source), own) for s, own in self._models.items())
        return {
            s.label: Result(
                bare, {bare.sections[0]: own}, {DEFAULT_SECTION: own[0].rules}, self._threads
            )
            for s, bare, own in parts
        }

    @property
    def copied(self) -> dict[str, str]:
        """Why the other models of a container stay as they are."""
        return {
            s.label: "its recipe changes nothing" if s.rules(self._recipes) else "it has no recipe"
            for s in self._input.sections
            if s not in self._models
        }

    @property
    def recipe(self) -> Any:
        """The rules as plain JSON, from which `quantize` makes the same model again."""
        if not self._input.container:
            return recipes_to_json({DEFAULT_SECTION: self.plan.rules})
        # The rules that a model really got hold for it alone, so its type must be its own.
        types = Counter(section.type for section in self._input.sections)
        is_own = {s: types[s.type] == 1 and s.type != DEFAULT_SECTION for s in self._models}
        spelt = {
            s.type: plan.rules
            for s, (plan, _) in self._models.items()
            if is_own[s] and plan.rules != s.rules(self._recipes)
        }
        return recipes_to_json({**self._recipes, **spelt})

    @property
    def warnings(self) -> list[str]:
        types = {DEFAULT_SECTION, *(section.type for section in self._input.sections)}
        idle = [key for key in self._recipes if key not in types and self._input.container]
        return [
            *(f"the recipe names {text.quoted(key)}, and no section has that type" for key in idle),
            *(s.prefix + w for s, (plan, _) in self._models.items() for w in plan.warnings),
        ]

    @property
    def score(self) -> "Score":
        """After `auto`: the figures of the chosen recipe on samples that it was not fitted to."""
        return self._searched().chosen.score

    @property
    def trials(self) -> "tuple[Trial, ...]":
        """After `auto`: every candidate."""
        return self._searched().all

    def save(self, path: StrPath, overwrite: bool = False) -> None:
        """Write the model. The file appears whole or not at all."""
        with atomic_output(path, overwrite, self._inputs()) as file:
            self._write(file)

    def to_bytes(self) -> bytes:
        self._write(file := io.BytesIO())
        return file.getvalue()

    def save_recipe(self, path: StrPath, overwrite: bool = False) -> None:
        with atomic_output(path, overwrite, self._inputs()) as file:
            file.write(json.dumps(self.recipe, indent=2).encode() + b"\n")

    def save_html(self, path: StrPath, overwrite: bool = False) -> None:
        with atomic_output(path, overwrite, self._inputs()) as file:
            file.write(self.to_html().encode(errors="backslashreplace"))

    def to_html(self) -> str:
        """After `auto`: the report of `compare`, with every trial's size and error."""
        trials = self._searched()
        return trials.to_html(self.sections[trials.section.label].to_bytes())

    def compare(self, data: "DataLike | None" = None, **options: Any) -> "Comparison":
        """How this model differs from its source. The options are those of `compare`."""
        from tflite_quantizer.comparison.api import compare

        options.setdefault("threads", self._threads)
        return compare(self._input, self.to_bytes(), data, **options)

    def summary(self) -> str:
        lines = [self._sizes()]
        for label, part in self.sections.items():
            lines += [f"Section {text.quoted(label)}: {part._sizes()}"] if label else []
            lines += summarize(part.plan)
        lines += [f"Section {text.quoted(s)} is copied: {why}" for s, why in self.copied.items()]
        return "\n".join([*lines, self._trials.summary()] if self._trials else lines)

    def to_json(self) -> dict[str, Any]:
        found: dict[str, Any] = {
            "input_bytes": self.input_size,
            "output_bytes": self.size,
            "warnings": self.warnings,
        }
        if self._trials:
            found |= self._trials.to_json() | {"recipe": self.recipe}
        if not self._input.container:
            report = self.plan.report
            found |= _ends_json(report) | {"oldest_runtime": report.oldest_runtime}
            found["time"] = report.timing and asdict(report.timing)
            return found | {
                "check": report.check and report.check.to_json(),
                "ops": self.plan.to_json(),
            }
        sections = {label: part.to_json() for label, part in self.sections.items()}
        ops = [{"section": label} | op for label, own in sections.items() for op in own.pop("ops")]
        return found | {"sections": sections, "copied": self.copied, "ops": ops}

    def __repr__(self) -> str:
        return f"<Result: {self._sizes()}>"

    def _write(self, file: BinaryIO) -> None:
        rotates = any("rotation" in d.steps for p, _ in self._models.values() for d in p.decisions)
        with (
            self._input.unchanged(),
            thread_limit(self._threads, uses_blas=rotates),
            log.step("write"),
        ):
            self._file.write(file)

    def _sizes(self) -> str:
        before = self.input_size
        return f"{text.size(before)} -> {text.size(self.size)} ({self.size / before:.0%})"

    def _inputs(self) -> list[Path]:
        return [path for section in self._models for path in section.source.paths]

    def _searched(self) -> "Trials":
        if self._trials is None:
            raise QuantizerError("only a result of `auto` has trials; use `compare` for figures")
        return self._trials


def _ends_json(report: Report) -> dict[str, list[dict[str, Any]]]:
    """An input also has its range in the samples, if there were any."""
    ranges = {seen.name: {"min": seen.low, "max": seen.high} for seen in report.inputs}
    found: dict[str, list[dict[str, Any]]] = {"inputs": [], "outputs": []}
    for end in report.ends:
        seen = ranges.get(f"{end.signature}/{end.name}") or ranges.get(end.name, {})
        found[f"{end.side}s"].append(end.to_json() | (seen if end.side == "input" else {}))
    return found
