"""`compare`: the figures of outputs, the ranking of layers, and the command."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from builder import Graph, fb, serialize
from runtimes import MODELS, run, undelegated, unpack

from tflite_quantizer import ModelError, Quantizer, Rule, compare, load_recipe
from tflite_quantizer.cli import main
from tflite_quantizer.comparison.layer_error import Tally
from tflite_quantizer.comparison.random_inputs import random_calls
from tflite_quantizer.data.reading import Reading
from tflite_quantizer.data.samples import read_samples
from tflite_quantizer.execution import sweep
from tflite_quantizer.execution.evaluator import Evaluator
from tflite_quantizer.execution.metrics import OutputMeter
from tflite_quantizer.execution.roles import Role
from tflite_quantizer.ops.macs import macs
from tflite_quantizer.recipe.matching import scope
from tflite_quantizer.recipe.scopes import Scopes
from tflite_quantizer.source import open_source
from tflite_quantizer.utils.decibels import MAX_DB

DIGITS, DECODER = MODELS / "digits.tflite", MODELS / "decoder.tflite"
CALIBRATION, EVALUATION = MODELS / "digits.calib.npz", MODELS / "digits.eval.npz"
DYNAMIC, STATIC = load_recipe("dynamic_wi8_afp32"), load_recipe("static_wi8_ai8")

pytestmark = pytest.mark.filterwarnings("ignore::tflite_quantizer.QuantizerWarning")


def noise(*shape, seed=1):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


DATA = noise(8, 16, 64)


def chain(names="abcd", gains=None, edit=lambda name, weights, bias: (weights, bias)):
    """Dense layers. `gains` scales the output channels of one, and the next undoes that."""
    g = Graph()
    x, undo = g.input([16, 64]), 1
    for name in names:
        gain = np.ones(64, np.float32) * (gains or {}).get(name, 1)
        weights = g.weights(64, 64) * gain[:, None] / undo
        x, undo = g.dense(x, *edit(name, weights, np.zeros(64, np.float32)), name=name), gain
    return g.outputs(x).bytes()


def one_channel(gain):
    return np.where(np.arange(64) == 5, gain, 1).astype(np.float32)


def figures(expected, actual, labels=None, scores=None, **options):
    meter = OutputMeter("out", Role("scores", scores) if scores else Role(), **options)
    for at, pair in enumerate(zip(expected, actual, strict=True)):
        meter.add(*pair, None if labels is None else labels[at])
    return meter.figures()


def softmax(values):
    powers = np.exp(values.astype(np.float64))
    return powers / powers.sum(-1, keepdims=True)


def test_streamed_figures_are_those_of_the_whole():
    want = noise(5, 90, 1000)
    got = want + 0.1 * noise(5, 90, 1000, seed=2)
    found = figures(want, got, want.argmax(-1), "logits", metric=lambda a, b: np.abs(a - b).max())
    p, q, agreement = softmax(want), softmax(got), np.mean(want.argmax(-1) == got.argmax(-1))
    assert found.sqnr_db == pytest.approx(
        10 * np.log10((want**2).sum() / ((got - want) ** 2).sum())
    )
    assert found.mse == pytest.approx(np.mean((got - want) ** 2))
    assert found.cosine == pytest.approx(0.995, abs=1e-3)
    assert found.median_relative_difference == pytest.approx(0.1, rel=0.04)
    assert found.kl == pytest.approx((p * np.log(p / q)).sum(-1).mean())
    assert (found.agreement, found.accuracy, found.float_accuracy) == (agreement, agreement, 1)
    assert found.metric == pytest.approx(np.abs(got - want).max((1, 2)).mean())


def test_kl_is_for_logits_and_probabilities_only():
    want, got = noise(4, 1, 10), noise(4, 1, 10, seed=2)
    assert figures(want, got).kl is None
    kl = figures(want, got, scores="logits").kl
    assert figures(want, got, has_logits=True).kl == kl
    assert figures(softmax(want), softmax(got), scores="distribution").kl == pytest.approx(kl)


def test_masked_classes_are_no_error_and_nan_is_the_worst():
    want = noise(2, 1, 10)
    want[..., 3] = -np.inf
    same = figures(want, want, scores="logits")
    assert (same.sqnr_db, same.kl) == (MAX_DB, 0)
    assert figures(want, want * np.nan).sqnr_db == -MAX_DB
    assert figures(want, want[..., :4]).sqnr_db == -MAX_DB


@pytest.mark.parametrize("io", ["float32", "int8", "uint8"])
def test_outputs_agree_with_a_plain_run(io):
    result = Quantizer(DIGITS).quantize(STATIC, calibration=CALIBRATION, io=io)
    found, data = result.compare(EVALUATION, samples=20), np.load(EVALUATION)
    want, got = (
        np.array([run(model, {"image": image})["logits"] for image in data["image"][:20]])
        for model in (DIGITS.read_bytes(), result.to_bytes())
    )
    sqnr = 10 * np.log10((want**2).sum() / ((got - want) ** 2).sum())
    assert found.sqnr_db == pytest.approx(sqnr, abs=0.01)
    assert found.score.accuracy == np.mean(got.argmax(-1).ravel() == data["labels"][:20].ravel())
    assert (found.samples, found.layer_samples, found.after.bytes) == (20, 8, result.size)
    assert found.after.mac_shares == {"static": 1, "dynamic": 0, "float": 0}


def test_one_reference_scores_many_models():
    source = open_source(DIGITS)
    evaluator = Evaluator(source.model, read_samples(EVALUATION, source.model, Reading(8)))
    int8, int4 = (Quantizer(source).quantize([Rule.dynamic(n)]).to_bytes() for n in (8, 4))
    scores = [evaluator.scores(open_source(m).model)[0].sqnr_db for m in (source, int8, int4)]
    assert scores[0] == MAX_DB > scores[1] > scores[2] + 10


@pytest.mark.parametrize("stage_bytes", [1, sweep.STAGE_BYTES])
@pytest.mark.parametrize("name", "abcd")
def test_the_damaged_layer_ranks_first_and_later_ones_only_inherit(name, stage_bytes, monkeypatch):
    monkeypatch.setattr(sweep, "STAGE_BYTES", stage_bytes)
    result = Quantizer(chain()).quantize([*DYNAMIC, Rule.dynamic(2, regex=name)], check=False)
    first, *others = result.compare(DATA).layers
    assert (first.scope, first.position, first.cause) == (
        f"{name};",
        "abcd".index(name),
        "few bits",
    )
    for layer in others:
        assert layer.own_sqnr_db > 35
        assert (layer.accumulated_sqnr_db < 10) == (layer.position > first.position)


def test_damage_to_float_weights_is_found():
    damaged = chain(edit=lambda name, weights, bias: (weights * (1 + (name == "b")), bias))
    first, *others = compare(chain(), damaged, DATA).layers
    assert first.scope == "b;"
    assert {layer.own_sqnr_db for layer in others} == {MAX_DB}


def concatenation():
    g = Graph()
    x = g.input([16, 64])
    parts = [g.dense(x, g.weights(64, 64) * n, name=name) for name, n in (("b", 1), ("big", 60))]
    joined = g.op("CONCATENATION", parts, [32, 64], fb.ConcatenationOptionsT(0))
    return g.outputs(joined).bytes()


def outlier_input():
    return chain(
        edit=lambda n, w, b: (
            w * (one_channel(0) if n == "b" else 1),
            b + (n == "a") * 90 * (1 - one_channel(0)),
        )
    )


def summing():
    """With a single large value in each row, `b` stays far smaller than on DATA."""
    g = Graph()
    x = g.dense(g.input([16, 64]), np.eye(64, dtype=np.float32), name="a")
    x = g.dense(x, np.sign(g.weights(64, 64)), name="b")
    return g.outputs(g.dense(x, g.weights(8, 64), name="c")).bytes()


ONE_HOT = np.concatenate([np.eye(64), -np.eye(64)]).reshape(8, 16, 64) * np.abs(DATA).max()
CAUSES = {
    "few bits": (chain, [*STATIC, Rule.static(4, regex="b")], DATA),
    "one scale": (
        lambda: chain(gains={"b": one_channel(50)}),
        [Rule.weight_only(8, "TENSORWISE", regex="b")],
        None,
    ),
    "outlier channel": (lambda: chain(gains={"b": one_channel(80)}), STATIC, DATA),
    "outlier channel of the input": (outlier_input, DYNAMIC, None),
    "shared range": (concatenation, STATIC, DATA),
    "clipping": (lambda: chain("bc"), STATIC, DATA / 4),
    "clipping of the output": (summing, STATIC, ONE_HOT),
    "wide range": (lambda: chain("b"), STATIC, DATA * 20),
    "weight rounding": (lambda: chain("b"), DYNAMIC, None),
}


@pytest.mark.parametrize("cause", CAUSES)
def test_the_cause_is_named_and_the_printed_rule_mends_the_layer(cause):
    build, recipe, calibration = CAUSES[cause]
    quantizer = Quantizer(build())
    found = quantizer.quantize(recipe, calibration=calibration, exact=True).compare(DATA)
    first = found.layers[0]
    assert first.scope == "b;"
    assert cause.startswith(first.cause)
    printed = json.loads(re.search(r"^ +(\{.*)$", found.summary(), re.MULTILINE)[1])
    mended = quantizer.quantize([*recipe, printed], calibration=calibration, exact=True).compare(
        DATA
    )
    (layer,) = (layer for layer in mended.layers if layer.scope == "b;")
    assert layer.own_sqnr_db > first.own_sqnr_db + 10


@pytest.mark.parametrize("where", [np.s_[0], np.s_[:, 5]])
def test_one_huge_token_or_channel_does_not_hide_the_loss_of_the_rest(where):
    want, got, tally = noise(32, 64), np.zeros((32, 64), np.float32), Tally(plain=False)
    want[where] = got[where] = 3000
    tally.add(want, got)
    assert tally.sqnr_db() < 3


@pytest.mark.parametrize("minus_infinity", [-np.inf, -1e9, -1e4])
def test_masks_and_saturating_readers_are_no_error(minus_infinity):
    g = Graph()
    x = g.dense(g.input([16, 64]), g.weights(16, 64))
    x = g.op("ADD", [x, np.triu(np.full((16, 16), minus_infinity, np.float32), 1)])
    x = g.op("SOFTMAX", [x], options=fb.SoftmaxOptionsT(1.0))
    x = g.op("RELU", [g.dense(x, g.weights(64, 16))])
    found = Quantizer(g.outputs(x).bytes()).quantize(STATIC, calibration=DATA).compare(DATA)
    assert all(layer.own_sqnr_db > 25 for layer in found.layers)
    assert all(20 < layer.accumulated_sqnr_db < 60 for layer in found.layers)


def test_a_reader_that_negates_does_not_hide_the_error_of_a_layer():
    g = Graph()
    x = g.dense(g.input([16, 64]), g.weights(64, 64), np.full(64, -9, np.float32), name="lossy")
    model = g.outputs(g.op("RELU", [g.op("NEG", [x])])).bytes()
    first = Quantizer(model).quantize([Rule.dynamic(4)]).compare(DATA).layers[0]
    assert (first.scope, first.cause) == ("lossy;", "few bits") and first.own_sqnr_db < 45


@pytest.mark.parametrize("rename", [lambda at: b"", lambda at: b"same", lambda at: b"t%d" % at])
def test_names_may_be_missing_repeated_or_changed(rename):
    def renamed(model):
        model = unpack(model)
        for at, tensor in enumerate(model.subgraphs[0].tensors):
            tensor.name = rename(at)
        model.signatureDefs = []
        return serialize(model)

    quantized = (
        Quantizer(chain()).quantize([*DYNAMIC, Rule.dynamic(2, regex="c")], check=False).to_bytes()
    )
    for source in (chain(), renamed(chain())):
        layers = compare(source, renamed(quantized), DATA).layers
        assert (len(layers), layers[0].position) == (4, 2)


@pytest.mark.parametrize(("suffix", "count"), [("/rescaled", 4), ("?", 2)])
def test_rescaled_channels_are_fitted_or_left_unmatched(suffix, count):
    gains = np.exp2(np.random.default_rng(0).integers(-3, 4, (2, 64)) / 4).astype(np.float32)
    names = ["a", f"b{suffix}", f"c{suffix}", "d"]
    shift = np.full(64, 0.5, np.float32)

    def shifted(name, weights, bias):
        return weights, {names[1]: shift, names[2]: -weights @ shift}.get(name, bias)

    rewritten = chain(names, dict(zip(names[1:3], gains, strict=True)), shifted)
    quantized = Quantizer(rewritten).quantize([*DYNAMIC, Rule.dynamic(4, regex="^c")]).to_bytes()
    first, *others = compare(chain(), quantized, DATA).layers
    assert len(others) + 1 == count
    assert 2 in first.positions
    assert 12 < first.own_sqnr_db < 25 < min(layer.own_sqnr_db for layer in others)


def test_the_quantizers_own_rescaling_leaves_the_layers_apart():
    result = Quantizer(chain(gains={"b": one_channel(80)})).quantize(STATIC, calibration=DATA)
    layers = result.compare(DATA).layers
    assert any(layer.quantized_tensor == "b/rescaled" for layer in layers)
    assert [25 < layer.own_sqnr_db < 60 for layer in layers] == [True] * 4


def test_ops_may_run_in_another_order(monkeypatch):
    monkeypatch.setattr(sweep, "STAGE_BYTES", 1)
    model = unpack(Quantizer(concatenation()).quantize().to_bytes())
    ops = model.subgraphs[0].operators
    ops[:2] = ops[1::-1]
    layers = compare(concatenation(), serialize(model), DATA).layers
    assert [35 < layer.own_sqnr_db < 60 for layer in layers] == [True, True, False]


def test_layers_inside_a_called_subgraph_are_ranked():
    g = Graph()
    inner = Graph(g)
    y = inner.dense(inner.input([16, 64]), inner.weights(64, 64), name="inner")
    inner.outputs(y, signature=None)
    options = fb.StableHLOCompositeOptionsT("test.block", inner.index, [0, 0, 1])
    x = g.op("STABLEHLO_COMPOSITE", [g.dense(g.input([16, 64]), g.weights(64, 64))], None, options)
    recipe = [*DYNAMIC, Rule.dynamic(4, regex="inner")]
    first = Quantizer(g.outputs(x).bytes()).quantize(recipe).compare(DATA).layers[0]
    assert (first.subgraph, first.scope) == (1, "inner;")


def test_random_inputs_are_announced_and_tokens_span_their_table():
    found = Quantizer(DECODER).quantize().compare()
    assert found.random_inputs
    assert "The inputs were random" in found.summary()
    model = open_source(DECODER).model
    ids = np.array([call.load()[0] for call in random_calls(model, model, 200)])
    assert (ids.min(), ids.max()) == (0, 127)


def test_ops_off_xnnpack_are_listed():
    result = Quantizer(DECODER).quantize("dynamic_wi4b32_afp32")
    listed = [op.kind for op in result.compare(layer_samples=0).after.speed.builtin_ops]
    assert listed == undelegated(result.to_bytes()) != []


def test_a_litert_that_does_not_list_its_ops_still_compares(monkeypatch):
    monkeypatch.delattr(Interpreter, "_get_ops_details")
    found = Quantizer(chain()).quantize().compare(DATA)
    assert found.sqnr_db > 30 and found.to_json()["quantized"]["builtin_ops"] is None
    assert "unknown" in found.summary() and "Ops off XNNPACK: unknown" in found.to_html()


def test_macs_follow_from_shapes():
    model = open_source(chain()).model
    assert [macs(op) for op in model.ops()] == [16 * 64 * 64] * 4
    g = Graph()
    x = g.conv(g.input([1, 8, 8, 3]), g.weights(5, 3, 3, 3), stride=2)
    x = g.conv(x, g.weights(1, 3, 3, 5), depthwise=True)
    x = g.op("BATCH_MATMUL", [x, x], [1, 4, 4, 4], fb.BatchMatMulOptionsT(adjY=True))
    model = open_source(g.outputs(g.op("RELU", [x])).bytes()).model
    assert [macs(op) for op in model.ops()] == [16 * 5 * 27, 16 * 5 * 9, 64 * 5, 0]


def test_each_regex_finds_one_scope_however_long():
    stem = "block(1).*/" * 150
    model = open_source(chain([f"{stem}a", f"{stem}b", f"x{stem}b", "b"])).model
    for op in model.ops():
        regex = Scopes(model).regex([op])
        assert [other for other in model.ops() if re.search(regex, scope(other))] == [op]
    assert len(Scopes(model).regex([next(model.ops())])) < 100


def test_another_interface_is_refused():
    with pytest.raises(ModelError, match="compare a model with one that was made from it"):
        compare(DIGITS, DECODER)


@pytest.fixture
def tflq(tmp_path, capsys):
    Quantizer(DIGITS).quantize().save(quantized := tmp_path / "int8.tflite")

    def call(*arguments):
        words = ["compare", DIGITS, quantized, "--data", EVALUATION, "--samples", 8, *arguments]
        return main(list(map(str, words))), *capsys.readouterr()

    return call


@pytest.mark.parametrize(
    ("flag", "met", "missed"),
    [("--min-sqnr", 20, 90), ("--max-kl", 1, 0)],
)
def test_thresholds_fail_a_pipeline_and_still_give_the_figures(tflq, flag, met, missed):
    assert tflq(flag, met)[0] == 0
    code, out, err = tflq(flag, missed, "--json")
    assert (code, 20 < json.loads(out)["sqnr_db"] < 90) == (1, True)
    assert f"misses {flag}" in err and f"misses {flag}" in json.loads(out)["error"]["message"]


def test_the_command_writes_its_files_and_replaces_none(tflq, tmp_path):
    page, nodes = tmp_path / "page.html", tmp_path / "nodes.json"
    assert tflq("--html", page, "--model-explorer", nodes)[0] == 0
    assert "<svg" in page.read_text(encoding="utf-8")
    assert 20 < json.loads(nodes.read_text())["results"]["conv2"]["value"] < 90
    assert "already exists" in tflq("--html", page)[2]
    assert "is an input" in tflq("--html", tmp_path / "int8.tflite", "--overwrite")[2]


def test_importing_the_package_leaves_the_comparison_out():
    code = "import sys, tflite_quantizer; assert not any('comparison' in m for m in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
@pytest.mark.parametrize("options", [[], ["--json"]])
def test_file_names_that_are_not_utf8(options, tmp_path, capsys):
    paths = [tmp_path / f"{name}\udcff" for name in ("float", "quantized", "page", "nodes")]
    paths[0].write_bytes(chain())
    Quantizer(paths[0]).quantize().save(paths[1])
    a, b, page, nodes = map(str, paths)
    assert main(["compare", a, b, "--html", page, "--model-explorer", nodes, *options]) == 0
    assert "very close" in capsys.readouterr().out and "very close" in paths[2].read_text()


@pytest.mark.parametrize("recipe", [DYNAMIC, STATIC], ids=["dynamic", "static"])
def test_a_product_that_feeds_a_logarithm_ranks_first(recipe):
    """Its error is small beside the loud bands, and the quiet ones matter as much after LOG."""
    g = Graph()
    bands = np.kron(np.eye(32), g.rng.uniform(0.5, 1, 4)).astype(np.float32)
    x = g.dense(g.input([16, 128]), bands, name="bands")
    x = g.op("LOG", [g.op("ADD", [x, np.float32([1e-6])], options=fb.AddOptionsT())])
    for _ in range(3):
        x = g.dense(x, g.weights(32, 32))
    model, power = (
        g.outputs(x).bytes(),
        noise(8, 16, 128) ** 2 * np.geomspace(1, 1e-5, 128, dtype="f"),
    )
    found = Quantizer(model).quantize(recipe, calibration=power, exact=True).compare(power)
    assert found.to_json()["grade"] == "poor"
    first = found.layers[: 1 if recipe is DYNAMIC else 2]  # A static ADD rounds them again.
    assert "bands;" in [layer.scope for layer in first]
