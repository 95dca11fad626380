"""Opens a data set on the Hugging Face hub, or a local folder that is laid out like one.

`datasets` says which files make up each split, and parses them. It never fetches them: its streaming takes dozens of
requests for a file, and loses bytes when one of them fails.
"""

import copy
import posixpath
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import huggingface_hub

from bert_recipes.console import amount, notice, say
from bert_recipes.errors import UserError, first_line, suggest
from bert_recipes.readers.files import Document, file_kind, read_documents
from bert_recipes.readers.hub_downloads import LOG_IN, RETRY_SECONDS, Download, ask_hub
from bert_recipes.readers.inputs import VALIDATION_NAMES, File, HubOptions, Input, Sample, Source, sample_file
from bert_recipes.readers.options import ReadOptions
from bert_recipes.readers.records import text_of

_FORMATS_OF_SEPARATE_FILES = ("json", "parquet", "csv", "text", "arrow", "webdataset", "xml")
_DESCRIPTIONS = ("README.md", ".huggingface.yaml", "dataset_infos.json")
_SECONDS_AT_FIRST_CONTACT = 15  # A misspelt folder on a machine with no network must not wait for an hour.


def _texts(rows: Callable[[], Any], name: str, column: str, fix: str) -> Iterator[str]:
    """Yields each row's text. `rows` opens the rows in here, so that its errors are reported like those of reading."""
    number = 0
    try:
        for number, row in enumerate(rows(), 1):
            yield text_of(row, column, f"{name}, row {number},")
    except UserError:
        raise
    except Exception as error:  # `datasets` passes on whatever its many back ends raise.
        raise UserError(f"{name} cannot be read after row {number}: {first_line(error)}. {fix}") from None


class _DataFile(File):
    """One file of a split, parsed with the options that the data set's card gives."""

    def __init__(self, builder: Any, place: Path | Download, column: str) -> None:
        self._builder = builder
        self._place = place
        self._column = column
        self.size = place.size if isinstance(place, Download) else place.stat().st_size
        self.modified = None if isinstance(place, Download) else place.stat().st_mtime_ns

    def _rows(self, path: Path) -> Any:
        builder = copy.copy(self._builder)
        builder.info = self._builder.info.copy()
        builder.config = copy.copy(self._builder.config)
        builder.config.data_files = {"train": [str(path.absolute())]}
        try:
            rows = builder.as_streaming_dataset("train")
        except StopIteration:  # It looked for a first row to guess the columns from, and the file is empty.
            return ()
        if self._builder.info.features is None:
            # The columns were guessed from the file's first rows, and a later row with one more would be an error.
            builder.info.features = None
            rows.info.features = None
        return rows

    def _path(self) -> Path:
        return self._place.path() if isinstance(self._place, Download) else self._place

    def documents(self) -> Iterator[Document]:
        path = self._path()
        if self._builder.name == "json" and path.suffix in (".zst", ".zstd"):
            # `datasets` unpacks these only with a package that is not among its dependencies.
            return read_documents(path, ReadOptions(text_column=self._column))
        fix = "Mend or replace the file, and run the same command."
        if isinstance(self._place, Download):
            fix = "The file is like that on the hub. Try another --data_revision, or convert a mended local copy."
        return _texts(partial(self._rows, path), str(self._place), self._column, fix)

    def fill(self, sample: Sample) -> None:
        # Our own readers can tell how far they have come. `datasets` cannot, so with it the whole file is read.
        if self._builder.name in ("json", "parquet", "arrow") and file_kind(self._path()):
            sample_file(self._path(), ReadOptions(text_column=self._column), sample)
        if not sample.documents:
            sample.read(self.documents())

    def bytes_to_fetch(self) -> int:
        return self._place.bytes_to_fetch() if isinstance(self._place, Download) else 0

    def download_to(self, folder: Path) -> None:
        if isinstance(self._place, Download) and self._place.bytes_to_fetch():
            self._place.folder = folder

    def release(self) -> None:
        if isinstance(self._place, Download):
            self._place.release()


