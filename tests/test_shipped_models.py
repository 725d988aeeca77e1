"""Models as they are published: in int8, in mixed precision, and in .task bundles."""

import io
import json
import zipfile

import language_models as lm
import numpy as np
import pytest
from builder import Graph, fb
from containers import DECODER, MODEL, sections
from runtimes import MODELS, assert_close, run, sqnr, weight_types

from tflite_quantizer import ModelError, Quantizer, RecipeError, compare, pack
from tflite_quantizer.cli import main

DIGITS = (MODELS / "digits.tflite").read_bytes()


def layers():
    g = Graph()
    x = g.dense(g.input([4, 128]), g.weights(128, 128), name="first")
    return g.outputs(g.dense(x, g.weights(64, 128), name="second")).bytes()


@pytest.mark.parametrize(
    "first", ["dynamic_wi8_afp32", "weight_only_wi8_afp32", "weight_only_wfp16_afp32"]
)
@pytest.mark.parametrize("second", ["int4", "dynamic_wi4b32_afp32", "weight_only_wi4_afp32"])
def test_a_published_model_goes_down_to_4_bits(first, second):
    published = Quantizer(layers()).quantize(first).to_bytes()
    result, direct = (Quantizer(model).quantize(second) for model in (published, layers()))
    assert result.size < 1.03 * direct.size < len(published)
    assert_close(layers(), result.to_bytes(), 12)
    assert all(d.form for d in Quantizer(published).plan(second).decisions)


def test_layers_that_no_rule_names_keep_their_bytes():
    published = Quantizer(layers()).quantize().to_bytes()
    (rule,) = Quantizer(layers()).quantize("dynamic_wi4b32_afp32").recipe
    result = Quantizer(published).quantize([rule | {"regex": "second"}]).to_bytes()
    assert weight_types(result) == ["INT8", "INT4"]
    with pytest.raises(RecipeError, match="quantized already"):
        Quantizer(published).quantize("int8")


def test_an_int8_export_stores_shared_weights_once(tmp_path):
    (text := tmp_path / "text.txt").write_text(lm.text())
    source = lm.container()
    published = Quantizer(source).quantize(exact=True).to_bytes()
    result, direct = (Quantizer(m).quantize("int4", calibration=text) for m in (published, source))
    sizes = [len(sections(r.to_bytes())[MODEL, DECODER]) for r in (result, direct)]
    errors = [
        compare(source, r.to_bytes(), text, layer_samples=0).score.kl for r in (result, direct)
    ]
    assert sizes[0] < 1.03 * sizes[1] and errors[0] < 1.5 * errors[1]


def test_auto_takes_an_int8_model_lower():
    published = Quantizer(layers()).quantize().to_bytes()
    data = np.random.default_rng(0).standard_normal((64, 4, 128))
    assert Quantizer(published).auto(data, min_sqnr=12).size < 0.8 * len(published)


def mixed_precision(is_half=True):
    g, kind = Graph(), "float16" if is_half else "float32"
    x = g.op("CAST", [g.input([4, 128])], dtype=kind)
    for width in (128, 64):
        operands = [x, g.weights(width, 128).astype(kind), g.weights(width).astype(kind)]
        x = g.op("FULLY_CONNECTED", operands, [4, width], fb.FullyConnectedOptionsT(), dtype=kind)
    return g.outputs(g.op("CAST", [x])).bytes()


@pytest.mark.parametrize(
    ("recipe", "share", "decibels"), [(None, 0.6, 35), ("dynamic_wi4b32_afp32", 0.4, 15)]
)
def test_a_mixed_precision_export_shrinks(recipe, share, decibels):
    result = Quantizer(mixed_precision()).quantize(recipe)
    assert result.size < share * result.input_size
    assert_close(mixed_precision(is_half=False), result.to_bytes(), decibels)


def bundle(members, compression=zipfile.ZIP_STORED, prefix=b"\0\0"):
    (file := io.BytesIO()).write(prefix)
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def members(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        assert archive.testzip() is None
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_bundle_goes_in_and_comes_out(compression, tmp_path, capsys):
    inner = bundle({"layers.tflite": layers(), "geometry.binarypb": b"abc"})
    content = bundle(
        {"notes.txt": b"Notes." * 99, "digits.tflite": DIGITS, "inner.task": inner}, compression
    )
    (source := tmp_path / "model.task").write_bytes(content)
    assert main(["quantize", str(source), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    written = (tmp_path / "model_dynamic_wi8_afp32.task").read_bytes()
    outer = members(written)
    assert report["output_bytes"] == len(written) and list(outer) == list(members(content))
    assert outer["notes.txt"] == b"Notes." * 99
    assert members(outer["inner.task"])["geometry.binarypb"] == b"abc"
    models = outer["digits.tflite"], members(outer["inner.task"])["layers.tflite"]
    for model, original in zip(models, (DIGITS, layers()), strict=True):
        assert model == Quantizer(original).quantize().to_bytes() and written.index(model) % 64 == 0
    assert main(["inspect", str(source)]) == 0 and "a .task bundle" in capsys.readouterr().out


def test_samples_and_recipes_find_a_bundles_models(tmp_path):
    content = bundle({"Digits.tflite": DIGITS, "layers.tflite": layers()})
    recipes = {"digits.tflite": "static_wi8_ai8"}
    result = Quantizer(content).quantize(recipes, calibration=MODELS / "digits.calib.npz")
    found = members(result.to_bytes())
    image = np.load(MODELS / "digits.eval.npz")["image"][0]
    assert sqnr(run(DIGITS, image), run(found["Digits.tflite"], image)) > 25
    assert found["layers.tflite"] == layers()
    assert result.compare(MODELS / "digits.eval.npz", samples=20).score.agreement > 0.9
    small = Quantizer(content).auto(MODELS / "digits.calib.npz", max_size=55_000)
    assert len(small.to_bytes()) <= 55_000


def test_a_zip_without_models_and_a_broken_one_are_named():
    with pytest.raises(ModelError, match="a zip archive without a TFLite model"):
        Quantizer(bundle({"a.txt": b"a"}))
    with pytest.raises(ModelError, match="cut short or damaged"):
        Quantizer(bundle({"a.tflite": DIGITS})[:-30])


def test_a_bundle_is_not_packed_since_its_checksums_would_break(tmp_path):
    with pytest.raises(ModelError, match=r"a \.task bundle, where one \.tflite model is needed"):
        pack(bundle({"a.tflite": DIGITS}), tmp_path / "a.pack")
