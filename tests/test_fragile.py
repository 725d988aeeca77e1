"""Fragile regions keep more bits, and a calibrated run checks its own result."""

import numpy as np
import pytest
from builder import Graph, fb
from op_models import add
from rewrite_models import WIDTH, f32, inputs_for, norm, quality, square
from runtimes import LITERT, MICRO, MODELS, kinds
from static_helpers import A8, conversions

from tflite_quantizer import AccuracyError, Quantizer, Rule
from tflite_quantizer.cli import main

DIGITS, CALIBRATION = MODELS / "digits.tflite", MODELS / "digits.calib.npz"


def normalization(g, x, centred=True):
    return norm(g, x, np.ones(WIDTH, f32), centred)


def attention(g, x):
    scores = add(g, x, np.triu(np.full((WIDTH, WIDTH), -1e9, f32), 1))
    return g.op("SOFTMAX", [scores], options=fb.SoftmaxOptionsT(1.0))


REGIONS = {
    "layer_norm": (normalization, "RSQRT", "part of a normalization"),
    "rms_norm": (lambda g, x: normalization(g, x, False), "RSQRT", "part of a normalization"),
    "attention": (attention, "SOFTMAX", "attention mask"),
}


@pytest.mark.parametrize("target", ["cpu", "npu", "micro"])
@pytest.mark.parametrize("region", REGIONS)
def test_regions_are_found_by_structure(region, target):
    g, (build, kind, reason) = Graph(), REGIONS[region]
    x = build(g, g.dense(g.input([WIDTH, WIDTH]), square(g)))
    model = g.outputs(g.dense(x, square(g))).bytes()
    samples = inputs_for(model)
    result, exact = (
        Quantizer(model, target).quantize(A8, calibration=samples, exact=e) for e in (False, True)
    )
    (decision,) = (d for d in result.plan.decisions if d.op.kind == kind)
    assert decision.describe() == ("unchanged" if target == "cpu" else "static int16")
    assert reason in result.summary() and reason not in exact.summary()
    assert {d.form.kernel for d in exact.plan.decisions} == {"a8"}
    for runtime in MICRO if target == "micro" else LITERT:
        assert quality(model, result.to_bytes(), samples[:2], runtime) > 25


def test_a_healthy_model_stays_int8_and_needs_only_its_statistics(tmp_path):
    quantizer = Quantizer(DIGITS)
    result = quantizer.quantize(A8, calibration=CALIBRATION)
    assert len(conversions(result.to_bytes())) <= 2
    assert not {"QUANTIZE", "DEQUANTIZE"} & set(kinds(result.to_bytes())[1:-1])
    assert f"Checked: 'logits' has {result.plan.check.sqnr_db:.1f} dB" in result.summary()
    images = [
        [x]
        for x in np.load(CALIBRATION.with_name(CALIBRATION.name.replace("calib", "eval")))["image"]
    ]
    measured = quality(DIGITS.read_bytes(), result.to_bytes(), images)
    assert result.plan.check.sqnr_db == pytest.approx(measured, abs=3)
    quantizer.calibrate(CALIBRATION).save(path := tmp_path / "statistics.npz")
    saved = quantizer.quantize(A8, calibration=path)
    assert saved.to_bytes() == result.to_bytes() and "Not checked" in saved.summary()


def hopeless():
    """Its output is the small difference of two large products."""
    g = Graph()
    x, weights = g.input([8, WIDTH]), square(g)
    a, b = (g.dense(x, w, name=n) for w, n in ((weights, "a"), (square(g) / 1e4 - weights, "b")))
    return g.outputs(add(g, a, b, "difference")).bytes()


def test_a_ruined_model_is_refused_unless_exact(tmp_path, capsys):
    (model := tmp_path / "model.tflite").write_bytes(hopeless())
    samples = inputs_for(hopeless())
    with pytest.raises(AccuracyError, match=r"(?s)ruined.*'(a|b|difference);'.*tflq auto.*--exact"):
        Quantizer(model).quantize(A8, calibration=samples)
    np.savez(data := tmp_path / "data.npz", x=np.concatenate(samples))
    command = ["quantize", str(model), "--recipe", A8, "--calibration", str(data)]
    assert main(command) != 0 and len(list(tmp_path.iterdir())) == 2
    assert main([*command, "--exact"]) == 0 and len(list(tmp_path.iterdir())) == 3
    assert "the output is ruined" in capsys.readouterr().err


def test_outputs_without_a_signal_are_no_reason_to_refuse():
    g = Graph()
    x = g.input([8, WIDTH])
    y, silent = (
        g.dense(x, square(g)),
        g.op("RELU", [g.dense(x, square(g), np.full(WIDTH, -99, f32))]),
    )
    index = g.op(
        "ARG_MAX", [y, np.int32(1)], [8], fb.ArgMaxOptionsT(fb.TensorType.INT32), dtype="int32"
    )
    model = g.outputs(y, silent, index, x).bytes()
    result = Quantizer(model).quantize(A8, calibration=inputs_for(model))
    assert 20 < result.plan.check.sqnr_db < 60


def test_an_output_of_nan_counts_as_ruined():
    g = Graph()
    x, weights = g.input([8, WIDTH]), square(g)
    gap = g.op(
        "SUB",
        [g.dense(x, weights, name="narrow"), g.dense(x, weights.copy())],
        options=fb.SubOptionsT(),
    )
    model = g.outputs(g.op("SQRT", [add(g, gap, f32([1e-4]))]), g.dense(x, square(g))).bytes()
    rules = [Rule.dynamic(4, algorithm="MSE", regex="narrow")]
    with pytest.raises(AccuracyError, match="ruined"):
        Quantizer(model).quantize(rules, calibration=inputs_for(model))
