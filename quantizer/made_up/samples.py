"""Calls for each signature of a model: many to fit weights on, or a few to check it on."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tflite_quantizer.data.samples import Call, with_held_out
from tflite_quantizer.execution.outputs import START_SECONDS, has_loop, isolated
from tflite_quantizer.execution.runtime import Runner
from tflite_quantizer.made_up import decoding, signals, writing
from tflite_quantizer.made_up.chat import NoTemplateError, read_chat
from tflite_quantizer.made_up.decoding import Decoder, length_of
from tflite_quantizer.made_up.inputs import Maker, makers, table_sizes
from tflite_quantizer.ops.macs import macs
from tflite_quantizer.source import Input
from tflite_quantizer.utils.graph.codes import Array, from_real
from tflite_quantizer.utils.graph.ir import Model, Signature
from tflite_quantizer.utils.system.progress import Progress
from tflite_quantizer.utils.system.spool import Spool


@dataclass(frozen=True)
class Budget:
    """Bounds on the samples of a signature, and on their multiply-accumulates and input values."""

    fewest: int
    most: int
    macs: float
    values: float

    def count(self, model: Model, entry: Signature) -> int:
        work = sum(map(macs, model.subgraphs[entry.subgraph].ops))
        size = sum(tensor.size for _, tensor in entry.inputs)
        return int(
            np.clip(min(self.macs / (work + 1), self.values / (size + 1)), self.fewest, self.most)
        )


# Round figures, which keep a fit to a few minutes, and a check to a fraction of the run.
TO_FIT, TO_CHECK = Budget(16, 256, 1.2e12, 4e7), Budget(8, 32, 2e9, 2e6)
MANY_VALUES = 1 << 17  # Outputs this large, such as a text's logits, show enough in two samples.
TEXT_TOKENS = 8192
# A decoder writes passages of this length, until it has written so many tokens or read so many
# bytes of weights and caches. The inputs of some steps are kept, since each holds a whole cache.
PASSAGE, MAX_STEPS, MAX_BYTES_READ, MIN_PASSAGES, KEPT_STEPS = 128, 4096, 2e12, 4, 384
CHECKED_STEPS = 4


@dataclass(frozen=True)
class MadeUp:
    calls: list[Call]
    kinds: tuple[str, ...]  # Such as "pictures".
    description: str
    warnings: tuple[str, ...] = ()


def make_up(model: Model, given: Input | None, quick: Callable[[], Model] | None) -> MadeUp:
    """To fit on if there is `quick`, which gives a smaller copy of the model to write text with."""
    maker = _SampleMaker(model)
    others = [s.source.model for s in given.sections] if given and given.container else []
    if decoder := decoding.find_decoder(model, [other for other in others if other is not model]):
        if quick:
            maker.add_passages(decoder, Runner(quick()), given)
        else:
            maker.add_steps(decoder)
    else:
        for entry in model.entry_points():
            maker.add_signature(entry, to_fit=quick is not None)
    if has_loop(model):  # It may end only on real inputs.
        deque(isolated(model, maker.calls, START_SECONDS + len(maker.calls) / 8), 0)
    return maker.done()


class _SampleMaker:
    def __init__(self, model: Model) -> None:
        self.model, self.rng, self.spool = model, np.random.default_rng(0), Spool()
        self.calls: list[Call] = []
        self.kinds: dict[str, str] = {}  # With their details.
        self.warnings: list[str] = []

    def done(self) -> MadeUp:
        named = (f"{kind} ({detail})" if detail else kind for kind, detail in self.kinds.items())
        description = " and ".join(named) or "constants"
        return MadeUp(with_held_out(self.calls), tuple(self.kinds), description, (*self.warnings,))

    def call(self, entry: Signature, values: Iterable[Array], is_series: bool = False) -> Call:
        pairs = zip((tensor for _, tensor in entry.inputs), values, strict=True)
        typed = ((from_real(v, t).reshape(t.shape), t if is_series else None) for t, v in pairs)
        return Call(entry, tuple(self.spool.park(*own) for own in typed))

    def add_signature(self, entry: Signature, to_fit: bool) -> None:
        own, count = (
            makers(self.model, entry),
            (TO_FIT if to_fit else TO_CHECK).count(self.model, entry),
        )
        if not to_fit and sum(tensor.size for _, tensor in entry.outputs) >= MANY_VALUES:
            count = 2 if count == TO_CHECK.fewest else count
        if to_fit and self._add_text(entry, own, count):
            return
        self.kinds |= {maker.kind: maker.detail for maker in own if maker.kind}
        self.calls += (self.call(entry, (m.draw(self.rng) for m in own)) for _ in range(count))

    def _add_text(self, entry: Signature, own: Sequence[Maker], count: int) -> bool:
        """If the signature is a language model's, and can write."""
        if [maker.kind for maker in own if maker.kind] != ["words"]:
            return False
        at = next(at for at, maker in enumerate(own) if maker.kind)
        ids = entry.inputs[at][1]
        vocabulary = min(table_sizes(ids, self.model.subgraphs[entry.subgraph]))
        logits = [n for n, (_, t) in enumerate(entry.outputs) if t.size >= ids.size * vocabulary]
        if not logits or entry.outputs[logits[0]][1].shape[:-1] != ids.shape:
            return False
        if not (
            writer := ids.shape[-1] > 2 * writing.WINDOW
            and writing.windowed(self.model, ids.shape[-1])
        ):
            return False

        def call_for(tokens: Array) -> Call:
            return self.call(entry, (tokens if m is own[at] else m.draw(self.rng) for m in own))

        count = min(count, -(-TEXT_TOKENS // ids.size))
        text = writing.write(writer, ids, vocabulary, logits[0], call_for, count, self.rng)
        self.calls += map(call_for, text)
        self.kinds["text"] = "its own"
        return True

    def add_steps(self, decoder: Decoder) -> None:
        """Prefills, each with a step behind it, which the check runs on each model's own cache."""
        self.kinds["words"] = ""
        shortest = sorted(decoder.prefills, key=length_of)[:1]
        for _ in range(CHECKED_STEPS):
            start = 0
            for entry in (*shortest, decoder.decode):
                tokens = signals.words(self.rng, (length_of(entry),), decoder.vocabulary).tolist()
                feeds = decoder.feeds(entry, tokens, min(start, decoder.capacity - 1), {})
                self.calls.append(self.call(entry, feeds.values(), is_series=True))
                start += len(tokens)

    def add_passages(self, decoder: Decoder, runner: Runner, given: Input | None) -> None:
        chat = None
        try:
            chat = read_chat(given.container) if given and given.container else None
        except NoTemplateError as error:
            self.warnings.append(f"the chat template was not used, since {error}")
        self.kinds["text"] = "its own" + ", half of it through its chat template" * bool(chat)
        length = min(PASSAGE, decoder.capacity)
        read = self.model.constant_bytes() + sum(16 * t.size for _, t in decoder.decode.inputs)
        count = max(int(min(MAX_STEPS, MAX_BYTES_READ / read)) // length, MIN_PASSAGES)
        text: list[int] = []
        with Progress("Writing text", count, "passage") as progress:
            for number in range(count):
                opening = decoding.script(self.rng, decoder, chat, number)
                for token, feeds in decoding.passage(self.rng, decoder, runner, opening, length):
                    text.append(token)
                    if self.rng.random() * count * length < KEPT_STEPS:
                        self.calls.append(self.call(decoder.decode, feeds.values(), is_series=True))
                progress.advance()
        # One prefill signature is enough, since they share their weights.
        for entry in sorted(decoder.prefills, key=lambda e: abs(length_of(e) - length))[:1]:
            size = length_of(entry)
            for tokens in np.resize(
                text, (max(len(text) // max(size, length), 1), max(size, length))
            ):
                feeds = decoder.feeds(entry, tokens[:size].tolist(), 0, {})
                self.calls.append(self.call(entry, feeds.values(), is_series=True))
