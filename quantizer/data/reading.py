"""The options that say how files become samples."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np

from tflite_quantizer.utils.errors import (
    DataError,
    RecipeError,
    expect,
    expect_count,
    shown,
    unknown,
)
from tflite_quantizer.utils.graph.codes import Array
from tflite_quantizer.utils.system.files import StrPath

# The mean and the deviation, of pixels from 0 to 255.
NORMALIZATIONS = {
    "imagenet": ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
    "0..1": (0, 255),
    "-1..1": (127.5, 127.5),
    "0..255": (0, 1),
}
NORMALIZE = f"--normalize {'|'.join(NORMALIZATIONS)}, or MEAN/DEVIATION (normalize= in Python)"
RESIZES = ("stretch", "crop", "letterbox")

Ties = Iterable[Sequence[str]]


class ReadingOptions(TypedDict, total=False):
    """The keywords of every function that takes samples. docs/data.md explains them."""

    normalize: str | tuple[Any, Any] | None
    resize: str | None
    bgr: bool
    sample_rate: int | None
    labels: str | int | None
    tokenizer: StrPath | None


@dataclass(frozen=True)
class Reading:
    samples: int | None = None
    tie: tuple[tuple[str, ...], ...] = ()
    normalize: tuple[Array, Array] | None = None
    resize: str = RESIZES[0]
    bgr: bool = False
    sample_rate: int | None = None
    labels: str | None = None
    tokenizer: StrPath | None = None

    @classmethod
    def of(cls, samples: int | None, tie: Ties, options: ReadingOptions) -> "Reading":
        if strangers := options.keys() - ReadingOptions.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {min(strangers)!r}")
        given: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
        expect_count("samples", samples, DataError)
        expect_count("sample_rate", given.get("sample_rate"), DataError)
        if given.get("resize", cls.resize) not in RESIZES:
            raise DataError(unknown("way to resize", given["resize"], RESIZES))
        for key, convert in (("normalize", _normalization), ("labels", str)):
            given |= {key: convert(given[key])} if key in given else {}
        return cls(samples, _ties(tie), **given)


def _normalization(given: Any) -> tuple[Array, Array]:
    try:
        if isinstance(given, str):
            given = NORMALIZATIONS.get(given.strip().lower()) or np.split(
                np.array(re.split("[,/ ]+", given.strip()), float), 2
            )
        mean, deviation = (np.array(side, np.float32).reshape(-1) for side in given)
        if not (np.isfinite([*mean, *deviation]).all() and mean.size and deviation.min() > 0):
            raise ValueError
    except (TypeError, ValueError):
        raise DataError(f"{shown(given)} is no normalization; pass {NORMALIZE}") from None
    # No model divides whole pixel values by less than 1. PyTorch states both for pixels up to 1.
    unit = 255 if deviation.max() < 1 else 1
    return mean * unit, deviation * unit


def _ties(tie: Ties) -> tuple[tuple[str, ...], ...]:
    expect("tie", tie, Iterable, "a list of lists", RecipeError)
    groups = list(tie)
    if any(isinstance(group, str) or not isinstance(group, Iterable) for group in groups):
        raise RecipeError('tie takes a list of lists, such as [["prefill/k_out", "decode/k_in"]]')
    return tuple(map(tuple, groups))
