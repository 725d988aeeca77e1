"""A user's own profile, and `tflq targets`."""

import json

import pytest
from network_models import perceptron
from runtimes import MODELS, ops, type_of
from static_helpers import static

from tflite_quantizer import Quantizer, TargetError
from tflite_quantizer.cli import main
from tflite_quantizer.targets.loading import target_names

OWN = {
    "version": 1,
    "extends": "npu",
    "ops": [{"kinds": ["FULLY_CONNECTED"], "weights": {"a8": "8t"}}],
}


def written(folder, profile, encoding="utf-8"):
    (path := folder / "board.json").write_text(
        json.dumps(profile, indent=1), encoding, newline="\r\n"
    )
    return path


def test_a_profile_extends_one_of_ours(tmp_path):
    result = static(perceptron(), target=written(tmp_path, OWN))
    assert {len(op.operands[1].quantization.scale) for op in ops(result)} == {1}
    assert {type_of(op.operands[0]) for op in ops(result)} == {"INT8"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_profile_as_people_save_it(encoding, tmp_path):
    expected = static(perceptron(), target=written(tmp_path, OWN))
    loose = OWN | {
        "version": "1.0",
        "packs": "False",
        "extends": "NPU",
        "ops": [{"Kinds": ["fully_connected"], "weights": {"A8": "8t"}}],
    }
    assert static(perceptron(), target=str(written(tmp_path, loose, encoding))) == expected


@pytest.mark.parametrize(
    ("profile", "message"),
    [
        ([], "is no profile"),
        ({"extends": "cpu"}, "is no profile"),
        (OWN | {"version": 2}, "format version 2; upgrade"),
        (OWN | {"extends": "ethos-u5"}, "did you mean 'ethos-u.5'"),
        (OWN | {"fixed_shape": True}, "unknown key 'fixed_shape'; did you mean 'fixed_shapes'"),
        (OWN | {"packs": "no"}, "packs must be true or false"),
        (OWN | {"bias_bits": 16}, "at least 32"),
        (OWN | {"fallback": {"fragile": "a4"}}, "unknown value of fragile 'a4'"),
        (OWN | {"ops": {}}, "ops must be a list"),
        (OWN | {"ops": [{"modes": []}]}, 'needs "kinds"'),
        (OWN | {"ops": [{"kinds": ["CONV2D"]}]}, "did you mean 'CONV_2D'"),
        (OWN | {"ops": [{"kinds": ["ADD"], "faults": ["odd"]}]}, "unknown value of faults"),
        (OWN | {"ops": [{"kinds": ["ADD"], "lowered": True}]}, "ADD cannot be lowered"),
        (
            OWN | {"ops": [{"kinds": ["CONV_2D"], "weights": {"a8": "2b"}}]},
            "takes the weights '2b'",
        ),
        ({"version": 1, "about": "A board."}, 'lacks the key "runtime"'),
    ],
)
def test_a_bad_profile_gets_one_error(profile, message, tmp_path):
    with pytest.raises(TargetError, match=f"board.json.*{message}"):
        Quantizer(perceptron(), written(tmp_path, profile))


def test_a_missing_profile_and_an_unknown_name(tmp_path):
    with pytest.raises(TargetError, match=r"cannot read .*gone\.json"):
        Quantizer(perceptron(), tmp_path / "gone.json")
    with pytest.raises(TargetError, match="did you mean 'edgetpu'"):
        Quantizer(perceptron(), "edge-tpu")


def test_each_target_says_what_it_was_run_on(capsys):
    assert main(["targets", "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)["targets"]
    assert list(listed) == target_names() and all(facts["ran"] for facts in listed.values())


@pytest.mark.parametrize("name", target_names())
def test_a_printed_profile_serves_as_a_file(name, tmp_path, capsys):
    assert main(["targets", name]) == 0
    (path := tmp_path / "copy.json").write_text(capsys.readouterr().out)
    assert static(perceptron(), target=path) == static(perceptron(), target=name)


def test_no_output_replaces_the_profile(tmp_path, capsys):
    path = str(written(tmp_path, OWN | {"extends": "cpu"}))
    assert main(
        ["quantize", str(MODELS / "digits.tflite"), "--target", path, "-o", path, "--overwrite"]
    )
    assert "is an input of this run" in capsys.readouterr().err
