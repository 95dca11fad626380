"""Makes the changes that `bert-recipes adapt` was asked for, and writes the model as an export."""

from dataclasses import dataclass, replace
from pathlib import Path

from bert_recipes.adapting.resizing import with_layers, with_positions, with_vocabulary
from bert_recipes.adapting.sample import Sample
from bert_recipes.adapting.trim import trim
from bert_recipes.adapting.vocabulary import match_tokens, with_new_words
from bert_recipes.checkpoints.sources import phases_of
from bert_recipes.console import say
from bert_recipes.corpus.documents import texts_of
from bert_recipes.encoders.loading import Trained, restore
from bert_recipes.encoders.swaps import check_before_use
from bert_recipes.errors import UserError
from bert_recipes.inference.card import Facts
from bert_recipes.inference.export import refuse_surgery, write_export
from bert_recipes.inference.replacing import check_destination
from bert_recipes.readers.inputs import Source
from bert_recipes.tokenization.tokenizer import Tokenizer
from bert_recipes.training.hardware.cards import prediction_device

_MOST_FROM_THE_HUB = 200_000_000  # The characters that trimming reads.


@dataclass(frozen=True)
class Changes:
    tokenizer: str | None = None
    add_tokens: int | None = None
    max_positions: int | None = None
    layers: int | None = None
    trim: bool = False


def _original(location: str, needs_tokenizer: bool) -> Trained:
    trained = restore(location)
    refuse_surgery(trained, "adapted")
    if trained.tokenizer is None and needs_tokenizer:
        raise UserError(
            f"{location} has no tokenizer, so it is not known what its embeddings stand for. "
            f"Add its own first: `bert-recipes export {location} FOLDER --tokenizer ITS_OWN`."
        )
    if trained.tokenizer:
        check_before_use(trained.encoder, trained.tokenizer, trained.source)
    return trained


def _with_tokenizer(trained: Trained, new: Tokenizer, sample: Sample | None) -> Trained:
    old = trained.tokenizer
    assert old
    matches = match_tokens(old, new)
    shared = sum(matches.is_shared)
    unmatched = sum(not ids for ids in matches.sources)
    say(
        f"vocabulary: from {old.size:,} to {new.size:,} tokens; {shared:,} keep their rows, "
        f"{new.size - shared - unmatched:,} start from their old pieces, and {unmatched:,} from the mean of all rows"
    )
    moved = with_vocabulary(trained, old, new, matches)
    if sample:
        sample.fit_bias(moved, matches)
    return moved


def adapt(location: str, out: Path, changes: Changes, text: Source | None, overwrite: bool = False) -> None:
    check_destination(out, overwrite)
    tokenizer = Tokenizer(changes.tokenizer) if changes.tokenizer else None
    original = trained = _original(location, needs_tokenizer=bool(tokenizer or text))
    if tokenizer and original.tokenizer and tokenizer.fingerprint == original.tokenizer.fingerprint:
        raise UserError(f"{location} already has the tokenizer {tokenizer.name}. Leave out --tokenizer.")
    done = []
    if changes.layers:
        trained = with_layers(trained, changes.layers)
        done.append(f"{changes.layers} of its {original.model.config.num_hidden_layers} layers")
    if changes.max_positions:
        trained = with_positions(trained, changes.max_positions)
        done.append(f"{changes.max_positions:,} positions")
    if tokenizer:
        done.append(f"a new vocabulary of {tokenizer.size:,} tokens")

    sample = Sample.of(text, prediction_device(None)) if text and changes != Changes(trim=True) else None
    if changes.add_tokens:
        base = tokenizer or original.tokenizer
        assert base
        assert sample
        tokenizer = with_new_words(base, sample.texts, changes.add_tokens)
        done.append(f"{tokenizer.size - base.size:,} more words")
    if sample:
        sample.describe("before", original)
    if tokenizer:
        trained = _with_tokenizer(trained, tokenizer, sample)
    if sample:
        sample.describe("after", trained)
    if changes.trim:
        assert text
        trained = trim(trained, texts_of(text, most_characters=_MOST_FROM_THE_HUB if text.is_hub else None))
        assert trained.tokenizer
        done.append(f"only {trained.tokenizer.size:,} of its tokens")

    trained = replace(trained, length=changes.max_positions)
    write_export(trained, out, [*phases_of(original.source), {"kind": "adapted", "changes": done}], Facts())
