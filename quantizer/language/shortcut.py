"""A way into the decode signature near its end.

Prefill returns no logits, so it lacks the last block and the head. Whole decode steps would teach
those one token for each reading of all weights. But prefill has computed the last block's input for
every token, and from there on a step is cheap.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from tflite_quantizer.language.decoder import Decoder, length_of
from tflite_quantizer.ops.constants import Constant, find_constants
from tflite_quantizer.ops.macs import macs
from tflite_quantizer.utils.graph.index import ancestors
from tflite_quantizer.utils.graph.ir import Op, Signature, Subgraph, Tensor
from tflite_quantizer.utils.grouping import group_by

CANDIDATES = 32  # The tensors ahead of the last block that are tried as its input.


@dataclass(frozen=True)
class Shortcut:
    """The first input of `entry` is a row of prefill's tensor `twin`. The others are inputs of
    decode or its new caches, under the names of the inputs."""

    entry: Signature
    twin: Tensor
    macs: int


def find_shortcut(decoder: Decoder) -> Shortcut | None:
    assert decoder.prefill is not None
    known = find_constants(decoder.model)
    graph, prefill = (
        decoder.model.subgraphs[e.subgraph] for e in (decoder.decode, decoder.prefill)
    )
    shared = {_storage(op, known) for op in prefill.ops}
    own = [op for op in graph.ops if _storage(op, known) not in shared]
    if not own or not decoder.can_go_back:
        return None
    numbers: dict[int | None, int] = {}
    ours, theirs = _histories(graph, known, numbers), _histories(prefill, known, numbers)
    twins = group_by(theirs, theirs.__getitem__)
    outputs = dict(decoder.decode.outputs)
    ports = [(name, outputs[name]) for name, cache in decoder.caches.items() if not cache.is_split]
    ports += decoder.decode.inputs
    wanted, written = [op.required(0) for op in own], {tensor for _, tensor in ports}
    earlier = [t for op in graph.ops[: graph.ops.index(own[0])] for t in op.outputs if t in ours]
    ways = {
        tensor: ancestors(graph, wanted, written | {tensor})
        for tensor in earlier[-CANDIDATES:]
        if [t.size for t in twins.get(ours[tensor], ())]
        == [tensor.size * length_of(decoder.prefill)]
        if tensor.shape[-1:] == (tensor.size,)
    }
    if not ways:
        return None
    start = min(ways, key=lambda tensor: len(ways[tensor]))
    if 2 * len(ways[start]) > len(graph.ops) + len(own):
        return None
    read = {tensor for op in ways[start] for tensor in op.operands}
    inputs = (("", start), *(port for port in ports if port[1] in read))
    entry = Signature(None, decoder.decode.subgraph, inputs, ())
    return Shortcut(entry, twins[ours[start]][0], sum(map(macs, ways[start])))


def _storage(op: Op, known: Mapping[Tensor, Constant]) -> int | None:
    """Of the matrix that the op multiplies by."""
    weights = op.operand(1) if macs(op) else None
    return known[weights].storage if weights and weights in known else None


def _histories(
    graph: Subgraph, known: Mapping[Tensor, Constant], numbers: dict[int | None, int]
) -> dict[Tensor, Hashable]:
    """What a tensor is known by in any signature: its op, its width, and the matrices behind each
    of that op's operands, as bits."""
    behind: dict[Tensor, int] = {}
    found: dict[Tensor, Hashable] = {}
    for op in graph.ops:
        operands, storage = sorted(behind.get(t, 0) for t in op.operands), _storage(op, known)
        own = 0 if storage is None else 1 << numbers.setdefault(storage, len(numbers))
        for bits in operands:
            own |= bits
        behind |= dict.fromkeys(op.outputs, own)
        if own and len(op.outputs) == 1:
            found[op.outputs[0]] = op.kind, op.outputs[0].shape[-1:], own, *operands
    return found
