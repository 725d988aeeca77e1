"""Inputs and outputs whose values the caller passes from one call to the next, as a KV cache.

The caller copies codes without looking at their scales, so all ends need the same parameters.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from tflite_quantizer.utils.errors import RecipeError, unknown
from tflite_quantizer.utils.graph.ir import Model, Port, Tensor
from tflite_quantizer.utils.text import quoted

End = Tensor | Port
"""An input, or the port of an output."""

# A name with one of these words is that of a state. Others link only if they are equal:
# "image_in" and "image_out" say nothing about where the output goes.
_STATE_WORDS = {"cache", "kv", "state", "states", "past", "present"}
# These say which end of a link a tensor is.
_END_WORDS = {
    *("in", "input", "past", "prev", "previous", "old", "initial"),
    *("out", "output", "present", "next", "new", "updated", "final"),
    *("cache", "slice"),
}


def tensor_at(place: End) -> Tensor:
    return place if isinstance(place, Tensor) else place[0].outputs[place[1]]


def _ends(model: Model) -> Iterator[tuple[str, str, End]]:
    """(signature, name, place) of each input and output."""
    for entry in model.entry_points():
        key, graph = entry.key or "serving_default", model.subgraphs[entry.subgraph]
        yield from ((key, name, tensor) for name, tensor in entry.inputs)
        ports = defaultdict(list)
        for position, tensor in enumerate(graph.outputs):
            ports[tensor].append((graph, position))
        yield from ((key, name, port) for name, tensor in entry.outputs for port in ports[tensor])


def named_places(model: Model) -> dict[str, list[End]]:
    """By "signature/name", which an input and an output may share."""
    places = defaultdict(list)
    for key, name, place in _ends(model):
        places[f"{key}/{name}"].append(place)
    return dict(places)


def find_links(model: Model, declared: Sequence[Sequence[str]] = ()) -> list[list[End]]:
    """The groups of float places that names and shapes link, then the `declared` ones."""
    groups: defaultdict[Hashable, list[End]] = defaultdict(list)
    for _, name, place in _ends(model):
        if name and (tensor := tensor_at(place)).type == "FLOAT32":
            groups[_identity(name, tensor)].append(place)
    places = named_places(model) if declared else {}
    return [*filter(_is_link, groups.values()), *(_declared(tie, places) for tie in declared)]


def _identity(name: str, tensor: Tensor) -> Hashable:
    words = re.findall(r"[a-z]+|[0-9]+", name.lower().replace("past_key_values", "past"))
    if _STATE_WORDS.isdisjoint(words):
        return name, tensor.shape
    return tuple(word for word in words if word not in _END_WORDS), len(tensor.shape)


def _is_link(places: Sequence[End]) -> bool:
    """A link has an input and an output. One axis may differ: caches grow, or come in slices."""
    lengths = zip(*(tensor_at(place).shape for place in places), strict=True)
    has_both = len({isinstance(place, Tensor) for place in places}) == 2
    return has_both and sum(len(set(axis)) > 1 for axis in lengths) <= 1


def _declared(names: Sequence[str], places: dict[str, list[End]]) -> list[End]:
    for name in names:
        if name not in places:
            raise RecipeError(unknown("tensor to tie", name, places))
        if any(tensor_at(place).type != "FLOAT32" for place in places[name]):
            raise RecipeError(f"{quoted(name)} cannot be tied: it is not float32")
    tied = [place for name in dict.fromkeys(names) for place in places[name]]
    if len(tied) < 2:
        raise RecipeError(f"a tie needs two or more tensors, and has {list(names)}")
    return tied
