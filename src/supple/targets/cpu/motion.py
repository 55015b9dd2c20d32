"""A function builder that places each pure instruction once, outside the loops that it does not depend on.

That is most of what LLVM's optimiser would do for a kernel whose loops are final, and the optimiser takes longer than
generating the machine code. Equal instructions are found by their text.

Arithmetic may leave any loop, so none may trap: a divisor has to be made safe by a `select`, not by a branch. A load
leaves a loop that does not write its buffer, provided that it was certain to run: the loop is not empty, and no check
came before it. Nothing leaves a branch.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from supple.native.builder import I64, VOID, Function, Module, Type, Value

_REGISTER = re.compile(r"%v\d+")


@dataclass
class _Region:
    """The body of a loop or of a branch."""

    written: Collection[Hashable]
    entrance: int | None  # of a loop, the line at which it is about to start
    is_checked: bool = False
    known: list[Hashable] = field(default_factory=list)  # what is forgotten when it ends


class KernelFunction(Function):
    """An internal function that writes to the buffers `written`. Its branches must open a `region`."""

    def __init__(
        self,
        module: Module,
        name: str,
        parameters: Sequence[Type | tuple[Type, str]],
        attributes: Sequence[str],
        written: Collection[Hashable],
    ) -> None:
        super().__init__(module, name, VOID, parameters, "internal", attributes)
        self.known: dict[Hashable, Value] = {}
        self._regions = [_Region(written, None)]
        self._depths: dict[str, int] = {}

    def _register(self, type: Type) -> Value:
        result = super()._register(type)
        self._depths[result.text] = len(self._regions) - 1
        return result

    def depth(self, value: Value) -> int:
        """How many regions enclose its definition."""
        return self._depths.get(value.text, 0)

    def remember(self, key: Hashable, value: Value, depth: int = 0) -> Value:
        """Puts `value` in `known` while it is in scope, and at most until the region at `depth` ends."""
        self.known[key] = value
        self._regions[max(self.depth(value), depth)].known.append(key)
        return value

    def compute(self, type: Type, instruction: str) -> Value:
        if instruction in self.known:
            return self.known[instruction]
        needed = max(map(self._depths.__getitem__, _REGISTER.findall(instruction)), default=0)
        return self.remember(instruction, self._place(type, instruction, needed))

    def read(self, buffer: Hashable, type: Type, pointer: Value) -> Value:
        """An unaligned load from `buffer`, which no other buffer overlaps."""
        instruction = f"load {type}, {pointer}, align 1"
        if instruction in self.known:
            return self.known[instruction]
        quiet = next((at for at, region in enumerate(self._regions) if buffer not in region.written), None)
        if quiet is None:
            return self.emit(type, instruction)
        checked = max((at for at, region in enumerate(self._regions) if region.is_checked), default=0)
        result = self._place(type, instruction, max(self.depth(pointer), quiet - 1, checked))
        return self.remember(instruction, result, quiet)

    def _place(self, type: Type, instruction: str, needed: int) -> Value:
        depth, line = len(self._regions) - 1, None
        while depth > needed and self._regions[depth].entrance is not None:
            depth, line = depth - 1, self._regions[depth].entrance
        if line is None:
            return self.emit(type, instruction)
        result = self._register(type)
        self._depths[result.text] = depth
        self._lines[line] += f"\n  {result.text} = {instruction}"
        return result

    def mark_check(self) -> None:
        """Later loads may rely on a check that was just emitted, so they stay behind it."""
        for region in self._regions:
            region.is_checked = True

    @contextmanager
    def region(self, written: Collection[Hashable] = (), entrance: int | None = None) -> Iterator[None]:
        self._regions.append(_Region(written, entrance))
        yield
        for key in self._regions.pop().known:
            self.known.pop(key, None)

    @contextmanager
    def loop(self, start: Value, stop: Value, written: Collection[Hashable], may_be_empty: bool) -> Iterator[Value]:
        """Gives the index. The test stands at the end, so that a step takes one jump."""
        if may_be_empty:
            with self.if_(self.compare("slt", start, stop)), self.region(written):
                with self.loop(start, stop, written, may_be_empty=False) as index:
                    yield index
            return
        body, after, before = self.new_block("for"), self.new_block("endfor"), self.block
        self._lines.append("")
        with self.region(written, len(self._lines) - 1):
            self.begin(body)
            index, phi = self._register(I64), len(self._lines)
            self._lines.append("")
            yield index
            self.begin(latch := self.new_block("next"))
            following = self.add(index, 1, "nsw")
            self._lines[phi] = f"{index.text} = phi i64 [{start.text}, %{before}], [{following.text}, %{latch}]"
            self.branch_if(self.compare("slt", following, stop), body, after)
        self.begin(after)
