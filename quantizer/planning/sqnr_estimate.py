"""Predicts the SQNR that int8 would leave an op's tensors, from calibration statistics alone.

A healthy tensor has 35 to 40. The signal is that of its typical values, so that a few outliers,
which set the step, do not count as the whole of it.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tflite_quantizer.algorithms.activations.ranges import Histogram
from tflite_quantizer.ops.macs import macs
from tflite_quantizer.ops.row import Fixed
from tflite_quantizer.ops.table import row_of
from tflite_quantizer.planning.bounds import Bounds
from tflite_quantizer.planning.plan import Decision
from tflite_quantizer.planning.scales import data_ports
from tflite_quantizer.utils.decibels import decibels
from tflite_quantizer.utils.graph.ir import Op, Tensor

# Round figures, not tuned. A lower share would call more values outliers, and so more ops fragile.
BULK = 0.99  # The share of a tensor's values that count as its signal.
MIN_VALUES = 16  # Of each channel, for its variance to mean something.


def _decibels(signal: float, noise: float) -> float:
    """A tensor without a signal has nothing to lose."""
    return decibels(signal, noise) if signal > 0 and noise > 0 else math.inf


class SqnrEstimator:
    def __init__(
        self, bounds: Bounds, static: Mapping[Op, Decision], users: Mapping[Tensor, Sequence[Op]]
    ) -> None:
        self.bounds, self.static, self.users = bounds, static, users
        self._known: dict[tuple[Tensor, bool], float] = {}

    def of_elementwise(self, decision: Decision) -> float:
        """For an op without multiply-accumulates: the SQNR of its worst tensor."""
        op, row, inputs = decision.op, row_of(decision.op), self._inputs(decision)
        # Uneven channels do a linear op no harm: balancing can even them out around it.
        is_linear = row.gain in ("first", "all")
        found = [self._of_tensor(t, decision, is_linear) for t in (*inputs, *op.outputs)]
        if isinstance(row.scale, Fixed):
            found.append(self._of_bulk(op.outputs[0], row.scale.scale))
        # A logarithm or a quotient depends on small values as much as on large ones.
        domain = row.domain
        if domain and domain.is_strict and (operand := op.required(domain.operand)) in inputs:
            found.append(self._relative(operand, self._step(operand, decision)))
        return min(found, default=math.inf)

    def of_product(self, decision: Decision) -> float:
        """For an op with multiply-accumulates: the noise of its inputs and its output together."""
        op = decision.op
        gains = dict.fromkeys(self._inputs(decision), self._noise_gain(op))
        gains[op.outputs[0]] = max(map(self._noise_gain, self._next_products(op)), default=1)
        noises = (gain * 10 ** (-self._of_tensor(t, decision) / 10) for t, gain in gains.items())
        return _decibels(1, sum(noises))

    def _inputs(self, decision: Decision) -> list[Tensor]:
        return [tensor for _, tensor in data_ports(decision) if tensor not in self.bounds.constants]

    def _next_products(self, op: Op, depth: int = 6) -> Iterator[Op]:
        for user in self.users.get(op.outputs[0], ()) if op.outputs and depth else ():
            yield from [user] if macs(user) else self._next_products(user, depth - 1)

    def _noise_gain(self, op: Op) -> float:
        """How much more the op amplifies its input's rounding noise than its signal. A depthwise
        filter that takes differences of neighbours cancels the signal and passes the noise."""
        if row_of(op).use != "depthwise" or op not in self.static:
            return 1
        seen = [self.bounds.seen.get(tensor) for tensor in (op.operands[0], op.outputs[0])]
        before, after = (s.channels.variance if s and s.channels else np.zeros(0) for s in seen)
        if before.size != after.size or not after.any():
            return 1
        passed = np.square(self.static[op].weights[0].rows(), dtype=np.float64).sum(axis=1) * before
        return max(float(np.mean(passed / np.maximum(after, np.median(after[after > 0])))), 1)

    def _step(self, tensor: Tensor, decision: Decision) -> float:
        assert decision.form and decision.form.activations
        low, high = self.bounds.range(tensor, decision.form.activations) or (0, 0)
        return (max(high, 0) - min(low, 0)) / 255

    def _of_tensor(self, tensor: Tensor, decision: Decision, evened: bool = False) -> float:
        """With `evened`, the SQNR as if each channel had a scale of its own."""
        if (tensor, evened) not in self._known:
            step, seen = self._step(tensor, decision), self.bounds.seen.get(tensor)
            channels = seen.channels if seen else None
            sqnr = self._of_bulk(tensor, step)
            if channels and channels.count >= MIN_VALUES:
                variance, width = channels.variance, channels.high - channels.low
                live = (variance > 1e-6 * channels.mean_square) & (width > 0)
                if live.any() and evened:
                    sqnr = _decibels(np.median(variance[live] / width[live] ** 2), 255.0**-2 / 12)
                elif live.any():
                    sqnr = min(sqnr, _decibels(np.median(variance[live]), step**2 / 12))
            self._known[tensor, evened] = sqnr
        return self._known[tensor, evened]

    def _histogram(self, tensor: Tensor) -> Histogram | None:
        seen, useful = self.bounds.seen.get(tensor), self.bounds.useful(tensor)
        histogram = Histogram.of(seen, *useful) if seen and seen.bins.size and useful else None
        return histogram if histogram and histogram.counts.size else None

    def _of_bulk(self, tensor: Tensor, step: float) -> float:
        if (histogram := self._histogram(tensor)) is None:
            return math.inf
        order = np.argsort(np.abs(histogram.centres))
        power, counts = histogram.centres[order] ** 2, histogram.counts[order]
        counts = np.diff(np.minimum(np.cumsum(counts), BULK * counts.sum()), prepend=0)
        return _decibels(float(counts @ power), float(counts @ np.minimum(power, step**2 / 12)))

    def _relative(self, tensor: Tensor, step: float) -> float:
        if (histogram := self._histogram(tensor)) is None or not step:
            return math.inf
        noise = step**2 / 12
        relative = noise / np.maximum(histogram.centres**2, noise)
        return _decibels(histogram.counts.sum(), float(histogram.counts @ relative))
