"""Every command is a function, which takes its flags as keywords and returns what the command prints."""

import json
import re
import shlex
import signal
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, SMALL_ENCODER, command, make_documents, metrics, results, train, tree, write_lines

import bert_recipes
from bert_recipes import UserError
from bert_recipes.api.options import as_overrides
from bert_recipes.api.signatures import parameters_of
from bert_recipes.config.load import load_recipe
from bert_recipes.config.merging import as_changes

FUNCTIONS = [name for name in bert_recipes.__all__ if name.islower()]
TINY = {"device": "cpu", "device_train_microbatch_size": 4096, "max_duration": "2ba"}


def printed(capsys, *arguments):
    capsys.readouterr()
    command(*arguments)
    return capsys.readouterr().out


def test_each_command_has_a_documented_function(capsys):
    with pytest.raises(SystemExit):
        command("--help")
    commands = {*re.findall(r"^  (\w+)  ", capsys.readouterr().out.partition("commands:")[2], re.MULTILINE)}
    assert commands == {name.partition("_")[0] for name in FUNCTIONS} - {"load"}
    page = (ROOT / "docs/python.md").read_text()
    assert [name for name in FUNCTIONS if f"`{name}(" not in page] == []
    parameters = [(name, own) for name in FUNCTIONS for own in parameters_of(getattr(bert_recipes, name))]
    assert [(name, own.name) for name, own in parameters if not own.help] == [("load_tokenizer", "source")]


def test_text_becomes_the_same_corpus_as_with_the_commands():
    text = write_lines(Path("text/a.txt"), make_documents(120)).parent
    tokenizer = bert_recipes.tokenizer(text, "tokenizer", vocab_size=np.int64(120), lowercase=True, documents="line")
    command("tokenizer", "--dataset", text, "--out", "other", "--vocab_size", 120, "--lowercase", "--documents", "line")
    assert tree(tokenizer) == tree("other")

    part = bert_recipes.convert(text, "part", tokenizer=tokenizer, max_seq_len=32, part=0, num_parts=1)
    command("convert", "--dataset", text, "--out_root", "typed", "--tokenizer", tokenizer, "--max_seq_len", 32)
    corpus = bert_recipes.merge([part], "corpus")
    assert tree(corpus / "train") == tree("typed/train")
    assert bert_recipes.convert(None, corpus, add_length=[64], pack=False, workers=None) == Path("corpus")
    assert Path("corpus/train/64/index.json").is_file()


def test_results_are_what_json_prints(trained, corpus, capsys):
    models = [trained / "pretrained", f"random:{trained}/pretrained"]
    streamed = []
    scores = bert_recipes.evaluate(models, text=corpus, limit=4, on_model=streamed.append)
    lines = printed(capsys, "evaluate", *models, "--text", corpus, "--limit", 4, "--json").splitlines()
    assert scores == streamed == [*map(json.loads, lines)]
    assert printed(capsys, "evaluate", *models, "--text", corpus, "--limit", 4) == f"{scores}\n"

    plan = bert_recipes.plan("test/main", "max_duration=7ba", data_local=corpus, gpu="h100", price=2)
    typed = ["test/main", "max_duration=7ba", "--gpu", "h100", f"data_local={corpus}", "--price", 2, "--json"]
    assert plan == json.loads(printed(capsys, "plan", *typed))

    lines = printed(capsys, "predict", trained / "classifier", "--file", trained / "dev.csv", "--json").splitlines()
    expected = [json.loads(line)["prediction"] for line in lines]
    assert bert_recipes.predict(trained / "classifier", file=trained / "dev.csv") == expected


def test_functions_return_what_they_wrote(trained):
    assert bert_recipes.report(trained / "pretrained", out=".", png=True) == Path("report.html")
    assert Path("report.png").read_bytes().startswith(b"\x89PNG")
    student = bert_recipes.adapt(trained / "pretrained", "student", layers=1)
    assert bert_recipes.load_model(student).config.num_hidden_layers == 1


@pytest.mark.slow
def test_launched_ranks_give_their_run_or_their_mistake(corpus):
    before = signal.getsignal(signal.SIGINT)
    run = bert_recipes.train("test/main", nproc=1, data_local=corpus, optimizer={"lr": 1e-5}, **TINY)
    assert (run.folder, run.checkpoint) == (Path("runs/test"), Path("runs/test/ep0-ba2-rank0.pt"))
    assert run == bert_recipes.train("test/main", data_local=corpus, optimizer={"lr": 1e-5}, **TINY)
    assert signal.getsignal(signal.SIGINT) == before
    with pytest.raises(UserError, match="already holds checkpoints"):
        bert_recipes.train("test/main", nproc=1, data_local=corpus, autoresume=False, **TINY)


