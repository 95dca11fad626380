"""Scores an embedding model: by how it ranks documents for queries, or by how its similarities follow people's."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from bert_recipes.console import notice
from bert_recipes.data.inputs import encode_texts
from bert_recipes.encoders.interface import Encoder
from bert_recipes.encoders.sentence import SentenceHead
from bert_recipes.evaluation.baselines.lexical import BM25, tf_idf_cosines
from bert_recipes.evaluation.scorer import Comparison, Means, TaskScorer
from bert_recipes.inference.running import Progress, scoring, token_count
from bert_recipes.runlog import COLLAPSED
from bert_recipes.tasks.classification.metrics import Numbers
from bert_recipes.tasks.collapse import is_collapsed_embedding
from bert_recipes.tasks.embedding.data import Retrieval, ScoredPairs
from bert_recipes.tasks.embedding.loss import vectors_of
from bert_recipes.tokenization.tokenizer import Tokenizer

RANKING = ("ndcg_at_10", "recall_at_10", "mrr_at_10")
_DEPTH = 10
_SIMILARITIES_AT_ONCE = 1 << 24


def ranked_scores(similarities: Tensor, gains: list[dict[int, float]]) -> list[tuple[float, float, float]]:
    """Returns each query's nDCG, recall and reciprocal rank, among its first ten documents."""
    discounts = 1 / np.log2(np.arange(_DEPTH) + 2)
    rankings = similarities.topk(min(_DEPTH, similarities.shape[1])).indices.tolist()
    scores = []
    for ranking, relevant in zip(rankings, gains, strict=True):
        found = np.array([relevant.get(document, 0) for document in ranking])
        ideal = np.array(sorted(relevant.values(), reverse=True)[:_DEPTH])
        ndcg = found @ discounts[: len(found)] / (ideal @ discounts[: len(ideal)])
        hits = np.flatnonzero(found)
        scores.append((float(ndcg), len(hits) / len(relevant), 1 / (int(hits[0]) + 1) if len(hits) else 0.0))
    return scores


class EmbeddingScorer(TaskScorer):
    """A prediction is the vector of one of `texts`. The task refuses partial evaluations, so all are always seen."""

    training_only: Sequence[str] = ("loss",)

    def __init__(self, texts: list[str], tokenizer: Tokenizer, max_seq_len: int) -> None:
        self._texts = texts
        self._tokenizer = tokenizer
        self._max_seq_len = max_seq_len
        self.prediction_count = len(texts)

    @abstractmethod
    def baselines(self) -> dict[str, Comparison]:
        """Scores what can be had by matching words."""

    def training_scores(self, predictions: NDArray[Any], seen: NDArray[np.bool_]) -> dict[str, float]:
        return {**super().training_scores(predictions, seen), COLLAPSED: int(is_collapsed_embedding(predictions))}

    def predict(self, encoder: Encoder, progress: Progress | None) -> NDArray[Any]:
        head = (encoder.find_sentence_head() or SentenceHead()).to(encoder.device)
        if (name := head.settings.prompts.get("similarity_fn_name", "cosine")) != "cosine":
            notice(f"The model's folder asks for the {name} similarity, and it is scored by the cosine.")
        sequences = [*encode_texts(self._tokenizer, [[head.prepared(text)] for text in self._texts], self._max_seq_len)]
        with scoring(encoder, token_count(sequences), progress) as runner:
            return np.concatenate([*runner.outputs(sequences, lambda batch: vectors_of(encoder, head, batch))])


class RetrievalScorer(EmbeddingScorer):
    """Its `loss` is the cross-entropy of a query's relevant documents among all, with `scale` on the cosines."""

    metric_names = RANKING

    def __init__(self, data: Retrieval, tokenizer: Tokenizer, max_seq_len: int, scale: float) -> None:
        super().__init__(data.texts, tokenizer, max_seq_len)
        self._data = data
        self._scale = scale
        self.counts = {"samples": len(data.queries), "documents": len(data.documents)}

    def compare(self, predictions: NDArray[Any], seen: NDArray[np.bool_]) -> Means:
        data = self._data
        queries, documents = F.normalize(torch.from_numpy(predictions)).split([len(data.queries), len(data.documents)])
        return self._ranked(lambda chosen: queries[chosen] @ documents.T)

    def baselines(self) -> dict[str, Comparison]:
        index = BM25(self._data.documents)
        return {"bm25": self._ranked(lambda chosen: torch.from_numpy(index.scores(self._data.queries[chosen])))}

    def _ranked(self, similarities_of: Callable[[slice], Tensor]) -> Means:
        """`similarities_of` gives those of some queries with all documents."""
        data = self._data
        size = max(_SIMILARITIES_AT_ONCE // len(data.documents), 1)
        rows = []
        for first in range(0, len(data.queries), size):
            similarities, gains = similarities_of(slice(first, first + size)), data.gains[first : first + size]
            for row, query in enumerate(range(first, first + len(gains))):
                if query in data.query_documents:
                    similarities[row, data.query_documents[query]] = -torch.inf
            logs = (self._scale * similarities).log_softmax(1)
            losses = [-float(row[[*relevant]].logsumexp(0)) for row, relevant in zip(logs, gains, strict=True)]
            rows += [(*scores, loss) for scores, loss in zip(ranked_scores(similarities, gains), losses, strict=True)]
        units = [min(relevant) for relevant in data.gains]  # Queries for one document are drawn together.
        return Means(dict(zip((*RANKING, "loss"), np.array(rows).T, strict=True)), units)


class SimilarityScorer(EmbeddingScorer):
    """Its `loss` is the squared error of the cosines, against people's scores scaled to lie from 0 to 1."""

    metric_names = ("spearman", "pearson")

    def __init__(self, data: ScoredPairs, tokenizer: Tokenizer, max_seq_len: int) -> None:
        super().__init__(data.texts, tokenizer, max_seq_len)
        scores = np.array(data.scores)
        self._targets = (scores - scores.min()) / (np.ptp(scores) or 1)
        self.counts = {"samples": len(scores)}

    def compare(self, predictions: NDArray[Any], seen: NDArray[np.bool_]) -> Numbers:
        vectors = F.normalize(torch.from_numpy(predictions))
        cosines = (vectors[0::2] * vectors[1::2]).sum(1).numpy()
        return Numbers(["similarity"], cosines, self._targets, np.arange(len(cosines)))

    def baselines(self) -> dict[str, Comparison]:
        cosines = tf_idf_cosines(self._texts[0::2], self._texts[1::2])
        return {"tfidf": Numbers(["similarity"], cosines, self._targets, np.arange(len(cosines)))}

    def training_scores(self, predictions: NDArray[Any], seen: NDArray[np.bool_]) -> dict[str, float]:
        scores = super().training_scores(predictions, seen)
        return {**scores, "loss": scores["mse"]}
