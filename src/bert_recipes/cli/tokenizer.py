"""Implements `bert-recipes tokenizer`, which trains a tokenizer or imports a vocabulary."""

import os
import shutil
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from bert_recipes.cli.messages import Parser, user_errors
from bert_recipes.cli.reading import add_reading_flags, open_dataset, table_settings
from bert_recipes.console import say
from bert_recipes.errors import UserError, first_line

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_INCOMPLETE = ".incomplete"
_DEFAULT_SIZE = 32768
_DEFAULT_SAMPLE_MB = 100
_EXAMPLES = """examples:
  %(prog)s --dataset my-text/ --out my-tokenizer --type unigram --vocab_size 16000
  %(prog)s --import_file vocab.txt --lowercase --strip_accents --out my-tokenizer"""


def _parser(prog: str) -> Parser:
    parser = Parser(prog=prog, description="Train a tokenizer on your text, or import a vocabulary.", epilog=_EXAMPLES)
    add_reading_flags(parser, required=False)
    add = parser.add_argument
    add("--out", required=True, help="a new or empty folder")
    add("--type", choices=["wordpiece", "bpe", "unigram"], help="default: wordpiece; bpe is byte-level")
    add("--vocab_size", type=int, help=f"special tokens included (default {_DEFAULT_SIZE})")
    add("--lowercase", nargs="?", const="default", choices=["default", "turkish"], help="with `turkish`, I becomes ı")
    add("--strip_accents", action="store_true", help="make é and e the same letter")
    add("--sample_mb", type=float, help=f"the most text to train on (default {_DEFAULT_SAMPLE_MB})")
    add("--seed", type=int, help="of the sample (default 0)")
    add("--import_file", help="a vocab.txt or a SentencePiece .model; --dataset is then only for the report")
    return parser


def _check(args: Namespace, out: Path) -> None:
    if not args.dataset and not args.import_file:
        raise UserError("Pass --dataset to train a tokenizer, or --import_file to import one.")
    unused = ["type", "vocab_size"] if args.import_file else []
    if not args.dataset:
        unused += ["sample_mb", "seed", "data_subset", "data_revision", *table_settings(args)]
    for flag in unused:
        if getattr(args, flag) is not None:
            raise UserError(f"--{flag} has no effect on an import. Leave it out.")
    if args.vocab_size is not None and not 0 < args.vocab_size <= 2_000_000:
        raise UserError("--vocab_size must be from 1 to 2000000.")
    if args.sample_mb is not None and not 0 < args.sample_mb < 1e6:
        raise UserError("--sample_mb must be above 0 and below a million. It counts megabytes.")
    if "://" in args.out:
        raise UserError("--out must be a local folder. The converter stores a copy of the tokenizer with the shards.")
    is_taken = out.is_dir() and any(path.name != "lost+found" for path in out.iterdir())
    if out.is_file() or (is_taken and not (out / _INCOMPLETE).exists()):
        raise UserError(f"{out} already exists, and shards or models may depend on it. Use another --out.")
    folder = next(path for path in (out.absolute(), *out.absolute().parents) if path.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise UserError(f"{out} cannot be written, as {folder} takes no new files. Use another --out.")


def _save(tokenizer: "PreTrainedTokenizerFast", out: Path) -> None:
    """`out` may be a mount point, so whole files are moved into it. The one with the vocabulary comes last."""
    from bert_recipes.tokenization.files import save_tokenizer

    try:
        save_tokenizer(tokenizer, out / _INCOMPLETE)
        for path in sorted((out / _INCOMPLETE).iterdir(), key=lambda path: path.name == "tokenizer.json"):
            path.replace(out / path.name)
    except OSError as error:
        raise UserError(f"{out} cannot be written: {first_line(error)}. Make room, or use another --out.") from None
    finally:
        shutil.rmtree(out / _INCOMPLETE, ignore_errors=True)


def _report(out: Path, held_out: Sequence[str]) -> None:
    """Prints how well the saved tokenizer encodes the held-out text, and the next command to run."""
    from bert_recipes.tokenization.tokenizer import Tokenizer

    tokenizer = Tokenizer(str(out))
    encoded = tokenizer.encode(held_out)
    if tokens := sum(map(len, encoded)):
        words = sum(len(text.split()) for text in held_out)
        characters = sum(map(len, held_out))
        unknown = sum(int((ids == tokenizer.unknown_id).sum()) for ids in encoded)
        say(
            f"On {words:,} held-out words: {tokens / words:.2f} tokens per word, {characters / tokens:.2f} characters "
            f"per token, {unknown / tokens:.2%} unknown tokens"
        )
    say(f"Wrote {out}, with {tokenizer.size:,} tokens. Next: bert-recipes convert --tokenizer {out} --dataset ...")


def main(argv: Sequence[str], prog: str) -> None:
    with user_errors():
        args = _parser(prog).parse_args(argv)
        out = Path(args.out).expanduser()
        _check(args, out)
        source = open_dataset(args, out) if args.dataset else None

        from bert_recipes.corpus import tokenizer_sample
        from bert_recipes.tokenization import imported, train

        size = int((args.sample_mb or _DEFAULT_SAMPLE_MB) * 1e6)
        texts, held_out = tokenizer_sample.draw(source, size, args.seed or 0) if source else ([], [])
        folding = train.Folding(args.lowercase, args.strip_accents)
        if args.import_file:
            tokenizer = imported.import_tokenizer(Path(args.import_file).expanduser(), folding, args.encoding, held_out)
        else:
            say(f"Training on {sum(len(text.encode()) for text in texts) / 1e6:.2f} MB, in {len(texts):,} passages")
            kind = args.type or "wordpiece"
            tokenizer = train.train_tokenizer(kind, texts, args.vocab_size or _DEFAULT_SIZE, folding)
        _save(tokenizer, out)
        _report(out, held_out)
