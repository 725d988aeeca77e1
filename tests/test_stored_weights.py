"""Weights as real models hold them: narrow, sparse, behind layout ops, shared or half done."""

import ml_dtypes
import numpy as np
import pytest
from accuracy_helpers import normal
from builder import Graph, fb
from contents import sparse, with_data_outside
from runtimes import (
    MODELS,
    assert_close,
    find,
    kinds,
    ops,
    random_inputs,
    run,
    type_of,
    weight_types,
)
from signal_helpers import dense, planned, worst

from tflite_quantizer import ModelError, Quantizer, RecipeError, Rule

RULES = [Rule.dynamic(), Rule.weight_only(), Rule.dynamic(4, "BLOCKWISE_32")]
every_rule = pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.form.describe())


def quantize(model, recipe="dynamic_wi8_afp32", **options):
    return Quantizer(model).quantize(recipe, **options).to_bytes()


def float16(g, values):
    return g.op("DEQUANTIZE", [values.astype(np.float16)], version=3)


def bfloat16(g, values):
    return g.op("CAST", [values.astype(ml_dtypes.bfloat16)])


def int8(g, values):
    scale = float(np.abs(values).max() / 127)
    grid = fb.QuantizationParametersT(scale=[scale], zeroPoint=[0])
    return g.constant(np.rint(values / scale).astype(np.int8), quantization=grid)


def compressed(g, values, block=()):
    stored, parameters = sparse(values, block)
    return g.constant(stored, shape=values.shape, sparsity=parameters)


def transposed(g, tensor, order=(1, 0)):
    tensor = g.operand(tensor)
    return g.op("TRANSPOSE", [tensor, order], [g.shape(tensor)[axis] for axis in order])


SOURCES = {
    "float16": float16,
    "bfloat16": bfloat16,
    "reshape": lambda g, w: g.reshape(w.ravel(), w.shape),
    "squeeze": lambda g, w: g.op("SQUEEZE", [w[None]], w.shape, fb.SqueezeOptionsT([0])),
    "expand_dims": lambda g, w: g.reshape(g.op("EXPAND_DIMS", [w, [0]], (1, *w.shape)), w.shape),
    "transpose": lambda g, w: transposed(g, w.T),
    "chain": lambda g, w: g.reshape(
        transposed(g, float16(g, w.reshape(32, 4, 16).transpose(2, 0, 1)), (1, 2, 0)), w.shape
    ),
    "sparse": compressed,
    "densify": lambda g, w: g.op("DENSIFY", [compressed(g, w)]),
    "densify_1x4": lambda g, w: g.op("DENSIFY", [compressed(g, w, (1, 4))]),
    "densify_4x2": lambda g, w: g.op("DENSIFY", [compressed(g, w, (4, 2))]),
    "densify_float16": lambda g, w: g.op(
        "DEQUANTIZE", [g.op("DENSIFY", [compressed(g, w.astype(np.float16))], dtype="float16")]
    ),
}


def dense_from(store):
    g = Graph()
    # Values that every narrow type holds exactly, so that all sources are the same model.
    weights = np.triu(g.weights(32, 64)).astype(ml_dtypes.bfloat16).astype(np.float32)
    weights[np.abs(weights) < 1e-3] = 0
    return g.outputs(g.dense(g.input([2, 64]), store(g, weights), g.weights(32))).bytes()


@every_rule
@pytest.mark.parametrize("source", SOURCES)
def test_a_stored_weight_ends_up_like_a_plain_one(source, rule):
    plain, model = dense_from(lambda g, w: w), dense_from(SOURCES[source])
    expected, quantized = quantize(plain, rule), quantize(model, rule)
    assert kinds(quantized) == kinds(expected)
    codes = 1 if rule.form.mode == "dynamic" else 0
    np.testing.assert_array_equal(*(ops(m)[0].operands[codes].data for m in (quantized, expected)))
    assert len(quantized) < len(expected) + 64
    assert_close(plain, quantized, 35 if rule.form.bits == 8 else 15)


BIASES = {
    "float16": lambda g: float16(g, g.weights(16)),
    "reshaped": lambda g: g.reshape(g.weights(4, 4), [16]),
    "int8": lambda g: g.op("DEQUANTIZE", [int8(g, g.weights(16))], version=2),
    "an input": lambda g: g.input([16]),
    "computed": lambda g: g.op("TANH", [g.weights(16)]),
}


