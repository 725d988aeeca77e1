"""Each kind of output is judged by what it is for, on a healthy and on a ruined model."""

import json

import numpy as np
import pytest
from builder import Graph, fb
from flatbuffers import flexbuffers
from runtimes import run

from tflite_quantizer import AccuracyError, Quantizer, compare
from tflite_quantizer.auto.goal import Goal

pytestmark = pytest.mark.filterwarnings("ignore::tflite_quantizer.QuantizerWarning")


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def floats(*values):
    return np.array(values, np.float32)


def head(g, shape, error=0.0, gain=1.0, bias=0.0, name=None):
    """A dense layer that gives `gain * (signal + error * noise) + bias`. Its own input holds the
    signal and the noise side by side, so a test sets the error of an output exactly."""
    *rows, width = shape
    eye, gain = np.eye(width), np.broadcast_to(gain, width)[:, None]
    weights = (gain * np.hstack([eye, eye * error])).astype(np.float32)
    bias = np.full(width, bias, np.float32)
    return g.dense(g.input([*rows, 2 * width]), weights, bias, name)


def with_noise(signal, seed=7):
    return np.concatenate([signal, noise(*signal.shape, seed=seed)], -1, dtype=np.float32)


def judged(build, error, *signals, **options):
    """The JSON of `compare` for `build(g, error)` against `build(g, 0)`."""
    models = [(g := Graph()).outputs(*build(g, e)).bytes() for e in (0, error)]
    data = [list(sample) for sample in zip(*map(with_noise, signals), strict=True)]
    found = compare(*models, data, layer_samples=0, **options).to_json()
    return json.loads(json.dumps(found, allow_nan=False))


def worst(report):
    return report["grade"], report["findings"][0]["output"], report["findings"][0]["kind"]


def softmax(g, x, name="y"):
    return g.op("SOFTMAX", [x], options=fb.SoftmaxOptionsT(1.0), name=name)


def join(g, *parts):
    shape = [*g.shape(parts[0])[:-1], sum(g.shape(part)[-1] for part in parts)]
    return g.op("CONCATENATION", parts, shape, fb.ConcatenationOptionsT(-1), "y")


SCORES = {
    "logits": lambda g, e: [head(g, [1, 10], e, 3, name="y")],
    "shifted logits": lambda g, e: [head(g, [1, 10], e, 3, 500, "y")],
    "softmax": lambda g, e: [softmax(g, head(g, [1, 10], e, 3))],
    "log softmax": lambda g, e: [g.op("LOG_SOFTMAX", [head(g, [1, 10], e, 3)], name="y")],
    "sigmoids": lambda g, e: [g.op("LOGISTIC", [head(g, [1, 10], e, 3)], name="y")],
}


@pytest.mark.parametrize("build", SCORES.values(), ids=SCORES)
@pytest.mark.parametrize(("error", "grade"), [(0.02, "good"), (1.5, "poor")])
def test_scores(build, error, grade):
    report = judged(build, error, noise(64, 1, 10))
    assert worst(report) == (grade, "y", "scores")
    assert (report["kl"] < 0.01, report["agreement"] > 0.9) == (grade == "good",) * 2


def test_logits_that_only_shift_are_whole():
    report = judged(lambda g, e: [head(g, [1, 10], 0, 3, e, "y")], 9, noise(32, 1, 10))
    assert report["sqnr_db"] < -9 and (report["grade"], report["agreement"]) == ("good", 1)


@pytest.mark.parametrize(("error", "grade"), [(0.02, "good"), (1, "poor")])
def test_one_sigmoid(error, grade):
    signal = noise(200, 1, 1)
    report = judged(
        lambda g, e: [g.op("LOGISTIC", [head(g, [1, 1], e, 3)], name="y")], error, signal
    )
    assert worst(report) == (grade, "y", "scores")
    moved = signal + error * with_noise(signal)[..., 1:]
    assert report["agreement"] == pytest.approx(np.mean((signal > 0) == (moved > 0)))


def test_ruined_scores_speak_although_another_output_has_a_lower_sqnr():
    def build(g, e):
        return [head(g, [1, 32], e / 30, 0.3, name="a"), head(g, [1, 10], e, 3, 900, "b")]

    report = judged(build, 1.5, noise(64, 1, 32), noise(64, 1, 10))
    a, b = (output["sqnr_db"] for output in report["outputs"])
    assert report["sqnr_db"] == a == pytest.approx(26, abs=0.5) and b > 45
    assert worst(report) == ("poor", "b", "scores") and report["agreement"] < 0.5


