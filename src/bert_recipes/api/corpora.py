"""The commands that turn text into a corpus: `tokenizer`, `convert` and `merge`."""

import os
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from typing_extensions import Unpack

from bert_recipes.api.options import DatasetOptions, as_flags, changed_options, open_dataset, path_texts
from bert_recipes.api.outcomes import as_place
from bert_recipes.api.signatures import PathLike, PathLikes, Positive, command
from bert_recipes.console import say
from bert_recipes.errors import UserError, first_line
from bert_recipes.executors.executor import Executor, ExecutorName
from bert_recipes.paths import check_tokenizer
from bert_recipes.stores import is_remote

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

    from bert_recipes.corpus.manifest import Manifest
    from bert_recipes.corpus.writers import ShardFormat
    from bert_recipes.readers.inputs import Source

_TOKENIZER_TYPE = "wordpiece"
_VOCAB_SIZE = 32768
_SAMPLE_MB = 100
_LENGTHS = (128, 512)
_INCOMPLETE = ".incomplete"
_TOKENIZER_SETTINGS = {"tokenizer_config.json", "special_tokens_map.json"}
# Each of these flags of `convert` needs the one after it.
_NEEDS = {
    **dict.fromkeys(("max_seq_len", "concat_tokens", "pack", "allow_unknown"), "tokenizer"),
    **{"part": "num_parts", "num_parts": "part", "allow_inexact": "add_length"},
    **dict.fromkeys(("bos_text", "eos_text", "no_wrap"), "concat_tokens"),
}
_FOR_ADD_LENGTH = ("out_root", "add_length", "splits", "allow_inexact", "skip_disk_check")


@command
def tokenizer(
    dataset: PathLikes | None,
    out: PathLike,
    *,
    type: Literal["wordpiece", "bpe", "unigram"] | None = None,
    vocab_size: int | None = None,
    lowercase: bool | Literal["default", "turkish"] = False,
    strip_accents: bool = False,
    sample_mb: float | None = None,
    seed: int | None = None,
    import_file: PathLike | None = None,
    **reading: Unpack[DatasetOptions],
) -> Path:
    """Trains a tokenizer on your text, or imports a vocabulary.

    Args:
        dataset: Files, folders and patterns, or the id of one hub data set.
        out: A new or empty folder.
        type: The default is {_TOKENIZER_TYPE}. bpe is byte-level.
        vocab_size: Special tokens are included. The default is {_VOCAB_SIZE}.
        lowercase: Ignore case. With turkish, I becomes the dotless i.
        strip_accents: Make é and e the same letter.
        sample_mb: The most text to train on. The default is {_SAMPLE_MB}.
        seed: The seed of that sample. The default is 0.
        import_file: A vocab.txt or a SentencePiece .model. --dataset is then only for the report.

    Returns:
        The tokenizer's folder.
    """
    if not dataset and not import_file:
        raise UserError("Pass --dataset to train a tokenizer, or --import_file to import one.")
    unused: dict[str, Any] = {"type": type, "vocab_size": vocab_size} if import_file else {}
    if not dataset:  # The encoding also serves a vocab.txt.
        unused |= {"sample_mb": sample_mb, "seed": seed, **dict.fromkeys(changed_options(reading), True)}
        unused.pop("encoding", None)
    if flag := next((flag for flag, value in unused.items() if value is not None), None):
        raise UserError(f"--{flag} has no effect on an import. Leave it out.")
    if vocab_size is not None and not 0 < vocab_size <= 2_000_000:
        raise UserError("--vocab_size must be from 1 to 2000000.")
    if sample_mb is not None and not 0 < sample_mb < 1e6:
        raise UserError("--sample_mb must be above 0 and below a million. It counts megabytes.")
    folder = _new_tokenizer_folder(os.fspath(out))
    vocabulary = Path(import_file).expanduser() if import_file else None
    if vocabulary and not vocabulary.is_file():
        raise UserError(f"--import_file: {vocabulary} is no file. Give a vocab.txt or a SentencePiece .model.")
    source = open_dataset(dataset, reading, folder) if dataset else None

    from bert_recipes.corpus import tokenizer_sample
    from bert_recipes.tokenization import imported, train

    size = int((sample_mb or _SAMPLE_MB) * 1e6)
    texts, held_out = tokenizer_sample.draw(source, size, seed or 0) if source else ([], [])
    folding = train.Folding("default" if lowercase is True else lowercase or None, strip_accents)
    if vocabulary:
        made = imported.import_tokenizer(vocabulary, folding, reading.get("encoding", "utf-8"), held_out)
    else:
        say(f"Training on {sum(len(text.encode()) for text in texts) / 1e6:.2f} MB, in {len(texts):,} passages")
        made = train.train_tokenizer(type or _TOKENIZER_TYPE, texts, vocab_size or _VOCAB_SIZE, folding)
    _save_tokenizer(made, _new_tokenizer_folder(str(folder)))  # It may have been taken in the meantime.
    _describe_tokenizer(folder, held_out)
    return folder


