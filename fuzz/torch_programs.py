"""Seeded random PyTorch functions, with views, writes, masks and sizes that pass through 0, 1 and 2.

A program grows by one line of Python at a time, made from a template. A line stays if eager can run it on every call's
arguments, so the templates need no rules for shapes. The first call is the example that gets traced.
"""

from __future__ import annotations

import math
import random
import string
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

EXAMPLE_SIZES = (2, 3, 4, 5, 9)
SMALL_SIZES = (0, 1, 1, 2, 2, 3)
OTHER_SIZES = (3, 5, 7, 8, 9, 16, 17, 33, 65)  # around the ends of vectors and tiles
LARGEST, HIGHEST = 100_000, 200  # a value's count of elements, and their magnitude

# In a template, `x` is a value, `y` one that may broadcast with it, `mask` a mask for it, and `rows` indices of its
# first axis. `d` and `e` are axes, `n` is the size of `d`, `at` skips the axes before `d`, and `cut` is a slice.
VIEWS = (
    *("{x}[{at}{cut}]", "{x}[{at}{cut}]", "{x}[{cut}, ..., {cut}]", "{x}[{at}{end}]", "{x}[{at}{n} // 2 :]"),
    *("{x}.transpose({d}, {e})", "{x}.movedim({d}, {e})", "{x}.diagonal({k} - 1, 0, -1)", "{x}.unsqueeze({d})"),
    *("{x}.squeeze()", "{x}.squeeze({d})", "{x}.flatten({d})", "{x}.reshape(-1)", "{x}.view(-1)", "{x}.contiguous()"),
    *("{x}.reshape({x}.shape[::-1])", "{x}.expand(2, *{x}.shape)", "{x}.narrow({d}, 0, {n} // 2)", "{x}.detach()"),
    *("{x}.unfold({d}, 2, {k})", "{x}.chunk(2, {d})[{end}]", "{x}.split([{n} // 2, {n} - {n} // 2], {d})[{end}]"),
    "F.dropout({x}, training=False)",
)
COMPUTATIONS = (
    *("{x} + {y}", "{x} * {y}", "{x} - {y}", "torch.maximum({x}, {y})", "{x}.tanh()", "{x}.relu()", "F.gelu({x})"),
    *("{x}.sum({d}) / 4", "{x}.mean({d}, keepdim=True)", "{x}.amax({d})", "{x}.var({d}, correction=0)", "{x}.sum()"),
    *("{x}.softmax({d})", "{x}.logsumexp({d})", "{x}.cumsum({d}) / 4", "{x}.sort({d}).values", "{x}.clone()"),
    *("F.layer_norm({x}, {x}.shape[-1:], eps=0.1)", "{x} @ {y}.mT / 8", "{x}.mT @ {y} / 8", "{x} @ {matrix} / 4"),
    *("({x} @ {y}.mT / 4).softmax(-1) @ {y}", "F.scaled_dot_product_attention({x}, {y}, {y}, is_causal=True)"),
    *("torch.cat([{x}, {y}], {d})", "torch.cat([{x}[{at}{cut}], {x} * 2], {d})", "torch.stack([{x}, {y}], {d})"),
    *("{x}.flip({d})", "{x}.roll({k}, {d})", "{x}.repeat_interleave(2, {d})", "F.pad({x}, ({k}, {end}), value=0.5)"),
    *("{x}.tril({end})", "{x}[{rows}]", "{x}.index_add(0, {rows}, {x})", "{x}.diff(dim={d})"),
    *("F.avg_pool1d({x}, 3, {k}, 1)", "F.max_pool1d({x}, 2, ceil_mode=True)"),
    "F.conv1d({x}.unsqueeze(-2), torch.arange(6.0).view(2, 1, 3) / 8, padding={k})",
)
SIZE_USES = (
    *("{x} / max({n}, 1)", "{x} + torch.arange({x}.shape[-1]) / 8", "{x}[{at}: {n} - 1]", "{x}[{at}: min({n}, 2)]"),
    *("{x} * 2 if {n} == {k} else {x} + 1", "{x}[{at}1:] if {n} > 1 else {x}", "{x} - 1 if {x}.numel() else {x}"),
)
MASKINGS = (
    *("torch.where({mask}, {x}, {y})", "{x}.masked_fill({mask}, -torch.inf).softmax(-1)", "{x} * {mask}"),
    *("{x}[{mask}]", "{x}.masked_select({mask}).sum()", "{x} + {mask}.any({end}, keepdim=True)"),
    "({x} * {mask}).sum(-1) / {mask}.sum(-1).clamp(min=1)",
)
# What is written never overlaps its target, where eager's result would depend on the order of its loops.
WRITES = (
    *("{x}.add_({y} * 2)", "{x}.mul_(-0.5)", "{x}.relu_()", "{x}.copy_({y} + 1)", "{x}[{at}{cut}] = {k}"),
    *("{x}[{at}{cut}] *= 2", "{x}[{at}{end}] += 1", "{x}[{at}1:] = {x}[{at}:-1].clone()", "{x}.diagonal().zero_()"),
    *("{x}.masked_fill_({mask}, 0.5)", "{x}[{mask}] = 2", "{x}[{mask}] *= 3", "{x}.index_add_(0, {rows}, {x} * 2)"),
)
KINDS = (VIEWS, VIEWS, VIEWS, COMPUTATIONS, COMPUTATIONS, COMPUTATIONS, SIZE_USES, MASKINGS, MASKINGS, WRITES, WRITES)
CUTS = ("1:", ":-1", ":1", ":2", "-2:", "1:-1", "::2", "1::2", "2:5")


