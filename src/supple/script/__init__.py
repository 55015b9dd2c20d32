"""Programs in Python syntax: the parser and the printer.

`ir`, `relax`, and `tir` or `tirx` are the names under which Relax programs import `I`, `R` and `T`.
"""

from supple.script.entry import I, R, T, ir_module, parse

ir, relax, tir, tirx = I, R, T, T

__all__ = ["I", "R", "T", "ir", "ir_module", "parse", "relax", "tir", "tirx"]
