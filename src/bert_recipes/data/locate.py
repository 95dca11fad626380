"""Finds and checks the folder of shards that a recipe's `local`, `remote` and `split` name."""

import contextlib
import dataclasses
import hashlib
import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bert_recipes.console import notice
from bert_recipes.corpus.manifest import FILE_NAME, TOKENIZER_FOLDER, Manifest, View
from bert_recipes.corpus.staging import STAGING, stored_file
from bert_recipes.data.downloads import RemoteCorpus
from bert_recipes.data.options import Dataset, Source
from bert_recipes.errors import UserError, first_line, suggest
from bert_recipes.paths import DataAbsent, check_corpus
from bert_recipes.stores import is_remote
from bert_recipes.stores.location import LocalFolder, Location
from bert_recipes.tokenization.tokenizer import Tokenizer

COLUMNS = ("input_ids", "tokens", "text")  # The first of these that a shard has is read.
DOWNLOAD_ATTEMPTS = 2
DOWNLOAD_TIMEOUT_SECONDS = 60.0


@dataclass(frozen=True)
class Located:
    """One folder of shards: `local/path`, filled from `remote/path` if there is one."""

    local: str
    remote: str | None
    path: str
    view: View | None  # It is None for shards that no manifest describes.
    shards: list[dict[str, Any]]  # The entries of `index.json`.
    mean_length: float | None = None  # The tokens of text in a sequence, where a manifest tells.

    @property
    def name(self) -> str:
        return f"{(self.remote or self.local).rstrip('/')}/{self.path}"

    @property
    def is_in_a_corpus(self) -> bool:
        """Whether `local` is a corpus that the user converted or copied there. A cache gets no manifest."""
        return Path(self.local, FILE_NAME).exists()

    @property
    def is_text(self) -> bool:
        return not {"input_ids", "tokens"} & set(self.shards[0]["column_names"])

    @property
    def identity(self) -> list[Any]:
        """Each shard's sample count, size and hash, which stay the same when the folder is moved or copied."""
        return [(s["samples"], s["raw_data"]["bytes"], s["raw_data"]["hashes"].get("xxh64")) for s in self.shards]


def _default_cache(remote: str) -> Path:
    return Path(tempfile.gettempdir(), "bert-recipes-" + hashlib.sha256(remote.encode()).hexdigest()[:16])


def _origin(address: str, source: Source) -> Location:
    if not is_remote(address):
        return LocalFolder(address)
    attempts = source.download_retry or DOWNLOAD_ATTEMPTS
    return RemoteCorpus(address, attempts, source.download_timeout or DOWNLOAD_TIMEOUT_SECONDS)


