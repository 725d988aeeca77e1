"""Paths, JSON input, and output that appears whole or not at all."""

import errno
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from tflite_quantizer.utils import limits
from tflite_quantizer.utils.errors import OutputExistsError, QuantizerError, expect

StrPath = str | os.PathLike[str]

# What samples come as, with the suffixes of the files.
SAMPLE_KINDS = {
    "arrays": ".npy .npz",
    "photos": ".jpg .jpeg .jfif .png .webp .bmp .gif .tif .tiff .ppm .pgm .avif",
    "sounds": ".wav .flac .ogg .mp3 .aiff",
    "tables": ".csv .tsv",
    "text": ".txt .jsonl .md",
}
_KINDS = {suffix: kind for kind, own in SAMPLE_KINDS.items() for suffix in own.split()}


def sample_kind(path: Path) -> str | None:
    return _KINDS.get(path.suffix.lower())


def as_path(path: StrPath, name: str, error: type[QuantizerError] = QuantizerError) -> Path:
    expect(name, path, str | os.PathLike, "a path", error)
    if "\0" in str(path):
        raise error(f"{name} must be a path, and holds a null character")
    return Path(path)


def files_under(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Through all subfolders, linked ones too, but without hidden files and folders."""
    for path in folder.iterdir() if folder.resolve() not in above else ():
        if not path.name.startswith("."):
            yield from files_under(path, (*above, folder.resolve())) if path.is_dir() else [path]


def _files(inputs: Iterable[StrPath]) -> Iterator[Path]:
    """A folder among the inputs stands for its samples."""
    for source in map(Path, inputs):
        yield from filter(sample_kind, files_under(source)) if source.is_dir() else [source]


def check_output(path: StrPath, overwrite: bool, inputs: Iterable[StrPath] = ()) -> None:
    """Raise unless `path` may be written. An input is never replaced, even on request."""
    path = as_path(path, "the output")
    final = Path(os.path.realpath(path))  # "missing/../x" does not exist, and still leads to x.
    if not path.exists() and final.exists():
        path = final
    folder = next(filter(Path.exists, final.parents), final)
    code = errno.EACCES if folder.is_dir() else errno.ENOTDIR
    is_writable = folder.is_dir() and os.access(folder, os.W_OK)
    if (path.is_file() or not path.exists()) and not is_writable:
        raise OSError(code, os.strerror(code), str(path))
    if not path.exists():
        return
    if any(source.exists() and path.samefile(source) for source in _files(inputs)):
        raise OutputExistsError(f"{path} is an input of this run; choose another output path")
    if not path.is_file():
        raise OutputExistsError(f"{path} is a folder or a device; name a file to write")
    if not overwrite:
        raise OutputExistsError(
            f"{path} already exists; replace it with --overwrite (overwrite=True in Python)"
        )


@contextmanager
def atomic_output(
    path: StrPath, overwrite: bool, inputs: Iterable[StrPath] = ()
) -> Iterator[BinaryIO]:
    """A file that takes the name `path` only once the block has ended without an error."""
    check_output(path, overwrite, inputs)
    final = Path(os.path.realpath(path))
    final.parent.mkdir(parents=True, exist_ok=True)
    unfinished = final.with_name(f".{final.name[:50]}.{os.urandom(4).hex()}.{os.getpid()}.part")
    try:
        with unfinished.open("x+b") as file:
            yield file
        check_output(path, overwrite)  # Writing can take long enough for another file to appear.
        unfinished.replace(final)
    except OSError as error:
        if error.errno and error.filename in (None, str(unfinished)):
            error.filename = str(path)
        raise
    finally:
        with suppress(OSError):
            unfinished.unlink()


@contextmanager
def atomic_texts(texts: Mapping[Path, str], overwrite: bool) -> Iterator[None]:
    """No file takes its name before all are written and the block has ended."""
    with ExitStack() as stack:
        for path, text in texts.items():
            file = stack.enter_context(atomic_output(path, overwrite))
            file.write(text.encode(errors="backslashreplace"))
            file.flush()
        yield


def read_json(
    path: Path, error_type: type[QuantizerError], limit: int = limits.MAX_RANGES_BYTES
) -> Any:
    try:
        with path.open("rb") as file:  # A pipe does not tell its size.
            content = b"".join(islice(iter(partial(file.read, 1 << 16), b""), (limit >> 16) + 1))
        if len(content) > limit:
            raise ValueError(limits.over("it", limit, "bytes"))
        return json.loads(content, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        cause = _syntax_problem(error)
    except RecursionError:
        cause = "it is nested too deeply"
    except UnicodeError:
        cause = "it is not Unicode text; save it as UTF-8"
    except (ValueError, OSError) as error:
        cause = getattr(error, "strerror", str(error))
    raise error_type(f"cannot read {path} as JSON: {cause}")


def _syntax_problem(error: json.JSONDecodeError) -> str:
    if not error.doc.strip():
        return "it is empty"
    found = error.doc[error.pos : error.pos + 40].partition("\n")[0].strip()
    place = f"{error.msg} at line {error.lineno}, column {error.colno}"
    if not found:
        return f"{place}; it is cut short"
    return f"{place}, found {found!r}; JSON has no comments, single quotes or trailing commas"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields and fields[key] != value:
            raise ValueError(f"the key {key!r} appears twice in one object")
        fields[key] = value
    return fields
