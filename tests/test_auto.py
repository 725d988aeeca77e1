"""`Quantizer.auto` and `tflq auto`."""

import errno
import json
import shutil
from dataclasses import replace
from functools import cache

import containers
import numpy as np
import pytest
from builder import Graph, fb
from rewrite_models import inputs_for, quality
from runtimes import LITERT, MICRO, MODELS
from transformer_models import TOKENS, language_model

from tflite_quantizer import (
    AccuracyError,
    DataError,
    Quantizer,
    QuantizerError,
    Recorder,
    Result,
    export,
)
from tflite_quantizer.auto import search
from tflite_quantizer.cli import main
from tflite_quantizer.execution.timing import Timing

DIGITS = (MODELS / "digits.tflite").read_bytes()
SAMPLES, UNSEEN = (
    [[x] for x in np.load(MODELS / f"digits.{name}.npz")["image"][:32]]
    for name in ("calib", "eval")
)


@cache
def searched(target="cpu", **goal):
    return Quantizer(DIGITS, target).auto(SAMPLES, **goal)


def test_budgets_are_kept_and_more_bytes_help():
    budgets = (22_000, 28_000, 36_000, 70_000, 10**6)
    results = [searched(max_size=budget) for budget in budgets]
    assert all(len(r.to_bytes()) == r.size <= b for r, b in zip(results, budgets, strict=True))
    scores = [quality(DIGITS, result.to_bytes(), UNSEEN) for result in results]
    assert np.diff(scores).min() > -1.5 and scores[-1] > scores[0] + 20


@pytest.mark.parametrize("name", ["dynamic_wi8_afp32", "dynamic_wi4_afp32", "static_wi8_ai8"])
def test_no_named_recipe_that_fits_is_better(name):
    named = Quantizer(DIGITS).quantize(name, calibration=SAMPLES)
    found = searched(max_size=named.size)
    assert quality(DIGITS, found.to_bytes(), UNSEEN) > quality(DIGITS, named.to_bytes(), UNSEEN) - 1


def test_each_floor_is_cleared_and_a_higher_one_costs_bytes():
    low, high = searched(min_sqnr=18), searched(min_sqnr=40)
    assert low.size < high.size
    assert quality(DIGITS, low.to_bytes(), UNSEEN) > 15
    assert quality(DIGITS, high.to_bytes(), UNSEEN) > 37
    assert searched(min_agreement=1).score.agreement == 1
    assert searched(max_kl=1e-4).score.kl <= 1e-4


def test_a_metric_function_sets_the_floor():
    def closeness(expected, actual):
        return -np.abs(expected - actual).max()

    result = searched(metric=closeness, min_metric=-0.3)
    assert -0.3 <= result.score.metric < 0 and result.size < len(DIGITS) / 2


@pytest.mark.parametrize(
    ("goal", "error", "message"),
    [
        ({"max_size": "2kB"}, AccuracyError, r"cannot be met: the smallest model has .* bytes"),
        ({"min_sqnr": 200}, AccuracyError, r"cannot be met: the best model has .* dB"),
        ({"min_sqnr": 60, "max_size": 30_000}, AccuracyError, "the best model of that size"),
        ({}, QuantizerError, "needs a goal"),
        ({"max_size": "large"}, QuantizerError, "not a size"),
        ({"min_agreement": 98}, QuantizerError, "from 0 to 1"),
        ({"min_metric": 1}, QuantizerError, "a metric function"),
        ({"min_sqnr": 20, "samples": 1}, DataError, "2 samples or more"),
    ],
)
def test_goals_that_cannot_be_met(goal, error, message):
    with pytest.raises(error, match=message):
        searched(**goal)


@pytest.mark.parametrize("target", ["cpu", "npu", "micro"])
@pytest.mark.parametrize("goal", [{"min_sqnr": 18}, {"max_size": 30_000}], ids=["floor", "size"])
def test_the_recipe_reproduces_the_model(target, goal, tmp_path):
    if target == "npu" and "max_size" in goal:
        goal = {"max_size": 34_000}  # There a 4-bit code takes a byte too.
    result = searched(target, **goal)
    result.save_recipe(path := tmp_path / "recipe.json")
    again = Quantizer(DIGITS, target).quantize(path, calibration=SAMPLES)
    assert again.to_bytes() == result.to_bytes()
    for runtime in MICRO if target == "micro" else LITERT:
        assert quality(DIGITS, result.to_bytes(), UNSEEN[:8], runtime) > 14


