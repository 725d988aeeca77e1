"""The one verdict, in one set of words, for the check, `compare` and `auto`."""

import math
from dataclasses import asdict
from typing import Any

from tflite_quantizer.execution.findings import CLOSE_DB, DAMAGED_DB, VERY_CLOSE_DB, Finding
from tflite_quantizer.utils.decibels import MAX_DB

# The least quality for each grade.
GRADES = (
    (MAX_DB, "good", "The outputs are identical"),
    (VERY_CLOSE_DB, "good", "The outputs are very close"),
    (CLOSE_DB, "good", "The outputs are close"),
    (DAMAGED_DB, "fair", "The outputs differ noticeably"),
    (-math.inf, "poor", "The outputs are badly damaged"),
)


def verdict(quality_db: float) -> tuple[str, str]:
    """A grade and a sentence."""
    return next((grade, words) for least, grade, words in GRADES if quality_db >= least)


def verdict_json(findings: tuple[Finding, ...]) -> dict[str, Any]:
    quality = findings[0].quality_db if findings else MAX_DB
    grade, words = verdict(quality)
    listed = [asdict(finding) for finding in findings]
    return {"grade": grade, "verdict": words, "quality_db": quality, "findings": listed}
