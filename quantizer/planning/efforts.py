"""What one attempt at a static model gives up for accuracy, and the order in which to try that."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tflite_quantizer.targets.profile import Target

# Of the multiply-accumulates, which follow the recipe unless the model would be ruined. The rest
# may run several times slower, so a fifth keeps most of the speed. A choice, and not tuned.
STATIC_SHARE = 0.8


@dataclass(frozen=True)
class Effort:
    """All limits are predicted SQNRs in dB.

    Ops below their limit keep more bits. Products (convolutions and matrix products) are taken
    from the worst on, while `static_share` of all multiply-accumulates stays as the recipe says.
    """

    elementwise_limit: float
    product_limit: float
    cost_weight: float = 10.0  # An op with ten times the work ranks as this many dB better.
    depth_weight: float = 0.0  # The last op ranks as this many dB better than the first.
    static_share: float = STATIC_SHARE
    budget: float | None = None  # The share of an NPU's time that all of these ops may add.
    is_last_resort: bool = False  # It is tried only on a model that would be refused.
    room: float = 1.0  # What the ranges that rest on few values are multiplied by.
    fits: bool = False  # Whether weights and biases are fitted to the rounded activations.


# 24 dB is two bits below a healthy tensor, and 30 dB one. No one ranking suits all networks, so the
# next rows try cheap and early layers first (later ones amplify their noise), then the noisiest at
# any cost. They come from trials on the benchmark models.
EFFORTS = (
    Effort(24, 24),
    Effort(30, math.inf, cost_weight=3, depth_weight=20),
    Effort(30, math.inf, cost_weight=0),
    Effort(30, math.inf, depth_weight=30),
    Effort(math.inf, math.inf),
    Effort(math.inf, math.inf, cost_weight=3, static_share=0.5, is_last_resort=True),
    Effort(math.inf, math.inf, cost_weight=0, static_share=0.1, is_last_resort=True),
)
INT8_ONLY = Effort(-math.inf, -math.inf)
ROOMS = (1.4, 2.0)  # Half a bit and one bit.


def efforts(target: Target) -> Sequence[Effort]:
    if target.fallback.fragile == "a8":
        return [INT8_ONLY]
    if target.int16_budget is None:
        return EFFORTS
    within = (replace(effort, budget=target.int16_budget) for effort in EFFORTS[:2])
    return [INT8_ONLY, *within, *(replace(effort, is_last_resort=True) for effort in EFFORTS)]
