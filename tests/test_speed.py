"""The choices for speed on `cpu`. They are checked by where ops run, and never by a clock."""

import itertools

import numpy as np
import pytest
from accuracy_helpers import A8, calibrated, drawn, first_plan, is_static, normal, score
from builder import RELU, VALID, Graph, fb
from op_models import OP_MODELS, add, mul
from runtimes import LITERT, assert_close, kinds, ops, random_inputs, run, type_of, undelegated
from static_helpers import static

from tflite_quantizer import Quantizer, Rule
from tflite_quantizer.execution import timing
from tflite_quantizer.targets.loading import find_target
from tflite_quantizer.utils.min_cut import Network

f32 = np.float32
IMAGE = (1, 32, 32, 32)


def conv(g, x, width, kernel=3, **options):
    return g.conv(x, g.weights(width, kernel, kernel, g.shape(x)[-1]), **options)


def prelu(g, x):
    return g.op("PRELU", [x, g.rng.uniform(0.1, 0.4, g.shape(x)[-1]).astype(f32)])


def average(g, x):
    return g.op("AVERAGE_POOL_2D", [x], options=fb.Pool2DOptionsT(fb.Padding.SAME, 1, 1, 2, 2))


@pytest.mark.parametrize("kind", [kind for kind in OP_MODELS if kind not in ("WHILE", "IF")])
def test_the_profile_knows_which_int8_ops_leave_xnnpack(kind):
    is_slow = "a8" in find_target("cpu").support(kind).slow
    for build in OP_MODELS[kind].values():
        if kind not in undelegated(model := build()) and kind != "CAST" and not is_slow:
            assert kind not in undelegated(static(model))


@pytest.mark.parametrize(
    "between",
    [
        prelu,
        average,
        lambda g, x: g.op("GELU", [x], options=fb.GeluOptionsT()),
        lambda g, x: g.op("MAXIMUM", [x, f32([-0.5])]),
        lambda g, x: add(g, x, g.op("RELU", [x])),
    ],
    ids=["prelu", "average", "gelu", "maximum", "lone relu"],
)
def test_no_op_leaves_xnnpack_under_a_static_wildcard(between):
    g = Graph()
    model = g.outputs(conv(g, between(g, conv(g, g.input(IMAGE), 32, name="a")), 32)).bytes()
    result = calibrated(model, normal(*IMAGE), count=8)
    assert undelegated(result.to_bytes()) == [] and is_static(result, "a")
    assert undelegated(calibrated(model, normal(*IMAGE), count=8, exact=True).to_bytes())
    assert score(model, result, normal(*IMAGE)) > 28


def test_gains_pass_through_a_float_prelu_without_a_mul():
    g = Graph()
    sizes = np.geomspace(1, 100, 32, dtype=f32)
    x = g.conv(g.input(IMAGE), g.weights(32, 3, 3, 32) * sizes[:, None, None, None])
    model = g.outputs(g.conv(prelu(g, x), g.weights(32, 3, 3, 32) / sizes)).bytes()
    result = first_plan(model, normal(*IMAGE))
    assert "MUL" not in kinds(result.to_bytes())
    assert score(model, result, normal(*IMAGE)) > 28


def test_a_cheap_op_between_float_ops_is_not_worth_its_conversions():
    g = Graph()
    x = prelu(g, conv(g, g.input(IMAGE), 32, name="heavy"))
    x = prelu(g, g.conv(x, g.weights(1, 1, 1, 32), depthwise=True, name="light"))
    model = g.outputs(conv(g, x, 32)).bytes()
    result = first_plan(model, normal(*IMAGE))
    assert is_static(result, "heavy") and not is_static(result, "light")
    assert "would take longer than it saves" in result.summary()
    assert score(model, result, normal(*IMAGE)) > 28


@pytest.mark.parametrize("seed", range(20))
def test_the_cut_is_the_cheapest(seed):
    rng, nodes = np.random.default_rng(seed), ["source", "sink", *range(6)]
    pairs = itertools.permutations(nodes, 2)
    edges = [(a, b, int(rng.integers(1, 9))) for a, b in pairs if rng.random() < 0.35]

    def cost(side):
        return sum(capacity for a, b, capacity in edges if a not in side and b in side)

    sides = (c for n in range(7) for c in itertools.combinations(range(6), n))
    found = Network(edges).reaching("source", "sink")
    assert "source" not in found
    assert cost(found) == min(cost({"sink", *side}) for side in sides)


