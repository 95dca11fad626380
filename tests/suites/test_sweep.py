import os
import shutil
import signal
from pathlib import Path

import pytest
from helpers import (
    FAST,
    command,
    convert,
    labelled_rows,
    make_documents,
    metrics,
    refusal,
    results,
    saved_steps,
    snapshot,
    started,
    wait_for,
    write_csv,
    write_lines,
)

from bert_recipes.errors import UserError
from bert_recipes.suites.sweep import load_sweep, split_values

OUT = Path("runs/test-sweep")
# It signals the command as a user would, once, and waits until the command has passed the signal on.
INTERRUPTER = """
import os, signal, time
from pathlib import Path
from composer import Callback

class Interrupter(Callback):
    def batch_start(self, state, logger):
        if state.timestamp.batch == 2 and (note := Path("command.pid")).exists():
            heard = []
            watch = signal.signal(signal.SIGTERM, lambda *_: heard.append(True))
            os.kill(int(note.read_text()), signal.SIGTERM)
            note.unlink()
            deadline = time.monotonic() + 60
            while not heard and time.monotonic() < deadline:
                time.sleep(0.01)
            signal.signal(signal.SIGTERM, watch)
            time.sleep(0.3)
"""


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1e-3, 3e-3", ["1e-3", "3e-3"]),
        ("[0.9,0.98]", ["[0.9,0.98]"]),
        ("[0.9,0.98],[0.8,0.9]", ["[0.9,0.98]", "[0.8,0.9]"]),
        ("{a: 1, b: [2, 3]},null", ["{a: 1, b: [2, 3]}", "null"]),
        ("'a,b',\"c,]\",${oc.env:X,y}", ["'a,b'", '"c,]"', "${oc.env:X,y}"]),
        ("ann's.csv,bob's.csv", ["ann's.csv", "bob's.csv"]),
    ],
)
def test_values_are_split_outside_brackets_and_quotes(text, values):
    assert split_values(text) == values


