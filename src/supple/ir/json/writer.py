"""Turns a module into plain data, in the current version of the format.

Each node is an object with a "kind". What may be shared or deep is in a table, after its operands, and is known by its
position: symbolic integers, constants, and a kernel's buffers and scalar expressions. So the document is as flat as the
program's blocks. A float is a string, because JSON has no NaN, and some of its tools drop the point of 1.0.
"""

from __future__ import annotations

import base64
from collections.abc import Mapping
from typing import Any, TypeAlias

from supple import arith, dtypes
from supple.arith import Dim, FloorDiv, Max, Min, Mod, Sym, Symbol
from supple.errors import SuppleTypeError
from supple.ir import expr as graph
from supple.ir.device import VDevice
from supple.ir.module import Module
from supple.ir.types import FuncType, PrimType, ShapeType, TensorType, TupleType, Type
from supple.kernel import expr as scalar
from supple.kernel import stmt
from supple.nodes import post_order
from supple.target import Target

Node: TypeAlias = dict[str, Any]

_BINARY = {FloorDiv: "floordiv", Mod: "mod", Min: "min", Max: "max"}


def write_module(module: Module, arrays: list[Any] | None = None) -> Node:
    """With `arrays`, the elements of the constants are appended to that list, and are known by their position."""
    shared = _Shared()
    functions = []
    for name, function in module.functions.items():
        if isinstance(function, stmt.Kernel):
            functions.append({"name": name, **_KernelWriter(shared).kernel(function)})
        else:
            functions.append({"name": name, **_GraphWriter(shared).value(function)})
    head = {"attrs": shared.table(module.attrs), "global_infos": shared.table(module.global_infos)}
    constants = [shared.constant(constant, arrays) for constant in shared.constants]
    return {**head, "sizes": shared.sizes, "functions": functions, "constants": constants}


class _Shared:
    def __init__(self) -> None:
        self.sizes: list[Node] = []
        self.constants: dict[graph.Constant, int] = {}
        self._positions: dict[Dim, int] = {}

    def dim(self, dim: Dim | None) -> Any:
        if not isinstance(dim, Sym):
            return dim
        if dim not in self._positions:
            entry: Node
            match dim:
                case Symbol(name, start, stop):
                    entry = {"kind": "symbol", "name": name, "start": self.dim(start), "stop": self.dim(stop)}
                case arith.Binary(left, right):
                    entry = {"kind": _BINARY[type(dim)], "left": self.dim(left), "right": self.dim(right)}
                case _:
                    products = [[*map(self.dim, factors), coefficient] for factors, coefficient in arith.terms(dim)]
                    entry = {"kind": "sum", "products": products}
            self._positions[dim] = len(self.sizes)
            self.sizes.append(entry)
        return {"kind": "size", "at": self._positions[dim]}

    def shape(self, shape: tuple[Dim, ...] | None) -> Any:
        return None if shape is None else [self.dim(size) for size in shape]

    def type(self, type_: Type) -> Node:
        match type_:
            case TensorType(shape, dtype, device, ndim):
                parts = {"shape": self.shape(shape), "ndim": ndim, "dtype": dtype, "vdevice": self.attribute(device)}
                return {"kind": "tensor", **parts}
            case ShapeType(shape, ndim):
                return {"kind": "shape", "shape": self.shape(shape), "ndim": ndim}
            case PrimType(dtype, value):
                return {"kind": "prim", "dtype": dtype, "value": self.dim(value)}
            case TupleType(fields):
                return {"kind": "tuple", "fields": [self.type(field) for field in fields]}
            case FuncType(params, result, pure):
                takes = None if params is None else [self.type(param) for param in params]
                return {"kind": "callable", "params": takes, "result": self.type(result), "pure": pure}
        return {"kind": "object"}

    def table(self, items: Mapping[str, Any]) -> Node:
        if not all(isinstance(name, str) for name in items):
            raise SuppleTypeError(f"the keys of attributes are strings, not {list(items)}")
        return {name: self.attribute(value) for name, value in items.items()}

    def attribute(self, value: Any) -> Any:
        match value:
            case None | int() | str():
                return value
            case float():
                return {"kind": "float", "value": repr(float(value))}
            case Sym():
                return self.dim(value)
            case tuple() | list():
                return [self.attribute(item) for item in value]
            case Mapping():
                return {"kind": "dict", "items": self.table(value)}
            case Target(kind, options, host):
                return {"kind": "target", "name": kind, "options": dict(options), "host": self.attribute(host)}
            case VDevice(target, number, scope):
                return {"kind": "vdevice", "target": self.attribute(target), "id": number, "memory_scope": scope}
        if isinstance(value, Type):
            return {"kind": "type", "type": self.type(value)}
        raise SuppleTypeError(f"an attribute cannot hold a {type(value).__name__}")

    def constant(self, constant: graph.Constant, arrays: list[Any] | None) -> Node:
        array = constant.data
        described = {"dtype": dtypes.canonical(array.dtype), "shape": list(array.shape)}
        if arrays is not None:
            arrays.append(array)
            return {**described, "vdevice": self.attribute(constant.vdevice), "array": len(arrays) - 1}
        data = base64.b64encode(array.tobytes()).decode()  # row-major and little-endian
        return {**described, "vdevice": self.attribute(constant.vdevice), "base64": data}


