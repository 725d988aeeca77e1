"""Writes runnable float models of any size, with random heavy-tailed weights, in little memory.

    python benchmarks/synthetic.py NAME OUT.tflite

Needs ai-edge-litert. The weights follow the flatbuffer, as they do in large converted models.
"""

import argparse
import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as fb

TOKENS = 4
CHUNK = 1 << 21  # Values that are made at a time.


class Network:
    """A graph whose weights are only shapes until it is saved."""

    def __init__(self) -> None:
        self.graph = fb.SubGraphT(tensors=[], operators=[], name="main")
        self.kinds: dict[str, int] = {}
        self.weights: list[tuple[Sequence[int], np.dtype[Any]]] = []

    def tensor(
        self, name: str, shape: Sequence[int], dtype: str = "float32", buffer: int = 0
    ) -> int:
        kind = getattr(fb.TensorType, dtype.upper())
        self.graph.tensors.append(fb.TensorT(list(shape), kind, buffer, name))
        return len(self.graph.tensors) - 1

    def weight(self, name: str, shape: Sequence[int], dtype: str = "float32") -> int:
        self.weights.append((shape, np.dtype(dtype)))
        stored = self.tensor(name, shape, dtype, len(self.weights))
        if dtype == "float32":
            return stored
        return self.op("DEQUANTIZE", [stored], f"{name}/float32", shape)

    def op(
        self, kind: str, inputs: list[int], name: str, shape: Sequence[int], options: Any = None
    ) -> int:
        output = self.tensor(name, shape)
        op = fb.OperatorT(self.kinds.setdefault(kind, len(self.kinds)), inputs, [output])
        if options:
            table = type(options).__name__.removesuffix("T")
            op.builtinOptionsType, op.builtinOptions = getattr(fb.BuiltinOptions, table), options
        self.graph.operators.append(op)
        return output

    def connect(self, source: int, result: int) -> "Network":
        self.graph.inputs, self.graph.outputs = [source], [result]
        return self

    def save(self, path: Path) -> None:
        codes = [getattr(fb.BuiltinOperator, kind) for kind in self.kinds]
        sides = zip(("input", "output"), self.graph.inputs + self.graph.outputs, strict=True)
        signature = fb.SignatureDefT(*([fb.TensorMapT(*side)] for side in sides), "serving_default")
        buffers = [fb.BufferT(None, 1, math.prod(s) * t.itemsize) for s, t in self.weights]
        model = fb.ModelT(
            3,
            [fb.OperatorCodeT(min(code, 127), None, 1, code) for code in codes],
            [self.graph],
            buffers=[fb.BufferT(), *buffers],
            signatureDefs=[signature],
        )
        rng = np.random.default_rng(0)
        pool = rng.standard_t(6, min(2 * CHUNK, sum(b.size for b in buffers))).astype(np.float32)
        unfinished = path.with_suffix(".part")
        with unfinished.open("wb") as file:
            file.seek(len(_packed(model)))  # Offsets have a fixed width, so this size stays.
            for buffer, (shape, dtype) in zip(buffers, self.weights, strict=True):
                buffer.offset = file.seek(-file.tell() % 64, 1)
                _write_weight(file, shape, dtype, pool, rng)
            file.write(bytes(16))
            file.seek(0)
            file.write(_packed(model))
        unfinished.replace(path)


def _packed(model: Any) -> bytes:
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _write_weight(
    file: BinaryIO, shape: Sequence[int], dtype: Any, pool: Any, rng: np.random.Generator
) -> None:
    """Rows of unequal size, cut from a pool, since drawing every value would take minutes."""
    length = math.prod(shape[1:])
    step = max(CHUNK // length, 1)
    for first in range(0, shape[0], step):
        rows = min(step, shape[0] - first)
        start = rng.integers(len(pool) - rows * length + 1)
        gains = rng.lognormal(math.log(0.5 / math.sqrt(length)), 0.3, (rows, 1)).astype(np.float32)
        values = pool[start : start + rows * length].reshape(rows, length) * gains
        file.write(values.astype(dtype, copy=False).data)


def decoder(
    layers: int = 24,
    width: int = 1024,
    hidden: int = 4096,
    vocabulary: int = 48_000,
    dtype: str = "float32",
    matmul: bool = False,
) -> Network:
    """An embedding, then residual MLP blocks of four ops. `matmul` puts the channel axis last."""
    net = Network()

    def project(x: int, name: str, inputs: int, outputs: int) -> int:
        shape = [TOKENS, outputs]
        stored = (inputs, outputs) if matmul else (outputs, inputs)
        weights = net.weight(f"{name}/weights", stored, dtype)
        if matmul:
            return net.op("BATCH_MATMUL", [x, weights], name, shape, fb.BatchMatMulOptionsT())
        return net.op("FULLY_CONNECTED", [x, weights, -1], name, shape, fb.FullyConnectedOptionsT())

    ids = net.tensor("ids", [TOKENS], "int32")
    table = net.weight("embedding/table", (vocabulary, width), dtype)
    x = net.op("EMBEDDING_LOOKUP", [ids, table], "embedding", [TOKENS, width])
    for block in (f"block{i}" for i in range(layers)):
        wide = project(x, f"{block}/up", width, hidden)
        wide = net.op("TANH", [wide], f"{block}/tanh", [TOKENS, hidden])
        change = project(wide, f"{block}/down", hidden, width)
        x = net.op("ADD", [x, change], f"{block}/add", [TOKENS, width], fb.AddOptionsT())
    return net.connect(ids, x)


def cnn(widths: Sequence[int], repeats: int, side: int = 16) -> Network:
    """For each width, blocks of a 3x3, a depthwise and a 1x1 convolution."""
    net, depth = Network(), 3
    image = x = net.tensor("image", [1, side, side, depth])
    dense = ("CONV_2D", fb.Conv2DOptionsT(fb.Padding.SAME, 1, 1))
    depthwise = ("DEPTHWISE_CONV_2D", fb.DepthwiseConv2DOptionsT(fb.Padding.SAME, 1, 1, 1))
    for block, width in enumerate(width for width in widths for _ in range(repeats)):
        shapes = [(width, 3, 3, depth), (1, 3, 3, width), (width, 1, 1, width)]
        for layer, shape in enumerate(shapes):
            name, (kind, options) = f"block{block}/conv{layer}", depthwise if layer == 1 else dense
            constants = [net.weight(f"{name}/weights", shape), net.weight(f"{name}/bias", [width])]
            x = net.op(kind, [x, *constants], name, [1, side, side, width], options)
        depth = width
    return net.connect(image, x)


MODELS: dict[str, Callable[[], Network]] = {
    "decoder-1gb": decoder,
    "decoder-10gb": partial(decoder, 72, 2048, 8192),
    "decoder-float16": partial(decoder, dtype="float16"),
    "decoder-matmul": partial(decoder, matmul=True),
    "one-tensor-1gb": partial(decoder, layers=0, vocabulary=245_000),
    "ops-8k": partial(decoder, 2_000, 64, 64, 100),
    "ops-80k": partial(decoder, 20_000, 32, 32, 100),
    "cnn-200mb": partial(cnn, (64, 128, 256, 512), 15),
    "cnn-300kb": partial(cnn, (16, 32, 52), 2),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", choices=MODELS)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    MODELS[arguments.name]().save(arguments.out)
