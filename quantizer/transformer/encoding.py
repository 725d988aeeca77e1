"""The bytes of quantized weights, as arrays that are computed while the file is written."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tflite_quantizer.algorithms.float16 import to_float16
from tflite_quantizer.algorithms.grid import (
    PER_TENSOR,
    Floats,
    Spec,
    UniformQuantParams,
    WeightError,
)
from tflite_quantizer.algorithms.inputs import Inputs
from tflite_quantizer.algorithms.tiling import RUN, Adjust, Job, Tile, float_tiles
from tflite_quantizer.ops.constants import Adjusted, Constant
from tflite_quantizer.planning.columns import known_inputs
from tflite_quantizer.planning.draft import Draft
from tflite_quantizer.planning.fitted import Fitted
from tflite_quantizer.planning.formats import Format
from tflite_quantizer.planning.plan import Decision
from tflite_quantizer.planning.weights import Weight
from tflite_quantizer.recipe.rule import Form
from tflite_quantizer.utils.errors import ModelError
from tflite_quantizer.utils.graph.codes import from_real
from tflite_quantizer.utils.graph.ir import Pending, Sink, Tensor
from tflite_quantizer.utils.modelfile.packing import pack, packed_size
from tflite_quantizer.utils.system.threads import Task
from tflite_quantizer.utils.text import quoted

# A bias leaves the accumulator room for the products: half of the target's range, and in int64
# far more. A lower limit would widen more weight scales.
BIAS_BITS = {"INT32": 32, "INT64": 47}


@dataclass(frozen=True)
class Bias:
    """An integer bias. Its scales are those of the weights times that of the op's input."""

    values: Floats
    source_scale: float
    type: str
    limit: float  # Of its codes.
    is_corrected: bool  # Whether it absorbs the mean error of the quantized weights.
    codes: Pending
    scales: Pending


def _on_grid(scales: Floats, rows: Floats, spec: Spec, inputs: Inputs | None) -> UniformQuantParams:
    """Stands in for the algorithm where training has chosen the scales."""
    return spec.params(rows, np.resize(scales, 1 if spec.block == PER_TENSOR else len(rows)))


