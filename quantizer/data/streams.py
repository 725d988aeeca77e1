"""Inputs for which no samples are needed, because they hold what the last call put out."""

import warnings
from collections.abc import Collection, Sequence

from tflite_quantizer.utils.errors import QuantizerWarning
from tflite_quantizer.utils.graph.index import ancestors
from tflite_quantizer.utils.graph.ir import Model, Signature, Tensor
from tflite_quantizer.utils.graph.links import find_links, named_places, tensor_at
from tflite_quantizer.utils.text import quoted

Routes = dict[int, int]
"""For the position of an input, that of the output which is fed back to it."""


def linked_states(model: Model, entry: Signature, ties: Sequence[Sequence[str]]) -> Routes:
    """By their names, or as the user tied them."""
    known = named_places(model).keys() if ties else set()
    links = [
        set(map(tensor_at, link))
        for link in find_links(model, [t for t in ties if known >= set(t)])
    ]
    return {
        at: index
        for link in links
        for at, (_, state) in enumerate(entry.inputs)
        for index, (_, output) in enumerate(entry.outputs)
        if state in link and output in link and state.shape == output.shape
    }


def likely_states(model: Model, entry: Signature, missing: Collection[int]) -> Routes:
    """Converters often lose the names. Then a state is an input that shares its shape with just one
    output, and with no input, where that output mixes it with the signal."""
    graph, inputs = model.subgraphs[entry.subgraph], [tensor for _, tensor in entry.inputs]
    signals = {tensor for at, tensor in enumerate(inputs) if at not in missing}

    def alike(state: Tensor, ports: Sequence[tuple[str, Tensor]]) -> list[int]:
        return [
            n for n, (_, t) in enumerate(ports) if (t.type, t.shape) == ("FLOAT32", state.shape)
        ]

    routes = {}
    for at in missing:
        if (
            alike(state := inputs[at], entry.inputs) == [at]
            and len(twins := alike(state, entry.outputs)) == 1
        ):
            read = {t for op in ancestors(graph, [entry.outputs[twins[0]][1]]) for t in op.operands}
            if state in read and read & signals and state.size > 1:
                routes[at] = twins[0]
    return routes if len(routes) < len(entry.outputs) else {}


def tell_likely(entry: Signature, routes: Routes) -> None:
    for at, index in routes.items():
        state, output = quoted(entry.inputs[at][0]), quoted(entry.outputs[index][0])
        message = (
            f"the input {state} has no samples, so it is taken for a state that {output} feeds"
        )
        warnings.warn(message, QuantizerWarning, stacklevel=1)
