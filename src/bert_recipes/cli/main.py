"""Runs the `bert-recipes` command, by handing its arguments to a subcommand."""

import sys
from collections.abc import Sequence

from bert_recipes import __version__
from bert_recipes.cli import (
    adapt,
    benchmark,
    convert,
    doctor,
    evaluate,
    export,
    glue,
    plan,
    predict,
    report,
    sagemaker,
    serve,
    suite,
    sweep,
    tokenizer,
    train,
)
from bert_recipes.cli.messages import Parser, user_errors
from bert_recipes.errors import UserError, suggest

_COMMANDS = {
    "tokenizer": (tokenizer.main, "train a tokenizer on your text, or import a vocabulary"),
    "convert": (convert.main, "turn text into MDS shards"),
    "merge": (convert.merge, "join the parts of a conversion that several machines shared"),
    "adapt": (adapt.main, "give a trained model your vocabulary, more positions or fewer layers"),
    "doctor": (doctor.main, "check this machine's card, driver and kernels, and time a step"),
    "plan": (plan.main, "check a recipe, and estimate its memory, disk, time and cost"),
    "train": (train.launch, "start or resume a run, with a rank for each GPU"),
    "report": (report.main, "draw what runs did, as one HTML page"),
    "evaluate": (evaluate.main, "score models: loss, word order, minimal pairs, a linear probe"),
    "suite": (suite.main, "fine-tune several models on your own tasks, and compare them in one table"),
    "sweep": (sweep.main, "run a recipe with each combination of some values, and rank them"),
    "glue": (glue.main, "fine-tune on the GLUE tasks, and print the table"),
    "export": (export.main, "write a checked Hugging Face folder, with ONNX or GGUF"),
    "predict": (predict.main, "fill masks, classify, tag, answer questions, summarize or embed"),
    "serve": (serve.main, "do the same over HTTP"),
    "sagemaker": (sagemaker.main, "submit a spot job, or run inside one"),
    "benchmark": (
        benchmark.main,
        "measure this machine: the step, the trainer, the loader, opening a corpus, a resume, conversion, plan",
    ),
}


def main(argv: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if argv is None else argv)
    epilog = "commands:\n" + "\n".join(f"  {name:<12}{summary}" for name, (_, summary) in _COMMANDS.items())
    parser = Parser(prog="bert-recipes", description="Pre-train a BERT-style encoder on your own text.", epilog=epilog)
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("command", help="one of those below; each has its own --help")
    with user_errors():
        command = parser.parse_args(arguments[:1]).command
        if command not in _COMMANDS:
            raise UserError(f"There is no command '{command}'. {suggest(command, _COMMANDS, 'commands')}")
    run, _ = _COMMANDS[command]
    run(arguments[1:], f"bert-recipes {command}")
