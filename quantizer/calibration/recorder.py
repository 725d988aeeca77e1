"""Calibration samples from the user's own loop, such as prefill followed by decode steps."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tflite_quantizer.calibration.routing import Routes
from tflite_quantizer.data import binding
from tflite_quantizer.data.recording import Recording
from tflite_quantizer.execution.runtime import Runner
from tflite_quantizer.source import ModelLike, ModelSection, open_input
from tflite_quantizer.utils.errors import DataError, unknown
from tflite_quantizer.utils.graph.codes import Array
from tflite_quantizer.utils.graph.ir import Signature
from tflite_quantizer.utils.system.files import StrPath, atomic_output
from tflite_quantizer.utils.system.threads import thread_limit


class Recorder:
    """Runs the signatures of a model or container, and keeps their inputs on disk.

    Pass it as `calibration`, or `save` it for `--calibration`.
    """

    def __init__(self, model: ModelLike, *, threads: int | None = None) -> None:
        self._routes, self._threads = Routes(open_input(model)), threads
        self._runners: dict[ModelSection, Runner] = {}
        self._recording = Recording()

    @property
    def signatures(self) -> list[str]:
        return list(self._routes.targets)

    def zeros(self, signature: str) -> dict[str, Array]:
        """Zeros of the right shape and type for each input, such as an empty cache."""
        inputs = self._target(signature)[1].inputs
        return {name: np.zeros(tensor.shape, tensor.type.lower()) for name, tensor in inputs}

    def run(
        self, signature: str, inputs: Mapping[str, Any], *, record: bool = True
    ) -> dict[str, Array]:
        """The outputs by name. With `record` off, the call does not become a sample."""
        section, entry = self._target(signature)
        feeds = {}
        for (name, tensor), given in zip(entry.inputs, binding.by_name(entry, inputs), strict=True):
            value = np.asarray(given)
            shape = binding.sample_shape(value.shape, name, tensor, stacked=False)
            if value.size != math.prod(shape):
                raise DataError(f"the array for {name!r} holds several samples; run each by itself")
            feeds[name] = binding.converted(value.reshape(shape), name, tensor)
        if section not in self._runners:
            source = section.source
            with thread_limit(self._threads):
                self._runners[section] = Runner(source.path or source.model)
        outputs = self._runners[section].run(entry, list(feeds.values()))
        if record:
            self._recording.add(signature, feeds)
        return {name: value for (name, _), value in zip(entry.outputs, outputs, strict=True)}

    def save(self, path: StrPath, overwrite: bool = False) -> None:
        """Write the samples as a .npz archive, laid out as docs/language-models.md describes."""
        with atomic_output(path, overwrite, self._routes.whole.paths) as file:
            self._recording.write(file)

    def __len__(self) -> int:
        return len(self._recording.calls)

    def __iter__(self) -> Iterator[tuple[str, dict[str, Array]]]:
        """(signature, inputs) of each recorded call, in order."""
        return iter(self._recording)

    def _target(self, signature: str) -> tuple[ModelSection, Signature]:
        if signature not in self._routes.targets:
            raise DataError(unknown("signature", signature, self._routes.targets))
        return self._routes.targets[signature]
