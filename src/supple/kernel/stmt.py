"""Statements and kernels.

A kernel's body mixes two styles. A `Stage` says what each element of a buffer is, and leaves the loops to a schedule;
stages are what fusion works on. The other statements are loops as written. `Let` and `Allocate` are in scope until the
end of the body that holds them.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from supple.arith import Symbol
from supple.kernel.expr import Buffer, Expr, Var
from supple.nodes import NO_ATTRS, Attrs

LoopKind: TypeAlias = Literal["serial", "parallel", "vectorized", "unrolled", "block", "thread"]


@dataclass(frozen=True)
class Stage:
    """`buffer[indices] = value` at every point of `axes`, in any order. Each element is written exactly once.

    The axes start at 0. The value does not read `buffer`.
    """

    buffer: Buffer
    axes: tuple[Symbol, ...]
    indices: tuple[Expr, ...]
    value: Expr


@dataclass(frozen=True)
class For:
    """A loop over the range of `index`, in steps of one. Parallel and vectorized iterations are independent.

    On a GPU, a "block" loop around a "thread" loop is one launch. Blocks are independent, and the threads of one block
    run side by side. A launch sees all that earlier ones wrote.
    """

    index: Symbol
    body: Body
    kind: LoopKind = "serial"


@dataclass(frozen=True)
class While:
    condition: Expr
    body: Body


@dataclass(frozen=True)
class If:
    condition: Expr
    then: Body
    otherwise: Body = ()


@dataclass(frozen=True)
class Store:
    """Indices and mask are as in `Load`. A value of many lanes goes to consecutive elements from a one-lane offset."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr
    mask: Expr | None = None


@dataclass(frozen=True)
class Let:
    """Names a value. An int64 value may be named by a symbol, whose bounds are then taken on trust."""

    name: Var | Symbol
    value: Expr


@dataclass(frozen=True)
class Allocate:
    """Memory of unspecified content. Only "local" and "shared" buffers are allocated inside loops."""

    buffer: Buffer


@dataclass(frozen=True)
class Evaluate:
    """Runs the checks of `value`."""

    value: Expr


@dataclass(frozen=True)
class Prefetch:
    """A hint to bring an element into the second-level cache. The offset may lie outside the buffer."""

    buffer: Buffer
    offset: Expr


@dataclass(frozen=True)
class Barrier:
    """Waits for all threads of the block, which must all come here, and which then see each other's writes.

    In a launch that loads tiles, a vectorized copy from global into shared memory is complete only after a barrier, and
    not even then if it began after the barrier that lies `behind` barriers back.
    """

    behind: int = 0


@dataclass(frozen=True)
class TileProduct:
    """Adds the product of a 16x16 and a 16x8 matrix of halves to a 16x8 one of float32, on a GPU's tensor cores.

    All 32 threads of a warp must come here. Each gives 8 elements of the `left` matrix and 4 of the `right` one, and
    has 4 of the sum in its local `buffer`, from `offset` on. They are those of PTX's `mma.m16n8k16`, in its order.
    Bytes make a product that is twice as deep, with twice the elements, and a sum of int32.
    """

    buffer: Buffer
    offset: Expr
    left: tuple[Expr, ...]
    right: tuple[Expr, ...]


@dataclass(frozen=True)
class TileLoad:
    """PTX's `ldmatrix.x4`, which a whole warp runs. Each thread names a row of 16 bytes by its first element, `source`.

    Eight threads thus name each of four matrices. Thread `t` gets word `t % 4` of row `t // 4` of each, in its local
    `buffer` from `offset` on. With `is_transposed`, each matrix of halves is transposed first.
    """

    buffer: Buffer
    offset: Expr
    source: Expr
    is_transposed: bool


@dataclass(frozen=True)
class Exchange:
    """Stores in a local `buffer` the `value` of the thread whose number differs in the bits of `distance`. A whole warp
    runs it."""

    buffer: Buffer
    offset: Expr
    value: Expr
    distance: int


InWarp: TypeAlias = TileProduct | TileLoad | Exchange
Stmt: TypeAlias = Stage | For | While | If | Store | Let | Allocate | Evaluate | Prefetch | Barrier | InWarp
Body: TypeAlias = tuple[Stmt, ...]


@dataclass(frozen=True)
class Kernel:
    """A loop-level function in destination-passing style: inputs, then outputs, then scalars.

    A symbol that is no parameter takes its value from the shapes of the buffers. The compiler reads these attributes:

    - "in_bounds": every access is proved or checked already, given that the buffers have their stated shapes.
    - "scheduled": the loops are final, and are right only if no written buffer overlaps another.
    - "when_disjoint": the name of a scheduled kernel to run instead, where the arguments of a call do not overlap.
    - "reshape": it copies its one input to its one output in order, so a call may become an alias.
    - "operators", "flops" and "bytes": what it computes and how much that takes, for the profiler.
    - "rules", "methods" and "missed": how it was scheduled, for `explain`.
    """

    params: tuple[Buffer | Symbol | Var, ...]
    body: Body
    attrs: Attrs = NO_ATTRS
    private: bool = False

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return tuple(param for param in self.params if isinstance(param, Buffer))

    def script(self, name: str = "main") -> str:
        """Its text, which `supple.script.parse` reads back."""
        from supple.script.printer import to_script

        return to_script(self, name)

    def __repr__(self) -> str:
        return f"<kernel of {', '.join(param.name for param in self.params)}>"

    def with_attr(self, name: str, value: Any) -> Kernel:
        return replace(self, attrs=self.attrs | {name: value})

    def noting(self, **entries: Iterable[str]) -> Kernel:
        """With more entries in the attributes that are lists of text."""
        lists = {name: tuple(dict.fromkeys((*self.attrs.get(name, ()), *more))) for name, more in entries.items()}
        return replace(self, attrs=self.attrs | {name: texts for name, texts in lists.items() if texts})
