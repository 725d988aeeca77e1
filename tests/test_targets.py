"""The targets `npu` and `micro`, and the types of a model's inputs and outputs."""

import shutil
import subprocess
import warnings

import flatbuffers
import numpy as np
import pytest
from accuracy_helpers import normal
from builder import Graph, fb, only, serialize, table
from contents import metadata
from op_models import ROWS, add, layer, samples_for
from rounding import on_grid
from runtimes import MICRO, MODELS, assert_close, find, kinds, type_of, unpack
from signal_helpers import dense, pairs, planned, worst
from static_helpers import A8, A16, RUNTIMES, chain, conversions, interface, result_of, static
from weight_models import WEIGHT_MODELS

from tflite_quantizer import Quantizer, QuantizerWarning, RecipeError, Rule, TargetError
from tflite_quantizer.ops.table import OPS
from tflite_quantizer.planning.kernel_faults import FAULTS
from tflite_quantizer.targets.loading import FOLDER, find_target, target_names
from tflite_quantizer.utils.modelfile.schema import OPERATORS

DIGITS = (MODELS / "digits.tflite").read_bytes()
IMAGES = np.load(MODELS / "digits.calib.npz")["image"][:32]


def interface_types(model):
    return [type_of(tensor) for tensor in interface(model)]


@pytest.mark.parametrize("io", [None, "float32", "int8", "uint8", "int16"])
@pytest.mark.parametrize(("recipe", "inner"), [(A8, "int8"), (A16, "int16")])
@pytest.mark.parametrize("target", RUNTIMES)
def test_every_interface_on_every_target(target, recipe, inner, io):
    result = static(DIGITS, recipe, IMAGES, target, io=io)
    expected = io or ("float32" if target == "cpu" else inner)
    assert interface_types(result) == [expected.upper()] * 2
    assert (expected == inner) == (not conversions(result))
    assert_close(DIGITS, result, 25, IMAGES[0], RUNTIMES[target])


@pytest.mark.parametrize(
    ("target", "rule", "types"),
    [
        ("cpu", Rule.static(operation="INPUT"), ["INT8", "FLOAT32"]),
        ("cpu", Rule.static(activation_bits=16, operation="OUTPUT"), ["FLOAT32", "INT16"]),
        ("npu", Rule.no_quantize(operation="OUTPUT"), ["INT8", "FLOAT32"]),
    ],
)
def test_a_rule_may_name_the_inputs_or_the_outputs(target, rule, types):
    model = chain()
    result = static(model, [Rule.static(), rule], target=target)
    assert interface_types(result) == types
    assert_close(model, result, 30, samples_for(model)[0])


@pytest.mark.parametrize("target", ["cpu", "npu", "micro"])
def test_a_profile_means_the_same_under_any_name(target, tmp_path):
    copy = shutil.copy(FOLDER / f"{target}.json", tmp_path / "other.json")
    recipes = [A8, A16, "static_wi4_ai8_gptq"]
    recipes += ["dynamic_wi8_afp32", "dynamic_wi4_afp32_hadamard"] * (target == "cpu")
    for recipe in recipes:
        own, other = (static(DIGITS, recipe, IMAGES, t, exact=False) for t in (target, copy))
        assert own == other
    own, other = (Quantizer(DIGITS, t).auto(IMAGES, min_sqnr=15) for t in (target, copy))
    assert own.to_bytes() == other.to_bytes()


@pytest.mark.parametrize("name", target_names())
def test_a_profile_names_only_what_exists(name):
    target = find_target(name)
    for kind in {kind for entry in target.ops for kind in entry["kinds"]} - {"*"}:
        assert kind in OPERATORS.numbers and set(target.support(kind).faults) <= FAULTS.keys()
        for mode, formats in target.support(kind).weights.items():
            assert set(formats.split()) <= set(OPS[kind].weights.kernels[mode].split())


