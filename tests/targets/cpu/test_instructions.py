"""The hot loop of each product has the instructions that its CPU is best with, and keeps its sums in registers."""

import re

import ml_dtypes
import numpy as np
import pytest

import supple
from supple.formats import format_named
from supple.ir.expr import Constant
from supple.kernel.vector_math.dots import DOTS
from supple.lowering.functions import lower_module
from supple.native import jit
from supple.passes.quantize import quantize_weights
from supple.script import R
from supple.targets.cpu.codegen import emit_kernels
from supple.targets.cpu.instructions import INSTRUCTIONS, select_instruction
from supple.targets.cpu.machine import CPU
from tests.targets.cpu.support import TARGETS, module_of, random

X86, ARM = "llvm -num-cores=2 -mtriple=x86_64-linux-gnu -mcpu=", "llvm -num-cores=2 -mtriple=aarch64-linux-gnu -mcpu="
BFLOAT16 = ml_dtypes.bfloat16


def machine(target, *features):
    """The CPU with these features, whatever this machine has."""
    target = supple.Target(target + (f" -mattr={','.join(f'+{x}' for x in features)}" if features else ""))
    return target, CPU.from_target(target)


def assembly(module, target, cpu):
    (kernels,) = lower_module(supple.pipeline.get_default_pipeline(target)(module), target).kernels.values()
    return jit.assembly(emit_kernels(kernels, cpu), cpu.triple, cpu.name, cpu.features)


def hottest_loop(text, instruction):
    loops = re.findall(r"^(\.LBB\w+):((?:(?!^\.LBB).)*?)\s(?:j\w+|b\.\w+|cbnz\s\w+,)\s+\1$", text, re.M | re.S)
    return max((body for _, body in loops), key=lambda body: len(re.findall(instruction, body)))


def assert_no_spills(loop, text):
    prologue = text[: text.index(loop)].rpartition("@function")[2]
    stack = r"\(%r[sb]p\)" if re.search(r"movq\s+%rsp, %rbp", prologue) else r"\(%rsp\)"  # else rbp is any pointer
    assert not re.search(rf"mm\d+.*{stack}|{stack}.*mm\d+|q\d+, \[sp", loop)


def product(left, right, sums, rows=48):
    weights = Constant((20 * random(256, 192)).astype(right))
    return module_of(lambda x: R.matmul(x, weights, sums), np.zeros((rows, 256), left))


@pytest.mark.parametrize(
    "target, multiply_add, masked_store",
    [
        (X86 + "icelake-server", r"vfmadd\w+\s.*%zmm", r"\{%k\d\}"),
        (X86 + "haswell", r"vfmadd\w+\s.*%ymm", r"vmaskmovps"),
        (X86 + "x86-64", r"mulps\s.*%xmm", r"movss"),
        (ARM + "generic", r"fmla\sv\d+\.4s", r"str\ss\d+|st1\s"),
    ],
)
def test_each_cpu_gets_its_own_vectors_and_a_tile_that_stays_in_registers(target, multiply_add, masked_store):
    text = assembly(module_of(lambda a, b: a @ b, (50, 64), (64, 99)), *machine(target))
    assert re.search(masked_store, text)
    loop = hottest_loop(text, multiply_add)
    assert len(re.findall(multiply_add, loop)) >= 16
    assert_no_spills(loop, text)
    assert not re.search(r"call\w*\s+(?!mem|supple_kernel|\*)\w|bl\s+(?!mem|supple_kernel)\w", text)