class _GraphWriter:
    def __init__(self, shared: _Shared) -> None:
        self._shared = shared
        self._numbers: dict[graph.Var, int] = {}

    def _number(self, var: graph.Var) -> int:
        return self._numbers.setdefault(var, len(self._numbers))

    def _binder(self, var: graph.Var) -> Node:
        return {"id": self._number(var), "name": var.name, "type": self._shared.type(var.type)}

    def _block(self, block: graph.Block) -> Node:
        bindings = [
            {"var": self._binder(binding.var), "value": self.value(binding.value), "dataflow": binding.dataflow}
            for binding in block.bindings
        ]
        return {"bindings": bindings, "result": self.value(block.result)}

    def value(self, value: graph.Expr) -> Node:
        shared = self._shared
        match value:
            case graph.Var():
                return {"kind": "var", "id": self._number(value)}
            case graph.Constant():
                return {"kind": "constant", "at": shared.constants.setdefault(value, len(shared.constants))}
            case graph.ShapeValue(shape):
                return {"kind": "shape", "shape": shared.shape(shape)}
            case graph.PrimValue(number):
                return {"kind": "prim", "value": shared.attribute(number)}
            case graph.StringValue(text):
                return {"kind": "string", "value": text}
            case graph.DTypeValue(dtype):
                return {"kind": "dtype", "value": dtype}
            case graph.Global(name):
                return {"kind": "global", "name": name}
            case graph.Tuple(fields):
                return {"kind": "tuple", "fields": [self.value(field) for field in fields]}
            case graph.GetItem(source, index):
                return {"kind": "item", "source": self.value(source), "index": index}
            case graph.Call(op, args, attrs):
                operands = {name: self.value(arg) for name, arg in zip(op.operands, args, strict=True)}
                return {"kind": "call", "op": op.name, "operands": operands, "attrs": shared.table(attrs)}
            case graph.Invoke(callee, args):
                return {"kind": "invoke", "callee": self.value(callee), "args": [self.value(arg) for arg in args]}
            case graph.MatchCast(source, type_):
                return {"kind": "match_cast", "source": self.value(source), "type": shared.type(type_)}
            case graph.If(condition, then, otherwise):
                branches = {"then": self._block(then), "else": self._block(otherwise)}
                return {"kind": "if", "condition": self.value(condition), **branches}
            case graph.Function(params, body, result_type, pure, private, attrs):
                head = {"params": [self._binder(param) for param in params], "result_type": shared.type(result_type)}
                flags = {"pure": pure, "private": private, "attrs": shared.table(attrs)}
                return {"kind": "function", **head, **flags, "body": self._block(body)}
        return {"kind": "none"}


