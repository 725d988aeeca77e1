"""Fitted layers on disk, so that a run that was interrupted goes on where it stopped."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import numpy as np

from tflite_quantizer.utils.errors import QuantizerError
from tflite_quantizer.utils.graph.codes import Array
from tflite_quantizer.utils.system.files import atomic_output

FORMAT_VERSION = 1
KEPT_SECONDS = 7 * 24 * 3600  # After this, what a run left behind counts as abandoned.

_IN_USE: ContextVar[list[Path] | None] = ContextVar("checkpoints", default=None)


@contextmanager
def kept_until_done() -> Iterator[None]:
    """Fits inside keep checkpoints. Those go when the outermost such block ends by itself."""
    if _IN_USE.get() is not None:
        yield
        return
    folders: list[Path] = []
    token, is_done = _IN_USE.set(folders), False
    try:
        yield
        is_done = True
    except QuantizerError:  # The same run would only end the same way.
        is_done = True
        raise
    finally:
        _IN_USE.reset(token)
        for folder in folders if is_done else ():
            _remove(folder)


def _remove(folder: Path) -> None:
    with suppress(OSError):
        for file in folder.iterdir():
            file.unlink()
        folder.rmdir()


class Checkpoint:
    """Numbered lists of arrays. Where they cannot be written or read, the run does without."""

    def __init__(self, key: str | None) -> None:
        """`key` is a digest of all that the fit depends on. With None, nothing is kept."""
        self._folder: Path | None = None
        if key is None or (folders := _IN_USE.get()) is None:
            return
        with suppress(OSError, RuntimeError):
            cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
            (root := cache / "tflite-quantizer").mkdir(0o700, parents=True, exist_ok=True)
            for old in root.glob("fit*-*"):
                if old.stat().st_mtime < time.time() - KEPT_SECONDS:
                    _remove(old)
            self._folder = root / f"fit{FORMAT_VERSION}-{key}"
            folders.append(self._folder)

    def load(self, number: int) -> list[Array] | None:
        if self._folder is None:
            return None
        import zipfile  # It would slow the start of every run.

        with (
            suppress(OSError, ValueError, EOFError, zipfile.BadZipFile),
            (self._folder / f"{number}.npz").open("rb") as file,
            np.load(file) as stored,
        ):
            return [stored[name] for name in stored.files]
        return None

    def save(self, number: int, arrays: Sequence[Array]) -> None:
        if self._folder is not None:
            with suppress(OSError), atomic_output(self._folder / f"{number}.npz", True) as file:
                np.savez(file, *arrays)