def test_an_integer_interface_needs_a_static_recipe():
    with pytest.raises(RecipeError, match="need a static recipe"):
        Quantizer(chain()).quantize(io="int8")


def description(low, high):
    """TFLITE_METADATA that gives one input's least and greatest value."""
    b = flatbuffers.Builder()
    ends = [b.CreateNumpyVector(np.float32([end])) for end in (high, low)]
    inputs = only(b, table(b, {5: table(b, dict(enumerate(ends)))}))
    b.Finish(table(b, {3: only(b, table(b, {2: inputs}))}), b"M001")
    return bytes(b.Output())


@pytest.mark.parametrize(
    ("io", "ends"), [("float32", (-1, 1)), ("int8", (-128, 127)), ("uint8", (0, 255))]
)
def test_the_extremes_in_the_metadata_follow_the_input_type(io, ends):
    g = Graph()
    g.metadata("TFLITE_METADATA", description(-1, 1))
    model = g.outputs(layer(g, g.input(ROWS))).bytes()
    result = static(model, A8, [np.linspace(-0.999, 1, 96).reshape(ROWS)], io=io)
    assert metadata(result)["TFLITE_METADATA"] == description(*ends)


def with_float_ops(*middle):
    g = Graph()
    x = layer(g, g.input(ROWS))
    for kind in middle:
        x = g.op(kind, [x])
    return g.outputs(layer(g, x)).bytes()


def test_ops_without_integer_kernels_make_one_float_section():
    model = with_float_ops("SIN", "SQUARE")
    result = result_of(model, io="int8")
    assert kinds(result.to_bytes())[1:-1] == ["DEQUANTIZE", "SIN", "SQUARE", "QUANTIZE"]
    assert "SIN, SQUARE: it has no int8 kernel" in result.summary()
    assert_close(model, result.to_bytes(), 25, samples_for(model)[0])


def test_a_custom_op_keeps_its_options_and_needs_only_known_ranges():
    g = Graph()
    x = g.op("Mystery", [layer(g, g.input(ROWS), "a")], name="b", customOptions=[1, 2, 3])
    model = g.outputs(layer(g, x, "c")).bytes()
    ranges = {name: {"min": -4, "max": 4} for name in "xabc"}
    result = static(model, A8, ranges, io="int8")
    assert kinds(result)[1:-1] == ["DEQUANTIZE", "CUSTOM", "QUANTIZE"]
    assert list(find(result, "CUSTOM").customOptions) == [1, 2, 3]
    with pytest.raises(TargetError, match="FlexErf 'b;': micro lacks this op"):
        static(model.replace(b"Mystery", b"FlexErf"), A8, ranges, "micro")


@pytest.mark.parametrize(
    ("target", "listed"), [("npu", ["SIN", "SIGN"]), ("micro", ["SIGN", "GELU"])]
)
def test_every_blocker_is_listed_at_once(target, listed):
    with pytest.raises(TargetError) as refusal:
        static(with_float_ops("SIN", "SIGN", "GELU"), target=target)
    assert [kind for kind in ("SIN", "SIGN", "GELU") if kind in str(refusal.value)] == listed


@pytest.mark.parametrize("target", ["npu", "micro"])
@pytest.mark.parametrize("recipe", ["dynamic_wi8_afp32", "weight_only_wfp16_afp32"])
def test_a_form_that_the_target_lacks_is_refused(recipe, target):
    with pytest.raises(TargetError, match=r"FULLY_CONNECTED 'y;'.*no kernel is right"):
        Quantizer(chain(), target).quantize(recipe)


@pytest.mark.parametrize("kind", ["FULLY_CONNECTED", "CONV_2D"])
@pytest.mark.parametrize("recipe", ["static_wi4_ai8", "static_wi4_ai16"])
@pytest.mark.parametrize("target", MICRO)
def test_micro_gets_the_nearest_form_that_it_has(target, recipe, kind):
    granularity = "TENSORWISE" if kind == "FULLY_CONNECTED" else "CHANNELWISE"
    model = on_grid(WEIGHT_MODELS[kind]["plain"](), 4, granularity)
    assert_close(model, static(model, recipe, target=target), 30, samples_for(model)[0], MICRO)


