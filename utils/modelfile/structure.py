"""What the rest of the package may assume of a model that has been read.

Damage raises ValueError, and a size beyond a limit ModelError. Only what no runtime would accept
counts as damage: old converters leave the shapes of computed tensors empty, so those pass.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tflite_quantizer.utils import limits
from tflite_quantizer.utils.errors import ModelError
from tflite_quantizer.utils.graph import sparse
from tflite_quantizer.utils.graph.ir import Model, Op, Subgraph, Tensor
from tflite_quantizer.utils.modelfile.packing import packed_size
from tflite_quantizer.utils.modelfile.schema import type_bits
from tflite_quantizer.utils.text import quoted

MANY = limits.MAX_LIST
FIRST, SECOND, THIRD, TWO, ALL = slice(1), slice(1, 2), slice(2, 3), slice(2), slice(None)
_STRIDES = ("stride_w", "stride_h")
_WINDOW = (*_STRIDES, "filter_width", "filter_height")


@dataclass(frozen=True, slots=True)
class Arity:
    """`ranks` has a character for each input: its rank, * for any, or ? if it may be omitted."""

    ranks: str
    most: int = 0  # Inputs, if there may be more than `ranks` lists.
    outputs: tuple[int, int] = (1, 1)
    positive: tuple[str, ...] = ()  # Options.
    options_type: str | None = None  # If it cannot do without its options.
    values: slice | None = None  # The inputs that are real numbers just if the first output is.
    is_discrete: bool = False  # Its output is an index or a truth value.
    bias: tuple[int, int] | None = None  # Its operand, and the axis of operand 1 that it follows.


_ARITIES = {
    "FULLY_CONNECTED": Arity("**?", outputs=(1, 2), values=FIRST, bias=(2, -2)),
    "CONV_2D": Arity("44?", positive=_STRIDES, values=FIRST, bias=(2, 0)),
    "DEPTHWISE_CONV_2D": Arity("44?", positive=_STRIDES, values=FIRST, bias=(2, 3)),
    "TRANSPOSE_CONV": Arity("*44?", positive=_STRIDES, values=THIRD, bias=(3, 0)),
    "CONV_3D": Arity("55?", positive=(*_STRIDES, "stride_d"), values=FIRST),
    "CONV_3D_TRANSPOSE": Arity("*55?", positive=(*_STRIDES, "stride_d"), values=THIRD),
    "MAX_POOL_2D AVERAGE_POOL_2D L2_POOL_2D": Arity("4", positive=_WINDOW, values=FIRST),
    "LSTM": Arity("*", 24, (1, 4), values=FIRST),  # Its basic kernel has other operands.
    "UNIDIRECTIONAL_SEQUENCE_LSTM": Arity("*?222?222????111??**", 24, values=FIRST),
    "BIDIRECTIONAL_SEQUENCE_LSTM": Arity("*?222?222????111", 48, (1, 2), values=FIRST),
    "RNN UNIDIRECTIONAL_SEQUENCE_RNN": Arity("*22**", values=FIRST),
    "BIDIRECTIONAL_SEQUENCE_RNN": Arity("*22**22**???", outputs=(1, 2), values=FIRST),
    "SVDF": Arity("*22?*", positive=("rank",), values=FIRST),
    """ABS COS DENSIFY ELU EXP GELU HARD_SWISH L2_NORMALIZATION LEAKY_RELU LOG LOGISTIC LOG_SOFTMAX
    NEG RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 RSQRT SIN SOFTMAX SQRT SQUARE SQUEEZE
    TANH""": Arity("*", values=FIRST),
    "CAST DEQUANTIZE QUANTIZE READ_VARIABLE": Arity("*"),
    "RANK SHAPE": Arity("*", is_discrete=True),
    "DEPTH_TO_SPACE SPACE_TO_DEPTH": Arity("4", positive=("block_size",), values=FIRST),
    "ADD DIV MAXIMUM MINIMUM MUL POW PRELU SQUARED_DIFFERENCE SUB": Arity("**", values=TWO),
    """BATCH_MATMUL BROADCAST_TO EXPAND_DIMS GATHER GATHER_ND MEAN MIRROR_PAD REDUCE_MAX REDUCE_MIN
    REDUCE_PROD RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_V2 SUM TILE
    TRANSPOSE""": Arity("**", values=FIRST),
    "EMBEDDING_LOOKUP FILL": Arity("**", values=SECOND),
    """ARG_MAX ARG_MIN EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL
    NOT_EQUAL""": Arity("**", is_discrete=True),
    "RESHAPE": Arity("*?", values=FIRST),
    "PAD PADV2": Arity("**?", values=FIRST),
    "BATCH_TO_SPACE_ND SLICE SPACE_TO_BATCH_ND": Arity("***", values=FIRST),
    "DYNAMIC_UPDATE_SLICE": Arity("***", values=TWO),
    "SELECT SELECT_V2": Arity("***", values=slice(1, 3)),
    "STRIDED_SLICE": Arity("****", values=FIRST),
    "CONCATENATION PACK ADD_N": Arity("*", MANY, values=ALL),
    "UNPACK": Arity("*", outputs=(1, MANY), values=FIRST),
    "SPLIT": Arity("**", outputs=(1, MANY), values=SECOND),
    "SPLIT_V": Arity("***", outputs=(1, MANY), values=FIRST),
    "TOPK_V2": Arity("**", outputs=(2, 2), values=FIRST),
    "VAR_HANDLE": Arity(""),
    "ASSIGN_VARIABLE": Arity("**", outputs=(0, 0)),
    "CALL_ONCE": Arity("", 0, (0, 0), options_type="CallOnceOptions"),
    "IF": Arity("*", MANY, (0, MANY), options_type="IfOptions"),
    "WHILE": Arity("", MANY, (0, MANY), options_type="WhileOptions"),
    "STABLEHLO_COMPOSITE": Arity("", MANY, (0, MANY), options_type="StableHLOCompositeOptions"),
}
ARITIES = {kind: arity for kinds, arity in _ARITIES.items() for kind in kinds.split()}

# From an op's counts of inputs and outputs, those of each subgraph that it calls.
_CALLS: dict[str, Callable[[int, int], list[tuple[int, int]]]] = {
    "CALL_ONCE": lambda inputs, outputs: [(0, 0)],
    "IF": lambda inputs, outputs: [(inputs - 1, outputs)] * 2,
    "WHILE": lambda inputs, outputs: [(outputs, 1), (inputs, inputs)],
    "STABLEHLO_COMPOSITE": lambda inputs, outputs: [(inputs, outputs)],
}


def check_structure(model: Model, file_size: int) -> None:
    tensors = [tensor for graph in model.subgraphs for tensor in graph.tensors]
    sizes = {shape: _size(shape) for shape in {tensor.shape for tensor in tensors}}
    # First, since it bounds the work of checking sparse layouts.
    _check_growth([tensor for tensor in tensors if tensor.data is not None], file_size)
    for tensor in tensors:
        if problem := _tensor_problem(tensor, sizes[tensor.shape]):
            raise ValueError(f"the tensor {quoted(tensor.name)} {problem}")
    for graph in model.subgraphs:
        _check_ops(graph, model.subgraphs)
    _check_calls(model.subgraphs)


def _size(shape: tuple[int, ...]) -> int:
    """-1 for a shape that no tensor has."""
    if len(shape) > limits.MAX_RANK:
        raise ModelError(limits.over("a tensor", limits.MAX_RANK, "dimensions"))
    if min(shape, default=0) < 0:
        return -1
    if math.prod(filter(None, shape)) > limits.MAX_ELEMENTS:
        raise ModelError(limits.over(f"the shape {list(shape)}", limits.MAX_ELEMENTS, "elements"))
    return math.prod(shape)


def _tensor_problem(tensor: Tensor, size: int) -> str | None:
    if size < 0:
        return "has a negative dimension"
    signature = tensor.extra.get("shape_signature")
    if signature and (len(signature) != len(tensor.shape) or min(signature) < -1):
        return "has a shape that contradicts its signature"
    if tensor.data is not None:
        if "sparsity" in tensor.extra:
            size = sparse.stored_count(tensor.shape, tensor.extra["sparsity"])
        if size < 0:
            return "has a sparse layout that does not fit its shape"
        if tensor.data.nbytes < packed_size(size, type_bits(tensor.type) or 0):
            return "has less data than its shape needs"
    return _quantization_problem(tensor) if tensor.quantization else None


def _quantization_problem(tensor: Tensor) -> str | None:
    given = tensor.quantization
    assert given is not None
    if blocks := given.blocks:
        parts = filter(None, (blocks.scales, blocks.zero_points))
        if any(part.quantization and part.quantization.extra.get("details") for part in parts):
            return "takes its scales from a tensor that has block scales itself"
    if not isinstance(given.scale, np.ndarray) or not given.scale.size:
        return None
    count = given.scale.size
    if count == 1 and not 0 <= given.scale[0] < math.inf:
        return "has a scale that is negative or not finite"
    if isinstance(given.zero_point, np.ndarray) and given.zero_point.size not in (0, 1, count):
        return "has unequal numbers of scales and zero points"
    # Old converters give a bias the axis of its filter.
    axis = given.axis if len(tensor.shape) > 1 else 0
    if count > 1 and tensor.shape and (axis < 0 or tensor.shape[axis : axis + 1] != (count,)):
        return "has scales that do not fit its shape"
    return None


def _check_ops(graph: Subgraph, graphs: Sequence[Subgraph]) -> None:
    unwritten = {tensor for op in graph.ops for tensor in op.outputs if not tensor.is_variable}
    if given := unwritten.intersection(graph.inputs):
        raise ValueError(f"an op writes to the input {quoted(min(t.name for t in given))}")
    for op in graph.ops:
        if problem := _op_problem(op, graphs) or _order_problem(op, unwritten):
            raise ValueError(f"op {op.position}, {op.kind}, {problem}")


def _order_problem(op: Op, unwritten: set[Tensor]) -> str | None:
    if not unwritten.isdisjoint(op.inputs):
        return "reads a tensor before it is computed"
    for tensor in op.outputs:
        if tensor in unwritten:
            unwritten.remove(tensor)
        elif not tensor.is_variable:
            return f"computes {quoted(tensor.name)} a second time"
    return None


def _op_problem(op: Op, graphs: Sequence[Subgraph]) -> str | None:
    if (arity := ARITIES.get(op.kind)) is None:
        return None
    if problem := _operand_problem(op, arity):
        return problem
    for name in arity.positive:
        if op.options.get(name, 0) < 1:
            return f"has no positive {name}"
    for tensor in op.inputs[arity.values] if arity.values else ():
        if tensor and tensor.type != (output := op.outputs[0]).type and _clash(tensor, output):
            return f"turns {tensor.type} into {output.type}"
    if arity.is_discrete and "FLOAT" in op.outputs[0].type:
        return f"yields {op.outputs[0].type}"
    if arity.bias and (bias := op.operand(arity.bias[0])) and bias.data is not None:
        shape = op.required(1).shape
        if len(shape) in (2, 4) and bias.size != shape[arity.bias[1]]:
            return "has a bias that does not fit its weights"
    return _call_problem(op, arity, graphs) if arity.options_type else None


def _clash(given: Tensor, output: Tensor) -> bool:
    """Floats meet integers. Only stored codes, such as a table's, come out as floats."""
    is_stored_codes = given.quantization is not None and given.data is not None
    return ("FLOAT" in given.type) != ("FLOAT" in output.type) and not is_stored_codes


