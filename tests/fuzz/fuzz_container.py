"""Fuzzes the container's header and external weights."""

import contextlib
import io

import numpy as np
from driver import fuzz, instrumented

with instrumented():
    from containers import DECODER, VISION, container, decoder, encoder, externalized
    from damage import edited

    from tflite_quantizer import QuantizerError
    from tflite_quantizer.source import open_input
    from tflite_quantizer.utils.modelfile import external  # noqa: F401
    from tflite_quantizer.utils.modelfile.container import ContainerFile, read_container

MODEL, WEIGHTS = externalized(encoder(), "tflite_weights")
SEED = container({VISION: MODEL, DECODER: decoder()}, {VISION: WEIGHTS})
HEADER_END = int.from_bytes(SEED[24:32], "little")
PLACES = [*range(HEADER_END), *range(SEED.index(MODEL), SEED.index(MODEL) + len(MODEL))]


def check(edits: bytes) -> None:
    try:
        given = open_input(edited(SEED, edits, PLACES))
    except QuantizerError:
        return
    with contextlib.suppress(QuantizerError):
        assert given.sections[0].source.size
    if original := given.container:
        first, *rest = original.sections
        plan, file = ContainerFile(original, {first: None}), io.BytesIO()
        try:
            plan.write(file)
        except QuantizerError:
            return
        assert file.tell() == plan.size
        copy = read_container(np.frombuffer(file.getvalue(), np.uint8))
        for old, new in zip(rest, copy.sections, strict=True):
            assert (old.kind, old.model_type) == (new.kind, new.model_type)
            assert np.array_equal(original.content(old), copy.content(new))


if __name__ == "__main__":
    fuzz(check)
