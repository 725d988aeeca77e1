"""Values that span too much for 8 bits: spectra, divisors, raw features, boxes beside scores."""

import numpy as np
import pytest
from accuracy_helpers import A8, is_static, normal
from builder import RELU, Graph, fb
from runtimes import type_of, weight_types
from signal_helpers import (
    F,
    add,
    dense,
    join,
    mul,
    planned,
    reasons,
    reduced,
    sub,
    worst,
)
from static_helpers import A16, interface

from tflite_quantizer import Quantizer, RecipeError

DYNAMIC, INT4 = "dynamic_wi8_afp32", "dynamic_wi4_afp32"
RECIPES = [DYNAMIC, INT4, A8]
GUARDS = {"MAGNIFIED", "SPECTRUM", "UNLIKE_COLUMNS", "RESCALED", "RAW_VALUES"}
FRAME, BINS = 128, 65


def audio(rng):
    """A loud tone over faint noise, at any volume."""
    tone = np.sin(np.arange(4 * FRAME).reshape(4, FRAME) * rng.uniform(0.1, 2.5))
    return (tone + 0.003 * rng.standard_normal(tone.shape)) * 10 ** rng.uniform(-2, 0)


def front_end(transform, compression):
    g = Graph()
    x = mul(g, g.input([4, FRAME]), np.hanning(FRAME).astype(F))
    angles = 2 * np.pi * np.outer(np.arange(BINS), np.arange(FRAME)) / FRAME
    if transform == "rfft":
        spectrum = g.op(
            "RFFT2D", [g.reshape(x, [4, 1, FRAME]), [1, FRAME]], [4, 1, BINS], dtype="complex64"
        )
        power = g.reshape(g.op("COMPLEX_ABS", [spectrum]), [4, BINS])
        power = mul(g, power, power)
    else:
        parts = (g.dense(x, wave(angles).astype(F)) for wave in (np.cos, np.sin))
        power = add(g, *(mul(g, part, part) for part in parts))
        power = g.op("SQRT", [power]) if transform == "magnitude" else power
    bank = np.maximum(1 - np.abs(np.arange(BINS) - np.linspace(2, 62, 24)[:, None]) / 3, 0)
    mel = g.dense(power, bank.astype(F))
    y = {
        "log": lambda: g.op("LOG", [add(g, mel, F([1e-6]))]),
        "floored log": lambda: g.op("LOG", [g.op("MAXIMUM", [mel, F([1e-10])])]),
        "power": lambda: g.op("POW", [add(g, mel, F([1e-6])), F([0.1])]),
        "rsqrt": lambda: g.op("RSQRT", [add(g, mel, F([1e-4]))]),
        "ratio": lambda: g.op("DIV", [F([1]), add(g, mel, F([1e-4]))], [4, 24], fb.DivOptionsT()),
    }[compression]()
    return g.outputs(y, dense(g, y, 64, "head")).bytes()


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("compression", ["log", "floored log", "power", "rsqrt", "ratio"])
@pytest.mark.parametrize("transform", ["rfft", "matrix", "magnitude"])
def test_a_mel_front_end_keeps_its_quiet_bands(transform, compression, recipe):
    model = front_end(transform, compression)
    result = planned(model, audio, recipe=recipe)
    assert worst(model, result, audio, count=4) > 30
    assert weight_types(result.to_bytes())[-1] != "FLOAT32"


def layer_norm(g, x, by_division=False):
    centred = sub(g, x, reduced(g, "MEAN", x))
    variance = add(g, reduced(g, "MEAN", mul(g, centred, centred)), F([1e-5]))
    if by_division:
        return g.op("DIV", [centred, g.op("SQRT", [variance])], options=fb.DivOptionsT())
    return mul(g, centred, g.op("RSQRT", [variance]))


def over(g, a, b):
    return g.op("DIV", [a, b], options=fb.DivOptionsT())


