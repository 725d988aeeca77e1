"""Runs the outputs for each target on the runtimes and compilers that it is meant for.

    python tests/device_matrix.py TARGET:DEVICE=PYTHON... [--models MODEL.tflite...]

PYTHON is that of an environment that holds the device's package. DEVICE is one of:

    cpu        ai-edge-litert, tflite-runtime or tensorflow, on XNNPACK and the builtin kernels
    gpu        ai-edge-litert 2.3 or later, with a Vulkan driver
    vela       ethos-u-vela, which compiles the output and does not run it

It takes the tests' one-op models, some whole ones, and yours. An output counts only if its source
runs on the device. The exit status is 1 unless each is right, or refused there by its op versions
as its summary foretold.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from network_models import NETWORKS
from op_models import OP_MODELS, samples_for
from runtimes import LITERT, MODELS, decode, encode, interpreter, run, sqnr
from weight_models import WEIGHT_MODELS

from tflite_quantizer import Quantizer, QuantizerError

STATIC = ("static_wi8_ai8", "static_wi8_ai16")
OF_WEIGHTS = (
    "dynamic_wi8_afp32", "weight_only_wi8_afp32", "weight_only_wfp16_afp32", "dynamic_wi4_afp32",
    "dynamic_wi4b32_afp32", "weight_only_wi4_afp32", "dynamic_wi2c_afp32", "static_wi4_ai8",
    "static_wi4_ai16",
)  # fmt: skip
SAMPLES = 3
# An output is right if it is this near to the float one, or nearly as near as on today's LiteRT.
CLOSE_DB, SLACK_DB = 30, 6
GOOD = ("right", "refused")


@dataclass(frozen=True)
class Case:
    path: Path
    source: "Case | None"
    expected: list  # For each output, the float model's values on all samples.
    least_db: list
    oldest: str = ""


def sources(paths, only):
    """The name, the content, the op that decides what inputs are valid, and the recipes."""
    for table, recipes in ((OP_MODELS, STATIC), (WEIGHT_MODELS, STATIC + OF_WEIGHTS)):
        for kind, variants in table.items():
            for variant, build in variants.items():
                if re.search(only, f"{kind}.{variant}"):
                    yield f"{kind}.{variant}", build(), kind, recipes
    whole = {name: build() for name, build in NETWORKS.items()}
    whole |= {path.stem: path.read_bytes() for path in [MODELS / "digits.tflite", *paths]}
    for name, content in whole.items():
        if re.search(only, f"whole.{name}"):
            yield f"whole.{name}", content, None, STATIC + OF_WEIGHTS


def outputs(model, samples, runtime):
    return [
        np.stack(values) for values in zip(*(run(model, s, runtime) for s in samples), strict=True)
    ]


def saved(path, model, samples):
    path.write_bytes(model)
    columns = zip(zip(*samples, strict=True), interpreter(model).get_input_details(), strict=True)
    np.savez(path.with_suffix(".npz"), *(encode(np.stack(x), given) for x, given in columns))
    return path


def build_cases(target, folder, arguments):
    for name, model, kind, recipes in sources(arguments.models, arguments.only):
        samples = samples_for(model, kind)
        statistics, samples = Quantizer(model).calibrate(samples), samples[:SAMPLES]
        expected = outputs(model, samples, "builtin")
        path = saved(folder / f"{name}.tflite", model, samples)
        yield (source := Case(path, None, expected, [CLOSE_DB] * len(expected)))
        seen = set()
        for recipe in (r for r in recipes if re.search(arguments.recipes, r)):
            # A lone op that is slow in integers would stay float.
            settings = {"exact": bool(kind) and recipe.startswith("static"), "check": False}
            with suppress(QuantizerError):
                result = Quantizer(model, target).quantize(
                    recipe, calibration=statistics, **settings
                )
                if (content := result.to_bytes()) not in seen:
                    seen.add(content)
                    today = [
                        list(map(sqnr, expected, outputs(content, samples, r))) for r in LITERT
                    ]
                    least = np.minimum(np.min(today, axis=0) - SLACK_DB, CLOSE_DB)
                    path = saved(folder / f"{name}.{recipe}.tflite", content, samples)
                    yield Case(
                        path, source, expected, least, result.to_json().get("oldest_runtime")
                    )


def judge_run(case, results):
    log = (results / f"{case.path.stem}.log").read_text(errors="replace")
    if not (path := results / f"{case.path.stem}.npz").exists():
        is_refused = re.search(
            r"Didn't find op for builtin opcode|Op builtin_code out of range", log
        )
        return "refused" if is_refused else "fails"
    described = interpreter(case.path.read_bytes()).get_output_details()
    for codes, details, expected, least in zip(
        np.load(path).values(), described, case.expected, case.least_db, strict=True
    ):
        for actual in decode(codes, details).reshape(-1, *expected.shape):
            if sqnr(expected, actual) < least:
                return "WRONG"
    if case.source and on_cpu(case, results) > on_cpu(case.source, results):
        return "more on the CPU"
    return "right"


def on_cpu(case, results):
    log = (results / f"{case.path.stem}.log").read_text(errors="replace")
    found = re.search(r"remaining (\d+) operations will run on the CPU", log)
    return int(found[1]) if found else 10**6 * ("No operations will run on the GPU" in log)


def run_on(device, python, cases, results):
    runner = Path(__file__).with_name("device_runner.py")
    subprocess.run([python, runner, device, results, *(c.path for c in cases)], check=True)
    verdicts = {case.path: judge_run(case, results) for case in cases}
    return {
        case.path.stem: verdicts[case.path]
        for case in cases
        if case.source and verdicts[case.source.path] == "right"
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("jobs", nargs="+", metavar="TARGET:DEVICE=PYTHON")
    parser.add_argument("--models", nargs="+", type=Path, default=[], metavar="MODEL")
    parser.add_argument("--only", default="", metavar="REGEX", help="searched in models' names")
    parser.add_argument("--recipes", default="", metavar="REGEX", help="and in recipes' names")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="for the models and the logs")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    built, faults = {}, 0
    with tempfile.TemporaryDirectory() as scratch:
        for number, job in enumerate(arguments.jobs):
            target, device, python = re.fullmatch(r"(.+?):(\w+)=(.+)", job).groups()
            folder = (arguments.keep or Path(scratch)) / Path(target).stem
            (results := folder / f"results{number}").mkdir(parents=True)
            if target not in built:
                built[target] = list(build_cases(target, folder, arguments))
            verdicts = run_on(device, python, built[target], results)
            print(f"{job}: {dict(Counter(verdicts.values()))}", flush=True)
            for name, verdict in verdicts.items():
                if verdict not in GOOD:
                    faults += 1
                    print(f"  {name}: {verdict}")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
