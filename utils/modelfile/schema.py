"""The TFLite schema: enums and option tables from the `tflite` package, plus what it lacks."""

import re
from collections.abc import Callable
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from typing import Any

import numpy as np

from tflite_quantizer.utils.errors import ModelError
from tflite_quantizer.utils.modelfile import flatbuffer
from tflite_quantizer.utils.modelfile.flatbuffer import Kind, Numbers, Table, Tables, Union, Vector

IDENTIFIER = b"TFL3"


def _generated(name: str) -> dict[str, Any]:
    """What one module of the `tflite` package defines, if it has that module. Importing the package
    would load nearly 200 of them, which takes a sixth of a small job."""
    if not (package := find_spec("tflite")):
        raise ModuleNotFoundError("No module named 'tflite'", name="tflite")
    spec = PathFinder.find_spec(f"tflite.{name}", package.submodule_search_locations)
    if not (spec and spec.loader):
        return {}
    spec.loader.exec_module(module := module_from_spec(spec))
    return vars(module)


class Enum:
    """Names for an enum's numbers. One that is too new is named like `BuiltinOperator#240`."""

    def __init__(self, enum: str, **newer: int) -> None:
        self.prefix, members = f"{enum}#", vars(_generated(enum)[enum])
        self.numbers = {k: v for k, v in members.items() if not k.startswith("_")} | newer
        self.names = {number: name for name, number in self.numbers.items()}

    def name(self, number: int) -> str:
        return self.names.get(number) or f"{self.prefix}{number}"

    def number(self, name: str) -> int:
        return self.numbers[name] if name in self.numbers else int(name.removeprefix(self.prefix))

    def __contains__(self, name: str) -> bool:
        return name in self.numbers or name.startswith(self.prefix)


OPERATORS = Enum("BuiltinOperator", STABLEHLO_CASE=209)
TYPES = Enum("TensorType", INT2=19, UINT4=20, FLOAT8_E4M3FN=21, FLOAT8_E5M2=22)
DETAILS = Enum("QuantizationDetails", BlockwiseQuantization=2, MultiAxisQuantization=3)
OPTION_UNIONS = {
    "builtin_options": Enum("BuiltinOptions"),
    "builtin_options_2": Enum("BuiltinOptions2", StablehloCaseOptions=23),
}


@cache
def type_bits(tensor_type: str) -> int | None:
    """The width of one element, or None for types such as STRING that have none."""
    digits = re.match(r"(?:U?INT|B?FLOAT|COMPLEX)(\d+)", tensor_type)
    return int(digits[1]) if digits else 8 if tensor_type == "BOOL" else None


def numpy_type(tensor_type: str) -> np.dtype[Any]:
    if tensor_type == "BFLOAT16":
        # The import teaches NumPy the name. It takes longer than most models take to quantize.
        import ml_dtypes  # noqa: F401
    return np.dtype(tensor_type.lower())


BOOL, I8, U8, I32, U32, U64 = map(flatbuffer.Scalar, "?bBiIQ")
TEXT, INTS, BYTES = flatbuffer.Text(), Numbers("i"), Vector("u1")

# (slot, name, kind) of the option fields that `tflite` has no builder function for.
_UNLISTED_OPTIONS: dict[str, list[tuple[int, str, Kind]]] = {
    "FullyConnectedOptions": [(5, "quant_spec", Numbers("B"))],
    "ResizeBilinearOptions": [(0, "new_height", I32), (1, "new_width", I32)],
    "StablehloCaseOptions": [(0, "branch_subgraph_indices", INTS)],
}


class _Probe:
    """Stands in for a builder, so that a builder function returns the call that it would make."""

    call: tuple[str, int]

    def __getattr__(self, method: str) -> Callable[..., None]:
        return lambda first, *_: setattr(self, "call", (method, first))

    def __call__(self, builder_function: Callable[..., Any]) -> tuple[str, int]:
        builder_function(self, 0)
        return self.call


@cache
def options_table(name: str) -> Table:
    """An options table, with its fields learnt from the `tflite` package's builder functions."""
    functions = _generated(name)
    fields = {slot: (field, kind) for slot, field, kind in _UNLISTED_OPTIONS.get(name, ())}
    for function_name, function in functions.items():
        if (field := function_name.removeprefix(f"{name}Add")) == function_name:
            continue
        method, slot = _Probe()(function)
        kind: Kind = TEXT
        if code := flatbuffer.SCALAR_CODES.get(method.removeprefix("Prepend").removesuffix("Slot")):
            kind = flatbuffer.Scalar(code)
        elif start_vector := functions.get(f"{name}Start{field}Vector"):
            kind = Numbers({1: "B", 2: "h", 4: "i", 8: "q"}[_Probe()(start_vector)[1]])
        fields[slot] = (re.sub(r"(?<!^)(?=[A-Z])", "_", field).lower(), kind)
    return Table(name, dict(fields[slot] for slot in range(len(fields))), plain=True)


