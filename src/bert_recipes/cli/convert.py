"""`convert_dataset.py` and `bert-recipes convert`."""

import codecs
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from bert_recipes.cli.messages import Parser, user_errors
from bert_recipes.console import say
from bert_recipes.corpus.files import ReadOptions
from bert_recipes.corpus.sources import open_source
from bert_recipes.corpus.splits import DEFAULT_VAL_FRACTION
from bert_recipes.errors import UserError

if TYPE_CHECKING:
    from bert_recipes.corpus.writers import ShardFormat

_DEFAULT_LENGTHS = (128, 512)
_EXAMPLES = """examples:
  %(prog)s --dataset my-text/ --out_root my-corpus --tokenizer bert-base-uncased --max_seq_len 128 512
  %(prog)s --dataset c4 --data_subset en --out_root my-copy-c4 --splits train_small val"""


def _parser(prog: str | None) -> Parser:
    parser = Parser(prog=prog, description="Convert text into MDS shards for pre-training.", epilog=_EXAMPLES)
    add = parser.add_argument
    add("--dataset", nargs="+", required=True, help=".txt or .jsonl files (or .gz), folders of them, or one hub id")
    add("--data_subset", help="the subset of a hub data set, such as en")
    add("--out_root", required=True, help="the folder to write to, local or s3://")
    add("--splits", nargs="+", help="train, train_small, val, val_small (default: train val; hub: train_small too)")
    add("--val_fraction", type=float, help=f"held out if there is no validation split (default {DEFAULT_VAL_FRACTION})")
    add("--tokenizer", help="a hub id or a folder; without it the shards hold text")
    add("--max_seq_len", nargs="+", type=int, help="a view is written for each length (default: 128 512)")
    add("--compression", help="for the shards, such as zstd")
    add("--documents", choices=["auto", "line", "block", "file"], default="auto", help="what a document is in a .txt")
    add("--text_column", default=ReadOptions.text_column, help="the JSON key or column that holds the text")
    add("--encoding", default=ReadOptions.encoding, help="of files with no byte-order mark (default: utf-8)")
    add("--concat_tokens", type=int, metavar="N", help="join documents end to end into sequences of N tokens")
    add("--bos_text", help="with --concat_tokens: put before each document")
    add("--eos_text", help="with --concat_tokens: put after each document (default: the tokenizer's separator)")
    add("--no_wrap", action="store_true", help="with --concat_tokens: discard the part of a document that overflows")
    return parser


def _check(args: Namespace) -> None:
    needs = {"max_seq_len": "tokenizer", "concat_tokens": "tokenizer"}
    needs |= dict.fromkeys(("bos_text", "eos_text", "no_wrap"), "concat_tokens")
    for flag, needed in needs.items():
        value = getattr(args, flag)
        if value is not None and value is not False and getattr(args, needed) is None:
            raise UserError(f"--{flag} has no effect without --{needed}. Add that, or leave it out.")
    if args.max_seq_len and args.concat_tokens is not None:
        raise UserError("--max_seq_len and --concat_tokens both set the length. Keep one of them.")
    if args.val_fraction is not None and not 0 < args.val_fraction < 1:
        raise UserError(f"--val_fraction is {args.val_fraction}, but must be above 0 and below 1.")
    try:
        codecs.lookup(args.encoding)
    except LookupError:
        raise UserError(f"--encoding {args.encoding} is unknown. Use a name such as utf-8 or cp1252.") from None


def _shard_format(args: Namespace) -> "ShardFormat":
    from streaming.base.compression import is_compression

    from bert_recipes.corpus.tokenizer import Tokenizer
    from bert_recipes.corpus.writers import Concatenation, ShardFormat

    if args.compression and not is_compression(args.compression):
        raise UserError(f"--compression {args.compression} is unknown. Use zstd, gz, bz2, br or snappy.")
    if not args.tokenizer:
        return ShardFormat(compression=args.compression)
    tokenizer = Tokenizer(args.tokenizer)
    if args.concat_tokens is None:
        return ShardFormat(tokenizer, tuple(sorted({*(args.max_seq_len or _DEFAULT_LENGTHS)})), None, args.compression)
    before, after = (tokenizer.encode_marker(text or "") for text in (args.bos_text, args.eos_text))
    how = Concatenation(args.concat_tokens, before, after if before or after else tokenizer.suffix, not args.no_wrap)
    return ShardFormat(tokenizer, (), how, args.compression)


def main(argv: Sequence[str] | None = None, prog: str | None = None) -> None:
    with user_errors():
        args = _parser(prog).parse_args(argv)
        _check(args)
        root = Path(args.out_root).expanduser()
        options = ReadOptions(args.documents, args.text_column, args.encoding)
        source = open_source(args.dataset, args.data_subset, options, root)
        default_splits = ["train", "train_small", "val"] if source.is_hub else ["train", "val"]
        splits = list(dict.fromkeys("val" if s == "validation" else s for s in args.splits or default_splits))

        from bert_recipes.corpus.convert import convert

        shards = _shard_format(args)
        if is_remote := "://" in args.out_root:
            from bert_recipes.corpus.upload import convert_into_store

            manifest = convert_into_store(
                args.out_root, lambda folder, pause: convert(source, folder, splits, shards, args.val_fraction, pause)
            )
        else:
            manifest = convert(source, root, splits, shards, args.val_fraction)
        for name in splits:
            split = manifest.splits[name]
            views = "".join(f", {v.sequences:,} sequences at {v.max_seq_len}" for v in split.views if v.max_seq_len)
            tokens = "" if split.tokens is None else f", {split.tokens:,} tokens"
            say(f"{name}: {split.documents:,} documents{tokens}{views}")
        key, where = ("data_remote", args.out_root) if is_remote else ("data_local", root)
        say(f"Wrote {where}. Next: bert-recipes train mosaic-bert-small {key}={where}")
