"""Models of several signatures: shared weights, linked tensors, and recorded loops."""

import tracemalloc

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as fb
from builder import Graph
from containers import (
    CACHE,
    DECODER,
    MODEL,
    VISION,
    WIDTH,
    container,
    decoder,
    drive,
    encoder,
    sections,
)
from runtimes import LITERT, assert_close, find, interpreter, ops, run, sqnr

from tflite_quantizer import DataError, Quantizer, QuantizerWarning, RecipeError, Recorder
from tflite_quantizer.cli import main
from tflite_quantizer.data.samples import read_samples
from tflite_quantizer.source import open_source

STATIC = "static_wi8_ai8"
TIE = ["prefill/k_out", "prefill/k_in", "decode/k_out", "decode/k_in"]


def quantized(names, recipe=STATIC, **options):
    model = decoder(*names)
    calls = drive(Recorder(model), *names)
    return Quantizer(model).quantize(recipe, calibration=calls, **options).to_bytes()


def cache_formats(model, names):
    loaded, found = interpreter(model), set()
    for runner in map(loaded.get_signature_runner, ("prefill", "decode")):
        ends = runner.get_input_details()[names[0]], runner.get_output_details()[names[1]]
        found |= {(end["dtype"], *end["quantization"]) for end in ends}
    return found


def test_a_shared_weight_is_stored_once():
    model = Quantizer(decoder()).quantize("dynamic_wi4b32_afp32").to_bytes()
    prefill, decode = (
        [op.operands[1].buffer for op in ops(model, index) if op.kind == "FULLY_CONNECTED"]
        for index in range(2)
    )
    assert prefill == decode


@pytest.mark.parametrize(
    ("recipe", "io"), [(STATIC, "int8"), (STATIC, "uint8"), ("static_wi8_ai16", "int16")]
)
@pytest.mark.parametrize(
    "names",
    [
        ("kv_cache_k_0", "kv_cache_k_0"),
        ("memory", "memory"),
        ("past_key_values.0.key", "present.0.key"),
        ("state_in", "new_state"),
    ],
)
def test_names_and_shapes_link(names, recipe, io):
    ((dtype, scale, _),) = cache_formats(quantized(names, recipe, io=io), names)
    assert dtype == np.dtype(io)
    assert scale > 0


@pytest.mark.parametrize("names", [("k_in", "k_out"), ("kv_cache_k_0", "kv_cache_k_1")])
def test_other_names_do_not_link(names):
    assert len(cache_formats(quantized(names, io="int8"), names)) > 1


def test_declared_ties(tmp_path, monkeypatch):
    names = ("k_in", "k_out")
    tied = quantized(names, io="int8", tie=[TIE[:2], TIE[1:]])
    assert len(cache_formats(tied, names)) == 1
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m").write_bytes(container({DECODER: decoder(*names)}))
    drive(Recorder("m"), *names).save("calls.npz")
    line = f"quantize m -o out --recipe {STATIC} --calibration calls.npz --io int8 --tie"
    assert main([*line.split(), *TIE]) == 0
    assert sections((tmp_path / "out").read_bytes())[MODEL, DECODER] == tied


@pytest.mark.parametrize(
    ("tie", "message"),
    [
        ([["prefill/k_ot", "decode/k_in"]], "did you mean 'prefill/k_out'"),
        ([["prefill/position", "decode/k_in"]], "not float32"),
        ([["decode/k_in"]], "two or more"),
        (TIE, "list of lists"),
    ],
)
def test_bad_ties(tie, message):
    with pytest.raises(RecipeError, match=message):
        quantized(("k_in", "k_out"), io="int8", tie=tie)


def test_ties_that_cannot_apply():
    with pytest.warns(QuantizerWarning, match="ties were not used"):
        Quantizer(decoder("k_in", "k_out")).quantize(tie=[TIE])
    both = Quantizer(container({DECODER: decoder(), VISION: encoder()}))
    with pytest.raises(RecipeError, match="different sections"):
        both.quantize(tie=[["serving_default/features", "decode/x"]])


