"""transformers' cache, rebuilt around the engine's pages and states for one step.

The model's own cache from a short run is the pattern: it says which layers there are, and what each keeps. In a step, a
layer's update writes the new keys and values to their slots, and gives those of all slots that the layer sees.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers.cache_utils import Cache, DynamicLayer, EncoderDecoderCache

from supple import dtypes, ops
from supple.errors import UnsupportedError
from supple.frontends.torch.convert import Context, converts
from supple.ir.expr import Expr
from supple.llm.program import Layout
from supple.ops.caches import with_rows

_KINDS_OF_STATE = ("conv_states", "recurrent_states")

torch.library.define("supple::with_rows", "(Tensor cache, Tensor rows, Tensor slots) -> Tensor")
torch.library.register_fake("supple::with_rows", lambda cache, rows, slots: torch.empty_like(cache))
torch.library.define("supple::gathered", "(Tensor cache, Tensor slots) -> Tensor")


@torch.library.register_fake("supple::gathered")  # type: ignore[untyped-decorator]
def _traced_gathered(cache: Tensor, slots: Tensor) -> Tensor:
    return cache.new_empty((slots.shape[0], cache.shape[0], slots.shape[1], cache.shape[2]))


@converts("supple::with_rows")
def _convert_with_rows(call: Context, cache: Expr, rows: Expr, slots: Expr) -> Expr:
    written: Expr = with_rows(cache, rows, slots)
    return written


@converts("supple::gathered")
def _convert_gathered(call: Context, cache: Expr, slots: Expr) -> Expr:
    return ops.permute_dims(ops.take(cache, slots, 1, "raise"), (1, 0, 2, 3))


def _written(cache: Tensor, rows: Tensor, slots: Tensor) -> Tensor:
    if torch.compiler.is_exporting():
        written: Tensor = torch.ops.supple.with_rows(cache, rows, slots)
        return written
    cache[:, slots] = rows.transpose(0, 1).to(cache.dtype)
    return cache


def _gathered(cache: Tensor, slots: Tensor) -> Tensor:
    """As `[rows, heads, slots, features]`."""
    is_traced = torch.compiler.is_exporting()
    rows: Tensor = (
        torch.ops.supple.gathered(cache, slots) if is_traced else cache[:, slots].transpose(0, 1).contiguous()
    )
    return rows.float()


def _layouts(tensors: Sequence[Tensor]) -> list[Layout]:
    if any(x.ndim != 4 for x in tensors):
        raise UnsupportedError("its keys are not [batch, heads, length, features]")
    return [Layout((x.shape[1], x.shape[3]), "float32") for x in tensors]


def _keys_and_values(layers: Sequence[Any]) -> list[Tensor]:
    return [x for layer in layers if _has_keys(layer) for x in (layer.keys, layer.values)]


def _has_keys(layer: Any) -> bool:
    return isinstance(layer, DynamicLayer) and layer.keys is not None and layer.keys.ndim > 1


def _states_of(layers: Sequence[Any]) -> Iterator[tuple[dict[int, Any], int]]:
    held = (getattr(layer, kind, None) or {} for layer in layers for kind in _KINDS_OF_STATE)
    return ((states, number) for states in held for number, state in states.items() if state is not None)


def source_tensors(cache: EncoderDecoderCache) -> list[Tensor]:
    """The keys and values of the encoder's result."""
    return _keys_and_values(cache.cross_attention_cache.layers)


