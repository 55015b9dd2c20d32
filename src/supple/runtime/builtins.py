"""The built-in functions that programs call by name: copies between devices, and the KV cache."""

from __future__ import annotations

import secrets
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from supple.errors import SuppleTypeError, SuppleValueError
from supple.runtime.images import decode_image
from supple.runtime.layouts import describe_object, from_dlpack
from supple.runtime.tensor import Device, Tensor, empty

T = TypeVar("T")

INVOKE = "vm.builtin.invoke"
ENTROPY = "vm.builtin.entropy"
DECODE_IMAGE = "vm.builtin.decode_image"


class KVCache:
    """Rows that grow along their first axis. Filled rows never change, so a view stays valid as the cache grows."""

    def __init__(self, init: Tensor, capacity: int, fill: int) -> None:
        self._rows = empty((capacity, *init.shape[1:]), init.dtype, init.device)
        self._fill = fill
        self._rows._write(0, init)
        self._rows._write(init._nbytes, from_dlpack(np.zeros(max(self._filled()._nbytes - init._nbytes, 0), np.uint8)))
        self._lock = threading.Lock()

    def append(self, rows: Tensor) -> None:
        where, held = "attention_kv_cache_append", self._rows
        if rows.dtype != held.dtype:
            raise SuppleTypeError(f"{where}: the cache holds {held.dtype}, got {rows.dtype} rows")
        if rows.ndim != held.ndim or rows.shape[1:] != held.shape[1:]:
            raise SuppleValueError(
                f"{where}: the cache has rows of shape {list(held.shape[1:])}, got {list(rows.shape)}"
            )
        if rows.device != held.device:
            raise SuppleValueError(f"{where}: the cache is on {held.device}, got rows on {rows.device}")
        with self._lock:
            capacity, end = self._rows.shape[0], self._fill + rows.shape[0]
            if end > capacity:
                grown = empty((max(end, 2 * capacity), *held.shape[1:]), held.dtype, held.device)
                grown._write(0, self._filled())
                self._rows = grown
            self._rows._write(self._filled()._nbytes, rows)
            self._fill = end

    def view(self) -> Tensor:
        with self._lock:
            return self._filled()

    def _filled(self) -> Tensor:
        rows, shape = self._rows, (self._fill, *self._rows.shape[1:])
        return Tensor._over(rows._owner, rows._data, rows.dtype, shape, rows.device, read_only=False)

    def __repr__(self) -> str:
        return f"<KV cache of {self._rows.dtype} {list(self.view().shape)}, with room for {self._rows.shape[0]} rows>"


def _create_cache(init: object, reserve_shape: object, fill: object) -> KVCache:
    """A `fill` of -1 is the number of rows in `init`. Filled rows past those are zero."""
    where = "attention_kv_cache_create"
    init, fill = _expect(where, "init", init, Tensor), _expect(where, "fill", fill, int)
    reserve = _expect_shape(where, "reserve_shape", reserve_shape)
    if not reserve or len(reserve) != init.ndim or reserve[1:] != init.shape[1:]:
        raise SuppleValueError(f"{where}: reserve_shape {list(reserve)} does not hold rows of init {list(init.shape)}")
    capacity = max(reserve[0], init.shape[0])
    if not -1 <= fill <= capacity:
        raise SuppleValueError(f"{where}: fill is {fill}, but there is room for {capacity} rows")
    return KVCache(init, capacity, init.shape[0] if fill == -1 else fill)


def _append_to_cache(cache: object, rows: object) -> KVCache:
    where = "attention_kv_cache_append"
    cache = _expect(where, "cache", cache, KVCache)
    cache.append(_expect(where, "rows", rows, Tensor))
    return cache


def _view_cache(cache: object, shape: object) -> Tensor:
    where = "attention_kv_cache_view"
    view, shape = _expect(where, "cache", cache, KVCache).view(), _expect_shape(where, "shape", shape)
    if shape != view.shape:
        raise SuppleValueError(f"{where}: the filled rows have shape {list(view.shape)}, got {list(shape)}")
    return view


def _to_device(x: object, device_type: object, device_id: object) -> Tensor:
    place = _expect("to_device", "device_type", device_type, int), _expect("to_device", "device_id", device_id, int)
    return _expect("to_device", "x", x, Tensor)._copy(Device.of(place))


def _item(x: object) -> object:
    value = _expect("item", "x", x, Tensor).numpy()
    if value.size != 1:
        raise SuppleValueError(f"item: x: expected one element, got the shape {list(value.shape)}")
    return value.item()


def _invoke(function: object, *arguments: object) -> object:
    if not callable(function):
        raise SuppleTypeError(f"expected a function to call, got {describe_object(function)}")
    return function(*arguments)


def _expect(where: str, name: str, value: object, expected: type[T]) -> T:
    if not isinstance(value, expected):
        raise SuppleTypeError(f"{where}: {name}: expected {expected.__name__}, got {describe_object(value)}")
    return value


def _expect_shape(where: str, name: str, value: object) -> tuple[int, ...]:
    if not isinstance(value, tuple) or not all(isinstance(size, int) and size >= 0 for size in value):
        raise SuppleTypeError(f"{where}: {name}: expected a shape, got {describe_object(value)}")
    return value


def _print(text: object, *values: object) -> None:
    shown = [str(x.to("cpu").numpy() if isinstance(x, Tensor) else x) for x in values]
    first, *rest = str(text).split("{}", len(shown))
    print(first + "".join(map(str.__add__, shown, rest)) if text else " ".join(shown))


BUILTINS: dict[str, Callable[..., Any]] = {
    "vm.builtin.attention_kv_cache_create": _create_cache,
    "vm.builtin.attention_kv_cache_append": _append_to_cache,
    "vm.builtin.attention_kv_cache_view": _view_cache,
    "vm.builtin.to_device": _to_device,
    "vm.builtin.item": _item,
    "vm.builtin.print": _print,
    INVOKE: _invoke,
    ENTROPY: lambda: secrets.randbits(63),
    DECODE_IMAGE: decode_image,
}
