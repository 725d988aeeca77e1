"""Hands the columns of a table to a model's inputs."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from tflite_quantizer.data.binding import name_labels
from tflite_quantizer.data.classes import class_numbers
from tflite_quantizer.data.spreadsheets import Sheet
from tflite_quantizer.utils.errors import DataError, unknown
from tflite_quantizer.utils.graph.codes import Array
from tflite_quantizer.utils.graph.ir import Model, Signature, Tensor
from tflite_quantizer.utils.text import count, quoted

LABEL_COLUMNS = ("labels", "label")
LIKELY_LABELS = ("y", "target", "class")


def read(
    sheet: Sheet,
    inputs: Sequence[tuple[str, Tensor]],
    model: Model,
    entry: Signature,
    labels: str | None,
) -> Iterator[tuple[dict[str, Array], Array | None]]:
    """Each sample with its label. A series is several rows, and has the label of the last."""
    names = list(sheet.names.values())
    places = {name.casefold(): at for at, name in enumerate(names)}
    if labels is not None and labels.casefold() not in places:
        raise DataError(unknown("column", labels, names))
    label = next(
        (places[n] for n in (labels and labels.casefold(), *LABEL_COLUMNS) if n in places), None
    )
    free = [at for at in range(len(names)) if at != label]
    if label is not None and len(free) != inputs[0][1].size:  # Then other words are only remarks.
        free = list(filter(sheet.holds_numbers, free))
    columns = _columns(names, free, inputs)
    if label is not None and not any(cells[label] for _, cells in sheet.rows()):
        label = None
    length = inputs[0][1].size // len(columns[0])
    classes = {} if label is None else _classes(sheet, label, model, entry)
    rows = sheet.rows()
    if len(some := list(islice(rows, length))) < length:
        raise DataError(f"it has {count(len(some), 'row')}, and one sample takes {length}")
    while len(some) == length:
        feeds = {
            name: np.reshape(
                [sheet.number(cells[at], line, names[at]) for line, cells in some for at in own],
                tensor.shape,
            )
            for (name, tensor), own in zip(inputs, columns, strict=True)
        }
        answers = None
        if label is not None:
            each = inputs[0][1].shape[:-1] == (length,)  # A batch has a label for each row.
            answers = np.array(
                [
                    classes[cells[label]]
                    if classes
                    else sheet.number(cells[label], line, names[label])
                    for line, cells in (some if each else some[-1:])
                ]
            )
        yield feeds, answers
        some = list(islice(rows, length))


def _columns(
    names: Sequence[str], free: Sequence[int], inputs: Sequence[tuple[str, Tensor]]
) -> list[Sequence[int]]:
    """For each input: the column of its name, or for a lone input all of them."""
    places = {names[at].casefold(): at for at in free}
    if all(name.casefold() in places and tensor.size == 1 for name, tensor in inputs):
        return [[places[name.casefold()]] for name, _ in inputs]
    if len(inputs) > 1:
        listed = ", ".join(quoted(name) for name, _ in inputs)
        raise DataError(f"each of the inputs {listed} needs one column of its name")
    ((name, tensor),) = inputs
    widths = [math.prod(tensor.shape[axis:]) for axis in range(len(tensor.shape) + 1)]
    if len(free) in widths:
        return [free]
    remedy = ""
    if any(0 < len(free) - width <= 3 for width in widths[:-1] or widths):
        likely = next((names[places[n]] for n in LIKELY_LABELS if n in places), names[free[-1]])
        remedy = f"; {name_labels(likely)}, and remove any other column that is no input"
    raise DataError(
        f"it has {count(len(free), 'column')} of values, and the input {quoted(name)} takes shape "
        f"{list(tensor.shape)}{remedy}"
    )


def _classes(sheet: Sheet, column: int, model: Model, entry: Signature) -> dict[str, int]:
    """Empty if the labels are numbers."""
    if sheet.holds_numbers(column):
        return {}
    names = {cells[column] for _, cells in sheet.rows()}
    if numbers := class_numbers(names, model, entry):
        return numbers
    raise DataError(
        f"its {len(names)} labels, such as {quoted(min(names))}, are not the model's classes; "
        "give the numbers of the classes"
    )
