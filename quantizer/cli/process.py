"""The command as a process: its streams, signals, and the child that runs LiteRT."""

import errno
import gc
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TextIO

from tflite_quantizer.utils.text import printable

# Time for the child to clean up before it is killed, since it cannot handle a signal while inside
# LiteRT. A round figure.
GRACE_SECONDS = 3
CAN_FORK = sys.platform == "linux"
_PIPE_CLOSED = (errno.EPIPE, errno.EINVAL)  # Windows reports a closed pipe as EINVAL.
_STOP_SIGNALS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP")]


def emit(text: object, stream: TextIO | None) -> None:
    """Print a line. A closed pipe, as after `| head`, is not an error."""
    if stream is None:
        return
    try:
        print(text, file=stream, flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # For the flush at exit.
        if stream is sys.stdout and error.errno not in _PIPE_CLOSED:
            raise OSError(error.errno, error.strerror, "standard output") from None


def tell(kind: str, message: object) -> None:
    lines = "\n".join(map(printable, str(message).split("\n")))
    emit(f"tflq: {kind}: {lines}", sys.stderr)


def error_object(kind: str, message: object, figures: Mapping[str, Any] | None = None) -> str:
    return json.dumps({**(figures or {}), "error": {"type": kind, "message": str(message)}})


def fail(kind: str, message: object, as_json: bool, output: Any = None) -> int:
    """Report a failure, after any `output` that there is all the same. Returns the exit status."""
    with suppress(OSError):
        if as_json or output:
            emit(error_object(kind, message, output) if as_json else output, sys.stdout)
    tell("error", message)
    return 1


def start_log() -> None:
    from absl import flags, logging

    flags.FLAGS.mark_as_parsed()
    flags.FLAGS.logtostderr = True
    logging.use_absl_handler()
    logging.set_verbosity(logging.INFO)


def set_up() -> None:
    gc.disable()
    for number in _STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, _stop)
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="backslashreplace")


def end_imports() -> None:
    gc.freeze()  # Nothing that the imports made is garbage, not even at exit.
    gc.set_threshold(100_000)  # Graphs are many objects and little garbage.
    gc.enable()


def _stop(number: int, _: object) -> None:
    """Unwinding removes the unfinished output, and no second signal may cut that short."""
    for other in _STOP_SIGNALS:
        signal.signal(other, lambda *_: None)
    sys.exit(128 + number)


def run_in_child(work: Callable[[], int], argv: Sequence[str]) -> int:
    """Run `work` in a child process, so that the parent can report a crash, as inside LiteRT."""
    import multiprocessing

    context: Any = multiprocessing.get_context("fork" if CAN_FORK else "spawn")
    (lifeline, held), (log, log_end) = context.Pipe(False), context.Pipe(False)
    child = context.Process(target=_child, args=(work, lifeline, held, log_end), daemon=True)
    try:
        child.start()
        log_end.close()
        if os.name == "posix":
            with open(log.fileno(), errors="replace", closefd=False) as lines:
                for line in lines:
                    if not line.startswith("INFO: "):
                        emit(line.rstrip(), sys.stderr)
        child.join()
    finally:
        held.close()
        if child.is_alive():
            child.join(GRACE_SECONDS + 1)
            child.kill()
    if 0 <= (status := int(child.exitcode)) < 256:
        return status
    _remove_unfinished(child.pid, argv)
    if -status == getattr(signal, "SIGBUS", None):
        message = "an input file changed, or could not be read, while it was in use"
        return fail("ModelError", f"{message}; nothing was written", "--json" in argv)
    cause = signal.strsignal(-status) if status < 0 else f"status {status:#x}"
    return fail(
        "Crash",
        f"LiteRT crashed while it ran the model ({cause}); nothing was written. Check that the "
        "model runs on these inputs in LiteRT itself, and that there is enough memory",
        "--json" in argv,
    )


def _remove_unfinished(writer: int, argv: Sequence[str]) -> None:
    """An output lies in or beside some path on the command line."""
    from pathlib import Path

    for path in (Path(word.removeprefix("-o").rpartition("=")[2]) for word in argv):
        for folder in (path, path.resolve().parent):
            with suppress(OSError):
                for file in folder.glob(f".*.{writer}.part"):
                    file.unlink()


def _child(work: Callable[[], int], lifeline: Any, held: Any, log: Any) -> None:
    set_up()
    signal.signal(signal.SIGTERM, _stop)
    held.close()
    threading.Thread(target=_follow_parent, args=(lifeline,), daemon=True).start()
    if os.name == "posix" and sys.stderr:  # What LiteRT prints goes through the parent.
        sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
        os.dup2(log.fileno(), 2)
    sys.exit(work())


def _follow_parent(lifeline: Any) -> None:
    """Exit when the parent does, which closes the pipe, so that no orphan writes output later."""
    try:
        lifeline.recv_bytes()
    except (EOFError, OSError):
        signal.raise_signal(signal.SIGTERM)
        time.sleep(GRACE_SECONDS)
        os._exit(1)
