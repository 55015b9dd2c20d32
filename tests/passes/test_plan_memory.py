"""What goes into an arena, how large that is, and that planning never changes an answer."""

# ruff: noqa: SIM108

import random
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import supple
from supple import arith
from supple.ir.expr import Binding, Call, Global, Var
from supple.ir.walk import all_bindings, map_bindings, used_vars
from supple.ops import calls, memory
from supple.pipeline import (
    Sequential,
    dataflow_lower_passes,
    finalize_passes,
    legalize_ops,
    legalize_passes,
    lower_runtime_builtins,
    plan_memory,
)
from supple.script import I, R, T, parse
from tests.lowering.support import MODES, Both, as_module, calls_of, floats
from tests.support import quick


def arenas(module, function="main"):
    return [call for call in calls_of(module, "memory.alloc_storage", function) if call.attrs["arena"]]


def arena_and_peak(module, **sizes):
    """The planned bytes of a straight program, and the peak of live bytes, found by following aliases as sets."""
    explicit = Sequential([legalize_passes(), dataflow_lower_passes()])(module)

    def value(dim):
        return arith.evaluate(dim, {symbol: sizes[symbol.name] for symbol in arith.symbols(dim)})

    holds, lives, body = {}, {}, explicit["main"].body
    for step, binding in enumerate(body.bindings):
        held = {tensor for var in used_vars(binding.value) for tensor in holds.get(var, ())}
        op = getattr(binding.value, "op", None)
        if op is memory.unplanned_tensor:
            held, lives[binding.var] = {binding.var}, []
        holds[binding.var] = set() if op is calls.run_kernel else held
        for tensor in held:
            lives[tensor].append(step)
    returned = {tensor for var in used_vars(body.result) for tensor in holds.get(var, ())}
    spans = [(value(x.type.nbytes), steps[0], steps[-1]) for x, steps in lives.items() if x not in returned]
    peak = max(sum(size for size, first, last in spans if first <= step <= last) for step in range(len(body.bindings)))
    (arena,) = arenas(plan_memory(explicit))
    return value(arena.args[0].shape[0]), peak


def built(params, body):
    builder = supple.BlockBuilder()
    with builder.function("main", params):
        builder.emit_func_output(body(builder.emit))
    return builder.get()


@pytest.mark.parametrize("rows", [128, "n"])
def test_the_arena_of_a_matmul_chain_is_near_the_peak(rows):
    widths = [64, 1000, 800, 900, 1000, 10, 512, 700, 333, 1024, 64]
    weights = [supple.Var("w", R.Tensor(shape, "float32")) for shape in pairwise(widths)]
    x = supple.Var("x", R.Tensor((rows, 64), "float32"))

    def body(emit, y=x):
        for weight in weights:
            y = emit(R.matmul(y, weight))
        return y

    arena, peak = arena_and_peak(built([x, *weights], body), n=128)
    assert peak <= arena <= 1.1 * peak


@pytest.mark.parametrize("leading", [(2, 96), ("b", "n")])
def test_the_arena_of_an_encoder_is_near_the_peak(leading):
    x, keep = supple.Var("x", R.Tensor((*leading, 64), "float32")), supple.Var("keep", R.Tensor(leading, "int64"))
    b, n, _ = x.type.shape

    def linear(y, outputs):
        return R.matmul(y, floats(y.type.shape[-1], outputs, seed=next(seeds))) + floats(outputs)

    def heads(y):
        return R.permute_dims(R.reshape(linear(y, 64), (b, n, 4, 16)), (0, 2, 1, 3))

    def body(emit, y=x):
        mask = emit(R.reshape(keep > 0, (b, 1, 1, n)))
        for _ in range(4):
            attended = R.nn.scaled_dot_product_attention(heads(y), heads(y), heads(y), mask)
            y = y + linear(R.reshape(R.permute_dims(attended, (0, 2, 1, 3)), (b, n, 64)), 64)
            y = emit(R.nn.layer_norm(y, floats(64), floats(64), axes=-1))
            y = emit(R.nn.layer_norm(y + linear(R.nn.gelu(linear(y, 256)), 64), floats(64), floats(64), axes=-1))
        return y

    seeds = iter(range(100))
    arena, peak = arena_and_peak(built([x, keep], body), b=2, n=96)
    assert peak <= arena <= 1.1 * peak


