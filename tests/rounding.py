"""Float models whose weights lie on a grid already, so that few bits are no excuse for an error."""

import numpy as np
from builder import serialize
from runtimes import ops, type_of, unpack

from tflite_quantizer.algorithms import quantize_array

AXES = {"DEPTHWISE_CONV_2D": 3, "CONV_3D": 4, "CONV_3D_TRANSPOSE": 3}


def _channel_axis(op, rank):
    if op.kind == "BATCH_MATMUL":
        return rank - (2 if op.builtinOptions.adjY else 1)
    return op.builtinOptions.axis % rank if op.kind == "GATHER" else AXES.get(op.kind, 0)


def on_grid(model, bits, granularity, symmetric=True):
    """A model of one op, with its matrices and filters rounded. int8 needs no such help."""
    if bits >= 8:
        return model
    unpacked, (op,) = unpack(model), ops(model)
    block_size = int(granularity.partition("_")[2] or 0)
    for tensor in filter(None, op.operands):
        if tensor.data is not None and type_of(tensor) == "FLOAT32" and len(tensor.shape) > 1:
            values = tensor.data.view(np.float32).reshape(tensor.shape)
            axis = None if granularity == "TENSORWISE" else _channel_axis(op, values.ndim)
            codes = quantize_array(values, bits, axis, block_size=block_size, symmetric=symmetric)
            unpacked.buffers[tensor.buffer].data = codes.dequantize().ravel().view(np.uint8)
    return serialize(unpacked)
