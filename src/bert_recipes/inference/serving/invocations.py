"""`/invocations`, as SageMaker calls it, with the requests of Hugging Face's inference containers."""

import asyncio
import itertools
import sys
from dataclasses import dataclass
from typing import Any

from starlette.exceptions import HTTPException

from bert_recipes.inference.predictor import Text
from bert_recipes.inference.serving.batcher import Query
from bert_recipes.inference.serving.requests import JSON_LINES, Call, as_json, count_of, parse_json, role_of
from bert_recipes.readers.records import storable

_SHAPE = 'Send {"inputs": TEXT}, where TEXT may also be {"text": ..., "text_pair": ...} or a list of either.'
_MOST_CANDIDATES = 100  # For one text: its masks times top_k.


@dataclass(frozen=True)
class _Line:
    """A JSON body, or one line of a JSON Lines body."""

    query: Query
    is_list: bool  # Whether its `inputs` was a list.


def _text(value: Any, number: int, keys: tuple[str, str]) -> Text:
    if isinstance(value, dict) and value.keys() in ({keys[0]}, {*keys}):
        parts = [value[key] for key in keys if key in value]
    else:
        parts = [value]
    if not all(isinstance(part, str) for part in parts):
        raise HTTPException(400, f"Input {number} is not a text, or an object with {' and '.join(keys)}. {_SHAPE}")
    return tuple(map(storable, parts))


def _parse(data: bytes, call: Call) -> _Line:
    body, predictor = parse_json(data, _SHAPE, f"Send several requests one a line, as {JSON_LINES[0]}."), call.predictor
    if not isinstance(body, dict) or "inputs" not in body or body["inputs"] == []:
        raise HTTPException(400, f"The body has no inputs. {_SHAPE}")
    inputs = body["inputs"] if isinstance(body["inputs"], list) else [body["inputs"]]
    call.check_count(len(inputs))
    parameters = {} if body.get("parameters") is None else body["parameters"]
    # The `options` of the hub's own service are about its cache and its wait for a model, and there is neither here.
    allowed = {"top_k": "N"} if predictor.takes_top_k else {"role": '"query"'} if predictor.output == "vectors" else {}
    if (
        body.keys() - {"inputs", "parameters", "options"}
        or not isinstance(parameters, dict)
        or parameters.keys() - allowed.keys()
    ):
        takes = "".join(f'"parameters": {{"{key}": {value}}}' for key, value in allowed.items()) or "no parameters"
        raise HTTPException(
            400, f'The body has something that would have no effect. This model takes "inputs" and {takes}.'
        )
    top_k = count_of(parameters.get("top_k"), "top_k")
    if predictor.null_top_k_is_all and parameters.get("top_k", 1) is None:  # As in a pipeline, that is all labels.
        top_k = sys.maxsize
    texts = [_text(value, number, predictor.input_keys) for number, value in enumerate(inputs, 1)]
    return _Line(Query(texts, top_k, role_of(parameters.get("role"), "role")), isinstance(body["inputs"], list))


def _parse_lines(call: Call) -> list[_Line]:
    """A blank line among the others is refused, since Batch Transform pairs answers with lines by their places."""
    lines = []
    for number, line in enumerate(call.body.rstrip().split(b"\n"), 1):
        try:
            lines.append(_parse(line, call))
        except HTTPException as error:
            raise HTTPException(error.status_code, f"Line {number}: {error.detail}") from None
    call.check_count(sum(len(line.query.texts) for line in lines))
    return lines


def _check_candidates(call: Call, lines: list[_Line]) -> None:
    """Each candidate repeats its whole text, so such an answer is measured before it is made."""
    count_in = call.predictor.candidate_count
    counts = [(count_in(text, line.query.top_k), text) for line in lines for text in line.query.texts]
    if max(count for count, _ in counts) > _MOST_CANDIDATES:
        raise HTTPException(413, f"An input's masks times top_k is over the limit of {_MOST_CANDIDATES}.")
    call.check_size(sum(count * len(text[0].encode()) for count, text in counts))


async def invoke(call: Call) -> bytes:
    """Neighbouring lines with the same options share the model's batches."""
    if call.content_type in JSON_LINES:  # Parsing megabytes of lines would hold up /ping.
        lines, ending = await asyncio.to_thread(_parse_lines, call), b"\n"
    else:
        lines, ending = [_parse(call.body, call)], b""
    _check_candidates(call, lines)
    content, first = bytearray(), 1
    for (top_k, role), alike in itertools.groupby(lines, lambda line: (line.query.top_k, line.query.role)):
        group = [*alike]
        texts = [text for line in group for text in line.query.texts]
        results = call.results(Query(texts, top_k, role, first))
        for line in group:
            answers = [await anext(results) for _ in line.query.texts]
            # As from a pipeline, one text gives a list too: of its candidates, of its entities, or of its one label.
            is_bare = not line.is_list and (isinstance(answers[0], list) or call.predictor.lone_result_is_bare)
            content += as_json(answers[0] if is_bare else answers) + ending
            call.check_size(len(content))
        first += len(texts)
    return bytes(content)