def _is_taken(out: Path) -> bool:
    """Returns whether a folder holds anything but what a kill leaves of `_save_tokenizer`."""
    present = {path.name for path in out.iterdir()} - {"lost+found"}
    staged = {path.name for path in out.glob(f"{_INCOMPLETE}/*")}
    moved = _TOKENIZER_SETTINGS - staged if "tokenizer.json" in staged else set()
    is_ours = (out / _INCOMPLETE).is_dir() and staged <= {"tokenizer.json", *_TOKENIZER_SETTINGS}
    return bool(present - {_INCOMPLETE, *moved} if is_ours else present)


def _new_tokenizer_folder(name: str) -> Path:
    """Returns the folder, unless it is taken or cannot be written."""
    if is_remote(name):
        raise UserError("--out must be a local folder. The converter stores a copy of the tokenizer with the shards.")
    out = Path(name).expanduser()
    if out.is_file() or (out.is_dir() and _is_taken(out)):
        raise UserError(f"{out} already exists, and shards or models may depend on it. Use another --out.")
    folder = next(path for path in (out.absolute(), *out.absolute().parents) if path.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise UserError(f"{out} cannot be written, as {folder} takes no new files. Use another --out.")
    return out


def _save_tokenizer(tokenizer: "PreTrainedTokenizerFast", out: Path) -> None:
    """Moves whole files into `out`, which may be a mount point. The one with the vocabulary comes last."""
    from bert_recipes.tokenization.files import save_tokenizer

    try:
        save_tokenizer(tokenizer, out / _INCOMPLETE)
        for path in sorted((out / _INCOMPLETE).iterdir(), key=lambda path: path.name == "tokenizer.json"):
            path.replace(out / path.name)
    except OSError as error:
        raise UserError(f"{out} cannot be written: {first_line(error)}. Make room, or use another --out.") from None
    finally:
        shutil.rmtree(out / _INCOMPLETE, ignore_errors=True)


def _describe_tokenizer(out: Path, held_out: Sequence[str]) -> None:
    """Prints how well the saved tokenizer encodes the held-out text."""
    from bert_recipes.tokenization.tokenizer import Tokenizer

    saved = Tokenizer(str(out))
    encoded = saved.encode(held_out)
    if tokens := sum(map(len, encoded)):
        words = sum(len(text.split()) for text in held_out)
        characters = sum(map(len, held_out))
        unknown = sum(int((ids == saved.unknown_id).sum()) for ids in encoded)
        say(
            f"On {words:,} held-out words: {tokens / words:.2f} tokens per word, {characters / tokens:.2f} characters "
            f"per token, {unknown / tokens:.2%} unknown tokens"
        )
    say(f"Wrote {out}, with {saved.size:,} tokens.")


@command
def convert(
    dataset: PathLikes | None,
    out_root: PathLike,
    *,
    splits: Sequence[str] | None = None,
    val_fraction: float | None = None,
    val_mb: Positive | None = None,
    tokenizer: PathLike | None = None,
    max_seq_len: Sequence[int] | None = None,
    compression: str | None = None,
    min_length: int | None = None,
    deduplicate: bool = False,
    pack: bool = False,
    allow_unknown: bool = False,
    workers: int | None = None,
    executor: ExecutorName | None = None,
    part: int | None = None,
    num_parts: int | None = None,
    concat_tokens: int | None = None,
    bos_text: str | None = None,
    eos_text: str | None = None,
    no_wrap: bool = False,
    skip_disk_check: bool = False,
    add_length: Sequence[int] | None = None,
    allow_inexact: bool = False,
    **reading: Unpack[DatasetOptions],
) -> Path | str:
    """Converts text into MDS shards for pre-training.

    Args:
        dataset: Files, folders and patterns, or the id of one hub data set.
        out_root: The folder to write to, local or s3://.
        splits: Of train, train_small, val and val_small. The default is train and val, and from the hub train_small.
        val_fraction: The share that is held out if there is no validation split.
        val_mb: The most text that is held out, in megabytes. The default is 5.
        tokenizer: A hub id or a folder. Without it, the shards hold text.
        max_seq_len: A view is written for each length. The default is {_LENGTHS[0]} and {_LENGTHS[1]}.
        compression: For the shards, such as zstd.
        min_length: Skip documents of fewer than N characters.
        deduplicate: Skip exact copies, and training documents that are in validation.
        pack: Fill samples with several short documents, which never see each other.
        allow_unknown: Go on though over 5% of the tokens are unknown.
        workers: The threads that tokenize, or with --executor the most tasks at a time. The default is one a core.
        executor: Share the files among processes or machines.
        part: Convert only share N, counted from 0, for `bert-recipes merge`.
        num_parts: With --part: how many shares there are.
        concat_tokens: Join documents end to end into sequences of N tokens.
        bos_text: With --concat_tokens: put before each document.
        eos_text: With --concat_tokens: put after each document. The default is the tokenizer's separator.
        no_wrap: With --concat_tokens: discard the part of a document that overflows.
        skip_disk_check: Go on though the shards are not expected to fit on the disk.
        add_length: Give the finished corpus in --out_root more lengths. It takes no --dataset.
        allow_inexact: With --add_length: go on though documents cannot be read back whole.

    Returns:
        The corpus's folder.
    """
    flags = {name: value for name, value in locals().items() if value is not None and value is not False}
    flags |= dict.fromkeys(changed_options(flags.pop("reading")))
    out_root = os.fspath(out_root)
    splits = [*dict.fromkeys("val" if name == "validation" else name for name in splits or ())]
    if add_length:
        if flag := next((flag for flag in flags if flag not in _FOR_ADD_LENGTH), None):
            raise UserError(f"--{flag} has no effect with --add_length, which reads only the corpus. Leave it out.")
        return _add_lengths(out_root, sorted({*add_length}), splits, allow_inexact, not skip_disk_check)
    if not dataset:
        raise UserError("Pass --dataset to convert text, or --add_length to give a finished corpus another length.")
    _check_conversion_flags(flags)
    runner = Executor(executor, workers) if executor else None

    from bert_recipes.corpus.staging import hub_options
    from bert_recipes.stores.location import Location

    source = open_dataset(dataset, reading, Path(out_root).expanduser(), hub_options(Location.of(out_root)))
    if source.lengths:
        _check_hdf5_flags(flags, source)

    from bert_recipes.corpus.convert import convert
    from bert_recipes.corpus.routing import Selection
    from bert_recipes.corpus.segments import Conversion

    share = (part, num_parts) if part is not None and num_parts else None
    splits = splits or (
        ["train", "train_small", "val"] if source.is_hub and not (share or runner) else ["train", "val"]
    )
    selection = Selection(val_fraction, min_length or 0, deduplicate, share)
    cleaning = ["bert-recipes", "clean", "--dataset", *path_texts(dataset), *as_flags(reading), "--out", "cleaned"]
    checks = allow_unknown, not skip_disk_check
    conversion = Conversion(
        source, splits, _shard_format(flags), selection, workers, *checks, val_mb, shlex.join(cleaning)
    )
    _describe_corpus(convert(conversion, out_root, runner), splits, as_place(out_root))
    return as_place(out_root)


def _check_conversion_flags(flags: dict[str, Any]) -> None:
    """Refuses flags that contradict each other or are out of range. `flags` has those that are given."""
    from bert_recipes.corpus.routing import SMALL_SPLITS

    for flag, needed in _NEEDS.items():
        if flag in flags and needed not in flags:
            raise UserError(f"--{flag} has no effect without --{needed}. Add that, or leave it out.")
    if "max_seq_len" in flags and "concat_tokens" in flags:
        raise UserError("--max_seq_len and --concat_tokens both set the length. Keep one of them.")
    if "val_fraction" in flags and not 0 < flags["val_fraction"] < 1:
        raise UserError(f"--val_fraction is {flags['val_fraction']}, but must be above 0 and below 1.")
    if "pack" in flags and "concat_tokens" in flags:
        raise UserError("--pack keeps documents apart, and --concat_tokens joins them. Keep one of them.")
    for flag, least in (("min_length", 0), ("workers", 1), ("num_parts", 1)):
        if flags.get(flag, least) < least:
            raise UserError(f"--{flag} must be at least {least}.")
    if "executor" in flags and "part" in flags:
        raise UserError("--executor makes the parts and merges them. Leave out --part and --num_parts.")
    if "executor" in flags and is_remote(flags["out_root"]):
        raise UserError("With --executor, --out_root must be on a disk that all machines share. Upload it afterwards.")
    if parts := flags.get("num_parts"):
        if not 0 <= flags["part"] < parts:
            raise UserError(f"--part is {flags['part']}, but {parts} parts go from 0 to {parts - 1}.")
        if small := SMALL_SPLITS.keys() & flags.get("splits", ()):
            raise UserError(f"{min(small)} is made whole, not in parts. Add it to the merged corpus afterwards.")
        if is_remote(flags["out_root"]):
            raise UserError("Parts are merged on a disk. Give a local --out_root, and upload the merged corpus.")
    check_tokenizer(flags.get("tokenizer"))


def _check_hdf5_flags(flags: dict[str, Any], source: "Source") -> None:
    if not flags.get("tokenizer"):
        raise UserError("HDF5 shards hold token ids. Name their vocabulary, as in --tokenizer bert-base-uncased.")
    for flag in ("concat_tokens", "pack", "min_length"):
        if flags.get(flag):
            raise UserError(f"--{flag} is for text. The sequences of HDF5 shards are kept as they are. Leave it out.")
    if "max_seq_len" in flags and sorted({*flags["max_seq_len"]}) != source.lengths:
        lengths = " and ".join(map(str, source.lengths))
        raise UserError(f"The HDF5 shards give views of their own lengths, {lengths}. Leave out --max_seq_len.")


def _shard_format(flags: dict[str, Any]) -> "ShardFormat":
    from streaming.base.compression import is_compression

    from bert_recipes.corpus.writers import Concatenation, ShardFormat
    from bert_recipes.tokenization.tokenizer import Tokenizer

    compression = flags.get("compression")
    if compression and not is_compression(compression):
        raise UserError(f"--compression {compression} is unknown. Use zstd, gz, bz2, br or snappy.")
    if not flags.get("tokenizer"):
        return ShardFormat(compression=compression)
    loaded = Tokenizer(flags["tokenizer"])
    if "concat_tokens" not in flags:
        lengths = tuple(sorted({*(flags.get("max_seq_len") or _LENGTHS)}))
        return ShardFormat(loaded, lengths, None, compression, "pack" in flags)
    before, after = (loaded.encode_marker(flags.get(flag, "")) for flag in ("bos_text", "eos_text"))
    after = after if before or after else loaded.suffix
    return ShardFormat(
        loaded, (), Concatenation(flags["concat_tokens"], before, after, "no_wrap" not in flags), compression
    )


def _add_lengths(out_root: str, lengths: list[int], splits: list[str], allow_inexact: bool, checks_disk: bool) -> Path:
    from bert_recipes.corpus.manifest import FILE_NAME
    from bert_recipes.corpus.staging import STAGING

    if is_remote(out_root):
        raise UserError(
            "--add_length works on a disk. Download the corpus and add the length there. "
            "Then upload the new folders, and manifest.json last."
        )
    root = Path(out_root).expanduser()
    if not (root / FILE_NAME).exists() and not (root / STAGING / FILE_NAME).exists():
        raise UserError(f"{root} has no {FILE_NAME}. Give the --out_root of a conversion that has finished.")

    from bert_recipes.corpus.lengthen import add_lengths

    manifest = add_lengths(root, lengths, splits, allow_inexact, checks_disk)
    _describe_corpus(manifest, splits or [*manifest.splits], root)
    return root


def _describe_corpus(manifest: "Manifest", splits: Sequence[str], place: Path | str) -> None:
    for name, split in ((name, manifest.splits[name]) for name in splits if name in manifest.splits):
        views = "".join(f", {v.sequences:,} sequences at {v.max_seq_len}" for v in split.views if v.max_seq_len)
        tokens = "" if split.tokens is None else f", {split.tokens:,} tokens"
        say(f"{name}: {split.documents:,} documents{tokens}{views}")
    say(f"Wrote {place}.")


@command
def merge(parts: PathLikes, out_root: PathLike) -> Path:
    """Joins the parts of a conversion that several machines shared.

    Args:
        parts: The --out_root of each `convert --part`, in any order.
        out_root: A new folder.

    Returns:
        The corpus's folder.
    """
    from bert_recipes.corpus.manifest import FILE_NAME

    names = path_texts(parts)
    if any(is_remote(name) for name in (*names, os.fspath(out_root))):
        raise UserError("Parts are merged on a disk. Give local folders, and upload the merged corpus.")
    root, folders = Path(out_root).expanduser(), [Path(name).expanduser() for name in names]
    for folder in folders:
        if not (folder / FILE_NAME).is_file():
            raise UserError(f"{folder} has no {FILE_NAME}, so its conversion has not finished. Run that command again.")

    from bert_recipes.corpus.merge import merge

    manifest = merge(folders, root)
    _describe_corpus(manifest, [*manifest.splits], root)
    return root
