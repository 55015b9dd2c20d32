"""Storage, the pool of arenas, and the region that a call's records come from.

Storage is reference-counted, with its header at the start of its own block. The call that allocates it holds the first
reference and chains it into a list, so the end of the call frees whatever is left. Results and callbacks take more.

Large workspace is an arena: a mapping on huge pages that returns to a pool. The pool is bounded in slots and in bytes,
serves a request only with an arena of about its size, and unmaps those that go unused: the larger, the sooner.

Results of middling size return to the pool too, since the heap would hand their pages to the system and fault them in
again at the next call. One is reused for exactly its size. A result that finds none frees all the idle ones.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from supple.native.abi import ALIGNMENT, WORD, ErrorKind, Storage, StorageKind
from supple.native.builder import I32, I64, NULL, PTR, VOID, Value, constant
from supple.native.routines import Body, Global, routine
from supple.native.state import Call, Setting, set_error, settings
from supple.native.systems import system
from supple.native.systems.base import LOCK_WORDS

MAX_IDLE_BYTES = 256 << 20
_SLOTS = 256
_STALE_BYTE_TICKS = 8 << 30  # an arena's size times its age. The clock ticks for each call and each arena returned.
_SMALLEST_ARENA = 128 << 10
_LARGEST_POOLED_RESULT = 64 << 20
_HUGE_PAGE = 2 << 20
_LARGEST = 1 << 56  # more than any machine has, and far from overflow
_HEADER_BYTES = WORD * len(Storage)
_REGION_BYTES = 32 << 10


class Pool(IntEnum):
    MUTEX = 0
    CLOCK = LOCK_WORDS
    SLOTS = LOCK_WORDS + 1


_pool = Global("supple_arenas", Pool.SLOTS + _SLOTS)


@routine(PTR, PTR, I64, I64, exported=True)
def allocate(f: Body, context: Value, size: Value, kind: Value) -> None:
    found = f.variable(NULL)
    is_workspace = f.equal(kind, StorageKind.WORKSPACE)
    with f.if_(f.compare("ult", size, _LARGEST), likely=True):
        with f.if_else(f.compare("uge", size, _SMALLEST_ARENA)) as branches:
            with branches.then, f.if_else(is_workspace) as kinds:
                with kinds.then:
                    found.set(_take_arena(f, f.round_up(size, _HUGE_PAGE)))
                with kinds.otherwise:
                    found.set(_take_result(f, size))
            with branches.otherwise:
                found.set(_take_heap(f, size))
    storage = found.get()
    with f.if_(f.equal(storage, 0), likely=False):
        set_error(f, context, ErrorKind.MEMORY, "cannot allocate {bytes}", size)
        f.ret(NULL)
    head, following = f.field(context, Call.STORAGE), f.pointer(context, Call.STORAGE)
    f.fill(storage, {Storage.KIND: kind, Storage.REFERENCES: 1, Storage.NEXT: following, Storage.LINK: head})
    with f.if_(f.differ(following, 0)):
        f.set(following, Storage.LINK, f.field(storage, Storage.NEXT))
    f.store(storage, head)
    with f.if_(f.and_(is_workspace, f.differ(f.word(settings(f), Setting.POISON), 0)), likely=False):
        f.call("memset", PTR, f.pointer(storage, Storage.DATA), constant(I32, 0xFF), size)
    f.ret(storage)


@routine(VOID, PTR, PTR, exported=True)
def release(f: Body, context: Value, storage: Value) -> None:
    link, following = f.pointer(storage, Storage.LINK), f.pointer(storage, Storage.NEXT)
    f.store(following, link)
    with f.if_(f.differ(following, 0)):
        f.set(following, Storage.LINK, link)
    drop(f, storage)


@routine(VOID, PTR, rare=True)
def drop(f: Body, storage: Value) -> None:
    """Gives up one reference. Any thread may."""
    with f.if_(f.differ(f.word(storage, Storage.REFERENCES, "acquire"), 1)):
        f.ret_if(f.differ(f.atomic("sub", f.field(storage, Storage.REFERENCES), 1), 1))
    with f.if_(f.equal(f.word(storage, Storage.CAPACITY), 0)):
        f.call("free", VOID, storage)
        f.ret()
    _return_to_pool(f, storage)


@routine(PTR, PTR, I64, exported=True)
def record(f: Body, context: Value, words: Value) -> None:
    size = f.mul(words, WORD)
    room = f.sub(f.word(context, Call.RECORDS_END), f.word(context, Call.RECORDS))
    with f.if_(f.compare("ugt", size, room), likely=False):
        f.ret_if(f.equal(_extend_region(f, context, f.add(size, _REGION_BYTES)), 0), NULL)
    start = f.pointer(context, Call.RECORDS)
    f.set(context, Call.RECORDS, f.gep(start, size))
    f.ret(start)


@routine(PTR, PTR, I64, rare=True)
def _extend_region(f: Body, context: Value, size: Value) -> None:
    start = f.pointer(f.require(allocate(f, context, size, StorageKind.RESULT)), Storage.DATA)
    f.fill(context, {Call.RECORDS: start, Call.RECORDS_END: f.gep(start, size)})
    f.ret(start)


@routine(PTR, I64)
def _take_heap(f: Body, size: Value) -> None:
    storage = f.require(f.call("malloc", PTR, f.add(size, _HEADER_BYTES + ALIGNMENT)))
    data = f.align(f.gep(storage, _HEADER_BYTES), ALIGNMENT)
    f.fill(storage, {Storage.DATA: data, Storage.CAPACITY: 0})
    with f.if_(f.compare("uge", size, 2 * _HUGE_PAGE), likely=False):
        system(f).prefer_huge_pages(f, f.align(data, _HUGE_PAGE), f.sub(size, _HUGE_PAGE))
    f.ret(storage)


@routine(PTR, I64, rare=True)
def _take_result(f: Body, size: Value) -> None:
    taken = f.variable(NULL)
    with _locked(f):
        with _idle_blocks(f) as (slot, block):
            fits = f.and_(f.not_(_is_arena(f, block)), f.equal(f.word(block, Storage.CAPACITY), size))
            with f.if_(f.and_(fits, f.equal(taken.get(), 0))):
                taken.set(block)
                f.store(NULL, slot)
        with f.if_(f.equal(taken.get(), 0)), _idle_blocks(f) as (slot, block), f.if_(f.not_(_is_arena(f, block))):
            f.store(NULL, slot)
            _discard(f, block)
    f.ret_if(f.differ(taken.get(), 0), taken.get())
    storage = f.require(_take_heap(f, size))
    f.set(storage, Storage.CAPACITY, f.select(f.compare("ule", size, _LARGEST_POOLED_RESULT), size, 0))
    f.ret(storage)


def _is_arena(f: Body, block: Value) -> Value:
    return f.equal(f.word(block, Storage.KIND), StorageKind.WORKSPACE)


@routine(PTR, I64, rare=True)
def _take_arena(f: Body, size: Value) -> None:
    """The smallest idle arena that fits, or a new one. One more huge page holds the header and aligns the data."""
    capacity = f.add(size, _HUGE_PAGE)
    best, best_slot = f.variable(f.mul(capacity, 4)), f.variable(NULL)
    taken = f.variable(NULL)
    with _locked(f):
        with _idle_blocks(f) as (slot, arena), f.if_(_is_arena(f, arena)):
            offered = f.word(arena, Storage.CAPACITY)
            with f.if_(f.and_(f.compare("uge", offered, capacity), f.compare("ult", offered, best.get()))):
                best.set(offered)
                best_slot.set(slot)
        with f.if_(f.differ(best_slot.get(), 0)):
            taken.set(f.load(PTR, best_slot.get()))
            f.store(NULL, best_slot.get())
    f.ret_if(f.differ(taken.get(), 0), taken.get())
    storage = f.require(system(f).map_pages(f, capacity))
    data = f.align(f.gep(storage, _HEADER_BYTES), _HUGE_PAGE)
    system(f).prefer_huge_pages(f, data, size)
    f.fill(storage, {Storage.DATA: data, Storage.CAPACITY: capacity})
    f.ret(storage)


@routine(VOID, PTR, rare=True)
def _return_to_pool(f: Body, storage: Value) -> None:
    surplus = f.variable(storage)
    with _locked(f):
        idle_bytes = _age(f, f.cast("zext", _is_arena(f, storage), I64))
        f.set(storage, Storage.LAST_USE, f.word(_pool(f), Pool.CLOCK))
        with f.if_(f.compare("ule", f.add(idle_bytes, f.word(storage, Storage.CAPACITY)), MAX_IDLE_BYTES)):
            with f.for_range(Pool.SLOTS, Pool.SLOTS + _SLOTS) as loop:
                with f.if_(f.equal(f.pointer(_pool(f), loop.index), 0)):
                    f.set(_pool(f), loop.index, surplus.get())
                    surplus.set(NULL)
    with f.if_(f.differ(surplus.get(), 0)):
        _discard(f, storage)


@routine(VOID, I64, rare=True, exported=True)
def age_arenas(f: Body, calls: Value) -> None:
    """For the host to call now and then, so that arenas also go stale while only small calls are made."""
    with _locked(f):
        _age(f, calls)


@routine(I64, I64)
def _age(f: Body, ticks: Value) -> None:
    """Advances the clock, discards the stale blocks, and gives the bytes of the rest."""
    now, idle_bytes = f.add(f.word(_pool(f), Pool.CLOCK), ticks), f.variable(0)
    f.set(_pool(f), Pool.CLOCK, now)
    with _idle_blocks(f) as (slot, arena):
        held = f.mul(f.sub(now, f.word(arena, Storage.LAST_USE)), f.word(arena, Storage.CAPACITY))
        with f.if_else(f.compare("ugt", held, _STALE_BYTE_TICKS)) as branches:
            with branches.then:
                f.store(NULL, slot)
                _discard(f, arena)
            with branches.otherwise:
                idle_bytes.set(f.add(idle_bytes.get(), f.word(arena, Storage.CAPACITY)))
    f.ret(idle_bytes.get())


@routine(VOID)
def reset_arenas(f: Body) -> None:
    """At the start, and in a forked child, whose parent may have held the lock. The slots are valid at any instant."""
    system(f).reset_lock(f, f.field(_pool(f), Pool.MUTEX))


@routine(VOID, PTR, rare=True)
def _discard(f: Body, block: Value) -> None:
    with f.if_(_is_arena(f, block)):
        system(f).unmap_pages(f, block, f.word(block, Storage.CAPACITY))
        f.ret()
    f.call("free", VOID, block)


@contextmanager
def _locked(f: Body) -> Iterator[None]:
    system(f).lock(f, f.field(_pool(f), Pool.MUTEX))
    yield
    system(f).unlock(f, f.field(_pool(f), Pool.MUTEX))


@contextmanager
def _idle_blocks(f: Body) -> Iterator[tuple[Value, Value]]:
    with f.for_range(Pool.SLOTS, Pool.SLOTS + _SLOTS) as loop:
        slot = f.field(_pool(f), loop.index)
        arena = f.load(PTR, slot)
        with f.if_(f.differ(arena, 0)):
            yield slot, arena
