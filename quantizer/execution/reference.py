"""The float model's outputs on some calls, and what each of them is."""

import math
from collections.abc import Sequence

import numpy as np

from tflite_quantizer.data.calls import Call
from tflite_quantizer.execution.detections import MAX_WIDTH, Detections, find_detections
from tflite_quantizer.execution.outputs import Outputs, Run
from tflite_quantizer.execution.roles import Part, find_parts
from tflite_quantizer.execution.runtime import RunError
from tflite_quantizer.execution.states import Stored, continued, find_states, next_steps
from tflite_quantizer.execution.tracing import Tracer
from tflite_quantizer.utils.graph.codes import Array
from tflite_quantizer.utils.graph.ir import Model, Signature, Tensor
from tflite_quantizer.utils.grouping import group_by
from tflite_quantizer.utils.system.spool import Spool

MAX_SAMPLES = 64  # That are held at once, to learn the layout of a detector's outputs.

Output = tuple[Signature, int]


class Reference:
    """If `calls` were picked from a longer `sequence`, that tells what follows each of them."""

    def __init__(
        self,
        model: Model,
        calls: Sequence[Call],
        run: Run,
        logits: bool | None,
        sequence: Sequence[Call],
    ) -> None:
        self.model, self.calls, self.logits = model, calls, logits
        self.expected, self._tracer = _stored(run(model, calls)), Tracer(model)
        if not self.expected:
            raise RunError("the model has no computed output to compare")
        by_output = group_by(sorted(self.expected), lambda key: (calls[key[0]].entry, key[1]))
        self.numbers = {output: [n for n, _ in keys] for output, keys in by_output.items()}
        states = find_states(model, self._tracer, calls, sequence, self.expected)
        if all(_tensor(output) in states for output in self.numbers):
            states = {}  # With nothing else to show their effect, they count themselves.
        self.states = {output for output in self.numbers if _tensor(output) in states}
        # For each signature that lists detections: the outputs that do, and how to read them.
        self.detections: dict[Signature, tuple[list[int], Detections]] = {}
        for entry in dict.fromkeys(entry for entry, _ in self.numbers):
            self._find_detections(entry)
        self.parts = {output: self._find_parts(output) for output in self.numbers}
        self.steps = next_steps(states, calls, sequence, self.expected)
        self.later = continued(self.steps, self.expected)
        self.expected_later = _stored(run(model, self.later)) if self.later else {}

    def name(self, output: Output) -> str:
        (entry, index), has_many = output, len(self.model.signatures) > 1
        return f"{entry.key}/" * has_many + entry.outputs[index][0]

    def _find_detections(self, entry: Signature) -> None:
        listed = [at for e, at in self.numbers if e == entry]
        own = [at for at in listed if _tensor((entry, at)) in self._tracer.selected]
        if not any(4 <= (_tensor((entry, at)).shape or (4,))[-1] <= MAX_WIDTH for at in own):
            return
        numbers = self.numbers[entry, own[0]][:MAX_SAMPLES]
        samples = [loaded(self.expected, number, own) for number in numbers]
        counters = (at for at in own if self._tracer.is_count(_tensor((entry, at))))
        if layout := find_detections(samples, next(counters, None)):
            members = [at for at in own if at in layout.columns or samples[0][at].size == 1]
            self.detections[entry] = members, layout

    def _find_parts(self, output: Output) -> list[Part]:
        """Empty for an output that is not judged by itself."""
        if output in self.states or output[1] in self.detections.get(output[0], [()])[0]:
            return []
        stored = [self.expected[number, output[1]] for number in self.numbers[output]]
        logits = self.logits if self.logits is not None else self._has_labels(output) or None
        return find_parts(_tensor(output), lambda: (v.load() for v in stored), self._tracer, logits)

    def _has_labels(self, output: Output) -> bool:
        """Whether the labels give a class for each row of the output, which makes it scores."""
        first = self.numbers[output][0]
        label, shape = self.calls[first].label, self.expected[first, output[1]].shape
        origin = self._tracer.origin(_tensor(output))
        if not label or shape[-1:] <= (1,) or origin.is_discrete or origin.yields == "probability":
            return False
        if (values := label.load()).size == math.prod(shape):
            return values.dtype.kind in "biuf" and bool(np.isin(values, (0, 1)).all())
        return values.size * shape[-1] == math.prod(shape)


def loaded(stored: Stored, number: int, indices: Sequence[int]) -> dict[int, Array]:
    return {index: stored[number, index].load() for index in indices}


def _tensor(output: Output) -> Tensor:
    return output[0].outputs[output[1]][1]


def _stored(outputs: Outputs) -> Stored:
    spool = Spool()
    return {(number, index): spool.park(values) for number, index, values in outputs}
