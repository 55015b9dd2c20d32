"""Compiles a segment with its weights as constants, once for each set of weights that it is called with.

Dynamo uses one graph for every instance of a class, and passes the weights as arguments. So they are bound at the first
call, and each call rechecks their identity and address, and that their memory has not been written to. A tensor's
version would not tell: fused optimisers, and writes through `.data` or NumPy, leave it as it was. A weight whose memory
cannot be watched stays an argument. Nothing here keeps a weight alive: an executable goes when one of its weights does.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch

from supple.frontends.torch.dirty_pages import Watch
from supple.frontends.torch.function import with_constants
from supple.frontends.torch.segments import Imported, adapted
from supple.frontends.torch.tensors import constant, memory_of
from supple.ir.expr import Function

Entry = Callable[..., Any]

_PATIENCE = 3  # executables that served a single call, after which further weights stay live

_address = torch.Tensor.data_ptr


@dataclass
class _Instance:
    entry: Entry
    frozen: list[int]
    """The positions of the arguments that are built in."""
    others: list[int]
    addresses: list[int]
    watch: Watch
    references: list[weakref.ref[Any]]
    calls: int = 0

    def is_stale(self, args: Sequence[Any]) -> bool:
        # The addresses come first, since the memory of a weight that has moved may be gone.
        return self.addresses != list(map(_address, map(args.__getitem__, self.frozen))) or self.watch.saw_a_write()


class Frozen:
    """Called like the segment. `live` is its entry that takes the weights as arguments."""

    def __init__(
        self, segment: Imported, weights: Sequence[int], build: Callable[[Function], Entry], live: Entry
    ) -> None:
        self._segment, self._weights, self._build, self._live = segment, weights, build, live
        self._instances: dict[tuple[int, ...], _Instance] = {}
        self._wasted = 0

    def __call__(self, *args: Any) -> Any:
        pick = args.__getitem__
        key = tuple(map(id, map(pick, self._weights)))
        instance = self._instances.get(key)
        if instance is None or instance.is_stale(args):
            self._discard(key)
            if self._wasted >= _PATIENCE:
                return self._live(*args)
            instance = self._instances[key] = self._freeze(key, args)
        instance.calls += 1
        return instance.entry(*map(pick, instance.others))

    def _discard(self, key: tuple[int, ...]) -> None:
        if instance := self._instances.pop(key, None):
            self._wasted = self._wasted + 1 if instance.calls == 1 else 0

    def _freeze(self, key: tuple[int, ...], args: Sequence[Any]) -> _Instance:
        segment = self._segment
        # A GPU writes to its own memory, and to pinned memory, without the page table.
        on_host = [at for at in self._weights if args[at].is_cpu and not args[at].is_pinned()]
        watch = Watch(memory_of(args[at]) for at in on_host)
        frozen = list(compress(on_host, watch.covered))
        others = [position for position in range(len(args)) if position not in frozen]
        constants = {at: constant(segment.before.get(at, lambda x: x)(args[at]), snapshot=False) for at in frozen}
        before = {place: segment.before[at] for place, at in enumerate(others) if at in segment.before}
        entry = adapted(self._build(with_constants(segment.function, constants)), before, segment.after)
        # Once a weight or its storage is gone, another may come to have its identity or its address.
        watched = [*(args[at] for at in self._weights), *(args[at].untyped_storage() for at in frozen)]
        references = [weakref.ref(x, lambda _: self._discard(key)) for x in watched]
        return _Instance(entry, frozen, others, [_address(args[at]) for at in frozen], watch, references)
