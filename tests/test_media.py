"""Photos, sounds, tables and streams as samples."""

import json
import sys
import zipfile

import flatbuffers
import numpy as np
import pytest
import soundfile
from builder import Graph, only, table
from PIL import Image
from runtimes import MODELS, run
from signal_helpers import add, mul

from tflite_quantizer import DataError, Quantizer, QuantizerError, QuantizerWarning, compare
from tflite_quantizer.calibration.routing import Routes
from tflite_quantizer.cli import main
from tflite_quantizer.data.reading import Reading
from tflite_quantizer.source import open_input

DIGITS = MODELS / "digits.tflite"
RED, BLUE = (255, 0, 0), (0, 0, 255)


def taking(*shape, dtype="float32", classes=3, metadata=None, **fields):
    g = Graph()
    x = g.op("CAST", [g.input(shape, "x", dtype, **fields)])
    if metadata:
        g.metadata("TFLITE_METADATA", metadata)
    size = int(np.prod(shape))
    return g.outputs(g.dense(g.reshape(x, [1, size]), g.weights(classes, size))).bytes()


def described(mean=None, deviation=None, rate=None):
    b = flatbuffers.Builder()
    if rate:
        b.StartObject(2)
        b.PrependUint32Slot(0, rate, 0)
        fields = {3: table(b, {1: b.EndObject()}, {0: 4})}
    else:
        numbers = [b.CreateNumpyVector(np.float32(side)) for side in (mean, deviation)]
        fields = {4: only(b, table(b, {1: table(b, dict(enumerate(numbers)))}, {0: 1}))}
    b.Finish(table(b, {3: only(b, table(b, {2: only(b, table(b, fields))}))}), b"M001")
    return bytes(b.Output())


def calls(model, data, samples=None, tie=(), **options):
    (found,) = (
        Routes(open_input(model)).calibrations(data, Reading.of(samples, tie, options)).values()
    )
    return found.calls


def arrays(model, data, **options):
    return np.array([call.load()[0] for call in calls(model, data, **options)])


def labels(model, data, **options):
    return [call.label and call.label.load().item() for call in calls(model, data, **options)]


def photo(path, colour=RED, size=(8, 8), mode="RGB"):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, size, colour).save(path)
    return path


def halves(path, **options):
    """Twice as wide as high: red on the left, and blue on the right."""
    image = Image.new("RGB", (32, 16), RED)
    image.paste(BLUE, (16, 0, 32, 16))
    image.save(path, **options)
    return path


@pytest.mark.parametrize(
    ("normalize", "expected"),
    [
        ("0..255", [255, 0, 0]),
        ("0..1", [1, 0, 0]),
        ("-1..1", [1, -1, -1]),
        ("ImageNet", [2.249, -2.036, -1.804]),
        ("0.485,0.456,0.406/0.229,0.224,0.225", [2.249, -2.036, -1.804]),
        ("128,64", [1.984, -2, -2]),
        (((100, 10, 1), 1), [155, -10, -1]),
    ],
)
def test_pixels_are_normalized_as_asked(normalize, expected, tmp_path):
    path = photo(tmp_path / "a.PNG")
    last = arrays(taking(1, 4, 6, 3), path, normalize=normalize)
    first = arrays(taking(1, 3, 5, 6), path, normalize=normalize, bgr=True)
    assert (last.shape, first.shape) == ((1, 1, 4, 6, 3), (1, 1, 3, 5, 6))
    np.testing.assert_allclose(last[0, 0, 0, 0], expected, atol=1e-3)
    np.testing.assert_allclose(first[0, 0, ::-1, 0, 0], expected, atol=1e-3)


def test_the_normalization_is_the_metadatas_and_never_a_guess(tmp_path):
    path = photo(tmp_path / "a.png")
    model = taking(1, 4, 4, 3, metadata=described([127.5], [127.5]))
    assert arrays(model, path)[0, 0, 0, 0].tolist() == [1, -1, -1]
    assert arrays(taking(1, 4, 4, 3, dtype="uint8"), path)[0, 0, 0, 0].tolist() == [255, 0, 0]
    with pytest.raises(DataError, match=r"does not say how pixels are scaled.*imagenet\|0\.\.1"):
        arrays(taking(1, 4, 4, 3), path)
    with pytest.raises(DataError, match="'0-1' is no normalization"):
        arrays(model, path, normalize="0-1")
    with pytest.raises(DataError, match="is for 3 channels, and 'x' has 1"):
        arrays(taking(1, 4, 4, 1), path, normalize="imagenet")


