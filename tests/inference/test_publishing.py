"""The model card, and `export --push_to_hub`."""

import json
import re
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, command, finetune, metrics, refusal, results, train, tree, write_csv
from huggingface_hub import ModelCard
from inference.mock_model_hub import TOKEN

from bert_recipes import cooldown
from bert_recipes.checkpoints.sources import open_model
from bert_recipes.reporting.page import baseline_rows, data_rows
from bert_recipes.reporting.runs import load_runs
from bert_recipes.verdicts import baseline_sentences

RELEASE = ROOT / "tests/release/ab7c6ac/files"


def test_the_export_alone_is_uploaded_to_a_private_repository(hub, trained):
    Path("out").mkdir()
    Path("out/.env").write_text("a secret")
    command("export", trained / "pretrained", "out", "--push_to_hub", "us/model")
    files = {name: content for name, content in tree("out").items() if name != ".env"}
    assert hub.repositories == {"us/model": {"private": True, "files": files}}


def test_a_repository_is_public_or_replaced_only_when_asked(hub, trained, capsys):
    push = ["--push_to_hub", "model"]
    command("export", trained / "pretrained", "first", *push, "--public", "--onnx")
    repository = hub.repositories["me/model"]
    assert not repository["private"]
    repository["files"] |= {"LICENSE": b"the user's"}
    before = dict(repository["files"])
    assert "add --public" in refusal(capsys, command, "export", trained / "tagger", "second", *push)
    assert "already holds a model" in refusal(capsys, command, "export", trained / "tagger", "out", *push, "--public")
    assert repository["files"] == before
    command("export", trained / "tagger", "out", *push, "--public", "--overwrite")
    assert repository["files"] == {**tree("out"), "LICENSE": b"the user's"}


def test_a_failed_upload_keeps_the_export_and_its_advice_works(hub, trained, capsys, monkeypatch):
    words = ["export", trained / "pretrained", "out", "--push_to_hub"]
    assert "USER/NAME" in refusal(capsys, command, *words, "a/b/c")
    monkeypatch.delenv("HF_TOKEN")
    assert "there is no token. Set HF_TOKEN" in refusal(capsys, command, *words, "us/model")
    assert not Path("out").exists()
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    hub.refuses_commits = True
    message = refusal(capsys, command, *words, "us/model")
    assert "Storage limit reached" in message
    assert "The export is in out" in message
    hub.refuses_commits = False
    command(*words, "us/model", "--overwrite")
    assert hub.repositories["us/model"]["files"] == tree("out")


def test_the_card_tells_every_phase_once_its_checkpoints_are_gone_and_no_file_has_a_path(trained, data, tmp_path):
    run = [*data, f"load_path={trained}/pretrained", "load_mode=new_phase", "max_seq_len=512", "max_duration=3ba"]
    for stop in ("1ba", "null"):
        train(*run, f"stop_at={stop}")
    command("adapt", tmp_path / "runs/test", "student", "--layers", 1)
    shutil.rmtree("runs")
    write_csv("rows.csv", [("w1", "Sci/Tech"), ("w2", "<b>`x`</b>")] * 5)
    files = [f"train_file={tmp_path}/rows.csv", f"eval_file=[{tmp_path}/rows.csv]"]
    finetune(tmp_path / "student", *files, "max_duration=1ba", "labels=['Sci/Tech','<b>`x`</b>']")
    shutil.rmtree("student")
    command("export", tmp_path / "runs/classification", "out")
    card = Path("out/README.md").read_text()
    assert card.partition("## Training\n\n")[2].splitlines()[:5] == [
        "1. It was pre-trained on the task `mlm`, up to step 2 of 2. A step had 8 samples of up to 128 tokens.",
        "2. It was pre-trained on the task `mlm`, up to step 3 of 3. A step had 8 samples of up to 512 tokens.",
        "3. It was adapted, to have 1 of its 2 layers.",
        "4. It was fine-tuned on the task `classification`, up to step 1 of 1. "
        "A step had 8 samples of up to 256 tokens.",
        "",
    ]
    assert "outputs are: `Sci/Tech`, `` <b>`x`</b> ``." in card
    assert "train_file: rows.csv" in card
    assert "- Sci/Tech" in card
    assert not [name for name, content in tree("out").items() if tmp_path.parent.name.encode() in content]


