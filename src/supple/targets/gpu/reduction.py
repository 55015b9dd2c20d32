"""Reductions that a team of threads shares, which include products of a matrix and a vector.

Each member accumulates every so-manyth vector of terms. The members of a warp are combined through their registers
where they can be, and otherwise by a tree in shared memory. A block holds several teams. Neighbouring threads belong to
one team if the terms are consecutive in memory, and else to neighbouring teams, so that a warp reads whole lines either
way. A long reduction with few results is first cut into parts.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from supple import arith, dtypes
from supple.arith import Dim, Symbol
from supple.kernel.axes import strides
from supple.kernel.expr import Expr, Reduce
from supple.kernel.loops import Loops
from supple.kernel.operands import dot_operands
from supple.kernel.reduction import Accumulator, store
from supple.kernel.scalar import apply, as_expr, cast, if_then_else
from supple.kernel.stmt import Stage
from supple.kernel.walk import reductions, replace_nodes, substitute
from supple.targets.gpu.dialects import VECTOR_BYTES
from supple.targets.gpu.grid import barrier, below, enough_for, exchange, in_vectors, launch, point, size_of
from supple.targets.gpu.machine import GPU, WARP

_FEW_TERMS = 32
_MANY_RESULTS = 1 << 16  # threads that fill a GPU by themselves
_FEW_RESULTS, _PARTS, _LONG = 32, 128, 1 << 16


@dataclass(frozen=True)
class Team:
    """The thread `thread` of a block is member `member` of `size`, whose threads are `spacing` apart."""

    thread: Dim
    threads: int
    size: int
    spacing: int = 1
    has_warps: bool = False

    @property
    def member(self) -> Dim:
        return self.thread // self.spacing % self.size

    @property
    def leader(self) -> Dim:
        return self.thread - self.member * self.spacing

    @property
    def is_leader(self) -> Expr:
        return below(self.member, 1)


def can_share(stage: Stage) -> bool:
    """Whether the stage has reductions, and each runs over a box that is the same for all its elements."""
    found = reductions(stage.value)
    axes = [axis for node in found for axis in node.axes]
    return (
        bool(found)
        and all(node.op != "softmax_mean" and not reductions(*node.args) for node in found)
        and all(axis.start == 0 and arith.symbols(axis.extent).isdisjoint([*stage.axes, *axes]) for axis in axes)
        and all(arith.prove_le(0, axis.extent) for axis in axes)
    )


def team_size(node: Reduce, gpu: GPU) -> int:
    return enough_for(arith.ceildiv(size_of(node.axes), 2 * _lanes(node)), gpu.threads)


def _lanes(node: Reduce) -> int:
    """The terms that a member takes at once: a vector of a product's narrower operand, or as many as it decodes."""
    sizes = (1 if x.is_decoded else dtypes.itemsize(x.codes.dtype) for x in dot_operands(node) or ())
    return VECTOR_BYTES // min([4, *sizes])


def store_together(loops: Loops, stage: Stage, at: dict[Symbol, Dim], team: Team, is_needed: Expr) -> None:
    """Computes and writes one element. All threads of the block come here, even where their team has no element."""
    value = substitute(stage.value, at)
    value = replace_nodes(value, {node: _reduce(loops, node, team, is_needed) for node in reductions(value)})
    with loops.when(is_needed & team.is_leader):
        store(loops, replace(stage, value=value), at)


def _reduce(loops: Loops, node: Reduce, team: Team, is_needed: Expr) -> Expr:
    own = Accumulator.allocate(loops, node, 1, sharing=team.size)
    own.start(loops, 0)
    lanes = _lanes(node) if team.spacing == 1 else 1
    with loops.when(is_needed), in_vectors(loops, node.axes, team.member, team.size, lanes) as term:
        own.add(loops, 0, [substitute(node.args[0], point(node.axes, term))], term)
    is_one_word = [dtypes.itemsize(buffer.dtype) for buffer in own.state] == [4]
    if is_one_word and team.has_warps and team.spacing == 1 and team.threads % WARP == 0:
        return _combine_in_warps(loops, own, team)
    shared = tuple(loops.allocate("partial", (team.threads,), buffer.dtype, "shared") for buffer in own.state)
    for partial, buffer in zip(shared, own.state, strict=True):
        loops.store(partial, team.thread, buffer[0])
    tree, distance = Accumulator(node, shared), team.size
    while distance := distance // 2:
        barrier(loops)
        with loops.when(below(team.member, distance)):
            _combine(loops, tree, team.thread, team.thread + distance * team.spacing)
    return tree.result(team.thread)


