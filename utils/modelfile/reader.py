"""From the bytes of a `.tflite` file to a `Model` whose constants are views of those bytes."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, TypeVar

from tflite_quantizer.utils.errors import ModelError, damaged_model
from tflite_quantizer.utils.graph import ir
from tflite_quantizer.utils.graph.ir import Model, Op, Quantization, Signature, Subgraph, Tensor
from tflite_quantizer.utils.modelfile import schema
from tflite_quantizer.utils.modelfile.archive import find_archive
from tflite_quantizer.utils.modelfile.flatbuffer import Decoder
from tflite_quantizer.utils.modelfile.identify import describe_file
from tflite_quantizer.utils.modelfile.structure import check_structure
from tflite_quantizer.utils.system.mapping import Bytes, release
from tflite_quantizer.utils.text import quoted

Fields = dict[str, Any]
T = TypeVar("T")


def read_model(
    data: Bytes,
    name: str = "the model",
    open_group: Callable[[str], Bytes] | None = None,
    check: Callable[[Model], None] = lambda model: None,
) -> Model:
    """Parse and check a model. `name` is for error messages.

    With `open_group`, which finds external buffers by their group's name, they become constants.
    `check` may look for further damage, and raise ValueError.
    """
    if data[4:8].tobytes() != schema.IDENTIFIER:
        raise ModelError(f"{name} is {describe_file(data)}")
    try:
        check(model := _model(Decoder(data), open_group))
        return model
    except ModelError as error:
        raise ModelError(f"{name}: {error}") from None
    except (struct.error, ValueError, IndexError) as error:
        cause = "an offset points outside the file" if isinstance(error, struct.error) else error
        raise damaged_model(name, cause) from None
    finally:
        release(data)


def _at(items: Sequence[T], index: int, what: str) -> T:
    if not 0 <= index < len(items):
        raise IndexError(f"there is no {what} {index}")
    return items[index]


def _buffers(tables: Sequence[Fields], file: Decoder) -> list[Bytes | None]:
    """Buffers that name the same bytes outside the flatbuffer become one object."""
    outside = cache(file.outside)
    found = (
        t["data"] if len(t.get("data", ())) else outside(t.get("offset", 0), t.get("size", 0))
        for t in tables
    )
    return [data if data is not None and data.size else None for data in found] or [None]


def _model(file: Decoder, open_group: Callable[[str], Bytes] | None) -> Model:
    fields = file.root(schema.MODEL)
    buffers = _buffers(fields.pop("buffers", ()), file)
    if open_group and fields.get("external_buffers"):
        from tflite_quantizer.utils.modelfile.external import take_in  # Few models have any.

        take_in(fields, buffers, open_group)
    codes = fields.pop("operator_codes", ())
    graphs = tuple(_subgraph(graph, buffers, codes, file) for graph in fields.pop("subgraphs", ()))
    if not graphs:
        raise ValueError("it has no subgraph")
    signatures = tuple(_signature(entry, graphs) for entry in fields.pop("signature_defs", ()))
    metadata = tuple(
        (entry.get("name", ""), _at(buffers, entry.get("buffer", 0), "buffer"))
        for entry in fields.pop("metadata", ())
    )
    if "metadata_buffer" in fields:
        fields["metadata_buffer"] = [_at(buffers, i, "buffer") for i in fields["metadata_buffer"]]
    model = Model(graphs, signatures, metadata, find_archive(file.data, file.reach), fields)
    check_structure(model, file.data.size)
    return model


def _signature(fields: Fields, graphs: Sequence[Subgraph]) -> Signature:
    index = fields.get("subgraph_index", 0)
    tensors = _at(graphs, index, "subgraph").tensors
    inputs, outputs = (
        tuple(
            (entry.get("name", ""), _at(tensors, entry.get("tensor_index", 0), "tensor"))
            for entry in fields.get(side, ())
        )
        for side in ("inputs", "outputs")
    )
    for named, edge in ((inputs, graphs[index].inputs), (outputs, graphs[index].outputs)):
        if strays := {tensor for _, tensor in named}.difference(edge):
            name = min(tensor.name for tensor in strays)
            raise ValueError(f"{quoted(name)} of a signature is no input or output")
    return Signature(fields.get("signature_key"), index, inputs, outputs)


def _subgraph(
    fields: Fields, buffers: Sequence[Bytes | None], codes: Sequence[Fields], file: Decoder
) -> Subgraph:
    tensors = [_tensor(tensor, buffers) for tensor in fields.pop("tensors", ())]
    unlinked = tuple(tensors)
    for index, tensor in enumerate(unlinked):
        if tensor.quantization and tensor.quantization.extra.get("details"):
            tensors[index] = replace(tensor, quantization=_link(tensor.quantization, unlinked))
    operators = enumerate(fields.pop("operators", ()))
    ops = tuple(_op(op, position, tensors, codes, file) for position, op in operators)
    inputs, outputs = (_tensors(fields.pop(side, ()), tensors) for side in ("inputs", "outputs"))
    return Subgraph(fields.pop("name", None), tuple(tensors), inputs, outputs, ops, fields)


def _tensors(indices: Sequence[int], tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple([_at(tensors, index, "tensor") for index in indices])


def _tensor(fields: Fields, buffers: Sequence[Bytes | None]) -> Tensor:
    buffer = fields.pop("buffer", 0)
    quantization = None
    stored = fields.get("quantization")
    # Converters give float tensors a table with no scales, which stays among the extras.
    if stored and (len(stored.get("scale", ())) or stored.get("details")):
        del fields["quantization"]
        scale, zero_point = stored.pop("scale", None), stored.pop("zero_point", None)
        axis = stored.pop("quantized_dimension", 0)
        quantization = Quantization(scale, zero_point, axis, None, stored)
    name, type_name = fields.pop("name", ""), schema.TYPES.name(fields.pop("type", 0))
    data = _at(buffers, buffer, "buffer") if buffer else None
    return Tensor(name, type_name, fields.pop("shape", ()), data, quantization, fields)


def _link(quantization: Quantization, tensors: Sequence[Tensor]) -> Quantization:
    """Turn the tensor indices inside blockwise details into tensors."""
    extra = dict(quantization.extra)
    tag, details = extra["details"]
    table = schema.DETAILS.name(tag)
    if table == "CustomQuantization":
        return quantization
    del extra["details"], extra["details_type"]
    scales, zero_points = (
        None if (index := details.pop(name, 0)) < 0 else _at(tensors, index, "tensor")
        for name in ("scales", "zero_points")
    )
    blocks = ir.Blocks(scales, details.pop("block_size", 0), zero_points, table, details)
    return replace(quantization, blocks=blocks, extra=extra)


def _op(
    fields: Fields, position: int, tensors: Sequence[Tensor], codes: Sequence[Fields], file: Decoder
) -> Op:
    code = _at(codes, fields.pop("opcode_index", 0), "operator code")
    # Old files have only the one-byte field, and newer ones cap that at 127.
    number = max(code.get("builtin_code", 0), code.get("deprecated_builtin_code", 0))
    options_type, options = None, {}
    for union, names in schema.OPTION_UNIONS.items():
        if stored := fields.pop(union, None):
            options_type, options = names.name(stored[0]), stored[1]
            del fields[f"{union}_type"]
    if offset := fields.pop("large_custom_options_offset", 0):
        size = fields.get("large_custom_options_size", 0)
        fields["large_custom_options_offset"] = file.outside(offset, size)
    return Op(
        schema.OPERATORS.name(number),
        tuple([None if i == -1 else _at(tensors, i, "tensor") for i in fields.pop("inputs", ())]),
        _tensors(fields.pop("outputs", ()), tensors),
        options_type,
        options,
        code.get("version", 1),
        code.get("custom_code"),
        _tensors(fields.pop("intermediates", ()), tensors),
        position,
        fields,
    )
