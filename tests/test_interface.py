"""Inputs and outputs: their types and scales, and the head and tail that the CPU runs."""

import json

import numpy as np
import pytest
from accuracy_helpers import A8, drawn, normal
from builder import Graph, fb, serialize
from containers import DECODER, EMBEDDER, container, sections
from network_models import conv, dense, image_classifier, perceptron
from runtimes import MODELS, interpreter, kinds, ops, run, sqnr, type_of, unpack
from signal_helpers import join, mul, planned, worst
from static_helpers import interface, result_of, static
from test_targets import opened
from test_verdict import post_process, suppression

from tflite_quantizer import Quantizer, QuantizerWarning, RecipeError, Rule, TargetError
from tflite_quantizer.cli import main

DIGITS, SAMPLES = (str(MODELS / f"digits.{end}") for end in ("tflite", "calib.npz"))
NPUS = ["npu", "ethos-u55", "edgetpu"]


def types(model):
    return [type_of(tensor).lower() for tensor in interface(model)]


def grid(tensor):
    return tensor.quantization.scale[0], tensor.quantization.zeroPoint[0]


@pytest.mark.parametrize(
    ("target", "options", "expected"),
    [
        ("cpu", {"input_type": "uint8"}, ["uint8", "float32"]),
        ("npu", {"output_type": "Float32"}, ["int8", "float32"]),
        ("micro", {"io": "uint8", "output_type": "int16"}, ["uint8", "int16"]),
    ],
)
def test_each_side_has_its_own_type(target, options, expected):
    draw = normal(1, 640)
    result = planned(perceptron(), draw, target, **options)
    assert types(result.to_bytes()) == expected
    assert worst(perceptron(), result, draw) > 22


def test_auto_takes_the_types_and_a_scale():
    options = {"input_type": "uint8", "input_scale": (1 / 255, 0)}
    result = Quantizer(DIGITS).auto(SAMPLES, min_sqnr=20, samples=32, **options)
    assert types(content := result.to_bytes()) == ["uint8", "float32"]
    assert grid(interface(content)[0]) == (np.float32(1 / 255), 0)
    again = Quantizer(DIGITS).quantize(result.recipe, calibration=SAMPLES, samples=32, **options)
    assert again.to_bytes() == content


@pytest.mark.parametrize("scale", [(0.04, 3), {"x": (0.04, 3)}, {"serving_default/x": [0.04, 3]}])
def test_an_input_keeps_the_scale_that_it_is_given(scale):
    draw = normal(1, 640)
    result = planned(perceptron(), draw, "npu", input_scale=scale)
    assert grid(interface(result.to_bytes())[0]) == (np.float32(0.04), 3)
    assert "QUANTIZE" not in kinds(result.to_bytes())
    assert worst(perceptron(), result, draw) > 22


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_scale": (0.1, 0)}, "stays float32, so it takes no scale"),
        ({"io": "int8", "input_scale": (0, 0)}, "positive number"),
        ({"io": "int8", "input_scale": (0.1, 0.5)}, "whole zero point"),
        ({"io": "int8", "input_scale": 0.1}, "positive number"),
        ({"io": "int8", "input_scale": (0.1, 128)}, "from -128 to 127, not 128"),
        ({"io": "int16", "input_scale": (0.1, 1)}, "of 0, not 1"),
        ({"io": "int8", "input_scale": {"y": (0.1, 0)}}, "unknown input 'y'"),
    ],
)
def test_a_bad_scale(options, message):
    with pytest.raises(RecipeError, match=message):
        static(perceptron(), **options)


