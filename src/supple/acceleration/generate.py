"""A model's `generate`, through the generation engine, with transformers' own defaults and types."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils import _pytree as pytree
from transformers import generation

from supple.acceleration.method import Method, NotCompiled
from supple.errors import SuppleError
from supple.llm.calls import Generated
from supple.llm.compiling.models import defaults_of
from supple.llm.generator import Generator
from supple.llm.settings import is_known

_INPUTS = ("inputs", "input_ids", "input_features")
_NEW_TOKENS, _TOP_K = 20, 50  # transformers' defaults
_LENGTH = 2048  # at first. A longer request compiles again, for twice as much as it needs


class Generate(Method):
    name = "generate"
    __slots__ = ()

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        options = {**dict(zip(self.__signature__.parameters, args, strict=False)), **kwargs}
        given = [x for name in _INPUTS if (x := options.pop(name, None)) is not None]
        if len(given) != 1 or not isinstance(given[0], torch.Tensor) or given[0].ndim < 2:
            raise NotCompiled("it is given no batch of prompts")
        tensors = {name: options.pop(name, None) for name in ("attention_mask", "decoder_input_ids")}
        streamer, settings = options.pop("streamer", None), self._settings(options)
        if tensors["attention_mask"] is None:
            tensors["attention_mask"] = _inferred_mask(given[0], settings)
        if not self._has_encoder:
            settings |= _counting_padding(settings, given[0].shape[1])
        if streamer is not None and (settings.get("num_beams") or 1) > 1:
            raise NotCompiled("")  # transformers refuses that
        generator = self._generator(given[0], tensors["decoder_input_ids"], settings)
        if settings.get("do_sample"):  # so that `torch.manual_seed` repeats the draws
            settings["seed"] = int(torch.randint(1 << 62, ()))
        # What the generator has kept of the model's configuration is covered by what the model has now.
        settings = dict.fromkeys(filter(is_known, generator._engine.traits.defaults)) | settings
        try:
            call = generator._call(given[0], settings.pop("max_new_tokens", None), settings | tensors)
        except SuppleError as error:
            raise NotCompiled(str(error)) from None
        if streamer is not None:
            streamer.put(torch.tensor([search.opening for search in call.searches]) if self._has_encoder else given[0])
            for tokens in call.steps():
                streamer.put(torch.tensor(tokens))
            streamer.end()
        return pytree.tree_map_only(torch.Tensor, lambda x: x.to(given[0].device), self._typed(call.result(), settings))

    @property
    def _has_encoder(self) -> bool:
        return bool(self._module.config.is_encoder_decoder)

    def _settings(self, options: dict[str, Any]) -> dict[str, Any]:
        config = options.pop("generation_config", None)
        chosen = {} if config is None else defaults_of(config)
        settings = {"top_k": _TOP_K, **defaults_of(self._module.generation_config), **chosen}
        settings = {name: x for name, x in settings.items() if is_known(name)}
        # Empty lists of processors and criteria, and None for anything, are as if they had not been passed.
        settings |= {name: x for name, x in options.items() if is_known(name) or x is not None}
        settings |= {name: None for name in ("logits_processor", "stopping_criteria") if not settings.get(name)}
        if settings.get("max_new_tokens") is None and settings.get("max_length") is None:
            settings["max_new_tokens"] = _NEW_TOKENS
        if not settings.get("do_sample"):
            settings |= dict.fromkeys(("temperature", "top_k", "top_p", "min_p", "typical_p"))
        return settings

    def _generator(self, given: torch.Tensor, decoder_tokens: Any, settings: dict[str, Any]) -> Generator:
        compiled, config = self._current(), self._module.config.get_text_config(decoder=True)
        length = given.shape[1] + (0 if decoder_tokens is None else decoder_tokens.shape[-1])
        needed = max(length + (settings.get("max_new_tokens") or 0), settings.get("max_length") or 0)
        stated = (getattr(config, name, None) for name in ("max_position_embeddings", "max_target_positions"))
        most = next(filter(None, stated), None)
        with self._lock:
            if min(needed, most or needed) > compiled.get("length", 0):
                wanted = _LENGTH if needed <= _LENGTH else 2 * needed
                with self._compiling():
                    compiled["length"] = min(wanted, most or wanted)
                    try:
                        compiled["generator"] = Generator(self._module, compiled["length"], *self._options)
                    except SuppleError as error:
                        compiled["generator"] = str(error)
        if isinstance(found := compiled["generator"], Generator):
            return found
        raise NotCompiled(found)

    def _typed(self, result: Any, settings: dict[str, Any]) -> Any:
        if not isinstance(result, Generated):
            return result
        has_beams = (settings.get("num_beams") or 1) > 1
        kind = f"Generate{'Beam' * has_beams}{'EncoderDecoder' if self._has_encoder else 'DecoderOnly'}Output"
        fields = {"sequences": result.sequences, "scores": result.scores, "logits": result.logits}
        if has_beams:
            fields |= {
                "sequences_scores": result.scores and result.sequences_scores,
                "beam_indices": result.beam_indices,
            }
        return getattr(generation, kind)(**fields)


def _counting_padding(settings: dict[str, Any], length: int) -> dict[str, Any]:
    """transformers counts a row's padding in its length, and the engine does not."""
    changed: dict[str, Any] = {"forced_bos_token_id": None} if length > 1 else {}
    if isinstance(shortest := settings.get("min_length"), int) and settings.get("min_new_tokens") is None:
        changed["min_new_tokens"] = max(shortest - length, 0)
    return changed


def _inferred_mask(given: torch.Tensor, settings: dict[str, Any]) -> torch.Tensor | None:
    """transformers takes the pad token for padding, unless that also ends a text."""
    pad, ends = settings.get("pad_token_id"), settings.get("eos_token_id")
    if given.is_floating_point() or pad is None or (ends is not None and (torch.as_tensor(ends) == pad).any()):
        return None
    mask: torch.Tensor = given != pad
    return mask
