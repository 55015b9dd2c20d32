"""Runs the text of a kernel twice: compiled, and by Python itself, one element at a time."""

import ctypes
import itertools
import math
import mmap
import re
import sys
import textwrap
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

import supple
from supple.script import parse


def kernel_text(buffers: dict[str, str], body: str, dtype: str = "float32") -> str:
    """`buffers` gives each shape, as in "n, 4". The sizes are `n` and `m`."""
    params = ", ".join(
        f"{name}: T.Buffer({[size.strip() for size in shape.split(',') if size]}, '{dtype}')"
        for name, shape in buffers.items()
    )
    sizes = [f"{size} = T.int64()" for size in "nm" if re.search(rf"\b{size}\b", " ".join(buffers.values()))]
    lines = "\n".join([*sizes, textwrap.dedent(body).strip("\n")])
    return f"@T.prim_func\ndef main({params}):\n{textwrap.indent(lines, '    ')}"


def fenced(array: np.ndarray) -> np.ndarray:
    """A copy that ends where an unreadable page begins, so that a vector which strays past a tail crashes."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    page = ctypes.c_void_p(memory.ctypes.data + size), ctypes.c_size_t(mmap.PAGESIZE)
    if sys.platform == "win32":
        assert ctypes.windll.kernel32.VirtualProtect(*page, 1, ctypes.byref(ctypes.c_uint32()))  # PAGE_NOACCESS
    else:
        assert ctypes.CDLL(None).mprotect(*page, 0) == 0
    copy = memory[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


class _Strict:
    """An array that does not count negative indices from the end."""

    def __init__(self, array):
        self.array = array

    def __getitem__(self, index):
        if min(np.atleast_1d(index), default=0) < 0:
            raise IndexError(index)
        return self.array[index].item()

    def __setitem__(self, index, value):
        self[index]
        self.array[index] = value


def run_in_python(body: str, arrays: dict[str, np.ndarray], sizes: dict[str, int]) -> None:
    reduced = []

    def remap(kinds, indices):
        reduced[:] = [index for kind, index in zip(kinds, indices, strict=True) if kind == "R"]
        return indices if len(indices) > 1 else indices[0]

    members = SimpleNamespace(
        **dict.fromkeys(("serial", "parallel", "vectorized", "unroll"), range),
        grid=lambda *extents: itertools.product(*map(range, extents)),
        alloc_buffer=lambda shape, dtype="float32", scope=None: _Strict(np.full(shape, 12345, dtype)),
        Cast=lambda dtype, value: np.array(value).astype(dtype).item(),
        block=nullcontext,
        axis=SimpleNamespace(remap=remap),
        is_first=lambda: not any(reduced),
        float32=float,
        max=max,
        min=min,
        exp=math.exp,
        sqrt=math.sqrt,
    )
    text = textwrap.dedent(body).replace("with T.init():", "if T.is_first():")
    exec(text, {"T": members, **sizes, **{name: _Strict(array) for name, array in arrays.items()}})


def parse_kernel(buffers: dict[str, str], body: str, dtype: str = "float32"):
    return parse(kernel_text(buffers, body, dtype))


def assert_runs_as_python(buffers, body, sizes=((5, 19),), dtype="float32", kernel=None, **options) -> None:
    """Every buffer ends as Python leaves it, or both raise the same kind of error. The data are small integers."""
    executable = supple.compile(kernel or parse_kernel(buffers, body, dtype), **options)
    random = np.random.default_rng(0)
    for n, m in sizes:
        known = {"n": n, "m": m}
        shapes = {name: eval(f"[{shape}]", known.copy()) for name, shape in buffers.items()}
        arrays = {name: fenced(random.integers(-3, 4, shape).astype(dtype)) for name, shape in shapes.items()}
        expected = {name: array.copy() for name, array in arrays.items()}
        try:
            with np.errstate(all="ignore"):
                run_in_python(body, expected, known)
        except (IndexError, ZeroDivisionError) as error:
            with pytest.raises(type(error)) as caught:
                executable(*arrays.values())
            assert isinstance(caught.value, supple.SuppleError)
            continue
        executable(*arrays.values())
        for name, array in arrays.items():
            np.testing.assert_allclose(array, expected[name], rtol=2e-6, err_msg=f"{name} at n={n}, m={m}")
