"""How long outputs take beside their float source: XNNPACK, one thread.

    python benchmarks/latency.py MODEL.tflite... [--peer PEER_VENV/bin/python] [--published DIR]

Static recipes calibrate on NAME.calib.npz beside the model, or else on uniform noise, which shows
the speed and nothing of the accuracy. DIR holds published int8 models as NAME_int8.tflite.
"""

import argparse
import subprocess
import tempfile
import time
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from tflite_quantizer import Quantizer, QuantizerError, compare
from tflite_quantizer.source import open_source
from tflite_quantizer.utils.modelfile.writer import lay_out

RECIPES = {
    "Default": "dynamic_wi8_afp32",
    "Weight-only": "weight_only_wi8_afp32",
    "Static": "static_wi8_ai8",
}
SAMPLES, SECONDS, MIN_MILLISECONDS = 32, 0.2, 0.1
PEER = """
import sys, numpy
from litert_quantizer import quantizer, recipe
model, name, data, output = sys.argv[1:]
tool = quantizer.Quantizer(model, getattr(recipe, name)())
arrays = dict(numpy.load(data))
samples = [dict(zip(arrays, sample)) for sample in zip(*arrays.values())]
from ai_edge_litert.interpreter import Interpreter
key = next(iter(Interpreter(model).get_signature_list()))
statistics = tool.calibrate({key: samples}) if tool.need_calibration else None
tool.quantize(statistics).export_model(output)
"""


def loaded(content):
    interpreter = Interpreter(model_content=content, num_threads=1)
    interpreter.allocate_tensors()
    return interpreter


def samples_for(model, count):
    if (file := model.with_suffix(".calib.npz")).exists():
        return {name: array[:count] for name, array in np.load(file).items() if name != "labels"}
    interpreter, rng = loaded(model.read_bytes()), np.random.default_rng(0)
    inputs = {details["name"]: details for details in interpreter.get_input_details()}
    for key in list(interpreter.get_signature_list())[:1]:
        inputs = interpreter.get_signature_runner(key).get_input_details()
    return {name: rng.random((count, *d["shape"])).astype(d["dtype"]) for name, d in inputs.items()}


def milliseconds(contents):
    """Of each model, run in turns. A low quantile leaves out what other processes took."""
    interpreters, times = [loaded(content) for content in contents], [[] for _ in contents]
    for interpreter in interpreters:
        for d in interpreter.get_input_details():
            interpreter.set_tensor(
                d["index"], np.random.default_rng(0).random(d["shape"]).astype(d["dtype"])
            )
    end = time.perf_counter() + SECONDS * len(contents)
    while time.perf_counter() < end or len(times[0]) < 3:
        for interpreter, own in zip(interpreters, times, strict=True):
            interpreter.invoke()  # Brings its weights back into the cache.
            start = time.perf_counter()
            interpreter.invoke()
            own.append(1000 * (time.perf_counter() - start))
    return [np.quantile(own, 0.1) for own in times]


def with_signature(path):
    """The peer calibrates only a model that has one."""
    model = open_source(path).model
    entries = model.signatures or (replace(model.entry_points()[0], key="serving_default"),)
    return lay_out(replace(model, signatures=entries)).to_bytes()


def from_peer(python, path, recipe, samples):
    with tempfile.TemporaryDirectory() as folder:
        (model := Path(folder, "model.tflite")).write_bytes(with_signature(path))
        np.savez(data := Path(folder, "data.npz"), **samples)
        output = Path(folder, "output.tflite")
        subprocess.run(
            [python, "-c", PEER, model, recipe, data, output], capture_output=True, check=False
        )
        return output.read_bytes()


def outputs(model, samples, arguments):
    """By column. One that cannot be made, or does not run, is left out."""
    makers = {}
    for title, recipe in RECIPES.items():
        data = samples if title == "Static" else None
        makers[title] = lambda r=recipe, d=data: (
            Quantizer(model, arguments.target).quantize(r, calibration=d).to_bytes()
        )
        if arguments.peer:
            makers[f"{title}, peer"] = lambda r=recipe: from_peer(arguments.peer, model, r, samples)
    if arguments.published:
        makers["Published"] = (arguments.published / f"{model.stem}_int8.tflite").read_bytes
    found = dict.fromkeys(makers)
    for title, make in makers.items():
        try:
            milliseconds([content := make()])
            found[title] = (
                content,
                compare(model, content, samples, samples=4, layer_samples=0).sqnr_db,
            )
        except (QuantizerError, OSError, RuntimeError, ValueError):
            pass
    return found


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--peer", type=Path, help="a Python that has litert-quantizer==0.11.0")
    parser.add_argument("--samples", type=int, default=SAMPLES, metavar="N", help="default: 32")
    parser.add_argument("--target", default="cpu", metavar="NAME|FILE")
    parser.add_argument("--published", type=Path, metavar="DIR")
    arguments, ratios = parser.parse_args(), {}
    warnings.simplefilter("ignore")
    for model in arguments.models:
        try:
            if milliseconds([model.read_bytes()])[0] < MIN_MILLISECONDS:
                continue
        except (RuntimeError, ValueError):  # It needs custom ops, or real inputs.
            continue
        found = outputs(model, samples_for(model, arguments.samples), arguments)
        if not ratios:
            print(f"| Model | Float, ms | {' | '.join(found)} |\n{'|---' * (len(found) + 2)}|")
            ratios = {title: [] for title in found}
        made = {title: own for title, own in found.items() if own}
        source, *times = milliseconds([model.read_bytes(), *(own[0] for own in made.values())])
        cells = dict.fromkeys(found, "-")
        for (title, (_, sqnr)), own in zip(made.items(), times, strict=True):
            ratios[title].append(own / source)
            cells[title] = f"{own / source:.2f} ({f'{sqnr:.0f} dB' if sqnr < 120 else 'unchanged'})"
        print(f"| {model.stem} | {source:.2f} | {' | '.join(cells.values())} |", flush=True)
    for title, summary in (("Geometric mean", lambda r: np.exp(np.log(r).mean())), ("Worst", max)):
        cells = (f"{summary(own):.2f}" if own else "-" for own in ratios.values())
        print(f"| {title} | | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
