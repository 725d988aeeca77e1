"""The verifier catches mistakes in the ops that passes add."""

from dataclasses import replace

import numpy as np
import pytest
from builder import Graph
from op_models import ROWS, layer
from static_helpers import A8, A16, static

from tflite_quantizer import TargetError
from tflite_quantizer.passes import lowering
from tflite_quantizer.transformer import static as transformer
from tflite_quantizer.utils.graph.ir import Quantization


def ending_in(*kinds):
    g = Graph()
    x = layer(g, g.input(ROWS))
    for kind in kinds:
        x = g.op(kind, [x])
    return g.outputs(x).bytes()


def test_a_guard_with_another_scale_is_caught(monkeypatch):
    real, other = transformer.in_format, Quantization(np.float32([9]), np.int64([0]))
    monkeypatch.setattr(transformer, "in_format", lambda *a: replace(real(*a), quantization=other))
    with pytest.raises(TargetError, match=r"MAXIMUM.*need one format"):
        static(ending_in("ABS", "RSQRT"), A8)


def test_a_lowered_op_without_a_kernel_is_caught(monkeypatch):
    real = lowering._product
    monkeypatch.setattr(
        lowering, "_product", lambda *a: replace(real(*a), kind="SQUARED_DIFFERENCE")
    )
    with pytest.raises(TargetError, match=r"SQUARED_DIFFERENCE.*no a16 kernel"):
        static(ending_in("SQUARE"), A16, target="npu")
