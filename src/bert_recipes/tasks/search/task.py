"""The base of the two tasks: it reads or makes the examples, mines their negatives, and reads the evaluation data."""

import functools
import itertools
import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from bert_recipes.config.schema import LabelledRecipe
from bert_recipes.console import notice, say
from bert_recipes.data.batch import Batch, Request
from bert_recipes.data.examples import Examples
from bert_recipes.data.inputs import Encoded
from bert_recipes.data.order import Mix, StreamOrder
from bert_recipes.errors import UserError
from bert_recipes.evaluation.baselines.linear import Cells
from bert_recipes.evaluation.sampling import spread_numbers
from bert_recipes.evaluation.scorer import Comparison, TaskScorer
from bert_recipes.labelled.columns import MissingColumns
from bert_recipes.labelled.load import read_sheet
from bert_recipes.labelled.options import LabelledOptions
from bert_recipes.labelled.overlap import KeyedFile, Selection
from bert_recipes.labelled.rows import Row, Sheet
from bert_recipes.options import BelowOne, Count, Natural, as_list
from bert_recipes.tasks.finetuning import Finetuning, ScoredFile
from bert_recipes.tasks.search.beir import is_beir, read_beir
from bert_recipes.tasks.search.data import (
    PAIRS,
    Example,
    Retrieval,
    ScoredPairs,
    as_retrieval,
    check_verdicts,
    evaluation_of,
    examples_of,
    graded,
    has_verdicts,
    keys_of_pairs,
    pair_key,
)
from bert_recipes.tasks.search.documents import PAIRS_A_PASSAGE, holds_documents, made_pairs, read_passages, word_run
from bert_recipes.tasks.search.mining import mine
from bert_recipes.tasks.search.ranking import BM25_NAME
from bert_recipes.tasks.search.stored import StoredRankings
from bert_recipes.training.hardware.cards import prediction_device

Evaluation = Retrieval | ScoredPairs

_MARGIN = 0.05
_HELD_OUT, _MOST_HELD_OUT = 0.1, 1000  # Of the passages.


class Groups(Examples):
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

    def second_texts(self, batch: Batch) -> NDArray[np.bool_]:
        """Where a query is a sequence of its own, they are its documents."""
        if (is_second := super().second_texts(batch)).any():
            return is_second
        return np.repeat(~np.isin(batch.targets, self._starts), batch.lengths)

    def worst_case(self, rows: int) -> Batch:
        return self._packed(super().batch(Request([self._longest()] * rows * self._largest, 0, 0)), rows)


class SearchScorer(TaskScorer):
    def baselines(self) -> dict[str, Comparison]:
        """Scores what can be had without this model."""
        return {}


