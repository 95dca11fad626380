"""`bert-recipes predict`."""

import contextlib
import json
import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from bert_recipes.cli.export import SOURCES
from bert_recipes.cli.messages import Parser, count, user_errors
from bert_recipes.cli.reading import add_table_flags, table_settings
from bert_recipes.console import notice, print_line
from bert_recipes.errors import UserError
from bert_recipes.readers.options import TABLE_SETTINGS, ReadOptions
from bert_recipes.readers.records import storable

if TYPE_CHECKING:
    from bert_recipes.inference.predictor import Predictor

_TEXTS_AT_ONCE = 2048


def add_model_flags(parser: Parser) -> None:
    add = parser.add_argument
    add(
        "--task",
        help="fill-mask, classify, tag, answer, summarize, embed, or a class; the default is what its head is for",
    )
    add("--tokenizer", help="for a checkpoint that has none")
    add("--batch_size", type=count, default=32)
    add("--max_seq_len", type=count, help="the default is what it was fine-tuned at, or the most that it takes")
    add("--device", choices=["cpu", "gpu"], help="the default is a GPU if there is one")


def load_predictor(args: Namespace) -> "Predictor":
    import torch

    from bert_recipes.encoders.loading import restore
    from bert_recipes.tasks.catalog import predictor_for
    from bert_recipes.training.hardware.cards import prediction_device

    device = prediction_device(args.device)
    torch.set_flush_denormal(True)  # ALiBi's far attention weights underflow into these slow numbers.
    with contextlib.redirect_stdout(sys.stderr):
        trained = restore(args.checkpoint, args.tokenizer)
        return predictor_for(trained, args.task)(trained, device, args.batch_size, args.max_seq_len)


def _parser(prog: str) -> Parser:
    parser = Parser(prog=prog, description="Fill masks, classify, tag, answer questions, summarize or embed.")
    add = parser.add_argument
    add("checkpoint", help=SOURCES)
    add("texts", nargs="*", default=[], metavar="text", help="write [MASK] for a word to fill in")
    add("--pair", "--context", action="append", help="a text's second text, or a question's context; one for each")
    add("--file", help="a text a line (- for stdin), or CSV, TSV, .xlsx, JSON Lines or Parquet")
    add("--text_column", help="in --file; the default is found by its name")
    add("--text_pair_column")
    add("--encoding", help="of --file; the default is UTF-8")
    add("--top_k", type=count, help="the number of candidates or classes to show")
    add("--json", action="store_true", help="print a line of JSON for each input instead of a table")
    add_model_flags(parser)
    add_table_flags(parser)
    return parser


def _check_inputs(args: Namespace) -> None:
    if bool(args.texts) == bool(args.file):
        raise UserError("Give either texts as arguments, or --file.")
    is_table = args.file not in (None, "-")
    for flag in ("text_column", "text_pair_column", "encoding", *TABLE_SETTINGS):
        if getattr(args, flag) is not None and not is_table:
            raise UserError(f"--{flag} is for a --file. Leave it out.")
    if args.pair and len(args.pair) != len(args.texts):
        raise UserError("Give one --pair for each text among the arguments.")


def _texts(args: Namespace, predictor: "Predictor") -> list[tuple[str, ...]]:
    if args.file not in (None, "-"):
        from bert_recipes.data.inputs import encode_texts
        from bert_recipes.labelled.sources import read_texts
        from bert_recipes.tokenization.tokenizer import show_first

        options = ReadOptions(encoding=args.encoding or "utf-8", **table_settings(args))
        with contextlib.redirect_stdout(sys.stderr):
            texts = read_texts(args.file, options, args.text_column, args.text_pair_column, predictor.columns)
            for first in encode_texts(predictor.tokenizer, texts[:1], predictor.longest):
                show_first(predictor.tokenizer, first.ids)
        return texts
    if args.file:
        return [(storable(line.strip()),) for line in sys.stdin if line.strip()]
    if len(args.texts) == 1 and os.path.isfile(args.texts[0]):  # noqa: PTH113 (Path raises on a long text.)
        notice(f"'{args.texts[0]}' is taken as a text. To read that file, pass --file.")
    return [tuple(map(storable, text)) for text in zip(args.texts, *filter(None, [args.pair]), strict=True)]


def _as_json(keys: Sequence[str], text: Sequence[str], result: Any) -> str:
    line = {**dict(zip(keys, text, strict=False)), "prediction": result}
    return json.dumps(line, ensure_ascii=(sys.stdout.encoding or "").lower() != "utf-8")


def main(argv: Sequence[str], prog: str) -> None:
    with user_errors():
        args = _parser(prog).parse_intermixed_args(argv)
        _check_inputs(args)
        predictor = load_predictor(args)
        texts = _texts(args, predictor)

        from bert_recipes.inference.predictor import as_table

        results = (
            result
            for start in range(0, len(texts), _TEXTS_AT_ONCE)
            for result in predictor(texts[start : start + _TEXTS_AT_ONCE], args.top_k, first=start + 1)
        )
        if args.json:
            for text, result in zip(texts, results, strict=True):
                print_line(_as_json(predictor.input_keys, text, result), sys.stdout)
        elif texts:
            print_line(as_table(predictor, texts, results), sys.stdout)
        if predictor.rows_cut:
            notice(f"{predictor.rows_cut:,} input(s) were cut to {predictor.longest} tokens. See --max_seq_len.")
