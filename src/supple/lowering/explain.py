"""Collects what the passes recorded on the kernels of a finalized module."""

from __future__ import annotations

from collections import Counter

from supple.errors import Location
from supple.ir.expr import Call, Global, Invoke
from supple.ir.module import Module
from supple.ir.walk import all_bindings
from supple.ops import calls
from supple.runtime.explanation import Explanation, KernelExplanation


def explain(module: Module) -> Explanation:
    kernels = module.kernels
    sites: list[tuple[str, Location | None]] = [(name, None) for name, kernel in kernels.items() if not kernel.private]
    for binding in (x for function in module.graph_functions.values() for x in all_bindings(function.body)):
        match binding.value:
            case Call(calls.run_kernel, (Global(name), _)) | Invoke(Global(name)) if name in kernels:
                sites.append((name, binding.location))
    locations = dict(reversed(sites))

    def describe(name: str, count: int) -> KernelExplanation:
        attrs = kernels[kernels[name].attrs.get("when_disjoint", name)].attrs
        noted = (tuple(map(str, attrs.get(key, ()))) for key in ("operators", "rules", "methods", "missed"))
        return KernelExplanation(name, count, str(locations[name] or ""), *noted)

    return Explanation(tuple(describe(*item) for item in Counter(name for name, _ in sites).items()))