@dataclass
class Pattern:
    """`cache` is the model's own, after a few tokens. A layer whose window is not among `windows` sees all keys."""

    cache: Cache
    max_length: int
    caches: list[Layout] = field(init=False)
    source_caches: list[Layout] = field(init=False)
    states: list[Layout] = field(init=False)
    windows: list[int] = field(init=False)

    def __post_init__(self) -> None:
        layers = _own(self.cache).layers
        for owner in (_own(self.cache), *layers):
            held = {name: x for name, x in vars(owner).items() if name not in ("keys", "values", *_KINDS_OF_STATE)}
            if unknown := [name for name, x in held.items() if any(getattr(y, "ndim", 0) for y in tree_leaves(x))]:
                raise UnsupportedError(f"its cache holds {unknown[0]}, which is no key, value or state")
        self.caches = _layouts(_keys_and_values(layers))
        self.source_caches = _layouts(source_tensors(self.cache) if isinstance(self.cache, EncoderDecoderCache) else [])
        found = (states[number] for states, number in _states_of(layers))
        self.states = [Layout(tuple(x.shape[1:]), dtypes.canonical(x.dtype)) for x in found]
        sizes = {getattr(layer, "sliding_window", None) for layer in layers if _has_keys(layer)}
        self.windows = sorted(size for size in sizes if size and 1 < size < self.max_length)

    @property
    def is_recurrent(self) -> bool:
        layers = _own(self.cache).layers
        return any(x is not None for layer in layers for x in getattr(layer, "recurrent_states", {}).values())

    def bound(self, slots: Sequence[Tensor], states: Sequence[Tensor], caches: Sequence[Tensor]) -> Cache:
        """A cache for one step, from that step's arguments."""
        new, past, source, *kept = slots
        seen = {size: torch.cat([x, new], 1) for size, x in zip((None, *self.windows), (past, *kept), strict=True)}
        own, pending = _copied(_own(self.cache)), iter(caches)
        for layer in own.layers:
            stores = (next(pending), next(pending)) if _has_keys(layer) else ()
            _Attention(layer, past.shape[1], new, seen.get(getattr(layer, "sliding_window", None), seen[None]), stores)
        for (held, number), state in zip(_states_of(own.layers), states, strict=True):
            held[number] = state.clone()
        if not isinstance(self.cache, EncoderDecoderCache):
            return own
        both: Any = copy.copy(self.cache)
        both.self_attention_cache, both.cross_attention_cache = own, _copied(self.cache.cross_attention_cache)
        both.is_updated = dict(self.cache.is_updated)
        for layer in filter(_has_keys, both.cross_attention_cache.layers):
            layer.keys, layer.values = _gathered(next(pending), source), _gathered(next(pending), source)
            layer.get_seq_length = partial(Tensor.size, source, 1)
        bound: Cache = both
        return bound


def new_states(cache: Cache) -> list[Tensor]:
    return [states[number] for states, number in _states_of(_own(cache).layers)]


def _own(cache: Cache) -> Cache:
    return cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache


def _copied(cache: Cache) -> Cache:
    """With layers of its own, whose counters and tables a step may change."""

    def fresh(value: object) -> object:
        is_counter = isinstance(value, Tensor) and value.ndim == 0
        return torch.zeros((), dtype=torch.int64) if is_counter else dict(value) if isinstance(value, dict) else value

    other = copy.copy(cache)
    other.layers = list(map(copy.copy, cache.layers))
    for layer in other.layers:
        vars(layer).update({name: fresh(value) for name, value in vars(layer).items()})
    return other


class _Attention:
    """Takes over a layer's methods. The layer keeps its class, which models ask about."""

    def __init__(self, layer: Any, past: int, new: Tensor, seen: Tensor, stores: Sequence[Tensor]) -> None:
        self._layer, self._length, self._new, self._seen, self._stores = layer, past, new, seen, stores
        self._skipped = past + new.shape[1] - seen.shape[1]
        layer.get_seq_length, layer.get_mask_sizes = self._get_seq_length, self._get_mask_sizes
        if stores:
            layer.update = self._update

    def _get_seq_length(self) -> int:
        return self._length

    def _get_mask_sizes(self, *_: object) -> tuple[int, int]:
        return self._seen.shape[1], self._skipped

    def _update(self, keys: Tensor, values: Tensor, *args: object, **kwargs: object) -> tuple[Tensor, Tensor]:
        if not self._stores:
            raise UnsupportedError("it writes the cache of one layer twice in a step")
        stores, self._stores, self._length = self._stores, (), self._length + keys.shape[2]
        self._layer.keys, self._layer.values = (
            _gathered(_written(store, rows, self._new), self._seen)
            for store, rows in zip(stores, (keys, values), strict=True)
        )
        return self._layer.keys, self._layer.values