def test_the_command_and_inspect_give_each_type_shape_and_scale(tmp_path, capsys):
    options = ["--calibration", SAMPLES, "--target", "micro", "--input-scale", "image=1/255,-128"]
    path = str(tmp_path / "a")
    assert main(["quantize", DIGITS, *options, "-o", path, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    for listed, details in (
        (report["inputs"], interpreter((tmp_path / "a").read_bytes()).get_input_details()),
        (report["outputs"], interpreter((tmp_path / "a").read_bytes()).get_output_details()),
    ):
        assert (listed[0]["scale"], listed[0]["zero_point"]) == details[0]["quantization"]
        assert (listed[0]["type"], listed[0]["shape"]) == ("int8", list(details[0]["shape"]))
    for command in (["inspect", path], ["quantize", DIGITS, *options, "-o", path, "--overwrite"]):
        assert main(command) == 0
        assert "], scale 0.003921569, zero point -128" in capsys.readouterr().out


def dark(rng):
    return rng.uniform(-1, 0, (1, 1, 1, 3)) + rng.uniform(0, 0.2, (1, 32, 32, 3))


def test_a_uint8_input_follows_the_normalization_and_not_the_samples():
    model = image_classifier(127.5, 127.5)
    result = planned(model, dark, input_type="uint8")
    assert grid(interface(result.to_bytes())[0]) == (np.float32(1 / 127.5), 128)
    assert worst(model, result, dark) > 22


def test_a_uint8_input_cannot_follow_a_normalization_by_channel():
    model = image_classifier([124, 116, 104], [58, 57, 57.4])
    with pytest.raises(RecipeError, match=r"cannot be uint8.*--input-scale"):
        planned(model, dark, input_type="uint8")
    assert types(planned(model, dark, io="uint8", input_scale=(0.01, 128)).to_bytes())[0] == "uint8"


def test_an_input_stays_int8_though_the_op_that_reads_it_is_wider():
    g = Graph()
    x = g.op("SOFTMAX", [g.input([4, 64])], options=fb.SoftmaxOptionsT(1.0))
    model, draw = g.outputs(dense(g, x, 64)).bytes(), normal(4, 64)
    result = planned(model, draw, "npu")
    assert "static int16" in result.summary() and types(result.to_bytes())[0] == "int8"
    assert worst(model, result, draw) > 25


@pytest.mark.filterwarnings("ignore:the application must register")
@pytest.mark.parametrize("target", NPUS)
@pytest.mark.parametrize("tail", [post_process, suppression])
def test_a_detector_keeps_its_tail_on_the_cpu(tail, target, monkeypatch):
    g = Graph()
    features = dense(g, g.input([1, 32]), 32)

    def head(g, shape, error, size=1):
        return g.reshape(g.dense(features, size * g.weights(int(np.prod(shape)), 32)), shape)

    monkeypatch.setattr("test_verdict.head", head)
    model, samples = g.outputs(*tail(g, 0, 0)).bytes(), drawn(normal(1, 32), 32, 1)
    if (tail, target) == (suppression, "ethos-u55"):
        with pytest.raises(TargetError, match=r"NON_MAX_SUPPRESSION_V4.* lacks this op"):
            Quantizer(model, target).quantize(calibration=samples)
        return
    result = Quantizer(model, target).quantize(calibration=samples)
    content = result.to_bytes()
    assert types(content)[:3] == ["int8", "float32", "float32"]
    assert {type_of(op.operands[1]) for op in ops(content) if op.kind == "FULLY_CONNECTED"} == {
        "INT8"
    }
    assert "On the CPU beside the accelerator" in result.summary()
    scores = 2 if tail is post_process else 1
    assert sqnr(run(model, samples[0])[scores], run(content, samples[0])[scores]) > 20


@pytest.mark.parametrize("target", NPUS)
def test_a_head_that_has_no_integer_form_stays_float(target):
    g = Graph()
    x = g.op("SIN", [mul(g, g.input([4, 16]), np.float32([3]))])
    model, draw = g.outputs(dense(g, dense(g, x, 32), 16)).bytes(), normal(4, 16)
    result = planned(model, draw, target)
    assert kinds(result.to_bytes()) == ["MUL", "SIN", "QUANTIZE", *["FULLY_CONNECTED"] * 2]
    assert types(result.to_bytes()) == ["float32", "int8"]
    assert worst(model, result, draw) > 28


def test_a_float_logarithm_in_the_tail_is_kept_positive():
    g = Graph()
    y = g.op(
        "LOG", [g.op("SOFTMAX", [dense(g, g.input([4, 16]), 8)], options=fb.SoftmaxOptionsT(4.0))]
    )
    result = planned(g.outputs(y).bytes(), normal(4, 16), "edgetpu").to_bytes()
    assert kinds(result)[-1] == "LOG"
    assert np.isfinite(run(result, drawn(normal(4, 16), 1, 2)[0])[0]).all()


@pytest.mark.parametrize("name", ["first", "middle", "last"])
def test_what_no_quantize_names_stays_float_on_an_npu(name):
    g = Graph()
    x = g.input([4, 16])
    for own in ("first", "middle", "last"):
        x = g.dense(x, g.weights(16, 16), name=own)
    model = g.outputs(x).bytes()
    result = result_of(model, [Rule.static(), Rule.no_quantize(name)], target="npu", exact=False)
    assert f"On the CPU beside the accelerator: FULLY_CONNECTED '{name};'" in result.summary()
    assert types(result.to_bytes()) == [
        "float32" if name == end else "int8" for end in ("first", "last")
    ]
    assert worst(model, result, normal(4, 16)) > 22


def test_without_int16_boxes_and_scores_are_joined_on_the_cpu():
    g = Graph()
    x = dense(g, g.input([8, 16]), 16)
    y = join(g, g.dense(x, 200 * g.weights(4, 16)), g.op("LOGISTIC", [dense(g, x, 4)]))
    model, draw = g.outputs(y).bytes(), normal(8, 16)
    result = planned(model, draw, "edgetpu")
    assert types(result.to_bytes()) == ["int8", "float32"]
    assert worst(model, result, draw, part=(..., slice(4, None))) > 28


def upsampling():
    """As Keras exports it: the size comes from the shape, through floats, and is stored as 1."""
    g = Graph()
    x = conv(g, g.input([1, 4, 6, 3]), 8, 3)
    shape = g.op("SHAPE", [x], [4], fb.ShapeOptionsT(fb.TensorType.INT32), dtype="int32")
    size = g.op("CAST", [g.op("SLICE", [shape, [1], [2]], [2], dtype="int32")])
    size = g.op("CAST", [mul(g, size, np.float32([2, 1.5]))], dtype="int32")
    y = g.op("RESIZE_NEAREST_NEIGHBOR", [x, size], [1, 1, 1, 8], fb.ResizeNearestNeighborOptionsT())
    for tensor in (y, y := conv(g, y, 4, 3)):
        g.graph.tensors[tensor].shapeSignature = [-1, -1, -1, g.shape(tensor)[3]]
    return g.outputs(y).bytes()


@pytest.mark.parametrize("target", [*NPUS, "micro"])
def test_shapes_that_are_fixed_in_fact_are_folded(target):
    draw = normal(1, 4, 6, 3)
    result = planned(upsampling(), draw, target)
    assert kinds(result.to_bytes()) == ["CONV_2D", "RESIZE_NEAREST_NEIGHBOR", "CONV_2D"]
    assert list(interface(result.to_bytes())[1].shape) == [1, 8, 9, 4]
    assert worst(upsampling(), result, draw) > 28


def test_folded_shapes_serve_fitting_and_the_check_on_larger_batches():
    unpacked = unpack(upsampling())
    unpacked.subgraphs[0].tensors[0].shapeSignature = [-1, 4, 6, 3]
    samples = drawn(normal(2, 4, 6, 3), 16, 1)
    with pytest.warns(QuantizerWarning, match="the batch keeps its stored size"):
        result = Quantizer(serialize(unpacked), "npu").quantize("int4", calibration=samples)
    assert result.plan.check.sqnr_db > 15


def test_a_shape_that_follows_an_open_input_is_not_folded():
    with pytest.raises(TargetError, match="chosen at run time"):
        static(opened(upsampling(), 1), target="npu")


def linked_sections():
    first, second = Graph(), Graph()
    first.outputs(
        first.dense(first.input([1, 16], "features"), first.weights(16, 16), name="embeddings"),
        signature="embed",
    )
    second.outputs(dense(second, second.input([1, 16], "embeddings"), 16), signature="decode")
    values = np.random.default_rng(0).standard_normal((16, 1, 16), np.float32)
    samples = {"embed": {"features": values}, "decode": {"embeddings": values}}
    return container({EMBEDDER: first.bytes(), DECODER: second.bytes()}), samples


def test_what_passes_between_sections_stays_float():
    content, samples = linked_sections()
    parts = sections(Quantizer(content, "npu").quantize(A8, calibration=samples).to_bytes())
    assert types(parts[3, EMBEDDER]) == ["int8", "float32"]
    assert types(parts[3, DECODER]) == ["float32", "int8"]
    with pytest.raises(RecipeError, match="'embeddings' must stay float32: it passes to or from"):
        Quantizer(content).quantize(A8, calibration=samples, io="int8")


def test_the_engine_gets_only_float_inputs_and_outputs():
    model, samples = perceptron(), drawn(normal(1, 640), 16, 1)
    content = container({DECODER: model}, is_for_engine=True)
    parts = sections(Quantizer(content, "npu").quantize(A8, calibration=samples).to_bytes())
    assert types(parts[3, DECODER]) == ["float32", "float32"]
    with pytest.raises(RecipeError, match="the LiteRT-LM engine"):
        Quantizer(content).quantize(A8, calibration=samples, output_type="int16")