@pytest.mark.parametrize(
    ("mode", "colour", "expected"),
    [("L", 51, 51), ("I;16", 51 * 257, 51), ("RGBA", (9, 9, 9, 0), 255), ("LA", (51, 255), 51)],
)
@pytest.mark.parametrize("shape", [(1, 4, 4, 3), (1, 4, 4, 1), (1, 5, 5)])
def test_grey_and_alpha(shape, mode, colour, expected, tmp_path):
    path = photo(tmp_path / "a.png", colour, mode=mode)
    assert (arrays(taking(*shape), path, normalize="0..255") == expected).all()


def test_exif_turns_a_photo_upright(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    path = halves(tmp_path / "a.jpg", exif=exif, quality=95)
    ((image,),) = arrays(taking(1, 8, 8, 3), path, normalize="0..1").round()
    assert (image[0] == [1, 0, 0]).all() and (image[-1] == [0, 0, 1]).all()


def test_the_ways_to_resize(tmp_path):
    path, model = halves(tmp_path / "a.png"), taking(1, 16, 8, 3)
    stretch, crop, boxed = (
        arrays(model, path, normalize="0..255", resize=way)[0, 0].sum(-1) > 200
        for way in (None, "crop", "letterbox")
    )
    assert (
        stretch.all() and crop.all() and boxed.all(axis=1).tolist() == [0] * 6 + [1] * 4 + [0] * 6
    )
    Image.new("RGB", (4, 16), "white").save(edge := tmp_path / "b.png")
    (image := Image.open(path)).paste(Image.open(edge))
    image.save(path)
    assert arrays(model, path, normalize="0..1")[0, 0, 0, 0, 1] > 0.5
    assert arrays(model, path, normalize="0..1", resize="crop")[..., 1].max() == 0


def test_batches_and_open_sizes(tmp_path):
    for at in range(3):
        photo(tmp_path / f"{at}.png", (at, 0, 0), (2000, 1000))
    batches = arrays(taking(2, 4, 4, 3), tmp_path, normalize="0..255")
    assert batches[:, :, 0, 0, 0].tolist() == [[0, 1], [2, 0]]
    model = taking(1, 1, 1, 3, shapeSignature=[1, -1, -1, 3])
    assert arrays(model, tmp_path, normalize="0..1").shape == (3, 1, 256, 512, 3)


def test_subfolders_are_labels_and_samples_spread_over_them(tmp_path):
    for name, count in (("dog", 20), ("cat", 1), ("sea_lion", 20)):
        for at in range(count):
            photo(tmp_path / name / f"{at}.jpg")
    (tmp_path / "README.txt").write_text("Photos.")
    model, options = taking(1, 4, 4, 3), {"normalize": "0..1", "samples": 5}
    assert labels(model, tmp_path, **options) == [0, 1, 1, 2, 2]
    wide = taking(1, 4, 4, 3, classes=4)
    assert labels(wide, tmp_path, **options) == [None] * 5
    (listed := tmp_path / "listed.tflite").write_bytes(wide)
    with zipfile.ZipFile(listed, "a") as archive:
        archive.writestr("labels.txt", "Sea lion\r\nfox\r\ndog\r\ncat\r\n")
    assert labels(listed, tmp_path, **options) == [3, 2, 2, 0, 0]


def save_digits(photos):
    data = np.load(MODELS / "digits.calib.npz")
    for at, (image, label) in enumerate(zip(data["image"], data["labels"], strict=True)):
        (folder := photos / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(image.squeeze() * 255 + 0.5)).save(folder / f"{at}.png")


def test_a_folder_of_photos_is_as_good_as_their_arrays(tmp_path, capsys):
    save_digits(tmp_path / "photos")
    photos, output = str(tmp_path / "photos"), str(tmp_path / "out.tflite")
    words = ["quantize", str(DIGITS), "--target", "micro", "-o", output, "--calibration", photos]
    assert main([*words, "--normalize", "0..1"]) == 0
    ours = compare(DIGITS, output, MODELS / "digits.eval.npz", layer_samples=0)
    theirs = Quantizer(DIGITS, "micro").quantize(calibration=MODELS / "digits.calib.npz")
    assert ours.sqnr_db > theirs.compare(MODELS / "digits.eval.npz").sqnr_db - 1
    for normalize, is_right in (("0..1", True), ("-1..1", False)):
        capsys.readouterr()
        words = ["compare", str(DIGITS), output, "--data", photos, "--json"]
        assert main([*words, "--normalize", normalize]) == 0
        assert (json.loads(capsys.readouterr().out)["float_accuracy"] > 0.99) == is_right


def test_bad_photos_are_named(tmp_path, monkeypatch):
    path, model = photo(tmp_path / "a.png"), taking(1, 4, 4, 3)
    with pytest.raises(DataError, match=r"photos such as .*a\.png cannot feed .* float32\[1, 9\]"):
        arrays(taking(1, 9), tmp_path, normalize="0..1")
    (tmp_path / "b.jpg").write_bytes(b"<html>")
    with pytest.raises(DataError, match=r"cannot read .*b\.jpg: it is damaged"):
        arrays(model, tmp_path, normalize="0..1")
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(QuantizerError, match="pip install pillow"):
        arrays(model, path, normalize="0..1")


def tone(path, rate=16_000, seconds=0.1, channels=1, subtype="PCM_16"):
    wave = 0.5 * np.sin(2 * np.pi * 400 * np.arange(int(rate * seconds)) / rate)
    soundfile.write(path, np.repeat(wave[:, None], channels, 1), rate, subtype)
    return wave


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "FLOAT"])
@pytest.mark.parametrize("shape", [(600,), (1, 600), (1, 600, 1)])
def test_a_sound_is_cut_into_windows(shape, subtype, tmp_path):
    wave = tone(tmp_path / "a.WAV", channels=2, subtype=subtype)
    found = arrays(taking(*shape), tmp_path)
    assert found.shape == (3, *shape)
    np.testing.assert_allclose(found.ravel(), np.pad(wave, (0, 200)), atol=0.01)


