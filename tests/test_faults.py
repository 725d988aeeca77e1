"""Faults that quantizers are known for, each with the input that brings it out."""

import subprocess
import sys

import numpy as np
import pytest
from builder import Graph, fb
from contents import metadata
from runtimes import (
    LITERT,
    MODELS,
    assert_close,
    find,
    ops,
    random_inputs,
    run,
    type_of,
    unpack,
    weight_types,
)

from tflite_quantizer import Quantizer, RecipeError, Rule
from tflite_quantizer.algorithms import quantize_array
from tflite_quantizer.utils.modelfile import packing

FC = "FULLY_CONNECTED"


def dense(weights, rows=4):
    g = Graph()
    return g.outputs(g.dense(g.input([rows, weights.shape[1]]), weights)).bytes()


def degenerate():
    weights = Graph().weights(16, 64)
    weights[:8] = np.float32([0, 9, 1e-45, 1e-39, 1e-30, 1e-9, 1e-6, 1e-4])[:, None]
    weights[8, :32] = 0
    return weights


@pytest.mark.parametrize("algorithm", ["min_max", "OCTAV"])
@pytest.mark.parametrize(
    ("bits", "granularity"),
    [(8, "CHANNELWISE"), (4, "CHANNELWISE"), (2, "CHANNELWISE"), (4, "BLOCKWISE_32")],
)
def test_scales_are_normal_and_zeros_stay_zero(bits, granularity, algorithm):
    model, inputs = dense(degenerate()), np.ones((4, 64), np.float32)
    rule = Rule.dynamic(bits, granularity, algorithm=algorithm)
    quantized = Quantizer(model).quantize(rule, check=False).to_bytes()
    grid, unpacked = find(quantized, FC).operands[1].quantization, unpack(quantized)
    scales = grid.scale
    if rule.form.block_size:
        buffer = unpacked.subgraphs[0].tensors[grid.details.scales].buffer
        scales = unpacked.buffers[buffer].data.view(np.float16)
    assert np.isfinite(scales).all()
    assert scales.min() >= np.finfo(scales.dtype).smallest_normal
    for runtime in LITERT:
        (output,) = run(quantized, inputs, runtime)
        assert not output[:, 0].any()
        np.testing.assert_allclose(output[:, 1], 9 * 64, rtol=0.01)
        np.testing.assert_allclose(output[:, 2:8], 0, atol=0.01)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("granularity", ["TENSORWISE", "CHANNELWISE"])
@pytest.mark.parametrize("value", [0, 9, -9])
def test_weights_that_are_all_equal(value, granularity, symmetric):
    model = dense(np.full((8, 64), value, np.float32))
    rule = Rule.weight_only(8, granularity, symmetric=symmetric)
    quantized = Quantizer(model).quantize(rule).to_bytes()
    for runtime in LITERT:
        (output,) = run(quantized, np.ones((4, 64)), runtime)
        np.testing.assert_allclose(output, 64 * value, rtol=1e-5)


@pytest.mark.parametrize("size", [1e-7, 1e7])
def test_weights_beyond_float16_block_scales_get_another_form(size):
    model = dense(Graph().weights(16, 64) * np.float32(size))
    result = Quantizer(model).quantize("dynamic_wi4b32_afp32")
    assert "float16 block scales" in result.summary()
    assert_close(model, result.to_bytes(), 30)


def shared_matrix():
    g = Graph()
    weights, bias = g.constant(g.weights(128, 128)), g.constant(np.zeros(128, np.float32))
    x = g.input([2, 128])
    return g.outputs(*(g.dense(x, weights, bias, f"layer{i}") for i in range(8))).bytes()


@pytest.mark.parametrize("recipe", ["dynamic_wi8_afp32", "weight_only_wi8_afp32"])
def test_a_matrix_of_eight_ops_is_stored_once(recipe):
    quantized = Quantizer(shared_matrix()).quantize(recipe).to_bytes()
    assert len(quantized) < 1.3 * 128 * 128
    assert_close(shared_matrix(), quantized, 35)


def test_each_reader_of_a_shared_matrix_gets_its_own_form():
    model = shared_matrix()
    rules = [Rule.dynamic(), Rule.dynamic(4, regex="layer1"), Rule.no_quantize("layer2")]
    quantized = Quantizer(model).quantize(rules).to_bytes()
    assert weight_types(quantized)[:4] == ["INT8", "INT4", "FLOAT32", "INT8"]
    assert bytes(ops(quantized)[2].operands[1].data) == bytes(ops(model)[2].operands[1].data)
    assert_close(model, quantized, 14)


