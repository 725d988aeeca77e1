"""Removes what costs time and does nothing. The float outputs stay exactly as they were."""

from collections.abc import Callable, Container
from dataclasses import replace

import numpy as np

from tflite_quantizer.ops.constants import find_constants, integers
from tflite_quantizer.ops.table import SAME_PADDING, VALID_PADDING, fused_activation, row_of
from tflite_quantizer.utils.graph.edit import GraphEditor
from tflite_quantizer.utils.graph.index import GraphIndex
from tflite_quantizer.utils.graph.ir import Model, Op, Tensor


class _Tidier(GraphEditor):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.index, self.constants = GraphIndex(*model.subgraphs), find_constants(model)
        self.bypassed: set[int] = set()  # By identity. They go once they have no reader left.
        self.successors: dict[Tensor, Tensor] = {}  # What is read in place of a tensor.

    def maker(self, tensor: Tensor | None, *kinds: str) -> Op | None:
        """The op that computes a float tensor, as edited so far, if it is of one of the kinds."""
        op = self.index.producers.get(tensor) if tensor and tensor.type == "FLOAT32" else None
        return (
            self.current(op) if op and op.kind in kinds and tensor not in self.constants else None
        )

    def read_instead(self, op: Op, old: Tensor, new: Tensor) -> None:
        inputs = self.current(op).inputs
        self.edited[op] = replace(
            self.current(op), inputs=tuple(new if t is old else t for t in inputs)
        )
        self.successors[old] = new
        self.bypassed.add(self.index.producers[old].identity)


def _fold_padding(op: Op, tidier: _Tidier) -> None:
    """A PAD ahead of a convolution that would pad just so for itself."""
    padded = tidier.current(op).required(0)
    if not (pad := tidier.maker(padded, "PAD")) or op.options.get("padding") != VALID_PADDING:
        return
    source, wanted = pad.required(0), [0, 0]
    for axis, side in enumerate(
        "hw" if len(source.shape) == len(op.required(1).shape) == 4 else "", 1
    ):
        stride, dilation = (
            op.options[f"stride_{side}"],
            op.options.get(f"dilation_{side}_factor", 1),
        )
        if stride > 1 and source.signature[axis] < 0:
            return
        reach = (op.required(1).shape[axis] - 1) * dilation + 1
        total = max(reach - (source.shape[axis] % stride or stride), 0)
        wanted += [total // 2, total - total // 2]
    if integers(pad.operand(1)) == [*wanted, 0, 0] and len(wanted) == 6:
        tidier.read_instead(op, padded, source)
        tidier.set_output(op, op.outputs[0], padding=SAME_PADDING)


def _skip_reshape(op: Op, tidier: _Tidier) -> None:
    """Of a chain of reshapes only the last counts."""
    between = tidier.current(op).required(0)
    if earlier := tidier.maker(between, "RESHAPE", "SQUEEZE", "EXPAND_DIMS"):
        tidier.read_instead(op, between, earlier.required(0))


def _merge_transposes(op: Op, tidier: _Tidier) -> None:
    between = tidier.current(op).required(0)
    if not (earlier := tidier.maker(between, "TRANSPOSE")):
        return
    first, second = integers(earlier.operand(1)), integers(op.operand(1))
    if not (first and second and sorted(first) == sorted(second) == list(range(len(first)))):
        return
    order, (result,) = [first[axis] for axis in second], op.outputs
    tidier.read_instead(op, between, earlier.required(0))
    tidier.set_operand(op, 1, tidier.constant(result, "order", np.array(order, "<i4")))
    for user in tidier.index.users[result] if order == sorted(order) else ():
        tidier.read_instead(user, result, earlier.required(0))


def _restore_prelu(op: Op, tidier: _Tidier) -> None:
    """where(x > 0, x, slope * x), as PyTorch exports PRELU. No fast backend takes the three ops."""
    condition, x, product = tidier.current(op).operands
    test, scaling = tidier.index.producers.get(condition), tidier.maker(product, "MUL")
    if not (test and scaling and test.kind in ("GREATER", "GREATER_EQUAL")) or fused_activation(
        scaling
    ):
        return
    tested, zero = tidier.current(test).operands
    slopes = [tensor for tensor in scaling.operands if tensor is not x]
    if tested is not x or len(slopes) != 1 or not {zero, *slopes} <= tidier.constants.keys():
        return
    is_by_channel = (
        slopes[0].size == max(slopes[0].shape[-1:], default=1) == x.shape[-1:][0]
        if x.shape
        else False
    )
    if (
        is_by_channel
        and op.outputs[0].shape == x.shape
        and tidier.constants[zero].extent() == (0, 0)
    ):
        slope = tidier.constant(slopes[0], "slope", tidier.constants[slopes[0]].floats().ravel())
        tidier.edited[op] = Op(
            "PRELU", (x, slope), op.outputs, position=op.position, identity=op.identity
        )
        tidier.bypassed |= {test.identity, scaling.identity}


# For an op: the kinds of op ahead of it that may go, and the rewrite.
_REWRITES: dict[str, tuple[tuple[str, ...], Callable[[Op, _Tidier], None]]] = {
    "CONV_2D": (("PAD",), _fold_padding),
    "DEPTHWISE_CONV_2D": (("PAD",), _fold_padding),
    "RESHAPE": (("RESHAPE", "SQUEEZE", "EXPAND_DIMS"), _skip_reshape),
    "TRANSPOSE": (("TRANSPOSE",), _merge_transposes),
    "SELECT": (("GREATER", "GREATER_EQUAL"), _restore_prelu),
    "SELECT_V2": (("GREATER", "GREATER_EQUAL"), _restore_prelu),
}


def tidied(model: Model, spared: Container[str]) -> tuple[Model, dict[Tensor, Tensor]]:
    """The model, and what is now read in place of which tensor. Ops of `spared` kinds stay."""
    made_by: dict[Tensor | None, str] = {}
    work = []
    for op in model.ops():
        kinds, rewrite = _REWRITES.get(op.kind, ((), None))
        if (
            rewrite
            and (kind := made_by.get(op.inputs[0], "")) in kinds
            and kind not in spared
            and op.kind not in spared
        ):
            work.append((rewrite, op))
        if op.outputs:
            made_by[op.outputs[0]] = op.kind
    if not work:
        return model, {}
    tidier = _Tidier(model)
    for rewrite, op in work:
        rewrite(op, tidier)
    return tidier.finish(
        lambda op: op.identity in tidier.bypassed or row_of(op).layout
    ), tidier.successors
