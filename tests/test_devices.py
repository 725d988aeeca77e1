"""The forms that each target gets, so that its devices are right. `device_matrix.py` runs them."""

import numpy as np
import pytest
from accuracy_helpers import A8, normal
from builder import RELU, Graph, fb
from network_models import conv, dense, mobilenet, perceptron, resnet
from op_models import OP_MODELS, samples_for
from runtimes import LITERT, MICRO, assert_close, find, kinds, ops, type_of, unpack
from signal_helpers import planned, worst
from static_helpers import A16, result_of, static
from weight_models import WEIGHT_MODELS, fully_connected

from tflite_quantizer import Quantizer, Rule
from tflite_quantizer.targets.loading import target_names

DEFAULT, WEIGHT_ONLY, FLOAT16 = (
    "dynamic_wi8_afp32",
    "weight_only_wi8_afp32",
    "weight_only_wfp16_afp32",
)


def quantized(model, recipe=DEFAULT, target="cpu"):
    if str(recipe).startswith("static"):
        return result_of(model, recipe, target=target, exact=False)
    return Quantizer(model, target).quantize(recipe, check=False)


def stored(model):
    """For each op with weights: the op, and the tensors in the file behind its weights and bias."""
    made = {op.outputs[0]: op.operands[0] for op in ops(model) if op.kind == "DEQUANTIZE"}
    return [
        (op, *(made.get(op.inputs[at], op.operands[at]) for at in (1, 2)))
        for op in ops(model)
        if op.kind in ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
    ]


def listed_only(model):
    """The operator codes that no op uses."""
    used = {op.opcodeIndex for op in ops(model)}
    return [code for at, code in enumerate(unpack(model).operatorCodes) if at not in used]


@pytest.mark.parametrize("recipe", [DEFAULT, FLOAT16])
def test_a_float16_filter_has_a_float16_bias(recipe):
    result = quantized(mobilenet(), recipe).to_bytes()
    halves = [b for op, w, b in stored(result) if "CONV" in op.kind and type_of(w) == "FLOAT16"]
    assert halves and {type_of(bias) for bias in halves} == {"FLOAT16"}
    assert_close(mobilenet(), result, 30)


def test_a_bias_beyond_float16_keeps_its_filter_float():
    g = Graph()
    x = g.conv(g.input([1, 4, 4, 8]), g.weights(8, 1, 1, 8), np.full(8, 1e5, np.float32))
    model = g.outputs(conv(g, x, 8)).bytes()
    result = quantized(model, FLOAT16).to_bytes()
    assert [type_of(weights) for _, weights, _ in stored(result)] == ["FLOAT32", "FLOAT16"]
    assert_close(model, result, 55)


def test_blocks_have_a_version_that_old_runtimes_refuse_and_no_fused_activation():
    model = fully_connected(activation=RELU)
    result = quantized(model, "dynamic_wi4b32_afp32")
    layer = find(content := result.to_bytes(), "FULLY_CONNECTED")
    assert (layer.version, layer.builtinOptions.fusedActivationFunction) == (14, 0)
    assert kinds(content) == ["FULLY_CONNECTED", "RELU"]
    assert "Oldest runtime: LiteRT 2.1.0." in result.summary()
    assert_close(model, content, 18)


@pytest.mark.parametrize(
    ("kind", "recipe", "oldest", "is_covered"),
    [
        ("FULLY_CONNECTED", DEFAULT, "TFLite 2.17", True),
        ("FULLY_CONNECTED", FLOAT16, "TFLite 2.7", True),
        ("EMBEDDING_LOOKUP", DEFAULT, "LiteRT 1.0", True),
        ("BATCH_MATMUL", DEFAULT, "TFLite 2.19", False),
        ("CONV_2D", "dynamic_wi4_afp32", "TFLite 2.19", False),
        ("EMBEDDING_LOOKUP", "dynamic_wi4b32_afp32", "LiteRT 1.4", False),
    ],
)
def test_a_form_that_no_version_covers_is_guarded_by_another(kind, recipe, oldest, is_covered):
    model = WEIGHT_MODELS[kind]["plain"]()
    result = quantized(model, recipe)
    assert result.to_json()["oldest_runtime"] == oldest
    assert len(listed_only(result.to_bytes())) == (not is_covered)
    assert_close(model, result.to_bytes(), 15)


def test_a_conversion_from_int8_to_int16_needs_a_late_runtime():
    result = result_of(perceptron(), A16, io="int8")
    assert result.to_json()["oldest_runtime"] == "LiteRT 2.1.6"
    assert listed_only(result.to_bytes())
    assert not listed_only(static(perceptron(), A16, target="npu", io="int8"))


def test_a_lone_output_channel_is_float16_by_default():
    g = Graph()
    model = g.outputs(dense(g, dense(g, g.input([8, 64]), 64), 1)).bytes()
    result = quantized(model)
    assert [type_of(weights) for _, weights, _ in stored(result.to_bytes())] == ["INT8", "FLOAT16"]
    assert_close(model, result.to_bytes(), 30)


@pytest.mark.parametrize("recipe", [DEFAULT, WEIGHT_ONLY, "dynamic_wi4b32_afp32", A8, A16])
@pytest.mark.parametrize("build", [resnet, mobilenet, WEIGHT_MODELS["GATHER"]["plain"]])
def test_legacy_gets_only_what_the_oldest_runtime_has(build, recipe):
    result = quantized(build(), recipe, "legacy")
    assert result.to_json()["oldest_runtime"] == "TFLite 2.7"
    content = result.to_bytes()
    for op in (op for op in ops(content) if op.kind == "FULLY_CONNECTED"):
        assert op.version <= 9
        assert type_of(op.operands[1]) == "FLOAT32" or len(op.operands[1].quantization.scale) == 1
    assert_close(build(), content, 22, samples_for(build())[0])


