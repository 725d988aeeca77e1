"""`.litertlm` containers, recipe mappings, and weights that are kept outside their model."""

import io
import json
import struct
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from builder import Graph
from containers import (
    DECODER,
    EMBEDDER,
    MODEL,
    TOKENIZER,
    VISION,
    WEIGHTS,
    WIDTH,
    container,
    decoder,
    drive,
    embedder,
    encoder,
    externalized,
    sections,
)
from runtimes import assert_close, find, type_of, weight_types

from tflite_quantizer import (
    DataError,
    ModelError,
    OutputExistsError,
    Quantizer,
    QuantizerWarning,
    RecipeError,
    Recorder,
    Rule,
    load_recipe,
    pack,
    unpack,
)
from tflite_quantizer.cli import main
from tflite_quantizer.source import open_input

MODELS = {DECODER: decoder(), EMBEDDER: embedder(), VISION: encoder()}
WHOLE = container(MODELS)
IMAGES = np.random.default_rng(0).standard_normal((5, 1, WIDTH)).astype(np.float32)
STATIC = "static_wi8_ai8"


def bare(model, *arguments, **options):
    return Quantizer(model).quantize(*arguments, **options).to_bytes()


@pytest.mark.parametrize("recipe", ["dynamic_wi8_afp32_litertlm", "dynamic_wi4b32_afp32"])
def test_sections_equal_the_bare_results_and_the_rest_is_kept(recipe):
    result = Quantizer(WHOLE).quantize(recipe)
    output = result.to_bytes()
    changed = {(MODEL, kind): bare(model, recipe) for kind, model in MODELS.items()}
    assert list(sections(output).items()) == list((sections(WHOLE) | changed).items())
    assert result.size == len(output)
    assert result.plan is result.sections[DECODER].plan
    front = bytearray(output[:16384])
    for old, new in zip(*map(_spans, (WHOLE, output)), strict=True):
        for before, after in zip(old, new, strict=True):
            at = WHOLE.index(struct.pack("<Q", before), 32, 16384)
            assert struct.unpack_from("<Q", front, at) == (after,)
            struct.pack_into("<Q", front, at, before)
    assert front == WHOLE[:16384]


def _spans(content):
    starts = ((content.index(part), len(part)) for part in sections(content).values())
    return [(start, start + length) for start, length in starts]


def test_weights_after_the_flatbuffer_count_from_their_section(monkeypatch):
    monkeypatch.setattr("tflite_quantizer.utils.modelfile.writer.MAX_SIZE", 1000)
    output = sections(bare(WHOLE))[MODEL, VISION]
    assert b"outside flatbuffers" in output
    assert_close(MODELS[VISION], output, 30)


def test_model_sections_of_any_input():
    found = {s.label: WHOLE[s.start : s.end] for s in open_input(WHOLE).sections}
    assert found == MODELS
    (only,) = open_input(MODELS[VISION]).sections
    assert (only.label, only.start, only.end) == ("", 0, only.source.size)


def test_an_appended_zip_counts_from_its_section():
    model = io.BytesIO(encoder())
    with zipfile.ZipFile(model, "a") as archive:
        archive.writestr("labels.txt", "cat\ndog")
    output = bare(container({VISION: model.getvalue()}))
    assert sections(output)[MODEL, VISION] == bare(model.getvalue())


def test_a_mapping_picks_recipes_and_reproduces(tmp_path):
    (tmp_path / "own.json").write_text(
        json.dumps(Quantizer(encoder()).quantize("dynamic_wi4c_afp32").recipe)
    )
    (tmp_path / "map.json").write_text(
        json.dumps({DECODER: "own.json", EMBEDDER: "dynamic_wi8_afp32"})
    )
    result = Quantizer(WHOLE).quantize(tmp_path / "map.json")
    output = sections(result.to_bytes())
    assert output[MODEL, DECODER] == bare(MODELS[DECODER], "dynamic_wi4c_afp32")
    assert output[MODEL, VISION] == MODELS[VISION]
    assert f"'{VISION}' is copied: it has no recipe" in result.summary()
    assert bare(WHOLE, json.loads(json.dumps(result.recipe))) == result.to_bytes()


@pytest.mark.parametrize("suffix", ["", "_b32", "_b64", "_hr"])
def test_gemma4_recipes(suffix):
    with pytest.warns(QuantizerWarning) as caught:
        output = sections(bare(WHOLE, f"gemma4_mixed48{suffix}"))
    assert "tf_lite_per_layer_embedder" in str(caught[0].message)
    assert weight_types(output[MODEL, DECODER]).count("INT4") == 2
    assert type_of(find(output[MODEL, EMBEDDER], "EMBEDDING_LOOKUP").operands[1]) == "INT4"