class Corpus:
    """The root of a converted corpus, on this machine or elsewhere."""

    def __init__(self, source: Source) -> None:
        check_corpus(source.local, source.remote)
        self._source = source
        remote = source.remote
        if remote and not is_remote(remote):
            remote = str(Path(remote).expanduser())
        self.local = Path(source.local).expanduser() if source.local else _default_cache(str(remote))
        self.remote = None if not remote or Path(remote).resolve() == self.local.resolve() else remote
        self.name = self.remote or str(self.local)
        self._origin = _origin(self.name, source)  # Files are read from here, never from the cache.
        try:
            data = self._origin.read_bytes(FILE_NAME)
        except OSError:
            data = None
        self.manifest = None if data is None else Manifest.parse(data, f"{self.name}/{FILE_NAME}")
        if self.manifest and self.manifest.part:
            raise UserError(f"{self.name} is only a part of a corpus. Join all parts with `bert-recipes merge`.")

    def tokenizer(self) -> Tokenizer | None:
        """Returns the tokenizer that is stored with the shards, or None if there is none."""
        if not self.manifest or not self.manifest.tokenizer_fingerprint:
            return None
        try:
            names = self.manifest.tokenizer_files
            files = {name: self._origin.read_bytes(f"{TOKENIZER_FOLDER}/{name}").decode() for name in names}
        except OSError as error:
            raise UserError(
                f"The tokenizer in {self.name} cannot be read: {first_line(error)}. "
                f"Copy the whole corpus, or pass tokenizer_name={self.manifest.tokenizer_name}."
            ) from None
        return Tokenizer.from_files(f"{self.manifest.tokenizer_name} (stored with the shards)", files)

    def has_split(self) -> bool:
        split = str(self._source.split)
        if self.manifest and split in self.manifest.splits:
            return bool(self.manifest.splits[split].documents)
        try:
            return bool(self._origin.read_bytes(f"{split}/index.json"))
        except OSError:
            return False

    def locate(self, max_seq_len: int, tokenizer: Tokenizer) -> Located:
        """Returns the checked shards of the split, from its shortest view that holds `max_seq_len` tokens."""
        manifest = self.manifest
        split = str(self._source.split)
        if manifest and manifest.tokenizer_fingerprint not in (None, tokenizer.fingerprint):
            raise UserError(
                f"The shards in {self.name} were made with the tokenizer {manifest.tokenizer_name}, which does not "
                f"match {tokenizer.name}. Convert the text again with that one, or train with theirs. From random "
                "weights, that takes leaving tokenizer_name unset. A trained model must first be moved to it: "
                f"`bert-recipes adapt MODEL OUT --tokenizer {self.name}/{TOKENIZER_FOLDER}`."
            )
        view = self._view(manifest.splits[split].views, max_seq_len) if manifest and split in manifest.splits else None
        path = view.path if view else split
        try:
            index = self._origin.read_bytes(f"{path}/index.json")
        except OSError as error:
            raise UserError(self._missing_split_message(split, error)) from None
        tokens = manifest.splits[split].tokens if manifest and view else None
        mean_length = tokens / view.sequences if tokens and view and view.sequences else None
        shards = _parse_index(index, f"{self.name}/{path}")
        located = Located(str(self.local), self.remote, path, view, shards, mean_length)
        if not self.remote:
            _check_files(located)
            if any(shard["compression"] for shard in located.shards) and not os.access(self.local / path, os.W_OK):
                origin = str(self.local.resolve())
                cache = _default_cache(origin + hashlib.sha256(index).hexdigest())
                notice(f"{located.name} is compressed and read-only, so it is unpacked into {cache}.")
                located = dataclasses.replace(located, local=str(cache), remote=origin)
        if located.remote:
            _start_cache(located, index)
        return located

    def _view(self, views: list[View], max_seq_len: int) -> View:
        long_enough = [view for view in views if view.max_seq_len is None or view.max_seq_len >= max_seq_len]
        if not long_enough:
            lengths = " ".join(str(view.max_seq_len) for view in views)
            raise UserError(
                f"max_seq_len is {max_seq_len}, but {self.name} only has shorter sequences ({lengths}). "
                f"Add that length with `bert-recipes convert --out_root {self.name} --add_length {max_seq_len}`, "
                f"or convert the text again with --max_seq_len {lengths} {max_seq_len}."
            )
        return min(long_enough, key=lambda view: view.max_seq_len or 0)

    def _missing_split_message(self, split: str, error: OSError) -> str:
        found = {*self.manifest.splits} if self.manifest else set()
        if not self._origin.is_remote:
            found |= {path.parent.name for path in Path(self.name).glob("[!.]*/index.json")}
            if Path(self.name, "index.json").exists():
                found.add(".")
        if found and split not in found:
            return (
                f"{self.name} has no split '{split}'. {suggest(split, found, 'splits')} "
                "Set train_loader.dataset.split or eval_loader.dataset.split, or convert that split."
            )
        if not self._origin.is_remote and Path(self.name, STAGING).exists():
            return f"The conversion into {self.name} has not finished. Run its command again, and it will go on."
        return (
            f"Split '{split}' of {self.name} cannot be read: {first_line(error)}. "
            "Check the path, and that `bert-recipes convert` ran to its end."
        )


