import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

import supple
from supple import pipeline, script, te

API = (Path(__file__).parent.parent / "docs/api.md").read_text()


def test_importing_loads_nothing_heavy():
    heavy = ["torch", "onnx", "numpy", "llvmlite", "ml_dtypes", "supple.ir"]
    program = f"import sys, supple; print([name for name in {heavy} if name in sys.modules])"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "[]\n"


def test_the_public_names_are_the_documented_ones():
    assert set(re.findall(r"`supple\.(\w+)", API)) == {*supple.__all__, "ray"}  # which imports Ray
    assert all(getattr(supple, name) is not None for name in supple.__all__)
    inner = [*pipeline.__all__, *script.__all__, *te.__all__]
    assert [name for name in inner if not re.search(rf"`{name}\b", API)] == []


def test_the_documented_parameters_are_the_real_ones():
    documented = re.findall(r"[` ]supple\.(\w+)\((.*?)\)", API, re.DOTALL)
    assert documented
    for name, text in documented:
        real = list(inspect.signature(getattr(supple, name)).parameters)
        names = re.findall(r"(?:^|,)\s*\**(\w+)", text)
        assert names == real, name


def test_type_checkers_see_each_public_name_where_it_lives():
    (block,) = (node for node in ast.parse(inspect.getsource(supple)).body if isinstance(node, ast.If))
    seen = {}
    exec(compile(ast.Module(block.body, []), "<type checking>", "exec"), {}, seen)
    assert seen == {name: getattr(supple, name) for name in {*supple.__all__} - {"FallbackWarning", "SuppleError"}}
