"""Activation-aware scaling: columns that meet large inputs grow, and those inputs shrink."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from tflite_quantizer.algorithms.activations import gains as choice
from tflite_quantizer.algorithms.activations.observer import Doubles
from tflite_quantizer.ops.table import row_of
from tflite_quantizer.passes import channels
from tflite_quantizer.passes.editor import Editor, untouchable
from tflite_quantizer.planning.applicability import skipping
from tflite_quantizer.planning.columns import source_of
from tflite_quantizer.planning.draft import Draft
from tflite_quantizer.planning.normalization import activations
from tflite_quantizer.planning.plan import Decision
from tflite_quantizer.planning.rotation import wants_gains
from tflite_quantizer.utils.errors import DataError
from tflite_quantizer.utils.graph.ir import Op, Tensor
from tflite_quantizer.utils.grouping import connected, group_by

# A column grows by this power of its input's size. More protects large inputs better, and coarsens
# the other columns. GPTQ protects them itself, and needs less. From trials on the benchmark models.
STRENGTH, FITTED_STRENGTH = 0.35, 0.2

# Ahead of a rotation, a half gives the least noise in weights and inputs alike.
ROTATED_STRENGTH = 0.5
# The factor by which the noise must be predicted to fall, for gains that take an op at run time or
# that rest on a guess. At 1.2 they did SmolLM2 harm, and at 1.95 they cut DistilGPT2's KL by 60%.
MIN_IMPROVEMENT = 1.5


def scale_columns(draft: Draft) -> Draft:
    """For the algorithms that ask for it, and without statistics for layers that the planner
    chose to rotate."""
    editor, decisions = Editor(draft), draft.plan.decisions
    # A rotated table has ops behind it anyway, and one more takes the gains out again.
    tables = group_by((d for d in decisions if d.weights and not source_of(d)), lambda d: d.storage)
    fixed = untouchable(decisions) | {
        w.constant.storage
        for own in tables.values()
        for d in own
        for w in d.weights
        if d.is_static or "rotation" not in d.steps
    }
    readers: defaultdict[Tensor, list[Decision]] = defaultdict(list)
    holders: defaultdict[int, set[Op]] = defaultdict(set)
    for decision in decisions:
        for weight in decision.weights:
            holders[weight.constant.storage].add(decision.op)
        # Gains for int8 activations have to suit those too: see `balancing.py`.
        if wants_gains(decision) and not decision.is_int8:
            source = source_of(decision)
            if source and channels.has_columns(decision, source) and decision.storage not in fixed:
                readers[source].append(decision)
    has_channels = any(seen.channels for seen in draft.bounds.seen.values())
    is_asked = any("scaling" in d.steps for own in readers.values() for d in own)
    if is_asked and draft.bounds.seen and not has_channels:
        raise DataError("activation-aware scaling needs samples, or statistics of each channel")
    scaled_ops: set[int] = set()
    for cluster in _clusters(readers):
        layers = {d.storage: d for tensor in cluster for d in readers[tensor]}
        ops = {tensor: [decision.op for decision in readers[tensor]] for tensor in cluster}
        kept = _kept_whole(ops, holders, fixed | tables.keys(), editor)
        lookups = [d for storage in layers for d in tables.get(storage, ())]
        if (gains := _gains(ops, list(layers.values()), bool(lookups), kept, editor)) is None:
            continue
        for tensor in cluster:
            form = readers[tensor][0].form if readers[tensor][0].is_static else None
            scaled = channels.supply(tensor, ops[tensor], gains, editor, kept, form)
            for decision in readers[tensor]:
                editor.set_operand(decision.op, decision.op.inputs.index(tensor), scaled)
                scaled_ops.add(decision.op.identity)
                channels.undo_in_columns(decision, gains, editor)
        for lookup in lookups:
            op, (result,) = lookup.op, lookup.op.outputs
            editor.multiply(op, lookup.weights[0].operand, 1 / gains)
            editor.set_output(op, rows := channels.rescaled(result, 1 / gains, editor))
            editor.add(channels.multiplication(rows, gains, result, editor), op, after=True)
    draft = editor.done()
    decisions = skipping(draft.plan.decisions, "scaling", lambda d: d.op.identity in scaled_ops)
    return replace(draft, plan=replace(draft.plan, decisions=decisions))


def _gains(
    ops: Mapping[Tensor, list[Op]],
    layers: Sequence[Decision],
    is_tied: bool,
    kept: set[int],
    editor: Editor,
) -> Doubles | None:
    first, is_rotated = next(iter(ops)), any("rotation" in d.steps for d in layers)
    if len({tensor.shape[-1] for tensor in ops}) > 1:
        return None
    # After a rotation, gains matter too little to be worth an op, unless the channels are uneven.
    is_worthwhile = not is_rotated or (
        not is_tied and channels.fold(first, ops[first], editor, kept)
    )
    if any("scaling" in d.steps for d in layers):
        if not (seen := [c for t in ops if (o := editor.observed.get(t)) and (c := o.channels)]):
            return None
        mean_square = np.sum([c.squares for c in seen], axis=0) / sum(c.count for c in seen)
        strength = FITTED_STRENGTH if any("hessian" in d.steps for d in layers) else STRENGTH
    elif (factor := _last_factor(first, editor)) is not None:
        mean_square, strength, is_worthwhile = np.square(factor), ROTATED_STRENGTH, False
    else:
        mean_square, strength = np.ones(first.shape[-1]), ROTATED_STRENGTH
    if not (is_worthwhile or choice.unevenness(mean_square) > MIN_IMPROVEMENT):
        return None
    if not (rows := [reader for d in layers if (reader := channels.as_reader(d))]):
        return None
    return choice.for_weights(mean_square, rows, ROTATED_STRENGTH if is_tied else strength)


def _last_factor(tensor: Tensor, editor: Editor) -> Doubles | None:
    """A normalization's gains, which are the best guess at the sizes of its channels."""
    width = tensor.shape[-1]
    while op := editor.index.producers.get(tensor):
        row, data = row_of(op), activations(op, editor.constants)
        own = [c for t in op.operands if (c := editor.constants.get(t)) and c.size == width]
        if len(data) != 1 or data[0].shape[-1:] != (width,) or row.layout == "permuted":
            break
        if len(own) == 1 and own[0].shape[-1] == width and (row.gain == "any" or row.calls):
            return own[0].finite_floats().ravel().astype(float)
        if not (row.gain == "all" or row.copies):
            break
        tensor = data[0]
    return None


def _kept_whole(
    readers: Mapping[Tensor, list[Op]],
    holders: Mapping[int, set[Op]],
    kept: set[int],
    editor: Editor,
) -> set[int]:
    """`kept`, and the weights that the gains would be folded into for only some of their ops."""
    chains = (channels.fold(tensor, ops, editor, kept) for tensor, ops in readers.items())
    folded = {op for chain in chains for op in chain or ()}
    split = {storage for storage, ops in holders.items() if ops & folded and ops - folded}
    return kept if split <= kept else _kept_whole(readers, holders, kept | split, editor)


def _clusters(readers: dict[Tensor, list[Decision]]) -> list[list[Tensor]]:
    """Tensors that meet the same weight, as in several signatures, must take the same gains."""
    return connected((tensor, [d.storage for d in own]) for tensor, own in readers.items())
