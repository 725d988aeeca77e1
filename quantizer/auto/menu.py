"""The forms that each layer could take, with their size and their own noise."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from tflite_quantizer.algorithms import registry
from tflite_quantizer.algorithms.activations.observer import Observed
from tflite_quantizer.algorithms.grid import PER_TENSOR, WeightError
from tflite_quantizer.algorithms.registry import FITTED, MIN_MAX
from tflite_quantizer.algorithms.tiling import Job
from tflite_quantizer.planning import forms
from tflite_quantizer.planning.columns import known_inputs, source_of
from tflite_quantizer.planning.plan import Decision, Plan
from tflite_quantizer.recipe.rule import FLOAT16, Activations, Form
from tflite_quantizer.targets.profile import Target
from tflite_quantizer.utils.graph.ir import Op, Tensor
from tflite_quantizer.utils.grouping import connected

SEARCHED = "MSE"
# The share of a layer's noise assumed to remain after GPTQ; lower favours narrow forms. A rough
# estimate, with no measurement recorded.
FITTING_GAIN = 0.4
FREQUENT_GAIN = 0.6  # The same for a vocabulary whose frequent tokens keep 8 bits, from SmolLM2's.
FLOAT16_NOISE = 2.0**-22 / 12 * 4  # step² / 12, for float16's relative step of at most 2^-10.
SAMPLED_ROWS = 64  # Rows quantized to estimate noise: more are steadier and slower. Not tuned.
PROBE = Form("weight_only", 8, symmetric=False)  # So that it moves weights that came as int8 too.

_FLOAT_INPUT_FORMS = (
    FLOAT16,
    Form("weight_only", 8, algorithm=FITTED),
    Form("weight_only", 8, PER_TENSOR, algorithm=FITTED),
    *(Form("dynamic", 4, (1, size), algorithm=FITTED) for size in (32, 64, 128)),
    Form("dynamic", 4, algorithm=FITTED),
    Form("dynamic", 2, algorithm=FITTED),
    Form("dynamic", 2, (1, 32), algorithm=FITTED),
    # For ops that have no kernel for these widths.
    Form("weight_only", 4, algorithm=FITTED),
)
_STATIC_FORMS = (
    Form("static", 8, activations=Activations()),
    Form("static", 8, PER_TENSOR, activations=Activations()),
    Form("static", 4, algorithm=FITTED, activations=Activations()),
    Form("static", 4, PER_TENSOR, algorithm=FITTED, activations=Activations()),
)


@dataclass(frozen=True)
class Option:
    form: Form | None  # None: the weights stay as they are.
    nbytes: int
    noise: float  # In the layer's output, relative to that of `PROBE`.
    is_fast: bool = True

    @property
    def is_integer(self) -> bool:
        return bool(self.form and not self.form.is_float16)


@dataclass(frozen=True, eq=False)
class WeightGroup:
    """Ops that take one form, because they share weights or because no regex tells them apart."""

    decisions: tuple[Decision, ...]
    options: tuple[Option, ...]
    probe_noise: float  # Relative to the layer's signal.

    @property
    def ops(self) -> list[Op]:
        return [decision.op for decision in self.decisions]


def find_layers(
    plan: Plan, observed: Mapping[Tensor, Observed], is_static: bool, rotated: Mapping[Op, Form]
) -> list[WeightGroup]:
    """The weight groups that have a choice of forms. `plan` must list every op with weights.
    `rotated` has the forms of the ops that `int4` would rotate."""
    decisions = [d for d in plan.decisions if d.weights]
    if not is_static:
        decisions = [d for d in decisions if not d.weights[0].constant.origin.quantization]
    keyed = ((d, [d.scope, *(weight.constant.storage for weight in d.weights)]) for d in decisions)
    layers = (
        _layer(group, plan.target, observed, is_static, rotated) for group in connected(keyed)
    )
    return list(filter(None, layers))


def _layer(
    decisions: Sequence[Decision],
    target: Target,
    observed: Mapping[Tensor, Observed],
    is_static: bool,
    rotated: Mapping[Op, Form],
) -> WeightGroup | None:
    weights = list({w.constant.storage: w for d in decisions for w in d.weights}.values())
    main = max(decisions, key=lambda d: (bool(source_of(d)), d.weights[0].constant.size))
    meter = _NoiseMeter(main, observed)
    probe_noise = max(meter.noise(PROBE), 1e-12)
    stored = sum(weight.constant.stored_bytes for weight in weights)
    options = [] if is_static else [Option(None, stored, 0.0)]
    for form in _allowed(decisions, target, is_static):
        nbytes = sum(weight.nbytes(form) for weight in weights)
        is_slow = (form.bits < 8 and form.mode == "weight_only") or any(
            f"w{form.bits}" in target.support(d.op.kind).slow for d in decisions
        )
        if nbytes < stored or form.activations:
            with suppress(WeightError):  # Block scales are float16, which some weights exceed.
                option = Option(form, nbytes, meter.noise(form) / probe_noise, not is_slow)
                like = rotated.get(main.op)
                options += _rotating(option, main, like, target) if like else [option]
    return WeightGroup(tuple(decisions), tuple(options), probe_noise) if len(options) > 1 else None


def _rotating(option: Option, main: Decision, like: Form, target: Target) -> list[Option]:
    """The option with the rotation of `like`, under which a dynamic kernel is as good as any."""
    if not option.form or option.form.is_float16:
        return [option]
    form = replace(option.form, mode="dynamic", algorithm=like.algorithm, options=like.options)
    if form.block == PER_TENSOR or forms.obstacle(main.op, main.weights, form, target):
        return []
    weight, option = main.weights[0], replace(option, form=form)
    if share := replace(main, form=form).int8_rows / weight.channels:
        more = round(share * (weight.nbytes(PROBE) - option.nbytes))
        option = replace(option, nbytes=option.nbytes + more, noise=FREQUENT_GAIN * option.noise)
    return [option]


def _allowed(decisions: Sequence[Decision], target: Target, is_static: bool) -> Iterator[Form]:
    has_four_bits = False
    for form in _STATIC_FORMS if is_static else _FLOAT_INPUT_FORMS:
        is_spare = form.mode == "weight_only" and form.bits == 4 and has_four_bits
        is_spare |= form.bits < 8 and not target.packs  # The file would be no smaller.
        if is_spare or any(forms.obstacle(d.op, d.weights, form, target) for d in decisions):
            continue
        if not (form.is_float16 and any(forms.float16_loss(d) for d in decisions)):
            has_four_bits |= form.bits == 4
            yield form


class _NoiseMeter:
    """Quantizes a few rows of a weight, and weighs their error by the inputs."""

    def __init__(self, decision: Decision, observed: Mapping[Tensor, Observed]) -> None:
        weight = max(decision.weights, key=lambda weight: weight.constant.size)
        self.rows, self.peak = weight.constant.sample(SAMPLED_ROWS, weight.axis), weight.peak()
        inputs = known_inputs(decision, observed)
        self.is_fitted = inputs is not None
        self.inputs = inputs and inputs.of_rows(slice(0, None, -(-weight.channels // SAMPLED_ROWS)))

    def noise(self, form: Form) -> float:
        if form.is_float16:
            return FLOAT16_NOISE
        rows, importance = self.rows, self.inputs.importance if self.inputs else np.float32(1)
        is_fitted = form.algorithm == FITTED
        algorithm = registry.find(SEARCHED if is_fitted and form.block != PER_TENSOR else MIN_MAX)
        # The sample may lack the largest weight, which a lone scale has to span.
        least = np.full(len(rows), self.peak / form.spec.highest)
        floor = least if form.block == PER_TENSOR else None
        job = Job(rows.shape, 0, form.spec, algorithm, self.inputs, floor)
        noise = float(np.sum(np.square(job.dequantized(rows) - rows, dtype="f8") * importance))
        signal = float(np.sum(np.square(rows, dtype="f8") * importance))
        return noise / max(signal, 1e-300) * (FITTING_GAIN if is_fitted and self.is_fitted else 1)
