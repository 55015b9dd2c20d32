"""Checks that hold for every module at every stage of a pipeline, and how tests start and choose work."""

import os
import subprocess
import sys
from collections.abc import Iterator

import pytest

import supple
from supple.ir.equality import first_difference
from supple.ir.verify import verify
from supple.passes.base import Pass, Sequential, pass_name
from supple.script import parse


def python(*arguments, **variables):
    """Runs another process of this Python, which may itself be under an emulator."""
    emulator = filter(None, [os.environ.get("SUPPLE_TEST_EMULATOR")])
    command = [*emulator, sys.executable, *map(str, arguments)]
    return subprocess.run(command, input="", capture_output=True, encoding="utf-8", env=os.environ | variables)


def quick(cases, *kept):
    """All `cases` as parameters, of which `make test` runs the `kept` ones and `make test-long` the others."""
    assert set(kept) <= set(cases)
    return [x if x in kept else pytest.param(x, marks=pytest.mark.long) for x in cases]


def assert_same(actual, expected) -> None:
    difference = first_difference(actual, expected)
    assert difference is None, difference


def check_round_trips(module: supple.Module) -> str:
    """Verifies a module, and that its script and its JSON each give it back. Returns the JSON."""
    verify(module)
    assert_same(parse(module.script()), module)
    saved = supple.save_json(module)
    assert_same(supple.load_json(saved), module)
    return saved


def _each_pass(passes: Pass) -> Iterator[Pass]:
    if isinstance(passes, Sequential):
        for inner in passes:
            yield from _each_pass(inner)
    else:
        yield passes


def check_every_pass(module: supple.Module, target: str = "llvm") -> supple.Module:
    """Runs the default pipeline pass by pass, with `check_round_trips` after each. Returns what the last one gives."""
    saved = check_round_trips(module)
    for step in _each_pass(supple.pipeline.get_default_pipeline(target)):
        try:
            result = step(module)
            assert supple.save_json(module) == saved, "the pass changed its input"
            saved, module = saved if result is module else check_round_trips(result), result
        except Exception as error:
            error.add_note(f"at the pass {pass_name(step)}")
            raise
    return module


def rules_of(executable) -> list[str]:
    """The rule of each kernel, in order."""
    return [kernel.rule for kernel in executable.explain().kernels]


def methods_of(executable) -> set[str]:
    return {method for kernel in executable.explain().kernels for method in kernel.methods}
