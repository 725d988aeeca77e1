"""The tuned algorithms against plain, slow ones."""

import numpy as np
import pytest

from tflite_quantizer.algorithms import Algorithm, quantize_array, register, registry, tiling
from tflite_quantizer.algorithms.float16 import to_float16, to_float32
from tflite_quantizer.utils.modelfile.packing import pack, unpack

# (shape, channel axis, block size)
LAYOUTS = [
    ((37, 96), None, 0),
    ((37, 96), 0, 0),
    ((37, 95), 0, 0),
    ((37, 96), 1, 0),
    ((5, 13, 31), 1, 0),
    ((3, 2051), 0, 0),
    ((37, 96), 0, 32),
    ((9, 512), 0, 256),
    ((64, 21), 1, 32),
]


@pytest.fixture(params=["one tile", "many tiles"])
def _tiles(request, monkeypatch):
    if request.param == "many tiles":
        monkeypatch.setattr(tiling, "TILE", 300)
        monkeypatch.setattr(tiling, "RUN", 1000)


def heavy_tailed(shape):
    return np.random.default_rng(0).standard_t(4, shape).astype(np.float32)


def groups(values, axis, block):
    if axis is None:
        return values.reshape(1, -1)
    moved = np.moveaxis(values, axis, 0)
    return moved.reshape(-1, block) if block else moved.reshape(len(moved), -1)


def code_range(bits, block, symmetric=True):
    highest = 2 ** (bits - 1) - 1
    whole = not symmetric or bits == 2 or (bits == 4 and block)
    return -highest - 1 if whole else -highest, highest


def to_eight_significant_bits(scale):
    fraction, exponent = np.frexp(scale)
    return np.float32(np.ldexp(np.floor(fraction * 256 + 0.5) / 256, exponent))


def min_max(group, bits, block, symmetric):
    lowest, highest = code_range(bits, block, symmetric)
    low, high = min(float(group.min()), 0), max(float(group.max()), 0)
    scale = np.float32(
        max(-low, high) / highest if symmetric else (high - low) / (highest - lowest)
    )
    scale = to_eight_significant_bits(scale) if block else scale
    zero_point = 0 if symmetric else np.clip(round(lowest - low / float(scale)), lowest, highest)
    return scale, zero_point, np.clip(np.rint(group / scale) + zero_point, lowest, highest)


def octav_clip(group, bits):
    """Equation 6 of the paper, until it settles."""
    x, clip = np.abs(group[group != 0]).astype(np.float64), 0
    for _ in range(100):
        above = x > clip
        if not above.any():
            break
        clip = x[above].sum() / (4.0**-bits / 3 * (~above).sum() + above.sum())
    return clip


@pytest.mark.usefixtures("_tiles")
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("bits", [8, 4, 2])
@pytest.mark.parametrize(("shape", "axis", "block"), LAYOUTS)
def test_min_max_equals_the_reference(shape, axis, block, bits, symmetric):
    values = heavy_tailed(shape)
    found = quantize_array(values, bits, axis, block_size=block, symmetric=symmetric)
    expected = [min_max(group, bits, block, symmetric) for group in groups(values, axis, block)]
    scales, zero_points, codes = map(np.array, zip(*expected, strict=True))
    np.testing.assert_array_equal(groups(found.params.scale, axis, 0).ravel(), scales)
    np.testing.assert_array_equal(groups(found.params.zero_point, axis, 0).ravel(), zero_points)
    np.testing.assert_array_equal(groups(found.codes, axis, block), codes)


DISTRIBUTIONS = {
    "heavy tails": heavy_tailed,
    "uniform": lambda shape: np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32),
    "pruned": lambda shape: heavy_tailed(shape) * (np.abs(heavy_tailed(shape)) > 0.6),
    "signs": lambda shape: np.sign(heavy_tailed(shape)) * np.float32(0.37),
}


