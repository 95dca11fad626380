"""What the tasks share that read tables with columns of their own: questions, pairs of texts, and summaries."""

from typing import ClassVar

from transformers import PretrainedConfig

from bert_recipes.checkpoints.metadata import ModelMetadata, write_metadata
from bert_recipes.config.finetuning import refuse_keys
from bert_recipes.config.schema import LabelledRecipe, Loader, class_name
from bert_recipes.console import say
from bert_recipes.data.examples import Examples
from bert_recipes.encoders.interface import HEADS
from bert_recipes.errors import UserError
from bert_recipes.labelled.columns import Usual
from bert_recipes.labelled.load import read_sheet
from bert_recipes.labelled.rows import Sheet
from bert_recipes.tasks.finetuning import Finetuning
from bert_recipes.training.start import NEW_RUN, Start
from bert_recipes.training.task import Feed


class FromTables(Finetuning):
    keys = LabelledRecipe
    columns: ClassVar[Usual]

    recipe: LabelledRecipe

    def check_recipe(self) -> None:
        for_classes = ("problem_type", "labels", "label_separator", "tag_kind", "class_weights")
        refuse_keys(self.recipe, f"on {class_name(self.recipe.task)}", *for_classes)

    def sheet_to_score(self, file: str) -> Sheet:
        sheet = read_sheet(self.data_options, file, usual=self.columns)
        say(f"scoring on: {sheet}")
        return sheet

    def describe_in(self, config: PretrainedConfig, metadata: ModelMetadata) -> None:
        """`metadata` goes with the model into its checkpoints and exports, for its predictor to read."""
        config.architectures = [HEADS[self.head].suffix or "Model"]
        write_metadata(config, metadata)

    def feeds(self, start: Start, train: Examples, evaluation: Examples) -> tuple[Feed, Feed]:
        train.fingerprint += evaluation.fingerprint  # The best checkpoint is the best on that data.
        if start.own_record and start.own_record.data_fingerprint != train.fingerprint:
            raise UserError(f"{self.recipe.save_folder} holds a run on other data. Restore it. {NEW_RUN}")
        loader = Loader(drop_last=False, num_workers=0)
        return Feed(train, loader), Feed(evaluation, loader)
