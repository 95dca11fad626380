"""`task: reranking`: a cross-encoder, which reads a query and a document together and gives them one score."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PretrainedConfig

from bert_recipes.checkpoints.reader import Checkpoint
from bert_recipes.console import notice, say
from bert_recipes.data.batch import Batch
from bert_recipes.data.examples import Examples
from bert_recipes.data.inputs import Encoded, encode_pairs
from bert_recipes.encoders.interface import Encoder
from bert_recipes.errors import UserError
from bert_recipes.evaluation.scorer import Comparison, Means
from bert_recipes.inference.running import Progress, scoring, token_count
from bert_recipes.labelled.labels import Labels
from bert_recipes.labelled.options import LabelledOptions
from bert_recipes.labelled.rows import Sheet
from bert_recipes.options import Count
from bert_recipes.runlog import COLLAPSED
from bert_recipes.tasks.classification.heads import carry_head
from bert_recipes.tasks.classification.predictor import Classifier
from bert_recipes.tasks.collapse import collapse_warning
from bert_recipes.tasks.embedding.loss import GradientCaching
from bert_recipes.tasks.search.data import Example, Retrieval, as_retrieval, examples_of, graded, is_graded
from bert_recipes.tasks.search.ranking import BM25_NAME, RANKING, judged, rankings_by
from bert_recipes.tasks.search.task import Evaluation, Groups, SearchScorer, SearchTask
from bert_recipes.tokenization.tokenizer import Tokenizer, show_first
from bert_recipes.training.objective import Objective
from bert_recipes.training.plan import Feed, Plan, Scores
from bert_recipes.training.start import Start

if TYPE_CHECKING:
    from torchmetrics import Metric

DEPTH = 30
_OUTPUT = "score"
_LEAST_SPREAD = 1e-4


class ListwiseLoss(GradientCaching):
    """The cross-entropy of each positive among its own negatives. `example_of` has each pair's, whose first is that."""

    def __init__(self, encoder: Encoder, example_of: NDArray[np.int64], metrics: "Mapping[str, Metric]") -> None:
        super().__init__(encoder)
        self._example_of = example_of
        self._metrics = metrics

    def vectors(self, batch: Batch) -> Tensor:
        return self.encoder.logits(batch)

    def loss_terms(self, vectors: Tensor, labels: NDArray[np.int64]) -> Iterator[Tensor]:
        order = np.argsort(labels, kind="stable")
        _, starts, sizes = np.unique(self._example_of[labels[order]], return_index=True, return_counts=True)
        columns = np.arange(sizes.max(initial=1))
        places = order[np.minimum(starts[:, None] + columns, len(order) - 1)]
        scores = vectors[:, 0][self.encoder.to_device(places)]
        scores = scores.masked_fill(self.encoder.to_device(columns >= sizes[:, None]), -torch.inf)
        yield (scores.logsumexp(1) - scores[:, 0]).sum() / max(len(sizes), 1)

    def evaluate(self, batch: Batch) -> dict[str, Tensor]:
        return {"predictions": self.vectors(batch)[:, 0].float(), "targets": torch.from_numpy(batch.targets)}

    def metrics(self) -> "dict[str, Metric]":
        return {**self._metrics}


class RerankingScorer(SearchScorer):
    """A prediction is the score of one of a query's first results. Its `loss` is of the relevant ones among those."""

    metric_names = RANKING
    training_only: Sequence[str] = ("loss",)

    def __init__(
        self, data: Retrieval, first_stage: str, results: list[list[int]], tokenizer: Tokenizer, length: int
    ) -> None:
        self._data, self._first_stage, self._results = data, first_stage, results
        pairs = [(query, data.documents[n]) for query, own in zip(data.queries, results, strict=True) for n in own]
        self.sequences = encode_pairs(tokenizer, pairs, length)
        self.prediction_count = len(pairs)
        self.counts = {"samples": len(data.queries), "documents": len(data.documents)}

    def predict(self, encoder: Encoder, progress: Progress | None) -> NDArray[Any]:
        with scoring(encoder, token_count(self.sequences), progress) as runner:
            return np.concatenate([*runner.outputs(self.sequences, encoder.logits)])[:, 0]

    def compare(self, predictions: NDArray[Any], seen: NDArray[np.bool_]) -> Means:
        rankings, losses = [], []
        by_query = np.split(predictions, np.cumsum([*map(len, self._results)])[:-1])
        for results, scores, relevant in zip(self._results, by_query, self._data.gains, strict=True):
            # Ties go against the first stage's order, so that a model that gives one score does not get its merit.
            rankings.append([results[place] for place in np.argsort(scores, kind="stable")[::-1]])
            right = scores[np.isin(results, [*relevant])]
            losses.append(float(np.logaddexp.reduce(scores) - np.logaddexp.reduce(right)) if len(right) else 0.0)
        return judged(rankings, self._data, losses)

    def training_scores(self, predictions: NDArray[Any], seen: NDArray[np.bool_]) -> dict[str, float]:
        is_collapsed = len(predictions) > 2 and not predictions.std() > _LEAST_SPREAD
        return {**super().training_scores(predictions, seen), COLLAPSED: int(is_collapsed)}

    def baselines(self) -> dict[str, Comparison]:
        if self._first_stage == BM25_NAME and len(self._results[0]) >= 10:
            return {"bm25": judged(self._results, self._data)}
        own = {} if self._first_stage == BM25_NAME else {"first_stage": judged(self._results, self._data)}
        return {"bm25": judged(rankings_by(BM25_NAME, self._data), self._data), **own}