SELECTED = [
    (X86 + "icelake-server", ["avx512vnni"], "uint8 int8 int32", r"vpdpbusd\s.*%zmm"),
    (X86 + "icelake-server", ["avx512vnni"], "int8 uint8 int32", r"vpdpbusd\s.*%zmm"),
    (X86 + "icelake-server -vector-width=256", ["avx512vnni"], "uint8 int8 int32", r"vpdpbusd\s.*%ymm"),
    (X86 + "alderlake", ["avxvnni"], "uint8 int8 int32", r"vpdpbusd\s.*%ymm"),
    (X86 + "icelake-server", ["avx512vnni"], "int8 int8 int32", r"vpdpwssd\s.*%zmm"),
    (X86 + "alderlake", ["avxvnni"], "int8 int8 int32", r"vpdpwssd\s.*%ymm"),
    (X86 + "skylake-avx512", [], "uint8 int8 int32", r"vpmaddwd\s.*%zmm"),
    (X86 + "haswell", [], "uint8 int8 int32", r"vpmaddwd\s.*%ymm"),
    (X86 + "x86-64", [], "uint8 int8 int32", r"pmaddwd\s.*%xmm"),
    (X86 + "znver4", ["avx512bf16"], "bfloat16 bfloat16 float32", r"vdpbf16ps\s.*%zmm"),
    (X86 + "znver4 -vector-width=256", ["avx512bf16"], "bfloat16 bfloat16 float32", r"vdpbf16ps\s.*%ymm"),
    (ARM + "neoverse-n1", ["dotprod"], "int8 int8 int32", r"\bsdot\s"),
    (ARM + "neoverse-v1", ["i8mm"], "uint8 int8 int32", r"(us|su)dot\s"),
    (ARM + "neoverse-v1", ["bf16"], "bfloat16 bfloat16 float32", r"bfdot\s"),
]


@pytest.mark.parametrize("target, features, dtypes, instruction", SELECTED)
def test_each_dot_instruction_is_selected(target, features, dtypes, instruction):
    left, right, sums = (BFLOAT16 if name == "bfloat16" else name for name in dtypes.split())
    text = assembly(product(left, right, sums), *machine(target, *features))
    loop = hottest_loop(text, instruction)
    assert len(re.findall(instruction, loop)) >= 10
    assert not re.search(r"pinsr|pshufb|punpck|\bins\s|\bzip\d", loop), "words are put together from single numbers"
    assert_no_spills(loop, text)


@pytest.mark.parametrize("target, features, dtypes, instruction", SELECTED)
def test_the_loops_for_each_cpu_give_the_right_sums_here(target, features, dtypes, instruction):
    """A dot operation that this machine lacks is spelled out."""
    left, right, sums = (BFLOAT16 if name == "bfloat16" else name for name in dtypes.split())
    x, w = (
        np.random.default_rng(0).integers(-128, 128, shape).astype(t)
        for shape, t in (((11, 72), left), ((72, 37), right))
    )

    def body(x):
        return [R.matmul(rows, Constant(w), sums) for rows in (x, R.narrow(x, 0, 0, 1))]

    scheduled = supple.pipeline.get_default_pipeline(machine(target, *features)[0])(module_of(body, x))
    assert "T.dot_" in scheduled.script()
    for result in supple.compile(scheduled, pipeline=[])(x):
        np.testing.assert_array_equal(result, (x.astype(np.float64) @ w.astype(np.float64))[: len(result)])


@pytest.mark.parametrize("target, registers", [(X86 + "haswell", "ymm"), (X86 + "skylake-avx512", "zmm")])
def test_rounded_weights_are_summed_in_halves_where_there_is_no_vnni(target, registers):
    module = quantize_weights(module_of(lambda x: x @ Constant(random(256, 192)), (50, 256)), format_named("w8a8"))
    text = assembly(module, *machine(target))
    loop = hottest_loop(text, "vpmaddubsw")
    assert len(re.findall(rf"vpmaddubsw.*%{registers}", loop)) == 4 * loop.count("vpmaddwd") >= 32


def test_every_row_of_the_table_is_tested():
    cpus = [machine(target, *features)[1] for target, features, _, _ in SELECTED]
    assert {select_instruction(cpu, name, cpu.lanes) for cpu in cpus for name in DOTS} >= set(INSTRUCTIONS)


