"""Loads a model to be scored, or the same architecture with random weights."""

import contextlib
import copy
import io
from dataclasses import dataclass, replace

import torch

from bert_recipes.config.durations import Duration
from bert_recipes.config.schema import Recipe
from bert_recipes.encoders.loading import Trained, restore
from bert_recipes.errors import UserError
from bert_recipes.tokenization.tokenizer import Tokenizer

RANDOM = "random:"  # Before any source, it stands for that architecture and tokenizer with random weights.


@dataclass
class Subject:
    """A model that is ready to be scored, under the name that the user gave."""

    name: str
    trained: Trained
    tokenizer: Tokenizer

    @property
    def is_random(self) -> bool:
        return self.name.startswith(RANDOM)

    def length(self, asked: int | None, usual: int | None = None) -> int:
        """Returns the length to cut inputs at: the user's, or else the usual one as far as the model allows."""
        limit = self.trained.longest_input
        if asked and limit and asked > limit:
            raise UserError(
                f"--max_seq_len is {asked}, but the position table of {self.name} ends at {limit}. Lower it."
            )
        return asked or min(usual or self.trained.usual_limit, self.trained.usual_limit)


def with_random_weights(trained: Trained) -> Trained:
    """Returns a new model on the same device, initialised as its config says, with the same weights each time."""
    encoder = trained.encoder
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = encoder.model_to_fill(copy.deepcopy(encoder.config), encoder.head, trained.source.surgery)
    return replace(trained, encoder=type(encoder)(model, encoder.head, encoder.pad_id).to(encoder.device).eval())


def load_subject(name: str, tokenizer_name: str | None) -> Subject:
    """Returns the model on the CPU, in evaluation mode."""
    if name == RANDOM:
        raise UserError(f"{RANDOM} names no architecture. Put a model after it, as in {RANDOM}bert-base-uncased.")
    trained = restore(name.removeprefix(RANDOM), tokenizer_name)
    return as_subject(name, with_random_weights(trained) if name.startswith(RANDOM) else trained)


def as_subject(name: str, trained: Trained) -> Subject:
    if (tokenizer := trained.tokenizer) is None:
        raise UserError(f"{name} has no tokenizer. Name its own with --tokenizer.")
    if trained.head.name == "fill-mask":
        # This lets a `transformers` head run on the masked positions alone, and says so in training's words.
        with contextlib.redirect_stdout(io.StringIO()):
            trained.encoder.prepare_masked_lm(Recipe(Duration.parse("1ba"), 1), tokenizer)
    trained.encoder.eval()
    return Subject(name, trained, tokenizer)