@dataclass(eq=False)
class Reranking(SearchTask):
    first_stage: str = BM25_NAME  # Or an embedder. Its first `depth` results for each query are reranked.
    depth: Count = DEPTH

    head = "classify"
    predictor = Classifier
    usual_negatives = 3

    def examples_in(self, sheet: Sheet) -> list[Example]:
        return graded(sheet)[0] if is_graded(sheet) else examples_of(sheet)

    def evaluation_in(self, sheet: Sheet) -> Retrieval:
        return graded(sheet)[1] if is_graded(sheet) else as_retrieval(sheet.name, examples_of(sheet))

    def _scorer(self, data: Evaluation, tokenizer: Tokenizer, length: int) -> RerankingScorer:
        assert isinstance(data, Retrieval)
        name = self.first_stage
        settings = data.texts, name == BM25_NAME, self.depth
        results = self.rankings.get(lambda: rankings_by(name, data, self.depth, self.ranking_device(name)), *settings)
        say(f"reranking: the first {self.depth} results of {name}, which are {sum(map(len, results)):,} pairs")
        return RerankingScorer(data, name, results, tokenizer, length)

    def read_scorer(
        self, file: str, options: LabelledOptions, length: int, tokenizer: Tokenizer, config: PretrainedConfig
    ) -> RerankingScorer:
        scorer = self._scorer(self.data_to_score(file, options), tokenizer, length)
        if cut := sum(sequence.is_cut for sequence in scorer.sequences):
            notice(f"{cut:,} of the {len(scorer.sequences):,} pairs of {file} are cut to {length} tokens.")
            scorer.counts["texts_cut"] = cut
        return scorer

    def _training_pairs(self, examples: Sequence[Example], tokenizer: Tokenizer) -> tuple[list[Encoded], list[int]]:
        """Returns them end to end, and how many each example has."""
        if not (ranked := [example for example in examples if example.negatives]):
            raise UserError("No query has a negative. Give some, or mine them with task.negatives=3 task.margin=null.")
        if len(ranked) < len(examples):
            notice(
                f"{len(examples) - len(ranked):,} of the {len(examples):,} pairs have no negative, and are left out."
            )
        pairs = [(example.query, text) for example in ranked for text in (example.positive, *example.negatives)]
        sequences = encode_pairs(tokenizer, pairs, self.recipe.max_seq_len)
        if cut := sum(sequence.is_cut for sequence in sequences):
            notice(f"{cut:,} of the {len(pairs):,} pairs are cut to max_seq_len={self.recipe.max_seq_len} tokens.")
        show_first(tokenizer, sequences[0].ids)
        return sequences, [1 + len(example.negatives) for example in ranked]

    def data(self, start: Start, tokenizer: Tokenizer, config: PretrainedConfig) -> tuple[Feed, Feed | None]:
        examples, evaluations = self.read_data()
        config.id2label, config.label2id, config.problem_type = {0: _OUTPUT}, {_OUTPUT: 0}, "regression"
        self.describe_model(config, {"pairs": True, "reranks": True})
        sequences, sizes = self._training_pairs(examples, tokenizer)
        scorers = [self._scorer(data, tokenizer, self.recipe.max_seq_len) for data in evaluations]
        scorers[0].training_only = ("loss", COLLAPSED)
        held_out = [*itertools.chain(*(scorer.sequences for scorer in scorers))]
        self._example_of = np.repeat(np.arange(len(sizes) + 1), [*sizes, len(held_out)])
        gains = [data.gains for data in evaluations if isinstance(data, Retrieval)]
        evaluation = Examples(held_out, self._example_of, len(sequences), meaning=(gains,))
        return self.feeds(start, Groups(sequences, sizes, self.recipe.seed), evaluation, scorers, len(sequences), ())

    def keeps_head(self, source: Checkpoint, config: PretrainedConfig) -> bool:
        """`load_weights` has left of it only what fits."""
        return True

    def load_weights(self, plan: Plan, encoder: Encoder) -> None:
        if (source := plan.start.checkpoint) and not (plan.start.restarted or self.recipe.random_init):
            one_score = Labels("regression", [_OUTPUT], np.zeros((0, 1)))
            carry_head(source.weights, self.source_labels(source), encoder.model, one_score)
        super().load_weights(plan, encoder)

    def warnings(self, best: Scores) -> Sequence[str]:
        return [*([collapse_warning("gives one score")] if best.get(COLLAPSED) else ()), *super().warnings(best)]

    def objective(self, plan: Plan, encoder: Encoder) -> Objective:
        self.rankings.write(plan)
        return ListwiseLoss(encoder, self._example_of, self.metrics)
