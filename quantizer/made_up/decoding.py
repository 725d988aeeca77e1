"""Lets a language model with a cache write passages, half of them as chats."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tflite_quantizer.execution.runtime import Runner
from tflite_quantizer.language.decoder import LOGITS, Driver, Feeds
from tflite_quantizer.language.tokenizer import Tokenizer
from tflite_quantizer.made_up.signals import Random, words
from tflite_quantizer.made_up.writing import drawn
from tflite_quantizer.utils.graph.codes import to_real

MESSAGE = "\ue000"  # Stands for the user's words. No template holds this character.
MESSAGE_TOKENS = 24  # The user's turn is cut off here, so that most of a passage is the answer.


@dataclass(frozen=True)
class Chat:
    start: list[int]  # Of any text.
    before: list[int]  # The message, from the start on.
    after: list[int]  # Up to the answer.


def chat_of(tokenizer: Tokenizer | None) -> Chat | None:
    if not (tokenizer and tokenizer.template):
        return None
    before, _, after = tokenizer.template([{"role": "user", "content": MESSAGE}], True).partition(
        MESSAGE
    )
    return Chat(tokenizer.start, tokenizer.chat(before), tokenizer.encode(after))


def script(rng: Random, vocabulary: int, chat: Chat | None, number: int) -> list[int | None]:
    """How a passage begins, with None where the model writes. Every other one is a chat."""
    first = int(words(rng, (), vocabulary))
    if chat is None or number % 2:
        return [*(chat.start if chat and number % 4 == 1 else ()), first]
    return [*chat.before, *[None] * MESSAGE_TOKENS, *chat.after]


def passage(
    rng: Random, driver: Driver, runner: Runner, opening: Sequence[int | None], length: int
) -> Iterator[tuple[int, Feeds]]:
    """Each token, with the inputs of the decode step that takes it."""
    decoder, caches, outputs = driver.decoder, driver.empty(), Feeds()
    for at in range(length):
        if (token := opening[at] if at < len(opening) else None) is None:
            token = drawn(rng, outputs[LOGITS].ravel()[: decoder.vocabulary])
        feeds = driver.feeds(decoder.decode, [token], at) | caches
        yield token, (feeds := {name: feeds[name] for name, _ in decoder.decode.inputs})
        results = zip(
            decoder.decode.outputs, runner.run(decoder.decode, list(feeds.values())), strict=True
        )
        outputs = {name: to_real(values, tensor) for (name, tensor), values in results}
        caches = {
            name: driver.updated(name, caches[name], outputs[cache.output], at)
            for name, cache in decoder.caches.items()
        }
