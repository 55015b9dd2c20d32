"""The printer's text is readable, and parses back to an equal module, whatever the module holds."""

import random
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import supple
from supple import arith, dtypes
from supple.arith import Symbol
from supple.ir.expr import Binding, Block, Constant, Function, Var
from supple.kernel import scalar
from supple.kernel.expr import Buffer, Index
from supple.kernel.expr import Var as ScalarVar
from supple.kernel.stmt import Allocate, Evaluate, For, Kernel, Let, Store
from supple.script import R, parse
from supple.script.printer import to_script
from tests.support import assert_same, check_round_trips

CANONICAL = """\
@I.ir_module
class Module:
    I.module_global_infos({"vdevice": (I.vdevice("llvm", 0),)})

    @T.prim_func(private=True)
    def rows(x: T.Buffer(("n", 8), "float32"), out: T.Buffer(("n",), "float32"), scale: T.float32):
        n = T.int64()
        for i in T.stage(n):
            k = T.reduce_axis(8)
            out[i] = T.reduce("sum", (k,), x[i, k] * 0.1)
        for i in T.parallel(1, n):
            last: T.float32 = x.flat[i * 8 - 1]
            if last < 0.0:
                out[i] = (out[i] - last) * scale

    @R.function(pure=False)
    def main(x: R.Tensor(("n", 8), "float32", vdevice="llvm:0"), c: R.Prim("bool")) -> R.Object:
        n = T.int64()
        with R.dataflow():
            y: R.Tensor((n,), "float32", vdevice="llvm:0") = R.sum(x, axis=1)
            R.output(y)
        R.print(y)
        if c:
            z = y
        else:
            z: R.Shape((n + 1,)) = R.shape((n + 1,))
        return z
"""
HOSTILE = [
    "class",
    "x",
    "x",
    "R",
    "T",
    "Module",
    "range",
    "float",
    "constant_0",
    "",
    "1st",
    "a.b",
    "__x",
    "é",
    "ﬁ",
    "fi",
]
HOSTILE += ['"); import os; ("', "'''\n\\", "\0\ud800\U0001f600"]


def returning(value, *params):
    return supple.Module({"main": Function(params, Block((), value), value.type)})


def test_the_text_is_as_one_would_write_it():
    module = parse(CANONICAL)
    assert module.script() == repr(module) == str(module) == CANONICAL
    assert_same(parse(module["main"].script().replace(', vdevice="llvm:0"', "")).params[1].type, R.Prim("bool"))
    assert_same(parse(to_script(module["rows"], "rows")), module["rows"])


@pytest.mark.parametrize(
    "path", sorted((Path(__file__).parents[2] / "fuzz/seeds").iterdir()), ids=lambda path: path.stem
)
def test_every_kind_of_node(path):
    check_round_trips(parse(path.read_text()))


def test_any_text_can_be_a_name():
    sizes = [Symbol(name) for name in HOSTILE if name]
    params = [Var(name, R.Tensor((size,), "int8")) for name, size in zip(HOSTILE, sizes, strict=False)]
    builder = supple.BlockBuilder()
    for name in dict.fromkeys(HOSTILE):
        buffer, other, index = (
            Buffer(name, (sizes[-1],), "int8"),
            Buffer(name + "!", (), "int8"),
            Symbol(name + "?", 0, 2),
        )
        let = Let(ScalarVar(name, "int8"), scalar.checked(buffer[index], other[()] < 1, "ValueError", name))
        builder.add_func(Kernel((buffer,), (Allocate(other), For(index, (let, Store(other, (), let.name))))), name)
    with builder.function("def", params, {name: name for name in HOSTILE}, pure=False):
        for name in HOSTILE:
            builder.emit(R.call_packed(name, name, np.zeros(100), *params), name)
        builder.emit_func_output(params)
    module = builder.get().with_attr(HOSTILE[-3], {HOSTILE[-2]: HOSTILE[-1]})
    check_round_trips(module)
    assert module.script().isascii()
    assert parse(module.script())["def"].result_type == module["def"].result_type  # symbols keep their names


CONSTANTS = [
    np.array([0.1, -0.0, np.inf, -np.inf, np.nan, -np.nan, 1e-45, 3.4028235e38], "float32"),
    np.array([[0.1, 1e-310], [np.pi, 1.7976931348623157e308]]),
    np.array([0.1, 65504, 6e-8, np.nan], "float16"),
    np.array([0.1, -0.0, 3.39e38, np.nan], ml_dtypes.bfloat16),
    np.array([-(2**63), 2**63 - 1]),
    np.array([0, 2**64 - 1], "uint64"),
    np.array(True),
    np.zeros((2, 0, 3), "int8"),
]


@pytest.mark.parametrize("array", CONSTANTS, ids=lambda array: str(array.dtype))
def test_small_constants_print_exactly(array):
    data = parse(str(returning(Constant(array)).script()))["main"].body.result.data
    assert (data.dtype, data.shape, data.tobytes()) == (array.dtype, array.shape, array.tobytes())


