"""Each engine, as a function that prepares a model and gives a callable from tensors to one array."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import supple

Inputs = tuple[torch.Tensor, ...]
Runner = Callable[..., Any]


def eager(model: torch.nn.Module, example: Inputs) -> Runner:
    return model


def supple_compile(model: torch.nn.Module, example: Inputs) -> Runner:
    return supple.compile(model, example)


def supple_symbolic(model: torch.nn.Module, example: Inputs) -> Runner:
    """Symbolic in the batch, and for text in the length too."""
    doubled = tuple(torch.cat([x, x]) for x in example)  # export specialises a size of 1
    sizes = dict.fromkeys(range(2 if example[0].ndim == 2 else 1), torch.export.Dim.AUTO)
    return supple.compile(model, doubled, dynamic_shapes=((sizes,) * len(example),))


def supple_frozen(model: torch.nn.Module, example: Inputs) -> Runner:
    return torch.compile(model, backend="supple", dynamic=False, options={"freeze": True})


def supple_live(model: torch.nn.Module, example: Inputs) -> Runner:
    return torch.compile(model, backend="supple", dynamic=False)


def inductor_frozen(model: torch.nn.Module, example: Inputs) -> Runner:
    compiled = torch.compile(model, dynamic=False)
    with torch._inductor.config.patch(freezing=True):
        compiled(*example)
    return compiled


def inductor_live(model: torch.nn.Module, example: Inputs) -> Runner:
    return torch.compile(model, dynamic=False, options={"freezing": False})


def to_onnx(model: torch.nn.Module, example: Inputs, folder: str) -> str:
    path = str(Path(folder, "model.onnx"))
    torch.onnx.export(model, example, path, dynamo=True, verbose=False)
    return path


def onnx_runtime(model: torch.nn.Module, example: Inputs) -> Runner:
    with tempfile.TemporaryDirectory() as folder:
        return onnx_runtime_of(to_onnx(model, example, folder))


def onnx_runtime_of(path: str) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [argument.name for argument in session.get_inputs()]
    return lambda *inputs: session.run(None, {name: x.numpy() for name, x in zip(names, inputs, strict=True)})[0]


def openvino(model: torch.nn.Module, example: Inputs) -> Runner:
    with tempfile.TemporaryDirectory() as folder:
        return openvino_of(to_onnx(model, example, folder), "f32")


def openvino_of(path: str, precision: str | None = None) -> Runner:
    """Without a `precision`, what is not quantised runs in the type that OpenVINO finds fastest here."""
    import openvino

    settings = {
        **({"INFERENCE_PRECISION_HINT": precision} if precision else {}),
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
    }
    affinity = os.sched_getaffinity(0)
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    os.sched_setaffinity(0, affinity)
    return lambda *inputs: np.asarray(request.infer([x.numpy() for x in inputs], share_outputs=True)[0])


PEERS = {"eager": eager, "inductor": inductor_frozen, "onnxruntime": onnx_runtime, "openvino": openvino}
ENGINES = {
    "supple": supple_compile,
    **PEERS,
    "supple-symbolic": supple_symbolic,
    "supple-frozen": supple_frozen,
    "supple-live": supple_live,
    "inductor-live": inductor_live,
}
