"""The language guide's examples run, and the names in the table for Relax's users exist."""

import re
import runpy
import shutil
import subprocess
import sys
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace

import pytest

import supple
from supple.frontends import registry
from supple.runtime import libraries
from supple.script import I, R, T
from tests.runtime.test_libraries import HEADER

DOCS = Path(__file__).parents[2] / "docs"


def test_the_examples_of_the_language_guide(tmp_path):
    examples = re.findall(r"```python\n(.*?)```", (DOCS / "language.md").read_text(), re.DOTALL)
    assert examples
    (path := tmp_path / "guide.py").write_text("\n".join(examples))
    runpy.run_path(str(path))


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_examples_for_users_of_tvm(tmp_path, monkeypatch):
    text = (DOCS / "relax.md").read_text()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_RULES", {})
    monkeypatch.setattr(libraries, "_opened", [])
    source = re.search(r"```c\n(.*?)```", text, re.DOTALL)[1].replace("#include <dlpack/dlpack.h>", HEADER)
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", "scale.so"], input=source, text=True, check=True)
    Path("guide.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)))
    runpy.run_path("guide.py")


@pytest.mark.long
def test_a_transformer_trains_without_torch():
    program = "import runpy, sys; assert runpy.run_path(sys.argv[1])['main'](200) > 0.95 and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program, DOCS.parent / "examples/train_transformer.py"], check=True)


def test_the_names_that_the_tables_give():
    ours = [line.split(" | ")[-1] for line in (DOCS / "relax.md").read_text().splitlines() if line.startswith("| ")]
    names = re.findall(r"\b(?:supple|I|R|T)(?:\.\w+)+", "\n".join([*ours, (DOCS / "language.md").read_text()]))
    attrgetter(*names)(SimpleNamespace(supple=supple, I=I, R=R, T=T))