class _KernelWriter:
    def __init__(self, shared: _Shared) -> None:
        self._shared = shared
        self._buffers: dict[scalar.Buffer, int] = {}
        self._positions: dict[scalar.Expr, int] = {}
        self._scalars: list[Node] = []

    def kernel(self, kernel: stmt.Kernel) -> Node:
        params, body = [self._name(param) for param in kernel.params], self._body(kernel.body)
        buffers = [
            {
                "name": buffer.name,
                "shape": self._shared.shape(buffer.shape),
                "dtype": buffer.dtype,
                "scope": buffer.scope,
            }
            for buffer in self._buffers
        ]
        flags = {"private": kernel.private, "attrs": self._shared.table(kernel.attrs)}
        return {"kind": "kernel", **flags, "buffers": buffers, "scalars": self._scalars, "params": params, "body": body}

    def _buffer(self, buffer: scalar.Storage) -> int:
        assert isinstance(buffer, scalar.Buffer), f"{buffer.name} cannot occur in a module"
        return self._buffers.setdefault(buffer, len(self._buffers))

    def _name(self, name: scalar.Buffer | scalar.Var | Symbol) -> Any:
        if isinstance(name, scalar.Buffer):
            return {"kind": "buffer", "at": self._buffer(name)}
        return self._shared.dim(name) if isinstance(name, Symbol) else {"kind": "scalar", "at": self._scalar(name)}

    def _scalar(self, root: scalar.Expr) -> int:
        for node in post_order([root], lambda node: () if node in self._positions else node.operands):
            if node not in self._positions:
                self._scalars.append(self._entry(node))
                self._positions[node] = len(self._positions)
        return self._positions[root]

    def _all(self, nodes: tuple[scalar.Expr, ...]) -> list[int]:
        return [self._scalar(node) for node in nodes]

    def _entry(self, node: scalar.Expr) -> Node:
        operands = [self._positions[operand] for operand in node.operands]
        match node:
            case scalar.Const(value, dtype):
                return {"kind": "constant", "dtype": dtype, "value": self._shared.attribute(value)}
            case scalar.Index(value):
                return {"kind": "index", "value": self._shared.dim(value)}
            case scalar.Var(name, dtype):
                return {"kind": "var", "name": name, "dtype": dtype}
            case scalar.Load(buffer):
                return {"kind": "load", "buffer": self._buffer(buffer), "indices": operands}
            case scalar.Cast(_, dtype, bitwise):
                return {"kind": "reinterpret" if bitwise else "cast", "dtype": dtype, "value": operands[0]}
            case scalar.Checked(value, condition, error, message, details):
                parts = {"value": self._scalar(value), "condition": self._scalar(condition)}
                return {"kind": "checked", **parts, "error": error, "message": message, "details": self._all(details)}
            case scalar.Reduce(op, axes):
                return {"kind": "reduce", "op": op, "axes": self._shared.shape(axes), "args": operands}
        assert isinstance(node, scalar.Apply), f"{node} cannot occur in a module"
        return {"kind": "apply", "op": node.op, "args": operands}

    def _body(self, body: stmt.Body) -> list[Node]:
        return [self._statement(statement) for statement in body]

    def _statement(self, statement: stmt.Stmt) -> Node:
        match statement:
            case stmt.Stage(buffer, axes, indices, value):
                store = self._statement(stmt.Store(buffer, indices, value))
                return {**store, "kind": "stage", "axes": self._shared.shape(axes)}
            case stmt.Store(buffer, indices, value):
                element = {"buffer": self._buffer(buffer), "indices": self._all(indices)}
                return {"kind": "store", **element, "value": self._scalar(value)}
            case stmt.For(index, body, kind):
                return {"kind": "for", "index": self._shared.dim(index), "order": kind, "body": self._body(body)}
            case stmt.While(condition, body):
                return {"kind": "while", "condition": self._scalar(condition), "body": self._body(body)}
            case stmt.If(condition, then, otherwise):
                branches = {"then": self._body(then), "else": self._body(otherwise)}
                return {"kind": "if", "condition": self._scalar(condition), **branches}
            case stmt.Let(name, value):
                return {"kind": "let", "name": self._name(name), "value": self._scalar(value)}
            case stmt.Allocate(buffer):
                return {"kind": "allocate", "buffer": self._buffer(buffer)}
            case stmt.Evaluate(value):
                return {"kind": "evaluate", "value": self._scalar(value)}
            case stmt.Prefetch(buffer, offset):
                return {"kind": "prefetch", "buffer": self._buffer(buffer), "offset": self._scalar(offset)}
            case stmt.Barrier(behind):
                return {"kind": "barrier_behind", "behind": behind} if behind else {"kind": "barrier"}
            case stmt.TileLoad(buffer, offset, source, is_transposed):
                place = {"buffer": self._buffer(buffer), "offset": self._scalar(offset)}
                return {"kind": "tile_load", **place, "source": self._scalar(source), "transposed": is_transposed}
            case stmt.Exchange(buffer, offset, value, distance):
                place = {"buffer": self._buffer(buffer), "offset": self._scalar(offset)}
                return {"kind": "exchange", **place, "value": self._scalar(value), "distance": distance}
            case stmt.TileProduct(buffer, offset, left, right):
                sums = {"buffer": self._buffer(buffer), "offset": self._scalar(offset)}
                return {"kind": "tile_product", **sums, "left": self._all(left), "right": self._all(right)}