def with_validation_splits(dataset: Dataset, stated: Dataset) -> Dataset:
    """Returns the evaluation data without those streams that it has taken from training and that lack its split.

    `stated` is the dataset of the recipe's `eval_loader`. It is read as it is if no stream is left.
    """
    lacking = [name for name, s in dataset.streams.items() if name not in stated.streams and not Corpus(s).has_split()]
    if not lacking:
        return dataset
    finding = f"There is no '{dataset.split}' split in the stream{'s' * (len(lacking) > 1)} {', '.join(lacking)}"
    fix = "`bert-recipes convert` makes one with --val_fraction."
    if streams := {name: stream for name, stream in dataset.streams.items() if name not in lacking}:
        notice(f"{finding}, which evaluation therefore leaves out. {fix}")
        return dataclasses.replace(dataset, streams=streams)
    with contextlib.suppress(DataAbsent):
        if (stated.local or stated.remote) and (corpus := Corpus(stated)).has_split():
            notice(f"{finding}, so evaluation reads {corpus.name}. {fix}")
            return stated
    raise UserError(f"{finding}, so nothing can be evaluated. {fix} To do without, pass eval_loader=null.")


def _start_cache(located: Located, index: bytes) -> None:
    """Writes the index into the cache, or raises if the cache has another corpus's, which Streaming would trust."""
    cached = Path(located.local, located.path, "index.json")
    if cached.exists():
        if _parse_index(cached.read_bytes(), str(cached.parent)) != located.shards:
            raise UserError(
                f"{cached.parent} holds other shards than {located.name}. "
                "Set data_local to an empty folder, which becomes the cache."
            )
        return
    # Another rank may write the index and fetch a shard at any time, so the index is looked for after the shards.
    names = {file["basename"] for shard in located.shards for file in (shard["raw_data"], shard["zip_data"]) if file}
    if cached.parent.is_dir() and any(path.name in names for path in cached.parent.iterdir()) and not cached.exists():
        raise UserError(f"{cached.parent} holds shards with no index. Set data_local to an empty folder, as the cache.")
    try:
        cached.parent.mkdir(parents=True, exist_ok=True)
        temporary = cached.with_name(f".index.{os.getpid()}.tmp")
        temporary.write_bytes(index)
        temporary.replace(cached)
    except OSError as error:
        raise UserError(f"The cache {located.local} cannot be written ({error}). Set another data_local.") from None


def _parse_index(data: bytes, folder: str) -> list[dict[str, Any]]:
    """Returns the shards that an `index.json` lists. It raises if they are unusable or unsafe."""
    try:
        shards = json.loads(data)["shards"]
        formats = {shard["format"] for shard in shards}
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{folder}/index.json is damaged. Restore it, or convert the text again.") from None
    if formats != {"mds"}:
        raise UserError(f"{folder} holds no MDS shards. Make them with `bert-recipes convert`.")
    for shard in shards:
        if not set(COLUMNS) & set(shard["column_names"]):
            raise UserError(f"The shards in {folder} have {shard['column_names']}, but need one of {list(COLUMNS)}.")
        paths = [Path(file["basename"]) for file in (shard["raw_data"], shard["zip_data"]) if file]
        if any(path.is_absolute() or ".." in path.parts for path in paths):
            raise UserError(f"{folder}/index.json names files outside its folder. Convert the text again.")
        if any("pkl" in encoding for encoding in shard["column_encodings"]):
            raise UserError(f"The shards in {folder} hold pickles, which can run code. Convert the text again.")
    return shards


def _check_files(located: Located) -> None:
    """Raises if a shard file is missing or has the wrong size."""
    for shard in located.shards:
        # For a compressed shard, check the compressed file. Streaming deletes a decompressed copy that lacks it.
        expected = stored_file(shard)
        file = Path(located.local, located.path, expected["basename"])
        if not file.is_file():
            raise UserError(f"The shard {file} is missing. Restore it, or set data_remote if the folder is a cache.")
        if (size := file.stat().st_size) != expected["bytes"]:
            raise UserError(f"The shard {file} has {size:,} bytes, not {expected['bytes']:,}. Copy it again.")
