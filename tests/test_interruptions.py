"""Signals, full disks and closed pipes never cost an existing file, or leave half a new one."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from builder import Graph
from runtimes import MODELS

from tflite_quantizer import ModelError, OutputExistsError, Quantizer
from tflite_quantizer.cli import main

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the patches reach only a fork")

PLAIN = ["quantize", "digits.tflite", "-o", "out", "--overwrite"]
STATIC = [*PLAIN, "--recipe", "static_wi8_ai8", "--calibration", "digits.calib.npz"]
STATIC += ["--samples", "4"]
# Stops in the middle of writing, says so, and goes on at the end of standard input.
PAUSE = """
from tflite_quantizer.utils.modelfile.writer import ModelFile
def write(self, file):
    if isinstance(file, io.BytesIO):
        return real(self, file)
    file.write(b"half")
    print("writing", flush=True)
    while not select.select([0], [], [], 0.02)[0]:
        pass
import io
real, ModelFile.write = ModelFile.write, write
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    for name in ("digits.tflite", "digits.calib.npz"):
        shutil.copy(MODELS / name, tmp_path)
    monkeypatch.chdir(tmp_path)
    Path("out").write_bytes(b"mine")


def assert_untouched():
    assert sorted(map(str, Path().iterdir())) == ["digits.calib.npz", "digits.tflite", "out"]
    assert Path("out").read_bytes() == b"mine"


def start(arguments, prelude="", **streams):
    script = f"""import os, resource, select, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
from tflite_quantizer.cli import main
{prelude}
sys.exit(main())"""
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | streams
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.Popen(command, text=True, start_new_session=True, **streams)


def finish(process):
    _, err = process.communicate(timeout=60)
    assert "Traceback" not in (err or "")
    return process.returncode, err


@pytest.mark.parametrize(
    ("arguments", "name", "send"),
    [
        (PLAIN, "SIGINT", "killpg"),
        (PLAIN, "SIGTERM", "kill"),
        (STATIC, "SIGINT", "killpg"),
        (STATIC, "SIGHUP", "killpg"),
        (STATIC, "SIGTERM", "kill"),
        (STATIC, "SIGKILL", "kill"),
    ],
)
def test_a_signal_leaves_nothing_behind(arguments, name, send):
    number = getattr(signal, name)
    with start(arguments, PAUSE) as process:
        assert process.stdout.readline() == "writing\n"
        getattr(os, send)(process.pid, number)
        assert process.stderr.read() == ""  # This ends only once the child has gone too.
        assert process.wait() == (-number if name == "SIGKILL" else 128 + number)
    assert_untouched()


def test_a_kill_without_warning_spares_the_existing_file():
    with start(PLAIN, PAUSE) as process:
        assert process.stdout.readline() == "writing\n"
        process.kill()
        process.wait()
    assert Path("out").read_bytes() == b"mine"


def test_a_crash_in_the_runtime_is_reported():
    crash = """
from tflite_quantizer.execution.runtime import Runner
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
Runner.run = lambda *_: (os.write(2, b"last words"), os.abort())"""
    status, err = finish(start(STATIC, crash))
    assert status == 1
    assert "last words\ntflq: error: LiteRT crashed" in err
    assert_untouched()


def test_the_runtime_is_quiet():
    assert finish(start(STATIC)) == (0, "")


FULL = "resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))"


@pytest.mark.parametrize("arguments", [PLAIN, STATIC, ["pack", *PLAIN[1:]]])
def test_a_full_disk(arguments):
    assert finish(start(arguments, FULL)) == (1, f"tflq: error: out: {os.strerror(errno.EFBIG)}\n")
    assert_untouched()


def test_a_full_disk_under_the_samples():
    prelude = f"{FULL}\nfrom tflite_quantizer.utils.system import spool\nspool.MAX_IN_MEMORY = 1"
    status, err = finish(start(STATIC, prelude))
    assert (status, err.count("\n")) == (1, 1)
    assert "set TMPDIR" in err
    assert_untouched()


@pytest.mark.parametrize(
    ("arguments", "stream", "status"),
    [
        (PLAIN, "stdout", 0),
        ([*PLAIN, "--calibration", "digits.calib.npz"], "stderr", 0),  # It warns.
        (["compare", "digits.tflite", "digits.tflite", "--min-sqnr", "999"], "stdout", 1),
    ],
)
def test_a_closed_pipe_changes_no_outcome(arguments, stream, status):
    reader, writer = os.pipe()
    os.close(reader)
    process = start(arguments, **{stream: writer})
    os.close(writer)
    assert finish(process)[0] == status
    assert (Path("out").read_bytes() == b"mine") == bool(status)


