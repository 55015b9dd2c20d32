import re

import pytest

from supple import SuppleError, Target, ops
from supple.kernel.tensor import Tensor, build_kernel
from supple.native import jit
from supple.targets.cpu.codegen import emit_kernels
from supple.targets.cpu.machine import CPU
from supple.targets.schedule import schedule_kernel


def assembly(target):
    a, b = Tensor((50, 64), "float32"), Tensor((64, 99), "float32")
    cpu = CPU.from_target(Target(target))
    kernel = schedule_kernel(build_kernel([a, b], [ops.matmul(a, b)])[0], Target(target))
    return jit.assembly(emit_kernels({"product": kernel}, cpu), cpu.triple, cpu.name, cpu.features)


@pytest.mark.parametrize(
    "target, multiply_add, masked_store",
    [
        ("llvm -mtriple=x86_64-linux-gnu -mcpu=icelake-server", r"vfmadd\w+\s.*%zmm", r"\{%k\d\}"),
        ("llvm -mtriple=x86_64-linux-gnu -mcpu=haswell", r"vfmadd\w+\s.*%ymm", r"vmaskmovps"),
        ("llvm -mtriple=x86_64-linux-gnu -mcpu=x86-64", r"mulps\s.*%xmm", r"movss"),
        ("llvm -mtriple=aarch64-linux-gnu", r"fmla\sv\d+\.4s", r"str\ss\d+|st1\s"),
    ],
)
def test_each_cpu_gets_its_own_vectors_and_a_tile_that_stays_in_registers(target, multiply_add, masked_store):
    text = assembly(target)
    assert re.search(masked_store, text)
    loops = re.findall(r"^(\.LBB\w+):((?:(?!^\.LBB).)*?)\s(?:j\w+|b\.\w+|cbnz\s\w+,)\s+\1$", text, re.M | re.S)
    hottest = max((body for _, body in loops), key=lambda body: len(re.findall(multiply_add, body)))
    assert len(re.findall(multiply_add, hottest)) >= 16
    stack = r"\(%r[sb]p\)" if re.search(r"movq\s+%rsp, %rbp", text) else r"\(%rsp\)"  # else rbp is any pointer
    assert not re.search(rf"mm\d+.*{stack}|{stack}.*mm\d+|q\d+, \[sp", hottest)
    assert not re.search(r"call\w*\s+(?!mem|product|\*)\w|bl\s+(?!mem|product)\w", text)


@pytest.mark.parametrize(
    "target, message",
    [
        ("llvm -mcpu=pentium9", "unknown .* CPU 'pentium9'; the known ones are"),
        ("llvm -mtriple=riscv64-linux-gnu", "the architectures are x86_64, aarch64"),
        ("llvm -mattr=avx2", "-mattr takes features"),
        ("llvm -num-cores=0", "positive integer"),
        ("llvm -vector-width=64", "128, 256 or 512"),
        ("llvm -speed=11", "no option 'speed'"),
        ("llvm mcpu", "-name=value"),
    ],
)
def test_a_bad_target_is_refused(target, message):
    with pytest.raises(SuppleError, match=message):
        CPU.from_target(Target(target))
