"""A module's `forward`, compiled once for each form of its arguments, with every size that the model leaves open."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from operator import is_
from typing import Any

import torch
from torch.export import Dim
from torch.utils import _pytree as pytree
from torch.utils.dlpack import from_dlpack as to_torch

from supple.acceleration.gradients import Recomputation, is_transformed
from supple.acceleration.method import Method, NotCompiled, Tensors
from supple.acceleration.padding import Padding
from supple.compiler import compile
from supple.errors import SuppleError, UnsupportedError
from supple.frontends.torch.devices import choose_target
from supple.ir.device import VDevice
from supple.runtime.layouts import from_dlpack
from supple.runtime.registry import DRAW
from supple.runtime.structure import baked
from supple.runtime.tensor import Device, Tensor

_MOST_VARIANTS = 8  # for one form of arguments, whose sizes the model branches on


class _UntraceableError(UnsupportedError):
    pass


@dataclass(frozen=True)
class _Variant:
    executable: Callable[..., Any]
    padding: Padding | None
    device: Device
    draws: bool

    def __call__(self, tensors: Tensors) -> Any:
        if not self.device.is_cpu and all(x.is_cpu for x in tensors):
            results = self.executable(*(from_dlpack(x).to(self.device) for x in tensors))
            return pytree.tree_map_only(Tensor, lambda x: to_torch(x.to("cpu")), results)
        tensors = tensors if self.device.is_cpu else [x.contiguous() for x in tensors]
        return self.padding.run(self.executable, tensors) if self.padding else self.executable(*tensors)


class _Traced(torch.nn.Module):
    """Holds the module, but calls only its `forward`, since its own hooks run outside that."""

    def __init__(self, module: torch.nn.Module, call: Callable[[Tensors], Any]) -> None:
        super().__init__()
        self.module, self.call = module, call

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.call(tensors)


class Forward(Method):
    name = "forward"
    __slots__ = ()

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_transformed():
            raise NotCompiled("it is called under torch.func or forward-mode gradients")
        ordered = dict(sorted(kwargs.items()))
        leaves, structure = pytree.tree_flatten((args, ordered))
        places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        tensors, key = [leaves[at] for at in places], (structure, *map(_kind, leaves))
        constants = [None if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]

        def plain(tensors: Tensors) -> Any:
            given = dict(zip(places, tensors, strict=True))
            before = [given.get(at, x) for at, x in enumerate(constants)]
            args, kwargs = pytree.tree_unflatten(before, structure)
            result = self.plain(*args, **kwargs)
            after, form = pytree.tree_flatten((args, kwargs))
            if form != structure or not all(map(is_, before, after)):
                raise _UntraceableError("it changes a list or a dict that it is given")
            return result

        variants = self._current().setdefault(key, [])
        again = Recomputation.of(self._module, tensors)
        detached = [x.detach() if x.requires_grad else x for x in tensors]
        with torch.no_grad():
            try:
                result = self._result(variants, detached, plain, lambda: self._names(args, ordered), bool(again))
            except _UntraceableError as error:
                failure = str(error)
            else:
                failure = ""
        if failure:
            result = self.plain(*args, **kwargs)  # an error here is a bad input's, and says nothing of later calls
            variants.append(failure)
            self._warn(failure)
            return result
        return again.attached(result, self._as_now(plain)) if again else result

    def _as_now(self, plain: Callable[[Tensors], Any]) -> Callable[[Tensors], Any]:
        """`plain` for the attributes and the mode that the module has now, whatever becomes of them."""
        assert self._changes is not None
        attributes = self._changes.attributes

        def later(tensors: Tensors) -> Any:
            with self._lock, attributes.restored():
                return plain(tensors)

        return later

    def _result(
        self,
        variants: list[Any],
        tensors: Tensors,
        plain: Callable[[Tensors], Any],
        names: Callable[[], list[str]],
        must_repeat: bool,
    ) -> Any:
        """`variants` ends with a reason once no more are to be compiled."""
        tried = 0
        while True:
            for variant in variants[tried:]:
                tried += 1
                if isinstance(variant, str):
                    raise NotCompiled(variant)
                if must_repeat and variant.draws:
                    raise NotCompiled("it draws random numbers while gradients are on")
                try:
                    return variant(tensors)
                except SuppleError:  # other sizes than it holds for, or a bad input
                    pass
            with self._lock:
                if len(variants) == tried:
                    if any(isinstance(x, _Variant) for x in variants):
                        plain([x.clone() for x in tensors])  # raises PyTorch's error for a bad input
                    variants.append(self._variant(tensors, plain, names(), tried))

    def _names(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
        """For each tensor, that of the argument that it is or is in."""
        positional = [*self.__signature__.parameters, *[""] * len(args)]
        named = (*zip(positional, args, strict=False), *kwargs.items())
        return [name for name, value in named for x in pytree.tree_leaves(value) if isinstance(x, torch.Tensor)]

    def _variant(self, tensors: Tensors, plain: Callable[[Tensors], Any], names: list[str], earlier: int) -> Any:
        if earlier == _MOST_VARIANTS:
            return f"its code depends on its sizes in more than {_MOST_VARIANTS} ways"
        target = choose_target(self._options.target, tensors)
        if target.is_host and not all(x.is_cpu for x in tensors):
            return "its arguments are on a GPU, and its target is the CPU"
        place = VDevice.resolve(None, target)
        with self._compiling():
            for examples in _examples(tensors, is_first=not earlier):
                sizes = tuple(dict.fromkeys(range(x.ndim), Dim.AUTO) for x in examples)
                try:
                    traced, quantize = _Traced(self._module, plain), self._options.quantize
                    executable = compile(
                        traced, tuple(examples), dynamic_shapes=(sizes,), target=target, quantize=quantize
                    )
                except SuppleError as error:
                    reason = " ".join(str(error).split("\n\n")[0].split())
                    continue
                if executable.state:
                    return f"it writes to {next(iter(executable.state))}"
                padding = Padding.of(plain, examples, names) if target.is_host else None
                device = Device(place.device_type, place.vdevice_id)
                return _Variant(executable, padding, device, DRAW in executable.program.callbacks)
        raise _UntraceableError(reason)


def _kind(leaf: object) -> Hashable:
    if isinstance(leaf, torch.Tensor):
        if not (leaf.is_cpu or leaf.is_cuda):
            raise NotCompiled(f"an argument is on {leaf.device}")
        return leaf.dtype, leaf.ndim, leaf.device
    if baked(leaf)[0] != "constant":
        raise NotCompiled(f"an argument is a {type(leaf).__name__}")
    return type(leaf).__name__, repr(leaf)


def _examples(tensors: Tensors, is_first: bool) -> list[Tensors]:
    """Those to try in turn. PyTorch takes a size of 1 for a constant, so a batch or a length of 1 is first doubled."""

    def doubled(x: torch.Tensor) -> torch.Tensor:
        is_open = [axis == 0 or (axis == 1 and not x.is_floating_point()) for axis in range(x.ndim)]
        return x.repeat([2 if may_grow and size == 1 else 1 for may_grow, size in zip(is_open, x.shape, strict=True)])

    larger = list(map(doubled, tensors))
    has_grown = any(a.shape != b.shape for a, b in zip(larger, tensors, strict=True))
    return [larger, tensors] if is_first and has_grown else [tensors]
