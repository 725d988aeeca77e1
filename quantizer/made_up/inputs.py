"""What each input of a model seems to be, and how to draw values for it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np

from tflite_quantizer.data.calls import Call
from tflite_quantizer.execution.roles import UNLIKE
from tflite_quantizer.execution.sweep import Sweep
from tflite_quantizer.made_up import signals
from tflite_quantizer.made_up.signals import Random
from tflite_quantizer.ops.constants import find_constants
from tflite_quantizer.ops.lookups import MAX_TYPES, table_sizes
from tflite_quantizer.ops.table import NO_ACTIVATION, fused_activation, row_of
from tflite_quantizer.planning.flow import is_layer
from tflite_quantizer.planning.normalization import activations
from tflite_quantizer.utils.errors import DataError
from tflite_quantizer.utils.graph.codes import Array, from_real, is_real, real_range
from tflite_quantizer.utils.graph.ir import Model, Op, Signature, Tensor
from tflite_quantizer.utils.graph.links import find_links
from tflite_quantizer.utils.modelfile.metadata import declared_ranges
from tflite_quantizer.utils.system.spool import Spool
from tflite_quantizer.utils.text import quoted

Range = tuple[float, float]

MIN_SIDE, MIN_WAVE = 8, 256  # Smaller inputs are taken for plain numbers.
PIXELS, NORMALIZED = (0.0, 255.0), ((0.0, 1.0), (-1.0, 1.0), (-2.0, 2.5))
# A trained first layer's outputs spread by about 1. On pixels, those of 24 image models did so by
# under 1 if they take pixels, and by over 4 if not.
MAX_SPREAD = 3.0
ALIKE = 1.1  # Ranges that centre the first layer's outputs within this factor are all used.
PROBES, OPEN_LENGTH = 4, 64
MAX_VALUES = 1 << 27  # Of one input. More would take gigabytes to draw.
TYPES = ("FLOAT32", "FLOAT16", "FLOAT64", "BOOL", "UINT8", "INT8", "INT16", "INT32", "INT64")
MAX_FEATURES = 256  # Wider inputs are no table of raw values.


@dataclass(frozen=True)
class Maker:
    """`kind` and `detail` describe its values. Noise resembles no real input."""

    kind: str
    draw: Callable[[Random], Array]
    detail: str = ""


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    """Files store 1 for a length that the caller chooses. For a batch that will do."""
    pairs = enumerate(zip(tensor.shape, tensor.signature, strict=False))
    opened = {axis for axis, (stored, given) in pairs if axis and (stored, given) == (1, -1)}
    return tuple(OPEN_LENGTH if axis in opened else n for axis, n in enumerate(tensor.shape))


def makers(model: Model, entry: Signature) -> list[Maker]:
    graph = model.subgraphs[entry.subgraph]
    states = {end for link in find_links(model) for end in link if isinstance(end, Tensor)}
    vocabularies = {t: min(table_sizes(t, graph), default=0) for _, t in entry.inputs}
    texts = {shape_of(t) for t, size in vocabularies.items() if size > MAX_TYPES}

    for name, tensor in entry.inputs:
        if tensor.type not in TYPES or not 0 < math.prod(shape_of(tensor)) <= MAX_VALUES:
            raise DataError(
                f"the input {quoted(name)} is {tensor.type.lower()}{list(tensor.shape)}"
            )

    def maker(name: str, tensor: Tensor) -> Maker:
        shape, size = shape_of(tensor), vocabularies[tensor]
        is_mask = "mask" in name.lower() or tensor.type == "BOOL"
        if is_mask and not (is_real(tensor) and len(shape) > 2):
            return Maker("", lambda _: np.ones(shape))
        if size > MAX_TYPES:
            return Maker("words", lambda rng: signals.words(rng, shape, size))
        if not is_real(tensor) and not size and shape in texts:  # A mask by another name.
            return Maker("", lambda _: np.ones(shape))
        if is_mask or size or tensor in states or not (is_real(tensor) or tensor.type == "UINT8"):
            return Maker("", lambda _: np.zeros(shape))
        return _signal(_Probe(model, entry, tensor))

    return [maker(*named) for named in entry.inputs]


class _Probe:
    """Shows what the first layer behind an input makes of some values."""

    def __init__(self, model: Model, entry: Signature, tensor: Tensor) -> None:
        self.model, self.entry, self.tensor, self.shape = model, entry, tensor, shape_of(tensor)
        self.layer: Op | None = None
        known, derived, is_affine = find_constants(model), {tensor}, True
        # A loop might never end on what is tried here, so the search stops at the first.
        for op in takewhile(
            lambda op: not row_of(op).calls or op.kind == "STABLEHLO_COMPOSITE",
            model.subgraphs[entry.subgraph].ops,
        ):
            if not (self.layer or derived.isdisjoint(op.operands)):
                row, self.layer = row_of(op), op if is_layer(op) else None
                is_shift = row.gain in ("all", "any") and len(activations(op, known)) == 1
                is_affine &= bool(self.layer or is_shift or row.layout == "same order")
                derived.update(op.outputs)
        # Whether the input goes into a dense layer, at most shifted and scaled on the way.
        self.is_dense = bool(self.layer and row_of(self.layer).use == "dense" and is_affine)

    def values(self, wanted: Tensor, samples: Sequence[Array]) -> list[Array]:
        """With zeros for the other inputs, and without the layer's ReLU."""
        spool, inputs = Spool(), [tensor for _, tensor in self.entry.inputs]
        zeros = {t: spool.park(from_real(np.zeros(shape_of(t)), t)) for t in inputs}
        feeds = (zeros | {self.tensor: spool.park(from_real(v, self.tensor))} for v in samples)
        calls = [Call(self.entry, tuple(map(own.__getitem__, inputs))) for own in feeds]
        sweep, op = Sweep(self.model, self.entry.subgraph, calls), self.layer
        if op and fused_activation(op) and row_of(op).fuses:
            options = {**op.options, "fused_activation_function": NO_ACTIVATION}
            sweep.substitute(op, replace(op, options=options))
        return [np.atleast_1d(values[wanted]).astype(float) for values in sweep.values([wanted])]

    def response(self, samples: Sequence[Array]) -> tuple[float, float]:
        """How far the layer's channels spread, and how far they lie from zero."""
        if self.layer is None or self.layer.outputs[0].type != "FLOAT32":
            return 1, 0
        outputs = self.values(self.layer.outputs[0], samples)
        rows = np.concatenate([output.reshape(-1, output.shape[-1]) for output in outputs])
        with np.errstate(all="ignore"):
            return np.sqrt(rows.var(axis=0).mean()), np.sqrt(np.square(rows.mean(axis=0)).mean())