@pytest.mark.parametrize("link", [os.symlink, os.link, None])
def test_no_other_name_for_the_input_is_replaced(link):
    output = "link" if link else "missing/../digits.tflite"
    if link:
        link("digits.tflite", output)
    with pytest.raises(OutputExistsError, match="is an input"):
        Quantizer("digits.tflite").quantize().save(output, overwrite=True)
    assert Path("digits.tflite").read_bytes() == (MODELS / "digits.tflite").read_bytes()


def test_a_file_in_a_folder_of_samples_is_an_input(capsys):
    Path("data").mkdir()
    np.savez("data/a.npz", image=np.zeros((1, 8, 8, 1), np.float32))
    options = ["--calibration", "data", "-o", "data/a.npz", "--overwrite"]
    assert main(["calibrate", "digits.tflite", *options]) == 1
    assert "is an input" in capsys.readouterr().err


def test_a_read_only_folder_is_refused_ahead_of_the_work(monkeypatch, capsys):
    monkeypatch.setattr(os, "access", lambda *_: False)  # Modes do not bind the superuser.
    monkeypatch.delattr(Quantizer, "quantize")
    assert main(PLAIN) == 1
    assert capsys.readouterr().err == "tflq: error: out: Permission denied\n"
    assert_untouched()


def wide_model(rows):
    g = Graph()
    return g.outputs(g.dense(g.input([1, 1024]), g.weights(rows, 1024))).bytes()


SIZES = pytest.mark.parametrize("rows", [16, 1024], ids=["copied", "mapped"])


@SIZES
@pytest.mark.parametrize("moment", ["quantize", "save"])
@pytest.mark.parametrize("is_cut", [False, True])
def test_a_source_that_changed_since_it_was_opened(rows, moment, is_cut):
    (source := Path("m.tflite")).write_bytes(model := wide_model(rows))
    os.utime(source, (1, 1))  # The clock of a file system may be too coarse for a test.
    quantizer = Quantizer(source)
    result = quantizer.quantize() if moment == "save" else None
    source.write_bytes(model[:100] if is_cut else model[::-1])
    with pytest.raises(ModelError, match=r"m\.tflite changed"):
        (result or quantizer.quantize()).save("out", overwrite=True)
    source.unlink()
    assert_untouched()


@SIZES
def test_a_source_that_was_replaced_as_a_whole_still_serves(rows):
    Path("m.tflite").write_bytes(model := wide_model(rows))
    quantizer = Quantizer("m.tflite")
    Path("out").replace("m.tflite")
    assert quantizer.quantize().to_bytes() == Quantizer(model).quantize().to_bytes()


@SIZES
@pytest.mark.parametrize("change", ["os.truncate('m.tflite', 0)", "os.utime('m.tflite', (1, 1))"])
def test_a_source_that_changes_while_the_output_is_written(rows, change):
    Path("m.tflite").write_bytes(wide_model(rows))
    prelude = f"""
from tflite_quantizer.utils.modelfile.writer import ModelFile
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
real, ModelFile.write = ModelFile.write, lambda *given: ({change}, real(*given))"""
    status, err = finish(start(["quantize", "m.tflite", *PLAIN[2:]], prelude))
    assert (status, err.count("\n")) == (1, 1) and "changed" in err
    Path("m.tflite").unlink()
    assert_untouched()


@pytest.mark.parametrize("module", ["multiprocessing", "numpy"])
def test_an_interrupt_during_the_imports(module):
    prelude = f"""
class Interrupter:
    def find_spec(name, *_):
        if name == {module!r}:
            os.killpg(0, signal.SIGINT)  # Its own group, as Ctrl-C would.
sys.meta_path.insert(0, Interrupter)"""
    assert finish(start(PLAIN, prelude)) == (130, "")
    assert_untouched()


@pytest.mark.parametrize("piped", ["digits.calib.npz", "rules"])
def test_an_input_through_a_pipe(piped):
    rules = json.dumps(Quantizer("digits.tflite").quantize("dynamic_wi4_afp32").recipe)
    Path("rules").write_text(rules)
    arguments = [*PLAIN, "--recipe", "./rules", "--calibration", "digits.calib.npz"]
    assert main([*arguments, "-o", "direct"]) == 0
    process = start(["/dev/stdin" if word.endswith(piped) else word for word in arguments])
    process.stdin.buffer.write(Path(piped).read_bytes())
    assert finish(process) == (0, "")
    assert Path("out").read_bytes() == Path("direct").read_bytes()
