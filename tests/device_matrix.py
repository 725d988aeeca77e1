"""Runs the outputs for each target on the runtimes and compilers that it is meant for.

    python tests/device_matrix.py TARGET:DEVICE=PYTHON... [--models MODEL.tflite...]

PYTHON is that of an environment that holds the device's package. DEVICE is one of:

    cpu        ai-edge-litert, tflite-runtime or tensorflow, on XNNPACK and the builtin kernels
    gpu        ai-edge-litert 2.3 or later, with a Vulkan driver
    vela       ethos-u-vela, which compiles the output and does not run it
    mediapipe  mediapipe, whose image classifier feeds raw pixels to a uint8 input

It takes the tests' one-op models, some whole ones, and yours. An output counts only if its source
runs on the device. The exit status is 1 unless each is right, or its summary foretold otherwise.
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
from network_models import NETWORKS, image_classifier
from op_models import OP_MODELS, samples_for
from runtimes import LITERT, MODELS, decode, encode, interpreter, kinds, run, sqnr
from weight_models import WEIGHT_MODELS

from tflite_quantizer import Quantizer, QuantizerError
from tflite_quantizer.targets.versions import releases

STATIC = ("static_wi8_ai8", "static_wi8_ai16")
OF_WEIGHTS = (
    "dynamic_wi8_afp32", "dynamic_legacy_wi8_afp32", "weight_only_wi8_afp32",
    "weight_only_wfp16_afp32", "dynamic_wi4_afp32", "dynamic_wi4b32_afp32", "weight_only_wi4_afp32",
    "dynamic_wi2c_afp32", "static_wi4_ai8", "static_wi4_ai16",
)  # fmt: skip
SAMPLES = 3
# An output is right if it is this near to the float one, or nearly as near as on today's LiteRT.
CLOSE_DB, SLACK_DB = 30, 6
GOOD = ("right", "compiles", "refused as foretold", "unfit as foretold", "partly on the CPU")
ACCELERATORS = {"ethos-u65": "ethos-u65-256", "ethos-u85": "ethos-u85-256"}


@dataclass(frozen=True)
class Case:
    path: Path
    expected: list  # For each output, the float model's values on all samples.
    least_db: list
    source: "Case | None" = None
    oldest: str = ""
    summary: str = ""


def sources(paths):
    """The name, the builder, the op that decides what inputs are valid, and the recipes."""
    for table, recipes in ((OP_MODELS, STATIC), (WEIGHT_MODELS, STATIC + OF_WEIGHTS)):
        for kind, variants in table.items():
            yield from ((f"{kind}.{name}", own, kind, recipes) for name, own in variants.items())
    whole = NETWORKS | {path.stem: path.read_bytes for path in [MODELS / "digits.tflite", *paths]}
    yield from ((f"whole.{name}", own, None, STATIC + OF_WEIGHTS) for name, own in whole.items())


def outputs(model, samples, runtime):
    results = [run(model, sample, runtime) for sample in samples]
    return [np.stack(values) for values in zip(*results, strict=True)]


def saved(path, model, samples):
    path.write_bytes(model)
    columns = zip(zip(*samples, strict=True), interpreter(model).get_input_details(), strict=True)
    np.savez(path.with_suffix(".npz"), *(encode(np.stack(x), given) for x, given in columns))
    return path


def build_cases(target, folder, arguments):
    for name, build, kind, recipes in sources(arguments.models):
        if not re.search(arguments.only, name):
            continue
        samples = samples_for(model := build(), kind)
        statistics, samples = Quantizer(model).calibrate(samples), samples[:SAMPLES]
        expected = outputs(model, samples, "builtin")
        path = saved(folder / f"{name}.tflite", model, samples)
        yield (source := Case(path, expected, [CLOSE_DB] * len(expected)))
        seen = set()
        for recipe in (r for r in recipes if re.search(arguments.recipes, r)):
            # Without --exact, a lone op that is slow in integers would stay float.
            settings = {"exact": bool(kind) and recipe.startswith("static"), "check": False}
            with suppress(QuantizerError):
                quantizer = Quantizer(model, target)
                result = quantizer.quantize(recipe, calibration=statistics, **settings)
                if (content := result.to_bytes()) in seen:
                    continue
                seen.add(content)
                today = [list(map(sqnr, expected, outputs(content, samples, r))) for r in LITERT]
                least = np.minimum(np.min(today, axis=0) - SLACK_DB, CLOSE_DB)
                path = saved(folder / f"{name}.{recipe}.tflite", content, samples)
                oldest = result.to_json()["oldest_runtime"]
                yield Case(path, expected, least, source, oldest, result.summary())


def is_older(release, oldest):
    """Whether a release such as "LiteRT 1.3.0" comes before the one that a summary names."""

    def parts(name):
        return name.split()[0], [int(number) for number in re.findall(r"\d+", name)]

    family, numbers = parts(release)
    before = [r for r in releases().values() if (family, []) <= parts(r.name) <= (family, numbers)]
    return max(before) < releases()[oldest]


def log_of(case, results):
    return (results / f"{case.path.stem}.log").read_text(errors="replace")


def ops_on_cpu(case, results):
    """Why the GPU left ops to the CPU. Conversions go wherever the op beside them goes."""
    reasons = re.findall(r"^([A-Z_\d]+): ", log_of(case, results), re.MULTILINE)
    return set(reasons) - {"INFO", "WARNING", "ERROR", "VERBOSE", "QUANTIZE", "DEQUANTIZE"}


def judge(case, results):
    if not (path := results / f"{case.path.stem}.npz").exists():
        if not re.search("Didn't find op for|builtin_code out of range", log_of(case, results)):
            return "fails"
        release = (results / "release").read_text()
        return "refused" + " as foretold" * bool(case.oldest and is_older(release, case.oldest))
    described = interpreter(case.path.read_bytes()).get_output_details()
    found = zip(np.load(path).values(), described, case.expected, case.least_db, strict=True)
    for codes, details, expected, least in found:
        for actual in decode(codes, details).reshape(-1, *expected.shape):
            if sqnr(expected, actual) < least:
                return "WRONG"
    left = [len(ops_on_cpu(own, results)) for own in (case, case.source or case)]
    is_worse = left[0] > left[1]
    return "more on the CPU" if is_worse else "right"


def start_runner(python, device, results, paths):
    runner = Path(__file__).with_name("device_runner.py")
    subprocess.run([python, runner, device, results, *paths], check=True)


def on_runtime(device, python, cases, results):
    start_runner(python, device, results, [case.path for case in cases])
    verdicts = {case.path: judge(case, results) for case in cases}
    for case in (c for c in cases if c.source and verdicts[c.source.path] == "right"):
        is_foretold = f"Wrong on {device}" in case.summary and verdicts[case.path] != "right"
        yield case.path.stem, "unfit as foretold" if is_foretold else verdicts[case.path]


def with_vela(target, python, cases, results):
    options = ["--accelerator-config", ACCELERATORS.get(target, "ethos-u55-128")]

    def compiled(case):
        command = [python, "-m", "ethosu.vela", case.path, "--output-dir", results, *options]
        done = subprocess.run(command, capture_output=True, check=False)
        (results / f"{case.path.stem}.log").write_bytes(done.stdout + done.stderr)
        return not done.returncode and (results / f"{case.path.stem}_vela.tflite").read_bytes()

    for case in (case for case in cases if case.source):
        if content := compiled(case):
            yield (
                case.path.stem,
                "compiles" if kinds(content) == ["CUSTOM"] else "partly on the CPU",
            )
        elif compiled(case.source):
            yield case.path.stem, "fails"


def in_mediapipe(target, python, results):
    """The samples are dark, so that a grid from them would be far from that of raw pixels."""
    model, rng = image_classifier(mean=127.5, deviation=127.5), np.random.default_rng(0)
    pixels = (rng.uniform(0, 150, (32, 1, 1, 1, 3)) + rng.uniform(0, 30, (32, 1, 32, 32, 3))) // 1
    samples = np.float32(pixels / 127.5 - 1)
    (expected,) = outputs(model, samples[:SAMPLES], "builtin")
    for output_type in ("uint8", "float32"):
        result = Quantizer(model, target).quantize(
            STATIC[0], calibration=samples, input_type="uint8", output_type=output_type
        )
        result.save(path := results.with_name(f"classifier.{output_type}.tflite"))
        np.savez(path.with_suffix(".npz"), pixels[:SAMPLES].astype(np.uint8))
        start_runner(python, "mediapipe", results, [path])
        if not (found := results / f"{path.stem}.npz").exists():
            yield path.stem, "fails"
        else:
            actual = np.load(found)["arr_0"].reshape(expected.shape)
            yield path.stem, "right" if sqnr(expected, actual) > CLOSE_DB - SLACK_DB else "WRONG"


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
    built, is_good = {}, True
    with tempfile.TemporaryDirectory() as scratch:
        for number, job in enumerate(arguments.jobs):
            target, device, python = re.fullmatch(r"(.+?):(\w+)=(.+)", job).groups()
            folder = (arguments.keep or Path(scratch)) / Path(target).stem
            (results := folder / f"results{number}").mkdir(parents=True)
            if device != "mediapipe" and target not in built:
                built[target] = list(build_cases(target, folder, arguments))
            if device == "mediapipe":
                verdicts = dict(in_mediapipe(target, python, results))
            elif device == "vela":
                verdicts = dict(with_vela(target, python, built[target], results))
            else:
                verdicts = dict(on_runtime(device, python, built[target], results))
            faults = [f"  {name}: {found}" for name, found in verdicts.items() if found not in GOOD]
            print(f"{job}: {dict(Counter(verdicts.values()))}", *faults, sep="\n", flush=True)
            is_good &= bool(verdicts) and not faults
    return not is_good


if __name__ == "__main__":
    sys.exit(main())
