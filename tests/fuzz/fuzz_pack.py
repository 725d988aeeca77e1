"""Fuzzes the reading and decoding of packs. Anything but a PackError is a bug.

mkdir corpus && cp tests/data/*.pack corpus
python tests/fuzz/fuzz_pack.py corpus -max_total_time=60
"""

import contextlib
import hashlib
from pathlib import Path

import numpy as np
from driver import fuzz, instrumented

with instrumented():
    from tflite_quantizer.packs.format import PackError, read_pack
    from tflite_quantizer.packs.unpacker import model_tiles

FIRST = read_pack(np.fromfile(Path(__file__).parent.parent / "data/version1.pack", np.uint8))
BASE = np.concatenate(list(model_tiles(FIRST, np.empty(0, np.uint8))))


def decode(data):
    # With the checksum put right, mutations get as far as the records.
    sealed = data[:-32] + hashlib.sha256(data[:-32]).digest()
    with contextlib.suppress(PackError):
        pack = read_pack(np.frombuffer(sealed, np.uint8))
        if pack.base_size in (0, BASE.size):
            assert sum(map(len, model_tiles(pack, BASE))) == pack.size


if __name__ == "__main__":
    fuzz(decode)
