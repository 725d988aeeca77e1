"""`tflq export`: the files compile, and what they hold runs on TFLite Micro."""

import json
import re
import shutil
import subprocess
from functools import cache

import numpy as np
import pytest
from builder import Graph
from network_models import NETWORKS, dense
from op_models import accumulator, loop
from runtimes import MICRO, MODELS, interpreter, unpack
from static_helpers import A8, A16, static

from tflite_quantizer import (
    OutputExistsError,
    Quantizer,
    QuantizerError,
    QuantizerWarning,
    TargetError,
    export,
)
from tflite_quantizer.cli import main
from tflite_quantizer.utils.system.child import arrays_from_child

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="g++ is not installed")
needs_micro = pytest.mark.skipif(not MICRO, reason="tflite-micro is not installed")
HOSTILE = '*/ "\\ ??/\n#error é %s'
# Stands in for Micro's header, which no package holds. It prints what is registered.
RESOLVER = """
#include <stdio.h>
enum TfLiteStatus { kTfLiteOk, kTfLiteError };
#define OP(name) TfLiteStatus Add##name() { puts(#name); return TfLiteStatus(++used > N); }
namespace tflite {
template <unsigned N> struct MicroMutableOpResolver {
  unsigned used = 0;
  OP(FullyConnected) OP(Logistic) OP(Conv2D)
};
}
"""
PROGRAM = """
#include "net.h"
#include "net_ops.h"
#define DUMP(name, array) fwrite(array, sizeof array, 1, fopen(name, "wb"))
int main() {
  net_op_resolver resolver;
  const int shape[] = NET_INPUT_0_SHAPE;
  if (net_add_ops(resolver) || (uintptr_t)net_model % 16) return 1;
  DUMP("model", net_model), DUMP("input", net_test_input_0), DUMP("output", net_test_output_0);
  DUMP("name", NET_INPUT_0_NAME);
  printf("%.9g %d %d %d", NET_INPUT_0_SCALE, NET_INPUT_0_ZERO_POINT, shape[1], NET_ARENA_BYTES);
}
"""


@cache
def small(name=HOSTILE):
    g = Graph()
    y = g.op("LOGISTIC", [dense(g, dense(g, g.input([2, 24], name), 32), 8)], name="secret_layer")
    return static(
        g.outputs(y).bytes(), target="micro", output_type="float32" if name == "x" else None
    )


def array_in(path):
    return bytes.fromhex("".join(re.findall(r"0x(\w\w),", path.read_text())))


def on_micro(content, arena):
    from tflite_micro import runtime

    return runtime.Interpreter.from_bytes(content, arena_size=arena)


@needs_compiler
def test_the_files_compile_and_hold_the_model_and_a_test_vector(tmp_path):
    done = export(small(), tmp_path, name="net")
    (header := tmp_path / "tensorflow/lite/micro").mkdir(parents=True)
    (header / "micro_mutable_op_resolver.h").write_text(RESOLVER)
    (tmp_path / "main.cc").write_text(PROGRAM)
    flags = ["-std=c++11", "-Wall", "-Wextra", "-pedantic", "-Werror", "-I."]
    subprocess.run(["g++", *flags, "main.cc", "net.cc", "net_test.cc"], cwd=tmp_path, check=True)
    said = subprocess.check_output([tmp_path / "a.out"], cwd=tmp_path, text=True).split()
    content, name = ((tmp_path / file).read_bytes() for file in ("model", "name"))
    assert name == HOSTILE.encode() + b"\0"
    assert b"secret_layer" not in content and len(content) == done.model_bytes < len(small())

    loaded = interpreter(content, "builtin")
    (given,), (taken,) = loaded.get_input_details(), loaded.get_output_details()
    scale, zero_point = given["quantization"]
    assert said == [
        "FullyConnected",
        "Logistic",
        f"{scale:.9g}",
        str(zero_point),
        "24",
        str(done.arena_bytes),
    ]
    loaded.set_tensor(given["index"], np.fromfile(tmp_path / "input", np.int8).reshape(2, 24))
    loaded.invoke()
    expected = np.fromfile(tmp_path / "output", np.int8).astype(int)
    assert np.ptp(expected) > 50
    assert np.abs(loaded.get_tensor(taken["index"]).ravel() - expected).max() <= 2


