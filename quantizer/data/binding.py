"""Fits users' arrays to a model's inputs: by name, by shape and by type."""

import math
from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np

from tflite_quantizer.utils.errors import DataError, unknown
from tflite_quantizer.utils.graph.codes import Array, from_real
from tflite_quantizer.utils.graph.ir import Signature, Tensor
from tflite_quantizer.utils.text import printable, quoted

Shape = tuple[int, ...]
T = TypeVar("T")


def name_labels(name: str, word: str = "if") -> str:
    return f"{word} {quoted(name)} holds labels, pass --labels {quoted(name)} (labels= in Python)"


def by_name(entry: Signature, given: Mapping[str, T]) -> list[T]:
    """The values in the order of the inputs. A lone value goes to a lone input."""
    if len(given) == len(entry.inputs) == 1:
        return list(given.values())
    names = [name for name, _ in entry.inputs]
    spellings = {tensor.name: name for name, tensor in entry.inputs} | {n: n for n in names}
    named = {spellings.get(key, key): value for key, value in given.items()}
    missing = [name for name in names if name not in named]
    if strangers := [key for key in named if key not in names]:
        message = unknown("input", strangers[0], missing or names)
        if len(given) > len(names):
            likely = next(
                (key for key in strangers if str(key).lower().startswith(("y", "label", "target"))),
                strangers[-1],
            )
            message += "." * (not message.endswith("?")) + f" {name_labels(str(likely), 'If')}"
        raise DataError(message)
    if missing:
        state = dict(entry.inputs)[missing[0]]
        twins = [name for name, t in entry.outputs if (t.type, t.shape) == ("FLOAT32", state.shape)]
        tie = " ".join(f"{entry.key or 'serving_default'}/{n}" for n in (missing[0], *twins[:1]))
        remedy = f"; if an output is fed back to it, say which, as in --tie {printable(tie)}"
        raise DataError(
            f"there is no array for the input {quoted(missing[0])}" + remedy * bool(twins)
        )
    return [named[name] for name in names]


def by_position(entry: Signature, inputs: Sequence[Tensor], given: Sequence[T]) -> list[T]:
    """Values in the order of the subgraph's `inputs`, put in the order of the signature's."""
    if len(given) != len(inputs):
        names = ", ".join(quoted(name) for name, _ in entry.inputs)
        raise DataError(f"{len(given)} arrays cannot feed the inputs {names}; give each by name")
    return [given[inputs.index(tensor)] for _, tensor in entry.inputs]


def _fits(shape: Shape, wanted: Shape) -> bool:
    pairs = zip(shape, wanted, strict=True)
    return len(shape) == len(wanted) and all(w in (n, -1) for n, w in pairs)


def sample_shape(shape: Shape, name: str, tensor: Tensor, stacked: bool) -> Shape:
    """The shape of each of the samples that an array of `shape` holds.

    Where one batch and several samples are both possible, a `stacked` array is several samples.
    """
    wanted = tensor.signature
    if not wanted and not tensor.extra.get("has_rank") and math.prod(shape[stacked:]) != 1:
        return shape[stacked:]  # The model leaves even the rank open.
    readings = [shape[1:], (1, *shape[1:]), shape] if stacked else [shape, shape[1:]]
    readings += [(1, *shape[1:]), (1, *shape)]
    if wanted and shape and wanted[0] > 1 and shape[0] % wanted[0] == 0:
        readings.append((wanted[0], *shape[1:]))
    if len(wanted) == 1 and wanted[0] < 0 and len(shape) == 1:
        readings = [shape]
    # Axes of length 1, such as a grey image's channel, are often left out.
    long_axes = tuple(n for n in tensor.shape if n != 1)
    if long_axes in (tuple(n for n in part if n != 1) for part in (shape, shape[1:])):
        readings.append(tensor.shape)
    for reading in readings:
        if _fits(reading, wanted):
            return reading
    raise DataError(
        f"the input {quoted(name)} takes shape {list(wanted)}, and its array has {list(shape)}"
    )


def converted(values: Array, name: str, tensor: Tensor) -> Array:
    """One sample in the input's type. Infinity is refused too, unless it is a mask's."""
    problem = None
    is_unfit = values.dtype.kind in ("O" if tensor.type.startswith("COMPLEX") else "Oc")
    if is_unfit or (values.dtype.kind in "SU") != (tensor.type == "STRING"):
        problem = f"takes {tensor.type.lower()}, not {values.dtype}"
    elif values.dtype.kind == "f" and not values.max(initial=0) <= np.finfo(np.float32).max:
        problem = "holds NaN" if np.isnan(values).any() else "holds infinity"
    if problem is None:
        with np.errstate(invalid="ignore", over="ignore"):
            result = from_real(values, tensor)
        encoded = tensor.quantization is not None and values.dtype.kind == "f"
        if result.dtype.kind not in "biu" or encoded or np.array_equal(result, values):
            return result
        problem = f"takes {tensor.type.lower()}, which cannot hold its values"
    raise DataError(f"the input {quoted(name)} {problem}")
