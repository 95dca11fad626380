"""The `bert-recipes` command. Flags come from the API's signatures, so only their special spellings are here."""

import contextlib
import json
import os
import sys
import textwrap
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import bert_recipes
from bert_recipes.api.options import READER_KEYS
from bert_recipes.api.outcomes import exit_on_errors
from bert_recipes.api.routes import LABELLED_KEYS
from bert_recipes.api.signatures import description_of
from bert_recipes.cli import hints, tables
from bert_recipes.cli.output import check_output, checked_output, print_result
from bert_recipes.cli.parsing import CommandParser, Parser
from bert_recipes.console import say
from bert_recipes.errors import UserError, suggest

_OVERRIDES = {"metavar": "key=value"}
_REPEATED = {"action": "append", "nargs": None}
_DATASET_FLAG = {"flags": ["--dataset"]}
_OUT_ROOT_FLAG = {"flags": ["--out_root"]}
# These flags of `train` take their defaults from the variables that other launchers set.
_LAUNCHER_VARIABLES = {
    "nproc": "LOCAL_WORLD_SIZE",
    "world_size": "WORLD_SIZE",
    "node_rank": "NODE_RANK",
    "master_addr": "MASTER_ADDR",
    "master_port": "MASTER_PORT",
}
_TRAINING = ("train", "cooldown", "sagemaker")  # These succeed without their stdout.
_SUITE_FILE = """a suite's file:
  seeds: [1, 2, 3]
  max_duration: 3ep    # Any fine-tuning key, here for all tasks.
  tasks:
    reviews: {train_file: train.csv, eval_file: dev.csv}
    names: {task: token_classification, train_file: train.conll, eval_file: dev.conll}"""


def _examples(*arguments: str) -> str:
    return "examples:" + "".join(f"\n  %(prog)s {line}" for line in arguments)


def _progress_on_stderr() -> contextlib.AbstractContextManager[Any]:
    """Keeps stdout for a command's result, which another program may read."""
    return contextlib.redirect_stdout(sys.stderr)


def _add_json_flag(parser: Parser, what: str = "JSON") -> None:
    parser.add_argument("--json", action="store_true", help=f"Print {what} instead of a table.")


def _tokenizer(argv: Sequence[str], prog: str) -> None:
    examples = _examples(
        "--dataset my-text/ --out my-tokenizer --type unigram --vocab_size 16000",
        "--import_file vocab.txt --lowercase --strip_accents --out my-tokenizer",
    )
    parser = CommandParser(bert_recipes.tokenizer, prog, examples, dataset=_DATASET_FLAG, out={"flags": ["--out"]})
    args = parser.parse(argv)
    hints.after_tokenizer(parser.call(args), args)


def _clean(argv: Sequence[str], prog: str) -> None:
    examples = _examples(
        "--dataset crawl/ --out cleaned --language tr --exclude test.csv",
        "--dataset allenai/c4 --data_subset sw --out cleaned --executor slurm",
    )
    spellings: dict[str, Any] = {"out": {"flags": ["--out"]}, "language": {"metavar": "CODE", "action": "extend"}}
    spellings["exclude"] = {"metavar": "FILE", "action": "extend"}
    parser = CommandParser(bert_recipes.clean, prog, examples, dataset=_DATASET_FLAG, **spellings)
    _add_json_flag(parser)
    args = parser.parse(argv)
    with _progress_on_stderr() if args.json else contextlib.nullcontext():
        report = parser.call(args)
    from bert_recipes.cleaning.report import table

    print_result(json.dumps(report, indent=2) if args.json else table(report))
    if not args.json:
        hints.after_clean(args.out)


def _convert(argv: Sequence[str], prog: str) -> None:
    examples = _examples(
        "--dataset my-text/ --out_root my-corpus --tokenizer bert-base-uncased --max_seq_len 128 512",
        "--dataset c4 --data_subset en --out_root my-copy-c4 --tokenizer bert-base-uncased --splits train_small val",
        "--out_root my-corpus --add_length 1024",
    )
    parser = CommandParser(bert_recipes.convert, prog, examples, dataset=_DATASET_FLAG, out_root=_OUT_ROOT_FLAG)
    args = parser.parse(argv)
    hints.after_convert(parser.call(args), args)