class _Stream(File):
    """A split that cannot be read a file at a time, and that `datasets` therefore streams."""

    size = None

    def __init__(self, rows: Any, name: str, column: str) -> None:
        self._rows = rows
        self._name = name
        self._column = column

    def documents(self) -> Iterator[str]:
        fix = f"If the stream broke off, run the command again. For a higher rate limit, {LOG_IN}."
        # A second try would go on from the middle of the unpacked stream, and lose text.
        retries = datasets.config.STREAMING_READ_MAX_RETRIES
        datasets.config.STREAMING_READ_MAX_RETRIES = 1
        try:
            yield from _texts(lambda: self._rows, self._name, self._column, fix)
        finally:
            datasets.config.STREAMING_READ_MAX_RETRIES = retries

    def fill(self, sample: Sample) -> None:
        """Leaves the sample empty, since there is no size to scale it to."""


def _input_of_files(files: Sequence[File], name: str, identity: str) -> Input:
    def divide(index: int, count: int) -> Input | None:
        if len(files) < count:
            return None
        # The first shares take the spare files, as in `datasets`, which parts that are already made have followed.
        each, spare = divmod(len(files), count)
        start, stop = (number * each + min(number, spare) for number in (index, index + 1))
        return _input_of_files(files[start:stop], name, identity)

    form = f"{len(files):,} file(s) of {amount(sum(file.size or 0 for file in files))}"
    return Input(name, lambda: form, files, identity, divide=divide)


def _streamed_input(rows: Any, name: str, identity: str, column: str) -> Input:
    def divide(index: int, count: int) -> Input | None:
        return _streamed_input(rows.shard(count, index), name, identity, column) if rows.num_shards >= count else None

    return Input(name, lambda: "streamed", [_Stream(rows, name, column)], identity, divide=divide)


def _local_builder(folder: str, subset: str | None) -> Any:
    configs = datasets.get_dataset_config_names(folder)
    if subset in configs:
        return datasets.load_dataset_builder(folder, subset)
    if not Path(folder, str(subset)).is_dir():
        raise UserError(f"{folder} has no subset '{subset}'. {suggest(str(subset), configs, 'subsets')}")
    return datasets.load_dataset_builder(folder, data_dir=subset)  # A partial copy of a data set, without its card.


def _commit(name: str, hub: HubOptions) -> str:
    """Returns the commit to read: the one asked for, else the one that the corpus began with, else the newest."""
    earlier = hub.earlier_revisions().get(name)
    request = partial(huggingface_hub.HfApi().dataset_info, name, revision=hub.revision or earlier, expand=["sha"])
    seconds = RETRY_SECONDS if earlier else _SECONDS_AT_FIRST_CONTACT
    commit = ask_hub(partial(request, timeout=60), f"'{name}'", seconds).sha
    if earlier and not hub.revision:
        say(f"{name} is read at revision {commit}, as before in this folder. --data_revision can name another.")
    else:
        say(f"{name} is read at revision {commit}.")
    return commit


def _hub_builder(name: str, subset: str | None, commit: str) -> Any:
    # With an empty cache, `datasets` cannot answer an outage with a copy of some other revision.
    with tempfile.TemporaryDirectory() as empty:
        try:
            return datasets.load_dataset_builder(name, subset, revision=commit, cache_dir=empty)
        except ValueError:
            where = {"path": name, "revision": commit, "cache_dir": empty}
            if subset is None and datasets.get_dataset_default_config_name(**where) is None:
                subsets = ", ".join(datasets.get_dataset_config_names(**where))
                raise UserError(f"'{name}' has several subsets. Name one with --data_subset: {subsets}.") from None
            raise


