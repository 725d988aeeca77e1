"""Gives each tensor its format, and converts it where a reader takes another."""

from dataclasses import replace

from tflite_quantizer.planning.formats import Format, Formats, is_conversion
from tflite_quantizer.targets.versions import dequantize_version
from tflite_quantizer.transformer.emitter import Emitter
from tflite_quantizer.transformer.encoding import Encodings
from tflite_quantizer.utils.graph.ir import Op, Tensor

Key = tuple[Tensor, Format | None]
"""One version of a tensor of the source model. None is the float one."""

_KEPT_EXTRAS = ("shape_signature", "has_rank", "is_variable")


def in_format(tensor: Tensor, given: Format, name: str) -> Tensor:
    extra = {key: tensor.extra[key] for key in _KEPT_EXTRAS if key in tensor.extra}
    return Tensor(name, given.type, tensor.shape, None, given.quantization(), extra)


class Converter:
    def __init__(self, emitter: Emitter, formats: Formats, encodings: Encodings) -> None:
        self.emitter, self.formats, self.encodings = emitter, formats, encodings
        graph = self.graph = emitter.graph
        self.constants = emitter.constants
        self.home: dict[Tensor, Format | None] = {}  # The format that each tensor is made in.
        self.ready: dict[Key, Tensor] = {}
        # The version that is a graph output keeps the tensor's name, or else the first one made.
        self.named = {t: formats.read.get((graph, i)) for i, t in enumerate(graph.outputs)}
        # The outputs of the source model's own QUANTIZE ops, to be reused for those versions.
        self.reserved: dict[Key, Tensor] = {}
        self.same_as: dict[Tensor, Tensor] = {}
        for op in graph.ops:
            if op.kind == "QUANTIZE" and is_conversion(op):
                self.reserved.setdefault((op.operands[0], Format.of(op.outputs[0])), op.outputs[0])
        self.inputs = tuple(self._input(tensor) for tensor in graph.inputs)

    def _input(self, tensor: Tensor) -> Tensor:
        given = self.home[tensor] = self.formats.made.get(tensor)
        self.ready[tensor, given] = in_format(tensor, given, tensor.name) if given else tensor
        return self.ready[tensor, given]

    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(
            self._get(tensor, self.formats.read.get((self.graph, index)))
            for index, tensor in enumerate(self.graph.outputs)
        )

    def connect(self, op: Op) -> Op:
        """`op` on the versions of its tensors that the plan gives it."""
        read, inputs = self.formats.read, list(op.inputs)
        for index, tensor in enumerate(op.inputs):
            if tensor is None:
                continue
            given = read.get((op, index))
            if given and tensor in self.constants:
                is_divisor = op.kind == "DIV" and index > 0
                inputs[index] = self._constant(tensor, given, nonzero=is_divisor)
            else:
                inputs[index] = self._get(tensor, given)
        for tensor in op.outputs:
            self.home[tensor] = self.formats.made.get(tensor)
        outputs = tuple(self._version(tensor, self.home[tensor]) for tensor in op.outputs)
        return replace(op, inputs=tuple(inputs), outputs=outputs)

    def keep_conversion(self, op: Op) -> None:
        """Treat a QUANTIZE or DEQUANTIZE in the source as another version of its input."""
        (source,), (result,) = op.operands, op.outputs
        if op.kind == "DEQUANTIZE":
            given = self.home[result] = Format.of(source)
            self.ready[result, given] = self._get(source, None)
        elif (version := self._get(source, Format.of(result))) is not result:
            self.same_as[result] = version

    def _version(self, tensor: Tensor, given: Format | None) -> Tensor:
        """A tensor for a version that an op is about to make."""
        owns_name = self.named.get(tensor, self.home[tensor]) == given
        if (tensor, given) in self.reserved:
            version = self.reserved[tensor, given]
        elif given is None:
            name = tensor.name if owns_name else self.emitter.new_name(tensor, "float32")
            version = tensor if owns_name else replace(tensor, name=name)
        else:
            name = tensor.name if owns_name else self.emitter.new_name(tensor, given.type.lower())
            version = in_format(tensor, given, name)
        self.ready[tensor, given] = version
        return version

    def _get(self, tensor: Tensor, wanted: Format | None) -> Tensor:
        """A version of a tensor. None gives the tensor's type in the source model."""
        if tensor in self.same_as:
            return self.same_as[tensor]
        if (tensor, wanted) in self.ready:
            return self.ready[tensor, wanted]
        if wanted and tensor in self.constants:
            return self._constant(tensor, wanted)
        if tensor not in self.home:  # A constant or a variable.
            self.home[tensor], self.ready[tensor, None] = None, tensor
            return self._get(tensor, wanted)
        source = self.home[tensor]
        # Only int8 converts to and from uint8 on every runtime.
        for side in (source, wanted):
            if side and side.type == "UINT8" and side.as_type("INT8") not in (source, wanted):
                source = side.as_type("INT8")
                break
        codes = self._get(tensor, source)
        if wanted is None:
            kind, needed = "DEQUANTIZE", dequantize_version(codes.type)
        else:
            kind, needed = "QUANTIZE", 2 if wanted.type == "INT16" else 1
        return self.emitter.emit(kind, [codes], self._version(tensor, wanted), version=needed)

    def _constant(self, tensor: Tensor, given: Format, nonzero: bool = False) -> Tensor:
        key = (tensor, given, nonzero)
        if key not in self.emitter.made:
            is_output = tensor in self.named and self.named[tensor] == given
            name = tensor.name if is_output else self.emitter.new_name(tensor, given.type.lower())
            codes = self.encodings.constant(self.constants[tensor], given, nonzero)
            self.emitter.made[key] = replace(in_format(tensor, given, name), data=codes)
        return self.emitter.made[key]
