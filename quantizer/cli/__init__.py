"""The `tflq` command. Only light modules load before it has taken over the signals."""

import sys
from collections.abc import Sequence
from functools import partial

from tflite_quantizer.cli import process


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return the exit status. Without `argv`, the process is ours to set up."""
    if argv is not None:
        return _run(argv, owns_process=False)
    process.set_up()
    work = partial(_run, argv := sys.argv[1:], owns_process=True)
    # Where a child must start afresh, it is worth its time only if LiteRT will run.
    has_samples = any(word.startswith("--cal") for word in argv)
    is_checked = "quantize" in argv[:1] and "--no-check" not in argv
    runs_model = "compare" in argv[:1] or has_samples or is_checked
    return process.run_in_child(work, argv) if process.CAN_FORK or runs_model else work()


def _run(argv: Sequence[str], owns_process: bool) -> int:
    from tflite_quantizer.cli import commands

    return commands.run(argv, owns_process)
