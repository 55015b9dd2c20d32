"""A model's tokenizer and chat template. They need the packages `tokenizers` and `jinja2`, and not transformers."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from importlib import import_module
from typing import Any, NoReturn

from supple.errors import SuppleTypeError, SuppleValueError, UnsupportedError


def _package(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise UnsupportedError(f'text needs the package {name.partition(".")[0]}: pip install "supple[chat]"') from None


@dataclass(frozen=True)
class Text:
    """Its fields are stored in saved files."""

    tokenizer: str = field(repr=False)  # as JSON
    template: str | None
    special_tokens: dict[str, Any]  # by the names that templates use

    def __reduce__(self) -> tuple[object, ...]:
        return Text, (self.tokenizer, self.template, self.special_tokens)

    @cached_property
    def _tokenizer(self) -> Any:
        tokenizer = _package("tokenizers").Tokenizer.from_str(self.tokenizer)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise SuppleValueError(f"the text is not valid Unicode: {error}") from None
        # A batch is encoded without the GIL.
        return list(self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    @property
    def size(self) -> int:
        return int(self._tokenizer.get_vocab_size())

    def encode_prompt(self, prompt: str, raw: bool = False) -> tuple[list[int], bool]:
        """As a user's message, unless it is `raw` or there is no template. Also gives whether it is one."""
        is_chat = not raw and self.template is not None
        return self.encode_chat([{"role": "user", "content": prompt}]) if is_chat else self.encode(prompt), is_chat

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = True) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens))

    def encode_chat(self, messages: object, variables: Mapping[str, Any] | None = None) -> list[int]:
        """The conversation, and the opening of an answer."""
        if self.template is None:
            raise UnsupportedError("the model has no chat template: tokenise a prompt, and call generate")
        if not isinstance(messages, list | tuple) or not all(isinstance(x, Mapping) and "role" in x for x in messages):
            raise SuppleTypeError('messages must be a list such as [{"role": "user", "content": "Hello"}]')
        if not messages:
            raise SuppleValueError("there are no messages")
        jinja = _package("jinja2")
        given = {
            "tools": None,
            "documents": None,
            "add_generation_prompt": True,
            **self.special_tokens,
            **(variables or {}),
        }
        try:
            text = self._template.render({**given, "messages": list(map(dict, messages))})
        except (jinja.TemplateError, TypeError, ValueError) as error:
            raise SuppleValueError(f"the model's chat template refuses the messages: {error}") from None
        return self.encode(text, add_special_tokens=False)

    @cached_property
    def _template(self) -> Any:
        """In a sandbox, with the additions that transformers gives to templates."""
        jinja, extensions = _package("jinja2"), _package("jinja2.ext")

        def parse(_: object, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(["name:endgeneration"], drop_needle=True)

        def refuse(message: str) -> NoReturn:
            raise jinja.TemplateError(message)

        def to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
            return json.dumps(value, ensure_ascii=ensure_ascii, **options)

        # This tag marks the answers for training, and changes no text.
        marks = type("Marks", (extensions.Extension,), {"tags": {"generation"}, "parse": parse})
        sandbox = _package("jinja2.sandbox").ImmutableSandboxedEnvironment
        environment = sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[marks, extensions.loopcontrols])
        environment.filters["tojson"] = to_json
        environment.globals.update(raise_exception=refuse, strftime_now=lambda form: datetime.now().strftime(form))
        return environment.from_string(self.template)


class Transcript:
    """Turns tokens into text as they come. It holds back a character that is not whole, and what may begin a stop.

    A token's text can depend on the one before, as a leading space does. So the last piece is decoded again with it.
    """

    def __init__(self, text: Text, stops: Sequence[str] = (), before: Sequence[int] = ()) -> None:
        self._text, self._stops, self._held = text, stops, ""
        self._tokens, self._context = list(before), len(before)  # those of the last piece, and then the unread ones
        self._read = len(text.decode(before))
        self.has_stopped = False

    def add(self, token: int) -> str:
        self._tokens.append(token)
        decoded = self._text.decode(self._tokens)
        whole = decoded.rstrip("\N{REPLACEMENT CHARACTER}")
        new, self._read = whole[self._read :], max(self._read, len(whole))
        if new and whole == decoded:
            self._tokens = self._tokens[self._context :]
            self._context, self._read = len(self._tokens), len(self._text.decode(self._tokens))
        return self._released(new)

    def finish(self) -> str:
        if self.has_stopped:
            return ""
        return self._released(self._text.decode(self._tokens)[self._read :]) + self._held

    def _released(self, new: str) -> str:
        text = self._held + new
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.has_stopped, self._held = True, ""
            return text[: min(found)]
        earliest = max(len(text) - max(map(len, self._stops), default=0), 0)
        begins = (at for at in range(earliest, len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        end = next(begins, len(text))
        self._held = text[end:]
        return text[:end]
