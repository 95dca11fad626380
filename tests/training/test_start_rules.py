"""Where a run starts, for each state of its folders. The checkpoints are made up, so nothing is trained."""

import itertools
from pathlib import Path

import pytest
import torch

from bert_recipes.checkpoints.folder import RunFolder, open_checkpoint
from bert_recipes.checkpoints.record import Origin, Record
from bert_recipes.config.load import load_recipe
from bert_recipes.errors import UserError
from bert_recipes.options import to_plain
from bert_recipes.training.start import choose_start
from bert_recipes.training.timeline import Progress

PRETRAIN, FINETUNE = "test/main", "classification train_file=rows.csv"
FINISHED, HALF_DONE = 10, 5
DISTINCT = itertools.count(0.0)


def recipe_of(command):
    name, *overrides = command.split()
    return load_recipe(name, ["save_folder=run", "max_seq_len=128", *overrides])


def saved(folder, step, command=PRETRAIN, began=None, mode="new_phase", has_moments=True):
    """Returns a function that leaves a checkpoint of a run of 10 steps, as that command would."""

    def save():
        recipe = recipe_of(command)
        origins = [Origin(str(Path(began).absolute()), open_checkpoint(began).identity, mode)] if began else []
        record = Record(
            **dict.fromkeys(("tokenizer_name", "data_fingerprint"), "x"),
            run_id=folder,
            **dict.fromkeys(("microbatch_size", "ranks", "threads"), 1),
            recipe=to_plain(recipe),
            model_config={"vocab_size": 1},
            tokenizer_files={},
            phase=1 + bool(began),
            origins=origins,
            total_steps=FINISHED,
            is_finetuning=command.startswith(FINETUNE),
            length=recipe.training_length,
            progress=Progress(step).to_plain(),
        )
        weights = {"model.bert.embeddings.word_embeddings.weight": torch.tensor([[next(DISTINCT)]])}
        moments = {"optimizers": {"AdamW": {"state": {}}}} if has_moments else {}
        state = {"model": weights, "timestamp": {"Timestamp": {"batch": step}}, **moments}
        RunFolder(folder).write_text("metrics.jsonl", "")
        RunFolder(folder).save(f"ep0-ba{step}-rank0.pt", {"state": state}, record)

    return save


def removed(folder):
    return lambda: Path(folder).rename("elsewhere")


def written(name):
    return lambda: RunFolder("run").write_text(name, "mine")


AT_512 = f"{PRETRAIN} max_seq_len=512"
SOURCE, OWN_HALF, OWN_WHOLE = saved("source", FINISHED), saved("run", HALF_DONE), saved("run", FINISHED)
OWN_FROM_SOURCE = saved("run", HALF_DONE, began="source")
OWN_PHASE_2 = saved("run/phase2-512", HALF_DONE, AT_512, began="run")
TUNED = saved("run", HALF_DONE, f"{FINETUNE} load_path=source", began="source", mode="weights")

