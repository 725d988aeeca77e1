"""The examples in the docs run, their links lead somewhere, and generated pages are current."""

import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import jsonschema
import pytest
from runtimes import MODELS
from test_media import save_digits

from tflite_quantizer import Quantizer, load_recipe
from tflite_quantizer.algorithms import registry
from tflite_quantizer.cli import main

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(<!-- not run -->\s*)?^ *```(\w+)\n(.*?)^ *```", re.S | re.M)
DIGITS = MODELS / "digits.tflite"
# The files that the examples speak of.
STAND_INS = {
    **dict.fromkeys(("model.tflite", "v1.tflite", "v2.tflite"), DIGITS),
    "samples.npz": MODELS / "digits.calib.npz",
    "test.npz": MODELS / "digits.eval.npz",
}


def examples(page):
    found = BLOCK.findall(page.read_text(encoding="utf-8"))
    return [(language, code) for skipped, language, code in found if not skipped]


def run_commands(script, capsys):
    """Runs the tflq commands. The others install things, which CI does itself."""
    for line in re.split(r"\n|&&", script.replace("\\\n", " ")):
        words = shlex.split(line, comments=True)
        if not words or Path(words[0]).name != "tflq":
            continue
        arguments, redirect = (words[1:-2], words[-1]) if ">" in words else (words[1:], None)
        capsys.readouterr()
        assert main(arguments) == 0, line
        if redirect:
            Path(redirect).write_text(capsys.readouterr().out)


@pytest.mark.parametrize("page", [p for p in PAGES if examples(p)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch, capsys):
    registry.find("min_max")
    monkeypatch.setattr(registry, "_ALGORITHMS", dict(registry._ALGORITHMS))
    for number, (language, code) in enumerate(examples(page)):
        folder = tmp_path / str(number)
        shutil.copytree(MODELS, folder / "tests" / "models")
        monkeypatch.chdir(folder)
        for name, source in STAND_INS.items():
            shutil.copy(source, name)
        if "photos" in code:
            save_digits(folder / "photos")
        Quantizer(DIGITS).quantize().save("model.int8.tflite")
        if language == "python":
            exec(compile(code, page.name, "exec"), {})
        elif language == "sh":
            run_commands(code, capsys)
        elif language == "json":
            assert load_recipe(json.loads(code))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_generated_pages_are_current():
    for name, content in runpy.run_path(str(ROOT / "docs/generate.py"))["PAGES"].items():
        assert (ROOT / "docs" / name).read_text("utf-8") == content(), "run docs/generate.py"


def test_the_schema_takes_every_named_recipe_and_refuses_a_typo():
    schema = json.loads((ROOT / "docs/recipe.schema.json").read_text("utf-8"))
    validator = jsonschema.Draft202012Validator(schema)
    for file in ROOT.glob("recipes/*.json"):
        validator.validate(json.loads(file.read_text("utf-8")))
    assert not validator.is_valid([{"operation": "CONV2D", "algorithm_key": "no_quantize"}])
    assert not validator.is_valid([{"op_config": {"weight_tensor_config": {"bits": 8}}}])
