"""Fitted layers on disk, so that a run that was interrupted goes on where it stopped."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import numpy as np

from tflite_quantizer.ops.macs import macs
from tflite_quantizer.planning.draft import Draft
from tflite_quantizer.utils.errors import QuantizerError
from tflite_quantizer.utils.graph.codes import Array
from tflite_quantizer.utils.system.files import atomic_output
from tflite_quantizer.version import VERSION

FORMAT_VERSION = 1
MIN_CHECKPOINTED_MACS = 2 * 10**11  # A shorter fit is as quickly done again.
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

    def __init__(self, draft: Draft) -> None:
        self._folder: Path | None = None
        if (folders := _IN_USE.get()) is None or not _is_long(draft):
            return
        with suppress(OSError, RuntimeError):
            cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
            (root := cache / "tflite-quantizer").mkdir(0o700, parents=True, exist_ok=True)
            for old in root.glob("fit*-*"):
                if old.stat().st_mtime < time.time() - KEPT_SECONDS:
                    _remove(old)
            self._folder = root / f"fit{FORMAT_VERSION}-{_fingerprint(draft)}"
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


def _is_long(draft: Draft) -> bool:
    work = [sum(map(macs, graph.ops)) for graph in draft.plan.model.subgraphs]
    return sum(work[call.entry.subgraph] for call in draft.calls) >= MIN_CHECKPOINTED_MACS


def _fingerprint(draft: Draft) -> str:
    """Of all that the fitted weights depend on."""
    import hashlib  # Loading OpenSSL is slow, and most runs need no hash.

    forms = [(d.form, d.reason) for d in draft.plan.decisions]
    ranges = sorted((seen.low, seen.high, seen.samples) for seen in draft.bounds.seen.values())
    request = draft.request
    settings = VERSION, request.source.sha256, request.target.name, request.exact, draft.effort
    digest = hashlib.sha256(repr((settings, request.tie, request.rules, forms, ranges)).encode())
    for feed in dict.fromkeys(feed for call in draft.calls for feed in call.feeds):
        digest.update(feed.spool.read(feed.offset, feed.nbytes))
    return digest.hexdigest()[:32]
