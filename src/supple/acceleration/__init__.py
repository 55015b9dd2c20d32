"""`supple.accelerate`: puts compiled code behind the methods of an object that users hold. See docs/accelerate.md."""

from __future__ import annotations

import sys
from importlib.util import find_spec
from typing import Any, TypeVar

from supple.errors import SuppleTypeError, UnsupportedError
from supple.formats import format_named
from supple.target import Target, TargetLike

if find_spec("torch") is None:
    raise UnsupportedError('accelerate needs PyTorch: pip install "supple[torch]"')

import torch

from supple.acceleration.forward import Forward
from supple.acceleration.method import Options

Model = TypeVar("Model")


def accelerate(model: Model, quantize: str | None = None, target: TargetLike | None = None) -> Model:
    """Makes a model of transformers, a pipeline, a `SentenceTransformer` or any `nn.Module` faster, and returns it.

    Its first call compiles it for every batch size and length. It is compiled again when its weights have changed, and
    runs in PyTorch while it is in training mode. The `target` is by default the device of its weights.
    """
    format_named(quantize)
    options = Options(quantize, None if target is None else Target(target))
    held = model.model if _is_instance(model, "transformers", "Pipeline") else model  # type: ignore[attr-defined]
    if not isinstance(held, torch.nn.Module):
        raise SuppleTypeError(f"accelerate takes an nn.Module or a pipeline, not a {type(model).__name__}")
    for part in _parts(held):
        Forward.install(part, options)
        if _is_instance(part, "transformers", "GenerationMixin") and part.can_generate():
            from supple.acceleration.generate import Generate

            Generate.install(part, options)
    return model


def _is_instance(value: object, package: str, name: str) -> bool:
    """Without importing the package, which a value of its class would have done."""
    return package in sys.modules and isinstance(value, getattr(sys.modules[package], name))


def _parts(module: torch.nn.Module) -> list[Any]:
    """What to compile. The wrappers of sentence-transformers and PEFT handle text and options around a model."""
    if hasattr(module, "get_base_model") and _is_instance(module, "peft", "PeftModel"):
        return [module.get_base_model()]  # type: ignore[operator]
    if not any(kind.__module__.startswith("sentence_transformers.") for kind in type(module).__mro__):
        return [module]
    return _outermost_models(module)


def _outermost_models(module: torch.nn.Module) -> list[Any]:
    if _is_instance(module, "transformers", "PreTrainedModel"):
        return [module]
    return [model for child in module.children() for model in _outermost_models(child)]
