"""The rewrites for static rules leave the float outputs as they were, and help."""

import numpy as np
import pytest
from builder import RELU, RELU6, Graph, fb
from op_models import add
from rewrite_models import (
    CARRIERS,
    IMAGE,
    MAKERS,
    SINKS,
    WIDTH,
    assert_same_floats,
    depthwise,
    float_bytes,
    inputs_for,
    planned,
    pointwise,
    quality,
    random_graph,
    sandwich,
    spread,
    square,
)
from runtimes import LITERT, kinds, run
from static_helpers import A8, A16

from tflite_quantizer import Quantizer, Rule
from tflite_quantizer.passes.absorption import absorb_biases
from tflite_quantizer.passes.balancing import balance_channels
from tflite_quantizer.passes.fusion import fuse_activations
from tflite_quantizer.passes.lowering import lower_ops
from tflite_quantizer.passes.rotation import rotate_columns
from tflite_quantizer.passes.scaling import scale_columns

SANDWICHES = [
    *((maker, "nothing", "conv") for maker in MAKERS),
    *(("conv", carrier, "conv") for carrier in list(CARRIERS)[1:]),
    *(("relu", "nothing", sink) for sink in list(SINKS)[1:]),
]
UNBALANCED = ("read_twice", "hard_swish", "gate_by_position")


def rewritten(rewrite, model, recipe=A8, **options):
    """(whether it did anything, the new float model)"""
    samples = inputs_for(model)
    draft = planned(model, recipe, samples, **options)
    new = rewrite(draft).plan
    assert_same_floats(model, new, samples)
    return new.model is not draft.plan.model, float_bytes(new)


@pytest.mark.parametrize("parts", SANDWICHES, ids="-".join)
def test_balancing_is_exact(parts):
    changed, _ = rewritten(balance_channels, sandwich(*parts))
    assert changed or parts[1] in UNBALANCED


@pytest.mark.parametrize("parts", SANDWICHES, ids="-".join)
def test_scaling_is_exact_and_folds_where_it_can(parts):
    model = sandwich(*parts)
    _, new = rewritten(scale_columns, model, [Rule.dynamic(algorithm="AWQ")])
    if parts[1] not in (*UNBALANCED, "residual", "broadcast_mean", "squeeze_excite"):
        assert kinds(new).count("MUL") <= kinds(model).count("MUL") + 1  # For the model's input.


def test_a_balanced_output_gets_its_own_values_back():
    changed, new = rewritten(balance_channels, sandwich("relu", exposed=True))
    assert changed and "MUL" in kinds(new)


def test_balancing_keeps_values_below_the_knee_of_relu6():
    g = Graph()
    sizes = spread(g) / 4
    x = pointwise(g, g.input(IMAGE), sizes, activation=RELU6)
    assert rewritten(balance_channels, g.outputs(pointwise(g, x, undone=sizes)).bytes())[0]


def test_gains_fold_through_a_wider_op_into_an_int8_one():
    for carrier in ("relu", "max_pool"):
        model = sandwich("conv", carrier)
        wide = kinds(model)[1]
        assert rewritten(balance_channels, model, is_fragile=lambda op, wide=wide: op.kind == wide)[
            0
        ]


def test_shared_weights_are_not_balanced_apart():
    g = Graph()
    sizes = spread(g)
    shared, x = g.constant(square(g, sizes)), g.input([9, WIDTH])
    a, b = (g.dense(g.dense(y, shared), square(g, 1, sizes)) for y in (x, g.op("TANH", [x])))
    model = g.outputs(add(g, a, b)).bytes()
    assert len(rewritten(balance_channels, model)[1]) < len(model) + 4 * WIDTH**2


@pytest.mark.parametrize("activation", [0, RELU])
@pytest.mark.parametrize("sink", ["conv", "dense", "padded_conv", "depthwise"])
def test_absorption_is_exact_and_stops_at_padding(sink, activation):
    g = Graph()
    x = pointwise(g, g.input(IMAGE), activation=activation, offset=20)
    model = g.outputs(SINKS[sink](g, x, np.ones(WIDTH, "f4"))).bytes()
    assert rewritten(absorb_biases, model)[0] == (sink in ("conv", "dense"))


@pytest.mark.parametrize("kind", ["RELU", "RELU6"])
@pytest.mark.parametrize("exposed", [False, True])
def test_an_activation_is_fused_unless_its_input_is_needed(kind, exposed):
    g = Graph()
    x = pointwise(g, g.input(IMAGE), sizes=4)
    _, new = rewritten(fuse_activations, g.outputs(g.op(kind, [x]), *[x][:exposed]).bytes())
    assert (kind in kinds(new)) == exposed


