"""Whole runs and commands on a real GPU, against the same on the CPU."""

import json
import re
import signal
import sys
from pathlib import Path

import pytest
import torch
from helpers import (
    NO_DROPOUT,
    ROOT,
    SMALL_ENCODER,
    command,
    make_documents,
    metrics,
    predictions,
    results,
    saved_steps,
    shell,
    started,
    train,
    wait_for,
    write_lines,
)
from tasks.cases import pairs, questions, summaries, write_rows, writer

import bert_recipes

pytestmark = pytest.mark.gpu

ENCODER = [*SMALL_ENCODER, "model.model_config.hidden_size=128", "probes=null"]  # Its heads have 64 channels.


def losses(folder, key="loss"):
    return [line[key] for line in metrics(folder, key)]


@pytest.mark.parametrize("model", ["model.name=mosaic_bert", "model.name=hf_bert"])
@pytest.mark.parametrize("precision", ["auto", "amp_fp16", "fp32"])
def test_a_gpu_follows_the_cpus_losses(data, model, precision):
    train(*data, model, *NO_DROPOUT)
    train(*data, model, *NO_DROPOUT, "device=gpu", f"precision={precision}", "save_folder=gpu")
    assert losses("gpu") == pytest.approx(losses("runs/test"), abs=0.05)


def test_the_compiled_encoder_follows_the_cpu_through_a_resume_and_phase_2(data, capsys):
    def run(*overrides, recipe="encoder-tiny"):
        train(*data, *ENCODER, *overrides, recipe=recipe)

    for device, precision in (("cpu", "fp32"), ("gpu", "auto")):
        place = [f"device={device}", f"precision={precision}"]
        for stop in ("5ba", "null"):
            run(*place, f"save_folder={device}", f"stop_at={stop}")
        run(*place, f"save_folder={device}-512", f"load_path={device}", recipe="encoder-512")
    said = capsys.readouterr()
    assert "uncompiled" not in said.err
    assert "attention: varlen (" in said.out or torch.__version__ < "2.11"
    for phase in ("", "-512"):
        for key in ("loss", "eval_loss"):
            assert losses(f"gpu{phase}", key) == pytest.approx(losses(f"cpu{phase}", key), abs=0.05)


def test_sigterm_saves_the_run_and_the_resume_follows_an_uninterrupted_one(corpus):
    run = [f"data_local={corpus}", "device=gpu", "model.attention_backend=sdpa", "max_duration=100000ba"]
    with started(sys.executable, ROOT / "main.py", "test/main", *run) as process:
        wait_for(process, "saved ")
        process.send_signal(signal.SIGTERM)
        said = process.communicate(timeout=120)[0]
    assert process.returncode == 143, said
    step = saved_steps("runs/test")[-1]
    assert f"Step {step:,} is saved" in said
    for folder in ("runs/test", "whole"):
        train(*run, f"stop_at={step + 5}ba", f"save_folder={folder}", microbatch="auto")
    assert losses("runs/test") == pytest.approx(losses("whole"), abs=0.01)


def test_the_microbatch_search_survives_running_out_of_memory(corpus, capsys):
    """The search keeps a twentieth of the GPU spare, and this leaves it 1 GiB beyond that."""
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(0.05 + (2**30 + torch.cuda.memory_reserved()) / total)
    run = [f"data_local={corpus}", "device=gpu", "model.attention_backend=sdpa", "max_duration=2ba", "max_seq_len=512"]
    try:
        train(*run, "model.model_config.intermediate_size=16384", "global_train_batch_size=32", microbatch="auto")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert 1 <= int(re.search(r"microbatch: (\d+) of", capsys.readouterr().out)[1]) < 32
    assert len(losses("runs/test")) == 2


OTHER_ROWS = {"question-answering": questions, "embedding": pairs, "summarization": summaries}
ENDINGS = {"classification": "csv", "token-classification": "conll"}


@pytest.mark.parametrize("recipe", [*ENDINGS, *OTHER_ROWS])
def test_fine_tuning_follows_the_cpus_losses(trained, recipe):
    run = [f"load_path={trained}/pretrained", *NO_DROPOUT, "model.attention_backend=sdpa"]
    if recipe == "summarization":
        writer("t5", dropout_rate=0.0)
        run = ["load_path=writer", "task.max_summary_len=5"]
    for split, count in (("train", 32), ("dev", 7)):
        if recipe in OTHER_ROWS:
            path = write_rows(f"{split}.jsonl", OTHER_ROWS[recipe](count))
        else:
            path = trained / f"{split}.{ENDINGS[recipe]}"
        run.append(f"{'train' if split == 'train' else 'eval'}_file={path}")
    run += ["max_duration=6ba", "global_train_batch_size=8", "optimizer.lr=1e-3", "precision=fp32"]
    for device in ("cpu", "gpu"):
        train(*run, f"device={device}", f"save_folder={device}", recipe=recipe)
    assert losses("gpu") == pytest.approx(losses("cpu"), abs=0.02)
    assert results("gpu")["loss"] == pytest.approx(results("cpu")["loss"], abs=0.02)


def test_evaluate_and_predict_give_the_cpus_results(trained, capsys):
    write_lines(Path("text.txt"), make_documents(13, seed=1))
    measures = ["--text", "text.txt", "--probe", trained / "train.conll", trained / "dev.conll"]
    scores, guesses = [], []
    for device in ("cpu", "gpu"):
        capsys.readouterr()
        command("evaluate", trained / "pretrained", *measures, "--json", "--device", device)
        line = json.loads(capsys.readouterr().out)
        scores.append([line[key] for key in ("loss", "bits_per_character", "probe_accuracy")])
        (guess,) = predictions(capsys, trained / "classifier", "w1 w2 w3", "--device", device)
        guesses.append({guess["label"]: guess["score"]})
    assert scores[1] == pytest.approx(scores[0], abs=2e-3)
    assert guesses[1] == pytest.approx(guesses[0], abs=2e-3)


def test_a_batch_that_overflows_fp16_is_predicted_in_fp32(trained):
    model = bert_recipes.load_model(trained / "classifier")
    with torch.no_grad():
        model.bert.encoder.layer[0].mlp.wo.bias[0] = 1e5
    on_cpu, on_gpu = (bert_recipes.predict(model, ["w1 w2 w3"], device=device)[0] for device in ("cpu", "gpu"))
    assert on_gpu == {"label": on_cpu["label"], "score": pytest.approx(on_cpu["score"], abs=2e-3)}


STUCK_EXCHANGE = """
import datetime, os, time, torch
from bert_recipes import distributed
distributed.leave_failures_to_the_watch()
torch.distributed.init_process_group("nccl", f"file://{os.getcwd()}/store", datetime.timedelta(seconds=2), 1, 0)
numbers = torch.ones(8, device="cuda")
torch.distributed.all_reduce(numbers)
print(distributed.nccl_failure())
torch.cuda._sleep(int(1.5e10))  # The exchange waits behind this for some 8 s, as it would for a lost rank.
torch.distributed.all_reduce(numbers)
time.sleep(6)
print(distributed.nccl_failure(), flush=True)
os._exit(0)
"""


def test_a_stuck_exchange_is_reported_and_leaves_the_process_alive_to_save():
    launchers = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "10"}
    assert shell(sys.executable, "-c", STUCK_EXCHANGE, env=launchers).stdout.split()[-2:] == ["None", "TIMEOUT"]
