"""Times single ops on XNNPACK, one thread, and fits the table that the planner reads.

    python benchmarks/op_costs.py > costs.json
    mv costs.json quantizer/targets/tables/xnnpack.json

Shapes are drawn at random from those of phone models. The fit minimizes the relative error.
"""

import json
import sys
import time
import warnings
from functools import partial

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from tflite_quantizer import Quantizer
from tflite_quantizer.targets.costs import ANY, amounts
from tflite_quantizer.utils.graph.ir import Model, Op, Quantization, Subgraph, Tensor
from tflite_quantizer.utils.modelfile.writer import lay_out

SHAPES, SECONDS = 64, 0.01  # For each class, and for each timing.
WIDTHS = (1, 3, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384)
MAX_VALUES, MAX_MACS = 1 << 19, 1 << 26
COPIES = 4  # Of the op in one model, so that the call from Python counts for less.
rng = np.random.default_rng(0)


def values(*shape):
    return Tensor("values", "FLOAT32", shape)


def constant(*shape):
    return Tensor("constant", "FLOAT32", shape, rng.uniform(0.1, 1, shape).astype("f4"))


def indices(*numbers):
    return Tensor("indices", "INT32", np.shape(numbers), np.int32(numbers))


def convolution(side, depth, width, kernel, stride):
    options = {"stride_w": stride, "stride_h": stride}
    operands = values(1, side, side, depth), constant(width, kernel, kernel, depth), constant(width)
    result = values(1, -(-side // stride), -(-side // stride), width)
    return Op("CONV_2D", operands, (result,), "Conv2DOptions", options)


def depthwise(side, depth, _):
    kernel, stride = rng.choice([3, 3, 5]).item(), rng.choice([1, 1, 2]).item()
    options = {"stride_w": stride, "stride_h": stride, "depth_multiplier": 1}
    operands = values(1, side, side, depth), constant(1, kernel, kernel, depth), constant(depth)
    result = values(1, -(-side // stride), -(-side // stride), depth)
    return Op("DEPTHWISE_CONV_2D", operands, (result,), "DepthwiseConv2DOptions", options)


def transposed(side, depth, width):
    shape, options = (1, 2 * side, 2 * side, width), {"stride_w": 2, "stride_h": 2}
    operands = indices(*shape), constant(width, 2, 2, depth), values(1, side, side, depth)
    return Op("TRANSPOSE_CONV", operands, (values(*shape),), "TransposeConvOptions", options)


def dense(side, depth, width):
    rows, factor = rng.choice([1, 1, side]).item(), rng.choice([1, 2]).item()
    operands = values(rows, depth * factor), constant(width * factor, depth * factor), None
    return Op("FULLY_CONNECTED", operands, (values(rows, width * factor),), "FullyConnectedOptions")


def elementwise(kind, count, table, side, depth, _):
    operands = tuple(values(1, side, side, depth) for _ in range(count))
    return Op(kind, operands, (values(1, side, side, depth),), table)


def max_pool(side, depth, _):
    options = dict.fromkeys(("stride_w", "stride_h", "filter_width", "filter_height"), 2)
    result = values(1, -(-side // 2), -(-side // 2), depth)
    return Op("MAX_POOL_2D", (values(1, side, side, depth),), (result,), "Pool2DOptions", options)


def resize(side, depth, _):
    operands = values(1, side, side, depth), indices(2 * side, 2 * side)
    return Op(
        "RESIZE_BILINEAR",
        operands,
        (values(1, 2 * side, 2 * side, depth),),
        "ResizeBilinearOptions",
    )


def mean(side, depth, _):
    return Op(
        "MEAN", (values(1, side, side, depth), indices(1, 2)), (values(1, depth),), "ReducerOptions"
    )


def pad(side, depth, _):
    operands = values(1, side, side, depth), indices((0, 0), (1, 1), (1, 1), (0, 0))
    return Op("PAD", operands, (values(1, side + 2, side + 2, depth),))


CLASSES = {
    "pointwise": partial(convolution, kernel=1, stride=1),
    "convolution": lambda *sizes: convolution(*sizes, 3, rng.choice([1, 2]).item()),
    "depthwise": depthwise,
    "transposed": transposed,
    "dense": dense,
    ANY: partial(elementwise, "ADD", 2, "AddOptions"),
    "MUL": partial(elementwise, "MUL", 2, "MulOptions"),
    "LOGISTIC": partial(elementwise, "LOGISTIC", 1, None),
    "TANH": partial(elementwise, "TANH", 1, None),
    "MAX_POOL_2D": max_pool,
    "RESIZE_BILINEAR": resize,
    "MEAN": mean,
    "PAD": pad,
}
HAVE_DYNAMIC = ("pointwise", "convolution", "transposed", "dense")


def draw(make):
    while True:
        side = rng.choice([2, 4, 7, 14, 28, 56, 96, 128]).item()
        op = make(side, *rng.choice(WIDTHS, 2).tolist())
        _, read, written, _, products, _ = amounts(op)
        if max(read, written) <= MAX_VALUES and products <= MAX_MACS:
            return op


def model_of(op, copies):
    """Copies of the op side by side, each on its own inputs."""
    ops = []
    for _ in range(copies):
        own = {
            t: t
            and (t if t.data is not None else Tensor(t.name, t.type, t.shape, None, t.quantization))
            for t in (*op.inputs, *op.outputs)
        }
        ops.append(
            Op(
                op.kind,
                tuple(map(own.get, op.inputs)),
                tuple(map(own.get, op.outputs)),
                op.options_type,
                op.options,
            )
        )
    inputs = tuple(t for op in ops for t in op.operands if t.data is None)
    graph = Subgraph(None, (), inputs, tuple(op.outputs[0] for op in ops), ())
    return lay_out(Model((graph.with_ops(ops),))).to_bytes(), inputs


def seconds(content):
    interpreter = Interpreter(model_content=content, num_threads=1)
    interpreter.allocate_tensors()
    for details in interpreter.get_input_details():
        interpreter.set_tensor(
            details["index"], rng.uniform(0, 9, details["shape"]).astype(details["dtype"])
        )
    times, end = [], time.perf_counter() + SECONDS
    while time.perf_counter() < end or len(times) < 5:
        start = time.perf_counter()
        interpreter.invoke()
        times.append(time.perf_counter() - start)
    return np.quantile(times, 0.1)


def in_mode(op, mode, copies):
    content, inputs = model_of(op, copies)
    if mode == "a8":
        sample = [rng.standard_normal(tensor.shape, "f4") for tensor in inputs]
        options = {"calibration": [sample], "io": "int8", "exact": True}
        return Quantizer(content).quantize("static_wi8_ai8", **options).to_bytes()
    return Quantizer(content).quantize(exact=True).to_bytes() if mode == "dynamic" else content


def fit(rows, times):
    """Least squares of the relative error, without the rates that would be negative."""
    scaled, kept = np.array(rows) / np.array(times)[:, None], np.any(rows, axis=0)
    while True:
        rates = np.zeros(len(kept))
        rates[kept] = np.linalg.lstsq(scaled[:, kept], np.ones(len(times)), rcond=1e-9)[0]
        if rates.min() >= 0:
            return [float(f"{rate:.3g}") for rate in rates], np.median(np.abs(scaled @ rates - 1))
        kept[rates.argmin()] = False


def conversion(kind):
    codes = Quantization(np.float32([0.1]), np.int64([0]))
    sizes = [1 << n for n in range(4, 19)]
    ends = [
        (values(n), Tensor("codes", "INT8", (n,), None, codes))[:: 1 if kind == "QUANTIZE" else -1]
        for n in sizes
    ]
    return [Op(kind, (source,), (result,)) for source, result in ends]


def main():
    warnings.simplefilter("ignore")
    call, lines = seconds(model_of(elementwise("ADD", 2, "AddOptions", 1, 1, 1), 1)[0]) * 0.9, []
    jobs = {name: [draw(make) for _ in range(SHAPES)] for name, make in CLASSES.items()}
    for name, ops in (
        jobs | {kind: conversion(kind) for kind in ("QUANTIZE", "DEQUANTIZE")}
    ).items():
        row = {}
        for mode in (
            ("float", *["dynamic"] * (name in HAVE_DYNAMIC), "a8") if name in jobs else ["a8"]
        ):
            built = (in_mode(op, mode if name in jobs else "float", COPIES) for op in ops)
            times = [1e9 * max(seconds(content) - call, 1e-7) / COPIES for content in built]
            rows = [amounts(op) if name in jobs else amounts(op)[:2] for op in ops]
            row[mode], error = fit(rows, times)
            print(f"{name} {mode}: the median error is {error:.0%}", file=sys.stderr)
        lines.append(f"    {json.dumps(name)}: {json.dumps(row)}")
    print('{\n  "version": 1,\n  "rates": {\n' + ",\n".join(lines) + "\n  }\n}")


if __name__ == "__main__":
    main()
