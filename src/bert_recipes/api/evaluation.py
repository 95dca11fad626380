"""The `evaluate` command."""

import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from typing_extensions import Unpack

from bert_recipes.api.options import READER_KEYS, Documents, ScoredFileOptions, TableOptions, path_texts
from bert_recipes.api.prediction import flushed_denormals
from bert_recipes.api.signatures import Count, Device, PathLike, PathLikes, command
from bert_recipes.errors import UserError
from bert_recipes.paths import check_labelled_data, check_model, check_text, check_tokenizer

if TYPE_CHECKING:
    from bert_recipes.evaluation.evaluate import ScorerFactory
    from bert_recipes.evaluation.passages import Stream
    from bert_recipes.evaluation.results import Result
    from bert_recipes.readers.options import ReadOptions
    from bert_recipes.tokenization.tokenizer import Tokenizer

_PASSAGES = 500
_BM25 = "bm25"
_MEASURES = ("text", "pairs", "probe", "file")
# Each of these flags needs one of the measures after it.
_NEEDS = {
    "train_file": ("file",),
    "split": ("text",),
    "documents": ("text",),
    "limit": _MEASURES,
    "first_stage": ("file",),
    "depth": ("file",),
    "text_column": ("text", "probe", "file"),
    "text_pair_column": ("probe", "file"),
    "label_column": ("probe", "file"),
    "labels": ("probe",),
    "probe_task": ("probe",),
    "tag_kind": ("probe", "file"),
    "span_offsets": ("probe", "file"),
}


class Scores(list[dict[str, Any]]):
    """Each model's scores, as `evaluate --json` has them. Printing it gives the table that compares the models."""

    table = ""

    def __str__(self) -> str:
        return self.table


@command
def evaluate(
    models: PathLikes,
    *,
    text: PathLikes | None = None,
    pairs: PathLikes | None = None,
    probe: tuple[PathLike, PathLike] | None = None,
    file: PathLike | None = None,
    train_file: PathLike | None = None,
    first_stage: PathLike | None = None,
    depth: Count | None = None,
    details: bool = False,
    limit: Count | None = None,
    max_seq_len: Count | None = None,
    split: str | None = None,
    documents: Documents | None = None,
    probe_task: Literal["classify", "tag"] | None = None,
    labels: Sequence[str] | None = None,
    tokenizer: PathLike | None = None,
    device: Device | None = None,
    on_model: Callable[[dict[str, Any]], None] | None = None,
    **reading: Unpack[ScoredFileOptions],
) -> Scores:
    """Scores models by their loss, word order, minimal pairs, a linear probe or a labelled file.

    Each later model is compared with the first, by the paired difference and its interval.

    Args:
        models: Checkpoints, runs' folders, model folders or hub ids. random:MODEL is the same with random weights.
            With --file, bm25 is a model too.
        text: Files, folders or corpora, for the loss and word order.
        pairs: Files of minimal pairs, with BLiMP's or MultiBLiMP's columns.
        probe: A training and a dev file of tagging or classification, for a linear probe.
        file: A labelled file, for a fine-tuned model's metrics.
        train_file: The rows that the models were trained on, for --file: it is scored without them, and the
            linear baseline learns from them. A run knows its own.
        first_stage: What a reranker reranks: bm25, which is the default, or an embedder.
        depth: How many of its results. The default is 30.
        details: Also show the scores by stream, length, paradigm and class, and the counts. The JSON always has them.
        limit: The most passages, pairs, probe rows and queries. The default is {_PASSAGES} passages a path.
        max_seq_len: The default is 128 for --text, and else the most that a model takes.
        split: The split of a corpus. The default is val.
        documents: What a document is in a .txt.
        probe_task: The default is what the training file shows.
        labels: All of the probe's classes, if its training file lacks some.
        tokenizer: The tokenizer of a checkpoint that has none.
        device: The default is a GPU if there is one.
        on_model: Gets each model's scores as soon as they are known.

    Returns:
        A dict for each model, as `--json` prints them.
    """
    flags = {name: value for name, value in {**locals(), **reading}.items() if value is not None}
    _check_flags(flags)
    _check_paths(flags)

    from bert_recipes.evaluation.results import as_json
    from bert_recipes.evaluation.tables import as_tables
    from bert_recipes.training.hardware.cards import prediction_device
    from bert_recipes.training.hardware.memory import keep_freed_memory

    place = prediction_device(device)
    keep_freed_memory()
    results: list[Result] = []
    scores = Scores()
    with flushed_denormals():
        for result in _results(flags, place):
            if results:
                result.compare_with(results[0])
            results.append(result)
            scores.append(json.loads(as_json(result)))
            if on_model:
                on_model(scores[-1])
    scores.table = as_tables(results, details)
    return scores


def _results(flags: dict[str, Any], device: str) -> "Iterator[Result]":
    """Yields each model's scores. BM25 and a linear model are no encoders, so they have only those of `--file`."""
    from bert_recipes.evaluation.evaluate import evaluate_models
    from bert_recipes.tasks.file_scoring import FileScorers
    from bert_recipes.tasks.linear import is_linear_export

    names, keys = flags["models"], {key: flags[key] for key in READER_KEYS if key in flags}
    scorers, linear, has_only_file = None, {}, flags.keys() & _MEASURES == {"file"}
    reranking: dict[str, Any] = {key: flags[key] for key in ("first_stage", "depth") if key in flags}
    if "file" in flags:
        most = flags.get("limit") if has_only_file else None
        scorers = FileScorers(flags["file"], keys, names, flags.get("train_file"), reranking, most, device)
    if scorers and has_only_file:
        linear = {name: scorers.score_linear(name) for name in names if is_linear_export(name)}
        linear |= {_BM25: scorers.score_bm25()} if _BM25 in names else {}
    encoders = [name for name in names if name not in linear]
    factories = partial(_scorer_factories, flags, scorers)
    options = flags.get("tokenizer"), flags.get("max_seq_len"), flags.get("device") != "gpu"
    results = evaluate_models(encoders, factories, device, *options)
    first = [*itertools.islice(results, 1)]  # All scorers are built by then.
    if reranking and scorers and not scorers.has_reranker:
        raise UserError(f"--{next(iter(reranking))} is for rerankers, and no model is one. Leave it out.")
    results = itertools.chain(first, results)
    for name in names:
        yield linear.get(name) or next(results)


