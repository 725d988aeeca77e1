"""The text of the C files. A user's names appear only in escaped string literals."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tflite_quantizer.ops.table import DETECTION_OP
from tflite_quantizer.utils.graph.codes import Array
from tflite_quantizer.utils.graph.ends import End
from tflite_quantizer.utils.graph.ir import Op

VELA_OP = "ethos-u"
C_TYPES = {"FLOAT32": "float", "BOOL": "uint8_t"} | {
    f"{sign}INT{bits}": f"{sign.lower()}int{bits}_t"
    for sign in ("", "U")
    for bits in (8, 16, 32, 64)
}
# The resolver's methods that are not named after their op in camel case.
_METHODS = {
    "BATCH_MATMUL": "BatchMatMul",
    "CUMSUM": "CumSum",
    "PADV2": "PadV2",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM",
}
_SIGNAL_OPS = (
    "Delay", "Energy", "FftAutoScale", "FilterBank", "FilterBankLog", "FilterBankSquareRoot",
    "FilterBankSpectralSubtraction", "Framer", "Irfft", "OverlapAdd", "PCAN", "Rfft", "Stacker",
    "Window",
)  # fmt: skip
CUSTOM_METHODS = {
    DETECTION_OP: "DetectionPostprocess",
    VELA_OP: "EthosU",
    "CIRCULAR_BUFFER": "CircularBuffer",
    **{f"Signal{name}": name for name in _SIGNAL_OPS},
}
NOTICE = "// Written by `tflq export`.\n"


@dataclass(frozen=True)
class Firmware:
    name: str  # A C identifier.
    content: bytes
    ends: Sequence[End]  # In the interpreter's order.
    ops: Sequence[Op]  # One of each kind.
    variables: int
    arena_bytes: int
    arena_origin: str
    vector: Sequence[Array]  # A value for each of the ends, or none.
    vector_origin: str

    def files(self) -> dict[str, str]:
        texts = {".h": self._header(), ".cc": self._model(), "_ops.h": self._resolver()}
        texts |= {"_test.cc": self._test()} if self.vector else {}
        return {
            self.name + ending: NOTICE + "\n".join(lines) + "\n" for ending, lines in texts.items()
        }

    def _labelled(self) -> Iterator[tuple[str, End]]:
        for side in ("input", "output"):
            own = (end for end in self.ends if end.side == side)
            yield from ((f"{side}_{number}", end) for number, end in enumerate(own))

    def _header(self) -> Iterator[str]:
        name, prefix = self.name, self.name.upper()
        yield from ("#pragma once", "", "#include <stdint.h>", "")
        yield f"#define {prefix}_MODEL_BYTES {len(self.content)}"
        yield f"// {self.arena_origin} Align the arena to 16 bytes."
        yield f"#define {prefix}_ARENA_BYTES {self.arena_bytes}"
        yield f"#define {prefix}_RESOURCE_VARIABLES {self.variables}"
        for side in ("input", "output"):
            yield f"#define {prefix}_{side.upper()}S {sum(end.side == side for end in self.ends)}"
        for label, end in self._labelled():
            tensor = end.tensor
            facts = {"NAME": _string(end.name), "TYPE": C_TYPES[tensor.type], "SIZE": tensor.size}
            facts |= {
                "RANK": len(tensor.shape),
                "SHAPE": f"{{{', '.join(map(str, tensor.shape or [1]))}}}",
            }
            yield ""
            if end.grid:
                yield "// real = scale * (code - zero point)"
                facts |= {"SCALE": _float(end.grid[0]), "ZERO_POINT": f"({end.grid[1]})"}
            yield from (f"#define {prefix}_{label.upper()}_{k} {v}" for k, v in facts.items())
        yield from ("", "#ifdef __cplusplus", 'extern "C" {', "#endif", "")
        yield f"extern const unsigned char {name}_model[{prefix}_MODEL_BYTES];"
        if self.vector:
            yield from ("", f"// A first call's inputs, and its outputs {self.vector_origin}.")
            yield from (f"extern {self._declared(label, end)};" for label, end in self._labelled())
        yield from ("", "#ifdef __cplusplus", "}", "#endif")

    def _declared(self, label: str, end: End) -> str:
        return (
            f"const {C_TYPES[end.tensor.type]} {self.name}_test_{label}[{max(end.tensor.size, 1)}]"
        )

    def _model(self) -> Iterator[str]:
        yield from (f'#include "{self.name}.h"', "")
        yield f"alignas(16) const unsigned char {self.name}_model[{len(self.content)}] = {{"
        for at in range(0, len(self.content), 16):
            yield f"  0x{self.content[at : at + 16].hex(' ').replace(' ', ', 0x')},"
        yield "};"

    def _test(self) -> Iterator[str]:
        yield from (f'#include "{self.name}.h"', "", "#include <math.h>")
        for (label, end), values in zip(self._labelled(), self.vector, strict=True):
            is_float = values.dtype.kind == "f"
            words = [_float(x) if is_float else str(int(x)) for x in values.ravel().tolist()]
            yield from ("", f"{self._declared(label, end)} = {{")
            yield from (f"  {', '.join(words[at : at + 8])}," for at in range(0, len(words), 8))
            yield "};"

    def _resolver(self) -> Iterator[str]:
        yield from ("#pragma once", "")
        yield from ('#include "tensorflow/lite/micro/micro_mutable_op_resolver.h"', "")
        yield f"using {self.name}_op_resolver = tflite::MicroMutableOpResolver<{len(self.ops)}>;"
        yield ""
        if own := [_string(op.label) for op in self.ops if not method(op)]:
            yield "// The resolver has room for these custom ops. Add each with AddCustom."
            yield f"#define {self.name.upper()}_CUSTOM_OPS {{{', '.join(own)}}}"
            yield ""
        yield f"inline TfLiteStatus {self.name}_add_ops({self.name}_op_resolver& resolver) {{"
        for name in filter(None, map(method, self.ops)):
            yield f"  if (resolver.Add{name}() != kTfLiteOk) return kTfLiteError;"
        yield from ("  return kTfLiteOk;", "}")


def method(op: Op) -> str | None:
    """None for a custom op that Micro does not bring."""
    if op.kind == "CUSTOM":
        return CUSTOM_METHODS.get(op.label)
    return _METHODS.get(op.kind) or op.kind.title().replace("_", "")


def _string(text: str) -> str:
    """Octal escapes end after three digits, and leave no quote, trigraph or line break."""
    raw = text.encode(errors="backslashreplace")
    safe = re.sub(rb"[^\w .:;/-]", lambda found: b"\\%03o" % found[0][0], raw)
    return f'"{safe.decode()}"'


def _float(value: float) -> str:
    if np.isfinite(value):
        return f"{np.float32(value)!s}f"
    return "NAN" if np.isnan(value) else f"{'-' * (value < 0)}INFINITY"
