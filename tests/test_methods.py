"""Every weight algorithm, under every kind of rule, on the real kernels."""

import threading
from dataclasses import replace

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from builder import Graph, fb
from rewrite_models import f32, inputs_for, quality
from runtimes import LITERT, MICRO, MODELS, find, kinds, ops, run, weight_types
from threadpoolctl import threadpool_info
from weight_models import WEIGHT_MODELS

from tflite_quantizer import DataError, ModelError, Quantizer, QuantizerWarning, Rule

RECOVERY, BOTH = "dequantized_weight_recovery", "HADAMARD_ROTATION+GPTQ"
METHODS = ("MSE", "GPTQ", "AWQ", "HADAMARD_ROTATION", BOTH, "ADAQUANT")
RULES = {
    "dynamic": Rule.dynamic(),
    "dynamic_4": Rule.dynamic(4),
    "dynamic_4_tensor": Rule.dynamic(4, "TENSORWISE"),
    "dynamic_4_blocks": Rule.dynamic(4, "BLOCKWISE_32"),
    "weight_only_4": Rule.weight_only(4),
    "asymmetric_4": Rule.weight_only(4, symmetric=False),
    "asymmetric_tensor": Rule.weight_only(8, "TENSORWISE", symmetric=False),
    "static": Rule.static(),
    "static_4": Rule.static(4),
    "static_16_tensor": Rule.static(8, "TENSORWISE", activation_bits=16),
}
VARIANTS = [(kind, name) for kind, variants in WEIGHT_MODELS.items() for name in variants]


def quantized(model, rule, algorithm, samples=None, target="cpu", **options):
    quantizer = Quantizer(model, target, threads=options.pop("threads", None))
    return quantizer.quantize([rule], algorithm=algorithm, calibration=samples, **options)


def dense_model(weights, rows=8):
    g = Graph()
    return g.outputs(g.dense(g.input([rows, weights.shape[1]]), weights.astype(f32))).bytes()


def assert_method_works(model, rule, algorithm):
    samples = inputs_for(model)
    if not rule.form.symmetric and algorithm == "HADAMARD_ROTATION":
        rule = Rule.weight_only(rule.form.bits)
    plain, result = (quantized(model, rule, key, samples, exact=True) for key in (None, algorithm))
    assert any(decision.form and decision.weights for decision in result.plan.decisions)
    for runtime in LITERT:
        baseline = quality(model, plain.to_bytes(), samples[:3], runtime)
        found = quality(model, result.to_bytes(), samples[:3], runtime)
        assert found > min(baseline - 5, 28), f"{rule.form.describe()} on {runtime}"


@pytest.mark.parametrize("algorithm", METHODS)
@pytest.mark.parametrize("rule", RULES)
def test_every_rule(rule, algorithm):
    assert_method_works(WEIGHT_MODELS["FULLY_CONNECTED"]["plain"](), RULES[rule], algorithm)


@pytest.mark.parametrize(
    ("kind", "variant", "algorithm"),
    [
        (kind, variant, algorithm)
        for number, (kind, variant) in enumerate(VARIANTS)
        for algorithm in (METHODS if variant == "plain" else ()) or METHODS[number % 3 :: 3]
        if "LSTM" not in kind or variant == "plain"
    ],
)
def test_every_weight_op(kind, variant, algorithm):
    turn = VARIANTS.index((kind, variant)) + 3 * METHODS.index(algorithm)
    rule = list(RULES.values())[turn % len(RULES)]
    assert_method_works(WEIGHT_MODELS[kind][variant](), rule, algorithm)


@pytest.mark.parametrize(
    ("alias", "key"), [("OSCAR", "AWQ"), ("HADAMARD_ROTATION", "DECOMPOSED_HADAMARD_ROTATION")]
)
def test_aliases_give_the_same_bytes(alias, key):
    model = WEIGHT_MODELS["FULLY_CONNECTED"]["plain"]()
    results = [quantized(model, Rule.dynamic(4), k, inputs_for(model)) for k in (alias, key)]
    assert results[0].to_bytes() == results[1].to_bytes()


