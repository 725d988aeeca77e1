"""Loops, branches, state and signatures under static recipes, and graphs made at random."""

import re
import warnings

import numpy as np
import pytest
from builder import Graph, fb
from op_models import (
    ROWS,
    accumulator,
    add,
    branches,
    composite,
    handle,
    layer,
    loop,
    mul,
    samples_for,
)
from runtimes import (
    LITERT,
    assert_close,
    find,
    interpreter,
    kinds,
    run,
    sqnr,
    type_of,
    unpack,
    weight_types,
)
from static_helpers import A8, A16, RUNTIMES, assert_no_round_trip, result_of, seen, static
from weight_models import WEIGHT_MODELS

from tflite_quantizer import DataError, Quantizer, QuantizerError, QuantizerWarning, Rule

f32 = np.float32


def in_sequence(model, samples, runtime):
    runner = interpreter(model, runtime).get_signature_runner()
    return np.stack([next(iter(runner(x=x).values())) for x in samples])


def test_every_turn_of_a_loop_is_observed():
    model = loop(turns=4, gain=0.1)
    samples = samples_for(model)
    statistics = Quantizer(model).calibrate(samples)
    inside, last = (seen(statistics, model, name) for name in ("inside", "looped"))
    assert inside.samples == 4 * len(samples)
    assert inside.high > 100 * last.high


@pytest.mark.parametrize("build", [loop, branches, composite])
@pytest.mark.parametrize("outer", [8, 16, None])
@pytest.mark.parametrize("inner", [8, 16, None])
def test_a_subgraph_may_differ_in_type_from_its_caller(build, outer, inner):
    def rule(bits, regex):
        return Rule.static(activation_bits=bits, regex=regex) if bits else Rule.dynamic(regex=regex)

    model = build()
    rules = [Rule.static(regex="^t0"), rule(outer, "called|looped"), rule(inner, "inside|then")]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", QuantizerWarning)  # No model has all of these names.
        result = static(model, rules)
    assert_no_round_trip(result)
    for sample in samples_for(model)[:3]:
        assert_close(model, result, 22, sample)


def test_a_branch_that_never_ran_stays_float_and_is_listed():
    model = branches()
    x = samples_for(model)[0][1]
    result = result_of(model, A8, [[[0], x]])
    assert "calibration never reached it" in result.summary()
    quantized = result.to_bytes()
    activations = [type_of(find(quantized, "FULLY_CONNECTED", i).operands[0]) for i in (1, 2)]
    assert activations == ["INT8", "FLOAT32"]
    for choice in (0, 3):
        assert_close(model, quantized, 20, [np.int32([choice]), x])


def test_a_composite_that_the_runtime_may_replace_stays_float():
    model = composite("odml.some_kernel")
    result = static(model)
    assert type_of(find(result, "STABLEHLO_COMPOSITE").operands[0]) == "FLOAT32"
    assert_close(model, result, 25, samples_for(model)[0])


@pytest.mark.parametrize(("recipe", "decibels"), [(A8, 20), (A16, 35)])
def test_a_variable_has_the_range_of_the_whole_sequence(recipe, decibels):
    model, x = accumulator(), np.random.default_rng(0).random((50, 1, 16), f32)
    result = static(model, recipe, x)
    writes = [find(result, "ASSIGN_VARIABLE", index).operands[1] for index in (0, 1)]
    assert (
        len({(t.type, t.quantization.scale[0], t.quantization.zeroPoint[0]) for t in writes}) == 1
    )
    for runtime in LITERT:
        assert sqnr(in_sequence(model, x, runtime), in_sequence(result, x, runtime)) > decibels


@pytest.mark.parametrize("kind", ["UNIDIRECTIONAL_SEQUENCE_LSTM", "SVDF"])
def test_recurrent_state_carries_over_between_calls(kind):
    model = WEIGHT_MODELS[kind]["plain"]()
    x = [sample[0] for sample in samples_for(model, count=12)]
    result = static(model, A8, x)
    for runtime in LITERT:
        assert sqnr(in_sequence(model, x, runtime), in_sequence(result, x, runtime)) > 24


def test_signatures_that_share_a_variable_are_calibrated_in_turn():
    g = Graph()
    g.add("ASSIGN_VARIABLE", [handle(g), y := layer(g, g.input(ROWS))], [])
    g.outputs(y, signature="write")
    reader = Graph(g)
    stored = reader.op("READ_VARIABLE", [handle(reader)], ROWS)
    model = reader.outputs(add(reader, stored, reader.input(ROWS), "y"), signature="read").bytes()
    x = g.rng.standard_normal(ROWS, f32)
    result = static(model, A8, [("write", {"x": 10 * x}), ("read", {"x": x})])

    def after_writing(model, runtime):
        loaded = interpreter(model, runtime)
        loaded.get_signature_runner("write")(x=10 * x)
        return loaded.get_signature_runner("read")(x=x)["y"]

    for runtime in LITERT:
        assert sqnr(after_writing(model, runtime), after_writing(result, runtime)) > 28


def two_signatures():
    g = Graph()
    for graph, key in ((g, "first"), (Graph(g), "second")):
        b, a = graph.input(ROWS, "b"), graph.input(ROWS, "a")
        outputs = [layer(graph, a, "z"), layer(graph, b, "x"), add(graph, a, b, "y")]
        graph.outputs(*outputs, signature=key)
    g.metadata("notes", b"kept")
    a, b = g.rng.standard_normal((2, *ROWS), f32)
    return g.bytes(), {"first": [{"a": a, "b": 9 * b}], "second": [{"a": 50 * a, "b": b}]}


