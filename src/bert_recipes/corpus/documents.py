"""Reads a source's documents as plain texts, for the commands that learn from text and write no shards."""

from collections import Counter
from collections.abc import Iterable, Iterator

from bert_recipes.console import notice, say
from bert_recipes.corpus.routing import documents_of
from bert_recipes.errors import UserError
from bert_recipes.readers.inputs import Source


def texts_of(source: Source, splits: Iterable[str] | None = None, most_characters: int | None = None) -> Iterator[str]:
    """Yields the documents of some splits or of all, and stops with a notice after `most_characters`."""
    if source.lengths:
        raise UserError("HDF5 shards hold token ids, not text. Name the text itself.")
    characters = 0
    for entry in (entry for split in splits or source.splits for entry in source.splits[split]):
        tally = Counter[str]()
        for document in map(str, documents_of(entry, tally)):
            yield document
            characters += len(document)
            if most_characters and characters > most_characters:
                notice(f"The text is read only up to document {tally['read']:,} of {entry.name}.")
                return
        say(f"{entry.name} ({entry.form()}): {tally['read']:,} documents read")
