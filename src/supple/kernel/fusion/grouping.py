"""Groups stored stages that can run row by row, such as the sums and maps of a softmax, so that they share a kernel."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from supple.kernel.expr import Storage
from supple.kernel.patterns import is_heavy, shared_prefix
from supple.kernel.stmt import Stage
from supple.kernel.walk import loads, reductions

_MOST_STAGES = 12


@dataclass(eq=False)
class Group:
    """Stages that run as one kernel, and agree on their first `row_axes` axes."""

    stages: list[Stage]
    row_axes: int
    is_open: bool  # more may join, since nothing outside has read its results yet

    @property
    def reduces(self) -> bool:
        return any(reductions(stage.value) for stage in self.stages)


class Grouper:
    """Takes stored stages in order. A group runs at its last stage, so it closes once an outsider reads it.

    What follows from `constants` alone stays apart from the rest, so that it can be folded.
    """

    def __init__(self, constants: Collection[Storage]) -> None:
        self._known = set(constants)
        self.groups: dict[Storage, Group] = {}
        self._stages: dict[Storage, Stage] = {}

    def close(self, buffer: Storage) -> None:
        if buffer in self.groups:
            self.groups[buffer].is_open = False

    def add(self, stage: Stage) -> None:
        longer = [axis + 1 for axis, size in enumerate(stage.buffer.shape) if size != 1]
        group = Group([stage], max(longer, default=stage.buffer.ndim), not is_heavy(stage))
        if isinstance(stage.buffer.size, int) and all(load.buffer in self._known for load in loads(stage.value)):
            self._known.add(stage.buffer)
        reads = [load for load in loads(stage.value) if load.buffer in self.groups]
        for other in dict.fromkeys(self.groups[load.buffer] for load in reads):
            own = [load for load in reads if self.groups[load.buffer] is other]
            count = min(
                group.row_axes, other.row_axes, *(shared_prefix(self._stages[x.buffer], stage, [x]) for x in own)
            )
            # Longer rows would leave less to share among threads, and fall out of the cache.
            coarsens = any(len(x.stages) > 1 and x.reduces and count < x.row_axes for x in (group, other))
            fits = len(group.stages) + len(other.stages) <= _MOST_STAGES
            is_alike = (stage.buffer in self._known) == (other.stages[-1].buffer in self._known)
            if group.is_open and other.is_open and count and fits and is_alike and not coarsens:
                group.stages[:0], group.row_axes = other.stages, count
            other.is_open = False
        self._stages[stage.buffer] = stage
        self.groups.update(dict.fromkeys((member.buffer for member in group.stages), group))
