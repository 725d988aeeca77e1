"""A model's inputs and outputs, as the application that calls it must know them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tflite_quantizer.utils.graph.ir import Model, Tensor


@dataclass(frozen=True)
class End:
    signature: str | None
    side: str  # "input" or "output"
    name: str
    tensor: Tensor

    @property
    def grid(self) -> tuple[float, int] | None:
        """real = scale * (code - zero point), if it has one scale."""
        given = self.tensor.quantization
        if not (given and isinstance(given.scale, np.ndarray) and given.scale.size == 1):
            return None
        zeros = given.zero_point if isinstance(given.zero_point, np.ndarray) else np.zeros(0)
        return float(given.scale[0]), int(zeros[0]) if zeros.size else 0

    def describe(self) -> str:
        typed = f"{self.tensor.type.lower()}[{','.join(map(str, self.tensor.signature))}]"
        if not self.grid:
            return typed
        return f"{typed}, scale {np.float32(self.grid[0])!s}, zero point {self.grid[1]}"

    def to_json(self) -> dict[str, Any]:
        scale, zero_point = self.grid or (None, None)
        return {
            "signature": self.signature,
            "name": self.name,
            "type": self.tensor.type.lower(),
            "shape": list(self.tensor.signature),
            "scale": scale if np.isfinite(scale or 0) else None,
            "zero_point": zero_point,
        }


def ends(model: Model) -> list[End]:
    return [
        End(entry.key, side, name, tensor)
        for entry in model.entry_points()
        for side, tensors in (("input", entry.inputs), ("output", entry.outputs))
        for name, tensor in tensors
    ]
