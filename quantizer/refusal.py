"""The message for a model that the check refuses: the layers at fault, and what would help."""

import json
from collections.abc import Sequence

from tflite_quantizer.comparison.layers import Layer, compare_layers
from tflite_quantizer.data.calls import Call
from tflite_quantizer.data.listing import spread_over
from tflite_quantizer.planning.draft import Draft
from tflite_quantizer.recipe.json_format import rule_to_json
from tflite_quantizer.source import open_source
from tflite_quantizer.utils import text
from tflite_quantizer.utils.modelfile.writer import lay_out

LAYERS, SAMPLES = 3, 4  # Enough to name the culprits, and quick.
ON_REAL_SAMPLES = "To judge it on real inputs, pass --calibration (calibration= in Python)."
ALL_THE_SAME = "To write this model all the same, pass --exact (exact=True in Python)."


def worst_layers(draft: Draft, calls: Sequence[Call]) -> list[Layer]:
    if not draft.plan.check or draft.plan.check.findings[0].kind == "run":  # It may hang.
        return []
    quantized = open_source(lay_out(draft.output).to_bytes()).model
    layers = compare_layers(draft.request.source.model, quantized, spread_over(calls, SAMPLES))
    return [layer for layer in layers[:LAYERS] if layer.cause]


def explain_refusal(draft: Draft, calls: Sequence[Call]) -> str:
    request, plan, check = draft.request, draft.plan, draft.plan.check
    assert check is not None
    lines = [f"the quantized model is ruined, so none was written: {check.describe()}."]
    if check.made_up:
        return "\n".join([*lines, _next_recipe(draft), ON_REAL_SAMPLES, ALL_THE_SAME])
    layers = worst_layers(draft, calls)
    lines += ["These layers add the most error:"] * bool(layers)
    for layer in layers:
        cause = f": {layer.explanation}" if layer.explanation else ""
        lines.append(f"  {layer.op} {text.quoted(layer.scope)}, {layer.own_sqnr_db:.1f} dB{cause}")
        if layer.rule:
            lines.append(f"    rule to append: {json.dumps(rule_to_json(layer.rule))}")
    model = request.source.paths[0] if request.source.paths else "MODEL"
    options = f"--target {request.target.name} --calibration FILE --min-sqnr 20"
    is_coarse = any(d.form and d.weights and d.form.bits < 8 for d in plan.decisions)
    if is_coarse and not draft.fitted:
        lines.append("Weights this narrow need --algorithm GPTQ, or --recipe int4.")
    lines += [
        f"To find a recipe that works: tflq auto {model} {options}",
        ALL_THE_SAME,
    ]
    return "\n".join(lines)


def _next_recipe(draft: Draft) -> str:
    bits = min(d.form.bits for d in draft.plan.decisions if d.form)
    if bits < 4 or (bits == 4 and not draft.fitted):
        return "Use --recipe int4, which fits the weights, also without samples."
    return f"Use --recipe {'int8' if bits == 4 else 'weight_only_wfp16_afp32'}."
