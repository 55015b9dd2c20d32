"""Builds a module from plain data in the current version of the format, trusting none of it.

Each node has to match one of the patterns here, and is rebuilt by the constructors that check and simplify, so an old
file takes the canonical forms of the release that reads it. A table's entry can refer only to those before it.
"""

from __future__ import annotations

import base64
import binascii
import math
import reprlib
from collections.abc import Sequence
from functools import reduce
from typing import Any, TypeVar, get_args

import numpy as np

from supple import arith, dtypes
from supple.arith import Dim, Symbol
from supple.errors import SuppleError, SuppleValueError
from supple.ir import expr as graph
from supple.ir import limits
from supple.ir.device import VDevice
from supple.ir.module import Module
from supple.ir.relations import assumed
from supple.ir.types import FuncType, ObjectType, PrimType, ShapeType, TensorType, TupleType, Type
from supple.kernel import expr as nodes
from supple.kernel import scalar, stmt
from supple.nodes import Attrs
from supple.target import Target

Entry = TypeVar("Entry")

_BINARY = {"floordiv": lambda a, b: a // b, "mod": lambda a, b: a % b, "min": arith.minimum, "max": arith.maximum}


def _malformed(subject: str, node: Any) -> SuppleValueError:
    return SuppleValueError(f"the JSON has a malformed {subject}: {reprlib.repr(node)}")


def _at(table: Sequence[Entry], position: Any, subject: str) -> Entry:
    if type(position) is not int or not 0 <= position < len(table):
        raise _malformed(f"reference to a {subject}", position)
    return table[position]


def read_module(document: dict[str, Any], arrays: Sequence[Any] = ()) -> Module:
    match document:
        case {"sizes": list(sizes), "constants": list(constants), "functions": list(entries)}:
            shared = _Shared(sizes, constants, arrays)
        case _:
            raise _malformed("module", document)
    named: dict[str, Any] = {}
    for entry in entries:
        if not isinstance(entry, dict) or not isinstance(entry.get("name"), str) or entry["name"] in named:
            raise _malformed("or repeated function", entry)
        named[entry["name"]] = entry
    types = {name: _GraphReader(shared, {}).signature(entry) for name, entry in named.items()}
    functions: dict[str, graph.Function | stmt.Kernel] = {}
    for name, entry in named.items():
        try:
            is_kernel = types[name].params is None
            functions[name] = (
                _KernelReader(shared).kernel(entry) if is_kernel else _GraphReader(shared, types).function(entry)
            )
        except SuppleError as error:
            error.args = (f"in {name}: {error.args[0]}",)
            raise
    return Module(functions, shared.table(document.get("attrs", {})), shared.table(document.get("global_infos", {})))


class _Shared:
    def __init__(self, sizes: list[Any], constants: list[Any], arrays: Sequence[Any]) -> None:
        self._arrays = arrays
        self._sizes: list[Dim] = []
        for entry in sizes:
            self._sizes.append(limits.check_dim(self._size(entry)))
        self.constants = [self._constant(entry) for entry in constants]

    def _size(self, node: Any) -> Dim:
        match node:
            case {"kind": "symbol", "name": str(name), "start": start, "stop": stop} if name:
                return Symbol(name, *(None if bound is None else self.dim(bound) for bound in (start, stop)))
            case {"kind": str(kind), "left": left, "right": right} if kind in _BINARY:
                result: Dim = _BINARY[kind](self.dim(left), self.dim(right))
                return result
            case {"kind": "sum", "products": list(products)} if len(products) <= limits.TERMS:
                return arith.total(reduce(limits.checked_product, (1, *self.dims(factors))) for factors in products)
        raise _malformed("size", node)

    def dim(self, node: Any) -> Dim:
        match node:
            case int() if not isinstance(node, bool):
                return limits.check_dim(node)
            case {"kind": "size", "at": position}:
                return _at(self._sizes, position, "size")
        raise _malformed("size", node)

    def symbol(self, node: Any) -> Symbol:
        if not isinstance(symbol := self.dim(node), Symbol):
            raise _malformed("symbol", node)
        return symbol

    def dims(self, node: Any) -> tuple[Dim, ...]:
        if not isinstance(node, list) or len(node) > limits.RANK:
            raise _malformed("list of sizes", node)
        return tuple(map(self.dim, node))

    def shape(self, node: Any) -> tuple[Dim, ...]:
        if any(arith.prove_lt(size, 0) for size in self.dims(node)):
            raise _malformed("shape", node)
        return self.dims(node)

    def _device(self, node: Any) -> VDevice | None:
        if not isinstance(device := self.attribute(node), VDevice | None):
            raise _malformed("device", node)
        return device

    def type(self, node: Any) -> Type:
        match node:
            case {"kind": "tensor" | "shape" as kind, "shape": shape, "ndim": ndim} if ndim is None or (
                type(ndim) is int and 0 <= ndim <= limits.RANK
            ):
                sizes = None if shape is None else self.shape(shape)
                if kind == "shape":
                    return ShapeType(sizes, ndim)
                dtype = None if node.get("dtype") is None else dtypes.canonical(node["dtype"])
                return TensorType(sizes, dtype, self._device(node.get("vdevice")), ndim)
            case {"kind": "prim", "dtype": str(dtype), "value": value}:
                return PrimType(dtypes.canonical(dtype), None if value is None else self.dim(value))
            case {"kind": "tuple", "fields": list(fields)}:
                return TupleType(tuple(map(self.type, fields)))
            case {"kind": "callable", "params": None | list() as params, "result": result, "pure": bool(pure)}:
                return FuncType(None if params is None else tuple(map(self.type, params)), self.type(result), pure)
            case {"kind": "object"}:
                return ObjectType()
        raise _malformed("type", node)

    def table(self, node: Any) -> Attrs:
        if not isinstance(node, dict):
            raise _malformed("table of attributes", node)
        return Attrs({name: self.attribute(value) for name, value in node.items()})

    def attribute(self, node: Any) -> Any:
        match node:
            case None | str():
                return node
            case int():
                return limits.check_number(node)
            case list():
                return tuple(map(self.attribute, node))
            case {"kind": "float", "value": str(text)}:
                return float(text)
            case {"kind": "size"}:
                return self.dim(node)
            case {"kind": "dict", "items": items}:
                return dict(self.table(items))
            case {"kind": "type", "type": type_}:
                return self.type(type_)
            case {"kind": "target", "name": str(name), "options": dict(options), "host": host}:
                return Target({**options, "kind": name}, self.attribute(host))
            case {"kind": "vdevice", "target": target, "id": number, "memory_scope": str(scope)}:
                return VDevice(self.attribute(target), number, scope)
        raise _malformed("attribute", node)

    def _constant(self, node: Any) -> graph.Constant:
        match node:
            case {"dtype": str(name), "shape": list(shape), "base64": str(text)} if all(
                isinstance(size, int) for size in self.shape(shape)
            ):
                dtype = dtypes.canonical(name)
                try:
                    data = base64.b64decode(text, validate=True)
                except (binascii.Error, ValueError):
                    raise _malformed("constant's data", text) from None
                if len(data) != (wanted := math.prod(shape) * dtypes.itemsize(dtype)):
                    raise SuppleValueError(f"a constant of {dtype}{shape} takes {wanted} bytes, but has {len(data)}")
                if dtype == "bool" and data.translate(None, b"\0\1"):
                    raise _malformed("bool constant", text)
                array = np.frombuffer(data, dtypes.to_numpy(dtype)).reshape(shape)
                return graph.Constant(array, self._device(node.get("vdevice")))
            case {"dtype": dtype, "shape": shape, "array": position}:
                array = _at(self._arrays, position, "weight")
                is_valid = dtype != "bool" or array.view(np.uint8).max(initial=0) <= 1
                if is_valid and (array.dtype.name, list(array.shape)) == (dtype, shape):
                    return graph.Constant(array, self._device(node.get("vdevice")))
        raise _malformed("constant", node)


class _GraphReader:
    def __init__(self, shared: _Shared, globals_: dict[str, FuncType]) -> None:
        self._shared = shared
        self._globals = globals_
        self._vars: dict[int, graph.Var] = {}

    def signature(self, node: Any) -> FuncType:
        match node:
            case {"kind": "kernel"}:
                return FuncType()
            case {"kind": "function", "params": list(params), "result_type": result, "pure": bool(pure)}:
                return FuncType(tuple(self._binder(param).type for param in params), self._shared.type(result), pure)
        raise _malformed("function", node)

    def function(self, node: Any) -> graph.Function:
        match node:
            case {"params": list(params), "result_type": result, "pure": bool(pure), "private": bool(private)}:
                head, attrs = tuple(map(self._binder, params)), self._shared.table(node.get("attrs", {}))
                return graph.Function(
                    head, self._block(node.get("body")), self._shared.type(result), pure, private, attrs
                )
        raise _malformed("function", node)

    def _binder(self, node: Any) -> graph.Var:
        match node:
            case {"id": int(number), "name": str(name), "type": type_} if number not in self._vars:
                self._vars[number] = var = graph.Var(name, self._shared.type(type_))
                limits.check_items(var.type)
                return var
        raise _malformed("or repeated variable", node)

    def _block(self, node: Any) -> graph.Block:
        match node:
            case {"bindings": list(bindings), "result": result}:
                return graph.Block(tuple(map(self._binding, bindings)), self._atom(result))
        raise _malformed("block", node)

    def _binding(self, node: Any) -> graph.Binding:
        match node:
            case {"var": binder, "value": value, "dataflow": bool(dataflow)}:
                var = self._binder(binder)
                return graph.Binding(var, self._value(value, var.type), dataflow)
        raise _malformed("binding", node)

    def _value(self, node: Any, type_: Type) -> graph.Expr:
        match node:
            case {"kind": "call", "op": str(name), "operands": dict(operands), "attrs": attrs}:
                limits.check_type((call := self._call(name, operands, self._shared.table(attrs))).type)
                return assumed(call, type_)
            case {"kind": "invoke", "callee": callee, "args": list(args)}:
                return graph.Invoke(self._atom(callee), tuple(map(self._atom, args)), type_)
            case {"kind": "item", "source": source, "index": int(index)}:
                return self._atom(source)[int(index)]
            case {"kind": "match_cast", "source": source, "type": stated}:
                return graph.MatchCast(self._atom(source), self._shared.type(stated))
            case {"kind": "if", "condition": condition, "then": then, "else": otherwise}:
                return graph.If(self._atom(condition), self._block(then), self._block(otherwise), type_)
            case {"kind": "function"}:
                return self.function(node)
        return self._atom(node)

    def _call(self, name: str, operands: dict[str, Any], attrs: Attrs) -> graph.Call:
        if name not in graph.OPERATORS:
            raise SuppleValueError(f"this release has no operator {name[:80]!r}")
        op = graph.OPERATORS[name]
        if strays := [*(x for x in operands if x not in op.operands), *(x for x in attrs if x not in op.attributes)]:
            raise SuppleValueError(f"{name} has no such operand or attribute as {strays[0][:80]!r}")
        defaults = {key: p.default for key, p in op.signature.parameters.items() if p.default is not p.empty}
        arguments = {**defaults, **attrs, **{key: self._atom(operand) for key, operand in operands.items()}}
        if missing := [key for key in op.signature.parameters if key not in arguments]:
            raise SuppleValueError(f"a call of {name} lacks its {missing[0]}")
        with limits.user_errors(name):
            return op.make(arguments)

    def _atom(self, node: Any) -> graph.Expr:
        shared = self._shared
        match node:
            case {"kind": "var", "id": int(number)} if number in self._vars:
                return self._vars[number]
            case {"kind": "constant", "at": position}:
                return _at(shared.constants, position, "constant")
            case {"kind": "shape", "shape": shape}:
                return graph.ShapeValue(shared.dims(shape))
            case {"kind": "prim", "value": value} if isinstance(literal := shared.attribute(value), Dim | float):
                return graph.PrimValue(literal)
            case {"kind": "string", "value": str(text)}:
                return graph.StringValue(text)
            case {"kind": "dtype", "value": str(dtype)}:
                return graph.DTypeValue(dtypes.canonical(dtype))
            case {"kind": "none"}:
                return graph.NoneValue()
            case {"kind": "global", "name": str(name)} if name in self._globals:
                return graph.Global(name, self._globals[name])
            case {"kind": "tuple", "fields": list(fields)}:
                limits.check_items((value := graph.Tuple(tuple(map(self._atom, fields)))).type)
                return value
        raise _malformed("or undefined value", node)


class _KernelReader:
    def __init__(self, shared: _Shared) -> None:
        self._shared = shared
        self._buffers: list[nodes.Buffer] = []
        self._scalars: list[nodes.Expr] = []

    def kernel(self, node: Any) -> stmt.Kernel:
        match node:
            case {"buffers": list(buffers), "scalars": list(scalars), "params": list(params), "private": bool(private)}:
                self._buffers += map(self._buffer_entry, buffers)
                for entry in scalars:
                    self._scalars.append(self._scalar_entry(entry))
                attrs = self._shared.table(node.get("attrs", {}))
                return stmt.Kernel(tuple(map(self._name, params)), self._body(node.get("body")), attrs, private)
        raise _malformed("kernel", node)

    def _buffer_entry(self, node: Any) -> nodes.Buffer:
        match node:
            case {"name": str(name), "shape": shape, "dtype": str(dtype), "scope": scope} if scope in get_args(
                nodes.Scope
            ):
                return nodes.Buffer(name, self._shared.shape(shape), dtypes.canonical(dtype), scope)
        raise _malformed("buffer", node)

    def _buffer(self, position: Any) -> nodes.Buffer:
        return _at(self._buffers, position, "buffer")

    def _scalar(self, position: Any) -> nodes.Expr:
        return _at(self._scalars, position, "scalar")

    def _all(self, positions: list[Any]) -> tuple[nodes.Expr, ...]:
        return tuple(map(self._scalar, positions))

    def _name(self, node: Any) -> nodes.Buffer | nodes.Var | Symbol:
        match node:
            case {"kind": "buffer", "at": position}:
                return self._buffer(position)
            case {"kind": "scalar", "at": position} if isinstance(var := self._scalar(position), nodes.Var):
                return var
        return self._shared.symbol(node)

    def _scalar_entry(self, node: Any) -> nodes.Expr:
        match node:
            case {"kind": "constant", "dtype": str(dtype), "value": value} if isinstance(
                number := self._shared.attribute(value), int | float
            ):
                return scalar.const(number, dtypes.canonical(dtype))
            case {"kind": "index", "value": value}:
                return nodes.Index(self._shared.dim(value))
            case {"kind": "var", "name": str(name), "dtype": str(dtype)}:
                return nodes.Var(name, dtypes.canonical(dtype))
            case {"kind": "load", "buffer": buffer, "indices": list(indices)}:
                return nodes.Load(self._buffer(buffer), self._all(indices))
            case {"kind": "cast" | "reinterpret" as kind, "dtype": str(dtype), "value": value}:
                convert = scalar.cast if kind == "cast" else scalar.reinterpret
                return convert(self._scalar(value), dtypes.canonical(dtype))
            case {"kind": "apply", "op": str(op), "args": list(args)} if op in scalar.OPERATIONS:
                return limits.checked_apply(op, *self._all(args))
            case {"kind": "checked", "error": error, "message": str(message), "details": list(details)} if (
                error in get_args(nodes.ErrorKind) and len(details) <= 2
            ):
                value, condition = self._scalar(node.get("value")), self._scalar(node.get("condition"))
                return scalar.checked(value, condition, error, message, *self._all(details))
            case {"kind": "reduce", "op": op, "axes": list(axes), "args": list(args)} if args:
                return nodes.Reduce(op, tuple(map(self._shared.symbol, axes)), self._all(args))
        raise _malformed("scalar", node)

    def _body(self, node: Any) -> stmt.Body:
        if not isinstance(node, list):
            raise _malformed("body", node)
        return tuple(map(self._statement, node))

    def _statement(self, node: Any) -> stmt.Stmt:
        match node:
            case {"kind": "stage", "buffer": buffer, "axes": list(axes), "indices": list(indices), "value": value}:
                symbols = tuple(map(self._shared.symbol, axes))
                return stmt.Stage(self._buffer(buffer), symbols, self._all(indices), self._scalar(value))
            case {"kind": "store", "buffer": buffer, "indices": list(indices), "value": value}:
                return stmt.Store(self._buffer(buffer), self._all(indices), self._scalar(value))
            case {"kind": "for", "index": index, "order": kind, "body": body} if kind in get_args(stmt.LoopKind):
                return stmt.For(self._shared.symbol(index), self._body(body), kind)
            case {"kind": "while", "condition": condition, "body": body}:
                return stmt.While(self._scalar(condition), self._body(body))
            case {"kind": "if", "condition": condition, "then": then, "else": otherwise}:
                return stmt.If(self._scalar(condition), self._body(then), self._body(otherwise))
            case {"kind": "let", "name": name, "value": value} if not isinstance(
                local := self._name(name), nodes.Buffer
            ):
                return stmt.Let(local, self._scalar(value))
            case {"kind": "allocate", "buffer": buffer}:
                return stmt.Allocate(self._buffer(buffer))
            case {"kind": "evaluate", "value": value}:
                return stmt.Evaluate(self._scalar(value))
            case {"kind": "prefetch", "buffer": buffer, "offset": offset}:
                return stmt.Prefetch(self._buffer(buffer), self._scalar(offset))
            case {
                "kind": "tile_load",
                "buffer": buffer,
                "offset": offset,
                "source": source,
                "transposed": bool(turned),
            }:
                return stmt.TileLoad(self._buffer(buffer), self._scalar(offset), self._scalar(source), turned)
            case {"kind": "exchange", "buffer": buffer, "offset": offset, "value": value, "distance": int(distance)}:
                return stmt.Exchange(self._buffer(buffer), self._scalar(offset), self._scalar(value), distance)
            case {"kind": "barrier_behind", "behind": int(behind)}:
                return stmt.Barrier(behind)
            case {"kind": "barrier"}:
                return stmt.Barrier()
            case {"kind": "tile_product", "buffer": buffer, "offset": offset, "left": list(a), "right": list(b)}:
                return stmt.TileProduct(self._buffer(buffer), self._scalar(offset), self._all(a), self._all(b))
        raise _malformed("statement", node)
