"""`bert-recipes evaluate`."""

import contextlib
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from bert_recipes.cli.export import SOURCES
from bert_recipes.cli.messages import Parser, count, user_errors
from bert_recipes.cli.reading import add_table_flags, table_settings
from bert_recipes.config.finetuning import check_encoding
from bert_recipes.config.load import read_override
from bert_recipes.config.parsing import parse
from bert_recipes.console import print_line
from bert_recipes.errors import UserError
from bert_recipes.readers.files import check_table_settings
from bert_recipes.readers.options import TABLE_SETTINGS, ReadOptions

if TYPE_CHECKING:
    from bert_recipes.evaluation.evaluate import ScorerFactory
    from bert_recipes.evaluation.passages import Stream
    from bert_recipes.evaluation.results import Result
    from bert_recipes.tokenization.tokenizer import Tokenizer

_USUAL_PASSAGES = 500
_MEASURES = ("text", "pairs", "probe", "file")
# Each of these flags needs one of the measures after it.
_SERVES = {
    "split": ("text",),
    "documents": ("text",),
    "limit": ("text", "pairs", "probe"),
    "text_column": ("text", "probe", "file"),
    "text_pair_column": ("probe", "file"),
    "label_column": ("probe", "file"),
    "labels": ("probe",),
    "probe_task": ("probe",),
    "tag_kind": ("probe", "file"),
}
# These flags are keys of a fine-tuning recipe too.
_READER_KEYS = ("text_column", "text_pair_column", "label_column", "encoding", "tag_kind", *TABLE_SETTINGS)


def _parser(prog: str) -> Parser:
    parser = Parser(prog=prog, description="Score models, and print a table with a column for each.")
    add = parser.add_argument
    add("models", nargs="+", metavar="model", help=f"{SOURCES}; random:MODEL is the same with random weights")
    add("--text", nargs="+", action="extend", metavar="PATH", help="files, folders or corpora: loss and word order")
    add(
        "--pairs", nargs="+", action="extend", metavar="FILE", help="minimal pairs with BLiMP's or MultiBLiMP's columns"
    )
    add("--probe", nargs=2, metavar=("TRAIN", "DEV"), help="tagging or classification files, for a linear probe")
    add("--file", help="a labelled file, for a fine-tuned model's metrics")
    add("--json", action="store_true", help="print a line of JSON for each model instead of a table")
    add("--limit", type=count, help=f"the most passages (default: {_USUAL_PASSAGES} a path), pairs and probe rows")
    add("--max_seq_len", type=count, help="the default is 128 for --text, and else the most that a model takes")
    add("--split", help="of a corpus (default: val)")
    add("--documents", choices=["auto", "line", "block", "file"], help="what a document is in a .txt")
    add("--probe_task", choices=["classify", "tag"], help="the default is what the training file shows")
    add("--text_column", help="in the tables and JSON files of --text, --probe and --file")
    add("--text_pair_column")
    add("--label_column")
    add("--labels", nargs="+", help="all of the probe's classes, if TRAIN lacks some")
    add("--tag_kind", choices=["entities", "words"], help="what is scored; the default is what the tags show")
    add("--encoding", help="of the files; the default is UTF-8")
    add("--tokenizer", help="for a checkpoint that has none")
    add("--device", choices=["cpu", "gpu"], help="the default is a GPU if there is one")
    add_table_flags(parser)
    return parser


def _check_flags(args: Namespace) -> None:
    if not any(getattr(args, measure) for measure in _MEASURES):
        raise UserError(f"There is nothing to score. Give {' or '.join(f'--{name}' for name in _MEASURES)}.")
    for flag, measures in _SERVES.items():
        if getattr(args, flag) and not any(getattr(args, measure) for measure in measures):
            raise UserError(f"--{flag} is for {' or '.join(f'--{name}' for name in measures)}. Leave it out.")
    for names in (args.text or [], args.pairs or []):
        if name := next((name for name in names if names.count(name) > 1), None):
            raise UserError(f"{name} is named twice. Name it once.")
    check_encoding(args.encoding or "utf-8")


def _with_keys_as_flags(argv: Sequence[str]) -> list[str]:
    """The readers of labelled files advise a recipe's keys, such as text_column=body. This lets them work here."""
    words, last = [], []
    for word in argv:
        key, equals, _ = word.partition("=")
        if equals and key == "labels":
            last = ["--labels", *parse(list[str], read_override(word)[key], key)]
        elif word == "problem_type=single_label":
            words.append("--probe_task=classify")
        else:
            words.append(f"--{word}" if equals and key in _READER_KEYS else word)
    return [*words, *last]


