"""Says what a file is when it is not the model that it was taken for."""

import re

from tflite_quantizer.utils.system.mapping import Bytes

CONTAINER_MAGIC = b"LITERTLM"
_ZIP = rb"\0{0,8}PK\x03\x04"
# A pattern for the first bytes, and what a match is.
_LOOKALIKES = {
    rb"\Z": "empty; export or download it again",
    rb"version https://git-lfs": "a Git LFS pointer; fetch the real file with `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)": "a web page; download the raw file",
    _ZIP: "a zip archive or a .task bundle, where one .tflite model is needed; unzip it",
    rb"\x1f\x8b": "a gzip archive; unpack it and pass the .tflite inside",
    rb"\x89HDF": "a Keras HDF5 file; convert it to .tflite first",
    CONTAINER_MAGIC: "a .litertlm container, where one .tflite model is needed",
    rb"TFLQPACK": "a pack; turn it back into a model with `tflq unpack`",
    rb"\x93NUMPY": "a NumPy array, not a TFLite model",
    rb"(?s).{8}\{\"": "a safetensors or JSON file, not a TFLite model",
    rb"GGUF": "a GGUF file, not a TFLite model",
    rb"\x08[\x03-\x0f][\x12\x1a\x22\x28\x32\x3a\x42]": "an ONNX model; convert it to .tflite first",
    rb"(?s).{1,7}\Z": "cut short; export or download it again",
}


def is_container(data: Bytes) -> bool:
    return data[: len(CONTAINER_MAGIC)].tobytes() == CONTAINER_MAGIC


def is_bundle(data: Bytes) -> bool:
    return bool(re.match(_ZIP, data[:16].tobytes()))


def describe_file(data: Bytes) -> str:
    """Completes the sentence "The file is ..."."""
    head = data[:256].tobytes()
    guesses = (what for pattern, what in _LOOKALIKES.items() if re.match(pattern, head))
    return next(guesses, "not a TFLite model: it lacks the TFL3 identifier")
