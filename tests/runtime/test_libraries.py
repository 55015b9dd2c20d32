"""Calls of C functions."""

import pickle
import shutil
import subprocess

import numpy as np
import pytest

import supple
from supple.runtime import libraries, registry
from supple.script import R

HEADER = """
#include <stdint.h>
typedef struct {
    void *data; int32_t device_type, device_id, ndim; uint8_t code, bits; uint16_t lanes;
    int64_t *shape, *strides; uint64_t byte_offset;
} DLTensor;
"""
SOURCE = """
int scale_rows(DLTensor *x, double by, int64_t extra, DLTensor *out, DLTensor *facts) {
    if (by < 0) return -7;
    for (int64_t i = 0; i < x->shape[0]; i++)
        for (int64_t j = 0; j < x->shape[1]; j++)
            ((float *)out->data)[i * out->strides[0] + j] = ((float *)x->data)[i * x->strides[0] + j] * by + extra;
    int64_t own[] = {x->device_type, x->device_id, x->ndim, x->code, x->bits, x->lanes, x->strides[1], x->byte_offset};
    for (int i = 0; i < 8; i++) ((int64_t *)facts->data)[i] = own[i];
    return 0;
}
"""
X = np.arange(6, dtype="float32").reshape(2, 3)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    path = tmp_path_factory.mktemp("with space") / "rows.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=HEADER + SOURCE, text=True, check=True)
    return path


@pytest.fixture(autouse=True)
def _no_libraries(monkeypatch):
    monkeypatch.setattr(libraries, "_opened", [])


def module(symbol="scale_rows"):
    def function(x, by):
        y, facts = R.call_native(symbol, (x + 1, by, x.shape[1]), [x.type, R.Tensor((8,), "int64")])
        return -y, facts

    return supple.trace(function, R.Tensor(("n", "m"), "float32"), R.Prim("float64"))


@pytest.mark.parametrize("mode", ["compiled", "bytecode"])
def test_tensors_and_numbers_reach_c_without_python(library, mode, monkeypatch):
    supple.register_library(library)
    executable = supple.compile(module(), exec_mode=mode)
    monkeypatch.setattr(registry, "_registered", None)  # which any call back would read
    y, facts = executable(X, 0.5)
    assert y.tolist() == (-((X + 1) * 0.5 + 3)).tolist()
    assert facts.tolist() == [1, 0, 2, 2, 32, 1, 1, 0]
    with pytest.raises(ValueError, match="scale_rows failed: it returned -7"):
        executable(X, -1.0)


def test_a_stored_program_needs_its_library_registered(library, tmp_path):
    supple.register_library(library)
    executable = supple.compile(module())
    executable.save(file := tmp_path / "rows.supple")
    assert str(library.name).encode() not in file.read_bytes()
    libraries._opened.clear()
    for load in (
        lambda: supple.load(file),
        lambda: pickle.loads(pickle.dumps(executable)),
        lambda: supple.compile(module()),
    ):
        with pytest.raises(supple.SuppleError, match="scale_rows, but no library is registered"):
            load()
    supple.register_library(library)
    assert supple.load(file)(X, 2.0)[0].tolist() == executable(X, 2.0)[0].tolist()


def test_what_is_missing_is_named(library, tmp_path):
    with pytest.raises(supple.SuppleError, match=r"cannot load the library .*absent\.so"):
        supple.register_library(tmp_path / "absent.so")
    with pytest.raises(supple.SuppleError, match="no library is registered"):
        supple.compile(module("abs"))  # though the process has it
    supple.register_library(library)
    with pytest.raises(supple.SuppleError, match=r"scale_columns, but it is not in .*rows\.so"):
        supple.compile(module("scale_columns"))
    with pytest.raises(supple.SuppleError, match="name of a C function"):
        module('a"() b')
