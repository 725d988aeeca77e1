"""One bar for a run, lines in a log, and a fit that goes on after an interruption."""

import re

import pytest
from runtimes import MODELS

from tflite_quantizer import Quantizer
from tflite_quantizer.cli import main
from tflite_quantizer.passes import checkpoints, fitting
from tflite_quantizer.utils.system import progress

DIGITS, SAMPLES = MODELS / "digits.tflite", MODELS / "digits.calib.npz"


@pytest.mark.parametrize(
    "words", [["quantize", "--recipe", "int4"], ["auto", "--max-size", "25kB"], ["calibrate"]]
)
def test_a_log_gets_lines_that_only_go_forward(words, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    assert (
        main([*words, str(DIGITS), "--calibration", str(SAMPLES), "-o", str(tmp_path / "a")]) == 0
    )
    log = capsys.readouterr().err
    shares = [int(share) for share in re.findall(r"^tflq: (\d+)%: \w", log, re.M)]
    assert shares == sorted(shares) and len(set(shares)) > 10 and "gone, about 00:0" in log


def test_a_terminal_gets_one_bar(monkeypatch, capsys):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    Quantizer(DIGITS).auto(SAMPLES, max_size="25kB")
    shown = capsys.readouterr().err
    assert "%|" in shown and "\n" not in shown


@pytest.fixture
def fits(monkeypatch, tmp_path):
    """The layers that get fitted. The third of them is interrupted."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(checkpoints, "MIN_CHECKPOINTED_MACS", 0)
    seen, fit = [], fitting._Fitter.fit

    def counted(self, layer):
        seen.append(layer[0].scope)
        if len(seen) == 3:
            raise KeyboardInterrupt
        return fit(self, layer)

    monkeypatch.setattr(fitting._Fitter, "fit", counted)
    with pytest.raises(KeyboardInterrupt):
        Quantizer(DIGITS).quantize("int4", calibration=SAMPLES)
    return seen


def test_an_interrupted_fit_resumes_with_the_same_bytes(fits, tmp_path):
    assert len(list(tmp_path.rglob("*.npz"))) == 2
    resumed = Quantizer(DIGITS).quantize("int4", calibration=SAMPLES).to_bytes()
    assert fits[3] == fits[2] and fits.count(fits[0]) == 1
    assert not list((tmp_path / "tflite-quantizer").iterdir())
    assert resumed == Quantizer(DIGITS).quantize("int4", calibration=SAMPLES).to_bytes()


@pytest.mark.parametrize("change", [{"samples": 100}, {"recipe": "int8"}, {"exact": True}])
def test_another_run_starts_afresh(change, fits):
    Quantizer(DIGITS).quantize(**{"recipe": "int4", "calibration": SAMPLES} | change)
    assert fits[3] == fits[0]


def test_a_damaged_checkpoint_is_fitted_again(fits, tmp_path):
    next(tmp_path.rglob("0.npz")).write_bytes(b"PK")
    Quantizer(DIGITS).quantize("int4", calibration=SAMPLES)
    assert fits[3:5] == [fits[0], fits[2]]