@pytest.mark.parametrize(
    ("target", "recipe"),
    [("cpu", DEFAULT), ("cpu", A8), *(("gpu", r) for r in (DEFAULT, WEIGHT_ONLY, A8))],
)
def test_no_form_is_one_that_gpus_get_wrong(target, recipe):
    result = quantized(resnet(), recipe, target)
    for op, weights, _ in stored(content := result.to_bytes()):
        is_direct = type_of(op.operands[1]) == "INT8"
        if op.kind == "FULLY_CONNECTED":
            assert is_direct
        elif op.kind == "CONV_2D" and is_direct and weights.shape[1] == 1:
            assert op.builtinOptions.strideW == 1
    assert all(op.version <= 3 for op in ops(content) if op.kind == "DEQUANTIZE")
    assert "Wrong on" not in result.summary()
    assert_close(resnet(), content, 25, samples_for(resnet())[0])


def test_the_summary_names_what_a_gpu_would_get_wrong():
    summary = quantized(perceptron(), WEIGHT_ONLY).summary()
    assert "Wrong on gpu, unless made with --target gpu:\n  7 FULLY_CONNECTED" in summary


@pytest.mark.parametrize(
    "recipe", [WEIGHT_ONLY, [Rule.dynamic(8, "TENSORWISE")], "dynamic_wi4b32_afp32"]
)
def test_a_gpu_looks_up_rows_with_their_own_scales(recipe):
    model = WEIGHT_MODELS["GATHER"]["matrix_of_ids"]()
    result = quantized(model, recipe, "gpu").to_bytes()
    assert kinds(result) == ["RESHAPE", "EMBEDDING_LOOKUP", "RESHAPE"]
    assert len(find(result, "EMBEDDING_LOOKUP").operands[1].quantization.scale) == 12
    assert_close(model, result, 35)


@pytest.mark.parametrize("recipe", [A8, A16, "static_wi4_ai8"])
def test_micro_gets_one_scale_for_a_dense_layer(recipe):
    result = static(fully_connected(), recipe, target="micro")
    assert len(find(result, "FULLY_CONNECTED").operands[1].quantization.scale) == 1


@pytest.mark.parametrize("recipe", [A16, "static_wi4_ai8"])
def test_micro_gets_grouped_convolutions_in_int8(recipe):
    model = WEIGHT_MODELS["CONV_2D"]["grouped"]()
    result = static(model, recipe, target="micro")
    assert [type_of(t) for t in find(result, "CONV_2D").operands[:2]] == ["INT8", "INT8"]
    assert_close(model, result, 30, samples_for(model)[0], MICRO or LITERT)


def test_an_int16_transposed_convolution_has_a_bias():
    model = WEIGHT_MODELS["TRANSPOSE_CONV"]["no_bias"]()
    result = static(model, A16, target="micro")
    assert type_of(find(result, "TRANSPOSE_CONV").operands[3]) == "INT64"
    assert_close(model, result, 35, samples_for(model)[0], MICRO or LITERT)


@pytest.mark.parametrize("target", ["npu", "ethos-u55", "edgetpu"])
def test_an_npu_gets_4_bit_codes_in_bytes(target):
    model = WEIGHT_MODELS["CONV_2D"]["plain"]()
    weights = find(result := static(model, "static_wi4_ai8", target=target), "CONV_2D").operands[1]
    assert type_of(weights) == "INT8" and np.abs(weights.data.view(np.int8)).max() == 7
    assert_close(model, result, 14, samples_for(model)[0])


@pytest.mark.parametrize(("target", "bits"), [("npu", 32), ("ethos-u55", 40)])
def test_an_int64_bias_fits_what_the_target_takes(target, bits):
    g = Graph()
    weights = g.weights(16, 64) * np.float32([1e-9, *[1] * 15])[:, None]
    model = g.outputs(g.dense(g.input([4, 64]), weights, np.ones(16, np.float32))).bytes()
    result = static(model, A16, target=target)
    codes = find(result, "FULLY_CONNECTED").operands[2].data.view(np.int64)
    assert 2 ** (bits - 3) < np.abs(codes).max() < 2 ** (bits - 1)
    assert_close(model, result, 35, samples_for(model)[0])


@pytest.mark.parametrize("kind", ["HARD_SWISH", "LEAKY_RELU"])
def test_an_edge_tpu_gets_activations_that_it_lacks_spelt_out(kind):
    result = static(model := OP_MODELS[kind]["plain"](), target="edgetpu")
    assert set(kinds(result)) <= {"ADD", "MUL", "PRELU"}
    assert_close(model, result, 28, samples_for(model)[0])


@pytest.mark.parametrize(("target", "is_hosted"), [("ethos-u55", True), ("ethos-u85", False)])
def test_the_summary_names_the_ops_that_a_chip_leaves_to_its_cpu(target, is_hosted):
    g = Graph()
    rows = g.op("GATHER", [dense(g, g.input([6, 16]), 16), [3, 0]], [2, 16], fb.GatherOptionsT())
    result = result_of(g.outputs(dense(g, rows, 16)).bytes(), target=target)
    assert ("On the CPU beside the accelerator: GATHER" in result.summary()) == is_hosted


@pytest.mark.parametrize("target", target_names())
def test_the_default_recipe_is_right_on_every_target(target):
    draw = normal(1, 16, 16, 3)
    recipe = Quantizer(resnet(), target).plan().rules[0].is_static and A8
    result = planned(resnet(), draw, target, recipe or DEFAULT)
    assert worst(resnet(), result, draw) > 25
