"""Photos, as an input takes them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tflite_quantizer.data.listing import SampleFile
from tflite_quantizer.data.reading import NORMALIZE, Reading
from tflite_quantizer.utils.errors import DataError
from tflite_quantizer.utils.graph.codes import Array, is_real
from tflite_quantizer.utils.graph.ir import Model, Tensor
from tflite_quantizer.utils.modelfile.metadata import normalizations
from tflite_quantizer.utils.system.extras import optional
from tflite_quantizer.utils.system.threads import in_order
from tflite_quantizer.utils.text import quoted

MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # By the number of channels.
# Where the model leaves the size open, photos shrink to this, in steps that strides divide.
OPEN_SIDE, OPEN_STEP = 512, 32


@dataclass(frozen=True)
class Layout:
    size: tuple[int, int] | None  # The width and the height, unless they are open.
    depth: int
    has_planes: bool  # The channels come first.


def _layout(tensor: Tensor) -> Layout | None:
    pairs = zip(tensor.shape, tensor.signature, strict=False)
    shape = [-1 if (stored, given) == (1, -1) else stored for stored, given in pairs]
    if len(shape) < 3 or not (is_real(tensor) or tensor.type == "UINT8"):
        return None
    a, b, c = shape[-3:]
    a = abs(a) if len(shape) == 3 else a  # An open batch of grey pictures.
    for height, width, depth, has_planes in ((a, b, c, False), (b, c, a, True)):
        if depth in MODES and all(side == -1 or side > 1 for side in (height, width)):
            size = None if -1 in (height, width) else (width, height)
            return Layout(size, depth, has_planes)
    return None


def takes(tensor: Tensor) -> bool:
    return _layout(tensor) is not None


def batch(tensor: Tensor) -> int:
    """The files that make one sample."""
    return math.prod(tensor.shape[:-3])


def read(
    files: Sequence[SampleFile], name: str, tensor: Tensor, model: Model, reading: Reading
) -> Iterator[tuple[Sequence[SampleFile], Array]]:
    """A stack of one sample at a time, with its files. The first ones fill up the last batch."""
    layout = _layout(tensor)
    assert layout is not None
    mean, deviation = _normalization(name, tensor, layout.depth, model, reading)
    count = batch(tensor)
    files = [files[at % len(files)] for at in range(len(files) + -len(files) % count)]
    pictures = in_order(partial(_pixels, layout, reading.resize), (file.path for file in files))
    for at in range(0, len(files), count):
        values = (np.stack([next(pictures) for _ in range(count)]) - mean) / deviation
        if reading.bgr and layout.depth > 1:
            values = values[..., [2, 1, 0, 3][: layout.depth]]
        values = np.moveaxis(values, -1, 1) if layout.has_planes else values
        yield files[at : at + count], values.reshape(1, *tensor.shape[:-3], *values.shape[1:])


def _normalization(
    name: str, tensor: Tensor, depth: int, model: Model, reading: Reading
) -> tuple[Array, Array]:
    """For red, green and blue, in that order."""
    if not reading.normalize and tensor.type == "UINT8" and not is_real(tensor):
        return np.zeros(1, np.float32), np.ones(1, np.float32)
    if not (found := reading.normalize or normalizations(model).get(tensor)):
        raise DataError(
            f"the model does not say how pixels are scaled for {quoted(name)}; pass {NORMALIZE}"
        )
    if any(len(side) not in (1, depth) for side in found):
        raise DataError(
            f"the normalization is for {max(map(len, found))} channels, and {quoted(name)} has "
            f"{depth}; pass {NORMALIZE}"
        )
    return found


def _pixels(layout: Layout, resize: str, path: Path) -> Array:
    """[height, width, channels], from 0 to 255."""
    images, tools = (optional(f"PIL.{name}", "images") for name in ("Image", "ImageOps"))
    try:
        with images.open(path) as stored:
            # A JPEG decodes several times faster at a fraction of its size.
            stored.draft(None, (2 * max(layout.size or (OPEN_SIDE,)),) * 2)
            image = _in_mode(images, tools.exif_transpose(stored), MODES[layout.depth])
    except (OSError, ValueError, SyntaxError, images.DecompressionBombError) as error:
        is_unknown = isinstance(error, images.UnidentifiedImageError)
        cause = "it is damaged, or no image" if is_unknown else getattr(error, "strerror", None)
        raise DataError(f"cannot read {path}: {cause or error}") from None
    share = min(OPEN_SIDE / max(image.size), 1) / OPEN_STEP
    size = layout.size or tuple(max(round(side * share), 1) * OPEN_STEP for side in image.size)
    fit = {"stretch": images.Image.resize, "crop": tools.fit, "letterbox": tools.pad}[resize]
    return np.atleast_3d(np.asarray(fit(image, size, images.Resampling.BILINEAR), np.float32))


def _in_mode(images: Any, image: Any, mode: str) -> Any:
    if image.mode.startswith("I"):  # Pillow would clip 16 bits of grey, and not scale them.
        image = images.fromarray(np.rint(np.asarray(image) / 257).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data and mode != "RGBA":
        white = images.new("RGBA", image.size, "white")
        image = images.alpha_composite(white, image.convert("RGBA"))
    return image.convert(mode)
