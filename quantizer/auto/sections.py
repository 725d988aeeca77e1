"""`auto` on an input: the largest model that has samples is searched, and any others get int8."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from tflite_quantizer.auto.goal import Goal
from tflite_quantizer.auto.search import Search
from tflite_quantizer.calibration.calibrate import Calibration
from tflite_quantizer.comparison.trials import Trials
from tflite_quantizer.execution.metrics import Metric
from tflite_quantizer.planning.draft import Request
from tflite_quantizer.planning.io import Io
from tflite_quantizer.recipe.rule import Rule
from tflite_quantizer.result import Quantized, Result
from tflite_quantizer.sections import float_ends, quantize_sections
from tflite_quantizer.source import Input, ModelSection
from tflite_quantizer.targets.profile import Target
from tflite_quantizer.unsampled import GIVE_SAMPLES, samples_for
from tflite_quantizer.utils import text
from tflite_quantizer.utils.errors import AccuracyError, DataError, NothingToDoError, QuantizerError
from tflite_quantizer.utils.modelfile.writer import lay_out
from tflite_quantizer.utils.system.progress import Progress


def auto(
    given: Input,
    calibrations: Mapping[ModelSection, Calibration],
    target: Target,
    io: Io,
    tie: tuple[tuple[str, ...], ...],
    goal: Goal,
    metric: Metric | None,
) -> Result:
    if goal.max_latency and not target.costs:
        raise QuantizerError(
            f"max_latency is for CPUs, since nothing here tells the time on {target.name}"
        )
    if goal.max_arena and target.runtime != "micro":
        raise QuantizerError(
            "max_arena is for TFLite Micro; pass --target micro (target= in Python)"
        )
    calibrations = calibrations or _made_up(given, target, io, goal)
    main = max(calibrations, key=lambda section: section.source.size)
    int8 = (Rule.static() if target.is_static_only else Rule.dynamic(),)
    models: dict[ModelSection, Quantized] = {}
    if requests := {s: Request(s.source, target, int8) for s in given.sections if s is not main}:
        with suppress(NothingToDoError), Progress(share=0.05):
            models = quantize_sections(
                given, requests, calibrations if target.is_static_only else {}
            )
    remark = ""
    if goal.max_size and given.container:
        room = max(_room_for(main, given, models, goal.max_size), 1)
        goal, remark = replace(goal, max_size=room), f"; the other sections leave {text.size(room)}"
    io = replace(io, floats=float_ends(given, main))
    search = Search(Request(main.source, target, (), io, tie=tie), calibrations[main], goal, metric)
    try:
        quantized, trial = search.run()
    except AccuracyError as error:
        raise AccuracyError(f"{error}{remark}") from None
    recipes = {section.type: int8 for section in models} | {main.type: trial.rules}
    trials = Trials(
        main,
        tuple(search.done()),
        trial,
        search.held_out,
        goal.uses_kl(trial.score),
        bool(calibrations[main].made_up),
    )
    return Result(given, models | {main: quantized}, recipes, None, trials)


def _made_up(given: Input, target: Target, io: Io, goal: Goal) -> dict[ModelSection, Calibration]:
    """They can tell which layers matter, and not what a model's figures on real inputs will be."""
    if goal.floors or target.is_static_only or io.has_integers:
        what = "a quality floor needs" if goal.floors else "integer activations need"
        raise DataError(f"{what} sample inputs: {GIVE_SAMPLES}")
    main = max(given.sections, key=lambda section: section.source.size)
    made_up = samples_for(Request(main.source, target, ()), given, to_fit=True)
    if made_up.is_noise:
        raise DataError(f"nothing tells what this model's inputs look like: {GIVE_SAMPLES}")
    return {main: Calibration(main.source, (), made_up.calls, made_up.description)}


def _room_for(
    main: ModelSection, given: Input, others: Mapping[ModelSection, Quantized], budget: int
) -> int:
    """The largest that one model may be, for the container to stay within `budget` bytes."""
    assert given.container and main.entry
    own = lay_out(main.source.model)
    spare = budget - given.with_files({s: q[1] for s, q in others.items()} | {main: own}).size
    return given.container.room_for(main.entry, own.size, spare)
