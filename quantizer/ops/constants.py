"""Float constants as models really hold them: in float16, sparse, or behind layout ops."""

import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from tflite_quantizer.algorithms.float16 import to_float32
from tflite_quantizer.algorithms.grid import Floats
from tflite_quantizer.algorithms.tiling import Adjust, float_tiles
from tflite_quantizer.ops.table import row_of
from tflite_quantizer.utils.errors import ModelError
from tflite_quantizer.utils.graph import sparse
from tflite_quantizer.utils.graph.ir import Model, Op, Pending, Quantization, Sink, Tensor
from tflite_quantizer.utils.modelfile.schema import numpy_type
from tflite_quantizer.utils.system.mapping import HUGE_PAGE, release
from tflite_quantizer.utils.system.threads import Task
from tflite_quantizer.utils.text import quoted

Shape = tuple[int, ...]

FLOAT_TYPES = ("FLOAT32", "FLOAT16", "BFLOAT16")


@dataclass(frozen=True, eq=False, slots=True)
class Adjusted(Pending):
    """Float32 values that a rewrite derives from another constant's, row by row."""

    base: "Constant"
    adjust: Adjust


def adjusted(base: "Constant", adjust: Adjust) -> Adjusted:
    if isinstance(first := base.origin.data, Adjusted) and first.base.shape == base.shape:
        # One step from the stored values, so that the rows can still be done a tile at a time.
        return adjusted(first.base, lambda rows, at: adjust(first.adjust(rows, at), at))

    def write(sink: Sink) -> None:
        for at, tile in base.tiles():
            sink(result, at * tile[0].nbytes, adjust(tile, at))

    result = Adjusted(
        4 * base.size, lambda sink: [Task(4 * base.size, partial(write, sink))], base, adjust
    )
    return result