@pytest.mark.usefixtures("_tiles")
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("bits", [8, 4, 2])
@pytest.mark.parametrize(("shape", "axis", "block"), LAYOUTS)
def test_octav_equals_the_reference(shape, axis, block, bits, distribution):
    values = DISTRIBUTIONS[distribution](shape)
    found = quantize_array(values, bits, axis, block_size=block, algorithm="OCTAV")
    lowest, highest = code_range(bits, block)
    expected = [octav_clip(group, bits) / highest for group in groups(values, axis, block)]
    scales = groups(found.params.scale, axis, 0).ravel()
    # The equation jumps at each value, so it may hop between neighbours instead of settling.
    np.testing.assert_allclose(scales, expected, rtol={8: 2**-8, 4: 0.005, 2: 0.02}[bits])
    if bits > 2 and not block:
        assert np.isclose(scales, expected, rtol=1e-5, atol=0).mean() > 0.9
    codes = np.clip(np.rint(groups(values, axis, block) / scales[:, None]), lowest, highest)
    np.testing.assert_array_equal(groups(found.codes, axis, block), codes)


@pytest.mark.parametrize("bits", range(2, 9))
def test_octav_keeps_groups_of_equal_values(bits):
    for length in (1, 3, 9, 27, 100, 577):
        values = np.repeat(heavy_tailed((200, 1)), length, axis=1)
        found = quantize_array(values, bits, 0, algorithm="OCTAV").dequantize()
        np.testing.assert_allclose(found, values, rtol=1e-5)


@pytest.mark.parametrize("algorithm", ["min_max", "OCTAV"])
@pytest.mark.parametrize("unit", [2.0**-60, 2.0**60, 2.0**122])
def test_codes_do_not_depend_on_units(algorithm, unit):
    values = heavy_tailed((8, 2048)).clip(-15, 15)
    one, other = (
        quantize_array(x, 4, 0, algorithm=algorithm) for x in (values, values * np.float32(unit))
    )
    np.testing.assert_array_equal(one.codes, other.codes)


def test_an_algorithm_can_be_registered(monkeypatch):
    registry.find("min_max")
    monkeypatch.setattr(registry, "_ALGORITHMS", dict(registry._ALGORITHMS))
    register(Algorithm("halves", lambda rows, spec, _: spec.params(rows, np.full(len(rows), 0.5))))
    found = quantize_array([[1.0, -2.2, 9.0]], 4, 0, algorithm="halves")
    assert found.codes.tolist() == [[2, -4, 7]]


def every_float16():
    return np.arange(1 << 16, dtype=np.uint16).view(np.float16)


@pytest.mark.parametrize("finite_only", [True, False])
def test_to_float32_equals_numpy(finite_only):
    halves = every_float16()
    halves = halves[np.isfinite(halves) if finite_only else ~np.isnan(halves)]
    assert to_float32(halves).tobytes() == halves.astype(np.float32).tobytes()


def test_to_float32_keeps_nan():
    np.testing.assert_array_equal(np.isnan(to_float32(every_float16())), np.isnan(every_float16()))


def test_to_float16_equals_numpy_at_and_around_every_tie():
    exact = every_float16()[:0x7C00].astype(np.float32)
    ties = (exact[:-1] + exact[1:]) / 2
    near = [np.nextafter(ties, np.float32(towards)) for towards in (0, np.inf)]
    values = np.concatenate([exact, ties, *near, np.float32([1e-45, 1e-38, 1e-10])])
    values = np.concatenate([values, -values])
    assert to_float16(values).tobytes() == values.astype(np.float16).tobytes()


@pytest.mark.parametrize("count", [1, 2, 3, 15, 64, 1001])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_packing_puts_the_first_code_lowest(bits, count):
    half = 1 << bits - 1
    codes = np.random.default_rng(0).integers(-half, half, count, np.int8)
    number = sum(int(code) % (2 * half) << bits * at for at, code in enumerate(codes))
    packed = pack(codes, bits)
    assert packed.tobytes() == number.to_bytes(-(-count * bits // 8), "little")
    np.testing.assert_array_equal(unpack(packed, bits, count), codes)
