"""The tokens that a container's chat template puts around a user's message."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tflite_quantizer.utils.modelfile.container import Container

METADATA, SENTENCEPIECE, HUGGING_FACE = 5, 4, 6  # Kinds of section.
SIZE_BYTES = 8  # Ahead of a compressed tokenizer.
MESSAGE = "\ue000"  # Stands for the user's words. No template holds this character.
INSTALL = "pip install litert-lm-builder sentencepiece tokenizers"


class NoTemplateError(Exception):
    """The message completes "The chat template was not used, since ..."."""


@dataclass(frozen=True)
class Chat:
    start: list[int]  # Of any text.
    before: list[int]  # The message.
    after: list[int]  # Up to the answer.


def read_chat(container: Container) -> Chat | None:
    """None if the container has no template."""
    parts = {section.kind: container.content(section) for section in container.sections}
    if METADATA not in parts or not parts.keys() & {SENTENCEPIECE, HUGGING_FACE}:
        return None
    try:
        from litert_lm_builder.runtime.proto import llm_metadata_pb2

        metadata = llm_metadata_pb2.LlmMetadata.FromString(parts[METADATA].tobytes())
        before, _, after = _rendered(metadata).partition(MESSAGE)
        if not before:
            return None
        encode, first = _tokenizer(parts), metadata.start_token
        start, opening = list(first.token_ids.ids) or encode(first.token_str), encode(before)
        return Chat(start, opening[len(start) * (opening[: len(start)] == start) :], encode(after))
    except ImportError:
        raise NoTemplateError(f"that takes the extra `text`: {INSTALL}") from None
    except Exception as error:  # Each of these libraries has errors of its own.
        raise NoTemplateError(f"it or the tokenizer cannot be read ({error})") from None


def _rendered(metadata: Any) -> str:
    if not metadata.jinja_prompt_template:
        user, model = metadata.prompt_templates.user, metadata.prompt_templates.model
        return f"{user.prefix}{MESSAGE}{user.suffix}{model.prefix}"
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(metadata.jinja_prompt_template).render(
        messages=[{"role": "user", "content": MESSAGE}], add_generation_prompt=True
    )


def _tokenizer(parts: dict[int, Any]) -> Callable[[str], list[int]]:
    if SENTENCEPIECE in parts:
        from sentencepiece import SentencePieceProcessor

        processor = SentencePieceProcessor(model_proto=parts[SENTENCEPIECE].tobytes())
        return lambda text: list(processor.encode(text))
    from tokenizers import Tokenizer

    content = zlib.decompress(parts[HUGGING_FACE][SIZE_BYTES:].tobytes()).decode()
    tokenizer = Tokenizer.from_str(content).compile()
    return lambda text: list(tokenizer.encode(text, add_special_tokens=False).ids)
