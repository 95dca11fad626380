"""`/ping` and `/invocations`, as SageMaker calls them, with the requests of Hugging Face's inference containers."""

import asyncio
import contextlib
import itertools
import json
import sys
import threading
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from uvicorn.protocols.http.h11_impl import H11Protocol

from bert_recipes.errors import UserError
from bert_recipes.inference.predictor import Predictor, Text
from bert_recipes.readers.records import storable

_SHAPE = 'Send {"inputs": TEXT}, where TEXT may also be {"text": ..., "text_pair": ...} or a list of either.'
_MOST_CANDIDATES = 100  # For one text: its masks times top_k.
_TEXTS_AT_ONCE = 1024
_JSON_LINES = ("application/jsonlines", "application/x-jsonlines", "application/jsonl", "application/x-ndjson")
_SHUTDOWN_SECONDS = 3  # Requests that have no answer by then get a 503.


@dataclass(frozen=True)
class Limits:
    body_bytes: int
    batch: int
    waiting: int  # Requests, with the one being answered.
    answer_bytes: int = 10_000_000
    upload_seconds: float = 20


@dataclass(frozen=True)
class _Query:
    """A JSON body, or one line of a JSON Lines body."""

    texts: list[Text]
    top_k: int | None
    is_list: bool  # Whether its `inputs` was a list.


async def _read_body(request: Request, limit: int) -> bytes:
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise HTTPException(413, f"The body is over the limit of {limit:,} bytes. Send less at a time.")
    except ClientDisconnect:
        raise HTTPException(400, "The body was broken off. Send it again.") from None
    return bytes(body)


async def _body(request: Request, limits: Limits) -> bytes:
    try:
        return await asyncio.wait_for(_read_body(request, limits.body_bytes), limits.upload_seconds)
    except asyncio.TimeoutError:
        message = f"The body did not arrive within {limits.upload_seconds:g} s. Send it again."
        raise HTTPException(408, message, {"Connection": "close"}) from None


def _json(data: bytes) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        has_more = isinstance(error, json.JSONDecodeError) and error.msg == "Extra data"
        fix = f"Send several requests one a line, as {_JSON_LINES[0]}." if has_more else _SHAPE
        raise HTTPException(400, f"The body is not JSON ({str(error)[:100]}). {fix}") from None


def _text(value: Any, number: int, keys: tuple[str, str]) -> Text:
    if isinstance(value, dict) and value.keys() in ({keys[0]}, {*keys}):
        parts = [value[key] for key in keys if key in value]
    else:
        parts = [value]
    if not all(isinstance(part, str) for part in parts):
        raise HTTPException(400, f"Input {number} is not a text, or an object with {' and '.join(keys)}. {_SHAPE}")
    return tuple(map(storable, parts))


def _check_count(inputs: int, most: int) -> None:
    if inputs > most:
        raise HTTPException(413, f"There are {inputs:,} inputs, and the limit is {most:,}. Send fewer at a time.")


def _parse(body: Any, predictor: Predictor, most: int) -> _Query:
    if not isinstance(body, dict) or "inputs" not in body or body["inputs"] == []:
        raise HTTPException(400, f"The body has no inputs. {_SHAPE}")
    inputs = body["inputs"] if isinstance(body["inputs"], list) else [body["inputs"]]
    _check_count(len(inputs), most)
    parameters = {} if body.get("parameters") is None else body["parameters"]
    # The `options` of the hub's own service are about its cache and its wait for a model, and there is neither here.
    allowed = {"top_k"} if predictor.takes_top_k else set()
    if (
        body.keys() - {"inputs", "parameters", "options"}
        or not isinstance(parameters, dict)
        or parameters.keys() - allowed
    ):
        takes = 'and "parameters": {"top_k": N}' if allowed else "and no parameters"
        raise HTTPException(
            400, f'The body has something that would have no effect. This model takes "inputs" {takes}.'
        )
    top_k = parameters.get("top_k")
    texts = [_text(value, number, predictor.input_keys) for number, value in enumerate(inputs, 1)]
    if predictor.null_top_k_is_all and parameters.get("top_k", 1) is None:  # As in a pipeline, that is all labels.
        top_k = sys.maxsize
    if top_k is not None and (type(top_k) is not int or top_k < 1):
        raise HTTPException(400, "top_k must be a whole number above 0.")
    return _Query(texts, top_k, isinstance(body["inputs"], list))


def _parse_lines(body: bytes, predictor: Predictor, most: int) -> list[_Query]:
    """A blank line among the others is refused, since Batch Transform pairs answers with lines by their places."""
    queries = []
    for number, line in enumerate(body.rstrip().split(b"\n"), 1):
        try:
            queries.append(_parse(_json(line), predictor, most))
        except HTTPException as error:
            raise HTTPException(error.status_code, f"Line {number}: {error.detail}") from None
    _check_count(sum(len(query.texts) for query in queries), most)
    return queries


def _check_size(size: int, most: int) -> None:
    if size > most:
        raise HTTPException(413, f"The answer would be over the limit of {most:,} bytes. Ask for less at a time.")


