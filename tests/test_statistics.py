"""Statistics: range methods, files, merging, memory, and calibration from the command line."""

import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from builder import Graph, fb
from op_models import layer
from runtimes import MODELS, assert_close, find
from static_helpers import A8, chain, seen, static

from tflite_quantizer import DataError, OutputExistsError, Quantizer, RecipeError, Statistics
from tflite_quantizer.algorithms.activations.ranges import RANGE_METHODS
from tflite_quantizer.cli import main
from tflite_quantizer.execution import sweep

PATH, DATA = MODELS / "digits.tflite", MODELS / "digits.calib.npz"
DIGITS, IMAGES = PATH.read_bytes(), np.load(DATA)["image"][:32]


def input_span(model):
    given = find(model, "FULLY_CONNECTED").operands[0].quantization
    return (np.array([-128, 127]) - given.zeroPoint[0]) * given.scale[0]


@pytest.mark.parametrize("method", RANGE_METHODS)
def test_every_range_method_gives_a_close_model(method):
    assert_close(DIGITS, static(DIGITS, A8, IMAGES, ranges=method), 18, IMAGES[0])


@pytest.mark.parametrize(
    ("method", "least", "most"),
    [
        ("min_max", 29.8, 30.2),
        ("moving_average", 4, 7),
        ("percentile", 3.5, 6),
        ("mse", 4, 29),
        ("entropy", 3, 15),
    ],
)
def test_range_methods_differ_in_what_one_outlier_does(method, least, most):
    x = np.random.default_rng(0).standard_normal((8, 4096, 16), np.float32)
    x[4, 0, 0] = 30
    assert least < input_span(static(chain(shape=(4096, 16)), A8, x, ranges=method))[1] < most


@pytest.mark.parametrize("method", RANGE_METHODS)
@pytest.mark.parametrize("value", [0, 3, -1e-30])
def test_range_methods_take_a_tensor_of_one_value(value, method):
    model, x = chain(), np.full((6, 16), value, np.float32)
    assert_close(model, static(model, A8, [x], ranges=method), 20, x)


def test_an_unknown_range_method_is_refused():
    with pytest.raises(RecipeError, match="did you mean 'percentile'"):
        static(DIGITS, A8, IMAGES, ranges="percentil")


@pytest.mark.parametrize("method", RANGE_METHODS)
def test_saved_statistics_give_the_same_model(method, tmp_path):
    Quantizer(PATH).calibrate(IMAGES).save(tmp_path / "s")
    expected = static(DIGITS, A8, IMAGES, ranges=method)
    for given in (tmp_path / "s", Statistics.load(tmp_path / "s")):
        assert static(DIGITS, A8, given, ranges=method) == expected


@pytest.mark.parametrize("method", ["min_max", "percentile", "mse"])
def test_shards_merge_and_resume_exactly(method, tmp_path):
    quantizer = Quantizer(PATH)
    first, second = quantizer.calibrate(IMAGES[:5]), quantizer.calibrate(IMAGES[5:])
    first.save(tmp_path / "first")
    np.save(tmp_path / "second.npy", IMAGES[5:])
    for merged in (
        second.merge(first),
        quantizer.calibrate(IMAGES[5:], resume=Statistics.load(tmp_path / "first")),
        quantizer.calibrate([tmp_path / "first", tmp_path / "second.npy"]),
    ):
        assert merged.samples == len(IMAGES)
        assert static(DIGITS, A8, merged, ranges=method) == static(
            DIGITS, A8, IMAGES, ranges=method
        )


def test_statistics_of_another_model_are_refused():
    other = Quantizer(chain()).calibrate(np.ones((6, 16)))
    with pytest.raises(DataError, match="made for another model"):
        static(DIGITS, A8, other)
    with pytest.raises(DataError, match="different models"):
        Quantizer(PATH).calibrate(IMAGES, resume=other)


def test_saving_replaces_no_file_unasked(tmp_path):
    (tmp_path / "s").write_text("precious")
    with pytest.raises(OutputExistsError):
        Quantizer(PATH).calibrate(IMAGES).save(tmp_path / "s")
    assert (tmp_path / "s").read_text() == "precious"


def test_a_file_of_the_first_format_version_still_opens():
    statistics = Statistics.load(MODELS / "digits.statistics.v1.npz")
    image = seen(statistics, DIGITS, "image")
    assert (statistics.samples, image.low, image.high, image.counts.sum()) == (8, 0, 1, 8 * 64)
    assert_close(DIGITS, static(DIGITS, A8, statistics, ranges="mse"), 25, IMAGES[0])


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("tflq_statistics_version", lambda _: 99, "version 99; upgrade"),
        ("ranges", lambda old: old * np.nan, "damaged"),
        ("ranges", lambda old: old[1:], "damaged"),
        ("counts", lambda old: -old, "damaged"),
        ("bins", lambda old: old[1:], "damaged"),
        ("index", lambda old: old.ravel(), "damaged"),
        ("model_sha256", lambda old: old[::-1], "another model"),
    ],
)
def test_a_changed_file_is_refused(name, change, message, tmp_path):
    arrays = dict(np.load(MODELS / "digits.statistics.v1.npz"))
    np.savez(tmp_path / "s.npz", **arrays | {name: change(arrays[name])})
    with pytest.raises(DataError, match=message):
        static(DIGITS, A8, tmp_path / "s.npz")


