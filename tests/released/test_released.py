"""What was released still holds. If a test here fails, change the code and not the record."""

import pytest

from supple.native import abi
from tests.released import record


def test_programs_keep_working():
    assert record.broken(record.read("interface"), record.interface()) == []


def test_stored_modules_keep_their_meaning():
    """To drop a row that is not public, first add an upgrade to `supple.ir.json` that rewrites its uses."""
    assert record.broken(record.read("stored"), record.stored()) == []


def test_the_native_layout_changes_only_with_its_version():
    """Raise `abi.VERSION`, so that older files are compiled again, and run `python -m tests.released.record`."""
    assert list(record.native_layout()) == record.read(f"abi_{abi.VERSION}")


@pytest.mark.parametrize(
    ("old", "new", "holds"),
    [
        ("f(a, b=1)", "f(a, b=1, c=(2,2), *, d=3)", True),
        ("f(a)", "f(a=0)", True),
        ("f(a, /)", "f(b)", True),
        ("f(*, a, b=1)", "f(a, b=1)", True),
        ("f(*a)", "f(*b, c=1)", True),
        ("f", "g", False),
        ("f(a)", "g(a)", False),
        ("f(a)", "f(b)", False),
        ("f(a)", "f(a, /)", False),
        ("f(a)", "f(*, a)", False),
        ("f(a)", "f(a, b)", False),
        ("f(a)", "f(a, *, b)", False),
        ("f(a, b)", "f(b, a)", False),
        ("f(a=1)", "f()", False),
        ("f(a=1)", "f(a)", False),
        ("f(a=1)", "f(a=1.0)", False),
        ("f(a=1, /)", "f(a=2, /)", False),
        ("f(*, a=1)", "f(*, a=2)", False),
        ("f(*a)", "f(b=1, *a)", False),
        ("f(**a)", "f()", False),
        ("f(a)", "f(a:operand)", False),
        ("f(a)", "f(a) impure", False),
    ],
)
def test_only_additions_pass(old, new, holds):
    assert record.broken([old], [new, "other"]) == ([] if holds else [old])
