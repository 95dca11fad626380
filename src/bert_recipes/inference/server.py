"""`/ping` and `/invocations`, as SageMaker calls them, with the requests of Hugging Face's inference containers."""

import asyncio
import json
import sys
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


@dataclass(frozen=True)
class Limits:
    body_bytes: int
    batch: int
    waiting: int  # Requests, with the one being answered.


async def _body(request: Request, limit: int) -> Any:
    kind = request.headers.get("content-type", "application/json").partition(";")[0].strip().lower()
    if kind != "application/json":
        raise HTTPException(415, f"The content type is {kind}, but must be application/json.")
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise HTTPException(413, f"The body is over the limit of {limit:,} bytes. Send less at a time.")
        return json.loads(body)
    except (ValueError, RecursionError, ClientDisconnect) as error:
        raise HTTPException(400, f"The body is not JSON ({str(error)[:100]}). {_SHAPE}") from None


def _text(value: Any, number: int) -> Text:
    if isinstance(value, dict) and value.keys() in ({"text"}, {"text", "text_pair"}):
        parts = [value[key] for key in ("text", "text_pair") if key in value]
    else:
        parts = [value]
    if not all(isinstance(part, str) for part in parts):
        raise HTTPException(400, f"Input {number} is not a text. {_SHAPE}")
    return tuple(map(storable, parts))


def _parse(body: Any, task: str, most: int) -> tuple[list[Text], int | None]:
    if not isinstance(body, dict) or "inputs" not in body or body["inputs"] == []:
        raise HTTPException(400, f"The body has no inputs. {_SHAPE}")
    inputs = body["inputs"] if isinstance(body["inputs"], list) else [body["inputs"]]
    if len(inputs) > most:
        raise HTTPException(413, f"There are {len(inputs):,} inputs, and the limit is {most:,}. Send fewer at a time.")
    parameters = {} if body.get("parameters") is None else body["parameters"]
    # The `options` of the hub's own service are about its cache and its wait for a model, and there is neither here.
    allowed = {"top_k"} if task in ("fill-mask", "classify") else set()
    if (
        body.keys() - {"inputs", "parameters", "options"}
        or not isinstance(parameters, dict)
        or parameters.keys() - allowed
    ):
        takes = 'and "parameters": {"top_k": N}' if allowed else "and no parameters"
        raise HTTPException(
            400, f'The body has something that would have no effect. This model takes "inputs" {takes}.'
        )
    top_k, texts = parameters.get("top_k"), [_text(value, number) for number, value in enumerate(inputs, 1)]
    if task == "classify" and parameters.get("top_k", 1) is None:  # As in a pipeline, that is all labels.
        top_k = sys.maxsize
    if top_k is not None and (type(top_k) is not int or top_k < 1):
        raise HTTPException(400, "top_k must be a whole number above 0.")
    return texts, top_k


def build_app(predictor: Predictor, limits: Limits) -> Starlette:
    """One thread runs the model, so the event loop is always free for `/ping`."""
    worker, waiting = ThreadPoolExecutor(1), 0

    def answer(texts: list[Text], top_k: int | None) -> tuple[list[Any], int]:
        if predictor.task == "fill-mask" and max(map(predictor.masks_in, texts)) * (top_k or 5) > _MOST_CANDIDATES:
            raise HTTPException(413, f"An input's masks times top_k is over the limit of {_MOST_CANDIDATES}.")
        predictor.rows_cut = 0
        try:
            return predictor(texts, top_k), predictor.rows_cut
        except UserError as error:
            raise HTTPException(400, str(error)) from None

    async def invocations(request: Request) -> Response:
        nonlocal waiting
        body = await _body(request, limits.body_bytes)
        texts, top_k = _parse(body, predictor.task, limits.batch)
        if waiting >= limits.waiting:
            raise HTTPException(429, f"{waiting} requests are waiting already. Try again.", {"Retry-After": "1"})
        waiting += 1
        try:
            results, cut = await asyncio.wrap_future(worker.submit(answer, texts, top_k))
        finally:
            waiting -= 1
        # As from a pipeline, one text gives a list too: of its candidates, of its entities, or of its one label.
        is_bare = not isinstance(body["inputs"], list) and isinstance(results[0], list)
        return JSONResponse(results[0] if is_bare else results, headers={"X-Inputs-Cut": str(cut)})

    async def ping(request: Request) -> Response:
        return JSONResponse({"task": predictor.task, "max_body_bytes": limits.body_bytes, "max_batch": limits.batch})

    async def refuse(request: Request, error: Any) -> Response:
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)

    routes = [Route("/ping", ping, methods=["GET", "POST"]), Route("/invocations", invocations, methods=["POST"])]
    return Starlette(routes=routes, exception_handlers={HTTPException: refuse})
