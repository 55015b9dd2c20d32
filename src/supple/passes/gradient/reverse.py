"""Reverse mode over graph functions.

A block is copied, which notes the variables that vary with the chosen parameters. Then its bindings are visited last
first, and each hands the gradient of its variable to its operands.

A branch or a called function gives a *pullback* beside its result: a closure from the gradient of that result to the
gradients of its inputs. The closure keeps what it needs of the way forward, so a recursion is not run a second time.
Its signature leaves sizes open, since its caller has other names for them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from supple import dtypes, ops
from supple.errors import SuppleError, UnsupportedError
from supple.ir.builder import Bindings
from supple.ir.expr import Binding, Block, Call, Expr, Function, GetItem, Global, If, Invoke, MatchCast, Tuple, Var
from supple.ir.module import Module
from supple.ir.relations import block_type, invoke, symbols_in
from supple.ir.types import FuncType, PrimType, ShapeType, TensorType, TupleType, Type, forget_symbols
from supple.ir.values import tensor_type
from supple.ir.walk import all_bindings, copied, used_vars
from supple.kernel.stmt import Kernel
from supple.nodes import Attrs, Names, post_order
from supple.ops.define import fields_of
from supple.passes.gradient.calls import CallGradients, Gradient
from supple.passes.naming_sizes import SizeNames


def is_differentiable(type_: Type) -> bool:
    if isinstance(type_, TupleType):
        return any(map(is_differentiable, type_.fields))
    return isinstance(type_, TensorType) and type_.ndim is not None and dtypes.is_float(type_.dtype or "bool")


def _may_vary(type_: Type) -> bool:
    if isinstance(type_, TupleType):
        return any(map(_may_vary, type_.fields))
    if isinstance(type_, TensorType):
        return type_.dtype is None or dtypes.is_float(type_.dtype)
    return not isinstance(type_, PrimType | ShapeType)


def _is_plain(type_: Type) -> bool:
    """Whether all of a value that may vary has a gradient."""
    if isinstance(type_, TupleType):
        return all(map(_is_plain, type_.fields))
    return is_differentiable(type_) or not _may_vary(type_)


def _untraceable(type_: Type) -> UnsupportedError:
    return UnsupportedError(f"a gradient cannot pass through a call or a branch in a value of type {type_}")


def _gradient_type(type_: Type) -> Type:
    """An empty tuple stands where there is no gradient."""
    if not is_differentiable(type_):
        return TupleType()
    if isinstance(type_, TupleType):
        return TupleType(tuple(map(_gradient_type, type_.fields)))
    return forget_symbols(type_, lambda symbol: False)


def _pullback_type(result: Type, inputs: Iterable[Var]) -> FuncType:
    return FuncType((_gradient_type(result),), TupleType(tuple(_gradient_type(x.type) for x in inputs)))


def _reversed_type(function: Function, inputs: Iterable[Var]) -> FuncType:
    result = TupleType((function.result_type, _pullback_type(function.result_type, inputs)))
    return FuncType(tuple(param.type for param in function.params), result, function.pure)


def _is_present(gradient: Gradient) -> bool:
    return any(map(_is_present, gradient)) if isinstance(gradient, tuple) else gradient is not None


def _filled(gradient: Gradient, value: Expr, finish: Callable[[Expr], Expr] = lambda x: x) -> Expr:
    """As a value of the `_gradient_type` of `value`."""
    if not is_differentiable(value.type):
        if _is_present(gradient):
            raise _untraceable(value.type)
        return Tuple()
    if isinstance(value.type, TupleType):
        parts = gradient if isinstance(gradient, tuple) else [None] * len(value.type.fields)
        return Tuple(tuple(_filled(*pair, finish) for pair in zip(parts, fields_of(value), strict=True)))
    return finish(gradient) if isinstance(gradient, Expr) else ops.zeros_like(value)


def _fitted(gradient: Gradient, type_: Type, out: Bindings) -> Gradient:
    """With the sizes that `type_` has names for."""
    if isinstance(gradient, tuple) and isinstance(type_, TupleType):
        return tuple(_fitted(*pair, out) for pair in zip(gradient, type_.fields, strict=True))
    if not isinstance(gradient, Expr):
        return gradient
    own = tensor_type(gradient)
    shape = own.shape if not isinstance(type_, TensorType) or type_.shape is None else type_.shape
    return out.atom(gradient if shape == own.shape else MatchCast(gradient, replace(own, shape=shape)))


def _unpacked(value: Expr) -> Gradient:
    return tuple(map(_unpacked, fields_of(value))) or None if isinstance(value.type, TupleType) else value


def _sum(a: Gradient, b: Gradient) -> Gradient:
    if isinstance(a, tuple) and isinstance(b, tuple):
        return tuple(map(_sum, a, b))
    return a if b is None else b if a is None else ops.add(a, b)


@dataclass(frozen=True)
class _Step:
    """A binding whose variable varies. With a `pullback`, that gives the gradients of `inputs`."""

    binding: Binding
    pullback: Expr | None = None
    inputs: Sequence[Expr] = ()


@dataclass
class _Scope:
    """What is known in a block. A nested block starts with a copy."""

    varying: set[Expr]
    closures: dict[Expr, Function] = field(default_factory=dict)
    reversed: dict[Expr, Var] = field(default_factory=dict)  # the closures that give a pullback too

    def nested(self, varying: Iterable[Var] = ()) -> _Scope:
        return _Scope({*self.varying, *varying}, dict(self.closures), dict(self.reversed))

    def inputs(self, value: Expr) -> list[Var]:
        """The variables from outside that `value` reads, itself or through closures, and that vary."""
        reached = post_order(used_vars(value), lambda x: used_vars(self.closures[x]) if x in self.closures else ())
        return [x for x in reached if x in self.varying and x not in self.closures]


class Reverse:
    def __init__(self, module: Module, taken: str) -> None:
        self._module, self._names, self._sizes = module, Names([*module, taken]), SizeNames(module)
        self._calls = CallGradients(module, self._names)
        self._reversed: dict[tuple[str, tuple[bool, ...]], Global] = {}
        self._functions: dict[str, Function] = {}

    def functions(self) -> dict[str, Function | Kernel]:
        """The private ones that gradients call."""
        return {**self._functions, **{name: kernel for kernel, name in self._calls.kernels.items()}}

    def value_and_gradients(self, function: Function, positions: Sequence[int]) -> Function:
        function, out = self._copy(function), Bindings()
        inputs, result = [function.params[at] for at in positions], function.body.result
        steps = self._forward(function.body, scope := _Scope(set(inputs)), out)
        loss, *others = fields_of(result) if isinstance(result.type, TupleType) else (result,)
        seed: Gradient = ops.ones_like(loss)
        seed = (seed, *[None] * len(others)) if isinstance(result.type, TupleType) else seed
        found = self._backward(steps, result, seed, scope, out)
        # No two results share memory.
        gradients = Tuple(tuple(_filled(found.get(x), x, ops.copy) for x in inputs))
        both = out.atom(Tuple((result, gradients)))
        body = Block(tuple(out.items), both)
        return replace(function, body=body, result_type=block_type(body, symbols_in(x.type for x in function.params)))

    # The way forward

    def _forward(self, block: Block, scope: _Scope, out: Bindings) -> list[_Step]:
        steps = []
        for given in block.bindings:
            out.location = given.location
            try:
                for binding in self._with_sizes(given) if scope.inputs(given.value) else [given]:
                    var, value = binding.var, binding.value
                    varies = _may_vary(var.type) and bool(scope.inputs(value))
                    if isinstance(value, Function):
                        scope.closures[var] = value
                    if varies and not isinstance(value, Function):
                        steps.append(self._step(binding, scope, out))
                    else:
                        out.emit(value, var)
                    scope.varying |= {var} if varies else set()
            except SuppleError as error:
                raise error.at(given.location) from None
        return steps

    def _with_sizes(self, binding: Binding) -> list[Binding]:
        """The same, with a name for each size of an operator's operands and result."""
        if not isinstance(binding.value, Call) or not binding.value.op.define:
            return [binding]
        out = Bindings(location=binding.location)
        call = self._sizes.sized_call(binding.value, out)
        out.emit(call if call.type == binding.var.type else out.emit(call), binding.var)
        return out.items

    def _copy(self, function: Function) -> Function:
        for binding in all_bindings(function.body):
            match binding.value:
                case Invoke(Global(name)) | Call(ops.call_tir_inplace, (Global(name), _)) if (
                    name in self._module.kernels
                ):
                    message = f"the kernel {name} writes into its arguments, so this function has no gradient"
                    raise UnsupportedError(message).at(binding.location)
        return copied(function)

    def _step(self, binding: Binding, scope: _Scope, out: Bindings) -> _Step:
        var, value = binding.var, binding.value
        for arg in value.args if isinstance(value, Invoke) else ():
            if scope.inputs(arg) and not _is_plain(arg.type):
                raise _untraceable(arg.type)
        match value:
            case If(condition, then, otherwise):
                inputs: Sequence[Expr] = (read := scope.inputs(value))
                then, otherwise = (self._with_pullback(x, var.type, read, scope.nested()) for x in (then, otherwise))
                both: Expr = If(condition, then, otherwise, TupleType((var.type, _pullback_type(var.type, read))))
            case Invoke(Global(name), args):
                mask = tuple(is_differentiable(x.type) and bool(scope.inputs(x)) for x in args)
                both, inputs = (
                    invoke(self._global(name, mask), args),
                    [x for x, on in zip(args, mask, strict=True) if on],
                )
            case Invoke(callee, args) if callee in scope.closures:
                function = scope.closures[callee]
                chosen = [x for x, param in zip(args, function.params, strict=True) if is_differentiable(param.type)]
                both, inputs = invoke(self._closure(callee, scope, out), args), [*chosen, *scope.inputs(function)]
            case _:
                out.emit(value, var)
                return _Step(binding)
        both = out.atom(both)
        out.emit(both[0] if both[0].type == var.type else MatchCast(both[0], var.type), var)
        return _Step(binding, out.atom(both[1]), inputs)

    def _with_pullback(self, block: Block, result_type: Type, inputs: Sequence[Var], scope: _Scope) -> Block:
        out, back, type_ = Bindings(), Bindings(), _pullback_type(result_type, inputs)
        steps, seed = self._forward(block, scope, out), Var("gradient", _gradient_type(result_type))
        found = self._backward(steps, block.result, _unpacked(seed), scope, back)
        gradients = back.atom(Tuple(tuple(_filled(found.get(x), x) for x in inputs)))
        pullback = out.emit(Function((seed,), Block(tuple(back.items), gradients), type_.result), "pullback")
        return Block(tuple(out.items), Tuple((block.result, pullback)))

    def _reversed_function(self, function: Function, inputs: Sequence[Var], scope: _Scope) -> Function:
        body = self._with_pullback(function.body, function.result_type, inputs, scope)
        return replace(function, body=body, result_type=_reversed_type(function, inputs).result)

    def _global(self, name: str, mask: tuple[bool, ...]) -> Global:
        if (name, mask) not in self._reversed:
            function = self._copy(self._module.graph_functions[name])
            inputs = [x for x, varies in zip(function.params, mask, strict=True) if varies]
            new = self._reversed[name, mask] = Global(
                self._names.fresh(f"{name}_pullback"), _reversed_type(function, inputs)
            )
            attrs = Attrs({key: value for key, value in function.attrs.items() if key not in ("inputs", "outputs")})
            both = self._reversed_function(function, inputs, _Scope(set(inputs)))
            self._functions[new.name] = replace(both, private=True, attrs=attrs)
        return self._reversed[name, mask]

    def _closure(self, var: Expr, scope: _Scope, out: Bindings) -> Var:
        if var not in scope.reversed:
            function = copied(scope.closures[var])
            params = [x for x in function.params if is_differentiable(x.type)]
            inputs = [*params, *scope.inputs(function)]
            new = scope.reversed[var] = Var(f"{getattr(var, 'name', '')}_pullback", _reversed_type(function, inputs))
            out.emit(self._reversed_function(function, inputs, scope.nested(params)), new)
        return scope.reversed[var]

    # The way back

    def _backward(
        self, steps: Sequence[_Step], result: Expr, seed: Gradient, scope: _Scope, out: Bindings
    ) -> dict[Expr, Gradient]:
        found: dict[Expr, Gradient] = {}

        def add(value: Expr, gradient: Gradient) -> None:
            if isinstance(value, Tuple) and isinstance(gradient, tuple):
                for pair in zip(value.fields, gradient, strict=True):
                    add(*pair)
            elif isinstance(value, GetItem):
                places = range(len(fields_of(value.source)))
                add(value.source, tuple(gradient if at == value.index else None for at in places))
            elif value in scope.varying:
                found[value] = _sum(found.get(value), _fitted(gradient, value.type, out))

        add(result, seed)
        for step in reversed(steps):
            out.location = step.binding.location
            try:
                if _is_present(gradient := found.get(step.binding.var)):
                    for operand, part in self._parts(step, gradient, scope, out):
                        add(operand, part)
            except SuppleError as error:
                raise error.at(step.binding.location) from None
        return found

    def _parts(self, step: _Step, gradient: Gradient, scope: _Scope, out: Bindings) -> Iterator[tuple[Expr, Gradient]]:
        var, value = step.binding.var, step.binding.value
        if step.pullback is not None:
            given = out.atom(invoke(step.pullback, [out.atom(_filled(gradient, var))]))
            yield from zip(step.inputs, map(_unpacked, fields_of(given)), strict=True)
        elif isinstance(value, Call):
            yield from self._calls.parts(value, var, gradient, lambda x: bool(scope.inputs(x)), out)
        elif isinstance(value, Invoke):
            raise _untraceable(value.callee.type)
        else:
            yield value.value if isinstance(value, MatchCast) else value, gradient
