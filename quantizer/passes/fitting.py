"""Quantizes weights one layer after another, each on the outputs of the quantized ones before it.

Two sweeps go through the model side by side, a float one and a quantized one. Only the current
layer's Hessian is in memory, and finished codes wait on disk.
"""

from collections import Counter, deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain

from tflite_quantizer.algorithms.grid import Floats
from tflite_quantizer.algorithms.regression import Moments
from tflite_quantizer.data.calls import Call
from tflite_quantizer.execution.batches import Batches
from tflite_quantizer.execution.control_flow import calls_by_subgraph, subgraphs_with_weights
from tflite_quantizer.execution.sweep import Sweep
from tflite_quantizer.ops.constants import Constant
from tflite_quantizer.ops.table import row_of
from tflite_quantizer.passes.checkpoints import Checkpoint
from tflite_quantizer.passes.simulation import with_rounding
from tflite_quantizer.passes.solving import in_pieces, piece_count, solve
from tflite_quantizer.planning import columns
from tflite_quantizer.planning.applicability import can_fit, skipping
from tflite_quantizer.planning.draft import Draft
from tflite_quantizer.planning.fitted import Fitted
from tflite_quantizer.planning.plan import Decision
from tflite_quantizer.utils.errors import DataError
from tflite_quantizer.utils.graph.codes import Array
from tflite_quantizer.utils.graph.ir import Op, Tensor
from tflite_quantizer.utils.grouping import connected, group_by
from tflite_quantizer.utils.system.progress import Progress
from tflite_quantizer.utils.system.spool import Spool

# Added to the Hessian's diagonal, as a share of its mean. More keeps weights nearer to their values
# and fits the samples less. The paper has 0.01; 0.1 does better on samples of another kind.
DAMPING, TIED_DAMPING = 0.1, 0.2
VECTORS = 1 << 15  # For one layer, from all samples together. Time grows with it.
DEPTHWISE_VECTORS = 1 << 12  # Each of those filters has only a few weights to fit.


SharedInput = list[Decision]
"""Ops that multiply the same vectors, in each subgraph that has them."""


def fit_weights(draft: Draft) -> Draft:
    plan, model = draft.plan, draft.plan.model
    if not draft.calls:
        key = next(a.key for d in plan.decisions if (a := d.algorithm) and a.uses == "hessian")
        raise DataError(f"{key} needs the samples themselves, not saved statistics")
    samples = calls_by_subgraph(model, draft.calls, subgraphs_with_weights(model))
    samples |= _shortcuts(draft)
    wanting = [
        d for d in plan.decisions if d.subgraph in samples and "hessian" in d.steps and can_fit(d)
    ]
    rounded = with_rounding(model, draft.formats.made) if draft.formats else model
    sweeps, in_use = {}, dict[Tensor, int]()
    for index, own in group_by(wanting, lambda decision: decision.subgraph).items():
        batches = Batches(model, index, samples[index])
        in_use |= batches.in_use(filter(None, map(columns.source_of, own)))
        sweeps[index] = [(sweep, Sweep(rounded, index, sweep.calls)) for sweep in batches.sweeps]
    looked_up = {
        w.constant.storage for d in plan.decisions if not columns.source_of(d) for w in d.weights
    }
    fitter = _Fitter(sweeps, in_use, looked_up)
    layers = _layers(wanting)
    checkpoint = Checkpoint(draft)
    sizes = [max(d.weights[0].constant.size for d in layer) ** 0.5 for layer in layers]
    with Progress("Fitting", round(sum(sizes)), share=0.9) as progress:
        for number, (layer, size) in enumerate(zip(layers, sizes, strict=True)):
            if (arrays := checkpoint.load(number)) is None:
                checkpoint.save(number, arrays := fitter.fit(layer))
            else:
                deque(fitter.inputs(layer), 0)  # The same stages as then give the same bytes.
            fitter.adopt(layer, arrays)
            progress.advance(round(size))
    decisions = tuple(replace(d, bias=fitter.biases.get(d.op, d.bias)) for d in plan.decisions)
    decisions = skipping(decisions, "hessian", lambda d: _key(d) in fitter.fitted)
    return replace(draft, plan=replace(plan, decisions=decisions), fitted=fitter.fitted)


def _shortcuts(draft: Draft) -> dict[int, Sequence[Call]]:
    """They take the place of a subgraph's calls, unless a pass has changed the values they hold."""
    calls = [short for call in draft.calls for short in call.shortcuts]
    if not calls or draft.plan.is_static:
        return {}
    entry = calls[0].entry
    known = set(draft.plan.model.subgraphs[entry.subgraph].tensors)
    return {entry.subgraph: calls} if known.issuperset(t for _, t in entry.inputs) else {}


def _key(decision: Decision) -> Hashable:
    assert decision.form is not None
    return decision.weights[0].key(decision.form)


def _distinct(layer: SharedInput) -> list[Decision]:
    return list({_key(decision): decision for decision in layer}.values())


def _view(decision: Decision) -> Hashable:
    """Equal for ops that multiply the same vectors."""
    op = decision.op
    if not row_of(op).is_convolution:
        return columns.source_of(decision)
    geometry = {k: v for k, v in op.options.items() if k != "fused_activation_function"}
    kernel = decision.weights[0].constant.shape[1:]
    return columns.source_of(decision), op.kind, kernel, *geometry.items()


