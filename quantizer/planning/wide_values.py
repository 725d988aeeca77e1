"""Finds values that span too many orders of magnitude for 8 bits, and whose small ones matter."""

from collections.abc import Iterator, Mapping

import numpy as np

from tflite_quantizer.algorithms.activations.observer import MASK_LEVEL, Doubles, Observed
from tflite_quantizer.ops.row import Fixed
from tflite_quantizer.ops.table import row_of
from tflite_quantizer.planning.exact_values import Found
from tflite_quantizer.planning.flow import Flow, Region, carries_values, is_layer
from tflite_quantizer.planning.reasons import Reason
from tflite_quantizer.planning.weights import Weight, find_weights
from tflite_quantizer.utils.decibels import decibels
from tflite_quantizer.utils.graph.ir import Op, Tensor

# The figures here are round ones, not tuned.
MAGNIFYING = ("LOG", "DIV", "RSQRT", "SQRT", "POW")  # They tell small values apart.
MAGNITUDES = ("SQUARE", "ABS", "POW")
MAX_DEPTH = 16  # Ops between such an op and the product that feeds it.
MIN_SPAN = 32.0  # Where the largest value is at most this many times the least, 8 bits will do.
MIN_OFFSET = 0.1  # An added constant of this size keeps small values from mattering.
UNLIKE = 16.0  # Columns this far apart in size leave the small ones 4 of their 8 bits.
SAMPLED_ROWS = 96
# A layer this small, by itself or beside all weights, simply stays float.
FEW_WEIGHTS, MAX_SHARE = 1024, 0.2
# The predicted SQNR of a first layer, below which the raw values before it keep more bits. For the
# layer's own input the limit is lower, since balancing mends much. It cannot mend an integer input.
MIN_RAW_DB, MIN_INPUT_DB, MIN_INTERFACE_DB = 20.0, 5.0, 12.0


def magnified(flow: Flow, seen: Mapping[Tensor, Observed]) -> Found:
    """The way from a product, or from an input, to a logarithm, a divisor or a root."""
    front_ends: set[Tensor] = set()
    for root in flow.ops(*MAGNIFYING):
        domain = row_of(root).domain
        operand = root.required(domain.operand if domain else 0)
        if (known := seen.get(operand)) and 0 < known.high <= MIN_SPAN * known.low:
            continue
        feeders = _Feeders(flow, root)
        if feeders.reach(operand, is_mild=not (domain and domain.is_strict)):
            yield Region({root}), Reason.MAGNIFIED
            yield from feeders.found
            front_ends |= feeders.front_ends
    yield flow.back(front_ends, carries_values), Reason.MAGNIFIED


