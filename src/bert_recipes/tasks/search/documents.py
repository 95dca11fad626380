"""Makes pairs from documents alone. `scripts/search_trials.py` compares the ways."""

import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from bert_recipes.console import held_notices, say
from bert_recipes.corpus.documents import texts_of
from bert_recipes.errors import UserError
from bert_recipes.labelled.columns import MissingColumns, bare_name
from bert_recipes.labelled.load import read_sheet
from bert_recipes.labelled.options import LabelledOptions
from bert_recipes.readers.decoding import pieces
from bert_recipes.readers.files import content_kind
from bert_recipes.readers.plain import parts
from bert_recipes.readers.sources import open_source
from bert_recipes.tasks.distilled.unlabelled import drawn, rows_of
from bert_recipes.tasks.search.beir import beir_documents
from bert_recipes.tasks.search.data import PAIRS, Example
from bert_recipes.tokenization.word_breaks import sentences, word_boundaries

PairMaker = Callable[[str, random.Random], Example]

PAIRS_A_PASSAGE = 4
MOST_PASSAGES = 50_000
_BYTES_A_TOKEN = 3  # Fewer than is usual, so that few passages are cut.
_FEWEST_WORDS = 6
_QUERY_WORDS = (4, 16)
_DROPPED, _LEFT_IN = 0.2, 0.1
_LONGEST_BLOCK = 100_000
_NO_TEXTS = {"text", "id", "docid", "url", "source", "timestamp", "date", "language", "meta", "metadata"}


def holds_documents(options: LabelledOptions) -> bool:
    """Returns whether the training data is plainly no pairs: a folder, plain text, or a file with one text column."""
    if options.dataset or options.text_pair_column or options.label_column:
        return False
    path = Path(str(options.train_file)).expanduser()
    if path.is_dir():
        return True
    try:
        with held_notices():
            sheet = read_sheet(options, str(path), defaults=PAIRS)
    except UserError as error:
        if content_kind(path, options.read_options) == "text":
            return "\t" not in next(pieces(path, options.read_options), "").strip()
        names = error.listed.split(", ") if isinstance(error, MissingColumns) else [""]
        return {*map(bare_name, names)} <= {*_NO_TEXTS, bare_name(options.text_column or "text")}
    return sheet.columns.texts[0] == "title" and not any(row.texts[0] for row in sheet.rows)


def _documents(options: LabelledOptions, run_folder: Path) -> Iterable[str]:
    path = Path(str(options.train_file)).expanduser()
    if (path / "qrels").is_dir():  # Its queries are not read.
        return beir_documents(path, options.read_options)
    reading = replace(options.read_options, text_column=options.text_column or "text")
    return texts_of(open_source([str(path)], None, reading, run_folder, split_by_name="no"))


def _passages(documents: Iterable[str], tokens: int) -> Iterator[str]:
    for block in (" ".join(part.split()) for document in documents for part in parts(document, _LONGEST_BLOCK)):
        characters = max(_BYTES_A_TOKEN * tokens * len(block) // max(len(block.encode()), 1), 1)
        yield from rows_of(block, characters, characters)


def _words(text: str) -> list[str]:
    """Returns the words, each with the marks and the space that follow it."""
    starts = [start for start in word_boundaries(text)[:-1] if text[start].isalnum()]
    return [text[start:stop] for start, stop in zip(starts, [*starts[1:], len(text)], strict=False)]


def word_run(passage: str, rng: random.Random) -> Example:
    """A few words of one sentence ask for the passage."""
    split = [*map(_words, sentences(passage))]
    words = rng.choice([own for own in split if len(own) >= _FEWEST_WORDS] or [_words(passage)])
    size = min(rng.randint(*_QUERY_WORDS), len(words) - 1)
    start = rng.randint(0, len(words) - size)
    kept = [word for word in words[start : start + size] if rng.random() > _DROPPED] or [words[start]]
    return Example("".join(kept).strip(), passage, [])


def inverse_cloze(passage: str, rng: random.Random) -> Example:
    """A sentence asks for the others, and one time in ten for all (Lee et al., 2019)."""
    if len(own := sentences(passage)) < 2:
        return word_run(passage, rng)
    query = own.pop(rng.randrange(len(own))).strip()
    return Example(query, "".join(own).strip() if rng.random() > _LEFT_IN else passage, [])


def read_passages(options: LabelledOptions, tokens: int, run_folder: Path) -> list[str]:
    """Returns runs of whole sentences of about `tokens`, in an order that depends on their texts alone."""
    passages = drawn(_passages(_documents(options, run_folder), tokens), MOST_PASSAGES)
    if len(usable := [passage for passage in passages if len(_words(passage)) >= _FEWEST_WORDS]) < 2:
        raise UserError(
            f"{options.train_file} has under two passages of {_FEWEST_WORDS} words. Give more text, or pairs."
        )
    sampled = ", which are a sample of it" * (len(passages) == MOST_PASSAGES)
    say(f"train: {options.train_file} is read as documents, and pairs are made from {len(usable):,} passages{sampled}")
    return usable


def made_pairs(passages: Iterable[str], count: int, pair_from: PairMaker) -> list[Example]:
    """Returns up to `count` for each passage. They are the same for any seed, so that runs compare."""
    rng = random.Random(0)
    pairs = (pair_from(passage, rng) for passage in passages for _ in range(count))
    return [*{(pair.query, pair.positive): pair for pair in pairs}.values()]
