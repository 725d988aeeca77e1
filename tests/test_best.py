"""The recipes `int4` and `int8`, and the default of each target."""

import json

import numpy as np
import pytest
from accuracy_helpers import drawn, score
from builder import RELU, Graph
from runtimes import LITERT, MICRO, MODELS, assert_close, run, sqnr
from test_rotation import ids, rotated
from transformer_models import language_model

from tflite_quantizer import DataError, Quantizer, Rule, best, load_recipe
from tflite_quantizer.cli import main

DIGITS, SAMPLES = MODELS / "digits.tflite", MODELS / "digits.calib.npz"


def forms(result):
    return {d.scope.rstrip(";"): d.form for d in result.plan.decisions if d.weights}


@pytest.mark.parametrize("name", ["int4", "int8"])
@pytest.mark.parametrize(
    ("target", "data"), [("cpu", None), ("cpu", SAMPLES), ("npu", SAMPLES), ("micro", SAMPLES)]
)
def test_they_suit_the_target_and_are_spelt_out(name, target, data):
    quantizer, held_out = Quantizer(DIGITS, target), np.load(MODELS / "digits.eval.npz")
    result = quantizer.quantize(name, calibration=data)
    assert result.plan.is_static == (target != "cpu")
    assert min(form.bits for form in forms(result).values() if form) == int(name[-1])
    assert "BEST" not in json.dumps(result.recipe)
    content = result.to_bytes()
    assert quantizer.quantize(result.recipe, calibration=data).to_bytes() == content
    for runtime in MICRO if target == "micro" else LITERT:
        answers = [run(content, x, runtime)[0].argmax() for x in held_out["image"][:40]]
        assert np.mean(answers == held_out["labels"][:40]) >= 0.95


def test_a_transformer_gets_blocks_and_a_rotation_that_the_recipe_names():
    model, samples = language_model(), drawn(ids, 64, 1)
    result = Quantizer(model).quantize("int4", calibration=samples)
    assert {form.block_size for form in forms(result).values()} == {32} and "down" in rotated(
        result
    )
    assert result.recipe[0]["algorithm_key"] == "HADAMARD_ROTATION+GPTQ"
    plain = Quantizer(model).quantize("dynamic_wi4b32_afp32", check=False)
    assert score(model, result, ids) > score(model, plain, ids) + 3


def test_convolutions_get_4_bits_but_for_the_smallest():
    g = Graph()
    x = g.conv(g.input([1, 8, 8, 3]), g.weights(32, 3, 3, 3), name="first", activation=RELU)
    x = g.conv(x, g.weights(256, 3, 3, 32), name="second")
    plan = Quantizer(g.outputs(x).bytes()).plan("int4")
    assert [d.form.bits for d in plan.decisions] == [8, 4]


def test_spare_bytes_go_to_attentions_values_before_its_queries_and_keys(monkeypatch):
    monkeypatch.setattr(best, "SPARE_SHARE", 0.08)
    plan = Quantizer(language_model()).plan("int4")
    assert [d.scope for d in plan.decisions if d.weights and d.form.bits == 8] == ["value;"]


def test_they_combine_with_other_rules():
    rules = [*load_recipe("int4"), Rule.no_quantize("logits")]
    found = forms(Quantizer(DIGITS).quantize(rules))
    assert found.pop("logits") is None and min(f.bits for f in found.values() if f) == 4


@pytest.mark.parametrize("target", ["npu", "micro"])
def test_the_default_on_an_integer_target_is_static(target, tmp_path):
    command = ["quantize", str(DIGITS), "--target", target, "--calibration", str(SAMPLES)]
    assert main([*command, "-o", str(tmp_path)]) == 0
    expected = Quantizer(DIGITS, target).quantize("static_wi8_ai8", calibration=SAMPLES)
    assert (tmp_path / "digits_static_wi8_ai8.tflite").read_bytes() == expected.to_bytes()
    for recipe in (None, "int4", "int8"):
        with pytest.raises(DataError, match="a static recipe needs sample inputs"):
            Quantizer(DIGITS, target).quantize(recipe)


def vocabulary_model(kind, is_tied, dtype="float32"):
    g = Graph()
    values = g.weights(8192, 64).astype(dtype) * 4

    def table():
        stored = g.constant(values)
        return stored if dtype == "float32" else g.op("DEQUANTIZE", [stored], version=3)

    ids, shared = g.input([1, 24] if kind == "GATHER" else [24], "ids", "int32"), table()
    x = g.op(kind, [shared, ids][:: 1 if kind == "GATHER" else -1], [*g.shape(ids), 64])
    head = shared if is_tied else g.weights(8192, 64)
    return g.outputs(g.dense(g.op("TANH", [x]), head, name="logits")).bytes()


@pytest.mark.parametrize(
    "traits",
    [("GATHER", True), ("EMBEDDING_LOOKUP", True), ("GATHER", False), ("GATHER", True, "float16")],
)
def test_the_rows_of_frequent_tokens_keep_8_bits(traits):
    model, rng = vocabulary_model(*traits), np.random.default_rng(0)
    shape = (1, 24) if traits[0] == "GATHER" else (24,)
    data = rng.integers(0, 8192, (40, *shape))
    result = Quantizer(model).quantize("int4", calibration=data)
    assert result.size < 1.1 * Quantizer(model).quantize("dynamic_wi4b32_afp32").size
    assert (
        Quantizer(model).quantize(result.recipe, calibration=data).to_bytes() == result.to_bytes()
    )
    edges = np.resize([0, 159, 160, 161, 8191], shape).astype(np.int32)
    assert_close(model, result.to_bytes(), 14, edges)
    if traits[1]:
        frequent = rng.integers(0, 160, shape, np.int32)
        (expected,), (actual,) = (run(m, frequent) for m in (model, result.to_bytes()))
        first, rest = (
            sqnr(expected[..., own], actual[..., own]) for own in np.split(np.arange(8192), [160])
        )
        assert first > rest + 10