def _combine_in_warps(loops: Loops, own: Accumulator, team: Team) -> Expr:
    (state,), warps = own.state, team.size // WARP
    for shift in range(min(team.size, WARP).bit_length() - 1):
        own.add(loops, 0, [exchange(loops, state[0], 1 << shift)])
    if warps > 1:
        partial = loops.allocate("partial", (team.threads // WARP,), state.dtype, "shared")
        with loops.when(below(team.thread % WARP, 1)):
            loops.store(partial, team.thread // WARP, state[0])
        barrier(loops)
        with loops.when(team.is_leader), loops.loop("warp", warps, "unrolled", 1) as warp:
            own.add(loops, 0, [partial[team.thread // team.size * warps + warp]])
    return own.result(0)


def _combine(loops: Loops, tree: Accumulator, slot: Dim, other: Dim) -> None:
    if tree.node.op not in ("argmax", "argmin"):
        tree.add(loops, slot, [tree.state[0][other]])
        return
    values, positions = tree.state
    own, theirs = values[slot], values[other]

    def beats(a: Expr, b: Expr) -> Expr:
        return ~(a <= b if tree.node.op == "argmax" else b <= a) & apply("eq", b, b)

    # Members take turns, so the lower one need not hold the earlier of two equal extremes.
    with loops.when(beats(theirs, own) | (~beats(own, theirs) & (positions[other] < positions[slot]))):
        loops.store(values, slot, theirs)
        loops.store(positions, slot, positions[other])


def _reads_along(stage: Stage) -> bool:
    """Whether more loads jump from one result to the next than from one term to the next."""
    along = across = 0
    for node in reductions(stage.value):
        along += sum(step != 1 for axis in node.axes[-1:] for step in strides(node.args[0], axis))
        across += sum(step != 1 for axis in stage.axes[-1:] for step in strides(node.args[0], axis))
    return not stage.axes or along <= across


def schedule_reduction(loops: Loops, stage: Stage, gpu: GPU) -> bool:
    """Writes nothing, and says so, if a thread for each element would do as well."""
    if not can_share(stage):
        return False
    found, results = reductions(stage.value), size_of(stage.axes)
    if all(arith.prove_le(size_of(node.axes), _FEW_TERMS) for node in found):
        return False
    if not _reads_along(stage) and arith.prove_le(_MANY_RESULTS, results):
        return False
    match found:
        case [Reduce("sum" | "prod" | "max" | "min", axes) as node] if arith.prove_le(results, _FEW_RESULTS):
            if not arith.prove_lt(size_of(axes), _LONG):
                stage = _reduce_parts(loops, stage, node, gpu)
    launch_teams(loops, stage, gpu)
    return True


def launch_teams(loops: Loops, stage: Stage, gpu: GPU) -> None:
    results, is_along = size_of(stage.axes), _reads_along(stage)
    size = max(team_size(node, gpu) for node in reductions(stage.value))
    if not is_along:
        size = min(size, gpu.threads // enough_for(results, WARP))
    teams = enough_for(results, gpu.threads // size)
    with launch(loops, [arith.ceildiv(results, teams)], teams * size) as ((block,), thread):
        team = Team(thread, teams * size, size, 1 if is_along else teams, gpu.has_warps)
        result = block * teams + (thread // size if is_along else thread % teams)
        store_together(loops, stage, point(stage.axes, result), team, below(result, results))


def _reduce_parts(loops: Loops, stage: Stage, node: Reduce, gpu: GPU) -> Stage:
    """Reduces a fixed number of parts, and gives the stage that combines them."""
    terms, dtype = size_of(node.axes), dtypes.widened(node.dtype)
    parts = loops.allocate("parts", (_PARTS, *(axis.extent for axis in stage.axes)), dtype, "global")
    share = arith.ceildiv(terms, _PARTS)
    part, step = Symbol(loops.names.fresh("part"), 0, _PARTS), Symbol(loops.names.fresh("step"), 0, share)
    term = part * share + step
    value = cast(substitute(node.args[0], point(node.axes, term)), dtype)
    padded = if_then_else(as_expr(term) < terms, value, cast(node.identity, dtype))
    element = parts[part, *stage.axes]
    launch_teams(loops, Stage(parts, (part, *stage.axes), element.indices, Reduce(node.op, (step,), (padded,))), gpu)
    combined = cast(Reduce(node.op, (part,), (element,)), node.dtype)
    return replace(stage, value=replace_nodes(stage.value, {node: combined}))
