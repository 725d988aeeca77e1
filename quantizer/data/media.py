"""From many photos or sounds to a bounded number of samples with labels."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from tflite_quantizer.data import audio, images
from tflite_quantizer.data.classes import class_numbers
from tflite_quantizer.data.listing import SampleFile, spread_over, spread_over_labels
from tflite_quantizer.data.reading import Reading
from tflite_quantizer.utils.graph.codes import Array
from tflite_quantizer.utils.graph.ir import Model, Signature
from tflite_quantizer.utils.system.progress import Progress

MEDIA = {"photos": images, "sounds": audio}
MAX_SAMPLES = 1000  # Unless more are asked for. Each waits on disk.
MIN_STREAM = 64  # Steps from one sound, so that a state has time to settle.


def read_media(
    files: Sequence[SampleFile], model: Model, entry: Signature, at: int, reading: Reading
) -> Iterator[tuple[Path, Array, list[list[int]] | None]]:
    """For the input `at`: a file, a stack of its samples, and their labels."""
    kind, (name, tensor), room = files[0].kind, entry.inputs[at], reading.samples or MAX_SAMPLES
    medium, classes = MEDIA[kind], class_numbers({file.label for file in files}, model, entry)
    is_stream = len(entry.inputs) > 1 and medium is audio
    chosen = spread_over_labels(
        files, -(-room // MIN_STREAM) if is_stream else room * medium.batch(tensor)
    )
    with Progress(f"Reading {kind}", len(chosen), share=0.03) as progress:
        for done, (used, values) in enumerate(medium.read(chosen, name, tensor, model, reading)):
            share = max(room // (len(chosen) - done), 1)  # A long sound leaves the others theirs.
            values = values[:share] if is_stream else values[spread_over(range(len(values)), share)]
            labels = [[classes[file.label] for file in used]] * len(values) if classes else None
            yield used[0].path, values, labels
            room -= len(values)
            progress.advance(len(used))