def test_sounds_get_the_models_rate(tmp_path):
    wave, _ = tone(tmp_path / "a.wav"), tone(tmp_path / "b.wav", 44_100)
    photo(tmp_path / "cover.png")
    for model, rate in (
        (taking(1, 1600, metadata=described(rate=16_000)), None),
        (taking(1, 1600), 16_000),
    ):
        found = arrays(model, tmp_path, sample_rate=rate)
        np.testing.assert_allclose(found[1, 0, 100:-100], wave[100:-100], atol=0.01)
    with pytest.raises(DataError, match=r"16,000 Hz and .*b\.wav 44,100.*--sample-rate"):
        arrays(taking(1, 1600), tmp_path)
    with pytest.warns(QuantizerWarning, match="taken at their 44,100 Hz"):
        arrays(taking(1, 1600), tmp_path / "b.wav")
    assert arrays(taking(1, 1600, dtype="int16"), tmp_path / "a.wav").max() == 16_384
    with pytest.raises(DataError, match=r"sounds such as .* cannot feed"):
        arrays(taking(1, 80, 30), tmp_path)


ROWS = [[1.5, -2, 1200], [0.25, 4, 7]]
TABLES = {
    "plain": "1.5,-2,1200\n0.25,4,7\n",
    "header": "a,b,c\r\n1.5,-2,1200\r\n0.25,4,7",
    "german": "\ufeffa;b;c\n1,5;-2;1.200\n0,25;4;7\n;;\n",
    "excel": "sep=;\nMeasurements;;\n\na;b;c;\n1.5;\N{MINUS SIGN}2;1200;\n25%;4;7;\n",
    "tabs": "a\tb\tc\n1.5\t-2\t1.2E+03\n.25\t4\t7\n",
    "quoted": '"a, x", b, c\n"1.5", -2, "1,200"\n0.25, 4, 7\n',
    "pandas": ",0,1,2\n0,1.5,-2,1200\n1,0.25,4,7\n",
    "numpy": "# a b c\n1.5e+00 -2 1200\n0.25 4 7\n",
    "units": "a,b,c,label\ncm,cm,g,\n1.5,-2,1200,\n0.25,4,7,\n",
    "remarks": "a,b,c,Label,Remarks\n1.5,-2,1200,0,fine\n0.25,4,7,1,\n",
    "joined": "a,b,c\n1.5,-2,1200\na,b,c\n0.25,4,7\n",
}


@pytest.mark.parametrize("kind", TABLES)
def test_tables_as_people_save_them(kind, tmp_path):
    (path := tmp_path / "rows.CSV").write_bytes(TABLES[kind].encode())
    assert arrays(taking(1, 3), path)[:, 0].tolist() == ROWS


def test_labels_in_tables_and_arrays(tmp_path):
    (path := tmp_path / "rows.csv").write_text("a,Y,b,c\n1,dog,2,3\n4,cat,5,6\n7,Cat ,8,9\n")
    model = taking(1, 3, classes=2)
    with pytest.raises(DataError, match="if 'Y' holds labels, pass --labels 'Y'"):
        arrays(model, path)
    assert labels(model, path, labels="y") == [1, 0, 0]
    path.write_text("1,2,3,1\n4,5,6,0\n")
    assert labels(model, path, labels=4) == [1, 0]
    data = {"X": np.ones((2, 3)), "y": [1, 0]}
    with pytest.raises(DataError, match="If 'y' holds labels, pass --labels 'y'"):
        arrays(model, data)
    assert labels(model, data, labels="y") == [1, 0]