HARMLESS = {
    "gelu": lambda g, x: mul(g, x, g.op("TANH", [add(g, x, g.op("POW", [x, F([3])]))])),
    "softsign": lambda g, x: over(g, x, add(g, g.op("ABS", [x]), F([1]))),
    "softplus": lambda g, x: g.op("LOG", [add(g, g.op("EXP", [x]), F([1]))]),
    "layer norm": layer_norm,
    "layer norm by division": lambda g, x: layer_norm(g, x, True),
    "unit length": lambda g, x: over(g, x, g.op("SQRT", [reduced(g, "SUM", mul(g, x, x))])),
    "softmax": lambda g, x: over(g, e := g.op("EXP", [x]), reduced(g, "SUM", e)),
    "constant divisor": lambda g, x: over(g, x, F([8])),
    "square": lambda g, x: g.op("POW", [x, F([2])]),
}


@pytest.mark.parametrize("recipe", [DYNAMIC, A8])
@pytest.mark.parametrize("name", HARMLESS)
def test_activations_and_normalizations_are_left_alone(name, recipe):
    g = Graph()
    y = dense(g, HARMLESS[name](g, dense(g, g.input([4, 32]), 32)), 32)
    assert not reasons(planned(g.outputs(y).bytes(), normal(4, 32), recipe=recipe)) & GUARDS


def unlike_features(kind, width, spread=1e4):
    """The first layer makes up for the sizes of its inputs."""
    g = Graph()
    count = 6 if kind == "conv" else 24
    sizes = g.rng.permutation(np.geomspace(1, spread, count)).astype(F) / F(30)
    shape = [1, 6, 6, count] if kind == "conv" else [1, count]
    x = g.input(shape)
    if kind == "conv":
        x = g.reshape(g.conv(x, g.weights(width, 3, 3, count) / sizes, name="first"), [36, width])
    elif kind == "matmul":
        weights = (g.weights(width, count) / sizes).T.copy()
        x = g.op("BATCH_MATMUL", [x, weights], [1, width], fb.BatchMatMulOptionsT(), "first")
    else:
        x = g.dense(x, g.weights(width, count) / sizes, name="first")
    y = dense(g, g.op("RELU", [x]), 8 if width > 64 else 128)
    return g.outputs(y).bytes(), normal(*shape, size=sizes)


@pytest.mark.parametrize("width", [8, 256])
@pytest.mark.parametrize("kind", ["dense", "conv", "matmul"])
@pytest.mark.parametrize(
    ("recipe", "target", "least"),
    [(DYNAMIC, "cpu", 30), (INT4, "cpu", 13), (A8, "npu", 20)]
    + [(recipe, target, 25) for recipe in (A8, A16) for target in ("cpu", "micro")],
)
def test_unlike_columns_all_count(recipe, target, least, kind, width):
    model, draw = unlike_features(kind, width, 1e3 if target == "npu" else 1e4)
    assert worst(model, planned(model, draw, target, recipe), draw) > least


@pytest.mark.parametrize("target", ["cpu", "micro"])
@pytest.mark.parametrize("large", [2, 8, 14])
def test_two_inputs_of_unlike_sizes_both_count(large, target):
    g = Graph()
    sizes = np.repeat(F([1000, 0.1]), [large, 16 - large])
    x = join(g, g.input([1, large]), g.input([1, 16 - large]))
    model = g.outputs(dense(g, g.dense(x, g.weights(256, 16) / sizes), 8)).bytes()

    def draw(rng):
        return np.hsplit(normal(1, 16, size=sizes)(rng), [large])

    assert worst(model, planned(model, draw, target), draw) > 25


@pytest.mark.parametrize("recipe", [DYNAMIC, A8])
@pytest.mark.parametrize("kind", ["dense", "conv"])
def test_columns_that_differ_little_are_left_alone(kind, recipe):
    assert not reasons(planned(*unlike_features(kind, 8, spread=4), recipe=recipe)) & GUARDS


