"""Stand-ins for photos, sounds and words, with roughly their statistics."""

import numpy as np
from numpy.typing import NDArray

from tflite_quantizer.algorithms.grid import Floats

Random = np.random.Generator

MAX_SIDE, MAX_SHAPES = 256, 128  # Larger pictures are enlarged ones. Both only bound the time.
SAMPLE_RATE = 16_000  # A guess, which places the pitches.


def picture(rng: Random, height: int, width: int, depth: int) -> Floats:
    """Values from 0 to 1: overlapping ellipses and boxes of all sizes ("dead leaves"), in colours
    near grey, with a 1/f texture and a slight blur."""
    h, w = min(height, MAX_SIDE), min(width, MAX_SIDE)
    count = min(MAX_SHAPES, h + w)
    y, x = (np.linspace(0, 1, n, dtype=np.float32) for n in (h, w))
    owners = np.zeros((h, w), np.intp)
    for number, radius in enumerate(
        np.sort(rng.uniform(0.5, 1, count) / rng.uniform(1, 30, count))[::-1]
    ):
        row, column, stretch, shear, corner = rng.random(5).tolist()
        stretch = 2 ** (2 * stretch - 1) * float(radius)
        rows = slice(*np.searchsorted(y, [row - stretch, row + stretch]))
        down = (y[rows, None] - row) / stretch
        across = ((x - column) * stretch / float(radius) ** 2 + (shear - 0.5) * down) ** 2
        owners[rows][across < (1 if corner < 0.3 else 1 - down**2)] = number
    contrast, tint = rng.uniform(0.1, 0.3), rng.normal(0, 0.06, depth)
    greys = rng.normal(rng.uniform(0.3, 0.6), contrast, (count, 1))
    colours = greys + tint + rng.normal(0, rng.uniform(0.02, 0.12), (count, depth))
    image = colours[owners] + rng.uniform(0.03, 0.15) * _pink(rng, h, w)[..., None]
    for axis in (0, 1):
        image = 0.7 * image + 0.15 * (np.roll(image, 1, axis) + np.roll(image, -1, axis))
    enlarged = image[np.arange(height) * h // height][:, np.arange(width) * w // width]
    return np.asarray(enlarged.clip(0, 1), np.float32)


def _pink(rng: Random, height: int, width: int) -> NDArray[np.float64]:
    frequencies = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width))
    frequencies[0, 0] = np.inf
    spectrum = np.fft.rfft2(rng.standard_normal((height, width))) / frequencies
    noise = np.fft.irfft2(spectrum, (height, width))
    return np.asarray(noise / max(noise.std(), 1e-9))


def sound(rng: Random, length: int) -> Floats:
    """Values from -1 to 1: syllables of a gliding voice and of hiss, over quiet noise."""

    def drift(rate: float, low: float, high: float) -> NDArray[np.float64]:
        knots = rng.uniform(low, high, int(length * rate / SAMPLE_RATE) + 2)
        return np.interp(np.arange(length) * rate / SAMPLE_RATE, np.arange(len(knots)), knots)

    pitch = rng.uniform(90, 260) * drift(5, 0.8, 1.25)
    phase, formant = 2 * np.pi * np.cumsum(pitch) / SAMPLE_RATE, drift(8, 300, 2500)
    voice = sum(
        np.sin(n * phase) / n * (0.3 + np.exp(-(((n * pitch - formant) / 300) ** 2)))
        for n in range(1, 17)
    )
    hiss = rng.standard_normal(length) * (0.3 * drift(8, -2, 1).clip(0) + 0.005)
    mixed = voice * drift(8, -0.5, 1).clip(0) + hiss
    return np.asarray(mixed * rng.uniform(0.1, 0.9) / np.abs(mixed).max(), np.float32)


def words(rng: Random, shape: tuple[int, ...], vocabulary: int) -> NDArray[np.int64]:
    """Ids, the lower ones more often, since tokenizers list frequent words first."""
    return np.asarray(vocabulary * rng.random(shape) ** 3, np.int64)
