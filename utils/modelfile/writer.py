"""From a `Model` to a `.tflite` file. Tables are laid out first, then arrays stream into place."""

import io
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from tflite_quantizer.utils.graph import ir
from tflite_quantizer.utils.graph.ir import Data, Model, Op, Pending, Subgraph, Tensor
from tflite_quantizer.utils.modelfile import schema
from tflite_quantizer.utils.modelfile.archive import append_archive
from tflite_quantizer.utils.modelfile.flatbuffer import MAX_SIZE, Encoder, Layout
from tflite_quantizer.utils.system.mapping import release
from tflite_quantizer.utils.system.progress import Progress
from tflite_quantizer.utils.system.threads import Task, run_tasks

Fields = dict[str, Any]
Indices = Mapping[Tensor | None, int]

COPY_BYTES = 1 << 23  # Copied at a time: fewer calls against more mapped memory. A round figure.
MIN_OUTSIDE_BYTES = 1024  # Smaller buffers stay inside the flatbuffer even in a model over 2 GB.
MAX_DEPRECATED_CODE = 127
_OUTSIDE_MARK = ("buffer_location", np.frombuffer(b"outside flatbuffers", np.uint8))


@dataclass(frozen=True)
class ModelFile:
    """A model that is laid out and has a known size. Its pending arrays are yet to be computed."""

    layout: Layout
    archive: bytes | None

    @property
    def size(self) -> int:
        return self.layout.size + len(self.archive or b"")

    def to_bytes(self) -> bytes:
        file = io.BytesIO()
        file.seek(self.layout.size - 1)
        file.write(b"\0")  # All at once, since growing would copy it again and again.
        file.seek(0)
        with Progress(share=0):  # Most are stages of some longer work.
            self.write(file)
        return file.getvalue()

    def write(self, file: BinaryIO) -> None:
        """Write at the file's position, and leave that at the end of the model."""
        start, lock = file.tell(), threading.Lock()
        places = {id(place.data): place for place in self.layout.placements}

        def sink(data: Data, offset: int, part: NDArray[Any]) -> None:
            if (place := places.get(id(data))) is None:
                return  # A by-product that the model does not use.
            prefix = b"" if offset else place.prefix
            content = np.ascontiguousarray(part).reshape(-1).view(np.uint8).data
            with lock:
                file.seek(start + place.position + offset - len(prefix))
                file.write(prefix)
                file.write(content)

        def copy(data: NDArray[Any], offset: int) -> None:
            part = data.reshape(-1).view(np.uint8)[offset : offset + COPY_BYTES]
            sink(data, offset, part)
            release(part)

        file.write(self.layout.tables)
        arrays = [place.data for place in self.layout.placements]
        tasks = [
            Task(min(COPY_BYTES, array.nbytes - offset), partial(copy, array, offset))
            for array in arrays
            if isinstance(array, np.ndarray)
            for offset in range(0, array.nbytes, COPY_BYTES)
        ]
        for make_tasks in dict.fromkeys(a.tasks for a in arrays if isinstance(a, Pending)):
            tasks += make_tasks(sink)
        run_tasks(tasks, "Writing")
        file.seek(start + self.layout.size - 1)
        file.write(b"\0")
        if self.archive:
            append_archive(self.archive, file, start)


def lay_out(model: Model, has_names: bool = True) -> ModelFile:
    """Weights go inside the flatbuffer, where every runtime finds them, unless they cannot fit."""
    if model.constant_bytes() < MAX_SIZE:
        layout = _Flattener(model, has_names, outside=False).layout()
        if layout.size < MAX_SIZE:
            return ModelFile(layout, model.archive)
    return ModelFile(_Flattener(model, has_names, outside=True).layout(), model.archive)


