"""Sound files, cut into the windows that an input takes."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from tflite_quantizer.data.listing import SampleFile
from tflite_quantizer.data.reading import Reading
from tflite_quantizer.utils.errors import DataError, QuantizerWarning
from tflite_quantizer.utils.graph.codes import Array, is_real
from tflite_quantizer.utils.graph.ir import Model, Tensor
from tflite_quantizer.utils.modelfile.metadata import sample_rates
from tflite_quantizer.utils.system.extras import optional

MIN_WINDOW = 16  # A shorter axis holds channels.
USUAL_RATE = 16_000
MAX_SECONDS, OPEN_SECONDS = 600, 10  # Of one file, and of one window whose length is open.
GIVE_RATE = "pass its rate as --sample-rate (sample_rate= in Python)"


def _time_axis(tensor: Tensor) -> int | None:
    """The one long or open axis. Beside it there may be one of two channels."""
    shape = tensor.signature
    long = [axis for axis, n in enumerate(shape) if n >= MIN_WINDOW]
    long += [axis for axis, n in enumerate(shape) if n < 0 and (axis or len(shape) == 1)]
    if len(long) != 1 or not (is_real(tensor) or tensor.type == "INT16"):
        return None
    return long[0] if tensor.size in (tensor.shape[long[0]] * n for n in (1, 2)) else None


def takes(tensor: Tensor) -> bool:
    return _time_axis(tensor) is not None


def batch(tensor: Tensor) -> int:
    return 1


def read(
    files: Sequence[SampleFile], name: str, tensor: Tensor, model: Model, reading: Reading
) -> Iterator[tuple[Sequence[SampleFile], Array]]:
    """For each file, all its windows in order. Silence fills up the last."""
    axis = _time_axis(tensor)
    assert axis is not None
    rate = reading.sample_rate or sample_rates(model).get(tensor) or _common_rate(files)
    channels, stored = tensor.size // tensor.shape[axis], tensor.shape[axis]
    for file in files:
        sound = _sound(file.path, rate, channels)
        length = stored if stored >= MIN_WINDOW else min(len(sound), OPEN_SECONDS * rate)
        count = max(round(len(sound) / length), 1)
        sound = np.pad(sound, ((0, length), (0, 0)))[: count * length]
        windows = sound.reshape(count, length, channels)
        if math.prod(tensor.shape[:axis]) > 1:  # The channels come first.
            windows = windows.swapaxes(1, 2)
        if not is_real(tensor):
            windows = np.rint(windows * 32768).clip(-32768, 32767)
        yield (
            [file],
            windows.reshape(count, *tensor.shape[:axis], length, *tensor.shape[axis + 1 :]),
        )


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    soundfile = optional("soundfile", "audio")
    try:
        with path.open("rb") as file, soundfile.SoundFile(file) as sound:
            yield sound
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None
    except soundfile.SoundFileError:
        raise DataError(f"cannot read {path}: it is damaged, or no sound file") from None


def _common_rate(files: Sequence[SampleFile]) -> int:
    rates: dict[int, Path] = {}
    for file in files:
        with _opened(file.path) as sound:
            rates.setdefault(sound.samplerate, file.path)
    (rate, first), *others = rates.items()
    if others:
        raise DataError(
            f"{first} has {rate:,} Hz and {others[0][1]} {others[0][0]:,}, and the model does not "
            f"say what it takes; {GIVE_RATE}"
        )
    if rate != USUAL_RATE:
        message = (
            f"the sounds are taken at their {rate:,} Hz; if the model has another, {GIVE_RATE}"
        )
        warnings.warn(message, QuantizerWarning, stacklevel=1)
    return rate


def _sound(path: Path, rate: int, channels: int) -> Array:
    """[frames, channels], from -1 to 1."""
    with _opened(path) as sound:
        own_rate = sound.samplerate
        values: Array = sound.read(MAX_SECONDS * own_rate, "float32", always_2d=True)
    if values.shape[1] != channels:
        values = values.mean(axis=1, keepdims=True).repeat(channels, axis=1)
    if own_rate != rate and len(values):
        values = optional("soxr", "audio").resample(values, own_rate, rate)
    if not len(values):
        raise DataError(f"{path} holds no sound")
    return values
