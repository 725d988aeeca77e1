"""Solves the scale constraints of the whole model.

Every tensor that an integer op makes, and every port where one reads, starts as a group of its
own. Kernels' rules tie groups together. Then each port joins the group of its tensor, unless a
fixed scale or a much wider range is in the way, in which case a conversion will stand between.
"""

import math
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tflite_quantizer.algorithms.grid import MIN_SCALE
from tflite_quantizer.ops.row import Fixed
from tflite_quantizer.ops.table import RELU6, RELU_N1_TO_1, fused_activation, row_of
from tflite_quantizer.planning import boundaries
from tflite_quantizer.planning.bounds import INT16_HEADROOM, Bounds
from tflite_quantizer.planning.formats import Format, Formats, fixed_format, is_conversion
from tflite_quantizer.planning.guards import Guards
from tflite_quantizer.planning.plan import Decision
from tflite_quantizer.recipe.rule import Activations
from tflite_quantizer.utils.errors import ModelError
from tflite_quantizer.utils.graph.ir import Model, Op, Port, Subgraph, Tensor
from tflite_quantizer.utils.grouping import SetMember

MIN_WIDTH = 1e-7  # Of a range, so that a tensor that was always zero still has a scale.
# Sharing a scale may cost a reader two bits. Beyond that a conversion is worth its time. Not tuned.
MAX_COARSENING = 4.0
# Output steps for each input step: half of the gain at which the kernels overflow or abort.
MAX_GAIN, MAX_SQUARE_GAIN = 64.0, 2.0**11
MAX_MUL_GAIN = 0.5  # The builtin int8 kernel wraps where a product passes 16 bits.
CLAMPS = {RELU_N1_TO_1: 1.0, RELU6: 6.0}  # A fused activation's bound must fit int32 as a code.


@dataclass(eq=False)
class _Group(SetMember):
    bits: int
    low: float = 0.0
    high: float = 0.0
    symmetric: bool = False
    fixed: Format | None = None
    is_computed_on: bool = False  # Read by an op that does more than move values.
    floor: float = 0.0
    has_whole_numbers: bool = False  # Then each of them must be on the grid.
    has_only_those: bool = False  # Then a step of 1 leaves the most room for larger ones.

    @property
    def width(self) -> float:
        return max(self.high - self.low, MIN_WIDTH)

    def format(self) -> Format:
        if self.fixed:
            return self.fixed
        highest = (1 << self.bits - 1) - 1
        if self.symmetric or self.bits == 16:
            scale = max(-self.low, self.high, MIN_WIDTH) / highest
            return Format(f"INT{self.bits}", self._at_least(scale))
        scale = self._at_least(self.width / 255)
        return Format("INT8", scale, min(round(-self.low / scale) - 128, 127))

    def _at_least(self, scale: float) -> float:
        scale = float(np.float32(max(scale, self.floor, self.has_only_those)))
        return 2.0 ** math.ceil(math.log2(scale)) if self.has_whole_numbers else scale

    def admits(self, other: "_Group") -> bool:
        """Whether a fixed format here can serve the other group too."""
        if self.fixed is None or self.fixed == other.fixed:
            return True
        (low, high), slack = self.fixed.span, 2 * self.fixed.scale
        if self.bits == 16:
            slack = (INT16_HEADROOM - 1) * high + slack
        fits = low - slack <= other.low and other.high <= high + slack
        return fits and not other.fixed and not (other.symmetric and self.fixed.zero_point)


def _tie(groups: Iterable[_Group]) -> None:
    roots = list(dict.fromkeys(group.root for group in groups))
    for other in roots[1:]:
        root = other.parent = roots[0]
        root.low, root.high = min(root.low, other.low), max(root.high, other.high)
        root.symmetric |= other.symmetric
        root.has_whole_numbers |= other.has_whole_numbers
        root.has_only_those &= other.has_only_those
        root.is_computed_on |= other.is_computed_on
        root.fixed = root.fixed or other.fixed
        root.floor = max(root.floor, other.floor)


def data_ports(decision: Decision) -> list[tuple[int, Tensor]]:
    """The float operands of a static op that are neither weights nor biases."""
    op, layout = decision.op, row_of(decision.op).weights
    ports = [(i, t) for i, t in enumerate(op.inputs) if t is not None and t.type == "FLOAT32"]
    return [(i, t) for i, t in ports if not (decision.weights and layout and i != layout.source)]


