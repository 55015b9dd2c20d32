"""A model of transformers as the compiler calls it: in float32, in evaluation mode, and without changing it."""

from __future__ import annotations

import contextlib
import inspect
import json
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from supple.errors import SuppleTypeError, SuppleValueError, UnsupportedError
from supple.frontends.torch.exclusive import running_plain
from supple.llm import speech
from supple.llm.settings import is_known

_DEFAULT_LENGTH = 2048
_NAMES_OF_CACHES = ("cache", "past_key_values", "cache_params")
_OF_SPEECH = ("lang_to_id", "task_to_id", "is_multilingual", "no_timestamps_token_id", "forced_decoder_ids")


class Model(torch.nn.Module):
    def __init__(self, given: Any) -> None:
        super().__init__()
        self.inner = model = _unwrapped(given)
        self.name, self.has_encoder = type(model).__name__, bool(model.config.is_encoder_decoder)
        self.config = model.config.get_text_config(decoder=True)
        self.accepted = set(inspect.signature(model.forward).parameters)
        self.cache_name = next((name for name in _NAMES_OF_CACHES if name in self.accepted), "past_key_values")
        self.widened: dict[str, Tensor] | None = None
        self.defaults = defaults_of(given.generation_config)
        if model.config.model_type == "whisper" and self.has_encoder:
            from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

            self.defaults[speech.LANGUAGE_CODES] = dict(TO_LANGUAGE_CODE)
        if self.has_encoder and model.main_input_name != "input_ids" and not speech.is_speech(self.defaults):
            raise UnsupportedError(f"the encoder of {self.name} takes {model.main_input_name}, and only Whisper's may")

    def forward(self, **arguments: Any) -> Any:
        """It sees float32 weights, which are casts of the stored ones."""
        # Long-rope scaling writes the frequencies of each step into a buffer, which is no state to keep.
        scratch = {name: x.clone() for name, x in self.inner.named_buffers() if name.endswith("inv_freq")}
        widened = self._in_float32() if self.widened is None else self.widened
        return torch.func.functional_call(self.inner, scratch | widened, kwargs={**arguments, "return_dict": True})

    def _in_float32(self) -> dict[str, Tensor]:
        stored = (*self.inner.named_parameters(), *self.inner.named_buffers())
        return {name: x.float() for name, x in stored if x.is_floating_point() and x.dtype != torch.float32}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """For several calls in PyTorch, which share one float32 copy of the weights."""
        with torch.no_grad():
            self.widened = self._in_float32()
            try:
                yield
            finally:
                self.widened = None

    @contextlib.contextmanager
    def prepared(self) -> Iterator[None]:
        with running_plain(), contextlib.ExitStack() as undo:

            def change(owner: object, name: str, value: object) -> None:
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)

            for part in self.inner.modules():
                change(part, "training", False)
                # Dynamic scaling starts past the model's positions, which no row reaches.
                if getattr(part, "rope_type", None) == "dynamic" and hasattr(part, "original_inv_freq"):
                    change(part, "rope_type", "default")
                    change(part, "inv_freq", part.original_inv_freq)
                # The plain code of experts loops over those that the data chooses, which no trace can follow.
                if getattr(getattr(part, "config", None), "_experts_implementation", None):
                    change(part.config, "_experts_implementation_internal", "grouped_mm")
            yield

    @property
    def vocabulary(self) -> int:
        decoder = self.inner.get_decoder() if self.has_encoder else self.inner
        return _rows(decoder, self.config)

    @property
    def source_vocabulary(self) -> int:
        return _rows(self.inner.get_encoder(), self.inner.config) if self.has_encoder and not self.features else 0

    @property
    def features(self) -> tuple[int, ...]:
        """The shape of 30 seconds of sound, or nothing for a model that reads tokens."""
        config = self.inner.config
        return (config.num_mel_bins, 2 * config.max_source_positions) if speech.is_speech(self.defaults) else ()

    @property
    def pad_token(self) -> int | None:
        """The token that the model's own code may treat as padding, if a prompt can hold it."""
        pad = getattr(self.config, "pad_token_id", None)
        return pad if isinstance(pad, int) and 0 <= pad < self.vocabulary else None

    @property
    def turn(self) -> int | None:
        """The length past which the model takes other frequencies for all positions, if it has one."""
        stated = getattr(self.config, "rope_parameters", None) or {}
        ropes = [x for x in (stated, *stated.values()) if isinstance(x, dict)]  # one, or one for each type of layer
        starts = (rope["original_max_position_embeddings"] for rope in ropes if rope.get("rope_type") == "longrope")
        return min(starts, default=None)

    def checked_length(self, max_length: int | None) -> int:
        stated = (getattr(self.config, name, None) for name in ("max_position_embeddings", "max_target_positions"))
        positions = next((x for x in stated if isinstance(x, int) and x > 0), None)
        if max_length and positions and max_length > positions:
            raise SuppleValueError(f"max_length={max_length} is more than the model's {positions} positions")
        return max_length or min(positions or _DEFAULT_LENGTH, _DEFAULT_LENGTH)


def _rows(part: Any, config: Any) -> int:
    try:
        return len(part.get_input_embeddings().weight)
    except (AttributeError, NotImplementedError):
        return int(config.vocab_size)


def _unwrapped(model: Any) -> Any:
    """PEFT puts most adapters into the layers of the model itself."""
    model = getattr(model, "_orig_mod", model)
    if hasattr(model, "get_base_model"):
        config = model.active_peft_config
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None) or config.peft_type == "XLORA":
            raise UnsupportedError(f"this {config.peft_type.value} adapter works outside the model's layers")
        model = model.get_base_model()
    if not isinstance(model, PreTrainedModel) or not model.can_generate():
        raise SuppleTypeError(
            "expected a language model of transformers, as AutoModelForCausalLM or AutoModelForSeq2SeqLM gives, "
            f"not a {type(model).__name__}"
        )
    if elsewhere := [x.device for x in model.parameters() if x.device.type != "cpu"]:
        raise UnsupportedError(f"Generator runs on the CPU, but the model has weights on {elsewhere[0]}")
    return model


def defaults_of(generation_config: Any) -> dict[str, Any]:
    """What it sets, as JSON holds it."""
    stated = generation_config.to_dict()
    kept = {name: x for name, x in stated.items() if x is not None and (is_known(name) or name in _OF_SPEECH)}
    if isinstance(biases := kept.get("sequence_bias"), dict):
        kept["sequence_bias"] = list(biases.items())
    return dict(json.loads(json.dumps(kept, default=lambda x: x.tolist() if hasattr(x, "tolist") else repr(x))))
