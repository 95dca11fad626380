"""The real commands, in processes of their own."""

import os
import re
import sys
from pathlib import Path

import pytest
import torch
from helpers import (
    NO_DROPOUT,
    ROOT,
    assert_same_weights,
    make_documents,
    metrics,
    moments,
    shell,
    train,
    write_lines,
)
from ranks import finish_on_ranks

MAIN, TEST_RECIPE = ROOT / "main.py", ROOT / "yamls/test/main.yaml"


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        ([MAIN, "--help"], 0, "mosaic-bert-base"),
        ([MAIN, TEST_RECIPE, "max_seq_length=4"], 2, "Did you mean 'max_seq_len'"),
        ([ROOT / "convert_dataset.py", "--help"], 0, "--val_fraction"),
        (["bert-recipes", "--help"], 0, "convert"),
        (["bert-recipes", "trian"], 2, "Did you mean 'train'"),
        (["bert-recipes", "train", "--help"], 0, "--nproc"),
        (["bert-recipes", "train", "test/main", "optimizer.lrr=1"], 2, "Did you mean 'lr'"),
        (["bert-recipes", "train", "test/main", "-n", "3"], 2, "does not divide among 3 ranks"),
    ],
)
def test_help_and_mistakes_answer_without_torch(arguments, status, text):
    write_lines(Path("blocked/torch.py"), ["raise SystemExit('torch was imported')"])
    command = arguments if arguments[0] == "bert-recipes" else [sys.executable, *arguments]
    done = shell(*command, status=status, env={"PYTHONPATH": "blocked"})
    assert text in (done.stderr if status else done.stdout)
    assert len(done.stderr.splitlines()) == (1 if status else 0)


def test_a_mistake_under_the_launcher_is_said_once(data):
    done = shell("composer", "-n", 2, MAIN, TEST_RECIPE, *data, "global_train_batch_size=7", status=2)
    assert (done.stdout + done.stderr).count("error: global_train_batch_size 7 does not divide") == 1
    assert "Traceback" not in done.stdout + done.stderr


def test_two_ranks_compute_what_one_does_through_both_phases(data, monkeypatch):
    # 49 samples in batches of 8 leave a last batch that one rank has no part of. `val` has 13.
    run = [*data, *NO_DROPOUT, "global_train_batch_size=8", "train_loader.dataset.epoch_size=49"]
    run += ["train_loader.drop_last=false", "max_duration=9ba", "optimizer.lr=1e-7", "global_eval_batch_size=4"]
    second = ["max_seq_len=512", "load_path=two/latest-rank0.pt"]
    shell("composer", "-n", 2, MAIN, TEST_RECIPE, *run, "save_folder=two", "device_train_microbatch_size=3")
    monkeypatch.delenv("OMP_NUM_THREADS")
    done = shell("bert-recipes", "train", "test/main", "-n", 2, *run, *second, "save_folder=two")
    assert int(re.findall(r"device: 2 x CPU, (\d+) thread", done.stdout)[0]) <= max(os.cpu_count() // 2, 1)
    train(*run, "save_folder=one")
    train(*run, *second, "save_folder=one-512")
    for one, two in (("one", "two"), ("one-512", "two/phase2-512")):
        torch.testing.assert_close(moments(two), moments(one), rtol=1e-3, atol=1e-7)
        for key in ("loss", "tokens", "eval_loss", "eval_samples"):
            expected = [line[key] for line in metrics(one, key)]
            assert [line[key] for line in metrics(two, key)] == pytest.approx(expected, rel=1e-5)


def test_muon_on_two_ranks_resumes_exactly_and_follows_one_rank(data):
    run = [*data, *NO_DROPOUT, "optimizer.name=muon", "max_duration=6ba", "save_interval=3ba"]
    finish_on_ranks(*run, "save_folder=two")
    finish_on_ranks(*run, "save_folder=resumed", "load_path=two/ep0-ba3-rank0.pt")
    assert_same_weights("two", "resumed")
    train(*run, "save_folder=one")
    assert [line["loss"] for line in metrics("two")] == pytest.approx([line["loss"] for line in metrics("one")], 1e-4)


def test_a_wheel_runs_the_main_job_from_an_empty_folder(tmp_path, tokenizer_dir):
    shell(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path / "dist", cwd=ROOT)
    (wheel,) = Path("dist").glob("*.whl")
    shell("uv", "pip", "install", "--python", sys.executable, "--offline", "--no-deps", "--target", "site", wheel)
    env = {"PYTHONPATH": str(tmp_path / "site"), "PATH": f"{tmp_path}/site/bin{os.pathsep}{os.environ['PATH']}"}
    where = "from bert_recipes.config.files import shipped_recipes; print(shipped_recipes()['test/main'])"
    assert shell(sys.executable, "-c", where, env=env).stdout.startswith(str(tmp_path / "site"))
    write_lines(Path("my-text/a.txt"), make_documents(30))
    commands = re.findall(r"^bert-recipes (?:convert|train) .*", (ROOT / "README.md").read_text("utf-8"), re.MULTILINE)
    assert len(commands) == 3
    for command in commands:
        shorter = " max_duration=2ba global_train_batch_size=4 device=cpu" if " train " in command else ""
        shell(*(command.replace("bert-base-uncased", str(tokenizer_dir)) + shorter).split(), env=env)
    assert len(metrics("runs/mosaic-bert-small/phase2-512")) == 2
