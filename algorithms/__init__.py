"""Quantization of NumPy arrays. Nothing here knows of graphs or files."""

from tflite_quantizer.algorithms.adaquant import AdaQuantTensor, adaquant_array
from tflite_quantizer.algorithms.grid import Spec, UniformQuantParams
from tflite_quantizer.algorithms.inputs import Inputs
from tflite_quantizer.algorithms.registry import Algorithm, register
from tflite_quantizer.algorithms.tensor import QuantizedTensor, quantize_array

__all__ = [
    "AdaQuantTensor", "Algorithm", "Inputs", "QuantizedTensor", "Spec", "UniformQuantParams",
    "adaquant_array", "quantize_array", "register",
]  # fmt: skip
