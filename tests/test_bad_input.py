"""Damaged, foreign and oversized input gets a message, and no output."""

import io
import json
import struct
import zipfile
from pathlib import Path

import damage
import numpy as np
import op_models
import pytest
from builder import Graph, fb, serialize
from contents import sparse, with_data_outside
from runtimes import MODELS, unpack

from tflite_quantizer import (
    DataError,
    ModelError,
    Quantizer,
    QuantizerError,
    RecipeError,
    Rule,
    Statistics,
    compare,
    load_recipe,
    pack,
)
from tflite_quantizer.cli import main
from tflite_quantizer.recipe.loading import locate
from tflite_quantizer.utils import limits

MODEL, SAMPLES = str(MODELS / "digits.tflite"), str(MODELS / "digits.calib.npz")
DIGITS = Path(MODEL).read_bytes()
FILES = {
    "is empty": b"",
    "cut short": DIGITS[:5000],
    "web page": b"\n<!doctype html><title>404</title>",
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n",
    "ONNX": b"\x08\x08\x12\x07pytorch" + bytes(30),
    ".task bundle": b"\0\0PK\3\4" + bytes(30),
    "tflq unpack": b"TFLQPACK" + bytes(30),
}
COMMANDS = [
    ["quantize", "bad"],
    ["inspect", "bad"],
    ["auto", "bad", "--calibration", SAMPLES, "--max-size", "1MB"],
    ["calibrate", "bad", "--calibration", SAMPLES, "-o", "out"],
    ["compare", "bad", MODEL, "--html", "out"],
    ["compare", MODEL, "bad", "--html", "out"],
    ["pack", "bad", "-o", "out"],
    ["pack", MODEL, "--base", "bad", "-o", "out"],
]


