"""Quantizes the weights of one layer to its regression, in slices of rows and pieces of columns."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from tflite_quantizer.algorithms.grid import PER_CHANNEL, Floats, dequantize
from tflite_quantizer.algorithms.methods import mse
from tflite_quantizer.algorithms.regression import Regression
from tflite_quantizer.algorithms.tiling import Job
from tflite_quantizer.planning import columns
from tflite_quantizer.planning.applicability import takes_pieces
from tflite_quantizer.planning.plan import Decision
from tflite_quantizer.utils.graph.codes import Array

HESSIAN_VALUES = 1 << 25  # Or as many as the weight has. Fitting holds about eight such arrays.
SLICE = 1 << 22  # Values of a large weight that are in memory as floats. A round figure.


def solve(
    decisions: Sequence[Decision], regression: Regression, pieces: int, is_tied: bool, centred: bool
) -> list[Array]:
    """For each decision its codes, scales, zero points, and any change to its bias."""
    # Rows that are independent of each other are solved together, which saves Python steps.
    batches: dict[Hashable, list[Decision]] = {}
    for decision in decisions:
        form = decision.form
        alone = not form or form.block[0] < 0 or len(regression.hessian) > pieces
        batches.setdefault(decision.op if alone else form, []).append(decision)
    found = {}
    for batch in batches.values():
        slices = _slices(batch, regression, pieces)
        parts = (_solved(rows, batch[0], regression, pieces, is_tied, centred) for rows in slices)
        whole = [np.concatenate(own) for own in zip(*parts, strict=True)]
        ends = np.cumsum([0, *(decision.weights[0].channels for decision in batch)]).tolist()
        for decision, own in zip(batch, map(slice, ends, ends[1:]), strict=True):
            found[decision.op] = [array[own] for array in whole]
    return [array for decision in decisions for array in found[decision.op]]


def _slices(batch: Sequence[Decision], regression: Regression, pieces: int) -> Iterator[Floats]:
    """Those of all its weights, in slices where they are independent of each other."""
    weights, form = [decision.weights[0] for decision in batch], batch[0].form
    if (
        not form
        or form.block[0] < 0
        or len(regression.hessian) > pieces
        or any(w.axis for w in weights)
    ):
        yield np.concatenate([weight.rows() for weight in weights])
        return
    tiles, size = list[Floats](), 0
    for weight in weights:
        for _, tile in weight.constant.tiles():
            if not np.isfinite(tile).all():
                raise weight.constant.not_finite()
            if size >= max(SLICE, regression.hessian.size):
                yield np.concatenate(tiles)
                tiles, size = [], 0
            tiles.append(tile.copy())
            size += tile.size
    yield np.concatenate(tiles)


def piece_count(layer: Sequence[Decision]) -> int:
    """Into how many runs of columns a wide layer is cut, each with a Hessian of its own."""
    weight, source = layer[0].weights[0], columns.source_of(layer[0])
    width = weight.constant.size // weight.channels
    room = max(HESSIAN_VALUES, *(decision.weights[0].constant.size for decision in layer))
    if width**2 <= room or not (source and all(takes_pieces(d, source) for d in layer)):
        return 1
    blocks = width // max(d.form.block_size or 1 for d in layer if d.form)
    return next((n for n in range(-(-(width**2) // room), blocks) if not blocks % n), blocks)


def in_pieces(rows: Floats, count: int) -> Floats:
    """[pieces, rows, columns of one]"""
    return rows.reshape(len(rows), count, -1).swapaxes(0, 1)


def _solved(
    rows: Floats,
    decision: Decision,
    regression: Regression,
    pieces: int,
    is_tied: bool,
    centred: bool,
) -> tuple[Array, ...]:
    """Pieces are solved as the groups of a convolution are, but on one grid for each row."""
    form, algorithm = decision.form, decision.algorithm
    inputs, count = regression.inputs(), len(rows)
    assert form and algorithm

    def joined(values: Array) -> Array:
        return np.hstack(list(values.reshape(pieces, count, -1)))

    rows = in_pieces(rows, pieces).reshape(pieces * count, -1)
    aim = rows if is_tied else regression.aim(rows)
    if pieces > 1 and form.block == PER_CHANNEL:
        grid = mse.search(joined(aim), form.spec, inputs.importance.reshape(1, -1))
        repeated = (np.tile(own, (pieces, 1)) for own in (grid.scale, grid.zero_point))
        inputs = replace(inputs, grid=form.spec.params(aim, *repeated))
    job = Job(aim.shape, 0, form.spec, algorithm, inputs, all_at_once=True)
    (tile,) = job.tiles(aim, range(len(aim)))
    params, missing = tile.params, np.zeros((count, 0), np.float32)
    assert params is not None
    if centred:
        missing = regression.mean_error(rows, dequantize(tile.codes, params))
        missing = joined(missing).sum(axis=1, keepdims=True)
    scale, zero_point = (
        joined(own) if form.block_size else own[:count] for own in (params.scale, params.zero_point)
    )
    return joined(tile.codes), scale, zero_point.astype(np.int8), missing
