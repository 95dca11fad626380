"""The real commands, in processes of their own."""

import json
import os
import random
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
from helpers import (
    NO_DROPOUT,
    ROOT,
    assert_same_weights,
    command,
    make_documents,
    metrics,
    moments,
    shell,
    train,
    write_lines,
)
from ranks import finish_on_ranks

from bert_recipes.checkpoints.folder import open_checkpoint

MAIN, TEST_RECIPE = ROOT / "main.py", ROOT / "yamls/test/main.yaml"


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        ([MAIN, "--help"], 0, "mosaic-bert-base"),
        ([MAIN, TEST_RECIPE, "max_seq_length=4"], 2, "Did you mean 'max_seq_len'"),
        ([ROOT / "convert_dataset.py", "--help"], 0, "--val_fraction"),
        (["bert-recipes", "--help"], 0, "convert"),
        (["bert-recipes", "trian"], 2, "Did you mean 'train'"),
        (["bert-recipes", "tokenizer", "--help"], 0, "--vocab_size"),
        (["bert-recipes", "train", "albert-base", "model.model_config.hiden_size=1"], 2, "'hidden_size'"),
        (["bert-recipes", "plan", "test/main", "--gpu", "a100-80g"], 2, "Did you mean 'a100-80gb'"),
        (["bert-recipes", "predict", "--help"], 0, "--top_k"),
        (["bert-recipes", "glue", "mosaic-bert-base", "--tasks", "sst"], 2, "Did you mean 'sst2'"),
        (["bert-recipes", "train", "--help"], 0, "--nproc"),
        (["bert-recipes", "train", "test/main", "optimizer.lrr=1"], 2, "Did you mean 'lr'"),
        (["bert-recipes", "train", "test/main", "-n", "3"], 2, "does not divide among 3 ranks"),
    ],
)
def test_help_and_mistakes_answer_without_torch(arguments, status, text):
    write_lines(Path("blocked/torch.py"), ["raise SystemExit('torch was imported')"])
    line = arguments if arguments[0] == "bert-recipes" else [sys.executable, *arguments]
    done = shell(*line, status=status, env={"PYTHONPATH": "blocked"})
    assert text in (done.stderr if status else done.stdout)
    assert len(done.stderr.splitlines()) == (1 if status else 0)


@pytest.mark.slow
def test_a_mistake_under_the_launcher_is_said_once(data):
    done = shell("composer", "-n", 2, MAIN, TEST_RECIPE, *data, "global_train_batch_size=7", status=2)
    assert (done.stdout + done.stderr).count("error: global_train_batch_size 7 does not divide") == 1
    assert "Traceback" not in done.stdout + done.stderr


def test_two_ranks_compute_what_one_does_through_both_phases(data, monkeypatch):
    # 49 samples in batches of 8 leave a last batch that one rank has no part of. `val` has 13.
    run = [*data, *NO_DROPOUT, "precision=fp32", "global_train_batch_size=8", "train_loader.dataset.epoch_size=49"]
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


def test_a_wheel_runs_the_main_job_from_an_empty_folder(tmp_path, trained):
    shell(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path / "dist", cwd=ROOT)
    (wheel,) = Path("dist").glob("*.whl")
    shell("uv", "pip", "install", "--python", sys.executable, "--offline", "--no-deps", "--target", "site", wheel)
    env = {"PYTHONPATH": str(tmp_path / "site"), "PATH": f"{tmp_path}/site/bin"}
    where = "from bert_recipes.config.files import shipped_recipes; print(shipped_recipes()['test/main'])"
    assert shell(sys.executable, "-c", where, env=env).stdout.startswith(str(tmp_path / "site"))
    write_lines(Path("my-text/a.txt"), make_documents(30))
    for name in ("train.csv", "dev.csv"):
        shutil.copy(trained / name, name)
    block = (ROOT / "README.md").read_text("utf-8").partition("source .venv/bin/activate\n")[2].partition("```")[0]
    shorter = " max_duration=2ba global_train_batch_size=4 device=cpu"
    first, *others = (shlex.split(line + shorter * (" train " in line)) for line in block.splitlines())
    shell(*first, env=env)
    in_one_process = f"from bert_recipes.cli.main import main\nfor words in {others}: main(words[1:])"
    shell(sys.executable, "-c", in_one_process, env=env)
    assert len(metrics("runs/encoder-512")) == 2
    assert json.loads(Path("my-model/config.json").read_text())["model_type"] == "modernbert"
    assert Path("runs/classification/results.json").exists()


def test_the_page_on_your_own_language_works_as_written():
    real, folder = sorted(ROOT.parent.glob("shared/data/languages/tr_*")), Path("turkish")
    words = ["İstanbul'da", "ışıklar", "çoğalıyor", "güneşli", "öğrenciler", "kitaplarımızdan", "Ankara", "ve"]
    made_up = (" ".join(random.Random(seed).choices(words, k=30)) for seed in range(200))
    write_lines(folder / "a.txt", real[0].read_text("utf-8").splitlines()[:400] if real else made_up)
    page = (
        (ROOT / "docs/your-language.md")
        .read_text("utf-8")
        .partition("## Tokenizers")[0]
        .partition("## From scratch")[2]
    )
    commands = [line.split()[1:] for line in page.splitlines() if line.startswith("bert-recipes ")]
    for name, *arguments in commands:
        if name == "train":
            train(*arguments[1:], "max_duration=2ba", "global_train_batch_size=2", "device=cpu", recipe=arguments[0])
        else:
            command(name, *arguments)
    kinds = [open_checkpoint(f"runs/{run}").model_config["model_type"] for run in ("albert", "encoder/phase2-512")]
    assert kinds == ["albert", "mosaic_bert"]