def _check_candidates(predictor: Predictor, queries: list[_Query], answer_bytes: int) -> None:
    """Each candidate repeats its whole text, so such an answer is measured before it is made."""
    counts = [(predictor.candidate_count(text, query.top_k), text) for query in queries for text in query.texts]
    if max(count for count, _ in counts) > _MOST_CANDIDATES:
        raise HTTPException(413, f"An input's masks times top_k is over the limit of {_MOST_CANDIDATES}.")
    _check_size(sum(count * len(text[0].encode()) for count, text in counts), answer_bytes)


def _results(predictor: Predictor, queries: list[_Query]) -> Iterator[Any]:
    """Yields a result for each text. Neighbouring queries with the same `top_k` share the model's batches."""
    first = 1
    for top_k, group in itertools.groupby(queries, lambda query: query.top_k):
        texts = [text for query in group for text in query.texts]
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            try:
                yield from predictor(texts[start : start + _TEXTS_AT_ONCE], top_k, first + start)
            except UserError as error:
                raise HTTPException(400, str(error)) from None
        first += len(texts)


def _answers(predictor: Predictor, queries: list[_Query]) -> Iterator[bytes]:
    """Yields the JSON that answers each query."""
    results = _results(predictor, queries)
    for query in queries:
        answers = list(itertools.islice(results, len(query.texts)))
        # As from a pipeline, one text gives a list too: of its candidates, of its entities, or of its one label.
        is_bare = not query.is_list and (isinstance(answers[0], list) or predictor.lone_result_is_bare)
        yield bytes(JSONResponse(answers[0] if is_bare else answers).body)


def build_app(predictor: Predictor, limits: Limits) -> Starlette:
    """One thread runs the model, so the event loop is always free for `/ping`."""
    worker = ThreadPoolExecutor(1)
    waiting = 0
    unanswered: set[Any] = set()

    def answer(queries: list[_Query], ending: bytes, unwanted: threading.Event) -> tuple[bytes, int]:
        def stop_if_unwanted() -> None:
            if unwanted.is_set():
                raise ClientDisconnect

        _check_candidates(predictor, queries, limits.answer_bytes)
        predictor.rows_cut = 0
        predictor.before_batch = stop_if_unwanted
        content = bytearray()
        try:
            for line in _answers(predictor, queries):
                content += line + ending
                _check_size(len(content), limits.answer_bytes)
        finally:
            predictor.before_batch = lambda: None
        return bytes(content), predictor.rows_cut

    async def answer_while_wanted(request: Request, queries: list[_Query], ending: bytes) -> tuple[bytes, int]:
        """If the client leaves, a request that waits is dropped, and one that has begun ends after its batch."""
        unwanted = threading.Event()
        work = asyncio.wrap_future(worker.submit(answer, queries, ending, unwanted))
        # After the body, the only message that can come is that of the disconnection.
        leaving: asyncio.Future[Any] = asyncio.ensure_future(request.receive())
        try:
            await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
            if not work.done():
                raise HTTPException(400, "The client has left.")
            return work.result()
        finally:
            unwanted.set()
            work.cancel()
            leaving.cancel()

    async def invocations(request: Request) -> Response:
        unanswered.add(task := asyncio.current_task())
        try:
            return await invoke(request)
        except asyncio.CancelledError:
            raise HTTPException(503, "The server is shutting down. Try again.", {"Retry-After": "1"}) from None
        finally:
            unanswered.discard(task)

    @contextlib.asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        yield
        if unanswered:  # The server has cancelled them, and would exit before their refusals are sent.
            await asyncio.wait(unanswered, timeout=1)

    async def invoke(request: Request) -> Response:
        nonlocal waiting
        kind = request.headers.get("content-type", "application/json").partition(";")[0].strip().lower()
        if kind not in ("application/json", *_JSON_LINES):
            raise HTTPException(415, f"The content type is {kind}, but must be application/json or {_JSON_LINES[0]}.")
        body = await _body(request, limits)
        if kind in _JSON_LINES:  # Parsing megabytes of lines would hold up /ping.
            queries, ending = await asyncio.to_thread(_parse_lines, body, predictor, limits.batch), b"\n"
        else:
            queries, ending = [_parse(_json(body), predictor, limits.batch)], b""
        if waiting >= limits.waiting:
            raise HTTPException(429, f"{waiting} requests are waiting already. Try again.", {"Retry-After": "1"})
        waiting += 1
        try:
            content, cut = await answer_while_wanted(request, queries, ending)
        finally:
            waiting -= 1
        return Response(content, headers={"X-Inputs-Cut": str(cut)}, media_type=kind)

    async def ping(request: Request) -> Response:
        return JSONResponse({"task": predictor.task, "max_body_bytes": limits.body_bytes, "max_batch": limits.batch})

    async def refuse(request: Request, error: Any) -> Response:
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)

    routes = [Route("/ping", ping, methods=["GET", "POST"]), Route("/invocations", invocations, methods=["POST"])]
    return Starlette(routes=routes, exception_handlers={HTTPException: refuse}, lifespan=lifespan)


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
