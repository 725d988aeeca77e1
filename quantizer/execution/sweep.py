"""Runs a subgraph on all samples a few ops at a time, so that memory follows those ops.

Each stage is a small model of its own. What later stages need waits on disk.
"""

import math
from collections import deque
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tflite_quantizer.data.calls import Call
from tflite_quantizer.execution.resizing import Shapes, new_shapes, resized, short_inputs
from tflite_quantizer.execution.runtime import RunError, Runner
from tflite_quantizer.ops.constants import is_layout
from tflite_quantizer.utils.graph.codes import Array
from tflite_quantizer.utils.graph.ir import Model, Op, Signature, Subgraph, Tensor
from tflite_quantizer.utils.modelfile.schema import numpy_type, type_bits
from tflite_quantizer.utils.system.spool import Spool

# Weights and activations. Larger stages take more memory and less disk.
STAGE_BYTES = 48 << 20
# With few samples, loading is most of the time. Stages of half the size then reuse their pages.
FEW_SAMPLES = 4

Values = dict[Tensor, Array]

_EMPTY = Subgraph(None, (), (), (), ())
STATE_TYPES = ("RESOURCE", "VARIANT")


def nameless_entry(index: int, graph: Subgraph) -> Signature:
    inputs, outputs = (tuple((t.name, t) for t in side) for side in (graph.inputs, graph.outputs))
    return Signature(None, index, inputs, outputs)


def standalone(
    model: Model, graph: Subgraph, beside: Iterable[Signature] = (), shapes: Shapes | None = None
) -> Runner:
    """`graph` as the main subgraph of a model that holds only what it and `beside` call. `shapes`
    has those of inputs that are fed at another length."""
    graphs, signatures = [*model.subgraphs], []
    for entry in beside:
        if entry.subgraph == 0:  # Its place is taken.
            graphs.append(graphs[0])
            entry = replace(entry, subgraph=len(graphs) - 1)
        signatures.append(entry)
    graphs[0] = graph
    needed, unvisited = set(), [0, *(entry.subgraph for entry in signatures)]
    while unvisited:
        if (index := unvisited.pop()) not in needed:
            needed.add(index)
            unvisited += [callee for op in graphs[index].ops for callee in op.callees]
    kept = tuple(graphs[i] if i in needed else _EMPTY for i in range(max(needed) + 1))
    given = (
        {tensor: shapes[tensor] for tensor in graph.inputs if tensor in shapes} if shapes else {}
    )
    return Runner(resized(Model(kept, tuple(signatures)), given))


def _setup(model: Model, index: int) -> list[Op]:
    """The ops that initialize variables, if a subgraph relies on its caller for them."""
    if any(op.kind == "CALL_ONCE" for op in model.subgraphs[index].ops):
        return []
    return [op for op in model.subgraphs[0].ops if op.kind == "CALL_ONCE"]


def with_setup(model: Model, index: int) -> Subgraph:
    graph = model.subgraphs[index]
    return replace(graph, ops=(*_setup(model, index), *graph.ops))


def constant_ops(graph: Subgraph) -> dict[Tensor, Op]:
    """The ops that only lay out constants, by their outputs. Each stage runs those it needs."""
    made: dict[Tensor, Op] = {}
    for op in graph.ops:
        if is_layout(op) and all(
            tensor in made or is_stored(tensor, graph) for tensor in op.operands
        ):
            made |= dict.fromkeys(op.outputs, op)
    return made


def is_stored(tensor: Tensor, graph: Subgraph) -> bool:
    return tensor.data is not None and not tensor.is_variable and tensor not in graph.inputs