def test_the_card_has_what_the_user_states_and_evaluates_scores(trained, corpus, capsys):
    source = trained / "pretrained"
    capsys.readouterr()
    command("evaluate", source, f"random:{source}", "--text", corpus, "--json")
    Path("scores.json").write_text(capsys.readouterr().out)
    scores = json.loads(Path("scores.json").read_text().splitlines()[0])
    facts = ["--language", "no", "nb", "--license", "mit", "--corpus", "Aviser, 2020: <i>alle</i>"]
    command("export", source, "out", *facts, "--scores", "scores.json")
    command("export", "out", "again", "--license", "apache-2.0")
    for folder, license in (("out", "mit"), ("again", "apache-2.0")):
        card = ModelCard.load(f"{folder}/README.md")
        assert (card.data.language, card.data.license) == (["no", "nb"], license)
        assert "## Corpus\n\n`Aviser, 2020: <i>alle</i>`\n" in card.text
        (row,) = (line for line in card.text.splitlines() if line.startswith("| `loss`"))
        assert row.replace("|", "").split()[1:] == [f"{x:.4f}" for x in (scores["loss"], *scores["loss_interval"])]
        assert f"{metrics(source, 'probe/word_order')[-1]['probe/word_order']:.4f}" in card.text
    command("export", source / "ep0-ba2-rank0.pt", "by-its-file", "--scores", "scores.json")
    assert "none of the weights" in refusal(
        capsys, command, "export", trained / "tagger", "other", "--scores", "scores.json"
    )
    assert "cannot be read" in refusal(capsys, command, "export", "out", "other", "--scores", "out/README.md")


@pytest.mark.parametrize("source", ["export", "tuned"])
def test_what_the_release_stored_gets_a_card_without_paths(source):
    command("export", RELEASE / source, "out")
    card = Path("out/README.md").read_text()
    assert "max_duration:" in card
    assert "save_folder" not in card
    assert "`/" not in card


def test_the_card_and_the_report_have_the_baselines(trained):
    sentences = baseline_sentences(results(trained / "classifier"))
    assert len(sentences) == 2
    command("export", trained / "classifier", "out")
    assert all(f"\n- {sentence}\n" in Path("out/README.md").read_text() for sentence in sentences)
    assert baseline_rows(load_runs(str(trained / "classifier"))[0])["Baselines, validation"] == " ".join(sentences)


def test_the_card_and_the_report_tell_a_change_of_data_and_a_cooldown(data, corpus):
    train(*data, "probes=null", "stop_at=2ba")
    shutil.copytree(corpus, "acme")
    train(*data, "probes=null", "stop_at=3ba", "corpora.text=acme", "mix.main=3", "mix.text=1")
    cooldown("runs/test", steps=1)
    command("export", "runs/test/cooldown-3", "out")
    card = Path("out/README.md").read_text()
    assert "It was cooled down from step 3 " in card
    assert "From step 3, its data was: `main` 75.0%, `text` 25.0%." in card
    last = metrics("runs/test/cooldown-3", "eval_loss")[-1]
    assert re.search(rf"`text` +\| +{last['eval_loss/text']:.4f}", card)
    assert "acme" not in card
    run, branch = load_runs("runs/test")
    assert data_rows(run) == {"Data from step 3": "main 75.0%, text 25.0%"}
    assert (branch.title, [line["steps"] for line in branch.steps]) == ("test/cooldown-3", [4])


def test_a_card_is_no_part_of_a_model_and_its_edits_stay_protected_in_a_second_export(trained, capsys):
    command("export", trained / "classifier", "first")
    command("export", trained / "classifier", "licensed", "--license", "mit")
    assert open_model("first").identity == open_model("licensed").identity
    with Path("first/README.md").open("a") as card:
        card.write("\nMy own words.\n")
    command("export", "first", "second")
    assert "README.md in second changed" in refusal(
        capsys, command, "export", trained / "classifier", "second", "--overwrite"
    )
    assert "My own words." in Path("second/README.md").read_text()


def test_scores_that_may_be_from_training_data_are_not_published(trained, corpus, capsys):
    def publish(model, *flags):
        capsys.readouterr()
        command("evaluate", model, *flags, "--json")
        Path("scores.json").write_text(capsys.readouterr().out)
        command("export", model, "out", "--scores", "scores.json", "--overwrite")

    command("export", trained / "classifier", "tuned")
    assert "without --train_file" in refusal(capsys, publish, "tuned", "--file", trained / "dev.csv")
    publish("tuned", "--file", trained / "dev.csv", "--train_file", trained / "train.csv")
    on_training_text = ["--text", corpus, "--split", "train", "--limit", 8]
    assert "a training split" in refusal(capsys, publish, trained / "pretrained", *on_training_text)
    finetune("tuned", f"train_file={trained}/train.csv", f"eval_file={trained}/dev.csv", "max_duration=1ba")
    assert any("fine-tuned export" in warning for warning in results()["warnings"])
