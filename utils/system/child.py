"""Work in a forked child, under a time limit."""

import math
import os
import signal
import tempfile
import warnings
from collections.abc import Callable, Iterator
from typing import IO, Any, NoReturn

import numpy as np
from numpy.typing import NDArray

Work = Callable[[], Iterator[NDArray[Any]]]


def arrays_from_child(work: Work, seconds: float) -> Iterator[NDArray[Any]]:
    """What `work` yields. Raises ChildProcessError if it fails, crashes or takes too long.

    Windows cannot fork, so there the work runs in this process, without a limit.
    """
    if not hasattr(os, "fork"):
        yield from work()
        return
    with tempfile.TemporaryFile() as results, tempfile.TemporaryFile() as messages:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # About threads, which are idle.
            if not (child := os.fork()):
                _work(work, seconds, results, messages)
        try:
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        except BaseException:
            os.kill(child, signal.SIGKILL)
            raise
        if status == -signal.SIGALRM:
            raise ChildProcessError(f"it does not finish within {math.ceil(seconds)} s")
        if status:
            messages.seek(0)
            lines = messages.read().decode(errors="replace").strip().splitlines()
            said = " ".join([line for line in lines if not line.startswith("INFO")][-3:])[:400]
            raise ChildProcessError(
                said if status > 0 else f"it crashes the runtime. {said}".strip()
            )
        size = results.seek(0, os.SEEK_END)
        results.seek(0)
        while results.tell() < size:
            yield np.load(results, allow_pickle=False)


def _work(work: Work, seconds: float, results: IO[bytes], messages: IO[bytes]) -> NoReturn:
    status = 1
    try:
        os.dup2(messages.fileno(), 2)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)  # The default ends even native code.
        signal.alarm(math.ceil(seconds))
        for array in work():
            np.save(results, array.astype(bytes) if array.dtype == object else array)
        results.flush()
        status = 0
    except Exception as error:
        os.write(2, f"\n{error}".encode(errors="replace"))
    finally:
        os._exit(status)
