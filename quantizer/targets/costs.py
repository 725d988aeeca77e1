"""What an op costs on a target, by its shapes. `benchmarks/op_costs.py` measures the table."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tflite_quantizer.ops.macs import macs
from tflite_quantizer.ops.table import row_of
from tflite_quantizer.utils.graph.ir import Op

FOLDER = Path(__file__).with_name("tables")
ANY = "*"  # The row for ops without one of their own.
# Kernels work on this many output and input channels at a time, and pad narrower layers.
OUTPUT_TILE, INPUT_TILE = 16, 8


def cost_class(op: Op) -> str:
    """The op's row in a table."""
    use = row_of(op).use
    if use == "convolution" and op.required(1).shape[1:-1] == (1, 1):
        return "pointwise"
    return (
        op.kind
        if use in (None, "lookup", "recurrent")
        else "dense"
        if use == "matmul"
        else str(use)
    )


def amounts(op: Op) -> tuple[float, ...]:
    """What time is spent on: the call, values read, values written, rows read, and the products
    without and with padded input channels."""
    row = row_of(op)
    source = op.operand(row.weights.source if row.weights else 0)
    read, written = source.size if source else 0, sum(tensor.size for tensor in op.outputs)
    depth = max(source.shape[-1], 1) if source and source.shape else 1
    products = macs(op) and macs(op) * _padding(max(op.outputs[0].shape[-1:] or (1,)), OUTPUT_TILE)
    return 1, read, written, read / depth, products, products * _padding(depth, INPUT_TILE)


def _padding(count: int, tile: int) -> float:
    return (count + -count % tile) / max(count, 1)


@dataclass(frozen=True)
class Costs:
    """For each class of op and each mode, the nanoseconds for one of each of its `amounts`."""

    rates: Mapping[str, Mapping[str, Sequence[float]]]

    def of(self, op: Op, mode: str) -> float:
        """`mode` is "float", "dynamic" or "a8". One that the op's row lacks counts as its first."""
        row = self.rates.get(cost_class(op)) or self.rates["dense" if macs(op) else ANY]
        rates = row.get(mode) or next(iter(row.values()))
        return sum(rate * amount for rate, amount in zip(rates, amounts(op), strict=False))

    def conversion(self, values: int) -> float:
        """Between float and int8, as the mean of both ways."""
        both = (self.rates[kind]["a8"] for kind in ("QUANTIZE", "DEQUANTIZE"))
        return sum(call + per_value * values for call, per_value in both) / 2


@cache
def read_costs(name: str) -> Costs:
    return Costs(json.loads((FOLDER / f"{name}.json").read_bytes())["rates"])


def table_names() -> list[str]:
    return [file.stem for file in FOLDER.glob("*.json")]
