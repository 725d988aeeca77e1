"""Recorded calls and their file. An input much like an earlier one is stored as a patch."""

import json
import math
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np

from tflite_quantizer.data.array_files import StoredArray
from tflite_quantizer.utils.errors import DataError
from tflite_quantizer.utils.graph.codes import Array
from tflite_quantizer.utils.system.spool import Parked, Spool

FORMAT_KEY, FORMAT_VERSION = "tflq_recording_version", 1
CHUNK = 1 << 22

Sample = tuple[str, dict[str, Array]]


class Recording:
    def __init__(self) -> None:
        self.calls: list[tuple[str, dict[str, Parked]]] = []
        self._spool = Spool()

    def add(self, key: str, feeds: Mapping[str, Array]) -> None:
        parked = {name: self._spool.park(value, (key, name)) for name, value in feeds.items()}
        self.calls.append((key, parked))

    def __iter__(self) -> Iterator[Sample]:
        for key, feeds in self.calls:
            yield key, {name: value.load() for name, value in feeds.items()}

    def write(self, file: BinaryIO) -> None:
        calls = [[key, {n: _to_json(p) for n, p in feeds.items()}] for key, feeds in self.calls]
        index = np.frombuffer(json.dumps(calls, separators=(",", ":")).encode(), np.uint8)
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in {FORMAT_KEY: np.array(FORMAT_VERSION), "calls": index}.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
            with archive.open("data.npy", "w", force_zip64=True) as member:
                size = self._spool.size
                header = {"descr": "|u1", "fortran_order": False, "shape": (size,)}
                np.lib.format.write_array_header_1_0(member, header)
                for at in range(0, size, CHUNK):
                    member.write(self._spool.read(at, CHUNK))


def _to_json(value: Parked) -> list[Any]:
    base = value.base.offset if value.base else None
    return [value.dtype.str, value.shape, value.offset, value.nbytes, base]


def _from_json(fields: list[Any], spool: Spool) -> Parked:
    code, shape, offset, nbytes, base = fields
    dtype, shape = np.dtype(str(code)), tuple(map(int, shape))
    whole = math.prod(shape) * dtype.itemsize
    spans = [(offset, nbytes), (offset if base is None else base, whole)]
    if dtype.kind not in "biufcSU" or min(shape, default=0) < 0:
        raise ValueError
    if not all(0 <= start <= start + length <= spool.size for start, length in spans):
        raise ValueError
    start = None if base is None else Parked(spool, base, whole, dtype, shape)
    return Parked(spool, offset, nbytes, dtype, shape, start)


def read_recording(stored: Mapping[str, StoredArray]) -> Iterator[Sample]:
    """The samples among the arrays of a saved recording."""
    if (version := stored[FORMAT_KEY].whole().tolist()) != FORMAT_VERSION:
        raise DataError(f"the recording has format version {version}; upgrade tflite-quantizer")
    spool = Spool()
    try:
        for chunk in stored["data"].chunks(CHUNK):
            spool.park(chunk)
        for key, feeds in json.loads(stored["calls"].whole().tobytes()):
            yield str(key), {name: _from_json(f, spool).load() for name, f in feeds.items()}
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError, RecursionError):
        raise DataError("the recording is damaged; record it again") from None
