"""The disk cache: what hits, what misses, and what it survives."""

import os
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import supple
from supple import cache
from supple.ops.define import builtin
from supple.pipeline import get_default_pipeline
from supple.script import R
from tests.lowering.support import floats


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SUPPLE_CACHE_DIR", str(tmp_path))
    return tmp_path / "programs"


def model(seed=0):
    weight, bias = floats(16, 16, seed=seed), floats(5, 16)

    @R.function
    def main(x: R.Tensor((5, 16), "float32")):
        return R.matmul(x, R.const(weight) + 1.0) + R.const(bias)

    return main


def hits(seed=0, **options):
    """Compiles, checks the answer, and tells whether any code had to be generated."""
    exe, x = supple.compile(model(seed), **options), floats(5, 16, seed=9)
    assert_array_equal(exe(x), x @ (floats(16, 16, seed=seed) + 1) + floats(5, 16))
    return "codegen" not in exe.stats.seconds


def test_the_key_covers_weights_options_and_the_compiler(folder, monkeypatch):
    for options in ({}, {"seed": 1}, {"exec_mode": "bytecode"}, {"target": "llvm -vector-width=128"}):
        assert [hits(**options), hits(**options)] == [False, True]
    monkeypatch.setattr(cache, "_COMPILER", b"another version")
    assert not hits()


def test_a_second_process_hits(folder):
    hits()
    code = "from tests.test_cache import hits; assert hits()"
    subprocess.run(
        [sys.executable, "-c", code], check=True, env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    )


def test_a_users_passes_always_run(folder):
    runs = []
    pipeline = [lambda module: runs.append(1) or module, get_default_pipeline()]
    assert [hits(pipeline=pipeline), hits(pipeline=pipeline), len(runs)] == [False, True, 2]


def test_a_users_operator_is_not_cached(folder, monkeypatch):
    monkeypatch.setattr("supple.ir.op.OPERATORS", {})

    for factor in (2, 3):
        op = builtin(f"scaled{factor}", lower=lambda call, k=factor: R.prim_value(k))(lambda: R.Prim("int64"))
        builder = supple.BlockBuilder()
        with builder.function("main", []):
            builder.emit_func_output(op())
        assert supple.compile(builder.get())() == factor
    assert not any(folder.iterdir())


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-40],
        lambda data: data[:900] + data[901:],
        lambda data: b"\xff" * 8 + data[8:],
        lambda data: data[:-1] + bytes([data[-1] ^ 1]),
    ],
)
def test_a_damaged_entry_is_rebuilt(folder, damage):
    hits()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [hits(), hits()] == [False, True]


def test_a_folder_that_cannot_be_written_costs_only_time(folder):
    folder.write_text("a file in its place")
    assert [hits(), hits()] == [False, False]


def test_the_least_recently_used_entries_go(folder, monkeypatch):
    hits(0), hits(1)
    for entry in folder.iterdir():
        os.utime(entry, (0, 0))
    monkeypatch.setattr(cache, "MAX_BYTES", int(np.sum([entry.stat().st_size for entry in folder.iterdir()]) * 1.2))
    assert [hits(0), hits(2), hits(0), hits(1)] == [True, False, True, False]


def test_trimming_spares_files_that_are_not_entries(folder, monkeypatch):
    hits()
    (folder / "notes.txt").write_bytes(bytes(1 << 20))
    monkeypatch.setattr(cache, "MAX_BYTES", 1 << 19)
    hits(1)
    assert (folder / "notes.txt").exists()


def test_the_cache_can_be_turned_off(folder, monkeypatch):
    hits(0)
    stored = list(folder.iterdir())
    monkeypatch.setenv("SUPPLE_NO_CACHE", "1")
    assert [hits(0), hits(1), list(folder.iterdir())] == [False, False, stored]


def test_a_wide_umask_does_not_spoil_entries(folder, monkeypatch):
    monkeypatch.setenv("SUPPLE_CACHE_DIR", str(folder / "new"))
    umask = os.umask(0)
    try:
        assert [hits(), hits()] == [False, True]
    finally:
        os.umask(umask)


@pytest.mark.parametrize("mode", [0o720, 0o702, 0o1777])
@pytest.mark.parametrize("levels_up", [0, 1])
def test_a_folder_that_others_can_write_is_neither_read_nor_written(folder, monkeypatch, mode, levels_up):
    hits(0)
    (entry,) = folder.iterdir()
    entry.parents[levels_up].chmod(mode)
    monkeypatch.delattr(cache, "_Reader")  # nothing may be unpickled
    with pytest.warns(RuntimeWarning, match=f"other users can write to {entry.parents[levels_up]} "):
        assert [hits(0), hits(1), list(folder.iterdir())] == [False, False, [entry]]


def test_an_entry_that_others_can_write_is_made_again(folder):
    hits()
    (entry,) = folder.iterdir()
    entry.chmod(0o666)
    assert [hits(), hits()] == [False, True]


def test_another_users_folder_is_not_read(folder, monkeypatch):
    hits()
    if os.geteuid() == 0:
        os.chown(folder, 1, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.warns(RuntimeWarning, match="belongs to another user"):
        assert not hits()