class Encoding:
    """One weight in one format. Tensors that share it share its bytes in the file."""

    def __init__(
        self, weight: Weight, form: Form, inputs: Inputs | None, fitted: Fitted | None
    ) -> None:
        self.weight, self.form, self.inputs, self.fitted = weight, form, inputs, fitted
        self.readers = 0
        self._floor: NDArray[np.float64] | None = None
        self._biases: list[Bias] = []
        size = weight.constant.size
        self.groups = 1 if form.block == PER_TENSOR else weight.channels
        if form.block_size:
            self.groups = size // form.block_size
        tasks = self._tasks
        self.codes = Pending(packed_size(size, form.stored_bits), tasks)
        self.scales = Pending(self.groups * (2 if form.block_size else 4), tasks)
        self.zero_points = Pending(self.groups * 8, tasks)
        # A per-tensor scale repeated for each channel, for kernels that always read one each.
        self.repeated_scale = Pending(weight.channels * 4, tasks)

    def raise_floor(self, least: NDArray[np.float64] | np.float64) -> None:
        """Keep the scale of each channel at or above this."""
        least = np.broadcast_to(least, self.weight.channels)
        self._floor = least if self._floor is None else np.maximum(self._floor, least)

    def add_bias(
        self,
        values: Floats,
        source_scale: float,
        bias_type: str,
        bits: int,
        scales: int,
        correct: bool,
    ) -> Bias:
        """Attach a bias. Weight scales widen until it fits, since clipping it would be wrong."""
        limit = 2.0 ** (min(bits, BIAS_BITS[bias_type]) - 2)
        self.raise_floor(np.abs(values, dtype=np.float64) / source_scale / limit)
        codes = Pending(values.size * np.dtype(bias_type.lower()).itemsize, self._tasks)
        stored_scales = Pending(4 * scales, self._tasks)
        self._biases.append(
            Bias(values, source_scale, bias_type, limit, correct, codes, stored_scales)
        )
        return self._biases[-1]

    def _job(self) -> Job:
        weight, form = self.weight, self.form
        algorithm = own = form.method
        if self.fitted:
            algorithm = replace(algorithm, choose=self.fitted.choose)
        elif (scales := weight.trained_scales(form)) is not None:
            algorithm = replace(algorithm, choose=partial(_on_grid, scales))
        return Job(
            weight.constant.shape,
            weight.axis,
            form.spec,
            algorithm,
            self.inputs,
            self._floor,
            wants_mean_error=any(bias.is_corrected for bias in self._biases),
            all_at_once=algorithm is not own,
        )

    def _tasks(self, sink: Sink) -> Iterator[Task]:
        constant, data = self.weight.constant, self.weight.constant.origin.data
        if self.form.is_float16:
            work, whole = partial(self._cast, sink), range(constant.size)
            runs = [whole[at : at + RUN] for at in whole[::RUN]]
        else:
            job, adjust = self._job(), None
            if isinstance(data, Adjusted) and job.goes_by_rows and job.axis == 0:
                constant, adjust = data.base, data.adjust
            work = partial(self._quantize, sink, job, constant, adjust)
            whole, runs = range(self.weight.channels), job.runs()
        for run in runs if constant.is_view else [whole]:
            yield Task(4 * constant.size * len(run) // len(whole), partial(work, run))

    def _cast(self, sink: Sink, run: range) -> None:
        column = self.weight.constant.load().reshape(-1, 1)
        for at, tile in float_tiles(column[run.start : run.stop]):
            sink(self.codes, 2 * (run.start + at), to_float16(tile))

    def _quantize(
        self, sink: Sink, job: Job, constant: Constant, adjust: Adjust | None, run: range
    ) -> None:
        bits = self.form.stored_bits
        try:
            for tile in job.tiles(constant.load(), run, adjust):
                sink(self.codes, tile.start * bits // 8, pack(tile.codes, bits))
                if tile.params:
                    self._store(sink, tile, tile.params)
        except WeightError as error:
            raise ModelError(f"the tensor {quoted(constant.origin.name)} {error}") from None

    def _store(self, sink: Sink, tile: Tile, params: UniformQuantParams) -> None:
        first_group = tile.first_group
        stored = to_float16(params.scale) if params.block_size else params.scale
        sink(self.scales, first_group * stored.itemsize, stored)
        if not params.symmetric:
            sink(self.zero_points, first_group * 8, params.zero_point)
        scales = params.scale.ravel()
        if self.form.block == PER_TENSOR:
            scales = np.repeat(scales, self.weight.channels)
            sink(self.repeated_scale, 0, scales)
        for bias in self._biases:
            products = scales.astype(np.float64) * bias.source_scale
            values = bias.values[first_group:][: len(scales)]
            if bias.is_corrected and tile.mean_error is not None:
                values = values + tile.mean_error
            limit = 1.5 * bias.limit
            codes = np.rint(values / products).clip(-limit, limit).astype(bias.type.lower())
            sink(bias.codes, first_group * codes.itemsize, codes)
            sink(bias.scales, first_group * 4, products[: bias.scales.nbytes // 4].astype("<f4"))


class Encodings:
    """Hands out one object for equal contents, so that they are stored once."""

    def __init__(self, draft: Draft) -> None:
        self.target, self.observed = draft.plan.target, draft.bounds.seen
        self.fitted, self._corrects_biases = draft.fitted, draft.effort is not None
        self._readers: defaultdict[Hashable, list[Decision]] = defaultdict(list)
        for decision in draft.plan.decisions if self.observed else ():
            if decision.form and decision.weights:
                self._readers[decision.weights[0].key(decision.form)].append(decision)
        self._encodings: dict[Hashable, Encoding] = {}
        self._constants: dict[Hashable, NDArray[Any]] = {}
        self._zeros: dict[int, NDArray[np.int64]] = {}

    def constant(self, constant: Constant, given: Format, nonzero: bool) -> NDArray[Any]:
        """The codes of a constant that an op reads like an activation. A mask saturates."""
        key = (constant.key, given, nonzero)
        if key not in self._constants:
            values = constant.floats()
            if nonzero:
                values = np.copysign(np.maximum(np.abs(values), given.scale), values)
            tensor = Tensor("", given.type, constant.shape, None, given.quantization())
            self._constants[key] = from_real(values, tensor).reshape(-1)
        return self._constants[key]

    def table(self, weight: Weight) -> Encoding:
        """A static lookup's table, whose scale the plan has fixed."""
        return self.of(weight, Form("static", 8, PER_TENSOR))

    def of(self, weight: Weight, form: Form) -> Encoding:
        key = weight.key(form)
        if key not in self._encodings:
            self._encodings[key] = Encoding(weight, form, self._inputs(key), self.fitted.get(key))
        return self._encodings[key]

    def _inputs(self, key: Hashable) -> Inputs | None:
        """The statistics of a weight's inputs, averaged over the ops that read it."""
        known = [i for d in self._readers.get(key, ()) if (i := known_inputs(d, self.observed))]
        if len({inputs.mean.shape for inputs in known}) != 1:
            return None
        means, importances = [i.mean for i in known], [i.importance for i in known]
        return Inputs(np.mean(means, axis=0), np.mean(importances, axis=0))

    def corrects(self, weight: Weight, form: Form) -> bool:
        """Whether to apply bias correction. A fitted weight's bias is corrected already."""
        key = weight.key(form)
        is_alone = len(self._readers.get(key, ())) == 1 and key not in self.fitted
        return self._corrects_biases and is_alone and self.of(weight, form).inputs is not None

    def zero_points(self, count: int) -> NDArray[np.int64]:
        """Runtimes want 8 bytes of zeros for each 4-byte scale. All tensors can share them."""
        if count not in self._zeros:
            self._zeros[count] = np.zeros(count, np.int64)
        return self._zeros[count]
