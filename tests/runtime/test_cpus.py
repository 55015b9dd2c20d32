import os

import pytest

from supple.errors import SuppleError
from supple.runtime.cpus import default_thread_count, usable_cpus, usable_memory
from supple.runtime.threads import set_num_threads

V1 = "sys/fs/cgroup/cpu,cpuacct/"
SIBLINGS = {f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings": str(cpu % 4) for cpu in range(8)}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("", {}, 8),
        ("", SIBLINGS, 4),
        ("0::/", {"sys/fs/cgroup/cpu.max": "max 100000\n"}, 8),
        ("0::/", {"sys/fs/cgroup/cpu.max": "50000 100000\n"}, 1),
        ("0::/", {"sys/fs/cgroup/cpu.max": "1600000 100000\n"}, 8),
        ("0::/a/b", {"sys/fs/cgroup/a/b/cpu.max": "500000 100000", "sys/fs/cgroup/a/cpu.max": "350000 100000"}, 3),
        (
            "3:cpuset:/\n2:cpu,cpuacct:/docker/1",
            {V1 + "cpu.cfs_quota_us": "200000", V1 + "cpu.cfs_period_us": "100000"},
            2,
        ),
        ("2:cpu,cpuacct:/", {V1 + "cpu.cfs_quota_us": "-1", V1 + "cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_usable_cpus(tmp_path, monkeypatch, membership, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    for name, text in {"proc/self/cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cpus(tmp_path) == expected


def test_usable_memory_is_the_lowest_limit(tmp_path):
    assert usable_memory(tmp_path) > 1 << 20
    files = {"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/b/memory.max": "max", "sys/fs/cgroup/a/memory.max": "4096"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_memory(tmp_path) == 4096


def test_the_environment_sets_the_count(monkeypatch):
    monkeypatch.setenv("SUPPLE_NUM_THREADS", " 5 ")
    assert default_thread_count() == 5
    for text in ("0", "-1", "many"):
        monkeypatch.setenv("SUPPLE_NUM_THREADS", text)
        with pytest.raises(SuppleError, match="SUPPLE_NUM_THREADS must be a positive integer"):
            default_thread_count()


@pytest.mark.parametrize(("text", "count"), [("1", 1), (" 77,2", 77), ("0", None), ("many", None), ("", None)])
def test_openmps_variable_is_the_next_choice(monkeypatch, text, count):
    monkeypatch.delenv("SUPPLE_NUM_THREADS", raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", text)
    assert default_thread_count() == (count or usable_cpus())
    monkeypatch.setenv("SUPPLE_NUM_THREADS", "5")
    assert default_thread_count() == 5


@pytest.mark.parametrize("count", [0, -1, 10**6, 1.5, "2"])
def test_set_num_threads_refuses(count):
    with pytest.raises(SuppleError, match="set_num_threads: expected"):
        set_num_threads(count)
