"""The errors that the package raises on purpose. Each message names a cause and a remedy."""

import difflib
import reprlib
from collections.abc import Iterable
from numbers import Integral
from typing import Any


class QuantizerError(ValueError):
    """Base of every error that is due to the input rather than to a bug."""


class ModelError(QuantizerError):
    """The model cannot be read, or cannot be quantized as it is."""


class RecipeError(QuantizerError):
    """The recipe is malformed, or asks for something that this model or target rules out."""


class NothingToDoError(RecipeError):
    """The recipe would leave the model as it is."""


class DataError(QuantizerError):
    """Samples or statistics are missing, malformed, or do not fit the model."""


class TargetError(QuantizerError):
    """The model cannot be made to run right on the target."""


class UnfitError(DataError):
    """Weights are to be fitted without samples, and none can be made up."""

    def __init__(self, cause: object) -> None:
        super().__init__(
            f"fitting weights needs sample inputs, and none can be made up ({cause}): "
            "pass --calibration (calibration= in Python)"
        )


class AccuracyError(QuantizerError):
    """The quantized model would be ruined, or a goal for its accuracy or size is out of reach."""


class OutputExistsError(QuantizerError, FileExistsError):
    """Writing would replace a file that the user did not ask to replace."""


class QuantizerWarning(UserWarning):
    """The run went through, but perhaps not as the user meant."""


def damaged_model(name: str, cause: object) -> ModelError:
    return ModelError(f"{name} is cut short or damaged ({cause}); export or download it again")


def shown(value: object) -> str:
    """A value from the user, cut to size however long or deep it is."""
    return repr(value[:200]) if isinstance(value, str) else reprlib.repr(value)


def expect(
    name: str, value: object, types: Any, wanted: str, error: type[QuantizerError] = QuantizerError
) -> None:
    """Check the type of an argument. `wanted` says in words what `types` allows."""
    if not isinstance(value, types):
        raise error(f"{name} must be {wanted}, not {type(value).__name__}")


def expect_count(name: str, value: object, error: type[QuantizerError] = QuantizerError) -> None:
    """Check an optional argument that counts something."""
    if value is not None and (not isinstance(value, Integral) or int(value) < 1):
        raise error(f"{name} must be at least 1 and a whole number, not {shown(value)}")


def unknown(what: str, word: object, valid: Iterable[str]) -> str:
    """The message for a word that is not among `valid`, with the nearest spelling."""
    spellings = {name.lower(): name for name in valid}
    typed = word[:200] if isinstance(word, str) else shown(word)
    nearest = difflib.get_close_matches(typed.lower(), spellings, n=1, cutoff=0.5)
    if nearest:
        return f"unknown {what} {shown(word)}; did you mean {spellings[nearest[0]]!r}?"
    choices = sorted(spellings.values())
    more = ", ..." if len(choices) > 12 else ""
    return f"unknown {what} {shown(word)}; choose from {', '.join(choices[:12])}{more}"
