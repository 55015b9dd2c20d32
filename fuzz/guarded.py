"""Tensors beside a page that cannot be touched, so that a read or a write past their end kills the process."""

import ctypes
import mmap

import torch

_PROT_NONE = 0

_libc = ctypes.CDLL(None, use_errno=True)


def guarded(x: torch.Tensor, *, at_start: bool = False) -> torch.Tensor:
    """A copy of a dense tensor, with its strides, that ends at such a page or else starts after one."""
    if not x.numel():
        return x.clone()
    room = x.nbytes + -x.nbytes % mmap.PAGESIZE
    memory = mmap.mmap(-1, room + 2 * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for page in (start, start + mmap.PAGESIZE + room):
        if _libc.mprotect(ctypes.c_void_p(page), ctypes.c_size_t(mmap.PAGESIZE), _PROT_NONE):
            raise OSError(ctypes.get_errno(), "mprotect failed")
    offset = mmap.PAGESIZE + (0 if at_start else room - x.nbytes)
    storage = torch.frombuffer(memory, dtype=x.dtype, count=x.numel(), offset=offset).untyped_storage()
    return torch.empty(0, dtype=x.dtype).set_(storage, 0, x.shape, x.stride()).copy_(x)
