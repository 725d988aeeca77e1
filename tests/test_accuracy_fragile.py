"""Each way to find a fragile op, on a model that loses accuracy without it."""

import numpy as np
import pytest
from accuracy_helpers import calibrated, first_plan, is_static, normal, score
from builder import VALID, Graph, fb
from op_models import add, mul
from rewrite_models import IMAGE, WIDTH, depthwise, f32, norm, pointwise, spread, square

ROWS = (64, WIDTH)


def with_head(g, x):
    """Ends the model with a layer that has most of its multiply-accumulates."""
    return g.outputs(g.dense(x, g.weights(128, g.shape(x)[-1]), name="head")).bytes()


def spiky(rng):
    """One value in 200 is an outlier. Together they have most of the energy."""
    return np.where(rng.random(ROWS) < 0.005, 150, rng.standard_normal(ROWS))


def uneven_rows(rng):
    return rng.standard_normal(ROWS) * 30 ** rng.random((ROWS[0], 1))


def normalized(g, x):
    return norm(g, x, np.ones(WIDTH, f32), centred=False)


def leaky(g, x):
    return g.op("LEAKY_RELU", [x], options=fb.LeakyReluOptionsT(0.2))


def test_a_light_op_among_outliers_keeps_more_bits():
    g = Graph()
    model = with_head(g, g.op("TANH", [mul(g, g.input(ROWS), f32([0.8]))]))
    result = first_plan(model, spiky)
    assert score(model, result, spiky) > 28 and is_static(result, "head")


def test_a_light_op_on_a_large_offset_keeps_more_bits():
    g, draw = Graph(), normal(*ROWS, mean=150)
    options = fb.SquaredDifferenceOptionsT()
    model = with_head(g, g.op("SQUARED_DIFFERENCE", [g.input(ROWS), f32([150])], options=options))
    assert score(model, first_plan(model, draw), draw) > 26


def test_values_far_below_a_fixed_scale_keep_more_bits():
    g, draw = Graph(), normal(*ROWS, size=0.4, mean=-6)
    model = with_head(g, g.op("LOGISTIC", [g.input(ROWS)]))
    assert score(model, first_plan(model, draw), draw) > 26


@pytest.mark.parametrize("kind", ["LOG", "RSQRT", "DIV"])
def test_an_operand_whose_small_values_matter_keeps_more_bits(kind):
    def draw(rng):
        x = 1000 ** -rng.random(ROWS)
        return [x * rng.uniform(-1, 1, ROWS), x] if kind == "DIV" else x

    g = Graph()
    inputs = [g.input(ROWS) for _ in range(2 if kind == "DIV" else 1)]
    model = with_head(g, g.op(kind, inputs, options=fb.DivOptionsT() if kind == "DIV" else None))
    assert score(model, first_plan(model, draw), draw) > 30


def test_a_product_among_outliers_keeps_float_activations():
    def draw(rng):
        x = rng.standard_normal((256, WIDTH))
        x[rng.integers(256)] *= 100
        return x

    g = Graph()
    model = with_head(g, g.op("TANH", [g.dense(g.input([256, WIDTH]), square(g))]))
    result = first_plan(model, draw)
    assert score(model, result, draw) > 26 and is_static(result, "head")


def test_a_depthwise_filter_that_takes_differences_keeps_float_activations():
    def draw(rng):
        return rng.uniform(-1, 1, WIDTH) + rng.standard_normal(IMAGE) / 100

    g, laplacian = Graph(), f32([[0, -1, 0], [-1, 4, -1], [0, -1, 0]])
    inputs = [g.input(IMAGE), np.tile(laplacian[None, ..., None], WIDTH), np.zeros(WIDTH, f32)]
    options = fb.DepthwiseConv2DOptionsT(VALID, 1, 1, 1)
    model = with_head(g, g.op("DEPTHWISE_CONV_2D", inputs, [1, 4, 4, WIDTH], options))
    result = first_plan(model, draw)
    assert score(model, result, draw) > 26 and is_static(result, "head")


def test_a_normalization_keeps_its_small_rows():
    g = Graph()
    model = with_head(g, normalized(g, g.reshape(g.input(ROWS), [4, 16, WIDTH])))
    assert score(model, first_plan(model, uneven_rows), uneven_rows) > 30


