"""The functions of `llm.program`, in PyTorch. The same code is run by the probes, and then traced.

The model builds its own masks and rotary embeddings, and its own positions too, unless those are seen to count from 0:
then it is given positions that skip the padding.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache
from transformers.modeling_outputs import BaseModelOutput

from supple.llm.compiling.caches import Pattern, new_states, source_tensors
from supple.llm.compiling.models import Model


def cache_of(output: Any) -> Any:
    return next((value for value in output.values() if isinstance(value, Cache)), None)


def whole(model: Model, tokens: Tensor, source: Tensor | None, **options: Any) -> Any:
    """The model's output for rows that have no past and no padding."""
    if source is None:
        return model(input_ids=tokens, **options)
    return model(**{model.inner.main_input_name: source}, decoder_input_ids=tokens, **options)


class Encode(torch.nn.Module):
    """The decoder runs too, since it makes the keys and values. The rest of its work is dead code."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, source: Tensor) -> list[Tensor]:
        output = whole(self.model, torch.zeros((1, 1), dtype=torch.int64), source, use_cache=True)
        return source_tensors(cache_of(output))


class Step(torch.nn.Module):
    """Without a `pattern` there is no cache. `encoded` is the width of the encoder's output."""

    def __init__(
        self, model: Model, pattern: Pattern | None, takes_positions: bool = False, encoded: int | None = None
    ) -> None:
        super().__init__()
        self.model, self.takes_positions, self.encoded = model, takes_positions, encoded
        self.bound = pattern and pattern.bound

    def forward(
        self,
        tokens: Tensor,
        padding: Tensor,
        wanted: Tensor,
        slots: Sequence[Tensor],
        source_padding: Tensor,
        states: Sequence[Tensor],
        caches: Sequence[Tensor],
    ) -> list[Tensor]:
        model, (rows, new), past = self.model, tokens.shape, slots[1].shape[1]
        alike = [(x.shape[0], rows) for x in (padding, *slots, source_padding, *states)]
        for size, other in (*alike, (slots[0].shape[1], new)):
            torch._check(size == other)  # type: ignore[no-untyped-call]
        own = {"input_ids": tokens}
        arguments: dict[str, Any] = {"use_cache": self.bound is not None}
        if self.bound:
            arguments[model.cache_name] = cache = self.bound(slots, states, caches)
            if caches:
                # transformers asks whether the mask is longer than a window's keys. With a spare column it always is.
                own["attention_mask"] = torch.arange(past + new + int(len(slots) > 3)) >= padding[:, None]
        if self.takes_positions:
            own["position_ids"] = torch.arange(new) + past - padding[:, None]
        if self.encoded is not None:
            own, length = {f"decoder_{name}": x for name, x in own.items()}, slots[2].shape[1]
            unread = torch.zeros(()).expand(rows, length, self.encoded)
            arguments["encoder_outputs"] = BaseModelOutput(unread)
            if not model.features:
                arguments["attention_mask"] = torch.arange(length) >= source_padding[:, None]
        if picks := "logits_to_keep" in model.accepted:
            arguments["logits_to_keep"] = wanted
        logits = model(**own, **arguments).logits
        return [(logits if picks else logits[:, wanted]).float(), *(new_states(cache) if self.bound else ())]