@pytest.mark.parametrize("as_float", [False, True])
@pytest.mark.parametrize(("error", "grade"), [(0.02, "good"), (2, "poor")])
def test_indices(error, grade, as_float):
    """The likely classes are neighbours with high numbers, so the SQNR is high either way."""

    def build(g, e):
        x = head(g, [1, 100], e, 1, np.where(np.arange(100) < 95, -99, 0))
        y = g.op("ARG_MAX", [x, np.int32(1)], [1], fb.ArgMaxOptionsT(2), "i", "int32")
        return [g.op("CAST", [y]) if as_float else y]

    signal = noise(100, 1, 100)
    report = judged(build, error, signal)
    moved = signal + error * with_noise(signal)[..., 100:]
    share = np.mean(signal[..., 95:].argmax(-1) == moved[..., 95:].argmax(-1))
    assert worst(report)[::2] == (grade, "indices") and report["sqnr_db"] > 30
    assert report["agreement"] == pytest.approx(share)


@pytest.mark.parametrize("width", [1, 3, 24])
@pytest.mark.parametrize(("error", "grade"), [(0.03, "good"), (0.7, "poor")])
def test_a_regression_is_judged_against_its_spread(width, error, grade):
    report = judged(
        lambda g, e: [head(g, [1, width], e, 0.5, 300, "y")], error, noise(99, 1, width)
    )
    assert worst(report) == (grade, "y", "regression") and report["sqnr_db"] > 55
    assert report["quality_db"] == pytest.approx(-20 * np.log10(error), abs=1.5)


@pytest.mark.parametrize(("error", "grade"), [(0.001, "good"), (0.25, "poor")])
def test_a_regression_whose_targets_have_offsets_of_their_own(error, grade):
    """Their distance from each other is no information, and neither is the largest of them."""

    def build(g, e):
        return [head(g, [1, 3], 4 * e, 1, floats(20, 26, 32), "y")]

    assert judged(build, error, noise(99, 1, 3))["grade"] == grade


@pytest.mark.parametrize(("error", "grade"), [(0.03, "good"), (1, "fair")])
def test_many_targets_with_offsets_of_their_own(error, grade):
    offsets = np.linspace(0, 900, 24)
    report = judged(lambda g, e: [head(g, [1, 24], e, 1, offsets)], error, noise(64, 1, 24))
    assert report["grade"] == grade and report["sqnr_db"] > 50


def test_four_values_show_a_spread():
    report = judged(lambda g, e: [head(g, [1, 1], e, 5, 300)], 1, noise(4, 1, 1))
    assert report["grade"] == "poor" and report["sqnr_db"] > 35


@pytest.mark.parametrize(("error", "grade"), [(0.03, "good"), (1, "poor")])
def test_a_mask_is_neither_signal_nor_error(error, grade):
    def build(g, e):
        return [head(g, [1, 30], e, 0.2, [0] * 28 + [-1e4 if e else -1e9] * 2)]

    report = judged(build, error, noise(32, 1, 30))
    assert report["grade"] == grade
    assert report["quality_db"] == pytest.approx(-20 * np.log10(error), abs=1.5)


def capped(g, x, cap):
    return g.op("MINIMUM", [x, floats(cap)], name="y")


@pytest.mark.parametrize(("cap", "grade"), [(11.9, "good"), (5, "poor")])
def test_the_peaks_of_a_sparse_map(cap, grade):
    signal = noise(16, 64, 64)
    signal[::2, 9, 9] = 12
    report = judged(
        lambda g, e: [capped(g, head(g, [64, 64], gain=30), 30 * (e or 99))], cap, signal
    )
    assert report["grade"] == grade and report["sqnr_db"] > 20
    assert ("8 of 8 peaks lost" in report["findings"][0]["detail"]) == (grade == "poor")


@pytest.mark.parametrize("classes", [1, 2])
@pytest.mark.parametrize(("cap", "grade"), [(8, "good"), (-1, "poor")])
def test_rare_events(classes, cap, grade):
    signal = noise(200, 1, classes) / 3
    signal[..., 0] += np.where(np.arange(200) % 40, -4, 5)[:, None]

    def build(g, e):
        x = g.op("MINIMUM", [head(g, [1, classes], e and 0.02), floats(e or 99, 99)[:classes]])
        return [softmax(g, x) if classes > 1 else g.op("LOGISTIC", [x], name="y")]

    report = judged(build, cap, signal)
    assert report["grade"] == grade and report["agreement"] >= 0.975


