"""An exported object refuses a CPU that lacks its features."""

import ctypes
import platform
import re
import shutil
import subprocess

import pytest

import supple
from supple.native import jit
from supple.native.builder import PTR, Module
from supple.native.routines import Body
from supple.standalone import cpu_check
from supple.standalone.cpu_check import required_features
from supple.targets.cpu.machine import CPU

DOUBLE = '@R.function\ndef main(x: R.Tensor((64,), "float32")):\n    return x + x'
PROGRAM = """
#include <stdio.h>
#include "model.h"
int main(void) {
    model_set_threads(2);
    model_session *session = model_create();
    printf("%s", model_last_error(session));
    int status = model_run(session, NULL, 0, NULL, 0);
    model_destroy(session);
    return session ? 0 : status;
}
"""
UNSUPPORTED = 7
HERE = {feature[1:] for feature in jit.host()[2].split(",") if feature[0] == "+"}

needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


def required(target):
    return set(required_features(CPU.from_target(supple.Target(target))))


@pytest.mark.parametrize(
    ("target", "present", "absent"),
    [
        ("x86_64-linux-gnu -mcpu=x86-64 -mattr=+avx512bf16", {"avx512bw", "avx2", "sse4.2"}, {"avx512vnni", "bmi"}),
        ("x86_64-linux-gnu -mcpu=x86-64-v2 -mattr=-ssse3", {"sse3", "popcnt"}, {"ssse3", "sse4.2", "avx"}),
        ("x86_64-linux-gnu -mcpu=sapphirerapids -mattr=+xop", {"amx-int8", "avx512fp16", "fma4"}, {"tbm", "egpr"}),
        ("aarch64-linux-gnu -mcpu=cortex-a72 -mattr=+sve2", {"sve", "fullfp16"}, {"dotprod", "lse"}),
    ],
)
def test_features_follow_from_the_processor_and_from_each_other(target, present, absent, capfd):
    found = required(f"llvm -mtriple={target}")
    assert present <= found and not absent & found
    assert capfd.readouterr().err == "", "LLVM does not know a feature"


def run(folder, target):
    supple.export_c(supple.compile(supple.script.parse(DOUBLE)), folder / "model.o", target=target)
    (folder / "main.c").write_text(PROGRAM)
    subprocess.run(["cc", "main.c", "model.o", "-pthread", "-lm", "-o", "main"], cwd=folder, check=True)
    done = subprocess.run([folder / "main"], capture_output=True, text=True)
    return done.returncode, done.stdout


@needs_cc
def test_a_cpu_that_lacks_a_feature_is_refused(tmp_path):
    assert run(tmp_path, "llvm") == (0, "")
    feature = next(x for x in cpu_check._FEATURES[platform.machine()] if x not in required("llvm"))
    status, message = run(tmp_path, f"llvm -mattr=+{feature}")
    assert status == UNSUPPORTED and f" {feature}, which the model needs" in message


@pytest.mark.skipif(platform.machine() != "x86_64", reason="LLVM reads only some features of other CPUs")
def test_each_field_says_what_llvm_says_of_this_cpu(monkeypatch):
    module, cpu = Module(), CPU.from_target(supple.Target())
    features = list(cpu_check._FEATURES["x86_64"])
    for number, feature in enumerate(features):
        monkeypatch.setattr(cpu_check, "required_features", lambda _, feature=feature: [feature])
        f = Body(module, f"check{number}", PTR, (), "", ())
        f.ret(cpu_check.emit_check(f, cpu))
    library = jit.load([jit.compile_object(module)])
    passed = {
        x for number, x in enumerate(features) if not ctypes.CFUNCTYPE(ctypes.c_char_p)(library[f"check{number}"])()
    }
    # A feature whose registers the system does not save is refused through the one that brings them.
    assert HERE & set(features) <= passed
    assert all(x.startswith(("avx512", "avx10", "amx")) or x in cpu_check._APX for x in passed - HERE)


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("objdump"), reason="needs objdump for x86")
def test_what_runs_before_the_check_has_no_newer_instruction(tmp_path):
    supple.export_c(supple.compile(supple.script.parse(DOUBLE)), tmp_path / "model.o", target="llvm -mcpu=znver5")
    listing = subprocess.run(["objdump", "-d", tmp_path / "model.o"], capture_output=True, text=True).stdout
    functions = dict(re.findall(r"<(\w+)>:\n(.*?)(?:\n\n|\Z)", listing, re.DOTALL))
    early = [text for name, text in functions.items() if name.startswith(("model_", "supple_check"))]
    is_vex = re.compile(r"^ +\w+:\t(c4|c5|62) [\w ]+\t", re.MULTILINE)
    assert len(early) == 6 and not any(map(is_vex.search, early)) and is_vex.search(listing)
