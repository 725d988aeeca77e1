"""The recipe format, which rule wins, and recipes that do something other than was meant (K13)."""

import copy
import json

import numpy as np
import pytest
from builder import Graph
from runtimes import LITERT, MODELS, assert_close, interpreter, weight_types

from tflite_quantizer import (
    Quantizer,
    QuantizerWarning,
    RecipeError,
    Rule,
    load_recipe,
    recipe_names,
)
from tflite_quantizer.algorithms import Algorithm, quantize_array, register, registry
from tflite_quantizer.recipe.json_format import rule_to_json

FC = "FULLY_CONNECTED"
FOLDER = MODELS.parents[1] / "recipes"
DATA_FREE = [
    name
    for name in recipe_names()
    if isinstance(json.loads((FOLDER / f"{name}.json").read_bytes()), list)
    and not any(rule.needs_data for rule in load_recipe(name))
]
RULE = {
    "regex": ".*",
    "operation": "*",
    "algorithm_key": "min_max_uniform_quantize",
    "op_config": {
        "weight_tensor_config": {
            "num_bits": 8,
            "symmetric": True,
            "granularity": "CHANNELWISE",
            "dtype": "INT",
        },
        "compute_precision": "INTEGER",
        "explicit_dequantize": False,
        "skip_checks": False,
        "min_weight_elements": 0,
    },
}


@pytest.fixture(scope="module")
def model():
    g = Graph()
    x = g.input([2, 64])
    for name, outputs in (("a/fc", 64), ("b/fc", 64), ("head", 8)):
        x = g.dense(x, g.weights(outputs, 64), name=name)
    return g.outputs(x).bytes()


def changed(level, **fields):
    rule = copy.deepcopy(RULE)
    config = rule["op_config"]
    {"rule": rule, "op": config, "weights": config["weight_tensor_config"]}[level].update(fields)
    return [rule]


def bits(model, rules):
    return [d.form and d.form.bits for d in Quantizer(model).plan(rules).decisions]


@pytest.mark.parametrize("name", DATA_FREE)
def test_a_named_recipe_shrinks_the_classifier_and_keeps_it_accurate(name):
    path, data = MODELS / "digits.tflite", np.load(MODELS / "digits.eval.npz")
    width = load_recipe(name)[0].form.bits
    quantized = Quantizer(path).quantize(name, check=width > 2).to_bytes()
    assert len(quantized) < path.stat().st_size * (0.55 if width == 16 else 0.3)
    for runtime in LITERT:
        runner = interpreter(quantized, runtime).get_signature_runner()
        answers = [runner(image=image)["logits"].argmax() for image in data["image"][:100]]
        assert np.mean(answers == data["labels"][:100]) >= (0.4 if width == 2 else 0.95)


@pytest.mark.parametrize("name", DATA_FREE)
def test_a_named_recipe_survives_json(name):
    rules = load_recipe(name)
    assert load_recipe(json.loads(json.dumps(list(map(rule_to_json, rules))))) == rules


def test_every_way_to_give_a_recipe(tmp_path):
    path = tmp_path / "mine.json"
    path.write_text(json.dumps([RULE]), encoding="utf-8-sig")
    names = ["dynamic_wi8_afp32", "dynamic_wi8_afp32_recipe.json"]
    for given in (*names, path, str(path), [RULE], RULE, Rule.dynamic()):
        assert load_recipe(given) == [Rule.dynamic()]


def test_older_spellings():
    legacy = changed("weights", num_bits=4, granularity="BLOCKWISE", block_size=64)
    assert load_recipe(legacy) == [Rule.dynamic(4, "BLOCKWISE_64")]
    assert load_recipe(changed("weights", block_size=0)) == [Rule.dynamic()]
    (rule,) = load_recipe(changed("rule", operation="CONV_2D_TRANSPOSE"))
    assert rule == Rule.dynamic(operation="TRANSPOSE_CONV")
    assert rule_to_json(rule)["operation"] == "CONV_2D_TRANSPOSE"


