"""A comparison as one HTML page. Names come from users' files, so the template escapes them all,
and the page's policy lets nothing load or run but its own script."""

import base64
import hashlib
from collections.abc import Sequence
from pathlib import Path

import jinja2

from tflite_quantizer.comparison import charts, wording
from tflite_quantizer.comparison.findings import Findings
from tflite_quantizer.utils import text

WORST = 4  # How many of the worst layers the page singles out.


def render(comparison: Findings, points: Sequence[charts.Point], figure: str) -> str:
    files = (Path(__file__).with_suffix(suffix) for suffix in (".html", ".css", ".js"))
    template, style, script = (file.read_text(encoding="utf-8") for file in files)
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "bytes": text.size,
        "printable": text.printable,
        "shorten": text.shorten,
        "db": wording.decibels,
        "ms": wording.milliseconds,
        "percent": "{:.0%}".format,
    }
    return environment.from_string(template).render(
        c=comparison,
        wording=wording,
        charts=charts,
        in_order=wording.in_order(comparison),
        worst=wording.worst(comparison, WORST),
        points=points,
        figure=figure,
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
