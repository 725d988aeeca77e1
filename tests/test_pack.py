"""`pack` and `unpack`: what comes back, and what an update costs."""

import hashlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pack_decoder
import pytest
from ai_edge_litert import schema_py_generated as fb
from ai_edge_litert.interpreter import Interpreter
from builder import Graph

from tflite_quantizer import Quantizer, QuantizerError, pack, unpack
from tflite_quantizer.cli import main

DATA = Path(__file__).parent / "data"


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32) / np.float32(8)


def layers(weights):
    """A model that applies each of the named matrices to its input."""
    graph = Graph()
    x = graph.input([1, next(iter(weights.values())).shape[1]])
    outputs = [
        graph.dense(x, graph.constant(w, name), normal(9, len(w))) for name, w in weights.items()
    ]
    return graph.outputs(*outputs).bytes()


def constants(model):
    parsed = fb.ModelT.InitFromPackedBuf(model)
    stored = ((t.name.decode(), parsed.buffers[t.buffer].data) for t in parsed.subgraphs[0].tensors)
    return {name: data.view("<f4") for name, data in stored if data is not None}


def run(model):
    interpreter = Interpreter(model_content=model)
    (x,) = interpreter.get_input_details()
    outputs = interpreter.get_signature_runner()(x=normal(5, *x["shape"]))
    return np.concatenate([value.ravel() for value in outputs.values()])


def sqnr(want, got):
    want = want.ravel().astype(np.float64)
    return 10 * np.log10(np.sum(want**2) / np.sum((want - got) ** 2))


def three(scale=1):
    return {name: normal(seed, 128, 128) * scale for seed, name in enumerate("abc")}


@pytest.fixture
def send(tmp_path):
    """Packs and unpacks. Gives the report, the pack and the model on the device."""

    def send(model, base=None, **options):
        report = pack(model, tmp_path / "pack", base=base, overwrite=True, **options)
        unpack(tmp_path / "pack", tmp_path / "model", base=base, overwrite=True)
        packed, unpacked = (tmp_path / "pack").read_bytes(), (tmp_path / "model").read_bytes()
        assert (report.pack_bytes, len(unpacked)) == (len(packed), len(model))
        assert report.sha256 == hashlib.sha256(unpacked).hexdigest()
        return report, packed, unpacked

    return send


@pytest.mark.parametrize("scale", [1e-6, 1, 10])
def test_a_float_model_shrinks_and_runs_in_any_units(send, scale):
    weights = three(scale)
    report, packed, unpacked = send(model := layers(weights))
    assert len(packed) < len(model) / 4
    assert sqnr(run(model), run(unpacked)) > 38
    after = constants(unpacked)
    worst = min(weights, key=lambda name: sqnr(weights[name], after[name]))
    assert report.worst.name == worst
    assert report.worst.sqnr_db == pytest.approx(sqnr(weights[worst], after[worst]), abs=0.01)
    assert report.worst.max_error == np.abs(weights[worst].ravel() - after[worst]).max()


def test_the_floor_and_the_formula_each_bound_the_step(send):
    model = layers(weights := three())
    assert send(model, noise_floor=60)[0].worst.sqnr_db > 60
    error = constants(send(model, noise_floor=0)[2])["a"] - weights["a"].ravel()
    assert np.abs(error).max() == pytest.approx(np.ptp(weights["a"]) / 127 / 2, rel=0.01)
    assert send(model, noise_floor=0, weight=1e-6)[0].worst.sqnr_db > 60


def test_small_layers_get_more_precision_and_zeros_stay(send):
    weights = {"large": normal(0, 4500, 128), "small": normal(1, 16, 128)}  # Several tiles.
    weights["large"][::3] = 0
    report, packed, unpacked = send(model := layers(weights), threads=3)
    assert [error.name for error in report.errors] == ["large", "small"]
    assert report.errors[1].sqnr_db > 60
    assert not constants(unpacked)["large"].reshape(-1, 128)[::3].any()
    assert send(model, threads=1)[1] == packed
    assert send(model, unpacked)[0].pack_bytes == 150


