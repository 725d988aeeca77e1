"""Runs without samples: what is made up, the fit on it, and the check."""

import sys

import numpy as np
import pytest
from accuracy_helpers import normal, score
from builder import RELU, Graph, fb
from containers import DECODER, EMBEDDER
from runtimes import MODELS, run
from signal_helpers import add, mul, sub
from test_check import cancelling
from test_targets import description
from transformer_models import (
    TOKENS,
    VOCABULARY,
    chat_container,
    counting_decoder,
    counting_embedder,
    counting_model,
    floats,
    language_model,
)

from tflite_quantizer import AccuracyError, DataError, Quantizer, QuantizerWarning, unsampled
from tflite_quantizer.cli import main
from tflite_quantizer.made_up import samples, writing
from tflite_quantizer.source import open_input, open_source
from tflite_quantizer.utils.modelfile.writer import lay_out

DIGITS = MODELS / "digits.tflite"
JINJA = "start user {{ messages[0].content }} end {% if add_generation_prompt %}model{% endif %}"


@pytest.fixture(autouse=True)
def short_texts(monkeypatch):
    monkeypatch.setattr(samples, "TEXT_TOKENS", 20 * TOKENS)
    monkeypatch.setattr(samples, "MAX_STEPS", 128)


def made_up(content, to_fit=False):
    given = open_input(content)
    model = given.sections[0].source.model
    return samples.make_up(model, given, (lambda: model) if to_fit else None)


def values(found, name, signature=None):
    calls = (call for call in found.calls if signature in (None, call.entry.key))
    return np.array([c.load()[[n for n, _ in c.entry.inputs].index(name)] for c in calls])


def image_model(mean, deviation, planar=False, metadata=None):
    """Its first layer has the normalization folded in."""
    g = Graph()
    x = g.input([1, 3, 16, 16] if planar else [1, 16, 16, 3])
    x = g.op("TRANSPOSE", [x, [0, 2, 3, 1]], [1, 16, 16, 3]) if planar else x
    weights = (g.weights(16, 3, 3, 3) + np.float32(0.1)) / deviation
    g.outputs(g.conv(x, weights, -mean * weights.sum(axis=(1, 2, 3)), activation=RELU))
    if metadata:
        g.metadata("TFLITE_METADATA", metadata)
    return g.bytes()


@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize(
    ("mean", "deviation", "lowest", "highest"),
    [
        (115, 60, (0, 40), (200, 255)),
        (0.45, 0.25, (0, 0.2), (0.8, 1)),
        (0, 1, (-2, -0.7), (0.7, 2.5)),
    ],
)
def test_pictures_have_the_range_that_the_first_layer_shows(
    mean, deviation, lowest, highest, planar
):
    pictures = values(made_up(image_model(mean, deviation, planar)), "x")
    assert lowest[0] <= pictures.min() <= lowest[1] and highest[0] <= pictures.max() <= highest[1]
    steps = np.diff(pictures, axis=3 if planar else 2)
    assert steps.std() < 0.8 * pictures.std()  # In noise, neighbours differ by 1.4 deviations.


def test_or_the_range_that_the_metadata_gives():
    pictures = values(made_up(image_model(0, 1, metadata=description(5, 7))), "x")
    assert 5 <= pictures.min() < 5.5 and 6.5 < pictures.max() <= 7


def test_pictures_of_any_size_are_larger_than_the_stored_pixel():
    g = Graph()
    x = g.input([1, 1, 1, 3], shapeSignature=[-1, -1, -1, 3])
    model = g.outputs(g.conv(x, g.weights(64, 3, 3, 3))).bytes()
    assert values(made_up(model), "x").shape[1:] == (1, 64, 64, 3)
    assert Quantizer(model).quantize("int4").plan.check.quality_db > 15


def test_raw_features_get_the_sizes_that_the_model_undoes():
    g, means, sizes = Graph(), floats([1e5, 20, 0.003]), floats([500, 5, 0.001])
    model = g.outputs(g.dense(sub(g, g.input([1, 3]), means), g.weights(16, 3) / sizes)).bytes()
    features = values(made_up(model), "x")[:, 0]
    assert (abs(features.mean(axis=0) - means) < sizes).all()
    assert (abs(np.log10(features.std(axis=0) / sizes)) < 0.5).all()