@pytest.mark.parametrize(
    ("errors", "grade", "part"),
    [((0.01, 0.02), "good", "scores"), ((0, 1.5), "poor", "scores"), ((1, 0), "poor", "boxes")],
)
def test_each_part_of_a_join(errors, grade, part):
    def build(g, e):
        boxes = head(g, [20, 4], e * errors[0], 50, 320, "boxes")
        scores = g.op("LOGISTIC", [head(g, [20, 3], e * errors[1], 2)], name="scores")
        return [join(g, boxes, scores)]

    report = judged(build, 1, noise(8, 20, 4), noise(8, 20, 3))
    assert (report["grade"], report["findings"][0]["part"]) == (grade, part)
    assert report["sqnr_db"] > 15 and report["outputs"][0]["kind"] == "join"


# Sixteen boxes that do not touch, as centre and size.
ANCHORS = floats(*[(y, x, 0.2, 0.2) for y, x in np.ndindex(4, 4)]) * floats(0.25, 0.25, 1, 1)
ANCHORS += floats(0.125, 0.125, 0, 0)


def post_process(g, box_error, score_error):
    boxes = head(g, [1, 16, 4], box_error)
    scores = g.op("LOGISTIC", [head(g, [1, 16, 3], score_error)])
    options = {"max_detections": 10, "max_classes_per_detection": 1, "num_classes": 3}
    options |= {"nms_score_threshold": 0.3, "nms_iou_threshold": 0.5}
    options |= {"y_scale": 10.0, "x_scale": 10.0, "h_scale": 10.0, "w_scale": 10.0}
    outputs = [g.tensor(shape) for shape in ([1, 10, 4], [1, 10], [1, 10], [1])]
    packed = list(flexbuffers.Dumps(options))
    g.add("TFLite_Detection_PostProcess", [boxes, scores, ANCHORS], outputs, customOptions=packed)
    return outputs


def suppression(g, box_error, score_error):
    corners = np.hstack([ANCHORS[:, :2] - 0.1, ANCHORS[:, :2] + 0.1])
    offsets = g.reshape(head(g, [1, 16, 4], box_error, 0.02), [16, 4])
    boxes = g.op("ADD", [offsets, corners], options=fb.AddOptionsT())
    scores = g.op("LOGISTIC", [head(g, [1, 16, 3], score_error)])
    best = g.op("REDUCE_MAX", [scores, [0, 2]], [16], fb.ReducerOptionsT())
    classes = g.op("ARG_MAX", [scores, np.int32(2)], [1, 16], fb.ArgMaxOptionsT(2), dtype="int32")
    chosen, count = g.tensor([10], dtype="int32"), g.tensor([], dtype="int32")
    limits = [np.int32(10), np.float32(0.5), np.float32(0.3)]
    g.add("NON_MAX_SUPPRESSION_V4", [boxes, best, *limits], [chosen, count])
    return [
        g.op("GATHER", [boxes, chosen], [10, 4], fb.GatherOptionsT()),
        g.op("GATHER", [best, chosen], [10], fb.GatherOptionsT()),
        g.op("GATHER", [classes, chosen], [1, 10], fb.GatherOptionsT(1), dtype="int32"),
        count,
    ]


def objects(empty=0):
    """Six objects in each picture, with scores so near that their order is chance."""
    rng, scores = np.random.default_rng(0), np.full((16, 1, 16, 3), -4.0)
    for picture in scores[empty:]:
        picture[0, rng.permutation(16)[:6], rng.integers(3, size=6)] = rng.normal(2, 0.03, 6)
    return noise(16, 1, 16, 4), scores


@pytest.mark.parametrize("detector", [post_process, suppression])
@pytest.mark.parametrize("empty", [0, 10])
def test_detections_in_another_order_are_whole(detector, empty):
    report = judged(lambda g, e: detector(g, e, e), 0.05, *objects(empty))
    assert worst(report)[::2] == ("good", "detections") and report["agreement"] == 1
    assert report["sqnr_db"] < 10


@pytest.mark.parametrize("detector", [post_process, suppression])
@pytest.mark.parametrize("errors", [(6, 0), (0, 8)], ids=["boxes", "classes"])
def test_ruined_detections(detector, errors):
    report = judged(lambda g, e: detector(g, e * errors[0], e * errors[1]), 1, *objects())
    assert worst(report)[::2] == ("poor", "detections") and report["agreement"] < 0.6


@pytest.mark.parametrize("detector", [post_process, suppression])
def test_a_detector_that_finds_nothing_either_way(detector):
    assert judged(lambda g, e: detector(g, e, e), 0.05, *objects(16))["grade"] == "good"