@pytest.mark.parametrize("odd", [np.nan, np.inf, -1e9, 3e38])
def test_weights_that_no_grid_suits_are_exact(send, odd):
    weights = three() | {"tiny": normal(3, 4, 128), "flat": np.full((64, 128), 0.3, np.float32)}
    weights["a"][5, 5] = odd
    report, _, unpacked = send(layers(weights))
    assert {error.name for error in report.errors} == {"b", "c"}
    for name in ("a", "tiny", "flat"):
        assert constants(unpacked)[name].tobytes() == weights[name].tobytes()
    assert send(layers(three()), unpacked)[0].worst.sqnr_db > 40


def test_only_weights_lose_precision(send):
    graph = Graph()
    x = graph.input([32, 64])
    shared = graph.constant(normal(0, 32, 64), "shared")
    turned = graph.op("TRANSPOSE", [graph.constant(normal(1, 64, 2048), "w"), [1, 0]], [2048, 64])
    mask = np.triu(np.full((64, 64), -1e4, np.float32)) + normal(4, 64, 64)
    model = graph.outputs(
        graph.dense(x, shared),
        graph.op("MUL", [x, shared]),
        graph.op("ADD", [x, normal(2, 32, 64)]),
        graph.dense(x, turned, normal(3, 2048)),
        graph.op("GATHER", [mask, graph.input([1], dtype="int32")], [1, 64]),
    ).bytes()
    before, after = constants(model), constants(send(model)[2])
    assert [name for name in before if before[name].tobytes() != after[name].tobytes()] == ["w"]


@pytest.mark.parametrize(
    "recipe", ["dynamic_wi8_afp32", "dynamic_wi4b32_afp32", "weight_only_wfp16_afp32"]
)
def test_a_quantized_model_comes_back_byte_for_byte(send, recipe):
    weights = three()
    old = Quantizer(layers(weights)).quantize(recipe).to_bytes()
    report, packed, unpacked = send(old)
    assert unpacked == old and report.worst is None
    weights["b"][:4] += 0.01
    new = Quantizer(layers(weights)).quantize(recipe).to_bytes()
    _, update, unpacked = send(new, old)
    assert unpacked == new and len(update) < len(packed) / 10


def test_float_layers_of_a_quantized_model_are_exact_too(send):
    graph = Graph()
    x = graph.input([1, 64])
    scales = fb.QuantizationParametersT(scale=[0.1], zeroPoint=[0])
    codes = graph.constant(np.ones((64, 64), np.int8), quantization=scales)
    model = graph.outputs(graph.dense(graph.dense(x, codes), normal(0, 64, 64))).bytes()
    assert send(model)[2] == model


def test_updates_are_small_and_their_errors_do_not_pile_up(send):
    weights = three()
    first, packed, device = send(layers(weights))
    for version in range(1, 13):
        weights = {n: w + normal([version, ord(n)], *w.shape) / 100 for n, w in weights.items()}
        _, update, device = send(model := layers(weights), device)
        assert len(update) < len(packed) / 3
        assert sqnr(weights["a"], constants(device)["a"]) > first.worst.sqnr_db - 0.3
    assert sqnr(run(model), run(device)) > 38


def test_drift_too_small_to_send_does_not_pile_up(send):
    weights = three()
    first, _, device = send(layers(weights))
    for _ in range(12):
        weights["a"] += first.worst.max_error / 4
        report, _, device = send(layers(weights), device)
        assert report.worst.max_error < 1.6 * first.worst.max_error


def test_unchanged_weights_cost_nothing_when_renamed_moved_and_joined_by_others(send):
    a, b, c = three().values()
    device = send(layers({"a": a, "b": b, "c": c}))[2]
    new = normal(7, 256, 128)
    report, update, unpacked = send(layers({"new": new, "a": c, "z": a, "c": b}), device)
    assert report.reused_bytes >= 3 * a.nbytes and len(update) < new.nbytes / 4 + 1000
    np.testing.assert_array_equal(constants(unpacked)["z"], constants(device)["a"])


def test_an_unrelated_base_does_no_harm(send):
    model, other = layers(three()), layers({n: normal(ord(n), 128, 128) for n in "abc"})
    (_, packed, alone), (_, update, unpacked) = send(model), send(model, other)
    assert unpacked == alone and len(update) <= len(packed)


