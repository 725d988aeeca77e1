"""Where a model is to run."""

from dataclasses import dataclass

from tflite_quantizer.ops.table import OPS, OpRow
from tflite_quantizer.recipe.rule import spelt

# TFLite Micro's ops, other than those whose row in the op table lists an integer kernel for it.
_MICRO_FLOAT_OPS = """
    ADD_N BROADCAST_ARGS CALL_ONCE CEIL COS CUMSUM CUSTOM DEQUANTIZE EXP FLOOR FLOOR_DIV FLOOR_MOD
    L2_POOL_2D LOG LOGICAL_AND LOGICAL_NOT LOGICAL_OR NEG QUANTIZE REDUCE_ALL ROUND SIN SQRT SQUARE
    VAR_HANDLE ZEROS_LIKE
"""


@dataclass(frozen=True)
class Target:
    name: str
    integer_io: bool = False  # By default.
    integer_only: bool = False  # No float op, and no shape that is chosen at run time.
    is_micro: bool = False

    def has_op(self, kind: str) -> bool:
        on_micro = kind in _MICRO_FLOAT_OPS.split() or (
            kind in OPS and OPS[kind].micro and OPS[kind].scale
        )
        return bool(on_micro) or not self.is_micro

    def has_width(self, row: OpRow, bits: int) -> bool:
        """Whether the op has a kernel for activations of this width."""
        return bool(row.a8 if bits == 8 else row.a16) and (bits in row.micro or not self.is_micro)

    def weight_kernels(self, row: OpRow, mode: str) -> list[str]:
        """The weight formats under "dynamic", "a8" or "a16", in the op table's notation."""
        if row.weights is None or (self.integer_only and mode == "dynamic"):
            return []
        return row.weights.kernels.get(f"micro {mode}" if self.is_micro else mode, "").split()


CPU = Target("cpu")
TARGETS = {
    "cpu": CPU,
    "npu": Target("npu", integer_io=True, integer_only=True),
    "micro": Target("micro", integer_io=True, is_micro=True),
}


def find_target(name: str) -> Target:
    return TARGETS[spelt(name, TARGETS, "target")]
