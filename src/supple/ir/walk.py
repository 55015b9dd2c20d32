"""Traversal and rewriting of graph functions. Only nested blocks recurse, never the length of a program."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

from supple.ir.expr import Binding, Block, Call, Expr, Function, GetItem, Global, If, Invoke, MatchCast, Tuple, Var
from supple.ir.module import Module
from supple.ir.types import FuncType
from supple.nodes import post_order


def operands(value: Expr) -> tuple[Expr, ...]:
    """The direct operands, without anything inside a nested block."""
    match value:
        case Call(_, args) | Tuple(args):
            return args
        case Invoke(callee, args):
            return (callee, *args)
        case GetItem(source) | MatchCast(source) | If(source):
            return (source,)
    return ()


def with_operands(value: Expr, new: tuple[Expr, ...]) -> Expr:
    """`value` over other operands, of the same types."""
    if new == operands(value):
        return value
    match value:
        case Call():
            return replace(value, args=new)
        case Tuple():
            return Tuple(new)
        case Invoke():
            return Invoke(new[0], new[1:], value.type)
        case GetItem():
            return GetItem(new[0], value.index)
        case MatchCast():
            return MatchCast(new[0], value.type)
        case If():
            return replace(value, condition=new[0])
    raise AssertionError(f"{value} has no operands")


def blocks(value: Expr) -> tuple[Block, ...]:
    match value:
        case If(_, then, otherwise):
            return then, otherwise
        case Function(_, body):
            return (body,)
    return ()


def with_blocks(value: Expr, rule: Callable[[Block], Block]) -> Expr:
    match value:
        case If(_, then, otherwise):
            return replace(value, then=rule(then), otherwise=rule(otherwise))
        case Function(_, body):
            return replace(value, body=rule(body))
    return value


def all_bindings(block: Block) -> Iterator[Binding]:
    """Every binding, each after those nested inside it."""
    for binding in block.bindings:
        for inner in blocks(binding.value):
            yield from all_bindings(inner)
        yield binding


def leaves(value: Expr) -> Iterator[Expr]:
    """Every variable, constant, literal and global that `value` mentions, in its nested blocks too."""
    for inner in blocks(value):
        for binding in inner.bindings:
            yield from leaves(binding.value)
        yield from leaves(inner.result)
    if isinstance(value, Call | Tuple | Invoke | GetItem | MatchCast | If):
        for operand in operands(value):
            yield from leaves(operand)
    elif not isinstance(value, Function):
        yield value


def used_vars(value: Expr) -> list[Var]:
    """The variables that `value` reads, each once. Those bound inside it are among them."""
    return list(dict.fromkeys(leaf for leaf in leaves(value) if isinstance(leaf, Var)))


def replace_vars(value: Expr, replacements: Mapping[Var, Expr]) -> Expr:
    """Puts atoms in place of variables, in nested blocks too."""
    if isinstance(value, Var):
        return replacements.get(value, value)

    def in_block(block: Block) -> Block:
        bindings = (replace(binding, value=replace_vars(binding.value, replacements)) for binding in block.bindings)
        return Block(tuple(bindings), replace_vars(block.result, replacements))

    return with_blocks(with_operands(value, tuple(replace_vars(x, replacements) for x in operands(value))), in_block)


def copied(function: Function) -> Function:
    """With a new variable for each that it binds, so that it can stand beside the original."""
    new: dict[Var, Expr] = {}

    def renamed(var: Var) -> Var:
        new[var] = copy = replace(var)
        return copy

    def in_value(value: Expr) -> Expr:
        if isinstance(value, Function):
            value = replace(value, params=tuple(map(renamed, value.params)))
        if not blocks(value):
            return replace_vars(value, new)
        return with_blocks(with_operands(value, tuple(map(in_value, operands(value)))), in_block)

    def in_block(block: Block) -> Block:
        bindings = tuple(replace(x, var=renamed(x.var), value=in_value(x.value)) for x in block.bindings)
        return Block(bindings, in_value(block.result))

    result = in_value(function)
    assert isinstance(result, Function)
    return result


def is_pure(value: Expr) -> bool:
    match value:
        case Call(op):
            return op.pure
        case Invoke(Global(_, FuncType(None))):
            return False  # a kernel, which writes into its arguments
        case Invoke(callee):
            return bool(getattr(callee.type, "pure", False))
        case If():
            return all(is_pure(binding.value) for block in blocks(value) for binding in block.bindings)
    return True


def map_function_blocks(function: Function, rule: Callable[[Block], Block]) -> Function:
    """Rewrites every block, inner ones first."""

    def visit(block: Block) -> Block:
        bindings = (replace(b, value=with_blocks(b.value, visit)) if blocks(b.value) else b for b in block.bindings)
        return rule(Block(tuple(bindings), block.result))

    return replace(function, body=visit(function.body))


def map_function_bindings(function: Function, rule: Callable[[Binding], Iterable[Binding]]) -> Function:
    """Puts the bindings that `rule` gives in place of each binding."""
    return map_function_blocks(
        function, lambda block: Block(tuple(new for old in block.bindings for new in rule(old)), block.result)
    )


def map_blocks(module: Module, rule: Callable[[Block], Block]) -> Module:
    return module.with_functions({name: map_function_blocks(f, rule) for name, f in module.graph_functions.items()})


def map_bindings(module: Module, rule: Callable[[Binding], Iterable[Binding]]) -> Module:
    return module.with_functions({name: map_function_bindings(f, rule) for name, f in module.graph_functions.items()})


def without_unused_functions(module: Module) -> Module:
    """Drops the private functions that no public one can reach."""

    def callees(name: str) -> list[str]:
        function = module[name]
        if isinstance(function, Function):
            return [leaf.name for leaf in leaves(function) if isinstance(leaf, Global)]
        return [function.attrs["when_disjoint"]] if "when_disjoint" in function.attrs else []

    used = set(post_order([name for name, function in module.functions.items() if not function.private], callees))
    return replace(module, functions={name: f for name, f in module.functions.items() if name in used})
