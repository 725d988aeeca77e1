"""What the samples did not show: masks that hid nothing, rare peaks, and larger values."""

import numpy as np
import pytest
from accuracy_helpers import normal
from builder import RELU, Graph, fb
from signal_helpers import F, add, cast, dense, mul, pairs, planned, sub, worst
from static_helpers import interface


def attention(form, level):
    g = Graph()
    scores, kept = dense(g, g.input([8, 16]), 8), g.input([1, 8], dtype="int32")
    is_kept = g.op("NOT_EQUAL", [kept, [0]], dtype="bool")
    if form == "select":
        scores = g.op("SELECT_V2", [is_kept, scores, F(level)], [8, 8])
    elif form == "select and add":
        scores = add(g, scores, g.op("SELECT_V2", [is_kept, F(0), F(level)], [1, 8]))
    elif form == "multiply":
        scores = add(g, scores, mul(g, sub(g, np.ones((1, 8), F), cast(g, kept)), F(level)))
    else:
        scores = sub(g, scores, mul(g, sub(g, np.ones((1, 8), F), cast(g, kept)), F(-level)))
    return g.outputs(g.op("SOFTMAX", [scores], options=fb.SoftmaxOptionsT(1.0))).bytes()


def padded(length):
    return lambda rng: [normal(8, 16)(rng), (np.arange(8)[None] < length).astype(np.int32)]


@pytest.mark.parametrize("target", ["cpu", "npu"])
@pytest.mark.parametrize(
    ("form", "level"),
    [(form, level) for form in ("select", "select and add") for level in (-np.inf, -1e4)]
    + [(form, level) for form in ("multiply", "subtract") for level in (-1e4, -1e9)],
)
def test_a_mask_that_no_sample_used_still_hides(form, level, target):
    model = attention(form, level)
    result = planned(model, padded(8), target)
    assert worst(model, result, padded(8)) > 22
    for expected, actual in pairs(model, result, padded(5)):
        assert actual[..., 5:].max() < 0.005
        assert np.abs(actual - expected).max() < 0.08


def test_a_small_constant_that_no_sample_selected_is_no_mask():
    model = attention("select", -2)
    result = planned(model, padded(8), "npu")
    assert worst(model, result, padded(5)) > 25


def image(height):
    def draw(rng):
        values = rng.random((1, 256, 256, 1))
        values[0, 5, 5] = height()
        return values

    return draw


def one_peak():
    heights = iter([10] + [0] * 63)
    return image(lambda: next(heights))


def heat_map(is_bounded=False):
    g = Graph()
    x = g.conv(g.input([1, 256, 256, 1]), np.ones((1, 1, 1, 1), F), activation=RELU)
    return g.outputs(g.op("TANH", [x]) if is_bounded else x).bytes()


@pytest.mark.parametrize("target", ["cpu", "npu"])
def test_a_rare_peak_keeps_its_height(target):
    result = planned(heat_map(), one_peak(), target, count=64)
    for _, actual in pairs(heat_map(), result, image(lambda: 10), count=1):
        assert actual[0, 0, 5, 5] == pytest.approx(10, rel=0.02)


def test_an_outlier_that_no_output_shows_is_clipped():
    x, _ = interface(planned(heat_map(is_bounded=True), one_peak(), "npu", count=64).to_bytes())
    assert 255 * x.quantization.scale[0] < 9


def test_ranges_from_few_samples_keep_room_and_those_from_many_do_not():
    g = Graph()
    model = g.outputs(dense(g, g.input([1, 16]), 16)).bytes()

    def reach(count, **options):
        def draw(rng):
            return np.linspace(-1, 1, 16)[None] * rng.uniform(0.2, 1) * rng.choice([-1, 1])

        x, _ = interface(planned(model, draw, "npu", count=count, **options).to_bytes())
        return x.quantization.scale[0]

    assert reach(3) > 1.1 * reach(3, exact=True)
    assert reach(128) == pytest.approx(reach(128, exact=True))
