"""What keeps a model accurate without wider ops. Each test also runs without its feature."""

from dataclasses import replace

import numpy as np
import pytest
from accuracy_helpers import A8, drawn, normal
from builder import Graph
from network_models import conv, dense, depthwise, pooled, swish
from op_models import add, mul
from runtimes import kinds, ops, run, sqnr, type_of
from signal_helpers import planned, worst

from tflite_quantizer import Quantizer
from tflite_quantizer.comparison import rescaling
from tflite_quantizer.targets.loading import find_target
from tflite_quantizer.utils.modelfile.writer import lay_out

IMAGE = [1, 8, 8, 8]
SIZES = np.geomspace(0.2, 60, 32, dtype=np.float32)
draw = normal(*IMAGE)


def uneven(g, x, sizes=SIZES):
    return g.conv(x, g.weights(32, 1, 1, g.shape(x)[-1]) * sizes[:, None, None, None])


def evened(g, x, sizes=SIZES):
    """Every channel counts as much as any other."""
    return g.conv(x, g.weights(16, 1, 1, 32) / sizes)


def hard_swish(g, x):
    return g.op("HARD_SWISH", [x])


def gated(activation):
    g = Graph()
    return g.outputs(evened(g, activation(g, uneven(g, g.input(IMAGE))))).bytes()


def excited(is_hard):
    g = Graph()
    x, shares = conv(g, g.input(IMAGE), 32), np.geomspace(0.02, 0.9, 32, dtype=np.float32)
    weights = g.weights(32, 1, 1, 32) / 8
    if is_hard:
        gate = g.conv(
            pooled(g, x, True), weights * shares[:, None, None, None], 6 * shares, activation=3
        )
        gate = mul(g, gate, np.float32(1 / 6))
    else:
        gate = g.op(
            "LOGISTIC", [g.conv(pooled(g, x, True), weights, np.log(shares / (1 - shares)))]
        )
    return g.outputs(evened(g, mul(g, x, gate), shares)).bytes()


def off(monkeypatch, name):
    monkeypatch.setattr(f"tflite_quantizer.passes.{name}", lambda draft: draft)


@pytest.mark.parametrize("target", ["edgetpu", "ethos-u55"])
@pytest.mark.parametrize(
    ("model", "feature"),
    [
        (gated(swish), "open_gates"),
        (gated(hard_swish), "open_gates"),
        (excited(False), "balance_excitations"),
        (excited(True), "balance_excitations"),
    ],
    ids=["swish", "hard swish", "sigmoid gate", "hard gate"],
)
def test_gains_pass_gates(model, feature, target, monkeypatch):
    result = planned(model, draw, target)
    assert {type_of(op.operands[0]) for op in ops(result.to_bytes())} == {"INT8"}
    found = worst(model, result, draw)
    off(monkeypatch, f"gates.{feature}")
    assert found > max(24, worst(model, planned(model, draw, target), draw) + 4)


@pytest.mark.parametrize("activation", [swish, hard_swish])
def test_the_rewritten_float_model_gives_the_same_values(activation):
    model, (x,) = gated(activation), drawn(draw, 1, 3)
    rewritten = lay_out(planned(model, draw, "edgetpu").plan.model).to_bytes()
    assert "DEPTHWISE_CONV_2D" in kinds(rewritten)
    assert sqnr(run(model, x)[0], run(rewritten, x)[0]) > 100


def test_compare_recovers_the_gain_of_a_channel_that_hardly_varies():
    values = 1 + np.random.default_rng(0).standard_normal((256, 4)) * [1e-3, 0.01, 0.3, 1]
    gains = np.float32([8, 0.5, 2, 1])
    found = rescaling.fit([(values, np.rint(values * gains * 20) / 20)])
    assert np.array_equal(found.gain, gains) and not found.offset.any()


def test_even_channels_get_no_added_op():
    g = Graph()
    model = g.outputs(conv(g, swish(g, conv(g, g.input(IMAGE), 32)), 16)).bytes()
    assert kinds(planned(model, draw, "ethos-u55").to_bytes()) == kinds(model)