@pytest.mark.slow
def test_a_sweep_tries_the_values_of_a_list(corpus):
    keys = {"optimizer.lr": [1e-5, 1e-3], "optimizer.betas": [[0.8, 0.9]], "save_folder": "sweep"}
    summary = bert_recipes.sweep("test/main", data_local=corpus, **TINY, **keys)
    assert summary == results("sweep")
    rates = sorted(max(line["lr"] for line in metrics(job)) for job in Path("sweep").glob("optimizer*"))
    assert rates[1] == pytest.approx(100 * rates[0])


def test_keys_from_python_reach_another_process_unchanged():
    keys = {
        "data_local": Path("my corpus, new"),
        "run_name": "1e3",
        "save_folder": None,
        "optimizer": {"lr": 1e-05, "betas": (0.8, 0.9)},
        "model.model_config.layer_windows": [0, 4],
        "loggers": {"tensorboard": {}},
        "max_duration": "2ba",
    }
    assert load_recipe("encoder-tiny", as_overrides(keys)) == load_recipe("encoder-tiny", as_changes(keys))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bert_recipes.convert("text", None), r"convert\(\) needs out_root"),
        (lambda: bert_recipes.convert("text", "out", "tokenizer"), "takes 2 argument"),
        (lambda: bert_recipes.convert("text", "out", out_root="other"), "given out_root twice"),
        (lambda: bert_recipes.convert("text", "out", pack="no"), "pack is 'no', but must be True or False"),
        (lambda: bert_recipes.convert("text", "out", workers=True), "workers is True, but must be a whole number"),
        (lambda: bert_recipes.convert("text", "out", quotes="no"), "must be 'csv' or 'text'"),
        (lambda: bert_recipes.convert("text", "out", delimeter="tab"), "Did you mean 'delimiter'"),
        (lambda: bert_recipes.evaluate("model", probe=["train.csv"]), "probe has 1 value"),
        (lambda: bert_recipes.evaluate([], text="text"), "needs 1 or more"),
        (lambda: bert_recipes.export(object(), "out"), "source is given as a object. Give its path"),
        (lambda: bert_recipes.plan("encoder-tiny", price=float("inf")), "must be a number above 0"),
        (lambda: bert_recipes.train("encoder-tiny", nproc="all"), "must be a whole number or 'auto'"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises(UserError, match=message):
        call()


def advised(output):
    """The commands that an output ends with, without `bert-recipes`."""
    return [shlex.split(line)[2:] for line in output.splitlines() if line.startswith(("Next: ", "Then: ", "Or: "))]


def test_following_the_hints_leads_from_text_to_predictions(trained, capsys):
    def trains(step, *overrides):
        capsys.readouterr()
        train(*step[2:], "device=cpu", "probes=null", *overrides, recipe=step[1])
        return advised(capsys.readouterr().out)

    write_lines(Path("my text/a.txt"), make_documents(300))
    for name, source in (("train.csv", "train.csv"), ("dev.csv", "dev.csv"), ("inputs.csv", "dev.csv")):
        Path(name).symlink_to(trained / source)
    flags = ["--out", "my-tokenizer", "--vocab_size", 120, "--documents", "line"]
    (conversion,) = advised(printed(capsys, "tokenizer", "--dataset", "my text", *flags))
    assert "--documents=line" in conversion
    (first,) = advised(printed(capsys, *conversion))
    assert first == ["train", "encoder-tiny", "data_local=my-corpus"]
    assert trains(first, *SMALL_ENCODER, "stop_at=5ba") == []
    (second,) = trains(first, *SMALL_ENCODER)
    sizes = ["max_duration=1ba", "global_train_batch_size=2"]
    assert second == ["train", "encoder-512", "data_local=my-corpus", *sizes, "load_path=runs/test"]
    evaluation, export = trains(second)
    command(*evaluation, "--limit", 4)
    assert advised(capsys.readouterr().err) == [export] == [["export", "runs/encoder-512", "my-model"]]
    (finetuning,) = advised(printed(capsys, *export))
    assert finetuning[:2] == ["train", "classification"]
    prediction, serving = trains(finetuning, "max_duration=2ba")
    assert serving == ["serve", "runs/classification"]
    assert re.search("low|high", printed(capsys, *prediction))
    assert advised(printed(capsys, "export", serving[1], "tuned"))[1] == ["serve", "tuned"]


def test_the_hint_after_adapting_is_a_run_that_works(trained, capsys):
    write_lines(Path("my-text/a.txt"), make_documents(200))
    conversion, run = advised(printed(capsys, "adapt", trained / "pretrained", "student", "--layers", 1))
    command(*conversion)
    train(*run[2:], "device=cpu", "max_duration=1ba", "global_train_batch_size=4", recipe=run[1])
    assert len(metrics("runs/layer-distillation")) == 1