def test_upper_bounds_give_a_fixed_plan():
    @R.function
    def main(x: R.Tensor(("n", 16), "float32"), w: R.Tensor((16, 16), "float32")):
        R.func_attr({"tir_var_upper_bound": {"n": 1024}})
        return R.matmul(R.matmul(R.matmul(R.matmul(x, w), w), w), w)

    run, w = Both(main), floats(16, 16) // 4
    assert run.compiled.stats.workspace_bytes == 2 * 1024 * 64
    for n in (0, 3, 1024):
        assert_array_equal(run(floats(n, 16), w), floats(n, 16) @ w @ w @ w @ w)
    run.refuses(ValueError, "at most 1024, got 1025", floats(1025, 16), w)
    loose = supple.compile(main.with_attr("tir_var_upper_bound", {"n": 2**40}))
    assert loose.stats.workspace_bytes is None
    assert_array_equal(loose(w, w), w @ w @ w @ w @ w)


def test_what_a_result_aliases_is_not_in_the_arena():
    @R.function
    def main(x: R.Tensor((4, 4), "float32")):
        pair = (R.matmul(x, x), R.matmul(x, x + 1.0))
        flat = R.reshape(pair[0], (16,))
        same = flat
        return (R.memory.ensure_zero_offset(R.memory.view(same, [8])), R.matmul(pair[1], x))

    run, x = Both(main), floats(4, 4)
    assert len(calls_of(run.module, "memory.alloc_storage")) - len(arenas(run.module)) == 2
    first = run(x)
    run(x + 1)
    assert_array_equal(first[0], (x @ x).ravel()[:8])
    assert_array_equal(first[1], x @ (x + 1) @ x)


def test_a_branch_that_is_not_taken_allocates_nothing():
    @R.function
    def main(flag: R.Prim("bool"), sizes: R.Shape(["n"])):
        n = T.int64()
        if flag:
            y = R.sum(R.cumsum(R.ones((n, n - 3), "float32"), axis=1))
        else:
            y = R.const(-1.0, "float32")
        return y

    run = Both(main)
    assert [float(np.asarray(run(*args))) for args in ((True, (5,)), (False, (1,)), (False, (2**40,)))] == [15, -1, -1]


def test_devices_do_not_share_storage():
    @I.ir_module
    class Two:
        I.module_global_infos({"vdevice": [I.vdevice("llvm", 0), I.vdevice("llvm", 1)]})

        @R.function
        def main(x: R.Tensor((4, 4), "float32", "llvm:0")):
            y = R.to_vdevice(R.matmul(R.matmul(x, x), x), "llvm:1")
            return R.matmul(R.matmul(y, y), y)

    assert [arena.attrs["vdevice"].vdevice_id for arena in arenas(Both(Two).module)] == [0, 1]


def test_passes_say_what_they_need():
    @R.function
    def main(x: R.Tensor((4,), "float32")):
        return R.memory.view(R.exp(x), dtype="int32")

    legal = Sequential(legalize_passes())(as_module(main))
    explicit = Sequential(dataflow_lower_passes())(legal)
    assert calls_of(plan_memory(explicit), "memory.view")
    assert not calls_of(lower_runtime_builtins(plan_memory(explicit)), "memory.view")
    with pytest.raises(ValueError, match=r"plan_memory needs explicit allocation.*R.call_tir.*dataflow lower"):
        plan_memory(legal)
    with pytest.raises(ValueError, match=r"R.builtin.alloc_tensor remains: run plan_memory first"):
        lower_runtime_builtins(explicit)


