"""Figures for an output, from a stream of (expected, actual) arrays."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tflite_quantizer.algorithms.activations.observer import (
    MASK_LEVEL,
    Observer,
    bin_edges,
    thinned,
)
from tflite_quantizer.execution.roles import SURE_MASK, Role
from tflite_quantizer.utils.decibels import decibels
from tflite_quantizer.utils.graph.codes import Array

Metric = Callable[[Array, Array], float]
"""A figure of the user's for one sample of one output, given the expected and the actual values."""

CHUNK = 1 << 16  # Values at a time, so that temporaries stay in the cache.
MIN_PROBABILITY = 1e-7  # An int8 softmax gives exact zeros, which would make KL infinite.
HALF_STEP = 1 / 512  # Of an int8 probability.


@dataclass(frozen=True)
class OutputFigures:
    """`kl` is in nats, and only for logits and probabilities. Classes lie along the last axis."""

    name: str
    kind: str  # scores, indices, regression, join, detections or state
    sqnr_db: float
    mse: float
    cosine: float
    median_relative_difference: float
    kl: float | None = None
    agreement: float | None = None
    accuracy: float | None = None
    float_accuracy: float | None = None
    metric: float | None = None

    @property
    def has_choice(self) -> bool:
        """Whether `agreement` means something."""
        return self.kl is not None or self.kind in ("indices", "detections")