@pytest.mark.parametrize("form", ["file", "bare file", "arrays"])
def test_the_results_of_litert_quantizer_load(form, tmp_path):
    model, given = chain(), tmp_path / "result.json"
    ranges = {"x": {"min": [[-4.0]], "max": [[4.5]]}, "y": {"min": [[-5.0]], "max": [[5.0]]}}
    whole = {"model_qsvs": ranges, "metadata": {"num_samples_calibrated": 8}}
    given.write_text(json.dumps(whole if form == "file" else ranges))
    if form == "arrays":
        given = {name: {k: np.array(v) for k, v in ends.items()} for name, ends in ranges.items()}
    result = static(model, A8, given)
    np.testing.assert_allclose(input_span(result), [-4, 4.5], atol=0.03)
    assert_close(model, result, 28)
    with pytest.raises(DataError, match="another model: there is no tensor 'x'"):
        static(DIGITS, A8, given)


def test_stages_see_what_the_whole_model_computes(monkeypatch):
    model, ids = (MODELS / "decoder.tflite").read_bytes(), np.arange(32).reshape(4, 8)
    whole = Quantizer(model).calibrate(ids).tensors
    monkeypatch.setattr(sweep, "STAGE_BYTES", 10_000)
    staged = Quantizer(model).calibrate(ids).tensors
    assert whole.keys() == staged.keys()
    ends = [[(part[at].low, part[at].high) for at in whole] for part in (whole, staged)]
    np.testing.assert_allclose(*ends, rtol=1e-3, atol=1e-5)


def peak_bytes(model, samples):
    quantizer = Quantizer(model)
    quantizer.calibrate(np.ones((16, 256)))  # Imports and scratch space come first.
    tracemalloc.start()
    try:
        quantizer.calibrate(np.full((16, 256), i, np.float32) for i in range(samples))
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_is_flat_in_the_number_of_samples():
    model = chain(shape=(16, 256))
    all_samples = 500 * 16 * 256 * 4
    assert peak_bytes(model, 500) - peak_bytes(model, 10) < all_samples / 5


def test_memory_follows_a_stage_and_not_the_model(monkeypatch):
    monkeypatch.setattr(sweep, "STAGE_BYTES", 1 << 19)
    small, large = (chain(*map(str, range(depth)), shape=(16, 256)) for depth in (4, 32))
    assert peak_bytes(large, 2) - peak_bytes(small, 2) < (len(large) - len(small)) / 5


def test_the_command_calibrates_merges_and_quantizes(tmp_path, monkeypatch, capsys):
    def tflq(command, *arguments):
        assert main([command, str(PATH), "--json", "--calibration", *arguments]) == 0
        return json.loads(capsys.readouterr().out)

    monkeypatch.chdir(tmp_path)
    assert tflq("calibrate", str(DATA), "--samples", "9", "-o", "one")["samples"] == 9
    assert tflq("calibrate", "one", str(DATA), "-o", "both")["samples"] == 9 + 128
    tflq("quantize", "both", "--recipe", A8, "--target", "micro", "-o", "out.tflite")
    assert_close(DIGITS, (tmp_path / "out.tflite").read_bytes(), 25, IMAGES[0])


def in_a_process(folder, preamble, *arguments):
    script = f"import sys; {preamble}; from tflite_quantizer.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", script, *map(str, arguments), "-o", "out"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


def test_only_samples_need_the_runtime_and_its_package_is_named(tmp_path):
    without = "sys.modules['ai_edge_litert'] = None"
    arguments = ["quantize", PATH, "--recipe", A8, "--calibration"]
    done = in_a_process(tmp_path, without, *arguments, DATA)
    assert done.returncode == 1 and "pip install ai-edge-litert" in done.stderr
    done = in_a_process(tmp_path, without, *arguments, MODELS / "digits.statistics.v1.npz")
    assert done.returncode == 0, done.stderr


def test_a_crash_of_the_runtime_is_an_error_message(tmp_path):
    g = Graph()
    # The builtin int8 ADD aborts the process when its scales are absent.
    codes = g.op("ADD", [x := g.input([16], dtype="int8"), x], None, fb.AddOptionsT(), dtype="int8")
    y = layer(g, g.op("CAST", [codes]))
    (tmp_path / "m.tflite").write_bytes(g.outputs(y).bytes())
    np.save(tmp_path / "x.npy", np.ones((2, 16), np.int8))
    done = in_a_process(tmp_path, "pass", "calibrate", "m.tflite", "--calibration", "x.npy")
    assert done.returncode == 1 and "tflq: error: LiteRT crashed" in done.stderr
    assert not (tmp_path / "out").exists()