def _signal(probe: _Probe) -> Maker:
    shape, size = probe.shape, math.prod(probe.shape)
    long = [length for length in shape if length >= MIN_SIDE]
    if len(shape) >= 3 and min(shape[-3:-1]) >= MIN_SIDE and shape[-1] in (1, 3, 4):
        return _pictures(probe, shape, lambda pictures: pictures)
    if len(shape) >= 3 and min(shape[-2:]) >= MIN_SIDE and shape[-3] == 3:
        last = (*shape[:-3], *shape[-2:], 3)
        return _pictures(probe, last, lambda pictures: np.moveaxis(pictures, -1, -3))
    if len(long) == 1 and long[0] == size >= MIN_WAVE and not probe.is_dense:
        return Maker("sounds", lambda rng: signals.sound(rng, size).reshape(shape))
    return _noise(probe)


def _pictures(probe: _Probe, shape: tuple[int, ...], arranged: Callable[[Array], Array]) -> Maker:
    def draw(rng: Random) -> Array:
        count = math.prod(shape[:-3])
        pictures = [signals.picture(rng, *shape[-3:]) for _ in range(count)]
        return arranged(np.reshape(pictures, shape))

    ranges = _pixel_ranges(probe, draw)

    def scaled(rng: Random) -> Array:
        low, high = ranges[int(rng.integers(len(ranges)))]
        return low + (high - low) * draw(rng)

    return Maker("pictures", scaled, " or ".join(f"{a:.3g} to {b:.3g}" for a, b in ranges))


def _pixel_ranges(probe: _Probe, draw: Callable[[Random], Array]) -> Sequence[Range]:
    tensor = probe.tensor
    if tensor.type != "FLOAT32":
        return [real_range(tensor) or PIXELS]
    if declared := declared_ranges(probe.model).get(tensor):
        return [(declared[-1][0] + 0.0, declared[-1][1])]
    rng = np.random.default_rng(0)
    pictures = [draw(rng) for _ in range(PROBES)]
    (spread, _), *others = (
        probe.response([low + (high - low) * p for p in pictures])
        for low, high in (PIXELS, *NORMALIZED)
    )
    least = min(offset for _, offset in others)
    centred = [own for own, (_, at) in zip(NORMALIZED, others, strict=True) if at <= ALIKE * least]
    return [PIXELS] if spread < MAX_SPREAD else centred or NORMALIZED


def _noise(probe: _Probe) -> Maker:
    """Its size changes only by orders of magnitude, since the layer tells no more than that."""
    shape, rng = probe.shape, np.random.default_rng(0)
    if limits := real_range(probe.tensor) or (probe.tensor.type == "UINT8" and PIXELS):
        return Maker("noise", lambda rng: np.asarray(rng.uniform(*limits, shape)))
    centre, sizes = _undone_by_layer(probe)
    values = [centre + sizes * rng.standard_normal(shape) for _ in range(PROBES)]
    spread, _ = probe.response(values)
    if not np.isfinite(spread):  # As behind a logarithm.
        return Maker("noise", lambda rng: np.asarray(rng.exponential(1, shape)))
    sizes = sizes * 10.0 ** np.trunc(-np.log10(spread or 1))
    return Maker("noise", lambda rng: np.asarray(centre + sizes * rng.standard_normal(shape)))


def _undone_by_layer(probe: _Probe) -> tuple[Array, Array]:
    """The means and sizes of raw features, as far as the way into a dense layer shows them."""
    op, known, shape = probe.layer, find_constants(probe.model), probe.shape
    weights = known.get(op.required(1)) if op and probe.is_dense else None
    if not (op and weights and weights.shape[1:] == shape[-1:] <= (MAX_FEATURES,)):
        return np.zeros(()), np.ones(())
    rows = weights.sample(4 * MAX_FEATURES).astype(float)
    columns, means, sizes = np.linalg.norm(rows, axis=0), np.zeros(shape[-1]), np.ones(shape[-1])
    if UNLIKE * columns[columns > 0].min(initial=np.inf) < columns.max() < np.inf:
        sizes = 1 / np.where(columns > 0, columns, np.inf)
        bias = known.get(op.operands[2]) if op.operand(2) else None
        if bias and bias.size == len(rows) >= 2 * len(sizes):
            means = sizes * np.linalg.lstsq(rows * sizes, -bias.finite_floats().ravel(), None)[0]
    if (source := op.required(0)).size != probe.tensor.size or source.type != "FLOAT32":
        return means, sizes
    zero, one = (v.reshape(shape) for v in probe.values(source, [np.zeros(shape), np.ones(shape)]))
    slope = np.where(np.isfinite(one - zero) & (one != zero), one - zero, 1)
    return (means - np.nan_to_num(zero)) / slope, sizes / slope
