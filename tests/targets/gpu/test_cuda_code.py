"""Kernels compile to machine code for NVIDIA's GPUs, which needs no GPU."""

import re

import pytest

import supple
from supple import ops
from supple.runtime.devices.code import Code
from supple.runtime.devices.nvrtc import compile_cuda
from tests.ops.table import bools, module_of, normal
from tests.targets.gpu import rules, test_operators
from tests.targets.gpu.support import slow
from tests.targets.gpu.test_models import MODELS, symbolic

ARCHITECTURES = ("sm_80", "sm_90")


def code_of(source, architecture, *args, **options):
    executable = supple.compile(source, *args, target=f"cuda -arch={architecture}", **options)
    (code,) = (constant for constant in executable.constants if isinstance(constant, Code))
    for kernel in code.kernels.values():
        assert all(f".text.{function.name}\0".encode() in code.binary for function in kernel.functions)
    return code


@pytest.mark.parametrize(("title", "architecture"), [("tiled", "sm_80"), ("lines", "sm_90")])
def test_rules_compile(title, architecture):
    code_of(rules.TABLES[title].module, architecture)


@slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("title", tables := test_operators.TABLES | rules.TABLES | rules.FURTHER_TABLES)
def test_table_compiles(title, architecture):
    source = code_of(tables[title].module, architecture).source
    if architecture == ARCHITECTURES[0]:
        compile_cuda(source, architecture, misaligned=True)


@slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("name", MODELS)
def test_model_compiles(name, architecture):
    model, example, sizes = symbolic(name)
    code_of(model, architecture, (), example, dynamic_shapes=sizes)


def half_precision(dtype):
    def attention(features, *mask, causal=False):
        inputs = (normal(2, 12, "n", features, dtype=dtype),) * 3
        return module_of(lambda *x: ops.nn.scaled_dot_product_attention(*x, causal=causal), (*inputs, *mask))

    def linear(rows):
        inputs = normal(rows, 768, dtype=dtype), normal(3072, 768, dtype=dtype), normal(3072, dtype=dtype)
        return module_of(lambda *x: ops.nn.gelu(ops.linear(*x)), inputs)

    return {
        "linear": linear("n"),
        "large_linear": linear(4096),
        "matmul": module_of(ops.matmul, (normal("n", "m", dtype=dtype), normal("m", 1000, dtype=dtype))),
        "attention_64": attention(64, bools(2, 1, 1, "n")),
        "attention_128": attention(128, causal=True),
    }


@pytest.mark.parametrize(
    ("dtype", "architecture"),
    [
        ("float16", "sm_80"),
        ("bfloat16", "sm_90"),
        pytest.param("float16", "sm_90", marks=slow),
        pytest.param("bfloat16", "sm_80", marks=slow),
    ],
)
def test_half_precision_uses_tensor_cores_and_spills_nothing(dtype, architecture):
    module = supple.Module({name: one["main"] for name, one in half_precision(dtype).items()})
    compiled = compile_cuda(code_of(module, architecture).source, architecture)
    functions, kind = compiled.ptx.split(".entry")[1:], dtype.replace("loat", "")
    tiled = [text for text in functions if f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32" in text]
    assert len(tiled) == len(module.functions)  # the others serve a few rows
    assert all("cp.async.cg" in text and "ldmatrix" in text for text in tiled)
    usage = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", compiled.log)
    assert usage == [("0", "0", "0")] * len(functions)


@pytest.mark.parametrize(("dtype", "shapes"), [("float16", {"m16n8k8"}), ("bfloat16", set())])
def test_older_gpus_use_only_the_products_that_they_have(dtype, shapes):
    ptx = compile_cuda(code_of(half_precision(dtype)["large_linear"], "sm_75").source, "sm_75").ptx
    assert set(re.findall(r"mma\.sync\.aligned\.(\w+)", ptx)) == shapes and "cp.async" not in ptx
