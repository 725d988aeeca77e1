"""Floats that are no signal stay exact: ids, class numbers, counts, clocks and running sums."""

import numpy as np
import pytest
from accuracy_helpers import drawn, is_static, normal
from builder import RELU, Graph, fb
from runtimes import assert_close, interpreter, sqnr, type_of
from signal_helpers import (
    RUNTIMES,
    F,
    add,
    cast,
    columns,
    dense,
    join,
    mul,
    pairs,
    planned,
    reasons,
    reduced,
    sub,
    worst,
)
from static_helpers import interface

from tflite_quantizer import Quantizer, RecipeError


def embedded(g, ids, rows=1000):
    table = g.weights(rows, 16) * 4
    found = g.op("GATHER", [table, cast(g, ids, "int32")], [*g.shape(ids), 16], fb.GatherOptionsT())
    return g.reshape(found, [1, 16 * g.shape(ids)[1]])


def float_ids(form):
    g = Graph()
    if form == "sliced":
        x = g.input([1, 12])
        features = join(g, embedded(g, columns(g, x, 0, 4)), dense(g, columns(g, x, 4, 8), 64))
    elif form == "reshaped":
        features = embedded(g, g.reshape(g.input([1, 4, 1]), [1, 4]))
    else:
        features = embedded(g, sub(g, g.input([1, 4]), F([1])))

    def draw(rng):
        ids = rng.integers(1, 1000, (1, 4)).astype(F)
        if form == "sliced":
            return np.hstack([ids, rng.standard_normal((1, 8))])
        return ids[..., None] if form == "reshaped" else ids

    return g.outputs(dense(g, features, 8, "y")).bytes(), draw


@pytest.mark.parametrize("target", ["cpu", "micro"])
@pytest.mark.parametrize("form", ["sliced", "reshaped", "shifted"])
def test_float_ids_find_their_rows(form, target):
    model, draw = float_ids(form)
    result = planned(model, draw, target)
    assert worst(model, result, draw) > 18  # Wrong rows give under 3 dB.
    assert is_static(result, "y")


def test_float_ids_cannot_be_an_int8_input():
    with pytest.raises(RecipeError, match=r"ids.*--io float32"):
        planned(*float_ids("sliced"), io="int8")


def test_a_signal_that_is_cast_to_an_index_is_still_quantized():
    g = Graph()
    y = cast(g, mul(g, dense(g, g.input([1, 16]), 8, "layer"), F([20])), "int32")
    result = planned(g.outputs(y).bytes(), normal(1, 16))
    assert is_static(result, "layer")
    assert "IDS" not in reasons(result)


def classifier(classes, form="plain"):
    """The class is the place of the largest input, so rounding cannot change it."""
    g = Graph()
    scores = g.dense(g.input([1, classes]), np.eye(classes, dtype=F))
    best = g.op("ARG_MAX", [scores, np.int32(1)], [1], fb.ArgMaxOptionsT(2), dtype="int32")
    y = g.reshape(cast(g, best), [1, 1])
    if form == "from one":
        y = add(g, y, F([1]))
    elif form == "joined":
        y = join(g, y, g.op("LOGISTIC", [columns(g, scores, 0, 4)]))
    elif form == "labels":
        labels = np.arange(classes, dtype=F)[::-1].copy()
        y = g.op("GATHER", [labels, best], [1], fb.GatherOptionsT())
    return g.outputs(y).bytes()


def one_of(classes, low, high):
    return lambda rng: rng.random((1, classes)) + 3 * np.eye(classes)[rng.integers(low, high)]


@pytest.mark.parametrize("target", ["cpu", "micro"])
@pytest.mark.parametrize("form", ["plain", "from one", "joined", "labels"])
@pytest.mark.parametrize(("classes", "shown"), [(10, 5), (100, 20), (400, 400), (400, 60)])
def test_class_numbers_are_exact_also_those_that_no_sample_showed(classes, shown, form, target):
    model = classifier(classes, form)
    result = planned(model, one_of(classes, 0, shown), target)
    for expected, actual in pairs(model, result, one_of(classes, 0, classes)):
        assert np.array_equal(expected[..., 0], actual[..., 0])
        assert np.abs(expected - actual).max() < 0.05


@pytest.mark.parametrize("form", ["plain", "from one", "joined", "labels"])
def test_class_numbers_are_exact_on_an_npu(form):
    model = classifier(100, form)
    result = planned(model, one_of(100, 0, 20), "npu")
    for expected, actual in pairs(model, result, one_of(100, 0, 100)):
        assert np.array_equal(expected[..., 0], actual[..., 0])
        assert np.abs(expected - actual).max() < 0.05


