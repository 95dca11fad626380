"""OpenAI's `/v1/embeddings` and `/v1/models`, and `/rerank` as the clients of TEI and of Cohere send it."""

import base64
from pathlib import Path
from typing import Any

import numpy as np
from starlette.exceptions import HTTPException

from bert_recipes.data.inputs import Role
from bert_recipes.inference.predictor import Predictor, sigmoid
from bert_recipes.inference.serving.batcher import Query
from bert_recipes.inference.serving.requests import ROLES, Call, as_json, count_of, parse_object, role_of
from bert_recipes.readers.records import storable

_EMBEDDINGS = 'Send {"input": TEXT}, or a list of texts.'
_RERANK = 'Send {"query": TEXT, "texts": [TEXT, ...]}.'
_SWITCHES = ("raw_scores", "return_text", "return_documents", "truncate")


def is_embedder(predictor: Predictor) -> bool:
    return predictor.output == "vectors"


def is_reranker(predictor: Predictor) -> bool:
    return predictor.task == "classify" and len(predictor.description.labels) == 1 and predictor.pairs is not False


def model_name(predictor: Predictor) -> str:
    """Returns the name of the model's folder, without the folders above it."""
    path = Path(predictor.description.path).absolute()
    return storable((path.parent if path.suffix == ".pt" else path).name)


def models(predictor: Predictor) -> dict[str, Any]:
    """An embedder has a name for each role too, for the clients that can send nothing else."""
    name = model_name(predictor)
    names = [name, f"{name}:query", f"{name}:document"] if is_embedder(predictor) else [name]
    entries = [{"id": own, "object": "model", "created": 0, "owned_by": "bert-recipes"} for own in names]
    return {"object": "list", "data": entries}


def _texts(value: Any, name: str, shape: str) -> list[str]:
    texts = [value] if isinstance(value, str) else value
    if not (isinstance(texts, list) and texts):
        raise HTTPException(400, f"The body has no {name}. {shape}")
    if isinstance(texts[0], int | list):
        fix = "Send texts. In LangChain, set check_embedding_ctx_length=False."
        raise HTTPException(400, f"{name} has token ids, which are another tokenizer's. {fix}")
    if not all(isinstance(text, str) for text in texts):
        raise HTTPException(400, f"{name} has something that is no text. {shape}")
    return [*map(storable, texts)]


def _role(body: dict[str, Any]) -> Role | None:
    stated, named = role_of(body.get("input_type"), "input_type"), ROLES.get(str(body.get("model")).rpartition(":")[2])
    if stated and named and stated != named:
        raise HTTPException(400, f"model asks for the role {named}, and input_type for {stated}. Give one of them.")
    return stated or named


def _embedding(values: list[float], dimensions: int | None, is_base64: bool) -> Any:
    if dimensions and dimensions > len(values):
        raise HTTPException(400, f"dimensions is {dimensions:,}, but this model has {len(values):,}. Ask for fewer.")
    vector = np.array(values[:dimensions], "<f4")
    if dimensions:
        vector /= max(float(np.linalg.norm(vector)), 1e-12)
    is_packed = is_base64 and np.isfinite(vector).all()  # `as_json` refuses the others.
    return base64.b64encode(vector.tobytes()).decode() if is_packed else vector.tolist()


async def embeddings(call: Call) -> bytes:
    if not is_embedder(call.predictor):
        raise HTTPException(
            400, f"This server's task is {call.predictor.task}. For vectors, start it with --task embed."
        )
    body = parse_object(
        call.body, _EMBEDDINGS, ("input", "model", "encoding_format", "dimensions", "input_type", "user")
    )
    texts, role = _texts(body.get("input"), "input", _EMBEDDINGS), _role(body)
    call.check_count(len(texts))
    dimensions, form = count_of(body.get("dimensions"), "dimensions"), body.get("encoding_format", "float")
    if form not in ("float", "base64"):
        raise HTTPException(400, "encoding_format must be float or base64.")
    entries: list[bytes] = []
    size = 0
    async for values in call.results(Query([(text,) for text in texts], role=role)):
        embedding = _embedding(values, dimensions, form == "base64")
        entries.append(as_json({"object": "embedding", "index": len(entries), "embedding": embedding}))
        call.check_size(size := size + len(entries[-1]))
    name = model_name(call.predictor) + (f":{role}" if role else "")
    rest = as_json({"model": name, "usage": {"prompt_tokens": call.tokens, "total_tokens": call.tokens}})
    return b'{"object":"list","data":[' + b",".join(entries) + b"]," + rest[1:]


async def rerank(call: Call) -> bytes:
    """A request with `documents` is Cohere's, and gets its answer's form."""
    if not is_reranker(call.predictor):
        raise HTTPException(400, "This server's model is no reranker. Serve one that gives a pair of texts one score.")
    body = parse_object(call.body, _RERANK, ("query", "texts", "documents", "top_n", "model", *_SWITCHES))
    name = "documents" if "documents" in body else "texts"
    if (
        not isinstance(body.get("query"), str)
        or not isinstance(body.get(name), list)
        or {"texts", "documents"} <= {*body}
    ):
        raise HTTPException(400, f"The body needs a query and one list of texts. {_RERANK}")
    if not all(isinstance(body.get(key, False), bool) for key in _SWITCHES):
        raise HTTPException(400, f"Each of {', '.join(_SWITCHES)} must be true or false.")
    given = [text.get("text") if isinstance(text, dict) and name == "documents" else text for text in body[name]]
    texts, top_n = _texts(given, name, _RERANK) if given else [], count_of(body.get("top_n"), "top_n")
    call.check_count(len(texts))
    query = storable(body["query"])
    scores = np.array([result["score"] async for result in call.results(Query([(query, text) for text in texts]))])
    if call.cut and body.get("truncate") is False:
        raise HTTPException(413, f"{call.cut:,} pair(s) are too long for the model. Shorten them, or allow truncate.")
    order = np.argsort(-scores, kind="stable")[:top_n].tolist()
    shown = (scores if body.get("raw_scores", name == "texts") else sigmoid(scores)).tolist()
    has_texts = body.get("return_text") or body.get("return_documents")
    if name == "texts":
        return as_json([{"index": n, "score": shown[n]} | ({"text": texts[n]} if has_texts else {}) for n in order])
    entries = [
        {"index": n, "relevance_score": shown[n]} | ({"document": {"text": texts[n]}} if has_texts else {})
        for n in order
    ]
    return as_json({"model": model_name(call.predictor), "results": entries, "usage": {"total_tokens": call.tokens}})
