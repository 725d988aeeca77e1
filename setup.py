"""Installs the four top-level folders as one package, `tflite_quantizer`."""

import runpy
from pathlib import Path

from setuptools import find_packages, setup

FOLDERS = {
    "tflite_quantizer": "quantizer",
    "tflite_quantizer.algorithms": "algorithms",
    "tflite_quantizer.utils": "utils",
    "tflite_quantizer.recipes": "recipes",
}
RUNTIME = ["ai-edge-litert>=2.3"]
IMAGES, AUDIO = ["pillow>=10.1"], ["soundfile>=0.12", "soxr>=0.3"]
TEXT = ["litert-lm-builder>=0.18", "sentencepiece>=0.2", "tokenizers>=1.0"]

setup(
    name="tflite-quantizer",
    version=runpy.run_path("quantizer/version.py")["VERSION"],
    description="Fast, accurate post-training quantization for TFLite/LiteRT models, in NumPy",
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.10",
    package_dir=FOLDERS,
    packages=[
        *FOLDERS,
        *(f"{name}.{sub}" for name, folder in FOLDERS.items() for sub in find_packages(folder)),
    ],
    package_data={
        "tflite_quantizer": ["py.typed"],
        "tflite_quantizer.comparison": ["page.*"],
        "tflite_quantizer.language": ["*.txt"],
        "tflite_quantizer.recipes": ["*.json"],
        "tflite_quantizer.targets": ["*.json", "*/*.json"],
    },
    install_requires=[
        "absl-py>=2.0",
        "flatbuffers>=24.3",
        "jinja2>=3.1",
        "ml-dtypes>=0.4",
        "numpy>=1.26",
        "tflite>=2.18",
        "threadpoolctl>=3.5",
        "tqdm>=4.66",
    ],
    extras_require={
        "runtime": RUNTIME,
        "images": [*RUNTIME, *IMAGES],
        "audio": [*RUNTIME, *AUDIO],
        "text": [*RUNTIME, *TEXT],
        "dev": [
            *RUNTIME,
            *IMAGES,
            *AUDIO,
            *TEXT,
            "jsonschema",
            "mypy",
            "pytest",
            "pytest-xdist",
            "ruff",
            # Where it has a wheel. Elsewhere the tests leave that runtime out.
            "tflite-micro; sys_platform == 'linux' and platform_machine == 'x86_64'"
            " and python_version < '3.15'",
        ],
    },
    entry_points={"console_scripts": ["tflq = tflite_quantizer.cli:main"]},
    classifiers=[
        "Operating System :: MacOS",
        "Operating System :: Microsoft :: Windows",
        "Operating System :: POSIX :: Linux",
        "Programming Language :: Python :: 3",
        "Typing :: Typed",
    ],
    # Type checkers cannot follow the import hook that the default editable mode uses.
    options={"editable_wheel": {"mode": "strict"}},
)