def test_a_narrow_convolution_is_weight_only_and_a_wide_one_dynamic():
    g = Graph()
    x = conv(g, conv(g, g.input([1, 64, 64, 8]), 16, 1, name="narrow"), 64, name="wide")
    model = g.outputs(x).bytes()
    result = Quantizer(model).quantize()
    modes = [decision.describe().split()[0] for decision in result.plan.decisions]
    assert modes == ["weight-only", "dynamic"]
    assert undelegated(result.to_bytes()) == []
    assert_close(model, result.to_bytes(), 35)
    assert "DEQUANTIZE" not in kinds(Quantizer(model).quantize(exact=True).to_bytes())


def test_no_conversion_comes_between_a_pad_and_its_convolution():
    g = Graph()
    model = g.outputs(padded(g, g.input([1, 224, 224, 3]), [[1, 1], [1, 1]], 2)).bytes()
    (decision,) = Quantizer(model).quantize().plan.decisions
    assert decision.describe().startswith("weight-only")
    g = Graph()
    model = g.outputs(padded(g, prelu(g, g.input(IMAGE)), [[1, 1], [1, 1]], 2)).bytes()
    result = first_plan(model, normal(*IMAGE))
    assert kinds(result.to_bytes())[:4] == ["PRELU", "QUANTIZE", "PAD", "CONV_2D"]


def test_weight_only_layers_of_a_float16_model_stay_on_xnnpack():
    g = Graph()
    halves = (g.weights(32, 3, 3, 32), g.weights(32))
    weights, bias = (g.op("DEQUANTIZE", [array.astype("f2")]) for array in halves)
    model = g.outputs(g.conv(g.input(IMAGE), weights, bias)).bytes()
    result = Quantizer(model).quantize("weight_only_wi8_afp32").to_bytes()
    assert undelegated(result) == []
    assert_close(model, result, 35)


