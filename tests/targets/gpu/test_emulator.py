"""CUDA on the emulated device, which needs a process of its own. What is broken on purpose makes its tests fail."""

import os
import shutil
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="it is built with g++")
whole = pytest.mark.skipif("EMULATED_ARCHITECTURE" not in os.environ, reason="run by make check-cuda")

PROGRAM = """
import sys, pytest, tools.cuda_emulator.plugin
from supple.runtime.devices import cuda
from supple.targets.gpu import backend

def edit(old, new, compile=backend.compile_cuda):
    backend.compile_cuda = lambda source, *options: compile(source.replace(old, new), *options)

def skip(name, call=cuda.call):
    cuda.call = lambda called, *arguments: None if called == name else call(called, *arguments)

{}
sys.exit(pytest.main(["-q", "-x", "--capture=no", *sys.argv[1:]]))
"""
SCHEDULES, STREAMS = "tests/targets/gpu/test_schedules.py", "tests/targets/gpu/test_streams.py"
TENSOR_CORES = SCHEDULES, "-k", "test_further_rule and tensor-cores"


def run(change, *arguments, **variables):
    command = [sys.executable, "-c", PROGRAM.format(change), *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)


def test_tensor_cores_decoding_and_streams():
    done = run("", SCHEDULES, STREAMS, "-k", "(test_further_rule and (tensor-cores or few-queries)) or test_streams")
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr


@whole
@pytest.mark.parametrize(
    ("change", "tests", "message"),
    [
        ("edit('BARRIER __syncthreads()', 'BARRIER')", TENSOR_CORES, "a race on byte"),
        ("edit('WAIT_FOR_COPIES(2)', 'WAIT_FOR_COPIES(3)')", TENSOR_CORES, "Tensor-likes are not"),
        ("edit('16 * is_inside', '16')", TENSOR_CORES, "out of bounds in cp.async"),
        ("skip('cuStreamWaitEvent')", [STREAMS], "Arrays are not equal"),
    ],
)
def test_a_broken_barrier_wait_or_bound_is_found(change, tests, message):
    done = run(change, *tests)
    assert done.returncode == 1 and message in done.stdout + done.stderr, done.stdout + done.stderr


@whole
def test_too_old_a_gpu_is_refused():
    done = run("", STREAMS, EMULATED_ARCHITECTURE="70")
    assert "cuda:0 is an sm_70, and Supple needs sm_75 or later" in done.stdout
