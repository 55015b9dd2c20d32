"""Exports a causal language model as one function, which serves both prompts and single tokens.

    forward(tokens [batch, new], padding [batch], past, wanted [count], *caches) -> logits [batch, count, vocabulary]

`tokens` follow the `past` tokens that the caches hold. Each row starts with `padding` tokens that nothing attends to,
and `wanted` says which of the new positions need logits. The model's own code builds masks and rotary embeddings, and
its own positions too, unless those are seen to count from 0: then it is given positions that skip the padding. It sees
float32 weights, which are casts of the stored ones.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.export import Dim
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, DynamicLayer

from supple.errors import SuppleTypeError, UnsupportedError
from supple.frontends.torch.export import from_torch
from supple.ir.expr import Function
from supple.llm.appends import append, caches_of
from supple.llm.prompts import Tokens
from supple.nodes import Attrs

_LAYER_TYPES = ("full_attention", "sliding_attention", "chunked_attention", "mlp", "moe")


def check_model(model: object) -> None:
    """Refuses, before any tracing, what is not a decoder with a cache of keys and values."""
    name = type(model).__name__
    if not isinstance(model, PreTrainedModel) or not model.can_generate():
        raise SuppleTypeError(
            f"expected a causal language model of transformers, as AutoModelForCausalLM gives, not a {name}"
        )
    if model.config.is_encoder_decoder:
        raise UnsupportedError(f"{name} has an encoder, and Generator takes only decoders")
    for kind in getattr(model.config.get_text_config(decoder=True), "layer_types", None) or ():
        if kind not in _LAYER_TYPES:
            raise UnsupportedError(f"{name} has {kind} layers, whose state is not a cache of keys and values")
    if elsewhere := [x.device for x in model.parameters() if x.device.type != "cpu"]:
        raise UnsupportedError(f"Generator runs on the CPU, but the model has weights on {elsewhere[0]}")


class _Layer(DynamicLayer):
    """One layer's cache while tracing. It keeps every token, so a sliding window is only a mask."""

    def __init__(self, past: int, capacity: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._length, self._capacity, self._is_updated = past, capacity, False

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if self._is_updated:
            raise UnsupportedError("it writes the cache of one layer twice in a step")
        start, self._length, self._is_updated = self._length, self._length + key_states.shape[-2], True
        return append(key_states, start, self._capacity), append(value_states, start, self._capacity)

    def get_seq_length(self) -> int:
        return self._length


class _Step(torch.nn.Module):
    def __init__(self, model: PreTrainedModel, capacity: int, takes_positions: bool) -> None:
        super().__init__()
        self.model, self.capacity, self.takes_positions = model, capacity, takes_positions

    def forward(self, tokens: torch.Tensor, padding: torch.Tensor, past: int, wanted: torch.Tensor) -> torch.Tensor:
        model, new, first = self.model, tokens.shape[1], padding[:, None]
        layers = model.config.get_text_config(decoder=True).num_hidden_layers
        accepted = inspect.signature(model.forward).parameters
        cache = Cache(layers=[_Layer(past, self.capacity) for _ in range(layers)])
        arguments = {
            "input_ids": tokens,
            "attention_mask": torch.arange(past + new) >= first,
            "use_cache": True,
            "return_dict": True,
            "cache" if "cache" in accepted else "past_key_values": cache,
        }
        if self.takes_positions:
            arguments["position_ids"] = (torch.arange(new) + past - first).clamp(min=0)
        if "logits_to_keep" in accepted:
            arguments["logits_to_keep"] = wanted
        stored = (*model.named_parameters(), *model.named_buffers())
        widened = {name: x.float() for name, x in stored if x.is_floating_point() and x.dtype != torch.float32}
        # Long-rope scaling writes the frequencies of each step into a buffer, which is no state to keep.
        scratch = {name: x.clone() for name, x in model.named_buffers() if name.endswith("inv_freq")}
        logits: torch.Tensor = torch.func.functional_call(model, scratch | widened, kwargs=arguments).logits
        return (logits if "logits_to_keep" in accepted else logits[:, wanted]).float()


@contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    modes = {part: part.training for part in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for part, training in modes.items():
            part.training = training


def pad_token(model: PreTrainedModel) -> int | None:
    """The token that the model's own code may treat as padding, if a prompt can hold it."""
    pad = getattr(model.config.get_text_config(decoder=True), "pad_token_id", None)
    return pad if isinstance(pad, int) and 0 <= pad < vocabulary_of(model) else None


def vocabulary_of(model: PreTrainedModel) -> int:
    return len(model.get_input_embeddings().get_parameter("weight"))


def sample_row(model: PreTrainedModel) -> Tokens:
    """A short prompt to try the model on, as `[1, length]`, without its pad token."""
    ordinary = np.setdiff1d(np.arange(vocabulary_of(model)), [pad_token(model) or 0])
    return np.random.default_rng(0).choice(ordinary, (1, 6))


@torch.no_grad()
def _counts_from_zero(model: PreTrainedModel, capacity: int) -> bool:
    """Whether the positions that the model makes for itself are 0, 1, 2 and so on, whatever the tokens."""
    if "position_ids" not in inspect.signature(model.forward).parameters:
        return False
    tokens = torch.from_numpy(sample_row(model)[:, :capacity])
    tokens[:, 1:2] = pad_token(model) or 0
    try:
        own, given = (
            model(input_ids=tokens, use_cache=False, return_dict=True, **positions).logits
            for positions in ({}, {"position_ids": torch.arange(tokens.shape[1])[None]})
        )
    except Exception:  # its own positions are always right, and tracing reports a model that cannot run at all
        return False
    return torch.allclose(own, given, rtol=0, atol=0, equal_nan=True)


def export_forward(model: PreTrainedModel, capacity: int) -> Function:
    """The private function `forward`, with caches that hold `capacity` tokens."""
    # No example size is 0 or 1, which PyTorch would take for a constant.
    tokens, padding, past, wanted = torch.zeros((2, 3), dtype=torch.int64), torch.arange(2), 4, torch.arange(2)
    shapes = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC}, {0: Dim.DYNAMIC}, Dim.DYNAMIC, {0: Dim.DYNAMIC})
    with _evaluating(model):
        step = _Step(model, capacity, _counts_from_zero(model, capacity))
        module = from_torch(step, (tokens, padding, past, wanted), dynamic_shapes=shapes)
    function = module.graph_functions["main"]
    caches = caches_of(function)
    if not caches:
        raise UnsupportedError("it does not use a cache of keys and values")
    bounds = Attrs({name: value for name, value in function.attrs.items() if name not in ("inputs", "outputs")})
    return replace(function, params=(*function.params, *caches), private=True, attrs=bounds)