class _Feeders:
    """Walks back from one such op, and collects what must keep its range for it."""

    def __init__(self, flow: Flow, root: Op) -> None:
        self.flow, self.is_logarithm = flow, root.kind == "LOG"
        self.found: list[tuple[Region, Reason]] = []
        self.front_ends: set[Tensor] = set()  # With all that comes before them.
        self._known: dict[tuple[Tensor, bool, bool], bool] = {}

    def reach(self, tensor: Tensor, is_mild: bool, is_power: bool = False, depth: int = 0) -> bool:
        """Whether the tensor comes from something that needs its range. If it `is_mild`, only a
        filter bank does. It `is_power` once a square or a magnitude has been passed."""
        if (key := (tensor, is_mild, is_power)) not in self._known:
            self._known[key] = depth < MAX_DEPTH and self._reach(tensor, is_mild, is_power, depth)
        return self._known[key]

    def _reach(self, tensor: Tensor, is_mild: bool, is_power: bool, depth: int) -> bool:
        flow = self.flow
        if self.is_logarithm and self._front_end(tensor):
            return True
        if (op := flow.producers.get(tensor)) is None:
            return False
        row, operands = row_of(op), [t for t in flow.computed(op) if t.type == "FLOAT32"]
        if is_layer(op):
            return self._layer(op, is_mild, is_power, depth)
        # An average of many values is never tiny. A sum of two may be a power spectrum.
        is_average = row.sums and operands and operands[0].size > 2 * tensor.size
        is_bounded = isinstance(row.scale, Fixed)  # Such as LOGISTIC, SOFTMAX and TANH.
        if is_bounded or is_average or row.calls or op.kind == "EXP":
            reaches = bool(row.yields) and self.is_logarithm and not is_mild
        else:
            terms = (flow.constants.get(t) for t in op.operands if op.kind in ("ADD", "MAXIMUM"))
            is_mild |= any(term.extent()[0] >= MIN_OFFSET for term in terms if term)
            is_power |= op.kind in MAGNITUDES or (op.kind == "MUL" and op.inputs[0] is op.inputs[1])
            reaches = sum(self.reach(t, is_mild, is_power, depth + 1) for t in operands) > 0
        self.found += [(Region({op}), Reason.MAGNIFIED)] * reaches
        return reaches

    def _layer(self, op: Op, is_mild: bool, is_power: bool, depth: int) -> bool:
        if (weight := _only_weight(op, self.flow)) is None:
            return False
        source = self.flow.computed(op)[0]
        if is_power:  # A Fourier transform, whose quiet bins come about by cancellation.
            reaches = (self.is_logarithm or not is_mild) and self._front_end(source)
            self.found += [(Region({op}), Reason.SPECTRUM)] * reaches
            return reaches
        is_filter_bank = weight.constant.sample(SAMPLED_ROWS, weight.axis).min() >= 0
        if is_filter_bank and not self._front_end(source):
            self.reach(source, False, False, depth + 1)
        reaches = bool(is_filter_bank) or not is_mild
        self.found += [(Region({op}), Reason.MAGNIFIED)] * reaches
        return reaches

    def _front_end(self, tensor: Tensor) -> bool:
        """Takes the tensor for the end of a front end, if no layer comes before it."""
        if tensor in self.flow.signals or tensor in self.flow.constants:
            return False
        self.front_ends.add(tensor)
        return True


def _only_weight(op: Op, flow: Flow) -> Weight | None:
    if not ((layout := row_of(op).weights) and flow.computed(op)):
        return None
    weights = find_weights(op, layout, flow.constants)
    return None if isinstance(weights, Reason) or len(weights) != 1 else weights[0]


def first_layers(flow: Flow) -> Iterator[tuple[Op, Weight, Doubles]]:
    """The layers that read raw inputs, each with the size of its weights for each input channel."""
    raw = {tensor for entry in flow.model.entry_points() for _, tensor in entry.inputs}
    for op in flow.model.ops():
        if raw.isdisjoint(op.inputs):
            continue
        row = row_of(op)
        if not is_layer(op):
            mixes = row.sums or op.kind == "STABLEHLO_COMPOSITE"  # As a normalization.
            keeps_apart = not mixes and (row.joins or len(flow.computed(op)) == 1)
            is_lookup_by_ids = row.weights and op.operand(row.weights.operands[0]) not in raw
            if keeps_apart and not is_lookup_by_ids:
                raw.update(op.outputs)
        elif row.use in ("dense", "matmul", "convolution") and (weight := _only_weight(op, flow)):
            sizes = _column_sizes(weight, row.is_convolution and weight.axis == 0)
            if sizes.any() and np.isfinite(sizes).all():
                yield op, weight, sizes


def _column_sizes(weight: Weight, has_taps: bool) -> Doubles:
    """Each row has a scale of its own, so all rows are brought to one size first."""
    rows = weight.constant.sample(SAMPLED_ROWS, weight.axis).astype(np.float64)
    count = weight.constant.shape[-1] if has_taps else rows.shape[1]
    with np.errstate(all="ignore"):
        power = np.square(rows.reshape(len(rows), -1, count)).mean(axis=1)
        power, columns = power[power.any(axis=1)], np.ones(count)
        for _ in range(2):  # In the first round, a few large columns decide a row's size.
            own = (power / np.where(columns > 0, columns, 1)).mean(axis=1, keepdims=True)
            columns = (power / own).sum(axis=0)
        return np.sqrt(columns)