def interface(model):
    unpacked = unpack(model)

    def described(graph, index):
        tensor = graph.tensors[index]
        return (
            tensor.name,
            type_of(tensor),
            list(tensor.shape),
            np.array(tensor.shapeSignature).tolist(),
        )

    positional = [described(g, i) for g in unpacked.subgraphs for i in (*g.inputs, *g.outputs)]
    return positional + [
        (
            s.signatureKey,
            entry.name,
            described(unpacked.subgraphs[s.subgraphIndex], entry.tensorIndex),
        )
        for s in unpacked.signatureDefs
        for entry in (*s.inputs, *s.outputs)
    ]


@pytest.mark.parametrize("recipe", ["dynamic_wi8_afp32", "weight_only_wi8_afp32"])
def test_names_order_and_signatures_stay(recipe):
    first = Graph()
    for g, key in ((first, "zebra"), (Graph(first), "ant")):
        b, a = (g.input([2, 32], name, shapeSignature=[-1, 32]) for name in "ba")
        outputs = [
            g.dense(x, g.weights(16, 32), name=n) for x, n in zip((a, b, a), "yzx", strict=True)
        ]
        g.outputs(*outputs[::-1], signature=key)
    first.metadata("TFLITE_METADATA", b"by position")
    model = first.bytes()
    quantized = Quantizer(model).quantize(recipe).to_bytes()
    assert interface(quantized) == interface(model)
    assert metadata(quantized) == metadata(model)
    for key in ("zebra", "ant"):
        inputs = {"a": first.weights(5, 32), "b": first.weights(5, 32)}
        assert_close(model, quantized, 35, inputs, signature=key)


@pytest.mark.parametrize(
    ("depth", "becomes"), [(288, "dynamic int4 block-32"), (100, "dynamic int8 per-channel")]
)
def test_a_block_that_does_not_fit_is_a_named_error_or_a_reported_fallback(depth, becomes):
    model = dense(Graph().weights(8, depth))
    with pytest.raises(RecipeError, match="blocks of 256 do not divide"):
        Quantizer(model).quantize(Rule.dynamic(4, "BLOCKWISE_256", operation=FC))
    result = Quantizer(model).quantize("dynamic_wi4b256_afp32")
    assert becomes in result.summary()
    assert "blocks of 256 do not divide" in result.summary()
    assert_close(model, result.to_bytes(), 16)


def test_an_odd_count_of_nibbles():
    weights = Graph().weights(3, 5)
    quantized = Quantizer(dense(weights)).quantize("dynamic_wi4_afp32", exact=True).to_bytes()
    stored = find(quantized, FC).operands[1].data
    assert len(stored) == 8
    codes = packing.unpack(stored, 4, 15).reshape(3, 5)
    np.testing.assert_array_equal(codes, quantize_array(weights, 4, 0).codes)
    assert_close(dense(weights), quantized, 15)


def test_float16_creates_no_infinity():
    g = Graph()
    huge = g.weights(16, 64)
    huge[3, 3] = 1e30
    x = g.input([4, 64])
    product = g.op("MUL", [x, np.full((4, 64), 1e30, np.float32)], options=fb.MulOptionsT())
    model = g.outputs(g.dense(x, huge), g.dense(x, g.weights(16, 64)), product).bytes()
    result = Quantizer(model).quantize("weight_only_wfp16_afp32")
    assert "beyond the range of float16" in result.summary()
    assert_close(model, result.to_bytes(), 60, np.maximum(random_inputs(model)[0], 0))


@pytest.mark.parametrize("recipe", ["default_af32w8float", "dynamic_wi8_afp32"])
def test_float16_sources_at_the_ends_of_their_range(recipe):
    g = Graph()
    halves = g.rng.uniform(-60_000, 60_000, (128, 64)).astype(np.float16)
    halves[:, :2] = [60_000, -60_000]
    model = g.outputs(g.dense(g.input([4, 64]), g.op("DEQUANTIZE", [halves]))).bytes()
    assert_close(model, Quantizer(model).quantize(recipe).to_bytes(), 35)


def test_stored_scales_are_those_of_the_algorithm_bit_for_bit():
    weights = Graph().weights(2, 64) / 1e7
    weights[:, 0] = [127 / 256, 127 * 2.6e-7]
    stored = (
        find(Quantizer(dense(weights)).quantize(exact=True).to_bytes(), FC).operands[1].quantization
    )
    assert stored.scale[0] == 1 / 256
    assert stored.scale.tobytes() == quantize_array(weights, 8, 0).params.scale.tobytes()


def test_data_free_recipes_need_no_runtime_or_framework(tmp_path):
    script = """
import sys
for absent in ("ai_edge_litert", "tflite_micro", "tensorflow", "torch", "scipy"):
    sys.modules[absent] = None
from tflite_quantizer.cli import main
sys.exit(main())
"""
    arguments = ["quantize", MODELS / "digits.tflite", "-o", tmp_path / "out.tflite"]
    subprocess.run([sys.executable, "-c", script, *arguments], check=True, capture_output=True)
    expected = Quantizer(MODELS / "digits.tflite").quantize().to_bytes()
    assert (tmp_path / "out.tflite").read_bytes() == expected
