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
    "whisper_tiny_encoder": (5, 5),
    "tiny_resnet8": (128, 2000),
}
FOUR_BITS = ("min_max", "OCTAV", "MSE", "HADAMARD_ROTATION", "AWQ", "GPTQ")
# The model, the recipe or a size for `auto`, the algorithm, and the target.
JOBS = [
    *((name, "dynamic_wi8_afp32", None, "cpu") for name in SAMPLES),
    *((name, recipe, None, "cpu") for name in SAMPLES for recipe in ("int8", "int4")),
    *((name, "static_wi8_ai8", None, "cpu") for name in SAMPLES),
    *((name, "static_wi8_ai16", None, "cpu") for name in ("smollm2", "minilm")),
    *((name, "static_wi8_ai8", None, "npu") for name in ("minilm", "mobilenet_v3")),
    *(
        (name, "dynamic_wi4b32_afp32", key, "cpu")
        for name in ("smollm2", "minilm")
        for key in FOUR_BITS
    ),
    *(
        (name, "dynamic_wi4_afp32", key, "cpu")
        for name in ("smollm2", "tiny_resnet8")
        for key in FOUR_BITS
    ),
    ("resnet50", "dynamic_wi4_afp32", "GPTQ", "cpu"),
    ("smollm2", "91MB", None, "cpu"),
]


def run_job(folder, name, recipe, algorithm, target):
    model, data, held_out = (
        folder / f"{name}.{end}" for end in ("tflite", "calib.npz", "eval.npz")
    )
    quantizer, (seen, unseen) = Quantizer(model, target), SAMPLES[name]
    if recipe[0].isdigit():
        result = quantizer.auto(data, samples=seen, max_size=recipe)
    else:
        given = data if recipe.startswith("static") or algorithm in ("MSE", "AWQ", "GPTQ") else None
        result = quantizer.quantize(recipe, algorithm=algorithm, calibration=given, samples=seen)
    content = result.to_bytes()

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
    arguments = parser.parse_args()
    print("| Model | Recipe | MB | dB | KL | Agreement | KL on other text |\n" + "|---" * 7 + "|")
    for job in JOBS:
        is_there = (arguments.models / f"{job[0]}.tflite").exists()
        if is_there and re.search(arguments.only, " ".join(filter(None, job))):
            try:
                figures = run_job(arguments.models, *job)
            except AccuracyError:
                figures = ["refused", "", "", "", ""]
            recipe = " ".join(word for word in job[1:] if word not in (None, "cpu"))
            print(f"| {' | '.join([job[0], recipe, *figures])} |", flush=True)


if __name__ == "__main__":
    main()
