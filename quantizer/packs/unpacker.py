"""`unpack`: records to a model's bytes, a tile at a time."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from tflite_quantizer.packs import format as layout
from tflite_quantizer.packs.format import COPY, TILE_BYTES, Pack, PackError, Record
from tflite_quantizer.packs.report import UnpackReport
from tflite_quantizer.packs.tiles import decode
from tflite_quantizer.source import ModelLike, open_bytes
from tflite_quantizer.utils.system.files import StrPath, atomic_output
from tflite_quantizer.utils.system.mapping import Bytes, release, sha256
from tflite_quantizer.utils.system.progress import Progress
from tflite_quantizer.utils.system.threads import in_order, thread_limit


def unpack(
    packed: ModelLike,
    output: StrPath,
    *,
    base: ModelLike | None = None,
    overwrite: bool = False,
    threads: int | None = None,
) -> UnpackReport:
    """Write the model in a pack. An update needs the `base` that it was packed against."""
    path, data = open_bytes(packed)
    base_path, old = open_bytes(b"" if base is None else base)
    pack = layout.read_pack(data)
    if pack.base_size:
        _check_base(pack, None if base is None else old)
    inputs = [p for p in (path, base_path) if p]
    with thread_limit(threads), atomic_output(output, overwrite, inputs) as file:
        for tile in model_tiles(pack, old):
            file.write(tile.data)
    return UnpackReport(data.size, pack.size, pack.model_hash.hex())


def model_tiles(pack: Pack, base: Bytes) -> Iterator[Bytes]:
    """The model from start to end. Raises after the last tile if its hash is wrong."""
    digest = hashlib.sha256()
    with Progress("Unpacking", pack.size) as progress:
        for tile in in_order(partial(_decode, base), _tile_records(pack)):
            digest.update(tile.data)
            yield tile
            release(tile)
            progress.advance(len(tile))
    if digest.digest() != pack.model_hash:
        raise layout.damaged("the unpacked model does not have the declared hash")


def _check_base(pack: Pack, base: Bytes | None) -> None:
    wanted = f"the model of {pack.base_size:,} bytes with SHA-256 {pack.base_hash.hex()}"
    if base is None:
        raise PackError(f"the pack is an update; pass {wanted} as --base (base= in Python)")
    if base.size != pack.base_size or sha256(base) != pack.base_hash:
        raise PackError(
            f"wrong base: the pack updates {wanted}. Pass that file, or pack again against the "
            "one that the device holds; an unpacked float model differs from its source"
        )


def _tile_records(pack: Pack) -> Iterator[Record]:
    for record in pack.records():
        if record.kind != COPY:
            yield record
            continue
        for at in range(0, record.size, TILE_BYTES):
            size = min(record.size - at, TILE_BYTES)
            yield replace(record, size=size, base_at=record.base_at + at)


def _decode(base: Bytes, record: Record) -> Bytes:
    if record.base_at == layout.NO_BASE:
        return decode(record, None)
    old = base[record.base_at : record.base_at + record.size]
    if record.kind == COPY:
        return old
    tile = decode(record, old)
    release(old)
    return tile