@pytest.mark.parametrize("is_opened", [False, True])
def test_a_swish_spends_no_codes_far_below_zero(is_opened, monkeypatch):
    g = Graph()
    x = g.conv(g.input(IMAGE), 12 * g.weights(32, 1, 1, 8), np.full(32, -25, np.float32))
    model = g.outputs(swish(g, x)).bytes()
    if not is_opened:
        off(monkeypatch, "gates.open_gates")
    found = worst(model, planned(model, draw, "edgetpu"), draw)
    monkeypatch.setattr("tflite_quantizer.planning.bounds.find_swishes", lambda graph: ())
    assert found > worst(model, planned(model, draw, "edgetpu"), draw) + 1


def checked(model, draw, target="edgetpu", count=64):
    return Quantizer(model, target).quantize(A8, calibration=drawn(draw, count, 1))


def spikes(height):
    """Each channel answers to a rare input of its own."""
    g = Graph()
    sizes = np.geomspace(1, 100, 256, dtype=np.float32)
    x = g.dense(g.input([1, 256]), np.diag(sizes))
    model = g.outputs(g.dense(x, g.weights(64, 256) / sizes)).bytes()

    def spiky(rng):
        x = rng.standard_normal((1, 256))
        x[0, rng.integers(256, size=1)] = height
        return x

    return model, spiky


def test_ranges_get_room_if_held_out_samples_clip(monkeypatch):
    model, spiky = spikes(30)
    found = worst(model, checked(model, spiky), spiky, count=64)
    monkeypatch.setattr("tflite_quantizer.attempts.ROOMS", ())
    assert found > worst(model, checked(model, spiky), spiky, count=64) + 6


@pytest.mark.parametrize("count", [63, 64, 80])
def test_a_rehearsal_shows_the_clipping_of_the_finished_model(count):
    model, spiky = spikes(40)
    result = checked(model, spiky, count=count)
    assert result.plan.check.sqnr_db < worst(model, result, spiky, count=64) + 3


def test_weights_are_fitted_to_the_rounded_activations(monkeypatch):
    """Half of the sigmoids rest just under half a step, so they always round to zero."""
    g, is_idle = Graph(), np.arange(32) < 16
    weights = g.weights(32, 1, 1, 8) * ~is_idle[:, None, None, None]
    x = g.op("LOGISTIC", [g.conv(g.input(IMAGE), weights, np.float32(-6.3 * is_idle))])
    weights = g.weights(16, 1, 1, 32) * np.float32(1 + 15 * is_idle)
    model = g.outputs(g.conv(x, weights, -weights[:, 0, 0, 16:].sum(axis=1) / 2)).bytes()
    result = checked(model, draw)
    assert "Fitted the weights" in result.summary()
    monkeypatch.setattr("tflite_quantizer.passes.fitting.with_rounding", lambda model, _: model)
    assert worst(model, result, draw) > worst(model, checked(model, draw), draw) + 1


def noisy_and_cheap():
    """A small branch whose offset swamps its signal in int8, beside much harmless work."""
    g = Graph()
    x = g.input([1, 16, 16, 8])
    for _ in range(4):
        x = depthwise(g, conv(g, x, 16, 3))
    offsets = np.full(16, 250, np.float32)
    y = add(g, g.op("ABS", [add(g, pooled(g, x), offsets)]), -offsets)
    return g.outputs(dense(g, y, 16)).bytes()


@pytest.mark.parametrize(("budget", "is_spent"), [(0.2, True), (1e-6, False)])
def test_int16_is_spent_within_a_budget_and_its_cost_is_told(budget, is_spent):
    target, images = replace(find_target("ethos-u55"), int16_budget=budget), normal(1, 16, 16, 8)
    result = checked(noisy_and_cheap(), images, target, 32)
    wide = {op.kind for op in ops(result.to_bytes()) if type_of(op.operands[0]) == "INT16"}
    assert ("ABS" in wide, "adds about" in result.summary()) == (is_spent, is_spent)
    assert (worst(noisy_and_cheap(), result, images) > 20) == is_spent
