"""A model from the causal stage is not handed over, and a score that means little is not published."""

import json
from pathlib import Path

import pytest
from helpers import command, finetune, labelled_rows, refusal, results, train, write_csv, write_lines

import bert_recipes
from bert_recipes.encoders.loading import restore


def test_a_checkpoint_is_no_model_up_to_the_last_causal_step(data, corpus, trained, capsys):
    train(
        *data, "causal_until=2ba", "stop_at=3ba", "save_interval=1ba", "save_num_checkpoints_to_keep=-1", "probes=null"
    )
    causal = "runs/test/ep0-ba2-rank0.pt"
    for words in (
        ["export", causal, "out"],
        ["evaluate", causal, "--text", corpus],
        ["predict", causal, "w1 [MASK]"],
        ["serve", causal, "--port", 0],
        ["adapt", causal, "out", "--layers", 1],
    ):
        assert "`bert-recipes cooldown runs/test`" in refusal(capsys, command, *words)
    student = [*data, "task.name=distillation", f"task.teacher={causal}", "save_folder=student"]
    assert "in the causal stage" in refusal(capsys, train, *student)
    for key in ("load_path", "model.pretrained_checkpoint"):
        keys = [f"{key}={causal}", f"train_file={trained}/train.csv"]
        assert "in the causal stage" in refusal(capsys, train, *keys, recipe="classification")
    Path("suite.yaml").write_text(f"tasks: {{rows: {{train_file: {trained}/train.csv}}}}")
    assert "in the causal stage" in refusal(capsys, command, "suite", "suite.yaml", causal)
    with pytest.raises(bert_recipes.UserError, match="in the causal stage"):
        bert_recipes.predict(bert_recipes.load_model(causal), "w1 [MASK]")
    assert "in the causal stage" in capsys.readouterr().err
    assert restore("runs/test").source.step == 3


def test_scores_on_unknown_tokens_are_not_published(trained, capsys):
    source = trained / "pretrained"
    write_lines(Path("foreign.txt"), ["αα ββ w1 γγ w2 δδ εε ζζ w3"] * 9)
    capsys.readouterr()
    command("evaluate", source, "--text", "foreign.txt", "--json")
    scores = json.loads(capsys.readouterr().out)
    words = ["export", source, "out", "--scores", "scores.json"]
    earlier = {name: value for name, value in scores.items() if name != "unreliable"}
    for line in (scores, earlier):
        Path("scores.json").write_text(json.dumps(line))
        assert "67% of the tokens are unknown" in refusal(capsys, command, *words)
    assert not Path("out").exists()
    Path("scores.json").write_text(json.dumps({**scores, "unreliable": {"loss": "it has a fault"}}), "utf-16")
    command(*words)
    published = Path("out/README.md").read_text().partition("## Scores")[2].partition("## Training")[0]
    assert ("`loss`" in published, "`accuracy`" in published) == (False, True)


@pytest.mark.parametrize(("suffix", "is_published"), [("", True), (" αα ββ γγ", False)])
def test_a_runs_own_scores_are_published_only_if_its_tokenizer_knows_the_data(trained, suffix, is_published):
    write_csv("dev.csv", [(text + suffix, label) for text, label in labelled_rows(9, seed=5)])
    finetune(trained / "pretrained", f"train_file={trained}/train.csv", "eval_file=dev.csv", "max_duration=1ba")
    command("export", "runs/classification", "out")
    card = Path("out/README.md").read_text()
    assert (f"{results()['loss']:.4f}" in card, "unknown to the tokenizer" in card) == (is_published, not is_published)
