"""What a traced call did to the model's Python state, which the graph does not hold.

A tensor that the model reads, and replaces by another of its shape, becomes a tensor that it writes to. Any other
change is let through if a second call would compute the same and leave the same state, as with a cache or a kept
result. Otherwise the model is refused.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from supple.errors import UnsupportedError
from supple.frontends.torch.aliasing import storage_of
from supple.frontends.torch.attributes import Slot, Snapshot, has_attributes
from supple.frontends.torch.replay import Recording
from supple.frontends.torch.scalars import expression

_ADVICE = ', which an executable cannot follow: use torch.compile(model, backend="supple")'

Replacements = list[tuple[torch.Tensor, torch.Tensor]]


def take_replacements(state: Snapshot, recording: Recording) -> Replacements:
    """The old and new tensors of the slots that can be written to instead. These slots get their old values back."""
    changes = state.changes()
    if not changes:
        return []
    read, holders = recording.read(), Counter(storage_of(x) for _, x in state.tensors())
    read |= {storage_of(x) for slot in changes for x in tree_leaves(slot.get()) if isinstance(x, torch.Tensor)}
    found: Replacements = []
    for slot, old in changes.items():
        olds, news = (x if isinstance(x, tuple) else (x,) for x in (old, slot.get()))
        pairs = [(a, b) for a, b in zip(olds, news, strict=False) if a is not b]
        fits = len(olds) == len(news) and all(_can_hold(a, b) and holders[storage_of(a)] == 1 for a, b in pairs)
        if fits and any(storage_of(a) in read for a, _ in pairs):
            found += pairs
            slot.set(old)
    return found


def _can_hold(old: Any, new: Any) -> bool:
    def form(x: torch.Tensor) -> object:
        return x.dtype, x.device, *map(expression, x.shape)

    return isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor) and form(old) == form(new)


def with_writes(result: Any, replacements: Replacements) -> Any:
    """Traces the writes. The result and the new values are copied first, since any of them may be an old tensor."""
    result, values = tree_map_only(torch.Tensor, torch.clone, (result, [new for _, new in replacements]))
    for (old, _), value in zip(replacements, values, strict=True):
        old.copy_(value)
    return result


def check_arguments(arguments: Snapshot, result: Any) -> None:
    """The caller's containers never change, so only the result can bring it their new items."""
    if changes := arguments.changes():
        returned = Snapshot([result])
        if lost := [slot.name for slot in changes if not returned.reaches(slot.holder)]:
            raise UnsupportedError(
                f"the model changes its argument {', '.join(lost[:5])}, which the caller of an executable would not "
                'see: return that container, change a copy of it, or use torch.compile(model, backend="supple")'
            )


def check_numbers_read(recording: Recording, replacements: Replacements) -> None:
    """PyTorch knows what some small tensors hold, and lets a model branch on that although it is about to change."""
    read = list(recording.numbers_read())
    if read and any(map(recording.varying([old for old, _ in replacements]), read)):
        raise UnsupportedError(f"the model reads a number out of a tensor that it changes{_ADVICE}")


def check_second_call(
    model: Any, state: Snapshot, recording: Recording, inputs: Any, repeat: Callable[[], bool]
) -> None:
    """`state` is from before the first call. `repeat` tells whether one more call would compute what that one did."""
    changed = [slot.name for slot in state.changes()]
    if not changed:
        return
    after = Snapshot(model)
    wanted, held, is_varying = (
        _summary(after, recording),
        {id(x) for _, x in state.tensors()},
        recording.varying(inputs),
    )

    def is_stale(x: Any) -> bool:
        return (
            any(map(is_stale, x))
            if isinstance(x, tuple)
            else isinstance(x, torch.Tensor) and id(x) not in held and is_varying(x)
        )

    # What the first call left behind is not what the second computes under the same name.
    stale: dict[Slot, tuple[Any, Any]] = {}
    for slot, value in after.items():
        if is_stale(value):
            slot.set(tree_map_only(torch.Tensor, torch.Tensor.detach, value))
            stale[slot] = value, slot.get()
    is_same = repeat()
    for slot, (value, stand_in) in stale.items():
        if recording.key(slot.get()) == recording.key(stand_in):
            slot.set(value)
    found = _summary(Snapshot(model), recording)
    if not is_same or found != wanted:
        names = [name for name in changed if found.get(name) != wanted.get(name)] if is_same else []
        raise UnsupportedError(f"the model keeps Python state in {', '.join((names or changed)[:5])}{_ADVICE}")


def _summary(state: Snapshot, recording: Recording) -> dict[str, object]:
    """Equal for states that hold the same, in whichever containers."""

    def summary(value: Any) -> object:
        if isinstance(value, tuple | list | deque):
            return tuple(map(summary, value))
        return type(value) if isinstance(value, dict | set) or has_attributes(value) else recording.key(value)

    return {slot.name: summary(value) for slot, value in state.items()}
