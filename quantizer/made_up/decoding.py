"""Drives a language model that has prefill and decode signatures, as litert-torch exports them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tflite_quantizer.execution.runtime import Runner
from tflite_quantizer.made_up.chat import Chat
from tflite_quantizer.made_up.inputs import table_sizes
from tflite_quantizer.made_up.signals import Random, words
from tflite_quantizer.made_up.writing import drawn
from tflite_quantizer.utils.graph.codes import Array, from_real
from tflite_quantizer.utils.graph.ir import Model, Signature, Tensor

Feeds = dict[str, Array]
Lookup = Callable[[Array], Array]
"""From ids to their embeddings."""

MASKED = -1e30
MESSAGE_TOKENS = 24  # The user's turn is cut off here, so that most of a passage is the answer.


@dataclass(frozen=True)
class Decoder:
    """Its inputs are tokens or their embeddings, `input_pos`, perhaps a `mask`, and caches."""

    decode: Signature
    prefills: tuple[Signature, ...]
    vocabulary: int
    lookups: Mapping[str, Lookup]  # By the name of an input.

    @property
    def capacity(self) -> int:
        """The tokens that a cache holds. Without a mask to tell, its longest axis."""
        inputs = dict(self.decode.inputs)
        caches = (inputs[name] for name, _ in self.decode.outputs if name in inputs)
        return inputs["mask"].shape[-1] if "mask" in inputs else min(max(t.shape) for t in caches)

    def feeds(self, entry: Signature, tokens: Sequence[int], start: int, caches: Feeds) -> Feeds:
        positions, ids = start + np.arange(len(tokens)), np.array(tokens)

        def value(name: str, tensor: Tensor) -> Array:
            if name == "mask":
                is_seen = np.arange(tensor.shape[-1]) <= positions[:, None]
                return is_seen if tensor.type == "BOOL" else np.where(is_seen, 0, MASKED)
            if name in self.lookups:
                return self.lookups[name](ids)
            return {"input_pos": positions, "tokens": ids}.get(name, np.zeros(tensor.shape))

        return {
            name: caches[name] if name in caches else from_real(value(name, t).reshape(t.shape), t)
            for name, t in entry.inputs
        }


def length_of(entry: Signature) -> int:
    return dict(entry.inputs)["input_pos"].size


def find_decoder(model: Model, others: Sequence[Model]) -> Decoder | None:
    """`others` are the container's other models, among which may be the embedders."""
    entries = [entry for entry in model.entry_points() if "input_pos" in dict(entry.inputs)]
    steps = [e for e in entries if length_of(e) == 1 and "logits" in dict(e.outputs)]
    if not steps or dict(steps[0].inputs).keys().isdisjoint(dict(steps[0].outputs)):
        return None
    decode, lookups = steps[0], {}
    inputs, outputs = dict(decode.inputs), dict(decode.outputs)
    for name in inputs.keys() - outputs.keys() - {"input_pos", "mask", "tokens"}:
        if not (lookup := next(_lookups(inputs[name], others), None)):
            return None
        lookups[name] = lookup
    sizes = (
        table_sizes(inputs["tokens"], model.subgraphs[decode.subgraph])
        if "tokens" in inputs
        else ()
    )
    prefills = (e for e in entries if e is not decode and dict(e.inputs).keys() <= inputs.keys())
    return Decoder(decode, tuple(prefills), min([outputs["logits"].shape[-1], *sizes]), lookups)


def _lookups(embeddings: Tensor, models: Sequence[Model]) -> Iterator[Lookup]:
    for model in models:
        for entry in model.entry_points():
            takes_one = [t.size for _, t in entry.inputs] == [1]
            if takes_one and [t.shape for _, t in entry.outputs] == [embeddings.shape]:
                yield _lookup(Runner(model), entry)


def _lookup(runner: Runner, entry: Signature) -> Lookup:
    tensor = entry.inputs[0][1]
    return lambda ids: np.stack(
        [runner.run(entry, [from_real(np.full(tensor.shape, one), tensor)])[0] for one in ids]
    )


def script(rng: Random, decoder: Decoder, chat: Chat | None, number: int) -> list[int | None]:
    """How a passage begins, with None where the model writes. Every other one is a chat."""
    first = int(words(rng, (), decoder.vocabulary))
    if chat is None or number % 2:
        return [*(chat.start if chat and number % 4 == 1 else ()), first]
    return [*chat.start, *chat.before, *[None] * MESSAGE_TOKENS, *chat.after]


def passage(
    rng: Random, decoder: Decoder, runner: Runner, opening: Sequence[int | None], length: int
) -> Iterator[tuple[int, Feeds]]:
    """Each token, with the inputs of the decode step that takes it."""
    entry, outputs = decoder.decode, Feeds()
    for at in range(length):
        given = opening[at] if at < len(opening) else None
        token = (
            drawn(rng, outputs["logits"].ravel()[: decoder.vocabulary]) if given is None else given
        )
        yield token, (feeds := decoder.feeds(entry, [token], at, outputs))
        results = runner.run(entry, list(feeds.values()))
        outputs = dict(zip((name for name, _ in entry.outputs), results, strict=True))
