"""`bert-recipes export`."""

from collections.abc import Sequence

from bert_recipes.cli.messages import Parser, user_errors

SOURCES = "a checkpoint, a run's folder, a model folder or a hub id"


def main(argv: Sequence[str], prog: str) -> None:
    parser = Parser(prog=prog, description="Write a Hugging Face folder, load it again, and compare its outputs.")
    parser.add_argument("checkpoint", help=SOURCES)
    parser.add_argument("out", help="a new or empty folder")
    parser.add_argument("--onnx", action="store_true", help="add model.onnx, checked with onnxruntime")
    parser.add_argument("--tokenizer", help="for a checkpoint that has none")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier export")
    with user_errors():
        args = parser.parse_args(argv)

        from bert_recipes.inference.export import export, local_folder

        export(args.checkpoint, local_folder(args.out), args.tokenizer, args.onnx, args.overwrite)
