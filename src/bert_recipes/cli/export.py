"""`bert-recipes export`."""

from collections.abc import Sequence

from bert_recipes.cli.messages import Parser, user_errors
from bert_recipes.errors import UserError

SOURCES = "a checkpoint, a run's folder, a model folder or a hub id"


def main(argv: Sequence[str], prog: str) -> None:
    parser = Parser(prog=prog, description="Write a Hugging Face folder, load it again, and compare its outputs.")
    parser.add_argument("checkpoint", help=SOURCES)
    parser.add_argument("out", help="a new or empty folder")
    parser.add_argument("--onnx", action="store_true", help="add model.onnx, checked with onnxruntime")
    parser.add_argument("--gguf", action="store_true", help="add model.gguf for llama.cpp, of a ModernBERT embedder")
    parser.add_argument("--tokenizer", help="for a checkpoint that has none")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier export, here and on the hub")
    add = parser.add_argument_group("publishing").add_argument
    add("--push_to_hub", metavar="REPO", help="also upload it to this repository, which is private if it is new")
    add("--public", action="store_true", help="upload to a public repository")
    add("--language", nargs="+", default=(), metavar="CODE", help="for the model card, such as nb or tr")
    add("--license", "--licence", help="for the model card: the hub's name for it, such as apache-2.0")
    add("--corpus", help="for the model card: a sentence on the training text")
    add("--scores", metavar="FILE", help="for the model card: the output of `evaluate --json`")
    with user_errors():
        args = parser.parse_args(argv)
        if args.public and not args.push_to_hub:
            raise UserError("--public has no effect without --push_to_hub. Leave it out.")

        from bert_recipes.inference.card import Facts
        from bert_recipes.inference.export import export, local_folder
        from bert_recipes.inference.publishing import Repository

        facts = Facts(args.language, args.license, args.corpus, args.scores)
        repository = Repository(args.push_to_hub, args.public, args.overwrite) if args.push_to_hub else None
        out = local_folder(args.out)
        export(args.checkpoint, out, args.tokenizer, args.onnx, args.overwrite, facts, repository, args.gguf)
