"""Lowers the functions of a module, one binding at a time.

A nested function becomes a function of the program that also takes what it captures: variables, then symbols. A public
kernel becomes a function that checks its arguments and launches it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from supple import dtypes
from supple.errors import SuppleError, SuppleTypeError, SuppleValueError
from supple.ir import expr as ir
from supple.ir.device import VDevice
from supple.ir.module import Module
from supple.ir.types import TensorType, TupleType, Type
from supple.ir.walk import used_vars
from supple.kernel.stmt import Kernel
from supple.kernel.walk import written_buffers
from supple.lowering import builtins, records
from supple.lowering.devices import Devices, is_on_host
from supple.lowering.emitter import Emitter
from supple.lowering.kernels import Kernels, parameter_type
from supple.lowering.matching import Expected, match
from supple.lowering.native_calls import lower_native_call
from supple.lowering.prune import prune
from supple.lowering.sizes import Sizes
from supple.native.abi import DTYPE_CODES, DeviceType, Scalar, Tag, Tensor
from supple.ops import calls, devices
from supple.ops.define import common_device, fields_of
from supple.passes.aliases import Fate, analyze
from supple.passes.allocate_outputs import DESTINATION_PASSING
from supple.passes.size_bounds import Bounds
from supple.runtime import program
from supple.runtime.program import Operand, Parameter, Program, float_word
from supple.target import DEVICE_TYPES, Target


@dataclass(frozen=True)
class Lowered:
    """A program, and what it refers to: constants by index, and kernels by symbol."""

    program: Program
    constants: list[object]
    kernels: Mapping[Target, Mapping[str, Kernel]]


def lower_module(module: Module, target: Target) -> Lowered:
    """`target` is that of the tensors whose types name no device."""
    return _ModuleLowering(module, target).run()


class _ModuleLowering:
    def __init__(self, module: Module, target: Target) -> None:
        self.module, self.target = module, target
        self.devices = Devices(module, target, self.constant_index)
        self.kernels = Kernels(module, self.devices)
        self._aliases = analyze(module)
        self._constants: list[object] = []
        self._constant_indices: dict[object, int] = {}
        self._builders: list[Callable[[], program.Function]] = []
        self._indices: dict[str, int] = {}

    def run(self) -> Lowered:
        for name, function in self.module.functions.items():
            if not function.private:
                self.function_index(name)
        # The list grows as functions turn out to be needed.
        functions = [build() for build in self._builders]
        natives = (x.symbol for f in functions for x in program.walk(f.body) if isinstance(x, program.NativeCall))
        return Lowered(
            Program(tuple(functions), tuple(dict.fromkeys(natives))), self._constants, self.kernels.by_target()
        )

    def constant_index(self, value: object) -> int:
        key = value if isinstance(value, str) else id(value)
        if key not in self._constant_indices:
            self._constant_indices[key] = len(self._constants)
            self._constants.append(value)
        return self._constant_indices[key]

    def function_index(self, name: str) -> int:
        if name not in self._indices:
            self._indices[name] = self.add_function(partial(self._global_function, name))
        return self._indices[name]

    def add_function(self, build: Callable[[], program.Function]) -> int:
        self._builders.append(build)
        return len(self._builders) - 1

    def _global_function(self, name: str) -> program.Function:
        function = self.module[name]
        if isinstance(function, Kernel):
            return self._kernel_function(name, function)
        fates = self._aliases[name].fate
        lowering = _FunctionLowering(self, name, Bounds().inside(function))
        params = [
            lowering.parameter(param.name, Fate.WRITTEN in fates[param], self.devices.place(param.type))
            for param in function.params
        ]
        device_type = None if function.private else DEVICE_TYPES[self.target.kind]

        def emit() -> list[Operand]:
            self.devices.open(lowering.emitter, () if function.private else params)
            return lowering.body(function, params, device_type)

        body = prune(lowering.emitter.block(emit))
        structure = function.attrs.get("inputs"), function.attrs.get("outputs")
        return program.Function(name, tuple(params), body, not function.private, *structure)

    def _kernel_function(self, name: str, kernel: Kernel) -> program.Function:
        emitter, written = Emitter(), written_buffers(kernel.body)
        params = tuple(
            Parameter(param.name, emitter.register(), param in written, self.devices.place(parameter_type(param)))
            for param in kernel.params
        )

        def body() -> list[Operand]:
            self.devices.open(emitter, params)
            self.kernels.call(emitter, name, self.devices.resolve(None), [param.register for param in params])
            return [emitter.record(Tag.NONE)]

        return program.Function(name, params, prune(emitter.block(body)), not kernel.private)


class _FunctionLowering:
    def __init__(self, owner: _ModuleLowering, name: str, bounds: Bounds) -> None:
        self._owner, self._name = owner, name
        self.emitter, self.devices = Emitter(), owner.devices
        self.sizes = Sizes(self.emitter, bounds)
        self._values: dict[ir.Var, Operand] = {}

    def parameter(self, name: str, written: bool = False, place: tuple[int, int] | None = None) -> Parameter:
        return Parameter(name, self.emitter.register(), written, place)

    def body(self, function: ir.Function, params: Sequence[Parameter], device_type: int | None = None) -> list[Operand]:
        expected = [
            Expected(f"{self._name}: {var.name}", param.register, var.type)
            for var, param in zip(function.params, params, strict=True)
        ]
        self._values.update(zip(function.params, match(self.sizes, expected, device_type), strict=True))
        (result,) = self._block(function.body)
        return [self._as_type(f"{self._name}: the result", result, function.result_type)]

    def atom(self, value: ir.Expr) -> Operand:
        """The record of an atom."""
        emitter = self.emitter
        match value:
            case ir.Var(name):
                if value not in self._values:
                    raise SuppleValueError(f"{self._name}: {name} is used where it is not defined")
                return self._values[value]
            case ir.Constant():
                return self._atom_on(value, value.vdevice)
            case ir.Tuple(fields):
                return records.make_items(emitter, Tag.TUPLE, list(map(self.atom, fields)))
            case ir.ShapeValue(shape):
                return records.make_items(emitter, Tag.SHAPE, list(map(self.sizes.value, shape)))
            case ir.PrimValue(bool(flag)):
                return emitter.record(Tag.BOOL, int(flag))
            case ir.PrimValue(number):
                if isinstance(number, float):
                    return emitter.record(Tag.FLOAT, float_word(number))
                return emitter.record(Tag.INT, self.sizes.value(number))
            case ir.StringValue(text) | ir.DTypeValue(text):
                return emitter.ahead(lambda result: program.Constant(result, self._owner.constant_index(text)))
            case ir.NoneValue():
                return emitter.record(Tag.NONE)
            case ir.Global(name):
                return emitter.record(Tag.CLOSURE, self._owner.function_index(name), 0)
        raise SuppleValueError(f"{self._name} is not in normal form: a {type(value).__name__} is used as an operand")

    def _atom_on(self, value: ir.Expr, wanted: VDevice | None) -> Operand:
        """A constant that names no device is given to whichever one wants it."""
        if not isinstance(value, ir.Constant):
            return self.atom(value)
        device = self.devices.resolve(value.vdevice or wanted)
        if is_on_host(device):
            return self.emitter.remembered(value, lambda: self._constant(value))
        return self.emitter.remembered((value, device), lambda: self.devices.constant(self.emitter, value, device))

    def _kernel_argument(self, value: ir.Expr, device: VDevice) -> Operand:
        """What is derived from constants has no device in its type, and may have to be brought to the kernel's."""
        record = self._atom_on(value, device)
        if isinstance(value.type, TensorType) and value.type.vdevice is None:
            actual = self.emitter.word(record, Tensor.DEVICE_TYPE) if device != self.devices.resolve(None) else None
            if isinstance(actual, int) and actual != device.device_type:
                return self.devices.copy(self.emitter, record, device.device_type, device.vdevice_id)
        return record

    def _constant(self, constant: ir.Constant) -> Operand:
        emitter, array, index = self.emitter, constant.data, self._owner.constant_index(constant.data)
        record = emitter.ahead(lambda result: program.Constant(result, index))
        data = emitter.ahead(lambda result: program.ConstantData(result, index))
        dtype = DTYPE_CODES[dtypes.canonical(array.dtype)]
        emitter.describe(record, (Tag.TENSOR, data, dtype, DeviceType.CPU, 0, None, 0, array.ndim, *array.shape))
        return record

    def _as_type(self, subject: str, record: Operand, type_: Type) -> Operand:
        return match(self.sizes, [Expected(subject, record, type_)])[0]

    def _block(self, block: ir.Block) -> list[Operand]:
        for binding in block.bindings:
            var, value = binding.var, binding.value
            self.emitter.location = binding.location
            try:
                record = self._value(var, value)
                self.emitter.location = binding.location
                if var.type != value.type:
                    record = self._as_type(f"{self._name}: {var.name}", record, var.type)
            except SuppleError as error:
                raise error.at(binding.location) from None
            self._values[var] = record
        self.emitter.location = None
        return [self.atom(block.result)]

    def _value(self, var: ir.Var, value: ir.Expr) -> Operand:
        """The record of a bound value. Whatever comes from elsewhere is matched against its type."""
        emitter = self.emitter
        match value:
            case ir.Call():
                return self._call(value)
            case ir.GetItem(source, index):
                return records.item(emitter, self.atom(source), index)
            case ir.Function():
                return self._closure(var, value)
            case ir.MatchCast(source):
                return self._as_type(f"{self._name}: match_cast of {_called(source)}", self.atom(source), value.type)
            case ir.Invoke(callee, args):
                return self._as_type(f"the result of {_called(callee)}", self._invoke(callee, args), value.type)
            case ir.If(condition, then, otherwise):
                test = builtins.truth(self, condition)
                (result,) = emitter.conditional(test, partial(self._block, then), partial(self._block, otherwise))
                return self._as_type(f"{self._name}: {var.name}", result, value.type)
        return self.atom(value)

    def _invoke(self, callee: ir.Expr, args: Sequence[ir.Expr]) -> Operand:
        wanted = dict(enumerate(getattr(param, "vdevice", None) for param in getattr(callee.type, "params", ()) or ()))
        arguments = tuple(self._atom_on(arg, wanted.get(at)) for at, arg in enumerate(args))
        if not isinstance(callee, ir.Global):
            closure = self.atom(callee)
            return self.emitter.in_order(lambda result: program.CallClosure(result, closure, arguments))
        count, index = len(self._owner.module[callee.name].params), self._owner.function_index(callee.name)
        if count != len(args):
            raise SuppleTypeError(f"{callee.name}: expected {count} arguments, got {len(args)}")
        return self.emitter.in_order(lambda result: program.Call(result, index, arguments))

    def _call(self, call: ir.Call) -> Operand:
        if call.op in builtins.FINAL:
            return builtins.FINAL[call.op](self, call)
        if call.op is calls.run_native:
            return lower_native_call(self, call)
        match call.args:
            case (ir.Global(name), args) if call.op is calls.run_kernel:
                types = [arg.type for arg in fields_of(args) if isinstance(arg.type, TensorType)]
                device = self.devices.resolve(common_device(types))
                arguments = [self._kernel_argument(arg, device) for arg in fields_of(args)]
                self._owner.kernels.call(self.emitter, name, device, arguments)
                return builtins.nothing(self)
            case (ir.StringValue(name), args) if call.op in (
                calls.call_packed,
                calls.call_pure_packed,
                calls.run_packed,
            ):
                result = self._packed(name, fields_of(args), call.attrs.get("destinations", 0))
                # Python has no way to return nothing but None.
                if call.type == TupleType():
                    return builtins.nothing(self)
                return self._as_type(f"the result of {name}", result, call.type)
        raise SuppleValueError(f"{self._name} still calls {call.op}: the pipeline lacks {_missing_stage(call)}")

    def _packed(self, name: str, args: Sequence[ir.Expr], destinations: int) -> Operand:
        if name in builtins.INLINE:
            return builtins.call_inline(self, name, args)
        arguments = tuple(map(self.atom, args))
        return self.emitter.in_order(lambda result: program.Callback(result, name, arguments, destinations))

    def _closure(self, var: ir.Var, function: ir.Function) -> Operand:
        captured = {used: self._values[used] for used in used_vars(function) if used in self._values}
        symbols = self.sizes.bound()

        def build() -> program.Function:
            inner = _FunctionLowering(self._owner, var.name, self.sizes.bounds.inside(function))
            params = [inner.parameter(param.name) for param in function.params]
            extra = [inner.parameter(name) for name in (*(used.name for used in captured), *symbols)]

            def emit() -> Sequence[Operand]:
                registers = [param.register for param in extra]
                inner._values[var] = inner.emitter.record(Tag.CLOSURE, index, len(registers), *registers)
                inner._values.update(zip(captured, registers, strict=False))
                for name, register in zip(symbols, registers[len(captured) :], strict=True):
                    inner.sizes.bind(name, inner.emitter.word(register, Scalar.VALUE))
                for used in captured:
                    inner._as_type(f"{var.name}: {used.name}", inner._values[used], used.type)
                return inner.body(function, params)

            return program.Function(
                f"{self._name}.{var.name}", (*params, *extra), prune(inner.emitter.block(emit)), False
            )

        index = self._owner.add_function(build)
        held = [*captured.values(), *(self.emitter.record(Tag.INT, value) for value in symbols.values())]
        return self.emitter.record(Tag.CLOSURE, index, len(held), *held)


def _called(value: ir.Expr) -> str:
    return value.name if isinstance(value, ir.Var | ir.Global) else "a value"


def _missing_stage(call: ir.Call) -> str:
    if call.op.define or call.op is devices.hint_on_device:
        return "the legalize stage (legalize_passes)"
    if call.op in DESTINATION_PASSING:
        return "the dataflow lower stage (dataflow_lower_passes)"
    return "the finalize stage (finalize_passes)"
