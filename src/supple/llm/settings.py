"""The settings of a request, under transformers' names: the model's `generation_config`, and then the caller's."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np

from supple.errors import SuppleTypeError, SuppleValueError, UnsupportedError


def count(name: str, value: object, least: int = 0) -> int:
    """An option that is a whole number."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise SuppleTypeError(f"{name} must be an integer, not {value!r}")
    if int(value) < least:
        raise SuppleValueError(f"{name} must be at least {least}, not {value}")
    return int(value)


def _number(allowed: Callable[[float], bool], rule: str, name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise SuppleTypeError(f"{name} must be a number, not {value!r}")
    if not allowed(float(value)):
        raise SuppleValueError(f"{name} must be {rule}, not {value}")
    return float(value)


def _flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise SuppleTypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def _text(name: str, value: object) -> str:
    if not isinstance(value, str) or not value:
        raise SuppleTypeError(f"{name} must be text that is not empty, not {value!r}")
    return value


def _several(check: Callable[[str, Any], Any], name: str, value: Any) -> tuple[Any, ...]:
    """A list, or one item that stands for it."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(check(name, item) for item in (value if isinstance(value, list | tuple) else [value]))


def _words(name: str, value: object) -> tuple[int, ...]:
    if not (tokens := _several(count, name, value)):
        raise SuppleValueError(f"{name} holds an empty list of tokens")
    return tokens


def _biases(name: str, value: Any) -> tuple[tuple[tuple[int, ...], float], ...]:
    pairs = list(value.items()) if isinstance(value, Mapping) else value
    if not isinstance(pairs, list | tuple) or not all(isinstance(x, list | tuple) and len(x) == 2 for x in pairs):
        raise SuppleTypeError(f"{name} must be pairs of tokens and a bias, not {value!r}")
    return tuple((_words(name, tokens), _number(lambda x: x < math.inf, "below inf", name, x)) for tokens, x in pairs)


def _early_stopping(name: str, value: object) -> bool | str:
    return "never" if isinstance(value, str) and value == "never" else _flag(name, value)


def _setting(default: Any, check: Callable[[str, Any], Any]) -> Any:
    return field(default=default, metadata={"check": check})


_positive = partial(_number, lambda x: 0 < x < math.inf, "positive and finite")
_tokens = partial(_several, count)


@dataclass(frozen=True)
class Settings:
    max_new_tokens: int | None = _setting(None, count)
    max_length: int | None = _setting(None, partial(count, least=1))
    min_new_tokens: int | None = _setting(None, count)
    min_length: int = _setting(0, count)
    stop_strings: tuple[str, ...] = _setting((), partial(_several, _text))

    do_sample: bool = _setting(False, _flag)
    temperature: float = _setting(1.0, _positive)
    top_k: int = _setting(0, count)
    top_p: float = _setting(1.0, partial(_number, lambda x: 0 < x <= 1, "above 0 and at most 1"))
    min_p: float = _setting(0.0, partial(_number, lambda x: 0 <= x <= 1, "from 0 to 1"))
    seed: int | None = _setting(None, count)

    num_beams: int = _setting(1, partial(count, least=1))
    num_return_sequences: int = _setting(1, partial(count, least=1))
    length_penalty: float = _setting(1.0, partial(_number, math.isfinite, "finite"))
    early_stopping: bool | str = _setting(False, _early_stopping)

    repetition_penalty: float = _setting(1.0, _positive)
    no_repeat_ngram_size: int = _setting(0, count)
    encoder_no_repeat_ngram_size: int = _setting(0, count)
    sequence_bias: tuple[tuple[tuple[int, ...], float], ...] = _setting((), _biases)
    bad_words_ids: tuple[tuple[int, ...], ...] = _setting((), partial(_several, _words))
    suppress_tokens: tuple[int, ...] = _setting((), _tokens)
    begin_suppress_tokens: tuple[int, ...] = _setting((), _tokens)
    forced_bos_token_id: int | None = _setting(None, count)
    forced_eos_token_id: tuple[int, ...] = _setting((), _tokens)
    renormalize_logits: bool = _setting(False, _flag)

    # Some models give -1 for a token that they do not have.
    eos_token_id: tuple[int, ...] = _setting((), partial(_several, partial(count, least=-1)))
    pad_token_id: int | None = _setting(None, partial(count, least=-1))
    bos_token_id: int | None = _setting(None, partial(count, least=-1))
    decoder_start_token_id: int | None = _setting(None, count)
    language: tuple[str, ...] = _setting((), partial(_several, _text))
    task: str | None = _setting(None, _text)

    return_dict_in_generate: bool = _setting(False, _flag)
    output_scores: bool = _setting(False, _flag)
    output_logits: bool = _setting(False, _flag)

    @staticmethod
    def of(defaults: Mapping[str, Any], options: Mapping[str, Any]) -> Settings:
        """`options` may hold a `generation_config`, which comes between the two. None there leaves a default as it is,
        and None among the options takes it away."""
        options = dict(options)
        config = _as_mapping(options.pop("generation_config", None))
        if unknown := [name for name in options if not is_known(name)]:
            raise SuppleTypeError(f"{unknown[0]} is no setting of generation")
        merged = {**defaults, **{name: x for name, x in config.items() if x is not None}}
        if not {**merged, **options}.get("do_sample"):  # a model may hold values that only sampling would refuse
            merged = {name: x for name, x in merged.items() if name not in _OF_SAMPLING}
        if "max_length" in options and "max_new_tokens" not in options:
            merged.pop("max_new_tokens", None)
        merged = {name: x for name, x in (merged | options).items() if x is not None}
        for name, neutral in _UNSUPPORTED.items():
            if name in merged and merged[name] != neutral:
                raise UnsupportedError(
                    f"Supple does not honour {name}={merged[name]!r}: pass {name}=None to go without"
                )
        if "quant" in str(merged.get("cache_implementation")):
            raise UnsupportedError("Supple does not honour a quantised cache_implementation: pass None to go without")
        return Settings(**{name: check(name, merged[name]) for name, check in _CHECKS.items() if name in merged})

    def __post_init__(self) -> None:
        if self.do_sample and self.num_beams > 1:
            raise UnsupportedError("Supple does not honour do_sample together with num_beams: pass num_beams=1")
        if not self.do_sample and self.num_return_sequences > self.num_beams:
            raise SuppleValueError(
                f"num_return_sequences={self.num_return_sequences} needs do_sample=True, or as many beams"
            )


_CHECKS = {x.name: x.metadata["check"] for x in fields(Settings)}
_OF_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p", "top_h", "epsilon_cutoff", "eta_cutoff")
# Each with the value at which it does nothing.
_UNSUPPORTED: dict[str, object] = {
    **dict.fromkeys(("typical_p", "encoder_repetition_penalty", "guidance_scale", "num_beam_groups"), 1),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "diversity_penalty", "penalty_alpha"), 0),
    **dict.fromkeys(("remove_invalid_values", "token_healing", "output_attentions", "output_hidden_states"), False),
    **dict.fromkeys(("return_timestamps", "return_token_timestamps", "return_segments"), False),
    **dict.fromkeys(("top_h", "max_time", "exponential_decay_length_penalty", "watermarking_config", "dola_layers")),
    **dict.fromkeys(("constraints", "force_words_ids", "assistant_ensemble_weight", "prompt_ids")),
    **dict.fromkeys(("no_speech_threshold", "logprob_threshold", "compression_ratio_threshold")),
    **dict.fromkeys(("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "streamer")),
}
# These choose how transformers computes, and change no token.
_WITHOUT_EFFECT = (
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size", "low_memory"),
    *("compile_config", "disable_compile", "prompt_lookup_num_tokens", "max_matching_ngram_size", "use_mtp"),
)


def is_known(name: str) -> bool:
    return name in _CHECKS or name in _UNSUPPORTED or name in _WITHOUT_EFFECT


def _as_mapping(config: Any) -> Mapping[str, Any]:
    if config is None or isinstance(config, Mapping):
        return config or {}
    if not hasattr(config, "to_dict"):
        raise SuppleTypeError(f"generation_config must be a GenerationConfig or a dict, not a {type(config).__name__}")
    return dict(config.to_dict())