def cut(
    graph: Subgraph,
    ops: Sequence[Op],
    layout: Mapping[Tensor, Op],
    outputs: Iterable[Tensor],
    fed: Container[Tensor],
) -> Subgraph:
    """A subgraph of `ops` alone. The operands among `fed` that they lack become its inputs."""
    ordered: dict[Op, None] = {}

    def include(op: Op) -> None:
        for tensor in op.operands:
            if tensor in layout and layout[tensor] not in ordered:
                include(layout[tensor])
        ordered[op] = None

    for op in ops:
        include(op)
    made = {tensor for op in ordered for tensor in op.outputs}
    read = dict.fromkeys(tensor for op in ordered for tensor in op.operands)
    inputs = tuple(tensor for tensor in read if tensor not in made and tensor in fed)
    return replace(_EMPTY, name=graph.name).with_ops(ordered, inputs=inputs, outputs=tuple(outputs))


def _nbytes(tensor: Tensor, shapes: Shapes) -> int:
    return abs(math.prod(shapes.get(tensor, tensor.shape))) * (type_bits(tensor.type) or 0) // 8


class Sweep:
    """Ask for tensors in the order in which they are computed. The sweep never goes back."""

    def __init__(self, model: Model, index: int, calls: Sequence[Call]) -> None:
        self.model, self.index, self.graph = model, index, model.subgraphs[index]
        self.calls = calls
        self._layout = constant_ops(self.graph)
        own = self.own_calls = [call for call in calls if call.entry.subgraph == index]
        self._ops = [op for op in self.graph.ops if self._layout.keys().isdisjoint(op.outputs)]
        if own and not set(self.graph.inputs) >= (given := {t for _, t in own[0].entry.inputs}):
            self._ops = self._reachable(given)
        self.shapes = new_shapes(
            model, replace(self.graph, ops=tuple(self._ops)), short_inputs(own)
        )
        self._made_at = {t: at for at, op in enumerate(self._ops) for t in op.outputs}
        self._places = {op.identity: at for at, op in enumerate(self._ops)}
        self._last_read = {t: at for at, op in enumerate(self._ops) for t in op.operands}
        self._made_at |= {t: at for t, at in self._last_read.items() if t.is_variable}
        self._next = 0
        # For each sample, the values that later ops read.
        self._live = [dict(zip((t for _, t in c.entry.inputs), c.feeds, strict=True)) for c in own]
        # Variables tie the end of one call to the start of the next, so the graph stays whole.
        self.is_stateful = any(tensor.type in STATE_TYPES for tensor in self.graph.tensors)

    def _reachable(self, given: set[Tensor]) -> list[Op]:
        """For calls that enter the subgraph in its middle: the ops that can run from there."""
        known = given | {t for t in self.graph.tensors if t.data is not None or t in self._layout}
        ops = []
        for op in self._ops:
            if known.issuperset(op.operands) and given.isdisjoint(op.outputs):
                ops.append(op)
                known.update(op.outputs)
        return ops

    def __len__(self) -> int:
        return len(self._live)

    def stages(self, end: int | None = None) -> Iterator[list[Op]]:
        """The ops that are still to run, or those before `end`, in groups that fit in memory."""
        start, load, most = self._next, 0, STAGE_BYTES // (2 if len(self) <= FEW_SAMPLES else 1)
        for at in range(start, len(self._ops) if end is None else end):
            op = self._ops[at]
            weights = [t for t in op.operands if t.data is not None or t in self._layout]
            cost = sum(_nbytes(tensor, self.shapes) for tensor in (*op.outputs, *weights))
            if at > start and load + cost > most and not self.is_stateful:
                yield self._ops[start:at]
                start, load = at, 0
            load += cost
        yield self._ops[start:end]

    def waiting(self) -> dict[Tensor, int]:
        """For each computed tensor: the bytes that a sample keeps on disk if a stage ends there."""
        found, total, freed = dict[Tensor, int](), 0, [0] * len(self._ops)
        for at, op in enumerate(self._ops):
            for tensor in op.outputs:
                if (last := self._last_read.get(tensor, at)) > at:
                    total += (size := _nbytes(tensor, self.shapes))
                    freed[last] += size
            total -= freed[at]
            found |= dict.fromkeys(op.outputs, total)
        return found

    def substitute(self, op: Op, replacement: Op) -> None:
        """Run another op in place of one that is still to run. It makes the same tensors."""
        if (at := self._places.get(op.identity)) is not None:
            self._ops[at] = replace(replacement, outputs=self._ops[at].outputs)

    def has(self, tensor: Tensor) -> bool:
        """Whether `values` can still give this tensor."""
        if tensor in self._made_at and self._made_at[tensor] >= self._next:
            return True
        return bool(self._live) and tensor in self._live[0]

    def constant(self, tensor: Tensor) -> Array:
        """The value of an operand that is the same for every sample."""
        if tensor not in self._layout:
            stored = (
                tensor.data if isinstance(tensor.data, np.ndarray) else bytes(_nbytes(tensor, {}))
            )
            return np.ndarray(tensor.shape, numpy_type(tensor.type), stored)
        stage = cut(self.graph, [self._layout[tensor]], self._layout, [tensor], ())
        return run_stage(standalone(self.model, stage), stage, {}, 0)[tensor]

    def values(self, wanted: Collection[Tensor]) -> Iterator[Values]:
        """The tensors' values for each sample. Consume all of them before asking again."""
        end = max((self._made_at.get(tensor, -1) + 1 for tensor in wanted), default=0)
        if end <= self._next:
            yield from ({t: live[t].load() for t in wanted} for live in self._live)
        elif self.is_stateful:
            yield from self._run_whole(wanted)
        else:
            first = min(at for t in wanted if (at := self._made_at.get(t, -1)) >= self._next)
            for stage in list(self.stages(first + 1))[:-1]:
                deque(self._run(self._next + len(stage), (), keep=wanted), 0)
            yield from self._run(end, wanted, keep=())

    def _run(
        self, end: int, wanted: Collection[Tensor], keep: Container[Tensor]
    ) -> Iterator[Values]:
        ops = self._ops[self._next : end]
        lasting = dict.fromkeys(
            t for op in ops for t in op.outputs if self._last_read.get(t, -1) >= end
        )
        computed = [t for t in wanted if self._made_at.get(t, -1) >= self._next]
        fed = self._live[0] if self._live else {}
        stage = cut(self.graph, ops, self._layout, lasting | dict.fromkeys(computed), fed)
        self._next, spool = end, Spool()
        runner = standalone(self.model, stage, shapes=self.shapes) if stage.outputs else None
        spent = [t for t in fed if self._last_read.get(t, -1) < end and t not in keep]
        for number, live in enumerate(self._live):
            values = {t: live[t].load() for t in (*stage.inputs, *wanted) if t in live}
            if runner:
                values |= run_stage(runner, stage, values, number)
            for tensor in spent:
                del live[tensor]
            live |= {tensor: spool.park(values[tensor]) for tensor in lasting}
            yield {tensor: values[tensor] for tensor in wanted}

    def _run_whole(self, wanted: Collection[Tensor]) -> Iterator[Values]:
        """Other signatures are called in their turn, since they may share the variables."""
        computed = [tensor for tensor in wanted if tensor in self._made_at]
        outputs = dict.fromkeys([*computed, *(t for t in self.graph.outputs if t in self._made_at)])
        ops = _setup(self.model, self.index) + self._ops
        stage = cut(self.graph, ops, self._layout, outputs, self.graph.inputs)
        others = {c.entry.key: c.entry for c in self.calls if c.entry.subgraph != self.index}
        runner = standalone(self.model, stage, others.values(), self.shapes)
        samples = enumerate(self._live)
        for call in self.calls:
            if call.entry.subgraph != self.index:
                runner.run(call.entry, call.load())
                continue
            number, live = next(samples)
            values = {tensor: value.load() for tensor, value in live.items()}
            values |= run_stage(runner, stage, values, number)
            yield {tensor: values[tensor] for tensor in wanted}


def run_stage(runner: Runner, stage: Subgraph, values: Values, number: int) -> Values:
    try:
        results = runner.run(Signature(None, 0, (), ()), [values[t] for t in stage.inputs])
    except RunError as error:
        raise RunError(f"sample {number}: {error}") from None
    return dict(zip(stage.outputs, results, strict=True))
