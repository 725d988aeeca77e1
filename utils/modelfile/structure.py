"""What the rest of the package may assume of a model that has been read.

Damage raises ValueError, and a size beyond a limit ModelError. Only what no runtime would accept
counts as damage: old converters leave the shapes of computed tensors empty, so those pass.
"""

import math
from collections.abc import Sequence

import numpy as np

from tflite_quantizer.utils import limits
from tflite_quantizer.utils.errors import ModelError
from tflite_quantizer.utils.graph import sparse
from tflite_quantizer.utils.graph.ir import Model, Op, Subgraph, Tensor
from tflite_quantizer.utils.modelfile.packing import packed_size
from tflite_quantizer.utils.modelfile.schema import type_bits
from tflite_quantizer.utils.text import quoted


def check_structure(model: Model, file_size: int) -> None:
    tensors = list(model.tensors())
    sizes = {shape: _size(shape) for shape in {tensor.shape for tensor in tensors}}
    # First, since it bounds the work of checking sparse layouts.
    _check_growth(model, file_size)
    for tensor in tensors:
        if problem := _tensor_problem(tensor, sizes[tensor.shape]):
            raise ValueError(f"the tensor {quoted(tensor.name)} {problem}")
    for graph in model.subgraphs:
        _check_order(graph)
    _check_calls(model.subgraphs)


def _size(shape: tuple[int, ...]) -> int:
    """The number of elements, or -1 if a dimension is negative."""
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


def _check_order(graph: Subgraph) -> None:
    unwritten = {tensor for op in graph.ops for tensor in op.outputs if not tensor.is_variable}
    if given := unwritten.intersection(graph.inputs):
        raise ValueError(f"an op writes to the input {quoted(min(t.name for t in given))}")
    for op in graph.ops:
        if problem := _order_problem(op, unwritten):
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


def _check_growth(model: Model, file_size: int) -> None:
    """Buffers can overlap and sparse tensors unfold, so the file's size bounds neither."""
    if model.constant_bytes() > limits.MAX_MODEL_BYTES:
        raise ModelError(limits.over("the sum of its constants", limits.MAX_MODEL_BYTES, "bytes"))
    room = limits.room(file_size, limits.SPARSE_GROWTH)
    unfolded = (t for t in model.tensors() if t.data is not None and "sparsity" in t.extra)
    if sum(4 * tensor.size for tensor in unfolded) > room:
        raise ModelError(limits.over("the full size of its sparse tensors", room, "bytes"))
