"""GPTQ and activation-aware scaling on awkward data and on awkward graphs."""

from operator import attrgetter

import numpy as np
import pytest
from builder import SAME, VALID, Graph, fb
from op_models import accumulator, add, branches, composite, loop, samples_for
from rewrite_models import f32, inputs_for, quality
from runtimes import LITERT, MODELS, interpreter, kinds, run, sqnr, unpack

from tflite_quantizer import DataError, Quantizer, Rule
from tflite_quantizer.execution import batches
from tflite_quantizer.passes import fitting, solving
from tflite_quantizer.planning import columns

DECODER = (MODELS / "decoder.tflite").read_bytes()
FOUR_BITS = [Rule.weight_only(4)]


def gain(model, samples, held_out, recipe=FOUR_BITS):
    """Of GPTQ over min-max, in dB."""
    plain = Quantizer(model).quantize(recipe).to_bytes()
    fitted = Quantizer(model).quantize(recipe, algorithm="GPTQ", calibration=samples).to_bytes()
    return quality(model, fitted, held_out) - quality(model, plain, held_out)


def copies(model, shape):
    """How many buffers hold a tensor of this shape."""
    unpacked = unpack(model)
    tensors = (t for graph in unpacked.subgraphs for t in graph.tensors)
    stored = (t for t in tensors if unpacked.buffers[t.buffer].data is not None)
    return len({t.buffer for t in stored if sorted(t.shape) == sorted(shape)})


