"""What `pack` and `unpack` return."""

from dataclasses import asdict, dataclass
from typing import Any

from tflite_quantizer.utils import text


@dataclass(frozen=True, slots=True)
class TensorError:
    """How far a weight on the device is from the one that was packed."""

    name: str
    sqnr_db: float
    max_error: float


@dataclass(frozen=True, slots=True)
class UnpackReport:
    pack_bytes: int
    model_bytes: int
    sha256: str  # The hash of the unpacked model, which is the base of the next update.

    def summary(self) -> str:
        return f"{text.size(self.pack_bytes)} -> {text.size(self.model_bytes)}"

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True, slots=True)
class PackReport:
    pack_bytes: int
    model_bytes: int
    sha256: str  # The hash of the model that the pack unpacks to.
    reused_bytes: int  # Taken from the base as they are.
    errors: tuple[TensorError, ...]  # One for each weight that was rounded, worst first.

    @property
    def worst(self) -> TensorError | None:
        return self.errors[0] if self.errors else None

    def summary(self) -> str:
        share = self.pack_bytes / self.model_bytes
        lines = [f"{text.size(self.model_bytes)} -> {text.size(self.pack_bytes)} ({share:.1%})"]
        if self.reused_bytes:
            lines.append(f"  {text.size(self.reused_bytes)} come from the base unchanged")
        if worst := self.worst:
            lines.append(
                f"  worst of {text.count(len(self.errors), 'rounded weight')}: "
                f"{text.quoted(worst.name)}, {worst.sqnr_db:.1f} dB, "
                f"off by at most {worst.max_error:.2g}"
            )
        else:
            lines.append("  no loss: the model comes back byte for byte")
        return "\n".join(lines)

    def to_json(self) -> dict[str, Any]:
        fields = asdict(self)
        return {**fields, "worst": next(iter(fields["errors"]), None)}