def test_a_cast_that_would_wrap_at_a_class_that_no_sample_showed_is_left_to_the_cpu():
    result = planned(classifier(400), one_of(400, 0, 60), "npu")
    assert worst(classifier(400), result, one_of(400, 0, 400)) == np.inf


def test_few_classes_fit_an_int8_output_and_many_are_refused():
    model = classifier(100)
    result = planned(model, one_of(100, 0, 20), "micro", io="int8")
    assert type_of(interface(result.to_bytes())[1]) == "INT8"
    assert worst(model, result, one_of(100, 0, 100)) == np.inf
    with pytest.raises(RecipeError, match=r"whole numbers.*--io int16"):
        planned(classifier(400), one_of(400, 0, 60), "micro", io="int8")


@pytest.mark.parametrize("target", ["cpu", "micro"])
def test_a_count_is_exact_also_beyond_the_samples(target):
    g = Graph()
    is_high = g.op(
        "GREATER", [g.dense(g.input([1, 200]), np.eye(200, dtype=F)), F([0.5])], dtype="bool"
    )
    model = g.outputs(reduced(g, "SUM", cast(g, is_high))).bytes()
    result = planned(model, lambda rng: 1.0 * (rng.random((1, 200)) < 0.3), target)
    assert worst(model, result, lambda rng: 1.0 * (rng.random((1, 200)) < 0.9)) == np.inf


def test_pixels_that_are_cast_to_float_are_a_signal():
    g = Graph()
    y = dense(g, cast(g, g.input([1, 16], dtype="int32")), 8, "y")
    result = planned(g.outputs(y).bytes(), lambda rng: rng.integers(100, size=(1, 16)))
    assert "WHOLE_NUMBERS" not in reasons(result)


def loop(kind):
    """A clock that ticks 300 times, or Newton's steps to a root, beside a layer."""
    g = Graph()
    condition, body = Graph(g), Graph(g)
    x = dense(g, g.input([1, 16]), 16, "before")
    (clock, _), (time, state) = ((h.input([1]), h.input([1, 16])) for h in (condition, body))
    if kind == "clock":
        goes_on = condition.op("LESS", [clock, F([3])], dtype="bool")
        body.outputs(add(body, time, F([0.01])), body.op("TANH", [state]), signature=None)
    else:
        goes_on = condition.op("GREATER", [clock, F([1e-4])], dtype="bool")
        new = add(body, mul(body, state, F([0.5])), body.weights(1, 16))
        change = reduced(body, "REDUCE_MAX", body.op("ABS", [sub(body, new, state)]))
        body.outputs(body.reshape(change, [1]), new, signature=None)
    condition.outputs(goes_on, signature=None)
    ends = [g.tensor([1]), g.tensor([1, 16])]
    g.add("WHILE", [F([kind != "clock"]), x], ends, fb.WhileOptionsT(1, 2))
    return g.outputs(ends[0], dense(g, ends[1], 8, "after")).bytes()


@pytest.mark.parametrize("target", ["cpu", "micro"])
@pytest.mark.parametrize("kind", ["clock", "convergence"])
def test_a_loop_ends_when_it_should(kind, target):
    model, draw = loop(kind), normal(1, 16)
    result = planned(model, draw, target)
    assert "LOOP_CONDITION" in reasons(result)  # Without that, the next lines may never end.
    assert is_static(result, "after")
    for expected, actual in pairs(model, result, draw, count=2):
        assert np.abs(expected - actual).max() < 1e-4
    assert worst(model, result, draw, output=1, count=2) > (25 if kind != "clock" else 5)


def stateful(kind):
    g = Graph()
    start, shape = Graph(g), [1, 8]

    def handle(h):
        return h.op("VAR_HANDLE", [], [], fb.VarHandleOptionsT("", "state"), dtype="resource")

    start.add("ASSIGN_VARIABLE", [handle(start), np.zeros(shape, F)], [])
    g.add("CALL_ONCE", [], [], fb.CallOnceOptionsT(start.index))
    x, variable = dense(g, g.input([1, 16]), 8, "layer"), handle(g)
    old = g.op("READ_VARIABLE", [variable], shape)
    new = {
        "counter": lambda: add(g, old, F([1])),
        "sum": lambda: add(g, old, x),
        "average": lambda: add(g, mul(g, old, F([0.995])), mul(g, x, F([0.005]))),
        "descent": lambda: sub(g, old, mul(g, sub(g, old, x), F([0.002]))),
        "descent to a goal": lambda: sub(g, old, mul(g, x, F([0.01]))),
        "recurrent": lambda: g.op("TANH", [add(g, dense(g, old, 8), x)]),
    }[kind]()
    g.add("ASSIGN_VARIABLE", [variable, new], [])
    return g.outputs(add(g, new, x) if kind == "counter" else new).bytes()


