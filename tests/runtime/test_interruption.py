"""Signal handlers run during a long call, and one that raises ends it."""

import contextlib
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import supple
from supple.native.abi import Tag
from supple.native.builder import I32, PTR, VOID, Module, constant
from supple.runtime import program as p
from supple.script import I, R, T
from tests.runtime.assembler import MODES, Assembler, build

ENDLESS = 2**40


@I.ir_module
class Slow:
    @T.prim_func
    def wait(flag: T.Buffer((2,), "int64")):
        while flag[0] == 0:
            flag[1] += 1

    @T.prim_func
    def nest(x: T.Buffer((64,), "float32"), n: T.int64):
        for _ in range(n):
            for j in range(64):
                x[j] = x[j] * 0.5 + 1

    @T.prim_func
    def rounds(x: T.Buffer((64,), "float32"), n: T.int64):
        for _ in range(n):
            for j in T.parallel(64):
                x[j] = x[j] * 0.5 + 1

    @T.prim_func
    def wide(x: T.Buffer(("m",), "float32")):
        m = T.int64()
        for j in T.parallel(m):
            for _ in range(m):
                x[j] = x[j] * 0.5 + 1

    @T.prim_func
    def stuck(x: T.Buffer(("m",), "float32")):
        m = T.int64()
        for j in T.parallel(m):
            while x[j] > 0:
                x[j] += 1

    @R.function
    def tree(x: R.Tensor((), "int64")) -> R.Tensor((), "int64"):
        if x > 0:
            below = x - 1
            y = Slow.tree(below) + Slow.tree(below)
        else:
            y = x + 1
        return y


@pytest.fixture(scope="module", params=MODES)
def exe(request):
    return supple.compile(Slow, exec_mode=request.param)


@contextlib.contextmanager
def interrupted(handler=signal.default_int_handler):
    """Sends SIGINT once the main thread has let go of the GIL, or has run Python for a while."""
    previous, timer = signal.signal(signal.SIGINT, handler), threading.Timer(0.05, signal.raise_signal, [signal.SIGINT])
    try:
        timer.start()
        yield
    finally:
        timer.join()
        signal.signal(signal.SIGINT, previous)


def check_still_works(exe):
    x = np.zeros(1024, "float32")
    exe["wide"](x)
    assert (x == 2).all() and exe["tree"](np.array(3)) == 8


@pytest.mark.parametrize(
    ("name", "argument", "counts"),
    [
        ("wait", np.zeros(2, "int64"), ()),
        ("nest", np.zeros(64, "float32"), (ENDLESS,)),
        ("rounds", np.zeros(64, "float32"), (ENDLESS,)),
        ("wide", np.zeros(1 << 20, "float32"), ()),
        ("stuck", np.eye(1, 1 << 20, 0, "float32")[0], ()),
        ("stuck", np.eye(1, 1 << 20, 1 << 19, "float32")[0], ()),  # the first step of another thread's share
        ("tree", np.array(60), ()),
    ],
)
def test_ctrl_c_ends_a_call(exe, name, argument, counts):
    references = sys.getrefcount(argument)
    with pytest.raises(KeyboardInterrupt), interrupted():
        exe[name](argument, *counts)
    assert sys.getrefcount(argument) == references
    check_still_works(exe)


def test_ctrl_c_ends_a_launch_between_short_kernels():
    module, a, naps = Module(), Assembler("main", "count", written=["count"]), 2000
    f = module.function("nap", VOID, [PTR, PTR])
    f.atomic("add", f.load(PTR, f.parameters[1]), 1)
    f.call("usleep", I32, constant(I32, 5000))
    a.do(p.Launch((p.KernelCall("nap", (a.data(a.arguments[0]),)),) * naps, 10**9))
    exe, count = build([a.finish(a.record(Tag.NONE))], "compiled", [module]), np.zeros(1, "int64")
    with pytest.raises(KeyboardInterrupt), interrupted():
        exe(count)
    assert count[0] < naps


def test_a_handler_that_returns_lets_the_call_go_on_and_may_make_calls(exe):
    flag = np.zeros(2, "int64")

    def handler(*_):
        check_still_works(exe)
        flag[0] = 1

    with interrupted(handler):
        exe["wait"](flag)
    assert flag[0] == 1


def test_a_call_on_another_thread_is_left_alone(exe):
    flag = np.zeros(2, "int64")
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(exe["wait"], flag)
        with pytest.raises(KeyboardInterrupt), interrupted():
            threading.Event().wait(0.3)
        flag[0] = 1
        assert call.result() is None