@pytest.mark.parametrize("target", ["cpu", "npu"])
@pytest.mark.parametrize("name", ["", "same", "a(b|*"])
def test_names_need_not_tell_layers_apart(name, target):
    g = Graph()
    x = g.input([8, 64])
    for _ in range(3):
        x = g.op("TANH", [g.dense(x, g.weights(64, 64), g.weights(64))])
    g.outputs(x)
    for tensor in g.graph.tensors:
        tensor.name = name
    model = g.bytes()
    samples = inputs_for(model)
    result = Quantizer(model, target).auto(samples, min_sqnr=12)
    assert result.size < len(model) / 3 and quality(model, result.to_bytes(), samples) > 12
    again = Quantizer(model, target).quantize(result.recipe, calibration=samples)
    assert again.to_bytes() == result.to_bytes()


def test_a_tied_decoder():
    model = (MODELS / "decoder.tflite").read_bytes()
    samples = inputs_for(model, 16, indices_below=128)
    result = Quantizer(model).auto(samples, max_size="45kB")
    assert result.size <= 45_000
    assert min(quality(model, result.to_bytes(), samples, runtime) for runtime in LITERT) > 12


def test_a_container_keeps_its_budget_and_can_be_reproduced_and_compared(tmp_path):
    models = {containers.DECODER: containers.decoder(), containers.EMBEDDER: containers.embedder()}
    whole = containers.container(models)
    recorder = containers.drive(Recorder(whole))
    plain = Quantizer(whole).quantize()
    result = Quantizer(whole).auto(recorder, max_size=plain.size)
    assert len(result.to_bytes()) == result.size <= plain.size
    assert containers.sections(result.to_bytes()).keys() == containers.sections(whole).keys()
    again = Quantizer(whole).quantize(json.loads(json.dumps(result.recipe)), calibration=recorder)
    assert again.to_bytes() == result.to_bytes()
    assert result.compare(recorder).to_json()["sqnr_db"] > 15
    result.save_html(page := tmp_path / "page.html")
    assert "<svg" in page.read_text()


def test_the_command_writes_a_model_a_recipe_and_a_page(tmp_path, monkeypatch, capsys):
    for name in ("digits.tflite", "digits.calib.npz"):
        shutil.copy(MODELS / name, tmp_path)
    monkeypatch.chdir(tmp_path)
    common = ["digits.tflite", "--calibration", "digits.calib.npz", "--samples", "24"]
    assert main(["auto", *common, "--max-size", "1kB"]) != 0
    assert "cannot be met" in capsys.readouterr().err and len(list(tmp_path.iterdir())) == 2
    assert main(["auto", *common, "--max-size", "26kB", "--json", "--html", "page.html"]) == 0
    report = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    written = (tmp_path / report["output"]).read_bytes()
    assert len(written) == report["output_bytes"] <= 26_000 and len(report["trials"]) > 3
    assert "<svg" in (tmp_path / "page.html").read_text()
    assert main(["quantize", *common, "--recipe", report["recipe_file"], "-o", "again.tflite"]) == 0
    assert (tmp_path / "again.tflite").read_bytes() == written


@pytest.mark.parametrize("step", ["to_html", "_write"])
def test_the_command_writes_all_of_its_files_or_none(step, tmp_path, monkeypatch, capsys):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    g = Graph()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.tflite").write_bytes(
        g.outputs(g.dense(g.input([1, 64]), g.weights(64, 64))).bytes()
    )
    np.save("x.npy", g.weights(8, 1, 64))
    monkeypatch.setattr(Result, step, fail)
    assert (
        main(["auto", "m.tflite", "--calibration", "x.npy", "--min-sqnr", "20", "--html", "p"]) == 1
    )
    assert "No space left" in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.tflite", "x.npy"]


def test_trials_that_overflow_end_neither_the_search_nor_its_report():
    g = Graph()
    x = g.dense(g.input([1, 64]), g.weights(64, 64) * 1e20)
    x = g.op("MUL", [x, np.float32([1e-20])], options=fb.MulOptionsT())
    model = g.outputs(g.dense(x, 3 * g.weights(10, 64))).bytes()
    result = Quantizer(model).auto(8 * g.weights(16, 1, 64), min_sqnr=25)
    assert json.loads(json.dumps(result.to_json(), allow_nan=False))["grade"] == "good"
    broken = replace(result.score.outputs[0], kl=np.inf)
    trial = replace(result.trials[0], score=replace(result.score, outputs=(broken,)))
    assert replace(result._trials, all=(trial,)).to_json()["trials"][0]["kl"] is None