@pytest.mark.parametrize("layer", ["dense", "conv"])
@pytest.mark.parametrize("bias", BIASES)
def test_a_bias_that_is_not_a_plain_constant(bias, layer):
    g = Graph()
    weights = g.weights(16, 64) if layer == "dense" else g.weights(16, 3, 3, 64)
    y = getattr(g, layer)(g.input([1, 4, 4, 64]), weights, BIASES[bias](g))
    model = g.outputs(y).bytes()
    assert_close(model, model, 80)
    assert_close(model, quantize(model), 30)


@pytest.mark.parametrize("rule", RULES[:2], ids=lambda rule: rule.form.mode)
@pytest.mark.parametrize("widen", ["CAST", "DEQUANTIZE"])
@pytest.mark.parametrize("lookup", ["EMBEDDING_LOOKUP", "GATHER"])
def test_a_float16_table_that_is_widened_after_the_lookup(lookup, widen, rule):
    g = Graph()
    ids, table = g.input([5], dtype="int32"), g.weights(64, 64).astype(np.float16)
    rows = g.op(
        lookup, [table, ids] if lookup == "GATHER" else [ids, table], [5, 64], dtype="float16"
    )
    model = g.outputs(g.dense(g.op(widen, [rows]), g.weights(16, 64))).bytes()
    assert_close(model, quantize(model, rule), 30)


@pytest.mark.parametrize("kind", ["FULLY_CONNECTED", "BATCH_MATMUL"])
def test_an_op_whose_input_is_constant_too(kind):
    g = Graph()
    options = fb.FullyConnectedOptionsT() if kind[0] == "F" else fb.BatchMatMulOptionsT()
    queries = g.op(kind, [g.weights(4, 64), g.weights(64, 64)], options=options)
    model = g.outputs(g.op("MUL", [g.input([4, 64]), queries], options=fb.MulOptionsT())).bytes()
    assert_close(model, quantize(model), 30)


@pytest.mark.parametrize("kind", ["FULLY_CONNECTED", "BATCH_MATMUL"])
def test_an_op_without_options(kind):
    g = Graph()
    model = g.outputs(g.op(kind, [g.input([4, 64]), g.weights(64, 64)])).bytes()
    assert_close(model, quantize(model), 30)


HEADS = {
    "dense": lambda g, x, table: g.dense(x, table),
    "adj_y": lambda g, x, table: g.op(
        "BATCH_MATMUL", [x, table], [4, 256], fb.BatchMatMulOptionsT(adjY=True)
    ),
    "transposed": lambda g, x, table: g.op(
        "BATCH_MATMUL", [x, transposed(g, table)], [4, 256], fb.BatchMatMulOptionsT()
    ),
}


@every_rule
@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("lookup", ["EMBEDDING_LOOKUP", "GATHER"])
def test_a_tied_table_is_stored_once(lookup, head, rule):
    g = Graph()
    table, ids = g.constant(g.weights(256, 128)), g.input([4], dtype="int32")
    x = g.op(lookup, [table, ids] if lookup == "GATHER" else [ids, table], [4, 128])
    model = g.outputs(HEADS[head](g, x, table)).bytes()
    quantized = quantize(model, rule)
    assert len(quantized) < 1.25 * 256 * 128
    assert_close(model, quantized, 30 if rule.form.bits == 8 else 14)


def two_signatures(shared_buffer):
    first = Graph()
    second, weights = Graph(first), first.weights(128, 256)
    buffer = first.buffer(weights)
    for g, key in ((first, "prefill"), (second, "decode")):
        tensor = g.tensor(weights.shape, buffer=buffer if shared_buffer else g.buffer(weights))
        g.outputs(g.dense(g.input([2, 256]), tensor, name="y"), signature=key)
    return first


@pytest.mark.parametrize("sharing", ["one buffer", "one offset"])
def test_weights_that_signatures_share_are_stored_once(sharing):
    g = two_signatures(sharing == "one buffer")
    model = g.bytes() if sharing == "one buffer" else with_data_outside(g.model)
    assert len(model) < 1.1 * 4 * 128 * 256
    quantized = quantize(model)
    assert len(quantized) < 1.2 * 128 * 256
    for key in ("prefill", "decode"):
        assert_close(model, quantized, 35, {"x": random_inputs(model)[0]}, signature=key)


