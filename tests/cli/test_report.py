import shutil
import subprocess
from html.parser import HTMLParser
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest

import supple
from supple.cli.examples import examples_for
from supple.cli.trace import trace

HOSTILE = "<script>alert(1)</script><img src=x>"
LAYERS = f"""
@R.function
def main(x: R.Tensor(("n", 16), "float32"), w: R.Tensor((16, 16), "float32")):
    R.func_attr({{"inputs": (("{HOSTILE}", "either", ("value", 0), False), ("w", "either", ("value", 1), False))}})
    first = R.matmul(x, w)
    return R.matmul(R.tanh(R.matmul(R.tanh(R.matmul(first, w)), w)), w) + first
"""


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def values(self, name):
        return [attributes[name] for _, attributes in self.elements if name in attributes]


def test_the_trace_follows_data_and_memory():
    module = supple.Module({"main": supple.script.parse(LAYERS)})
    found = trace(supple.pipeline.get_default_pipeline()(module), examples_for(module, [], ["n=32"]).sizes)
    assert [step.sources for step in found.steps] == [(), (0,), (1,), (0, 2)]
    assert [(x.steps[0], x.steps[-1], x.nbytes) for x in found.buffers] == [
        (0, 3, 2048),
        (1, 2, 2048),
        (2, 3, 2048),
        (3, 3, 2048),
    ]
    for a, b in combinations(found.buffers, 2):
        assert a.steps[-1] < b.steps[0] or abs(a.start - b.start) >= 2048


@pytest.mark.parametrize("renderer", ["parser", "chromium"])
def test_the_page_is_whole_and_names_stay_text(cli, known_limits, renderer):
    if renderer == "chromium" and not shutil.which("chromium"):
        pytest.skip("needs Chromium")
    Path("layers.py").write_text(LAYERS)
    assert cli("report layers.py --size n=32").out == "Wrote layers.html\n"
    text = Path("layers.html").read_text()
    if renderer == "chromium":
        flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--dump-dom"]
        command = [
            "chromium",
            *flags,
            f"--user-data-dir={Path.cwd() / 'profile'}",
            Path("layers.html").absolute().as_uri(),
        ]
        text = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout
    page = Page(text)
    assert HOSTILE in page.text and not {"script", "img", "link"} & {tag for tag, _ in page.elements}
    assert {"time", "graph", "memory", "code"} <= set(page.values("id"))
    assert set(page.values("href")) <= {f"#{anchor}" for anchor in page.values("id")}
    assert [page.values("class").count(x) for x in ("node", "edge", "planned", "result")] == [4, 4, 3, 1]
    assert "@T.prim_func" in page.text and "100 GFLOP/s" in page.text


def test_every_command_rounds_the_weights_and_the_page_lists_them(cli, known_limits):
    weights, x = np.random.default_rng(0).standard_normal((2, 64, 64), np.float32)
    text = '@R.function\ndef main(x: R.Tensor((64, 64), "float32")):\n    return R.matmul(x, R.const(w))'
    supple.compile(supple.Module({"main": supple.script.parse(text, {"w": weights})})).save("dense.supple")
    sizes = [cli(f"inspect dense.supple --json {more}").data["weight_bytes"] for more in ("", "--quantize w8a8")]
    assert sizes[1] < sizes[0] / 3
    assert cli("compile dense.supple --quantize w8a8 -o rounded.supple").code == 0
    assert 1e-3 < np.linalg.norm(supple.load("rounded.supple")(x) - x @ weights) / np.linalg.norm(x @ weights) < 0.03
    assert cli("report dense.supple --quantize w4a8").code == 0
    page = Page(Path("dense.html").read_text())
    assert "Rounded weights" in page.text and "w4a8" in page.text
    assert '"w8a8"' in cli("bench dense.supple --quantize int3").err