@pytest.mark.parametrize("kind", ["SQUARE", "SQUARED_DIFFERENCE", "HARD_SWISH"])
def test_lowering_is_exact_and_runs_in_int16(kind):
    g = Graph()
    x = pointwise(g, g.input(IMAGE), sizes=2)
    operands = [x, g.weights(WIDTH)] if kind == "SQUARED_DIFFERENCE" else [x]
    model = g.outputs(g.op(kind, operands)).bytes()
    assert kind not in kinds(rewritten(lower_ops, model, A16, target="npu")[1])
    samples = inputs_for(model)
    result = Quantizer(model, "npu").quantize(A16, calibration=samples).to_bytes()
    assert min(quality(model, result, samples[:2], runtime) for runtime in LITERT) > 32


@pytest.mark.parametrize("seed", range(24))
def test_random_graphs_keep_their_float_outputs(seed):
    model, rng = random_graph(seed), np.random.default_rng(seed)
    samples = inputs_for(model, 4)
    rules = [
        Rule.static(algorithm=("AWQ", "HADAMARD", "MSE")[seed % 3]),
        Rule.dynamic(algorithm="AWQ", regex=f"{seed % 10};"),
    ]
    target = "npu" if seed % 4 == 3 else "cpu"
    draft = planned(
        model, rules[: 1 + (target == "cpu")], samples, target, lambda op: rng.random() < 0.3
    )
    for rewrite in (
        fuse_activations,
        absorb_biases,
        balance_channels,
        lower_ops,
        scale_columns,
        rotate_columns,
    ):
        draft = rewrite(draft)
    assert_same_floats(model, draft.plan, samples)


@pytest.mark.parametrize("seed", range(100, 108))
def test_random_graphs_quantize_well(seed):
    model = random_graph(seed)
    samples = inputs_for(model)
    quantizer = Quantizer(model, ("cpu", "npu")[seed % 2])
    result = quantizer.quantize(A8, calibration=samples, algorithm=(None, "GPTQ")[seed % 4 // 2])
    for runtime in LITERT:
        assert quality(model, result.to_bytes(), samples[:3], runtime) > 12


@pytest.mark.parametrize("hard_swish", [False, True])
def test_k4_uneven_channels_are_found_and_mended(hard_swish):
    g = Graph()
    sizes = spread(g)
    x = pointwise(g, g.input(IMAGE), sizes, activation=0 if hard_swish else RELU, name="uneven")
    x = g.op("HARD_SWISH", [x], name="uneven_too") if hard_swish else x
    model = g.outputs(depthwise(g, x, sizes)).bytes()
    samples, held_out = inputs_for(model, 32), inputs_for(model, first=100)
    if hard_swish:
        samples[5][0][0, 2, 2, 3] = 100
    plain, mended = (
        Quantizer(model).quantize(A8, calibration=samples, exact=exact) for exact in (True, False)
    )
    gain = quality(model, mended.to_bytes(), held_out) - quality(model, plain.to_bytes(), held_out)
    assert gain > 6
    assert hard_swish or "uneven" in plain.compare(held_out).layers[0].scope
    assert_same_floats(model, mended.plan, held_out)


def test_k1_scores_survive_beside_boxes():
    g = Graph()
    x = g.input([12, WIDTH])
    boxes = g.dense(x, 80 * g.weights(4, WIDTH), np.full(4, 320, "f4"))
    scores = g.op("LOGISTIC", [g.dense(x, g.weights(4, WIDTH))])
    joined = g.op("CONCATENATION", [boxes, scores], [12, 8], fb.ConcatenationOptionsT(1), "joined")
    model = g.outputs(joined).bytes()
    samples = inputs_for(model)
    for target in ("cpu", "npu"):
        result = Quantizer(model, target).quantize(A8, calibration=samples)
        assert "very different sizes" in result.summary()
        for runtime in LITERT:
            error = run(result.to_bytes(), samples[0], runtime)[0] - run(model, samples[0])[0]
            assert np.abs(error[:, 4:]).max() < 0.03
    exact = Quantizer(model).quantize(A8, calibration=samples, exact=True)
    assert any("joined" in warning and "level" in warning for warning in exact.warnings)


def test_a_tensor_takes_the_gains_of_one_group_only():
    g = Graph()
    sizes, x = spread(g), g.input(IMAGE)
    early, late = pointwise(g, x, sizes), pointwise(g, x, sizes)
    joined = add(g, early, g.op("LEAKY_RELU", [late], options=fb.LeakyReluOptionsT(0.2)))
    model = g.outputs(pointwise(g, joined, undone=sizes)).bytes()
    assert rewritten(balance_channels, model, is_fragile=lambda op: op.kind == "LEAKY_RELU")[0]


def test_scaling_widens_no_weights_that_the_recipe_leaves_alone():
    model = sandwich("float16")
    rules = [Rule.dynamic(algorithm="AWQ", operation="CONV_2D")]
    assert kinds(rewritten(scale_columns, model, rules)[1]).count("DEQUANTIZE") == 2