@pytest.mark.parametrize("target", MICRO)
def test_micro_gets_float16_constants_of_float_ops_as_float32(target):
    g = Graph()
    offsets = g.op("DEQUANTIZE", [g.weights(16).astype(np.float16)], version=3)
    model = g.outputs(add(g, layer(g, g.input(ROWS)), offsets)).bytes()
    result = static(
        model, [Rule.static(8, "TENSORWISE", operation="FULLY_CONNECTED")], target=target
    )
    assert_close(model, result, 28, samples_for(model)[0], MICRO)


@pytest.mark.parametrize("target", MICRO)
def test_micro_survives_a_long_flat_softmax(target):
    g = Graph()
    y = g.op("SOFTMAX", [layer(g, g.input([1, 512]))], options=fb.SoftmaxOptionsT(1.0))
    model = g.outputs(y).bytes()
    result = static(model, target=target, io="float32")
    assert type_of(find(result, "SOFTMAX").operands[0]) == "FLOAT32"
    assert_close(model, result, 20, np.zeros((1, 512), np.float32), MICRO)


def test_micro_refuses_computed_sizes_and_wide_indices():
    g = Graph()
    x = g.op("GATHER", [g.weights(8, 16), g.input([6], dtype="int64")], ROWS, fb.GatherOptionsT())
    y = g.op("TRANSPOSE", [x, g.input([2], dtype="int32")], ROWS)
    samples = [[np.arange(6), np.int32([0, 1])]]
    with pytest.raises(TargetError, match=r"GATHER.*only int32.*\n.*TRANSPOSE.*as constants"):
        static(g.outputs(y).bytes(), A8, samples, "micro")


def opened(model, axis=0):
    """`model` with one axis of every computed float tensor left open."""
    unpacked = unpack(model)
    for tensor in unpacked.subgraphs[0].tensors:
        if not tensor.buffer and type_of(tensor) == "FLOAT32":
            tensor.shapeSignature = [-1 if i == axis else n for i, n in enumerate(tensor.shape)]
    return serialize(unpacked)


def keras_reshape():
    g = Graph()
    x = layer(g, g.input([1, 4, 16]))
    shape = g.op("SHAPE", [x], [3], fb.ShapeOptionsT(fb.TensorType.INT32), dtype="int32")
    batch = g.op("SLICE", [shape, [0], [1]], [1], dtype="int32")
    shape = g.op("CONCATENATION", [batch, [64]], [2], fb.ConcatenationOptionsT(), dtype="int32")
    return g.outputs(layer(g, g.op("RESHAPE", [x, shape], [1, 64]))).bytes()


@pytest.mark.parametrize("model", [DIGITS, keras_reshape()], ids=["plain", "computed shape"])
def test_an_open_batch_is_pinned_for_an_npu(model):
    with pytest.warns(QuantizerWarning, match="the batch keeps its stored size"):
        result = static(opened(model), target="npu")
    assert all(tensor.shapeSignature is None for tensor in unpack(result).subgraphs[0].tensors)
    assert "SHAPE" not in kinds(result)
    assert_close(model, result, 20, samples_for(model)[0])
    assert interface(static(opened(model)))[0].shapeSignature[0] == -1


def test_other_open_axes_are_refused_for_an_npu():
    with pytest.raises(TargetError, match="shapes are chosen at run time"):
        static(opened(chain(shape=(1, 4, 16)), 1), target="npu")


