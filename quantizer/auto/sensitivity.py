"""How much each layer's noise shows in the model's outputs.

Layers that play the same part at about the same depth are probed together, with one run of the
model for each such bundle. Their own noise then says how they share the result.
"""

import math
import statistics
from collections.abc import Callable, Hashable, Sequence

from tflite_quantizer.auto.menu import WeightGroup
from tflite_quantizer.utils.graph.index import GraphIndex
from tflite_quantizer.utils.graph.ir import Model
from tflite_quantizer.utils.grouping import connected
from tflite_quantizer.utils.system.progress import Progress

# Round figures, not tuned.
ROLE_DEPTH = 3  # A layer's role is judged by the kinds of this many ops after it.
# No layer's sensitivity is taken as less than this share of the median, since an output that is an
# index can hide a probe's noise.
MIN_GAIN_SHARE = 0.02


def sensitivities(
    layers: Sequence[WeightGroup],
    model: Model,
    probe: Callable[[Sequence[WeightGroup]], float],
    most: int,
) -> dict[WeightGroup, float]:
    """The output error of each layer in the form `PROBE`. `probe` measures it for several, and
    is called at `most` so often."""
    bundles = _bundles(layers, model, most)
    gains = []
    with Progress("Probing", len(bundles), share=0.2) as progress:
        for bundle in bundles:
            gains.append(probe(bundle) / sum(layer.probe_noise for layer in bundle))
            progress.advance()
    least = MIN_GAIN_SHARE * statistics.median([gain for gain in gains if gain > 1e-9] or [1])
    return {
        layer: max(gain, least) * layer.probe_noise
        for bundle, gain in zip(bundles, gains, strict=True)
        for layer in bundle
    }


def _bundles(layers: Sequence[WeightGroup], model: Model, most: int) -> list[Sequence[WeightGroup]]:
    users = GraphIndex(*model.subgraphs).users

    def role(layer: WeightGroup) -> Hashable:
        op, after = layer.ops[0], list[str]()
        while len(after) < ROLE_DEPTH and op.outputs and (following := users.get(op.outputs[0])):
            op = following[0]
            after.append(op.kind)
        return layer.ops[0].kind, layer.decisions[0].weights[0].constant.shape, *after

    bundles: list[Sequence[WeightGroup]] = [*connected((layer, [role(layer)]) for layer in layers)]
    if len(bundles) > most:
        bundles = [*connected((layer, [layer.ops[0].kind]) for layer in layers)]

    def stake(bundle: Sequence[WeightGroup]) -> float:
        """Roughly what there is to gain by telling its layers apart."""
        return (len(bundle) - 1) * math.sqrt(sum(layer.options[0].nbytes for layer in bundle))

    while len(bundles) < min(most, len(layers)):
        bundles.remove(largest := max(bundles, key=stake))
        bundles += [largest[: len(largest) // 2], largest[len(largest) // 2 :]]
    return bundles