@dataclass(frozen=True)
class Constant:
    """The values of a stored tensor after some transposes, each of a reshaped array."""

    origin: Tensor
    shape: Shape
    transposes: tuple[tuple[Shape, Shape], ...] = ()
    codes: Tensor | None = None  # If a QUANTIZE rounds the stored floats first: its result.

    @property
    def grid(self) -> Quantization | None:
        """That the values lie on, as after quantization-aware training."""
        return (self.codes or self.origin).quantization

    @property
    def grid_axis(self) -> int | None:
        """Along which the grid's scales vary, or None if a reshape may have mixed it up."""
        axis, current = self.grid.axis if self.grid else 0, self.origin.shape
        for shape, order in self.transposes:
            if shape != current or axis not in order:
                return None
            axis, current = order.index(axis), tuple(shape[i] for i in order)
        return axis if current == self.shape else None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def storage(self) -> int:
        """Identifies the stored bytes, which tensors in several subgraphs may share."""
        return id(self.origin.data)

    @property
    def key(self) -> Hashable:
        """Equal for constants with the same values in the same order."""
        layout = id(self.origin) if self.is_sparse or self.origin.quantization else self.origin.type
        return (self.storage, layout, self.size, self.transposes, self.codes)

    @property
    def is_sparse(self) -> bool:
        return "sparsity" in self.origin.extra

    @property
    def is_view(self) -> bool:
        """Whether `load` is free, and gives the values in the order of the file."""
        is_stored = isinstance(self.origin.data, np.ndarray) and not self.grid
        return is_stored and not (self.transposes or self.is_sparse)

    @property
    def stored_bytes(self) -> int:
        if isinstance(self.origin.data, Adjusted):
            base = self.origin.data.base  # Codes that were opened again would be stored as floats.
            return base.stored_bytes if base.origin.type in FLOAT_TYPES else 4 * self.size
        assert self.origin.data is not None
        return self.origin.data.nbytes + sparse.index_bytes(self.origin.extra.get("sparsity", {}))

    def load(self) -> NDArray[Any]:
        """The values, in their stored type if that is a float type."""
        origin, dtype = self.origin, numpy_type(self.origin.type)
        if isinstance(origin.data, Adjusted):
            result = np.empty((self.shape[0], self.size // self.shape[0]), np.float32)
            for at, tile in self.tiles():
                result[at : at + len(tile)] = tile
            return result.reshape(self.shape)
        assert isinstance(origin.data, np.ndarray)
        count = origin.data.nbytes // dtype.itemsize if self.is_sparse else origin.size
        stored = values = np.ndarray(count, dtype, origin.data)
        if self.is_sparse:
            try:
                values = sparse.densify(stored, origin.shape, origin.extra["sparsity"])
            except (LookupError, TypeError, ValueError):
                raise ModelError(f"the sparse tensor {quoted(origin.name)} is damaged") from None
        if grid := self.grid:
            values = _dequantized(values.reshape(origin.shape), grid, self.codes)
        for shape, order in self.transposes:
            values = values.reshape(shape).transpose(order)
        if not self.is_view:
            values = np.ascontiguousarray(values)
            release(stored)
        return values.reshape(self.shape)

    def tiles(self) -> Iterator[tuple[int, Floats]]:
        """(index on the first axis, float32 rows from there on), each valid until the next."""
        data = self.origin.data
        if isinstance(data, Adjusted):
            return ((at, data.adjust(tile, at)) for at, tile in data.base.tiles())
        return float_tiles(self.load().reshape(self.shape[0] if self.shape else 1, -1))

    def floats(self) -> NDArray[np.float32]:
        """A float32 copy."""
        values = self.load()
        copy = np.array(to_float32(values))
        release(values)
        return copy

    def finite_floats(self) -> NDArray[np.float32]:
        if not np.isfinite(values := self.floats()).all():
            raise self.not_finite()
        return values

    def not_finite(self) -> ModelError:
        return ModelError(f"the tensor {quoted(self.origin.name)} holds NaN or infinite values")

    @cached_property
    def _extent(self) -> tuple[float, float]:
        ends = np.array([(t.min(), t.max()) for _, t in self.tiles()])
        return float(ends.min()), float(ends.max())

    def extent(self) -> tuple[float, float]:
        """The lowest and the highest value, or NaN. The first call reads every value."""
        return self._extent

    def sample(self, count: int, axis: int = 0) -> Floats:
        """Up to `count` slices from all along an axis, as rows."""
        if isinstance(data := self.origin.data, Adjusted) and axis == 0:
            rows, step = data.base.sample(count), -(-self.shape[0] // count)
            return np.vstack([data.adjust(row[None], at * step) for at, row in enumerate(rows)])
        values = np.moveaxis(self.load(), axis, 0)
        some = values[:: -(-len(values) // count)]
        picked = np.empty(some.shape, np.float32)
        # Each row of a large file maps a huge page, so it is handed back before the next.
        for at in (
            range(len(some)) if axis == 0 and values.nbytes > 8 * HUGE_PAGE else [slice(None)]
        ):
            picked[at] = some[at]
            release(some[at])
        return picked.reshape(len(picked), -1)


def _dequantized(
    codes: NDArray[Any], given: Quantization, like: Tensor | None
) -> NDArray[np.float32]:
    """With `like`, the codes are floats that have yet to be rounded to its type."""
    scale, zero_point = np.asarray(given.scale), np.asarray(given.zero_point)
    grid = [scale.size if axis == given.axis else 1 for axis in range(codes.ndim)]
    shape = grid if scale.size > 1 else ()
    with np.errstate(all="ignore"):  # Callers refuse what is not finite.
        if like:
            ratios, limits = codes / scale.reshape(shape), np.iinfo(like.type.lower())
            rounded = np.trunc(ratios + np.copysign(np.float32(0.5), ratios))
            codes = (rounded + zero_point.reshape(shape).astype("f4")).clip(limits.min, limits.max)
        steps = codes - zero_point.reshape(shape).astype("f4")
        values: NDArray[np.float32] = steps * scale.reshape(shape)
    return values


def _is_readable(tensor: Tensor) -> bool:
    """Float, or bytes with scales for the tensor or for its channels."""
    if not (given := tensor.quantization):
        return tensor.type in FLOAT_TYPES
    if not (isinstance(given.scale, np.ndarray) and isinstance(given.zero_point, np.ndarray)):
        return False
    counts = (1, *tensor.shape[given.axis :][: given.axis >= 0])
    return tensor.type in ("INT8", "UINT8") and given.zero_point.size == given.scale.size in counts


def stored_constant(tensor: Tensor) -> Constant | None:
    stored = isinstance(tensor.data, np.ndarray | Adjusted) and not tensor.is_variable
    return (
        Constant(tensor, tensor.shape) if stored and tensor.size and _is_readable(tensor) else None
    )


_FOUND: WeakKeyDictionary[Model, dict[Tensor, Constant]] = WeakKeyDictionary()


def find_constants(model: Model) -> Mapping[Tensor, Constant]:
    """Every tensor of real numbers whose values are known without running the model."""
    if model in _FOUND:
        return _FOUND[model]
    stored = (t for graph in model.subgraphs for t in graph.tensors if t.data is not None)
    constants = {tensor: constant for tensor in stored if (constant := stored_constant(tensor))}
    for tensor in (tensor for graph in model.subgraphs for tensor in graph.inputs):
        constants.pop(tensor, None)
    for op in model.ops():
        source = constants.get(op.inputs[0]) if op.inputs and op.inputs[0] else None
        if source and len(op.outputs) == 1 and (result := _after(op, source)):
            constants[op.outputs[0]] = result
    return _FOUND.setdefault(model, constants)


def is_layout(op: Op) -> bool:
    """Whether the op would only retype or rearrange a constant."""
    return row_of(op).layout is not None


def _after(op: Op, source: Constant) -> Constant | None:
    (output,) = op.outputs
    if op.kind == "QUANTIZE":
        is_plain = not (source.transposes or source.grid) and source.origin.shape == output.shape
        is_rounded = is_plain and output.quantization and _is_readable(output)
        return replace(source, codes=output) if is_rounded else None
    widens = output.type in ("FLOAT32", source.origin.type) and not output.quantization
    if source.grid and op.operands[0].quantization and op.kind == "CAST":
        return None  # It reads the codes.
    if not widens or output.size != source.size or min(output.signature, default=0) < 0:
        return None
    if row_of(op).layout == "same order":
        return replace(source, shape=output.shape)
    if row_of(op).layout and (given := integers(op.operand(1))) is not None:
        order = tuple(axis % len(source.shape) for axis in given if source.shape)
        if sorted(order) == list(range(len(source.shape))):
            shape = tuple(source.shape[axis] for axis in order)
            return replace(
                source, shape=shape, transposes=(*source.transposes, (source.shape, order))
            )
    return None


def integers(tensor: Tensor | None) -> list[int] | None:
    """The values of a constant index operand."""
    if tensor is None or tensor.type not in ("INT32", "INT64"):
        return None
    if not isinstance(tensor.data, np.ndarray) or "sparsity" in tensor.extra:
        return None
    values: list[int] = np.ndarray(tensor.size, numpy_type(tensor.type), tensor.data).tolist()
    return values
