"""A back end, a format and a schedule rule from outside the package. docs/architecture.md shows the same ones."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import supple
from supple import formats, target, targets
from supple.backend import Rule
from supple.formats.base import Format
from supple.ir.expr import Constant
from supple.kernel.reduction import over, store
from supple.kernel.scalar import cast, select
from supple.kernel.walk import reductions
from supple.targets.cpu.backend import CPUBackend
from tests.support import methods_of, rules_of
from tests.targets.cpu.support import assert_close, module_of, random

X, W = random(5, 64), random(64, 70)
MODULE = module_of(lambda x: x @ Constant(W), X)


@pytest.fixture(autouse=True)
def registries(monkeypatch):
    monkeypatch.setattr(targets, "_registered", {})
    monkeypatch.setattr(formats, "_FORMATS", dict(formats._FORMATS))
    yield
    target.DEVICE_TYPES.pop("plain", None)


def in_order(factor):
    """A rule of plain loops. `factor` stands for an edit of its code."""

    def apply(loops, stage, constants, cpu):
        if not reductions(stage.value):
            return False
        with over(loops, stage.axes) as at:
            store(loops, replace(stage, value=stage.value * factor), at)
        return True

    return Rule("in order", apply)


def test_a_rule_goes_before_the_back_ends_own_and_an_edit_misses_the_cache():
    for factor in (1, 2, 1):
        executable = supple.compile(MODULE, pipeline=supple.pipeline.get_default_pipeline(rules=[in_order(factor)]))
        assert rules_of(executable) == ["in order"]
        assert_close(executable(X), factor * X @ W)


def test_a_back_end_becomes_a_target_and_an_edit_misses_the_cache():
    with pytest.raises(supple.SuppleError, match="unknown target 'plain'"):
        supple.compile(MODULE, target="plain")
    for factor in (1, 2):

        class Plain(CPUBackend):
            kind = "plain"
            rules = (in_order(factor), CPUBackend.rules[-1])

        targets.register_backend(Plain())
        executable = supple.compile(MODULE, target="plain")
        assert rules_of(executable) == ["in order"]
        assert_close(executable(X), factor * X @ W)


def test_an_installed_back_end_is_found_by_its_entry_point(tmp_path, monkeypatch):
    (tmp_path / "plain_backend.py").write_text(
        "from supple.targets import register_backend\n"
        "from supple.targets.cpu.backend import CPUBackend\n"
        "register_backend(type('Plain', (CPUBackend,), {'kind': 'plain'})())\n"
    )
    (info := tmp_path / "plain_backend-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plain_backend\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[supple.backends]\nplain = plain_backend\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert_close(supple.compile(MODULE, target="plain")(X), X @ W)


def test_a_format_is_packed_and_decoded_in_place_and_an_edit_misses_the_cache(tmp_path):
    for low in (-1.0, 0.0):

        class Signs(Format):
            name = "signs"

            def encode(self, matrix):
                return np.packbits(matrix > 0, axis=1, bitorder="little"), np.abs(matrix).mean(1)

            def decode(self, parts, output, position, low=low):
                bits, scales = parts
                return (
                    select(((bits[output, position // 8] >> cast(position % 8, "uint8")) & 1) > 0, 1.0, low)
                    * scales[output]
                )

        formats.register_format(Signs())
        executable = supple.compile(MODULE, quantize="signs")
        assert {"packed weights", "decoded in place"} <= methods_of(executable)
        assert sum(constant.nbytes for constant in executable.constants) < W.nbytes / 8
        assert_close(executable(X), X @ (np.where(W > 0, 1, low) * np.abs(W).mean(0)))
    executable.save(tmp_path / "signs.supple")
    del formats._FORMATS["signs"]
    loaded = supple.load(tmp_path / "signs.supple")
    assert loaded.explain() == executable.explain()
    np.testing.assert_array_equal(loaded(X), executable(X))


def test_compiling_for_the_cpu_never_enters_the_gpus_folder():
    source = """
import sys, supple
from supple.script import parse
supple.compile(parse('@R.function\\ndef main(x: R.Tensor((4, 4), "float32")):\\n    return R.sort(x @ x)'))
assert "supple.targets.cpu.backend" in sys.modules and "supple.targets.gpu" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", source], check=True)
