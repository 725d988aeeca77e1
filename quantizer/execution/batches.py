"""Sweeps over a few samples each, so that what waits on disk does not follow their number."""

import itertools
from collections.abc import Iterable, Sequence

from tflite_quantizer.data.calls import Call
from tflite_quantizer.execution.sweep import Sweep
from tflite_quantizer.utils.graph.ir import Model, Tensor

# What one sweep may keep waiting, unless the model is larger. Less costs more loading.
WAITING_BYTES = 128 << 20


class Batches:
    """Each has samples from all over the set. A subgraph with state stays in one."""

    def __init__(self, model: Model, index: int, calls: Sequence[Call]) -> None:
        whole = Sweep(model, index, calls)
        self._room, self._waiting = max(WAITING_BYTES, model.constant_bytes()), whole.waiting()
        count = min(
            -(-len(whole) * max(self._waiting.values(), default=0) // self._room), len(whole)
        )
        self.sweeps = [whole]
        if count > 1 and not (whole.is_stateful or any(t.is_variable for t in whole.graph.tensors)):
            self.sweeps = [Sweep(model, index, whole.own_calls[at::count]) for at in range(count)]

    def in_use(self, stops: Iterable[Tensor]) -> dict[Tensor, int]:
        """For sweeps that rest at each of these tensors: how many may be under way by then. The
        others catch up once the activations have become small for good."""
        wanted = set(stops)
        ordered = [tensor for tensor in reversed(self._waiting) if tensor in wanted]
        peaks = itertools.accumulate((self._waiting[tensor] for tensor in ordered), max)
        size = len(self.sweeps[0])
        found = {
            t: max(self._room // (size * peak + 1), 1)
            for t, peak in zip(ordered, peaks, strict=True)
        }
        return dict.fromkeys(wanted, len(self.sweeps)) | found