def test_a_bare_model_takes_the_default_of_a_mapping():
    assert load_recipe({VISION: "dynamic_wi4c_afp32", "default": STATIC}) == load_recipe(STATIC)
    with pytest.raises(RecipeError, match="for a bare model"):
        bare(encoder(), "gemma4_mixed48")


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"tf_lite_other": "dynamic_wi8_afp32"}, f"the container has '{DECODER}'"),
        ({DECODER: "gemma4_mixed48"}, "is a mapping itself"),
        ({DECODER: 5}, f"section type '{DECODER}'"),
        ([Rule.no_quantize(".*")], "nothing would be quantized"),
    ],
)
def test_unfit_mappings(recipe, message):
    with pytest.raises(RecipeError, match=message):
        bare(WHOLE, recipe)


def test_sections_without_work_are_copied():
    g = Graph()
    weightless = g.outputs(g.op("TANH", [g.input([4])])).bytes()
    result = Quantizer(container({DECODER: decoder(), VISION: weightless})).quantize()
    assert sections(result.to_bytes())[MODEL, VISION] == weightless
    unreadable = container({DECODER: decoder(), VISION: b"compiled for an accelerator"})
    assert list(Quantizer(unreadable).quantize({DECODER: "dynamic_wi8_afp32"}).copied) == [VISION]
    with pytest.raises(ModelError, match=f"section '{VISION}'"):
        bare(unreadable)


def test_data_goes_to_the_sections_that_it_names():
    calls = list(drive(Recorder(WHOLE)))
    once = iter([*calls, *(("serving_default", {"image": image}) for image in IMAGES)])
    with pytest.warns(QuantizerWarning, match="only lookup tables"):
        output = sections(bare(WHOLE, STATIC, calibration=once))
    assert output[MODEL, DECODER] == bare(MODELS[DECODER], STATIC, calibration=calls)
    assert output[MODEL, VISION] == bare(MODELS[VISION], STATIC, calibration=IMAGES)
    assert_close(MODELS[EMBEDDER], output[MODEL, EMBEDDER], 35, [np.int32([0, 1, 2, 3])])
    with pytest.raises(DataError, match=f"'{VISION}'.* none for 'serving_default'"):
        bare(WHOLE, STATIC, calibration=calls)


def test_fitting_pools_signatures_and_leaves_tables_to_the_rest():
    whole = container({DECODER: decoder(), EMBEDDER: embedder()})
    options = {"algorithm": "GPTQ", "calibration": drive(Recorder(whole), steps=40)}
    output = sections(bare(whole, "dynamic_wi4b32_afp32", **options))
    assert output[MODEL, DECODER] == bare(decoder(), "dynamic_wi4b32_afp32", **options)
    assert type_of(find(output[MODEL, EMBEDDER], "EMBEDDING_LOOKUP").operands[1]) == "INT4"


def test_a_key_that_sections_share_takes_their_label():
    models = {VISION: encoder(), "tf_lite_vision_adapter": encoder(seed=4)}
    data = {
        f"{kind}:serving_default": [{"image": x * len(kind)} for x in IMAGES] for kind in models
    }
    output = sections(bare(container(models), STATIC, calibration=data))
    for kind, model in models.items():
        assert output[MODEL, kind] == bare(model, STATIC, calibration=IMAGES * len(kind))


