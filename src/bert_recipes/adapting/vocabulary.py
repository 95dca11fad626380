"""Moves a model to another vocabulary. A token's row becomes the mean of the rows of the old tokens it is made of."""

import itertools

import torch
from torch import Tensor
from torch.nn import functional as F

from bert_recipes.adapting.matching import Matches
from bert_recipes.adapting.rebuilding import Draft
from bert_recipes.encoders.loading import Trained
from bert_recipes.tokenization.tokenizer import Tokenizer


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