@pytest.mark.parametrize("io", ["float32", "int8", "uint8", "int16"])
def test_names_order_and_signatures_stay(io):
    def names(model):
        unpacked = unpack(model)
        sides = [(g, side) for g in unpacked.subgraphs for side in (g.inputs, g.outputs)]
        tensors = [[(g.tensors[i].name, list(g.tensors[i].shape)) for i in s] for g, s in sides]
        return tensors, interpreter(model).get_signature_list(), unpacked.metadata[0].name

    model, data = two_signatures()
    result = static(model, A8, data, io=io)
    assert names(result) == names(model)
    for key, (sample,) in data.items():
        assert_close(model, result, 30, sample, signature=key)


def test_a_signature_without_samples_stays_float_unless_its_interface_cannot():
    model, data = two_signatures()
    some = {"second": data["second"]}
    result = static(model, A8, some)
    assert "QUANTIZE" not in kinds(result, 0) and weight_types(result, subgraph=1) == ["INT8"] * 2
    assert_close(model, result, 30, data["first"][0], signature="first")
    with pytest.raises(DataError, match="Calibrate every signature"):
        static(model, A8, some, io="int8")


@pytest.mark.parametrize("io", ["float32", "int8", "uint8", "int16"])
@pytest.mark.parametrize("target", RUNTIMES)
def test_outputs_that_are_inputs_constants_repeats_or_read_again(target, io):
    g = Graph()
    x = g.input(ROWS)
    y = layer(g, x)
    model = g.outputs(y, x, g.constant(g.weights(4)), layer(g, y), y, signature=None).bytes()
    result = static(model, target=target, io=io)
    assert_close(model, result, 28, samples_for(model)[0], RUNTIMES[target])


UNARY = ["RELU", "RELU6", "TANH", "LOGISTIC", "ABS", "NEG", "HARD_SWISH", "ELU", "SIN", "SQUARE"]


def random_op(g, a, b):
    def halved(x):
        return g.op("SLICE", [x, [0, 8], [6, 16]], ROWS)

    choices = [
        lambda: layer(g, a),
        lambda: g.dense(a, g.weights(16, 16), activation=1),
        lambda: g.op(g.rng.choice(UNARY), [a]),
        lambda: g.op(g.rng.choice(UNARY), [a]),
        lambda: add(g, a, b),
        lambda: mul(g, a, b),
        lambda: add(g, a, g.weights(16)),
        lambda: g.op(g.rng.choice(["MAXIMUM", "MINIMUM"]), [a, b]),
        lambda: g.op("SOFTMAX", [a], options=fb.SoftmaxOptionsT(1.0)),
        lambda: halved(g.op("CONCATENATION", [a, b], [6, 32], fb.ConcatenationOptionsT(1))),
        lambda: halved(g.op("PAD", [a, np.int32([[0, 0], [12, 0]])], [6, 28])),
        lambda: g.reshape(g.op("TRANSPOSE", [a, [1, 0]], [16, 6]), ROWS),
        lambda: add(g, a, g.op("REDUCE_MAX", [b, [1]], [6, 1], fb.ReducerOptionsT(True))),
        lambda: g.op("BATCH_MATMUL", [a, g.weights(16, 16)], ROWS, fb.BatchMatMulOptionsT()),
    ]
    return choices[g.rng.integers(len(choices))]()


def random_rule(rng, regex):
    granularity, bits = rng.choice(["CHANNELWISE", "TENSORWISE"]), int(rng.choice([8, 16]))
    integer = Rule.static(8, granularity, activation_bits=bits, regex=regex)
    others = [Rule.dynamic(regex=regex), Rule.float16(regex=regex), Rule.no_quantize(regex)]
    return integer if regex == ".*" or rng.random() < 0.6 else others[rng.integers(3)]


@pytest.mark.filterwarnings("ignore::tflite_quantizer.QuantizerWarning")
@pytest.mark.parametrize("seed", range(150))
def test_a_random_graph_runs_right_or_is_refused(seed):
    g = Graph(seed=seed)
    rng, tensors = g.rng, [g.input(ROWS), g.input(ROWS)]
    tensors.append(layer(g, tensors[0]))
    for _ in range(rng.integers(2, 8)):
        tensors.append(random_op(g, *rng.choice(tensors[-3:], 2).tolist()))
    outputs = {tensors[-1], int(rng.choice(tensors[2:]))}
    model = g.outputs(*outputs).bytes()
    regexes = [".*", *(f"{digit};" for digit in rng.permutation(10)[: rng.integers(4)])]
    rules = [random_rule(rng, regex) for regex in regexes]
    target, io = rng.choice(["cpu", *RUNTIMES]), rng.choice(["float32", "int8", "uint8", "int16"])
    samples = samples_for(model, count=2)
    try:
        result = static(model, rules, samples, target, bool(rng.integers(2)), io=io)
    except QuantizerError as error:
        assert "fault in tflite-quantizer" not in str(error)
        assert target != "cpu" or re.search("nothing would be|static recipe|--io", str(error))
        return
    assert_no_round_trip(result)
    for runtime in RUNTIMES[target]:
        pairs = zip(run(model, samples[0]), run(result, samples[0], runtime), strict=True)
        for expected, actual in pairs:
            assert sqnr(expected, actual) > 12 or np.abs(expected - actual).max() < 0.05
