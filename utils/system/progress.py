"""One bar for a whole run, with an estimate. Away from a terminal it is a line now and then.

A run is a tree of phases. Each takes a share of what is left of the phase around it, so steps that
nobody could foresee, such as retries, only slow the bar down.
"""

import sys
import time
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

# Shorter work shows nothing and skips importing tqdm. Round figures.
QUIET_SECONDS, SECONDS_BETWEEN_LINES = 0.7, 30
MIN_TO_ESTIMATE = 0.03  # Of the run.


class _Display:
    def __init__(self) -> None:
        self.position, self._start = 0.0, time.monotonic()
        self._on_terminal = sys.stderr is not None and sys.stderr.isatty()
        self._due = QUIET_SECONDS if self._on_terminal else SECONDS_BETWEEN_LINES
        self._bar: Any = None

    def show(self, label: str) -> None:
        if (seconds := time.monotonic() - self._start) < self._due or sys.stderr is None:
            return
        from tqdm import tqdm  # Importing it takes as long as a whole small job.

        times = f"{tqdm.format_interval(seconds)} gone"
        if self.position >= MIN_TO_ESTIMATE:
            times += f", about {tqdm.format_interval(seconds / self.position - seconds)} left"
        self._due = seconds + (0.1 if self._on_terminal else SECONDS_BETWEEN_LINES)
        if not self._on_terminal:
            with suppress(OSError):
                print(f"tflq: {self.position:.0%}: {label}, {times}", file=sys.stderr, flush=True)
            return
        if self._bar is None:
            self._bar = tqdm(total=1, leave=False, bar_format="{percentage:3.0f}%|{bar}| {desc}")
        self._bar.n = self.position
        self._bar.set_description_str(f"{label}, {times}")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class Progress:
    """A step of `total` units, or without any a phase that holds others. What runs inside a step
    is a part of it, and shows nothing itself."""

    def __init__(self, label: str = "", total: int | None = None, share: float = 1.0) -> None:
        self._label, self._total, self._share, self._done = label, total, share, 0

    def __enter__(self) -> "Progress":
        around = self._around = _CURRENT.get()
        self._is_hidden: bool = bool(around and (around._is_hidden or around._total is not None))
        self._display: _Display = around._display if around else _Display()
        self._start = self._display.position
        self._end: float = self._start + (around._end - self._start) * self._share if around else 1
        _CURRENT.set(self)
        return self

    def advance(self, amount: int = 1) -> None:
        self._done += amount
        if not self._is_hidden and self._end > self._start:
            done = min(self._done / (self._total or 1), 1)
            position = self._start + (self._end - self._start) * done
            self._display.position = max(self._display.position, position)
            self._display.show(self._label)

    def __exit__(self, *_: object) -> None:
        inner = _CURRENT.get()
        while inner and inner is not self:  # A generator's step may outlive the phase around it.
            inner = inner._around
        if inner:
            _CURRENT.set(self._around)
        if self._around is None:
            self._display.close()


_CURRENT: ContextVar[Progress | None] = ContextVar("progress", default=None)