def test_one_weight_read_along_two_axes():
    g = Graph()
    weights, x = g.constant(g.weights(64, 64)), g.input([2, 64])
    product = g.op("BATCH_MATMUL", [x, weights], options=fb.BatchMatMulOptionsT())
    model = g.outputs(g.dense(x, weights), product).bytes()
    assert_close(model, quantize(model), 35)


def test_a_weight_that_a_float_op_reads_is_not_stored_twice():
    g = Graph()
    weights = g.constant(g.weights(64, 64))
    x = g.dense(g.dense(g.input([64, 64]), weights), g.weights(64, 64))
    model = g.outputs(g.op("ADD", [x, weights], options=fb.AddOptionsT())).bytes()
    result = Quantizer(model).quantize()
    assert weight_types(result.to_bytes()) == ["FLOAT32", "INT8"]
    assert "stored twice" in result.summary()
    assert weight_types(quantize(model, exact=True)) == ["INT8", "INT8"]
    assert_close(model, quantize(model, exact=True), 30)


def test_a_widened_weight_that_is_also_an_output_stays_one():
    g = Graph()
    weights = float16(g, g.weights(32, 64))
    model = g.outputs(g.dense(g.input([2, 64]), weights), weights).bytes()
    quantized, inputs = quantize(model, exact=True), random_inputs(model)
    assert_close(model, quantized, 30, runtimes=["builtin"])
    np.testing.assert_array_equal(*(run(m, inputs, "builtin")[1] for m in (model, quantized)))


@pytest.mark.parametrize("dequantized", [False, True])
def test_a_partly_quantized_model_keeps_its_codes(dequantized):
    g = Graph()
    done = int8(g, g.weights(64, 64))
    x = g.dense(g.input([2, 64]), g.op("DEQUANTIZE", [done]) if dequantized else done)
    model = g.outputs(g.dense(x, g.weights(32, 64))).bytes()
    quantized = quantize(model)
    assert bytes(g.model.buffers[1].data) in quantized
    assert weight_types(quantized)[1] == "INT8"
    assert_close(model, quantized, 30)


@every_rule
def test_quantizing_twice_says_why_nothing_happens(rule):
    with pytest.raises(RecipeError, match="quantized already"):
        quantize(quantize(dense_from(lambda g, w: g.weights(*w.shape)), rule), rule)


def test_block_scales_survive_a_second_run():
    g = Graph()
    x = g.dense(g.input([2, 64]), g.weights(64, 64), name="first")
    model = g.outputs(g.dense(x, g.weights(32, 64))).bytes()
    half = quantize(model, Rule.dynamic(4, "BLOCKWISE_32", regex="first"))
    whole = quantize(half)
    assert weight_types(whole) == ["INT4", "INT8"]
    assert_close(half, whole, 30)


@pytest.mark.parametrize(
    "store",
    [
        lambda g: g.weights(64, 2),
        lambda g: g.op("DENSIFY", [compressed(g, np.eye(64, dtype=np.float32))]),
    ],
    ids=["short rows", "very sparse"],
)
def test_a_weight_that_would_grow_stays(store):
    g = Graph()
    weights = g.operand(store(g))
    x = g.dense(g.input([2, g.shape(weights)[1]]), weights)
    result = Quantizer(g.outputs(g.dense(x, g.weights(32, 64))).bytes()).quantize()
    assert weight_types(result.to_bytes()) == ["FLOAT32", "INT8"]
    assert "enlarge" in result.summary()
    assert_close(g.bytes(), result.to_bytes(), 30)


@pytest.mark.parametrize("algorithm", ["min_max", "OCTAV"])
@pytest.mark.parametrize("granularity", ["TENSORWISE", "CHANNELWISE", "BLOCKWISE_32"])
@pytest.mark.parametrize("shape", [(1, 10), (1, 64), (10, 1)])
def test_one_channel_or_one_column(shape, granularity, algorithm):
    g = Graph()
    model = g.outputs(g.dense(g.input([16, shape[1]]), g.weights(*shape))).bytes()
    for make in (Rule.dynamic, Rule.weight_only):
        assert_close(
            model, quantize(model, make(8, granularity, algorithm=algorithm), exact=True), 30
        )


def masked(level, size=32):
    g = Graph()
    table = np.triu(np.full((size, size), level, np.float32), 1)
    mask = g.op("GATHER", [table, g.input([4], dtype="int32")], [4, size], fb.GatherOptionsT())
    scores = g.op(
        "ADD", [g.dense(g.input([4, 64]), g.weights(size, 64)), mask], None, fb.AddOptionsT()
    )
    return g.outputs(g.op("SOFTMAX", [scores], options=fb.SoftmaxOptionsT(1.0))).bytes()


