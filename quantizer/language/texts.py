"""Hands text to the model of an input that takes it: a decoder, an encoder, or one for strings."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tflite_quantizer.data.calls import Call, Size, with_held_out
from tflite_quantizer.data.reading import Reading
from tflite_quantizer.language import documents
from tflite_quantizer.language.decoder import PASSAGE, Decoder, find_decoder, length_of
from tflite_quantizer.language.passages import BEYOND, Stepping, passage_calls
from tflite_quantizer.language.tokenizer import Tokenizer, find_tokenizer
from tflite_quantizer.ops.lookups import MAX_TYPES, table_sizes
from tflite_quantizer.source import Input, ModelSection
from tflite_quantizer.utils.errors import DataError
from tflite_quantizer.utils.graph.codes import Array, from_real
from tflite_quantizer.utils.graph.ir import Model, Signature, Tensor
from tflite_quantizer.utils.system.spool import Spool
from tflite_quantizer.utils.text import quoted

# Unless the user asks for a number of samples. Time grows with them.
TOKENS, MAX_PASSAGES, LINES = 6144, 256, 256
# Weights that are fitted to one kind of text go wrong on others, so it gets up to a third as much
# again of code, chat, sums and other languages.
VARIED, VARIED_SHARE = Path(__file__).with_name("varied.txt"), 1 / 3
TO_CALIBRATE = Stepping(32, 256, has_shortcuts=True)


@dataclass(frozen=True)
class Text:
    section: ModelSection
    calls: list[Call]
    passages: Sequence[Sequence[int]] = ()  # If the calls' labels are their next tokens.
    decoder: Decoder | None = None


def read_text(
    given: Input,
    paths: Sequence[Path],
    reading: Reading,
    plan: Stepping = TO_CALIBRATE,
    is_varied: bool = False,
) -> Text:
    """If it `is_varied`, some passages of other kinds come first."""
    for section in sorted(given.sections, key=lambda section: -section.source.size):
        model = section.source.model
        if decoder := find_decoder(model, given):
            if decoder.prefill is None:
                raise DataError("text takes a prefill signature; without one, use a `Recorder`")
            length, tokenizer = length_of(decoder.prefill), _tokenizer(given, reading)
            passages = _passages(paths, tokenizer, length, reading, is_varied)
            _check_ids(passages, decoder.vocabulary)
            return Text(section, passage_calls(decoder, passages, plan), passages, decoder)
        if any(map(length_of, model.entry_points())) and len(model.signatures) > 1:
            raise DataError("text cannot fill all inputs of this decoder; use a `Recorder`")
        for entry in model.entry_points():
            if [tensor.type for _, tensor in entry.inputs] == ["STRING"]:
                lines, shape = _lines(paths, reading), entry.inputs[0][1].shape
                feeds = ({entry.inputs[0][0]: np.full(shape, line.encode())} for line in lines)
                return Text(section, _calls(entry, ((own, None) for own in feeds)))
            if ids := _ids(model, entry):
                return _for_sequences(
                    section, entry, *ids, paths, _tokenizer(given, reading), reading, is_varied
                )
    raise DataError(
        f"{paths[0]} is text, and the model takes no tokens; save a table of numbers as .csv"
    )


def _tokenizer(given: Input, reading: Reading) -> Tokenizer:
    if tokenizer := find_tokenizer(given, reading.tokenizer):
        return tokenizer
    raise DataError(
        "the model comes without a tokenizer; pass its tokenizer.json, its SentencePiece model or "
        "the folder of its checkpoint as --tokenizer (tokenizer= in Python)"
    )


def _passages(
    paths: Sequence[Path],
    tokenizer: Tokenizer,
    length: int,
    reading: Reading,
    is_varied: bool,
    batch: int = 1,
) -> list[list[int]]:
    count = batch * (reading.samples or min(-(-TOKENS // length), MAX_PASSAGES))
    # Chats may be short, so several are read for each passage.
    some = documents.read_documents(paths, count * (1 + length // 32), by_line=False)
    own, others = documents.passages(some, tokenizer, length + BEYOND, count), []
    with suppress(DataError):  # It is too short for a long prefill.
        if count := int(len(own) * VARIED_SHARE * is_varied):
            others = documents.passages(
                [VARIED.read_text("utf-8")], tokenizer, length + BEYOND, count
            )
    return others + own


def _lines(paths: Sequence[Path], reading: Reading, batch: int = 1) -> list[str]:
    some = documents.read_documents(paths, batch * (reading.samples or LINES), by_line=True)
    return list(map(documents.as_text, some))


def _check_ids(rows: Sequence[Sequence[int]], vocabulary: int) -> None:
    if (largest := max(max(row, default=0) for row in rows)) >= vocabulary:
        raise DataError(
            f"the tokenizer gives the id {largest:,}, and the model knows {vocabulary:,} tokens; "
            "pass the model's own as --tokenizer (tokenizer= in Python)"
        )


def _ids(model: Model, entry: Signature) -> tuple[Tensor, int] | None:
    """The input that indexes the largest table, and the length of that."""
    graph = model.subgraphs[entry.subgraph]
    sizes = {t: min(table_sizes(t, graph), default=0) for _, t in entry.inputs if "INT" in t.type}
    ids = max(sizes, key=sizes.__getitem__, default=None)
    return (ids, sizes[ids]) if ids and ids.shape and sizes[ids] > MAX_TYPES else None


def _for_sequences(
    section: ModelSection,
    entry: Signature,
    ids: Tensor,
    vocabulary: int,
    paths: Sequence[Path],
    tokenizer: Tokenizer,
    reading: Reading,
    is_varied: bool,
) -> Text:
    """A model that predicts tokens gets passages, and any other gets a line for each sample."""
    length = PASSAGE if (ids.shape[-1], ids.signature[-1]) == (1, -1) else ids.shape[-1]
    shape, batch = (*ids.shape[:-1], length), math.prod(ids.shape[:-1])
    logits = (t.shape for _, t in entry.outputs if t.shape[-1:] >= (vocabulary,))
    if predicts := not tokenizer.end and any(own[:-1] == ids.shape for own in logits):
        rows = _passages(paths, tokenizer, length, reading, is_varied, batch)
    else:
        room = length - len(tokenizer.start) - len(tokenizer.end)
        lines = (documents.tokens_of(line, tokenizer) for line in _lines(paths, reading, batch))
        rows = [tokenizer.start + line[:room] + tokenizer.end for line in lines]
    _check_ids(rows, vocabulary)
    if odd := [name for name, tensor in entry.inputs if tensor.shape != ids.shape]:
        raise DataError(f"text gives no values for the input {quoted(odd[0])}; use a .npz file")

    def sample(first: int) -> tuple[dict[str, Array], Array | None]:
        some = [rows[at % len(rows)] for at in range(first, first + batch)]
        padded = np.array(
            [[*row, *[tokenizer.padding] * (length + 1)][: length + 1] for row in some]
        )
        is_used = np.arange(length) < np.array([[len(row)] for row in some])
        by_word = {"mask": is_used, "pos": np.indices(is_used.shape)[1]}

        def value(name: str, tensor: Tensor) -> Array:
            words = (own for word, own in by_word.items() if word in name.lower())
            return padded[:, :-1] if tensor is ids else next(words, np.zeros(shape))

        feeds = {n: from_real(value(n, t).reshape(shape), t) for n, t in entry.inputs}
        return feeds, padded[:, 1:].ravel() if predicts else None

    return Text(section, _calls(entry, map(sample, range(0, len(rows), batch))), rows * predicts)


def _calls(
    entry: Signature, samples: Iterator[tuple[Mapping[str, Array], Array | None]]
) -> list[Call]:
    spool, calls = Spool(), []
    for feeds, labels in samples:
        values = [feeds[name] for name, _ in entry.inputs]
        label = None if labels is None else spool.park(labels)
        calls.append(
            Call(entry, tuple(map(spool.park, values)), label, tuple(map(Size.of, values)))
        )
    return with_held_out(calls)
