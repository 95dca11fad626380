"""Masked-LM training on shards."""

from typing import Any

import numpy as np
from transformers import PretrainedConfig

from bert_recipes.checkpoints.architectures import HEADS
from bert_recipes.checkpoints.weights import load_weights
from bert_recipes.config.schema import DEFAULT_TOKENIZER, Loader, PretrainingRecipe
from bert_recipes.console import notice, say
from bert_recipes.data.dataset import MaskedDataset
from bert_recipes.data.locate import Corpus
from bert_recipes.tokenization.tokenizer import Tokenizer
from bert_recipes.training.encoders import try_out
from bert_recipes.training.model_config import stated_tokenizer
from bert_recipes.training.objective import MaskedLM
from bert_recipes.training.setup import Feed, Job, Setup
from bert_recipes.training.start import Start, choose_start

_EVAL_MASK_SEED = 0  # Not the recipe's seed, so that all runs are scored on the same masks.


class PreTraining(Job):
    recipe: PretrainingRecipe
    head = HEADS["fill-mask"]
    scores_loaded_weights = True

    def __init__(self, recipe: PretrainingRecipe) -> None:
        self.recipe = recipe

    def start(self) -> Start:
        return choose_start(self.recipe)

    def tokenizer(self, start: Start) -> Tokenizer:
        stored = filter(None, (Corpus(source).tokenizer() for source in self.recipe.train_loader.dataset.sources))
        return stated_tokenizer(self.recipe, start) or next(stored, None) or Tokenizer(DEFAULT_TOKENIZER)

    def data(self, start: Start, tokenizer: Tokenizer, config: PretrainedConfig) -> tuple[Feed, Feed | None]:
        recipe = self.recipe

        def feed(label: str, loader: Loader, mask_seed: int) -> Feed:
            dataset = MaskedDataset(loader.dataset, tokenizer, mask_seed, float(recipe.store_timeout.value))
            dataset.describe(label)
            if label == "train" and dataset.has_segments and getattr(config, "type_vocab_size", 0) < 2:
                kind = config.model_type
                notice(f"The shards have segment ids, which this {kind} model has no place for. They are unused.")
            return dataset, loader

        train = feed("train", recipe.train_loader, recipe.seed)
        return train, feed("eval", recipe.eval_loader, _EVAL_MASK_SEED) if recipe.eval_loader else None

    def load(self, setup: Setup, model: Any) -> None:
        if setup.start.checkpoint:
            load_weights(model, setup.start.checkpoint, setup.tokenizer.size)

    def objective(self, setup: Setup, model: Any) -> MaskedLM:
        recipe, tokenizer = self.recipe, setup.tokenizer
        alibi, length = recipe.algorithms.alibi, setup.train_loader.dataset.max_seq_len
        training_length = max(round(length * alibi.train_sequence_length_scaling), 1) if alibi else None
        sparse = recipe.model.sparse_head
        if recipe.model.name == "hf_bert":
            sparse = try_out(model, tokenizer.frame(np.full(6, tokenizer.mask_id)).tolist(), sparse)
            say(f"head: on {'masked positions only' if sparse else 'all positions'}")
        return MaskedLM(model, tokenizer.pad_id, recipe.train_loader.pin_memory, training_length, sparse)