@pytest.mark.parametrize("recipe", ["dynamic_wi8_afp32", "weight_only_wfp16_afp32"])
@pytest.mark.parametrize("level", [-np.inf, -1e9, -1e4, np.finfo(np.float32).min])
def test_a_mask_is_not_a_weight(level, recipe):
    quantized = quantize(masked(level), recipe)
    assert type_of(find(quantized, "GATHER").operands[0]) == "FLOAT32"
    assert_close(masked(level), quantized, 30)


@pytest.mark.parametrize(
    "rule",
    [
        *RULES,
        Rule.dynamic(8, "TENSORWISE"),
        Rule.dynamic(4, algorithm="OCTAV"),
        Rule.weight_only(symmetric=False),
        Rule.float16(),
    ],
    ids=lambda rule: rule.form.describe(),
)
@pytest.mark.parametrize("row", [0, 9])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_weight_that_is_not_finite_is_named(bad, row, rule, tmp_path):
    g = Graph()
    weights = g.weights(32, 64)
    weights[row, 5] = bad
    model = g.outputs(g.dense(g.input([2, 64]), g.constant(weights, "layer/kernel"))).bytes()
    with pytest.raises(ModelError, match="'layer/kernel' holds NaN or infinite"):
        Quantizer(model).quantize(rule).save(tmp_path / "out.tflite")
    assert not list(tmp_path.iterdir())


def test_weights_inside_a_loop():
    g = Graph()
    condition, body = Graph(g), Graph(g)
    for graph in (g, condition, body):
        graph.input([1], "step", "int32")
        graph.input([2, 64], "x")
    condition.outputs(condition.op("LESS", [0, [5]], dtype="bool"), signature=None)
    step = body.op("ADD", [0, [1]], options=fb.AddOptionsT(), dtype="int32")
    body.outputs(step, body.dense(1, body.weights(64, 64)), signature=None)
    results = [g.tensor([1], dtype="int32"), g.tensor([2, 64])]
    g.add("WHILE", [0, 1], results, fb.WhileOptionsT(condition.index, body.index))
    model = g.outputs(*results).bytes()
    assert weight_types(quantize(model), subgraph=2) == ["INT8"]
    assert_close(model, quantize(model), 28)
    assert_close(model, quantize(model, Rule.weight_only()), 28)


def test_the_decoder_stores_its_table_once_and_keeps_its_mask():
    model = (MODELS / "decoder.tflite").read_bytes()
    quantized = quantize(model)
    table, head = find(quantized, "EMBEDDING_LOOKUP").operands[1], ops(quantized)[-1].operands[1]
    assert table.buffer == head.buffer
    assert_close(model, quantized, 28, random_inputs(model, indices_below=128))


def rounded(g, x, scales, zero_point=0, axis=0):
    """QUANTIZE and DEQUANTIZE, as quantization-aware training leaves them."""
    x, scales = g.operand(x), np.float32(scales).ravel().tolist()
    grid = fb.QuantizationParametersT(scale=scales, zeroPoint=[zero_point] * len(scales))
    grid.quantizedDimension = axis
    codes = g.tensor(g.shape(x), dtype="int8", quantization=grid)
    g.add("QUANTIZE", [x], [codes])
    return g.op("DEQUANTIZE", [codes], version=5)


def trained(kind, is_per_channel, rounds_activations=True):
    """The grids are wider than the values need, so a grid that was chosen anew would differ."""
    g = Graph()
    x = g.input([1, 4, 4, 32])
    scales = np.float32(np.linspace(0.007, 0.01, 32) if is_per_channel else [0.008])
    x = rounded(g, x, 0.05, 3) if rounds_activations else x
    shape = (32, 1, 1, 32) if kind == "CONV_2D" else (32, 32)
    layer = g.conv if kind == "CONV_2D" else g.dense
    y = layer(x, rounded(g, g.weights(*shape), scales), g.weights(32))
    y = rounded(g, y, 0.06, -7) if rounds_activations else y
    return g.outputs(g.dense(y, rounded(g, g.weights(1024, 32), 0.009))).bytes(), scales


