"""Tells whether stretches of memory have been written to, whoever wrote and by whatever route.

Linux 6.7 keeps that for each page. Pages that are registered with a userfaultfd in its asynchronous mode can be
write-protected such that the first write only lifts the protection, with no signal and no thread to answer it. The
ioctl PAGEMAP_SCAN lists the pages where that has happened; see PAGEMAP_SCAN(2const) and ioctl_userfaultfd(2).

A stretch shares its first and last page with its neighbours on the heap. So its two ends are compared with a copy
instead, and so is all of a short stretch, on any system.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import struct
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator

from supple.native.systems import at_fork, host_platform

if sys.platform == "linux":
    import fcntl
    import resource

_LONGEST_COMPARED = 4 * mmap.PAGESIZE

_USERFAULTFD = {"x86_64-linux": 323, "aarch64-linux": 282}  # the number of the system call
_USER_MODE_ONLY = 1  # needs no privilege
_UFFD_API, _FEATURE_WP_ASYNC, _REGISTER_MODE_WP = 0xAA, 1 << 15, 1 << 1
_UFFDIO_API, _UFFDIO_REGISTER, _UFFDIO_UNREGISTER = 0xC018AA3F, 0xC020AA00, 0x8010AA01
_PAGEMAP_SCAN, _SCAN_WP_MATCHING, _SCAN_CHECK_WPASYNC, _PAGE_IS_WRITTEN = 0xC0606610, 1 << 0, 1 << 1, 1 << 1
_MADV_POPULATE_READ = 22


class _Scan(ctypes.Structure):
    """pm_scan_arg."""

    _fields_ = tuple(
        (name, ctypes.c_uint64)
        for name in (
            *("size", "flags", "start", "end", "walk_end", "vec", "vec_len", "max_pages"),
            *("category_inverted", "category_mask", "category_anyof_mask", "return_mask"),
        )
    )


class _PageTable:
    """The kernel's record of writes by this process. Raises OSError where there is none, or it is not allowed."""

    def __init__(self) -> None:
        if (number := _USERFAULTFD.get(host_platform())) is None:
            raise OSError("only Linux keeps such a record")
        self._libc = ctypes.CDLL(None, use_errno=True)
        if (faults := self._libc.syscall(number, os.O_CLOEXEC | _USER_MODE_ONLY)) < 0:
            raise OSError(ctypes.get_errno(), "there is no userfaultfd")
        self._faults = _descriptor(self, faults)
        fcntl.ioctl(self._faults, _UFFDIO_API, struct.pack("3Q", _UFFD_API, _FEATURE_WP_ASYNC, 0))
        self._pagemap = _descriptor(self, os.open("/proc/self/pagemap", os.O_RDONLY))

    def protect(self, pages: range) -> list[range]:
        """Starts the record of `pages` afresh, and gives those that it had as written, or did not have."""
        # Once they are registered, the pages of a file would be mapped one fault at a time.
        self._libc.madvise(ctypes.c_void_p(pages.start), ctypes.c_size_t(len(pages)), _MADV_POPULATE_READ)
        fcntl.ioctl(self._faults, _UFFDIO_REGISTER, struct.pack("4Q", pages.start, len(pages), _REGISTER_MODE_WP, 0))
        return list(self._written(pages, _SCAN_WP_MATCHING))

    def release(self, pages: range) -> None:
        with contextlib.suppress(OSError):  # they may be unmapped by now
            fcntl.ioctl(self._faults, _UFFDIO_UNREGISTER, struct.pack("2Q", pages.start, len(pages)))

    def is_written(self, pages: range) -> bool:
        try:
            return any(self._written(pages))
        except OSError:  # they have been mapped anew
            return True

    def _written(self, pages: range, flags: int = 0) -> Iterator[range]:
        run = (ctypes.c_uint64 * 3)()  # page_region
        scan = _Scan(ctypes.sizeof(_Scan), flags | _SCAN_CHECK_WPASYNC, pages.start, pages.stop)
        scan.vec, scan.vec_len = ctypes.addressof(run), 1
        scan.category_mask = scan.return_mask = _PAGE_IS_WRITTEN
        while scan.start < scan.end and fcntl.ioctl(self._pagemap, _PAGEMAP_SCAN, scan):
            yield range(run[0], run[1])
            scan.start = run[1]