def test_a_job_keeps_its_folder_in_a_wider_sweep():
    narrow = load_sweep("test/main", ["optimizer.lr=1e-3,3e-3", "optimizer.betas=[0.8,0.9]", "seed=1,2"]).jobs
    wide = load_sweep("test/main", ["seed=1,2,3", "optimizer.lr=0.001,0.003,0.01", "optimizer.betas=[0.8,0.9]"]).jobs
    assert (narrow[0].folder, narrow[0].recipe.optimizer.betas) == (f"{OUT}/optimizer.lr=0.001+seed=1", (0.8, 0.9))
    assert all(job.recipe in [other.recipe for other in wide] for job in narrow)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["optimizer.lr=1e-3"], "No key has several values"),
        (["optimizer.lr=1e-3,", "3e-3"], "empty value"),
        (["optimizer.lr=1e-3,0.001"], "the same run"),
        (["optimizer.lr=1e-3,fast"], "must be a number"),
        (["optimizer.lrr=1,2"], "Did you mean 'lr'"),
        (["seed=1,2", "seed=3"], "given twice"),
        (["save_folder=a,b"], "cannot be swept"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    with pytest.raises(UserError, match=message):
        load_sweep("test/main", arguments)


def test_a_sweep_resumes_after_a_signal_and_outlasts_a_diverged_job(data, capsys):
    write_lines(Path("interrupter.py"), [INTERRUPTER])
    write_lines(Path("command.pid"), [str(os.getpid())])
    sweep = ["sweep", "test/main", *data, "device_train_microbatch_size=64", "precision=fp32"]
    sweep += ["callbacks.once._target_=interrupter.Interrupter", "optimizer.lr=1e-5,1e30,3e-3"]
    with pytest.raises(SystemExit) as stop:
        command(*sweep)
    assert (stop.value.code, [path.name for path in OUT.iterdir()]) == (128 + signal.SIGTERM, ["optimizer.lr=1e-05"])

    assert "1 of 3 job(s) failed" in refusal(capsys, command, *sweep)
    summary = results(OUT)
    best, slow, diverged = summary["ranking"]
    assert [row["values"]["optimizer.lr"] for row in (best, slow, diverged)] == [3e-3, 1e-5, 1e30]
    assert best["mean"] == metrics(best["folders"][0], "eval_loss")[-1]["eval_loss"] < slow["mean"]
    assert [line["step"] for line in metrics(slow["folders"][0])] == list(range(1, 11))
    assert len(metrics(slow["folders"][0], "restart")) == 1
    assert (diverged["rank"], summary["unfinished"]) == (None, ["optimizer.lr=1e30"])
    assert "Failed: optimizer.lr=1e30: The run has diverged" in (OUT / "report.html").read_text("utf-8")

    command(*sweep[:-1], "optimizer.lr=1e-5,3e-3", "--by=accuracy")
    assert "0 job(s) to run, 2 finished earlier" in capsys.readouterr().out
    assert (results(OUT)["metric"], results(OUT)["lower_is_better"]) == ("accuracy", False)


def test_a_job_takes_the_command_line_as_train_does(data, trained):
    """A checkpoint's sizes replace the recipe's only where load_path is an override."""
    start = [f"load_path={trained}/pretrained", "max_duration=1ba", "global_train_batch_size=2", "max_seq_len=16"]
    command("sweep", "mosaic-bert-small", *data, *start, "device_train_microbatch_size=2", "seed=1,2", "save_folder=s")
    assert [len(row["scores"]) for row in results("s")["ranking"]] == [2]


@pytest.mark.slow
def test_a_finished_job_is_reused_only_for_the_same_corpus_and_probes(corpus, tokenizer_dir, capsys):
    shutil.copytree(corpus, "corpus")
    write_lines(Path("held-out.txt"), make_documents(8, seed=7))
    sweep = ["sweep", "test/main", "device=cpu", "device_train_microbatch_size=64", "max_duration=1ba"]
    sweep += ["probes.text=held-out.txt", "save_num_checkpoints_to_keep=0", "optimizer.lr=1e-3,2e-3"]
    command(*sweep, "data_local=corpus")
    before = snapshot(OUT)
    command(*sweep, f"data_local={corpus}")
    assert "0 job(s) to run, 2 finished earlier" in capsys.readouterr().out

    write_lines(Path("text/train.txt"), make_documents(50, seed=3))
    write_lines(Path("text/val.txt"), make_documents(13, seed=1))
    shutil.rmtree("corpus")
    convert("text", "corpus", "--tokenizer", tokenizer_dir, "--max_seq_len", 128)
    assert "finished with another training data" in refusal(capsys, command, *sweep, "data_local=corpus")
    write_lines(Path("held-out.txt"), make_documents(8, seed=8))
    assert "another content of probes.text" in refusal(capsys, command, *sweep, f"data_local={corpus}")
    assert snapshot(OUT)["results.json"] == before["results.json"]


@pytest.mark.slow
def test_a_dataset_folder_counts_by_its_content_and_a_new_test_file_is_scored(trained, capsys):
    Path("rows").mkdir()
    write_csv("rows/train.csv", labelled_rows(16))
    write_csv("rows/validation.csv", labelled_rows(8, seed=1))
    write_csv("test.csv", labelled_rows(8, seed=2))
    sweep = ["sweep", "classification", f"load_path={trained}/pretrained", "dataset=rows", *FAST, "max_duration=1ba"]
    sweep += ["device_train_microbatch_size=8", "save_folder=s", "seed=1,2"]
    command(*sweep)
    Path("s/seed=2/job.json").unlink()  # As if it had been killed just before its end.
    changed = [*sweep[:-1], "seed=2,3", "max_duration=2ba"]
    changed.remove("max_duration=1ba")
    assert "seed=2 was begun with another max_duration" in refusal(capsys, command, *changed)
    shutil.rmtree("s/seed=2")
    command(*sweep, "test_file=test.csv", "save_num_checkpoints_to_keep=0")
    assert all(job["test"] for job in results("s")["jobs"])
    assert (saved_steps("s/seed=1"), saved_steps("s/seed=2")) == ([1], [])  # The model that was kept stays.
    write_csv("rows/validation.csv", labelled_rows(8, seed=3))
    assert "finished with another evaluation data" in refusal(capsys, command, *sweep)


def test_a_file_that_no_sweep_wrote_is_not_replaced(data, capsys):
    name = "seed=1/job.json"
    write_lines(OUT / name, ["Mine"])
    assert name in refusal(capsys, command, "sweep", "test/main", *data, "seed=1,2")
    assert (OUT / name).read_text() == "Mine\n"


def test_after_kill_9_of_a_sweep_its_job_saves_and_stops(data):
    keys = ["max_duration=1000000ba", "save_interval=1000000ba", "console_log_interval=1ba", "probes=null", "seed=1,2"]
    with started("bert-recipes", "sweep", "test/main", *data, "device_train_microbatch_size=64", *keys) as process:
        wait_for(process, "loss")
        process.kill()
        said = process.communicate(timeout=200)[0]  # It returns once all processes have closed the output.
    assert "Run the same command to go on." in said
    assert saved_steps(OUT / "seed=1") == [metrics(OUT / "seed=1")[-1]["step"]]
    assert not (OUT / "seed=2").exists()