def _check_flags(flags: dict[str, Any]) -> None:
    """Refuses flags that would have no effect. `flags` has those that are given."""
    from bert_recipes.labelled.options import check_encoding

    if not flags.keys() & _MEASURES:
        raise UserError(f"There is nothing to score. Give {' or '.join(f'--{name}' for name in _MEASURES)}.")
    for flag, measures in _NEEDS.items():
        if flag in flags and not flags.keys() & measures:
            raise UserError(f"--{flag} is for {' or '.join(f'--{name}' for name in measures)}. Leave it out.")
    for names in (flags.get("text", []), flags.get("pairs", [])):
        if name := next((name for name in names if names.count(name) > 1), None):
            raise UserError(f"{name} is named twice. Name it once.")
    check_encoding(flags.get("encoding", "utf-8"))


def _check_paths(flags: dict[str, Any]) -> None:
    if _BM25 in flags["models"] and flags.keys() & _MEASURES != {"file"}:
        raise UserError("bm25 only ranks documents. Give it just --file, or write ./bm25 for a folder of that name.")
    for name in (*flags["models"], flags.get("first_stage", _BM25)):
        if name != _BM25 and (source := name.removeprefix("random:")):
            check_model(source)
    check_tokenizer(flags.get("tokenizer"))
    for name in flags.get("text", ()):
        check_text(name)
    for name in _labelled_files(flags):
        check_labelled_data(name)


def _labelled_files(flags: dict[str, Any]) -> list[str]:
    return [
        *flags.get("pairs", ()),
        *flags.get("probe", ()),
        *path_texts(flags.get("file")),
        *path_texts(flags.get("train_file")),
    ]


def _read_options(flags: dict[str, Any]) -> "ReadOptions":
    from bert_recipes.readers.options import ReadOptions

    names = ("documents", "text_column", "encoding", *TableOptions.__annotations__)
    return ReadOptions(**{name: flags[name] for name in names if name in flags})


def _streams(flags: dict[str, Any], tokenizer: "Tokenizer") -> "list[Stream]":
    """Reads a sample of each path in `text`."""
    from bert_recipes.evaluation.text_files import files_of, is_corpus, read_corpus, read_files
    from bert_recipes.readers.files import check_table_settings, content_kind, file_kind

    options, labelled = _read_options(flags), _labelled_files(flags)
    split, length, limit = flags.get("split"), flags.get("max_seq_len"), flags.get("limit", _PASSAGES)
    corpora = [name for name in flags["text"] if is_corpus(name)]
    files = {name: files_of(name, split, bool(corpora)) for name in flags["text"] if name not in corpora}
    all_files = [file for found in files.values() for file in found]
    kinds = {content_kind(file, options) for file in all_files}
    if "documents" in flags and "text" not in kinds:
        raise UserError("--documents is for plain text, and there is none among the files. Leave it out.")
    if "text_column" in flags and not flags.keys() & {"probe", "file"} and kinds <= {"text"}:
        raise UserError("--text_column is for JSON and tables, and there are none among the files. Leave it out.")
    if "encoding" in flags and not (labelled or kinds & {"text", "json", "table", "FASTA"}):
        raise UserError("--encoding has no effect on a corpus, or on Parquet and Arrow files. Leave it out.")
    check_table_settings([*(file for file in all_files if file_kind(file) == "table"), *map(Path, labelled)], options)
    return [
        read_files(name, files[name], options, length, limit)
        if name in files
        else read_corpus(name, split, length, limit, tokenizer)
        for name in flags["text"]
    ]


def _scorer_factories(
    flags: dict[str, Any], of_file: "ScorerFactory | None", tokenizer: "Tokenizer"
) -> "list[ScorerFactory]":
    """Reads the data. `tokenizer` is the first model's, for shards that do not come with their own."""
    from bert_recipes.evaluation.evaluate import pair_scorers, probe_scorers, text_scorers
    from bert_recipes.evaluation.linear_probe import read_probe_data
    from bert_recipes.evaluation.minimal_pairs import read_pairs
    from bert_recipes.readers.files import check_table_settings

    keys = {key: flags[key] for key in READER_KEYS if key in flags}
    options, limit = _read_options(flags), flags.get("limit")
    factories: list[ScorerFactory] = []
    if "text" in flags:
        factories.append(partial(text_scorers, _streams(flags, tokenizer)))
    else:
        check_table_settings(map(Path, _labelled_files(flags)), options)
    if "pairs" in flags:
        pairs = [pair for name in flags["pairs"] for pair in read_pairs(name, options)]
        factories.append(partial(pair_scorers, pairs, limit))
    if "probe" in flags:
        train, dev = flags["probe"]
        tagging = flags["probe_task"] == "tag" if "probe_task" in flags else None
        data = read_probe_data(train, dev, tagging, labels=flags.get("labels"), **keys)
        factories.append(partial(probe_scorers, data, limit))
    return [*factories, of_file] if of_file else factories
