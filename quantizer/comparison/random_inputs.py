"""Seeded stand-ins for data. They show that a model is sane, not that it is accurate."""

import numpy as np

from tflite_quantizer.comparison.matching import input_range
from tflite_quantizer.data.calls import Call
from tflite_quantizer.execution.pairing import counterpart
from tflite_quantizer.ops.lookups import table_sizes
from tflite_quantizer.utils.errors import DataError
from tflite_quantizer.utils.graph.codes import Array, from_real, is_real, real_range
from tflite_quantizer.utils.graph.index import GraphIndex
from tflite_quantizer.utils.graph.ir import Model, Subgraph, Tensor
from tflite_quantizer.utils.system.spool import Spool
from tflite_quantizer.utils.text import quoted


def random_calls(model: Model, quantized: Model, count: int) -> list[Call]:
    """`count` calls of each signature. Floats span the range that `quantized` expects, if any."""
    if count < 1:
        raise DataError(f"samples must be at least 1, not {count}")
    rng, spool, calls = np.random.default_rng(0), Spool(), []
    for entry in model.entry_points():
        other = counterpart(entry, model, quantized)
        graph, other_graph = model.subgraphs[entry.subgraph], quantized.subgraphs[other.subgraph]
        spans = [
            _span(name, ours, graph, theirs, other_graph)
            for (name, ours), (_, theirs) in zip(entry.inputs, other.inputs, strict=True)
        ]
        for _ in range(count):
            feeds = (_draw(rng, t, *span) for (_, t), span in zip(entry.inputs, spans, strict=True))
            calls.append(Call(entry, tuple(map(spool.park, feeds))))
    return calls


def _draw(rng: np.random.Generator, tensor: Tensor, low: float, high: float) -> Array:
    values = np.asarray(rng.uniform(low, high, tensor.shape))
    return from_real(values if is_real(tensor) else np.floor(values), tensor)


def _span(
    name: str, tensor: Tensor, graph: Subgraph, other: Tensor, other_graph: Subgraph
) -> tuple[float, float]:
    if tensor.type == "STRING":
        raise DataError(f"the input {quoted(name)} takes text; give samples with --data (data=)")
    if is_real(tensor):
        return real_range(tensor) or input_range(other, GraphIndex(other_graph).users) or (0, 1)
    if "mask" in name.lower():
        return 1, 1
    return 0, min(table_sizes(tensor, graph), default=256 if tensor.type == "UINT8" else 2)
