"""GATHER from a table as an EMBEDDING_LOOKUP, which dequantizes just the rows that it reads.

A DEQUANTIZE ahead of the GATHER would hold the whole float table in memory on the device.
"""

from tflite_quantizer.transformer.emitter import Emitter
from tflite_quantizer.utils.graph.ir import Op, Tensor
from tflite_quantizer.utils.modelfile.schema import TYPES


def gather_as_lookup(op: Op, version: int, resizes: bool, emitter: Emitter) -> Op:
    """Emits all but the last of the ops, which takes the place and the identity of `op`."""
    table, ids, (output,) = op.required(0), op.required(1), op.outputs

    def last(kind: str, *inputs: Tensor, version: int = 1) -> Op:
        place = op.position
        return Op(kind, inputs, op.outputs, version=version, position=place, identity=op.identity)

    def between(suffix: str, tensor_type: str, shape: tuple[int, ...]) -> Tensor:
        return Tensor(emitter.new_name(output, suffix), tensor_type, shape)

    # The kernel takes a vector of int32.
    is_scalar = not ids.shape and ids.extra.get("has_rank")  # Without that, the rank is unknown.
    if ids.type != "INT32":
        ids = emitter.emit("CAST", [ids], between("ids", "INT32", ids.shape))
    if len(ids.shape) == 1:
        return last("EMBEDDING_LOOKUP", ids, table, version=version)
    flat = emitter.indices(output, "all", [-1])
    vector = emitter.emit("RESHAPE", [ids, flat], between("ids", "INT32", (ids.size,)))
    rows = between("rows", output.type, (ids.size, *table.shape[1:]))
    emitter.emit("EMBEDDING_LOOKUP", [vector, table], rows, version=version)

    if output.shape and not (resizes or -1 in output.signature):
        return last("RESHAPE", rows, emitter.indices(output, "shape", output.shape))
    # The shape is read at run time, since callers resize their inputs.
    shape = emitter.indices(output, "row_shape", table.shape[1:])
    if not is_scalar:
        leading = between("ids_shape", "INT32", (len(ids.shape) or 1,))
        options = {"out_type": TYPES.number("INT32")}
        emitter.emit("SHAPE", [ids], leading, options_type="ShapeOptions", options=options)
        whole = between("shape", "INT32", (leading.size + shape.size,))
        emitter.emit("CONCATENATION", [leading, shape], whole, options_type="ConcatenationOptions")
        shape = whole
    return last("RESHAPE", rows, shape)