def test_columns_go_to_inputs_by_name_and_rows_make_series(tmp_path):
    (path := tmp_path / "rows.csv").write_text("Age,size\n1,2\n3,4\n5,6\n7,8\n9,10\n")
    assert arrays(taking(1, 2, 2), path).reshape(2, 4).tolist() == [[1, 2, 3, 4], [5, 6, 7, 8]]
    g = Graph()
    model = g.outputs(add(g, g.input([1, 1], "size"), g.input([1, 1], "age"))).bytes()
    assert [feed.item() for feed in calls(model, path)[0].load()] == [2, 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b,c\n1,2,3\n4,,6\n", "in line 3, the column 'b' is empty"),
        ("a,b,c\n1,2,3\n4,n/a,6\n", "in line 3, the column 'b' holds 'n/a'"),
        ("1,2,3\n1,2,3\n1,2,3,4\n", "line 3 has more cells"),
        ("a;b;c\n1,200;2;3\n", "the comma of '1,200' may be a decimal one"),
        ("a,b\n1,2\n", r"it has 2 columns of values, and the input 'x' takes shape \[1, 3\]"),
        ("a,b,c\n", "holds no rows of numbers"),
    ],
)
def test_bad_tables_are_named(content, message, tmp_path):
    (path := tmp_path / "rows.csv").write_text(content)
    with pytest.raises(DataError, match=rf"rows\.csv: .*{message}"):
        arrays(taking(1, 3), path)


def streaming(state_in="state_in", state_out="state_out", decay=0.9, width=24):
    g = Graph()
    state, signal = g.input([1, width], state_in), g.input([1, 32], "signal")
    new = add(g, mul(g, state, np.float32([decay])), g.dense(signal, g.weights(width, 32)))
    g.graph.tensors[new].name = state_out
    return g.outputs(new, g.dense(new, g.weights(32, width), name="y")).bytes()


SIGNAL = np.random.default_rng(0).standard_normal((40, 1, 32)).astype(np.float32)


def states_of(model, signal):
    states = [np.zeros((1, 24), np.float32)]
    for frame in signal[:-1]:
        states.append(run(model, [states[-1], frame])[0])
    return np.array(states)


@pytest.mark.parametrize("data", [SIGNAL, {"signal": SIGNAL}, list(SIGNAL)])
def test_a_state_is_fed_back(data):
    np.testing.assert_allclose(arrays(streaming(), data), states_of(streaming(), SIGNAL), atol=1e-5)


def test_each_file_is_a_stream(tmp_path):
    for at, part in enumerate(np.split(SIGNAL / 8, 2)):
        soundfile.write(tmp_path / f"{at}.wav", part.ravel(), 16_000, "FLOAT")
    found = calls(streaming(width=24), tmp_path)
    expected = [states_of(streaming(), part) for part in np.split(SIGNAL / 8, 2)]
    np.testing.assert_allclose([call.load()[0] for call in found], np.vstack(expected), atol=1e-5)


def test_states_without_telling_names():
    with pytest.warns(QuantizerWarning, match="'a' has no samples.*'b' feeds"):
        assert arrays(streaming("a", "b"), SIGNAL)[-1].any()
    model, tie = streaming("a", "b", width=32), [["serving_default/a", "serving_default/b"]]
    with pytest.raises(DataError, match="--tie serving_default/a serving_default/b"):
        arrays(model, {"signal": SIGNAL})
    assert arrays(model, {"signal": SIGNAL}, tie=tie)[-1].any()


@pytest.mark.filterwarnings("error")
def test_a_stream_calibrates_its_state_and_compares_on_each_models_own():
    result = Quantizer(streaming()).quantize("static_wi8_ai8", calibration=SIGNAL, io="int8")
    assert result.compare(SIGNAL).sqnr_db > 25
    given = {"signal": SIGNAL, "state_in": states_of(streaming(), SIGNAL)}
    one_step, own = (
        compare(streaming(), streaming(decay=0.88), d).sqnr_db for d in (given, SIGNAL)
    )
    assert own < one_step - 6


def test_the_check_runs_a_stream_on_the_models_own_state():
    model, signal = streaming(decay=0.99), np.random.default_rng(1).standard_normal((64, 1, 32))
    signal[:] += 1  # A steady part, whose errors add up.
    result = Quantizer(model).quantize("weight_only_wi4_afp32", calibration=signal, exact=True)
    own = result.compare(signal).score.outputs[1].sqnr_db
    assert result.plan.check.sqnr_db == pytest.approx(own, abs=1)
