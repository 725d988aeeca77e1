"""The files that some paths stand for, what kind each is, and which of them to take."""

import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO, TypeVar

from tflite_quantizer.utils.errors import DataError
from tflite_quantizer.utils.grouping import group_by
from tflite_quantizer.utils.system.files import SAMPLE_KINDS, files_under, sample_kind

T = TypeVar("T")

_GOLDEN = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class SampleFile:
    path: Path
    kind: str
    label: str = ""  # The subfolder that it lies in.


def sample_files(path: Path) -> list[SampleFile]:
    """A folder stands for its files of one kind, so that notes beside the photos do no harm.

    They come in natural order, since stateful models take samples in sequence: 2 comes before 10.
    """
    if not path.is_dir():
        return [SampleFile(path, sample_kind(path) or "arrays")]
    by_kind = group_by(files_under(path), sample_kind)
    if not (kinds := [kind for kind in SAMPLE_KINDS if kind in by_kind]):
        raise DataError(
            f"the folder {path} holds no .npy or .npz file, photo, sound, CSV table or text"
        )
    kind = max(kinds, key=lambda own: (own == "arrays", own != "text", len(by_kind[own])))
    files = sorted(
        by_kind[kind],
        key=lambda f: [re.sub(r"[0-9]+", lambda n: n[0].zfill(20), p) for p in f.parts],
    )
    return [SampleFile(f, kind, "".join(f.relative_to(path).parts[:-1][:1])) for f in files]


def spread_over(items: Sequence[T], count: int) -> list[T]:
    """Up to `count` items, one from each equal stretch of them. Its place in the stretch varies, so
    that data which repeats with a period is not sampled at one phase."""
    count = min(count, len(items))
    ends = [len(items) * at // count for at in range(count + 1)] if count > 0 else []
    stretches = enumerate(itertools.pairwise(ends), 1)
    return [
        items[start + int((end - start) * (at * _GOLDEN % 1))] for at, (start, end) in stretches
    ]


def spread_over_labels(files: Sequence[SampleFile], count: int) -> list[SampleFile]:
    """Up to `count` files, as many from each subfolder as from any other that has enough."""
    groups = list(group_by(files, lambda file: file.label).values())
    groups, chosen = sorted(spread_over(groups, count), key=len), set[SampleFile]()
    for done, own in enumerate(groups):
        chosen.update(spread_over(own, (count - len(chosen)) // (len(groups) - done)))
    return [file for file in files if file in chosen]


def open_text(path: Path) -> TextIO:
    """As UTF-8, or as its byte order mark says. Other bytes become U+FFFD."""
    try:
        with path.open("rb") as file:
            return path.open(encoding=json.detect_encoding(file.read(4)), errors="replace")
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None
