"""Figures for an output, from a stream of (expected, actual) arrays."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tflite_quantizer.algorithms.activations.observer import (
    MASK_LEVEL,
    Observer,
    bin_edges,
    thinned,
)
from tflite_quantizer.utils.decibels import decibels
from tflite_quantizer.utils.graph.codes import Array

Metric = Callable[[Array, Array], float]
"""A figure of the user's for one sample of one output, given the expected and the actual values."""

CHUNK = 1 << 16  # Values at a time, so that temporaries stay in the cache.
MIN_PROBABILITY = 1e-7  # An int8 softmax gives exact zeros, which would make KL infinite.


@dataclass(frozen=True)
class OutputFigures:
    """`kl` is in nats, and only for logits and probabilities. Classes lie along the last axis."""

    name: str
    sqnr_db: float
    mse: float
    cosine: float
    median_relative_difference: float
    kl: float | None = None
    agreement: float | None = None
    accuracy: float | None = None
    float_accuracy: float | None = None
    metric: float | None = None


class OutputMeter:
    """`logits` says whether the output holds logits. By default its name or labels tell."""

    def __init__(self, name: str, metric: Metric | None = None, logits: bool | None = None) -> None:
        self._name, self._metric, self._logits = name, metric, logits
        self._are_probabilities: bool | None = None
        self._sums: dict[str, float] = dict.fromkeys(("signal", "actual", "error", "product"), 0.0)
        self._counts: Counter[str] = Counter()
        self._relative = Observer(histogram=True, channels=False)

    def add(self, expected: Array, actual: Array, labels: Array | None = None) -> None:
        """One sample, in real numbers."""
        if self._metric:
            self._tally("metric", float(self._metric(expected, actual)), 1)
        if expected.size != actual.size:  # As when a detector finds another number of boxes.
            self._sums["error"] = math.inf
        if expected.size != actual.size or not expected.size:
            return
        classes = expected.shape[-1] if expected.ndim else 1
        want, got = expected.reshape(-1, classes), actual.reshape(-1, classes)
        step = max(CHUNK // classes, 1)
        with np.errstate(all="ignore"):
            if classes > 1:
                self._add_choices(want, got, labels)
            for at in range(0, len(want), step):
                self._add_rows(want[at : at + step], got[at : at + step])
            some, others = thinned(want, CHUNK)[0], thinned(got, CHUNK)[0]
            self._relative.observe(np.abs(others - some) / (np.abs(some) + np.float32(1e-6)))

    def _tally(self, key: str, total: float, count: int) -> None:
        self._sums[key] = self._sums.get(key, 0.0) + float(total)
        self._counts[key] += count

    def _add_choices(self, want: Array, got: Array, labels: Array | None) -> None:
        wanted, chosen = want.argmax(-1), got.argmax(-1)
        self._tally("agreement", np.sum(wanted == chosen), len(want))
        if labels is not None and labels.size == want.size:  # One-hot.
            labels = labels.reshape(want.shape).argmax(-1)
        if labels is not None and labels.size == len(want):
            self._tally("accuracy", np.sum(chosen == labels.ravel()), len(want))
            self._tally("float_accuracy", np.sum(wanted == labels.ravel()), len(want))
        if self._are_probabilities is None:
            self._are_probabilities = bool(want.min() >= 0 and np.allclose(want.sum(-1), 1, 0.01))
        if self._logits is None:
            self._logits = "logit" in self._name.lower() or "accuracy" in self._counts

    def _add_rows(self, want: Array, got: Array) -> None:
        want, got = want.astype(np.float64), got.astype(np.float64)
        if want.shape[1] > 1 and (self._are_probabilities or self._logits):
            p, q = self._log_probabilities(want), self._log_probabilities(got)
            self._tally("kl", np.maximum(_dot(np.exp(p), p - q), 0), len(want))
        if not math.isfinite(want.sum()):  # Masked classes have no error to measure.
            finite = np.isfinite(want)
            want, got = np.where(finite, want, 0), np.where(finite, got, 0)
        difference = got - want
        self._tally("error", _dot(difference, difference), want.size)
        self._sums["signal"] += _dot(want, want)
        self._sums["actual"] += _dot(got, got)
        self._sums["product"] += _dot(want, got)

    def _log_probabilities(self, rows: Array) -> Array:
        if self._are_probabilities:
            rows = np.log(np.maximum(rows, MIN_PROBABILITY))
        shifted: Array = np.maximum(rows - rows.max(-1, keepdims=True), MASK_LEVEL)
        shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
        return shifted

    def figures(self) -> OutputFigures:
        sums = self._sums
        means = {key: sums[key] / count for key, count in self._counts.items()}
        norms = math.sqrt(sums["signal"] * sums["actual"])
        return OutputFigures(
            self._name,
            decibels(sums["signal"], sums["error"]),
            means.pop("error", sums["error"]),
            sums["product"] / norms if norms else float(not sums["error"]),
            self._median(),
            **means,
        )

    def _median(self) -> float:
        """The middle of a histogram's bin, which is within 3% of the true value."""
        seen = self._relative.result()
        if not seen.counts.size:
            return math.nan
        middle = np.searchsorted(np.cumsum(seen.counts), seen.counts.sum() / 2)
        inner, outer = (float(edges[middle]) for edges in bin_edges(seen.bins))
        return inner and (inner + outer) / 2


def _dot(a: Array, b: Array) -> float:
    return float(np.einsum("ij,ij->", a, b))  # BLAS would wake threads that then spin.