def _layers(decisions: Sequence[Decision]) -> list[SharedInput]:
    """Groups the ops, in the order of the subgraph that has the most, such as a decode step."""
    counts = Counter(decision.subgraph for decision in decisions)
    ordered = sorted(decisions, key=lambda decision: -counts[decision.subgraph])
    first_views: dict[Hashable, Hashable] = {}

    def links(decision: Decision) -> list[Hashable]:
        """Only a weight's first use is fitted, so a later one brings no other op to the group."""
        key, view = _key(decision), _view(decision)
        is_first = first_views.setdefault((decision.subgraph, key), view) == view
        return [key, view] if is_first else [key]

    return connected((decision, links(decision)) for decision in ordered)


class _Fitter:
    def __init__(
        self,
        sweeps: Mapping[int, Sequence[tuple[Sweep, Sweep]]],
        in_use: Mapping[Tensor, int],
        looked_up: set[int],
    ) -> None:
        self.sweeps, self.in_use, self.looked_up = sweeps, in_use, looked_up
        self.spool = Spool()
        self.fitted: dict[Hashable, Fitted] = {}
        self.biases: dict[Op, Constant] = {}

    def fit(self, layer: SharedInput) -> list[Array]:
        """What `solve` gives, or nothing if no sample reaches the layer."""
        moments, shape, pieces = Moments(), None, piece_count(layer)
        for x, y in self.inputs(layer):
            if x.size and (shape := shape or x.shape[::2]) == x.shape[::2]:
                moments.add(*(in_pieces(own[0], pieces) if pieces > 1 else own for own in (x, y)))
        if not shape:
            return []
        distinct = _distinct(layer)
        # Weights that are also looked up, or that meet other inputs later on, may not stray far
        # from their values, and no bias may correct their mean error on these inputs alone.
        is_reused = len(set(map(_view, layer))) > len({decision.subgraph for decision in layer})
        is_tied = is_reused or any(d.storage in self.looked_up for d in distinct)
        centred = all(map(_takes_bias, layer)) and not is_tied
        regression = moments.regression(centred, TIED_DAMPING if is_tied else DAMPING)
        return solve(distinct, regression, pieces, is_tied, centred)

    def adopt(self, layer: SharedInput, arrays: Sequence[Array]) -> None:
        """`arrays` are what `fit` gave."""
        for decision, at in zip(_distinct(layer), range(0, len(arrays), 4), strict=False):
            *parts, missing = arrays[at : at + 4]
            assert decision.form is not None
            fitted = Fitted(decision.form.spec, *map(self.spool.park, parts))
            self.fitted[_key(decision)] = fitted
            for user in (d for d in layer if _key(d) == _key(decision)):
                self._substitute(user, fitted, missing.ravel() if missing.size else None)

    def inputs(self, layer: SharedInput) -> Iterator[tuple[Floats, Floats]]:
        """For each sample, the vectors of the float model and those of the quantized one."""
        views = {_view(decision): decision for decision in layer}
        first_in: dict[int, Decision] = {}  # A later use of shared weights depends on this one.
        for decision in views.values():
            first_in.setdefault(decision.subgraph, decision)
        for index, decision in first_in.items():
            if (source := columns.source_of(decision)) is None:
                continue
            sweeps = [
                own for own in self.sweeps[index][: self.in_use[source]] if own[0].has(source)
            ]
            wanted = DEPTHWISE_VECTORS if row_of(decision.op).use == "depthwise" else VECTORS
            most = max(-(-wanted // max(sum(len(exact) for exact, _ in sweeps), 1)), 32)
            pairs = (zip(*(sweep.values([source]) for sweep in own), strict=True) for own in sweeps)
            for number, pair in enumerate(chain.from_iterable(pairs)):
                x, y = (columns.vectors(decision, source, v[source], most, number) for v in pair)
                yield x, y

    def _substitute(self, decision: Decision, fitted: Fitted, missing: Floats | None) -> None:
        """Let the quantized sweep run the op as it will be."""
        op, (weight,), layout = decision.op, decision.weights, row_of(decision.op).weights
        old = op.required(weight.operand)
        operands = {weight.operand: Tensor(old.name, "FLOAT32", old.shape, fitted.floats(weight))}
        if missing is not None and layout and layout.bias:
            values = missing + (decision.bias.finite_floats().ravel() if decision.bias else 0)
            name = (op.operand(layout.bias) or op.outputs[0]).name
            bias = operands[layout.bias] = Tensor(name, "FLOAT32", values.shape, values)
            self.biases[op] = Constant(bias, bias.shape)
        for _, quantized in self.sweeps[decision.subgraph]:
            quantized.substitute(op, op.with_operands(operands))


def _takes_bias(decision: Decision) -> bool:
    """A rotated layer gets no new one: on SmolLM2 they took 0.8% of the file, for nothing."""
    if not (layout := row_of(decision.op).weights) or not layout.bias:
        return False
    return bool(
        decision.bias or not (decision.op.operand(layout.bias) or "rotation" in decision.steps)
    )