def _options(args: Namespace) -> ReadOptions:
    stated = (args.documents or "auto", args.text_column or "text", args.encoding or "utf-8")
    return ReadOptions(*stated, **table_settings(args))


def _labelled_files(args: Namespace) -> list[Path]:
    return [Path(name) for name in (*(args.pairs or ()), *(args.probe or ()), args.file) if name]


def _streams(args: Namespace, tokenizer: "Tokenizer") -> "list[Stream]":
    from bert_recipes.evaluation.text_files import files_of, is_corpus, read_corpus, read_files
    from bert_recipes.readers.files import content_kind, file_kind

    options = _options(args)
    corpora = [name for name in args.text if is_corpus(name)]
    files = {name: files_of(name, args.split, bool(corpora)) for name in args.text if name not in corpora}
    kinds = {content_kind(file, options) for own in files.values() for file in own}
    if args.documents and "text" not in kinds:
        raise UserError("--documents is for plain text, and there is none among the files. Leave it out.")
    if args.text_column and not (args.probe or args.file) and kinds <= {"text"}:
        raise UserError("--text_column is for JSON and tables, and there are none among the files. Leave it out.")
    if args.encoding and not (args.probe or args.pairs or args.file or kinds & {"text", "json", "table", "FASTA"}):
        raise UserError("--encoding has no effect on a corpus, or on Parquet and Arrow files. Leave it out.")
    tables = (file for own in files.values() for file in own if file_kind(file) == "table")
    check_table_settings([*tables, *_labelled_files(args)], options)
    limit = args.limit or _USUAL_PASSAGES
    return [
        read_files(name, files[name], options, args.max_seq_len, limit)
        if name in files
        else read_corpus(name, args.split, args.max_seq_len, limit, tokenizer)
        for name in args.text
    ]


def _scorer_factories(args: Namespace, tokenizer: "Tokenizer") -> "list[ScorerFactory]":
    """Reads the data. `tokenizer` is the first model's, for shards that do not come with their own."""
    from bert_recipes.evaluation.evaluate import pair_scorers, probe_scorers, text_scorers
    from bert_recipes.evaluation.linear_probe import read_probe_data
    from bert_recipes.evaluation.minimal_pairs import read_pairs
    from bert_recipes.tasks.catalog import file_scorers

    keys = {key: getattr(args, key) for key in _READER_KEYS if getattr(args, key) is not None}
    if not args.text:
        check_table_settings(_labelled_files(args), _options(args))
    factories: list[ScorerFactory] = []
    if args.text:
        factories.append(partial(text_scorers, _streams(args, tokenizer)))
    if args.pairs:
        pairs = [pair for name in args.pairs for pair in read_pairs(name, _options(args))]
        factories.append(partial(pair_scorers, pairs, args.limit))
    if args.probe:
        train, dev = args.probe
        tagging = None if args.probe_task is None else args.probe_task == "tag"
        data = read_probe_data(train, dev, tagging, labels=args.labels, **keys)
        factories.append(partial(probe_scorers, data, args.limit))
    if args.file:
        factories.append(partial(file_scorers, args.file, keys))
    return factories


def _results(args: Namespace) -> "Iterator[Result]":
    """Yields each model's scores. Every model is checked first, so that a mistake does not show after an hour."""
    import torch

    from bert_recipes.evaluation.evaluate import evaluate_models
    from bert_recipes.training.hardware.cards import prediction_device
    from bert_recipes.training.hardware.tensor_memory import keep_freed_memory

    device = prediction_device(args.device)
    torch.set_flush_denormal(True)  # ALiBi's far attention weights underflow into these slow numbers.
    keep_freed_memory()
    return evaluate_models(args.models, partial(_scorer_factories, args), device, args.tokenizer, args.max_seq_len)


def main(argv: Sequence[str], prog: str) -> None:
    with user_errors():
        args = _parser(prog).parse_intermixed_args(_with_keys_as_flags(argv))
        _check_flags(args)

        from bert_recipes.evaluation.results import as_json, as_tables

        stdout = sys.stdout
        results = []
        with contextlib.redirect_stdout(sys.stderr):
            for result in _results(args):
                results.append(result)
                if args.json:
                    print_line(as_json(result), stdout)
        if not args.json:
            print_line(as_tables(results), stdout)
