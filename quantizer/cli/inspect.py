"""`tflq inspect`"""

import argparse
import re
import shutil
from collections import Counter
from collections.abc import Mapping
from typing import Any

from tflite_quantizer.api import Quantizer
from tflite_quantizer.cli import options
from tflite_quantizer.ops.constants import Constant, find_constants
from tflite_quantizer.planning.plan import Decision, Plan
from tflite_quantizer.planning.summary import summarize
from tflite_quantizer.recipe.matching import scope
from tflite_quantizer.recipe.rule import Rule
from tflite_quantizer.source import Input, Source, open_input
from tflite_quantizer.utils import text
from tflite_quantizer.utils.graph.ends import ends
from tflite_quantizer.utils.graph.ir import Model, Op, Tensor
from tflite_quantizer.utils.modelfile.container import KINDS

Json = dict[str, Any]
MIN_SCOPE_WIDTH = 48


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_recipe(parser, None)
    options.add_target(parser)
    parser.add_argument("--match", default="", metavar="REGEX", help="only the ops that it finds")
    parser.add_argument("--full", action="store_true", help="do not shorten scopes")


def run(arguments: argparse.Namespace) -> options.Output:
    wanted = re.compile(Rule.no_quantize(arguments.match).regex)
    given, plans = open_input(arguments.model), {}
    if arguments.recipe:
        settings = options.keywords(arguments, "algorithm", "exact")
        plans = Quantizer(given, arguments.target).plans(arguments.recipe, **settings)
    models = {s.label: _report(s.source, plans.get(s.label), wanted) for s in given.sections}
    report = _contents(given) | {"models": models} if given.container else models[""]
    if arguments.json:
        return report
    lines = _contents_lines(report, given.container.title) if given.container else []
    for label, own in models.items():
        if label:
            remark = " (no recipe)" if plans and label not in plans else ""
            lines += ["", f"Section {text.quoted(label)}{remark}"]
        lines += _lines(own, plans.get(label), arguments.full)
    return "\n".join(lines)


def _contents(given: Input) -> Json:
    assert given.container
    return {
        "bytes": given.data.size,
        "version": ".".join(map(str, getattr(given.container, "version", ()))) or None,
        "sections": [
            {
                "kind": KINDS.get(section.kind, f"type {section.kind}"),
                "model_type": section.model_type,
                "start": section.start,
                "bytes": section.end - section.start,
            }
            for section in given.container.sections
        ],
    }


def _contents_lines(report: Json, title: str) -> list[str]:
    rows = (
        (text.size(section["bytes"]), section["kind"], text.shorten(section["model_type"] or ""))
        for section in report["sections"]
    )
    return [f"{text.size(report['bytes'])}: {title}", *text.table(rows, right=[0])]


def _report(source: Source, plan: Plan | None, wanted: re.Pattern[str]) -> Json:
    model = source.model
    decisions = {decision.op: decision for decision in plan.decisions} if plan else {}
    ops = [
        _describe(index, op, find_constants(model), decisions.get(op))
        for index, graph in enumerate(model.subgraphs)
        for op in graph.ops
        if wanted.search(scope(op))
    ]
    return {
        "bytes": source.size,
        "signatures": _interfaces(model),
        "op_counts": dict(Counter(op.label for op in model.ops()).most_common()),
        "metadata": [name for name, _ in model.metadata],
        "ops": ops,
        "warnings": list(plan.warnings) if plan else [],
    }


def _interfaces(model: Model) -> list[Json]:
    listed = ends(model)

    def side(key: str | None, which: str) -> list[Json]:
        own = (end for end in listed if (end.signature, end.side) == (key, which))
        return [end.to_json() | {"description": end.describe()} for end in own]

    return [
        {
            "key": signature.key,
            "subgraph": signature.subgraph,
            "inputs": side(signature.key, "input"),
            "outputs": side(signature.key, "output"),
        }
        for signature in model.entry_points()
    ]


def _tensor(name: str, tensor: Tensor) -> Json:
    return {"name": name, "type": tensor.type.lower(), "shape": list(tensor.signature)}


def _describe(
    subgraph: int, op: Op, constants: Mapping[Tensor, Constant], decision: Decision | None
) -> Json:
    stored = [constants[t].origin if t in constants else t for t in op.operands]
    weights = [t for t in stored if t.data is not None and len(t.shape) > 1 and t.type != "INT32"]
    largest = max(weights, key=lambda tensor: tensor.size, default=None)
    return {
        "subgraph": subgraph,
        "index": op.position,
        "op": op.label,
        "scope": scope(op),
        "weights": largest and _tensor(largest.name, largest),
    } | (decision.to_json() if decision else {})


def _typed(tensor: Json | None) -> str:
    return f"{tensor['type']}[{','.join(map(str, tensor['shape']))}]" if tensor else ""


def _lines(report: Json, plan: Plan | None, full: bool) -> list[str]:
    counts = ", ".join(f"{n} {text.shorten(kind)}" for kind, n in report["op_counts"].items())
    lines = [f"{text.size(report['bytes'])}: {counts}"]
    for signature in report["signatures"]:
        key = signature["key"]
        lines += ["", f"Signature {text.quoted(key)}" if key else "No signature"]
        lines += text.table(
            (side[:-1], text.shorten(tensor["name"]), tensor["description"])
            for side in ("inputs", "outputs")
            for tensor in signature[side]
        )
    rows = [["#", "op", "weights", *(["rule", "becomes"] if plan else [])]]
    for op in report["ops"]:
        place = f"{op['subgraph']}:{op['index']}" if op["subgraph"] else str(op["index"])
        fate = [str(op.get("rule") or ""), op.get("becomes", "")] if plan else []
        rows.append([place, text.shorten(op["op"], 32), _typed(op["weights"]), *fate])
    table = text.table(rows, right=[0])
    used = max(map(len, table)) + 2
    room = max(shutil.get_terminal_size((120, 0)).columns - used, MIN_SCOPE_WIDTH)
    scopes = ["scope", *(op["scope"] for op in report["ops"])]
    lines.append("")
    for row, name in zip(table, scopes, strict=True):
        lines.append(row.ljust(used) + (text.printable(name) if full else text.shorten(name, room)))
    if not full and any(len(name) > room for name in scopes):
        lines.append("A regex sees whole scopes. --full shows them, and --match tries a regex.")
    if plan:
        lines += ["", "The recipe would give:", *summarize(plan)]
        lines += [f"Warning: {warning}" for warning in plan.warnings]
    return lines
