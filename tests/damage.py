"""Turns fuzzers' bytes into damaged input and feeds it in. Only a QuantizerError may come out.

Random bytes would seldom get past the first check, so most inputs are edits to a sound file.
"""

import argparse
import contextlib
import functools
import io
import json
import tempfile
import warnings
import zipfile
from pathlib import Path

import numpy as np
from builder import Graph
from contents import sparse
from op_models import OP_MODELS
from runtimes import unpack
from weight_models import WEIGHT_MODELS

from tflite_quantizer import Quantizer, QuantizerError, QuantizerWarning, Statistics
from tflite_quantizer.cli import inspect
from tflite_quantizer.data.samples import read_samples
from tflite_quantizer.recipe.loading import load_recipes, locate, recipes_to_json
from tflite_quantizer.source import open_source

RECIPES = ("dynamic_wi8_afp32", "dynamic_wi4b32_afp32", "weight_only_wfp16_afp32")
RECIPES += ("weight_only_wi4_afp32", "static_wi8_ai8", "static_wi8_ai16")
TARGETS = ("cpu", "cpu", "npu", "micro")
JSON_VALUES = (None, True, -1, 0, 2, 4, 16, 32, 10**30, 0.5, 1e999, "", "*", "(", "x" * 300, [], {})
JSON_VALUES += ("FLOAT", "INTEGER", "BLOCKWISE_32", "CONV_2D", "INPUT", "OCTAV", "float_casting")


def edited(seed, edits, places=None):
    """Each three bytes of `edits` name a place and its new byte."""
    content, places = bytearray(seed), places or range(len(seed))
    for at in range(0, len(edits) - 2, 3):
        content[places[int.from_bytes(edits[at : at + 2], "little") % len(places)]] = edits[at + 2]
    return bytes(content)


