import re
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_the_commands_of_the_readme_work(tmp_path):
    """Those before this heading need the network. `tests/acceleration` and `tests/serving` cover them."""
    text = (ROOT / "README.md").read_text().partition("## Compile any model")[2]
    (program,) = re.findall(r"```python\n(.*?)```", text, re.S)
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    commands = [shlex.split(line, comments=True) for line in re.findall(r"^supple .*", text, re.M)]
    assert len(commands) == 2
    for command in commands:
        done = subprocess.run([sys.executable, "-m", *command], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert "attention" in done.stdout


def test_every_link_between_pages_leads_somewhere():
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))):
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", re.sub(r"`[^`]*`", "", page.read_text())):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
                slugs = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
                assert anchor in slugs, f"{page.name} links to {path}#{anchor}"
