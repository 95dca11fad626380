"""Fine-tuning as a job for the Trainer."""

from typing import Any

import numpy as np
import torch
from composer import Callback
from composer.utils import dist
from torchmetrics import Metric
from transformers import PretrainedConfig

from bert_recipes.checkpoints.architectures import HEADS
from bert_recipes.checkpoints.reader import RECORD_KEY, Record
from bert_recipes.checkpoints.sources import assumed_tokenizer, head_of
from bert_recipes.checkpoints.weights import load_weights
from bert_recipes.config.schema import DEFAULT_TOKENIZER, LabelledRecipe, Loader
from bert_recipes.console import notice, say
from bert_recipes.errors import UserError, suggest
from bert_recipes.finetuning.examples import Examples, encode_sheet
from bert_recipes.finetuning.metrics import Collected, distinct_predictions, scores_for
from bert_recipes.finetuning.objective import PROBLEM_TYPES, Classifier
from bert_recipes.finetuning.results import Results
from bert_recipes.finetuning.start import choose_start
from bert_recipes.labelled.labels import Labels, number_labels
from bert_recipes.labelled.load import load_sheets
from bert_recipes.tokenization.tokenizer import Tokenizer
from bert_recipes.training.encoders import freeze_unreached
from bert_recipes.training.model_config import stated_tokenizer
from bert_recipes.training.setup import Feed, Job, Setup
from bert_recipes.training.start import NEW_RUN, Start


class FineTuning(Job):
    recipe: LabelledRecipe
    copies_of_weights = 2  # The best checkpoint, and the next one while it is written.
    _labels: Labels

    def __init__(self, recipe: LabelledRecipe) -> None:
        self.recipe, self.head = recipe, HEADS["classify" if recipe.task == "classification" else "tag"]
        self._metrics: dict[str, Metric] = {}
        self._results: Results | None = None

    def start(self) -> Start:
        return choose_start(self.recipe)

    def tokenizer(self, start: Start) -> Tokenizer:
        source = start.checkpoint
        tokenizer = stated_tokenizer(self.recipe, start)
        if tokenizer := tokenizer or (assumed_tokenizer(source) if source else Tokenizer(DEFAULT_TOKENIZER)):
            return tokenizer
        raise UserError(f"{self.recipe.load_path} has no tokenizer. Name its own with tokenizer_name=NAME_OR_FOLDER.")

    def _source_labels(self, start: Start) -> list[str]:
        source = start.checkpoint
        names = (source.model_config or {}).get("id2label", {}) if source and head_of(source) == self.head else {}
        return [names[number] for number in sorted(names, key=int)]

    def data(self, start: Start, tokenizer: Tokenizer, config: PretrainedConfig) -> tuple[Feed, Feed]:
        recipe, sheets = self.recipe, load_sheets(self.recipe)
        labels = self._labels = number_labels(recipe, sheets, self._source_labels(start))
        say(f"labels: {labels.problem}, {', '.join(labels.names[:30])}{' ...' * (len(labels.names) > 30)}")
        if labels.problem == "tagging" and all(map(str.isdigit, labels.names)):
            notice("The tags are numbers, so entities cannot be scored. To name them, pass labels=[O,B-PER,...].")
        config.id2label = dict(enumerate(labels.names))
        config.label2id = {name: number for number, name in enumerate(labels.names)}
        config.problem_type, config.architectures = PROBLEM_TYPES.get(labels.problem), [self.head.suffix]
        setattr(config, RECORD_KEY, {"pairs": len(sheets[0].columns.texts) == 2})

        encoded = [encode_sheet(sheet, tokenizer, recipe.max_seq_len, labels.problem == "tagging") for sheet in sheets]
        train = Examples(encoded[0], labels, 0, recipe.seed)
        evaluation = Examples([sequence for sheet in encoded[1:] for sequence in sheet], labels, train.end, None)
        train.fingerprint += evaluation.fingerprint  # The best checkpoint is the best on that data.
        if start.own_record and start.own_record.data_fingerprint != train.fingerprint:
            raise UserError(f"{recipe.save_folder} holds a run on other data or labels. Restore them. {NEW_RUN}")
        self._make_metrics([[len(sequence.places) for sequence in sheet] for sheet in encoded[1:]], train.end)
        loader = Loader(drop_last=False, num_workers=0)
        return (train, loader), (evaluation, loader)

    def _make_metrics(self, sheets: list[list[int]], first: int) -> None:
        """`sheets` has the number of targets in each sequence of each evaluation sheet."""
        for number, counts in enumerate(sheets, 1):
            targets = torch.from_numpy(self._labels.targets[first : first + sum(counts)])
            begins = torch.zeros(len(targets), dtype=torch.bool)
            begins[np.cumsum([0, *counts[:-1]])] = True
            scores = {f"{name}_{number}".removesuffix("_1"): score for name, score in scores_for(self._labels).items()}
            for name, score in {**scores, "distinct_predictions": distinct_predictions}.items():
                self._metrics.setdefault(name, Collected(score, targets, first, begins))
            first += len(targets)
        if (wanted := self.recipe.best_metric) not in (None, "loss", *self._metrics):
            hint = suggest(str(wanted), ["loss", *self._metrics], "ones")
            raise UserError(f"There is no best_metric '{wanted}' for these labels. {hint}")

    def load(self, setup: Setup, model: Any) -> None:
        source, labels = setup.start.checkpoint, self._labels
        if source and setup.start.restarted:
            load_weights(model, source, setup.tokenizer.size)
            return
        new = [name for name, _ in model.named_parameters()]
        if source and not self.recipe.random_init:
            if self._source_labels(setup.start) != labels.names:  # Even of the right shape, it would mean other things.
                for key in [key for key in source.weights if key.startswith("classifier.")]:
                    del source.weights[key]
            new = load_weights(model, source, setup.tokenizer.size, new_head=True)
            say(f"new weights: {', '.join(new) or 'none, as the labels are those of its head'}")
        else:
            say("new weights: all")
        if labels.problem == "regression" and (biases := [name for name in new if name.startswith("classifier.")]):
            with torch.no_grad():  # At a fine-tuning rate, the bias would take thousands of steps to get there.
                model.get_parameter(biases[-1]).fill_(
                    float(labels.targets[: setup.train_loader.dataset.mix.size].mean())
                )

    def objective(self, setup: Setup, model: Any) -> Classifier:
        objective = Classifier(model, setup.tokenizer.pad_id, self._labels, self._metrics)
        if self.recipe.model.name == "hf_bert":
            freeze_unreached(model, lambda: objective.logits(setup.train_loader.dataset.worst_case(1)))
        return objective

    def _results_of(self, setup: Setup) -> Results:
        self._results = self._results or Results(setup, self.recipe.best_metric or next(iter(self._metrics)))
        return self._results

    def callbacks(self, setup: Setup, record: Record) -> list[Callback]:
        if dist.get_global_rank():
            return []
        self._results_of(setup).record = record
        return [self._results_of(setup)]

    def conclude(self, setup: Setup) -> None:
        self._results_of(setup).write(self._labels)
