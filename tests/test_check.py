"""What a run checks, mends and refuses, and which samples it doubts."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from accuracy_helpers import A8
from builder import Graph, fb
from runtimes import MICRO, MODELS, run, sqnr
from test_targets import description

from tflite_quantizer import AccuracyError, DataError, Quantizer, QuantizerError, Rule, compare
from tflite_quantizer.cli import main
from tflite_quantizer.execution import check, outputs

pytestmark = pytest.mark.filterwarnings("ignore::tflite_quantizer.QuantizerWarning")


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


X, FRESH = noise(32, 1, 64), noise(32, 1, 64, seed=1)


def plain(metadata=None):
    g = Graph()
    x = g.dense(g.input([1, 64]), g.weights(64, 64), activation=1)
    if metadata:
        g.metadata("TFLITE_METADATA", metadata)
    return g.outputs(g.dense(x, g.weights(32, 64) / 3, name="y")).bytes()


def cancelling(healthy=0):
    """The output is the small difference of two large products, which int8 weights cannot hold."""
    g = Graph()
    x = g.input([1, 64])
    for _ in range(healthy):
        x = g.dense(x, g.weights(64, 64))
    x = g.op("CONCATENATION", [x, x], [1, 128], fb.ConcatenationOptionsT(1))
    large = 100 * g.weights(16, 64)
    return g.outputs(
        g.dense(x, np.hstack([large + g.weights(16, 64) / 2, -large]), name="y")
    ).bytes()


def fresh_db(model, result, samples=FRESH):
    found = [[run(m, x)[0] for x in samples] for m in (model, result.to_bytes())]
    return sqnr(*(np.array(side) - np.mean(found[0]) for side in found))


@pytest.fixture
def tflq(tmp_path, monkeypatch, capsys):
    """Runs a command on a model. Gives (exit code, what it printed, the files that it wrote)."""
    monkeypatch.chdir(tmp_path)

    def call(command, model, *options, samples=X):
        Path("m.tflite").write_bytes(model)
        np.save("x.npy", samples)
        code = main([command, "m.tflite", "--calibration", "x.npy", "-o", "out", *options])
        written = {path.name for path in Path().iterdir()} - {"m.tflite", "x.npy"}
        return code, capsys.readouterr(), written

    return call


@pytest.mark.parametrize("recipe", ["dynamic_wi8_afp32", "weight_only_wi8_afp32", A8])
def test_every_run_with_samples_is_checked(recipe):
    result = Quantizer(plain()).quantize(recipe, calibration=noise(128, 1, 64))
    assert result.plan.check.sqnr_db == pytest.approx(fresh_db(plain(), result), abs=4)
    assert re.search(r"^Checked: 'y' has .* The outputs are .*close", result.summary(), re.M)


def test_a_run_that_is_not_checked_says_so(tmp_path):
    quantizer = Quantizer(plain())
    quantizer.calibrate(X).save(path := tmp_path / "statistics.npz")
    for result in (
        quantizer.quantize(check=False),
        quantizer.quantize(A8, calibration=X, check=False),
        quantizer.quantize(A8, calibration=path),
    ):
        assert "\nNot checked: " in result.summary() and result.to_json()["check"] is None
    for calibration in (None, path):
        with pytest.raises(DataError, match="quality floor"):
            quantizer.quantize(calibration=calibration, min_sqnr=1)


def test_the_samples_come_from_all_over_the_set(monkeypatch):
    """Only the later samples reach the columns that cancel."""
    monkeypatch.setattr(check, "MACS_TO_SPEND", 1)  # As for a large model.
    g = Graph()
    x = g.input([1, 64])
    x = g.op("CONCATENATION", [x, x], [1, 128], fb.ConcatenationOptionsT(1))
    large = 300 * g.weights(16, 64)
    weights = np.hstack([large + g.weights(16, 64) / 2, -large])
    model = g.outputs(g.dense(x, weights, noise(16))).bytes()
    samples = noise(200, 1, 64) * (np.arange(200) >= 100)[:, None, None]
    for count, is_ruined in ((100, False), (200, True)):
        found = Quantizer(model).quantize(calibration=samples[:count], exact=True).plan.check
        assert (found.samples, found.is_ruined) == (8, is_ruined)


@pytest.mark.parametrize(("count", "held_out"), [(1, 0), (3, 0), (8, 4), (32, 8), (400, 32)])
def test_some_samples_are_held_out(count, held_out):
    found = Quantizer(plain()).quantize(A8, calibration=noise(count, 1, 64)).plan.check
    assert (found.samples, found.held_out) == (min(count, 128), held_out)


def test_the_check_does_not_flatter_weights_that_were_fitted_to_the_samples():
    result = Quantizer(plain()).quantize("dynamic_wi4_afp32", calibration=X, algorithm="GPTQ")
    assert result.plan.check.sqnr_db == pytest.approx(fresh_db(plain(), result), abs=3)
    assert fresh_db(plain(), result, X) > result.plan.check.sqnr_db + 3


@pytest.mark.skipif(not MICRO, reason="needs tflite-micro")
def test_micro_is_checked_on_its_own_runtime(monkeypatch):
    quantize = lambda: Quantizer(plain(), "micro").quantize(A8, calibration=X)  # noqa: E731
    assert re.search("Checked: .*, on TFLite Micro. The outputs are .*close", quantize().summary())
    real = outputs.MicroRunner.run
    monkeypatch.setattr(outputs.MicroRunner, "run", lambda *a: [~y for y in real(*a)])
    with pytest.raises(AccuracyError, match=r"on TFLite Micro\. The outputs are badly damaged"):
        quantize()


def test_without_micro_the_summary_says_so(monkeypatch):
    monkeypatch.setattr(check, "micro_runtime", lambda: None)
    summary = Quantizer(plain(), "micro").quantize(A8, calibration=X).summary()
    assert "Not checked on TFLite Micro: the package tflite-micro is not installed" in summary


def clock():
    """A loop that adds small steps to a float until it passes a limit. In int8 it stands still."""
    g = Graph()
    condition, body = Graph(g), Graph(g)
    time, _ = condition.input([1]), condition.input([1, 64])
    condition.outputs(condition.op("LESS", [time, np.ones(1, "f")], dtype="bool"), signature=None)
    time, x = body.input([1]), body.input([1, 64])
    later = body.op("ADD", [time, np.full(1, 0.001, "f")], options=fb.AddOptionsT())
    body.outputs(later, body.op("NEG", [x]), signature=None)
    results = [g.tensor([1]), g.tensor([1, 64])]
    inputs = [np.zeros(1, "f"), g.dense(g.input([1, 64]), g.weights(64, 64))]
    g.add("WHILE", inputs, results, fb.WhileOptionsT(condition.index, body.index))
    return g.outputs(results[1]).bytes()


def test_a_loop_that_never_ends_meets_a_time_limit(monkeypatch):
    monkeypatch.setattr(outputs, "START_SECONDS", 1)
    monkeypatch.setattr(outputs, "MAX_SLOWDOWN", 0)
    result = Quantizer(clock()).quantize(A8, calibration=X[:2], exact=True)
    assert "does not finish within 1 s" in result.warnings[-1] and result.plan.check.is_ruined
    with pytest.raises(QuantizerError, match="quantized model does not run: it does not finish"):
        result.compare(X[:2])


def test_a_loop_that_ends_is_checked():
    assert Quantizer(clock()).quantize(A8, calibration=X[:2]).plan.check.sqnr_db > 25


@pytest.mark.parametrize("recipe", ["dynamic_wi8_afp32", "weight_only_wi8_afp32", A8])
def test_a_ruined_model_is_refused_unless_exact(recipe):
    with pytest.raises(AccuracyError, match=r"(?s)badly damaged.*FULLY_CONNECTED 'y;'.*--exact"):
        Quantizer(cancelling()).quantize(recipe, calibration=X)
    result = Quantizer(cancelling()).quantize(recipe, calibration=X, exact=True)
    assert "the output is ruined" in result.warnings[-1] and fresh_db(cancelling(), result) < 10
    assert compare(cancelling(), result.to_bytes(), X).to_json()["grade"] == "poor"


@pytest.mark.parametrize("recipe", ["dynamic_wi8_afp32", "weight_only_wi8_afp32"])
def test_one_guilty_layer_among_many_gets_more_bits(recipe):
    result = Quantizer(model := cancelling(8)).quantize(recipe, calibration=X)
    assert any(w.startswith("1 layer got more bits") for w in result.warnings)
    assert fresh_db(model, result) > 20 and result.size < 0.4 * len(model)
    assert Quantizer(model).quantize(result.recipe, calibration=X).to_bytes() == result.to_bytes()


def test_a_layer_that_a_rule_names_is_not_overruled():
    rules = [Rule.dynamic(operation="FULLY_CONNECTED")]
    with pytest.raises(AccuracyError, match="rule to append"):
        Quantizer(cancelling(8)).quantize(rules, calibration=X)


def offset():
    g = Graph()
    x = g.dense(g.input([1, 64]), g.weights(16, 64) / 3)
    bias = np.full(16, 300, np.float32)
    return g.outputs(g.op("ADD", [g.op("TANH", [x]), bias], None, fb.AddOptionsT(), "y")).bytes()


@pytest.mark.parametrize("target", ["micro", "npu"])
def test_an_output_that_int8_cannot_hold_is_wider_by_default(target):
    quantizer = Quantizer(offset(), target)
    assert fresh_db(offset(), quantizer.quantize(A8, calibration=X)) > 20
    with pytest.raises(QuantizerError, match="It works with --output-type") as refusal:
        quantizer.quantize(A8, calibration=X, io="int8")
    io = re.search(r"--io (\w+) for both", str(refusal.value))[1]
    assert fresh_db(offset(), quantizer.quantize(A8, calibration=X, io=io)) > 20


@pytest.mark.parametrize(
    ("gate", "loose", "tight"),
    [("min_sqnr", 5, 60), ("max_kl", 1, 1e-9), ("min_agreement", 0.5, 1), ("min_accuracy", 0.5, 1)],
)
def test_gates(gate, loose, tight):
    quantizer = Quantizer(MODELS / "digits.tflite")
    options = {"recipe": "dynamic_wi4_afp32", "calibration": MODELS / "digits.eval.npz"}
    if gate == "min_agreement":  # Real digits are too clear for any choice to change.
        options["calibration"] = np.random.default_rng(0).random((128, 8, 8, 1), np.float32)
    assert quantizer.quantize(**options, **{gate: loose}).plan.check.missed == ()
    with pytest.raises(AccuracyError, match=f"misses --{gate.replace('_', '-')} {tight:g}"):
        quantizer.quantize(**options, **{gate: tight}, exact=True)


@pytest.mark.parametrize("gate", ["max_kl", "min_accuracy"])
def test_a_gate_without_its_figure_is_not_passed(gate):
    with pytest.raises(QuantizerError, match=f"{gate} in Python. needs"):
        Quantizer(plain()).quantize(calibration=X, **{gate: 0.5})


@pytest.mark.parametrize(
    ("model", "options", "samples", "kind", "words"),
    [
        (plain, ["--min-sqnr", "90"], X, "AccuracyError", "misses --min-sqnr 90"),
        (plain, ["--min-agreement", "98"], X, "QuantizerError", "share from 0 to 1"),
        (plain, ["--recipe", A8], X[[0] * 8], "DataError", "are the same"),
        (cancelling, [], X, "AccuracyError", "badly damaged"),
    ],
)
def test_a_failure_prints_an_error_object(tflq, model, options, samples, kind, words):
    code, out, written = tflq("quantize", model(), "--json", *options, samples=samples)
    error = json.loads(out.out)["error"]
    assert (code, error["type"], written) == (1, kind, set()) and words in error["message"]


def test_the_command_writes_a_ruined_model_on_request(tflq):
    code, out, written = tflq("quantize", cancelling(), "--json", "--exact")
    report = json.loads(out.out, parse_constant=pytest.fail)
    assert (code, written, report["check"]["grade"]) == (0, {"out"}, "poor")


def test_auto_returns_no_ruined_model():
    quantizer = Quantizer(model := cancelling())
    with pytest.raises(AccuracyError, match="every model that meets the goal is ruined"):
        quantizer.auto(X, max_size=quantizer.quantize(check=False).size)
    assert fresh_db(model, quantizer.auto(X, min_sqnr=-20)) > 10


def changed(at, gain):
    samples = X.copy()
    samples[at] *= gain
    return samples


DOUBTED = {
    "alike": (X[[3] * 16], "all 16 samples for 'x' are the same"),
    "zeros": (0 * X, "all 32 samples for 'x' are the same"),
    "stray": (changed(21, 255), "'x', sample 21 is 2.. times as large"),
    "spike": (changed((5, 0, 9), 1e6), "'x', sample 5 is"),
    "two strays": (changed([4, 21], 255), "'x', samples 4, 21 are"),
}
TRUSTED = {
    "one sample": X[:1],
    "two that alternate": X[[0, 1] * 8],
    "one that is louder": changed(21, 6),
    "some silence": changed(np.s_[::3], 0),
    "mostly quiet": changed(np.s_[8:], 0.02),
    "loudness of all levels": X * np.geomspace(0.001, 1, 32, dtype="f")[:, None, None],
}


@pytest.mark.parametrize(("samples", "words"), DOUBTED.values(), ids=DOUBTED)
def test_doubtful_samples(samples, words):
    quantizer = Quantizer(plain())
    with pytest.raises(DataError, match=f"{words}.*--exact"):
        quantizer.quantize(A8, calibration=samples)
    with pytest.raises(DataError, match=words):
        quantizer.auto(samples, min_sqnr=20)
    for options in ({"recipe": A8, "exact": True}, {}):  # Without data, they only check.
        assert re.search(
            words, " ".join(quantizer.quantize(calibration=samples, **options).warnings)
        )


@pytest.mark.parametrize(("samples", "words"), DOUBTED.values(), ids=DOUBTED)
def test_doubtful_samples_do_not_pass_as_statistics(samples, words, tflq):
    quantizer = Quantizer(plain())
    with pytest.raises(DataError, match=words):
        quantizer.quantize(A8, calibration=quantizer.calibrate(samples))
    assert re.search(f"warning: .*{words}", tflq("calibrate", plain(), samples=samples)[1].err)


@pytest.mark.parametrize("samples", TRUSTED.values(), ids=TRUSTED)
def test_samples_that_are_only_unusual(samples):
    assert Quantizer(plain()).quantize(A8, calibration=samples).warnings == []


def stateful():
    g = Graph()
    x, state = (g.dense(g.input([1, 64], name), g.weights(64, 64)) for name in ("x", "state"))
    return g.outputs(g.op("ADD", [x, state], options=fb.AddOptionsT())).bytes()


def test_a_state_of_zeros_sets_no_scale():
    quantizer, samples = Quantizer(stateful()), {"x": X, "state": np.zeros_like(X)}
    with pytest.raises(DataError, match="'state' is 0 throughout"):
        quantizer.quantize(A8, calibration=samples)
    assert quantizer.quantize(calibration=samples).warnings == []
    samples["state"][1:] = FRESH[1:]  # As in a real run, which starts from zeros.
    assert quantizer.quantize(A8, calibration=samples).warnings == []


def test_auto_does_not_stop_at_a_state_of_zeros():
    result = Quantizer(stateful()).auto({"x": X, "state": 0 * X}, min_sqnr=20)
    inputs = [FRESH[0], FRESH[1]]
    assert sqnr(run(stateful(), inputs), run(result.to_bytes(), inputs)) > 15


@pytest.mark.parametrize(
    ("declared", "given", "is_wrong"),
    [
        ((0, 1), (0, 255), True),
        ((0, 255), (0, 1), True),
        ((0, 1), (-1, 1), True),
        ((0, 255), (30, 90), False),
        ((-1, 1), (-1.1, 1.1), False),
    ],
)
def test_samples_against_the_metadata(declared, given, is_wrong):
    quantizer = Quantizer(plain(description(*declared)))
    samples = np.random.default_rng(0).uniform(*given, X.shape).astype(np.float32)
    if is_wrong:
        with pytest.raises(DataError, match="'x' run from .* says {} to {};".format(*declared)):
            quantizer.quantize(A8, calibration=samples)
    else:
        assert quantizer.quantize(A8, calibration=samples).warnings == []


def test_the_range_of_each_input_is_shown():
    ramp = np.linspace(0, 1, X.size, dtype=np.float32).reshape(X.shape)
    result = Quantizer(stateful()).quantize(calibration={"x": ramp, "state": 2 - 5 * ramp})
    assert "Inputs in the samples: 'x' 0 to 1, 'state' -3 to 2" in result.summary()
    ranges = [{"name": "x", "min": 0, "max": 1}, {"name": "state", "min": -3, "max": 2}]
    assert [{k: seen[k] for k in ranges[0]} for seen in result.to_json()["inputs"]] == ranges
