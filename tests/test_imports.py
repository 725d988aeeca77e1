"""Imports run one way, also those inside functions and for type hints."""

import ast
import graphlib
import importlib
import re
from pathlib import Path

import pytest

from tflite_quantizer.pipeline import PASSES

ROOT = Path(__file__).parents[1]
# Each may import only from itself and from those before it.
LAYERS = """
    version utils algorithms recipes ops recipe targets source data execution language calibration
    planning made_up transformer passes comparison refusal pipeline attempts mending checked
    unsampled best result sections firmware auto packs api cli __main__
""".split()  # noqa: SIM905
FILES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts)
    .removeprefix("quantizer.")
    .removesuffix(".__init__"): file
    for folder in ("quantizer", "algorithms", "utils", "recipes")
    for file in (ROOT / folder).rglob("*.py")
}


def imported(module):
    """The project's modules that one imports."""
    names = [step.path for step in PASSES] if module == "pipeline" else []
    for node in ast.walk(ast.parse(FILES[module].read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("tflite_quantizer"):
            names += [f"{node.module}.{alias.name}".partition(".")[2] for alias in node.names]
    return {name if name in FILES else name.rpartition(".")[0] or "__init__" for name in names}


def test_there_is_no_cycle():
    graphlib.TopologicalSorter({module: imported(module) for module in FILES}).prepare()


@pytest.mark.parametrize("module", sorted(FILES.keys() - {"__init__"}))
def test_no_layer_imports_a_later_one(module):
    allowed = LAYERS[: LAYERS.index(module.split(".")[0]) + 1]
    assert [name for name in imported(module) if name.split(".")[0] not in allowed] == []


def test_few_files_name_the_common_ops():
    common = "CONV_2D|FULLY_CONNECTED|RESHAPE|TRANSPOSE|SOFTMAX|CONCATENATION|LOGISTIC"
    naming = [name for name, file in FILES.items() if re.search(common, file.read_text("utf-8"))]
    assert len(naming) <= 14, "give the op's row a trait, and ask for that"


@pytest.mark.parametrize("package", ["tflite_quantizer", "tflite_quantizer.algorithms"])
def test_every_public_name_can_be_imported(package):
    exec(f"from {package} import *", names := {})
    assert names.keys() >= set(importlib.import_module(package).__all__)
