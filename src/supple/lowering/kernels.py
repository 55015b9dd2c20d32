"""Lowers calls of kernels: checks the arguments against the kernel's parameters, and queues the launch."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from supple import arith
from supple.arith import Dim, Symbol
from supple.errors import SuppleTypeError, SuppleValueError, UnsupportedError
from supple.ir.device import VDevice
from supple.ir.module import Module
from supple.ir.types import PrimType, TensorType, Type
from supple.kernel.cost import scratch_bytes, work
from supple.kernel.expr import Buffer, Var
from supple.kernel.stmt import Kernel
from supple.kernel.walk import launches, native_params, written_buffers
from supple.lowering import records
from supple.lowering.devices import Devices, is_on_host
from supple.lowering.emitter import Emitter
from supple.lowering.matching import Expected, match
from supple.lowering.sizes import Sizes
from supple.native.abi import ErrorKind, Scalar, Storage, StorageKind, Tensor
from supple.passes.size_bounds import Bounds
from supple.runtime.program import KernelCall, Operand
from supple.target import Target
from supple.targets import has_backend


def parameter_type(param: Buffer | Symbol | Var) -> Type:
    if isinstance(param, Buffer):
        return TensorType(param.shape, param.dtype)
    return PrimType("int64", param) if isinstance(param, Symbol) else PrimType(param.dtype)


@dataclass(frozen=True)
class _Entry:
    """What every call of one kernel needs to know."""

    symbol: str
    kernel: Kernel
    types: list[Type]
    implied: list[Symbol]
    written: list[Buffer]
    costs: list[Dim]  # work, private bytes and shared bytes
    blocks: list[Dim]  # of each launch on a GPU


class Kernels:
    """The kernels that a program calls, with a symbol for each on each target."""

    def __init__(self, module: Module, devices: Devices) -> None:
        self._kernels, self._devices = module.kernels, devices
        self._entries: dict[tuple[str, Target], _Entry] = {}
        # Errors name the kernel as its author does, although the call goes to its scheduled form.
        self._written_names = {
            kernel.attrs["when_disjoint"]: name
            for name, kernel in module.kernels.items()
            if "when_disjoint" in kernel.attrs
        }

    def by_target(self) -> dict[Target, dict[str, Kernel]]:
        """What has to be compiled, by symbol."""
        found: dict[Target, dict[str, Kernel]] = {}
        for (_, target), entry in self._entries.items():
            found.setdefault(target, {})[entry.symbol] = entry.kernel
        return found

    def call(self, emitter: Emitter, name: str, device: VDevice, args: Sequence[Operand]) -> None:
        entry, name = self._entry(name, device.target), self._written_names.get(name, name)
        if len(args) != len(entry.types):
            params = ", ".join(param.name for param in entry.kernel.params)
            raise SuppleTypeError(f"{name}: expected {len(entry.types)} arguments ({params}), got {len(args)}")
        if "when_disjoint" not in entry.kernel.attrs:
            self._launch(emitter, name, entry, device, args)
            return
        args = self._checked(emitter, name, entry, device, args)[1]
        faster = self._entry(entry.kernel.attrs["when_disjoint"], device.target)
        emitter.branch(
            _disjoint(emitter, entry, args),
            lambda: self._launch(emitter, name, faster, device, args),
            lambda: self._launch(emitter, name, entry, device, args),
        )

    def _entry(self, name: str, target: Target) -> _Entry:
        if (name, target) not in self._entries:
            if name not in self._kernels:
                raise SuppleValueError(f"the module has no kernel {name!r}")
            if not has_backend(target):
                raise UnsupportedError(f"the kernel {name} runs on {target.kind!r}, for which Supple has no back end")
            kernel = self._kernels[name]
            if target.is_host and launches(kernel):
                raise SuppleValueError(f"the kernel {name} is scheduled for a GPU, but is called on the CPU")
            # The number keeps symbols apart, and the prefix keeps them clear of any library's.
            symbol = f"supple_kernel_{len(self._entries)}_{re.sub('[^A-Za-z0-9]+', '_', name)[:80]}"
            implied = [param for param in native_params(kernel)[len(kernel.params) :] if isinstance(param, Symbol)]
            self._entries[name, target] = _Entry(
                symbol,
                kernel,
                list(map(parameter_type, kernel.params)),
                implied,
                written_buffers(kernel.body),
                [arith.maximum(cost, 0) for cost in (work(kernel), *scratch_bytes(kernel))],
                [arith.maximum(loop.index.extent, 0) for loop in launches(kernel)],
            )
        return self._entries[name, target]

    def _checked(
        self, emitter: Emitter, name: str, entry: _Entry, device: VDevice, args: Sequence[Operand]
    ) -> tuple[Sizes, list[Operand]]:
        sizes, params = Sizes(emitter, Bounds()), entry.kernel.params
        place = None if is_on_host(device) else VDevice(device.target.kind, device.vdevice_id)
        expected = [
            Expected(
                f"{name}: {param.name}", arg, replace(type_, vdevice=place) if isinstance(type_, TensorType) else type_
            )
            for param, arg, type_ in zip(params, args, entry.types, strict=True)
        ]
        checked = match(sizes, expected, device.device_type, eager=True)
        for param, arg in zip(params, checked, strict=True):
            if param in entry.written:
                _require_writable(emitter, f"{name}: {param.name}", arg)
        return sizes, checked

    def _launch(
        self, emitter: Emitter, name: str, entry: _Entry, device: VDevice, args: Sequence[Operand]
    ) -> tuple[()]:
        sizes, checked = self._checked(emitter, name, entry, device, args)
        words = [
            emitter.word(arg, Tensor.DATA if isinstance(param, Buffer) else Scalar.VALUE)
            for param, arg in zip(entry.kernel.params, checked, strict=True)
        ]
        call = KernelCall(entry.symbol, (*words, *map(sizes.unchecked, (*entry.implied, *entry.blocks))))
        if is_on_host(device):
            emitter.launch(call, *map(sizes.unchecked, entry.costs))
        else:
            self._devices.launch(emitter, device, call, sizes.unchecked(arith.total(entry.costs[1:])))
        return ()


def _require_writable(emitter: Emitter, subject: str, tensor: Operand) -> None:
    kind = emitter.word(emitter.word(tensor, Tensor.STORAGE), Storage.KIND)
    emitter.check(
        emitter.binary("ne", kind, StorageKind.READ_ONLY),
        ErrorKind.VALUE,
        lambda: [f"{subject} is written, but is a constant or a read-only array"],
    )


def _disjoint(emitter: Emitter, entry: _Entry, args: Sequence[Operand]) -> Operand:
    """Whether no written argument overlaps another argument."""
    ranges = []
    for param, arg in zip(entry.kernel.params, args, strict=True):
        if isinstance(param, Buffer):
            start = emitter.word(arg, Tensor.DATA)
            ranges.append(
                (param in entry.written, start, emitter.binary("add", start, records.tensor_bytes(emitter, arg)))
            )
    tests = [
        emitter.binary("or", emitter.binary("le", stop, other_start), emitter.binary("le", other_stop, start))
        for (written, start, stop), (other_written, other_start, other_stop) in combinations(ranges, 2)
        if written or other_written
    ]
    return emitter.combine("and", tests, 1)