@pytest.mark.parametrize("what", FILES)
def test_every_command_says_what_the_file_is(what, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("bad").write_bytes(FILES[what])
    for command in COMMANDS:
        assert main(command) == 1
        out, err = capsys.readouterr()
        assert (out, list(Path().iterdir())) == ("", [Path("bad")])
        assert what in err


def test_a_quantized_model_is_named_as_such():
    with pytest.raises(RecipeError, match="quantized already"):
        Quantizer(Quantizer(DIGITS).quantize().to_bytes()).quantize()


def quantized_or_none(model):
    try:
        return Quantizer(model).quantize().to_bytes()
    except ModelError as error:
        assert "cut short" in str(error)
        return None


@pytest.mark.parametrize("save", [serialize, with_data_outside])
def test_a_cut_anywhere_is_refused_unless_it_takes_only_padding(save):
    g = Graph()
    model = save(g.outputs(g.dense(g.input([1, 32]), g.weights(4, 32))).model)
    results = {quantized_or_none(model[:size]) for size in range(1, len(model))}
    assert results - {quantized_or_none(model)} == {None}


def test_a_cut_inside_the_zip_of_labels_is_refused():
    model = damage.network()
    labelled = damage.with_labels(model)
    cuts = range(len(model) + 1, len(labelled))
    assert {quantized_or_none(labelled[:size]) for size in cuts} == {None}


def grid(scales, zero_points, axis=0):
    return fb.QuantizationParametersT(None, None, scales, zero_points, quantizedDimension=axis)


def own_scales(index):
    details = fb.BlockwiseQuantizationT(index, -1, 32)
    return fb.QuantizationParametersT(detailsType=2, details=details)


@pytest.mark.parametrize(
    ("part", "index", "field", "value", "message"),
    [
        ("operators", 0, "inputs", [0], "lacks its operand 1"),
        ("operators", 0, "inputs", [-1, 1, 2], "lacks its operand 0"),
        ("operators", 0, "inputs", [3, 1, 2], "before it is computed"),
        ("operators", 4, "outputs", [], "0 outputs"),
        ("operators", 4, "outputs", [3], "a second time"),
        ("operators", 4, "outputs", [0], "writes to the input"),
        ("operators", 0, "builtinOptions", fb.Conv2DOptionsT(0, 0, 1), "no positive stride_w"),
        ("tensors", 1, "shape", [8, 18], "needs 4 dimensions"),
        ("tensors", 1, "shape", [8, 3, 3, 3], "less data"),
        ("tensors", 2, "shape", [3], "bias that does not fit"),
        ("tensors", 0, "type", fb.TensorType.INT32, "turns INT32 into FLOAT32"),
        ("tensors", 0, "shape", [1, -4, 4, 2], "negative dimension"),
        ("tensors", 0, "shape", [1 << 30] * 4, "over the limit"),
        ("tensors", 0, "shape", [1] * 40, "over the limit"),
        ("tensors", 0, "shapeSignature", [-1], "contradicts"),
        ("tensors", 1, "quantization", grid([1.0] * 3, [0] * 3), "do not fit"),
        ("tensors", 1, "quantization", grid([1.0] * 8, [0] * 8, 4), "do not fit"),
        ("tensors", 1, "quantization", grid([1.0] * 8, [0] * 3), "unequal numbers"),
        ("tensors", 1, "quantization", grid([np.nan], [0]), "not finite"),
        ("tensors", 1, "quantization", own_scales(1), "block scales itself"),
        ("tensors", 1, "sparsity", fb.SparsityParametersT([0, 1]), "sparse layout"),
    ],
)
def test_structural_damage(part, index, field, value, message):
    model = unpack(damage.network())
    setattr(getattr(model.subgraphs[0], part)[index], field, value)
    with pytest.raises(ModelError, match=message):
        Quantizer(serialize(model))


def test_a_signature_may_not_swap_its_sides():
    model = unpack(damage.network())
    model.signatureDefs[0].outputs[0].tensorIndex = 0
    with pytest.raises(ModelError, match="of a signature"):
        Quantizer(serialize(model))


@pytest.mark.parametrize(
    ("body", "message"), [(9, "no subgraph 9"), (1, "other inputs and outputs")]
)
def test_a_call_must_fit_its_subgraph(body, message):
    model = unpack(op_models.loop())
    model.subgraphs[0].operators[1].builtinOptions.bodySubgraphIndex = body
    with pytest.raises(ModelError, match=message):
        Quantizer(serialize(model))


def test_recursion_is_refused():
    g = Graph()
    y = g.op("STABLEHLO_COMPOSITE", [g.input([4])], options=fb.StableHLOCompositeOptionsT("f", 0))
    with pytest.raises(ModelError, match="call themselves"):
        Quantizer(g.outputs(y).bytes())


def test_a_sparse_tensor_may_not_unfold_without_bound():
    g = Graph()
    values, layout = sparse(np.triu(g.weights(8, 16)), ())
    g.op("DENSIFY", [g.constant(values, shape=(8, 1 << 30), sparsity=layout)])
    with pytest.raises(ModelError, match="sparse tensors is over the limit"):
        Quantizer(g.bytes())


def test_one_long_name_may_not_be_named_many_times():
    g = Graph()
    g.tensor([1], "x" * 100_000)
    pack_once, offsets = g.graph.tensors[0].Pack, []
    g.graph.tensors[0].Pack = lambda b: (offsets or offsets.append(pack_once(b)) or offsets)[0]
    g.graph.tensors *= 1000
    with pytest.raises(ModelError, match="once unfolded, is over the limit"):
        Quantizer(g.bytes())


def npy(shape, data=b"", descr="<f4"):
    file = io.BytesIO()
    header = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    return file.getvalue() + data


VERSION = {"tflq_statistics_version": npy((), struct.pack("<q", 1), "<i8")}


@pytest.mark.parametrize(
    ("members", "method", "message"),
    [
        (lambda: {"image": npy((10**9, 8, 8, 1))}, zipfile.ZIP_STORED, "cut short"),
        (lambda: {"image": npy((0, 10**30))}, zipfile.ZIP_STORED, "no array has its shape"),
        (lambda: {"image": b"\x93NUMPY\2\0\xff\xff\xff\xff"}, zipfile.ZIP_STORED, "damaged"),
        (lambda: {"image": npy((64,), bytes(256))}, zipfile.ZIP_BZIP2, "numpy.savez"),
        (
            lambda: VERSION | {"bins": npy((1 << 23,), bytes(1 << 25))},
            zipfile.ZIP_DEFLATED,
            "limit",
        ),
    ],
)
def test_archives_that_promise_too_much(members, method, message, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w", method) as archive:
        for name, content in members().items():
            archive.writestr(f"{name}.npy", content)
    with pytest.raises(DataError, match=message):
        Quantizer(DIGITS).calibrate(tmp_path / "a.npz")


def test_endless_data_ends_at_the_limit(monkeypatch):
    monkeypatch.setattr(limits, "MAX_SAMPLES", 20)
    with pytest.raises(DataError, match="over the limit of 20 samples"):
        Quantizer(DIGITS).calibrate(iter(lambda: [np.zeros((1, 8, 8, 1), "f4")], None))


@pytest.mark.parametrize("regex", ["(a+)+$", r"(\w+/?)*x", "(?:.*/)*conv", "([a-z]*){2,}"])
def test_a_regex_that_may_never_end_is_refused(regex):
    with pytest.raises(RecipeError, match="repeats a repetition"):
        Rule.no_quantize(regex)


@pytest.mark.parametrize(
    "regex", [r"(\w+/)*conv", "(a|b)+", "(.*)conv(.*)?", r"\(a+\)+", "[(a+)]+"]
)
def test_other_groups_are_fine(regex):
    assert Rule.no_quantize(regex).regex == regex


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"", "it is empty"),
        (b"[" * 100_000, "nested too deeply"),
        (b'[\n// int8\n{"regex": ".*"}]', "line 2, column 1, found '// int8'"),
        (b'[{"regex": "\xe9"}]', "save it as UTF-8"),
    ],
    ids=["empty", "deep", "comment", "latin1"],
)
def test_recipes_that_are_not_json(text, message, tmp_path):
    (tmp_path / "r.json").write_bytes(text)
    with pytest.raises(RecipeError, match=message):
        load_recipe(tmp_path / "r.json")


