"""Scores an embedding model: by how it ranks documents for queries, or by how its similarities follow people's."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional as F

from bert_recipes.console import notice
from bert_recipes.data.inputs import Role
from bert_recipes.encoders.interface import Encoder
from bert_recipes.evaluation.baselines.lexical import tf_idf_cosines
from bert_recipes.evaluation.scorer import Comparison, Means
from bert_recipes.inference.running import Progress
from bert_recipes.runlog import COLLAPSED
from bert_recipes.tasks.classification.metrics import Numbers
from bert_recipes.tasks.collapse import is_collapsed_embedding
from bert_recipes.tasks.search import ranking
from bert_recipes.tasks.search.data import Retrieval, ScoredPairs, at_hand
from bert_recipes.tasks.search.task import SearchScorer
from bert_recipes.tokenization.tokenizer import Tokenizer


class EmbeddingScorer(SearchScorer):
    """A prediction is the vector of one of `texts`. The task refuses partial evaluations, so all are always seen."""

    training_only: Sequence[str] = ("loss",)
    reported_as: str | None = None  # With a file's name, it tells once how many of its texts are cut.

    def __init__(self, texts: list[tuple[str, Role | None]], tokenizer: Tokenizer, max_seq_len: int) -> None:
        self._texts = texts
        self._tokenizer = tokenizer
        self._max_seq_len = max_seq_len
        self.prediction_count = len(texts)

    def training_scores(self, predictions: NDArray[Any], seen: NDArray[np.bool_]) -> dict[str, float]:
        return {**super().training_scores(predictions, seen), COLLAPSED: int(is_collapsed_embedding(predictions))}

    def predict(self, encoder: Encoder, progress: Progress | None) -> NDArray[Any]:
        head = encoder.find_sentence_head()
        if head and (name := head.settings.prompts.get("similarity_fn_name", "cosine")) != "cosine":
            notice(f"The model's folder asks for the {name} similarity, and it is scored by the cosine.")
        sequences = ranking.encode(encoder, self._tokenizer, self._texts, self._max_seq_len)
        if self.reported_as and (cut := sum(sequence.is_cut for sequence in sequences)):
            notice(
                f"{cut:,} of the {len(sequences):,} texts of {self.reported_as} are cut to {self._max_seq_len} tokens."
            )
            self.counts["texts_cut"], self.reported_as = cut, None
        return ranking.embed(encoder, sequences, progress)


class RetrievalScorer(EmbeddingScorer):
    """Its `loss` is the cross-entropy of a query's relevant documents among all, with `scale` on the cosines."""

    metric_names = ranking.RANKING

    def __init__(self, data: Retrieval, tokenizer: Tokenizer, max_seq_len: int, scale: float) -> None:
        super().__init__(data.with_roles, tokenizer, max_seq_len)
        self._data = data
        self._scale = scale
        self.counts = {"samples": len(data.queries), "documents": len(data.documents)}

    def compare(self, predictions: NDArray[Any], seen: NDArray[np.bool_]) -> Means:
        data, rankings, losses = self._data, [], []
        for chosen, cosines in ranking.in_blocks(ranking.cosines_of(predictions, len(data.queries)), data):
            logs = (self._scale * cosines).log_softmax(1)
            relevant = zip(logs, map(at_hand, data.gains[chosen]), strict=True)
            losses += [-float(row[own].logsumexp(0)) if own else 0.0 for row, own in relevant]
            rankings += ranking.first_results(cosines, ranking.DEPTH)
        return ranking.judged(rankings, data, losses)

    def baselines(self) -> dict[str, Comparison]:
        return {"bm25": ranking.judged(ranking.rankings_by(ranking.BM25_NAME, self._data), self._data)}


class SimilarityScorer(EmbeddingScorer):
    """Its `loss` is the squared error of the cosines, against people's scores scaled to lie from 0 to 1."""

    metric_names = ("spearman", "pearson")

    def __init__(self, data: ScoredPairs, tokenizer: Tokenizer, max_seq_len: int) -> None:
        super().__init__(data.with_roles, tokenizer, max_seq_len)
        scores = np.array(data.scores)
        self._targets = (scores - scores.min()) / (np.ptp(scores) or 1)
        self.counts = {"samples": len(scores)}

    def compare(self, predictions: NDArray[Any], seen: NDArray[np.bool_]) -> Numbers:
        vectors = F.normalize(torch.from_numpy(predictions))
        cosines = (vectors[0::2] * vectors[1::2]).sum(1).numpy()
        return Numbers(["similarity"], cosines, self._targets, np.arange(len(cosines)))

    def baselines(self) -> dict[str, Comparison]:
        cosines = tf_idf_cosines(*([text for text, _ in self._texts[side::2]] for side in (0, 1)))
        return {"tfidf": Numbers(["similarity"], cosines, self._targets, np.arange(len(cosines)))}

    def training_scores(self, predictions: NDArray[Any], seen: NDArray[np.bool_]) -> dict[str, float]:
        scores = super().training_scores(predictions, seen)
        return {**scores, "loss": scores["mse"]}
