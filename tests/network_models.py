"""Small whole networks of the kinds that people deploy. `NETWORKS[name]()` gives the bytes."""

import flatbuffers
import numpy as np
from builder import RELU, RELU6, Graph, fb, only, table
from op_models import add, mul


def conv(g, x, channels, size=1, **options):
    weights = 1.4 * g.weights(channels, size, size, g.shape(x)[-1])
    return g.conv(x, weights, g.weights(channels) / 8, **options)


def depthwise(g, x, **options):
    channels = g.shape(x)[-1]
    weights = np.moveaxis(1.4 * g.weights(channels, 3, 3, 1), (0, 3), (3, 0)).copy()
    return g.conv(x, weights, g.weights(channels) / 8, depthwise=True, **options)


def pooled(g, x, keep=False):
    shape = [1, *[1, 1] * keep, g.shape(x)[-1]]
    return g.op("MEAN", [x, [1, 2]], shape, fb.ReducerOptionsT(keep))


def dense(g, x, width, activation=0):
    weights = 1.4 * g.weights(width, g.shape(x)[-1])
    return g.dense(x, weights, g.weights(width) / 8, activation=activation)


def swish(g, x):
    return mul(g, x, g.op("LOGISTIC", [x]))


def resnet():
    g = Graph()
    x = conv(g, g.input([1, 16, 16, 3]), 32, 3, activation=RELU)
    for channels in (64, 128):
        y = conv(g, conv(g, x, channels, 3, stride=2, activation=RELU), channels, 3)
        x = g.op("RELU", [add(g, y, conv(g, x, channels, stride=2))])
    return g.outputs(dense(g, pooled(g, x), 16)).bytes()


def _mobilenet(g):
    x = conv(g, g.input([1, 32, 32, 3]), 8, 3, activation=RELU6)
    for channels in (16, 64, 128):
        x = conv(g, depthwise(g, x, stride=2, activation=RELU6), channels, activation=RELU6)
    return dense(g, pooled(g, x), 16)


def mobilenet():
    g = Graph()
    return g.outputs(_mobilenet(g)).bytes()


def image_classifier(mean, deviation):
    """With the metadata that MediaPipe asks for. It takes (pixels - mean) / deviation."""
    g, b = Graph(), flatbuffers.Builder()
    numbers = [b.CreateNumpyVector(np.float32(values).ravel()) for values in (mean, deviation)]
    units = only(b, table(b, {1: table(b, dict(enumerate(numbers)))}, {0: 1}))
    rgb = table(b, {1: table(b, {}, {0: 1})}, {0: 2})
    name, version = b.CreateString("scores"), b.CreateString("1.0.0")
    inputs, outputs = only(b, table(b, {3: rgb, 4: units})), only(b, table(b, {0: name}))
    b.Finish(table(b, {3: only(b, table(b, {2: inputs, 3: outputs})), 7: version}), b"M001")
    g.metadata("TFLITE_METADATA", bytes(b.Output()))
    return g.outputs(g.op("SOFTMAX", [_mobilenet(g)], options=fb.SoftmaxOptionsT(1.0))).bytes()


def efficientnet():
    g = Graph()
    x = swish(g, conv(g, g.input([1, 16, 16, 3]), 16, 3))
    for _ in range(2):
        y = swish(g, depthwise(g, swish(g, conv(g, x, 64))))
        gate = conv(g, swish(g, conv(g, pooled(g, y, keep=True), 8)), 64)
        x = add(g, x, conv(g, mul(g, y, g.op("LOGISTIC", [gate])), 16))
    return g.outputs(dense(g, pooled(g, x), 16)).bytes()


def perceptron():
    g = Graph()
    x = g.input([1, 640])
    for width in (256, 128, 128, 8, 128, 256):
        x = dense(g, x, width, RELU)
    return g.outputs(dense(g, x, 640)).bytes()


NETWORKS = {build.__name__: build for build in (resnet, mobilenet, efficientnet, perceptron)}
