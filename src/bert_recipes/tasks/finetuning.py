"""What all fine-tuning tasks share: they start from their own checkpoint, from `load_path`, or from random weights."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from transformers import PretrainedConfig

from bert_recipes.checkpoints.metadata import ModelMetadata, read_metadata, write_metadata
from bert_recipes.checkpoints.reader import Checkpoint
from bert_recipes.checkpoints.sources import assumed_tokenizer, is_finetuned
from bert_recipes.checkpoints.weights import load_weights
from bert_recipes.config.schema import FinetuningRecipe
from bert_recipes.config.settings import is_harmless
from bert_recipes.console import notice, say
from bert_recipes.data.examples import Examples
from bert_recipes.data.options import Loader
from bert_recipes.encoders.interface import HEADS, Encoder
from bert_recipes.encoders.loading import head_of
from bert_recipes.errors import UserError
from bert_recipes.evaluation.baselines.labels import MOST_CHARACTERS
from bert_recipes.evaluation.baselines.linear import Cells
from bert_recipes.evaluation.baselines.results import baseline_results
from bert_recipes.evaluation.estimates import Estimate
from bert_recipes.evaluation.results import plain_scores, unreliable
from bert_recipes.evaluation.sampling import spread_numbers
from bert_recipes.evaluation.scorer import Comparison, Scorer, TaskScorer, unknown_tokens_doubt
from bert_recipes.labelled.columns import DefaultColumns
from bert_recipes.labelled.load import load_sheets, read_sheet
from bert_recipes.labelled.options import LabelledOptions
from bert_recipes.labelled.overlap import (
    TRAINED_ON,
    KeyedFile,
    SeenRows,
    Selection,
    digest_of,
    keys_of_texts,
    keys_of_words,
    only_training_rows,
    separate,
)
from bert_recipes.labelled.row_labels import items_of
from bert_recipes.labelled.rows import Row, Sheet
from bert_recipes.options import DEFAULT_TOKENIZER
from bert_recipes.readers.records import storable
from bert_recipes.tokenization.tokenizer import Tokenizer
from bert_recipes.training.model_config import stated_tokenizer
from bert_recipes.training.plan import Feed, Plan, ScheduledProbe, Scores, Task, check_best_metric
from bert_recipes.training.start import NEW_RUN, Start, changed_keys

if TYPE_CHECKING:
    from torchmetrics import Metric

_TEXTS_CHECKED = 2000  # For unknown tokens,
_CHARACTERS_CHECKED = 2000  # and of each only the start.
_BASELINE_CHARACTERS_A_SECOND = 2000  # Of a time budget. The linear baseline then takes a few percent of it.


class ScoredFile(NamedTuple):
    """What is known of a file that was read to be scored."""

    selection: Selection
    texts: Cells  # Those of the rows that are scored.

    def doubt(self, tokenizer: Tokenizer) -> str | None:
        cells = (cell for number in spread_numbers(len(self.texts), _TEXTS_CHECKED) for cell in self.texts[number])
        texts = [" ".join(map(str, items_of(cell)))[:_CHARACTERS_CHECKED] for cell in cells]
        return self.selection.doubt or unknown_tokens_doubt(tokenizer.encode([*map(storable, texts)]), tokenizer)


class Finetuning(Task):
    """The base of every fine-tuning task. A subclass names its `head`, and defines `data` and `objective`.

    A task that reads labelled files takes these steps in `data`: `load_sheets`, `describe_model`, and then `feeds`
    with a `TaskScorer` for each evaluation sheet. Its `read_scorer` builds the same scorer for any other file.
    """

    keys: ClassVar[type[FinetuningRecipe]] = FinetuningRecipe

    columns: ClassVar[DefaultColumns | None] = None  # With None, a file has the columns of classification.
    labels_each_word: ClassVar[bool] = False
    default_metric: ClassVar[str | None] = "loss"  # With None, the first of `metrics` picks the best checkpoint.

    recipe: FinetuningRecipe
    metrics: "Mapping[str, Metric]" = MappingProxyType({})  # `feeds` sets them.
    seen = SeenRows()  # No file is scored on these rows.
    selections: Sequence[Selection] = ()  # Those of the training file, and then of each validation file.
    sheets: Sequence[Sheet] = ()  # The rows that `load_sheets` has given.
    validation_scorers: Sequence[TaskScorer] = ()
    _settled_metric: str | None = None

    def tokenizer(self, start: Start) -> Tokenizer:
        source = start.checkpoint
        tokenizer = stated_tokenizer(self.recipe, start)
        if tokenizer := tokenizer or (assumed_tokenizer(source) if source else Tokenizer(DEFAULT_TOKENIZER)):
            return tokenizer
        raise UserError(f"{self.recipe.load_path} has no tokenizer. Name its own with tokenizer_name=NAME_OR_FOLDER.")

    # Reading labelled data.

    @property
    def data_options(self) -> LabelledOptions:
        return LabelledOptions.from_recipe(self.recipe)

    def check_data_options(self, options: LabelledOptions) -> None:
        """Refuses options that have no meaning for this task, be they a recipe's keys or the flags of `evaluate`."""

    def check_recipe(self) -> None:
        self.check_data_options(self.data_options)

    def row_keys(self, row: Row) -> Collection[int]:
        """Returns the hashes by which a copy of this row is known."""
        return keys_of_words(row) if self.labels_each_word else keys_of_texts(row)

    def rows_learnt_before(self) -> frozenset[int]:
        """Returns the keys of the rows that a new run's model knows already."""
        source = self.start.checkpoint if self.start and not self.recipe.random_init else None
        return SeenRows.from_plain(source.record.seen_rows).trained if source and source.record else frozenset()

    def separate(self, train: KeyedFile, held_out: Sequence[KeyedFile]) -> Sequence[Selection]:
        """Returns the rows to use of each file, so that no row is both trained and validated on."""
        record = self.start.own_record if self.start else None
        earlier = SeenRows.from_plain(record.seen_rows) if record else SeenRows(self.rows_learnt_before())
        self.selections, self.seen = separate(train, held_out, earlier)
        return self.selections

    @property
    def holds_out_blocks(self) -> bool:
        return False

    def load_sheets(self) -> list[Sheet]:
        """Reads the training sheet, and then those for evaluation, which share no row with it."""
        sheets = load_sheets(self.data_options, self.labels_each_word, self.columns, self.holds_out_blocks)
        train, *held_out = (KeyedFile.of(sheet, self.row_keys) for sheet in sheets)
        self.sheets = [*map(Selection.applied_to, self.separate(train, held_out), sheets)]
        return [*self.sheets]

    @functools.cached_property
    def scored_files(self) -> dict[str, ScoredFile]:
        return {}

    def select(self, file: KeyedFile) -> Selection:
        """Returns the rows of a file to score, and says which are left out."""
        selection = self.seen.select(file)
        if selection.warning:
            notice(selection.warning)
        return selection

    def sheet_to_score(self, file: str, options: LabelledOptions) -> Sheet:
        sheet = read_sheet(options, file, self.labels_each_word, self.columns)
        say(f"scoring on: {sheet}")
        selection = self.select(KeyedFile.of(sheet, self.row_keys))
        sheet = selection.applied_to(sheet)
        self.scored_files[file] = ScoredFile(selection, [row.texts for row in sheet.rows])
        return sheet

    def describe_model(self, config: PretrainedConfig, metadata: ModelMetadata) -> None:
        """Writes into the config which head the model has, and what its predictor must know."""
        config.architectures = [HEADS[self.head].suffix or "Model"]
        write_metadata(config, metadata)

    def feeds(
        self,
        start: Start,
        train: Examples,
        evaluation: Examples,
        scorers: Sequence[TaskScorer],
        first: int,
        shape: tuple[int, ...],
    ) -> tuple[Feed, Feed]:
        """Returns the result of `data`, and sets `metrics`. It refuses to resume a run on other data.

        Args:
            scorers: One for each evaluation sheet.
            first: The index that `Objective.evaluate` gives the first sheet's first prediction.
            shape: That of one prediction.
        """
        from bert_recipes.evaluation.gathered import gathered_metrics

        train.fingerprint += evaluation.fingerprint  # The best checkpoint is the best on that data.
        if start.checkpoint and start.own_record and start.own_record.data_fingerprint != train.fingerprint:
            changed = [key for key in changed_keys(self.recipe, start.checkpoint) if not is_harmless(key)]
            named = f" (changed: {', '.join(changed)})" if changed else ""
            raise UserError(
                f"{self.recipe.save_folder} holds a run on other data or labels{named}. Restore them. {NEW_RUN}"
            )
        self.validation_scorers = scorers
        self.metrics = gathered_metrics(scorers, first, shape)
        # Here, the run's folder does not exist yet.
        check_best_metric(self.best_metric, [*dict.fromkeys(["loss", *self.metrics])])
        loader = Loader(drop_last=False, num_workers=0)
        return Feed(train, loader), Feed(evaluation, loader)

    # Scoring.

    @property
    def best_metric(self) -> str | None:
        return self.recipe.best_metric or self.default_metric or self._settled_metric or next(iter(self.metrics))

    def settle_default_metric(self, start: Start, config: PretrainedConfig, first: str, unrecorded: str) -> None:
        """Records the default `best_metric` in the config. A resumed run keeps the one that it began with.

        Args:
            first: The task's first metric, which a new run takes.
            unrecorded: The one that releases took before they recorded it.
        """
        record = start.own_record
        metric = read_metadata(record.model_config).get("best_metric", unrecorded) if record else first
        write_metadata(config, {**read_metadata(config), "best_metric": metric})
        self._settled_metric = metric

    def read_scorer(
        self, file: str, options: LabelledOptions, length: int, tokenizer: Tokenizer, config: PretrainedConfig
    ) -> Scorer:
        """Reads a labelled file for the model with this config. It needs no recipe, so `evaluate --file` calls it."""
        raise UserError(f"{type(self).__name__} cannot score {file}, since it has no file_scorer. Leave the file out.")

    def file_scorer(self, file: str, tokenizer: Tokenizer, config: PretrainedConfig) -> Scorer:
        """Reads the recipe's `test_file` or `probes.file`, as it reads the training data."""
        return self.read_scorer(file, self.data_options, self.recipe.max_seq_len, tokenizer, config)

    def add_caveats(self, scorer: Scorer, file: str, tokenizer: Tokenizer) -> None:
        """Tells a file's scorer how many rows were left out, and whether its scores mean little."""
        if scored := self.scored_files.get(file):  # A task of the user's may read its files in its own way.
            scorer.counts = {**scorer.counts, "rows_left_out": scored.selection.left_out}
            scorer.doubt = scored.doubt(tokenizer)

    def test(self, plan: Plan) -> Callable[[Encoder], Scores] | None:
        if not (file := self.recipe.test_file):
            return None
        scorer = self.file_scorer(file, plan.tokenizer, plan.config)
        self.add_caveats(scorer, file, plan.tokenizer)
        if scorer.doubt == TRAINED_ON and not self.seen.keeps_copies:
            raise only_training_rows(file)

        def score(encoder: Encoder) -> Scores:
            measurement = scorer.score(encoder)
            scores = {"file": file, **plain_scores(measurement.scores), **scorer.counts, **measurement.details}
            if self.recipe.baselines and isinstance(scorer, TaskScorer) and (scored := self.scored_files.get(file)):
                scores |= self.against_baselines(scorer, scored.texts, plan, measurement.scores)
            return {**scores, "unreliable": unreliable(measurement.scores, scorer.doubt)}

        return score

    def probes(self, plan: Plan) -> list[ScheduledProbe]:
        from bert_recipes.tasks.probes import finetuning_probes

        return finetuning_probes(plan, lambda file: self.file_scorer(file, plan.tokenizer, plan.config))

    # Baselines.

    def baseline_comparisons(self, scorer: TaskScorer, texts: Cells, most_characters: int) -> dict[str, Comparison]:
        """Scores the task's baselines on a scorer's rows. One that learns reads `most_characters` of training text."""
        return {}

    def _deciding_metric(self, scorer: TaskScorer, plan: Plan | None) -> str:
        return str(self.best_metric) if plan and self.best_metric in scorer.metric_names else scorer.metric_names[0]

    def against_baselines(
        self, scorer: TaskScorer, texts: Cells, plan: Plan | None, scores: Mapping[str, Estimate]
    ) -> dict[str, Any]:
        """Returns the baselines' scores, and the lead of a model with these scores. `evaluate` has no plan."""
        budget = plan.time_budget if plan else None
        most = min(MOST_CHARACTERS, int(budget.value * _BASELINE_CHARACTERS_A_SECOND)) if budget else MOST_CHARACTERS
        metric = self._deciding_metric(scorer, plan)
        comparisons = self.baseline_comparisons(scorer, texts, most)
        return baseline_results(comparisons, scorer.metric_names, metric, scores.get(metric))

    def baselines(self, plan: Plan, best: Callable[[], Encoder] | None) -> dict[str, Any]:
        """The verdict is on the first validation file. The scores on the second end in `_2`, as the model's do."""
        results: dict[str, Any] = {}
        for number, scorer in enumerate(self.validation_scorers if self.recipe.baselines else (), 1):
            texts = [row.texts for sheet in self.sheets[number : number + 1] for row in sheet.rows]
            scores = {}
            if best and number == 1:
                comparison = scorer.compare(scorer.predict(best(), None), np.ones(scorer.prediction_count, bool))
                scores = comparison.estimates([self._deciding_metric(scorer, plan)])
            found = self.against_baselines(scorer, texts, plan, scores)
            if number == 1:
                results = found
                continue
            for name, own in found.get("baselines", {}).items():
                results.setdefault("baselines", {}).setdefault(name, {}).update({f"{k}_{number}": own[k] for k in own})
        return results

    # What the run stores.

    @property
    def _validation_doubt(self) -> str | None:
        return next((selection.doubt for selection in self.selections if selection.doubt), None)

    def seen_rows(self) -> dict[str, Any]:
        stored = {**self.seen.to_plain(), "doubt": self._validation_doubt}
        if self.sheets:  # With these, `evaluate` finds the training rows for its baselines.
            file = self.data_options.train_file
            stored |= {"digest": digest_of(self.sheets[0]), "file": file and str(Path(file).expanduser().absolute())}
        return stored

    def results(self) -> dict[str, Any]:
        return {
            "rows_left_out": sum(selection.left_out for selection in self.selections[1:]),
            "unreliable": unreliable(["loss", *self.metrics], self._validation_doubt),
        }

    def warnings(self, best: Scores) -> Sequence[str]:
        selections = [*self.selections, *(file.selection for file in self.scored_files.values())]
        warnings = [selection.warning for selection in selections if selection.warning]
        if self._has_unknown_past:
            warnings.append("The source is a fine-tuned export, so the rows that it was trained on are not left out.")
        return [*dict.fromkeys(warnings)]

    @property
    def _has_unknown_past(self) -> bool:
        source = self.start.checkpoint if self.start and not self.recipe.random_init else None
        return source is not None and source.record is None and is_finetuned(source)

    # Loading the source's weights.

    def source_labels(self, source: Checkpoint | None) -> list[str]:
        """Returns the names of the source's outputs, if it has this task's kind of head."""
        if source is None or head_of(source).name != self.head:
            return []
        names = (source.model_config or {}).get("id2label", {})
        return [names[number] for number in sorted(names, key=int)]

    def keeps_head(self, source: Checkpoint, config: PretrainedConfig) -> bool:
        """A classifier for other labels would mean other things, even if it had the right shape."""
        return self.source_labels(source) == [*config.id2label.values()]

    def start_new_weights(self, encoder: Encoder, names: list[str]) -> None:
        """May give better starting values to the weights that did not come from the source."""

    def load_weights(self, plan: Plan, encoder: Encoder) -> None:
        source, model = plan.start.checkpoint, encoder.model
        if source and plan.start.restarted:
            load_weights(model, source, plan.tokenizer.size)
            return
        if source is None or self.recipe.random_init:
            say("new weights: all")
            self.start_new_weights(encoder, [name for name, _ in model.named_parameters()])
            return
        if not self.keeps_head(source, plan.config):
            for key in [key for key in source.weights if key.startswith("classifier.")]:
                del source.weights[key]
        new = load_weights(model, source, plan.tokenizer.size, new_head=True)
        say(f"new weights: {', '.join(new) or 'none'}")
        self.start_new_weights(encoder, new)
