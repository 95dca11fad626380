"""Records 20-step fp32 loss curves, for both kinds of model on each task.

    PYTHONPATH=tests .venv/bin/python tests/curves/record.py

A refactoring must leave the curves as they are. Record them again only with a change that is meant to alter training.
"""

import json
import os
import tempfile
from pathlib import Path

import helpers
import torch

from bert_recipes.encoders.versions import IS_VERSION_5

# Each stack has its own, since transformers 4 and 5 draw other initial weights.
CURVES = Path(__file__).with_name("latest.json" if IS_VERSION_5 else "locked.json").absolute()
KINDS = ("mosaic_bert", "hf_bert")

# Dropout is on, and a batch takes several microbatches, so the random draws and the weighting are pinned too.
_SHARED = ["device=cpu", "precision=fp32", "max_duration=20ba", "eval_interval=10ba", "global_train_batch_size=8"]
_FINETUNING = ["load_path=mlm", "optimizer.lr=2e-3"]
_RUNS = {
    "mlm": ("test/main", "data_local=corpus", "max_seq_len=64", "save_interval=20ba"),
    "classification": ("classification", *_FINETUNING, "train_file=train.csv", "eval_file=dev.csv"),
    "tagging": ("token-classification", *_FINETUNING, "train_file=train.conll", "eval_file=dev.conll"),
}


def write_data():
    helpers.write_lines(Path("text/train.txt"), helpers.make_documents(50))
    helpers.write_lines(Path("text/val.txt"), helpers.make_documents(13, seed=1))
    helpers.convert("text", "corpus", "--tokenizer", helpers.make_tokenizer("tokenizer"), "--max_seq_len", 64)
    for split, count, seed in (("train", 60, 0), ("dev", 21, 1)):
        mark = "\u0301" * seed  # The tokenizer drops it. It keeps a dev row from being a copy of a training row.
        helpers.write_csv(f"{split}.csv", [(text + mark, label) for text, label in helpers.labelled_rows(count, seed)])
        sentences = helpers.tagged_sentences(count, seed)
        helpers.write_conll(f"{split}.conll", [[(word + mark, tag) for word, tag in words] for words in sentences])


def curves_of(kind):
    """Trains in the current folder. The fine-tuning runs start from the masked-LM run."""
    write_data()
    curves = {}
    for task, (recipe, *overrides) in _RUNS.items():
        helpers.train(*_SHARED, *overrides, f"model.name={kind}", f"save_folder={task}", recipe=recipe, microbatch=3)
        curves[task] = {key: [line[key] for line in helpers.metrics(task, key)] for key in ("loss", "eval_loss")}
    return curves


if __name__ == "__main__":
    torch.set_num_threads(1)
    recorded = {}
    for kind in KINDS:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            recorded[kind] = curves_of(kind)
    CURVES.write_text(json.dumps(recorded, indent=1) + "\n")
