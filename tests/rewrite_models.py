"""Float models with uneven channels, and ways to rewrite them without quantizing."""

import numpy as np
from builder import RELU, SAME, VALID, Graph, fb
from op_models import add, mul
from runtimes import random_inputs, run, sqnr

from tflite_quantizer import Quantizer, load_recipe
from tflite_quantizer.planning.draft import Draft, Request
from tflite_quantizer.planning.params_generator import ParamsGenerator
from tflite_quantizer.planning.reasons import Reason
from tflite_quantizer.source import open_source
from tflite_quantizer.utils.modelfile.writer import lay_out

WIDTH = 16
IMAGE = [1, 6, 6, WIDTH]
f32 = np.float32


def spread(g, count=WIDTH, ratio=100.0):
    """A size for each channel, with the largest `ratio` times the smallest."""
    return g.rng.permutation(np.geomspace(ratio**-0.5, ratio**0.5, count)).astype(f32)


def pointwise(g, x, sizes=1, undone=1, activation=0, offset=0, name=None):
    """A 1x1 convolution whose outputs have `sizes`, and whose columns undo `undone`."""
    weights = g.weights(WIDTH, 1, 1, WIDTH) * np.reshape(sizes, (-1, 1, 1, 1)) / undone
    bias = (g.weights(WIDTH) / 4 + offset) * sizes
    return g.conv(x, weights.astype(f32), bias.astype(f32), name, activation)


def half(g, array):
    return g.op("DEQUANTIZE", [array.astype(np.float16)], version=3)


def pool(g, x, kind):
    return g.op(kind, [x], options=fb.Pool2DOptionsT(SAME, 1, 1, 2, 2))


def mean(g, x, axes):
    shape = [1 if axis in axes else size for axis, size in enumerate(g.shape(x))]
    return g.op("MEAN", [x, axes], shape, fb.ReducerOptionsT(True))


def norm(g, x, sizes, centred):
    last = [len(g.shape(x)) - 1]
    x = g.op("SUB", [x, mean(g, x, last)], options=fb.SubOptionsT()) if centred else x
    inverse = g.op("RSQRT", [add(g, mean(g, mul(g, x, x), last), f32([1e-3]))])
    scaled = mul(g, mul(g, x, inverse), sizes)
    return add(g, scaled, sizes * g.weights(len(sizes)) / 4) if centred else scaled


def padded(g, x):
    wide = g.op("PAD", [x, [[0, 0], [1, 0], [0, 1], [0, 0]]], [1, 7, 7, WIDTH])
    return g.op("MAX_POOL_2D", [wide], IMAGE, fb.Pool2DOptionsT(VALID, 1, 1, 2, 2))


def excited(g, x, sizes):
    return mul(g, x, g.op("LOGISTIC", [pointwise(g, mean(g, x, [1, 2]), undone=sizes)]))


def depthwise(g, x, sizes, multiplier=1):
    weights = 4 * g.weights(1, 3, 3, WIDTH * multiplier) / np.repeat(sizes, multiplier)
    y = g.conv(x, weights, g.weights(WIDTH * multiplier) / 4, depthwise=True)
    return y if multiplier == 1 else g.dense(y, g.weights(WIDTH, WIDTH * multiplier))