def solve(
    decisions: Sequence[Decision],
    bounds: Bounds,
    interface: Mapping[Tensor | Port, Activations],
    grids: Mapping[Tensor, Format],
    links: Iterable[Sequence[Tensor | Port]],
    guards: Guards,
) -> Formats:
    """`interface` lists the model's inputs (tensors) and outputs (ports) that are integers, and
    `grids` the inputs whose format is given."""
    model = bounds.model
    solver = _Solver(model, bounds, guards)
    static = [decision for decision in decisions if decision.is_static]
    for decision in static:
        solver.add_op(decision)
    for place, activations in interface.items():
        if isinstance(place, Tensor):
            group = solver.make(place, activations)
            if grid := grids.get(place):
                group.fixed = grid if grid.bits == 16 else grid.as_type("INT8")
                solver.clip_readers(place, grid)
        elif isinstance(place[0], Subgraph):
            solver.read(place, place[0].outputs[place[1]], activations).is_computed_on = True
    for op in filter(is_conversion, model.ops()):
        if op.outputs[0] not in bounds.constants:
            solver.add_conversion(op)
    solver.add_links(links, interface)
    solver.join_ports()
    solver.raise_floors(static)

    def chosen(place: Tensor | Port, group: _Group) -> Format:
        found = group.root.format()
        return found.as_type(interface[place].type) if place in interface else found

    return Formats(
        {tensor: chosen(tensor, group) for tensor, group in solver.made.items()},
        {port: chosen(port, group) for port, (_, group) in solver.ports.items()},
    )