@pytest.mark.parametrize("name", ["int4", "int8"])
def test_the_best_recipes_are_among_the_candidates(name):
    named = Quantizer(DIGITS).quantize(name, calibration=SAMPLES)
    found = searched(max_size=named.size)
    assert name in [trial.label for trial in found.trials]
    assert quality(DIGITS, found.to_bytes(), UNSEEN) > quality(DIGITS, named.to_bytes(), UNSEEN) - 1


@pytest.mark.parametrize("is_large", [False, True])
def test_a_transformer_is_searched_with_rotation_on_integer_kernels(is_large, monkeypatch):
    monkeypatch.setattr(search, "LARGE_MACS", 0 if is_large else 10**10)
    model, ids = language_model(), np.random.default_rng(0).integers(0, 256, (64, 1, TOKENS))
    quantizer = Quantizer(model)
    low, high = (quantizer.quantize(name, calibration=ids[:48]) for name in ("int4", "int8"))
    result = quantizer.auto(ids[:48], max_size=(low.size + high.size) // 2)
    forms = [d.form for d in result.plan.decisions if d.form and not d.form.is_float16]
    assert any("HADAMARD" in form.algorithm and form.bits == 8 for form in forms)
    assert all(form.mode == "dynamic" for form in forms) and result.size > 1.1 * low.size
    assert result.compare(ids[48:]).score.kl < 0.6 * low.compare(ids[48:]).score.kl
    assert quantizer.quantize(result.recipe, calibration=ids[:48]).to_bytes() == result.to_bytes()
    assert ("int8" in [trial.label for trial in result.trials]) != is_large


def test_a_limit_on_time_rules_slow_models_out(monkeypatch):
    def timing(source, quantized, *_):
        is_static = any(op.kind == "QUANTIZE" for op in quantized.ops())
        return Timing(0.5 if is_static else 1, 1)

    monkeypatch.setattr(search, "timing", timing)
    assert Quantizer(DIGITS).auto(SAMPLES, max_latency=0.6).plan.is_static
    assert not Quantizer(DIGITS).auto(SAMPLES, max_latency=1.1).plan.is_static
    with pytest.raises(AccuracyError, match=r"the quickest model has .* 0\.50 of float's time"):
        Quantizer(DIGITS).auto(SAMPLES, max_latency=0.1)
    with pytest.raises(QuantizerError, match="max_latency is for CPUs"):
        Quantizer(DIGITS, "micro").auto(SAMPLES, max_latency=0.5)


def test_a_limit_on_the_arena_holds_for_the_export(tmp_path):
    def arena(result, name):
        return export(result.to_bytes(), tmp_path / name).arena_bytes

    roomy = arena(Quantizer(DIGITS, "micro").auto(SAMPLES, max_size="1MB"), "roomy")
    result = Quantizer(DIGITS, "micro").auto(SAMPLES, max_arena=roomy - 1000)
    assert arena(result, "tight") <= roomy - 1000 and "Arena: " in result.summary()
    with pytest.raises(QuantizerError, match="max_arena is for TFLite Micro"):
        Quantizer(DIGITS).auto(SAMPLES, max_arena="64kB")


def test_a_floor_on_accuracy_takes_labels():
    result = Quantizer(DIGITS).auto(MODELS / "digits.calib.npz", min_accuracy=0.95)
    assert result.compare(MODELS / "digits.eval.npz").score.accuracy > 0.93 and result.size < 30_000
    with pytest.raises(QuantizerError, match=r"--min-accuracy .* needs `labels`"):
        Quantizer(DIGITS).auto(SAMPLES, min_accuracy=0.95)


def test_a_budget_needs_no_samples(tmp_path, capsys):
    output = tmp_path / "small.tflite"
    assert (
        main(["auto", str(MODELS / "digits.tflite"), "--max-size", "28kB", "-o", str(output)]) == 0
    )
    assert "made-up samples" in capsys.readouterr().out and output.stat().st_size <= 28_000
    assert quality(DIGITS, output.read_bytes(), UNSEEN) > 18
    with pytest.raises(DataError, match="a quality floor needs sample inputs"):
        Quantizer(DIGITS).auto(min_sqnr=20)
