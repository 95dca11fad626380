"""Reads a sample of held-out text, from files or from a converted corpus, as a stream."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bert_recipes.console import notice
from bert_recipes.corpus.manifest import FILE_NAME
from bert_recipes.data.options import Source
from bert_recipes.data.samples import to_rows
from bert_recipes.errors import UserError, suggest
from bert_recipes.evaluation.passages import Stream
from bert_recipes.evaluation.sampling import sample_in_one_pass, spread_numbers
from bert_recipes.paths import check_text
from bert_recipes.readers.files import file_kind, read_documents
from bert_recipes.readers.options import ReadOptions
from bert_recipes.readers.plain import parts
from bert_recipes.readers.sources import open_source
from bert_recipes.tokenization.tokenizer import Tokenizer

if TYPE_CHECKING:
    from bert_recipes.data.locate import Located

DEFAULT_LENGTH = 128
DEFAULT_SPLIT = "val"
_CHARACTERS_A_TOKEN = 4  # Passages are cut by characters, so that every tokenizer gets the same ones.
_NO_FOLDER = Path("/dev/null")


def is_corpus(name: str) -> bool:
    path = Path(name).expanduser()
    # Shards of the original converter have no manifest. In one of our splits, the folders are named for lengths.
    return (path / FILE_NAME).is_file() or (any(path.glob("*/shard.*.mds*")) and not (path.parent / FILE_NAME).exists())


def _of_documents(name: str, documents: Iterable[Any], length: int, limit: int | None) -> Stream:
    cut = (
        (number, part) for number, text in enumerate(documents) for part in parts(text, length * _CHARACTERS_A_TOKEN)
    )
    sample = sample_in_one_pass(((number, part.strip()) for number, part in cut if part.strip()), limit)
    if not sample:
        raise UserError(f"{name} has no text. Give a file with some.")
    return Stream(name, [part for _, part in sample], [number for number, _ in sample])


def files_of(name: str, split: str | None, beside_a_corpus: bool = False) -> list[Path]:
    """Returns the text files that a path stands for. Of a folder whose files are named for splits, it takes one."""
    path = check_text(name)
    if any(path.glob("shard.*.mds*")) or any(path.glob("*/shard.*.mds*")):
        raise UserError(
            f"{name} is a part of a corpus. Give the corpus's own folder, and choose the part with --split."
        )
    splits = open_source([name], None, ReadOptions(), _NO_FOLDER).splits
    if len(splits) > 1 and (split or DEFAULT_SPLIT) not in splits:
        raise UserError(f"{name} has no split '{split or DEFAULT_SPLIT}', only {', '.join(splits)}. Set --split.")
    if len(splits) == 1 and split and not beside_a_corpus:
        raise UserError(f"--split is for a corpus, or a folder with files for several splits. {name} is neither.")
    inputs = splits[split or DEFAULT_SPLIT] if len(splits) > 1 else next(iter(splits.values()))
    if len(splits) > 1:
        notice(f"Of {name}, the split '{split or DEFAULT_SPLIT}' is scored. See --split.")
    files = [Path(entry.name) for entry in inputs]
    if any(file_kind(file) == "HDF5" for file in files):
        raise UserError(f"{name} holds HDF5 shards. Make a corpus of them with `bert-recipes convert`, and give that.")
    return files


def read_files(name: str, files: Iterable[Path], options: ReadOptions, length: int | None, limit: int | None) -> Stream:
    """Returns at most `limit` passages of about `length` tokens, from all over the files."""
    documents = (document for file in files for document in read_documents(file, options))
    return _of_documents(name, documents, length or DEFAULT_LENGTH, limit)


def _documents_of_samples(located: "Located", split: str, tokenizer: Tokenizer) -> Iterator[list[int]]:
    """Yields, for each sample, the document of each of its sequences. An older corpus has no such record."""
    from bert_recipes.corpus.stored import StoredView, recorded_sizes

    if located.view is None:
        return
    root = Path(located.remote or located.local)
    view = StoredView(root, located.view, tokenizer)
    first = 0
    for sizes in recorded_sizes(root, split):
        owners = [number for number, size in enumerate(sizes.tolist(), first) for _ in range(0, size, view.room)]
        yield from ([owners[sequence] for sequence in sample] for sample in view.layout(sizes))
        first += len(sizes)


def read_corpus(name: str, split: str | None, length: int | None, limit: int | None, tokenizer: Tokenizer) -> Stream:
    """Returns at most `limit` evenly spread samples. `tokenizer` is for shards that do not come with their own."""
    # These import Streaming, which takes seconds.
    from bert_recipes.corpus.stored import StoredShards
    from bert_recipes.data.locate import Corpus

    split = split or DEFAULT_SPLIT
    corpus = Corpus(Source(local=name, split=split))
    splits = corpus.manifest.splits if corpus.manifest else {}
    names = [*splits] or [path.parent.name for path in corpus.local.glob("*/index.json")]
    if split not in names:
        raise UserError(f"{name} has no split '{split}'. {suggest(split, names, 'splits')} Name one with --split.")
    stored = corpus.tokenizer()
    lengths = [view.max_seq_len for view in splits[split].views if view.max_seq_len] if splits else []
    length = length or min(DEFAULT_LENGTH, max(lengths, default=DEFAULT_LENGTH))
    located = corpus.locate(length, stored or tokenizer)
    samples = StoredShards(corpus.local / located.path).samples()
    is_training = split.startswith("train")
    if located.is_text:
        texts = (decode(data)["text"] for decode, data in samples)
        return replace(_of_documents(name, texts, length, limit), is_training_split=is_training)
    if not stored:
        notice(f"{name} does not name its tokenizer, so its ids are taken to be those of {tokenizer.name}.")
    stored = stored or tokenizer
    total = sum(shard["samples"] for shard in located.shards)
    chosen = {*spread_numbers(total, limit)}
    owners = {}
    for number, sample_owners in enumerate(_documents_of_samples(located, split, stored)):
        if number in chosen:
            owners[number] = sample_owners
    passages, documents = [], []
    for number, (decode, data) in enumerate(samples):
        if number in chosen:
            rows = to_rows([decode(data)], [number], 0, stored, length)
            passages += [row.ids for row in rows]
            documents += owners[number] if len(owners) == len(chosen) else [number] * len(rows)
    return Stream(name, passages, documents, stored, is_training)
