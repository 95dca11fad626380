"""More positions, and fewer layers."""

from collections.abc import Hashable, Sequence

import torch

from bert_recipes.adapting.rebuilding import Draft
from bert_recipes.console import say
from bert_recipes.encoders.interface import block_of, in_block
from bert_recipes.encoders.loading import Trained
from bert_recipes.errors import UserError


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
