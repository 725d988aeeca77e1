"""`tflq quantize`, `inspect` and `recipes`."""

import json
import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from builder import Graph
from runtimes import MODELS, assert_close

from tflite_quantizer import OutputExistsError, Quantizer, Rule, load_recipe, recipe_names
from tflite_quantizer.cli import main
from tflite_quantizer.recipe.json_format import rule_to_json

MODEL = "digits.tflite"


@pytest.fixture
def tflq(tmp_path, monkeypatch, capsys):
    """Runs in a folder that holds the model. Gives (exit code, standard output, standard error)."""
    shutil.copy(MODELS / MODEL, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")

    def call(*arguments):
        try:
            code = main(arguments)
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return call


def files():
    return sorted(path.as_posix() for path in Path().rglob("*") if path.is_file())


def test_quantize_writes_beside_the_model_and_sums_up(tflq):
    code, out, err = tflq("quantize", MODEL)
    assert (code, err) == (0, "")
    for part in ("digits_dynamic_wi8_afp32.tflite", "119.2 kB ->", "dynamic int8", "depthwise"):
        assert part in out
    assert_close(Path(MODEL).read_bytes(), Path("digits_dynamic_wi8_afp32.tflite").read_bytes(), 25)


@pytest.mark.parametrize(
    ("given", "written"),
    [("a/b/x.tflite", "a/b/x.tflite"), ("out/", "out/digits_dynamic_wi8_afp32.tflite")],
)
def test_output_paths(tflq, given, written):
    assert tflq("quantize", MODEL, "-o", given)[0] == 0
    assert files() == sorted([MODEL, written])


def test_options_reach_the_quantizer(tflq):
    options = ["--recipe", "dynamic_wi4_afp32", "--algorithm", "octav", "--exact", "--threads", "2"]
    report = json.loads(tflq("quantize", MODEL, *options, "--json")[1])
    expected = Quantizer(MODEL).quantize(Rule.dynamic(4, algorithm="OCTAV"), exact=True).to_bytes()
    assert Path(report["output"]).read_bytes() == expected
    assert report["output_bytes"] == len(expected)


def test_an_existing_file_is_replaced_only_on_request(tflq):
    Path("out").write_bytes(b"mine")
    code, _, err = tflq("quantize", MODEL, "-o", "out")
    assert (code, Path("out").read_bytes()) == (1, b"mine")
    assert "--overwrite" in err
    assert tflq("quantize", MODEL, "-o", "out", "--overwrite")[0] == 0
    assert Path("out").read_bytes()[4:8] == b"TFL3"


def test_the_input_is_never_replaced(tflq):
    assert tflq("quantize", MODEL, "-o", f"./{MODEL}", "--overwrite")[0] == 1
    with pytest.raises(OutputExistsError, match="is an input"):
        Quantizer(MODEL).quantize().save(MODEL, overwrite=True)
    assert Path(MODEL).read_bytes() == (MODELS / MODEL).read_bytes()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["quantize", "missing.tflite"], "cannot read missing.tflite"),
        (["quantize", "."], "cannot read ."),
        (["quantize", MODEL, "--recipe", "dynamic_w8_afp32"], "did you mean 'dynamic_wi8_afp32'"),
        (["quantize", MODEL, "--recipe", MODEL], "JSON"),
        (["quantize", MODEL, "--algorithm", "OCTV"], "did you mean 'OCTAV'"),
        (["quantize", MODEL, "--threads", "0"], "positive whole number"),
        (["quantize", MODEL, "-o", f"{MODEL}/x.tflite"], MODEL),
        (["quantise", MODEL], "did you mean 'quantize'"),
        (["inspect", MODEL, "--match", "("], "not valid"),
        (["recipes", "nonsense"], "unknown recipe"),
    ],
)
def test_a_failure_is_a_message_and_no_file(tflq, arguments, message):
    code, out, err = tflq(*arguments)
    assert code
    assert (out, files()) == ("", [MODEL])
    assert message in err


def test_warnings_go_to_standard_error(tflq):
    rules = [Rule.dynamic(), Rule.no_quantize("nowhere")]
    Path("mine.json").write_text(json.dumps(list(map(rule_to_json, rules))))
    code, out, err = tflq("quantize", MODEL, "--recipe", "mine.json", "--json")
    assert (code, json.loads(out)["output"]) == (0, "digits_mine.tflite")
    assert err.startswith("tflq: warning: rule 2")


def test_inspect_lists_the_interface_and_the_scopes(tflq):
    out = tflq("inspect", MODEL)[1]
    for part in ("serving_default", "image", "float32[1,8,8,1]", "conv2;", "float32[64,3,3,32]"):
        assert part in out
    report = json.loads(tflq("inspect", MODEL, "--match", r"^conv\d;$", "--json")[1])
    assert [op["scope"] for op in report["ops"]] == ["conv1;", "conv2;"]


def test_inspect_with_a_recipe_is_a_dry_run(tflq):
    assert "dynamic int4 block-32" in tflq("inspect", MODEL, "--recipe", "dynamic_wi4b32_afp32")[1]
    assert files() == [MODEL]


def test_inspect_keeps_long_and_odd_names_readable(tflq):
    g, name = Graph(), "start\x1b[2J\n" + "block/" * 300 + "end"
    Path("long.tflite").write_bytes(
        g.outputs(g.dense(g.input([1, 64]), g.weights(8, 64), name=name)).bytes()
    )
    out = tflq("inspect", "long.tflite", "--recipe", "dynamic_wi8_afp32")[1]
    assert max(map(len, out.splitlines())) <= 120
    assert "\x1b" not in out
    assert "end;" in out
    assert "block/" * 300 in tflq("inspect", "long.tflite", "--full")[1]


def test_recipes_lists_all_and_prints_one_that_loads(tflq):
    assert [line.split()[0] for line in tflq("recipes")[1].splitlines()] == recipe_names()
    assert list(json.loads(tflq("recipes", "--json")[1])["recipes"]) == recipe_names()
    printed = json.loads(tflq("recipes", "dynamic_wi4b32_afp32")[1])
    assert load_recipe(printed) == load_recipe("dynamic_wi4b32_afp32")


def test_no_arguments_print_the_help():
    command = [sys.executable, "-m", "tflite_quantizer"]
    assert "inspect" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


def tflq_process(*arguments):
    command = [sys.executable, "-m", "tflite_quantizer", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True)


def test_the_version_is_that_of_the_package():
    assert tflq_process("--version").stdout.split() == ["tflq", version("tflite-quantizer")]


def test_verbose_logs_passes_and_trials_with_their_times(tflq):
    data = ["--calibration", MODELS / "digits.calib.npz", "--samples", 16]
    done = tflq_process("auto", MODEL, *data, "--max-size", "26kB", "-v", "--json")
    assert json.loads(done.stdout)["output_bytes"] <= 26_000
    for line in (
        r"transform: ops \d+ -> \d+",
        r"fit_weights: fitted weights 0 -> \d",
        r"trial 'dynamic_wi8_afp32': .* rejected: over the budget",
    ):
        assert re.search(line + r".* \(\d+\.\d+ s\)", done.stderr)
    assert tflq_process("quantize", MODEL).stderr == ""