@contextlib.contextmanager
def stored(content, name):
    """A file to read, in a block where our own warnings are expected and NumPy's are bugs."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore", QuantizerWarning)
        warnings.simplefilter("error", RuntimeWarning)
        Path(folder, name).write_bytes(content)
        yield Path(folder, name)


def outcome(check):
    @functools.wraps(check)
    def checked(data):
        try:
            check(data)
        except QuantizerError:
            return "refused"
        return "done"

    return checked


@functools.cache
def network():
    g = Graph()
    x = g.conv(g.input([1, 4, 4, 2]), g.weights(8, 3, 3, 2), activation=1)
    x = g.conv(x, g.weights(1, 3, 3, 8), stride=2, depthwise=True)
    return g.outputs(g.op("LOGISTIC", [g.dense(g.reshape(x, [1, 32]), g.weights(8, 32))])).bytes()


def _sparse_model():
    g = Graph()
    values, layout = sparse(np.triu(g.weights(8, 32)), (1, 4))
    weights = g.op("DENSIFY", [g.constant(values, shape=(8, 32), sparsity=layout)])
    return g.outputs(g.dense(g.input([1, 32]), weights, None)).bytes()


def with_labels(model):
    file = io.BytesIO(model)
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr(zipfile.ZipInfo("labels.txt"), b"cat\ndog\n")
        archive.comment = b"labels"
    return file.getvalue()


def _ranges(model):
    """A calibration result, with which static recipes need no runtime."""
    graphs = open_source(model).model.subgraphs
    return {t.name: {"min": -1.0, "max": 2.0} for graph in graphs for t in graph.tensors}


def _quantized(model, recipe, target="cpu"):
    ranges = _ranges(model) if recipe.startswith("static") else None
    return Quantizer(model, target, threads=1).quantize(recipe, calibration=ranges).to_bytes()


@functools.cache
def _seed(number):
    """A model, and the places in it that are not weights."""
    builders = [
        variants["plain"]
        for variants in (OP_MODELS | WEIGHT_MODELS).values()
        if "plain" in variants
    ]
    builders += 4 * [network, _sparse_model, lambda: with_labels(network())]
    builders += 2 * [functools.partial(_quantized, network(), recipe) for recipe in RECIPES]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", QuantizerWarning)
        model = builders[number % len(builders)]()
    is_graph = np.ones(len(model), bool)
    for buffer in unpack(model).buffers:
        if buffer.data is not None:
            start = model.index(buffer.data.tobytes())
            is_graph[start + 32 : start + len(buffer.data)] = False
    return model, np.flatnonzero(is_graph).tolist()


@outcome
def try_model(data):
    """The first two bytes choose the model, and the recipe and the target."""
    number, choice = data[:2].ljust(2, b"\0")
    seed, places = _seed(number)
    recipe, target = RECIPES[choice % len(RECIPES)], TARGETS[choice // 8 % len(TARGETS)]
    with stored(edited(seed, data[2:], places), "model.tflite") as path:
        options = {"match": "", "full": False, "algorithm": None, "exact": False, "json": False}
        inspect.run(argparse.Namespace(model=path, recipe=recipe, target=target, **options))
        quantized = _quantized(path, recipe, target)
        try:
            open_source(quantized)
        except QuantizerError as error:
            raise AssertionError("the output cannot be read back") from error


@functools.cache
def _array_files():
    """The members of a statistics file, and of a file of samples."""
    samples = np.random.default_rng(0).standard_normal((2, 4, 4, 2)).astype(np.float32)
    with tempfile.TemporaryDirectory() as folder:
        paths = Path(folder, "statistics.npz"), Path(folder, "samples.npz")
        Quantizer(network()).calibrate(samples).save(paths[0])
        np.savez(paths[1], x=samples, labels=[1, 2])
        archives = [zipfile.ZipFile(io.BytesIO(path.read_bytes())) for path in paths]
    return [{name: archive.read(name) for name in archive.namelist()} for archive in archives]


@outcome
def try_statistics(data):
    """Edits one member, so that its checksum is right, or else the archive itself."""
    choice, number = data[:2].ljust(2, b"\0")
    is_samples = choice % 4 == 3
    members, file = _array_files()[is_samples], io.BytesIO()
    number %= len(members) + 1
    with zipfile.ZipFile(file, "w") as archive:
        for index, (name, content) in enumerate(members.items()):
            content = edited(content, data[2:] * (index == number))
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    with stored(edited(file.getvalue(), data[2:] * (number == len(members))), "a.npz") as path:
        if is_samples:
            read_samples(path, open_source(network()).model)
        else:
            statistics = Statistics.load(path)
            given = statistics.merge(statistics) if choice & 4 else statistics
            Quantizer(network()).quantize(RECIPES[4 + choice % 2], calibration=given).to_bytes()


def _slots(value):
    for key in range(len(value)) if isinstance(value, list) else value:
        yield value, key
        if isinstance(value[key], list | dict):
            yield from _slots(value[key])


@outcome
def try_recipe(data):
    """Edits the text of a recipe, its values, or its first regex."""
    (choice,) = data[:1] or b"\0"
    names = (*RECIPES, "sample_advanced_usage", "gemma4_mixed48")
    recipe, edits, how = (
        json.loads(locate(names[choice % 8]).read_bytes()),
        data[1:],
        choice // 8 % 3,
    )
    slots = list(_slots(recipe))
    if how == 1:
        for place, value in zip(edits[::2], edits[1::2], strict=False):
            holder, key = slots[place % len(slots)]
            holder[key] = JSON_VALUES[value % len(JSON_VALUES)]
    elif how == 2:
        next(holder for holder, key in slots if key == "regex")["regex"] = edits.decode("latin1")
    with stored(edited(json.dumps(recipe).encode(), edits * (how == 0)), "recipe.json") as path:
        warnings.simplefilter("ignore", FutureWarning)  # From `re`.
        loaded = load_recipes(path)
        assert load_recipes(recipes_to_json(loaded)) == loaded
        Quantizer(network()).plan(path)
