"""Runs a model, given as bytes, on the real runtimes, and looks inside it with LiteRT's own API."""

import importlib.util
from pathlib import Path

import numpy as np
from ai_edge_litert import schema_py_generated as fb
from ai_edge_litert.interpreter import Interpreter, OpResolverType

MODELS = Path(__file__).with_name("models")
# Wrong numbers without an error are common, and differ between these two.
RESOLVERS = {
    "xnnpack": OpResolverType.AUTO,
    "builtin": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
}
LITERT = tuple(RESOLVERS)
MICRO = ("micro",) if importlib.util.find_spec("tflite_micro") else ()

_OPS, _TYPES = (
    {number: name for name, number in vars(enum).items() if name.isupper()}
    for enum in (fb.BuiltinOperator, fb.TensorType)
)


def interpreter(model, runtime="xnnpack"):
    loaded = Interpreter(
        model_content=model, experimental_op_resolver_type=RESOLVERS[runtime], num_threads=1
    )
    loaded.allocate_tensors()
    return loaded


def run(model, inputs, runtime="xnnpack", signature=None):
    """The outputs, dequantized. `inputs` are real values, and may differ from the stored shapes.

    A dictionary runs a signature and gives a dictionary. A list, or one array, runs the main
    subgraph by position and gives a list.
    """
    if isinstance(inputs, dict):
        runner = interpreter(model, runtime).get_signature_runner(signature)
        given, taken = runner.get_input_details(), runner.get_output_details()
        outputs = runner(**{name: encode(x, given[name]) for name, x in inputs.items()})
        return {name: decode(y, taken[name]) for name, y in outputs.items()}
    inputs = inputs if isinstance(inputs, list) else [inputs]
    if runtime == "micro":
        return _run_micro(model, inputs)
    loaded = interpreter(model, runtime)
    pairs = list(zip(inputs, loaded.get_input_details(), strict=True))
    for x, details in pairs:
        if np.shape(x) != tuple(details["shape"]):
            loaded.resize_tensor_input(details["index"], np.shape(x))
    loaded.allocate_tensors()
    for x, details in pairs:
        loaded.set_tensor(details["index"], encode(x, details))
    loaded.invoke()
    return [decode(loaded.get_tensor(d["index"]), d) for d in loaded.get_output_details()]


def _run_micro(model, inputs):
    from tflite_micro import runtime

    loaded = runtime.Interpreter.from_bytes(model, arena_size=1 << 23)
    for index, x in enumerate(inputs):
        loaded.set_input(encode(x, loaded.get_input_details(index)), index)
    loaded.invoke()
    indices = range(len(unpack(model).subgraphs[0].outputs))
    return [decode(loaded.get_output(i), loaded.get_output_details(i)) for i in indices]


def _grid(details):
    """(scale, zero point) of a quantized input or output, or None."""
    given = details["quantization_parameters"]
    if np.issubdtype(details["dtype"], np.integer) and np.any(given["scales"]):
        return np.float32(given["scales"][0]), int(given["zero_points"][0])
    return None


def encode(values, details):
    if grid := _grid(details):
        limits = np.iinfo(details["dtype"])
        values = np.clip(np.rint(values / grid[0]) + grid[1], limits.min, limits.max)
    return np.asarray(values, details["dtype"])


def decode(values, details):
    grid = _grid(details)
    return (values.astype(np.float32) - grid[1]) * grid[0] if grid else values


def random_inputs(model, seed=0, indices_below=4):
    """A list for `run`: normal values for float inputs, and small indices for the others."""
    rng, graph = np.random.default_rng(seed), unpack(model).subgraphs[0]
    return [
        np.asarray(rng.standard_normal(tuple(tensor.shape)), np.float32)
        if "FLOAT" in type_of(tensor)
        else np.asarray(rng.integers(indices_below, size=tuple(tensor.shape)))
        for tensor in (graph.tensors[index] for index in graph.inputs)
    ]


def sqnr(expected, actual):
    """Signal to noise in dB: infinite for equal arrays, and minus infinity if there is NaN."""
    expected, actual = np.asarray(expected, np.float64), np.asarray(actual, np.float64)
    assert expected.shape == actual.shape
    with np.errstate(all="ignore"):
        noise = np.sum((expected - actual) ** 2)
        ratio = 10 * np.log10(np.sum(expected**2) / noise) if noise else np.inf
    return -np.inf if np.isnan(ratio) else float(ratio)


def assert_close(source, quantized, decibels, inputs=None, runtimes=LITERT, signature=None):
    """Every output of `quantized`, on every runtime, is this near to that of `source`."""
    inputs = random_inputs(source) if inputs is None else inputs
    expected = run(source, inputs, "builtin", signature)
    for runtime in runtimes:
        actual = run(quantized, inputs, runtime, signature)
        assert len(actual) == len(expected)
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert np.any(expected[key]), "an output of zeros proves nothing"
            found = sqnr(expected[key], actual[key])
            assert found >= decibels, f"output {key} has {found:.1f} dB on {runtime}"


def unpack(model):
    return fb.ModelT.InitFromPackedBuf(model, 0)


def type_of(tensor):
    return _TYPES[tensor.type]


def ops(model, subgraph=0):
    """The ops, each with `kind`, `version` and `operands`. An operand has its bytes as `data`."""
    unpacked = unpack(model)
    graph = unpacked.subgraphs[subgraph]
    for tensor in graph.tensors:
        tensor.data = unpacked.buffers[tensor.buffer].data
    for op in graph.operators:
        code = unpacked.operatorCodes[op.opcodeIndex]
        op.kind, op.version = _OPS[max(code.builtinCode, code.deprecatedBuiltinCode)], code.version
        op.operands = [None if index < 0 else graph.tensors[index] for index in op.inputs]
    return graph.operators


def kinds(model, subgraph=0):
    return [op.kind for op in ops(model, subgraph)]


def find(model, kind, subgraph=0):
    """The only op of a kind."""
    (op,) = (op for op in ops(model, subgraph) if op.kind == kind)
    return op


def weight_types(model, kind="FULLY_CONNECTED", subgraph=0):
    return [type_of(op.operands[1]) for op in ops(model, subgraph) if op.kind == kind]


def undelegated(model):
    """The kinds of the main subgraph's ops that XNNPACK leaves to the builtin kernels."""
    details = interpreter(model)._get_ops_details()
    delegates = [op for op in details if op["op_name"] == "DELEGATE"]
    needed = set(unpack(model).subgraphs[0].outputs)
    needed.update(tensor for op in delegates for tensor in op["inputs"])
    delegated = {tensor for op in delegates for tensor in op["outputs"]}
    left = []
    for op in reversed(details[: len(details) - len(delegates)]):
        if needed.intersection(op["outputs"]) - delegated:
            left.append(op["op_name"])
            needed.update(op["inputs"])
    return left[::-1]