@pytest.mark.parametrize("is_per_channel", [False, True])
@pytest.mark.parametrize("kind", ["FULLY_CONNECTED", "CONV_2D"])
@pytest.mark.parametrize("target", ["cpu", "npu", "micro"])
def test_trained_grids_and_ranges_are_kept(target, kind, is_per_channel):
    model, scales = trained(kind, is_per_channel)
    result = planned(model, normal(1, 4, 4, 32), target)
    first, last = (op for op in ops(result.to_bytes()) if op.kind in (kind, "FULLY_CONNECTED"))
    has_kernel = (target, kind, is_per_channel) != ("micro", "FULLY_CONNECTED", True)
    assert np.all(first.operands[1].quantization.scale == scales) == has_kernel
    assert np.all(last.operands[1].quantization.scale == np.float32(0.009))
    for op, scale, zero_point in ((first, 0.05, 3), (last, 0.06, -7)):
        grid = op.operands[0].quantization
        assert (grid.scale[0], grid.zeroPoint[0]) == (np.float32(scale), zero_point)
    assert worst(model, result, normal(1, 4, 4, 32)) > 33


@pytest.mark.parametrize("rounds_activations", [False, True])
@pytest.mark.parametrize("is_per_channel", [False, True])
@pytest.mark.parametrize("recipe", ["dynamic_wi8_afp32", "weight_only_wi8_afp32"])
def test_a_trained_grid_is_kept_without_samples(recipe, is_per_channel, rounds_activations):
    model, scales = trained("FULLY_CONNECTED", is_per_channel, rounds_activations)
    result = quantize(model, recipe)
    stored = [t for op in ops(result) for t in op.operands if t and t.data is not None]
    first, last = (t for t in stored if len(t.shape) == 2)
    assert (type_of(first), type_of(last)) == ("INT8", "INT8")
    assert np.all(first.quantization.scale == scales)
    assert np.all(last.quantization.scale == np.float32(0.009))
    assert_close(model, result, 30)


@pytest.mark.parametrize("recipe", ["dynamic_wi8_afp32", "static_wi8_ai8", "static_wi8_ai16"])
@pytest.mark.parametrize("spread", [1, 50])
def test_a_trained_grid_survives_a_transpose_and_uneven_columns(spread, recipe):
    g = Graph()
    scales = np.linspace(0.007, 0.01, 32, dtype=np.float32)
    values = g.weights(32, 32) / np.geomspace(1, spread, 32, dtype=np.float32)[:, None]
    y = g.dense(g.input([4, 32]), transposed(g, rounded(g, values, scales, axis=1)))
    model = g.outputs(dense(g, y, 512)).bytes()
    result = planned(model, normal(4, 32), recipe=recipe)
    stored = (t for op in ops(result.to_bytes()) for t in op.operands if t and t.data is not None)
    assert np.all(next(t for t in stored if len(t.shape) == 2).quantization.scale == scales)
    assert worst(model, result, normal(4, 32)) > 28


@pytest.mark.parametrize("recipe", ["dynamic_wi8_afp32", "dynamic_wi4_afp32", "static_wi8_ai8"])
@pytest.mark.parametrize("source", ["table", "reshape"])
def test_tensors_of_unknown_rank(source, recipe):
    """The file gives them no shape, just as it gives a scalar none."""
    g = Graph()
    if source == "table":
        ids = g.op(
            "RESHAPE", [g.input([6], dtype="int32"), g.input([2], dtype="int32")], [], dtype="int32"
        )
        x = g.op("GATHER", [g.weights(200, 64), ids], [], fb.GatherOptionsT())
    else:
        x = g.op("RESHAPE", [g.input([6, 64]), g.input([3], dtype="int32")], [])
    for _ in range(2):
        options = fb.FullyConnectedOptionsT(keepNumDims=True)
        x = g.op("FULLY_CONNECTED", [x, g.weights(64, 64), g.weights(64) / 8], [], options)
        x = g.op("TANH", [g.op("MUL", [x, g.weights(64) * 2], [], fb.MulOptionsT())])
    model = g.outputs(x).bytes()

    def draw(rng):
        if source == "table":
            return [rng.integers(200, size=6), np.array([2, 3])]
        return [normal(6, 64)(rng), np.array([2, 3, 64])]

    result = planned(model, draw, recipe=recipe)
    assert len(result.to_bytes()) < len(model) / 2
    assert worst(model, result, draw) > (12 if "wi4" in recipe else 25)
