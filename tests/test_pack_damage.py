"""A bad pack is one clear error, and nothing is written."""

import hashlib
import struct
import zlib
from pathlib import Path

import pytest

from tflite_quantizer import PackError, unpack
from tflite_quantizer.packs import format as layout

GOOD = (Path(__file__).parent / "data/version1.pack").read_bytes()
BASE = bytes(range(16))


def deflated(data):
    return zlib.compress(data)[2:-4]


def record(kind=1, planes=1, size=8, base_at=2**64 - 1, step=0.0, payload=None, length=None):
    payload = deflated(bytes(8)) if payload is None else payload
    length = len(payload) if length is None else length
    return struct.pack("<BBQQfI", kind, planes, size, base_at, step, length) + payload


def sealed(records, size=8, version=1):
    """A pack with a right checksum, which declares a model of 8 zeros."""
    header = struct.pack("<8sIQQ", b"TFLQPACK", version, size, len(BASE))
    content = header + hashlib.sha256(BASE).digest() + records + hashlib.sha256(bytes(8)).digest()
    return content + hashlib.sha256(content).digest()


def refuse(packed, folder, message=None, base=BASE):
    with pytest.raises(PackError, match=message):
        unpack(packed, folder / "model", base=base)
    assert not list(folder.iterdir())


def test_the_pack_that_the_faults_start_from_is_good(tmp_path):
    unpack(sealed(record()), tmp_path / "model", base=BASE)
    assert (tmp_path / "model").read_bytes() == bytes(8)


FAULTS = [
    ("version 2", sealed(record(), version=2)),
    ("at most 64 GiB", sealed(record(), size=2**36 + 1)),
    ("expands past", sealed(record() * 2)),
    ("expands past", sealed(record(payload=deflated(bytes(10**7))))),
    ("falls short", sealed(record(), size=2**36)),
    ("cut short", sealed(record() + b"\0")),
    ("too long", sealed(record(length=999))),
    ("unknown kind", sealed(record(kind=3))),
    ("unknown kind", sealed(record(planes=3))),
    ("outside the base", sealed(record(base_at=9))),
    ("outside the base", sealed(record(0, 0, payload=b""))),
    ("impossible size", sealed(record(size=0) + record())),
    ("impossible size", sealed(record(size=2**21), size=2**21)),
    ("impossible size", sealed(record(planes=4, size=6), size=6)),
    ("impossible size", sealed(record(0, 0, base_at=0))),
    ("impossible step", sealed(record(step=1))),
    *(("impossible step", sealed(record(2, 0, step=s))) for s in (0, -1, 0.1, float("nan"))),
    ("not a DEFLATE", sealed(record(payload=b"\xff\xff"))),
    ("does not end", sealed(record(payload=deflated(bytes(7))))),
    ("does not end", sealed(record(payload=deflated(bytes(8)) + b"\0"))),
    ("declared hash", sealed(record(base_at=0))),
]


@pytest.mark.parametrize(("message", "packed"), FAULTS, ids=[message for message, _ in FAULTS])
def test_faults_behind_a_right_checksum(tmp_path, message, packed):
    refuse(packed, tmp_path, message)


def test_too_many_records(tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "MAX_PACK_RECORDS", 2)
    refuse(sealed(record() * 3, size=24), tmp_path, "2 records")


def test_cuts_and_flipped_bits(tmp_path):
    for at in [*range(130), *range(130, len(GOOD), 61), len(GOOD) - 1]:
        refuse(GOOD[:at], tmp_path)
        refuse(GOOD[:at] + bytes([GOOD[at] ^ 4]) + GOOD[at + 1 :], tmp_path)
    refuse(GOOD + b"\0", tmp_path)


@pytest.mark.parametrize(
    ("message", "base"), [("is an update", None), ("wrong base", b""), ("wrong base", BASE[::-1])]
)
def test_the_base_must_be_the_right_one(tmp_path, message, base):
    refuse(sealed(record()), tmp_path, message, base)


def test_a_failure_leaves_an_existing_output_alone(tmp_path):
    (tmp_path / "model").write_bytes(b"old")
    with pytest.raises(PackError):
        unpack(sealed(record(base_at=0)), tmp_path / "model", base=BASE, overwrite=True)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]
