"""Builds small float models through LiteRT's object API, without using the code under test."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as fb

SAME, VALID = fb.Padding.SAME, fb.Padding.VALID
RELU, RELU6 = fb.ActivationFunctionType.RELU, fb.ActivationFunctionType.RELU6


def serialize(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def table(b, offsets, small=()):
    """A flatbuffer table of offsets and one-byte numbers, both by slot."""
    b.StartObject(8)
    for slot, offset in offsets.items():
        b.PrependUOffsetTRelativeSlot(slot, offset, 0)
    for slot, number in dict(small).items():
        b.PrependUint8Slot(slot, number, 0)
    return b.EndObject()


def only(b, offset):
    """A flatbuffer vector of one table."""
    b.StartVector(4, 1, 4)
    b.PrependUOffsetTRelative(offset)
    return b.EndVector()


class Graph:
    """One subgraph. Tensors are indices; an array given as an operand becomes a constant."""

    def __init__(self, parent=None, seed=0):
        self.model = parent.model if parent else new_model()
        self.rng = parent.rng if parent else np.random.default_rng(seed)
        self.index = len(self.model.subgraphs)
        self.graph = fb.SubGraphT(
            tensors=[], inputs=[], outputs=[], operators=[], name=f"graph{self.index}"
        )
        self.model.subgraphs.append(self.graph)

    def shape(self, tensor):
        return list(self.graph.tensors[tensor].shape)

    def weights(self, *shape):
        fan_in = max(np.prod(shape[1:]), 1)
        return (self.rng.standard_normal(shape) / np.sqrt(fan_in)).astype(np.float32)

    def tensor(self, shape, name=None, dtype="float32", **fields):
        name = name or f"t{self.index}_{len(self.graph.tensors)}"
        kind = getattr(fb.TensorType, str(dtype).upper())
        self.graph.tensors.append(fb.TensorT(list(shape), kind, name=name, **fields))
        return len(self.graph.tensors) - 1

    def input(self, shape, name=None, dtype="float32", **fields):
        name = name or f"x{len(self.graph.inputs) or ''}"
        self.graph.inputs.append(self.tensor(shape, name, dtype, **fields))
        return self.graph.inputs[-1]

    def buffer(self, array):
        self.model.buffers.append(fb.BufferT(data=np.frombuffer(array.tobytes(), np.uint8)))
        return len(self.model.buffers) - 1

    def constant(self, array, name=None, shape=None, **fields):
        shape = array.shape if shape is None else shape
        return self.tensor(shape, name, array.dtype, buffer=self.buffer(array), **fields)

    def operand(self, value):
        if isinstance(value, list | tuple):
            value = np.array(value, np.int32)
        if isinstance(value, np.ndarray | np.generic):
            return self.constant(np.asarray(value))
        return -1 if value is None else value

    def add(self, kind, inputs, outputs, options=None, version=1, **fields):
        """Append an op whose output tensors exist already."""
        custom = not hasattr(fb.BuiltinOperator, kind)
        code = fb.BuiltinOperator.CUSTOM if custom else getattr(fb.BuiltinOperator, kind)
        self.model.operatorCodes.append(
            fb.OperatorCodeT(min(code, 127), kind if custom else None, version, code)
        )
        inputs = [self.operand(value) for value in inputs]
        op = fb.OperatorT(len(self.model.operatorCodes) - 1, inputs, list(outputs), **fields)
        if options is not None:
            table = type(options).__name__.removesuffix("T")
            if hasattr(fb.BuiltinOptions, table):
                op.builtinOptions = options
                op.builtinOptionsType = getattr(fb.BuiltinOptions, table)
            else:
                op.builtinOptions2 = options
                op.builtinOptions2Type = getattr(fb.BuiltinOptions2, table)
        self.graph.operators.append(op)

    def op(self, kind, inputs, shape=None, options=None, name=None, dtype="float32", **fields):
        """Append an op with one output, by default of the first input's shape."""
        inputs = [self.operand(value) for value in inputs]
        output = self.tensor(self.shape(inputs[0]) if shape is None else shape, name, dtype)
        self.add(kind, inputs, [output], options, **fields)
        return output

    def dense(self, x, weights, bias=None, name=None, activation=0):
        """`weights` is an array or a tensor."""
        weights = self.operand(weights)
        options = fb.FullyConnectedOptionsT(activation, keepNumDims=True)
        shape = [*self.shape(x)[:-1], self.shape(weights)[0]]
        return self.op("FULLY_CONNECTED", [x, weights, bias], shape, options, name)

    def conv(self, x, weights, bias=None, name=None, activation=0, stride=1, depthwise=False):
        weights = self.operand(weights)
        channels = self.shape(weights)[3 if depthwise else 0]
        batch, height, width, depth = self.shape(x)
        shape = [batch, -(-height // stride), -(-width // stride), channels]
        inputs = [x, weights, np.zeros(channels, np.float32) if bias is None else bias]
        if depthwise:
            options = fb.DepthwiseConv2DOptionsT(
                SAME, stride, stride, channels // depth, activation
            )
            return self.op("DEPTHWISE_CONV_2D", inputs, shape, options, name)
        options = fb.Conv2DOptionsT(SAME, stride, stride, activation)
        return self.op("CONV_2D", inputs, shape, options, name)

    def reshape(self, x, shape, name=None):
        return self.op("RESHAPE", [x, list(shape)], shape, name=name)

    def outputs(self, *tensors, signature="serving_default"):
        self.graph.outputs = list(tensors)
        if signature:
            inputs, outputs = (
                [fb.TensorMapT(self.graph.tensors[t].name, t) for t in side]
                for side in (self.graph.inputs, tensors)
            )
            self.model.signatureDefs.append(
                fb.SignatureDefT(inputs, outputs, signature, self.index)
            )
        return self

    def metadata(self, name, content):
        entry = fb.MetadataT(name, self.buffer(np.frombuffer(content, np.uint8)))
        self.model.metadata = [*(self.model.metadata or []), entry]

    def bytes(self):
        return serialize(self.model)


def new_model():
    return fb.ModelT(3, [], [], buffers=[fb.BufferT()], signatureDefs=[])