def sensors(form, mean, size):
    g = Graph()
    x, mean, size = g.input([1, 4]), F(mean), F(size)
    if form == "divided":
        x = over(g, sub(g, x, mean), size)
    elif form == "scaled first":
        x = add(g, mul(g, x, 1 / size), -mean / size)
    else:
        x = mul(g, sub(g, x, mean), 1 / size)
    y = dense(g, dense(g, x, 32, "first", RELU), 8, "y")
    return g.outputs(y).bytes(), normal(1, 4, size=size, mean=mean)


@pytest.mark.parametrize("target", ["cpu", "micro"])
@pytest.mark.parametrize("form", ["multiplied", "divided", "scaled first"])
def test_raw_sensor_values_are_normalized_in_float(form, target):
    model, draw = sensors(form, [101325, 21, 0.4, 0], [300, 3, 0.1, 0.02])
    result = planned(model, draw, target)
    assert worst(model, result, draw) > 25
    assert is_static(result, "first")


def test_an_int8_input_for_raw_sensor_values_is_refused():
    model, draw = sensors("multiplied", [101325, 21, 0.4, 0], [300, 3, 0.1, 0.02])
    with pytest.raises(RecipeError, match=r"erase.*--io float32"):
        planned(model, draw, "micro", io="int8")


def test_the_normalization_of_like_values_stays_in_integers():
    result = planned(*sensors("multiplied", [120, 115, 105, 110], [58, 57, 57, 60]), "micro")
    assert [type_of(tensor) for tensor in interface(result.to_bytes())] == ["INT8", "INT8"]


def detector(pixels, reshaped=False):
    g = Graph()
    x = g.input([16, 16])
    boxes = mul(g, g.op("LOGISTIC", [dense(g, x, 4)]), F([pixels]))
    y = join(g, boxes, g.op("LOGISTIC", [dense(g, x, 3)]))
    return g.outputs(g.reshape(y, [1, 16, 7]) if reshaped else y).bytes()


@pytest.mark.parametrize("target", ["cpu", "micro", "npu"])
@pytest.mark.parametrize("reshaped", [False, True])
def test_scores_survive_beside_boxes_in_pixels(reshaped, target):
    model, draw = detector(640, reshaped), normal(16, 16)
    result = planned(model, draw, target)
    assert worst(model, result, draw, part=np.s_[..., 4:]) > 25
    assert worst(model, result, draw, part=np.s_[..., :4]) > 25


@pytest.mark.parametrize("target", ["cpu", "npu"])
def test_an_int8_output_for_boxes_and_scores_is_refused_with_the_type_that_works(target):
    model, draw = detector(640), normal(16, 16)
    with pytest.raises(RecipeError, match="--io int16"):
        planned(model, draw, target, io="int8")
    assert worst(model, planned(model, draw, target, io="int16"), draw, part=np.s_[..., 4:]) > 25


def test_boxes_in_shares_of_the_image_fit_an_int8_output():
    result = planned(detector(1.5), normal(16, 16), "npu")
    assert type_of(interface(result.to_bytes())[1]) == "INT8"


@pytest.mark.parametrize("decades", [2, 3, 4])
def test_an_int16_logarithm_beats_an_int8_one(decades):
    g = Graph()
    model = g.outputs(g.op("LOG", [g.input([1, 256])])).bytes()

    def draw(rng):
        return 10 ** rng.uniform(-decades, 0, (1, 256))

    narrow, wide = (
        worst(model, planned(model, draw, recipe=r, exact=True), draw) for r in (A8, A16)
    )
    assert wide > max(narrow + 10, 30)


def test_rows_of_a_table_are_no_raw_features():
    g = Graph()
    rows = g.op("EMBEDDING_LOOKUP", [g.input([4], dtype="int32"), g.weights(512, 64)], [4, 64])
    weights = g.weights(64, 64) * np.geomspace(1, 100, 64, dtype=np.float32)
    plan = Quantizer(g.outputs(g.dense(rows, weights)).bytes()).plan()
    assert [decision.describe() for decision in plan.decisions] == ["dynamic int8 per-channel"] * 2
