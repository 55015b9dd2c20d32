"""Reports the calls that Supple cannot compile, all at once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch.fx import Node

from supple.errors import Location, UnsupportedError

_PLACES_SHOWN = 3


@dataclass(frozen=True)
class Unsupported:
    """One call. `root` is the node of the outermost graph that holds it, and `reason` may be empty."""

    root: Node
    operator: str
    reason: str
    location: Location | None


def listing(calls: Sequence[Unsupported]) -> str:
    """A line for each operator, with the places where it is used."""
    places: dict[str, dict[str, None]] = {}
    for call in calls:
        used = places.setdefault(call.operator + (f" with {call.reason}" if call.reason else ""), {})
        if call.location:
            used[str(call.location)] = None
    lines = []
    for subject, used in places.items():
        shown = list(used)[:_PLACES_SHOWN]
        shown += [f"and {len(used) - len(shown)} more"] * (len(used) > len(shown))
        lines.append(f"\n  {subject}" + (f" ({'; '.join(shown)})" if shown else ""))
    return "".join(lines)


def refusal(calls: Sequence[Unsupported], remedy: str) -> UnsupportedError:
    return UnsupportedError(f"Supple does not support:{listing(calls)}\n{remedy}")
