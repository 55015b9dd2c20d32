"""`/v1/chat/completions` and `/v1/completions`: from a request to a job, and from its pieces to OpenAI's objects."""

from __future__ import annotations

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from supple.serving.guided import Guide
from supple.serving.protocol import MAX_CHOICES, Chat, Completion, Generation, Refusal
from supple.serving.writer import Job, Piece, Writer

JSON = dict[str, Any]
_COMPLETION_TOKENS = 16  # OpenAI's default


class Answer(ABC):
    """Making one checks its request, and may take a while."""

    prefix: str
    kinds: tuple[str, str]  # of the whole, and of a chunk
    job: Job

    def __init__(self, writer: Writer, model: str, request: Generation) -> None:
        self._writer, self.request, self.new_tokens = writer, request, 0
        self._head = {"id": f"{self.prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}

    def _guide(self, alternatives: int | None) -> Guide:
        return Guide(self.request.presence_penalty or 0, self.request.frequency_penalty or 0, alternatives)

    def _token(self, token: int, logprob: float) -> JSON:
        own = self._writer.vocabulary.bytes_of(token)
        return {"token": own.decode(errors="backslashreplace"), "logprob": logprob, "bytes": list(own)}

    @abstractmethod
    def _content(self, pieces: Sequence[Piece], is_first: bool) -> JSON:
        """The fields of a choice that hold these pieces."""

    def _choice(self, pieces: Sequence[Piece], is_first: bool) -> JSON:
        return {"index": pieces[0].index, **self._content(pieces, is_first), "finish_reason": pieces[-1].finish_reason}

    def _usage(self) -> JSON:
        read = self.job.prompt_tokens
        return {"prompt_tokens": read, "completion_tokens": self.new_tokens, "total_tokens": read + self.new_tokens}

    async def pieces(self) -> AsyncGenerator[Piece]:
        async with aclosing(self._writer.pieces(self.job)) as pieces:
            async for piece in pieces:
                self.new_tokens += 1
                yield piece

    def whole(self, pieces: Sequence[Piece]) -> JSON:
        choices = [self._choice([x for x in pieces if x.index == at], True) for at in range(len(self.job.searches))]
        return {**self._head, "object": self.kinds[0], "choices": choices, "usage": self._usage()}

    async def chunks(self, pieces: AsyncGenerator[Piece]) -> AsyncGenerator[JSON]:
        head, begun = {**self._head, "object": self.kinds[1]}, set[int]()
        async for piece in pieces:
            if piece.text or piece.logprobs or piece.finish_reason or piece.index not in begun:
                yield {**head, "choices": [self._choice([piece], piece.index not in begun)]}
                begun.add(piece.index)
        if self.request.stream_options and self.request.stream_options.include_usage:
            yield {**head, "choices": [], "usage": self._usage()}


class ChatAnswer(Answer):
    prefix, kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def __init__(self, writer: Writer, model: str, request: Chat) -> None:
        super().__init__(writer, model, request)
        if request.tools or request.functions:
            raise Refusal("tools: this server does not call tools", param="tools")
        if request.top_logprobs and not request.logprobs:
            raise Refusal("top_logprobs needs logprobs to be true", param="top_logprobs")
        messages = [message.for_template() for message in request.messages]
        writer.check_size(sum(len(message["content"]) for message in messages))
        tokens = writer.text.encode_chat(messages, request.chat_template_kwargs)
        guide = self._guide(request.top_logprobs or 0 if request.logprobs else None)
        self.job = writer.prepare([tokens], request, request.max_completion_tokens or request.max_tokens, guide, True)

    def _content(self, pieces: Sequence[Piece], is_first: bool) -> JSON:
        message = {"role": "assistant"} if is_first else {}
        tokens = [
            {**self._token(*own[0]), "top_logprobs": [self._token(*other) for other in own[1:]]}
            for piece in pieces
            if (own := piece.logprobs)
        ]
        return {
            "delta" if self.request.stream else "message": {**message, "content": "".join(x.text for x in pieces)},
            "logprobs": {"content": tokens} if tokens else None,
        }


class CompletionAnswer(Answer):
    prefix, kinds = "cmpl", ("text_completion", "text_completion")

    def __init__(self, writer: Writer, model: str, request: Completion) -> None:
        super().__init__(writer, model, request)
        unsupported = {
            "suffix": request.suffix,
            "best_of": request.best_of not in (None, 1, request.n),
            "echo": request.echo and request.logprobs is not None,
        }
        if name := next((name for name, is_given in unsupported.items() if is_given), None):
            raise Refusal(f"{name}: this server does not support that", param=name)
        given: Any = request.prompt
        prompts = [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given
        if len(prompts) * (count := request.n or 1) > MAX_CHOICES:
            raise Refusal(f"prompt: a request may ask for at most {MAX_CHOICES} answers", param="prompt")
        writer.check_size(max(map(len, prompts)))
        rows = [writer.text.encode(x) if isinstance(x, str) else x for x in prompts]
        limit = request.max_tokens or _COMPLETION_TOKENS
        self.job = writer.prepare(rows, request, limit, self._guide(request.logprobs), False)
        texts = [x if isinstance(x, str) else writer.text.decode(x) for x in prompts for _ in range(count)]
        self._echoes, self._offsets = texts if request.echo else [""] * len(texts), list(map(len, texts))

    def _content(self, pieces: Sequence[Piece], is_first: bool) -> JSON:
        at, logprobs = pieces[0].index, dict[str, list[Any]]()
        for piece in pieces:
            if piece.logprobs:
                tokens = [self._token(*pair) for pair in piece.logprobs]
                likeliest = {token["token"]: token["logprob"] for token in (*tokens[1:], tokens[0])}
                row = (tokens[0]["token"], tokens[0]["logprob"], likeliest, self._offsets[at])
                for name, value in zip(("tokens", "token_logprobs", "top_logprobs", "text_offset"), row, strict=True):
                    logprobs.setdefault(name, []).append(value)
            self._offsets[at] += len(piece.text)
        return {"text": self._echoes[at] * is_first + "".join(x.text for x in pieces), "logprobs": logprobs or None}