def _operand_problem(op: Op, arity: Arity) -> str | None:
    inputs, (fewest, most) = op.inputs, arity.outputs
    if len(inputs) > (arity.most or len(arity.ranks)) or not fewest <= len(op.outputs) <= most:
        return f"has {len(inputs)} inputs and {len(op.outputs)} outputs"
    if arity.most == MANY and None in inputs:
        return f"lacks its operand {inputs.index(None)}"
    for index, rank in enumerate(arity.ranks):
        if rank == "?":
            continue
        if index >= len(inputs) or (tensor := inputs[index]) is None:
            return f"lacks its operand {index}"
        is_known = rank != "*" and (tensor.shape or tensor.data is not None)
        if is_known and len(tensor.shape) != int(rank):
            return f"needs {rank} dimensions in its operand {index}, not {len(tensor.shape)}"
    return None


def _call_problem(op: Op, arity: Arity, graphs: Sequence[Subgraph]) -> str | None:
    if op.options_type != arity.options_type:
        return "lacks its options"
    called = [graphs[index] for index in op.callees if 0 <= index < len(graphs)]
    counts = [(len(graph.inputs), len(graph.outputs)) for graph in called]
    if counts != _CALLS[op.kind](len(op.inputs), len(op.outputs)):
        return "calls a subgraph that is missing, or has other inputs and outputs"
    return None


