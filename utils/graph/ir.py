"""A model in memory.

Tensors and ops are immutable and compared by identity: names are labels that may repeat, and
indices exist only in files. A pass builds new objects for what it changes and shares the rest.
`extra` holds the fields that nothing here interprets, which are written back as they were read.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tflite_quantizer.utils.errors import ModelError
from tflite_quantizer.utils.system.threads import Task

Sink = Callable[["Pending", int, NDArray[Any]], None]
"""Receives a part of a pending array, with the byte offset at which it belongs."""


@dataclass(frozen=True, eq=False, slots=True)
class Pending:
    """An array of known size that `tasks` computes, part by part, while the file is written.

    Arrays that come out of one computation, such as codes and scales, have equal `tasks`.
    """

    nbytes: int
    tasks: Callable[[Sink], Iterable[Task]]


Data = NDArray[Any] | Pending
"""Holders of one and the same object share its bytes in the file."""


@dataclass(frozen=True, eq=False, slots=True)
class Blocks:
    """Scales for blocks of a tensor, which live in tensors of their own."""

    scales: "Tensor | None"
    block_size: int
    zero_points: "Tensor | None" = None
    table: str = "BlockwiseQuantization"
    extra: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False, slots=True)
class Quantization:
    """real = scale * (code - zero_point), with float32 scales and int64 zero points."""

    scale: Data | None = None
    zero_point: Data | None = None
    axis: int = 0
    blocks: Blocks | None = None
    extra: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False, slots=True)
class Tensor:
    name: str
    type: str
    shape: tuple[int, ...]
    data: Data | None = None
    quantization: Quantization | None = None
    extra: Mapping[str, Any] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_variable(self) -> bool:
        return bool(self.extra.get("is_variable"))

    @property
    def signature(self) -> tuple[int, ...]:
        """The shape, with -1 for each dimension that is chosen at run time."""
        return self.extra.get("shape_signature") or self.shape


@dataclass(frozen=True, eq=False, slots=True)
class Op:
    """An operator. `kind` is the schema's name for it, and an omitted operand is None."""

    kind: str
    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor, ...]
    options_type: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    version: int = 1
    custom_code: str | None = None
    intermediates: tuple[Tensor, ...] = ()
    position: int | None = None  # In the source file. None for an op that a pass added.
    extra: Mapping[str, Any] = field(default_factory=dict)
    # Copied by `replace`, so an edited op is still known as the op that it was.
    identity: int = field(default_factory=itertools.count().__next__)

    @property
    def label(self) -> str:
        return self.custom_code or self.kind

    @property
    def operands(self) -> list[Tensor]:
        return [tensor for tensor in self.inputs if tensor is not None]

    @property
    def callees(self) -> list[int]:
        """The subgraphs that this op runs."""
        if self.options_type not in SUBGRAPH_OPTIONS:
            return []
        fields = (self.options.get(name, 0) for name in SUBGRAPH_OPTIONS[self.options_type])
        return [index for indices in fields for index in np.ravel(indices).tolist()]

    def operand(self, index: int) -> Tensor | None:
        """An input that may be omitted, also by a list that ends early."""
        return self.inputs[index] if index < len(self.inputs) else None

    def required(self, index: int) -> Tensor:
        if (tensor := self.operand(index)) is None:
            raise ModelError(f"a {self.label} op lacks its operand {index}; the model is damaged")
        return tensor

    def with_operands(self, new: Mapping[int, Tensor]) -> "Op":
        count = max(len(self.inputs), max(new, default=0) + 1)
        return replace(self, inputs=tuple([new.get(i) or self.operand(i) for i in range(count)]))


SUBGRAPH_OPTIONS = {
    "CallOptions": ("subgraph",),
    "CallOnceOptions": ("init_subgraph_index",),
    "IfOptions": ("then_subgraph_index", "else_subgraph_index"),
    "WhileOptions": ("cond_subgraph_index", "body_subgraph_index"),
    "StableHLOCompositeOptions": ("decomposition_subgraph_index",),
    "StablehloCaseOptions": ("branch_subgraph_indices",),
    "StablehloReduceOptions": ("body_subgraph_index",),
    "StablehloReduceWindowOptions": ("body_subgraph_index",),
    "StablehloScatterOptions": ("update_computation_subgraph_index",),
    "StablehloSortOptions": ("comparator_subgraph_index",),
    "StablehloWhileOptions": ("cond_subgraph_index", "body_subgraph_index"),
}


@dataclass(frozen=True, eq=False, slots=True)
class Subgraph:
    """Ops in the order in which they run."""

    name: str | None
    tensors: tuple[Tensor, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    ops: tuple[Op, ...]
    extra: Mapping[str, Any] = field(default_factory=dict)

    def with_ops(self, ops: Iterable[Op], **changes: Any) -> "Subgraph":
        """A copy that runs `ops` and lists just the tensors in use, the old ones first."""
        graph = replace(self, ops=tuple(ops), **changes)
        used = dict.fromkeys(graph._used_tensors())
        ordered = dict.fromkeys(tensor for tensor in self.tensors if tensor in used) | used
        return replace(graph, tensors=tuple(ordered))

    def _used_tensors(self) -> Iterator[Tensor]:
        yield from self.inputs + self.outputs
        for op in self.ops:
            for tensor in op.inputs + op.outputs + op.intermediates:
                if tensor is None:
                    continue
                yield tensor
                if tensor.quantization and (blocks := tensor.quantization.blocks):
                    yield from filter(None, (blocks.scales, blocks.zero_points))


Port = tuple[Op | Subgraph, int]
"""A place where a tensor is read: an op's operand, or a subgraph's output."""


@dataclass(frozen=True, slots=True)
class Signature:
    """Names for a subgraph's inputs and outputs."""

    key: str | None
    subgraph: int
    inputs: tuple[tuple[str, Tensor], ...]
    outputs: tuple[tuple[str, Tensor], ...]


@dataclass(frozen=True, eq=False)
class Model:
    subgraphs: tuple[Subgraph, ...]
    signatures: tuple[Signature, ...] = ()
    metadata: tuple[tuple[str, NDArray[np.uint8] | None], ...] = ()
    archive: bytes | None = None  # The zip of labels that may follow the flatbuffer.
    extra: Mapping[str, Any] = field(default_factory=dict)
    required_op: tuple[str, int] | None = None  # A kind and a version, listed though unused.

    def ops(self) -> Iterator[Op]:
        return (op for graph in self.subgraphs for op in graph.ops)

    def tensors(self) -> Iterator[Tensor]:
        return (tensor for graph in self.subgraphs for tensor in graph.tensors)

    def constant_bytes(self) -> int:
        """The size of all constants, with shared data counted once."""
        sizes = {id(t.data): t.data.nbytes for t in self.tensors() if t.data is not None}
        return sum(sizes.values())

    def entry_points(self) -> tuple[Signature, ...]:
        """The signatures, or without any the main subgraph under its tensors' names."""
        main = self.subgraphs[0]
        inputs, outputs = (tuple((t.name, t) for t in side) for side in (main.inputs, main.outputs))
        return self.signatures or (Signature(None, 0, inputs, outputs),)