@dataclass(eq=False)
class SearchTask(Finetuning):
    from_documents: bool | None = None  # Unset, it is whether `train_file` plainly has no pairs.
    pairs_a_passage: Count | None = None
    negatives: Natural | None = None  # How many are mined for each query.
    negatives_from: str | None = None  # `bm25` or an embedder.
    margin: BelowOne | None = _MARGIN

    keys = LabelledRecipe
    columns = PAIRS
    default_metric = None
    usual_negatives: ClassVar[int] = 0  # They are mined for an example that has none, if `negatives` is unset.

    def __post_init__(self) -> None:
        self.most_queries: int | None = None  # With a number, a file is scored on a sample.
        self.ranks_verdicts = False  # Whether pairs with yes or no are scored as rankings, and not as similarities.
        self.device: str | None = None  # Where an embedder ranks for this task. By default it is the recipe's.

    # What the two tasks do in different ways.

    def made_pair(self, passage: str, rng: random.Random) -> Example:
        return word_run(passage, rng)

    def examples_in(self, sheet: Sheet) -> list[Example]:
        return examples_of(sheet)

    def evaluation_in(self, sheet: Sheet) -> Evaluation:
        return graded(sheet)[1] if self.ranks_verdicts and has_verdicts(sheet) else evaluation_of(sheet)

    # Evaluation data.

    def check_data_options(self, options: LabelledOptions) -> None:
        options.refuse_classes(type(self).__name__.lower())

    def row_keys(self, row: Row) -> Collection[int]:
        return keys_of_pairs(row)

    def _read_file(self, role: str, file: str, options: LabelledOptions) -> Retrieval | Sheet:
        if is_beir(file):
            data = read_beir(file, options.read_options)
            say(f"{role}: {file}, {len(data.queries):,} queries and {len(data.documents):,} documents")
            return data
        sheet = read_sheet(options, file, defaults=PAIRS)
        say(f"{role}: {sheet}")
        return check_verdicts(sheet, options)

    def _keyed(self, data: Retrieval | Sheet) -> KeyedFile:
        return data.keyed() if isinstance(data, Retrieval) else KeyedFile.of(data, self.row_keys)

    def _selected(self, data: Retrieval | Sheet, selection: Selection) -> Evaluation:
        if isinstance(data, Retrieval):
            return data.with_queries(selection)
        return self.evaluation_in(selection.applied_to(data))

    def data_to_score(self, file: str, options: LabelledOptions) -> Evaluation:
        whole = self._read_file("eval", file, options)
        selection = self.select(self._keyed(whole))
        data = self._selected(whole, selection)
        if self.most_queries and isinstance(data, Retrieval):
            data = data.with_queries(Selection(spread_numbers(len(data.queries), self.most_queries)))
        self.scored_files[file] = ScoredFile(selection, [[text] for text in data.texts])
        return data

    def baseline_comparisons(self, scorer: TaskScorer, texts: Cells, most_characters: int) -> dict[str, Comparison]:
        return scorer.baselines() if isinstance(scorer, SearchScorer) else {}

    # Training data.

    def _from_documents(self, options: LabelledOptions) -> tuple[list[Example], list[Retrieval]]:
        """Also holds out some passages, if there is no evaluation file."""
        options.refuse("where pairs are made from documents", "text_pair_column", "label_column", "dataset")
        passages = read_passages(options, self.recipe.max_seq_len, Path(self.recipe.save_folder or "runs"))
        count = self.pairs_a_passage or PAIRS_A_PASSAGE
        if options.eval_file:
            return made_pairs(passages, count, self.made_pair), []
        share = options.eval_fraction or min(_HELD_OUT, _MOST_HELD_OUT / len(passages))
        held = min(max(round(share * len(passages)), 1), len(passages) - 1)
        notice(f"No evaluation data is named, so {held:,} passages are held out. Their queries are made, and easy.")
        return made_pairs(passages[held:], count, self.made_pair), [
            as_retrieval("the held-out passages", made_pairs(passages[:held], 1, word_run))
        ]

    def _read(self) -> tuple[list[Example], list[Evaluation], list[str]]:
        """The last are further documents, among which negatives may be found."""
        options, name = self.data_options, str(self.data_options.train_file)
        is_judged = is_beir(name) and not Path(name).expanduser().is_dir()
        makes_pairs = not is_judged and holds_documents(options) if self.from_documents is None else self.from_documents
        if self.pairs_a_passage and not makes_pairs:
            raise UserError(f"task.pairs_a_passage has no effect, as {name} has pairs. Leave it out.")
        if not (makes_pairs or is_judged or options.eval_file):
            sheet, *sheets = self.load_sheets()
            return self.examples_in(check_verdicts(sheet, options)), [*map(self.evaluation_in, sheets)], []
        if is_judged and not (makes_pairs or options.eval_file):
            raise UserError("With a BEIR split as train_file, name another split as eval_file.")
        examples, held_out = self._from_documents(options) if makes_pairs else ([], [])
        train = None if makes_pairs else self._read_file("train", name, options)
        if isinstance(train, Retrieval):
            examples = train.examples()
        files = [*held_out, *(self._read_file("eval", file, options) for file in as_list(options.eval_file))]
        keyed = KeyedFile(name, [[pair_key(example.query, example.positive)] for example in examples])
        kept, *selections = self.separate(
            self._keyed(train) if isinstance(train, Sheet) else keyed, [*map(self._keyed, files)]
        )
        examples = self.examples_in(kept.applied_to(train)) if isinstance(train, Sheet) else kept.pick(examples)
        corpus = train.documents if isinstance(train, Retrieval) else []
        return examples, [*map(self._selected, files, selections)], corpus

    @functools.cached_property
    def rankings(self) -> StoredRankings:
        return StoredRankings(self.start)

    def ranking_device(self, name: str) -> str:
        if name == BM25_NAME:
            return "cpu"
        return self.device or prediction_device("cpu" if self.recipe.device == "cpu" else None)

    def _with_mined_negatives(self, examples: list[Example], corpus: list[str]) -> list[Example]:
        is_asked = self.negatives is not None or self.negatives_from
        count = self.negatives if self.negatives is not None else self.usual_negatives or int(bool(is_asked))
        if not count or not (is_asked or any(not example.negatives for example in examples)):
            if self.negatives_from or self.margin != _MARGIN:
                key = "negatives_from" if self.negatives_from else "margin"
                raise UserError(
                    f"task.{key} has no effect, as no negatives are mined. Set task.negatives to 1 or more."
                )
            return examples
        data, miner = as_retrieval("", examples, corpus), self.negatives_from or BM25_NAME
        settings = data.texts, data.gains, miner == BM25_NAME, count, self.margin
        found = self.rankings.get(lambda: mine(data, miner, count, self.margin, self.ranking_device(miner)), *settings)
        among = f"{len(data.documents):,} documents"
        say(f"negatives: {sum(map(len, found)):,} from {miner}, for {len(found):,} queries and among {among}")
        mined = {query: [data.documents[n] for n in own] for query, own in zip(data.queries, found, strict=True)}
        return [
            replace(example, negatives=[*dict.fromkeys([*example.negatives, *mined[example.query]])])
            if is_asked or not example.negatives
            else example
            for example in examples
        ]

    def read_data(self) -> tuple[list[Example], list[Evaluation]]:
        if self.recipe.eval_subset_num_batches > 0:
            raise UserError("eval_subset_num_batches would leave documents out of the ranking. Use a smaller file.")
        try:
            examples, evaluations, corpus = self._read()
        except MissingColumns as error:
            is_training = str(self.data_options.train_file) in str(error)
            raise UserError(f"{error}{' For documents alone, pass task.from_documents=true.' * is_training}") from None
        return self._with_mined_negatives(examples, corpus), evaluations
