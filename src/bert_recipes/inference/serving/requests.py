"""What all routes share: the limits, the reading of a body, and the way from its texts to the model's results."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Collection
from dataclasses import dataclass
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from bert_recipes.data.inputs import Role
from bert_recipes.errors import UserError
from bert_recipes.inference.predictor import Predictor
from bert_recipes.inference.runtime import NotFinite
from bert_recipes.inference.serving.batcher import Batcher, Query, in_parts

JSON_LINES = ("application/jsonlines", "application/x-jsonlines", "application/jsonl", "application/x-ndjson")
ROLES: dict[str, Role] = {"query": "query", "search_query": "query"}
ROLES |= dict.fromkeys(("document", "passage", "search_document"), "document")


@dataclass(frozen=True)
class Limits:
    body_bytes: int
    batch: int
    waiting: int  # Requests, with those that are being answered.
    answer_bytes: int = 10_000_000
    upload_seconds: float = 20


@dataclass
class Call:
    """One request, whose body has been read."""

    body: bytes
    content_type: str
    predictor: Predictor
    limits: Limits
    batcher: Batcher
    on_texts: Callable[[int], object]
    tokens: int = 0
    cut: int = 0

    async def results(self, query: Query) -> AsyncIterator[Any]:
        for part in in_parts(query):
            try:
                answer = await self.batcher.answer(part)
            except UserError as error:
                raise HTTPException(500 if isinstance(error, NotFinite) else 400, str(error)) from None
            self.tokens += answer.tokens
            self.cut += answer.cut
            self.on_texts(len(answer.results))
            for result in answer.results:
                yield result

    def check_count(self, inputs: int) -> None:
        if inputs > (most := self.limits.batch):
            raise HTTPException(413, f"There are {inputs:,} inputs, and the limit is {most:,}. Send fewer at a time.")

    def check_size(self, size: int) -> None:
        if size > (most := self.limits.answer_bytes):
            raise HTTPException(413, f"The answer would be over the limit of {most:,} bytes. Ask for less at a time.")


async def _read(request: Request, limit: int) -> bytes:
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise HTTPException(413, f"The body is over the limit of {limit:,} bytes. Send less at a time.")
    except ClientDisconnect:
        raise HTTPException(400, "The body was broken off. Send it again.") from None
    return bytes(body)


async def read_body(request: Request, limits: Limits) -> bytes:
    try:
        return await asyncio.wait_for(_read(request, limits.body_bytes), limits.upload_seconds)
    except asyncio.TimeoutError:
        message = f"The body did not arrive within {limits.upload_seconds:g} s. Send it again."
        raise HTTPException(408, message, {"Connection": "close"}) from None


def parse_json(data: bytes, shape: str, for_several: str = "") -> Any:
    """`shape` says what to send, and `for_several` how to send several requests."""
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        has_more = for_several and isinstance(error, json.JSONDecodeError) and error.msg == "Extra data"
        raise HTTPException(
            400, f"The body is not JSON ({str(error)[:100]}). {for_several if has_more else shape}"
        ) from None


def parse_object(data: bytes, shape: str, keys: Collection[str]) -> dict[str, Any]:
    """Returns a JSON object without its nulls. It refuses any other key than these."""
    if not isinstance(body := parse_json(data, shape), dict):
        raise HTTPException(400, f"The body is no JSON object. {shape}")
    body = {key: value for key, value in body.items() if value is not None}
    if unknown := sorted(body.keys() - {*keys}):
        raise HTTPException(400, f"{unknown[0][:50]!a} would have no effect. This route takes {', '.join(keys)}.")
    return body


def count_of(value: Any, name: str) -> int | None:
    if value is not None and (type(value) is not int or value < 1):
        raise HTTPException(400, f"{name} must be a whole number above 0.")
    return value


def role_of(value: Any, name: str) -> Role | None:
    if value is not None and not (isinstance(value, str) and value in ROLES):
        raise HTTPException(400, f"{name} must be query or document.")
    return None if value is None else ROLES[value]


def as_json(content: Any) -> bytes:
    try:
        return json.dumps(content, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()
    except ValueError:
        raise HTTPException(500, "The model's outputs are not numbers. Its training may have diverged.") from None
