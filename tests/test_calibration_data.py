"""Calibration data in the forms that people have it, and what is said about bad data."""

import os
import re
import threading

import numpy as np
import pytest
from builder import Graph, fb
from op_models import add, layer
from runtimes import assert_close
from static_helpers import A8, chain, seen, static

from tflite_quantizer import DataError, Quantizer
from tflite_quantizer.data.samples import read_samples
from tflite_quantizer.source import open_source

RNG = np.random.default_rng(0)
A = RNG.random((10, 1, 16), np.float32)
B = RNG.integers(256, size=A.shape).astype(np.float32)
ONE = chain(shape=(1, 16))


def two_inputs(signature="serving_default", dtype="float32"):
    g = Graph()
    a, b = g.input([1, 16], "a"), g.input([1, 16], "b", dtype)
    b = b if dtype == "float32" else g.op("CAST", [b])
    return g.outputs(add(g, layer(g, a), b), signature=signature).bytes()


def dicts(a=A, b=B):
    return [{"b": y, "a": x} for x, y in zip(a, b, strict=True)]


def saved(path, array=None, save=np.savez, **arrays):
    save(path, **arrays) if arrays else np.save(path, array)
    return path


def folder(path, samples):
    for index, sample in enumerate(samples):
        if isinstance(sample, dict):
            np.savez(path / f"{index}.npz", **sample)
        else:
            np.save(path / f"{index}.npy", sample)
    return path


def representative_dataset():
    yield from ([x, y] for x, y in zip(A, B, strict=True))


FOR_ONE_INPUT = {
    "array": lambda _: A,
    "no batch axis": lambda _: A[:, 0],
    "float64": lambda _: A.astype(np.float64),
    "big-endian": lambda p: saved(p / "x.npy", A.astype(">f4")),
    "list": lambda _: list(A),
    "list without batch axes": lambda _: list(A[:, 0]),
    "nested lists": lambda _: A.tolist(),
    "batches": lambda _: [A[:5, 0], A[5:, 0]],
    "generator": lambda _: (x for x in A),
    "any name": lambda _: {"whatever": A},
    "with labels": lambda p: saved(p / "x.npz", labels=np.arange(10), images=A),
    "npy": lambda p: str(saved(p / "x.npy", A)),
    "fortran order": lambda p: saved(p / "x.npy", np.asfortranarray(A)),
    "folder": lambda p: folder(p, A),
    "files": lambda p: [saved(p / "1.npy", A[:4]), saved(p / "2.npy", A[4:])],
    "by signature": lambda _: {"serving_default": A},
}
FOR_TWO_INPUTS = {
    "dict": lambda _: {"b": B, "a": A},
    "dict of lists": lambda _: {"b": list(B), "a": list(A)},
    "uint8": lambda _: {"b": B.astype(np.uint8), "a": A},
    "list of dicts": lambda _: dicts(),
    "list of tuples": lambda _: list(zip(A, B, strict=True)),
    "iterator": lambda _: iter(dicts()),
    "function": lambda _: representative_dataset,
    "by signature": lambda _: {"serving_default": dicts()},
    "by signature, once": lambda _: {"serving_default": iter(dicts())},
    "by signature None": lambda _: {None: dicts()},
    "pairs": lambda _: (("serving_default", sample) for sample in dicts()),
    "npz": lambda p: saved(p / "x.npz", b=B, a=A, labels=np.arange(10)),
    "compressed": lambda p: saved(p / "x.npz", save=np.savez_compressed, b=B, a=A),
    "paths": lambda p: saved(p / "x.npz", **{"serving_default/a": A, "serving_default/b": B}),
    "folder": lambda p: folder(p, dicts()),
}


def assert_saw(statistics, model, **arrays):
    for name, values in arrays.items():
        observed = seen(statistics, model, name)
        assert (observed.low, observed.high) == (values.min(), values.max())
        assert statistics.samples == observed.samples == len(values)


@pytest.mark.parametrize("form", FOR_ONE_INPUT)
def test_data_for_one_input(form, tmp_path):
    assert_saw(Quantizer(ONE).calibrate(FOR_ONE_INPUT[form](tmp_path)), ONE, x=A)


@pytest.mark.parametrize("signature", ["serving_default", None])
@pytest.mark.parametrize("form", FOR_TWO_INPUTS)
def test_data_for_two_inputs_is_bound_by_name(form, signature, tmp_path):
    model = two_inputs(signature)
    assert_saw(Quantizer(model).calibrate(FOR_TWO_INPUTS[form](tmp_path)), model, a=A, b=B)


@pytest.mark.parametrize("form", ["array", "generator", "folder", "files"])
def test_only_the_first_samples_are_used(form, tmp_path):
    assert_saw(Quantizer(ONE).calibrate(FOR_ONE_INPUT[form](tmp_path), samples=3), ONE, x=A[:3])


def test_an_endless_generator_is_read_no_further_than_asked():
    assert Quantizer(ONE).calibrate(iter(lambda: [A[0]], None), samples=5).samples == 5


