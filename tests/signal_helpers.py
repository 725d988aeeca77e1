"""What the tests of exact, wide and unseen values share. Only the public API is used."""

import tempfile
import warnings
from pathlib import Path

import numpy as np
from accuracy_helpers import A8, drawn
from builder import fb
from runtimes import LITERT, MICRO, run, sqnr

from tflite_quantizer import Quantizer, QuantizerWarning

RUNTIMES = {"cpu": LITERT, "npu": LITERT, "micro": MICRO}
F = np.float32


def planned(model, draw, target="cpu", recipe=A8, count=32, **options):
    """The first plan: saved statistics hold no samples, so no retry hides a wrong choice."""
    quantizer = Quantizer(model, target)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore", QuantizerWarning)
        if not recipe.startswith("static"):
            return quantizer.quantize(recipe, **options)
        quantizer.calibrate(drawn(draw, count, 1)).save(path := Path(folder, "statistics.npz"))
        return quantizer.quantize(recipe, calibration=path, **options)


def pairs(model, result, draw, output=0, count=8):
    """For each runtime of the target, an output of the float and the new model on fresh inputs."""
    samples, quantized = drawn(draw, count, 2), result.to_bytes()
    expected = np.array([run(model, x, "builtin")[output] for x in samples])
    for runtime in RUNTIMES.get(result.plan.target.name) or LITERT:
        yield expected, np.array([run(quantized, x, runtime)[output] for x in samples])


def worst(model, result, draw, output=0, count=8, part=...):
    return min(sqnr(a[part], b[part]) for a, b in pairs(model, result, draw, output, count))


def reasons(result):
    return {d.reason.name for d in result.plan.decisions if d.reason}


def dense(g, x, width, name=None, activation=0):
    return g.dense(x, g.weights(width, g.shape(x)[-1]), g.weights(width) / 8, name, activation)


def cast(g, x, dtype="float32"):
    return g.op("CAST", [x], dtype=dtype)


def join(g, *parts):
    shape = [*g.shape(parts[0])[:-1], sum(g.shape(part)[-1] for part in parts)]
    return g.op("CONCATENATION", parts, shape, fb.ConcatenationOptionsT(len(shape) - 1))


def columns(g, x, start, count):
    *rest, _ = g.shape(x)
    return g.op("SLICE", [x, [0] * len(rest) + [start], [*rest, count]], [*rest, count])


def reduced(g, kind, x):
    return g.op(kind, [x, [-1]], [*g.shape(x)[:-1], 1], fb.ReducerOptionsT(True))


def mul(g, a, b):
    return g.op("MUL", [a, b], options=fb.MulOptionsT())


def add(g, a, b):
    return g.op("ADD", [a, b], options=fb.AddOptionsT())


def sub(g, a, b):
    return g.op("SUB", [a, b], options=fb.SubOptionsT())
