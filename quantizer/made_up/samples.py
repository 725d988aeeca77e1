"""Calls for each signature of a model: many to fit weights on, or a few to check it on."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tflite_quantizer.data.calls import Call, with_held_out
from tflite_quantizer.data.listing import spread_over
from tflite_quantizer.execution.outputs import START_SECONDS, has_loop, isolated
from tflite_quantizer.execution.resizing import resized
from tflite_quantizer.execution.runtime import Runner
from tflite_quantizer.language.decoder import PASSAGE, Decoder, Driver, find_decoder, length_of
from tflite_quantizer.language.passages import BEYOND, Stepping, passage_calls
from tflite_quantizer.language.texts import MAX_PASSAGES, TO_CALIBRATE
from tflite_quantizer.language.tokenizer import find_tokenizer
from tflite_quantizer.made_up import decoding, signals, writing
from tflite_quantizer.made_up.decoding import Chat
from tflite_quantizer.made_up.inputs import Maker, makers
from tflite_quantizer.ops.constants import find_constants
from tflite_quantizer.ops.lookups import table_sizes
from tflite_quantizer.ops.macs import macs
from tflite_quantizer.source import Input
from tflite_quantizer.utils.errors import QuantizerError
from tflite_quantizer.utils.graph.codes import Array, from_real
from tflite_quantizer.utils.graph.ir import Model, Signature
from tflite_quantizer.utils.system.progress import Progress
from tflite_quantizer.utils.system.spool import Spool


@dataclass(frozen=True)
class Budget:
    """Bounds on the samples of a signature, their multiply-accumulates and their activations."""

    fewest: int
    most: int
    macs: float
    values: float = math.inf

    def count(self, model: Model, entry: Signature) -> int:
        graph, known = model.subgraphs[entry.subgraph], find_constants(model)
        work = sum(map(macs, graph.ops))
        size = sum(t.size for t in graph.tensors if t.data is None and t not in known)
        affordable = min(self.macs / (work + 1), self.values / (size + 1))
        rows = min((math.prod(tensor.shape[:-1]) for _, tensor in entry.outputs), default=1)
        return int(np.clip(affordable, max(self.fewest, MIN_ROWS / max(rows, 1)), self.most))


# Round figures, which keep a fit to a few minutes, and a check to a fraction of the run.
TO_FIT, TO_WRITE = Budget(16, 256, 6e11, 2e9), Budget(16, 1024, 1.2e12)
TO_CHECK = Budget(2, 32, 2e9, 5e7)
MIN_ROWS = 8  # Of each output, in all samples together. Fewer would leave the verdict to chance.
TEXT_TOKENS = 8192
# A decoder writes until it has written so many tokens, or read so many bytes of weights and caches.
# Without a prefill signature the inputs of some steps are kept, since each holds a whole cache.
MAX_STEPS, MAX_BYTES_READ, MIN_PASSAGES, KEPT_STEPS = 4096, 2e12, 4, 384
CHECKED_STEPS = 16  # Each gives one row of logits, and fewer would leave the verdict to chance.


@dataclass(frozen=True)
class MadeUp:
    calls: list[Call]
    kinds: tuple[str, ...]  # Such as "pictures".
    description: str
    warnings: tuple[str, ...] = ()

    @property
    def is_noise(self) -> bool:
        return "noise" in self.kinds or not self.kinds


def make_up(model: Model, given: Input | None, quick: Callable[[], Model] | None) -> MadeUp:
    """To fit on if there is `quick`, which gives a smaller copy of the model to write text with."""
    maker = _SampleMaker(model)
    if decoder := find_decoder(model, given):
        if quick or not decoder.prefill:
            maker.add_passages(decoder, quick, given)
        else:
            maker.add_steps(decoder)
        return maker.done(maker.calls if decoder.prefill else with_held_out(maker.calls))
    for entry in model.entry_points():
        maker.add_signature(entry, to_fit=quick is not None)
    if has_loop(model):  # It may end only on real inputs.
        deque(isolated(model, maker.calls, START_SECONDS + len(maker.calls) / 8), 0)
    return maker.done(with_held_out(maker.calls))


class _SampleMaker:
    def __init__(self, model: Model) -> None:
        self.model, self.rng, self.spool = model, np.random.default_rng(0), Spool()
        self.calls: list[Call] = []
        self.kinds: dict[str, str] = {}  # With their details.
        self.warnings: list[str] = []

    def done(self, calls: list[Call]) -> MadeUp:
        named = (f"{kind} ({detail})" if detail else kind for kind, detail in self.kinds.items())
        description = " and ".join(named) or "constants"
        return MadeUp(calls, tuple(self.kinds), description, (*self.warnings,))

    def call(self, entry: Signature, values: Iterable[Array], is_series: bool = False) -> Call:
        pairs = zip((tensor for _, tensor in entry.inputs), values, strict=True)
        typed = ((from_real(v, t), t if is_series else None) for t, v in pairs)
        return Call(entry, tuple(self.spool.park(*own) for own in typed))

    def add_signature(self, entry: Signature, to_fit: bool) -> None:
        own, count = (
            makers(self.model, entry),
            (TO_FIT if to_fit else TO_CHECK).count(self.model, entry),
        )
        if to_fit and self._add_text(entry, own):
            return
        self.kinds |= {maker.kind: maker.detail for maker in own if maker.kind}
        self.calls += (self.call(entry, (m.draw(self.rng) for m in own)) for _ in range(count))

    def _add_text(self, entry: Signature, own: Sequence[Maker]) -> bool:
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

        count = min(TO_WRITE.count(self.model, entry), -(-TEXT_TOKENS // ids.size))
        text = writing.write(writer, ids, vocabulary, logits[0], call_for, count, self.rng)
        self.calls += map(call_for, text)
        self.kinds["text"] = "its own"
        return True

    def add_steps(self, decoder: Decoder) -> None:
        """One prefill, and steps within it."""
        assert decoder.prefill is not None
        tokens = signals.words(
            self.rng, (1, length_of(decoder.prefill) + BEYOND), decoder.vocabulary
        )
        self.kinds["words"] = ""
        self.calls = passage_calls(decoder, tokens.tolist(), Stepping(1, CHECKED_STEPS))

    def add_passages(
        self, decoder: Decoder, quick: Callable[[], Model] | None, given: Input | None
    ) -> None:
        """Without `quick`, one short one."""
        chat = None
        try:
            chat = decoding.chat_of(find_tokenizer(given)) if given and quick else None
        except QuantizerError as error:
            self.warnings.append(f"the chat template was not used: {error}")
        self.kinds["text"] = "its own" + ", half of it through its chat template" * bool(chat)
        length = min(PASSAGE if quick else CHECKED_STEPS, decoder.capacity)
        text = self._written(decoder.shortened(length), quick, chat, length)
        if decoder.prefill:
            size = length_of(decoder.prefill)
            starts = range(0, max(len(text) - size, 0) + 1, size)
            looped = np.resize(text, len(text) + size + BEYOND).tolist()
            passages = [looped[at : at + size + BEYOND] for at in spread_over(starts, MAX_PASSAGES)]
            self.calls = passage_calls(decoder, passages, TO_CALIBRATE)

    def _written(
        self, decoder: Decoder, quick: Callable[[], Model] | None, chat: Chat | None, length: int
    ) -> list[int]:
        entry, driver, text = decoder.decode, Driver(decoder), list[int]()
        read = self.model.constant_bytes() + sum(
            4 * cache.nbytes for cache in driver.empty().values()
        )
        count = (
            max(int(min(MAX_STEPS, MAX_BYTES_READ / read)) // length, MIN_PASSAGES) if quick else 1
        )
        runner = Runner(resized(quick() if quick else self.model, decoder.shapes(entry)))
        with Progress("Writing text", count, share=0.5) as progress:
            for number in range(count):
                opening = decoding.script(self.rng, decoder.vocabulary, chat, number)
                for token, feeds in decoding.passage(self.rng, driver, runner, opening, length):
                    text.append(token)
                    if not decoder.prefill and self.rng.random() * count * length < KEPT_STEPS:
                        self.calls.append(self.call(entry, feeds.values(), is_series=True))
                progress.advance()
        return text
