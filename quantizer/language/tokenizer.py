"""A model's tokenizer and chat template: those of its container, or the user's files."""

import json
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from tflite_quantizer.source import Input
from tflite_quantizer.utils.errors import DataError, QuantizerError
from tflite_quantizer.utils.modelfile.container import HUGGING_FACE, LLM_METADATA, SENTENCEPIECE
from tflite_quantizer.utils.system.extras import optional
from tflite_quantizer.utils.system.files import StrPath, as_path, read_json

SIZE_BYTES = 8  # Ahead of a compressed tokenizer.
FILES = ("tokenizer.json", "tokenizer.model", "spiece.model")
DAY = date(2025, 1, 1)  # For templates that tell the date. A fixed one keeps outputs the same.

Messages = Sequence[Mapping[str, Any]]
Template = Callable[[Messages, bool], str]
"""From messages, and whether the model is to answer next, to text."""


@dataclass(frozen=True)
class Tokenizer:
    encode: Callable[[str], list[int]]  # Without the tokens around a text.
    start: list[int]
    end: list[int]  # That only encoders' tokenizers have.
    padding: int = 0
    template: Template | None = None

    def chat(self, text: str) -> list[int]:
        """Of what the template gave, which may or may not begin with the start token."""
        ids = self.encode(text)
        return ids if ids[: len(self.start)] == self.start else self.start + ids


def find_tokenizer(given: Input, path: StrPath | None = None) -> Tokenizer | None:
    """That of `path` goes first. The container's template still serves if it brings none."""
    parts = (
        {s.kind: given.container.content(s) for s in given.container.sections}
        if given.container
        else {}
    )
    with _reading("the tokenizer" if path is None else str(path)):
        if path is not None:
            tokenizer = _from_files(as_path(path, "the tokenizer", DataError))
        elif SENTENCEPIECE in parts:
            tokenizer = _sentencepiece(parts[SENTENCEPIECE].tobytes())
        elif HUGGING_FACE in parts:
            tokenizer = _hugging_face(zlib.decompress(parts[HUGGING_FACE][SIZE_BYTES:].tobytes()))
        else:
            return None
        if tokenizer.template or LLM_METADATA not in parts:
            return tokenizer
        return _with_metadata(tokenizer, parts[LLM_METADATA].tobytes())


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except QuantizerError:
        raise
    except Exception as error:  # Each of these libraries has errors of its own.
        cause = getattr(error, "strerror", None) or str(error)[:200]
        raise DataError(f"cannot read {what}: {cause}") from None


def _sentencepiece(content: bytes) -> Tokenizer:
    processor = optional("sentencepiece", "text").SentencePieceProcessor(model_proto=content)
    start = [processor.bos_id()] * (processor.bos_id() >= 0)
    return Tokenizer(
        lambda text: list(processor.encode(text)), start, [], max(processor.pad_id(), 0)
    )


def _hugging_face(content: bytes) -> Tokenizer:
    loaded = (
        optional("tokenizers", "text").Tokenizer.from_str(content.decode("utf-8-sig")).compile()
    )

    def encode(text: str, is_framed: bool = False) -> list[int]:
        return list(
            loaded.encode(text, add_special_tokens=is_framed, padding=None, truncation=None).ids
        )

    word, framed = encode("a"), encode("a", is_framed=True)
    at = framed.index(word[0]) if word else len(framed)
    padding = loaded.token_to_id("[PAD]") or loaded.token_to_id("<pad>") or 0
    return Tokenizer(encode, framed[:at], framed[at + len(word) :], padding)


def _from_files(path: Path) -> Tokenizer:
    """A file, or a checkpoint's folder. A template lies beside the tokenizer."""
    if path.is_dir():
        if not (found := [path / name for name in FILES if (path / name).exists()]):
            raise DataError(f"the folder {path} holds none of {', '.join(FILES)}")
        path = found[0]
    read = _hugging_face if path.suffix.lower() == ".json" else _sentencepiece
    tokenizer = read(path.read_bytes())
    settings, own = (path.with_name(n) for n in ("tokenizer_config.json", "chat_template.jinja"))
    config = read_json(settings, DataError) if settings.exists() else {}
    source = own.read_text("utf-8-sig") if own.exists() else config.get("chat_template")
    if not isinstance(source, str):
        return tokenizer
    end = config.get("eos_token") or ""
    end = end["content"] if isinstance(end, dict) else end
    return replace(tokenizer, template=partial(_rendered, source, end))


def _with_metadata(tokenizer: Tokenizer, content: bytes) -> Tokenizer:
    schema = optional("litert_lm_builder.runtime.proto.llm_metadata_pb2", "text")
    metadata = schema.LlmMetadata.FromString(content)
    first, affixes = metadata.start_token, metadata.prompt_templates
    start = list(first.token_ids.ids) or tokenizer.encode(first.token_str)
    template: Template | None = partial(_joined, affixes) if affixes.user.prefix else None
    if source := metadata.jinja_prompt_template:
        end = min(
            (stop.token_str for stop in metadata.stop_tokens if stop.token_str), key=len, default=""
        )
        template = partial(_rendered, source, end)
    return replace(tokenizer, start=start, template=template)


def _joined(affixes: Any, messages: Messages, is_asking: bool) -> str:
    by_role = {"system": affixes.system, "assistant": affixes.model}
    turns = ((by_role.get(m["role"], affixes.user), m["content"]) for m in messages)
    text = "".join(f"{own.prefix}{content}{own.suffix}" for own, content in turns)
    return text + str(affixes.model.prefix) * is_asking


def _rendered(source: str, end: str, messages: Messages, is_asking: bool) -> str:
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
    helpers = {"raise_exception": refuse, "strftime_now": DAY.strftime}
    with _reading("the chat template, on these messages"):
        return environment.from_string(source, helpers).render(
            messages=messages, add_generation_prompt=is_asking, bos_token="", eos_token=end
        )