class _Flattener:
    """Gives tensors, buffers and operator codes their indices, and yields the schema's fields."""

    def __init__(self, model: Model, has_names: bool, outside: bool) -> None:
        self.model, self.has_names, self.outside = model, has_names, outside
        self.buffers: list[Fields] = [{}]
        self.buffer_indices: dict[int, int] = {}
        self.codes: dict[tuple[str, str | None, int], int] = {}
        self.indices = [
            {None: -1} | {tensor: index for index, tensor in enumerate(graph.tensors)}
            for graph in model.subgraphs
        ]

    def layout(self) -> Layout:
        model = self.model
        metadata = [entry for entry in model.metadata if entry[0] != _OUTSIDE_MARK[0]]
        if self.outside:
            metadata.append(_OUTSIDE_MARK)
        # The lists are lazy, and are consumed in this order: the last two fill as the rest go by.
        fields = {
            "version": 3,
            **model.extra,
            "subgraphs": map(self._subgraph, model.subgraphs, self.indices),
            "signature_defs": [self._signature(s) for s in model.signatures] or None,
            "metadata": [{"name": n, "buffer": self._buffer(d)} for n, d in metadata] or None,
            "buffers": self.buffers,
            "operator_codes": self._operator_codes(),
        }
        if "metadata_buffer" in fields:
            fields["metadata_buffer"] = tuple(map(self._buffer, model.extra["metadata_buffer"]))
        return Encoder().finish(schema.MODEL, fields, schema.IDENTIFIER)

    def _buffer(self, data: Data | None, movable: bool = False) -> int:
        if data is None:
            return 0
        if id(data) not in self.buffer_indices:
            self.buffer_indices[id(data)] = len(self.buffers)
            moved = movable and self.outside and data.nbytes >= MIN_OUTSIDE_BYTES
            self.buffers.append({"offset": data, "size": data.nbytes} if moved else {"data": data})
        return self.buffer_indices[id(data)]

    def _operator_codes(self) -> Iterator[Fields]:
        required = [(op[0], None, op[1])] if (op := self.model.required_op) else []
        for kind, custom_code, version in (*self.codes, *required):
            number = schema.OPERATORS.number(kind)
            yield {
                "builtin_code": number,
                "version": version,
                "custom_code": custom_code,
                "deprecated_builtin_code": min(number, MAX_DEPRECATED_CODE),
            }

    def _signature(self, signature: ir.Signature) -> Fields:
        indices = self.indices[signature.subgraph]
        return {
            "signature_key": signature.key,
            "subgraph_index": signature.subgraph,
            "inputs": [{"name": n, "tensor_index": indices[t]} for n, t in signature.inputs],
            "outputs": [{"name": n, "tensor_index": indices[t]} for n, t in signature.outputs],
        }

    def _subgraph(self, graph: Subgraph, indices: Indices) -> Fields:
        return {
            **graph.extra,
            "name": graph.name if self.has_names else None,
            "tensors": (self._tensor(tensor, indices) for tensor in graph.tensors),
            "inputs": tuple(indices[tensor] for tensor in graph.inputs),
            "outputs": tuple(indices[tensor] for tensor in graph.outputs),
            "operators": (self._op(op, indices) for op in graph.ops),
        }

    def _tensor(self, tensor: Tensor, indices: Indices) -> Fields:
        fields = {
            "name": tensor.name if self.has_names else None,
            "shape": tensor.shape,
            "buffer": self._buffer(tensor.data, movable=True) or None,
            "type": schema.TYPES.number(tensor.type) or None,
            **tensor.extra,
        }
        if tensor.quantization:
            fields["quantization"] = _quantization(tensor.quantization, indices)
        return fields

    def _op(self, op: Op, indices: Indices) -> Fields:
        code = self.codes.setdefault((op.kind, op.custom_code, op.version), len(self.codes))
        fields = {
            "opcode_index": code or None,
            "inputs": tuple([indices[tensor] for tensor in op.inputs]),
            "outputs": tuple([indices[tensor] for tensor in op.outputs]),
            "intermediates": tuple([indices[tensor] for tensor in op.intermediates]) or None,
            **op.extra,
        }
        for union, names in schema.OPTION_UNIONS.items():
            if op.options_type and op.options_type in names:
                tag = names.number(op.options_type)
                fields[union], fields[f"{union}_type"] = (tag, op.options), tag
        return fields


def _quantization(quantization: ir.Quantization, indices: Indices) -> Fields:
    fields = {
        "scale": quantization.scale,
        "zero_point": quantization.zero_point,
        "quantized_dimension": quantization.axis or None,
        **quantization.extra,
    }
    if blocks := quantization.blocks:
        tag = schema.DETAILS.number(blocks.table)
        details = {
            "scales": indices[blocks.scales],
            "zero_points": indices[blocks.zero_points],
            "block_size": blocks.block_size,
            **blocks.extra,
        }
        fields["details"], fields["details_type"] = (tag, details), tag
    return fields
