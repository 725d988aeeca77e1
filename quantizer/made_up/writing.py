"""Lets a language model that has no cache write text.

Each of its runs takes a whole sequence and gives one token, so writing the plain way would take
hours. Here its causal mask is cut into short windows. Each holds the last few tokens of another
text, and one run adds a token to all of them. For fitting weights, SmolLM2's text in pieces of
four tokens was as good as the whole.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tflite_quantizer.data.calls import Call
from tflite_quantizer.execution.outputs import as_shipped
from tflite_quantizer.made_up.signals import Random, words
from tflite_quantizer.utils.graph.codes import Array
from tflite_quantizer.utils.graph.edit import GraphEditor
from tflite_quantizer.utils.graph.ir import Model, Tensor
from tflite_quantizer.utils.modelfile.schema import numpy_type
from tflite_quantizer.utils.system.progress import Progress

WINDOW = 4  # The tokens that the next one depends on. The time grows with it.
ROUNDS = 16  # The length of each text. A large model is loaded anew for each round.


def drawn(rng: Random, logits: Array) -> int:
    """A token by one row of logits."""
    ends = np.cumsum(np.nan_to_num(np.exp(logits - logits.max())), dtype=np.float64)
    return min(int(np.searchsorted(ends, rng.random() * ends[-1])), len(ends) - 1)


def windowed(model: Model, length: int) -> Model | None:
    """The model with windows in its causal masks, or None if it has no such constant.

    All positions still see the first, on which attention rests when it has nothing to look at.
    """
    editor, at = GraphEditor(model), np.arange(length)
    is_seen, window = at <= at[:, None], (at - 1) // WINDOW
    is_kept = is_seen & ((window == window[:, None]) | (at == 0))
    for tensor in model.tensors():
        is_square = tensor.shape[-2:] == (length, length) and tensor.size == length**2
        if is_square and isinstance(tensor.data, np.ndarray) and "sparsity" not in tensor.extra:
            mask = np.ndarray((length, length), numpy_type(tensor.type), tensor.data)
            seen, hidden = mask[0, :2]
            if seen != hidden and (mask == np.where(is_seen, seen, hidden)).all():
                cut = np.asarray(np.where(is_kept, seen, hidden), mask.dtype)
                editor.swapped[tensor] = replace(tensor, data=cut)
    return editor.finish(lambda op: False) if editor.swapped else None


def write(
    model: Model,
    ids: Tensor,
    vocabulary: int,
    logits: int,
    call_for: Callable[[Array], Call],
    count: int,
    rng: Random,
) -> Array:
    """`count` values for the input `ids` of a windowed model. `logits` numbers its output."""
    batch, length = ids.size // ids.shape[-1], ids.shape[-1]
    windows = (length - 1) // WINDOW
    calls = -(-count * length // (windows * ROUNDS))
    texts = np.zeros((calls, batch, windows, ROUNDS + WINDOW), np.int64)
    texts[..., 0] = words(rng, texts.shape[:-1], vocabulary)
    sequences = words(rng, (calls, batch, length), vocabulary)
    with Progress("Writing text", ROUNDS, share=0.3) as progress:
        for end in range(1, ROUNDS + 1):
            start = max(end - WINDOW, 0)
            recent = texts[..., start : start + WINDOW].reshape(calls, batch, -1)
            sequences[..., 1 : 1 + windows * WINDOW] = recent
            last = end - start + WINDOW * np.arange(windows)
            for number, index, values in as_shipped(model, list(map(call_for, sequences))):
                if index == logits:
                    rows = values.reshape(batch, length, -1)[:, last, :vocabulary]
                    texts[number, ..., end] = [[drawn(rng, row) for row in own] for own in rows]
            progress.advance()
    return texts[..., 1 : ROUNDS + 1].ravel()[: count * ids.size].reshape(count, *ids.shape)
