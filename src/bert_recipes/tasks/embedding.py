"""`task: embedding`: a vector for each text, such that a query lies nearest to its positive.

Every other document in the global batch is a negative for it, unless that is a copy of one of its positives.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F
from transformers import PretrainedConfig

from bert_recipes.config.finetuning import as_list
from bert_recipes.config.schema import Positive
from bert_recipes.console import notice, say
from bert_recipes.data.batch import Batch
from bert_recipes.data.examples import Examples, Groups
from bert_recipes.data.inputs import encode_texts
from bert_recipes.encoders import sentence
from bert_recipes.encoders.interface import Encoder
from bert_recipes.encoders.sentence import SentenceHead, sentence_head_of
from bert_recipes.errors import UserError
from bert_recipes.evaluation.ranking import EmbeddingFile, score_names, scores_of, vectors_of
from bert_recipes.inference.predictor import Embedder
from bert_recipes.labelled.load import load_sheets, read_sheet
from bert_recipes.labelled.retrieval import (
    PAIRS,
    Example,
    Retrieval,
    ScoredPairs,
    evaluation_of,
    examples_of,
    is_beir,
    read_beir,
)
from bert_recipes.tasks.tables import FromTables
from bert_recipes.tokenization.tokenizer import Tokenizer, show_first
from bert_recipes.training.contrastive import GradientCaching
from bert_recipes.training.objective import Objective
from bert_recipes.training.start import Start
from bert_recipes.training.task import Feed, check_best_metric

if TYPE_CHECKING:
    from torchmetrics import Metric

    from bert_recipes.evaluation.gathered import Score
    from bert_recipes.training.setup import Setup

_QUERIES_AT_ONCE = 1024


class InBatchNegatives(GradientCaching):
    """A batch's labels number the training texts. Each example has its query, then its positive, then its negatives.

    Args:
        is_query: For each text, whether it is a query.
        copies: For each text, a number that its copies share.
    """

    def __init__(
        self,
        encoder: Encoder,
        head: SentenceHead,
        is_query: NDArray[np.bool_],
        copies: NDArray[np.int64],
        scale: float,
        metrics: "dict[str, Metric]",
    ) -> None:
        super().__init__(encoder)
        self.sentence = head
        encoder.find_sentence_head = lambda: head
        self._is_query = is_query
        self._copies = copies
        self._scale = scale
        self._metrics = metrics

    def vectors(self, batch: Batch) -> Tensor:
        return vectors_of(self.encoder, self.sentence, batch)

    def loss_terms(self, vectors: Tensor, labels: NDArray[np.int64]) -> Iterator[Tensor]:
        documents = np.flatnonzero(~self._is_query[labels])
        queries = np.flatnonzero(self._is_query[labels] & np.isin(labels + 1, labels))
        positives = np.searchsorted(labels[documents], labels[queries] + 1)
        asked, texts = self._copies[labels[queries]], self._copies[labels[documents]]
        matches: dict[int, list[int]] = {}  # The same query may come with several positives.
        for query, positive in zip(asked.tolist(), texts[positives].tolist(), strict=True):
            matches.setdefault(query, []).append(positive)
        to_device = self.encoder.to_device
        for first in range(0, len(queries), _QUERIES_AT_ONCE):
            own = slice(first, first + _QUERIES_AT_ONCE)
            is_no_negative = np.stack([np.isin(texts, matches[query]) for query in asked[own].tolist()])
            is_no_negative[np.arange(len(is_no_negative)), positives[own]] = False
            unit = F.normalize(vectors)
            logits = self._scale * unit[to_device(queries[own])] @ unit[to_device(documents)].T
            logits = logits.masked_fill(to_device(is_no_negative), -torch.inf)
            yield F.cross_entropy(logits, to_device(positives[own]), reduction="sum") / len(queries)

    def evaluate(self, batch: Batch) -> dict[str, Tensor]:
        return {"predictions": self.vectors(batch).float(), "targets": torch.from_numpy(batch.targets)}

    def metrics(self) -> "dict[str, Metric]":
        return self._metrics


@dataclass(eq=False)
class Embedding(FromTables):
    pooling: Literal["mean", "cls", "max"] | None = None  # Unset, it is that of the source's folder, or else `mean`.
    scale: Positive = 20.0  # The factor on the cosines, which is 1 over the temperature.

    head = "embed"
    predictor = Embedder
    columns = PAIRS

    def _new_head(self, start: Start) -> SentenceHead:
        """Its dense layers are random here. They are filled from the checkpoint's further weights."""
        source = sentence_head_of(start.checkpoint) if start.checkpoint else None
        settings = replace(source.settings) if source else sentence.Settings(layers=[{}])
        if source and start.checkpoint:
            start.checkpoint.extras |= {f"{sentence.KEY}.{key}": value for key, value in source.state_dict().items()}
        if self.pooling and [self.pooling] != settings.pooling:
            if start.restarted or any(settings.layers):
                pooling = " and ".join(settings.pooling)
                raise UserError(f"The model's later layers were trained on {pooling} pooling. Leave out task.pooling.")
            settings.pooling = [self.pooling]
        settings.prompts = {**settings.prompts, "similarity_fn_name": "cosine"}
        return SentenceHead(settings)

    def _evaluation(self, file: str) -> Retrieval | ScoredPairs:
        if is_beir(file):
            data = read_beir(file, self.data_options.read_options)
            say(f"eval: {file}, {len(data.queries):,} queries and {len(data.documents):,} documents")
            return data
        return evaluation_of(self.sheet_to_score(file))

    def file_scorer(self, file: str, tokenizer: Tokenizer, config: PretrainedConfig) -> EmbeddingFile:
        return EmbeddingFile(self._evaluation(file), tokenizer, self.recipe.max_seq_len)

    def _read(self) -> tuple[list[Example], list[Retrieval | ScoredPairs]]:
        recipe = self.recipe
        if recipe.eval_subset_num_batches > 0:
            raise UserError("eval_subset_num_batches would leave documents out of the ranking. Use a smaller file.")
        if not recipe.eval_file:
            train, *held_out = load_sheets(self.data_options, usual=PAIRS)
            return examples_of(train), [*map(evaluation_of, held_out)]
        train = read_sheet(self.data_options, str(recipe.train_file), usual=PAIRS)
        say(f"train: {train.name}, {len(train.rows):,} rows ({train.form}; {train.columns})")
        return examples_of(train), [*map(self._evaluation, as_list(recipe.eval_file))]

    def data(self, start: Start, tokenizer: Tokenizer, config: PretrainedConfig) -> tuple[Feed, Feed | None]:
        from bert_recipes.evaluation.gathered import gathered_metrics

        recipe = self.recipe
        examples, evaluations = self._read()
        if recipe.global_train_batch_size == 1 and not any(example.negatives for example in examples):
            raise UserError("With global_train_batch_size=1, a pair has no negatives. Raise it.")
        self._head = self._new_head(start)
        own_length = sentence.stated_length(start.checkpoint) if start.checkpoint else None
        if own_length not in (None, recipe.max_seq_len) and "max_seq_len" not in recipe.overridden:
            notice(f"The source takes {own_length} tokens, and this model will take max_seq_len={recipe.max_seq_len}.")
        self.describe_in(config, {"sentence": self._head.stored()})
        groups = [[example.query, example.positive, *example.negatives] for example in examples]
        texts = [*itertools.chain(*groups, *(data.texts for data in evaluations))]
        distinct = {text: number for number, text in enumerate(dict.fromkeys(texts))}
        encoded = [*encode_texts(tokenizer, [[self._head.prepared(text)] for text in distinct], recipe.max_seq_len)]
        if cut := sum(sequence.is_cut for sequence in encoded):
            notice(f"{cut:,} of the {len(encoded):,} texts are cut to max_seq_len={recipe.max_seq_len} tokens.")
        sequences = [encoded[distinct[text]] for text in texts]

        # Texts that the model cannot tell apart are copies, also if they differ in case or beyond the cut.
        by_tokens: dict[bytes, int] = {}
        self._copies = np.array([by_tokens.setdefault(own.ids.tobytes(), len(by_tokens)) for own in sequences])
        *starts, count = itertools.accumulate(map(len, groups), initial=0)
        self._is_query = np.isin(np.arange(len(texts)), starts)
        parts = [(len(data.texts), score_names(data), self._scorer(data)) for data in evaluations]
        self._metrics = gathered_metrics(parts, count, self._head.width(config.hidden_size))
        check_best_metric(self.best_metric, [*self._metrics])
        show_first(tokenizer, sequences[0].ids)
        train = Groups(sequences[:count], [*map(len, groups)], recipe.seed)
        judged = [data.gains if isinstance(data, Retrieval) else data.scores for data in evaluations]
        return self.feeds(start, train, Examples(sequences[count:], self._copies, count, meaning=(judged,)))

    def _scorer(self, data: Retrieval | ScoredPairs) -> "Score":
        return lambda table, seen: scores_of(data, self.scale, table)

    @property
    def best_metric(self) -> str:
        return self.recipe.best_metric or next(iter(self._metrics))

    def objective(self, setup: "Setup", encoder: Encoder) -> Objective:
        head = SentenceHead(self._head.settings)  # It is built again here, where the run's seed has been set.
        return InBatchNegatives(encoder, head, self._is_query, self._copies, self.scale, self._metrics)