class OutputMeter:
    """With `has_logits`, KL is measured whatever the role."""

    def __init__(
        self, name: str, role: Role, metric: Metric | None = None, has_logits: bool = False
    ) -> None:
        self.name, self.role, self._metric = name, role, metric
        self._scores = role.scores or ("logits" if has_logits else None)
        self.sums: defaultdict[str, float] = defaultdict(float)
        self.counts: Counter[str] = Counter()
        self._relative = Observer(histogram=True, channels=False)

    def add(self, expected: Array, actual: Array, labels: Array | None = None) -> None:
        """One sample, in real numbers."""
        if expected.dtype.kind in "SU":  # Text is right or wrong.
            is_same = expected.shape == actual.shape and expected == actual
            expected, actual = np.ones(expected.shape), np.broadcast_to(is_same, expected.shape)
        elif self._metric:
            self._tally("metric", float(self._metric(expected, actual)), 1)
        if expected.size != actual.size:
            self.sums["error"] = math.inf
        if expected.size != actual.size or not expected.size:
            return
        classes = expected.shape[-1] if expected.ndim else 1
        want, got = expected.reshape(-1, classes), actual.reshape(-1, classes)
        step = max(CHUNK // classes, 1)
        with np.errstate(all="ignore"):
            self._add_choices(want, got, labels)
            for at in range(0, len(want), step):
                self._add_rows(want[at : at + step], got[at : at + step])
            some, others = thinned(want, CHUNK)[0], thinned(got, CHUNK)[0]
            self._relative.observe(np.abs(others - some) / (np.abs(some) + np.float32(1e-6)))

    def _tally(self, key: str, total: float, count: int) -> None:
        self.sums[key] += float(total)
        self.counts[key] += count

    def _add_choices(self, want: Array, got: Array, labels: Array | None) -> None:
        role, is_one_row = self.role, len(want) == 1 and want.size > 1
        if role.kind == "indices":
            wanted, chosen = want.ravel(), np.rint(got).ravel()
        elif role.scores == "probability" and not is_one_row:
            wanted, chosen = want.ravel() > 0.5, got.ravel() > 0.5
        elif want.shape[1] > 1:
            wanted, chosen = want.argmax(-1), got.argmax(-1)
        else:
            return
        hits = (
            sum(np.isin(*rows).sum() for rows in zip(want, got, strict=True)) if role.is_set else 0
        )
        self._tally("agreement", hits or np.sum(wanted == chosen), wanted.size)
        if labels is not None and labels.size == want.size > wanted.size:  # One-hot.
            labels = labels.reshape(want.shape).argmax(-1)
        if labels is not None and labels.size == wanted.size:
            self._tally("accuracy", np.sum(chosen == labels.ravel()), wanted.size)
            self._tally("float_accuracy", np.sum(wanted == labels.ravel()), wanted.size)

    def _add_rows(self, want: Array, got: Array) -> None:
        want, got, background = (
            want.astype(np.float64),
            got.astype(np.float64),
            self.role.background,
        )
        if self._scores == "probability":
            self._add_scores(*(np.stack([1 - p.ravel(), p.ravel()], axis=1) for p in (want, got)))
        elif self._scores and want.shape[1] > 1:
            self._add_scores(want, got)
        if not math.isfinite(want.sum()):  # Masked classes have no error to measure.
            finite = np.isfinite(want)
            want, got = np.where(finite, want, 0), np.where(finite, got, 0)
        difference = got - want
        self._tally("error", _dot(difference, difference), want.size)
        self.sums["signal"] += _dot(want, want)
        self.sums["actual"] += _dot(got, got)
        self.sums["product"] += _dot(want, got)
        if len(self.role.offsets) == want.shape[1]:
            self.sums["variation"] += _dot(varying := want - self.role.offsets, varying)
        if self.role.kind == "regression":
            if (masked := want <= SURE_MASK).any():  # Masks need only stay below the rest.
                lowest = want[~masked].min(initial=background)
                got = np.where(masked, background + np.maximum(got - lowest, 0), got)
                want = np.where(masked, background, want)
                difference = got - want
            want, got = want - background, got - background
            self.sums["unmasked error"] += _dot(difference, difference)
            self.sums["spread"] += _dot(want, want)
        if self.role.peak_level < math.inf and self.role.kind == "indices":
            rare = (want != background) | (np.rint(got) != background)
            self._add_peaks(rare, want == np.rint(got))
        elif self.role.peak_level < math.inf and self._scores in (None, "probability"):
            self._add_heights(want, got)

    def _add_scores(self, want: Array, got: Array) -> None:
        if np.isnan(want).any():  # Rows that the float model discards.
            kept = ~np.isnan(want).any(axis=1)
            want, got = want[kept], got[kept]
        p, q = (self._log_probabilities(rows, MIN_PROBABILITY) for rows in (want, got))
        self._tally("kl", np.maximum(_dot(shares := np.exp(p), p - q), 0), len(want))
        if self._scores == "logits":
            self.sums["lost"] = self.sums["kl"]
        else:  # What lies below an int8 step is no loss.
            p, q = (self._log_probabilities(rows, HALF_STEP) for rows in (want, got))
            self.sums["lost"] += _dot(shares := np.exp(p), p - q)
        self.sums["information"] += _dot(shares, p) + len(want) * math.log(want.shape[1])
        if self.role.peak_level < math.inf and self.role.scores in ("logits", "distribution"):
            usual = int(self.role.background)
            self._add_heights(1 - shares[:, usual], 1 - np.exp(q[:, usual]))

    def _add_heights(self, want: Array, got: Array) -> None:
        """A peak of either model survives if the other has at least half of it."""
        larger = np.maximum(np.abs(want), np.abs(got))
        self._add_peaks(larger >= self.role.peak_level, 2 * np.abs(want - got) <= larger)

    def _add_peaks(self, is_peak: Array, survives: Array) -> None:
        self.sums["peaks"] += np.count_nonzero(is_peak)
        self.sums["peaks kept"] += np.count_nonzero(is_peak & survives)

    def _log_probabilities(self, rows: Array, least: float) -> Array:
        if self._scores != "logits":
            rows = np.log(np.maximum(rows, least))
        shifted: Array = np.maximum(rows - rows.max(-1, keepdims=True), MASK_LEVEL)
        shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
        return shifted

    def figures(self) -> OutputFigures:
        sums = self.sums
        means = {key: sums[key] / count for key, count in self.counts.items() if count}
        if math.isnan(means.get("kl", 0)):  # NaN must compare as the worst.
            means["kl"] = math.inf
        norms = math.sqrt(sums["signal"] * sums["actual"])
        cosine = sums["product"] / norms if norms else float(not sums["error"])
        sqnr, mse = decibels(sums["signal"], sums["error"]), means.pop("error", sums["error"])
        return OutputFigures(self.name, self.role.kind, sqnr, mse, cosine, self._median(), **means)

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
