"""Reads the documents of a finished split back from its views, so that they can be cut to another length.

That is exact where the split records its boundaries. For a split from before they were recorded, the views are searched
for them, and what cannot be found needs the user's consent.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from bert_recipes.console import notice, say
from bert_recipes.corpus import boundaries
from bert_recipes.corpus.manifest import Split
from bert_recipes.corpus.stored import StoredView
from bert_recipes.errors import UserError
from bert_recipes.tokenization.tokenizer import Ids, Tokenizer


@dataclass(frozen=True)
class Documents:
    """The documents of one segment. Reading them is left to the caller, since a rerun passes over most segments."""

    sizes: Ids  # In tokens.
    read: Callable[[], list[Ids]]


@dataclass(frozen=True)
class Origin:
    """Where the tokens of a new view come from."""

    view: StoredView
    segments: Callable[[], Iterator[Documents]]


def _by_boundaries(view: StoredView, segments: Callable[[], Iterator[Ids]]) -> Iterator[Documents]:
    first_sample = 0
    for sizes in segments():
        layout = view.layout(sizes)
        yield Documents(sizes, partial(view.documents, sizes, layout, first_sample))
        first_sample += len(layout)


def _by_sequences(view: StoredView) -> Iterator[Documents]:
    """Takes each sequence of the view for a document."""
    sequences: list[Ids] = []
    tokens = 0
    for sample in view.samples():
        sequences += sample
        tokens += sum(map(len, sample))
        if tokens >= boundaries.INFERRED_TOKENS_PER_SEGMENT:
            yield Documents(np.array([*map(len, sequences)]), sequences.copy)
            sequences = []
            tokens = 0
    if sequences:
        yield Documents(np.array([*map(len, sequences)]), sequences.copy)


def _ask_for_consent(finding: str, allow_inexact: bool) -> None:
    if not allow_inexact:
        raise UserError(
            f"{finding}. No token would be lost. To accept that, add --allow_inexact. "
            "To avoid it, convert the text again with all the lengths in --max_seq_len."
        )
    notice(f"{finding}, which --allow_inexact accepts.")


def find_origin(root: Path, name: str, split: Split, tokenizer: Tokenizer, allow_inexact: bool) -> Origin:
    """Chooses the view to read a split's tokens from, and the way to find where its documents end."""
    views = [StoredView(root, view, tokenizer) for view in split.views]
    longest = max(views, key=lambda view: view.length)  # It has the fewest samples to read.
    if "tokens" in longest.files.columns:
        raise UserError(f"Split {name} was made with --concat_tokens, which fixes its length. Convert the text again.")
    if "token_type_ids" in longest.files.columns:
        raise UserError(f"Split {name} comes from HDF5 shards, which fix its lengths. Convert shards of that length.")
    recorded = partial(boundaries.recorded, root, name)
    if sum(map(len, recorded())) == split.documents:
        return Origin(longest, partial(_by_boundaries, longest, recorded))

    say(f"Split {name} has no record of where its documents end, so its views are read to find that.")
    if longest.is_packed:
        if cuts := sum(map(len, longest.samples())) - split.documents:
            _ask_for_consent(
                f"In split {name}, the {split.documents:,} documents were cut in {cuts:,} places for length "
                f"{longest.length}, and --pack has mixed up the pieces. The new view would keep those cuts, so none "
                f"of its sequences could be longer than {longest.length} tokens",
                allow_inexact,
            )
        return Origin(longest, partial(_by_sequences, longest))
    inferred = partial(boundaries.inferred, views)
    if joined := split.documents - sum(map(len, inferred())):
        _ask_for_consent(
            f"In split {name}, {joined:,} of {split.documents:,} documents fill their last sequence exactly, so their "
            "ends cannot be found. In the new view each would run on into the next document",
            allow_inexact,
        )
    return Origin(longest, partial(_by_boundaries, longest, inferred))