def test_waveforms_masks_and_ids_get_what_they_take():
    g = Graph()
    wave = g.reshape(g.input([1, 4096], "wave"), [1, 1, 4096, 1])
    words = g.op("GATHER", [g.weights(100, 8), g.input([6], "ids", "int32")], [6, 8])
    kinds = g.op("GATHER", [g.weights(2, 8), g.input([6], "types", "int32")], [6, 8])
    keep = g.reshape(g.op("CAST", [g.input([6], "keep", "int32")]), [6, 1])
    g.outputs(g.conv(wave, g.weights(4, 1, 9, 1)), mul(g, add(g, words, kinds), keep))
    found = made_up(g.bytes())
    assert found.kinds == ("sounds", "words")
    assert 0.5 < abs(values(found, "wave")).max() <= 1 and 50 < values(found, "ids").max() < 100
    assert values(found, "keep").all() and not values(found, "types").any()


def counts_up(texts):
    return np.mean(np.diff(texts.ravel()) % VOCABULARY == 1)


def test_a_language_model_writes_its_own_text():
    assert counts_up(values(made_up(counting_model(), to_fit=True), "ids")) > 0.8
    assert counts_up(values(made_up(counting_model()), "ids")) < 0.1  # A check needs no sense.


def test_the_windows_of_a_sequence_do_not_see_each_other():
    model = lay_out(writing.windowed(open_source(language_model()).model, TOKENS)).to_bytes()
    ids = np.arange(TOKENS, dtype=np.int32)[None]
    (before,), (after,) = (run(model, np.where(ids == 2, at, ids)) for at in (2, 99))
    assert np.flatnonzero((before != after).any(axis=-1)).tolist() == [2, 3, 4]


@pytest.mark.parametrize("jinja", [None, JINJA])
def test_a_container_writes_through_its_chat_template(jinja):
    found = made_up(chat_container({DECODER: counting_decoder()}, jinja), to_fit=True)
    chat, plain = values(found, "tokens", "decode").reshape(4, -1)[:2]
    assert chat[:2].tolist() == [200, 201] and chat[26:28].tolist() == [202, 203]
    assert counts_up(chat[1:26]) > 0.8 and counts_up(plain[1:]) > 0.8
    assert values(found, "tokens", "prefill_8")[0].ravel().tolist() == chat[:8].tolist()
    assert (values(found, "mask", "decode")[5] == 0).sum() == 6
    assert values(found, "kv_cache_0", "decode")[5].any(axis=-1).all()