# What is on the disk, the command, and then the start: its mode, the folder that it reads, and the one that it writes.
STARTS = {
    "an empty folder": ([], PRETRAIN, "fresh", None, "run"),
    "killed before its first checkpoint": (
        [written("metrics.jsonl"), written("recipe.yaml")],
        PRETRAIN,
        "fresh",
        None,
        "run",
    ),
    "a stored run with no source": ([saved("run", HALF_DONE, FINETUNE)], FINETUNE, "resume", "run", "run"),
    "no save_folder": ([OWN_HALF], f"{PRETRAIN} save_folder=null", "fresh", None, None),
    "the same command": ([OWN_HALF], PRETRAIN, "resume", "run", "run"),
    "the same command after the end": ([OWN_WHOLE], PRETRAIN, "resume", "run", "run"),
    "overwriting": ([OWN_HALF], f"{PRETRAIN} autoresume=false save_overwrite=true", "fresh", None, "run"),
    "a finished source": ([SOURCE], f"{PRETRAIN} load_path=source", "new_phase", "source", "run"),
    "an unfinished source": ([saved("source", HALF_DONE)], f"{PRETRAIN} load_path=source", "resume", "source", "run"),
    "a source with no moments": (
        [saved("source", FINISHED, has_moments=False)],
        f"{PRETRAIN} load_path=source",
        *("weights", "source", "run"),
    ),
    "a stated mode": ([SOURCE], f"{PRETRAIN} load_path=source load_mode=weights", "weights", "source", "run"),
    "the original's key": ([SOURCE], f"{PRETRAIN} model.pretrained_checkpoint=source", "weights", "source", "run"),
    "its own run wins over its source": (
        [SOURCE, OWN_FROM_SOURCE],
        f"{PRETRAIN} load_path=source",
        "resume",
        "run",
        "run",
    ),
    "its source is gone": (
        [SOURCE, OWN_FROM_SOURCE, removed("source")],
        f"{PRETRAIN} load_path=source",
        *("resume", "run", "run"),
    ),
    "a phase that began beside another run": (
        [SOURCE, OWN_HALF, saved("run/phase2-128", HALF_DONE, began="source")],
        f"{PRETRAIN} load_path=source",
        *("resume", "run/phase2-128", "run/phase2-128"),
    ),
    "its own unfinished run as the source": ([OWN_HALF], f"{PRETRAIN} load_path=run", "resume", "run", "run"),
    "phase 2 beside phase 1": ([OWN_WHOLE], f"{AT_512} load_path=run", "new_phase", "run", "run/phase2-512"),
    "phase 2 again": (
        [OWN_WHOLE, OWN_PHASE_2],
        f"{AT_512} load_path=run",
        "resume",
        "run/phase2-512",
        "run/phase2-512",
    ),
    "fine-tuning": ([SOURCE], f"{FINETUNE} load_path=source", "weights", "source", "run"),
    "fine-tuning with no source": ([], f"{FINETUNE} random_init=true", "fresh", None, "run"),
    "fine-tuning again": ([SOURCE, TUNED], f"{FINETUNE} load_path=source", "resume", "run", "run"),
    "fine-tuning whose source is gone": (
        [SOURCE, TUNED, removed("source")],
        f"{FINETUNE} load_path=./source",
        *("resume", "run", "run"),
    ),
}
REFUSALS = {
    "no autoresume": ([OWN_HALF], f"{PRETRAIN} autoresume=false", "already holds checkpoints"),
    "another length": ([OWN_HALF], AT_512, "holds a run at max_seq_len 128, not 512"),
    "a second model's phase into the first's folder": (
        [SOURCE, OWN_FROM_SOURCE, saved("other", FINISHED)],
        f"{PRETRAIN} load_path=other",
        "run holds another run, which did not begin from other",
    ),
    "the same at another length": ([SOURCE, OWN_HALF], f"{AT_512} load_path=source", "run holds another run"),
    "someone's own recipe": ([written("recipe.yaml")], PRETRAIN, "already holds recipe.yaml"),
    "someone's own log": ([written("metrics.jsonl")], PRETRAIN, "already holds metrics.jsonl"),
    "someone's own results": ([SOURCE, written("results.json")], f"{FINETUNE} load_path=source", "holds results.json"),
    "a model folder": ([written("config.json")], PRETRAIN, "would be read as a model folder"),
    "pre-training beside a best model": ([written("best-rank0.pt")], PRETRAIN, "already holds best-rank0.pt"),
    "a forgotten source": ([], FINETUNE, "no model to fine-tune"),
    "the same with sizes": ([], f"{FINETUNE} model.model_config.hidden_size=64", "no model to fine-tune"),
    "the same with a model's name": ([], f"{FINETUNE} model.pretrained_model_name=a/b", "no model to fine-tune"),
    "no source": ([], f"{PRETRAIN} load_path=source", "does not exist or holds no checkpoint"),
    "no moments to go on with": (
        [saved("source", FINISHED, has_moments=False)],
        f"{PRETRAIN} load_path=source load_mode=new_phase",
        "needs optimizer state",
    ),
    "another mode than it began with": (
        [SOURCE, OWN_FROM_SOURCE],
        f"{PRETRAIN} load_path=source load_mode=weights",
        "began with load_mode=new_phase, not weights",
    ),
    "its source has changed": (
        [SOURCE, OWN_FROM_SOURCE, saved("source", FINISHED + 1)],
        f"{PRETRAIN} load_path=source",
        "which is now another checkpoint",
    ),
    "pre-training into a fine-tuning run": ([SOURCE, TUNED], PRETRAIN, "is from fine-tuning"),
    "fine-tuning into a pre-training run": ([OWN_WHOLE], f"{FINETUNE} load_path=run", "holds a pre-training run"),
    "fine-tuning with another seed": ([SOURCE, TUNED], f"{FINETUNE} load_path=source seed=1", "has seed=17"),
    "fine-tuning from another source": (
        [SOURCE, TUNED, saved("other", FINISHED)],
        f"{FINETUNE} load_path=other",
        "not from this load_path",
    ),
}


@pytest.mark.parametrize(("history", "command", "mode", "reads", "writes"), STARTS.values(), ids=STARTS)
def test_a_start(history, command, mode, reads, writes, capsys):
    for event in history:
        event()
    recipe, before = recipe_of(command), sorted(Path().rglob("*"))
    start = choose_start(recipe)
    read = start.checkpoint and str(Path(start.checkpoint.path).parent)
    assert (start.mode, read, start.folder and start.folder.location) == (mode, reads, writes)
    assert start.restarted == (reads is not None and reads == writes)
    assert (sorted(Path().rglob("*")), capsys.readouterr()) == (before, ("", ""))


@pytest.mark.parametrize(("history", "command", "message"), REFUSALS.values(), ids=REFUSALS)
def test_a_refused_start(history, command, message):
    for event in history:
        event()
    with pytest.raises(UserError, match=message):
        choose_start(recipe_of(command))
