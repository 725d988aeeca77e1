"""Text files and chats, as lists of tokens."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, cycle, islice
from pathlib import Path
from typing import Any

from tflite_quantizer.data.listing import open_text, spread_over
from tflite_quantizer.language.tokenizer import Messages, Tokenizer
from tflite_quantizer.utils.errors import DataError

Document = str | Messages

BLOCK = 4000  # Plain text is taken in pieces of about this many characters, or a thousand tokens.
ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}


def read_documents(paths: Sequence[Path], count: int, by_line: bool) -> list[Document]:
    """Up to `count`, from all over the files. A document is a line, or else a piece of a text."""

    def documents() -> Iterator[Document]:
        return chain.from_iterable(_documents(path, by_line) for path in paths)

    if not (total := sum(1 for _ in documents())):
        raise DataError(f"{paths[0]} holds no text")
    chosen = set(spread_over(range(total), count))
    return [document for at, document in enumerate(documents()) if at in chosen]


def _documents(path: Path, by_line: bool) -> Iterator[Document]:
    with open_text(path) as file:
        if path.suffix.lower() == ".jsonl":
            yield from (_parsed(line, path, n) for n, line in enumerate(file, 1) if line.strip())
        elif by_line:
            yield from filter(None, map(str.strip, file))
        else:
            blocks = iter(lambda: file.read(BLOCK) + file.readline(BLOCK), "")
            yield from filter(str.strip, blocks)


def _parsed(line: str, path: Path, number: int) -> Document:
    try:
        record = json.loads(line)
        if isinstance(record, dict) and "prompt" in record and "messages" not in record:
            turns = zip(
                ("user", "assistant"), (record["prompt"], record.get("completion")), strict=True
            )
            record = [{"role": role, "content": content} for role, content in turns if content]
        elif isinstance(record, dict):
            record = record.get("messages") or record.get("conversations") or record["text"]
        return record if isinstance(record, str) else [_message(turn) for turn in record]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise DataError(
            f'line {number} of {path} is neither {{"text": "..."}} nor '
            '{"messages": [{"role": "user", "content": "..."}, ...]}'
        ) from None


def _message(turn: dict[str, Any]) -> dict[str, Any]:
    role, content = turn.get("role") or turn["from"], turn.get("content") or turn.get("value", "")
    if not isinstance(content, str):  # A list of parts.
        content = "".join(part.get("text", "") for part in content)
    return turn | {"role": ROLES.get(role.lower(), role.lower()), "content": content}


def as_text(document: Document) -> str:
    return document if isinstance(document, str) else "\n".join(m["content"] for m in document)


def tokens_of(text: str, tokenizer: Tokenizer) -> list[int]:
    return tokenizer.encode(re.sub("[\ud800-\udfff]", "\ufffd", text))  # JSON can hold such halves.


def passages(
    documents: Sequence[Document], tokenizer: Tokenizer, length: int, count: int
) -> list[list[int]]:
    """Up to `count` runs of `length` tokens. Each begins as the model's texts do. A document starts
    a new one, unless it filled up the one before."""
    start, encoded = tokenizer.start, []
    for document in documents:
        if isinstance(document, str):
            encoded.append(tokens_of(document, tokenizer))
        elif tokenizer.template is None:
            raise DataError(
                "chats take a template, and the model has none; pass the folder of its checkpoint "
                "as --tokenizer (tokenizer= in Python), or give plain text"
            )
        else:
            encoded.append(tokenizer.chat(tokenizer.template(document, False)))
    stream, step = list(chain.from_iterable(encoded)), length - len(start)
    if len(stream) < step:
        raise DataError(f"the text has {len(stream)} tokens, and one passage takes {step}")
    places, reached = list[int](), 0
    for end, own in zip(accumulate(map(len, encoded)), encoded, strict=True):
        if end - len(own) >= reached or end - reached >= step:
            places += range(max(end - len(own), reached), max(end - step, end - len(own)) + 1, step)
            reached = places[-1] + step
    runs = (
        [*islice(chain(stream[at : at + length], cycle(stream)), length)]
        for at in spread_over(places, count)
    )
    return [run if run[: len(start)] == start else start + run[:step] for run in runs]
