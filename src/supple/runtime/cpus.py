"""How many threads and how much memory this process should use, by its environment, affinity and cgroups."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from supple.errors import SuppleValueError
from supple.native.systems import host_system

_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")


def default_thread_count() -> int:
    return chosen_thread_count() or _openmp_thread_count() or usable_cpus()


def chosen_thread_count() -> int | None:
    if not (text := os.environ.get("SUPPLE_NUM_THREADS", "").strip()):
        return None
    if not (count := _count(text)):
        raise SuppleValueError(f"SUPPLE_NUM_THREADS must be a positive integer, got {text!r}")
    return count


def _openmp_thread_count() -> int | None:
    """The variable has a count for each level of nesting. As in OpenMP, a wrong value is ignored."""
    return _count(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip())


def _count(text: str) -> int | None:
    return int(text) if text.isdecimal() and len(text) <= 9 else None


def usable_cpus(root: Path = Path("/")) -> int:
    """The cores that this process may run on, or its quota if that is less. `root` holds /proc and /sys."""
    # Rounding down, since a team that is throttled in mid-region waits out the whole period.
    return max(1, min([host_system().cores(process_cpus(), root), *map(math.floor, _quotas(root))]))


def process_cpus() -> set[int]:
    """The numbers of the CPUs that this process may run on."""
    return (openmp_binds_threads() and set(_openmp_places())) or host_system().cpus()


def openmp_binds_threads() -> bool:
    """If so, an OpenMP runtime pins the main thread to one place as it loads, and new threads inherit that."""
    return any(os.environ.get(name, "").strip().lower() not in ("", "false") for name in _BINDING_VARIABLES)


def _openmp_places() -> Iterator[int]:
    """The CPUs among which the OpenMP runtimes that are loaded spread their threads."""
    for name in filter(None, (torch_extension(), "libgomp.so.1")):
        with contextlib.suppress(OSError, AttributeError):
            runtime = host_system().loaded_library(name)
            for place in range(runtime.omp_get_num_places()):
                cpus = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
                runtime.omp_get_place_proc_ids(place, cpus)
                yield from cpus


def torch_extension() -> str | None:
    """The file through which torch's native libraries are found, if torch is loaded."""
    return getattr(sys.modules.get("torch._C"), "__file__", None)


def usable_memory(root: Path = Path("/")) -> int:
    """The bytes of the machine's memory, or this process's limit if that is less."""
    limits = (limit for (limit,) in _limits(root, "memory", ("memory.limit_in_bytes",), ("memory.max",)))
    return min([host_system().memory_bytes(), *limits])


def _quotas(root: Path) -> Iterator[float]:
    """In CPUs."""
    limits = _limits(root, "cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us"), ("cpu.max",))
    return (limit[0] / limit[1] for limit in limits if len(limit) == 2 and limit[0] > 0)


def _limits(root: Path, controller: str, old: Sequence[str], new: Sequence[str]) -> Iterator[list[int]]:
    """The numbers in some files of this process's cgroup and of those above it, in the `old` or the `new` version."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        names = old if controllers else new
        group = PurePosixPath(path.lstrip("/"))
        # A container sees its own group as the root of the mount, whatever the path says.
        for ancestor in (group, *group.parents):
            directory = root / "sys/fs/cgroup" / controllers / ancestor
            with contextlib.suppress(OSError, ValueError):  # no such group, or no limit
                yield list(map(int, " ".join((directory / name).read_text() for name in names).split()))
