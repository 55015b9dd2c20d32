"""Prints a constraint for each lower bound in pyproject.toml: `numpy>=2.1` gives `numpy==2.1.*`.

A resolver that is only asked for the lowest versions passes over a bound that cannot be met. With these it fails.
"""

from __future__ import annotations

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
for requirements in (project["dependencies"], *project["optional-dependencies"].values()):
    for requirement in requirements:
        if bound := re.match(r"([\w-]+)>=([\d.]+)", requirement):
            print(f"{bound[1]}=={bound[2]}.*")