def after_steps(model, runtime):
    """The output after 400 calls. The interpreter keeps the variable between them."""
    inputs = [x for (x,) in drawn(normal(1, 16, mean=1), 400, seed=3)]
    if runtime == "micro":
        from tflite_micro import runtime as micro

        loaded = micro.Interpreter.from_bytes(model, arena_size=1 << 16)
        for x in inputs:
            loaded.set_input(x, 0)
            loaded.invoke()
        return loaded.get_output(0)
    runner = interpreter(model, runtime).get_signature_runner()
    return [next(iter(runner(x=x).values())) for x in inputs][-1]


@pytest.mark.parametrize("kind", ["counter", "sum", "average", "descent", "descent to a goal"])
@pytest.mark.parametrize("target", ["cpu", "micro"])
def test_a_variable_accumulates_far_beyond_the_samples(target, kind):
    model = stateful(kind)
    result = planned(model, normal(1, 16, mean=1), target, io="float32")
    for runtime in RUNTIMES[target]:
        assert sqnr(after_steps(model, runtime), after_steps(result.to_bytes(), runtime)) > 30


@pytest.mark.parametrize("kind", ["sum", "average"])
def test_what_accumulates_is_no_integer_output(kind):
    result = planned(stateful(kind), normal(1, 16, mean=1), "micro")
    assert [type_of(tensor) for tensor in interface(result.to_bytes())] == ["INT8", "FLOAT32"]


def test_a_bounded_recurrent_state_is_a_signal():
    assert "ACCUMULATES" not in reasons(planned(stateful("recurrent"), normal(1, 16, mean=1)))


def branching(nested=False):
    g = Graph()
    rare, usual = Graph(g), Graph(g)
    x = g.input([1, 16])
    rare.outputs(mul(rare, dense(rare, rare.input([1, 16]), 8), F([50])), signature=None)
    usual.outputs(dense(usual, usual.input([1, 16]), 8), signature=None)
    is_loud = g.op("GREATER", [g.reshape(reduced(g, "MEAN", x), [1]), F([2])], dtype="bool")
    given = dense(g, x, 16) if nested else x
    y = g.op("IF", [is_loud, given], [1, 8], fb.IfOptionsT(rare.index, usual.index))
    return g.outputs(dense(g, y, 8, activation=RELU) if nested else y).bytes()


@pytest.mark.parametrize("target", ["cpu", "micro"])
@pytest.mark.parametrize("nested", [False, True])
def test_a_branch_that_no_sample_reached_keeps_its_own_range(nested, target):
    model = branching(nested)
    result = planned(model, normal(1, 16), target)
    assert worst(model, result, normal(1, 16, mean=6)) > 25
    assert worst(model, result, normal(1, 16)) > 25


def test_branches_that_samples_reached_are_quantized():
    model = branching()
    result = planned(model, lambda rng: normal(1, 16, mean=4 * rng.integers(2))(rng))
    assert "UNREACHED_BRANCH" not in reasons(result)
    assert worst(model, result, normal(1, 16, mean=4)) > 25


@pytest.mark.parametrize("target", ["cpu", "micro"])
def test_positions_beyond_those_of_the_samples_stay_right(target):
    g = Graph()
    positions = g.op("CAST", [g.input([1, 1], "input_pos", "int32")])
    rates = np.geomspace(1, 0.01, 32, dtype=np.float32)
    angles = g.op("MUL", [positions, rates], [1, 32], fb.MulOptionsT())
    angles = g.op("ADD", [angles, rates], options=fb.AddOptionsT())
    model = g.outputs(g.dense(g.op("SIN", [angles]), g.weights(32, 32))).bytes()
    data = np.arange(100).reshape(-1, 1, 1)
    result = Quantizer(model, target).quantize("static_wi8_ai8", calibration=data)
    assert_close(model, result.to_bytes(), 25, np.int32([[400]]))
