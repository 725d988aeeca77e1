"""Activation-aware scaling: columns that meet large inputs grow, and those inputs shrink."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tflite_quantizer.algorithms.activations import gains as choice
from tflite_quantizer.passes import channels
from tflite_quantizer.passes.editor import Editor
from tflite_quantizer.planning.applicability import skipping
from tflite_quantizer.planning.columns import source_of
from tflite_quantizer.planning.draft import Draft
from tflite_quantizer.planning.plan import Decision
from tflite_quantizer.utils.errors import DataError
from tflite_quantizer.utils.graph.ir import Op, Tensor
from tflite_quantizer.utils.grouping import connected

# A column grows by this power of its input's size. More protects large inputs better, and coarsens
# the other columns. GPTQ protects them itself, and needs less. From trials on the benchmark models.
STRENGTH, FITTED_STRENGTH = 0.35, 0.2


def scale_columns(draft: Draft) -> Draft:
    editor = Editor(draft)
    fixed = {
        w.constant.storage for d in draft.plan.decisions if not source_of(d) for w in d.weights
    }
    fixed |= channels.untouchable(draft.plan.decisions)
    readers: defaultdict[Tensor, list[Decision]] = defaultdict(list)
    holders: defaultdict[int, set[Op]] = defaultdict(set)
    for decision in draft.plan.decisions:
        for weight in decision.weights:
            holders[weight.constant.storage].add(decision.op)
        # Gains for int8 activations have to suit those too: see `balancing.py`.
        if "scaling" in decision.steps and not decision.is_int8:
            source = source_of(decision)
            if source and channels.has_columns(decision, source) and decision.storage not in fixed:
                readers[source].append(decision)
    if (
        readers
        and draft.bounds.seen
        and not any(seen.channels for seen in draft.bounds.seen.values())
    ):
        raise DataError("activation-aware scaling needs samples, or statistics of each channel")
    scaled_ops: set[int] = set()
    for cluster in _clusters(readers):
        seen = [
            c for tensor in cluster if (o := draft.bounds.seen.get(tensor)) and (c := o.channels)
        ]
        distinct = {d.storage: d for tensor in cluster for d in readers[tensor]}
        rows = [reader for d in distinct.values() if (reader := channels.as_reader(d))]
        if not (seen and rows) or len({tensor.shape[-1] for tensor in cluster}) > 1:
            continue
        mean_square = np.sum([c.squares for c in seen], axis=0) / sum(c.count for c in seen)
        is_fitted = any("hessian" in d.steps for d in distinct.values())
        gains = choice.for_weights(mean_square, rows, FITTED_STRENGTH if is_fitted else STRENGTH)
        ops = {tensor: [decision.op for decision in readers[tensor]] for tensor in cluster}
        kept = _kept_whole(ops, holders, fixed, editor)
        for tensor in cluster:
            form = readers[tensor][0].form if readers[tensor][0].is_static else None
            scaled = channels.supply(tensor, ops[tensor], gains, editor, kept, form)
            for decision in readers[tensor]:
                editor.set_operand(decision.op, decision.op.inputs.index(tensor), scaled)
                scaled_ops.add(decision.op.identity)
                channels.undo_in_columns(decision, gains, editor)
    draft = editor.done()
    decisions = skipping(draft.plan.decisions, "scaling", lambda d: d.op.identity in scaled_ops)
    return replace(draft, plan=replace(draft.plan, decisions=decisions))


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