@pytest.mark.parametrize("algorithm", ["GPTQ", "AWQ", "OSCAR", BOTH, "AWQ+OCTAV"])
def test_a_method_that_needs_data_makes_some_up(algorithm):
    model = WEIGHT_MODELS["FULLY_CONNECTED"]["plain"]()
    with pytest.warns(QuantizerWarning, match="fitted on noise"):
        result = quantized(model, Rule.dynamic(4), algorithm)
    assert quality(model, result.to_bytes(), inputs_for(model)) > 15


@pytest.mark.parametrize("algorithm", METHODS)
def test_bytes_depend_on_neither_threads_nor_chance(algorithm):
    model = (MODELS / "decoder.tflite").read_bytes()
    samples = inputs_for(model, indices_below=128)
    results = [quantized(model, Rule.dynamic(4), algorithm, samples, threads=n) for n in (1, 3, 3)]
    assert len({result.to_bytes() for result in results}) == 1


@pytest.mark.parametrize("algorithm", METHODS)
@pytest.mark.parametrize("rule", ["dynamic_4", "dynamic_4_blocks", "weight_only_4", "static"])
def test_k6_degenerate_channels_and_inputs(rule, algorithm):
    weights = Graph().weights(12, 64)
    weights[0], weights[1], weights[2, :32] = 0, 9 / 16, 0
    weights[3:7] *= f32([[1e-44], [1e-38], [1e-20], [1e-4]])
    model = dense_model(weights)
    samples = [[x * (np.arange(64) % 5 > 0)] for (x,) in inputs_for(model)]
    result = quantized(model, RULES[rule], algorithm, samples, exact=True).to_bytes()
    for runtime in LITERT:
        assert quality(model, result, samples[:2], runtime) > 15
        assert not run(result, samples[0], runtime)[0][:, 0].any()


def test_k16_better_methods_win_on_held_out_data():
    rng = np.random.default_rng(0)
    model = dense_model(rng.standard_t(4, (64, 256)) / 16, rows=64)
    sizes = np.where(np.arange(256) % 64, 1, 50).astype(f32)
    samples, held_out = ([[x * sizes] for (x,) in inputs_for(model, first=n)] for n in (0, 50))

    def score(granularity, algorithm=None):
        result = quantized(model, Rule.dynamic(4, granularity), algorithm, samples)
        return quality(model, result.to_bytes(), held_out)

    assert score("BLOCKWISE_32") > score("CHANNELWISE") + 2
    for granularity in ("CHANNELWISE", "BLOCKWISE_32"):
        for algorithm in ("MSE", "AWQ", "GPTQ", BOTH):
            assert score(granularity, algorithm) > score(granularity) + 1, (granularity, algorithm)
    assert score("CHANNELWISE", "HADAMARD_ROTATION") > score("CHANNELWISE")


def on_grid(lowest, highest, scales, shape=(16, 64), seed=0):
    codes = np.random.default_rng(seed).integers(lowest, highest + 1, shape)
    codes.reshape(-1, 32)[:, 0] = lowest
    return codes.astype(f32) * f32(scales)


BY_CHANNEL = np.linspace(0.011, 0.07, 16)[:, None]
BY_BLOCK = np.repeat(np.arange(131, 163).reshape(16, 2) / 4096, 32, axis=1)


@pytest.mark.parametrize(
    ("rule", "weights"),
    [
        (Rule.weight_only(4), on_grid(-8, 7, BY_CHANNEL)),
        (Rule.weight_only(8), on_grid(-128, 127, BY_CHANNEL / 16)),
        (Rule.weight_only(8), on_grid(-90, 77, 0.0013)),
        (Rule.weight_only(8, "TENSORWISE"), on_grid(-127, 127, 0.0013)),
        (Rule.weight_only(2), on_grid(-2, 1, BY_CHANNEL)),
        (Rule.dynamic(4), on_grid(-7, 7, BY_CHANNEL)),
        (Rule.dynamic(4, "BLOCKWISE_32"), on_grid(-8, 7, BY_BLOCK)),
        (Rule.dynamic(4, "BLOCKWISE_32"), on_grid(-8, 7, np.float16(BY_BLOCK / 7))),
    ],
)
def test_recovery_is_exact(rule, weights):
    g = Graph()
    model = g.outputs(g.op("EMBEDDING_LOOKUP", [g.input([16], dtype="int32"), weights], [16, 64]))
    result = quantized(model.bytes(), rule, RECOVERY).to_bytes()
    assert "INT" in str(weight_types(result, "EMBEDDING_LOOKUP")) or "DEQUANTIZE" in kinds(result)
    for runtime in LITERT:
        assert np.array_equal(run(result, np.arange(16), runtime)[0], weights)


