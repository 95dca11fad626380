"""`evaluate --file`: the task that a model's head is for reads the file, and scores the model on it."""

from dataclasses import dataclass
from typing import Any

from bert_recipes.config.components import TASKS
from bert_recipes.config.durations import Duration
from bert_recipes.console import notice
from bert_recipes.errors import UserError
from bert_recipes.evaluation.measures import Measure
from bert_recipes.evaluation.models import Subject
from bert_recipes.evaluation.progress_bar import ProgressBar
from bert_recipes.evaluation.results import Result
from bert_recipes.evaluation.running import FileScorer
from bert_recipes.labelled.retrieval import is_beir
from bert_recipes.tasks.catalog import built_in_tasks
from bert_recipes.tasks.finetuning import Finetuning

# A checkpoint reads a file as its run read the training data, unless a flag says otherwise.
_KEYS_OF_THE_RUN = ("text_column", "text_pair_column", "label_column", "label_separator")


@dataclass
class FileMeasure(Measure):
    file: str
    keys: dict[str, Any]  # The recipe keys that flags have set.
    max_seq_len: int | None

    def __post_init__(self) -> None:
        self._scorers: dict[str, FileScorer] = {}

    def check(self, subject: Subject) -> None:
        trained = subject.trained
        head = "embed" if is_beir(self.file) else trained.head.name  # Any model can rank documents.
        kinds = [kind for kind in built_in_tasks() if issubclass(kind, Finetuning) and kind.head == head]
        if not kinds:
            raise UserError(f"{subject.name} is not fine-tuned, which --file needs. Fine-tune it, or use --probe.")
        if custom := trained.metadata.get("task"):
            notice(f"{custom} trained {subject.name}, which is scored as {kinds[0].__name__} would be.")
        stored = trained.source.record.recipe if trained.source.record else {}
        keys = {key: stored[key] for key in _KEYS_OF_THE_RUN if stored.get(key) and head == trained.head.name}
        keys |= self.keys
        length = subject.length(self.max_seq_len, trained.finetuned_length)
        task = kinds[0]()
        task_name = next(name for name, target in TASKS.items() if target.endswith(f".{kinds[0].__name__}"))
        task.recipe = kinds[0].keys(Duration.parse("1ep"), 1, task_name, max_seq_len=length, **keys)
        task.check_recipe()
        self._scorers[subject.name] = task.file_scorer(self.file, subject.tokenizer, trained.model.config)

    def add_scores(self, subject: Subject, result: Result) -> None:
        scorer = self._scorers[subject.name]
        scores, breakdown = scorer.judge(subject.trained.encoder, ProgressBar(f"{subject.name}: {self.file}"))
        result.scores |= scores
        result.counts |= scorer.counts
        result.extras |= {**scorer.counts, **breakdown}
        result.is_finetuned = True