def unevenness(weight: Weight, sizes: Doubles) -> float:
    """How many times the largest column is the smallest, or 1 if chance explains that."""
    ratio = float(sizes.max() / sizes[sizes > 0].min())
    values = weight.constant.size // len(sizes)  # With few in a column, some are tiny by chance.
    return ratio if ratio > UNLIKE * max(8 / values, 1) ** 2 else 1.0


def unlike_columns(flow: Flow, is_static: bool) -> Found:
    """Features of unlike sizes show in the first layer's columns, which make up for them."""
    for op, weight, sizes in first_layers(flow):
        if unevenness(weight, sizes) > 1:
            stays_float = not (is_static or weight.constant.grid) and _is_small(weight, flow)
            yield Region({op}), Reason.UNLIKE_COLUMNS if stays_float else Reason.RESCALED


def _is_small(weight: Weight, flow: Flow) -> bool:
    total = flow.stored_values
    return weight.constant.size <= max(min(FEW_WEIGHTS, total / 2), MAX_SHARE * total)


def raw_values(flow: Flow, seen: Mapping[Tensor, Observed]) -> Found:
    """Inputs of unlike sizes or with large offsets, up to where the model has normalized them."""
    for layer, weight, sizes in first_layers(flow):
        tensor = flow.computed(layer)[0]
        channels = seen[tensor].channels if tensor in seen else None
        if not channels or len(channels.low) != len(sizes):
            continue
        shares = channels.variance * sizes**2  # What each channel adds to the layer's output.
        is_uneven = unevenness(weight, sizes) > 1
        between: list[Op] = []  # The ops from `tensor` to the layer.
        while (sqnr := _sqnr_in_8_bits(seen.get(tensor), shares)) is not None:
            if sqnr < MIN_INPUT_DB:
                same = flow.back([tensor], lambda op: row_of(op).copies == "all").tensors
                yield Region(tensors=same), Reason.ERASED
            if sqnr < (MIN_RAW_DB if between or is_uneven else MIN_INTERFACE_DB):
                region = flow.back([tensor], lambda op: not is_layer(op))
                region.ops.update(between)
                yield region, Reason.RAW_VALUES
            if not between and sqnr < MIN_INPUT_DB and _is_small(weight, flow):
                yield Region({layer}), Reason.UNLIKE_COLUMNS if is_uneven else Reason.RAW_VALUES
            if not (producer := flow.producers.get(tensor)) or len(flow.computed(producer)) != 1:
                break
            tensor = flow.computed(producer)[0]
            between.append(producer)


def _sqnr_in_8_bits(seen: Observed | None, shares: Doubles) -> float | None:
    """Of a sum of the channels with these shares, if they all have one scale."""
    if not (seen and seen.channels and len(seen.channels.low) == len(shares) and shares.any()):
        return None
    noise = (_width(seen) / 255) ** 2 / 12
    lost = noise / np.maximum(seen.channels.variance, max(noise, 1e-300))
    return decibels(shares.sum(), float(shares @ lost))


def _width(seen: Observed) -> float:
    return max(seen.high, 0) - min(seen.low, 0)


def joined_outputs(flow: Flow, seen: Mapping[Tensor, Observed]) -> Iterator[tuple[Tensor, float]]:
    """The outputs that join results, each with how many times as wide it is as the narrowest."""

    def keeps_all(op: Op) -> bool:
        return row_of(op).joins or row_of(op).copies == "all"

    for output in flow.outputs if flow.ops("CONCATENATION", "PACK") else ():
        if output not in seen or seen[output].low <= MASK_LEVEL:
            continue
        widths = []
        for part in flow.back([output], keeps_all).tensors:
            # A part without a layer before it is a state or padding, which may well be tiny.
            op = flow.producers.get(part)
            if op and not keeps_all(op) and part in seen and part in flow.signals:
                # Scores can reach 1, however low they were in the samples.
                sources = flow.back([part], lambda op: row_of(op).copies).tensors
                makers = (flow.producers[t] for t in sources if t in flow.producers)
                widths.append(max(_width(seen[part]), any(row_of(m).yields for m in makers)))
        if any(widths):
            yield output, _width(seen[output]) / min(filter(None, widths))