class Program(string.Formatter):
    """`calls` holds the arguments of each call, by name."""

    def __init__(self, rng: random.Random, steps: int, calls: int) -> None:
        self._rng, self._noise = rng, torch.Generator().manual_seed(rng.getrandbits(32))
        self._lines: list[str] = []
        self._names = ["x0"]
        self._fields: dict[str, Any] = {}
        self.calls: list[dict[str, torch.Tensor]] = [{} for _ in range(calls)]
        axes = [self._sizes(is_dynamic=axis == 0 or rng.random() < 0.4) for axis in range(rng.choice((1, 2, 2, 3)))]
        while max(map(math.prod, zip(*axes, strict=True))) > LARGEST:
            axes.pop()
        self._argument(list(zip(*rng.sample(axes, len(axes)), strict=True)), self._numbers)
        self._scopes = self._run([])
        while len(self._lines) < steps:
            self._grow()
        # A write to a value can show in any earlier one.
        self._results = list(dict.fromkeys([*self._names[-2:], rng.choice(self._names)]))

    @property
    def source(self) -> str:
        body = [*self._lines, f"return {', '.join(self._results)},"]
        return "\n    ".join([f"def program({', '.join(self.calls[0])}):", *body])

    def function(self) -> Callable[..., tuple[torch.Tensor, ...]]:
        scope = {"torch": torch, "F": F}
        exec(self.source, scope)
        return scope["program"]

    def dynamic_shapes(self) -> list[dict[int, Any]]:
        def varying(name: str) -> list[int]:
            sizes = zip(*(call[name].shape for call in self.calls), strict=True)
            return [axis for axis, seen in enumerate(sizes) if len(set(seen)) > 1]

        return [dict.fromkeys(varying(name), torch.export.Dim.AUTO) for name in self.calls[0]]

    def _sizes(self, is_dynamic: bool) -> list[int]:
        rng = self._rng
        if not is_dynamic:
            return [rng.choice((1, 2, *OTHER_SIZES))] * len(self.calls)
        later = [rng.choice(SMALL_SIZES if rng.random() < 0.65 else OTHER_SIZES) for _ in self.calls[1:]]
        return [rng.choice(EXAMPLE_SIZES), *later]

    def _numbers(self, shape: Sequence[int]) -> torch.Tensor:
        """Eighths, which lie far from the threshold of a mask."""
        return torch.randint(-16, 17, tuple(shape), generator=self._noise) / 8

    def _argument(self, shapes: Sequence[Sequence[int]], fill: Callable[[Sequence[int]], torch.Tensor]) -> str:
        if len({len(shape) for shape in shapes}) > 1:
            raise ValueError("an argument has one rank")
        name, is_transposed = f"x{len(self.calls[0])}", len(shapes[0]) > 1 and self._rng.random() < 0.1
        for call, shape in zip(self.calls, shapes, strict=True):
            call[name] = fill(shape).mT.contiguous().mT if is_transposed else fill(shape)
        return name

    def _grow(self) -> None:
        rng, arguments = self._rng, len(self.calls[0])
        kind, name = rng.choice(KINDS), f"v{len(self._lines)}"
        x = rng.choice(self._names if kind is WRITES else self._names[-2:])
        d, e = (rng.randrange(max(self._scopes[0][x].ndim, 1)) for _ in range(2))
        self._fields = {"x": x, "d": d, "e": e, "n": f"{x}.shape[{d}]", "at": ":, " * d}
        self._fields |= {"k": rng.choice((1, 2)), "end": rng.choice((0, -1))}
        try:
            if kind is WRITES and any(_overlaps_itself(scope[x]) for scope in self._scopes):
                raise ValueError("the order of writes to one place is not defined")
            line = ("" if kind is WRITES else f"{name} = ") + self.format(rng.choice(kind))
            self._scopes = self._run([*self._lines, line])
        except (RuntimeError, IndexError, ValueError):
            self.calls = [dict(list(call.items())[:arguments]) for call in self.calls]
        else:
            self._lines.append(line)
            self._names += [] if kind is WRITES else [name]

    def get_value(self, key: Any, args: Any, kwargs: Any) -> Any:
        """A field of the template. It may add an argument."""
        if key == "cut":
            return self._rng.choice(CUTS)
        if key not in self._fields:
            self._fields[key] = self._operand(key, [scope[self._fields["x"]].shape for scope in self._scopes])
        return self._fields[key]

    def _operand(self, role: str, shapes: list[torch.Size]) -> str:
        rng = self._rng
        if role == "matrix":
            columns = rng.choice(OTHER_SIZES)
            return self._argument([(shape[-1], columns) for shape in shapes], self._numbers)
        if role == "rows":
            return self._argument(
                [(shape[0],) for shape in shapes], lambda n: torch.randint(max(*n, 1), n, generator=self._noise)
            )
        if rng.random() < 0.5:
            other = rng.choice([self._fields["x"], *self._names])
            return other if role == "y" else f"({other} > 0.3137)"
        skipped = rng.choice((0, 0, 1))
        fill = self._numbers if role == "y" else lambda shape: self._numbers(shape) > 0
        return self._argument([shape[skipped:] for shape in shapes], fill)

    def _run(self, lines: Sequence[str]) -> list[dict[str, Any]]:
        code = compile("\n".join(lines), "<program>", "exec")
        scopes = [{name: x.clone() for name, x in call.items()} for call in self.calls]
        for scope in scopes:
            exec(code, {"torch": torch, "F": F}, scope)
            if any(x.numel() > LARGEST or (x.nan_to_num(0, 0, 0) ** 2 > HIGHEST**2).any() for x in scope.values()):
                raise ValueError("too large")
        return scopes


def _overlaps_itself(x: torch.Tensor) -> bool:
    places = torch.arange(x.untyped_storage().nbytes() // x.itemsize).as_strided(x.shape, x.stride())
    return places.unique().numel() < x.numel()