@needs_compiler
def test_floats_compile_too(tmp_path):
    export(small("x"), tmp_path, name="net")
    subprocess.run(["g++", "-Wall", "-Werror", "-c", "net_test.cc"], cwd=tmp_path, check=True)
    assert "#define NET_OUTPUT_0_TYPE float" in (tmp_path / "net.h").read_text()


@needs_micro
@pytest.mark.parametrize("recipe", [A8, A16])
@pytest.mark.parametrize("build", [*NETWORKS.values(), accumulator, loop])
def test_the_arena_suffices_and_is_near_the_least(build, recipe, tmp_path, monkeypatch):
    model = static(build(), recipe, target="micro", check=False)
    done = export(model, tmp_path)
    content = array_in(tmp_path / "model.cc")
    on_micro(content, done.arena_bytes).invoke()
    with pytest.raises(ChildProcessError):
        list(arrays_from_child(lambda: [on_micro(content, int(done.arena_bytes / 1.1))][:0], 10))

    monkeypatch.setattr("tflite_quantizer.firmware.exporter.micro_runtime", lambda: None)
    guessed = export(model, tmp_path, overwrite=True)
    assert done.is_measured and not guessed.is_measured
    assert guessed.arena_bytes < 1.2 * done.arena_bytes + 4096
    on_micro(content, guessed.arena_bytes).invoke()


def test_a_custom_op_gets_room_in_the_resolver_and_an_offline_plan_stays(tmp_path):
    g = Graph()
    g.metadata("OfflineMemoryAllocation", bytes(20))
    g.metadata("other", b"private")
    x = g.op("ethos-u", [g.input([4])])
    with pytest.warns(QuantizerWarning) as said:
        done = export(g.outputs(g.op('My"Op', [x])).bytes(), tmp_path)
    assert "must register the custom op" in str(said[0].message)
    assert [path.name for path in done.files] == ["model.h", "model.cc", "model_ops.h"]
    resolver = (tmp_path / "model_ops.h").read_text()
    assert "Resolver<2>" in resolver and "AddEthosU()" in resolver and '"My\\042Op"' in resolver
    kept = unpack(array_in(tmp_path / "model.cc")).metadata
    assert [entry.name for entry in kept] == [b"OfflineMemoryAllocation"]


def test_a_model_that_micro_cannot_run_is_refused(tmp_path):
    model = Quantizer(NETWORKS["perceptron"]()).quantize().to_bytes()
    with pytest.raises(TargetError, match="use a static recipe"):
        export(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_dense_layers_that_some_kernels_get_wrong_are_warned_of(tmp_path):
    with pytest.warns(QuantizerWarning, match="--target micro"):
        export(static(NETWORKS["perceptron"](), target="npu"), tmp_path)


def test_nothing_is_replaced_unasked(tmp_path):
    (tmp_path / "model_ops.h").write_text("mine")
    with pytest.raises(OutputExistsError):
        export(small(), tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    with pytest.raises(QuantizerError, match="the name must be"):
        export(small(), tmp_path, name="../a")


def test_the_command_names_the_files_after_the_model(tmp_path, capsys):
    path = shutil.copy(MODELS / "digits.tflite", tmp_path / "2 digits.v1.tflite")
    assert main(["export", str(path), "-o", str(tmp_path / "c"), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["files"][0] == str(tmp_path / "c" / "model_2_digits_v1.h")
    assert (
        f"_ARENA_BYTES {report['arena_bytes']}\n"
        in (tmp_path / "c/model_2_digits_v1.h").read_text()
    )
