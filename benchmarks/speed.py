"""Whole-process time and peak memory of quantizing, against litert-quantizer and the floor.

    python benchmarks/speed.py --peer PEER_VENV/bin/python

The peer checks nothing, so tflq is timed with and without its check on made-up samples.
The floor is a process that imports NumPy, reads the input and writes as many bytes as tflq does.
Models are generated once into --models (about 4 GB). Jobs for smollm2.tflite run if it is there.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from measure import Command, compare, measure

Json = dict[str, Any]


def rules(
    bits: int,
    granularity: str = "CHANNELWISE",
    algorithm: str = "min_max_uniform_quantize",
    compute: str = "INTEGER",
    **weights: object,
) -> list[Json]:
    """A recipe in the JSON form that both tools read."""
    config = {
        "weight_tensor_config": {"num_bits": bits, "granularity": granularity, **weights},
        "compute_precision": compute,
        "explicit_dequantize": compute == "FLOAT",
    }
    return [{"regex": ".*", "operation": "*", "algorithm_key": algorithm, "op_config": config}]


RECIPES = {
    "int8": rules(8),
    "int8 per-tensor": rules(8, "TENSORWISE"),
    "int8 asymmetric weight-only": rules(8, compute="FLOAT", symmetric=False),
    "int4 block-32": rules(4, "BLOCKWISE_32"),
    "OCTAV int4": rules(4, algorithm="OCTAV"),
    "OCTAV int4 block-32": rules(4, "BLOCKWISE_32", "OCTAV"),
    "float16": rules(16, "TENSORWISE", "float_casting", "FLOAT", dtype="FLOAT"),
}
REAL_MODELS = ("smollm2",)
JOBS = [
    *(("decoder-1gb", recipe) for recipe in RECIPES),
    ("smollm2", "int8"),
    ("smollm2", "OCTAV int4 block-32"),
    ("decoder-float16", "int8"),
    ("decoder-matmul", "int8"),
    ("one-tensor-1gb", "int8"),
    ("one-tensor-1gb", "int8 per-tensor"),
    ("cnn-200mb", "int8"),
    ("ops-8k", "int8"),
    ("ops-80k", "int8"),
    ("cnn-300kb", "int8"),
]

API = """
import sys
from tflite_quantizer import Quantizer
Quantizer(sys.argv[1]).quantize(sys.argv[2], check=False).save(sys.argv[3])
"""
FLOOR = """
import sys, numpy
chunk, left = numpy.empty(1 << 20, "u1"), int(sys.argv[3])
with open(sys.argv[1], "rb", 0) as source, open(sys.argv[2], "wb") as output:
    while source.readinto(chunk) or left:
        left -= output.write(chunk[:left])
"""


def model_path(name: str, folder: Path) -> Path:
    path = folder / f"{name}.tflite"
    if not path.exists() and name not in REAL_MODELS:
        folder.mkdir(parents=True, exist_ok=True)
        script = Path(__file__).with_name("synthetic.py")
        subprocess.run([sys.executable, script, name, path], check=True)
    return path


def run_job(model: Path, recipe: str, peer: Path | None, runs: int, work: Path) -> Json:
    recipe_file, folder = work / "recipe.json", work / "out"
    recipe_file.write_text(json.dumps(RECIPES[recipe]))
    folder.mkdir(exist_ok=True)
    output, sizes = folder / "model.tflite", {}

    def take_output(name: str) -> None:
        sizes[name] = sum(file.stat().st_size for file in folder.iterdir())
        shutil.rmtree(folder)
        folder.mkdir()

    tflq = Path(sys.executable).with_name("tflq")
    commands: dict[str, Command] = {
        "cli": [tflq, "quantize", model, "--recipe", recipe_file, "-o", output],
        "unchecked": [tflq, "quantize", model, "--recipe", recipe_file, "-o", output, "--no-check"],
        "api": [sys.executable, "-c", API, model, recipe_file, output],
    }
    measure(
        commands["unchecked"]
    )  # Brings the model into the page cache, and gives the floor its size.
    take_output("cli")
    commands["floor"] = [sys.executable, "-c", FLOOR, model, output, str(sizes["cli"])]
    if peer:
        arguments = ["--model_file", model, "--recipe", recipe_file, "--output_dir", folder]
        commands["peer"] = [peer.with_name("litert-quantizer"), *arguments]
    results = compare(commands, runs, take_output)
    return {"model": model.stem, "recipe": recipe, "input_bytes": model.stat().st_size} | {
        name: asdict(result) | {"output_bytes": sizes[name]} for name, result in results.items()
    }


def _cost(result: Json | None) -> str:
    if result is None or result["error"]:
        return "failed" if result else "-"
    return f"{result['seconds']:.2f} s, {result['peak_mib']:.0f} MiB"


def _megabytes(result: Json | None) -> str:
    return f"{result['output_bytes'] / 1e6:,.2f}" if result and not result["error"] else "-"


def _speedup(row: Json, tool: str) -> str:
    ours, peer = row[tool], row.get("peer")
    if peer is None or peer["error"] or ours["error"]:
        return "-"
    return f"{peer['seconds'] / ours['seconds']:.1f}x"


# The sizes show where the peer is quick because it leaves the weights as they are.
COLUMNS = {
    "Model": lambda row: row["model"],
    "Recipe": lambda row: row["recipe"],
    "tflq": lambda row: _cost(row["cli"]),
    "`--no-check`": lambda row: _cost(row["unchecked"]),
    "API, `check=False`": lambda row: _cost(row["api"]),
    "Peer": lambda row: _cost(row.get("peer")),
    "Speed-up": lambda row: _speedup(row, "cli"),
    "Without the check": lambda row: _speedup(row, "unchecked"),
    "Floor": lambda row: _cost(row["floor"]),
    "MB in": lambda row: f"{row['input_bytes'] / 1e6:,.2f}",
    "MB out": lambda row: _megabytes(row["cli"]),
    "Peer's MB out": lambda row: _megabytes(row.get("peer")),
}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    cache = Path(tempfile.gettempdir(), "tflq-benchmark-models")
    parser.add_argument("--peer", type=Path, help="a Python that has litert-quantizer==0.11.0")
    parser.add_argument("--models", type=Path, default=cache, metavar="DIR", help="model cache")
    parser.add_argument("--only", default="", metavar="REGEX", help="searched in 'MODEL RECIPE'")
    parser.add_argument("--runs", type=int, default=3, metavar="N", help="default: 3")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    arguments = parser.parse_args()
    jobs = [job for job in JOBS if re.search(arguments.only, " ".join(job))]
    if not jobs:
        parser.error(f"--only matches none of: {', '.join(map(' '.join, JOBS))}")

    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|", flush=True)
    rows = []
    for name, recipe in jobs:
        model = model_path(name, arguments.models)
        if not model.exists():
            print(f"skipped: there is no {model}", file=sys.stderr)
            continue
        with tempfile.TemporaryDirectory() as work:
            row = run_job(model, recipe, arguments.peer, arguments.runs, Path(work))
        rows.append(row)
        print(f"| {' | '.join(cell(row) for cell in COLUMNS.values())} |", flush=True)
        for tool in ("cli", "unchecked", "api", "floor", "peer"):
            if error := row.get(tool, {}).get("error"):
                print(f"{tool} failed: {error}", file=sys.stderr)
    if arguments.json:
        arguments.json.write_text(json.dumps(rows, indent=2) + "\n")
    return any(row[tool]["error"] for row in rows for tool in ("cli", "unchecked", "api"))


if __name__ == "__main__":
    sys.exit(main())
