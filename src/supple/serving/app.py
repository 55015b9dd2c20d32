"""The ASGI application: routes, the key, limits and metrics. Nothing here logs a prompt or an answer."""

from __future__ import annotations

import asyncio
import base64
import hmac
import json
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

import numpy as np
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.process_collector import ProcessCollector
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from supple.errors import SuppleError, SuppleValueError
from supple.serving import protocol
from supple.serving.completions import JSON, Answer, ChatAnswer, CompletionAnswer
from supple.serving.models import Model
from supple.serving.protocol import MAX_BODY_BYTES, Refusal, parse
from supple.serving.writer import Piece, Writer

if TYPE_CHECKING:
    from supple.serving.reader import Reader

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)
_HUNG_UP = 499  # as nginx counts such a request

Handler = Callable[[bytes, Send], Awaitable[JSON | None]]


class _Metrics:
    def __init__(self, model: Model) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("supple_requests", "Requests that have ended", ["path", "status"], registry=registry)
        self.read = Counter("supple_prompt_tokens", "Tokens of prompts and inputs", registry=registry)
        self.written = Counter("supple_generated_tokens", "Tokens of answers", registry=registry)
        self.seconds = Histogram(
            "supple_request_seconds", "Time to answer", ["path"], registry=registry, buckets=_SECONDS
        )
        self.first = Histogram(
            "supple_first_token_seconds", "Time to the first token", registry=registry, buckets=_SECONDS
        )
        Gauge("supple_running", "Answers or texts in work", registry=registry).set_function(lambda: model.load[0])
        Gauge("supple_waiting", "Answers or texts that wait", registry=registry).set_function(lambda: model.load[1])


def _refused(refusal: Refusal) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 413: {"Connection": "close"}, 429: {"Retry-After": "1"}}
    return Response(json.dumps(refusal.body), refusal.status, headers.get(refusal.status), "application/json")