KERNELS = """
@I.ir_module
class Random:
    @T.prim_func(private=True)
    def mix(a: T.Buffer(("p",), "int32"), b: T.Buffer(("q",), "int32"), out: T.Buffer(("r",), "int32")):
        p, q, r = T.int64(), T.int64(), T.int64()
        for i in range(r):
            out[i] = a[i % p] * 3 + b[q - 1 - i % q]

    @T.prim_func(private=True)
    def bump(a: T.Buffer(("p",), "int32")):
        p = T.int64()
        for i in range(p):
            a[i] = a[i] * 5 + 1

    @T.prim_func
    def poison(a: T.Buffer(("p",), "int32")):
        p = T.int64()
        for i in range(p):
            a[i] = -1515870811

    @R.function(private=True)
    def second(a: R.Tensor(ndim=1, dtype="int32"), b: R.Tensor(("k",), "int32")):
        return b

    @R.function(private=True)
    def mixed(a: R.Tensor(("k",), "int32")):
        k = T.int64()
        b = R.call_tir(Random.mix, (a, a), R.Tensor((k,), "int32"))
        return R.call_tir(Random.mix, (b, a), R.Tensor((k,), "int32"))
"""


def mix(a, b, size):
    at = np.arange(size)
    return a[at % len(a)] * 3 + b[::-1][at % len(b)]


class RandomFunction:
    """Writes a function as script and as NumPy, line by line. Each vector has a multiple of `n` elements."""

    def __init__(self, name, seed):
        self.draw, self.count, self.script, self.python = random.Random(seed), 0, [], []
        unit = self.draw.choice(["n", "n", "5"])
        self.name, self.unit = name, unit
        size = '"n * 4"' if unit == "n" else 20
        self.add(1, "@R.function(pure=False)", "")
        flags = 'c0: R.Prim("bool"), c1: R.Prim("bool")'
        self.add(1, f'def {name}(x: R.Tensor(({size},), "int32"), {flags}):', "def run(x, c0, c1, n=5):")
        if unit == "n":
            self.add(2, "n = T.int64()", "")
            if self.draw.random() < 0.3:
                self.add(2, 'R.func_attr({"tir_var_upper_bound": {"n": 9}})', "")
        live = self.block(2, {"x": 4}, 24)
        results = ", ".join(self.draw.sample(list(live), 2) + list(live)[-1:])
        self.add(2, f"return ({results})", f"return ({results})")

    def add(self, depth, script, python):
        self.script.append("    " * depth + script)
        self.python.append("    " * (depth - 1) + python)

    def block(self, depth, outer, steps):
        draw, live = self.draw, dict(outer)
        for _ in range(steps):
            self.count += 1
            new, a, b = f"v{self.count}", draw.choice(list(live)[-4:]), draw.choice(list(live))
            kind = draw.choice(["mix"] * 5 + ["view", "reshape", "tuple", "bump", "zero", "call", "if"])
            live[new] = self.step(depth, kind, new, a, b, live)
        return live

    def step(self, depth, kind, new, a, b, live):
        draw, unit = self.draw, self.unit

        def bind(script, python):
            self.add(depth, f"{new} = {script}", f"{new} = {python}")

        def vector(size):
            return f'R.Tensor(({unit} * {size},), "int32")'

        if kind == "view":
            start = draw.randrange(live[a])
            size = draw.randint(1, live[a] - start)
            bind(
                f"R.memory.view({a}, [{unit} * {size}], None, {unit} * {start * 4})", f"{a}[n * {start}:][:n * {size}]"
            )
            return size
        if kind == "reshape":
            # A reshape is a value: where a write could tell it from a copy, it is one.
            bind(f"R.reshape(R.reshape({a}, ({live[a]}, {unit})), ({unit} * {live[a]},))", f"{a}.copy()")
        elif kind == "tuple":
            self.add(depth, f"t{new} = ({b}, ({a}, {b}))", "")
            bind(f"t{new}[1][0]", a)
        elif kind == "bump":
            bind(f"R.call_tir_inplace(Random.bump, ({a},), 0, {vector(live[a])})", f"bump({a})")
        elif kind == "zero":
            bind(f"R.memory.ensure_zero_offset(Random.mixed({a}))", f"mix(mix({a}, {a}, len({a})), {a}, len({a}))")
        elif kind == "call":
            bind(f"Random.second({b}, {a})", a)
        elif kind == "if" and depth < 4:
            flag = f"c{draw.randrange(2)}"
            for header in (f"if {flag}:", "else:"):
                self.add(depth, header, header)
                inner = self.block(depth + 1, live, draw.randrange(4))
                result = draw.choice([name for name, size in inner.items() if size == live[a]][-2:])
                self.add(depth + 1, f"{new} = {result}", f"{new} = {result}")
        else:
            size = draw.choice([1, 2, 4, 4, 7, 16])
            bind(f"R.call_tir(Random.mix, ({a}, {b}), {vector(size)})", f"mix({a}, {b}, n * {size})")
            return size
        return live[a]

    def expected(self, *args):
        def bump(a):
            a[...] = a * 5 + 1
            return a

        scope = {"mix": mix, "bump": bump}
        exec("\n".join(self.python), scope)
        return scope["run"](*args)


