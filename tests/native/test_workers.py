import threading

import pytest

from supple.native.workers import Workers
from tests.support import python


def test_results_and_errors_come_back():
    with Workers(2) as workers:
        jobs = [workers.submit(divmod, 7, divisor) for divisor in (2, 0, 4)]
    assert [jobs[0].result(), jobs[2].result()] == [(3, 1), (1, 3)]
    assert isinstance(jobs[1].exception(), ZeroDivisionError)


def test_jobs_run_in_the_caller_if_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    with Workers(2) as workers:
        assert workers.submit(threading.get_ident).result() == threading.get_ident()


def test_an_error_drops_the_jobs_that_have_not_started():
    workers = Workers(1)

    def until_abandoned():
        while not workers._is_abandoned:
            pass

    with pytest.raises(KeyError), workers:
        jobs = [workers.submit(job) for job in (until_abandoned, int)]
        raise KeyError
    assert jobs[1].cancelled()


def test_a_program_compiles_after_its_main_thread_has_ended(tmp_path):
    code = f"""
import atexit, os, numpy as np, supple
from supple.script import R
os.environ["SUPPLE_CACHE_DIR"] = {str(tmp_path)!r}
builder, x = supple.BlockBuilder(), supple.Var("x", R.Tensor((9, 8), "float32"))
with builder.function("main", [x]):
    builder.emit_func_output(R.matmul(x, R.const(np.ones((8, 8), np.float32))))
atexit.register(lambda: print(supple.compile(builder.get())(np.ones((9, 8), np.float32)).sum()))
"""
    assert python("-c", code).stdout == "576.0\n"