def convolution(kind, padding, stride, kernel, dilation=1, groups=1, trim=0):
    g, sides = Graph(), (7, 6)
    x, strides = g.input([2, *sides, 4]), (stride, 1 + stride % 3)
    reaches = [(size - 1) * dilation + 1 for size in kernel]
    weights = g.weights(*((1, *kernel, 8) if "DEPTH" in kind else (8, *kernel, 4 // groups)))
    geometry = list(zip(sides, strides, reaches, strict=True))
    if kind == "TRANSPOSE_CONV":
        sizes = [
            n * s - min(trim, s - 1) if padding == SAME else (n - 1) * s + r for n, s, r in geometry
        ]
        inputs = [[2, *sizes, 8], weights, x]
        options = fb.TransposeConvOptionsT(padding, *strides[::-1])
    else:
        sizes = [-(-n // s) if padding == SAME else (n - r) // s + 1 for n, s, r in geometry]
        inputs = [x, weights, np.zeros(8, f32)]
        options = fb.Conv2DOptionsT(padding, *strides[::-1], 0, dilation, dilation)
        if "DEPTH" in kind:
            options = fb.DepthwiseConv2DOptionsT(padding, *strides[::-1], 2, 0, dilation, dilation)
    return g.outputs(g.op(kind, inputs, [2, *sizes, 8], options)).bytes()


@pytest.mark.parametrize("padding", [SAME, VALID])
@pytest.mark.parametrize(("stride", "kernel"), [(1, (3, 2)), (2, (3, 3)), (3, (1, 2))])
@pytest.mark.parametrize(
    ("kind", "features"),
    [
        ("CONV_2D", {}),
        ("CONV_2D", {"dilation": 2}),
        ("CONV_2D", {"groups": 2}),
        ("DEPTHWISE_CONV_2D", {"dilation": 2}),
        ("TRANSPOSE_CONV", {}),
        ("TRANSPOSE_CONV", {"trim": 1}),
    ],
)
def test_vectors_are_what_the_kernels_multiply(kind, features, stride, kernel, padding):
    model = convolution(kind, padding, stride, kernel, **features)
    (decision,), (x,) = (
        Quantizer(model).plan(FOUR_BITS, exact=True).decisions,
        *inputs_for(model, 1),
    )
    vectors = columns.vectors(decision, columns.source_of(decision), x, 10**6, 0)
    rows = decision.weights[0].rows().reshape(len(vectors), -1, vectors.shape[2])
    products = np.einsum("gnk,grk->ngr", vectors, rows).reshape(-1, 8)
    assert sqnr(run(model, x, "builtin")[0].reshape(-1, 8), products) > 100


def one_layer(rows=32):
    g = Graph()
    return g.outputs(g.dense(g.input([rows, 64]), g.weights(32, 64), g.weights(32) / 8)).bytes()


def correlated(model, first=0, count=8, rank=8):
    mixing = np.random.default_rng(1).standard_normal((rank, 64), f32)
    return [[x[..., :rank] @ mixing] for (x,) in inputs_for(model, count, first)]


@pytest.mark.parametrize("flaw", ["singular", "dead", "huge_first_token"])
def test_gptq_copes_with_awkward_inputs(flaw):
    model = one_layer()
    samples, held_out = correlated(model), correlated(model, 50)
    for (x,) in samples + held_out if flaw == "dead" else ():
        x[:, ::3] = 0
    for (x,) in samples if flaw == "huge_first_token" else ():
        x[0, :2] = 3000
    assert gain(model, samples, held_out) > 5


@pytest.mark.parametrize("size", [0, 1])
def test_gptq_does_little_harm_with_one_vector(size):
    model = one_layer(rows=1)
    samples = [[size * x] for (x,) in inputs_for(model, 1)]
    assert gain(model, samples, inputs_for(model, 32, 50)) > -3


def test_gptq_refuses_saved_statistics(tmp_path):
    quantizer = Quantizer(model := one_layer())
    quantizer.calibrate(inputs_for(model)).save(path := tmp_path / "statistics.npz")
    with pytest.raises(DataError, match="samples themselves"):
        quantizer.quantize(FOUR_BITS, algorithm="GPTQ", calibration=path)


def test_gptq_improves_a_tied_decoder():
    samples, held_out = (inputs_for(DECODER, 32, n, indices_below=128) for n in (0, 50))
    assert gain(DECODER, samples, held_out, [Rule.dynamic(4)]) > 1.5


def tied_through_a_transpose():
    g = Graph()
    table = g.constant(g.weights(128, 32))
    x = g.op("EMBEDDING_LOOKUP", [g.input([8], dtype="int32"), table], [8, 32])
    head = g.op("TRANSPOSE", [table, [1, 0]], [32, 128])
    return g.outputs(g.op("BATCH_MATMUL", [x, head], [8, 128], fb.BatchMatMulOptionsT())).bytes()


@pytest.mark.parametrize("algorithm", ["MSE", "GPTQ", "AWQ", "HADAMARD", "HADAMARD+GPTQ"])
@pytest.mark.parametrize(
    ("model", "recipe"),
    [
        (DECODER, "dynamic_wi4b32_afp32"),
        (DECODER, "weight_only_wi4_afp32"),
        (DECODER, "static_wi4_ai8"),
        (DECODER, "static_wi4_ai16"),
        (tied_through_a_transpose(), "dynamic_wi8_afp32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tied_table_is_stored_once(model, recipe, algorithm):
    samples = inputs_for(model, indices_below=128)
    result = Quantizer(model).quantize(recipe, algorithm=algorithm, calibration=samples).to_bytes()
    assert copies(result, [128, 32]) == copies(model, [128, 32])
    least = 35 if "wi8" in recipe else 13 if "GPTQ" in algorithm else 9
    assert min(quality(model, result, samples, runtime) for runtime in LITERT) > least


@pytest.mark.parametrize("build", [loop, branches, composite])
@pytest.mark.parametrize("rule", [Rule.weight_only(4), Rule.static(4)], ids=["float", "static"])
def test_weights_inside_called_subgraphs_are_fitted(build, rule):
    model = build()
    samples = samples_for(model)
    result = Quantizer(model).quantize([rule], algorithm="GPTQ", calibration=samples)
    weighted = [decision for decision in result.plan.decisions if decision.weights]
    assert all("GPTQ" in d.describe() for d in weighted)
    assert min(quality(model, result.to_bytes(), samples, runtime) for runtime in LITERT) > 14


def test_gptq_fits_a_stateful_model():
    model, x = accumulator(), np.random.default_rng(0).random((40, 1, 16), f32)
    result = Quantizer(model).quantize(FOUR_BITS, algorithm="GPTQ", calibration=x)
    runners = [interpreter(m).get_signature_runner() for m in (model, result.to_bytes())]
    assert "GPTQ" in result.summary()
    assert sqnr(*([[*runner(x=row).values()] for row in x] for runner in runners)) > 22


def two_signatures(shorter):
    first = Graph()
    arrays = (
        first.weights(48, 64) * np.geomspace(0.1, 10, 48, dtype=f32)[:, None],
        first.weights(40, 48),
    )
    buffers = [first.buffer(array) for array in arrays]
    for g, key in ((first, "a"), (Graph(first), "b")):
        up, down = (g.tensor(a.shape, buffer=b) for a, b in zip(arrays, buffers, strict=True))
        x = g.op("RELU", [g.dense(g.input([16, 64]), up)])
        g.outputs(x if shorter and key == "a" else g.dense(x, down), signature=key)
    return first.bytes()


@pytest.mark.parametrize("algorithm", ["AWQ", "GPTQ"])
@pytest.mark.parametrize("sampled", ["ab", "b"])
@pytest.mark.parametrize("shorter", [False, True])
def test_signatures_keep_sharing_their_weights(shorter, sampled, algorithm):
    model = two_signatures(shorter)
    samples = {key: [{"x": x} for (x,) in inputs_for(model)] for key in sampled}
    result = Quantizer(model).quantize([Rule.dynamic(4)], algorithm=algorithm, calibration=samples)
    result = result.to_bytes()
    assert copies(result, [48, 64]) == copies(result, [40, 48]) == 1
    assert kinds(result, 1).count("MUL") == 1 + shorter
    for key in "ab":
        expected, actual = (run(m, samples["b"][0], signature=key) for m in (model, result))
        assert sqnr([*expected.values()], [*actual.values()]) > 14


@pytest.mark.parametrize("beside", [False, True])
def test_a_weight_used_twice_is_not_fitted_to_one_use_alone(beside):
    g = Graph()
    shared, bias, x = g.constant(g.weights(64, 64)), g.weights(64) / 8, g.input([32, 64])
    later = g.op("SIN", [add(g, *[g.dense(x, shared, bias)] * 2)])
    model = g.outputs(g.dense(later, shared, bias), *[g.dense(later, g.weights(8, 64))][:beside])
    model = model.bytes()
    samples = [[x + 20] for (x,) in correlated(model)]
    plan = (
        Quantizer(model).quantize(FOUR_BITS, algorithm="GPTQ", calibration=samples, exact=True).plan
    )
    uses = [d for d in plan.decisions if d.weights]
    assert np.array_equal(uses[1].bias.floats(), bias)
    assert (uses[2].bias is not None) or not beside


def test_one_scale_for_a_weight_that_is_read_along_both_axes():
    g = Graph()
    shared, x = g.constant(g.weights(64, 64)), g.input([32, 64])
    other = g.op("BATCH_MATMUL", [x, shared], options=fb.BatchMatMulOptionsT())
    model = g.outputs(g.dense(x, shared), other).bytes()
    samples, rules = inputs_for(model), [Rule.static(8, "TENSORWISE")]
    result = Quantizer(model).quantize(rules, algorithm="GPTQ", calibration=samples, exact=True)
    assert quality(model, result.to_bytes(), samples) > 28


def test_scaling_refuses_bare_ranges():
    ranges = {"x": {"min": [-3.0], "max": [3.0]}}
    with pytest.raises(DataError, match="statistics of each channel"):
        Quantizer(one_layer()).quantize(FOUR_BITS, algorithm="AWQ", calibration=ranges)


@pytest.mark.parametrize("algorithm", ["AWQ", "HADAMARD"])
def test_changes_reach_the_right_rows_of_a_weight_of_several_tiles(algorithm):
    g = Graph()
    sizes = np.geomspace(0.4, 2.5, 1100, dtype=f32)
    x = g.dense(g.input([4, 512]), g.weights(1100, 512) * sizes[:, None])
    model = g.outputs(g.dense(x, g.weights(8, 1100) / sizes)).bytes()
    samples = inputs_for(model) if algorithm == "AWQ" else None
    result = Quantizer(model).quantize(
        [Rule.weight_only()], algorithm=algorithm, calibration=samples
    )
    assert quality(model, result.to_bytes(), inputs_for(model, 1)) > 28


@pytest.mark.parametrize(
    "recipe", ["dynamic_wi4b32_afp32", "dynamic_wi4_afp32", "weight_only_wi4_afp32"]
)
@pytest.mark.parametrize("width", [384, 352])
def test_a_wide_layer_is_fitted_in_pieces(width, recipe, monkeypatch):
    g, sizes = Graph(), []
    model = g.outputs(g.dense(g.input([8, width]), g.weights(16, width), g.weights(16))).bytes()
    rng = np.random.default_rng(0)
    data = np.repeat(rng.standard_normal((200, 8, width // 4)), 4, axis=-1) + 1
    regression = fitting.Moments.regression

    def watched(*arguments):
        sizes.append((found := regression(*arguments)).hessian.size)
        return found

    monkeypatch.setattr(solving, "HESSIAN_VALUES", 1 << 16)
    monkeypatch.setattr(fitting.Moments, "regression", watched)
    fitted, plain = (
        Quantizer(model).quantize(recipe, algorithm=key, calibration=data[:150]).compare(data[150:])
        for key in ("GPTQ", "MSE")
    )
    assert fitted.sqnr_db > plain.sqnr_db + 3 and 0 < max(sizes) <= 1 << 16


def test_large_activations_go_through_in_batches(monkeypatch):
    model, data = MODELS / "digits.tflite", MODELS / "digits.calib.npz"
    counts, inputs = [], fitting._Fitter.inputs

    def counted(self, layer):
        counts.append(len(pairs := list(inputs(self, layer))))
        return pairs

    def run_all():
        result = Quantizer(model).quantize("int4", calibration=data, check=False)
        return Quantizer(model).calibrate(data), result.compare(MODELS / "digits.eval.npz").sqnr_db

    whole, decibels = run_all()
    monkeypatch.setattr(batches, "WAITING_BYTES", 600_000)
    monkeypatch.setattr(fitting._Fitter, "inputs", counted)
    merged, in_batches = run_all()
    assert counts[1] == 64 and counts[-1] == 128 and in_batches > decibels - 1
    for place, seen in whole.tensors.items():
        assert (seen.low, seen.high, 128) == attrgetter("low", "high", "samples")(
            merged.tensors[place]
        )
