"""`evaluate --file`: scores models on a labelled file, without the rows that any of them has learnt from."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from bert_recipes.checkpoints.record import Record
from bert_recipes.checkpoints.sources import open_model
from bert_recipes.console import collected_messages, notice
from bert_recipes.errors import UserError
from bert_recipes.evaluation.evaluate import RANDOM, ModelUnderTest
from bert_recipes.evaluation.scorer import Scorer
from bert_recipes.labelled.load import load_sheets, read_sheet
from bert_recipes.labelled.options import LabelledOptions
from bert_recipes.labelled.overlap import KeyedFile, SeenRows
from bert_recipes.paths import is_hub_id
from bert_recipes.tasks.catalog import built_in_tasks
from bert_recipes.tasks.embedding.data import is_beir
from bert_recipes.tasks.finetuning import Finetuning

# A checkpoint reads a file as its run read the training data, unless a flag says otherwise.
_KEYS_OF_THE_RUN = ("text_column", "text_pair_column", "label_column", "label_separator")


def _record_of(name: str) -> Record | None:
    source = name.removeprefix(RANDOM)
    if is_hub_id(source) or Path(source, "config.json").exists():  # Only checkpoints have one.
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


@dataclass
class FileScorers:
    """Gives a model the scorer of the built-in task that its head is for.

    Args:
        keys: The fields of `LabelledOptions` that the user has set.
        models: All that are scored. They get the same rows, so that their scores can be paired.
    """

    file: str
    keys: dict[str, Any]
    models: Sequence[str]
    train_file: str | None = None
    _seen: SeenRows | None = None

    def _seen_by_any(self, model: ModelUnderTest, task: Finetuning, options: LabelledOptions) -> SeenRows:
        seen = SeenRows()
        if self.train_file:
            sheet = read_sheet(options, self.train_file, task.labels_each_word, task.columns)
            seen = SeenRows(KeyedFile.of(sheet, task.row_keys).all_keys())
        for name in self.models:
            seen |= _seen_by(name, model.trained.source.record if name == model.name else _record_of(name), task)
        return seen

    def __call__(self, model: ModelUnderTest) -> dict[str, Scorer]:
        trained = model.trained
        head = "embed" if is_beir(self.file) else trained.head.name  # Any model can rank documents.
        task = next((cls() for cls in built_in_tasks() if issubclass(cls, Finetuning) and cls.head == head), None)
        if task is None:
            raise UserError(f"{model.name} is not fine-tuned, which --file needs. Fine-tune it, or use --probe.")
        if custom := trained.metadata.get("task"):
            notice(f"{custom} trained {model.name}, which is scored as {type(task).__name__} would be.")
        stored = trained.source.record.recipe if trained.source.record and head == trained.head.name else {}
        options = LabelledOptions(**{key: stored[key] for key in _KEYS_OF_THE_RUN if stored.get(key)} | self.keys)
        task.check_data_options(options)
        task.seen = self._seen = self._seen or self._seen_by_any(model, task, options)
        length = model.length(trained.finetuned_length)
        scorer = task.read_scorer(self.file, options, length, model.tokenizer, trained.model.config)
        task.add_caveats(scorer, self.file, model.tokenizer)
        return {self.file: scorer}
