"""What `Quantizer.quantize` returns."""

import io
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from tflite_quantizer.planning.plan import Plan
from tflite_quantizer.recipe.json_format import rule_to_json
from tflite_quantizer.source import Input, Source
from tflite_quantizer.summary import summarize
from tflite_quantizer.utils import text
from tflite_quantizer.utils.modelfile.writer import ModelFile
from tflite_quantizer.utils.system.files import StrPath, atomic_output

if TYPE_CHECKING:
    from tflite_quantizer.comparison.api import Comparison
    from tflite_quantizer.data.samples import DataLike


@dataclass(frozen=True, repr=False)
class Result:
    """A quantized model. Its weights are computed, a tile at a time, whenever it is written."""

    plan: Plan
    _source: Source
    _file: ModelFile
    _threads: int | None

    @property
    def size(self) -> int:
        """In bytes."""
        return self._file.size

    @property
    def input_size(self) -> int:
        return self._source.size

    @property
    def recipe(self) -> Any:
        """The rules that were applied, as plain JSON."""
        return [rule_to_json(rule) for rule in self.plan.rules]

    @property
    def warnings(self) -> list[str]:
        return list(self.plan.warnings)

    def save(self, path: StrPath, overwrite: bool = False) -> None:
        """Write the model. The file appears whole or not at all."""
        with atomic_output(path, overwrite, self._inputs()) as file:
            self._write(file)

    def to_bytes(self) -> bytes:
        file = io.BytesIO()
        self._write(file)
        return file.getvalue()

    def compare(self, data: "DataLike | None" = None, **options: Any) -> "Comparison":
        """How this model differs from its source. The options are those of `compare`."""
        from tflite_quantizer.comparison.api import compare

        return compare(self._original(), self.to_bytes(), data, **options)

    def summary(self) -> str:
        return "\n".join([self._sizes(), *self._details()])

    def to_json(self) -> dict[str, Any]:
        sizes = {"input_bytes": self.input_size, "output_bytes": self.size}
        return sizes | {"warnings": self.warnings} | self._json_details()

    def __repr__(self) -> str:
        return f"<Result: {self._sizes()}>"

    def _sizes(self) -> str:
        before = self.input_size
        return f"{text.size(before)} -> {text.size(self.size)} ({self.size / before:.0%})"

    # A container's result has its own of these.

    def _original(self) -> Source | Input:
        return self._source

    def _inputs(self) -> list[Path]:
        return self._source.paths

    def _write(self, file: BinaryIO) -> None:
        self._file.write(file, self._threads)

    def _details(self) -> list[str]:
        return summarize(self.plan)

    def _json_details(self) -> dict[str, Any]:
        return {"check": self.plan.check and asdict(self.plan.check), "ops": self.plan.to_json()}
