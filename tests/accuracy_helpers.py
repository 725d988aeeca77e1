"""What the tests of accuracy share. Only the public API is used."""

import tempfile
from pathlib import Path

import numpy as np
from runtimes import LITERT, run, sqnr

from tflite_quantizer import Quantizer

A8 = "static_wi8_ai8"


def normal(*shape, size=1, mean=0):
    return lambda rng: rng.standard_normal(shape, np.float32) * size + mean


def drawn(draw, count, seed):
    """`draw(rng)` gives the input of one sample, or a list of its inputs."""
    rng = np.random.default_rng(seed)
    samples = (draw(rng) for _ in range(count))
    return [[narrowed(x) for x in (s if isinstance(s, list) else [s])] for s in samples]


def narrowed(x):
    return np.asarray(x, np.float32 if x.dtype.kind == "f" else np.int32)


def calibrated(model, draw, recipe=A8, count=32, **options):
    return Quantizer(model).quantize(recipe, calibration=drawn(draw, count, 1), **options)


def first_plan(model, draw, recipe=A8):
    """From saved statistics, which hold no samples: no retry can make up for a wrong choice."""
    quantizer = Quantizer(model)
    with tempfile.TemporaryDirectory() as folder:
        quantizer.calibrate(drawn(draw, 32, 1)).save(path := Path(folder, "statistics.npz"))
        return quantizer.quantize(recipe, calibration=path)


def score(model, result, draw, count=4, output=None):
    """The SQNR on held-out samples, of one output or the worst, on the worst runtime."""
    samples, quantized = drawn(draw, count, 2), result.to_bytes()

    def outputs(content, runtime):
        found = list(zip(*(run(content, x, runtime) for x in samples), strict=True))
        return found if output is None else [found[output]]

    expected = outputs(model, "builtin")
    return min(min(map(sqnr, expected, outputs(quantized, runtime))) for runtime in LITERT)


def is_static(result, name):
    """Whether the op whose output has this name works on integer activations."""
    own = (d for d in result.plan.decisions if d.scope == f"{name};")
    (decision,) = (d for d in own if d.op.kind != "MUL")  # Balancing may add one.
    return decision.describe().startswith("static")
