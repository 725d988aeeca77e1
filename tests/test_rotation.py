"""The rotation and the gains that transformers get without asking."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from accuracy_helpers import drawn, score
from builder import Graph
from runtimes import assert_close, kinds
from transformer_models import TOKENS, VOCABULARY, language_model, norm

from tflite_quantizer import Quantizer, Rule, load_recipe, pipeline
from tflite_quantizer.algorithms import tiling
from tflite_quantizer.planning.draft import Request
from tflite_quantizer.source import open_source
from tflite_quantizer.targets.loading import find_target
from tflite_quantizer.utils.modelfile.writer import lay_out

VALUES = ("plain", "grouped", "transposed", "biased", "exposed")


def ids(rng):
    return rng.integers(VOCABULARY, size=(1, TOKENS))


def rotated(result):
    return {d.scope.rstrip(";") for d in result.plan.decisions if "rotation" in d.steps}


def decibels(model, recipe=None, **options):
    return score(model, Quantizer(model).quantize(recipe, check=False, **options), ids, output=0)


def without(monkeypatch, name):
    passes = [step for step in pipeline.PASSES if not step.path.endswith(name)]
    assert len(passes) == len(pipeline.PASSES) - 1
    monkeypatch.setattr(pipeline.build, "__defaults__", (passes,))


def test_the_default_recipe_rotates_and_exact_does_not():
    model = language_model(stream=100, tied=False)
    assert not rotated(Quantizer(model).quantize(exact=True))
    assert decibels(model) > decibels(model, exact=True) + 3


@pytest.mark.parametrize(
    "name", ["dynamic_wi4b32_afp32_gptq", "dynamic_wi4_afp32_gptq", "static_wi4_ai8_gptq"]
)
def test_so_do_the_recipes_that_fit(name):
    result = Quantizer(language_model()).quantize(name, calibration=drawn(ids, 16, 1))
    assert rotated(result) >= {"query", "value", "out", "up", "down", "logits"}


@pytest.mark.parametrize(
    "recipe",
    [
        "dynamic_wi4b32_afp32",
        "dynamic_legacy_wi8_afp32",
        "weight_only_wi8_afp32",
        Rule.dynamic(operation="FULLY_CONNECTED"),
        Rule.dynamic(algorithm="OCTAV"),
    ],
)
def test_other_recipes_keep_their_algorithm(recipe):
    assert not rotated(Quantizer(language_model()).quantize(recipe, check=False))


def test_only_wide_layers_of_a_model_with_normalization_are_rotated():
    for has_norm, expected in ((False, set()), (True, {"wide"})):
        g = Graph()
        x = g.input([64, 512])
        x = g.dense(norm(g, x) if has_norm else x, g.weights(512, 512), name="wide")
        model = g.outputs(g.dense(x, g.weights(16, 512), name="narrow")).bytes()
        assert rotated(Quantizer(model).quantize()) == expected


@pytest.mark.parametrize("tile", [tiling.TILE, 20 * 128])
@pytest.mark.parametrize(
    "traits",
    [*({"values": values} for values in VALUES), {"last": 30}, {"tied": False, "common": 9}],
    ids=str,
)
def test_the_float_outputs_stay_as_they_were(traits, tile, monkeypatch):
    monkeypatch.setattr(tiling, "TILE", tile)
    model = language_model(hidden=30, **traits)
    request = Request(
        open_source(model), find_target("cpu"), tuple(load_recipe("dynamic_wi8_afp32"))
    )
    draft = pipeline.build(pipeline.start(request, pipeline.planner(request, {})))
    (inputs,) = drawn(ids, 1, 0)
    assert_close(model, lay_out(draft.plan.model).to_bytes(), 90, inputs)
    assert_close(model, lay_out(draft.output).to_bytes(), 25, inputs)


@pytest.mark.parametrize("values", VALUES)
def test_the_values_rotate_what_attention_hands_on_or_nothing_does(values):
    model = language_model(values)
    result = Quantizer(model).quantize()
    assert ("out" in rotated(result)) == (values != "exposed")
    added = kinds(result.to_bytes()).count("FULLY_CONNECTED") - kinds(model).count(
        "FULLY_CONNECTED"
    )
    assert (
        added == 5
    )  # Behind the table, and ahead of attention, both halves of the rest, the head.
    layers = result.compare(drawn(ids, 4, 2)).layers
    assert min(layer.own_sqnr_db for layer in layers) > 20


@pytest.mark.parametrize(
    ("name", "traits"),
    [
        ("scale_columns", {"hidden": 300}),
        ("scale_columns", {"last": 100, "tied": False}),
        ("split_common_rows", {"common": 20, "tied": False}),
    ],
)
def test_each_rewrite_cuts_the_error(name, traits, monkeypatch):
    model = language_model(stream=1, **traits)

    def error():
        quantized = Quantizer(model).quantize(check=False)
        return quantized.compare(drawn(ids, 8, 2), logits=True, layer_samples=0).score.kl

    before = error()
    without(monkeypatch, name)
    assert error() > 3 * before


def test_a_weight_is_rotated_a_tile_at_a_time(monkeypatch, tmp_path):
    monkeypatch.setattr(tiling, "TILE", 1 << 14)
    g = Graph()
    weights, gains = g.weights(4096, 512), np.geomspace(1, 1000, 512)
    model = g.outputs(g.dense(norm(g, g.input([1, 512]), gains), weights)).bytes()
    result = replace(Quantizer(model).quantize(check=False), _threads=1)
    assert rotated(result)
    result.save(tmp_path / "first")  # The imports, and a block that is freed at once.
    tracemalloc.start()
    result.save(tmp_path / "second")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < weights.nbytes / 4
