"""Runs models in another environment, which holds one runtime and nothing of this project.

    python device_runner.py RUNTIME RESULTS MODEL...

Beside each MODEL.tflite lies MODEL.npz, with each input's samples along the first axis. RESULTS
gets MODEL.npz with the outputs, and MODEL.log with what the runtime said. Each model has a process
of its own, since runtimes crash. This must run on Python 3.9.
"""

import importlib
import os
import signal
import sys
import traceback
from contextlib import suppress
from pathlib import Path

import numpy as np

MODULES = (
    "ai_edge_litert.interpreter",
    "tflite_runtime.interpreter",
    "tensorflow.lite.python.interpreter",
)
SECONDS = 120


def interpreter_module():
    for name in MODULES:
        with suppress(ImportError):
            return importlib.import_module(name)
    raise SystemExit("this environment has no TFLite runtime")


def on_cpu(module, path, samples):
    """On XNNPACK, and then on the builtin kernels."""
    kinds = module.OpResolverType
    for kind in (kinds.AUTO, kinds.BUILTIN_WITHOUT_DEFAULT_DELEGATES):
        for sample in samples:
            loaded = module.Interpreter(path, num_threads=1, experimental_op_resolver_type=kind)
            loaded.allocate_tensors()
            for details, value in zip(loaded.get_input_details(), sample):  # noqa: B905
                loaded.set_tensor(details["index"], value)
            loaded.invoke()
            yield [loaded.get_tensor(details["index"]) for details in loaded.get_output_details()]


def on_gpu(module, path, samples):
    """What the GPU does not take runs on the CPU, and is logged."""
    from ai_edge_litert import compiled_model, options
    from ai_edge_litert.hardware_accelerator import HardwareAccelerator

    settings = options.Options(HardwareAccelerator.GPU | HardwareAccelerator.CPU)
    settings.gpu_options.enforce_f32 = True
    model = compiled_model.CompiledModel.from_file(path, options=settings)
    described = module.Interpreter(path).get_output_details()
    inputs, outputs = model.create_input_buffers(0), model.create_output_buffers(0)
    for sample in samples:
        for buffer, value in zip(inputs, sample):  # noqa: B905
            buffer.write(np.ascontiguousarray(value))
        model.run_by_index(0, inputs, outputs)
        yield [
            buffer.read(int(np.prod(details["shape"])), details["dtype"])
            for buffer, details in zip(outputs, described)  # noqa: B905
        ]


def in_mediapipe(module, path, samples):
    """The scores of an image classifier, by class. The samples are raw pixels."""
    import mediapipe
    from mediapipe.tasks.python import BaseOptions, vision

    classifier = vision.ImageClassifier.create_from_options(
        vision.ImageClassifierOptions(BaseOptions(model_asset_path=path))
    )
    for (pixels,) in samples:
        image = mediapipe.Image(mediapipe.ImageFormat.SRGB, np.ascontiguousarray(pixels[0]))
        found = classifier.classify(image).classifications[0].categories
        yield [np.float32([c.score for c in sorted(found, key=lambda c: c.index)])]


def run(work, module, model, results):
    with (results / f"{model.stem}.log").open("w") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    signal.alarm(SECONDS)
    columns = list(np.load(model.with_suffix(".npz")).values())
    samples = [[np.array(column[at]) for column in columns] for at in range(len(columns[0]))]
    outputs = zip(*work(module, str(model), samples))  # noqa: B905
    np.savez(results / f"{model.stem}.npz", *map(np.stack, outputs))


def main():
    runtime, results, *models = sys.argv[1:]
    work = {"cpu": on_cpu, "gpu": on_gpu, "mediapipe": in_mediapipe}[runtime]
    module = None if runtime == "mediapipe" else interpreter_module()
    if module:
        package = importlib.import_module(module.__name__.partition(".")[0])
        family = "LiteRT" if package.__name__ == "ai_edge_litert" else "TFLite"
        Path(results, "release").write_text(f"{family} {package.__version__}")
    for model in models:
        if child := os.fork():
            os.waitpid(child, 0)
            continue
        try:
            run(work, module, Path(model), Path(results))
        except Exception:
            traceback.print_exc()
        sys.stderr.flush()
        os._exit(0)


if __name__ == "__main__":
    main()
