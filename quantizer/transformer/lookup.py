"""GATHER from a table as an EMBEDDING_LOOKUP, which dequantizes just the rows that it reads.

A DEQUANTIZE ahead of the GATHER would hold the whole float table in memory on the device.
"""

from tflite_quantizer.transformer.emitter import Rewriter
from tflite_quantizer.utils.graph.ir import Op, Tensor
from tflite_quantizer.utils.modelfile.schema import TYPES


def gather_as_lookup(op: Op, version: int, rewriter: Rewriter) -> None:
    table, ids, (output,) = op.required(0), op.required(1), op.outputs

    def between(suffix: str, tensor_type: str, shape: tuple[int, ...]) -> Tensor:
        return Tensor(rewriter.new_name(output, suffix), tensor_type, shape)

    # The kernel takes a vector of int32.
    if ids.type != "INT32":
        ids = rewriter.emit("CAST", [ids], between("ids", "INT32", ids.shape))
    if len(ids.shape) == 1:
        rewriter.emit(
            "EMBEDDING_LOOKUP", [ids, table], output, version=version, position=op.position
        )
        return
    vector = rewriter.emit(
        "RESHAPE",
        [ids, rewriter.indices(output, "all", [-1])],
        between("ids", "INT32", (ids.size,)),
    )
    rows = between("rows", output.type, (ids.size, *table.shape[1:]))
    rewriter.emit("EMBEDDING_LOOKUP", [vector, table], rows, version=version)

    # The shape is read at run time, since callers resize their inputs.
    shape = rewriter.indices(output, "row_shape", table.shape[1:])
    if ids.shape:
        leading = rewriter.emit(
            "SHAPE",
            [ids],
            between("ids_shape", "INT32", (len(ids.shape),)),
            options_type="ShapeOptions",
            options={"out_type": TYPES.number("INT32")},
        )
        whole = between("shape", "INT32", (leading.size + shape.size,))
        shape = rewriter.emit(
            "CONCATENATION", [leading, shape], whole, options_type="ConcatenationOptions"
        )
    rewriter.emit("RESHAPE", [rows, shape], output, position=op.position)