def _descriptor(owner: object, number: int) -> int:
    weakref.finalize(owner, os.close, number).atexit = False
    return number


def _overlap(some: Iterable[range], pages: range) -> bool:
    return any(other.start < pages.stop and pages.start < other.stop for other in some)


def _shared_mappings() -> list[range]:
    """Another process may write to these, through a page table of its own."""
    with open("/proc/self/maps", "rb") as lines:
        mappings = [line.split()[:2] for line in lines]
    return [range(*(int(end, 16) for end in ends.split(b"-"))) for ends, rights in mappings if rights.endswith(b"s")]


class Watch:
    """Watches the stretches of addresses that it can, from now on. They must stay mapped while it is asked."""

    def __init__(self, stretches: Iterable[range]) -> None:
        self._compared: list[ctypes.Array[ctypes.c_char]] = []
        self._pages: list[range] = []
        self._is_written, self._faults = False, -1
        with _process.lock:
            _process.watches.add(self)
            weakref.finalize(self, _process.release, self._pages).atexit = False
            shared = _shared_mappings() if _process.open() else None
            self.covered = [self._add(stretch, shared) for stretch in stretches]
            """For each stretch, whether it is watched."""
        self._contents = b"".join(self._compared)

    def _add(self, stretch: range, shared: list[range] | None) -> bool:
        compared = [stretch]
        if len(stretch) > _LONGEST_COMPARED:
            pages = range(stretch.start + -stretch.start % mmap.PAGESIZE, stretch.stop - stretch.stop % mmap.PAGESIZE)
            if shared is None or _overlap(shared, pages) or not self._protect(pages):
                return False
            compared = [range(stretch.start, pages.start), range(pages.stop, stretch.stop)]
        self._compared += [(ctypes.c_char * len(part)).from_address(part.start) for part in compared if part]
        return True

    def _protect(self, pages: range) -> bool:
        assert _process.table
        self._pages.append(pages)  # first, or the end of another watch could release them meanwhile
        try:
            written = _process.table.protect(pages)
        except OSError:
            self._pages.pop()
            return False
        # The kernel has now forgotten these writes, which other watches may have yet to ask about.
        for other in _process.watches:
            if other is not self and any(_overlap(other._pages, run) for run in written):
                other._is_written = True
        return True

    def saw_a_write(self) -> bool:
        return self._pages_are_written() or b"".join(self._compared) != self._contents

    def _pages_are_written(self) -> bool:
        if self._pages and not self._is_written:
            # The first write to a page counts as a fault, and a warm process has few.
            usage = resource.getrusage(resource.RUSAGE_SELF)
            if (faults := usage.ru_minflt + usage.ru_majflt) != self._faults:
                with _process.lock:
                    table = _process.table
                    self._is_written |= table is None or any(map(table.is_written, self._pages))
                    self._faults = faults
        return self._is_written


class _Process:
    """A page has one record, however many watches cover it."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.watches: weakref.WeakSet[Watch] = weakref.WeakSet()
        self.table: _PageTable | None = None
        at_fork(before=self._before_fork, after_in_parent=self.lock.release, after_in_child=self._in_child)

    def open(self) -> _PageTable | None:
        with contextlib.suppress(OSError):
            self.table = self.table or _PageTable()
        return self.table

    def release(self, unwatched: list[range]) -> None:
        with self.lock:
            for pages in unwatched:
                if self.table and not any(_overlap(watch._pages, pages) for watch in self.watches):
                    self.table.release(pages)

    def _before_fork(self) -> None:
        self.lock.acquire()
        for watch in self.watches:
            watch._pages_are_written()

    def _in_child(self) -> None:
        """A child inherits no record, and the descriptors that it does inherit speak of the parent's memory."""
        self.table = None
        for watch in self.watches:
            watch._faults = -1
            if watch._pages and not watch._is_written and (table := self.open()):
                with contextlib.suppress(OSError):  # pages that are left out count as written
                    for pages in watch._pages:
                        table.protect(pages)
        self.lock.release()


_process = _Process()
