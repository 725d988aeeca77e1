"""Op versions: the lowest that covers what an op uses, so that older runtimes refuse cleanly."""

from functools import cache

from tflite_quantizer.ops.table import OPS
from tflite_quantizer.recipe.rule import Form

_DEQUANTIZE = {"INT8": 2, "INT16": 3, "FLOAT16": 3, "INT4": 6, "INT2": 7}
_DEQUANTIZE_PER_CHANNEL = 5


@cache
def version(kind: str, form: Form, *features: str) -> int:
    """The op table lists versions by mode, weight bits and granularity, alone or after the mode."""
    row = OPS[kind]
    mode, of_weights = form.kernel, (f"w{form.bits}", form.weight_format[-1])
    used = (mode, *of_weights, *(f"{mode} {feature}" for feature in of_weights), *features)
    versions = {"a8": row.a8 or 1, "a16": row.a16 or 1, **row.versions}
    return max(versions.get(feature, 1) for feature in used)


def dequantize_version(tensor_type: str, per_channel: bool = False) -> int:
    return max(_DEQUANTIZE.get(tensor_type, 1), _DEQUANTIZE_PER_CHANNEL if per_channel else 1)
