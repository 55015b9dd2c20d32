"""Each instruction means the same in compiled code and in the VM."""

import operator
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import get_args

import numpy as np
import pytest

from supple.errors import SuppleError
from supple.native.abi import MAX_DEPTH, ErrorKind, StorageKind, Tag, escape
from supple.runtime import program as p
from supple.runtime.registry import register_func
from tests.runtime.assembler import MODES, Assembler, build

pytestmark = pytest.mark.parametrize("mode", MODES)

LOWEST, HIGHEST = -(2**63), 2**63 - 1
EDGES = [LOWEST, LOWEST + 1, -7, -2, -1, 0, 1, 2, 7, 2**31, 2**32, HIGHEST - 1, HIGHEST]


def reference(name, left, right):
    if name.startswith("saturating_"):
        exact = getattr(operator, name.removeprefix("saturating_"))(left, right)
        return exact if left >= 0 and right >= 0 and exact <= HIGHEST else HIGHEST
    function = {"min": np.minimum, "max": np.maximum, "and": operator.and_, "or": operator.or_}.get(name)
    with np.errstate(all="ignore"):
        return int((function or getattr(operator, name))(np.int64(left), np.int64(right)))


def test_arithmetic_matches_numpy(mode):
    a, names = Assembler("main", "left", "right"), get_args(p.Operator)
    operands = [a.integer(argument) for argument in a.arguments]
    exe = build(
        [a.finish(a.record(Tag.SHAPE, len(names), *(a.get(p.Binary, name, *operands) for name in names)))], mode
    )
    for left in EDGES:
        for right in EDGES:
            assert exe(left, right) == tuple(reference(name, left, right) for name in names)


def test_narrow_loads_and_stores(mode):
    a, dtypes = Assembler("main", "x", written=["x"]), ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64"]
    data = a.data(a.arguments[0])
    loads = [a.get(p.Load, data, 1, dtype) for dtype in dtypes]
    a.do(p.Store(0x1234, data, 0, "uint8"))
    x = np.arange(240, 250, dtype="uint8")
    expected = tuple(int(np.frombuffer(x.tobytes(), dtype, 1, 1)[0]) for dtype in dtypes)
    assert build([a.finish(a.record(Tag.SHAPE, len(loads), *loads))], mode)(x) == expected
    assert x[:2].tolist() == [0x34, 241]


def identity(mode):
    a = Assembler("main", "x")
    return build([a.finish(a.arguments[0])], mode)


def test_values_cross_unchanged(mode):
    exe, marker = identity(mode), object()
    value = (None, True, -3, 2.5, "text", marker, 2**70, (), (1, (2,)))
    assert exe(value) == value
    assert [type(item) for item in exe(value)] == [type(item) for item in value]
    assert exe([1, [np.int32(2)]]) == (1, (2,))
    assert exe(tuple(range(10_000))) == tuple(range(10_000))
    cycle = []
    cycle.append(cycle)
    with pytest.raises(SuppleError, match="x is nested more than"):
        exe(cycle)


@pytest.mark.parametrize(
    ("tag", "given", "expected", "expected_tag"),
    [
        (Tag.SHAPE, (2, 3), (2, 3), Tag.SHAPE),
        (Tag.SHAPE, (2, 3.0), (2, 3.0), Tag.TUPLE),
        (Tag.FLOAT, 2, 2.0, Tag.FLOAT),
        (Tag.FLOAT, np.float32(0.5), 0.5, Tag.FLOAT),
        (Tag.FLOAT, np.int8(3), 3.0, Tag.FLOAT),
        (Tag.INT, True, 1, Tag.INT),
        (Tag.INT, 2.5, 2.5, Tag.FLOAT),
        (Tag.BOOL, np.True_, True, Tag.BOOL),
        (Tag.BOOL, 1, 1, Tag.INT),
    ],
)
def test_coercion(mode, tag, given, expected, expected_tag):
    a = Assembler("main", "x")
    coerced = a.get(p.Coerce, a.arguments[0], tag)
    exe = build([a.finish(a.record(Tag.TUPLE, 2, coerced, a.record(Tag.INT, a.word(coerced, 0))))], mode)
    assert exe(given) == (expected, expected_tag)


def test_a_failed_check_fills_in_its_template(mode):
    a = Assembler("main", "x")
    template = escape("{é}\0") + " {int} {float} {dtype} {device} {value} {shape}"
    a.do(p.Check(0, ErrorKind.INDEX, template, (-4, p.float_word(0.5), 0, 2, 1, *a.arguments * 2)))
    with pytest.raises(IndexError) as caught:
        build([a.finish(a.arguments[0])], mode)(np.zeros((2, 3), "int32"))
    assert isinstance(caught.value, SuppleError)
    assert str(caught.value) == "{é}\\0 -4 0.5 bool cuda:1 an int32 tensor of shape [2, 3] [2, 3]"


