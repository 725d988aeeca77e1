"""Quantizes the models of a container, each in one run of the pipeline."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from tflite_quantizer.ops.table import row_of
from tflite_quantizer.pipeline import Request, run
from tflite_quantizer.planning.params_generator import ParamsGenerator
from tflite_quantizer.planning.plan import Decision
from tflite_quantizer.recipe.loading import DEFAULT_SECTION, Recipes, default_rules, recipes_to_json
from tflite_quantizer.recipe.rule import Rule
from tflite_quantizer.result import Result
from tflite_quantizer.source import Input, ModelSection, Source
from tflite_quantizer.summary import summarize
from tflite_quantizer.utils import text
from tflite_quantizer.utils.errors import DataError, QuantizerError, RecipeError, unknown
from tflite_quantizer.utils.modelfile.container import BLOCK, ContainerFile, Section
from tflite_quantizer.utils.modelfile.writer import ModelFile, lay_out

if TYPE_CHECKING:
    from tflite_quantizer.calibration.calibrate import Calibration


@dataclass(frozen=True, repr=False)
class ContainerResult(Result):
    """A container with quantized models. `plan` is that of the largest one."""

    sections: Mapping[str, Result]  # By label. Each is a bare model.
    copied: Mapping[str, str]  # Why the other models stay as they are.
    _input: Input
    _recipes: Recipes
    _container: ContainerFile

    @property
    def size(self) -> int:
        return self._container.size

    @property
    def input_size(self) -> int:
        return self._input.data.size

    @property
    def recipe(self) -> Any:
        """The rules for each type of section, as plain JSON."""
        return recipes_to_json(self._recipes)

    @property
    def warnings(self) -> list[str]:
        types = {section.entry.model_type for section in self._input.sections if section.entry}
        idle = [key for key in self._recipes if key not in {*types, DEFAULT_SECTION}]
        return [
            *(f"the recipe names {text.quoted(key)}, and no section has that type" for key in idle),
            *(f"{_named(label)}: {w}" for label, r in self.sections.items() for w in r.warnings),
        ]

    def _original(self) -> Source | Input:
        return self._input

    def _inputs(self) -> list[Path]:
        return [path for result in self.sections.values() for path in result._inputs()]

    def _write(self, file: BinaryIO) -> None:
        self._container.write(file, self._threads)

    def _details(self) -> list[str]:
        lines = []
        for label, result in self.sections.items():
            lines += [f"Section {text.quoted(label)}: {result._sizes()}", *summarize(result.plan)]
        copied = self.copied.items()
        return lines + [f"Section {text.quoted(label)} is copied: {why}" for label, why in copied]

    def _json_details(self) -> dict[str, Any]:
        sections = {label: result.to_json() for label, result in self.sections.items()}
        ops = [{"section": label} | op for label, own in sections.items() for op in own.pop("ops")]
        return {"sections": sections, "copied": dict(self.copied), "ops": ops}


def rules_by_section(given: Input, recipes: Recipes) -> dict[ModelSection, tuple[Rule, ...]]:
    """For the sections that have a recipe."""
    if not given.container:
        return {given.sections[0]: default_rules(recipes)}
    chosen = {
        section: rules
        for section in given.sections
        if (rules := recipes.get(section_type(section), recipes.get(DEFAULT_SECTION)))
    }
    if not chosen:
        raise RecipeError(
            f"the recipe is for the sections {_listed(list(recipes))}, and the container has "
            f"{_listed([s.label for s in given.sections])}; name those, or add {DEFAULT_SECTION!r}"
        )
    return chosen


def quantize_sections(
    given: Input,
    recipes: Recipes,
    request_for: Callable[[Source, tuple[Rule, ...]], Request],
    calibrations: "Mapping[ModelSection, Calibration]",
) -> ContainerResult:
    requests = {s: request_for(s.source, r) for s, r in rules_by_section(given, recipes).items()}
    results, reasons = {}, {}
    for section, request in _with_own_ties(requests).items():
        try:
            outcome = run_section(request, calibrations.get(section))
        except QuantizerError as error:
            raise type(error)(f"{_named(section.label)}: {error}") from None
        if isinstance(outcome, Result):
            results[section] = outcome
        else:
            reasons[section] = outcome
    if not results:
        raise RecipeError("\n".join(f"{_named(s.label)}: {why}" for s, why in reasons.items()))
    return assemble(given, results, recipes)


def _with_files(given: Input, files: Mapping[ModelSection, ModelFile]) -> ContainerFile:
    container = given.container
    assert container is not None
    changes: dict[Section, ModelFile | None] = {s.entry: f for s, f in files.items() if s.entry}
    others = [section for section in given.sections if section not in files]
    # Quantized models hold their own weights, so a weights section that only they read can go.
    unread = {container.weights_for(entry) for entry in changes}
    unread -= {container.weights_for(section.entry) for section in others if section.entry}
    return ContainerFile(container, changes | dict.fromkeys(filter(None, unread)))


def room_for(
    main: ModelSection, given: Input, others: Mapping[ModelSection, Result], budget: int
) -> int:
    """The largest that one model may be, for the container to stay within `budget` bytes."""
    own = lay_out(main.source.model)
    whole = _with_files(given, {s: result._file for s, result in others.items()} | {main: own})
    if main.entry is max(whole.original.sections, key=lambda section: section.start):
        return own.size + budget - whole.size
    return own.size + -own.size % BLOCK + (budget - whole.size) // BLOCK * BLOCK


def assemble(
    given: Input, results: Mapping[ModelSection, Result], recipes: Recipes
) -> ContainerResult:
    """The container with these results in place of their sections."""
    others = [section for section in given.sections if section not in results]
    with_recipe = rules_by_section(given, recipes)
    main = max(results.values(), key=lambda result: result.input_size)
    return ContainerResult(
        **{field.name: getattr(main, field.name) for field in fields(Result)},
        sections={section.label: result for section, result in results.items()},
        copied={
            s.label: "its recipe changes nothing" if s in with_recipe else "it has no recipe"
            for s in others
        },
        _input=given,
        _recipes=recipes,
        _container=_with_files(given, {s: result._file for s, result in results.items()}),
    )


def run_section(request: Request, calibration: "Calibration | None") -> Result | RecipeError:
    """The result, or why there is nothing to do, which is no error for one section of several."""
    try:
        if calibration is None and any(rule.needs_data for rule in request.rules):
            return _run_without_data(request)
        return run(request, (lambda: calibration) if calibration else None)
    except RecipeError as error:
        if _work(request):
            raise
        return error


def _work(request: Request) -> list[Decision]:
    generator = ParamsGenerator(request.source.model, request.target.name)
    return [d for d in generator.plan(request.rules, exact=request.exact).decisions if d.form]


def _run_without_data(request: Request) -> Result:
    """A lookup multiplies nothing, so data would teach nothing about its table."""
    work = [d for d in _work(request) if d.rule is not None and request.rules[d.rule].needs_data]
    layouts = [row_of(decision.op).weights for decision in work if decision.weights]
    if work and not (layouts and all(layout and layout.is_table for layout in layouts)):
        keys = [entry.key or "serving_default" for entry in request.source.model.entry_points()]
        raise DataError(
            f"its recipe needs sample inputs, and there are none for {_listed(keys)}; pass them "
            "with --calibration (calibration= in Python), or map its type to another recipe"
        )
    rules = tuple(map(_data_free, request.rules))
    result = run(replace(request, rules=rules, io=None, tie=()), None)
    if not work:
        return result
    warning = "it got no samples and holds only lookup tables, which were quantized without data"
    return replace(result, plan=result.plan.warned(warning))


def _data_free(rule: Rule) -> Rule:
    if rule.form and rule.form.activations:
        rule = replace(rule, form=replace(rule.form, mode="dynamic", activations=None))
    return rule.with_algorithm("MSE") if rule.needs_data else rule


def _with_own_ties(requests: Mapping[ModelSection, Request]) -> dict[ModelSection, Request]:
    """Each tie goes to the sections that have all its tensors."""
    ties = next(iter(requests.values())).tie
    if not ties:
        return dict(requests)
    from tflite_quantizer.planning.links import named_places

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


def section_type(section: ModelSection) -> str:
    return (section.entry and section.entry.model_type) or DEFAULT_SECTION


def _named(label: str) -> str:
    return f"section {text.quoted(label)}"


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(text.quoted, names))