def stepper(live_error=0.0, idle_error=0.0, caches=1):
    """One step of a decoder. The logits read half of the first cache's columns, and only the rows
    of earlier steps. The rest of the caches has no effect."""
    g = Graph()
    x, at = g.input([1, 32], "x"), g.input([2], "at", "int32")
    given, made = [g.input([4, 32], f"in{n}") for n in range(caches)], []
    for n, cache in enumerate(given):
        errors = np.repeat(floats(live_error, idle_error), 16)[:, None]
        row = g.dense(x, g.weights(32, 32) + errors * g.weights(32, 32))
        made.append(g.op("DYNAMIC_UPDATE_SLICE", [cache, row, at], name=f"out{n}"))
    reads = g.weights(10, 128) * np.tile(np.repeat(floats(9, 0), 16), 4)
    past, now = g.dense(g.reshape(given[0], [1, 128]), reads), g.dense(x, g.weights(10, 32))
    return g.outputs(*made, g.op("ADD", [past, now], options=fb.AddOptionsT(), name="y")).bytes()


def steps(model, caches=1, count=32):
    samples, state = [], [np.zeros((4, 32), np.float32)] * caches
    for step, x in enumerate(noise(count, 1, 32)):
        samples.append([x, np.array([step % 4, 0], np.int32), *state])
        state = run(model, samples[-1])[:-1]
    return samples


@pytest.mark.parametrize(
    ("errors", "grade"), [((0.01, 0.01), "good"), ((0, 3), "good"), ((3, 0), "poor")]
)
def test_a_cache_counts_through_its_effect(errors, grade):
    report = compare(stepper(), stepper(*errors), steps(stepper()), layer_samples=0).to_json()
    assert worst(report)[:2] == (grade, "y")
    assert report["outputs"][0]["kind"] == "state"


def test_features_beside_an_input_are_no_cache():
    def build(g, e):
        return [join(g, g.input([1, 32]), head(g, [1, 8], e, 0.3)), head(g, [1, 8], name="b")]

    signals = noise(16, 1, 16), noise(16, 1, 8), noise(16, 1, 8)
    assert worst(judged(build, 3, *signals)) == ("poor", "y", "regression")


def test_the_check_and_auto_go_by_the_logits_and_not_by_the_caches():
    samples = steps(model := stepper(caches=12), 12, 16)
    plain = Quantizer(model).quantize(calibration=samples)
    assert plain.plan.check.output == "y" and "'y' has" in plain.summary()
    found = Quantizer(model).auto(samples, max_size=plain.size)
    assert "'y' has" in found.summary().splitlines()[-1]
    scores = [
        compare(model, stepper(*errors, 12), samples, layer_samples=0).score
        for errors in ((0.01, 0), (0.01, 3), (0.02, 0))
    ]
    fine, idle, live = map(Goal.of("1MB", None, None).error, scores)
    assert idle == fine > 0 and live == pytest.approx(4 * fine, rel=0.05)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("gain", [0.1, 3], ids=["regression", "logits"])
def test_nan_is_the_worst(bad, gain):
    def build(g, e):
        bias = floats(*[0] * 9, e and bad)
        return [head(g, [1, 10], 5 * e, name="a"), head(g, [1, 10], 0, gain, bias, "b")]

    report = judged(build, 1, noise(8, 1, 10), noise(8, 1, 10))
    assert worst(report)[:2] == ("poor", "b") and "NaN" in report["findings"][0]["detail"]


@pytest.mark.parametrize(("gain", "kind"), [(0.2, "regression"), (3, "scores")])
def test_names_decide_nothing(gain, kind):
    reports = [
        judged(lambda g, e, n=name: [head(g, [1, 10], e, gain, 5, n)], 0.2, noise(16, 1, 10))
        for name in ("y", "logits", "kv_cache_0", "boxes", "class_ids")
    ]
    assert {worst(report)[2] for report in reports} == {kind}
    assert len({report["quality_db"] for report in reports}) == 1


def test_the_check_compare_and_auto_use_the_same_words():
    g = Graph()
    model = g.outputs(g.dense(g.input([8, 64]), g.weights(64, 64) / 9, name="y")).bytes()
    quantizer, samples = Quantizer(model), noise(32, 8, 64)
    found = quantizer.auto(samples, min_sqnr=15)
    reports = found.to_json()["check"], found.compare(samples).to_json(), found.to_json()
    assert len({(report["grade"], report["verdict"]) for report in reports}) == 1
    lines = [*found.summary().splitlines()[-2:], found.compare(samples).summary().splitlines()[0]]
    assert all(reports[0]["verdict"] in line and "'y' has " in line for line in lines)
    with pytest.raises(AccuracyError, match=r"cannot be met.*'y' has "):
        quantizer.auto(samples, max_size=100)
