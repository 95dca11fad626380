"""Fine-tuning trains only the embedding rows that its data reads."""

import pytest
import torch
from helpers import (
    CLS,
    SEP,
    assert_same_run,
    finetune,
    ids_of,
    labelled_rows,
    metrics,
    moments,
    state,
    train,
    write_csv,
)

from bert_recipes.training import building

TABLE = "model.bert.embeddings.word_embeddings.weight"


@pytest.fixture(params=["mosaic_bert", "hf_bert"])
def run(request, data):
    """The evaluation has words that training has not, and the batches are large enough to run unpadded."""
    train(*data, f"model.name={request.param}", "max_duration=1ba", "save_folder=source")
    write_csv("train.csv", labelled_rows(32))
    write_csv("dev.csv", [(f"{text} w50 w60", label) for text, label in labelled_rows(8, 1)])
    keys = ["train_file=train.csv", "eval_file=dev.csv", "max_duration=4ba", "global_train_batch_size=16"]
    keys += ["algorithms.gradient_clipping.clipping_threshold=0.01"]
    return lambda folder, *more: finetune("source", *keys, f"save_folder={folder}", *more)


def test_it_trains_as_with_the_whole_table_and_a_run_that_began_with_that_goes_on_with_it(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(building, "_train_used_rows_only", lambda *_: None)
        run("whole", "optimizer.weight_decay=0", "stop_at=2ba")
    for folder in ("whole", "used"):
        run(folder, "optimizer.weight_decay=0")
    assert len(moments("used")[TABLE]) == 22 < len(moments("whole")[TABLE])
    torch.testing.assert_close(state("used")["model"], state("whole")["model"], rtol=0, atol=1e-5)
    assert metrics("used", "eval_loss")[-1]["eval_loss"] == pytest.approx(
        metrics("whole", "eval_loss")[-1]["eval_loss"]
    )


def test_the_other_rows_are_saved_without_decay_and_a_resume_is_exact(run):
    run("straight", "optimizer.weight_decay=0.01")
    for more in (["stop_at=2ba"], []):
        run("resumed", "optimizer.weight_decay=0.01", *more)
    assert_same_run("straight", "resumed")
    used = sorted({CLS, SEP, *ids_of(" ".join(text for text, _ in labelled_rows(32)))})
    for name in ("latest-rank0.pt", "best-rank0.pt"):
        moved = (state("resumed", name)["model"][TABLE] != state("source")["model"][TABLE]).any(1)
        assert moved.nonzero().flatten().tolist() == used
