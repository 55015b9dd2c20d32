"""Hand-written loops that run as they are written, against Python running the same text."""

import numpy as np
import pytest

import supple
from supple.runtime.threads import get_num_threads
from tests.kernel import random_kernels
from tests.kernel.handwritten import assert_runs_as_python, parse_kernel

BUFFERS = {"a": "n, m", "b": "m", "out": "n, m"}

KERNELS = {
    "a parallel loop inside a serial one": """
        for i in range(1, n):
            for j in T.parallel(m):
                out[i, j] = T.max(out[i - 1, (j + 1) % m], a[i, j]) - 1
        """,
    "serial statements between parallel loops": """
        for j in T.parallel(m): out[0, j] = a[0, j] + 1
        for j in range(1, m): out[0, j] += out[0, j - 1]
        last = out[0, m - 1]
        for j in T.parallel(m): out[0, j] -= last
        b[0] = out[0, m // 2]
        """,
    "a loop that runs until parallel work has changed its condition": """
        while b[0] < 6:
            for j in T.parallel(m):
                b[j] += 1
                out[0, j] += b[j]
        """,
    "a branch on what its own parallel loop overwrites": """
        if b[m - 1] < 9:
            for j in T.parallel(m): b[j] = 10
        else:
            for j in T.parallel(m): b[j] = -1
        """,
    "a counter outside the parallel loop": """
        steps = 0
        for i in range(n):
            steps += 2
            for j in T.parallel(m): out[i, j] += steps
        """,
    "a buffer for each iteration of a parallel loop": """
        for i in T.parallel(n):
            copy = T.alloc_buffer((m,), "float32")
            for j in T.vectorized(m): copy[j] = out[i, j] + a[i, j]
            for j in T.vectorized(m): out[i, j] = copy[m - 1 - j]
        """,
    "a buffer that a parallel loop fills for a later one": """
        for i in range(n):
            shared = T.alloc_buffer((m,), "float32")
            for j in T.parallel(m): shared[j] = out[i, j] * 2
            for j in T.parallel(m): out[i, j] = shared[m - 1 - j]
        """,
    "a thread's buffer that is filled before a parallel loop": """
        table = T.alloc_buffer((n,), "float32", scope="thread")
        for i in range(n): table[i] = a[i, 0]
        for j in T.parallel(m): out[0, j] += table[j % n]
        """,
    "a thread's buffer that is filled before a parallel loop and inside it": """
        pair = T.alloc_buffer((2,), "float32", scope="thread")
        pair[0] = b[0]
        for j in T.parallel(m):
            pair[1] = a[0, j]
            out[0, j] += pair[0] + pair[1]
        """,
    "nested parallel loops": """
        for i in T.parallel(n):
            for j in T.parallel(i, m): out[i, j] += a[i, j - i]
        """,
    "a tail in the middle of a local buffer": """
        for i in T.parallel(n):
            own = T.alloc_buffer((40,), "float32")
            for k in T.vectorized(40): own[k] = k
            for k in T.vectorized(3, T.min(m, 30)): own[k] = a[i, k]
            for j in T.vectorized(m): out[i, j] += own[j % 40]
        """,
    "a buffer for each iteration of a vectorized loop": """
        for j in T.vectorized(m):
            pair = T.alloc_buffer((2,), "float32")
            for k in T.unroll(2): pair[k] = b[j] + k
            out[0, j] += pair[0] * pair[1]
        """,
    "a vectorized loop with a loop of its own in each lane": """
        for j in T.vectorized(m):
            while b[j] < 2: b[j] += 2
        """,
    "a swap": """
        for i in range(n):
            for j in T.vectorized(m): a[i, j], out[i, j] = out[i, j], a[i, j]
        """,
    "strided and scattered stores": """
        for j in T.vectorized(m // 3):
            out[0, j * 3] = b[j]
            out[0, j * 3 + 1 + T.Cast("int64", b[j] > 0)] = 7
        """,
    "a load that no lane makes": """
        for j in T.vectorized(m):
            if b[j] > 5: out[0, j] = a[n + 100000, 0]
        """,
    "a division that only the live lanes make": """
        for j in T.vectorized(m):
            if b[j] != 0: out[0, j] = 7 // T.Cast("int64", b[j]) + m // (m - j)
        """,
    "sibling branches": """
        for j in T.vectorized(m):
            if b[j] > 0:
                if a[0, j] > 0: b[j] = -1
                else: b[j] = -2
            else:
                if a[0, j] > 1: b[j] = 1
                else: b[j] = 2
        """,
    "loops that count down, and in steps": """
        for j in range(m - 2, -1, -1): b[j] += b[j + 1]
        for j in T.vectorized(1, m, 3): out[0, j] = j
        """,
    "a bound that is data": """
        for j in T.parallel(m):
            for i in range(T.min(T.Cast("int64", b[j]), n)): out[i, j] = 9
        """,
    "an error in the last iteration, before a barrier": """
        for i in range(n):
            for j in T.parallel(m): out[i, j] = b[j + i]
            for j in T.parallel(m): b[j] = 0
        """,
}


@pytest.fixture
def three_threads():
    before = get_num_threads()
    supple.set_num_threads(3)
    yield
    supple.set_num_threads(before)


@pytest.mark.parametrize("name", KERNELS)
def test_runs_as_written(name, three_threads):
    assert_runs_as_python(BUFFERS, KERNELS[name], [(1, 1), (3, 19), (2, 4099)])


def test_overlapping_arguments_see_each_others_stores():
    kernel = parse_kernel({"a": "n", "out": "n"}, "for i in range(n): out[i] = a[i] + 1")
    memory = np.zeros(101, np.float32)
    supple.compile(kernel)(memory[:-1], memory[1:])
    np.testing.assert_array_equal(memory, np.arange(101))


@pytest.mark.parametrize("seed", range(8))
def test_random_annotated_loops(seed):
    dtype = ("float32", "int32", "float64", "int64")[seed % 4]
    assert_runs_as_python(random_kernels.BUFFERS, random_kernels.annotated_kernel(seed), [(1, 1), (9, 19)], dtype)
