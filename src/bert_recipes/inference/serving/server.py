"""The routes, the key, the limit on waiting requests, and the shutdown. The event loop never waits for the model."""

import asyncio
import contextlib
import hmac
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from uvicorn.protocols.http.h11_impl import H11Protocol

from bert_recipes.inference.predictor import Predictor
from bert_recipes.inference.serving import search
from bert_recipes.inference.serving.batcher import Batcher
from bert_recipes.inference.serving.invocations import invoke
from bert_recipes.inference.serving.metrics import Metrics
from bert_recipes.inference.serving.requests import JSON_LINES, Call, Limits, read_body

Protocol = Callable[[Call], Awaitable[bytes]]

_SHUTDOWN_SECONDS = 3  # Requests that have no answer by then get a 503.
_PROTOCOLS: dict[str, Protocol] = {
    "/invocations": invoke,
    "/v1/embeddings": search.embeddings,
    "/rerank": search.rerank,
    "/v1/rerank": search.rerank,
}
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


async def _while_wanted(request: Request, answer: Awaitable[bytes]) -> bytes:
    work = asyncio.ensure_future(answer)
    # After the body, the only message that can come is that of the disconnection.
    leaving: asyncio.Future[Any] = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not work.done():
            raise HTTPException(400, "The client has left.")
        return work.result()
    finally:
        work.cancel()
        leaving.cancel()


class _Service:
    def __init__(self, predictor: Predictor, limits: Limits, key: str | None) -> None:
        self._predictor, self._limits, self._key = predictor, limits, key
        self._metrics = Metrics()
        self._batcher = Batcher(predictor, self._metrics.batch.observe)
        self._waiting = 0
        self._metrics.waiting.set_function(lambda: self._waiting)
        self._unanswered: set[Any] = set()
        self.routes = [
            *(Route(path, partial(self._predict, protocol), methods=["POST"]) for path, protocol in _PROTOCOLS.items()),
            Route("/v1/models", self._models),
            Route("/health", self._health),
            Route("/ping", self._health, methods=["GET", "POST"]),
            Route("/metrics", self._report),
        ]

    def _check_key(self, request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        is_right = scheme.lower() == "bearer" and hmac.compare_digest(
            given.encode("latin-1"), (self._key or "").encode()
        )
        if self._key and not is_right:
            message = "The key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})

    async def _answer(self, protocol: Protocol, request: Request) -> Response:
        self._check_key(request)
        kinds = ("application/json", *(JSON_LINES if protocol is invoke else ()))
        kind = request.headers.get("content-type", kinds[0]).partition(";")[0].strip().lower()
        if kind not in kinds:
            raise HTTPException(415, f"The content type is {kind}, but must be {' or '.join(kinds[:2])}.")
        body = await read_body(request, self._limits)
        if self._waiting >= self._limits.waiting:
            raise HTTPException(429, f"{self._waiting} requests are waiting already. Try again.", {"Retry-After": "1"})
        call = Call(body, kind, self._predictor, self._limits, self._batcher, self._metrics.texts.inc)
        self._waiting += 1
        try:
            content = await _while_wanted(request, protocol(call))
        finally:
            self._waiting -= 1
        call.check_size(len(content))
        self._metrics.cut.inc(call.cut)
        return Response(content, headers={"X-Inputs-Cut": str(call.cut)}, media_type=kind)

    async def _predict(self, protocol: Protocol, request: Request) -> Response:
        self._unanswered.add(task := asyncio.current_task())
        began, status = time.monotonic(), 500
        try:
            try:
                response = await self._answer(protocol, request)
            except asyncio.CancelledError:
                raise HTTPException(503, "The server is shutting down. Try again.", {"Retry-After": "1"}) from None
            status = response.status_code
            return response
        except HTTPException as error:
            status = error.status_code
            raise
        finally:
            self._unanswered.discard(task)
            self._metrics.requests.labels(request.url.path, status).inc()
            self._metrics.seconds.labels(request.url.path).observe(time.monotonic() - began)

    async def _models(self, request: Request) -> Response:
        self._check_key(request)
        return JSONResponse(search.models(self._predictor))

    async def _health(self, request: Request) -> Response:
        limits = self._limits
        return JSONResponse(
            {"task": self._predictor.task, "max_body_bytes": limits.body_bytes, "max_batch": limits.batch}
        )

    async def _report(self, request: Request) -> Response:
        self._check_key(request)
        return self._metrics.response()

    async def refuse(self, request: Request, error: Any) -> Response:
        """Below /v1, and where its clients come if they lack that, an error has OpenAI's form."""
        message, status = error.detail, error.status_code
        if status in (404, 405):
            listed = (f"{'POST' if route.path in _PROTOCOLS else 'GET'} {route.path}" for route in self.routes)
            message = f"There is no such route. These are the routes: {', '.join(listed)}."
        if request.url.path.startswith(("/v1/", "/embeddings", "/models")):
            kind = _ERROR_TYPES.get(status, "invalid_request_error")
            message = {
                "message": message,
                "type": kind,
                "param": None,
                "code": "invalid_api_key" * (status == 401) or None,
            }
        return JSONResponse({"error": message}, status, error.headers)

    @contextlib.asynccontextmanager
    async def lifespan(self, app: Starlette) -> AsyncIterator[None]:
        yield
        if self._unanswered:  # The server has cancelled them, and would exit before their refusals are sent.
            await asyncio.wait(self._unanswered, timeout=1)


def build_app(predictor: Predictor, limits: Limits, key: str | None = None) -> Starlette:
    """With a `key`, only /health and /ping answer without it."""
    service = _Service(predictor, limits, key)
    return Starlette(
        routes=service.routes, exception_handlers={HTTPException: service.refuse}, lifespan=service.lifespan
    )


def build_server(app: Starlette, header_seconds: float, **settings: Any) -> uvicorn.Server:
    """`settings` are further ones for uvicorn."""

    class WithHeaderTimeout(H11Protocol):
        """Closes a connection whose request's headers do not arrive. uvicorn itself would wait for ever."""

        def _expect_request(self) -> None:
            last = self.cycle
            self.loop.call_later(header_seconds, lambda: self.transport.close() if self.cycle is last else None)

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._expect_request()

        def on_response_complete(self) -> None:
            self._expect_request()
            super().on_response_complete()

    config = uvicorn.Config(app, http=WithHeaderTimeout, timeout_graceful_shutdown=_SHUTDOWN_SECONDS, **settings)
    return uvicorn.Server(config)
