"""A progress bar that appears only on a terminal, and only once the work has proved long."""

import sys
import time
from typing import Any

QUIET_SECONDS = 0.7  # Shorter work shows no bar and skips importing tqdm. Not tuned.


class Progress:
    def __init__(self, label: str, total: int | None, unit: str) -> None:
        self._style = {"desc": label, "total": total, "unit": unit, "unit_scale": unit == "B"}
        self._done = 0
        self._bar: Any = None
        on_terminal = sys.stderr is not None and sys.stderr.isatty()
        self._due = time.monotonic() + QUIET_SECONDS if on_terminal else float("inf")

    def advance(self, amount: int = 1) -> None:
        self._done += amount
        if self._bar is not None:
            self._bar.update(amount)
        elif time.monotonic() > self._due:
            from tqdm import tqdm  # Importing it takes as long as a whole small job.

            self._bar = tqdm(initial=self._done, leave=False, **self._style)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