def _check_calls(graphs: Sequence[Subgraph]) -> None:
    """Follows calls a level at a time. With recursion there is no last level."""
    callees = [{index for op in graph.ops for index in op.callees} for graph in graphs]
    level = set(range(len(graphs)))
    if missing := set().union(*callees) - level:
        raise ValueError(f"there is no subgraph {min(missing)}")
    for _ in range(limits.MAX_CALL_DEPTH + 1):
        if not (level := {index for caller in level for index in callees[caller]}):
            return
    raise ValueError(f"subgraphs call themselves, or nest over {limits.MAX_CALL_DEPTH} deep")


def _check_growth(constants: Sequence[Tensor], file_size: int) -> None:
    """Buffers can overlap and sparse tensors unfold, so the file's size bounds neither."""
    stored = {id(t.data): t.data.nbytes for t in constants if t.data is not None}
    if sum(stored.values()) > limits.MAX_MODEL_BYTES:
        raise ModelError(limits.over("the sum of its constants", limits.MAX_MODEL_BYTES, "bytes"))
    room = limits.room(file_size, limits.SPARSE_GROWTH)
    if sum(4 * tensor.size for tensor in constants if "sparsity" in tensor.extra) > room:
        raise ModelError(limits.over("the full size of its sparse tensors", room, "bytes"))
