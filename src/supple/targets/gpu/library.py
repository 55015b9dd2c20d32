"""The pass that offers large, plain matrix products to cuBLAS.

Each becomes a kernel that is scheduled at once, so that nothing is fused into it, and whose attribute "cublas" has the
fields of a `Product`. The run time calls cuBLAS where it finds that, and the kernel where it does not.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import astuple, replace

from supple import arith
from supple.ir.expr import Binding, Call, Expr
from supple.ir.module import Module
from supple.ir.types import TensorType
from supple.ir.walk import map_bindings
from supple.nodes import Names
from supple.ops.calls import call_kernel
from supple.ops.linear_algebra import linear, matmul
from supple.passes.legalize_ops import define_kernel
from supple.passes.naming_sizes import tensor_operands
from supple.runtime.devices.code import Product
from supple.runtime.devices.cublas import DTYPES
from supple.target import Target
from supple.targets import target_of
from supple.targets.dispatch import placed_for
from supple.targets.schedule import schedule_kernel

_LEAST_PRODUCTS = 1 << 33  # from which a product takes far longer than an epilogue does on its own


def dispatch_cublas(module: Module, target: Target) -> Module:
    names, kernels = Names(module.functions), dict(module.kernels)
    known: dict[tuple[object, ...], str] = {}

    def rule(binding: Binding) -> Iterator[Binding]:
        call = binding.value
        if isinstance(call, Call) and call.type == binding.var.type and (product := _large_product(call)):
            operands = tuple(tensor_operands(call))
            if (placed := target_of(operands, target)).kind == "cuda":
                key = call.op, *(operand.type for operand in operands)
                if key not in known:
                    kernel = schedule_kernel(define_kernel(call).kernel, placed).noting(methods=["cuBLAS"])
                    known[key] = names.fresh(call.op.name)
                    kernels[known[key]] = kernel.with_attr("cublas", astuple(product))
                binding = replace(binding, value=call_kernel(known[key], kernels[known[key]], operands, call.type))
        yield binding

    module = map_bindings(placed_for(module, lambda call: _large_product(call) is not None) or module, rule)
    return module.with_functions(kernels)


def _large_product(call: Call) -> Product | None:
    operands: list[Expr] = tensor_operands(call) if call.op in (matmul, linear) else []
    match [operand.type for operand in operands], call.type:
        case [TensorType((*leading, int(depth)), dtype), TensorType((int(), int()), other)], TensorType(
            (*_, int(columns)), result
        ) if dtype == other == result and dtype in DTYPES:
            rows = arith.product(leading)
            if (
                isinstance(rows, int)
                and rows * columns * depth >= _LEAST_PRODUCTS
                and max(rows, columns, depth) < 2**31
            ):
                product = Product(rows, columns, depth, call.op is linear, dtype)
                return None if define_kernel(call).requirements else product
    return None
