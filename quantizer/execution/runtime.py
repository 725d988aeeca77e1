"""The one adapter to LiteRT, which is an optional package."""

import importlib
import warnings
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from tflite_quantizer.utils.errors import ModelError, QuantizerError
from tflite_quantizer.utils.graph.codes import Array
from tflite_quantizer.utils.graph.ir import Model, Signature
from tflite_quantizer.utils.modelfile.writer import lay_out
from tflite_quantizer.utils.system.scratch import keep_freed_memory
from tflite_quantizer.utils.system.threads import thread_count


class RunError(ModelError):
    """LiteRT refused to load or to run a model."""


@cache
def require_runtime() -> Any:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About its own support for older Pythons.
            from ai_edge_litert import interpreter
    except ImportError as error:
        raise QuantizerError(
            "this runs the model, which needs LiteRT (the extra `runtime`); "
            "install it with `pip install ai-edge-litert`"
        ) from error
    keep_freed_memory()
    return interpreter


class Runner:
    """A loaded model, on XNNPACK where that has the op. Its variables persist between runs."""

    def __init__(self, model: Model | Path | bytes) -> None:
        litert = require_runtime()
        if isinstance(model, Model):
            model = lay_out(model).to_bytes()
        elif isinstance(model, Path) and not str(model).isprintable():  # LiteRT takes only UTF-8.
            model = model.read_bytes()
        given = {"model_path": str(model)} if isinstance(model, Path) else {"model_content": model}
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self._interpreter = litert.Interpreter(**given, num_threads=thread_count())
        except (ValueError, RuntimeError) as error:
            raise RunError(f"LiteRT cannot load the model: {_first_line(error)}") from None
        self._signature_runners: dict[str, Any] = {}
        self._shapes: list[tuple[int, ...]] | None = None

    def run(self, entry: Signature, feeds: Sequence[Array]) -> list[Array]:
        """The outputs for inputs of the right types, both in the order of `entry`."""
        try:
            return self._run_signature(entry, feeds) if entry.key else self._run_main(feeds)
        except (ValueError, RuntimeError) as error:
            raise RunError(f"LiteRT cannot run the model: {_first_line(error)}") from None

    def _run_signature(self, entry: Signature, feeds: Sequence[Array]) -> list[Array]:
        key = str(entry.key)
        if key not in self._signature_runners:
            self._signature_runners[key] = self._interpreter.get_signature_runner(key)
        named = {name: value for (name, _), value in zip(entry.inputs, feeds, strict=True)}
        results = self._signature_runners[key](**named)
        return [results[name] for name, _ in entry.outputs]

    def _run_main(self, feeds: Sequence[Array]) -> list[Array]:
        self._signature_runners.clear()  # LiteRT refuses to run while one is alive.
        interpreter, shapes = self._interpreter, [value.shape for value in feeds]
        if shapes != self._shapes:
            self._inputs = [detail["index"] for detail in interpreter.get_input_details()]
            for index, shape in zip(self._inputs, shapes, strict=True):
                interpreter.resize_tensor_input(index, np.array(shape, np.int32))
            interpreter.allocate_tensors()
            self._outputs = [detail["index"] for detail in interpreter.get_output_details()]
            self._shapes = shapes
        for index, value in zip(self._inputs, feeds, strict=True):
            interpreter.set_tensor(index, value)
        interpreter.invoke()
        return [self._output(index) for index in self._outputs]

    def _output(self, index: int) -> Array:
        try:
            values: Array = self._interpreter.get_tensor(index)
        except ValueError:
            details = self._interpreter.get_output_details()[self._outputs.index(index)]
            values = np.zeros(details["shape"], details["dtype"])
            if values.size:  # Otherwise LiteRT only refused to hand out an empty tensor.
                raise
        return values

    def builtin_ops(self) -> list[int] | None:
        """After a run: the positions of the main subgraph's ops that XNNPACK did not take. Only a
        private method of LiteRT tells, so with a version that lacks it the answer is None."""
        try:
            return self._undelegated(self._interpreter._get_ops_details())
        except (AttributeError, LookupError, TypeError):
            return None

    @staticmethod
    def _undelegated(nodes: list[dict[str, Any]]) -> list[int]:
        ops = [node for node in nodes if node["op_name"] != "DELEGATE"]
        producer = {int(tensor): node for node in ops for tensor in node["outputs"]}
        delegated: set[int] = set()

        def walk_back(open_ends: list[int], edge: set[int]) -> None:
            while open_ends:
                node = producer.get(open_ends.pop())
                if node and node["index"] not in delegated:
                    delegated.add(node["index"])
                    open_ends += [t for t in node["inputs"].tolist() if t not in edge]

        partitions = nodes[len(ops) :]
        for partition in partitions:
            walk_back(partition["outputs"].tolist(), set(partition["inputs"].tolist()))
        edges = {t for partition in partitions for t in partition["inputs"].tolist()}
        for node in ops:  # An assignment has no output to walk back from. It goes with its handle.
            if node["op_name"] == "ASSIGN_VARIABLE":
                handle, value = node["inputs"].tolist()
                if handle in producer and producer[handle]["index"] in delegated:
                    delegated.add(node["index"])
                    walk_back([] if value in edges else [value], edges)
        return [node["index"] for node in ops if node["index"] not in delegated]


@cache
def micro_runtime() -> Any:
    """TFLite Micro's Python module, or None if it is not installed."""
    try:
        return importlib.import_module("tflite_micro").runtime
    except (ImportError, AttributeError):
        return None


class MicroRunner:
    """The main subgraph on TFLite Micro's reference kernels, which abort on some models."""

    def __init__(self, content: bytes, model: Model, arena: int | None = None) -> None:
        computed = sum(8 * tensor.size + 256 for tensor in model.tensors() if tensor.data is None)
        arena = arena or min(2 * len(content) + computed + (1 << 20), 1 << 30)
        self._interpreter = micro_runtime().Interpreter.from_bytes(content, arena_size=arena)
        self._outputs = range(len(model.subgraphs[0].outputs))

    def run(self, entry: Signature, feeds: Sequence[Array]) -> list[Array]:
        for index, value in enumerate(feeds):
            self._interpreter.set_input(np.array(value), index)
        self._interpreter.invoke()
        return [self._interpreter.get_output(index) for index in self._outputs]


def _first_line(error: Exception) -> str:
    return str(error).strip().split("\n")[0][:400]