def test_numbers_in_a_recipe_may_be_quoted():
    text = locate("dynamic_wi8_afp32").read_text(encoding="utf-8").replace(": 8", ': "8"')
    assert '"8"' in text
    assert load_recipe(json.loads(text)) == load_recipe("dynamic_wi8_afp32")


@pytest.mark.parametrize("value", [2.5, -3, [1], io.BytesIO()], ids=lambda v: type(v).__name__)
@pytest.mark.parametrize(
    "call",
    [
        Quantizer,
        Statistics.load,
        Rule.no_quantize,
        lambda value: Quantizer(DIGITS, threads=value),
        lambda value: Quantizer(DIGITS).quantize(value),
        lambda value: Quantizer(DIGITS).quantize(algorithm=value),
        lambda value: Quantizer(DIGITS).quantize().save(value),
        lambda value: Quantizer(DIGITS).calibrate(SAMPLES, samples=value),
        lambda value: compare(DIGITS, DIGITS, samples=value),
        lambda value: pack(DIGITS, value),
    ],
)
def test_arguments_of_the_wrong_type(call, value):
    with pytest.raises(QuantizerError, match="must be"):
        call(value)


FOUND_BY_FUZZING = {
    "model": [
        "373b4cf007702100",
        "6b179c250a",
        "6277746003",
        "e046b37fff",
        "eb053c2400",
        "71ca70b303",
        "dbffffddffd3ff",
        "74b874a3740804",
        "7d7d7d7d7affffffffffff7301db",
        "6e4cac001919e6e6ff",
        "6f7c006052527d01000800",
        "078f008f8effffff28",
    ],
    "statistics": ["bcf1356b00d753d0"],
    "recipe": [],
}


@pytest.mark.parametrize("kind", FOUND_BY_FUZZING)
def test_random_damage_raises_only_our_own_errors(kind):
    rng, check = np.random.default_rng(0), getattr(damage, f"try_{kind}")
    cases = [*map(bytes.fromhex, FOUND_BY_FUZZING[kind]), *(rng.bytes(5) for _ in range(200))]
    assert {check(case) for case in cases} == {"done", "refused"}
