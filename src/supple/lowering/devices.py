"""Lowers what a program does on a GPU, all of which is calls back into the host.

Tensors there are records like any other, whose DATA the program computes with but never reads. Memory comes from one
call for each storage, and constants from one call for each device. Consecutive kernels go out as one call.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from supple import dtypes
from supple.errors import UnsupportedError
from supple.ir.device import VDevice
from supple.ir.expr import Constant
from supple.ir.module import Module
from supple.ir.types import TensorType, Type
from supple.ir.walk import all_bindings
from supple.lowering import records
from supple.lowering.emitter import Emitter
from supple.native.abi import DTYPE_CODES, DeviceType, Items, Storage, StorageKind, Tag, Tensor
from supple.nodes import lazy
from supple.runtime import program
from supple.runtime.devices import KINDS, builtins
from supple.runtime.program import Callback, KernelCall, MakeRecord, Operand, Parameter, Register
from supple.runtime.tensor import Device
from supple.target import Target


def is_on_host(device: VDevice) -> bool:
    return device.device_type == DeviceType.CPU


class Devices:
    """The devices of one module. A `Target` among the constants stands for the code that is compiled for it."""

    def __init__(self, module: Module, target: Target, constant_index: Callable[[object], int]) -> None:
        self._module, self._target, self._constant_index = module, target, constant_index
        self._default = VDevice.resolve(None, target)
        self._constants: dict[Device, builtins.Constants] = {}
        self._offsets: dict[tuple[Device, int], int] = {}
        self._arenas: set[tuple[Emitter, Operand]] = set()
        self._targets: dict[Target, Target] = {}

    def resolve(self, device: VDevice | None) -> VDevice:
        return self._default if device is None else VDevice.resolve(device, self._target)

    def place(self, type_: Type) -> tuple[int, int] | None:
        """The type and number of the GPU that a value is on, if it is a tensor on one."""
        device = self.resolve(type_.vdevice) if isinstance(type_, TensorType) else None
        return None if device is None or is_on_host(device) else (device.device_type, device.vdevice_id)

    @lazy
    def _has_gpu(self) -> bool:
        functions = self._module.graph_functions.values()
        values = [x for f in functions for x in (*f.params, *(binding.var for binding in all_bindings(f.body)))]
        placed = (x.type for x in values if isinstance(x.type, TensorType) and x.type.vdevice)
        return any(map(self.place, (TensorType(), *placed)))

    def may_be_off_host(self, emitter: Emitter, tensor: Operand) -> bool:
        device_type = emitter.word(tensor, Tensor.DEVICE_TYPE)
        return device_type != DeviceType.CPU if isinstance(device_type, int) else self._has_gpu

    def open(self, emitter: Emitter, parameters: Sequence[Parameter]) -> None:
        """Comes before the arguments are checked: where a GPU is missing, that is why they are not on it."""
        for place in dict.fromkeys(
            parameter.gpu for parameter in parameters if parameter.gpu and parameter.gpu[0] in KINDS
        ):
            request = records.make_items(emitter, Tag.SHAPE, place)
            emitter.ahead(partial(Callback, name=builtins.OPEN, arguments=(request,)))

    def allocate(self, emitter: Emitter, device: VDevice, size: Operand, is_arena: bool) -> Operand:
        """A vector of bytes."""
        _require_back_end(device)
        name, place = (
            builtins.ALLOCATE_ARENA if is_arena else builtins.ALLOCATE,
            (device.device_type, device.vdevice_id),
        )
        request = records.make_items(emitter, Tag.SHAPE, [size, *place])
        storage = emitter.ahead(lambda result: Callback(result, name, (request,)))
        emitter.describe(storage, (Tag.TENSOR, None, DTYPE_CODES["uint8"], *place, None, 0, 1, size))
        emitter.learn((emitter.word(storage, Tensor.STORAGE), Storage.KIND), StorageKind.BORROWED)
        if is_arena:
            self._arenas.add((emitter, storage))
        return storage

    def release(self, emitter: Emitter, storage: Operand) -> None:
        """Storage other than an arena may have other owners by now, and is let go of when the call ends."""
        if (emitter, storage) in self._arenas:
            emitter.in_order(lambda result: Callback(result, builtins.RELEASE, (storage,)))

    def constant(self, emitter: Emitter, constant: Constant, device: VDevice) -> Operand:
        _require_back_end(device)
        place, array = Device(device.device_type, device.vdevice_id), constant.data
        constants = self._constants.setdefault(place, builtins.Constants(place))
        if (place, id(array)) not in self._offsets:
            self._offsets[place, id(array)] = constants.add(array)

        def upload() -> Operand:
            arguments = (self._object(emitter, constants),)
            block = emitter.ahead(lambda result: Callback(result, builtins.CONSTANTS, arguments))
            emitter.describe(block, (Tag.TENSOR, None, None, place.device_type, place.device_id))
            return block

        block, dtype = emitter.remembered(constants, upload), DTYPE_CODES[dtypes.canonical(array.dtype)]
        data = emitter.binary("add", emitter.word(block, Tensor.DATA), self._offsets[place, id(array)])
        return records.view_of(emitter, block, data, 0, dtype, records.Shape(array.ndim, array.shape))

    def copy(self, emitter: Emitter, tensor: Operand, device_type: Operand, device_id: Operand) -> Operand:
        arguments = (tensor, emitter.record(Tag.INT, device_type), emitter.record(Tag.INT, device_id))
        return emitter.in_order(lambda result: Callback(result, "vm.builtin.to_device", arguments))

    def launch(self, emitter: Emitter, device: VDevice, call: KernelCall, scratch_bytes: Operand) -> None:
        target = self._targets.setdefault(device.target, device.target)  # constants are told apart by identity
        emitter.defer(_Batch(self, emitter, target, device.vdevice_id), (call, scratch_bytes))

    def _object(self, emitter: Emitter, value: object) -> Register:
        return emitter.ahead(lambda result: program.Constant(result, self._constant_index(value)))


@dataclass(frozen=True)
class _Batch:
    devices: Devices
    emitter: Emitter
    target: Target
    device_id: int

    def __call__(self, calls: Sequence[tuple[KernelCall, Operand]]) -> None:
        emitter = self.emitter
        arguments = (
            self.devices._object(emitter, self.target),
            emitter.record(Tag.INT, self.device_id),
            self.devices._object(emitter, " ".join(call.symbol for call, _ in calls)),
            records.make_items(emitter, Tag.SHAPE, [word for call, _ in calls for word in call.words]),
            emitter.record(Tag.INT, emitter.combine("max", dict.fromkeys(size for _, size in calls), 0)),
        )
        emitter.ahead(lambda result: Callback(result, builtins.LAUNCH, arguments))


def _require_back_end(device: VDevice) -> None:
    if device.device_type not in KINDS:
        raise UnsupportedError(f"cannot allocate on {device}: Supple has no back end for {device.target.kind!r}")


def arena_sizes(function: program.Function) -> Iterator[Operand]:
    """The bytes of each arena that a function takes on a GPU."""
    made = {x.result: x.words for x in program.walk(function.body) if isinstance(x, MakeRecord)}
    for instruction in program.walk(function.body):
        match instruction:
            case Callback(_, builtins.ALLOCATE_ARENA, (Register() as request,)):
                yield made[request][Items.ITEMS]
