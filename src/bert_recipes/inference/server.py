"""`/ping` and `/invocations`, as SageMaker calls them, with the requests of Hugging Face's inference containers."""

import asyncio
import itertools
import json
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from bert_recipes.errors import UserError
from bert_recipes.inference.predictor import Predictor, Text
from bert_recipes.readers.records import storable

_SHAPE = 'Send {"inputs": TEXT}, where TEXT may also be {"text": ..., "text_pair": ...} or a list of either.'
_MOST_CANDIDATES = 100  # For one text: its masks times top_k.
_TEXTS_AT_ONCE = 1024  # The scores of a whole vocabulary are held for each of their masks.
_JSON_LINES = ("application/jsonlines", "application/x-jsonlines", "application/jsonl", "application/x-ndjson")


@dataclass(frozen=True)
class Limits:
    body_bytes: int
    batch: int
    waiting: int  # Requests, with the one being answered.


@dataclass(frozen=True)
class _Query:
    """A JSON body, or one line of a JSON Lines body."""

    texts: list[Text]
    top_k: int | None
    is_list: bool  # Whether its `inputs` was a list.


async def _body(request: Request, limit: int) -> bytes:
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise HTTPException(413, f"The body is over the limit of {limit:,} bytes. Send less at a time.")
    except ClientDisconnect:
        raise HTTPException(400, "The body was broken off. Send it again.") from None
    return bytes(body)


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


def _results(predictor: Predictor, queries: list[_Query]) -> Iterator[Any]:
    """Yields a result for each text. Neighbouring queries with the same `top_k` share the model's batches."""
    first = 1
    for top_k, group in itertools.groupby(queries, lambda query: query.top_k):
        texts = [text for query in group for text in query.texts]
        if max(predictor.candidate_count(text, top_k) for text in texts) > _MOST_CANDIDATES:
            raise HTTPException(413, f"An input's masks times top_k is over the limit of {_MOST_CANDIDATES}.")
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
        own = list(itertools.islice(results, len(query.texts)))
        # As from a pipeline, one text gives a list too: of its candidates, of its entities, or of its one label.
        is_bare = not query.is_list and (isinstance(own[0], list) or predictor.lone_result_is_bare)
        yield bytes(JSONResponse(own[0] if is_bare else own).body)


def build_app(predictor: Predictor, limits: Limits) -> Starlette:
    """One thread runs the model, so the event loop is always free for `/ping`."""
    worker = ThreadPoolExecutor(1)
    waiting = 0

    def answer(queries: list[_Query], ending: bytes) -> tuple[bytes, int]:
        predictor.rows_cut = 0
        return b"".join(line + ending for line in _answers(predictor, queries)), predictor.rows_cut

    async def invocations(request: Request) -> Response:
        nonlocal waiting
        kind = request.headers.get("content-type", "application/json").partition(";")[0].strip().lower()
        if kind not in ("application/json", *_JSON_LINES):
            raise HTTPException(415, f"The content type is {kind}, but must be application/json or {_JSON_LINES[0]}.")
        body = await _body(request, limits.body_bytes)
        if kind in _JSON_LINES:  # Parsing megabytes of lines would hold up /ping.
            queries, ending = await asyncio.to_thread(_parse_lines, body, predictor, limits.batch), b"\n"
        else:
            queries, ending = [_parse(_json(body), predictor, limits.batch)], b""
        if waiting >= limits.waiting:
            raise HTTPException(429, f"{waiting} requests are waiting already. Try again.", {"Retry-After": "1"})
        waiting += 1
        try:
            content, cut = await asyncio.wrap_future(worker.submit(answer, queries, ending))
        finally:
            waiting -= 1
        return Response(content, headers={"X-Inputs-Cut": str(cut)}, media_type=kind)

    async def ping(request: Request) -> Response:
        return JSONResponse({"task": predictor.task, "max_body_bytes": limits.body_bytes, "max_batch": limits.batch})

    async def refuse(request: Request, error: Any) -> Response:
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)

    routes = [Route("/ping", ping, methods=["GET", "POST"]), Route("/invocations", invocations, methods=["POST"])]
    return Starlette(routes=routes, exception_handlers={HTTPException: refuse})