def _merge(argv: Sequence[str], prog: str) -> None:
    parser = CommandParser(bert_recipes.merge, prog, parts={"metavar": "PART"}, out_root=_OUT_ROOT_FLAG)
    hints.after_corpus(parser.call(parser.parse(argv)))


def _adapt(argv: Sequence[str], prog: str) -> None:
    examples = _examples(
        "FacebookAI/xlm-roberta-base norwegian-start --tokenizer my-tokenizer --dataset my-text/",
        "google-bert/bert-base-cased clinical-start --add_tokens 2000 --dataset notes/ --max_positions 2048",
        "runs/encoder-base student --layers 4",
    )
    parser = CommandParser(bert_recipes.adapt, prog, examples)
    args = parser.parse(argv)
    hints.after_adapt(parser.call(args), args)


def _doctor(argv: Sequence[str], prog: str) -> None:
    parser = CommandParser(bert_recipes.doctor, prog)
    _add_json_flag(parser)
    args = parser.parse(argv)
    stream = sys.stderr if args.json else sys.stdout
    with _progress_on_stderr():
        report = parser.call(args, on_check=lambda check: print_result(tables.check_line(check), stream))
    if args.json or report["results"]:
        print_result(json.dumps(report, indent=2) if args.json else tables.doctor_table(report))
    if not report["ok"]:
        raise SystemExit(1)


def _plan(argv: Sequence[str], prog: str) -> None:
    parser = CommandParser(bert_recipes.plan, prog, overrides=_OVERRIDES)
    _add_json_flag(parser)
    args = parser.parse(argv)
    with _progress_on_stderr() if args.json else contextlib.nullcontext():
        plan = parser.call(args)
    print_result(json.dumps(plan, indent=2) if args.json else tables.plan_table(plan))


def _recipes_and_keys() -> str:
    """Lists the shipped recipes and the top-level keys, for the help of `train`."""
    from bert_recipes.config.files import shipped_recipes
    from bert_recipes.config.schema import LabelledRecipe, PretrainingRecipe, Recipe
    from bert_recipes.options import all_keys

    shared, *others = (
        [key for key in all_keys(kind) if "." not in key] for kind in (Recipe, PretrainingRecipe, LabelledRecipe)
    )
    lists = {"shipped recipes": ", ".join(shipped_recipes()), "top-level keys": ", ".join(shared)}
    for title, keys in zip(("for pre-training", "for fine-tuning"), others, strict=True):
        lists[title] = ", ".join(key for key in keys if key not in shared)
    wrap = textwrap.TextWrapper(100, "  ", "  ", break_on_hyphens=False).fill
    return "\n\n".join(f"{title}:\n{wrap(text)}" for title, text in lists.items())


def _parse_run(parser: Parser, argv: Sequence[str] | None) -> Namespace:
    """Parses a run's arguments. Unknown flags are left to the recipe's reader, which explains how to write keys."""
    args, rest = parser.parse_known_args(argv)
    args.overrides = [*rest, *args.overrides] if any(word[:1] == "-" for word in rest) else [*args.overrides, *rest]
    return args


def _train(argv: Sequence[str], prog: str) -> None:
    launching: dict[str, dict[str, Any]] = {
        name: {"default": os.environ.get(variable) or None, "note": f" The default is ${variable}."}
        for name, variable in _LAUNCHER_VARIABLES.items()
    }
    launching["nproc"] |= {"flags": ["-n", "--nproc"], "note": " The default is $LOCAL_WORLD_SIZE, or auto."}
    parser = CommandParser(bert_recipes.train, prog, _recipes_and_keys(), overrides=_OVERRIDES, **launching)
    args = _parse_run(parser, argv)
    run = parser.call(args, nproc="auto" if args.nproc is None else args.nproc)
    hints.after_train(run, args.recipe, args.overrides)


def _cooldown(argv: Sequence[str], prog: str) -> None:
    examples = _examples("runs/encoder-base", "runs/encoder-base --steps 500 --out runs/preview")
    ranks = {"flags": ["-n", "--nproc"], "note": " The default is auto."}
    parser = CommandParser(bert_recipes.cooldown, prog, examples, overrides=_OVERRIDES, nproc=ranks)
    args = _parse_run(parser, argv)
    hints.after_cooldown(parser.call(args, nproc="auto" if args.nproc is None else args.nproc))


