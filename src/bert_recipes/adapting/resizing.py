"""Rebuilds a model with more positions, fewer layers, or embeddings for another vocabulary."""

import dataclasses
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from bert_recipes.adapting.vocabulary import Matches
from bert_recipes.console import say
from bert_recipes.encoders.interface import Settings, block_of, in_block
from bert_recipes.encoders.loading import Trained, build_trained
from bert_recipes.errors import UserError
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


def with_positions(trained: Trained, positions: int) -> Trained:
    """Repeats the position table, as Longformer does. Neighbours then relate as they did in training."""
    path, longest = trained.source.path, trained.encoder.longest_input
    if longest is None:
        raise UserError(
            f"{path} has no position table, and takes any length as it is. "
            "Leave out --max_positions, and train it with a larger max_seq_len."
        )
    if positions <= longest:
        raise UserError(f"{path} already takes {longest:,} tokens. Give --max_positions a larger number.")
    draft = Draft.of(trained)
    draft.settings["max_position_embeddings"] += positions - longest
    if name := draft.position_table:
        table = draft.weights[name]
        unused = len(table) - longest  # RoBERTa counts positions from its padding id.
        draft.weights[name] = torch.cat([table[:unused], table[unused + torch.arange(positions) % longest]])
    how = "the table is repeated" if draft.position_table else "the model has no table, so only its limit changes"
    say(f"positions: from {longest:,} to {positions:,}; {how}")
    return draft.build(trained.tokenizer)


def spread(kinds: Sequence[Hashable], count: int) -> list[int]:
    """Returns `count` layers, evenly spread from the first to the last.

    Where layers are of several kinds, such as global and windowed, each must be of the kind that its new place has.
    """
    chosen: list[int] = []
    for place in reversed(range(count)):
        even = place * (len(kinds) - 1) / max(count - 1, 1)
        below = chosen[0] if chosen else len(kinds)
        fitting = [layer for layer in range(place, below) if kinds[layer] == kinds[place]]
        chosen.insert(0, min(fitting, key=lambda layer: abs(layer - even)))
    return chosen


def with_layers(trained: Trained, count: int) -> Trained:
    kinds = trained.encoder.layer_kinds
    if count >= len(kinds):
        raise UserError(f"{trained.source.path} has {len(kinds)} layer(s). Give --layers a smaller number.")
    kept = spread(kinds, count)
    draft = Draft.of(trained)
    draft.settings[trained.model.config.attribute_map.get("num_hidden_layers", "num_hidden_layers")] = count
    if draft.settings.get("layer_types"):
        draft.settings["layer_types"] = draft.settings["layer_types"][:count]
    weights = {}
    for name, weight in draft.weights.items():
        block = block_of(name)
        if block is None:
            weights[name] = weight
        elif block in kept:
            weights[in_block(name, kept.index(block))] = weight
    draft.weights = weights
    say(f"layers: {count} of {len(kinds)} are kept: {', '.join(str(layer + 1) for layer in kept)}")
    return draft.build(trained.tokenizer)


def _averaged(table: Tensor, sources: list[list[int]]) -> Tensor:
    """A token without any source gets the mean of all rows. `table` may also be a bias."""
    rows = table.detach().reshape(len(table), -1)
    counts = torch.tensor([len(ids) for ids in sources])
    ids = torch.tensor([*itertools.chain.from_iterable(sources)])
    means = F.embedding_bag(ids, rows, counts.cumsum(0) - counts, mode="mean")
    means[counts == 0] = rows.mean(0)
    return means.reshape(len(sources), *table.shape[1:])


def _shift_positions(draft: Draft, longest: int) -> None:
    """RoBERTa's first position is the row after its padding id, so the table moves when that id does."""
    if (name := draft.position_table) is None:
        return
    table = draft.weights[name]
    if (rows := draft.settings["max_position_embeddings"]) != len(table):
        of_padding = table[-longest - 1]
        draft.weights[name] = torch.cat([of_padding.expand(rows - longest, -1), table[-longest:]])


def with_vocabulary(trained: Trained, old: Tokenizer, new: Tokenizer, matches: Matches) -> Trained:
    draft = Draft.of(trained)
    model = trained.model
    decoder = model.get_output_embeddings()
    for table in {model.get_input_embeddings().weight, *(decoder.parameters() if decoder else ())}:
        moved = _averaged(table[: old.size], matches.sources)
        draft.weights |= {name: moved for name, weight in draft.weights.items() if weight is table}
    draft.settings.pop("tokenizer_class", None)
    trained.encoder.adapt_to_tokenizer(draft.settings, new)
    if longest := trained.encoder.longest_input:
        _shift_positions(draft, longest)
    return draft.build(new)
