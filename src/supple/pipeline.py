"""The pipeline, from operators to a program with planned memory, and the passes that can be called by name.

All targets share it, because any module may place tensors on the CPU and on GPUs. A pass that depends on the device
asks the back end of each call.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from supple.backend import Rule
from supple.errors import SuppleValueError
from supple.passes.alias_reshapes import alias_reshapes
from supple.passes.allocate_outputs import allocate_outputs
from supple.passes.base import Pass, Sequential, for_target, pass_name
from supple.passes.copy_written_constants import copy_written_constants
from supple.passes.expand_composites import expand_composites
from supple.passes.fold_constants import fold_constants
from supple.passes.free_storage import free_storage
from supple.passes.fuse_ops import fuse_ops
from supple.passes.integer_products import integer_products
from supple.passes.join_writes import join_writes
from supple.passes.legalize_ops import legalize_ops
from supple.passes.lower_runtime_builtins import lower_runtime_builtins
from supple.passes.plan_memory import plan_memory
from supple.passes.realize_vdevice import realize_vdevice
from supple.passes.recognize_layers import recognize_layers
from supple.passes.remove_purity import remove_purity
from supple.passes.rewrite import Pattern, rewrite_calls, rewriting
from supple.passes.update_in_place import update_in_place
from supple.passes.write_caches import write_caches
from supple.target import Target, TargetLike
from supple.targets import backend_for
from supple.targets.dispatch import dispatch_sampling, dispatch_sort_scan
from supple.targets.schedule import schedule_kernels

__all__ = [
    "Sequential",
    "dataflow_lower_passes",
    "dispatch_sampling",
    "dispatch_sort_scan",
    "finalize_passes",
    "fold_constants",
    "fuse_ops",
    "get_default_pipeline",
    "legalize_ops",
    "legalize_passes",
    "library_dispatch_passes",
    "lower_runtime_builtins",
    "plan_memory",
    "realize_vdevice",
    "rewrite_calls",
]


def _stages(
    target: TargetLike, patterns: Sequence[Pattern] = (), rules: Sequence[Rule[Any]] = ()
) -> dict[str, list[Pass]]:
    target = Target(target)
    return {
        "library dispatch": [
            expand_composites,
            for_target(dispatch_sampling, target),
            for_target(dispatch_sort_scan, target),
            *backend_for(target).library_passes(target),
        ],
        "legalize": [
            recognize_layers,
            integer_products(backend_for(target).dots(target)),
            join_writes,
            *(rewriting(pattern) for pattern in patterns),
            realize_vdevice,
            legalize_ops,
            fold_constants,
            fuse_ops,
            fold_constants,  # fusion takes operators apart, and some of the parts depend on constants alone
            update_in_place,
            for_target(schedule_kernels, target, rules),
            for_target(write_caches, target),
        ],
        "dataflow lower": [alias_reshapes, copy_written_constants, remove_purity, allocate_outputs],
        "finalize": [plan_memory, free_storage, lower_runtime_builtins],
    }


def get_default_pipeline(
    target: TargetLike = "llvm",
    *,
    patterns: Sequence[Pattern] = (),
    rules: Sequence[Rule[Any]] = (),
    before: Mapping[str, Pass] | None = None,
) -> Sequential:
    """The four stages in order, as one pass.

    `patterns` are rules for `rewrite_calls`, which run after the built-in recognisers. `rules` schedule stages, and
    are tried before the back end's own. `before` has passes to put before the first use of a public pass, by its name.
    """
    stages, pending = _stages(target, patterns, rules), dict(before or {})
    known = dict.fromkeys(name for passes in stages.values() for name in map(pass_name, passes) if name in __all__)
    if unknown := [name for name in pending if name not in known]:
        raise SuppleValueError(f"no public pass is called {unknown[0]!r}; the passes are {', '.join(known)}")

    def with_extras(passes: list[Pass]) -> list[list[Pass]]:
        return [[pending.pop(pass_name(step)), step] if pass_name(step) in pending else [step] for step in passes]

    return Sequential([Sequential(with_extras(passes), name) for name, passes in stages.items()], "default")


def library_dispatch_passes(target: TargetLike = "llvm") -> list[Pass]:
    """Picks implementations of sampling, sort and scan, and on CUDA of large products."""
    return _stages(target)["library dispatch"]


def legalize_passes(target: TargetLike = "llvm") -> list[Pass]:
    """Places tensors on devices, turns operators into kernels, folds constants, fuses and schedules."""
    return _stages(target)["legalize"]


def dataflow_lower_passes(target: TargetLike = "llvm") -> list[Pass]:
    """Makes reshapes aliases, drops dataflow blocks and purity, and makes the allocation of outputs explicit."""
    return _stages(target)["dataflow lower"]


def finalize_passes(target: TargetLike = "llvm") -> list[Pass]:
    """Plans memory, frees it after its last use, and lowers the built-ins."""
    return _stages(target)["finalize"]
