"""Whole-process time and peak memory of the runs that litert-quantizer offers only in Python.

    python benchmarks/calibrated.py MODELS --peer PEER_VENV/bin/python

MODELS is the folder that real_models.py fills. The peer calibrates on 16 threads by default, which
is slow on few cores, so it is measured as it comes and with one thread for each core.
"""

import argparse
import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

from measure import compare
from speed import rules

BLOCKS = rules(4, "BLOCKWISE_32")
# The peer's GPTQ runs out of memory on the output projection, so it gets only the layers.
PEER_GPTQ = [
    *BLOCKS,
    rules(4, "BLOCKWISE_32", "GPTQ")[0] | {"regex": "DecoderLayer", "operation": "FULLY_CONNECTED"},
]
# The model, what is done, the samples, our recipe, and the peer's if it differs.
JOBS = [
    ("minilm", "static int8", 64, "static_wi8_ai8", None),
    ("resnet50", "static int8", 32, "static_wi8_ai8", None),
    ("smollm2", "static int8", 16, "static_wi8_ai8", None),
    ("smollm2", "GPTQ block-32", 8, "dynamic_wi4b32_afp32_gptq", PEER_GPTQ),
    ("smollm2", "Hadamard int4", 0, "dynamic_wi4c_hr_afp32", None),
    ("smollm2", "MSE int4", 0, rules(4, algorithm="MSE"), None),
]

PEER = """
import sys, numpy
from litert_quantizer import quantizer
model, recipe, data, count, output, *threads = sys.argv[1:]
count = int(count)
arrays = {k: v[:count] for k, v in numpy.load(data).items() if k != "labels"} if count else {}
samples = [{k: v[i] for k, v in arrays.items()} for i in range(count)]
tool, options = quantizer.Quantizer(model, recipe), {"num_threads": int(n) for n in threads}
statistics = tool.calibrate({"serving_default": samples}, **options) if samples else None
tool.quantize(statistics).export_model(output, overwrite=True)
"""


def as_argument(recipe, path):
    if isinstance(recipe, str):
        return recipe
    path.write_text(json.dumps(recipe))
    return path


def run_job(job, arguments, work):
    name, what, count, ours, theirs = job
    model, data = (arguments.models / f"{name}.{end}" for end in ("tflite", "calib.npz"))
    output = work / "out" / "model.tflite"
    recipe = as_argument(ours, work / "ours.json")
    tflq = [
        Path(sys.executable).with_name("tflq"),
        "quantize",
        model,
        "--recipe",
        recipe,
        "-o",
        output,
    ]
    tflq += ["--calibration", data, "--samples", str(count)] if count else []
    commands = {"tflq": tflq, "unchecked": [*tflq, "--no-check"]}
    if arguments.peer:
        recipe = as_argument(theirs or ours, work / "theirs.json")
        commands["peer"] = [arguments.peer, "-c", PEER, model, recipe, data, str(count), output]
        if count:
            commands["tuned"] = [*commands["peer"], str(os.cpu_count())]

    def clear(_):
        shutil.rmtree(output.parent, ignore_errors=True)
        output.parent.mkdir()

    clear(None)
    found = compare(commands, arguments.runs, clear)

    def cost(tool):
        if (result := found.get(tool)) is None or result.error:
            return result.error if result else "-"
        return f"{result.seconds:.1f} s, {result.peak_mib:,.0f} MiB"

    return [name, what, str(count or "-"), *map(cost, ("tflq", "unchecked", "peer", "tuned"))]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", type=Path)
    parser.add_argument("--peer", type=Path, help="a Python that has litert-quantizer==0.11.0")
    parser.add_argument("--only", default="", metavar="REGEX", help="searched in 'MODEL JOB'")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    print("| Model | Job | Samples | tflq | `--no-check` | Peer | Peer, a thread per core |")
    print("|---" * 7 + "|")
    for job in JOBS:
        if re.search(arguments.only, " ".join(job[:2])):
            with tempfile.TemporaryDirectory() as work:
                print(f"| {' | '.join(run_job(job, arguments, Path(work)))} |", flush=True)


if __name__ == "__main__":
    main()
