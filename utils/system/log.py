"""The log of a run, through absl's logging. `tflq -v` turns it on."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tflite_quantizer.utils.text import printable


def info(message: str) -> None:
    # Importing absl's logging would slow every start. Whoever raises its verbosity has imported it.
    if (logging := sys.modules.get("absl.logging")) and logging.level_info():
        logging.info("%s", printable(message))


@contextmanager
def step(name: str) -> Iterator[list[str]]:
    """Log a step with its time, and with the outcome that the block appends or the error."""
    outcome, start = list[str](), time.perf_counter()
    try:
        yield outcome
    except Exception as error:
        outcome.append("stopped: " + " ".join(str(error).split())[:300])
        raise
    finally:
        info(f"{': '.join([name, *outcome])} ({time.perf_counter() - start:.3f} s)")