@pytest.mark.parametrize("weights", [Graph().weights(16, 64), on_grid(-8, 7, BY_CHANNEL)])
def test_recovery_refuses_weights_that_the_kernel_has_no_grid_for(weights):
    with pytest.raises(ModelError, match="does not lie on a symmetric grid of codes -7 to 7"):
        quantized(dense_model(weights), Rule.dynamic(4), RECOVERY).to_bytes()


def test_no_rewrite_moves_weights_off_their_grid():
    g, sizes = Graph(), np.geomspace(1e-4, 1e-2, 64)[:, None]
    first, second = on_grid(-127, 127, sizes, (64, 64)), on_grid(-127, 127, 1e-3, seed=1)
    model = g.outputs(g.dense(g.dense(g.input([32, 64]), first), second)).bytes()
    result = quantized(model, Rule.static(), RECOVERY, inputs_for(model)).to_bytes()
    dense = [op for op in ops(result) if op.kind == "FULLY_CONNECTED"]
    for stored, weights in zip((op.operands[1] for op in dense), (first, second), strict=True):
        codes = stored.data.view(np.int8).reshape(weights.shape)
        assert np.allclose(codes * stored.quantization.scale[:, None], weights, rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("options", "size", "expected"),
    [
        ({}, 1e-3, "int8"),
        ({"noise_floor": 10}, 1e-3, "int4"),
        ({"noise_floor": 0}, 1e-3, "int2"),
        ({"noise_floor": 0}, 1e3, "float16"),
        ({"noise_floor": 70}, 1e-3, "float16"),
    ],
)
def test_adaquant_takes_the_narrowest_width_that_will_do(options, size, expected):
    model, rule = dense_model(Graph().weights(32, 64) * size), Rule.dynamic()
    rule = replace(rule, form=replace(rule.form, options=tuple(options.items())))
    result = quantized(model, rule, "ADAQUANT", check=False)
    assert expected in result.summary()
    assert quality(model, result.to_bytes(), inputs_for(model)) > min(
        options.get("noise_floor", 25), 60
    )


@pytest.mark.parametrize("signature", [[-1, 3, 64], [2, -1, 64], [-1, -1, 64]])
@pytest.mark.parametrize("algorithm", ["HADAMARD_ROTATION", "AWQ", BOTH])
def test_shapes_stay_dynamic(signature, algorithm):
    g = Graph()
    y = g.dense(g.input([2, 3, 64], shapeSignature=signature), g.weights(16, 64))
    g.graph.tensors[y].shapeSignature = [*signature[:2], 16]
    model = g.outputs(y).bytes()
    result = quantized(model, Rule.dynamic(), algorithm, inputs_for(model)).to_bytes()
    x = g.rng.standard_normal([5 if size < 0 else size for size in signature], f32)
    assert min(quality(model, result, [[x]], runtime) for runtime in LITERT) > 33


@pytest.mark.parametrize(
    ("limit", "sizes"), [(None, [16]), (128, [32, 128]), (16, [16]), (50, [32])]
)
def test_rotations_share_one_matrix_of_each_size(limit, sizes):
    model, rule = (MODELS / "decoder.tflite").read_bytes(), Rule.dynamic(algorithm="HADAMARD")
    rule = replace(rule, form=replace(rule.form, options=(("max_hadamard_size", limit),)))
    result = quantized(model, rule, None).to_bytes()
    weights = [op.operands[1] for op in ops(result) if op.kind == "FULLY_CONNECTED"]
    matrices = {w.buffer: w.shape[0] for w in weights if w.type == fb.TensorType.FLOAT32}
    assert sorted(matrices.values()) == sorted(sizes + sizes[:1])  # The table's is the inverse.
    assert find(result, "EMBEDDING_LOOKUP").operands[1].buffer == weights[-1].buffer
    assert quality(model, result, inputs_for(model, indices_below=128)) > 25


