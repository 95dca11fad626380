"""`bert-recipes adapt`."""

from argparse import Namespace
from collections.abc import Sequence

from bert_recipes.cli.export import SOURCES
from bert_recipes.cli.messages import Parser, count, user_errors
from bert_recipes.cli.reading import add_reading_flags, open_dataset
from bert_recipes.errors import UserError
from bert_recipes.readers.options import TABLE_SETTINGS

_CHANGES = ("tokenizer", "add_tokens", "max_positions", "layers")
_READING_FLAGS = ("data_subset", "data_revision", "documents", "text_column", "encoding", *TABLE_SETTINGS)
_EXAMPLES = """examples:
  %(prog)s FacebookAI/xlm-roberta-base norwegian-start --tokenizer my-tokenizer --dataset my-text/
  %(prog)s google-bert/bert-base-cased clinical-start --add_tokens 2000 --dataset notes/ --max_positions 2048
  %(prog)s runs/encoder-base student --layers 4"""


def _parser(prog: str) -> Parser:
    description = "Give a trained model another vocabulary, more positions or fewer layers."
    parser = Parser(prog=prog, description=description, epilog=_EXAMPLES)
    add = parser.add_argument
    add("model", help=SOURCES)
    add("out", help="a new or empty folder")
    add("--tokenizer", metavar="DIR", help="move the model to this tokenizer")
    add("--add_tokens", type=count, metavar="N", help="add the N words of --dataset that save the most tokens")
    add("--max_positions", type=count, metavar="N", help="extend the position table to N tokens")
    add("--layers", type=count, metavar="N", help="keep N layers, evenly spread")
    add("--overwrite", action="store_true", help="replace an earlier result")
    add_reading_flags(parser, required=False)
    return parser


def _check(args: Namespace, parser: Parser) -> None:
    if not any(getattr(args, name) for name in _CHANGES):
        raise UserError(f"There is nothing to change. Give {' or '.join(f'--{name}' for name in _CHANGES)}.")
    if args.add_tokens and not args.dataset:
        raise UserError("--add_tokens takes its words from your text. Name that with --dataset.")
    for name in _READING_FLAGS:
        if not args.dataset and getattr(args, name) != parser.get_default(name):
            raise UserError(f"--{name} has no effect without --dataset. Leave it out.")


def main(argv: Sequence[str], prog: str) -> None:
    parser = _parser(prog)
    with user_errors():
        args = parser.parse_args(argv)
        _check(args, parser)

        from bert_recipes.adapting.adapt import Changes, adapt
        from bert_recipes.inference.export import local_folder

        out = local_folder(args.out)
        text = open_dataset(args, out) if args.dataset else None
        adapt(args.model, out, Changes(*(getattr(args, name) for name in _CHANGES)), text, args.overwrite)