def without_planning(module):
    def own_storage(binding):
        if not (isinstance(binding.value, Call) and binding.value.op is memory.unplanned_tensor):
            return [binding]
        storage, type_ = Var("storage"), binding.value.type
        placed = memory.alloc_tensor(storage, 0, type_.shape, type_.dtype)
        return [Binding(storage, memory.alloc_storage([type_.nbytes])), replace(binding, value=placed)]

    return map_bindings(module, own_storage)


def poisoned(module):
    """Overwrites each tensor as it is placed, and each storage as it is freed."""

    def rule(binding):
        op = getattr(binding.value, "op", None)
        if op not in (memory.alloc_tensor, memory.kill_storage):
            return [binding]
        victim = binding.var if op is memory.alloc_tensor else binding.value.args[0]
        size = sizes[victim] // 4 if victim in sizes else arith.product(victim.type.shape)
        viewed = calls.call_packed("vm.builtin.view", victim, R.shape([size]), R.dtype("int32"), None)
        flat = Var("flat")
        steps = [Binding(flat, viewed), Binding(Var("_"), calls.run_kernel(Global("poison"), flat))]
        return [binding, *steps] if op is memory.alloc_tensor else [*steps, binding]

    bindings = (binding for f in module.graph_functions.values() for binding in all_bindings(f.body))
    sizes = {b.var: b.value.args[0].shape[0] for b in bindings if getattr(b.value, "op", None) is memory.alloc_storage}
    return map_bindings(module, rule)


@pytest.mark.parametrize("seed", quick(range(4), 0))
def test_random_programs_give_the_same_bytes_with_and_without_planning(seed):
    functions = [RandomFunction(f"f{index}", seed * 100 + index) for index in range(12)]
    module = parse("\n".join([KERNELS, *(line for function in functions for line in function.script)]))
    explicit = Sequential([legalize_ops, dataflow_lower_passes()])(module)
    planned = [supple.compile(explicit, pipeline=[finalize_passes(), poisoned], exec_mode=mode) for mode in MODES]
    plain = supple.compile(explicit, pipeline=[without_planning, lower_runtime_builtins], exec_mode="bytecode")
    for function in functions:
        for flags, n in (((False, False), 1), ((False, True), 9), ((True, False), 3), ((True, True), 4)):
            n = n if function.unit == "n" else 5
            x = np.random.default_rng(n).integers(-99, 99, n * 4, "int32")
            expected = [y.tobytes() for y in function.expected(x.copy(), *flags, n)]
            for exe in (*planned, plain):
                assert [y.tobytes() for y in exe[function.name](x.copy(), *flags)] == expected


def test_a_reshape_moves_no_data():
    @R.function
    def main(x: R.Tensor((4, 4), "float32")):
        product = R.matmul(x, x)
        return R.sort(R.reshape(product, (16,))), R.sort(product)

    assert all(kernel.rule != "map" for kernel in supple.compile(main).explain().kernels)
