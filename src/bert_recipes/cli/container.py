"""Starts the container. `train` and `serve` alone are SageMaker's calls. An unknown first word is run as a program."""

import os
import sys

from bert_recipes.cli import serve
from bert_recipes.cli.main import main
from bert_recipes.cli.messages import user_errors
from bert_recipes.errors import UserError
from bert_recipes.sagemaker.hosting import serve_arguments


def enter(arguments: list[str]) -> None:
    match arguments:
        case ["train"]:
            main(["sagemaker", "train"])
        case ["serve"]:
            with user_errors():
                serve.main(serve_arguments(), "bert-recipes serve", is_hosted=True)
        case [] | ["train" | "serve" | "--help", *_]:
            main(arguments or ["--help"])
        case _:
            with user_errors():
                try:
                    os.execvp(arguments[0], arguments)
                except OSError as error:
                    raise UserError(
                        f"'{arguments[0]}' cannot be run: {error.strerror}. Try `bert-recipes {arguments[0]}`."
                    ) from None


if __name__ == "__main__":
    enter(sys.argv[1:])
