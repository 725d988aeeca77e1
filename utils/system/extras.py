"""Optional libraries."""

import importlib
from typing import Any

from tflite_quantizer.utils.errors import QuantizerError

PACKAGES = {
    "images": "pillow",
    "audio": "soundfile soxr",
    "text": "litert-lm-builder sentencepiece tokenizers",
}


class MissingExtraError(QuantizerError):
    """A library that is needed is not installed."""


def optional(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"reading {extra} takes the extra `{extra}`; "
            f"install it with `pip install {PACKAGES[extra]}`"
        ) from error