def test_without_its_libraries_the_template_is_left_out(monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.warns(QuantizerWarning, match=r"template was not used.*pip install"):
        result = Quantizer(chat_container({DECODER: counting_decoder()})).quantize("int4")
    assert result.plan.check.agreement > 0.9


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("recipe", [None, "int8", "int4", "dynamic_wi4b32_afp32"])
@pytest.mark.parametrize("has_table", [True, False])
def test_a_container_needs_nothing_but_a_recipe(has_table, recipe):
    embedder = {} if has_table else {EMBEDDER: counting_embedder()}
    quantizer = Quantizer(chat_container({DECODER: counting_decoder(has_table)} | embedder))
    result = quantizer.quantize(recipe)
    assert not result.copied and result.sections[DECODER].plan.check.quality_db > 15
    assert ("chat template" in result.summary()) == (recipe in ("int8", "int4"))
    assert quantizer.quantize(result.recipe).to_bytes() == result.to_bytes()


def test_fitting_on_made_up_pictures_helps_on_real_ones():
    def error(recipe):
        result = Quantizer(DIGITS).quantize(recipe)
        return result.compare(MODELS / "digits.eval.npz", layer_samples=0).score.kl

    assert error("dynamic_wi4_afp32_gptq") < 0.7 * error("dynamic_wi4_afp32")


@pytest.mark.parametrize("recipe", ["static_wi8_ai8", "static_wi4_ai8_gptq"])
def test_made_up_samples_set_no_ranges(recipe):
    with pytest.raises(DataError, match="a static recipe needs sample inputs"):
        Quantizer(DIGITS).quantize(recipe)


@pytest.mark.parametrize("recipe", [None, "dynamic_wi4_afp32"])
def test_the_check_changes_no_byte_of_a_good_model(recipe):
    checked, unchecked = (Quantizer(DIGITS).quantize(recipe, check=on) for on in (True, False))
    assert (
        "made-up samples of pictures" in checked.summary() and checked.to_json()["check"]["made_up"]
    )
    assert unchecked.plan.check is None and checked.to_bytes() == unchecked.to_bytes()


def test_a_large_model_is_checked_only_below_8_bits(monkeypatch):
    monkeypatch.setattr(unsampled, "QUICK_BYTES", 0)
    assert "Not checked: at this size" in Quantizer(DIGITS).quantize().summary()
    assert Quantizer(DIGITS).quantize("dynamic_wi4_afp32").plan.check


def test_a_ruined_model_is_not_written_and_another_recipe_is_named(tmp_path, capsys):
    command = ["quantize", str(DIGITS), "--recipe", "dynamic_wi2c_afp32", "-o", str(tmp_path / "m")]
    assert main(command) == 1 and not list(tmp_path.iterdir())
    assert "--recipe int4" in capsys.readouterr().err
    assert main([*command, "--no-check"]) == 0
    assert main([*command, "--exact", "--overwrite"]) == 0 and "ruined" in capsys.readouterr().err


def test_at_8_bits_the_layer_at_fault_is_mended():
    model = cancelling(healthy=2)
    assert score(model, Quantizer(model).quantize(check=False), normal(1, 64)) < 4
    with pytest.warns(QuantizerWarning, match="1 layer got more bits"):
        assert score(model, Quantizer(model).quantize(), normal(1, 64)) > 20


def test_nan_is_never_written():
    """Equal layers cancel in float. Rounded apart, they leave a root of a negative number."""
    g = Graph()
    x, a, b = g.input([8, 64]), g.weights(64, 64), g.weights(64, 64)
    rest = sub(g, add(g, g.dense(x, a), g.dense(x, b)), g.dense(x, a + b))
    model = g.outputs(g.op("SQRT", [add(g, rest, floats([0.01]))])).bytes()
    with pytest.raises(AccuracyError, match="NaN"):
        Quantizer(model).quantize("dynamic_wi4_afp32")


def test_an_output_that_shakes_in_the_float_model_too_is_no_ground():
    g = Graph()
    x = mul(g, g.dense(g.input([1, 64]), g.weights(64, 64)), floats([300]))
    result = Quantizer(g.outputs(g.op("SIN", [x])).bytes()).quantize()
    assert result.plan.check.quality_db < 4 and not result.warnings
    assert "proves nothing" in result.summary() and "int8" in result.summary()


def unrunnable():
    g = Graph()
    return g.outputs(g.op("Unknown", [g.dense(g.input([1, 64]), g.weights(64, 64))])).bytes()


def endless():
    """Counts from its input to a million million, in floats that stop growing long before."""
    g = Graph()
    condition, body = Graph(g), Graph(g)
    limit = condition.op("LESS", [condition.input([1]), floats([1e12])], dtype="bool")
    condition.outputs(limit, signature=None)
    body.outputs(add(body, body.input([1]), floats([1])), signature=None)
    counted = g.op("WHILE", [g.input([1], "start")], options=fb.WhileOptionsT(1, 2))
    return g.outputs(counted, g.dense(g.input([1, 64]), g.weights(64, 64))).bytes()


@pytest.mark.parametrize("model", [unrunnable, *[endless] * (sys.platform != "win32")])
def test_a_model_that_cannot_run_on_them_is_written_unchecked(model):
    assert "Not checked" in Quantizer(model()).quantize().summary()


def test_without_a_fit_int8_does_its_best_and_int4_asks_for_samples():
    with pytest.warns(QuantizerWarning, match="not fitted"):
        assert "dynamic int8" in Quantizer(unrunnable()).quantize("int8").summary()
    with pytest.raises(DataError, match=r"none can be made up.*--calibration"):
        Quantizer(unrunnable()).quantize("int4")


def test_without_the_runtime_the_summary_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert", None)
    assert "Not checked: that takes LiteRT" in Quantizer(DIGITS).quantize().summary()
