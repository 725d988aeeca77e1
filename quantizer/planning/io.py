"""What the user says of the model's inputs and outputs: their types, and an input's scale."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real

import numpy as np

from tflite_quantizer.planning.formats import Format
from tflite_quantizer.planning.plan import Edge
from tflite_quantizer.recipe.rule import Activations, spelt
from tflite_quantizer.utils.errors import RecipeError, shown, unknown
from tflite_quantizer.utils.graph.ir import Model, Tensor
from tflite_quantizer.utils.modelfile.metadata import normalizations
from tflite_quantizer.utils.text import quoted

IO_TYPES = {
    "float32": None,
    "int8": Activations(8),
    "uint8": Activations(8, signed=False),
    "int16": Activations(16, symmetric=True),
}
Grid = tuple[float, int]
"""A scale and a zero point."""
GridsLike = Sequence[float] | Mapping[str, Sequence[float]]
GIVE_SCALE = "--input-scale SCALE,ZERO_POINT (input_scale= in Python)"


@dataclass(frozen=True)
class Io:
    inputs: str | None = None  # None leaves the type to the rules and the target.
    outputs: str | None = None
    grids: Mapping[str | None, Grid] = field(default_factory=dict)  # None is for every input.
    floats: Mapping[Edge, str] = field(default_factory=dict)  # What must stay float32, and why.

    @classmethod
    def of(
        cls, both: str | None, inputs: str | None, outputs: str | None, grids: GridsLike | None
    ) -> "Io":
        types = [both if given is None else given for given in (inputs, outputs)]
        first, second = (None if t is None else spelt(t, IO_TYPES, "io type") for t in types)
        named = (
            grids.items() if isinstance(grids, Mapping) else [(None, grids)] * (grids is not None)
        )
        return cls(first, second, {name: _grid(given) for name, given in named})

    @property
    def types(self) -> dict[str, str | None]:
        return {"INPUT": self.inputs, "OUTPUT": self.outputs}

    @property
    def has_integers(self) -> bool:
        return any(name and IO_TYPES[name] for name in self.types.values())

    def with_type(self, name: str, sides: Sequence[str]) -> "Io":
        """Inputs of another type lose their grids."""
        types = self.types | dict.fromkeys(sides, name)
        grids = {} if "INPUT" in sides else self.grids
        return Io(types["INPUT"], types["OUTPUT"], grids, self.floats)


def _grid(given: object) -> Grid:
    pair = list(given) if isinstance(given, Sequence | np.ndarray) else []
    if len(pair) == 2 and all(isinstance(number, Real) for number in pair):
        scale, zero_point = map(float, pair)
        if 1e-30 < scale < 1e30 and zero_point.is_integer():
            return float(np.float32(scale)), int(zero_point)
    raise RecipeError(
        f"an input's scale is a positive number and a whole zero point, such as (0.5, -128), "
        f"not {shown(given)}"
    )


def input_grids(model: Model, interface: Mapping[Edge, Activations], io: Io) -> dict[Edge, Format]:
    """The integer inputs whose grid does not come from the samples."""
    inputs = [(entry, *pair) for entry in model.entry_points() for pair in entry.inputs]
    known = {n for entry, name, _ in inputs for n in (name, f"{entry.key}/{name}")}
    if stranger := next((name for name in io.grids if name and name not in known), None):
        raise RecipeError(unknown("input", stranger, known))
    found = {}
    for entry, name, tensor in inputs if io.grids or interface else ():
        edge = (entry.subgraph, "INPUT", model.subgraphs[entry.subgraph].inputs.index(tensor))
        own = io.grids.get(f"{entry.key}/{name}") or io.grids.get(name)
        grid = own or (io.grids.get(None) if tensor.type == "FLOAT32" else None)
        if (given := interface.get(edge)) is None:
            if grid:
                raise RecipeError(
                    f"the input {quoted(name)} stays {tensor.type.lower()}, so it takes no scale; "
                    "give a float input an integer type with --input-type (input_type= in Python)"
                )
        elif grid := grid or (None if given.signed else _of_pixels(model, name, tensor)):
            found[edge] = _fitting(Format(given.type, *grid), name)
    return found


def _of_pixels(model: Model, name: str, tensor: Tensor) -> Grid | None:
    """Libraries that read the metadata hand a uint8 input raw pixels, whatever its scale says."""
    if (normalization := normalizations(model).get(tensor)) is None:
        return None
    mean, deviation = normalization
    if np.ptp(mean) or np.ptp(deviation) or not 0 <= mean[0] <= 255:
        raise RecipeError(
            f"the input {quoted(name)} cannot be uint8: no one scale and zero point stand for its "
            "metadata's normalization, so raw pixels would be misread. Keep it float32, or give "
            f"the grid that your own code follows as {GIVE_SCALE}"
        )
    return float(np.float32(1 / deviation[0])), math.floor(mean[0] + 0.5)


def _fitting(given: Format, name: str) -> Format:
    limits = np.iinfo(given.type.lower())
    low, high = (0, 0) if given.bits == 16 else (limits.min, limits.max)
    if not low <= given.zero_point <= high:
        allowed = f"from {low} to {high}" if high else "of 0"
        raise RecipeError(
            f"the input {quoted(name)} is {given.type.lower()}, which takes a zero point "
            f"{allowed}, not {given.zero_point}"
        )
    return given