@pytest.mark.parametrize("target", ["cpu", "npu", "micro"])
@pytest.mark.parametrize("algorithm", METHODS)
def test_static_methods_on_every_target(algorithm, target):
    model = (MODELS / "digits.tflite").read_bytes()
    samples = [[x] for x in np.load(MODELS / "digits.calib.npz")["image"][:16]]
    result = quantized(model, Rule.static(), algorithm, samples, target).to_bytes()
    assert set(weight_types(result, "CONV_2D")) == {"INT8"}
    assert min(quality(model, result, samples[:4], runtime) for runtime in LITERT) > 25


@pytest.mark.parametrize("target", ["npu", "micro"])
def test_a_rotated_table_on_integer_ops(target):
    g = Graph()
    rows = g.op("EMBEDDING_LOOKUP", [g.input([8], dtype="int32"), g.weights(40, 32)], [8, 32])
    model = g.outputs(g.dense(rows, g.weights(16, 32))).bytes()
    samples = inputs_for(model, indices_below=40)
    result = quantized(model, Rule.static(), "HADAMARD", samples, target).to_bytes()
    for runtime in MICRO if target == "micro" else LITERT:
        assert quality(model, result, samples[:2], runtime) > 28


def test_a_static_rotation_refuses_saved_statistics(tmp_path):
    model = WEIGHT_MODELS["FULLY_CONNECTED"]["plain"]()
    Quantizer(model).calibrate(inputs_for(model)).save(path := tmp_path / "statistics.npz")
    with pytest.raises(DataError, match="samples themselves"):
        quantized(model, Rule.static(), "HADAMARD", path)


def test_one_thread_means_one_in_calibration_fitting_and_the_check(monkeypatch):
    counts, real = set(), Interpreter.__init__

    def spy(self, *arguments, num_threads, **options):
        counts.update([num_threads], (pool["num_threads"] for pool in threadpool_info()))
        assert threading.current_thread() is threading.main_thread()
        real(self, *arguments, num_threads=num_threads, **options)

    monkeypatch.setattr(Interpreter, "__init__", spy)
    model = WEIGHT_MODELS["FULLY_CONNECTED"]["plain"]()
    result = quantized(model, Rule.static(), "GPTQ", inputs_for(model), threads=1)
    assert result.plan.check and counts == {1}


@pytest.mark.parametrize(
    ("algorithm", "width", "used"),
    [
        ("HADAMARD", 250, "OCTAV"),
        ("HADAMARD+MSE", 250, "MSE"),
    ],
)
def test_an_algorithm_that_cannot_apply_is_not_reported(algorithm, width, used):
    model = dense_model(Graph().weights(8, width))
    result = quantized(model, Rule.dynamic(), algorithm, inputs_for(model))
    for plan in (result.plan, Quantizer(model).plan(Rule.dynamic(), algorithm=algorithm)):
        (decision,) = (decision for decision in plan.decisions if decision.form)
        assert decision.describe().endswith(f"({used})") and decision.note
    assert result.to_bytes() == quantized(model, Rule.dynamic(), used, inputs_for(model)).to_bytes()


def test_a_layer_that_no_sample_reaches_is_not_reported_as_fitted():
    g = Graph()
    for own, key in ((g, "seen"), (Graph(g), "unseen")):
        own.outputs(own.dense(own.input([8, 64]), own.weights(32, 64)), signature=key)
    samples = {"seen": [{"x": x} for (x,) in inputs_for(g.bytes())]}
    plan = quantized(g.bytes(), Rule.dynamic(), "GPTQ", samples).plan
    assert [d.form.algorithm for d in plan.decisions if d.form] == ["GPTQ", "MSE"]
