"""`tflq calibrate`"""

import argparse

from tflite_quantizer.api import Quantizer
from tflite_quantizer.calibration.routing import Routes
from tflite_quantizer.cli import options, process
from tflite_quantizer.data.doubts import doubts
from tflite_quantizer.source import open_input
from tflite_quantizer.utils import text
from tflite_quantizer.utils.system.files import check_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_calibration(parser, required=True)
    options.add_output(parser, "the statistics file to write", required=True)
    options.add_threads(parser)


def run(arguments: argparse.Namespace) -> options.Output:
    check_output(
        arguments.output, arguments.overwrite, [arguments.model, *options.sample_paths(arguments)]
    )
    quantizer = Quantizer(given := open_input(arguments.model), threads=arguments.threads)
    statistics = quantizer.calibrate(arguments.calibration, **options.reading(arguments))
    whole = Routes(given).whole
    for doubt in doubts(whole.model, statistics.calls_for(whole)):  # The file keeps no samples.
        process.tell("warning", doubt)
    statistics.save(arguments.output, arguments.overwrite)
    tensors, samples = len(statistics.tensors), statistics.samples
    if arguments.json:
        return {"output": arguments.output, "tensors": tensors, "samples": samples}
    observed = f"{text.count(tensors, 'tensor')} observed on {text.count(samples, 'sample')}"
    return f"Wrote {text.printable(arguments.output)}: {observed}"