def test_a_tile_fetches_the_next_panel_and_what_its_epilogue_touches():
    text = assembly(product("float32", "float32", "float32"), *machine(X86 + "znver3"))
    assert "prefetcht1" in hottest_loop(text, "vfmadd") and "prefetchw" in text


@pytest.mark.parametrize("name, decoding", [("int8", r"vpmovsxbd"), ("int4", r"vpsrad")])
def test_one_row_decodes_its_weights_in_registers_and_scales_once_for_a_group(name, decoding):
    module = quantize_weights(module_of(lambda x: x @ Constant(random(256, 960)), (1, 256)), format_named(name))
    text = assembly(module, *machine(X86 + "haswell"))
    loop = hottest_loop(text, decoding)
    assert len(re.findall("vfmadd", loop)) == len(re.findall("vcvtdq2ps", loop)) >= 6 or "vcvtph2ps" in loop
    assert "vmulps" not in loop and "vpsllv" not in loop


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("left, right", [("uint8", "int8"), ("int8", "uint8"), ("int8", "int8"), ("int16", "uint8")])
def test_integer_sums_are_exact_at_the_extremes(left, right, target):
    generator = np.random.default_rng(0)
    x, w = (
        generator.choice([np.iinfo(t).min, np.iinfo(t).max, 1], size).astype(t)
        for t, size in ((left, (37, 1064)), (right, (1064, 45)))
    )

    def body(x, live, turned):
        few = R.matmul(R.narrow(x, 0, 0, 2), Constant(w), "int32")
        return *(R.matmul(x, weights, "int32") for weights in (Constant(w), live, R.permute_dims(turned))), few

    expected = x.astype(np.int32) @ w.astype(np.int32)
    for result in supple.compile(module_of(body, x, w, w.T), target=target)(x, w, w.T.copy()):
        np.testing.assert_array_equal(result, expected[: len(result)])


@pytest.mark.parametrize("name", DOTS)
@pytest.mark.parametrize("target", ["llvm", "llvm -vector-width=128"])
def test_a_dot_operation_means_the_same_with_and_without_its_instruction(name, target):
    dot = DOTS[name]
    dtypes = [BFLOAT16 if dtype == "bfloat16" else dtype for dtype in (dot.left, dot.right)]
    a, b = (np.random.default_rng(at).integers(-128, 128, (67, dot.depth)).astype(t) for at, t in enumerate(dtypes))

    def rule(a, b):
        word = getattr(supple.script.T, f"word{dot.depth}")
        return supple.te.compute((67,), lambda i: getattr(supple.script.T, name)(
            *(supple.script.T.reinterpret(dot.sums, word(*(x[i, at] for at in range(dot.depth)))) for x in (a, b)), 7
        ))  # fmt: skip

    builder, params = (
        supple.BlockBuilder(),
        [supple.Var(f"x{at}", R.Tensor(x.shape, x.dtype.name)) for at, x in enumerate((a, b))],
    )
    with builder.function("main", params):
        builder.emit_func_output(builder.emit_te(rule, *params))
    result = supple.compile(builder.get(), target=target)(a, b)
    if name == "dot_halves":
        halves = (a.astype(np.int32) * b).reshape(67, 2, 2).sum(-1).clip(-32768, 32767) + np.array([7, 0])
        np.testing.assert_array_equal(result.view(np.int16).reshape(67, 2), halves.astype(np.int16))
        return
    np.testing.assert_array_equal(result, (a.astype(np.float64) * b.astype(np.float64)).sum(-1) + 7)


def test_a_row_of_a_long_concatenation_does_not_advance_a_pointer_for_each_piece():
    text = assembly(module_of(lambda *parts: R.concat(parts) + 1.0, *[(40, 128)] * 40), *machine(X86 + "haswell"))
    assert "vaddps" in text and len(re.findall(r"addq\s+\$512,", text)) < 8
