"""`supple.Generator`: what users call. Each call is checked at once, and then joins the engine."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

from supple.errors import SuppleTypeError, SuppleValueError
from supple.llm.calls import Call, Inputs, LogitsCall
from supple.llm.engine import Engine
from supple.llm.opening import Options, compile_model, open_model
from supple.llm.settings import Settings, count
from supple.llm.stored import Compiled
from supple.native.files import PathLike, as_path

if TYPE_CHECKING:
    from supple.target import TargetLike

Messages = Sequence[Mapping[str, Any]]


class Generator:
    """Generates text with a model of `transformers`, compiled once for every batch size and length.

    `model` may also be a name on the Hugging Face Hub, a folder, or a GGUF file. `max_length` bounds a prompt and its
    new tokens together, and `cache_tokens` those of all running requests. `quantize` names a narrow format. The weights
    are a snapshot, and the model is not kept. Threads may share a generator, and their requests then run together.
    """

    def __init__(
        self,
        model: Any,
        max_length: int | None = None,
        quantize: str | None = None,
        target: TargetLike | None = None,
        *,
        cache_tokens: int | None = None,
    ) -> None:
        self._cache_tokens = None if cache_tokens is None else count("cache_tokens", cache_tokens, 1)
        if isinstance(model, Compiled):
            self._compiled = model
        else:
            options = Options(None if max_length is None else count("max_length", max_length, 1), quantize, target)
            is_name = isinstance(model, str | os.PathLike)
            self._compiled = open_model(os.fspath(model), options) if is_name else compile_model(model, options)
        self._engine = Engine(self._compiled.executable, self._compiled.traits, self._cache_tokens)

    @property
    def max_length(self) -> int:
        return self._engine.traits.max_length

    def generate(self, input_ids: Any = None, max_new_tokens: int | None = None, **options: Any) -> Any:
        """What the model's own `generate` gives for each row alone. It samples only if `options` ask for that."""
        return self._call(input_ids, max_new_tokens, options).result()

    def stream(self, input_ids: Any = None, max_new_tokens: int | None = None, **options: Any) -> Iterator[Any]:
        """The new tokens of `generate`, as they come: each an `int`, or for several rows a list of them."""
        steps = self._call(input_ids, max_new_tokens, options).steps()
        return (tokens if tokens[1:] else tokens[0] for tokens in steps)

    def logits(self, input_ids: Any, *, attention_mask: Any = None, decoder_input_ids: Any = None) -> Any:
        """The float32 logits of every position. Those that the mask hides are zeros."""
        traits = self._engine.traits
        if traits.has_encoder and decoder_input_ids is None:
            raise SuppleTypeError(f"the logits of {traits.name} need decoder_input_ids")
        inputs = Inputs.of(traits, Settings(), input_ids, attention_mask, decoder_input_ids)
        return LogitsCall(self._engine, inputs).result()

    @overload
    def chat(self, messages: Messages, stream: Literal[False] = False, **options: Any) -> str: ...
    @overload
    def chat(self, messages: Messages, stream: Literal[True], **options: Any) -> Iterator[str]: ...
    def chat(self, messages: Messages, stream: bool = False, **options: Any) -> str | Iterator[str]:
        """The answer to a conversation, under the model's chat template and its whole `generation_config`.

        With `stream` it comes in pieces of whole characters.
        """
        text = self._compiled.text()
        tokens = text.encode_chat(messages, options.pop("chat_template_kwargs", None))
        call = self._text_call(tokens, options)
        pieces = call.pieces(text, call.steps())
        return pieces if stream else "".join(pieces)

    def save(self, path: PathLike) -> None:
        """Writes one file for `supple.load`, with the tokenizer and the chat template if the model has them."""
        self._compiled.save(as_path(path))

    def _answer(self, prompt: str, options: Mapping[str, Any]) -> Iterator[str]:
        tokens, is_chat = (text := self._compiled.text()).encode_prompt(prompt)
        call = self._text_call(tokens, options)
        return call.pieces(text, call.steps(), () if is_chat else tokens)

    def _text_call(self, tokens: Sequence[int], options: Mapping[str, Any]) -> Call:
        traits = self._engine.traits
        settings = Settings.of(traits.defaults, options)
        if settings.num_return_sequences > 1 or options.get("return_dict_in_generate"):
            raise SuppleValueError(
                "chat gives one text: num_return_sequences and return_dict_in_generate need generate"
            )
        return Call(self._engine, Inputs.of(traits, settings, tokens, None), settings, options)

    def _call(self, given: Any, max_new_tokens: int | None, options: dict[str, Any]) -> Call:
        traits = self._engine.traits
        mask, decoder_tokens = options.pop("attention_mask", None), options.pop("decoder_input_ids", None)
        if given is None:
            given = options.pop("input_features" if traits.source_features else "inputs", None)
        if max_new_tokens is not None:
            options["max_new_tokens"] = max_new_tokens
        settings = Settings.of({**traits.defaults, "do_sample": False}, options)
        if settings.stop_strings:
            raise SuppleValueError("stop_strings needs text, so only chat honours it: pass stop_strings=None")
        return Call(self._engine, Inputs.of(traits, settings, given, mask, decoder_tokens), settings, options)

    def __reduce__(self) -> tuple[object, ...]:
        return _restore, (self._compiled, self._cache_tokens)

    def __repr__(self) -> str:
        return f"<supple generator of {self._engine.traits.name}>"


def _restore(compiled: Compiled, cache_tokens: int | None) -> Generator:
    return Generator(compiled, cache_tokens=cache_tokens)
