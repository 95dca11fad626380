"""Defines the flags that say what text to read, which several commands share."""

import io
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

from bert_recipes.errors import UserError
from bert_recipes.readers.files import READABLE
from bert_recipes.readers.inputs import HubOptions, Source
from bert_recipes.readers.options import DELIMITERS, TABLE_SETTINGS, ReadOptions
from bert_recipes.readers.sources import open_source


def _line_number(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError("must be a line's number, or 0 for no header")
    return int(text)


def add_table_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("tables", "needed only where a file can be read in two ways").add_argument
    add("--delimiter", choices=DELIMITERS)
    add("--header_line", type=_line_number, help="counted from 1; 0 means that there is no header")
    add("--quotes", choices=["csv", "text"], help="whether quote marks enclose cells, or are text")
    add("--sheet", help="of an .xlsx file")


def table_settings(args: Namespace) -> dict[str, Any]:
    """Returns those of the flags for tables that are given."""
    return {name: getattr(args, name) for name in TABLE_SETTINGS if getattr(args, name) is not None}


def add_reading_flags(parser: ArgumentParser, required: bool) -> None:
    add = parser.add_argument
    add("--dataset", nargs="+", required=required, help=f"files, folders and patterns of {READABLE}; or one hub id")
    add("--data_subset", help="the subset of a hub data set, such as en")
    add("--data_revision", help="the branch, tag or commit of a hub data set (default: the newest, then the same)")
    add("--documents", choices=["auto", "line", "block", "file"], default="auto", help="what a document is in a .txt")
    add("--text_column", default=ReadOptions.text_column, help="the JSON key or column that holds the text")
    add("--encoding", default=ReadOptions.encoding, help="of files with no byte-order mark (default: utf-8)")
    add_table_flags(parser)


def open_dataset(args: Namespace, out: Path, hub: HubOptions | None = None) -> Source:
    """Opens the source that the flags name. The folder `out` is skipped if it lies inside an input folder."""
    try:
        io.TextIOWrapper(io.BytesIO(), args.encoding)
    except LookupError:
        raise UserError(f"--encoding {args.encoding} is unknown. Use a name such as utf-8 or cp1252.") from None
    options = ReadOptions(args.documents, args.text_column, args.encoding, **table_settings(args))
    hub = replace(hub or HubOptions(), revision=args.data_revision)
    return open_source(args.dataset, args.data_subset, options, out, hub)
