"""Time, memory, disk and error of quantizing language models from text, beside litert-quantizer.

    python benchmarks/language.py MODEL.litertlm... --text TEXT --held-out TEXT... [--peer PYTHON]

The models come from examples/export_language_model.py. Each result is compared with its source, or
for an int8 export with `--float`. Disk is what the run takes in temporary files.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from measure import measure

TFLQ = Path(sys.executable).with_name("tflq")
PEER_RECIPE = "dynamic_wi4b32_afp32"


def measured(command):
    """With the most bytes that it added to the disk of the temporary folder."""
    folder, most = tempfile.gettempdir(), 0
    before = shutil.disk_usage(folder).used
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(measure, command)
        while wait([running], 0.05).not_done:
            most = max(most, shutil.disk_usage(folder).used - before)
    if error := running.result().error:
        raise SystemExit(error)
    return running.result(), most


def compared(source, output, text, samples):
    command = [TFLQ, "compare", source, output, "--data", text, "--samples", samples, "--json"]
    done = subprocess.run([*command, "--layer-samples", "0"], capture_output=True, check=True)
    report = json.loads(done.stdout)
    return f"{report['kl']:.3f}, {report['agreement']:.0%}"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--text", type=Path, required=True, help="to calibrate on")
    parser.add_argument("--held-out", type=Path, nargs="+", default=[], metavar="TEXT")
    parser.add_argument("--float", type=Path, metavar="MODEL", help="to compare with")
    parser.add_argument("--passages", default="64", metavar="N", help="to compare on (default: 64)")
    parser.add_argument("--peer", type=Path, help="a Python that has litert-quantizer==0.11.0")
    parser.add_argument("--keep", type=Path, metavar="FILE", help="for our last output")
    arguments = parser.parse_args()
    scores = [f"KL and agreement on {text.name}" for text in arguments.held_out]
    titles = ["Model", "Tool", "MB", "Seconds", "Peak MiB", "Disk MB", *scores]
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    for model in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            ours = ["--recipe", "int4", "--calibration", arguments.text, "-o", folder]
            commands = {"tflq": [TFLQ, "quantize", model, *ours]}
            if arguments.peer:
                flags = ["--model_file", model, "--recipe", PEER_RECIPE, "--output_dir", folder]
                commands["peer"] = [arguments.peer.with_name("litert-quantizer"), *flags]
            for tool, command in commands.items():
                (cost, disk), source = measured(command), arguments.float or model
                output = next(Path(folder).glob("*.litertlm"))
                figures = [output.stat().st_size / 1e6, cost.seconds, cost.peak_mib, disk / 1e6]
                cells = [f"{figures[0]:.1f}", *(f"{figure:,.0f}" for figure in figures[1:])]
                cells += (
                    compared(source, output, t, arguments.passages) for t in arguments.held_out
                )
                print(f"| {model} | {tool} | {' | '.join(cells)} |", flush=True)
                if arguments.keep and tool == "tflq":
                    shutil.copy(output, arguments.keep)
                output.unlink()


if __name__ == "__main__":
    main()
