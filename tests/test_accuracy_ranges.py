"""Each choice of a range, and each rewrite for int8, on a model that loses accuracy without it."""

import numpy as np
import pytest
from accuracy_helpers import A8, calibrated, drawn, first_plan, normal, score
from builder import RELU, Graph, fb
from op_models import single
from rewrite_models import IMAGE, WIDTH, f32, norm, sandwich, square
from runtimes import undelegated

from tflite_quantizer import Quantizer, Rule, load_recipe

ROWS = (64, WIDTH)
LARGE = (16384, WIDTH)


@pytest.fixture(scope="module")
def glitched():
    """A model and its result, from eight million normal values and a single one of 40."""
    model, samples = single("RESHAPE", LARGE, list(LARGE))(), drawn(normal(*LARGE), 32, 1)
    samples[5][0][0, 0] = 40
    return model, Quantizer(model).quantize(A8, calibration=samples, exact=True)


def test_a_lone_outlier_does_not_set_the_range(glitched):
    assert score(*glitched, normal(*LARGE), count=1) > 29


def test_a_range_leaves_room_for_large_values_that_were_rare(glitched):
    def draw(rng):
        return np.where(rng.random(LARGE) < 0.01, 12, rng.standard_normal(LARGE))

    assert score(*glitched, draw, count=1) > 25


def test_int16_has_room_beyond_the_samples():
    model = single("ABS", ROWS)()
    result = calibrated(model, lambda rng: rng.uniform(-1, 1, ROWS), "static_wi8_ai16")
    assert score(model, result, lambda rng: rng.uniform(-1.4, 1.4, ROWS)) > 60


@pytest.mark.parametrize(
    "kind",
    ["RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "ELU", "HARD_SWISH", "LOGISTIC", "TANH"],
)
def test_values_that_an_activation_cannot_tell_apart_set_no_range(kind):
    def draw(rng):
        return np.where(rng.random(ROWS) < 0.1, rng.uniform(-200, 0, ROWS), normal(*ROWS)(rng))

    model = single(kind, ROWS)()
    assert score(model, calibrated(model, draw, exact=True), draw) > 30


def test_a_concatenation_does_not_coarsen_the_other_readers_of_its_parts():
    def draw(rng):
        return [normal(*ROWS)(rng), normal(*ROWS, size=12)(rng)]

    g = Graph()
    small, large = g.input(ROWS), g.input(ROWS)
    joined = g.op("CONCATENATION", [small, large], [64, 2 * WIDTH], fb.ConcatenationOptionsT(1))
    model = g.outputs(g.dense(small, square(g)), joined).bytes()
    assert score(model, calibrated(model, draw), draw) > 27


@pytest.mark.parametrize("kind", ["LOG", "RSQRT"])
def test_a_float_op_whose_operand_rounds_to_zero_stays_finite(kind):
    def draw(rng):
        return np.where(rng.random(ROWS) < 0.02, 0.0019, rng.uniform(0.1, 1, ROWS))

    g = Graph()
    model = g.outputs(g.op(kind, [g.reshape(g.input(ROWS), ROWS)], name="y")).bytes()
    recipe = [*load_recipe(A8), Rule.no_quantize("y;")]
    assert score(model, calibrated(model, draw, recipe, exact=True), draw) > 25


def test_uneven_channels_are_balanced():
    model, draw = sandwich("relu", sink="depthwise"), normal(*IMAGE)
    assert score(model, first_plan(model, draw), draw) > 29


def test_a_channel_of_few_values_gets_room_beyond_its_extremes():
    """Behind a ReLU, an absorbed offset cuts off whatever falls below it."""
    g, draw = Graph(), normal(1, 64)
    weights = g.weights(64, 64)
    x = g.dense(g.input([1, 64]), g.weights(64, 64), np.full(64, 20, f32), activation=RELU)
    model = g.outputs(g.dense(x, weights, -20 * weights.sum(axis=1))).bytes()
    assert score(model, first_plan(model, draw), draw, count=32) > 26


def test_a_lone_relu_is_fused_and_so_stays_on_xnnpack():
    g, draw = Graph(), normal(*ROWS)
    x = g.op("RELU", [g.dense(g.input(ROWS), square(g))])
    model = g.outputs(g.dense(x, square(g))).bytes()
    result = first_plan(model, draw)
    assert score(model, result, draw) > 30 and undelegated(result.to_bytes()) == []


def test_an_offset_moves_into_the_next_bias():
    g, draw = Graph(), normal(*ROWS)
    offsets, weights = g.rng.choice(f32([-50, 50]), WIDTH), square(g)
    x = g.dense(g.input(ROWS), square(g), offsets)
    model = g.outputs(g.dense(x, weights, -weights @ offsets)).bytes()
    assert score(model, first_plan(model, draw), draw) > 26


def test_a_bias_takes_up_the_mean_error_of_its_weights():
    g, draw = Graph(), normal(64, 64, mean=5)
    weights = g.weights(32, 64)
    model = g.outputs(g.dense(g.input([64, 64]), weights, -5 * weights.sum(axis=1))).bytes()
    assert score(model, first_plan(model, draw, "static_wi4_ai8"), draw) > 13


def test_a_table_under_a_static_rule_keeps_its_small_rows():
    def draw(rng):
        return rng.integers(256, size=64)

    g = Graph()
    table = g.weights(256, WIDTH) * np.geomspace(1, 100, 256, dtype=f32)[:, None]
    rows = g.op("EMBEDDING_LOOKUP", [g.input([64], dtype="int32"), table], ROWS)
    model = g.outputs(g.dense(norm(g, rows, np.ones(WIDTH, f32), False), square(g))).bytes()
    assert score(model, first_plan(model, draw), draw) > 26
