"""A comparison in words. The terminal and the page say the same things."""

import json
from collections import Counter
from collections.abc import Callable

from tflite_quantizer.comparison.findings import Findings, Side
from tflite_quantizer.comparison.layers import Layer
from tflite_quantizer.execution.findings import DAMAGED_DB
from tflite_quantizer.execution.verdict import verdict
from tflite_quantizer.recipe.json_format import rule_to_json
from tflite_quantizer.recipe.rule import Rule
from tflite_quantizer.utils import text
from tflite_quantizer.utils.decibels import MAX_DB

RANDOM = (
    "The inputs were random, so these figures show that the model runs and little about its "
    "accuracy. Give real samples with --data (data= in Python)."
)


def decibels(value: float) -> str:
    return {MAX_DB: "exact", -MAX_DB: "broken"}.get(value, f"{value:.1f} dB")


def milliseconds(value: float | None) -> str:
    if value is None:
        return "not timed"
    return f"{value:,.0f} ms" if value >= 100 else f"{round(value, 3):.3g} ms"


def place(layer: Layer) -> str:
    return f"{layer.subgraph}:{layer.position}" if layer.subgraph else str(layer.position)


def rule_text(rule: Rule) -> str:
    return json.dumps(rule_to_json(rule))


def remedy(rule: Rule) -> str:
    return f"Use {rule.form.describe()}" if rule.form else "Leave it in float"


def samples(comparison: Findings) -> str:
    return text.count(comparison.samples, "random sample" if comparison.random_inputs else "sample")


def headline(comparison: Findings) -> str:
    """What the verdict rests on."""
    findings = comparison.score.findings
    return findings[0].describe() if findings else decibels(comparison.sqnr_db)


def integer_macs(side: Side) -> str:
    return "{static:.0%} static, {dynamic:.0%} dynamic".format(**side.mac_shares)


def builtin_ops(side: Side) -> str:
    if side.speed.builtin_ops is None:
        return "unknown"
    kinds = Counter(text.shorten(op.label, 32) for op in side.speed.builtin_ops).most_common()
    listed = ", ".join(f"{count} {kind}" for kind, count in kinds[:6])
    return listed + ", ..." * (len(kinds) > 6) or "none"


def worst(comparison: Findings, top: int) -> list[Layer]:
    return [layer for layer in comparison.layers if layer.cause][:top]


def in_order(comparison: Findings) -> list[Layer]:
    return sorted(comparison.layers, key=lambda layer: (layer.subgraph, layer.positions[-1]))


def breakdown(comparison: Findings) -> str:
    """Where a ruined model goes wrong, if the worst layer comes later: ops can amplify errors."""
    layers = in_order(comparison) if comparison.score.quality_db < DAMAGED_DB else []
    end = next((at for at, x in enumerate(layers, 1) if x.accumulated_sqnr_db < DAMAGED_DB), 0)
    suspect = min(layers[:end], key=lambda layer: layer.own_sqnr_db, default=None)
    if suspect is None or not suspect.cause or suspect is comparison.layers[0]:
        return ""
    return (
        f"The signal is already under {DAMAGED_DB:g} dB at #{place(layers[end - 1])}. Start with "
        f"{text.shorten(suspect.op, 32)} #{place(suspect)}, which adds the most error up to there."
    )


_COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "sqnr_db": ("SQNR", decibels),
    "mse": ("MSE", "{:.3g}".format),
    "cosine": ("cosine", "{:.5f}".format),
    "median_relative_difference": ("median diff.", "{:.2%}".format),
    "kl": ("KL", "{:.3g}".format),
    "agreement": ("top-1 agreement", "{:.1%}".format),
    "float_accuracy": ("float accuracy", "{:.1%}".format),
    "accuracy": ("accuracy", "{:.1%}".format),
    "metric": ("metric", "{:.4g}".format),
}


def output_table(comparison: Findings) -> list[list[str]]:
    """A heading, then the outputs from the worst on, without the columns that none has."""
    quality = {finding.output: finding.quality_db for finding in comparison.score.findings[::-1]}
    outputs = sorted(
        comparison.score.outputs, key=lambda o: (quality.get(o.name, MAX_DB), o.sqnr_db)
    )
    columns = [["output", *(text.shorten(output.name, 40) for output in outputs)]]
    for key, (title, show) in _COLUMNS.items():
        # Top-1 agreement means nothing for outputs that are not class scores.
        values = [getattr(o, key) if key != "agreement" or o.has_choice else None for o in outputs]
        if any(value is not None for value in values):
            columns.append([title, *("" if value is None else show(value) for value in values)])
    return [list(row) for row in zip(*columns, strict=True)]


def on_text(comparison: Findings) -> dict[str, str]:
    """Empty unless the samples were a language model's text."""
    figures = {}
    if comparison.perplexity is not None:
        figures["perplexity"] = f"{comparison.float_perplexity:.4g} -> {comparison.perplexity:.4g}"
    before, after = (s.speed.tokens_per_second or {} for s in (comparison.before, comparison.after))
    for name, rate in after.items():
        figures[name] = f"{before[name]:,.1f} -> " if name in before else ""
        figures[name] += f"{rate:,.1f} tokens/s"
    return figures


def summary(comparison: Findings, top: int) -> str:
    before, after = comparison.before, comparison.after
    sentence = verdict(comparison.score.quality_db)[1]
    lines = [f"{sentence}: {headline(comparison)} on {samples(comparison)}."]
    lines += [RANDOM] * comparison.random_inputs
    outputs = output_table(comparison)
    lines += ["", *text.table(outputs, range(1, len(outputs[0]))), ""]
    times = (milliseconds(side.speed.milliseconds) for side in (before, after))
    figures = {
        "size": f"{text.size(before.bytes)} -> {text.size(after.bytes)}",
        "latency": " -> ".join(times),
        "integer MACs": integer_macs(after),
        "off XNNPACK": f"{builtin_ops(after)} (float model: {builtin_ops(before)})",
    }
    if after.speed.tokens_per_second:
        del figures["latency"], figures["off XNNPACK"]
    lines += text.table((figures | on_text(comparison)).items())
    if layers := worst(comparison, top):
        rows = [("#", "op", "own", "accumulated", "form", "cause", "scope")]
        for layer in layers:
            op, scope = text.shorten(layer.op, 32), text.shorten(layer.scope, 48)
            own, accumulated = decibels(layer.own_sqnr_db), decibels(layer.accumulated_sqnr_db)
            rows.append((place(layer), op, own, accumulated, layer.form, layer.cause, scope))
        lines += ["", "The layers that add the most error:", *text.table(rows, (0, 2, 3))]
        lines += filter(None, [breakdown(comparison)])
        lines += ["", "To mend a layer, append its rule to the recipe."]
    for layer in layers:
        advice = f" {remedy(layer.rule)}:" if layer.rule else ""
        lines.append(f"  #{place(layer)}: {layer.explanation}{advice}")
        lines += [f"    {rule_text(layer.rule)}"] if layer.rule else []
    return "\n".join(lines)
