"""The command that cleans a crawl."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from typing_extensions import Unpack

from bert_recipes.api.options import DatasetOptions, open_dataset, path_texts
from bert_recipes.api.signatures import Count, PathLike, PathLikes, command
from bert_recipes.errors import UserError
from bert_recipes.executors.executor import Executor, ExecutorName, require_extra
from bert_recipes.stores import is_remote


@command
def clean(
    dataset: PathLikes,
    out: PathLike,
    *,
    language: Sequence[str] | None = None,
    exclude: PathLikes | None = None,
    skip: Sequence[Literal["lines", "broken", "copies", "addresses"]] | None = None,
    allow_most: Sequence[Literal["lines", "broken", "language", "exclude", "copies"]] | None = None,
    executor: ExecutorName = "local",
    workers: Count | None = None,
    **reading: Unpack[DatasetOptions],
) -> dict[str, Any]:
    """Removes copies, repeated lines, broken and foreign text from a crawl, and masks addresses.

    Args:
        dataset: Files, folders and patterns, or the id of one hub data set. They are never changed.
        out: A new or empty folder. It is an input for `tokenizer` and `convert`.
        language: The codes of the languages to keep, such as tr. Without it, all are kept.
        exclude: Labelled files, BEIR folders or plain text, whose sentences must not be in the result.
        skip: Steps to leave out.
        allow_most: Steps that may remove over half of the text.
        executor: Where the tasks run.
        workers: The most tasks at a time. The default is one for each core of the machine or the cluster.

    Returns:
        The report, which is also in `.report.json` in that folder.
    """
    if is_remote(os.fspath(out)):
        raise UserError("--out must be a folder on a disk. `convert` can then write the corpus to an object store.")
    absent = {*(skip or ()), *(["language"] * (not language)), *(["exclude"] * (not exclude))}
    if idle := absent.intersection(allow_most or ()):
        raise UserError(f"--allow_most {min(idle)} has no effect, as that step does not run. Leave it out.")
    runner = Executor(executor, workers)
    require_extra("clean", "py3langid")

    from bert_recipes.cleaning import clean as cleaning
    from bert_recipes.cleaning.excluded import read_excluded
    from bert_recipes.cleaning.folder import check_is_free, earlier_revisions
    from bert_recipes.cleaning.languages import labels_for
    from bert_recipes.readers.folders import CLEANING
    from bert_recipes.readers.inputs import HubOptions

    check_is_free(folder := Path(out).expanduser())
    labels = labels_for(language) if language else frozenset()
    hub = HubOptions(earlier_revisions=lambda: earlier_revisions(folder), downloads=folder / CLEANING / "downloads")
    source = open_dataset(dataset, reading, folder, hub)
    excluded = read_excluded(path_texts(exclude), folder) if exclude else None
    return cleaning.clean(cleaning.Cleaning(source, labels, excluded, skip or (), allow_most or (), runner), folder)
