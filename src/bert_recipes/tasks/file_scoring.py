"""`evaluate --file`: scores models on a labelled file, without the rows that any of them has learnt from."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from bert_recipes.checkpoints.metadata import read_metadata
from bert_recipes.checkpoints.record import Record
from bert_recipes.checkpoints.sources import is_finetuned, open_model
from bert_recipes.console import collected_messages, notice
from bert_recipes.errors import UserError
from bert_recipes.evaluation.evaluate import RANDOM, ModelUnderTest
from bert_recipes.evaluation.results import Result, unreliable
from bert_recipes.evaluation.scorer import Scorer, TaskScorer
from bert_recipes.inference.task_settings import marks_entities
from bert_recipes.labelled.labels import number_by
from bert_recipes.labelled.load import load_sheets, read_sheet
from bert_recipes.labelled.options import LabelledOptions
from bert_recipes.labelled.overlap import KeyedFile, SeenRows, digest_of
from bert_recipes.labelled.rows import Sheet
from bert_recipes.paths import is_hub_id
from bert_recipes.tasks.catalog import built_in_tasks
from bert_recipes.tasks.classification.metrics import LabelScorer
from bert_recipes.tasks.classification.task import Classification, check_pairs
from bert_recipes.tasks.embedding.task import Embedding
from bert_recipes.tasks.finetuning import Finetuning
from bert_recipes.tasks.label_baselines import LabelBaselines
from bert_recipes.tasks.linear import LinearExport
from bert_recipes.tasks.reranking import Reranking
from bert_recipes.tasks.search.beir import is_beir
from bert_recipes.tasks.search.data import Retrieval
from bert_recipes.tasks.search.ranking import BM25_NAME, RANKING, judged, rankings_by
from bert_recipes.tasks.search.task import SearchTask
from bert_recipes.tasks.tagging import Tagging

# A checkpoint reads a file as its run read the training data, unless a flag says otherwise.
_KEYS_OF_THE_RUN = ("text_column", "text_pair_column", "label_column", "label_separator")
_UNKNOWN_ROWS = "its training rows are unknown without --train_file, and may be among these"


def _record_of(name: str) -> Record | None:
    source = name.removeprefix(RANDOM)
    if source == BM25_NAME or is_hub_id(source) or Path(source, "config.json").exists():  # Only checkpoints have one.
        return None
    with collected_messages():
        return open_model(source).record


def _options_of(record: Record) -> LabelledOptions:
    stated = {key.name: record.recipe.get(key.name) for key in fields(LabelledOptions)}
    return LabelledOptions(**{key: value for key, value in stated.items() if value is not None})


def _seen_by(name: str, record: Record | None, task: Finetuning) -> SeenRows:
    """Returns the rows that a run has seen. One of an earlier release has no hashes, so its files are read again."""
    if record is None or not record.is_finetuning:
        return SeenRows()
    if record.seen_rows:
        return SeenRows.from_plain(record.seen_rows)
    options = _options_of(record)
    try:
        with collected_messages():
            if options.eval_file and task.head == "embed":  # That may be a BEIR folder.
                sheets = [read_sheet(options, str(options.train_file), defaults=task.columns)]
            else:
                sheets = load_sheets(options, task.labels_each_word, task.columns)
    except UserError:
        notice(f"The training rows of {name} are not at hand, so copies of them may be scored. See --train_file.")
        return SeenRows()
    trained, *validated = (KeyedFile.of(sheet, task.row_keys).all_keys() for sheet in sheets)
    return SeenRows(trained, frozenset().union(*validated))


def _training_sheet(record: Record | None, task: Finetuning) -> Sheet | None:
    """Returns the rows that a run was trained on, if its file is still there and they are unchanged."""
    if record is None or "digest" not in record.seen_rows:
        return None
    options, trained = _options_of(record), SeenRows.from_plain(record.seen_rows).trained
    for file in dict.fromkeys([record.seen_rows["file"], options.train_file]):
        with contextlib.suppress(UserError), collected_messages():
            tagging, in_blocks = task.labels_each_word, "affixes" in read_metadata(record.model_config)
            sheet = (
                read_sheet(options, file, tagging) if file else load_sheets(options, tagging, in_blocks=in_blocks)[0]
            )
            sheet.rows = [row for row in sheet.rows if trained.issuperset(task.row_keys(row))]
            if digest_of(sheet) == record.seen_rows["digest"]:
                return sheet
    return None


@dataclass
class FileScorers:
    """Gives a model the scorer of the built-in task that its head is for.

    Args:
        keys: The fields of `LabelledOptions` that the user has set.
        models: All that are scored. They get the same rows, so that their scores can be paired.
        reranking: The options of `Reranking` that the user has set.
    """

    file: str
    keys: dict[str, Any]
    models: Sequence[str]
    train_file: str | None = None
    reranking: dict[str, Any] = field(default_factory=dict)
    most_queries: int | None = None
    device: str = "cpu"
    has_reranker: bool = False
    _seen: SeenRows | None = None
    _baselines: dict[str, LabelBaselines] = field(default_factory=dict)  # Models with the same training rows share one.

    def _seen_by_any(self, model: ModelUnderTest | None, task: Finetuning, options: LabelledOptions) -> SeenRows:
        seen = SeenRows()
        if self.train_file:
            sheet = read_sheet(options, self.train_file, task.labels_each_word, task.columns)
            seen = SeenRows(KeyedFile.of(sheet, task.row_keys).all_keys())
        for name in self.models:
            record = model.trained.source.record if model and name == model.name else _record_of(name)
            seen |= _seen_by(name, record, task)
        return seen

    def _label_baselines(
        self, model: ModelUnderTest, task: Classification, options: LabelledOptions, scorer: LabelScorer
    ) -> LabelBaselines:
        record, config = model.trained.source.record, model.trained.model.config
        rules = [model.trained.metadata.get(name) for name in ("affixes", "unspaced")]
        key = repr((config.id2label, rules, record.seen_rows.get("digest") if record and not self.train_file else None))
        if key in self._baselines:
            return self._baselines[key]
        stated = self.train_file
        sheet = read_sheet(options, stated, task.labels_each_word) if stated else _training_sheet(record, task)
        if sheet is None:
            notice(f"The training rows of {model.name} are unknown or changed. A linear baseline needs --train_file.")
            return LabelBaselines([], scorer.labels)
        if len(sheet.rows[0].texts) != len(task.scored_files[self.file].texts[0]):
            raise UserError(f"{sheet.name} has {sheet.columns}, unlike {self.file}. Give both the same columns.")
        names = None if scorer.labels.problem == "regression" else scorer.labels.names[: config.num_labels]
        labels = task.labels_to_score(sheet, replace(options, labels=names), config)
        sheet, labels = task.as_read(sheet, labels, model.trained.metadata)
        return self._baselines.setdefault(key, LabelBaselines([row.texts for row in sheet.rows], labels))

    def score_linear(self, name: str) -> Result:
        export = LinearExport.read(name)
        task = Tagging() if export.model.problem == "tagging" else Classification()
        options = LabelledOptions(**self.keys)
        task.check_data_options(options)
        task.seen = self._seen = self._seen or self._seen_by_any(None, task, options)
        options = replace(options, labels=None if export.model.problem == "regression" else export.model.names)
        sheet = task.sheet_to_score(self.file, options)
        check_pairs(sheet, export.metadata)
        by_model = task.labels_each_word and marks_entities(export.metadata, export.model.names)
        are_entities = options.tag_kind == "entities" if options.tag_kind else by_model
        labels = replace(number_by(options, sheet, export.model.problem), are_entities=are_entities)
        sheet, labels = task.as_read(sheet, labels, export.metadata)
        cells = [row.texts for row in sheet.rows]
        measurement = task.scorer(sheet, (), labels).measure(export.model.predict(cells, labels.names))
        selection = task.scored_files[self.file].selection
        counts = {"samples": len(cells), "rows_left_out": selection.left_out}
        doubt = selection.doubt if task.seen.trained else _UNKNOWN_ROWS
        extras = {"weights_id": None, **measurement.details}
        return Result(name, measurement.scores, counts, extras, True, unreliable=unreliable(measurement.scores, doubt))

    def _for_search(self, task: SearchTask) -> SearchTask:
        task.most_queries, task.device, task.ranks_verdicts = self.most_queries, self.device, BM25_NAME in self.models
        return task

    def score_bm25(self) -> Result:
        task, options = self._for_search(Embedding()), LabelledOptions(**self.keys)
        task.seen = self._seen = self._seen or self._seen_by_any(None, task, options)
        if not isinstance(data := task.data_to_score(self.file, options), Retrieval):
            raise UserError(f"{self.file} has scored pairs, and bm25 ranks documents. Give a BEIR folder, or pairs.")
        scores = judged(rankings_by(BM25_NAME, data), data).estimates(RANKING)
        left_out = task.scored_files[self.file].selection.left_out
        counts = {"samples": len(data.queries), "documents": len(data.documents), "rows_left_out": left_out}
        return Result(BM25_NAME, scores, counts, {"weights_id": None}, True)

    def _task_for(self, model: ModelUnderTest) -> Finetuning:
        trained = model.trained
        head, metadata, is_corpus = trained.head.name, trained.metadata, is_beir(self.file)
        takes_pairs = head == "classify" and metadata.get("pairs") is not False
        if (
            takes_pairs
            and trained.model.config.num_labels == 1
            and (is_corpus or self.reranking or "reranks" in metadata or BM25_NAME in self.models)
        ):
            self.has_reranker = True
            return self._for_search(Reranking(**self.reranking))
        if is_corpus and takes_pairs and metadata.get("pairs"):
            raise UserError(
                f"{model.name} gives a pair several classes, and a reranker gives one score. Train `reranking`."
            )
        if is_corpus and head not in ("embed", "fill-mask"):
            notice(f"{model.name} is scored as an embedder, by the mean of its states and without its head.")
        if is_corpus or head == "embed" or (head == "fill-mask" and BM25_NAME in self.models):
            return self._for_search(Embedding())
        if self.most_queries:
            raise UserError(f"With --file, --limit counts queries, and {model.name} is not for search. Leave it out.")
        if task := next((cls for cls in built_in_tasks() if issubclass(cls, Finetuning) and cls.head == head), None):
            return task()
        raise UserError(f"{model.name} is not fine-tuned, which --file needs. Fine-tune it, or use --probe.")

    def __call__(self, model: ModelUnderTest) -> dict[str, Scorer]:
        trained, task = model.trained, self._task_for(model)
        head = task.head
        if custom := trained.metadata.get("task"):
            notice(f"{custom} trained {model.name}, which is scored as {type(task).__name__} would be.")
        stored = trained.source.record.recipe if trained.source.record and head == trained.head.name else {}
        options = LabelledOptions(**{key: stored[key] for key in _KEYS_OF_THE_RUN if stored.get(key)} | self.keys)
        task.check_data_options(options)
        task.seen = self._seen = self._seen or self._seen_by_any(model, task, options)
        length = model.length(trained.finetuned_length)
        scorer = task.read_scorer(self.file, options, length, model.tokenizer, trained.model.config)
        task.add_caveats(scorer, self.file, model.tokenizer)
        if not task.seen.trained and is_finetuned(trained.source):
            scorer.doubt = scorer.doubt or _UNKNOWN_ROWS
        if isinstance(task, Classification) and isinstance(scorer, LabelScorer):
            task.label_baselines = self._label_baselines(model, task, options, scorer)
        if isinstance(scorer, TaskScorer):
            scorer.judge = partial(task.against_baselines, scorer, task.scored_files[self.file].texts, None)
        return {self.file: scorer}