def padded(g, x, paddings, stride):
    (top, bottom), (left, right) = paddings
    _, height, width, depth = g.shape(x)
    shape = [1, height + top + bottom, width + left + right, depth]
    x = g.op("PAD", [x, [[0, 0], *paddings, [0, 0]]], shape)
    result = [1, *((side - 3) // stride + 1 for side in shape[1:3]), 16]
    operands = [x, g.weights(16, 3, 3, depth), g.weights(16)]
    return g.op("CONV_2D", operands, result, fb.Conv2DOptionsT(VALID, stride, stride, RELU))


def transposed(g, x, *orders):
    for order in orders:
        x = g.op("TRANSPOSE", [x, list(order)], [g.shape(x)[axis] for axis in order])
    return conv(g, x, 16)


def selected(g, x, threshold=0):
    positive = g.op("GREATER", [x, f32(threshold)], dtype="bool")
    scaled = mul(g, x, g.rng.uniform(0.1, 1.4, (1, 1, 1, 16)).astype(f32))
    return conv(g, g.op("SELECT", [positive, x, scaled], g.shape(x)), 16)


def reshaped(g, x):
    return conv(g, g.reshape(g.reshape(g.reshape(x, [64, 16]), [1024]), [1, 4, 16, 16]), 16)


# How to build it, and the ops that are left beside the convolution.
TIDYING = {
    "same padding": (lambda g, x: padded(g, x, [[1, 1], [1, 1]], 1), []),
    "strided padding": (lambda g, x: padded(g, x, [[0, 1], [0, 1]], 2), []),
    "other padding": (lambda g, x: padded(g, x, [[1, 1], [1, 1]], 2), ["PAD"]),
    "causal padding": (lambda g, x: padded(g, x, [[2, 0], [1, 1]], 1), ["PAD"]),
    "there and back": (lambda g, x: transposed(g, x, (0, 3, 1, 2), (0, 2, 3, 1)), []),
    "two transposes": (lambda g, x: transposed(g, x, (0, 3, 1, 2), (0, 3, 2, 1)), ["TRANSPOSE"]),
    "reshapes": (reshaped, ["RESHAPE"]),
    "spelt-out prelu": (selected, ["PRELU"]),
    "no prelu": (lambda g, x: selected(g, x, 0.5), ["GREATER", "MUL", "SELECT"]),
}


@pytest.mark.parametrize("name", TIDYING)
def test_ops_that_do_nothing_go_and_the_outputs_stay_exactly(name):
    g, (build, left) = Graph(), TIDYING[name]
    model = g.outputs(build(g, g.input([1, 8, 8, 16]))).bytes()
    tidy, plain = (Quantizer(model).quantize(exact=exact).to_bytes() for exact in (False, True))
    assert kinds(tidy) == [*left, "CONV_2D"] and kinds(plain) == kinds(model)
    inputs = random_inputs(model)
    for runtime in LITERT:
        assert np.allclose(run(tidy, inputs, runtime), run(plain, inputs, runtime), atol=1e-5)
    draw = normal(1, 8, 8, 16)
    assert score(model, calibrated(model, draw), draw) > 25
    assert score(model, calibrated(model, draw, "dynamic_wi8_afp32", algorithm="AWQ"), draw) > 30


@pytest.mark.parametrize("recipe", ["dynamic_wi8_afp32", "weight_only_wi8_afp32", A8])
@pytest.mark.parametrize("shape", [(), (16,), (1, 1, 1, 16), (1, 1, 1, 1, 16), (8, 1)])
@pytest.mark.parametrize("activation", [0, RELU])
def test_a_gain_folds_into_the_rows_of_a_linear_layer(recipe, shape, activation):
    g, draw = Graph(), normal(1, 8, 8, 16)
    x = g.conv(
        g.input([1, 8, 8, 16]), g.weights(16, 3, 3, 16), g.weights(16), activation=activation
    )
    gains = np.asarray(g.rng.uniform(0.5, 2, shape) * g.rng.choice([-1, 1], shape), f32)
    y = g.op("MUL", [x, gains], np.broadcast_shapes(g.shape(x), shape), fb.MulOptionsT())
    model = g.outputs(conv(g, g.reshape(y, g.shape(x)), 16)).bytes()
    result = calibrated(model, draw, recipe)
    assert ("MUL" in kinds(result.to_bytes())) == (bool(activation) or shape == (8, 1))
    assert score(model, result, draw) > 28


def test_a_bypassed_op_stays_for_its_other_readers_and_for_a_rule_that_names_it():
    g = Graph()
    first = g.reshape(g.input([1, 8, 8, 16]), [64, 16])
    model = g.outputs(conv(g, g.reshape(first, [1, 4, 16, 16]), 16), first).bytes()
    assert_close(model, Quantizer(model).quantize().to_bytes(), 35)
    g = Graph()
    model = g.outputs(padded(g, g.input([1, 8, 8, 16]), [[1, 1], [1, 1]], 1)).bytes()
    rules = [Rule.static(), Rule.no_quantize(operation="PAD")]
    (pad,) = (
        op
        for op in ops(calibrated(model, normal(1, 8, 8, 16), rules).to_bytes())
        if op.kind == "PAD"
    )
    assert type_of(pad.operands[0]) == "FLOAT32"


@pytest.mark.parametrize(
    ("recipe", "is_slow"),
    [
        ("dynamic_wi4_afp32", True),
        ("static_wi8_ai16", True),
        (A8, False),
        ("dynamic_wi8_afp32", False),
    ],
)
def test_the_summary_names_slow_forms_and_gives_the_time(recipe, is_slow):
    g = Graph()
    model = g.outputs(conv(g, g.input([1, 8, 8, 16]), 16)).bytes()
    result = calibrated(model, normal(1, 8, 8, 16), recipe)
    assert ("Slower than float" in result.summary()) == is_slow
    time = result.to_json()["time"]
    assert (
        f"Time: {time['milliseconds'] / time['float_milliseconds']:.2f} times" in result.summary()
    )
    assert not time["is_estimate"]
    assert Quantizer(model).quantize(check=False).to_json()["time"] is None


def test_a_model_too_large_to_load_whole_gets_an_estimate(monkeypatch):
    monkeypatch.setattr(timing, "MAX_WHOLE_BYTES", 0)
    g = Graph()
    model = g.outputs(conv(g, conv(g, g.input(IMAGE), 64), 64)).bytes()
    time = Quantizer(model).quantize(A8, calibration=drawn(normal(*IMAGE), 4, 0)).to_json()["time"]
    assert time["is_estimate"] and 0.1 < time["milliseconds"] / time["float_milliseconds"] < 0.6
