"""Teams, shares of loops and failures, on Supple's workers and on borrowed threads."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from supple.native.state import Setting
from supple.runtime.machine import machine
from supple.runtime.threads import set_num_threads, share_threads_with_torch
from tests.native.loops import COLUMNS, HITS, LARGE, ROOT, SCRATCH, THREAD, build_loops, run
from tests.runtime.assembler import MODES

LOOPS = 5
linux = pytest.mark.skipif(sys.platform != "linux", reason="it looks at threads as Linux shows them")


@pytest.fixture(scope="module", params=MODES)
def exe(request):
    return build_loops(request.param, LOOPS)


@pytest.fixture(params=["workers", "openmp"])
def on_threads(request):
    """Calls a function with a budget of threads. It runs on a new thread, whose first launch borrows if it may."""
    share_threads_with_torch()
    settings, torch_threads = machine().settings, torch.get_num_threads()
    before = settings[:]
    if request.param == "workers":
        settings[Setting.OPENMP_PARALLEL] = 0

    def call(threads, function, *args, **kwargs):
        set_num_threads(threads)
        with ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(threads,)) as caller:
            return caller.submit(function, *args, **kwargs).result()

    yield call
    settings[:] = before
    torch.set_num_threads(torch_threads)


def python(source, **variables):
    prelude = "import os, sys, time, supple\nfrom tests.native.loops import *\n"
    inherited = {name: value for name, value in os.environ.items() if "OMP_" not in name and "_THREADS" not in name}
    command = [sys.executable, "-c", f"{prelude}if True:{source}"]
    subprocess.run(command, check=True, timeout=120, cwd=ROOT, env=inherited | variables)


@pytest.mark.parametrize("threads", [1, 2, 3, 7])
def test_every_step_runs_once(exe, on_threads, threads):
    for steps in (0, 1, 2, 5, 64, 10_007):
        assert (on_threads(threads, run, exe, steps)[:, HITS] == LOOPS).all()


@pytest.mark.parametrize("threads", [2, 7])
def test_each_thread_starts_on_its_own_share_with_its_own_scratch(on_threads, threads):
    rows = on_threads(threads, run, build_loops(), threads, company=threads)
    assert len(set(rows[:, THREAD])) == threads
    assert rows[0, SCRATCH] % 64 == 0 and (np.diff(rows[:, SCRATCH]) == 64).all()


def test_workers_of_a_larger_team_keep_out_of_a_smaller_one(on_threads):
    exe = build_loops(count=3)

    def alternate():
        for _ in range(300):
            run(exe, 300)
            rows = run(exe, 300, work=80_000)
            assert (rows[:, HITS] == 3).all() and np.ptp(rows[:, SCRATCH]) <= 64

    on_threads(7, alternate)


def test_tiny_work_runs_on_the_caller(exe, on_threads):
    assert on_threads(4, lambda: set(run(exe, 100, work=1000)[:, THREAD]) == {threading.get_ident()})


@pytest.mark.parametrize("culprit", [0, 49])
def test_a_failure_ends_the_launch(exe, on_threads, culprit):
    rows = np.zeros((51, COLUMNS), "int64")
    with pytest.raises(IndexError, match=f"step {culprit}"):
        on_threads(3, exe, rows, 50, 0, culprit, LARGE)
    assert rows[:-1, HITS].max() <= 1
    assert (on_threads(3, run, exe, 50)[:, HITS] == LOOPS).all()


def test_concurrent_callers_share_the_budget(exe, on_threads):
    with ThreadPoolExecutor(4) as callers:
        results = on_threads(8, lambda: list(callers.map(run, [exe] * 200, [1000] * 200)))
    assert all((rows[:, HITS] == LOOPS).all() and len(set(rows[:, THREAD])) <= 8 for rows in results)


def test_a_worker_that_is_not_running_is_not_missed():
    python("""
        import ctypes, signal
        libc, exe = ctypes.CDLL(None), build_loops()
        supple.set_num_threads(8)
        caller, *workers = threads_of(exe, 8)
        libc.signal(signal.SIGUSR1, libc.pause)
        for stopped in workers:
            time.sleep(0.1)  # so that the signal finds it asleep, and holding no lock
            libc.pthread_kill(ctypes.c_void_p(stopped), signal.SIGUSR1)
            for steps in (2, 8, 1000):
                rows = run(exe, steps)
                assert (rows[:, HITS] == 1).all() and stopped not in rows[:, THREAD]
        assert set(rows[:, THREAD]) == {caller}
        assert (rows[:, ORDER] == range(1000)).all()  # which keeps the tasks' prefetches useful
    """)


@linux
@pytest.mark.parametrize("policy", ["active", "passive"])
def test_torchs_threads_are_borrowed_only_while_they_spin(policy):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("no thread can spin beside the caller")
    python(
        f"""
        import torch
        torch.set_num_threads(2)
        torch.ones(1 << 20).exp()
        before, exe = set(os.listdir("/proc/self/task")), build_loops()
        _, borrowed = threads_of(exe, 2)
        assert set(os.listdir("/proc/self/task")) <= before
        while (threads_of(exe, 2)[1] == borrowed) != {policy == "active"}:
            time.sleep(0.01)
        """,
        OMP_WAIT_POLICY=policy,
    )


@linux
def test_the_budget_follows_torch_until_it_is_set_and_a_child_can_use_threads():
    python(
        """
        import signal, torch
        from concurrent.futures import ThreadPoolExecutor
        from supple.runtime.threads import get_num_threads
        exe = build_loops()
        assert get_num_threads() == torch.get_num_threads()
        torch.set_num_threads(3)
        assert get_num_threads() == 3
        torch.set_num_threads(1)
        assert len(set(run(exe, 100_000)[:, THREAD])) == 1 == ThreadPoolExecutor().submit(get_num_threads).result()
        supple.set_num_threads(2)
        threads_of(exe, 2)
        if (child := os.fork()) == 0:
            signal.alarm(60)
            torch.set_num_threads(2)
            torch.ones(1 << 20).exp()
            threads_of(exe, 2)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        """,
        OMP_NUM_THREADS="3",
    )


@linux
def test_a_pinned_main_thread_does_not_confine_the_workers():
    python(
        """
        from supple.runtime.cpus import usable_cpus
        cpus, cores = os.sched_getaffinity(0), usable_cpus()
        import torch
        assert len(os.sched_getaffinity(0)) == 1 and usable_cpus() == cores
        torch.set_num_threads(1)
        supple.set_num_threads(2)
        exe, before = build_loops(), set(os.listdir("/proc/self/task"))
        threads_of(exe, 2)
        (worker,) = set(os.listdir("/proc/self/task")) - before
        assert os.sched_getaffinity(int(worker)) == cpus
        """,
        OMP_PROC_BIND="true",
    )
