"""Code for the platforms that this machine is not. Names and constants are those of each system's own headers."""

import ctypes
import platform
import re
import subprocess
import sys

import llvmlite.binding as llvm
import pytest

import supple
from supple.ir.expr import Constant
from supple.lowering.functions import lower_module
from supple.native import jit
from supple.native.builder import F32, Module
from supple.native.library import runtime_module
from supple.native.systems import darwin, platform_of
from supple.targets.cpu.codegen import emit_kernels
from supple.targets.cpu.machine import CPU
from tests.targets.cpu.support import module_of, random

APPLE, ARM, WINDOWS = "arm64-apple-darwin23.1.0", "aarch64-linux-gnu", "x86_64-pc-windows-msvc"
C = {"calloc", "free", "malloc", "memcpy", "memset"}
CALLS = {
    APPLE: """clock_gettime mmap munmap pthread_cond_init pthread_cond_signal pthread_cond_timedwait_relative_np
        pthread_create pthread_get_stackaddr_np pthread_get_stacksize_np pthread_mutex_init pthread_mutex_lock
        pthread_mutex_unlock pthread_self pthread_set_qos_class_self_np sched_yield""",
    WINDOWS: """AcquireSRWLockExclusive CloseHandle CreateThread GetCurrentThreadId GetCurrentThreadStackLimits
        InitializeConditionVariable InitializeSRWLock QueryPerformanceCounter QueryPerformanceFrequency
        ReleaseSRWLockExclusive SleepConditionVariableSRW SwitchToThread VirtualAlloc VirtualFree
        WakeConditionVariable""",
}
on_x86_linux = pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="it runs x86 code")


def test_spellings_of_one_platform():
    assert {platform_of(x) for x in (APPLE, "aarch64-apple-macosx14.0", "arm64-darwin")} == {"aarch64-darwin"}
    assert {platform_of(x) for x in (WINDOWS, "AMD64-win32")} == {"x86_64-windows"}


@pytest.mark.parametrize(("triple", "magic"), [(APPLE, b"\xcf\xfa\xed\xfe"), (WINDOWS, b"\x7fELF")])
def test_the_run_time_calls_only_what_its_system_has(triple, magic):
    module = runtime_module(triple)
    declared = {x.name for x in llvm.parse_assembly(str(module)).functions if x.is_declaration}
    assert {name for name in declared if not name.startswith(("Py", "llvm."))} - C == set(CALLS[triple].split())
    assert jit.compile_object(module, triple).startswith(magic)


def test_the_pool_orders_memory_on_aarch64():
    functions = re.split(r"^(\w+):", jit.assembly(runtime_module(ARM), ARM), flags=re.MULTILINE)
    code = dict(zip(functions[1::2], functions[2::2], strict=True))
    assert code["supple_share_loop"].count("dmb\tish") >= 2 and "ldar" in code["supple_share_loop"]
    assert all(word in code["supple_take_tasks"] for word in ("ldaxr", "stlxr"))
    assert any("isb" in text for text in code.values())  # the pause of a spinning thread


def kernels_for(target):
    module = module_of(lambda x: x @ Constant(random(256, 384)), (240, 256))
    target = supple.Target(target)
    lowered = lower_module(supple.pipeline.get_default_pipeline(target)(module), target)
    return emit_kernels(lowered.kernels[target], cpu := CPU.from_target(target)), cpu


@pytest.mark.parametrize("triple", [ARM, APPLE])
def test_a_neon_tile_fills_the_registers_and_spills_none(triple):
    module, cpu = kernels_for(f"llvm -mtriple={triple}")
    blocks = re.split(r"^\.?LBB\w+:", jit.assembly(module, cpu.triple, cpu.name, cpu.features), flags=re.MULTILINE)
    loop = re.split(r"\tb\.|\tcbn?z", max(blocks, key=lambda block: block.count("fmla")))[0]
    multiplications = loop.count("fmla")
    assert multiplications >= 48 and not re.search(r"\tst|\[sp", loop)
    assert len(re.findall(r"\tld", loop)) <= multiplications / 2


@on_x86_linux
def test_mach_o_objects_link_and_run():
    f = Module().function("halved", F32, [F32])
    f.ret(f.binary("fmul", f.parameters[0], 0.5))
    library = jit.load([jit.compile_object(f.module, "x86_64-apple-darwin")])
    assert ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)(library["_halved"])(3) == 1.5


@on_x86_linux
def test_the_run_time_of_macos_works_over_a_stand_in_for_its_calls():
    done = subprocess.run([sys.executable, "-m", "tests.native.macos_stand_in"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_only_performance_cores_count_on_macos(monkeypatch):
    m1 = {"physicalcpu": 4, "l1dcachesize": 128 << 10, "l2cachesize": 12 << 20, "cpusperl2": 4}
    answers = {f"hw.perflevel0.{name}": x for name, x in m1.items()} | {"hw.optional.arm.FEAT_DotProd": 1}
    answers |= {"hw.nperflevels": 2, "hw.perflevel1.physicalcpu": 4}
    values = {name: x.to_bytes(4, "little") for name, x in answers.items()} | {"hw.perflevel1.name": b"Efficiency"}
    monkeypatch.setattr(darwin, "sysctl", lambda name: values.get(name, b""))
    system = darwin.Darwin()
    assert (system.cores(set(range(8)), None), system.cache_bytes()) == (4, {1: 128 << 10, 2: 3 << 20})
    assert [name for name, has in system.arm_features().items() if has] == ["dotprod"]
