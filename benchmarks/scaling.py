"""How runs with samples grow: with the ops, with a layer's width, and with the size of activations.

python benchmarks/scaling.py
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from language import TFLQ, measured

# In a process of its own, since a child's peak memory starts from its parent's.
MAKE = """
import sys, numpy, synthetic
folder, rng = synthetic.Path(sys.argv[1]), numpy.random.default_rng(0)
synthetic.decoder(100, 64, 64, 100).save(folder / "400 ops.tflite")
synthetic.decoder(1000, 64, 64, 100).save(folder / "4,000 ops.tflite")
synthetic.decoder(1, 8, 16_000, 100).save(folder / "16,000 wide.tflite")
synthetic.cnn((16, 16), 1, side=512).save(folder / "512x512.tflite")
numpy.save(folder / "ids.npy", rng.integers(0, 100, (16, synthetic.TOKENS)))
numpy.save(folder / "images.npy", rng.random((40, 512, 512, 3), "f4"))
"""
FITTED = ["quantize", "--recipe", "dynamic_wi4b32_afp32", "--algorithm", "GPTQ", "--exact"]
STATIC = ["quantize", "--recipe", "static_wi8_ai8", "--exact"]
COMMANDS = {"GPTQ": FITTED, "static": STATIC}
JOBS = [
    *((model, "ids", job) for job in COMMANDS for model in ("400 ops", "4,000 ops")),
    ("16,000 wide", "ids", "GPTQ"),
    *(("512x512", "images", job) for job in ("GPTQ", "static")),
]


def main():
    print("| Model | Job | Seconds | Peak MiB | Disk MB |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-c", MAKE, folder], cwd=Path(__file__).parent, check=True)
        for model, data, job in JOBS:
            files = [f"{folder}/{model}.tflite", "--calibration", f"{folder}/{data}.npy"]
            cost, disk = measured([TFLQ, *COMMANDS[job], *files, "--overwrite"])
            figures = f"{cost.seconds:.1f} | {cost.peak_mib:,.0f} | {disk / 1e6:,.0f}"
            print(f"| {model} | {job} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