@pytest.mark.parametrize("runtime", LITERT)
@pytest.mark.parametrize("io", ["int8", "float32"])
def test_a_loop_that_hands_the_cache_on_is_right(io, runtime):
    model, name = decoder(), "kv_cache_k_0"
    calls = drive(Recorder(model))
    output = Quantizer(model).quantize(STATIC, calibration=calls, io=io).to_bytes()
    cache = np.zeros((CACHE, WIDTH), np.float32)
    for number, (key, inputs) in enumerate(calls):
        actual = run(output, inputs | {name: cache}, runtime, key)
        assert sqnr(run(model, inputs, runtime, key)["logits"], actual["logits"]) > 20
        written = inputs["position"][0] if number else 0
        assert np.array_equal(actual[name][:written], cache[:written])
        cache = actual[name]


@pytest.mark.parametrize("recipe", ["dynamic_wi8_afp32", STATIC, "static_wi8_ai16"])
def test_composites_keep_their_names_and_attributes(recipe):
    g = Graph()
    inner = Graph(g)
    x = inner.input([1, WIDTH])
    inner.outputs(inner.op("TANH", [inner.dense(x, inner.weights(WIDTH, WIDTH))]), signature=None)
    options = fb.StableHLOCompositeOptionsT("test.block", inner.index, [1, 2, 3], 0, 7)
    x = g.dense(g.input([1, WIDTH]), g.weights(WIDTH, WIDTH))
    x = g.op("STABLEHLO_COMPOSITE", [x], options=options)
    model = g.outputs(g.dense(x, g.weights(WIDTH, WIDTH))).bytes()
    data = g.rng.standard_normal((32, 1, WIDTH)).astype(np.float32)
    given = data if recipe.startswith("static") else None
    output = Quantizer(model).quantize(recipe, calibration=given).to_bytes()
    kept = find(output, "STABLEHLO_COMPOSITE").builtinOptions2
    assert (kept.name, list(kept.compositeAttributes), kept.version) == (
        b"test.block",
        [1, 2, 3],
        7,
    )
    assert_close(model, output, 25, data[0])


def test_a_recording_is_exact_and_small(tmp_path):
    recorder = drive(Recorder(decoder()), steps=40)
    recorder.save(tmp_path / "calls.npz")
    assert (tmp_path / "calls.npz").stat().st_size < 41 * CACHE * WIDTH * 4 / 6
    for given in (tmp_path / "calls.npz", tmp_path):
        calls = read_samples(given, open_source(decoder()).model)
        cache = None
        for call, (key, inputs) in zip(calls, recorder, strict=True):
            assert call.entry.key == key
            assert all(map(np.array_equal, call.load(), inputs.values()))
            assert cache is None or np.array_equal(cache, inputs["kv_cache_k_0"])
            cache = run(decoder(), inputs, signature=key)["kv_cache_k_0"]


def test_recording_takes_no_memory_for_its_samples():
    recorder = Recorder(decoder())
    inputs, rng = recorder.zeros("decode"), np.random.default_rng(0)
    tracemalloc.start()
    for _ in range(200):
        recorder.run("decode", inputs | {"kv_cache_k_0": rng.random((CACHE, WIDTH), np.float32)})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200 * CACHE * WIDTH * 4 / 4


def test_the_recorder_checks_its_calls():
    recorder = Recorder(decoder())
    inputs = recorder.zeros("decode")
    recorder.run("decode", inputs, record=False)
    for key, given, message in [
        ("decod", inputs, "did you mean 'decode'"),
        ("decode", inputs | {"x": np.zeros((3, WIDTH))}, "several samples"),
        ("decode", inputs | {"x": np.full((1, WIDTH), np.nan)}, "NaN"),
    ]:
        with pytest.raises(DataError, match=message):
            recorder.run(key, given)
    assert len(recorder) == 0


@pytest.mark.parametrize(("name", "cut"), [("data", 100), ("calls", 100), ("data", -1)])
def test_a_damaged_recording(name, cut, tmp_path):
    drive(Recorder(decoder())).save(tmp_path / "calls.npz")
    arrays = dict(np.load(tmp_path / "calls.npz"))
    np.savez(tmp_path / "cut.npz", **arrays | {name: arrays[name][:cut]})
    with pytest.raises(DataError, match="recording is damaged"):
        Quantizer(decoder()).calibrate(tmp_path / "cut.npz")
