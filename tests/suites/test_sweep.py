import os
import signal
from pathlib import Path

import pytest
from helpers import command, metrics, refusal, results, write_lines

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