def varied(version):
    """A small model that takes every kind of record, given its earlier version as a base."""
    weights = {name: normal(seed, 33, 33) for seed, name in enumerate("abc")}
    weights["a"] = np.sign(weights["a"]) * 0.01 + weights["a"] / 50
    weights["b"] += version * normal(3, 33, 33) / 100
    weights["c"][0, 0] = 10 + version
    graph = Graph()
    x = graph.input([1, 33])
    graph.constant(np.arange(600, dtype=np.int16) ** 2 // 7 + version * np.int16(3))
    graph.constant(normal(4, 200) + 1)
    return graph.outputs(*(graph.dense(x, w) for w in weights.values())).bytes()


def test_a_decoder_that_follows_the_docs_agrees(send):
    _, packed, device = send(varied(0))
    _, update, updated = send(varied(1), device)
    assert pack_decoder.decode(packed) == device
    assert pack_decoder.decode(update, device) == updated
    kinds = {record[:2] for each in (packed, update) for record in pack_decoder.records(each)}
    assert kinds == {(0, 0), (1, 1), (1, 2), (1, 4), (2, 0), (2, 4), (2, 8)}


def test_version_1_packs_still_open(tmp_path):
    """These two files are never made anew: devices in the field get packs like them."""
    unpack(DATA / "version1.pack", tmp_path / "old")
    unpack(DATA / "version1_update.pack", tmp_path / "new", base=tmp_path / "old")
    model = (tmp_path / "new").read_bytes()
    assert hashlib.sha256(model).hexdigest().startswith("c0acef19e8861262")
    assert np.isfinite(run(model)).all()


@pytest.mark.parametrize("options", [{"weight": 0}, {"noise_floor": -1}, {"noise_floor": np.nan}])
def test_bad_options_are_refused(send, options):
    with pytest.raises(QuantizerError, match="must be"):
        send(varied(0), **options)


def test_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("v1").write_bytes(layers(three()))

    def tflq(line, status=0):
        assert main(line.split()) == status
        return capsys.readouterr()[status]

    assert "worst of 3 rounded weights" in tflq("pack v1 -o p1")
    assert "already exists" in tflq("pack v1 -o p1", 1)
    report = json.loads(tflq("pack v1 -o p1 --overwrite --noise-floor 50 --weight 0.1 --json"))
    assert report["worst"]["sqnr_db"] > 50 and report["pack_bytes"] == Path("p1").stat().st_size
    assert json.loads(tflq("unpack p1 -o d1 --json"))["sha256"] == report["sha256"]
    assert "from the base unchanged" in tflq("pack v1 -o p2 --base d1")
    assert "is an update" in tflq("unpack p2 -o d2", 1)
    assert "wrong base" in tflq("unpack p2 -o d2 --base v1", 1)
    assert "is an input" in tflq("unpack p2 -o d1 --base d1 --overwrite", 1)
    assert "not a pack" in tflq("unpack v1 -o d2", 1)
    assert "is a pack" in tflq("pack v1 -o p3 --base p1", 1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["d1", "p1", "p2", "v1"]
    tflq("unpack p2 -o d2 --base d1")
    assert Path("d2").read_bytes() == Path("d1").read_bytes()


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_memory_does_not_follow_the_model(tmp_path):
    (tmp_path / "m").write_bytes(layers({"w": normal(0, 6144, 4096)}))  # 96 MiB.
    script = """
import re
from tflite_quantizer import pack, unpack
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
before = peak()
pack("m", "p", threads=2), unpack("p", "d", threads=2)
pack("m", "u", base="d", threads=2), unpack("u", "e", base="d", threads=2)
print((peak() - before) // 1024)
"""
    assert int(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)) < 80


@pytest.mark.parametrize("spread", [4, 100, 1e4])
def test_columns_of_unlike_sizes_all_survive(send, spread):
    sizes = np.geomspace(1, spread, 64, dtype=np.float32)
    weights = normal(0, 256, 64) / sizes
    _, packed, unpacked = send(model := layers({"a": weights}))
    errors = constants(unpacked)["a"].reshape(weights.shape) - weights
    assert (errors.std(axis=0) < 0.03 * weights.std(axis=0)).all()
    assert len(packed) < len(model) * {4: 0.3, 100: 0.5, 1e4: 1}[spread]
