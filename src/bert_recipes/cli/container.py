"""Starts the container. `train` and `serve` alone are SageMaker's calls. An unknown first word is run as a program."""

import os
import sys

import bert_recipes
from bert_recipes.api.outcomes import exit_on_errors
from bert_recipes.cli.main import main
from bert_recipes.cli.parsing import CommandParser
from bert_recipes.errors import UserError
from bert_recipes.sagemaker.container import check_hosted_gpu, serve_arguments


def _serve_on_sagemaker() -> None:
    parser = CommandParser(bert_recipes.serve, "bert-recipes serve")
    args = parser.parse(serve_arguments())
    check_hosted_gpu(args.device)
    parser.call(args)


def _run_program(arguments: list[str]) -> None:
    try:
        os.execvp(arguments[0], arguments)
    except OSError as error:
        name = arguments[0]
        raise UserError(f"'{name}' cannot be run: {error.strerror}. Try `bert-recipes {name}`.") from None


def enter(arguments: list[str]) -> None:
    with exit_on_errors():
        match arguments:
            case ["train"]:
                main(["sagemaker", "train"])
            case ["serve"]:
                _serve_on_sagemaker()
            case [] | ["train" | "serve" | "--help", *_]:
                main(arguments or ["--help"])
            case _:
                _run_program(arguments)


if __name__ == "__main__":
    enter(sys.argv[1:])
