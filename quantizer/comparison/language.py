"""What a comparison on text adds: each model on its own cache, perplexity, and tokens a second."""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tflite_quantizer.data.calls import Call
from tflite_quantizer.execution.outputs import Outputs, Run, Speed, as_shipped, fitted_to
from tflite_quantizer.execution.runtime import Runner
from tflite_quantizer.language.decoder import Decoder, find_decoder, length_of
from tflite_quantizer.language.passages import Stepping, passage_calls
from tflite_quantizer.language.texts import Text
from tflite_quantizer.source import Input
from tflite_quantizer.utils.errors import ModelError
from tflite_quantizer.utils.graph.ir import Model

STEPS = 16  # For each passage.
MAX_TIMED_BYTES = 1 << 32  # Timing loads a model whole, which takes twice its size.
TIMED_PREFILLS, TIMED_STEPS = 3, 16


def stepping(passages: int) -> Stepping:
    return Stepping(passages, STEPS * passages)


@dataclass
class Reader:
    """Runs a model as `run` does, and sees how well it predicts the labels of the calls."""

    run: Run
    losses: list[float] = field(default_factory=list)

    @property
    def perplexity(self) -> float:
        with np.errstate(over="ignore"):
            return float(np.exp(statistics.fmean(self.losses))) if self.losses else math.nan

    def __call__(self, model: Model, calls: Sequence[Call]) -> Outputs:
        for number, index, values in self.run(model, calls):
            label = calls[number].label
            tokens = label.load() if label else np.zeros(0, int)
            if (
                tokens.size
                and values.size == tokens.size * values.shape[-1] > tokens.size * tokens.max()
            ):
                for row, token in zip(values.reshape(tokens.size, -1), tokens, strict=True):
                    shifted = row.astype(np.float32) - row.max()
                    self.losses.append(float(np.log(np.exp(shifted).sum()) - shifted[token]))
            yield number, index, values


class OwnCache:
    """Runs decode steps on the caches that the model's own prefill made of the same passages."""

    def __init__(self, decoder: Decoder, calls: Sequence[Call]) -> None:
        self.decoder = decoder
        self.prefills = [call for call in calls if call.label is None]
        self.steps = [call for call in calls if call.label is not None]

    @classmethod
    def like(cls, text: Text, model: Model, given: Input) -> "OwnCache":
        assert text.decoder and text.decoder.prefill
        own = find_decoder(model, given)
        if not (own and own.prefill and length_of(own.prefill) == length_of(text.decoder.prefill)):
            raise ModelError(
                "the quantized model lacks the float one's prefill and decode signatures; compare "
                "a model with one that was made from it"
            )
        own = replace(own, caches=text.decoder.caches)  # So that both take the same steps.
        return cls(own, passage_calls(own, text.passages, stepping(len(text.passages))))

    def __call__(self, model: Model, calls: Sequence[Call]) -> Outputs:
        return as_shipped(model, self.steps)

    @property
    def speed(self) -> Speed:
        """With caches for one passage. The first call of each kind sets the model up."""
        model, prefill = self.decoder.model, self.prefills[0]
        if model.constant_bytes() > MAX_TIMED_BYTES:
            return Speed(None, None)
        runner = Runner(fitted_to(model, [prefill, self.steps[0]]))

        def seconds(call: Call) -> float:
            feeds, start = call.load(), time.perf_counter()
            runner.run(call.entry, feeds)
            return time.perf_counter() - start

        first, step = (
            statistics.median([seconds(call) for _ in range(count + 1)][1:])
            for call, count in ((prefill, TIMED_PREFILLS), (self.steps[0], TIMED_STEPS))
        )
        rates = {"prefill": length_of(prefill.entry) / first, "decode": 1 / step}
        return Speed(1000 * step, None, rates)
