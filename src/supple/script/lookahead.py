"""What the parsers have to know of statements that they have not reached yet, as far as syntax alone tells."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from supple.script.source import last_name

_ALLOCATIONS = ("alloc_buffer", "sblock_alloc_buffer", "decl_buffer", "alloc_local")


def _defines(value: ast.expr) -> bool:
    """Whether assigning `value` always makes a new name."""
    forms = ("remap", "spatial", "reduce", "S", "R", *_ALLOCATIONS, "reduce_axis", "inline")
    return isinstance(value, ast.Call) and last_name(value) in forms


def _statements(body: list[ast.stmt]) -> Iterator[tuple[ast.stmt, bool]]:
    """Each statement, and whether it is in a nested block. Those of nested functions are left out."""
    pending = [(stmt, False) for stmt in body]
    while pending:
        yield (entry := pending.pop())
        if isinstance(stmt := entry[0], ast.For | ast.While | ast.If | ast.With):
            pending += [(inner, True) for inner in (*stmt.body, *getattr(stmt, "orelse", ()))]


def last_uses(definition: ast.FunctionDef) -> dict[str, int]:
    """The last line that reads each name."""
    lines: dict[str, int] = {}
    for node in ast.walk(definition):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            lines[node.id] = max(node.lineno, lines.get(node.id, 0))
    return lines


def nested_assignments(body: list[ast.stmt]) -> dict[str, int]:
    """The last line on which a nested block assigns a scalar to each name."""
    lines: dict[str, int] = {}
    for stmt, nested in _statements(body):
        if nested and isinstance(stmt, ast.Assign | ast.AugAssign) and not _defines(stmt.value):
            target = stmt.target if isinstance(stmt, ast.AugAssign) else stmt.targets[0]
            for name in target.elts if isinstance(target, ast.Tuple | ast.List) else [target]:
                if isinstance(name, ast.Name):
                    lines[name.id] = max(stmt.lineno, lines.get(name.id, 0))
    return lines


def has_parallel_loop(body: list[ast.stmt]) -> bool:
    loops = (stmt for stmt, _ in _statements(body) if isinstance(stmt, ast.For))
    return any(last_name(loop.iter) in ("parallel", "thread_binding") for loop in loops)


def may_return(body: list[ast.stmt]) -> bool:
    return any(isinstance(stmt, ast.Return) for stmt, _ in _statements(body))


def always_returns(body: list[ast.stmt]) -> bool:
    last = body[-1] if body else None
    if isinstance(last, ast.If):
        return always_returns(last.body) and always_returns(last.orelse)
    return isinstance(last, ast.Return)


def last_assigned(body: list[ast.stmt]) -> str | None:
    """The name that the last statement assigns, on every path."""
    match body[-1:]:
        case [ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name))]:
            return name
        case [ast.If(_, then, otherwise)] if (assigned := last_assigned(then)) == last_assigned(otherwise):
            return assigned
    return None


def names_in_types(definition: ast.FunctionDef) -> set[str]:
    """The names in the tensor types and the shapes of a graph function."""
    calls = (
        x for x in ast.walk(definition) if isinstance(x, ast.Call) and last_name(x) in ("Tensor", "Shape", "shape")
    )
    return {node.id for call in calls for arg in call.args[:1] for node in ast.walk(arg) if isinstance(node, ast.Name)}


def names_in_shapes(definition: ast.FunctionDef) -> set[str]:
    """The words in the shapes of the buffers that a kernel takes, or makes outside its loops."""
    calls = [param.annotation for param in definition.args.args]
    calls += [stmt.value for stmt in definition.body if isinstance(stmt, ast.Assign)]
    names: set[str] = set()
    for call in calls:
        if isinstance(call, ast.Call) and last_name(call) in ("Buffer", "match_buffer", *_ALLOCATIONS):
            position = int(last_name(call) == "match_buffer")
            shapes = [*call.args[position : position + 1], *(k.value for k in call.keywords if k.arg == "shape")]
            for node in (node for shape in shapes for node in ast.walk(shape)):
                text = node.id if isinstance(node, ast.Name) else node.value if isinstance(node, ast.Constant) else ""
                names.update(re.findall(r"\w+", text) if isinstance(text, str) else ())
    return names
