"""The line with which a command ends: the next step on the recommended route.

That route is tokenizer, convert, encoder-tiny, encoder-512, evaluate, export, fine-tuning, and predict or serve.
"""

import contextlib
import json
import shlex
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bert_recipes.api.options import as_flags
from bert_recipes.api.outcomes import Run
from bert_recipes.console import held_notices, say
from bert_recipes.errors import UserError
from bert_recipes.runlog import COLLAPSED, METRICS

_FIRST_LENGTH, _SECOND_LENGTH = 128, 512  # Those of encoder-tiny and encoder-512.
_SECOND_PHASE_SHARE = 0.1  # Of the first phase's steps, with as many tokens in each.


def _command(*words: object) -> str:
    return shlex.join(["bert-recipes", *map(str, words)])


def _next(*commands: str, joined_by: str = "then") -> None:
    say("Next: " + f"\n{joined_by.capitalize()}: ".join(commands))


def _conversion(tokenizer: Path, args: Namespace) -> str:
    """Returns the command that converts the text of `args`, read in the same way."""
    reading = as_flags(vars(args))
    dataset = args.dataset or ["my-text"]
    return _command("convert", "--dataset", *dataset, *reading, "--out_root", "my-corpus", "--tokenizer", tokenizer)


def _data_key(corpus: Path | str) -> str:
    return f"{'data_remote' if '://' in str(corpus) else 'data_local'}={corpus}"


def after_clean(out: str) -> None:
    say(f"Wrote {out}. The removed documents are in {Path(out, '.removed')}, each with its reason.")
    _next(_command("tokenizer", "--dataset", out, "--out", "my-tokenizer"))


def after_tokenizer(folder: Path, args: Namespace) -> None:
    _next(_conversion(folder, args))


def after_corpus(corpus: Path | str, longest: int = _FIRST_LENGTH) -> None:
    shorter = [f"max_seq_len={longest}"] if longest < _FIRST_LENGTH else []
    _next(_command("train", "encoder-tiny", _data_key(corpus), *shorter))


def after_convert(corpus: Path | str, args: Namespace) -> None:
    if args.num_parts:
        say(f"Once all {args.num_parts} parts are done: bert-recipes merge PART... --out_root DIR")
    elif args.add_length and (longest := max(args.add_length)) > _FIRST_LENGTH:
        length = [] if longest == _SECOND_LENGTH else [f"max_seq_len={longest}"]
        _next(_command("train", "encoder-512", _data_key(corpus), *length, "load_path=RUN"))
    else:
        after_corpus(corpus, max(args.add_length or args.max_seq_len or [args.concat_tokens or _FIRST_LENGTH]))


def _config(export: Path) -> dict[str, Any]:
    return json.loads((export / "config.json").read_bytes())


def _used_muon(export: Path) -> bool:
    """Returns whether Muon trained it. That leaves large weights, which the rates for published models hardly move."""
    from bert_recipes.checkpoints.metadata import read_metadata

    return any(phase.get("optimizer") == "muon" for phase in read_metadata(_config(export)).get("history", ()))


def after_adapt(folder: Path, args: Namespace) -> None:
    if not (args.tokenizer or args.add_tokens or args.layers or args.max_positions):  # It is only trimmed.
        return after_export(folder)
    if args.tokenizer or args.add_tokens:
        has_head = _config(folder)["architectures"][0].endswith("ForMaskedLM")
        of_published = "language-transfer" if has_head else "continued-pretraining"
        recipe = ["encoder-tiny" if _used_muon(folder) else of_published]
    elif args.layers:
        recipe = ["layer-distillation", f"task.teacher={args.model}"]
    else:
        recipe = ["domain-adaptation", f"max_seq_len={args.max_positions}"]
    lengths = f" --max_seq_len {_FIRST_LENGTH} {args.max_positions}" if args.max_positions else ""
    _next(
        _conversion(folder, args) + lengths, _command("train", *recipe, f"load_path={folder}", "data_local=my-corpus")
    )


def use_of(model: Path | str) -> None:
    _next(_command("predict", model, "--file", "inputs.csv"), _command("serve", model), joined_by="or")


def _fine_tuning_of(model: Path | str) -> None:
    _next(_command("train", "classification", f"load_path={model}", "train_file=train.csv", "eval_file=dev.csv"))


def after_train(run: Run, name: str, overrides: Sequence[str]) -> None:
    """Advises nothing for a run that is unsaved, stops before its end, or has collapsed."""
    from bert_recipes.config.load import load_recipe
    from bert_recipes.config.schema import PretrainingRecipe
    from bert_recipes.options import class_name

    recipe = None
    with held_notices(), contextlib.suppress(UserError):  # Its file may have been moved or edited during the run.
        recipe = load_recipe(name, overrides)
    if not (recipe and run.folder and run.checkpoint) or recipe.stop_at or run.metrics.get(COLLAPSED):
        return
    if not isinstance(recipe, PretrainingRecipe):
        return use_of(run.folder)
    if class_name(recipe.task) == "layer_distillation":  # Its student has no head to be evaluated by.
        return _fine_tuning_of(run.folder)
    data = [f"{key}={value}" for key in ("data_local", "data_remote") if (value := getattr(recipe, key))]
    if Path(name).stem.startswith("encoder-") and recipe.training_length < _SECOND_LENGTH:
        steps = max(round(_SECOND_PHASE_SHARE * run.metrics["step"]), 1)
        batch = max(recipe.global_train_batch_size * recipe.training_length // _SECOND_LENGTH, 1)
        sizes = f"max_duration={steps}ba", f"global_train_batch_size={batch}"
        return _next(_command("train", "encoder-512", *data, *sizes, f"load_path={run.folder}"))
    text = recipe.data_local if recipe.data_local and not recipe.data_remote else "my-text"
    evaluation = _command("evaluate", run.folder, f"random:{run.folder}", "--text", text)
    _next(evaluation, _command("export", run.folder, "my-model"))


def after_cooldown(run: Run) -> None:
    _next(_command("export", run.folder, "my-model"))


def after_evaluate(args: Namespace) -> None:
    """Advises an export where one run of the user's own was scored."""
    runs = [name for name in args.models if Path(name, METRICS).is_file()]
    if len(runs) == 1:
        _next(_command("export", runs[0], "my-model"))


def after_export(folder: Path) -> None:
    """Advises fine-tuning for a masked language model, and using any other."""
    if not _config(folder)["architectures"][0].endswith("ForMaskedLM"):
        return use_of(folder)
    _fine_tuning_of(folder)
