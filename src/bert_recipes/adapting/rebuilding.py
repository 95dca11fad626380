"""A model's config and weights as plain values, and the model that is built from changed ones."""

import dataclasses
from dataclasses import dataclass

from torch import Tensor

from bert_recipes.encoders.interface import Settings
from bert_recipes.encoders.loading import Trained, build_trained
from bert_recipes.tokenization.tokenizer import Tokenizer


@dataclass
class Draft:
    """A change replaces entries of `settings` and `weights`. It leaves the original's tensors alone."""

    original: Trained
    settings: Settings
    weights: dict[str, Tensor]

    @classmethod
    def of(cls, trained: Trained) -> "Draft":
        return cls(trained, trained.model.config.to_dict(), dict(trained.model.state_dict(keep_vars=True)))

    @property
    def position_table(self) -> str | None:
        """The name of the learned position embeddings, if the model has them."""
        return next((name for name in self.weights if name.endswith("embeddings.position_embeddings.weight")), None)

    def build(self, tokenizer: Tokenizer | None) -> Trained:
        weights = {name: weight.detach() for name, weight in self.weights.items()}
        source = dataclasses.replace(self.original.source, weights=weights, model_config=self.settings)
        return build_trained(source, tokenizer)
