"""Each part of the weight algorithms, on a model that loses accuracy without it."""

import numpy as np
import pytest
from accuracy_helpers import calibrated, drawn, first_plan, normal, score
from builder import Graph
from op_models import add, mul
from weight_models import depthwise

from tflite_quantizer import Quantizer, Rule

f32 = np.float32
WIDTH = 64
ROWS = (64, WIDTH)


def gaussian(*shape, seed=7):
    return np.random.default_rng(seed).standard_normal(shape, f32)


def layers(*weights, bias=None, rows=64):
    g = Graph()
    x = g.input([rows, weights[0].shape[1]])
    for index, matrix in enumerate(weights):
        x = g.dense(x, f32(matrix), bias, f"layer{index}")
    return g.outputs(x).bytes()


def int4(algorithm, **selection):
    return Rule.weight_only(4, algorithm=algorithm, **selection)


def correlated(rng):
    """Most of its energy lies in four directions."""
    return rng.standard_normal((64, 4)) @ gaussian(4, WIDTH, seed=8) + normal(*ROWS)(rng) / 10


def test_a_scale_search_clips_where_that_helps():
    model = layers(gaussian(32, 256))
    result = Quantizer(model).quantize(Rule.weight_only(2, algorithm="MSE"))
    assert score(model, result, normal(64, 256)) > 5.5


def test_a_scale_search_spares_the_columns_that_meet_large_inputs():
    is_idle = np.arange(WIDTH) < 4
    model = layers(np.where(is_idle, 8, gaussian(32, WIDTH)))
    draw = normal(*ROWS, size=np.where(is_idle, 0.01, 1))
    assert score(model, calibrated(model, draw, int4("MSE")), draw) > 15


def test_awq_enlarges_the_columns_that_meet_large_inputs():
    sizes = np.where(np.arange(256) % 16, 1, 30)
    model, draw = layers(gaussian(64, 256) / np.sqrt(sizes)), normal(64, 256, size=sizes)
    assert score(model, calibrated(model, draw, int4("AWQ")), draw) > 18


def test_a_rotation_spreads_outliers():
    model = layers(gaussian(256, 256) + 25 * np.eye(256))
    result = Quantizer(model).quantize(int4("HADAMARD_ROTATION"))
    assert score(model, result, normal(64, 256)) > 12


def test_a_rotation_makes_no_outlier_of_a_mean():
    model = layers(gaussian(256, 256) + 2)
    result = Quantizer(model).quantize(int4("HADAMARD_ROTATION"))
    assert score(model, result, normal(64, 256)) > 18.5


def test_gptq_passes_each_error_on_to_correlated_columns():
    model = layers(gaussian(32, WIDTH))
    assert score(model, calibrated(model, correlated, int4("GPTQ")), correlated) > 31


def test_gptq_undoes_the_errors_of_earlier_layers():
    model, draw = layers(gaussian(128, 16), gaussian(16, 128, seed=8)), normal(64, 16)
    rules = [int4("GPTQ"), Rule.weight_only(8, algorithm="GPTQ", regex="layer1")]
    assert score(model, calibrated(model, draw, rules), draw) > 27


def test_gptq_is_not_led_by_a_huge_first_token():
    def draw(rng):
        x = correlated(rng)
        x[0] = 300 * rng.standard_normal(WIDTH)
        return x

    model = layers(gaussian(32, WIDTH))
    assert score(model, calibrated(model, draw, int4("GPTQ")), correlated) > 29


def test_gptq_puts_no_load_on_columns_that_were_nearly_idle():
    def draw(rng):
        x = normal(*ROWS)(rng)
        x[:, :16] = x[:, 16:32] / 100
        return x

    model = layers(gaussian(32, WIDTH))
    assert score(model, calibrated(model, draw, int4("GPTQ")), normal(*ROWS)) > 10


def test_gptq_doubts_the_correlations_of_few_vectors():
    model, draw = layers(gaussian(64, 256), rows=4), normal(4, 256)
    assert score(model, calibrated(model, draw, int4("GPTQ")), draw, count=16) > 17


def test_gptq_refits_each_scale_to_its_codes():
    def draw(rng):
        return normal(64, 1)(rng) + normal(64, 3)(rng) / 100

    model = layers(gaussian(256, 3))
    rule = Rule.weight_only(2, algorithm="GPTQ")
    assert score(model, calibrated(model, draw, rule, exact=True), draw) > 16.5


def test_gptq_leaves_the_mean_to_the_bias():
    weights, draw = gaussian(32, WIDTH), normal(*ROWS, mean=50)
    model = layers(weights, bias=-50 * weights.sum(axis=1))
    assert score(model, calibrated(model, draw, int4("GPTQ")), draw) > 18


def test_a_dynamic_layer_spends_no_codes_on_a_sign_that_its_input_lacks():
    # These weights are exact in int8, so all the error is the input's.
    model = layers(np.sign(gaussian(32, WIDTH)))
    assert score(model, Quantizer(model).quantize(), lambda rng: rng.random(ROWS)) > 52.5


def test_depthwise_weights_keep_eight_bits_under_a_static_rule():
    model, draw = depthwise(), normal(1, 6, 6, 24)
    assert score(model, first_plan(model, draw, "static_wi4_ai8"), draw) > 29


@pytest.mark.parametrize("quiet", [0, 1])
def test_auto_gives_its_bytes_to_the_layer_that_shows_in_the_output(quiet):
    g, draw = Graph(), normal(8, 128)
    x = g.input([8, 128])
    branches = [g.dense(x, g.weights(128, 128)) for _ in range(2)]
    ends = [mul(g, y, f32([0.001 if at == quiet else 1])) for at, y in enumerate(branches)]
    model = g.outputs(add(g, *ends)).bytes()
    result = Quantizer(model).auto(drawn(draw, 32, 1), max_size=30_000)
    assert score(model, result, draw) > 30