def grouped(g, x, sizes):
    weights = g.weights(WIDTH, 3, 3, WIDTH // 2) / np.repeat(sizes.reshape(2, 1, 1, -1), 8, 0)
    options = fb.Conv2DOptionsT(SAME, 1, 1)
    return g.op("CONV_2D", [x, weights, g.weights(WIDTH)], IMAGE, options, version=6)


def transposed(g, x, sizes):
    inputs = [IMAGE, g.weights(WIDTH, 3, 3, WIDTH) / sizes, x, g.weights(WIDTH)]
    return g.op("TRANSPOSE_CONV", inputs, IMAGE, fb.TransposeConvOptionsT(SAME, 1, 1), version=3)


def product(g, x, weights, adj_y=False):
    operand = np.ascontiguousarray(weights if adj_y else weights.T)
    return g.op("BATCH_MATMUL", [x, operand], options=fb.BatchMatMulOptionsT(adjY=adj_y))


def square(g, rows=1, columns=1):
    return (g.weights(WIDTH, WIDTH) * np.reshape(rows, (-1, 1)) / columns).astype(f32)


# Each makes a tensor whose channels have the sizes `s`.
MAKERS = {
    "conv": pointwise,
    "relu": lambda g, x, s: pointwise(g, x, s, activation=RELU),
    "offset": lambda g, x, s: pointwise(g, x, s, offset=9),
    "dense": lambda g, x, s: g.dense(x, square(g, s)),
    "float16": lambda g, x, s: g.dense(x, half(g, square(g, s)), half(g, s / 4)),
    "matmul": lambda g, x, s: product(g, x, square(g, s)),
    "matmul_adj_y": lambda g, x, s: product(g, x, square(g, s), True),
    "depthwise": lambda g, x, s: depthwise(g, x, 1 / s),
    "factors": mul,
    "layer_norm": lambda g, x, s: norm(g, x, s, True),
    "rms_norm": lambda g, x, s: norm(g, x, s, False),
}
# Each keeps them.
CARRIERS = {
    "nothing": lambda g, x, s: x,
    "relu": lambda g, x, s: g.op("RELU", [x]),
    "leaky": lambda g, x, s: g.op("LEAKY_RELU", [x], options=fb.LeakyReluOptionsT(0.2)),
    "prelu": lambda g, x, s: g.op("PRELU", [x, g.weights(1, 1, WIDTH)]),
    "max_pool": lambda g, x, s: pool(g, x, "MAX_POOL_2D"),
    "average_pool": lambda g, x, s: pool(g, x, "AVERAGE_POOL_2D"),
    "pad": lambda g, x, s: padded(g, x),
    "reshape": lambda g, x, s: g.reshape(g.reshape(x, [36, WIDTH]), IMAGE),
    "residual": lambda g, x, s: add(g, x, pointwise(g, x, s, s)),
    "broadcast_mean": lambda g, x, s: add(g, x, mean(g, x, [1, 2])),
    "scalar_term": lambda g, x, s: add(g, x, f32(0.05)),
    "term_by_position": lambda g, x, s: add(g, x, g.weights(6, 6, 1) / 8),
    "scalar_factor": lambda g, x, s: mul(g, x, f32([-0.7])),
    "squeeze_excite": excited,
    "gate_by_position": lambda g, x, s: mul(g, x, g.op("TANH", [mean(g, x, [3])])),
    "read_twice": lambda g, x, s: add(g, x, x),
    "hard_swish": lambda g, x, s: g.op("HARD_SWISH", [x]),
}
# Each undoes them.
SINKS = {
    "conv": lambda g, x, s: pointwise(g, x, undone=s),
    "padded_conv": lambda g, x, s: g.conv(x, g.weights(WIDTH, 3, 3, WIDTH) / s),
    "dense": lambda g, x, s: g.dense(x, square(g, 1, s), g.weights(WIDTH)),
    "float16": lambda g, x, s: g.dense(x, half(g, square(g, 1, s))),
    "matmul": lambda g, x, s: product(g, x, square(g, 1, s)),
    "matmul_adj_y": lambda g, x, s: product(g, x, square(g, 1, s), True),
    "depthwise": depthwise,
    "multiplier": lambda g, x, s: depthwise(g, x, s, 2),
    "grouped": grouped,
    "transposed": transposed,
    "factors": lambda g, x, s: mul(g, x, 1 / s),
}


def sandwich(maker="conv", carrier="nothing", sink="conv", exposed=False):
    g = Graph()
    sizes = spread(g)
    x = CARRIERS[carrier](g, MAKERS[maker](g, g.input(IMAGE), sizes), sizes)
    return g.outputs(SINKS[sink](g, x, sizes), *[x][:exposed]).bytes()


def random_graph(seed):
    g = Graph(seed=seed)

    def pick(table):
        return list(table.values())[g.rng.integers(len(table))]

    even, outputs = [g.input(IMAGE)], []
    for _ in range(3):
        sizes = spread(g, ratio=30)
        uneven = [pick(MAKERS)(g, even[-1], sizes)]
        for _ in range(g.rng.integers(4)):
            uneven.append(pick(CARRIERS)(g, uneven[-1], sizes))
        x = pick(SINKS)(g, uneven[-1], sizes)
        if g.rng.random() < 0.3:
            x = add(g, x, pick(SINKS)(g, int(g.rng.choice(uneven)), sizes))
        if g.rng.random() < 0.2:
            outputs.append(int(g.rng.choice(uneven)))
        even.append(add(g, x, int(g.rng.choice(even))) if g.rng.random() < 0.3 else x)
    return g.outputs(even[-1], *outputs).bytes()


def inputs_for(model, count=8, first=0, **options):
    return [random_inputs(model, seed, **options) for seed in range(first, first + count)]


def planned(model, recipe, samples, target="cpu", is_fragile=lambda op: False):
    """A draft with statistics, before any pass."""
    source = open_source(model)
    generator = ParamsGenerator(
        source.model, target, Quantizer(source).calibrate(samples).bind(source)
    )
    draft = Draft.of(Request(source, generator.target, tuple(load_recipe(recipe))), generator, ())
    return draft.replanned(
        {op.identity: Reason.COARSE for op in source.model.ops() if is_fragile(op)}
    )


def float_bytes(plan):
    return lay_out(plan.model).to_bytes()


def quality(model, other, samples, runtime="xnnpack"):
    """The SQNR of the worst output over all the samples."""
    expected = zip(*(run(model, x, "builtin") for x in samples), strict=True)
    actual = zip(*(run(other, x, runtime) for x in samples), strict=True)
    return min(map(sqnr, expected, actual))


def assert_same_floats(model, plan, samples):
    assert quality(model, float_bytes(plan), samples[:2], "builtin") > 90