def test_the_recipe_of_a_result_reproduces_it(model):
    rules = [Rule.dynamic(4, "BLOCKWISE_32"), Rule.float16(regex="head")]
    result = Quantizer(model).quantize(rules, algorithm="octav")
    assert [rule["algorithm_key"] for rule in result.recipe] == ["OCTAV", "float_casting"]
    again = Quantizer(model).quantize(json.loads(json.dumps(result.recipe)))
    assert again.to_bytes() == result.to_bytes()


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("dynamic_wi8_apf32", "did you mean 'dynamic_wi8_afp32'"),
        ("missing.json", "no recipe file missing.json"),
        ([], "one or more rules"),
        ([RULE, 3], "rule 2: the rule must be an object"),
        (changed("rule", regx="a"), "did you mean 'regex'"),
        (changed("rule", operation="FULLY_CONECTED"), "did you mean 'FULLY_CONNECTED'"),
        (changed("rule", algorithm_key="no_quantise"), "did you mean 'no_quantize'"),
        (changed("rule", algorithm_key="float_casting"), "num_bits 16"),
        (changed("rule", regex="*fc"), r"glob, so try '\.\*fc'"),
        (changed("rule", op_config=None), "needs an op_config"),
        (changed("op", compute_precison="FLOAT"), "did you mean 'compute_precision'"),
        (changed("op", explicit_dequantize=True), "set compute_precision FLOAT"),
        (changed("op", min_weight_elements=-1), "negative"),
        (changed("weights", granularity="CHANELWISE"), "did you mean 'CHANNELWISE'"),
        (changed("weights", symetric=False), "did you mean 'symmetric'"),
        (changed("weights", symmetric="false"), "true or false"),
        (changed("weights", num_bits=3), "2, 4 or 8 bits"),
        (changed("weights", num_bits=True), "whole number"),
        (changed("weights", block_size=48), "block_size must be"),
    ],
)
def test_a_mistake_is_named(recipe, message):
    with pytest.raises(RecipeError, match=message):
        load_recipe(recipe)


@pytest.mark.parametrize(
    ("content", "message"),
    [('[\n{"regex": }]', "line 2, column 11"), ('[{"regex": "a", "regex": "b"}]', "twice")],
)
def test_a_bad_file_is_named(content, message, tmp_path):
    (tmp_path / "bad.json").write_text(content)
    with pytest.raises(RecipeError, match=f"bad.json.*{message}"):
        load_recipe(tmp_path / "bad.json")


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ([Rule.dynamic(), Rule.dynamic(4, regex="fc")], [4, 4, 8]),
        ([Rule.dynamic(4, regex="fc"), Rule.dynamic()], [8, 8, 8]),
        ([Rule.dynamic(), Rule.no_quantize("^b/fc;$")], [8, None, 8]),
        ([Rule.dynamic(), Rule.dynamic(4, operation=FC)], [4, 4, 4]),
        ([Rule.dynamic(4, operation=FC), Rule.dynamic()], [8, 8, 8]),
        # A regex keeps the place of its first appearance.
        ([Rule.dynamic(), Rule.dynamic(4, regex="a/"), Rule.dynamic(2)], [4, 2, 2]),
        # A wildcard that no kernel can follow gives way to an earlier match.
        ([Rule.dynamic(4), Rule.dynamic(8, "BLOCKWISE_32", regex="fc")], [4, 4, 4]),
        ([Rule.dynamic(min_weight_elements=512)], [8, 8, 8]),
        ([Rule.dynamic(min_weight_elements=513)], [8, 8, None]),
    ],
)
def test_precedence(model, rules, expected):
    assert bits(model, rules) == expected


