"""The embedding task: the steps from sheets to examples."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from transformers import PretrainedConfig

from bert_recipes.config.overrides import insists_on_length
from bert_recipes.config.schema import LabelledRecipe
from bert_recipes.console import notice, say
from bert_recipes.data.batch import Batch, Request
from bert_recipes.data.examples import Examples
from bert_recipes.data.inputs import Encoded, encode_texts
from bert_recipes.data.order import Mix, StreamOrder
from bert_recipes.encoders import sentence
from bert_recipes.encoders.interface import Encoder
from bert_recipes.encoders.sentence import SentenceHead, sentence_head_of
from bert_recipes.errors import UserError
from bert_recipes.evaluation.baselines.linear import Cells
from bert_recipes.evaluation.scorer import Comparison, TaskScorer
from bert_recipes.labelled.load import read_sheet
from bert_recipes.labelled.options import LabelledOptions
from bert_recipes.labelled.overlap import KeyedFile, Selection
from bert_recipes.labelled.rows import Row, Sheet
from bert_recipes.options import Positive, as_list
from bert_recipes.runlog import COLLAPSED
from bert_recipes.tasks.collapse import collapse_warning
from bert_recipes.tasks.embedding.data import (
    PAIRS,
    Example,
    Retrieval,
    ScoredPairs,
    evaluation_of,
    examples_of,
    is_beir,
    keys_of_pairs,
    read_beir,
)
from bert_recipes.tasks.embedding.loss import InBatchNegatives
from bert_recipes.tasks.embedding.metrics import EmbeddingScorer, RetrievalScorer, SimilarityScorer
from bert_recipes.tasks.embedding.predictor import Embedder
from bert_recipes.tasks.finetuning import Finetuning, ScoredFile
from bert_recipes.tokenization.tokenizer import Tokenizer, show_first
from bert_recipes.training.objective import Objective
from bert_recipes.training.plan import Feed, Plan, Scores
from bert_recipes.training.start import Start


class _Groups(Examples):
    """A sample is several sequences that follow each other, such as a query and its documents.

    Each sequence has one target, whose label is the sequence's number.
    """

    def __init__(self, sequences: Sequence[Encoded], sizes: Sequence[int], shuffle_seed: int) -> None:
        super().__init__(sequences, np.array(sizes), shuffle_seed=shuffle_seed)
        self._starts = [*itertools.accumulate(sizes, initial=0)]
        self._largest = max(sizes)
        self.mix = Mix([StreamOrder([0], [len(sizes)], shuffle_seed)], [len(sizes)])

    def _packed(self, batch: Batch, samples: int) -> Batch:
        return replace(batch, packing=(samples, self._largest * self.max_seq_len))

    def batch(self, request: Request) -> Batch:
        numbers = [n for sample in request.sample_ids for n in range(self._starts[sample], self._starts[sample + 1])]
        return self._packed(super().batch(replace(request, sample_ids=numbers)), len(request.sample_ids))

    __getitem__ = batch

    def worst_case(self, rows: int) -> Batch:
        return self._packed(super().batch(Request([self._longest()] * rows * self._largest, 0, 0)), rows)


def _selected(data: Retrieval | Sheet, selection: Selection) -> Retrieval | ScoredPairs:
    return data.with_queries(selection) if isinstance(data, Retrieval) else evaluation_of(selection.applied_to(data))


@dataclass(eq=False)
class Embedding(Finetuning):
    pooling: Literal["mean", "cls", "max"] | None = None  # Unset, it is that of the source's folder, or else `mean`.
    scale: Positive = 20.0  # The factor on the cosines, which is 1 over the temperature.

    keys = LabelledRecipe
    head = "embed"
    predictor = Embedder
    columns = PAIRS
    default_metric = None

    def _new_head(self, start: Start) -> SentenceHead:
        """Returns the pooling and the dense layers. Those are random here, and are filled from the checkpoint later."""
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

    def check_data_options(self, options: LabelledOptions) -> None:
        options.refuse_classes("embedding")

    def row_keys(self, row: Row) -> Collection[int]:
        return keys_of_pairs(row)

    def _read_evaluation(self, file: str, options: LabelledOptions) -> Retrieval | Sheet:
        if is_beir(file):
            data = read_beir(file, options.read_options)
            say(f"eval: {file}, {len(data.queries):,} queries and {len(data.documents):,} documents")
            return data
        sheet = read_sheet(options, file, defaults=PAIRS)
        say(f"eval: {sheet}")
        return sheet

    def _keyed(self, data: Retrieval | Sheet) -> KeyedFile:
        return data.keyed() if isinstance(data, Retrieval) else KeyedFile.of(data, self.row_keys)

    def _scorer(self, data: Retrieval | ScoredPairs, tokenizer: Tokenizer, length: int) -> EmbeddingScorer:
        if isinstance(data, Retrieval):
            return RetrievalScorer(data, tokenizer, length, self.scale)
        return SimilarityScorer(data, tokenizer, length)

    def read_scorer(
        self, file: str, options: LabelledOptions, length: int, tokenizer: Tokenizer, config: PretrainedConfig
    ) -> EmbeddingScorer:
        whole = self._read_evaluation(file, options)
        selection = self.select(self._keyed(whole))
        data = _selected(whole, selection)
        self.scored_files[file] = ScoredFile(selection, [[text] for text in data.texts])
        return self._scorer(data, tokenizer, length)

    def _read(self) -> tuple[list[Example], list[Retrieval | ScoredPairs]]:
        options = self.data_options
        if self.recipe.eval_subset_num_batches > 0:
            raise UserError("eval_subset_num_batches would leave documents out of the ranking. Use a smaller file.")
        if not options.eval_file:
            train, *held_out = self.load_sheets()
            return examples_of(train), [*map(evaluation_of, held_out)]
        train = read_sheet(options, str(options.train_file), defaults=PAIRS)
        say(f"train: {train.name}, {len(train.rows):,} rows ({train.form}; {train.columns})")
        files = [self._read_evaluation(file, options) for file in as_list(options.eval_file)]
        for_training, *selections = self.separate(self._keyed(train), [*map(self._keyed, files)])
        return examples_of(for_training.applied_to(train)), [*map(_selected, files, selections)]

    def data(self, start: Start, tokenizer: Tokenizer, config: PretrainedConfig) -> tuple[Feed, Feed | None]:
        recipe = self.recipe
        examples, evaluations = self._read()
        if recipe.global_train_batch_size == 1 and not any(example.negatives for example in examples):
            raise UserError("With global_train_batch_size=1, a pair has no negatives. Raise it.")
        self._head = self._new_head(start)
        source_length = sentence.stated_length(start.checkpoint) if start.checkpoint else None
        if source_length not in (None, recipe.max_seq_len) and not insists_on_length(recipe):
            notice(
                f"The source takes {source_length} tokens, and this model will take max_seq_len={recipe.max_seq_len}."
            )
        self.describe_model(config, {"sentence": self._head.stored()})
        groups = [[example.query, example.positive, *example.negatives] for example in examples]
        texts = [*itertools.chain(*groups, *(data.texts for data in evaluations))]
        distinct = {text: number for number, text in enumerate(dict.fromkeys(texts))}
        encoded = [*encode_texts(tokenizer, [[self._head.prepared(text)] for text in distinct], recipe.max_seq_len)]
        if cut := sum(sequence.is_cut for sequence in encoded):
            notice(f"{cut:,} of the {len(encoded):,} texts are cut to max_seq_len={recipe.max_seq_len} tokens.")
        sequences = [encoded[distinct[text]] for text in texts]

        # Texts that the model cannot tell apart are copies, also if they differ in case or beyond the cut.
        by_tokens: dict[bytes, int] = {}
        self._copies = np.array([by_tokens.setdefault(text.ids.tobytes(), len(by_tokens)) for text in sequences])
        *starts, count = itertools.accumulate(map(len, groups), initial=0)
        self._is_query = np.isin(np.arange(len(texts)), starts)
        show_first(tokenizer, sequences[0].ids)
        train = _Groups(sequences[:count], [*map(len, groups)], recipe.seed)
        judged = [data.gains if isinstance(data, Retrieval) else data.scores for data in evaluations]
        evaluation = Examples(sequences[count:], self._copies, count, meaning=(judged,))
        scorers = [self._scorer(data, tokenizer, recipe.max_seq_len) for data in evaluations]
        scorers[0].training_only = ("loss", COLLAPSED)
        return self.feeds(start, train, evaluation, scorers, count, (self._head.width(config.hidden_size),))

    def warnings(self, best: Scores) -> Sequence[str]:
        return [*([collapse_warning("gives one vector")] if best.get(COLLAPSED) else ()), *super().warnings(best)]

    def baseline_comparisons(self, scorer: TaskScorer, texts: Cells, most_characters: int) -> dict[str, Comparison]:
        return scorer.baselines() if isinstance(scorer, EmbeddingScorer) else {}

    def objective(self, plan: Plan, encoder: Encoder) -> Objective:
        head = SentenceHead(self._head.settings)  # It is built again here, where the run's seed has been set.
        return InBatchNegatives(encoder, head, self._is_query, self._copies, self.scale, self.metrics)