def _list_files(name: str, subset: str | None, commit: str, folder: Path | None) -> tuple[Any, dict[str, Download]]:
    """Returns the builder, and a download for each of its files that is in the repository, by its URL.

    `datasets` takes some failed requests for missing files. Those requests are made here first, where a failure shows.
    """
    # A listing that broke off between two pages stays in this cache, and would pass for the whole folder.
    huggingface_hub.HfFileSystem.clear_instance_cache()
    # These are the arguments that `datasets` gives, so that the two share their listings.
    file_system = huggingface_hub.HfFileSystem(endpoint=datasets.config.HF_ENDPOINT, token=None)
    root = f"hf://datasets/{name}@{commit}/"
    for description in {*map(posixpath.basename, file_system.ls(root, detail=False))}.intersection(_DESCRIPTIONS):
        huggingface_hub.hf_hub_download(name, description, repo_type="dataset", revision=commit)
    try:
        builder = _hub_builder(name, subset, commit)
    except FileNotFoundError:
        builder = None
    if builder is None:
        file_system.find(root, refresh=True)  # This can take many requests, so it is done only when in doubt.
        builder = _hub_builder(name, subset, commit)
    urls = {url for split in builder.config.data_files.values() for url in split if url.startswith(root)}
    downloads = {}
    for parent in {posixpath.dirname(url) for url in urls}:
        for entry in file_system.ls(parent):
            if (url := f"hf://{entry['name']}") in urls:
                sha256 = entry["lfs"].sha256 if entry["lfs"] else None
                downloads[url] = Download(name, commit, url.removeprefix(root), entry["size"], sha256, folder)
    return builder, downloads


def _open(name: str, subset: str | None, options: ReadOptions, hub: HubOptions) -> Source:
    places: dict[str, Any] = {}
    revisions = {}
    if Path(name).is_dir():
        builder = _local_builder(name, subset)
        paths = (path for split in builder.config.data_files.values() for path in split)
        places = {path: Path(path) for path in paths if Path(path).is_file()}
    elif huggingface_hub.constants.HF_HUB_OFFLINE:  # `datasets` may have a prepared copy in its cache.
        builder = datasets.load_dataset_builder(name, subset, revision=hub.revision)
    else:
        revisions[name] = commit = _commit(name, hub)
        folder = hub.downloads and hub.downloads / commit
        builder, places = ask_hub(partial(_list_files, name, subset, commit, folder), f"'{name}'")

    def names(split: str) -> tuple[str, str]:
        return f"{name} ({split})", f"{Path(name).name} {subset} {split} {options}"

    data_files = builder.config.data_files or {}
    is_all_listed = bool(places) and all(url in places for urls in data_files.values() for url in urls)
    inputs = {}
    if is_all_listed and builder.name in _FORMATS_OF_SEPARATE_FILES:
        for split, urls in data_files.items():
            files = [_DataFile(builder, places[url], options.text_column) for url in urls]
            inputs[str(split)] = _input_of_files(files, *names(split))
    else:
        notice(f"{name} cannot be read a file at a time, so it is streamed, and a rerun reads it from its start.")
        for split, rows in builder.as_streaming_dataset().items():
            inputs[str(split)] = _streamed_input(rows, *names(split), options.text_column)
    validation = next((split for split in VALIDATION_NAMES if split in inputs), None)
    splits = {"val" if split == validation else split: [entry] for split, entry in inputs.items()}
    return Source(splits, is_hub=True, revisions=revisions, downloads=hub.downloads if revisions else None)


def open_hub(name: str, subset: str | None, options: ReadOptions, hub: HubOptions) -> Source:
    try:
        return _open(name, subset, options, hub)
    except UserError:
        raise
    except Exception as error:  # `datasets` passes on whatever its many back ends raise.
        raise UserError(
            f"'{name}' cannot be opened as a data set: {first_line(error)}. "
            "Check --dataset and --data_subset, and that the hub can be reached."
        ) from None
