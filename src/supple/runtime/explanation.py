"""What `explain` gives: the rule behind each kernel of a program, and the faster rules that it missed."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class KernelExplanation:
    """`calls` counts places in the program, and `location` is the user's line at the first, or "" if none is known."""

    name: str
    calls: int
    location: str
    operators: tuple[str, ...]
    rules: tuple[str, ...]  # one for each kind of stage; none for loops that run as they were written
    methods: tuple[str, ...]  # what the rules made use of
    missed: tuple[str, ...]  # each the name of a faster rule, a colon, and why it did not apply

    @property
    def rule(self) -> str:
        return ", ".join(self.rules) or "loops"


@dataclass(frozen=True, slots=True, repr=False)
class Explanation:
    """The kernels in the order of their first calls. It prints as a table."""

    kernels: tuple[KernelExplanation, ...] = ()

    def __repr__(self) -> str:
        rows = [(str(x.calls), x.rule, ", ".join(x.operators) or x.name, ", ".join(x.methods)) for x in self.kernels]
        rows.insert(0, ("calls", "rule", "operators", "methods"))
        _, rule_width, operator_width, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = [f"{a:>5}  {b:<{rule_width}}  {c:<{operator_width}}  {d}".rstrip() for a, b, c, d in rows]
        for at, kernel in enumerate(self.kernels, 1):
            place = f" ({kernel.location})" if kernel.location else ""
            lines[at] += "".join(f"\n{'':7}missed {reason}{place}" for reason in kernel.missed)
        return "\n".join(lines)
