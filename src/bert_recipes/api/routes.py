"""The `auto` command. Its runs have processes of their own, so a script needs `if __name__ == "__main__":`."""

import os
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from typing_extensions import Unpack

from bert_recipes.api.corpora import convert, tokenizer
from bert_recipes.api.models import adapt
from bert_recipes.api.options import (
    DatasetOptions,
    Documents,
    TableOptions,
    as_overrides,
    open_dataset,
    path_text,
    path_texts,
)
from bert_recipes.api.outcomes import Stopped
from bert_recipes.api.signatures import Device, PathLike, PathLikes, Positive, command
from bert_recipes.console import say
from bert_recipes.errors import UserError
from bert_recipes.paths import check_file, check_model, is_hub_id
from bert_recipes.stores import is_remote

if TYPE_CHECKING:
    from bert_recipes.readers.inputs import Source

# These flags are keys of a fine-tuning recipe too.
LABELLED_KEYS = (
    *("text_column", "text_pair_column", "label_column", "label_separator", "problem_type", "tag_kind", "encoding"),
    "span_offsets",
    *TableOptions.__annotations__,
)
# The readers of raw text advise the flags of `convert`. Here they have these names.
_RAW_FLAGS = {"--dataset": "--text", "--text_column": "--raw_column", "--encoding": "--raw_encoding"}
_TABLE_FLAG = re.compile(f"--({'|'.join(TableOptions.__annotations__)})")


def _seconds(budget: str) -> float:
    from bert_recipes.options import Duration

    try:
        duration = Duration.parse(budget)
    except ValueError:
        duration = None
    if not (duration and duration.unit == "sec" and duration.value):
        raise UserError(f"--budget is '{budget}', but must be a time, such as 90s, 30m or 2h.")
    return float(duration.value)


def _raw_text(text: PathLikes, reading: DatasetOptions, out: Path) -> "Source":
    """Opens the text and reads each file's start, so that a mistake shows at once, and in this command's flags."""
    try:
        if hub := next(filter(is_hub_id, path_texts(text)), None):
            raise UserError(f"--dataset: {hub} does not exist. Give files or folders on this machine.")
        source = open_dataset(text, reading, out)
        if source.lengths:
            raise UserError("--dataset names HDF5 shards, which hold token ids. Name the text itself.")
        for entry in source.splits["train"]:
            next(entry.documents(), None)
        return source
    except UserError as error:
        message = re.sub(r"--\w+", lambda flag: _RAW_FLAGS.get(flag[0], flag[0]), str(error))
        fix = " Here, that flag is for the labelled files, so save this one as JSON Lines."
        raise UserError(message + fix * bool(_TABLE_FLAG.search(message))) from None


@command
def auto(
    *,
    train_file: PathLike,
    out: PathLike,
    eval_file: PathLike | None = None,
    test_file: PathLike | None = None,
    text: PathLikes | None = None,
    models: PathLikes | None = None,
    budget: str = "30m",
    max_milliseconds: Positive | None = None,
    task: Literal["classify", "tag"] | None = None,
    device: Device | None = None,
    text_column: str | None = None,
    text_pair_column: str | None = None,
    label_column: Sequence[str] | None = None,
    label_separator: str | None = None,
    labels: Sequence[str] | None = None,
    problem_type: Literal["single_label", "multi_label", "regression"] | None = None,
    tag_kind: Literal["entities", "words"] | None = None,
    span_offsets: Literal["characters", "utf-16", "crlf", "utf-16-crlf", "lf", "utf-8"] | None = None,
    encoding: str | None = None,
    documents: Documents | None = None,
    raw_column: str | None = None,
    raw_encoding: str | None = None,
    **tables: Unpack[TableOptions],
) -> dict[str, Any]:
    """Finds the best small model for your labelled rows, within a time budget.

    It tries a linear model, published encoders, an encoder from scratch and a student of the best, and exports the
    winner to OUT/model. The same command goes on after a kill.

    Args:
        train_file: Labelled texts, or words with their tags.
        out: A new or empty folder.
        eval_file: The rows that choose among the routes. The default is 15% of --train_file.
        test_file: Rows that are scored once, at the end, and choose nothing.
        text: Raw text in your language: files, folders and patterns.
        models: Published encoders to try: hub ids, model folders or runs. The default is four multilingual ones.
        budget: The time for all of it, such as 90s, 30m or 2h.
        max_milliseconds: The winner must answer one text within this, on this machine's CPU.
        task: The default is what the training file shows.
        device: The default is a GPU if there is one.
        text_column: The texts' column in the labelled files. The default is found by its name.
        text_pair_column: The second texts' column.
        label_column: The labels' column, or several columns of 0 and 1.
        label_separator: What stands between several labels in one cell.
        labels: All labels' names. Numbers in the files index this list.
        problem_type: The default is what the labels show.
        tag_kind: What is scored. The default is what the tags show.
        span_offsets: How character spans count. The default is the way by which they fit the words.
        encoding: That of the labelled files. The default is UTF-8.
        documents: What a document is in a .txt of --text.
        raw_column: The JSON key or column that holds the text, in --text.
        raw_encoding: That of --text. The default is UTF-8.

    Returns:
        The content of results.json.
    """
    stated = {**locals(), **tables}
    began, seconds, folder = time.monotonic(), _seconds(budget), Path(out).expanduser()
    if is_remote(os.fspath(out)):
        raise UserError(f"{out} is no local folder. Name one as --out, on a disk that outlasts the machine.")
    if not text and (
        flag := next((name for name in ("documents", "raw_column", "raw_encoding") if stated[name]), None)
    ):
        raise UserError(f"--{flag} has no effect without --text. Leave it out.")
    for file in filter(None, (train_file, eval_file, test_file)):
        check_file(os.fspath(file))
    for model in path_texts(models):
        check_model(model)
    reading: Any = {"split_by_name": "no", "documents": documents, "text_column": raw_column, "encoding": raw_encoding}
    reading = {key: value for key, value in reading.items() if value}
    source = _raw_text(text, reading, folder) if text else None

    from bert_recipes.api.prediction import flushed_denormals
    from bert_recipes.api.ranks import train_as_rank
    from bert_recipes.labelled.options import LabelledOptions
    from bert_recipes.routes.auto import Request, search
    from bert_recipes.routes.rows import read_splits
    from bert_recipes.routes.steps import Signalled, Steps
    from bert_recipes.supervision.endings import GO_ON

    keys = {key: stated[key] for key in (*LABELLED_KEYS, "labels") if stated.get(key) is not None}
    options = LabelledOptions(os.fspath(train_file), path_text(eval_file), **keys)
    splits = read_splits(options, path_text(test_file), task)
    request = Request(folder, seconds, splits, source, path_texts(models), max_milliseconds, device)
    steps = Steps(folder, {"adapt": adapt, "convert": convert, "tokenizer": tokenizer}, train_as_rank, as_overrides)
    try:
        with flushed_denormals():
            return search(request, steps, began)
    except Signalled as signalled:
        say(f"Stopped. {GO_ON}")
        raise Stopped(128 + signalled.number) from None
