"""Every row of the op table with an integer kernel, in every mode, on the real kernels."""

from functools import cache

import pytest
from op_models import OP_MODELS, samples_for
from rounding import on_grid
from runtimes import LITERT, MICRO, assert_close, find, ops, type_of, unpack
from weight_models import WEIGHT_MODELS

from tflite_quantizer import Quantizer, Rule
from tflite_quantizer.ops.table import OPS
from tflite_quantizer.targets.loading import find_target

INTEGER_OPS = [kind for kind, row in OPS.items() if row.a8 or row.a16]
GRANULARITIES = {"t": "TENSORWISE", "c": "CHANNELWISE"}
TARGETS = ("cpu", *MICRO)
# What the right kernels reach at least, by the bits of activations and of weights. Weights of
# fewer than 8 bits lie on their grid already.
DECIBELS = {
    (8, None): 25,
    (16, None): 55,
    (8, 8): 24,
    (16, 8): 34,
    (8, 4): 24,
    (16, 4): 34,
    (8, 2): 24,
}
HAVE_WEIGHTS = ("WHILE", "IF", "STABLEHLO_COMPOSITE", "ASSIGN_VARIABLE", "READ_VARIABLE", "PRELU")
# Uses of an op that its integer kernel lacks.
STAY_FLOAT = {
    "cpu": ("layer_norm",),
    "micro": ("layer_norm", "peepholes", "projection", "cifg", "everything"),
}


@cache
def calibrated(kind, variant, grid=None):
    model = (OP_MODELS.get(kind, {}).get(variant) or WEIGHT_MODELS[kind][variant])()
    model = on_grid(model, *grid) if grid else model
    samples = samples_for(model, kind)
    return model, samples, Quantizer(model).calibrate(samples)


def quantized(kind, variant, target, rule, grid=None):
    model, _, statistics = calibrated(kind, variant, grid)
    quantizer = Quantizer(model, target)
    return quantizer.quantize([rule], calibration=statistics, io="float32", exact=True).to_bytes()


def widths(kind, target):
    return [bits for bits in (8, 16) if find_target(target).has_width(kind, bits)]


def formats(kind, target, bits):
    return find_target(target).weight_kernels(kind, f"a{bits}")


def types_around(model, kind):
    tensors = unpack(model).subgraphs[0].tensors
    op = next(op for op in ops(model) if op.kind == kind)
    return {type_of(tensors[index]) for index in (*op.inputs, *op.outputs) if index >= 0}


def check_values(kind, variant, result, target, decibels, grid=None):
    model, samples, _ = calibrated(kind, variant, grid)
    assert_close(model, result, decibels, samples[0], MICRO if target == "micro" else LITERT)


def test_every_row_with_an_integer_kernel_has_a_model():
    assert set(INTEGER_OPS) <= OP_MODELS.keys() | WEIGHT_MODELS.keys()
    assert set(INTEGER_OPS) >= OP_MODELS.keys()


@pytest.mark.parametrize(
    ("kind", "variant", "target", "bits"),
    [
        (kind, variant, target, bits)
        for kind, variants in OP_MODELS.items()
        for variant in variants
        for target in TARGETS
        for bits in widths(kind, target)
        if kind != "CAST" and (not OPS[kind].weights or bits == 8 or target == "cpu")
    ],
)
def test_an_op_without_weights(kind, variant, target, bits):
    result = quantized(kind, variant, target, Rule.static(activation_bits=bits))
    types = types_around(result, kind)
    assert f"INT{bits}" in types and "FLOAT32" not in types
    least = OPS[kind].a8 if bits == 8 else OPS[kind].a16
    assert find(result, kind).version in (least, *OPS[kind].versions.values())
    decibels = DECIBELS[bits, 8 if kind in HAVE_WEIGHTS else None]
    check_values(kind, variant, result, target, decibels)


@pytest.mark.parametrize("variant", OP_MODELS["CAST"])
def test_a_cast_makes_codes_where_float_is_ruled_out(variant):
    result = quantized("CAST", variant, "npu", Rule.static())
    assert "FLOAT32" not in types_around(result, "CAST")
    check_values("CAST", variant, result, "npu", 100)


@pytest.mark.parametrize(
    ("kind", "variant", "target", "bits", "weights"),
    [
        (kind, variant, target, bits, weights)
        for kind in INTEGER_OPS
        for variant in WEIGHT_MODELS.get(kind, ())
        for target in TARGETS
        for bits in widths(kind, target)
        for weights in formats(kind, target, bits)
        if variant not in STAY_FLOAT[target] and not (target == "micro" and variant == "int64")
        if not (target == "micro" and variant == "grouped" and (bits, weights[0]) != (8, "8"))
    ],
)
def test_an_op_with_weights(kind, variant, target, bits, weights):
    weight_bits = int(weights[0])
    rule = Rule.static(weight_bits, GRANULARITIES[weights[1]], activation_bits=bits, operation=kind)
    grid = (weight_bits, GRANULARITIES[weights[1]]) if weight_bits < 8 else None
    result = quantized(kind, variant, target, rule, grid)
    types = types_around(result, kind)
    assert {f"INT{bits}", f"INT{weight_bits}"} <= types and "FLOAT32" not in types
    # Errors build up over the steps of a sequence.
    decibels = DECIBELS[bits, weight_bits] - (8 if OPS[kind].use == "recurrent" else 0)
    check_values(kind, variant, result, target, decibels, grid)


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("weight_bits", [8, 4])
@pytest.mark.parametrize("kind", WEIGHT_MODELS)
def test_a_wildcard_finds_a_right_form_for_every_weight_op(kind, weight_bits, bits):
    rule = Rule.static(weight_bits, activation_bits=bits)
    form = Quantizer(calibrated(kind, "plain")[0]).plan(rule, exact=True).decisions[0].form
    grid = (form.bits, form.granularity) if form.bits < 8 else None
    result = quantized(kind, "plain", "cpu", rule, grid)
    check_values(kind, "plain", result, "cpu", DECIBELS[bits, weight_bits] - 4, grid)


def test_a_layer_normalized_lstm_keeps_float_activations():
    kind = "UNIDIRECTIONAL_SEQUENCE_LSTM"
    result = quantized(kind, "layer_norm", "cpu", Rule.static())
    assert types_around(result, kind) == {"FLOAT32", "INT8"}
    check_values(kind, "layer_norm", result, "cpu", 20)


@pytest.mark.parametrize(
    ("kind", "bits", "weight_bits", "version"),
    [
        ("FULLY_CONNECTED", 8, 8, 4),
        ("FULLY_CONNECTED", 8, 4, 10),
        ("FULLY_CONNECTED", 16, 8, 11),
        ("FULLY_CONNECTED", 16, 4, 13),
        ("FULLY_CONNECTED", 8, 2, 14),
        ("CONV_2D", 8, 8, 3),
        ("CONV_2D", 8, 4, 7),
        ("CONV_2D", 16, 8, 8),
        ("DEPTHWISE_CONV_2D", 8, 8, 3),
        ("DEPTHWISE_CONV_2D", 16, 8, 5),
        ("DEPTHWISE_CONV_2D", 8, 4, 7),
        ("TRANSPOSE_CONV", 8, 8, 3),
        ("TRANSPOSE_CONV", 16, 8, 5),
        ("BATCH_MATMUL", 16, 8, 3),
    ],
)
def test_the_version_is_the_lowest_for_the_types(kind, bits, weight_bits, version):
    result = quantized(kind, "plain", "cpu", Rule.static(weight_bits, activation_bits=bits))
    assert find(result, kind).version == version
