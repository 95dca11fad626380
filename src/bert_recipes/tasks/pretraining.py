"""What all tasks that train on masked shards share: their start, their tokenizer and their data."""

from typing import TYPE_CHECKING

from transformers import PretrainedConfig

from bert_recipes.checkpoints.weights import load_weights
from bert_recipes.config.schema import DEFAULT_TOKENIZER, Loader, PretrainingRecipe
from bert_recipes.console import notice
from bert_recipes.data.assumed import AssumedCorpus
from bert_recipes.encoders.interface import Encoder
from bert_recipes.errors import UserError
from bert_recipes.tokenization.tokenizer import Tokenizer
from bert_recipes.training.model_config import stated_tokenizer
from bert_recipes.training.start import Start, choose_start
from bert_recipes.training.task import Feed, ScheduledProbe, Task

if TYPE_CHECKING:
    from bert_recipes.training.setup import Setup

_EVAL_MASK_SEED = 0  # It is not the recipe's seed, so that all runs are scored on the same masks.


class Pretraining(Task):
    """A batch's targets are its masked positions, and their labels are the tokens that were there."""

    keys = PretrainingRecipe
    head = "fill-mask"
    evaluates_loaded_weights = True
    loss_level_keys = ("task", "train_loader.dataset.mlm_probability", "train_loader.dataset.whole_word_masking")

    recipe: PretrainingRecipe
    _is_data_assumed = False

    def start(self) -> Start:
        return choose_start(self.recipe)

    def tokenizer(self, start: Start) -> Tokenizer:
        from bert_recipes.data.locate import Corpus

        sources = [] if self._is_data_assumed else self.recipe.train_loader.dataset.sources
        stored = filter(None, (Corpus(source).tokenizer() for source in sources))
        return stated_tokenizer(self.recipe, start) or next(stored, None) or Tokenizer(DEFAULT_TOKENIZER)

    def data(self, start: Start, tokenizer: Tokenizer, config: PretrainedConfig) -> tuple[Feed, Feed | None]:
        from bert_recipes.data.dataset import MaskedDataset

        recipe = self.recipe
        if self._is_data_assumed:
            return Feed(self._assumed_corpus(start, tokenizer), recipe.train_loader), None

        def feed(label: str, loader: Loader, mask_seed: int) -> Feed:
            dataset = MaskedDataset(loader.dataset, tokenizer, mask_seed, float(recipe.store_timeout.value))
            dataset.describe(label)
            if label == "train" and dataset.has_segments and getattr(config, "type_vocab_size", 0) < 2:
                kind = config.model_type
                notice(f"The shards have segment ids, which this {kind} model has no place for. They are unused.")
            return Feed(dataset, loader)

        train = feed("train", recipe.train_loader, recipe.seed)
        return train, feed("eval", recipe.eval_loader, _EVAL_MASK_SEED) if recipe.eval_loader else None

    def load_weights(self, setup: "Setup", encoder: Encoder) -> None:
        if setup.start.checkpoint:
            load_weights(encoder.model, setup.start.checkpoint, setup.tokenizer.size)
        encoder.pin_memory = self.recipe.train_loader.pin_memory
        encoder.prepare_masked_lm(self.recipe, setup.tokenizer)

    def probes(self, setup: "Setup") -> list[ScheduledProbe]:
        from bert_recipes.tasks.probes import pretraining_probes

        return [] if self._is_data_assumed else pretraining_probes(setup)

    def assume_absent_data(self) -> None:
        from bert_recipes.data.locate import Corpus, DataAbsent

        sources = self.recipe.train_loader.dataset.sources
        absent = []
        for source in sources:
            try:
                Corpus(source)
            except DataAbsent as error:
                absent.append(error)
        if len(absent) < len(sources):  # Where only some are missing, that is more likely a slip.
            return
        if "ep" in self.recipe.duration_units:
            raise UserError(f"{absent[0]} A duration in ep cannot be planned without it.")
        notice(f"The data is not here, so it is NOT CHECKED. {absent[0]}")
        self._is_data_assumed = True

    def _assumed_corpus(self, start: Start, tokenizer: Tokenizer) -> AssumedCorpus:
        record = start.resumed.record if start.resumed else None
        rate = self.recipe.train_loader.dataset.mlm_probability or self.recipe.mlm_probability
        return AssumedCorpus(
            self.recipe.training_length, rate, tokenizer.mask_id, record.data_fingerprint if record else ""
        )
