"""A model of sentence-transformers behind the server. The texts that arrive while it works make its next batch."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sentence_transformers import CrossEncoder, SentenceTransformer

from supple.acceleration import accelerate
from supple.acceleration.forward import Forward
from supple.errors import SuppleValueError
from supple.serving.protocol import MAX_INPUTS, Refusal

MAX_QUEUED = 4 * MAX_INPUTS
"""Texts that wait."""
_BATCH = 64

Input = str | tuple[str, str]  # a text to embed, or a query and a document


class Reader:
    def __init__(self, model: Any, compiled: Sequence[dict[Any, Any]] = ()) -> None:
        """`model` is accelerated. A copy in another process is given what has been `compiled` for it."""
        self._model, self.is_ranker = model, isinstance(model, CrossEncoder)
        for forward, own in zip(self._forwards(), compiled, strict=False):
            forward.adopt(own)
        # The model's own tokenizer is set to truncate at each call, and is busy in another thread.
        self._tokenizer = type(model.tokenizer.backend_tokenizer).from_str(model.tokenizer.backend_tokenizer.to_str())
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._waiting = deque[tuple[Input, asyncio.Future[NDArray[Any]]]]()
        self._running, self._task = 0, list[asyncio.Task[None]]()
        self.size = self.compute([("a", "b"), ("a b", "c d e")] if self.is_ranker else ["a", "a b c"])[0].size
        if self.is_ranker and self.size != 1:
            raise SuppleValueError(f"the model has {self.size} labels, and ranking needs one score")

    @staticmethod
    def open(name: str, quantize: str | None, target: str | None, is_ranker: bool) -> Reader:
        try:
            model = (CrossEncoder if is_ranker else SentenceTransformer)(name, device="cpu", trust_remote_code=False)
        except Exception as error:  # the hub's client and the readers of weights each have their own
            raise SuppleValueError(
                f"cannot load a model from {name}: {str(error).strip().partition(chr(10))[0]}"
            ) from error
        return Reader(accelerate(model.eval(), quantize, target))

    def _forwards(self) -> list[Forward]:
        return [part.forward for part in self._model.modules() if isinstance(part.forward, Forward)]

    def __reduce__(self) -> tuple[object, ...]:
        return Reader, (self._model, [forward.compiled for forward in self._forwards()])

    @property
    def load(self) -> tuple[int, int]:
        """How many texts are being read, and how many wait."""
        return self._running, len(self._waiting)

    def compute(self, inputs: Sequence[Input]) -> NDArray[np.float32]:
        run = self._model.predict if self.is_ranker else self._model.encode
        return np.asarray(run(list(inputs), batch_size=_BATCH, show_progress_bar=False), np.float32)

    def count_tokens(self, inputs: Sequence[Input], param: str) -> int:
        """Refuses a text that the model would cut short."""
        lengths, most = list(map(len, self._tokenizer.encode_batch_fast(list(inputs)))), self._model.max_seq_length
        if most and (longest := max(lengths)) > most:
            message = f"{param}: number {lengths.index(longest)} has {longest} tokens, and the model takes {most}"
            raise Refusal(message, param=param, code="context_length_exceeded")
        return sum(lengths)

    async def read(self, inputs: Sequence[Input]) -> list[NDArray[Any]]:
        if len(self._waiting) + len(inputs) > MAX_QUEUED:
            raise Refusal(f"the server has {len(self._waiting)} texts to read already: try again later", 429)
        futures = [asyncio.get_running_loop().create_future() for _ in inputs]
        self._waiting += zip(inputs, futures, strict=True)
        if not self._task or self._task[0].done():
            self._task = [asyncio.create_task(self._work())]
        try:
            return list(await asyncio.gather(*futures))
        except BaseException:
            own = set(futures)
            self._waiting = deque(entry for entry in self._waiting if entry[1] not in own)
            raise

    async def _work(self) -> None:
        while self._waiting:
            inputs, futures = zip(
                *(self._waiting.popleft() for _ in range(min(len(self._waiting), _BATCH))), strict=True
            )
            self._running = len(inputs)
            try:
                results: Any = await asyncio.to_thread(self.compute, inputs)
            except Exception as error:
                results = [error] * len(inputs)
            self._running = 0
            for future, result in zip(futures, results, strict=True):
                if not future.done():
                    (future.set_exception if isinstance(result, Exception) else future.set_result)(result)