@pytest.mark.parametrize("array", [np.arange(1000.0), np.array([0x7FC00123], "uint32").view("float32")])
def test_other_constants_go_in_a_table_beside_the_text(array):
    module = returning(Constant(array))
    script = module.script()
    assert len(script) < 300 and list(script.constants) == ["constant_0"]
    assert_same(parse(script), module)
    assert_same(parse(str(script), script.constants), module)
    with pytest.raises(supple.SuppleError, match="'constant_0' is not defined"):
        parse(str(script))
    with pytest.raises(supple.SuppleError, match="has the shape"):
        parse(str(script), {"constant_0": np.zeros(7)})


@pytest.mark.parametrize("type_", [R.Object, R.Tensor(("n",), "int8"), R.Tensor((3,), "int8", supple.VDevice("cuda"))])
def test_a_type_that_inference_would_not_give_is_kept(type_):
    x, y = Var("x", R.Tensor(("n",))), Var("y", type_)
    function = Function((x,), Block((Binding(y, R.memory.ensure_zero_offset(x)),), y), R.Object)
    check_round_trips(supple.Module({"main": function}))


def test_a_device_name_that_is_left_to_a_pass_is_kept():
    builder, x = supple.BlockBuilder(), Var("x", R.Tensor((2,), "int8"))
    with builder.function("main", [x]):
        builder.emit_func_output(R.to_vdevice(x, "llvm"))
    check_round_trips(builder.get().with_global_info("vdevice", [supple.VDevice("llvm")]))


def test_a_module_that_does_not_verify_still_prints():
    module = parse(CANONICAL)
    broken = module.with_functions(
        {"main": replace(module["main"], params=()), "rows": replace(module["rows"], params=())}
    )
    assert "R.sum(x, axis=1)" in broken.script()


def _random_scalar(rng, pool):
    op = rng.choice([*scalar.OPERATIONS, "cast", "cast", "const", "const", "index", "index"])
    dtype, first = rng.choice([*dtypes.BITS, "int64", "int64"]), rng.choice(pool)
    alike = [node for node in pool if node.dtype == first.dtype]
    if op == "cast":
        return rng.choice((scalar.cast, scalar.reinterpret))(first, dtype)
    if op == "const":
        floats = (0.1, -0.0, float("nan"), -float("inf"), 1e30) if dtypes.is_float(dtype) else ()
        return scalar.const(rng.choice((0, 1, -3, 2**40, *floats)), dtype)
    if op == "index":
        a, b = (rng.choice([node.value for node in pool if isinstance(node, Index)]) for _ in range(2))
        return Index(rng.choice((a - b, a // (b or 2), a % (b or 2), -a * 3, arith.minimum(a, b))))
    operands = [rng.choice(alike) for _ in range(scalar.OPERATIONS[op][0])]
    if op in ("select", "if_then_else"):
        operands[0] = rng.choice([node for node in pool if node.dtype == "bool"])
    return scalar.apply(op, *operands)


@pytest.mark.parametrize("seed", range(10))
def test_random_scalar_expressions(seed):
    rng, n = random.Random(seed), Symbol("n")
    index, buffers = Symbol("i", 1, n), [Buffer(dtype, (n,), dtype) for dtype in dtypes.BITS]
    pool = [Index(n), Index(index), Index(4), *(buffer[index] for buffer in buffers)]
    while len(pool) < 250:
        try:
            pool.append(_random_scalar(rng, pool))
        except supple.SuppleError:  # the operation does not take that dtype
            continue
    check_round_trips(supple.Module({"main": Kernel(tuple(buffers), (For(index, tuple(map(Evaluate, pool))),))}))


def test_a_deep_dag_prints_in_linear_space():
    x = Buffer("x", (1,), "float32")
    value = x[0]
    for _ in range(2000):
        value = value * value + value
    module = supple.Module({"main": Kernel((x,), (Store(x, (Index(0),), value),))})
    assert len(module.script()) < 100 * 2000
    check_round_trips(module)


def test_a_long_program_needs_no_recursion():
    lines = [f"    x{at + 1} = R.call_pure_packed('f', x{at})" for at in range(3000)]
    main = parse("\n".join(["@R.function", "def main(x0: R.Object):", *lines, "    return x3000"]))
    assert len(main.body.bindings) == 3000
    check_round_trips(supple.Module({"main": main}))
    calls = [f"    @R.function\n    def f{at}(x: R.Object):\n        return M.f{at + 1}(x)" for at in range(400)]
    module = parse(
        "\n".join(["@I.ir_module\nclass M:", *calls, "    @R.function\n    def f400(x: R.Object): return 1"])
    )
    assert module["f0"].result_type == R.Prim(value=1)
