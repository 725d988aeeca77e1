"""How values flow: through ops, into and out of subgraphs, and through variables."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from tflite_quantizer.ops.constants import find_constants
from tflite_quantizer.ops.table import row_of
from tflite_quantizer.planning import boundaries
from tflite_quantizer.utils.graph.ir import Model, Op, Tensor

Step = tuple[Op, Tensor]
Test = Callable[[Op], object]


@dataclass
class Region:
    """The ops of a walk that take or give floats, and the tensors that it started at or came to."""

    ops: set[Op] = field(default_factory=set)
    tensors: set[Tensor] = field(default_factory=set)


def is_layer(op: Op) -> bool:
    """Whether the op mixes its inputs by products, after which they are a signal."""
    return row_of(op).use not in (None, "lookup")


def carries_values(op: Op) -> bool:
    return op.kind != "SHAPE"


class Flow:
    """Its indexes are built on first use, and most models need none."""

    def __init__(self, model: Model) -> None:
        self.model, self.constants = model, find_constants(model)
        self.by_kind: defaultdict[str, list[Op]] = defaultdict(list)
        for op in model.ops():
            self.by_kind[op.kind].append(op)

    def ops(self, *kinds: str) -> list[Op]:
        return [op for kind in kinds for op in self.by_kind.get(kind, ())]

    def computed(self, op: Op) -> list[Tensor]:
        return [t for t in op.operands if t.data is None and t not in self.constants]

    def back(self, starts: Iterable[Tensor], takes: Test, ends: Test = lambda op: False) -> Region:
        """What feeds the tensors through ops that it `takes`. It goes no further at `ends`."""
        return self._walk(starts, 0, takes, ends)

    def on(self, starts: Iterable[Tensor], takes: Test, ends: Test = lambda op: False) -> Region:
        return self._walk(starts, 1, takes, ends)

    def _walk(self, starts: Iterable[Tensor], direction: int, takes: Test, ends: Test) -> Region:
        found = Region(tensors=set(starts))
        pending = list(found.tensors)
        for tensor in pending:
            for op, other in self._steps[direction].get(tensor, ()):
                if not takes(op):
                    continue
                if "FLOAT32" in (tensor.type, other.type):
                    found.ops.add(op)
                if other not in found.tensors and not ends(op):
                    found.tensors.add(other)
                    pending.append(other)
        return found

    @cached_property
    def stored_values(self) -> int:
        return sum(tensor.size for tensor in self.model.tensors() if tensor.data is not None)

    @cached_property
    def outputs(self) -> list[Tensor]:
        return [tensor for entry in self.model.entry_points() for _, tensor in entry.outputs]

    @cached_property
    def producers(self) -> dict[Tensor, Op]:
        return {tensor: op for op in self.model.ops() for tensor in op.outputs}

    @cached_property
    def signals(self) -> set[Tensor]:
        """The tensors that have a layer somewhere before them."""
        made = (tensor for op in self.model.ops() if is_layer(op) for tensor in op.outputs)
        return self.on(made, carries_values).tensors

    @cached_property
    def _steps(self) -> tuple[Mapping[Tensor, list[Step]], Mapping[Tensor, list[Step]]]:
        back, on = defaultdict(list), defaultdict(list)
        for sources, op, results in self._edges():
            for source in sources:
                for result in results:
                    back[result].append((op, source))
                    on[source].append((op, result))
        return back, on

    def _edges(self) -> Iterator[tuple[Sequence[Tensor], Op, Sequence[Tensor]]]:
        names = boundaries.variables(self.model)
        assigned: defaultdict[object, list[Tensor]] = defaultdict(list)
        for op in self.ops("ASSIGN_VARIABLE"):
            assigned[names[op]] += op.operands[1:]
        for op in self.model.ops():
            if row_of(op).calls:
                for crossing in boundaries.crossings(op, self.model):
                    yield [tensor for _, tensor in crossing.ports], op, crossing.tensors
            else:
                yield assigned[names[op]] if op in names else op.operands, op, op.outputs