def _options(union: str) -> Union:
    return Union(cache(lambda tag: options_table(OPTION_UNIONS[union].name(tag))))


def _one_of(what: str, *tables: Table) -> Union:
    def table_for(tag: int) -> Table:
        if tag > len(tables):
            raise ModelError(f"{what} {tag} is newer than this tflite-quantizer; upgrade it")
        return tables[tag - 1]

    return Union(table_for)


def _table(table_name: str, /, **fields: Kind) -> Table:
    return Table(table_name, fields)


# The tables of schema.fbs, with their fields in slot order.
# fmt: off
_BLOCK_FIELDS = {"scales": I32, "zero_points": I32, "block_size": I32}
_DETAILS = _one_of(
    "quantization scheme",
    _table("CustomQuantization", custom=BYTES),
    _table("BlockwiseQuantization", **_BLOCK_FIELDS, block_shape=INTS),
    _table("MultiAxisQuantization", **_BLOCK_FIELDS, quantized_dimensions=INTS),
)
QUANTIZATION = _table(
    "QuantizationParameters",
    min=Vector("<f4"), max=Vector("<f4"), scale=Vector("<f4"), zero_point=Vector("<i8"),
    details_type=U8, details=_DETAILS, quantized_dimension=I32,
)
_SPARSE_INDICES = _one_of(
    "sparse index type", *(_table("IndexVector", values=Vector(t)) for t in ("<i4", "<u2", "u1"))
)
_DIMENSION = _table(
    "DimensionMetadata",
    format=I8, dense_size=I32,
    array_segments_type=U8, array_segments=_SPARSE_INDICES,
    array_indices_type=U8, array_indices=_SPARSE_INDICES,
)
SPARSITY = _table(
    "SparsityParameters", traversal_order=INTS, block_map=INTS, dim_metadata=Tables(_DIMENSION)
)
_VARIANT = _table("VariantSubType", shape=INTS, type=I8, has_rank=BOOL)
TENSOR = _table(
    "Tensor",
    shape=INTS, type=I8, buffer=U32, name=TEXT, quantization=QUANTIZATION, is_variable=BOOL,
    sparsity=SPARSITY, shape_signature=INTS, has_rank=BOOL, variant_tensors=Tables(_VARIANT),
    external_buffer=U32,
)
OPERATOR = _table(
    "Operator",
    opcode_index=U32, inputs=INTS, outputs=INTS,
    builtin_options_type=U8, builtin_options=_options("builtin_options"),
    custom_options=BYTES, custom_options_format=I8,
    mutating_variable_inputs=Numbers("?"), intermediates=INTS,
    large_custom_options_offset=flatbuffer.FilePosition(), large_custom_options_size=U64,
    builtin_options_2_type=U8, builtin_options_2=_options("builtin_options_2"),
    debug_metadata_index=I32,
)
SUBGRAPH = _table(
    "SubGraph",
    tensors=Tables(TENSOR), inputs=INTS, outputs=INTS, operators=Tables(OPERATOR), name=TEXT,
    debug_metadata_index=I32,
)
_CODE = _table(
    "OperatorCode", deprecated_builtin_code=I8, custom_code=TEXT, version=I32, builtin_code=I32
)
_TENSOR_MAPS = Tables(_table("TensorMap", name=TEXT, tensor_index=U32))
_SIGNATURE = _table(
    "SignatureDef",
    inputs=_TENSOR_MAPS, outputs=_TENSOR_MAPS, signature_key=TEXT, deprecated_tag=TEXT,
    subgraph_index=U32,
)
_EXTERNAL = _table("ExternalBuffer", id=U32, group=U32, offset=U64, length=U64, packing=TEXT)
MODEL = _table(
    "Model",
    version=U32, operator_codes=Tables(_CODE), subgraphs=Tables(SUBGRAPH), description=TEXT,
    buffers=Tables(_table("Buffer", data=BYTES, offset=flatbuffer.FilePosition(), size=U64)),
    metadata_buffer=INTS, metadata=Tables(_table("Metadata", name=TEXT, buffer=U32)),
    signature_defs=Tables(_SIGNATURE),
    external_buffer_groups=Tables(_table("ExternalBufferGroup", name=TEXT)),
    external_buffers=Tables(_EXTERNAL),
)
# fmt: on
