"""Every weight op in every data-free form that the op table lists, on the real kernels."""

from functools import cache

import numpy as np
import pytest
from rounding import on_grid
from runtimes import assert_close, find, kinds, ops, type_of, undelegated
from weight_models import WEIGHT_MODELS

from tflite_quantizer import Quantizer, RecipeError, Rule
from tflite_quantizer.ops.table import OPS

GRANULARITIES = {"t": "TENSORWISE", "c": "CHANNELWISE", "b": "BLOCKWISE_32"}
FORMATS = [f"{bits}{letter}" for bits in (8, 4, 2) for letter in GRANULARITIES]
VARIANTS = [(kind, variant) for kind, models in WEIGHT_MODELS.items() for variant in models]
DECIBELS = 28


@cache
def source(kind, variant="plain"):
    return WEIGHT_MODELS[kind][variant]()


def dynamic(code, **selection):
    return Rule.dynamic(int(code[0]), GRANULARITIES[code[1]], **selection)


def quantize(model, rule):
    return Quantizer(model).quantize(rule, exact=True).to_bytes()


def check_values(model, rule):
    """Rounding to few bits would hide a wrong kernel, so the weights lie on their grid already."""
    form = Quantizer(model).plan(rule, exact=True).decisions[0].form
    model = on_grid(model, form.bits, form.granularity, form.symmetric)
    assert_close(model, quantize(model, rule), DECIBELS)


def kernels(kind):
    return OPS[kind].weights.kernels.get("dynamic", "").split()


def test_every_weight_op_has_a_model():
    assert set(WEIGHT_MODELS) == {kind for kind, row in OPS.items() if row.weights}


@pytest.mark.parametrize(
    ("kind", "variant", "code"), [(*v, code) for v in VARIANTS for code in kernels(v[0])]
)
def test_dynamic(kind, variant, code):
    model = source(kind, variant)
    result = Quantizer(model).quantize(dynamic(code), exact=True)
    quantized, (decision,) = result.to_bytes(), result.plan.decisions
    form = decision.form
    assert not decision.note or variant != "plain"
    check_values(model, dynamic(code))
    if form.mode == "dynamic":
        op = find(quantized, "EMBEDDING_LOOKUP" if kind == "GATHER" else kind)
        weights = [op.operands[i] for i in OPS[op.kind].weights.operands]
        assert {type_of(weight) for weight in weights if weight} == {f"INT{form.bits}"}
    if form.bits < 8 and not form.block_size:
        # Rounding to few bits would hide a wrong kernel, so compare with the same rounding.
        same_grid = quantize(model, Rule.weight_only(form.bits, form.granularity))
        assert_close(same_grid, quantized, 30)


@pytest.mark.parametrize(("kind", "variant"), VARIANTS)
def test_weight_only_variants(kind, variant):
    model = source(kind, variant)
    assert_close(model, quantize(model, Rule.weight_only()), 32)
    assert_close(model, quantize(model, Rule.float16()), 55)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("code", [code for code in FORMATS if code[1] != "b"])
@pytest.mark.parametrize("kind", WEIGHT_MODELS)
def test_weight_only(kind, code, symmetric):
    bits = int(code[0])
    rule = Rule.weight_only(bits, GRANULARITIES[code[1]], symmetric=symmetric, operation=kind)
    quantized = quantize(source(kind), rule)
    check_values(source(kind), rule)
    version = {8: 5 if code[1] == "c" and "CONV" not in kind else 2, 4: 6, 2: 7}[bits]
    found = {(type_of(op.operands[0]), op.version) for op in ops(quantized)[:-1]}
    assert found == {(f"INT{bits}", version)}
    assert find(quantized, kind).version == find(source(kind), kind).version


@pytest.mark.parametrize("kind", WEIGHT_MODELS)
def test_a_form_without_a_kernel_is_refused_by_name_and_replaced_under_a_wildcard(kind):
    for code in sorted(set(FORMATS) - set(kernels(kind))):
        with pytest.raises(RecipeError, match=f"cannot be met for {kind}"):
            quantize(source(kind), dynamic(code, operation=kind))
        result = Quantizer(source(kind)).quantize(dynamic(code), exact=True)
        (decision,) = result.plan.decisions
        assert decision.note
        assert decision.form.bits >= int(code[0])
        check_values(source(kind), dynamic(code))


@pytest.mark.parametrize(
    ("kind", "code", "version"),
    [
        ("FULLY_CONNECTED", "8t", 9),
        ("FULLY_CONNECTED", "8c", 12),
        ("FULLY_CONNECTED", "4c", 12),
        ("FULLY_CONNECTED", "2c", 14),
        ("CONV_2D", "8t", 2),
        ("CONV_2D", "8c", 5),
        ("DEPTHWISE_CONV_2D", "8t", 6),  # Its one scale is repeated for each channel.
        ("DEPTHWISE_CONV_2D", "8c", 6),
        ("TRANSPOSE_CONV", "8c", 3),  # For the bias.
        ("BATCH_MATMUL", "8c", 4),
        ("EMBEDDING_LOOKUP", "8c", 4),
        ("EMBEDDING_LOOKUP", "4t", 4),
        ("EMBEDDING_LOOKUP", "2c", 5),
        ("LSTM", "8t", 4),
        ("UNIDIRECTIONAL_SEQUENCE_LSTM", "8t", 3),
        ("RNN", "8t", 3),
        ("SVDF", "8t", 4),
    ],
)
def test_dynamic_version(kind, code, version):
    assert find(quantize(source(kind), dynamic(code)), kind).version == version


def test_a_version_is_never_lowered():
    assert find(quantize(source("CONV_2D", "grouped"), dynamic("8c")), "CONV_2D").version == 6


@pytest.mark.parametrize("kind", ["FULLY_CONNECTED", "EMBEDDING_LOOKUP"])
def test_blocks_beat_channels(kind):
    assert_close(source(kind), quantize(source(kind), dynamic("4b")), 17)


@pytest.mark.parametrize(
    "kind", ["FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "BATCH_MATMUL"]
)
def test_the_default_recipe_stays_on_xnnpack(kind):
    assert undelegated(Quantizer(source(kind)).quantize().to_bytes()) == []


def test_depthwise_weights_become_float16_under_a_wildcard():
    quantized = Quantizer(source("DEPTHWISE_CONV_2D")).quantize().to_bytes()
    assert [type_of(op.operands[0]) for op in ops(quantized)[:-1]] == [
        "FLOAT16"
    ] * 2  # The bias too.
    assert_close(source("DEPTHWISE_CONV_2D"), quantized, 55)


@pytest.mark.parametrize(
    ("variant", "shape"), [("plain", (9,)), ("int64", (1,)), ("matrix_of_ids", (4, 7))]
)
def test_gather_follows_resized_inputs(variant, shape):
    model = source("GATHER", variant)
    quantized = quantize(model, dynamic("8c"))
    assert "DEQUANTIZE" not in kinds(quantized)
    assert_close(model, quantized, 35, np.random.default_rng(0).integers(12, size=shape))
