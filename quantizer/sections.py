"""Runs the pipeline on each model of an input. A bare model is a container of one section."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from tflite_quantizer.best import spelt_out
from tflite_quantizer.ops.table import row_of
from tflite_quantizer.passes.reopening import reopened
from tflite_quantizer.planning.draft import Draft, Request
from tflite_quantizer.planning.io import Io
from tflite_quantizer.planning.params_generator import ParamsGenerator
from tflite_quantizer.planning.plan import Edge
from tflite_quantizer.recipe.loading import DEFAULT_SECTION, Recipes, default_rules
from tflite_quantizer.recipe.rule import Rule
from tflite_quantizer.result import Quantized
from tflite_quantizer.source import Input, ModelSection
from tflite_quantizer.unsampled import run_unsampled
from tflite_quantizer.utils import text
from tflite_quantizer.utils.errors import (
    DataError,
    ModelError,
    NothingToDoError,
    QuantizerError,
    RecipeError,
    UnfitError,
    unknown,
)
from tflite_quantizer.utils.graph.ends import ends
from tflite_quantizer.utils.modelfile.writer import lay_out
from tflite_quantizer.utils.system.progress import Progress

if TYPE_CHECKING:
    from tflite_quantizer.calibration.calibrate import Calibration


def rules_by_section(given: Input, recipes: Recipes) -> dict[ModelSection, tuple[Rule, ...]]:
    """For the sections that have a recipe."""
    if not given.container:
        return {given.sections[0]: default_rules(recipes)}
    if chosen := {s: rules for s in given.sections if (rules := s.rules(recipes))}:
        return chosen
    raise RecipeError(
        f"the recipe is for the sections {_listed(list(recipes))}, and the container has "
        f"{_listed([s.label for s in given.sections])}; name those, or add {DEFAULT_SECTION!r}"
    )


def quantize_sections(
    given: Input,
    requests: Mapping[ModelSection, Request],
    calibrations: "Mapping[ModelSection, Calibration]",
) -> dict[ModelSection, Quantized]:
    """A section in which there is nothing to do is left out, unless that holds for all."""
    models, idle, left = {}, [], sum(section.source.size for section in requests)
    for section, request in _with_own_ties(requests).items():
        try:
            is_spared = calibrations and section not in calibrations  # Gates hold for the others.
            request = replace(request, gates={}) if is_spared else request
            request = replace(request, io=replace(request.io, floats=float_ends(given, section)))
            share, left = section.source.size / left, left - section.source.size
            with Progress(share=share):
                draft = _run(given, section, request, calibrations.get(section))
            models[section] = draft.plan, lay_out(draft.output)
        except NothingToDoError as error:
            idle.append(f"{section.prefix}{error}")
        except QuantizerError as error:
            raise type(error)(f"{section.prefix}{error}") from None
    if not models:
        raise NothingToDoError("\n".join(idle))
    return models


def float_ends(given: Input, section: ModelSection) -> dict[Edge, str]:
    """The inputs and outputs whose type is not ours to change, and why."""
    if not given.container:
        return {}
    edges = {
        (index, side, position): tensor
        for index, graph in enumerate(section.source.model.subgraphs)
        for side, tensors in (("INPUT", graph.inputs), ("OUTPUT", graph.outputs))
        for position, tensor in enumerate(tensors)
    }
    if why := given.container.fixed_ends:
        return dict.fromkeys(edges, why)
    theirs: dict[tuple[str, str], str] = {}
    for other in (other for other in given.sections if other is not section):
        with suppress(ModelError):  # A section that is only copied need not be readable.
            theirs |= {(end.side, end.name): other.label for end in ends(other.source.model)}
    opposite = {"input": "output", "output": "input"}
    partners = {
        end.tensor: label
        for end in ends(section.source.model)
        if (label := theirs.get((opposite[end.side], end.name)))
    }
    return {
        edge: f"it passes to or from the section {text.quoted(partners[tensor])}"
        for edge, tensor in edges.items()
        if tensor in partners
    }


def run(request: Request, calibration: "Calibration | None", given: Input | None = None) -> Draft:
    """The finished draft, unless the model would be ruined."""
    spelt = spelt_out(request)
    if calibration:
        from tflite_quantizer.checked import run_checked  # Runs without samples may skip it.

        return run_checked(spelt, calibration)
    try:
        return run_unsampled(spelt, given)
    except UnfitError as error:
        plain = spelt_out(request, can_fit=False)
        if any(r.needs_data or r.may_be_narrow for r in plain.rules):
            raise DataError(str(error)) from None
        return run_unsampled(plain, given).warned(f"the weights are not fitted: {error}")


def _run(
    given: Input, section: ModelSection, request: Request, calibration: "Calibration | None"
) -> Draft:
    """Samples for a container often miss its embedder. A lookup multiplies nothing, so they would
    teach nothing about its table, and it can do without."""
    if calibration or not section.label or not any(rule.needs_data for rule in request.rules):
        return run(request, calibration, given)
    rules = spelt_out(request).rules
    plan = ParamsGenerator(reopened(request), request.target).plan(rules, exact=request.exact)
    work = [d for d in plan.decisions if d.form and d.rule is not None and rules[d.rule].needs_data]
    is_static = any(rule.is_static for rule in rules)
    if work and {row_of(d.op).use for d in work if d.weights} - {"lookup"}:
        if not is_static:
            return run(request, None, given)
        keys = [entry.key or "serving_default" for entry in request.source.model.entry_points()]
        raise DataError(
            f"its recipe needs sample inputs, and there are none for {_listed(keys)}; pass them "
            "with --calibration (calibration= in Python), or map its type to another recipe"
        )
    draft = run(replace(request, rules=tuple(map(_data_free, rules)), io=Io(), tie=()), None, given)
    warning = "it got no samples and holds only lookup tables, which were quantized without data"
    return draft.warned(warning) if work and is_static else draft


def _data_free(rule: Rule) -> Rule:
    if rule.form and rule.form.activations:
        rule = replace(rule, form=replace(rule.form, mode="dynamic", activations=None))
    return rule.with_algorithm("MSE") if rule.needs_data else rule


def _with_own_ties(requests: Mapping[ModelSection, Request]) -> dict[ModelSection, Request]:
    """Each tie goes to the sections that have all its tensors."""
    ties = next(iter(requests.values())).tie
    if not ties or len(requests) == 1:
        return dict(requests)
    from tflite_quantizer.utils.graph.links import named_places

    names = {section: named_places(section.source.model) for section in requests}
    known = {name for own in names.values() for name in own}
    for tie in ties:
        if stranger := next((name for name in tie if name not in known), None):
            raise RecipeError(unknown("tensor to tie", stranger, known))
        if not any(own.keys() >= set(tie) for own in names.values()):
            raise RecipeError(f"{_listed(tie)} are in different sections, and cannot be tied")
    return {
        section: replace(request, tie=tuple(t for t in ties if names[section].keys() >= set(t)))
        for section, request in requests.items()
    }


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(text.quoted, names))
