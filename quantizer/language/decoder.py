"""Drives a language model that has prefill and decode signatures, as litert-torch exports them.

It takes tokens, or what other sections make of tokens and positions. It puts out whole caches, or
in the split layout only their new slices. Its caches are cut down to the tokens in use.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tflite_quantizer.execution.resizing import ResizeError, Shape, Shapes, new_shapes
from tflite_quantizer.execution.runtime import Runner
from tflite_quantizer.ops.constants import is_layout
from tflite_quantizer.ops.lookups import table_sizes
from tflite_quantizer.source import Input
from tflite_quantizer.utils.graph.codes import Array, from_real, to_real
from tflite_quantizer.utils.graph.index import GraphIndex
from tflite_quantizer.utils.graph.ir import Model, Signature, Tensor

Feeds = dict[str, Array]
Helper = tuple[Model, Signature, int]
"""A signature of another section that takes one token or one position, and one of its outputs."""

TOKENS, POSITIONS, LOGITS = "tokens", "input_pos", "logits"
MASKED, HALF_MASKED = -1e30, -4e4  # The second leaves room in float16.
PASSAGE = 128  # Tokens. The prefill signature that comes nearest is the one in use.


@dataclass(frozen=True)
class Cache:
    output: str
    axis: int | None  # Of time. A recurrent state has none.
    is_split: bool


@dataclass(frozen=True)
class Decoder:
    model: Model
    decode: Signature
    prefill: Signature | None
    vocabulary: int
    caches: Mapping[str, Cache]  # By the name of the input, as are the helpers.
    helpers: Mapping[str, Helper]
    limit: int | None = None  # The tokens that the caches are cut down to.

    @property
    def capacity(self) -> int:
        inputs = dict(self.decode.inputs)
        timed = ((name, c.axis) for name, c in self.caches.items() if c.axis is not None)
        lengths = (self.shape(self.decode, name, inputs[name])[axis] for name, axis in timed)
        return min(lengths, default=PASSAGE + 1)

    @property
    def is_split(self) -> bool:
        return any(cache.is_split for cache in self.caches.values())

    @property
    def can_go_back(self) -> bool:
        """Whether a cache serves for any earlier position too, once the mask hides the rest."""
        return all(cache.axis is not None for cache in self.caches.values())

    def shape(self, entry: Signature, name: str, tensor: Tensor) -> Shape:
        shape, cache = list(tensor.shape), self.caches.get(name)
        if self.limit and cache and cache.axis is not None:
            shape[cache.axis] = min(shape[cache.axis], self.limit)
        elif self.limit and name.startswith("mask"):
            shape[-1] = min(shape[-1], self.limit + length_of(entry) * self.is_split)
        return tuple(shape)

    def shapes(self, entry: Signature) -> Shapes:
        """Of the inputs that are cut down."""
        pairs = ((tensor, self.shape(entry, name, tensor)) for name, tensor in entry.inputs)
        return {tensor: shape for tensor, shape in pairs if shape != tensor.shape}

    def shortened(self, tokens: int) -> "Decoder":
        """With caches for just so many tokens, unless its ops need the full ones."""
        short = replace(self, limit=tokens)
        try:
            for entry in filter(None, (self.decode, self.prefill)):
                new_shapes(self.model, self.model.subgraphs[entry.subgraph], short.shapes(entry))
        except ResizeError:
            return self
        return short


class Driver:
    """Makes a decoder's inputs. It keeps the helpers loaded."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self._runners = {model: Runner(model) for model in {h[0] for h in decoder.helpers.values()}}

    def feeds(self, entry: Signature, tokens: Sequence[int], start: int) -> Feeds:
        """All inputs but the caches."""
        positions, decoder = start + np.arange(len(tokens)), self.decoder

        def value(name: str, tensor: Tensor) -> Array:
            if name in decoder.helpers:
                pairs = zip(tokens, positions.tolist(), strict=True)
                return np.stack([self._helped(decoder.helpers[name], *pair) for pair in pairs])
            if name.startswith("mask"):
                return self._mask(tensor, decoder.shape(entry, name, tensor)[-1], positions)
            return {POSITIONS: positions, TOKENS: np.array(tokens)}.get(name, np.ones(tensor.shape))

        return {
            name: from_real(value(name, tensor).reshape(decoder.shape(entry, name, tensor)), tensor)
            for name, tensor in entry.inputs
            if name not in decoder.caches
        }

    def empty(self) -> Feeds:
        entry = self.decoder.decode
        return {
            name: from_real(np.zeros(self.decoder.shape(entry, name, tensor), np.float32), tensor)
            for name, tensor in entry.inputs
            if name in self.decoder.caches
        }

    def updated(self, name: str, old: Array, output: Array, start: int) -> Array:
        """A cache after a call from the position `start` on, whose `output` is in real numbers."""
        cache = self.decoder.caches[name]
        output = from_real(output, dict(self.decoder.decode.inputs)[name])
        if not cache.is_split or cache.axis is None:
            return output
        np.moveaxis(new := old.copy(), cache.axis, 0)[start:][: output.shape[cache.axis]] = (
            np.moveaxis(output, cache.axis, 0)
        )
        return new

    def _mask(self, tensor: Tensor, width: int, positions: Array) -> Array:
        is_seen = np.arange(width) <= positions[:, None]
        if self.decoder.is_split:  # The new tokens come after the whole cache.
            earlier = np.arange(width - len(positions)) < np.full((len(positions), 1), positions[0])
            is_seen = np.hstack([earlier, np.tri(len(positions), dtype=bool)])
        hidden = HALF_MASKED if tensor.type == "FLOAT16" else MASKED
        return is_seen if tensor.type == "BOOL" else np.where(is_seen, 0.0, hidden)

    def _helped(self, helper: Helper, token: int, position: int) -> Array:
        model, entry, index = helper
        ((name, tensor),) = entry.inputs
        given = from_real(np.full(tensor.shape, position if name == POSITIONS else token), tensor)
        return to_real(self._runners[model].run(entry, [given])[index], entry.outputs[index][1])