@pytest.mark.parametrize("kinds", [[DECODER], [DECODER, VISION]])
def test_command_line(kinds, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    whole = container({kind: MODELS[kind] for kind in kinds})
    (tmp_path / "model.bin").write_bytes(whole)
    recorder = drive(Recorder("model.bin"))
    if VISION in kinds:
        recorder.run("serving_default", {"image": IMAGES[0]})
    recorder.save("calls.npz")

    def tflq(line):
        assert main([*line.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    assert tflq("calibrate model.bin --calibration calls.npz -o seen.npz")["samples"] == len(
        recorder
    )
    report = tflq(f"quantize model.bin --recipe {STATIC} --calibration seen.npz -o out")
    assert list(report["sections"]) == kinds
    assert (tmp_path / "out").read_bytes() == bare(whole, STATIC, calibration=recorder)
    assert list(tflq(f"inspect model.bin --recipe {STATIC}")["models"]) == kinds
    assert main(["inspect", "model.bin", "--recipe", "gemma4_mixed48"]) == 0
    assert "SentencePiece tokenizer" in capsys.readouterr().out
    with pytest.raises(OutputExistsError, match="an input"):
        Quantizer("model.bin").quantize().save("model.bin", overwrite=True)


def _with(offset, content):
    return WHOLE[:offset] + content + WHOLE[offset + len(content) :]


DAMAGED = {
    "prefix": (WHOLE[:20], "cut short"),
    "header": (WHOLE[:100], "cut short"),
    "end": (WHOLE[:-1], "past the end"),
    "version": (_with(8, b"\2"), "version 2"),
    "root": (_with(32, b"\xff\xff"), "damaged"),
    "overlap": (_with(WHOLE.index(struct.pack("<Q", 16384), 32), b"\x28\0"), "overlap"),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_damaged_containers(name):
    content, message = DAMAGED[name]
    with pytest.raises(ModelError, match=message):
        Quantizer(content)


def test_a_weights_section_is_quantized_into_its_model():
    pairs = {kind: externalized(MODELS[kind], "tflite_weights") for kind in (DECODER, VISION)}
    whole = container(*({kind: pair[i] for kind, pair in pairs.items()} for i in range(2)))
    result = Quantizer(whole).quantize({DECODER: "dynamic_wi8_afp32"})
    output = sections(result.to_bytes())
    assert result.size == len(result.to_bytes())
    assert list(output) == [(MODEL, DECODER), (TOKENIZER, None), (MODEL, VISION), (WEIGHTS, VISION)]
    assert output[MODEL, DECODER] == bare(MODELS[DECODER])
    assert (output[MODEL, VISION], output[WEIGHTS, VISION]) == pairs[VISION]


def test_a_pack_treats_sections_as_bare_models(tmp_path):
    def round_trip(content):
        pack(content, tmp_path / "pack", overwrite=True)
        unpack(tmp_path / "pack", tmp_path / "model", overwrite=True)
        return (tmp_path / "model").read_bytes()

    lossy = {(MODEL, kind): round_trip(model) for kind, model in MODELS.items()}
    assert lossy[MODEL, DECODER] != MODELS[DECODER]
    assert sections(round_trip(WHOLE)) == sections(WHOLE) | lossy
    assert round_trip(bare(WHOLE)) == bare(WHOLE)
    model, weights = externalized(encoder(), "tflite_weights")
    apart = sections(round_trip(container({VISION: model}, {VISION: weights})))
    assert apart[MODEL, VISION] == model
    assert apart[WEIGHTS, VISION] != weights
    assert apart[WEIGHTS, VISION] in lossy[MODEL, VISION]


def beside(folder, group, **options):
    model, weights = externalized(encoder(), group, **options)
    folder.mkdir(exist_ok=True)
    (folder / "model.tflite").write_bytes(model)
    (folder / "weights.bin").write_bytes(weights)
    return folder / "model.tflite"


def test_external_weights_are_quantized_into_the_model(tmp_path):
    from ai_edge_litert.compiled_model import CompiledModel

    path = beside(tmp_path, "weights.bin")
    loaded = CompiledModel.from_file(str(path))  # LiteRT reads the same layout.
    inputs, outputs = loaded.create_input_buffers(0), loaded.create_output_buffers(0)
    inputs[0].write(IMAGES[0])
    loaded.run_by_index(0, inputs, outputs)
    ours = Recorder(path).run("serving_default", {"image": IMAGES[0]})["features"]
    np.testing.assert_allclose(ours[0], outputs[0].read(WIDTH, np.float32), atol=1e-5)

    result = Quantizer(path).quantize(STATIC, calibration=IMAGES)
    assert b"weights.bin" not in result.to_bytes()
    assert_close(encoder(), result.to_bytes(), 30, IMAGES[0])
    assert result.size < result.input_size
    with pytest.raises(OutputExistsError, match="an input"):
        result.save(tmp_path / "weights.bin", overwrite=True)


def test_statistics_cover_external_weights(tmp_path):
    first, second = (beside(tmp_path / name, "weights.bin") for name in "ab")
    second.with_name("weights.bin").write_bytes(bytes(4 * WIDTH * WIDTH))
    with pytest.raises(DataError, match="another model"):
        bare(second, STATIC, calibration=Quantizer(first).calibrate(IMAGES))


@pytest.mark.parametrize("group", ["../other/weights.bin", "absolute", "link"])
def test_no_path_leads_out_of_the_folder(group, tmp_path):
    outside = beside(tmp_path / "other", "weights.bin").with_name("weights.bin")
    path = beside(tmp_path / "own", str(outside) if group == "absolute" else group)
    path.with_name("link").symlink_to(outside)
    with pytest.raises(ModelError, match="leads out of the model's folder"):
        Quantizer(path)


def test_unusable_external_weights(tmp_path):
    with pytest.raises(ModelError, match="is missing"):
        Quantizer(beside(tmp_path, "gone.bin"))
    with pytest.raises(ModelError, match="packed as 'tiled'"):
        Quantizer(beside(tmp_path, "weights.bin", packing="tiled"))
    path = beside(tmp_path, "weights.bin")
    with pytest.raises(ModelError, match="pass the model as a path"):
        Quantizer(path.read_bytes())
    path.with_name("weights.bin").write_bytes(b"short")
    with pytest.raises(ModelError, match="cut short"):
        Quantizer(path)


def test_importing_loads_nothing_for_containers():
    code = "import sys, tflite_quantizer; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    names = {name.rpartition(".")[2] for name in loaded.stdout.split() if "quantizer" in name}
    assert names.isdisjoint({"container", "external", "links", "recorder"})
