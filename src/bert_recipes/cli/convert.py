"""`convert_dataset.py`, which is `bert-recipes convert`, and `bert-recipes merge`."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from bert_recipes.cli.messages import Parser, user_errors
from bert_recipes.cli.reading import add_reading_flags, open_dataset
from bert_recipes.console import say
from bert_recipes.corpus.manifest import Manifest
from bert_recipes.corpus.routing import DEFAULT_VAL_FRACTION, SMALL_SPLITS, Selection
from bert_recipes.corpus.staging import hub_options
from bert_recipes.errors import UserError
from bert_recipes.readers.inputs import Source
from bert_recipes.stores.location import Location

if TYPE_CHECKING:
    from bert_recipes.corpus.writers import ShardFormat

_DEFAULT_LENGTHS = (128, 512)
_EXAMPLES = """examples:
  %(prog)s --dataset my-text/ --out_root my-corpus --tokenizer bert-base-uncased --max_seq_len 128 512
  %(prog)s --dataset c4 --data_subset en --out_root my-copy-c4 --tokenizer bert-base-uncased --splits train_small val
  %(prog)s --out_root my-corpus --add_length 1024"""


def build_parser(prog: str | None) -> Parser:
    parser = Parser(prog=prog, description="Convert text into MDS shards for pre-training.", epilog=_EXAMPLES)
    add_reading_flags(parser, required=False)
    add = parser.add_argument
    add("--out_root", required=True, help="the folder to write to, local or s3://")
    add("--splits", nargs="+", help="train, train_small, val, val_small (default: train val; hub: train_small too)")
    add("--val_fraction", type=float, help=f"held out if there is no validation split (default {DEFAULT_VAL_FRACTION})")
    add("--tokenizer", help="a hub id or a folder; without it the shards hold text")
    add("--max_seq_len", nargs="+", type=int, help="a view is written for each length (default: 128 512)")
    add("--compression", help="for the shards, such as zstd")
    add("--min_length", type=int, metavar="N", help="skip documents of fewer than N characters")
    add("--deduplicate", action="store_true", help="skip exact copies, and training documents that are in validation")
    add("--pack", action="store_true", help="fill samples with several short documents, which never see each other")
    add("--allow_unknown", action="store_true", help="go on though over 5%% of the tokens are unknown")
    add("--workers", type=int, help="threads that tokenize (default: one for each core)")
    add("--part", type=int, metavar="I", help="convert only share I, from 0, for `bert-recipes merge`")
    add("--num_parts", type=int, metavar="N", help="with --part: how many shares there are")
    add("--concat_tokens", type=int, metavar="N", help="join documents end to end into sequences of N tokens")
    add("--bos_text", help="with --concat_tokens: put before each document")
    add("--eos_text", help="with --concat_tokens: put after each document (default: the tokenizer's separator)")
    add("--no_wrap", action="store_true", help="with --concat_tokens: discard the part of a document that overflows")
    add("--skip_disk_check", action="store_true", help="go on though the shards are not expected to fit on the disk")
    add("--add_length", nargs="+", type=int, metavar="N", help="give the finished corpus in --out_root more lengths")
    add(
        "--allow_inexact",
        action="store_true",
        help="with --add_length: go on though documents cannot be read back whole",
    )
    return parser


def _check(args: Namespace) -> None:
    if not args.dataset:
        raise UserError("Pass --dataset to convert text, or --add_length to give a finished corpus another length.")
    needs = dict.fromkeys(("max_seq_len", "concat_tokens", "pack", "allow_unknown"), "tokenizer")
    needs |= {"part": "num_parts", "num_parts": "part", "allow_inexact": "add_length"}
    needs |= dict.fromkeys(("bos_text", "eos_text", "no_wrap"), "concat_tokens")
    for flag, needed in needs.items():
        value = getattr(args, flag)
        if value is not None and value is not False and getattr(args, needed) is None:
            raise UserError(f"--{flag} has no effect without --{needed}. Add that, or leave it out.")
    if args.max_seq_len and args.concat_tokens is not None:
        raise UserError("--max_seq_len and --concat_tokens both set the length. Keep one of them.")
    if args.val_fraction is not None and not 0 < args.val_fraction < 1:
        raise UserError(f"--val_fraction is {args.val_fraction}, but must be above 0 and below 1.")
    if args.pack and args.concat_tokens is not None:
        raise UserError("--pack keeps documents apart, and --concat_tokens joins them. Keep one of them.")
    for flag, least in (("min_length", 0), ("workers", 1), ("num_parts", 1)):
        if getattr(args, flag) is not None and getattr(args, flag) < least:
            raise UserError(f"--{flag} must be at least {least}.")
    if args.num_parts:
        if not 0 <= args.part < args.num_parts:
            raise UserError(f"--part is {args.part}, but {args.num_parts} parts go from 0 to {args.num_parts - 1}.")
        if small := SMALL_SPLITS.keys() & (args.splits or ()):
            raise UserError(f"{min(small)} is made whole, not in parts. Add it to the merged corpus afterwards.")
        if "://" in args.out_root:
            raise UserError("Parts are merged on a disk. Give a local --out_root, and upload the merged corpus.")


def _check_for_hdf5(args: Namespace, source: Source) -> None:
    if not args.tokenizer:
        raise UserError("HDF5 shards hold token ids. Name their vocabulary, as in --tokenizer bert-base-uncased.")
    for flag in ("concat_tokens", "pack", "min_length"):
        if getattr(args, flag):
            raise UserError(f"--{flag} is for text. The sequences of HDF5 shards are kept as they are. Leave it out.")
    if args.max_seq_len and sorted({*args.max_seq_len}) != source.lengths:
        lengths = " and ".join(map(str, source.lengths))
        raise UserError(f"The HDF5 shards give views of their own lengths, {lengths}. Leave out --max_seq_len.")


def _shard_format(args: Namespace) -> "ShardFormat":
    from streaming.base.compression import is_compression

    from bert_recipes.corpus.writers import Concatenation, ShardFormat
    from bert_recipes.tokenization.tokenizer import Tokenizer

    if args.compression and not is_compression(args.compression):
        raise UserError(f"--compression {args.compression} is unknown. Use zstd, gz, bz2, br or snappy.")
    if not args.tokenizer:
        return ShardFormat(compression=args.compression)
    tokenizer = Tokenizer(args.tokenizer)
    if args.concat_tokens is None:
        lengths = tuple(sorted({*(args.max_seq_len or _DEFAULT_LENGTHS)}))
        return ShardFormat(tokenizer, lengths, None, args.compression, args.pack)
    before, after = (tokenizer.encode_marker(text or "") for text in (args.bos_text, args.eos_text))
    how = Concatenation(args.concat_tokens, before, after if before or after else tokenizer.suffix, not args.no_wrap)
    return ShardFormat(tokenizer, (), how, args.compression)


def _print_totals(manifest: Manifest, splits: Sequence[str], where: str) -> None:
    for name, split in ((name, manifest.splits[name]) for name in splits if name in manifest.splits):
        views = "".join(f", {v.sequences:,} sequences at {v.max_seq_len}" for v in split.views if v.max_seq_len)
        tokens = "" if split.tokens is None else f", {split.tokens:,} tokens"
        say(f"{name}: {split.documents:,} documents{tokens}{views}")
    if manifest.part:
        say(f"Wrote {where}. Once all {manifest.part.count} parts are done: bert-recipes merge PART... --out_root DIR")
    else:
        key = "data_remote" if "://" in where else "data_local"
        say(f"Wrote {where}. Next: bert-recipes train mosaic-bert-small {key}={where}")


def _split_names(names: Sequence[str]) -> list[str]:
    return list(dict.fromkeys("val" if name == "validation" else name for name in names))


def _add_lengths(args: Namespace, parser: Parser) -> None:
    used = ("out_root", "add_length", "splits", "allow_inexact", "skip_disk_check")
    for flag, value in vars(args).items():
        if flag not in used and value != parser.get_default(flag):
            raise UserError(f"--{flag} has no effect with --add_length, which reads only the corpus. Leave it out.")
    if "://" in args.out_root:
        raise UserError(
            "--add_length works on a disk. Download the corpus and add the length there. "
            "Then upload the new folders, and manifest.json last."
        )

    from bert_recipes.corpus.lengthen import add_lengths

    root = Path(args.out_root).expanduser()
    splits = _split_names(args.splits or ())
    manifest = add_lengths(root, sorted({*args.add_length}), splits, args.allow_inexact, not args.skip_disk_check)
    _print_totals(manifest, splits or list(manifest.splits), str(root))


def run(args: Namespace, parser: Parser) -> None:
    if args.add_length:
        _add_lengths(args, parser)
        return
    _check(args)
    root = Path(args.out_root).expanduser()
    corpus = Location.of(args.out_root)
    source = open_dataset(args, root, hub_options(corpus))
    if source.lengths:
        _check_for_hdf5(args, source)
    part = (args.part, args.num_parts) if args.num_parts else None
    default_splits = ["train", "train_small", "val"] if source.is_hub and not part else ["train", "val"]
    splits = _split_names(args.splits or default_splits)

    from bert_recipes.corpus.convert import Conversion, convert

    selection = Selection(args.val_fraction, args.min_length or 0, args.deduplicate, part)
    shards = _shard_format(args)
    conversion = Conversion(
        source, splits, shards, selection, args.workers, args.allow_unknown, not args.skip_disk_check
    )
    _print_totals(convert(conversion, args.out_root), splits, str(corpus))


def main(argv: Sequence[str] | None = None, prog: str | None = None) -> None:
    with user_errors():
        parser = build_parser(prog)
        run(parser.parse_args(argv), parser)


def merge(argv: Sequence[str], prog: str) -> None:
    parser = Parser(prog=prog, description="Make one corpus of the parts that `convert --part` wrote.")
    parser.add_argument("parts", nargs="+", metavar="PART", help="each part's --out_root, in any order")
    parser.add_argument("--out_root", required=True, help="a new folder")
    with user_errors():
        args = parser.parse_args(argv)
        if any("://" in name for name in (*args.parts, args.out_root)):
            raise UserError("Parts are merged on a disk. Give local folders, and upload the merged corpus.")

        from bert_recipes.corpus.merge import merge

        root = Path(args.out_root).expanduser()
        manifest = merge([Path(part).expanduser() for part in args.parts], root)
        _print_totals(manifest, list(manifest.splits), str(root))
