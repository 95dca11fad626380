"""Scores an embedding model: by how it ranks documents for queries, or by how its similarities follow people's."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from bert_recipes.console import notice
from bert_recipes.data.batch import Batch
from bert_recipes.data.inputs import encode_texts
from bert_recipes.encoders.interface import Encoder
from bert_recipes.encoders.sentence import SentenceHead
from bert_recipes.evaluation.comparisons import compare
from bert_recipes.evaluation.estimates import Estimate, proportion
from bert_recipes.evaluation.labelled_file import resampled
from bert_recipes.evaluation.running import Progress, Query, Runner, evaluating, token_count
from bert_recipes.labelled.retrieval import Retrieval, ScoredPairs
from bert_recipes.tokenization.tokenizer import Tokenizer

RANKING = ("ndcg_at_10", "recall_at_10", "mrr_at_10")
CORRELATIONS = ("spearman", "pearson")
_DEPTH = 10
_SIMILARITIES_AT_ONCE = 1 << 24


def vectors_of(encoder: Encoder, head: SentenceHead, batch: Batch) -> Tensor:
    """Returns a vector for each sequence. For an empty batch there are none, but they still have a gradient."""
    everywhere = Batch(batch.input_ids, np.zeros_like(batch.input_ids), batch.lengths, batch.segments)
    states = encoder.states(everywhere)
    if not batch.lengths:
        return head(states[:, None], states.new_ones(0))
    return head(encoder.padded(states, batch.lengths), encoder.to_device(np.array(batch.lengths)))


def ranked_scores(similarities: Tensor, gains: list[dict[int, float]]) -> list[tuple[float, float, float]]:
    """Returns each query's nDCG, recall and reciprocal rank, among its first ten documents."""
    discounts = 1 / np.log2(np.arange(_DEPTH) + 2)
    scores = []
    for ranking, own in zip(similarities.topk(min(_DEPTH, similarities.shape[1])).indices.tolist(), gains, strict=True):
        found = np.array([own.get(document, 0) for document in ranking])
        ideal = np.array(sorted(own.values(), reverse=True)[:_DEPTH])
        ndcg = found @ discounts[: len(found)] / (ideal @ discounts[: len(ideal)])
        hits = np.flatnonzero(found)
        scores.append((float(ndcg), len(hits) / len(own), 1 / (int(hits[0]) + 1) if len(hits) else 0.0))
    return scores


def _by_query(data: Retrieval, vectors: Tensor, scale: float) -> NDArray[np.float64]:
    """Returns for each query its three scores, and the cross-entropy of its relevant documents among all."""
    queries, documents = vectors[: len(data.queries)], vectors[len(data.queries) :]
    size = max(_SIMILARITIES_AT_ONCE // len(documents), 1)
    rows = []
    for first in range(0, len(queries), size):
        similarities, gains = queries[first : first + size] @ documents.T, data.gains[first : first + size]
        for row, query in enumerate(range(first, first + len(gains))):
            if query in data.own_entries:
                similarities[row, data.own_entries[query]] = -torch.inf
        probabilities = (scale * similarities).log_softmax(1)
        losses = [-float(row[[*own]].logsumexp(0)) for row, own in zip(probabilities, gains, strict=True)]
        rows += [(*scores, loss) for scores, loss in zip(ranked_scores(similarities, gains), losses, strict=True)]
    return np.array(rows)


def _cosines(vectors: Tensor) -> NDArray[Any]:
    return (vectors[0::2] * vectors[1::2]).sum(1, keepdim=True).numpy()


def _compared(data: ScoredPairs, vectors: Tensor) -> Any:
    """The scores are scaled to lie from 0 to 1, so that the squared error of a cosine means something."""
    scores = np.array(data.scores)[:, None]
    scaled = (scores - scores.min()) / (np.ptp(scores) or 1)
    return compare("regression", ["similarity"], _cosines(vectors), scaled, np.ones(len(scores), bool))


def score_names(data: Retrieval | ScoredPairs) -> tuple[str, ...]:
    return (*(RANKING if isinstance(data, Retrieval) else CORRELATIONS), "loss")


def scores_of(data: Retrieval | ScoredPairs, scale: float, table: NDArray[Any]) -> dict[str, float]:
    """`table` has a vector for each of the data's texts."""
    vectors = F.normalize(torch.from_numpy(table))
    if isinstance(data, Retrieval):
        return dict(zip(score_names(data), _by_query(data, vectors, scale).mean(0).tolist(), strict=True))
    scores = _compared(data, vectors).scores()
    return {**{name: scores[name] for name in CORRELATIONS}, "loss": scores["mse"]}


@dataclass
class EmbeddingFile:
    data: Retrieval | ScoredPairs
    tokenizer: Tokenizer
    max_seq_len: int

    def __post_init__(self) -> None:
        if isinstance(self.data, Retrieval):
            self.counts = {"samples": len(self.data.queries), "documents": len(self.data.documents)}
        else:
            self.counts = {"samples": len(self.data.scores)}

    def _vectors(self, encoder: Encoder, progress: Progress | None) -> Tensor:
        head = (encoder.find_sentence_head() or SentenceHead()).to(encoder.device)
        if (name := head.settings.prompts.get("similarity_fn_name", "cosine")) != "cosine":
            notice(f"The model's folder asks for the {name} similarity, and it is scored by the cosine.")
        sequences = encode_texts(self.tokenizer, [[head.prepared(text)] for text in self.data.texts], self.max_seq_len)
        queries = [Query(sequence.ids, (0,)) for sequence in sequences]
        with evaluating(encoder):
            runner = Runner(encoder, token_count(queries), progress)
            vectors = np.concatenate([*runner.outputs(queries, lambda batch: vectors_of(encoder, head, batch))])
        return F.normalize(torch.from_numpy(vectors))

    def judge(self, encoder: Encoder, progress: Progress | None = None) -> tuple[dict[str, Estimate], dict[str, Any]]:
        vectors = self._vectors(encoder, progress)
        if isinstance(self.data, ScoredPairs):
            estimates = resampled(_compared(self.data, vectors))
            return {name: estimates[name] for name in CORRELATIONS}, {}
        table = _by_query(self.data, vectors, scale=1)
        units = [min(own) for own in self.data.gains]  # Queries for one document are drawn together.
        return {name: proportion(table[:, column], 1, units) for column, name in enumerate(RANKING)}, {}

    def score(self, encoder: Encoder, progress: Progress | None = None) -> dict[str, Estimate]:
        return self.judge(encoder, progress)[0]