def test_a_generator_may_reuse_its_buffer():
    def refilled(buffer):
        for x in A:
            buffer[:] = x
            yield buffer

    assert_saw(Quantizer(ONE).calibrate(refilled(A[0].copy())), ONE, x=A)


def spoilt(value):
    b = B.copy()
    b[7, 0, 3] = value
    return b


def written(path, content):
    path.write_bytes(content)
    return path


BAD_DATA = {
    "no array for the input 'b'": lambda _: {"a": A},
    "unknown input 'bb'; did you mean 'b'": lambda _: {"a": A, "bb": B},
    r"'b' takes shape \[1, 16\], and its array has \[10, 1, 15\]": lambda _: {
        "a": A,
        "b": B[..., 1:],
    },
    "sample 2: the input 'b' takes shape": lambda _: dicts(b=[*B[:2], *B[2:, :, 1:]]),
    "no samples for the input 'a', 'b'": lambda _: [],
    "holds no samples": lambda _: {"a": A[:0], "b": B[:0]},
    "sample 7: the input 'b' holds NaN": lambda _: dicts(b=spoilt(np.nan)),
    "x.npz: sample 7: the input 'b' holds inf": lambda p: saved(p / "x.npz", a=A, b=spoilt(np.inf)),
    "different numbers of samples": lambda _: {"a": A, "b": B[:5]},
    "give each by name": lambda _: A,
    "takes float32, not <U": lambda _: {"a": A, "b": B.astype(str)},
    "takes float32, not complex": lambda _: {"a": A, "b": B * 1j},
    "3 labels do not go with 10 samples": lambda _: {"a": A, "b": B, "labels": [1, 2, 3]},
    "unknown signature 'serving'": lambda _: {"serving": dicts()},
    "expected arrays": lambda _: object(),
    "cannot read .*absent.npz": lambda p: p / "absent.npz",
    "holds no .npy or .npz file": lambda p: p,
    "not a .npy or .npz file": lambda p: written(p / "x.npy", b"plain text"),
    "it is damaged": lambda p: written(p / "y.npz", saved(p / "x.npz", a=A).read_bytes()[:200]),
    "save plain arrays": lambda p: saved(p / "x.npy", np.array([{}], object)),
    "needs sample inputs": lambda _: None,
}


@pytest.mark.parametrize("message", BAD_DATA)
def test_bad_data_is_named(message, tmp_path):
    with pytest.raises(DataError, match=message):
        Quantizer(two_inputs()).quantize(A8, calibration=BAD_DATA[message](tmp_path))


@pytest.mark.parametrize("b", [B + 0.5, B.astype(np.int64) << 32], ids=["fractions", "too large"])
def test_values_that_an_integer_input_cannot_hold_are_refused(b):
    with pytest.raises(DataError, match="'b' takes int32, which cannot hold"):
        Quantizer(two_inputs(dtype="int32")).calibrate({"a": A, "b": b})


def test_samples_may_differ_in_shape():
    model = chain("a", "b", shape=(1, 1, 16), shapeSignature=[1, -1, 16])
    samples = [RNG.standard_normal((1, length, 16), np.float32) for length in (5, 1, 9)]
    result = static(model, A8, samples)
    for x in samples:
        assert_close(model, result, 28, x)


def test_a_tensor_may_differ_in_rank():
    g = Graph()
    x, shape = g.input([1, 16], "x"), g.input([2], "shape", "int32", shapeSignature=[-1])
    y = g.op("MUL", [g.op("RESHAPE", [x, shape], []), np.float32(2)], [], fb.MulOptionsT())
    model = g.outputs(y).bytes()
    shapes = [[16], [4, 4], [2, 2, 4]]
    samples = [{"x": x, "shape": np.int32(shape)} for x, shape in zip(A, shapes, strict=False)]
    result = static(model, A8, samples)
    for sample in samples:
        assert_close(model, result, 35, sample)


def test_subfolders_are_read_in_order_and_hidden_ones_are_not(tmp_path):
    for name, samples in {"2": A[:3], "10/deep": A[3:], ".cache": B}.items():
        (tmp_path / name).mkdir(parents=True)
        folder(tmp_path / name, samples)
    calls = read_samples(tmp_path, open_source(ONE).model)
    assert np.array_equal([call.load()[0] for call in calls], A)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
@pytest.mark.parametrize("form", ["npy", "npz", "statistics", "damaged"])
def test_data_through_a_pipe(tmp_path, form):
    quantizer, file = Quantizer(ONE), tmp_path / "a.npz"
    if form == "statistics":
        quantizer.calibrate(A).save(file)
    else:
        file = saved(file, x=A) if form == "npz" else saved(tmp_path / "a.npy", A)
    os.mkfifo(pipe := tmp_path / "pipe")
    content = file.read_bytes()[: 200 if form == "damaged" else None]
    threading.Thread(target=pipe.write_bytes, args=[content], daemon=True).start()
    if form == "damaged":
        with pytest.raises(DataError, match=re.escape(f"{pipe}: it is cut short")):
            quantizer.quantize(A8, calibration=pipe)
    else:
        piped, direct = (quantizer.quantize(A8, calibration=path) for path in (pipe, file))
        assert piped.to_bytes() == direct.to_bytes()
