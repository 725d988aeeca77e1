"""Per-op results as the custom node data that Model Explorer overlays on a graph."""

from collections.abc import Sequence
from typing import Any

from tflite_quantizer.comparison.layers import Layer
from tflite_quantizer.utils.decibels import MAX_DB

# A node takes the colour of the first bound that its value does not exceed.
COLOURS = {10: "#f08080", 20: "#f7b267", 30: "#fbe38e", 40: "#d5ecb4", MAX_DB: "#a8dbc0"}


def node_data(layers: Sequence[Layer]) -> dict[str, Any]:
    """Nodes are found by their output's name. Where names repeat, the worst layer shows."""
    results = {
        name: {"value": round(layer.own_sqnr_db, 1)}
        for layer in sorted(layers, key=lambda layer: -layer.own_sqnr_db)
        for name in (layer.tensor, layer.quantized_tensor)
        if name and layer.cause
    }
    thresholds = [{"value": bound, "bgColor": colour} for bound, colour in COLOURS.items()]
    return {"results": results, "thresholds": thresholds}