def _with_bare_png_last(argv: Sequence[str]) -> list[str]:
    """Moves a `--png` that no .png file follows to the end, so that argparse does not take a run for its value."""
    pairs = zip(argv, [*argv[1:], ""], strict=False)
    kept = [word for word, following in pairs if word != "--png" or following.lower().endswith(".png")]
    return kept + ["--png"] * (len(argv) - len(kept))


def _report(argv: Sequence[str], prog: str) -> None:
    parser = CommandParser(
        bert_recipes.report, prog, runs={"metavar": "run"}, out={"flags": ["-o", "--out"]}, png={"metavar": "FILE"}
    )
    parser.call(parser.parse(_with_bare_png_last(argv)))


def _with_keys_as_flags(argv: Sequence[str], keys: Sequence[str]) -> list[str]:
    """Turns a recipe's keys, such as text_column=body, into flags. The readers of labelled files advise such keys."""
    from bert_recipes.config.merging import read_override
    from bert_recipes.config.validation import parse

    words, last = [], []
    for word in argv:
        key, equals, _ = word.partition("=")
        if equals and key == "labels":
            last = ["--labels", *parse(list[str], read_override(word)[key], key)]
        elif equals and key == "label_column" and word.endswith("]") and "problem_type" in keys:
            words += ["--label_column", *parse(list[str], read_override(word)[key], key)]
        elif word == "problem_type=single_label" and key not in keys:
            words.append("--probe_task=classify")
        else:
            words.append(f"--{word}" if equals and key in keys else word)
    return [*words, *last]


def _evaluate(argv: Sequence[str], prog: str) -> None:
    parser = CommandParser(
        bert_recipes.evaluate,
        prog,
        models={"metavar": "model"},
        text={"action": "extend", "metavar": "PATH"},
        pairs={"action": "extend", "metavar": "FILE"},
        probe={"metavar": ("TRAIN", "DEV")},
    )
    _add_json_flag(parser, "a line of JSON for each model")
    args, stdout = parser.parse(_with_keys_as_flags(argv, READER_KEYS)), sys.stdout
    with _progress_on_stderr():
        scores = parser.call(
            args, on_model=(lambda line: print_result(json.dumps(line), stdout)) if args.json else None
        )
    if not args.json:
        print_result(str(scores))
        with _progress_on_stderr():
            hints.after_evaluate(args)


def _auto(argv: Sequence[str], prog: str) -> None:
    examples = _examples(
        "--train_file train.csv --text my-text/ --budget 30m --out search",
        "--train_file train.conll --test_file test.conll --max_milliseconds 5 --out search",
    )
    parser = CommandParser(bert_recipes.auto, prog, examples, text={"metavar": "PATH"}, models={"metavar": "MODEL"})
    args = parser.parse(_with_keys_as_flags(argv, LABELLED_KEYS))
    parser.call(args)
    hints.use_of(Path(args.out, "model"))


def _task_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


_TASKS = {"type": _task_names, "nargs": None, "metavar": "NAME,NAME"}


def _suite(argv: Sequence[str], prog: str) -> None:
    spellings = {"file": {"metavar": "suite"}, "models": {"metavar": "MODEL|key=value"}}
    parser = CommandParser(bert_recipes.suite, prog, _SUITE_FILE, tasks=_TASKS, **spellings)
    parser.call(parser.parse(argv))


def _sweep(argv: Sequence[str], prog: str) -> None:
    example = _examples("encoder-tiny data_local=my-corpus optimizer.lr=3e-3,6e-3 seed=1,2")
    parser = CommandParser(bert_recipes.sweep, prog, example, values={"metavar": "key=a,b,c"}, by={"metavar": "SCORE"})
    parser.call(parser.parse(argv))


def _glue(argv: Sequence[str], prog: str) -> None:
    parser = CommandParser(bert_recipes.glue, prog, overrides=_OVERRIDES, tasks=_TASKS)
    parser.call(parser.parse(argv))


def _export(argv: Sequence[str], prog: str) -> None:
    parser = CommandParser(bert_recipes.export, prog, license={"flags": ["--license", "--licence"]})
    hints.after_export(parser.call(parser.parse(_with_keys_as_flags(argv, READER_KEYS))))