class _Guard:
    """Lets only `/health` through without the key."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"].removeprefix(scope.get("root_path", "").rstrip("/")) != "/health":
            scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(key.strip().encode("latin-1"), self._key):
                refusal = Refusal("the API key is missing or wrong", 401, code="invalid_api_key")
                return await _refused(refusal)(scope, receive, send)
        await self._app(scope, receive, send)


async def _body(request: Request) -> bytes:
    too_large = Refusal(f"the body is larger than {MAX_BODY_BYTES >> 20} MiB", 413)
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return bytes(body)


class _Endpoint:
    """Runs a handler until it ends or its client hangs up. The handler gives a result, or sends its own response."""

    def __init__(self, path: str, handler: Handler, metrics: _Metrics) -> None:
        self._path, self._handler, self._metrics = path, handler, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, status = time.perf_counter(), 500
        try:
            response = await self._response(await _body(Request(scope, receive)), receive, send)
            status = 200
        except ClientDisconnect:
            response, status = None, _HUNG_UP
        except (Refusal, SuppleError) as error:
            response = _refused(error if isinstance(error, Refusal) else Refusal(str(error)))
            status = response.status_code
        finally:
            self._metrics.requests.labels(self._path, status).inc()
            self._metrics.seconds.labels(self._path).observe(time.perf_counter() - start)
        if response:
            await response(scope, receive, send)

    async def _response(self, body: bytes, receive: Receive, send: Send) -> Response | None:
        work, hanging_up = asyncio.ensure_future(self._handler(body, send)), asyncio.ensure_future(receive())
        try:
            await asyncio.wait([work, hanging_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            hanging_up.cancel()
            is_abandoned = work.cancel()
        if is_abandoned:
            raise ClientDisconnect
        return None if (result := work.result()) is None else JSONResponse(result)


async def _send_events(events: AsyncGenerator[JSON], send: Send) -> None:
    def event(text: str, has_more: bool = True) -> Message:
        return {"type": "http.response.body", "body": f"data: {text}\n\n".encode(), "more_body": has_more}

    headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    try:
        async for chunk in events:
            await send(event(json.dumps(chunk, separators=(",", ":"))))
    except Refusal as refusal:
        await send(event(json.dumps(refusal.body)))
    await send(event("[DONE]", has_more=False))


class _Server:
    def __init__(self, model: Model, name: str) -> None:
        self._model, self._name, self.metrics = model, name, _Metrics(model)
        self.card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "supple"}

    def _wrong_kind(self) -> Refusal:
        model = self._model
        does = "writes text" if isinstance(model, Writer) else "ranks texts" if model.is_ranker else "embeds texts"
        return Refusal(f"the model {self._name} only {does}", param="model")

    def _reader(self, is_ranker: bool) -> Reader:
        if isinstance(self._model, Writer) or self._model.is_ranker != is_ranker:
            raise self._wrong_kind()
        return self._model

    async def chat(self, body: bytes, send: Send) -> JSON | None:
        return await self._write(lambda writer: ChatAnswer(writer, self._name, parse(protocol.Chat, body)), send)

    async def complete(self, body: bytes, send: Send) -> JSON | None:
        return await self._write(lambda x: CompletionAnswer(x, self._name, parse(protocol.Completion, body)), send)

    async def _write(self, prepare: Callable[[Writer], Answer], send: Send) -> JSON | None:
        if not isinstance(writer := self._model, Writer):
            raise self._wrong_kind()
        start, answer = time.perf_counter(), await asyncio.to_thread(prepare, writer)

        async def counted() -> AsyncGenerator[Piece]:
            async for piece in answer.pieces():
                if answer.new_tokens == 1:
                    self.metrics.first.observe(time.perf_counter() - start)
                self.metrics.written.inc()
                yield piece

        writer.start(answer.job)
        try:
            self.metrics.read.inc(answer.job.prompt_tokens)
            async with aclosing(counted()) as pieces:
                if not answer.request.stream:
                    return answer.whole([piece async for piece in pieces])
                await _send_events(answer.chunks(pieces), send)
                return None
        finally:
            writer.stop(answer.job)

    async def _read(self, reader: Reader, inputs: list[Any], param: str) -> tuple[list[Any], JSON]:
        tokens = await asyncio.to_thread(reader.count_tokens, inputs, param)
        results = await reader.read(inputs)
        self.metrics.read.inc(tokens)
        return results, {"model": self._name, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}

    async def embed(self, body: bytes, send: Send) -> JSON:
        reader, request = self._reader(is_ranker=False), parse(protocol.Embeddings, body)
        texts, size = [request.input] if isinstance(request.input, str) else request.input, request.dimensions
        if not all(texts):
            raise Refusal("input: a text is empty", param="input")
        if size and size > reader.size:
            raise Refusal(f"dimensions: the model has {reader.size}", param="dimensions")
        vectors, rest = await self._read(reader, texts, "input")

        def encoded(vector: Any) -> Any:
            if size and size < len(vector):  # as long as it was
                vector = vector[:size] * (np.linalg.norm(vector) / (np.linalg.norm(vector[:size]) or 1))
            is_packed = request.encoding_format == "base64"
            return base64.b64encode(vector.astype("<f4").tobytes()).decode() if is_packed else vector.tolist()

        data = [{"object": "embedding", "index": at, "embedding": encoded(x)} for at, x in enumerate(vectors)]
        return {"object": "list", "data": data, **rest}

    async def rerank(self, body: bytes, send: Send) -> JSON:
        reader, request = self._reader(is_ranker=True), parse(protocol.Rerank, body)
        texts = [x if isinstance(x, str) else x.text for x in request.documents]
        if len(request.query) * len(texts) > MAX_BODY_BYTES:
            raise Refusal("query: it is too long for so many documents", param="query")
        scores, rest = await self._read(reader, [(request.query, text) for text in texts], "documents")
        results = [
            {"index": at, "relevance_score": float(scores[at])}
            | ({"document": {"text": texts[at]}} if request.return_documents else {})
            for at in sorted(range(len(texts)), key=lambda at: -scores[at])[: request.top_n]
        ]
        return {"object": "list", "results": results, **rest}


def check_key(api_key: str | None) -> None:
    if api_key is not None and not (api_key.isascii() and api_key.isprintable() and api_key.strip() == api_key != ""):
        raise SuppleValueError("an API key must be printable ASCII that is not empty, with no space at its ends")


def create_app(model: Model, name: str, api_key: str | None = None) -> Starlette:
    check_key(api_key)
    server = _Server(model, name)

    async def health(request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def metrics(request: Request) -> Response:
        return Response(generate_latest(server.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def models(request: Request) -> Response:
        if request.path_params.get("name", name) != name:
            return _refused(Refusal(f"the only model here is {name}", 404, "model", "model_not_found"))
        return JSONResponse(server.card if request.path_params else {"object": "list", "data": [server.card]})

    async def failed(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            return _refused(Refusal(error.detail, error.status_code))
        return _refused(Refusal("the server failed", 500))

    handlers: dict[str, Handler] = {
        "/v1/chat/completions": server.chat,
        "/v1/completions": server.complete,
        "/v1/embeddings": server.embed,
        "/v1/rerank": server.rerank,
    }
    routes = [Route(path, _Endpoint(path, x, server.metrics), methods=["POST"]) for path, x in handlers.items()]
    pages = {"/health": health, "/metrics": metrics, "/v1/models": models, "/v1/models/{name:path}": models}
    return Starlette(
        routes=[*routes, *(Route(path, page) for path, page in pages.items())],
        middleware=[Middleware(_Guard, api_key)] if api_key else [],
        exception_handlers={HTTPException: failed, Exception: failed},
    )