def test_the_sum_ahead_of_a_normalization_keeps_more_bits():
    g = Graph()
    total = add(g, g.input(ROWS), g.weights(WIDTH))
    # The second reader is int8, so the sum does not lie only before wider ops.
    model = g.outputs(g.dense(normalized(g, total), square(g)), g.dense(total, square(g))).bytes()
    assert score(model, first_plan(model, uneven_rows), uneven_rows) > 27


def test_an_op_that_only_feeds_wider_ops_joins_them():
    g = Graph()
    model = with_head(g, normalized(g, leaky(g, g.input(ROWS))))
    assert score(model, first_plan(model, uneven_rows), uneven_rows) > 30


def test_an_op_that_only_follows_wider_ops_joins_them():
    g = Graph()
    x = g.input(ROWS)
    y = leaky(g, normalized(g, x))
    model = g.outputs(y, g.dense(x, square(g))).bytes()
    assert score(model, first_plan(model, normal(*ROWS)), normal(*ROWS), output=0) > 60


def test_a_long_softmax_keeps_more_bits():
    g, draw = Graph(), normal(16, 48, size=0.3)
    model = with_head(g, g.op("SOFTMAX", [g.input([16, 48])], options=fb.SoftmaxOptionsT(1.0)))
    assert score(model, first_plan(model, draw), draw) > 32


def test_a_hard_swish_lets_its_neighbours_balance_their_channels():
    g, draw = Graph(), normal(*IMAGE)
    sizes = spread(g, ratio=14)
    x = g.op("HARD_SWISH", [pointwise(g, g.input(IMAGE), sizes)], name="swish")
    model = g.outputs(depthwise(g, x, sizes)).bytes()
    result = first_plan(model, draw)
    assert score(model, result, draw) > 30 and not is_static(result, "swish")


def common_mode(size):
    """All channels of a pixel share a value that is `size` times their differences."""
    return lambda rng: rng.standard_normal(IMAGE) + size * rng.standard_t(3, (*IMAGE[:3], 1))


def rejecting(*later_outputs):
    """Its first layer cancels the common mode. Every tensor's statistics look healthy."""
    g = Graph()
    signs = g.rng.permuted(np.tile(f32([1, -1]), (WIDTH, WIDTH // 2)), axis=1)
    x = g.conv(g.input(IMAGE), signs.reshape(WIDTH, 1, 1, WIDTH))
    for number, outputs in enumerate(later_outputs, 1):
        name = "head" if number == len(later_outputs) else None
        x = g.conv(x, g.weights(outputs, 1, 1, g.shape(x)[-1]), name=name)
    return g.outputs(x).bytes()


def test_a_poor_result_is_retried_with_wider_products():
    model, draw = rejecting(128), common_mode(7)
    assert 5 < score(model, first_plan(model, draw), draw) < 20
    result = calibrated(model, draw)
    assert score(model, result, draw) > 29 and is_static(result, "head")


def test_a_poor_result_is_retried_with_wider_light_ops():
    def draw(rng):
        shared = rng.uniform(-60, 60, ROWS)
        return [shared + rng.standard_normal(ROWS), -shared]

    g = Graph()
    model = with_head(g, add(g, g.input(ROWS), g.input(ROWS)))
    assert 5 < score(model, first_plan(model, draw), draw) < 20
    result = calibrated(model, draw)
    assert score(model, result, draw) > 29 and is_static(result, "head")


@pytest.mark.parametrize("later_outputs", [32, 4], ids=["a third", "four fifths"])
def test_only_a_ruined_result_gives_up_more_of_the_work(later_outputs):
    model, poor, ruined = rejecting(later_outputs), common_mode(7), common_mode(100)
    assert score(model, calibrated(model, poor), poor) < 20
    result = calibrated(model, ruined)
    assert score(model, result, ruined) > 26 and is_static(result, "head")


def test_a_ruined_result_keeps_half_of_the_work_static_if_that_will_do():
    model, draw = rejecting(WIDTH, WIDTH, WIDTH), common_mode(100)
    result = calibrated(model, draw)
    layers = [d.describe() for d in result.plan.decisions if d.op.kind == "CONV_2D"]
    assert score(model, result, draw) > 26
    assert sum(layer.startswith("static") for layer in layers) == 2