def _predict(argv: Sequence[str], prog: str) -> None:
    parser = CommandParser(
        bert_recipes.predict,
        prog,
        texts={"nargs": "*", "default": [], "metavar": "text"},
        pair={"flags": ["--pair", "--context"], **_REPEATED},
    )
    _add_json_flag(parser, "a line of JSON for each input")
    args = parser.parse(argv)
    args.texts = args.texts or None
    printer = tables.PredictionPrinter(sys.stdout, args.json)

    def on_batch(*batch: Any) -> None:
        printer.add(*batch)
        check_output()

    with _progress_on_stderr():
        parser.call(args, on_batch=on_batch)
    printer.finish()


def _serve(argv: Sequence[str], prog: str) -> None:
    parser = CommandParser(bert_recipes.serve, prog)
    parser.call(parser.parse(argv))


def _sagemaker(argv: Sequence[str], prog: str) -> None:
    """Submits a spot job to SageMaker, or runs inside one."""
    if argv[:1] != ["submit"]:
        actions = Parser(prog, description_of(_sagemaker))
        text = f"train: {description_of(bert_recipes.sagemaker_train)} submit has its own --help."
        actions.add_argument("action", choices=["train", "submit"], help=text)
        actions.parse(argv)
        bert_recipes.sagemaker_train()
        return
    parser = CommandParser(
        bert_recipes.sagemaker_submit,
        f"{prog} submit",
        overrides=_OVERRIDES,
        channel={"metavar": "NAME=URI", **_REPEATED},
        env={"metavar": "NAME[=VALUE]", **_REPEATED},
    )
    args = parser.parse(argv[1:])
    with _progress_on_stderr():
        job = parser.call(args)
        say(tables.plan_table(job["plan"]))
    print_result(f"Submitted {job['arn']}" if job["arn"] else json.dumps(job["request"], indent=2))


def _benchmark(argv: Sequence[str], prog: str) -> None:
    parser = CommandParser(bert_recipes.benchmark, prog, cases={"metavar": "CASE"})
    _add_json_flag(parser)
    args = parser.parse(argv)
    with _progress_on_stderr():
        report = parser.call(args)
    print_result(json.dumps(report, indent=2) if args.json else tables.benchmark_table(report))


_COMMANDS: dict[str, Callable[[Sequence[str], str], None]] = {
    run.__name__.lstrip("_"): run
    for run in (
        *(_auto, _clean, _tokenizer, _convert, _merge, _adapt, _doctor, _plan, _train, _cooldown, _report, _evaluate),
        *(_suite, _sweep, _glue, _export, _predict, _serve, _sagemaker, _benchmark),
    )
}


def _summary(name: str) -> str:
    documented = _COMMANDS[name] if _COMMANDS[name].__doc__ else getattr(bert_recipes, name)
    return description_of(documented).partition("\n")[0]


def run_command(name: str, argv: Sequence[str] | None = None, prog: str | None = None) -> None:
    """Runs one command, by default on this process's arguments and under its program's name."""
    with exit_on_errors(), checked_output(is_training=name in _TRAINING):
        _COMMANDS[name](sys.argv[1:] if argv is None else argv, prog or Parser(None, "").prog)


def run_rank(argv: Sequence[str] | None = None) -> None:
    """Runs `main.py`, which is one rank of a run."""
    from bert_recipes.api.ranks import train_as_rank

    no_launcher = dict.fromkeys(_LAUNCHER_VARIABLES)
    with checked_output(is_training=True):
        with exit_on_errors():
            keys = _recipes_and_keys()
            args = _parse_run(CommandParser(bert_recipes.train, None, keys, overrides=_OVERRIDES, **no_launcher), argv)
        hints.after_train(train_as_rank([args.recipe, *args.overrides]), args.recipe, args.overrides)


def main(argv: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if argv is None else argv)
    epilog = "commands:" + "".join(f"\n  {name:<12}{_summary(name)}" for name in _COMMANDS)
    parser = Parser("bert-recipes", "Pre-train a BERT-style encoder on your own text.", epilog)
    parser.add_argument("--version", action="version", version=bert_recipes.__version__)
    parser.add_argument("command", help="One of those below. Each has its own --help.")
    with exit_on_errors(), checked_output():
        name = parser.parse(arguments[:1]).command
        if name not in _COMMANDS:
            raise UserError(f"There is no command '{name}'. {suggest(name, _COMMANDS, 'commands')}")
    run_command(name, arguments[1:], f"bert-recipes {name}")
