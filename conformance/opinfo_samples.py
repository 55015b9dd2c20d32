"""Calls of the Core ATen operators, recorded from PyTorch's own OpInfo samples.

An OpInfo describes a Python function, which may reach an ATen operator through several others. So each sample runs in
eager, backward pass included, and the calls of the operator in question are recorded on the way.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._ops import OpOverload
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

# The OpInfos of the operators that have none of their own name, with or without "nn.functional.".
_OPINFOS = {
    "_adaptive_avg_pool2d": "adaptive_avg_pool2d",
    "_adaptive_avg_pool2d_backward": "adaptive_avg_pool2d",
    "_adaptive_avg_pool3d": "adaptive_avg_pool3d",
    "_cdist_forward": "cdist",
    "_embedding_bag": "embedding_bag",
    "_fft_c2r": "fft.irfft",
    "_fft_r2c": "fft.rfft",
    "_local_scalar_dense": "item",
    "_log_softmax": "log_softmax",
    "_native_batch_norm_legit_no_training": "_native_batch_norm_legit",
    "_pdist_forward": "pdist",
    "_softmax": "softmax",
    "_to_copy": "to half long bool double",
    "alias": "clone",
    "avg_pool2d_backward": "avg_pool2d",
    "col2im": "unfold",
    "convolution": "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d",
    "convolution_backward": "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d",
    "copy": "to half long bool double",
    "embedding_dense_backward": "embedding",
    "index": "__getitem__",
    "max_pool2d_with_indices": "max_pool2d",
    "max_pool2d_with_indices_backward": "max_pool2d",
    "max_pool3d_with_indices": "max_pool3d",
    "native_dropout": "dropout",
    "native_group_norm": "group_norm",
    "native_group_norm_backward": "group_norm",
    "native_layer_norm_backward": "native_layer_norm",
    "rand": "randn",
    **{f"{mode}_pad{rank}d": "pad" for mode in ("reflection", "replication") for rank in (1, 2, 3)},
    "upsample_bilinear2d": "interpolate",
    "upsample_nearest2d": "interpolate",
}

aten = torch.ops.aten

# Operators that no sample calls in eager. Each takes its arguments from the calls of a similar one.
_RECORDED_AS = {
    "_native_batch_norm_legit_no_training": (
        aten._native_batch_norm_legit.default,
        lambda *args: None if args[5] else (*args[:5], *args[6:]),
    ),
    "alias": (aten.clone.default, lambda x, **options: (x,)),
    "copy": (aten._to_copy.default, lambda x, dtype=None, **options: (torch.zeros_like(x, dtype=dtype), x)),
    "fill": (aten.fill_.Scalar, lambda x, value: (x, value)),
    "native_dropout": (aten.dropout.default, lambda x, p, train: (x.contiguous(), p, train)),
    "rand": (aten.randn.default, lambda size, **options: (size,)),
}


@dataclass(frozen=True)
class Call:
    op: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __str__(self) -> str:
        shown = tree_map_only(torch.Tensor, lambda x: f"{str(x.dtype)[6:]}{list(x.shape)}", (self.args, self.kwargs))
        return f"{self.op}{shown}".replace("'", "")


def core_operators() -> dict[str, list[OpOverload]]:
    """The overloads that PyTorch tags as core, by the name of their operator."""
    found: dict[str, list[OpOverload]] = {}
    for full_name in sorted(torch._C._dispatch_get_all_op_names()):
        namespace, _, rest = full_name.partition("::")
        name, _, overload = rest.partition(".")
        if namespace == "aten" and torch.Tag.core in (op := getattr(getattr(aten, name), overload or "default")).tags:
            found.setdefault(name, []).append(op)
    return dict(sorted(found.items()))


def _copied(x: torch.Tensor) -> torch.Tensor:
    """The same view of a copy of its storage."""
    with torch.inference_mode(False):
        return torch.empty(0, dtype=x.dtype).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())


class _Recorder(TorchDispatchMode):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.calls: list[Call] = []

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        source, translate = _RECORDED_AS.get(self.name, (None, None))
        if op is source:
            if translated := translate(*args, **kwargs):
                target = getattr(aten, self.name)
                self._record(target.Scalar if self.name == "fill" else target.default, translated, {})
        elif op.overloadpacket.__name__.removesuffix("_forward_only") == self.name and "out" not in op._overloadname:
            self._record(op, args, kwargs)
        elif op._can_decompose():
            with self:
                return op.decompose(*args, **kwargs)
        return op(*args, **kwargs)

    def _record(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if all(x.layout == torch.strided for x in tensors):
            self.calls.append(Call(op, *tree_map_only(torch.Tensor, _copied, (tuple(args), kwargs))))


def _run(info: Any, sample: Any, backward: bool) -> None:
    # In inference mode a composite operator reaches the recorder whole.
    with torch.inference_mode(not backward):
        result = info(sample.input, *sample.args, **sample.kwargs)
        for output in tree_leaves(result)[:1] if backward else ():
            output.backward(torch.randn_like(output))


def calls_of(name: str, dtype: torch.dtype) -> Iterator[Call]:
    """Each call of the operator that its OpInfos' samples in `dtype` make. Samples that eager refuses are left out."""
    wanted = _OPINFOS.get(name, name).split()
    backward = name.endswith("_backward") or name == "col2im"
    for info in op_db:
        if info.name.removeprefix("nn.functional.") not in wanted:
            continue
        if dtype not in (info.supported_backward_dtypes("cpu") if backward else info.supported_dtypes("cpu")):
            continue
        torch.manual_seed(0)
        for sample in info.sample_inputs("cpu", dtype, requires_grad=backward):
            with contextlib.suppress(RuntimeError, IndexError, TypeError):
                with _Recorder(name) as recorder:
                    _run(info, sample, backward)
                yield from recorder.calls