class _Solver:
    def __init__(self, model: Model, bounds: Bounds, guards: Guards) -> None:
        self.model, self.bounds, self.guards = model, bounds, guards
        self.made: dict[Tensor, _Group] = {}
        self.ports: dict[Port, tuple[Tensor, _Group]] = {}
        self.meeting: set[Port] = set()  # Ports that are tied to those of other tensors.
        self.variable_of = boundaries.variables(model)
        self.variables: dict[Hashable, _Group] = {}

    def _group(self, tensor: Tensor, activations: Activations) -> _Group:
        low, high = self.bounds.range(tensor, activations) or (0.0, 0.0)
        group = _Group(activations.bits, min(low, 0), max(high, 0), activations.symmetric)
        if tensor in self.guards.partly_whole:
            low, high = self.guards.reach(tensor, self.bounds.extent(tensor))
            group.low, group.high = min(low, group.low), max(high, group.high)
            group.has_whole_numbers, group.has_only_those = True, tensor in self.guards.whole
        return group

    def make(self, tensor: Tensor, activations: Activations) -> _Group:
        if tensor not in self.made:
            self.made[tensor] = self._group(tensor, activations)
        return self.made[tensor]

    def read(self, port: Port, tensor: Tensor, activations: Activations) -> _Group:
        if port not in self.ports:
            self.ports[port] = (tensor, self._group(tensor, activations))
        return self.ports[port][1]

    def add_op(self, decision: Decision) -> None:
        op, row = decision.op, row_of(decision.op)
        assert decision.form and decision.form.activations
        activations = decision.form.activations
        if row.calls:
            for crossing in boundaries.crossings(op, self.model):
                if crossing.tensors[0].type != "FLOAT32":
                    continue
                self.meeting.update(port for port, _ in crossing.ports)
                _tie(
                    [self.read(port, tensor, activations) for port, tensor in crossing.ports]
                    + [self.make(tensor, activations) for tensor in crossing.tensors]
                )
            return
        ports = data_ports(decision)
        inputs = [self.read((op, index), tensor, activations) for index, tensor in ports]
        outputs = [self.make(t, activations) for t in op.outputs if t.type == "FLOAT32"]
        if row.scale == "same" or row.compares:
            if op in self.variable_of:
                name = self.variable_of[op]
                outputs.append(self.variables.setdefault(name, (inputs + outputs)[0]))
            if len(inputs + outputs) > 2 or op in self.variable_of or row.compares:
                self.meeting.update((op, index) for index, _ in ports)
            _tie(inputs + outputs)
        else:
            for group in inputs:
                group.is_computed_on = op.kind != "SHAPE"
        self._add_kernel_rules(decision, inputs, outputs)

    def _add_kernel_rules(
        self, decision: Decision, inputs: list[_Group], outputs: list[_Group]
    ) -> None:
        op, row = decision.op, row_of(decision.op)
        if outputs and (clamp := CLAMPS.get(fused_activation(op))):
            outputs[0].root.floor = clamp / 2**30
        if isinstance(row.scale, Fixed):
            outputs[0].fixed = fixed_format(row.scale, outputs[0].bits)
        elif row.weights and row.weights.is_table and decision.weights:
            scale = np.float32(decision.weights[0].peak()) / np.float32(127)
            outputs[0].root.fixed = Format("INT8", float(max(scale, MIN_SCALE)))
        elif row.weights and not row.weights.is_table and not decision.weights and inputs[1:]:
            inputs[1].symmetric = True  # XNNPACK needs a zero point of 0 in place of weights.
        elif row.compares:
            inputs[0].root.fixed = inputs[0].root.format()  # Joining must not widen it.
        elif op.kind == "NEG":
            inputs[0].root.symmetric = True
        elif op.kind == "PRELU" and inputs[1:]:
            inputs[1].bits = 8  # The slope, also among int16 activations.
            inputs[1].symmetric = inputs[0].symmetric

    def clip_readers(self, tensor: Tensor, given: Format) -> None:
        """Values beyond a given grid never arrive, so its readers need no conversion for them."""
        low, high = given.span
        for read, group in self.ports.values():
            if read is tensor and group.root is group:
                group.low, group.high = max(group.low, low), min(group.high, high)

    def add_conversion(self, op: Op) -> None:
        """The model converts here already, so the format on its integer side is given."""
        (source,), (result,) = op.operands, op.outputs
        given = Format.of(result if op.kind == "QUANTIZE" else source)
        assert given is not None
        signed = given if given.bits == 16 else given.as_type("INT8")
        group = _Group(given.bits, *given.span, fixed=signed)
        if op.kind == "DEQUANTIZE":
            self.made[result] = group
        elif source in self.made:
            self.ports[op, 0] = (source, group)

    def add_links(
        self, links: Iterable[Sequence[Tensor | Port]], interface: Container[Tensor | Port]
    ) -> None:
        """Tie the ends of each link. For a float end, tie the integer tensor next to it, so that
        its codes survive the round trip."""
        readers = defaultdict(list)
        for tensor, group in self.ports.values():
            readers[tensor].append(group)

        def groups_at(place: Tensor | Port) -> list[_Group]:
            if isinstance(place, Tensor):
                return [self.made[place]] if place in interface else readers[place]
            if place in interface:
                return [self.ports[place][1]]
            return [self.made[t] for t in [place[0].outputs[place[1]]] if t in self.made]

        for link in links:
            free = [group for place in link for group in groups_at(place) if not group.root.fixed]
            for bits in (8, 16):
                _tie(group for group in free if group.bits == bits)

    def join_ports(self) -> None:
        """Tie each reader to its tensor where that costs little. Readers that are tied to other
        tensors come last, when the ranges that they would widen are known."""
        versions = {(tensor, group.bits): group for tensor, group in self.made.items()}
        for port in sorted(self.ports, key=self.meeting.__contains__):
            tensor, own = self.ports[port]
            if tensor in self.bounds.constants:
                continue  # It is simply stored in the port's format.
            a, b = versions.setdefault((tensor, own.bits), own).root, own.root
            width = max(a.high, b.high) - min(a.low, b.low)
            harmed = (g.is_computed_on and width > MAX_COARSENING * g.width for g in (a, b))
            if a.admits(b) and b.admits(a) and not (port in self.meeting and any(harmed)):
                _tie([a, b])

    def raise_floors(self, static: Sequence[Decision]) -> None:
        """An output scale that is tiny beside the inputs' makes kernels overflow or abort."""
        for _ in range(8):  # A raised scale can reach an earlier op through a tie.
            settled = True
            for decision in static:
                op = decision.op
                if row_of(op).scale != "free" or row_of(op).calls:
                    continue
                scales = [self.ports[op, i][1].root.format().scale for i, _ in data_ports(decision)]
                output = self.made[op.outputs[0]].root
                floor = least_output_scale(decision, scales, output.bits)
                if floor > float(np.finfo(np.float32).max):
                    raise ModelError(f"a {op.kind} computes values beyond the range of float32")
                if floor > output.format().scale * 1.001 and not output.fixed:
                    output.floor, settled = floor, False
            if settled:
                return


def least_output_scale(decision: Decision, scales: Sequence[float], bits: int) -> float:
    row = row_of(decision.op)
    if decision.weights and decision.form and row.use != "recurrent":
        return scales[0] * decision.weights[0].peak() / decision.form.spec.highest / MAX_GAIN
    if not (row.floor or (row.weights and not decision.weights)):
        return 0.0
    gain = MAX_SQUARE_GAIN if row.floor == "square" else MAX_GAIN
    if bits == 16 and row.floor == "product":
        gain = 1  # The product of two int16 codes leaves no room for more.
    elif decision.op.kind == "MUL":
        gain = MAX_MUL_GAIN
    return row.input_step(scales) / gain