@pytest.mark.parametrize("target", ["npu", *MICRO])
def test_an_open_axis_that_an_op_multiplies_gets_its_true_length(target):
    g = Graph()
    rows = g.op("RESHAPE", [g.input([1, 4, 16]), [-1, 16]], [1, 16])  # Really four rows.
    model = opened(g.outputs(layer(g, rows)).bytes())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", QuantizerWarning)
        result = static(model, target=target)
    assert interface(result)[1].shape[0] == 4
    assert_close(model, result, 25, samples_for(model)[0], RUNTIMES[target])


@pytest.mark.skipif(not shutil.which("vela"), reason="ethos-u-vela is not installed")
@pytest.mark.parametrize("recipe", [A8, A16])
def test_vela_places_the_whole_model_on_the_npu(recipe, tmp_path):
    result_of(DIGITS, recipe, IMAGES, "npu").save(tmp_path / "m.tflite")
    subprocess.run(["vela", "m.tflite", "--output-dir", "."], cwd=tmp_path, check=True)
    assert kinds((tmp_path / "m_vela.tflite").read_bytes()) == ["CUSTOM"]


def dilated(axes):
    """As Keras exports a dilated convolution: each open batch is stored as 1, though it is not."""
    g = Graph()

    def opened(kind, inputs, shape, options=None):
        y = g.op(kind, inputs, [1, *shape], options)
        g.graph.tensors[y].shapeSignature = [-1, *shape]
        return y

    x = g.input([1, *[8] * axes, 4], shapeSignature=[-1, *[8] * axes, 4])
    blocks, none, small = [2] * axes, np.zeros((axes, 2), np.int32), [4] * axes
    x = opened("SPACE_TO_BATCH_ND", [x, blocks, none], [*small, 4])
    x = opened("EXPAND_DIMS", [x, np.int32(-3)], [1, 4, 4]) if axes == 1 else x
    inputs = [x, g.weights(6, 3 if axes == 2 else 1, 3, 4), g.weights(6)]
    x = opened("CONV_2D", inputs, [*g.shape(x)[1:3], 6], fb.Conv2DOptionsT(fb.Padding.SAME, 1, 1))
    x = opened("RESHAPE", [x, [-1, 4, 6]], [4, 6]) if axes == 1 else x
    x = opened("BATCH_TO_SPACE_ND", [x, blocks, none], [*[8] * axes, 6])
    x = opened("ADD", [x, g.weights(6)], g.shape(x)[1:], fb.AddOptionsT())
    return g.outputs(x).bytes(), normal(1, *[8] * axes, 4)


@pytest.mark.parametrize("target", ["micro", "npu"])
@pytest.mark.parametrize("axes", [1, 2])
def test_an_open_batch_with_dilation(axes, target):
    model, draw = dilated(axes)
    result = planned(model, draw, target)
    assert find(result.to_bytes(), "CONV_2D").operands[0].shape[0] == 2**axes
    assert worst(model, result, draw) > 30


@pytest.mark.parametrize("target", ["micro", "npu"])
def test_a_reshape_to_a_scalar_has_a_fixed_shape(target):
    g = Graph()
    y = g.op("RESHAPE", [dense(g, g.input([1, 16]), 1), np.zeros(0, np.int32)], [])
    model = g.outputs(y).bytes()
    result = planned(model, normal(1, 16), target)
    for expected, actual in pairs(model, result, normal(1, 16)):
        assert np.abs(expected - actual.ravel()).max() < 0.05


@pytest.mark.parametrize("spread", [10, 1000])
def test_an_npu_takes_float_inputs_with_uneven_channels(spread):
    g = Graph()
    sizes = np.geomspace(1, spread, 32, dtype=np.float32)
    y = dense(g, g.dense(g.input([1, 32]), g.weights(128, 32) / sizes), 8)
    model, draw = g.outputs(y).bytes(), normal(1, 32, size=sizes)
    result = planned(model, draw, "npu", io="float32")
    assert kinds(result.to_bytes())[0] == "QUANTIZE"
    assert worst(model, result, draw) > 25