def test_the_report_gives_each_winning_rule_and_the_file_agrees(model):
    rules = [Rule.dynamic(), Rule.dynamic(4, regex="fc"), Rule.no_quantize("b/")]
    result = Quantizer(model).quantize(rules)
    report = result.to_json()
    assert [(op["scope"], op["rule"], op["becomes"]) for op in report["ops"]] == [
        ("a/fc;", 2, "dynamic int4 per-channel"),
        ("b/fc;", 3, "unchanged"),
        ("head;", 1, "dynamic int8 per-channel"),
    ]
    assert (report["input_bytes"], report["output_bytes"]) == (len(model), len(result.to_bytes()))
    assert weight_types(result.to_bytes()) == ["INT4", "FLOAT32", "INT8"]
    assert_close(model, result.to_bytes(), 12)


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ([Rule.dynamic(), Rule.no_quantize("haed")], "rule 2 .* matches no op"),
        ([Rule.dynamic(), Rule.no_quantize("fc$")], r"try 'fc;\$'"),
        ([Rule.dynamic(), Rule.no_quantize("x*/fc*z")], "glob"),
        ([Rule.dynamic(), Rule.dynamic(operation="CONV_2D")], "rule 2 .* matches no op"),
        ([Rule.dynamic(4), Rule.dynamic()], "rule 1 .* replaced by rule 2"),
        ([Rule.no_quantize("head"), Rule.dynamic()], "rule 1 .* has no effect"),
    ],
)
def test_an_idle_rule_is_flagged(model, rules, message):
    with pytest.warns(QuantizerWarning, match=message):
        Quantizer(model).quantize(rules)


@pytest.mark.parametrize(
    ("rule", "reason"),
    [
        (Rule.dynamic(regex="nowhere"), "matches no op"),
        (Rule.no_quantize(), "no_quantize"),
        (Rule.dynamic(min_weight_elements=10**6), "fewer than 1,000,000 elements"),
    ],
)
def test_quantizing_nothing_is_an_error_that_says_why(model, rule, reason):
    with pytest.raises(RecipeError, match=f"(?s)nothing would be quantized.*{reason}"):
        Quantizer(model).quantize(rule)


def test_a_model_without_weights_is_an_error():
    g = Graph()
    with pytest.raises(RecipeError, match="no op with constant float weights"):
        Quantizer(g.outputs(g.op("TANH", [g.input([4])])).bytes()).quantize()


def with_options(algorithm, **options):
    config = {"num_bits": 8, "granularity": "CHANNELWISE", "algorithm_params": options}
    return [{"algorithm_key": algorithm, "op_config": {"weight_tensor_config": config}}]


def test_an_option_of_another_algorithm_is_refused():
    quantizer = Quantizer(MODELS / "digits.tflite")
    with pytest.raises(RecipeError, match="OCTAV has no option max_hadamard_size"):
        quantizer.quantize(with_options("OCTAV", max_hadamard_size=16))
    replaced = quantizer.quantize(with_options("HADAMARD", max_hadamard_size=16), algorithm="OCTAV")
    assert replaced.to_bytes() == quantizer.quantize(with_options("OCTAV")).to_bytes()


def test_an_algorithm_declares_and_receives_its_options(monkeypatch):
    def choose(rows, spec, inputs, slack):
        return spec.params(rows, slack * np.abs(spec.groups(rows)).max(axis=1) / spec.highest)

    registry.find("min_max")
    monkeypatch.setattr(registry, "_ALGORITHMS", dict(registry._ALGORITHMS))
    register(Algorithm("SLACK", choose, options={"slack": 1.0}))
    quantizer = Quantizer(MODELS / "digits.tflite")
    plain, slack = (
        quantizer.quantize(with_options("SLACK", **given)).compare(layer_samples=0).sqnr_db
        for given in ({}, {"slack": 8})
    )
    assert 12 < plain - slack < 24
    assert quantize_array([1.0, 127.0], algorithm="SLACK").codes.tolist() == [1, 127]
