"""Ranks documents for queries, by BM25 or by an embedder's cosines, and scores a ranking."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from bert_recipes.console import held_notices
from bert_recipes.data.inputs import Encoded, Role
from bert_recipes.encoders.interface import Encoder
from bert_recipes.encoders.loading import restore
from bert_recipes.encoders.sentence import SentenceHead
from bert_recipes.errors import UserError
from bert_recipes.evaluation.baselines.lexical import BM25
from bert_recipes.evaluation.scorer import Means
from bert_recipes.inference.graph_encoder import as_served
from bert_recipes.inference.running import Progress, ProgressBar, scoring, token_count
from bert_recipes.paths import check_model
from bert_recipes.tasks.embedding.loss import vectors_of
from bert_recipes.tasks.search.data import Retrieval
from bert_recipes.tokenization.tokenizer import Tokenizer

BM25_NAME = "bm25"
RANKING = ("ndcg_at_10", "recall_at_10", "mrr_at_10")
DEPTH = 10
_SIMILARITIES_AT_ONCE = 1 << 24

Similarities = Callable[[slice], Tensor]  # It gives those of some queries with all documents.


def encode(
    encoder: Encoder, tokenizer: Tokenizer, texts: Sequence[tuple[str, Role | None]], length: int
) -> list[Encoded]:
    return (encoder.find_sentence_head() or SentenceHead()).prepared.encode(tokenizer, texts, length)


def embed(encoder: Encoder, sequences: Sequence[Encoded], progress: Progress | None) -> NDArray[Any]:
    head = (encoder.find_sentence_head() or SentenceHead()).to(encoder.device)
    with scoring(encoder, token_count(sequences), progress) as runner:
        return np.concatenate([*runner.outputs(sequences, lambda batch: vectors_of(encoder, head, batch))])


def cosines_of(vectors: NDArray[Any], query_count: int) -> Similarities:
    """`vectors` has the queries' first."""
    unit = F.normalize(torch.from_numpy(vectors))
    return lambda chosen: unit[:query_count][chosen] @ unit[query_count:].T


def similarities_by(name: str, data: Retrieval, device: str = "cpu") -> Similarities:
    """`name` is `bm25`, or any source of an embedder."""
    if name == BM25_NAME:
        index = BM25(data.documents)
        return lambda chosen: torch.from_numpy(index.scores(data.queries[chosen]))
    check_model(name)
    with torch.random.fork_rng(devices=[]), held_notices():
        trained = restore(name)
    if trained.tokenizer is None or trained.head.name not in ("embed", "fill-mask"):
        raise UserError(f"{name} is no embedder with a tokenizer, so it cannot rank all documents. Name one, or bm25.")
    encoder = as_served(trained) if device == "cpu" else trained.encoder.to(device)
    length = trained.finetuned_length or trained.default_length
    vectors = embed(
        encoder, encode(encoder, trained.tokenizer, data.with_roles, length), ProgressBar(f"ranking with {name}")
    )
    return cosines_of(vectors, len(data.queries))


def in_blocks(similarities_of: Similarities, data: Retrieval) -> Iterator[tuple[slice, Tensor]]:
    """Yields the similarities of a few queries at a time. No query finds itself."""
    size = max(_SIMILARITIES_AT_ONCE // len(data.documents), 1)
    for first in range(0, len(data.queries), size):
        similarities = similarities_of(chosen := slice(first, first + size))
        for row in range(len(similarities)):
            if first + row in data.query_documents:
                similarities[row, data.query_documents[first + row]] = -torch.inf
        yield chosen, similarities


def first_results(similarities: Tensor, depth: int) -> list[list[int]]:
    """Returns each query's best documents, in order."""
    best = similarities.topk(min(depth, similarities.shape[1]))
    return [row[is_allowed].tolist() for row, is_allowed in zip(best.indices, best.values > -torch.inf, strict=True)]


def scores_of(ranking: Sequence[int], relevant: dict[int, float]) -> tuple[float, float, float]:
    """Returns a query's nDCG, recall and reciprocal rank, among its first ten documents."""
    discounts = 1 / np.log2(np.arange(DEPTH) + 2)
    found = np.array([relevant.get(document, 0) for document in ranking[:DEPTH]])
    ideal = np.array(sorted(relevant.values(), reverse=True)[:DEPTH])
    ndcg = found @ discounts[: len(found)] / (ideal @ discounts[: len(ideal)])
    hits = np.flatnonzero(found)
    return float(ndcg), len(hits) / len(relevant), 1 / (int(hits[0]) + 1) if len(hits) else 0.0


def judged(rankings: Sequence[Sequence[int]], data: Retrieval, losses: Sequence[float] = ()) -> Means:
    columns = dict(zip(RANKING, np.array([*map(scores_of, rankings, data.gains)]).T, strict=True))
    units = [min(relevant) for relevant in data.gains]  # Queries for one document are drawn together.
    return Means(columns | ({"loss": np.array(losses)} if losses else {}), units)


def rankings_by(name: str, data: Retrieval, depth: int = DEPTH, device: str = "cpu") -> list[list[int]]:
    blocks = in_blocks(similarities_by(name, data, device), data)
    return [ranking for _, similarities in blocks for ranking in first_results(similarities, depth)]