def length_of(entry: Signature) -> int:
    """The tokens of one call, or 0 if the signature is no decoder's."""
    inputs = dict(entry.inputs)
    if POSITIONS in inputs:
        return inputs[POSITIONS].size
    masks = (t for name, t in inputs.items() if name.startswith("mask") and len(t.shape) > 2)
    return next((mask.shape[-2] for mask in masks), 0)


def find_decoder(model: Model, given: Input | None) -> Decoder | None:
    """`given` is the input that the model is a section of."""
    entries = model.entry_points()
    steps = [e for e in entries if length_of(e) == 1 and LOGITS in dict(e.outputs)]
    if not steps or not (caches := _caches(model, decode := steps[0])):
        return None
    others = (
        [s.source.model for s in given.sections if s.source.model is not model] if given else []
    )
    inputs, helpers = dict(decode.inputs), {}
    for name, tensor in decode.inputs:
        if name not in caches and not _is_known(name):
            if not (helper := _helper(name, tensor, others)):
                return None
            helpers[name] = helper

    def goes_with_decode(entry: Signature) -> bool:
        own = dict(entry.inputs)
        is_fed = all(name in inputs or _is_known(name) for name in own)
        return is_fed and all(
            name in own and own[name].shape == inputs[name].shape for name in caches
        )

    prefills = (entry for entry in entries if length_of(entry) > 1 and goes_with_decode(entry))
    prefill = min(prefills, key=lambda e: abs(np.log(length_of(e) / PASSAGE)), default=None)
    graph = model.subgraphs[decode.subgraph]
    sizes = table_sizes(inputs[TOKENS], graph) if TOKENS in inputs else ()
    vocabulary = min([dict(decode.outputs)[LOGITS].shape[-1], *sizes])
    return Decoder(model, decode, prefill, vocabulary, caches, helpers)


def _is_known(name: str) -> bool:
    return name in (TOKENS, POSITIONS, "valid_mask") or name.startswith("mask")


def _caches(model: Model, decode: Signature) -> dict[str, Cache]:
    outputs, found = dict(decode.outputs), {}
    index = GraphIndex(model.subgraphs[decode.subgraph])
    widths = {t.shape[-1] for name, t in decode.inputs if name.startswith("mask") and t.shape}
    for name, tensor in decode.inputs:
        if (output := name if name in outputs else name.replace("cache", "slice")) not in outputs:
            continue
        forms = [tensor, *(op.outputs[0] for op in index.users[tensor] if is_layout(op))]
        users = (op for form in forms if form.shape == tensor.shape for op in index.users[form])
        writes = (op for op in users if op.kind == "DYNAMIC_UPDATE_SLICE")
        part = next((op.required(1) for op in writes), outputs[output])
        lengths = list(enumerate(zip(tensor.shape, part.shape, strict=False)))
        axes = [axis for axis, (whole, new) in lengths if whole != new]
        axes = axes or [axis for axis, (whole, _) in lengths if whole in widths]
        found[name] = Cache(output, axes[0] if len(axes) == 1 else None, output != name)
    return found


def _helper(name: str, wanted: Tensor, models: Sequence[Model]) -> Helper | None:
    """An output of the same shape, and if there are several, of the same name."""
    found = [
        (own != name, (model, entry, index))
        for model in models
        for entry in model.entry_points()
        if [(tensor.size, "INT" in tensor.type) for _, tensor in entry.inputs] == [(1, True)]
        for index, (own, tensor) in enumerate(entry.outputs)
        if tensor.shape == wanted.shape
    ]
    return min(found, key=lambda pair: pair[0])[1] if found else None
