"""Stores small files that a release made, and what it did with them.

    git worktree add /tmp/release COMMIT
    PYTHONPATH=/tmp/release/src:tests .venv/bin/python tests/release/record.py tests/release/COMMIT

test_release.py makes the same observations with today's code. A release's folder is written once, and never changed.
"""

import contextlib
import io
import json
import os
import shutil
import sys
from pathlib import Path

import helpers
import torch

_SIZES = {"hidden_size": 16, "intermediate_size": 16}
_RUN = ["device=cpu", "data_local=corpus", "max_seq_len=32", "max_duration=6ba", "eval_interval=3ba"]
_RUN += [f"model.model_config.{name}={size}" for name, size in _SIZES.items()]
RUNS = {
    "stopped": ["test/main", *_RUN, "save_folder=stopped"],
    "stopped-muon": ["test/main", *_RUN, "save_folder=stopped-muon", "optimizer.name=muon"],
    "tuned": [
        *("classification", "load_path=export", "train_file=train.csv", "eval_file=dev.csv", "save_folder=tuned"),
        *("device=cpu", "optimizer.lr=5e-3", "global_train_batch_size=8", "max_duration=3ep"),
    ],
}
_ENCODER = [own for own in _RUN if not own.startswith(("max_duration", "eval_interval"))]
_ENCODER += ["model.model_config.num_hidden_layers=2", "model.model_config.num_attention_heads=2", "precision=fp32"]
_ENCODER += ["probes=null", "train_loader.dataset.epoch_size=1024"]
# These leave the architecture to their recipes, and all but the first also the batch and the duration.
RUNS |= {
    "encoder-tiny": ["encoder-tiny", *_ENCODER, "max_duration=6ba", "save_folder=encoder-tiny"],
    "encoder-base": ["encoder-base", *_ENCODER, "stop_at=5ba", "save_folder=encoder-base"],
    "encoder-long": ["encoder-long", *_ENCODER, "stop_at=5ba", "load_path=encoder-base", "save_folder=encoder-long"],
}
_TUNED = ["load_path=export", "device=cpu", "optimizer.lr=5e-3", "global_train_batch_size=8", "max_duration=4ba"]
# Their texts take several windows, and have words in parts and answers that fit no window.
RUNS |= {
    "tagger": ["token-classification", *_TUNED, "train_file=tags.conll", "max_seq_len=12", "save_folder=tagger"],
    "answerer": ["question-answering", *_TUNED, "train_file=questions.jsonl", "max_seq_len=16", "save_folder=answerer"],
}
TEXTS = ["w1 w2 [MASK] w4", "w11 [MASK] w13 w14 w15 w12"]


def printed(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        helpers.command(*arguments)
    return output.getvalue()


def run(name, *overrides):
    recipe, *own = RUNS[name]
    helpers.train(*own, *overrides, recipe=recipe)


def make_files():
    helpers.write_lines(Path("text/train.txt"), helpers.make_documents(120, longest=40))
    helpers.write_lines(Path("text/val.txt"), helpers.make_documents(20, longest=40, seed=1))
    helpers.write_csv("train.csv", helpers.labelled_rows(24))
    helpers.write_csv("dev.csv", helpers.labelled_rows(8, seed=1))
    helpers.command("tokenizer", "--dataset", "text", "--out", "tokenizer", "--vocab_size", 120)
    helpers.convert("text", "corpus", "--tokenizer", "tokenizer", "--max_seq_len", 32, 64, "--pack")
    run("stopped", "stop_at=3ba")
    run("stopped-muon", "stop_at=3ba")
    helpers.command("export", "stopped", "export")
    run("tuned", "stop_at=2ep")


def make_encoder_files():
    for name in ("encoder-tiny", "encoder-base", "encoder-long"):
        run(name, "stop_at=3ba")
    helpers.command("export", "encoder-tiny", "encoder-export")


def make_task_files():
    helpers.write_conll("tags.conll", helpers.tagged_sentences(24))
    contexts = [text for text in helpers.make_documents(24, longest=30) if len(text) > 40]
    answers = [{"text": [text[8 : 12 + 3 * n].strip()], "answer_start": [8]} for n, text in enumerate(contexts)]
    for own, text in zip(answers, contexts, strict=True):
        own["answer_start"] = [text.index(own["text"][0], 8)]
    rows = ({"question": "w1", "context": text, "answers": own} for text, own in zip(contexts, answers, strict=True))
    helpers.write_lines(Path("questions.jsonl"), map(json.dumps, rows))
    for name in ("tagger", "answerer"):
        run(name, "stop_at=2ba")


def predictions(sources=("stopped", "tuned", "export")):
    """What each stored model predicts, as `predict --json` prints it."""
    found = {}
    for source in sources:
        lines = printed("predict", source, *TEXTS, "--json", "--device", "cpu", "--top_k", 2).splitlines()
        found[source] = [json.loads(line) for line in lines]
    return found


def resumed(name):
    """The losses that a stopped run logs to its end, and the size of each weight there."""
    run(name)
    return {
        "losses": [line["loss"] for line in helpers.metrics(name)],
        "eval_losses": [line["eval_loss"] for line in helpers.metrics(name, "eval_loss")],
        "norms": {key: float(value.norm()) for key, value in helpers.state(name)["model"].items()},
    }


def main(destination):
    torch.set_num_threads(1)
    scratch = Path("/tmp/bert-recipes")  # A fine-tuned run stores where its source was.
    (scratch / "files").mkdir(parents=True)
    os.chdir(scratch / "files")
    make_files()
    make_encoder_files()
    make_task_files()
    shutil.copytree(".", destination / "files", symlinks=True, ignore=shutil.ignore_patterns(".lock"))
    record = {"predictions": predictions(("stopped", "tuned", "export", "encoder-base", "encoder-export"))}
    record["resumed"] = {name: resumed(name) for name in reversed(RUNS)}  # A later phase's source has not moved yet.
    (destination / "record.json").write_text(json.dumps(record, indent=1) + "\n")
    shutil.rmtree(scratch)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
