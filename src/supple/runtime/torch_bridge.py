"""Teaches the native entry about torch, once a call has met a torch tensor. Supple never imports torch for this.

Tensors cross through DLPack's table of C functions. Three things are missing from it: whether a tensor is lazily
negated, a way to raise its version, and a way to let a result be resized. Through Python each costs as much as a whole
call, so the entry uses the fields of the TensorImpl and its StorageImpl. Their places are found by experiment, and if
any experiment is not conclusive, Python does all the work.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

from supple.dtypes import itemsize
from supple.native.abi import WORD, DeviceType
from supple.native.python import OBJECT_WORDS, Known
from supple.runtime.machine import capsule_pointer, machine
from supple.runtime.tensor import Tensor, root_owner
from supple.runtime.threads import share_threads_with_torch

_PLAIN_KEYS = ("CPU", "ADInplaceOrView", "AutogradCPU", "AutocastCPU")
_IMPLEMENTATION_WORDS = 23  # of a TensorImpl that are searched. Its keys are in the last one in torch 2.11
_COUNTER_HALF_WORDS = 6
_STORAGE_WORDS = 10  # of a StorageImpl


class _ExchangeTable(ctypes.Structure):
    """DLPackExchangeAPI."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        *((name, ctypes.c_uint64) for name in ("previous", "allocate", "export", "wrap", "view")),
    )


def is_torch_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def has_tangent(value: object) -> bool:
    """Whether it is a dual tensor of forward-mode differentiation."""
    return is_torch_tensor(value) and sys.modules["torch"].autograd.forward_ad.unpack_dual(value).tangent is not None


@functools.cache
def connect() -> None:
    """Opens the quick path, if this torch allows it."""
    torch = sys.modules["torch"]
    share_threads_with_torch()
    with contextlib.suppress(AttributeError, RuntimeError, TypeError, ValueError), torch.inference_mode(False):
        capsule = torch.Tensor.__dlpack_c_exchange_api__
        exchange = _ExchangeTable.from_address(capsule_pointer(capsule, b"dlpack_exchange_api"))
        if exchange.major != 1 or not exchange.view:
            return
        for field, word in _find_resizing(torch).items():
            machine().teach_word(field, word)
        machine().teach_word(Known.TORCH_WRAP, exchange.wrap)
        machine().teach_word(Known.TORCH_VIEW, exchange.view)
        machine().teach_word(Known.TORCH_KEYS_WORD, _find_dispatch_keys(torch))
        keys = (torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)) for name in _PLAIN_KEYS)
        machine().teach_word(Known.TORCH_PLAIN_KEYS, functools.reduce(lambda a, b: a | b, keys).raw_repr())
        counter_word, version_offset = _find_version(torch)
        machine().teach_word(Known.TORCH_COUNTER_WORD, counter_word)
        machine().teach_word(Known.TORCH_VERSION_OFFSET, version_offset)
        machine().teach(Known.TORCH_FORWARD_AD, vars(torch.autograd.forward_ad))
        machine().teach(Known.TORCH_LEVEL_NAME, sys.intern("_current_level"))
        machine().teach(Known.TORCH_PARAMETER, torch.nn.Parameter)
        machine().teach(Known.TORCH_TENSOR, torch.Tensor)


def _implementation(tensor: Any) -> list[int]:
    if ctypes.c_uint64.from_address(id(tensor) + WORD * OBJECT_WORDS).value != tensor._cdata:
        raise ValueError("a tensor does not start with its implementation")
    return list((ctypes.c_uint64 * _IMPLEMENTATION_WORDS).from_address(tensor._cdata))


def _find_dispatch_keys(torch: Any) -> int:
    """The one word that holds the keys, for a plain and for a negated tensor."""
    plain = torch.empty(1, device="cpu")
    probes = (plain, torch._neg_view(plain))
    keys = tuple(torch._C._dispatch_keys(probe).raw_repr() for probe in probes)
    columns = zip(*map(_implementation, probes), strict=True)
    (found,) = (index for index, column in enumerate(columns) if column == keys)
    return found


def _find_version(torch: Any) -> tuple[int, int]:
    """The one word that views share, `data` does not, and inference tensors lack; and the place there that counts."""
    base = torch.empty(1, device="cpu")
    with torch.inference_mode():
        inference = torch.empty(1, device="cpu")
    probes = [inference, base.data, base, *(base.detach() for _ in range(4))]
    columns = enumerate(zip(*map(_implementation, probes), strict=True))
    (word,) = (at for at, (null, other, *shared) in columns if not null and other and len({0, other, *shared}) == 3)
    counter = (ctypes.c_uint32 * _COUNTER_HALF_WORDS).from_address(_implementation(base)[word])
    before = list(counter)
    increment_version(base)
    (place,) = (at for at, count in enumerate(counter) if count == before[at] + 1 == base._version)
    return word, 4 * place


def _find_resizing(torch: Any) -> dict[Known, int]:
    """The flag is the one byte that lending to NumPy clears. The allocator is the one word that storages of any size
    share, and that a storage from DLPack lacks."""
    own, larger = torch.empty(1, dtype=torch.uint8, device="cpu"), torch.empty(99, device="cpu")
    probes = own, larger, torch.from_dlpack(larger)
    storages = [(ctypes.c_uint64 * _STORAGE_WORDS).from_address(x.untyped_storage()._cdata) for x in probes]
    before = bytes(storages[0])
    own.numpy()
    (flag,) = (at for at, change in enumerate(zip(before, bytes(storages[0]), strict=True)) if change == (1, 0))
    (word,) = (at for at, (a, b, null) in enumerate(zip(*storages, strict=True)) if a == b != 0 and not null)
    return {
        Known.TORCH_STORAGE_WORD: _implementation(own).index(ctypes.addressof(storages[0])),
        Known.TORCH_RESIZABLE_OFFSET: flag,
        Known.TORCH_ALLOCATOR_WORD: word,
        Known.TORCH_ALLOCATOR: storages[0][word],
    }


def hide_from_dynamo(*functions: Callable[..., Any]) -> None:
    """Keeps `torch.compile` out of these and all that they call. It would trace their NumPy calls as torch's."""
    with contextlib.suppress(KeyError, AttributeError):
        frames = sys.modules["torch._C"]._dynamo.eval_frame
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        for function in functions:
            frames.set_code_exec_strategy(function.__code__, strategy)


def increment_version(tensor: object) -> None:
    sys.modules["torch"].autograd.graph.increment_version(tensor)


def can_hold(tensor: Tensor) -> bool:
    """Whether torch has the GPU that `tensor` is on."""
    return tensor.device.device_type == DeviceType.CUDA and bool(sys.modules["torch"].cuda.is_available())


def to_torch(tensor: Tensor) -> object:
    """`tensor` as a torch tensor. An alias of a torch tensor shares its storage, as any view does."""
    torch, owner = sys.modules["torch"], root_owner(tensor)
    if isinstance(owner, torch.UntypedStorage):
        offset, excess = divmod(tensor._data - owner.data_ptr(), itemsize(tensor.dtype))
        if not excess:
            return torch.empty(0, dtype=getattr(torch, tensor.dtype), device=owner.device).set_(
                owner, offset, tensor.shape
            )
    return torch.from_dlpack(tensor)
