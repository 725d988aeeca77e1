"""From passages of tokens to calls of a decoder.

Each passage is one prefill call. Its cache then serves decode steps at any of its positions, since
their masks hide what comes later. So no call waits for another, and all run a stage at a time.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tflite_quantizer.data.calls import Call, with_held_out
from tflite_quantizer.data.listing import spread_over
from tflite_quantizer.execution.outputs import in_stages
from tflite_quantizer.language.decoder import LOGITS, Decoder, Driver, length_of
from tflite_quantizer.language.shortcut import Shortcut, find_shortcut
from tflite_quantizer.utils.graph.codes import Array, from_real
from tflite_quantizer.utils.graph.ir import Signature
from tflite_quantizer.utils.system.spool import Parked, Spool

BEYOND = 2  # A passage has this many tokens after its prefill: one to decode, and its successor.
SHORTCUT_MACS = 2 * 10**11  # For all shortcuts together, which then take a few seconds.

Shelf = Mapping[str, Parked]


@dataclass(frozen=True)
class Stepping:
    """How many passages get decode steps, and how many steps those get together."""

    passages: int
    steps: int
    has_shortcuts: bool = False


def passage_calls(
    decoder: Decoder, passages: Sequence[Sequence[int]], plan: Stepping
) -> list[Call]:
    """Each prefill call, followed by its steps. A step's label is the token that comes next."""
    assert decoder.prefill is not None
    length = length_of(decoder.prefill)
    maker = _CallMaker(decoder.shortened(length + (not decoder.can_go_back)))
    prefills = with_held_out(
        [
            replace(maker.call(decoder.prefill, tokens[:length], 0, maker.empty), passage=number)
            for number, tokens in enumerate(passages)
        ]
    )
    by_turn = sorted(range(len(prefills)), key=lambda number: not prefills[number].is_held_out)
    held_out = sum(call.is_held_out for call in prefills)
    stepped = by_turn[:held_out][: plan.passages // 2]
    stepped = sorted(stepped + spread_over(by_turn[len(stepped) :], plan.passages - len(stepped)))
    shortcut = find_shortcut(decoder) if plan.has_shortcuts else None
    shelves = maker.prefilled([prefills[number] for number in stepped], shortcut)
    calls = [[call] for call in prefills]
    for turn, (number, shelf) in enumerate(zip(stepped, shelves, strict=True)):
        tokens, (prefill,) = passages[number], calls[number]
        if shortcut:
            count = SHORTCUT_MACS // (shortcut.macs + 1) // len(stepped) + 1
            short = maker.shortcuts(shortcut, tokens, _positions(length, count, turn), shelf)
            calls[number] = [replace(prefill, shortcuts=short)]
        positions = _positions(length, -(-plan.steps // len(stepped)), turn)
        for at in positions if decoder.can_go_back else [length]:
            label = maker.spool.park(np.array([tokens[at + 1]]))
            step = maker.call(maker.step, [tokens[at]], at, shelf)
            calls[number].append(
                replace(step, label=label, is_held_out=prefill.is_held_out, passage=number)
            )
    return [call for own in calls for call in own]


def _positions(length: int, count: int, turn: int) -> list[int]:
    """Evenly apart, and for each turn one further on."""
    count = min(count, length)
    return sorted((at * length // count + turn) % length for at in range(count))


class _CallMaker:
    def __init__(self, decoder: Decoder) -> None:
        self.decoder, self.driver, self.spool = decoder, Driver(decoder), Spool()
        self.empty = {name: self.spool.park(zeros) for name, zeros in self.driver.empty().items()}
        logits = tuple(port for port in decoder.decode.outputs if port[0] == LOGITS)
        self.step = replace(decoder.decode, outputs=logits)  # Nothing reads a step's caches.

    def call(self, entry: Signature, tokens: Sequence[int], start: int, shelf: Shelf) -> Call:
        feeds = self.driver.feeds(entry, tokens, start)
        parked = {name: self.spool.park(value, (entry.key, name)) for name, value in feeds.items()}
        return Call(entry, tuple(parked.get(name) or shelf[name] for name, _ in entry.inputs))

    def prefilled(self, calls: Sequence[Call], shortcut: Shortcut | None) -> list[Shelf]:
        """For each call the caches, and under the name "" the shortcut's twin."""
        prefill, shelves = calls[0].entry, [dict(self.empty) for _ in calls]
        outputs = dict(prefill.outputs)
        wanted = [
            (n, outputs[c.output]) for n, c in self.decoder.caches.items() if c.output in outputs
        ]
        entry = replace(prefill, outputs=(*wanted, *([("", shortcut.twin)] if shortcut else [])))
        for number, index, values in in_stages(
            self.decoder.model, [replace(c, entry=entry) for c in calls]
        ):
            if name := entry.outputs[index][0]:
                values = self.driver.updated(name, self.empty[name].load(), values, 0)
            shelves[number][name] = self.spool.park(values)
        return list(shelves)

    def shortcuts(
        self, shortcut: Shortcut, tokens: Sequence[int], positions: Sequence[int], shelf: Shelf
    ) -> tuple[Call, ...]:
        (_, start), *ports = shortcut.entry.inputs
        rows: Array = from_real(shelf[""].load(), start).reshape(-1, *start.shape)
        rest = replace(self.decoder.decode, inputs=tuple(ports))

        def call(at: int) -> Call:
            others = self.call(rest, [tokens[at]], at, shelf).feeds
            return Call(shortcut.entry, (self.spool.park(rows[at]), *others))

        return tuple(map(call, positions))
