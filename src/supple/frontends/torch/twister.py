"""Dropout's masks from native code, bit for bit those that PyTorch's generator gives one at a time.

That generator is the Mersenne Twister. Each of its words follows from ones at least 227 places earlier, so it runs in
vectors. A mask's element compares 53 bits of two words with the probability. The state is read from the generator and
written back. Builds that draw otherwise, as those with MKL may, fail a trial and keep their own way.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch

from supple import ops
from supple.arith import Symbol
from supple.build import compile_for_calls
from supple.ir.builder import Bindings
from supple.ir.expr import Block, Function, Global, Var
from supple.ir.module import Module
from supple.ir.types import TensorType, TupleType
from supple.kernel.expr import Buffer, Expr
from supple.kernel.loops import Loops
from supple.kernel.scalar import cast, select
from supple.kernel.stmt import Kernel
from supple.nodes import Attrs
from supple.target import Target

_WORDS, _MIDDLE = 624, 397
_BLOCK = _WORDS // 2  # elements of a mask from one turn of the state
_FEWEST_BLOCKS = 32
_STATE = np.dtype([("seed", "u8"), ("left", "i4"), ("seeded", "i4"), ("next", "u8"), ("words", "u8", _WORDS)])


def _tempered(word: Expr) -> Expr:
    word = word ^ (word >> 11)
    word = word ^ ((word << 7) & 0x9D2C5680)
    word = word ^ ((word << 15) & 0xEFC60000)
    return word ^ (word >> 18)


def _kernel(state: Buffer, settings: Buffer, mask: Buffer) -> Kernel:
    """`settings` holds how many words of the state are used up, and the bound on the 53 bits."""
    loops = Loops(["blocks"])
    words, drawn = loops.allocate("words", (2 * _WORDS,), "uint32"), loops.allocate("drawn", (_WORDS,), "uint32")
    used = loops.let_index("used", settings[0], 0, _WORDS + 1)
    with loops.loop("i", _WORDS, "vectorized") as at:
        loops.store(words, at, state[at])
    with loops.loop("block", mask.shape[0]) as block:
        for first in range(0, _WORDS, run := _WORDS // 3):
            with loops.loop("i", first + run, "vectorized", first) as at:
                mixed = (words[at] & 0x80000000) | (words[at + 1] & 0x7FFFFFFF)
                shifted = words[at + _MIDDLE] ^ (mixed >> 1)
                loops.store(words, at + _WORDS, select((mixed & 1) > 0, shifted ^ 0x9908B0DF, shifted))
        with loops.loop("i", _WORDS, "vectorized") as at:
            loops.store(drawn, at, _tempered(words[used + at]))
        with loops.loop("i", _BLOCK, "vectorized") as at:
            high, low = cast(drawn[2 * at] & 0x1FFFFF, "int64"), cast(drawn[2 * at + 1], "int64")
            loops.store(mask, (block, at), ((high << 32) | low) < settings[1])
        with loops.loop("i", _WORDS, "vectorized") as at:
            loops.store(words, at, words[at + _WORDS])
    with loops.loop("i", _WORDS, "vectorized") as at:
        loops.store(state, at, words[at])
    return Kernel((state, settings, mask), loops.finish(), Attrs(in_bounds=True, scheduled=True), private=True)


@cache
def _native() -> Callable[..., Any]:
    shapes = {"state": (_WORDS,), "settings": (2,), "mask": (Symbol("blocks"), _BLOCK)}
    buffers = [Buffer(*x, dtype) for x, dtype in zip(shapes.items(), ("uint32", "int64", "bool"), strict=True)]
    params, bindings = tuple(Var(x.name, TensorType(x.shape, x.dtype)) for x in buffers), Bindings()
    written = TupleType((params[0].type, params[2].type))
    result = bindings.emit(ops.call_tir_inplace(Global("twist"), params, (0, 2), written))
    main = Function(params, Block(tuple(bindings.items), result), written)
    return compile_for_calls(Module({"main": main, "twist": _kernel(*buffers)}), Target("llvm"), None, None)["main"]


def _fill(mask: torch.Tensor, probability: float, generator: torch.Generator) -> torch.Tensor:
    before, flat = generator.get_state(), mask.view(-1)
    after, whole = before.clone(), len(flat) // _BLOCK * _BLOCK
    (state,) = after.numpy()[: _STATE.itemsize].view(_STATE)
    words, settings = state["words"].astype(np.uint32), [_WORDS + 1 - state["left"], math.ceil(probability * 2**53)]
    if not 0 <= settings[0] <= _WORDS:
        return mask.bernoulli_(probability, generator=generator)
    _native()(words, np.array(settings, np.int64), flat[:whole].view(-1, _BLOCK).numpy())
    state["words"] = words
    if not torch.equal(generator.get_state(), before):  # another thread has drawn meanwhile
        return mask.bernoulli_(probability, generator=generator)
    generator.set_state(after)
    flat[whole:].bernoulli_(probability, generator=generator)
    return mask


@cache
def draws_as_eager() -> bool:
    own, theirs, mask = (
        torch.Generator(),
        torch.Generator(),
        torch.empty(5 * _BLOCK + 1, dtype=torch.bool, device="cpu"),
    )
    try:
        found = _fill(mask.clone(), 0.5, own)
    except (RuntimeError, ValueError):  # a state of another form
        return False
    return torch.equal(found, mask.bernoulli_(0.5, generator=theirs)) and torch.equal(
        own.get_state(), theirs.get_state()
    )


def bernoulli(like: torch.Tensor, p: float) -> torch.Tensor:
    """What `aten.bernoulli.p` gives."""
    if like.numel() < _FEWEST_BLOCKS * _BLOCK or not like.is_contiguous() or not 0 <= p <= 1 or not draws_as_eager():
        return torch.bernoulli(like, p)
    return _fill(torch.empty_like(like, dtype=torch.bool), p, torch.default_generator).to(like.dtype)