@pytest.mark.parametrize("kind", [StorageKind.WORKSPACE, StorageKind.RESULT])
def test_an_allocation_that_is_too_large(mode, kind):
    a = Assembler("main", "size")
    exe = build([a.finish(a.tensor("int64", a.integer(a.arguments[0]), kind)[0])], mode)
    for size in (2**50, 2**62, -1):
        with pytest.raises(MemoryError, match="cannot allocate") as caught:
            exe(size)
        assert isinstance(caught.value, SuppleError)
    assert exe(3).shape == (3,)
    assert np.asarray(exe(3)).ctypes.data % 64 == 0


def test_constants_are_copied_when_they_leave(mode):
    a, weights = Assembler("main"), np.arange(4)
    copy, data = a.tensor("int64", 4)
    a.do(p.Copy(data, a.get(p.ConstantData, 0), 32))
    result = a.record(Tag.TUPLE, 3, a.get(p.Constant, 0), copy, a.get(p.Constant, 1))
    exe = build([a.finish(result)], mode, constants=[weights, "name"])
    exe()[0].numpy()[:] = -1
    first, second, name = exe()
    assert (first.numpy().tolist(), second.numpy().tolist(), name) == ([0, 1, 2, 3], [0, 1, 2, 3], "name")


def triangle(mode):
    a = Assembler("main", "n")
    n, total = a.integer(a.arguments[0]), a.register()
    with a.block() as deeper:
        rest = a.get(p.Call, 0, (a.record(Tag.INT, a.get(p.Binary, "sub", n, 1)),))
        added = a.get(p.Binary, "add", n, a.integer(rest))
    a.do(p.If((total,), n, p.Block(tuple(deeper), (added,)), p.Block((), (0,))))
    return build([a.finish(a.record(Tag.INT, total))], mode)


def test_recursion_reaches_the_stated_depth_and_no_further(mode):
    exe, previous = triangle(mode), threading.stack_size(16 << 20)  # the main thread's is small on Windows
    with ThreadPoolExecutor(1) as thread:
        deeper, deepest = thread.submit(exe, MAX_DEPTH + 1), thread.submit(exe, MAX_DEPTH)
    threading.stack_size(previous)
    with pytest.raises(SuppleError, match=f"more than {MAX_DEPTH} deep"):
        deeper.result()
    assert deepest.result() == sum(range(MAX_DEPTH + 1))


def test_recursion_does_not_overflow_a_small_stack(mode):
    exe, outcomes = triangle(mode), []

    def descend():
        try:
            outcomes.append(exe(20_000) == sum(range(20_001)))
        except RecursionError as error:
            outcomes.append(isinstance(error, SuppleError) and "stack" in str(error))

    previous = threading.stack_size(256 << 10)
    thread = threading.Thread(target=descend)
    thread.start()
    threading.stack_size(previous)
    thread.join()
    assert outcomes == [True]


def test_closures(mode):
    subtract = Assembler("subtract", "x", "captured")
    difference = subtract.get(p.Binary, "sub", *map(subtract.integer, subtract.arguments))
    make, apply = Assembler("make", "captured"), Assembler("apply", "function", "x")
    main, wrong = Assembler("main", "x", "y"), Assembler("wrong", "x")
    functions = [
        subtract.finish(subtract.record(Tag.INT, difference), public=False),
        make.finish(make.record(Tag.CLOSURE, 0, 1, make.arguments[0])),
        apply.finish(apply.get(p.CallClosure, apply.arguments[0], (apply.arguments[1],))),
        main.finish(main.get(p.Call, 2, (main.get(p.Call, 1, (main.arguments[1],)), main.arguments[0]))),
        wrong.finish(wrong.get(p.CallClosure, wrong.get(p.Call, 1, tuple(wrong.arguments)), ())),
    ]
    exe = build(functions, mode)
    assert exe(10, 3) == exe["make"](3)(10) == exe["apply"](exe["make"](3), 10) == 7
    assert exe["apply"](abs, -4) == 4
    with pytest.raises(SuppleError, match="expected a function to call, got the int 1"):
        exe["apply"](1, 2)
    with pytest.raises(SuppleError, match="closure of 1 parameters is called with 0"):
        exe["wrong"](1)
    with pytest.raises(SuppleError, match="no public function 'subtract'"):
        exe["subtract"]


def test_a_callback_may_keep_and_return_storage(mode):
    kept = []
    register_func("test.keep", lambda x: kept.append(x) or x)
    a = Assembler("main", "value")
    tensor, data = a.tensor("int64", 1)
    a.do(p.Store(a.integer(a.arguments[0]), data))
    result = a.get(p.Callback, "test.keep", (tensor,))
    a.do(p.Release(a.word(tensor, 5)))
    exe = build([a.finish(result)], mode)
    results = [exe(value) for value in range(3)]
    del exe
    assert [bytes(x.numpy()) for x in kept + results] == [struct.pack("q", value) for value in range(3)] * 2
