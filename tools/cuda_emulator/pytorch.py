"""Gives a CUDA build of PyTorch `cuda` tensors on the emulated device. Its kernels cannot run there.

The process starts with `environment()`, and calls `play_kernels()`.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from tools.cuda_emulator import build, driver_library


def environment(packages: Path) -> dict[str, str]:
    """`packages` holds that PyTorch, with NVIDIA's wheels."""
    (headers,) = packages.glob("nvidia/cu*/include/cuda_runtime_api.h")
    runtime = build("libemulated_cudart.so", ["runtime.cpp"], f"-I{headers.parent}", str(driver_library()))
    return {"LD_PRELOAD": f"{driver_library()}:{runtime}", "PYTHONPATH": str(packages)}


@cache
def play_kernels() -> Any:
    """Strided copies, fills and concatenations go through the CPU. Gives the library that must stay alive."""
    import torch

    def dense_copy(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        """PyTorch's own, which needs no kernel."""
        return torch.ops.aten.copy_.default.redispatch(
            torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), target, source
        )

    def bytes_of(x: torch.Tensor) -> torch.Tensor:
        return torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage())

    def on_cpu(x: torch.Tensor) -> torch.Tensor:
        whole = dense_copy(torch.empty_like(bytes_of(x), device="cpu"), bytes_of(x))
        return torch.empty(0, dtype=x.dtype).set_(whole.untyped_storage(), x.storage_offset(), x.shape, x.stride())

    def changed(x: torch.Tensor, change: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        dense_copy(bytes_of(x), bytes_of(change(on_cpu(x))))
        return x

    def copy(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
        if (
            (target.dtype, target.shape) == (source.dtype, source.shape)
            and target.is_contiguous()
            and source.is_contiguous()
        ):
            return dense_copy(target, source)
        return changed(target, lambda x: x.copy_(on_cpu(source))) if target.is_cuda else target.copy_(on_cpu(source))

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # that kernels are overridden
        library.impl("copy_", copy, "CUDA")
        library.impl("fill_.Scalar", lambda x, value: changed(x, lambda y: y.fill_(value)), "CUDA")
        library.impl("cat", lambda parts, axis=0: torch.cat(list(map(on_cpu, parts)), axis).cuda(), "CUDA")
    return library
