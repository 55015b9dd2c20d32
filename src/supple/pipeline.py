"""The pipeline, from operators to a program with planned memory, and the passes that can be called by name.

All targets share it, because any module may place tensors on the CPU and on GPUs. A pass that serves one kind of device
leaves the calls of the others as they are.
"""

from __future__ import annotations

from supple.errors import SuppleValueError
from supple.passes.alias_reshapes import alias_reshapes
from supple.passes.allocate_outputs import allocate_outputs
from supple.passes.base import Pass, Sequential, for_target
from supple.passes.copy_written_constants import copy_written_constants
from supple.passes.fold_constants import fold_constants
from supple.passes.free_storage import free_storage
from supple.passes.fuse_ops import fuse_ops
from supple.passes.legalize_ops import legalize_ops
from supple.passes.lower_runtime_builtins import lower_runtime_builtins
from supple.passes.plan_memory import plan_memory
from supple.passes.realize_vdevice import realize_vdevice
from supple.passes.recognize_attention import recognize_attention
from supple.passes.recognize_layers import recognize_layers
from supple.passes.remove_purity import remove_purity
from supple.passes.rewrite_calls import rewrite_calls
from supple.target import Target, TargetLike
from supple.targets.cpu.schedule import schedule_kernels
from supple.targets.gpu.dispatch import dispatch_sampling, dispatch_sort_scan
from supple.targets.gpu.library import dispatch_cublas
from supple.targets.gpu.machine import KINDS, is_gpu
from supple.targets.gpu.schedule import schedule_gpu_kernels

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


def _stages(target: TargetLike) -> dict[str, list[Pass]]:
    target = Target(target)
    if target.kind not in (known := ("llvm", *KINDS)):
        raise SuppleValueError(
            f"there is no pipeline for target {target.kind!r}; the known ones are {', '.join(known)}"
        )
    host = (target.host or Target()) if is_gpu(target) else target
    return {
        "library dispatch": [
            for_target(dispatch_sampling, target),
            for_target(dispatch_sort_scan, target),
            *([for_target(dispatch_cublas, target)] if target.kind == "cuda" else []),
        ],
        "legalize": [
            recognize_layers,
            recognize_attention,
            realize_vdevice,
            legalize_ops,
            fold_constants,
            fuse_ops,
            fold_constants,  # fusion takes operators apart, and some of the parts depend on constants alone
            for_target(schedule_gpu_kernels, target),
            for_target(schedule_kernels, host),
        ],
        "dataflow lower": [alias_reshapes, copy_written_constants, remove_purity, allocate_outputs],
        "finalize": [plan_memory, free_storage, lower_runtime_builtins],
    }


def get_default_pipeline(target: TargetLike = "llvm") -> Sequential:
    """The four stages in order, as one pass."""
    return Sequential([Sequential(passes, name) for name, passes in _stages(target).items()], "default")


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
