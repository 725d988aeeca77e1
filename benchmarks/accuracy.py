"""Quantizes on calibration samples and scores on others, a table row for each job.

    python benchmarks/accuracy.py MODELS

MODELS holds NAME.tflite, NAME.calib.npz and NAME.eval.npz, as real_models.py writes them. Jobs for
models that are not there are skipped. If there is a NAME.other.npz, with text of another kind, that
is scored too. The recipes int8 and int4 get no samples.
"""

import argparse
import re
from pathlib import Path

from tflite_quantizer import AccuracyError, Quantizer, compare

# The calibration and evaluation samples of each model.
SAMPLES = {
    "smollm2": (64, 8),
    "minilm": (64, 256),
    "resnet50": (128, 400),
    "mobilenet_v3": (128, 400),
    "efficientnet_b0": (128, 400),
    "whisper_tiny_encoder": (5, 5),
    "tiny_resnet8": (128, 2000),
}
FOUR_BITS = ("min_max", "OCTAV", "MSE", "HADAMARD_ROTATION", "AWQ", "GPTQ")
NPUS = ("npu", "ethos-u55", "edgetpu")
# The model, the recipe, the algorithm, and the target.
JOBS = [
    *(
        (name, recipe, None, "cpu")
        for name in SAMPLES
        for recipe in ("dynamic_wi8_afp32", "int8", "int4", "static_wi8_ai8")
    ),
    ("minilm", "static_wi8_ai16", None, "cpu"),
    ("minilm", "static_wi8_ai8", None, "npu"),
    *(
        (name, "static_wi8_ai8", None, t)
        for name in ("mobilenet_v3", "efficientnet_b0")
        for t in NPUS
    ),
    ("tiny_resnet8", "static_wi8_ai8", None, "micro"),
    *(("tiny_resnet8", r, None, "ethos-u55") for r in ("static_wi8_ai8", "static_wi4_ai8_gptq")),
    *(("minilm", "dynamic_wi4b32_afp32", key, "cpu") for key in FOUR_BITS),
    *(("smollm2", "dynamic_wi4b32_afp32", key, "cpu") for key in ("min_max", "AWQ", "GPTQ")),
    *(("tiny_resnet8", "dynamic_wi4_afp32", key, "cpu") for key in ("min_max", "GPTQ")),
]


def run_job(folder, keep, name, recipe, algorithm, target):
    model, data, held_out = (
        folder / f"{name}.{end}" for end in ("tflite", "calib.npz", "eval.npz")
    )
    quantizer, (seen, unseen) = Quantizer(model, target), SAMPLES[name]
    given = data if recipe.startswith("static") or algorithm in ("MSE", "AWQ", "GPTQ") else None
    result = quantizer.quantize(recipe, algorithm=algorithm, calibration=given, samples=seen)
    content = result.to_bytes()
    if keep:
        result.save(keep / f"{name}.{recipe}.{algorithm or target}.tflite", overwrite=True)

    def scored(samples):
        return compare(model, content, samples, samples=unseen, layer_samples=0).score

    score = scored(held_out)
    is_classifier = score.kl is not None
    return [
        f"{result.size / 1e6:.2f}",
        f"{score.sqnr_db:.1f}",
        f"{score.kl:.3g}" if is_classifier else "",
        f"{score.agreement:.1%}" if is_classifier else "",
        f"{scored(other).kl:.3g}" if (other := folder / f"{name}.other.npz").exists() else "",
    ]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", type=Path)
    parser.add_argument("--only", default="", metavar="REGEX", help="searched in each job's words")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="for the quantized models")
    arguments = parser.parse_args()
    print("| Model | Recipe | MB | dB | KL | Agreement | KL on other text |\n" + "|---" * 7 + "|")
    for job in JOBS:
        is_there = (arguments.models / f"{job[0]}.tflite").exists()
        if is_there and re.search(arguments.only, " ".join(filter(None, job))):
            try:
                figures = run_job(arguments.models, arguments.keep, *job)
            except AccuracyError:
                figures = ["refused", "", "", "", ""]
            recipe = " ".join(word for word in job[1:] if word not in (None, "cpu"))
            print(f"| {' | '.join([job[0], recipe, *figures])} |", flush=True)


if __name__ == "__main__":
    main()
