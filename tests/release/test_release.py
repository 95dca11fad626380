"""What a release stored goes on working. record.py made each release's folder with that release's code."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import command, convert, metrics, refusal, stored, train
from release import record
from torch.utils._pytree import tree_flatten
from transformers import AutoModelForMaskedLM

from bert_recipes import load_model
from bert_recipes.encoders.loading import restore
from bert_recipes.model import MosaicBertForMaskedLM

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/record.json"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def recorded(release):
    return json.loads((release / "record.json").read_text())


@pytest.fixture
def files(release):
    shutil.copytree(release / "files", ".", symlinks=True, dirs_exist_ok=True)


def assert_alike(actual, expected):
    """Numbers may differ by the rounding of another processor, and nothing else may differ."""
    (ours, our_layout), (theirs, their_layout) = tree_flatten(actual), tree_flatten(expected)
    assert our_layout == their_layout
    assert ours == [pytest.approx(leaf, rel=2e-4, abs=1e-6) if type(leaf) is float else leaf for leaf in theirs]


def test_stored_models_predict_as_they_did(files, recorded, capsys, monkeypatch):
    if "encoder-base" in recorded["predictions"]:  # It was stopped in its causal stage.
        assert "in the causal stage" in refusal(capsys, command, "predict", "encoder-base", "[MASK]")
        assert isinstance(load_model("encoder-base"), MosaicBertForMaskedLM)
        monkeypatch.setattr("bert_recipes.encoders.loading.refuse_causal_stage", lambda checkpoint: None)
    assert_alike(record.predictions(recorded["predictions"]), recorded["predictions"])


@pytest.mark.parametrize(
    ("release", "name"),
    [(own, name) for own in RELEASES for name in record.RUNS if (own / "files" / name).exists()],
    ids=lambda value: Path(value).name,
)
def test_a_stopped_run_goes_on_as_it_did(files, recorded, name, capsys):
    actual, expected = record.resumed(name), recorded["resumed"][name]
    if name == "answerer":  # A softmax over positions ignores this bias, so only rounding errors move it.
        assert max(own["norms"].pop("model.qa_outputs.bias") for own in (actual, expected)) < 1e-3
    assert_alike(actual, expected)
    assert "data position\n  reset: nothing" in capsys.readouterr().out


@pytest.mark.parametrize("release", [RELEASES[0].with_name("6c9e282")])
def test_a_model_with_alibi_and_mixing_starts_todays_encoder_recipes_and_keeps_its_options(files):
    Path("mine.yaml").write_text("extends: encoder-tiny\nload_path: encoder-export\nsave_folder: mine\n")
    _, *own = record.RUNS["encoder-tiny"]
    for stop in ("stop_at=2ba", "stop_at=null"):
        train(*own[:-1], stop, recipe="mine.yaml")
    config = restore("mine").model.config
    assert (config.alibi_slopes, config.neighbour_mixing, config.layer_windows) == ([0.5, 0.02], True, [0])


@pytest.mark.parametrize("release", [RELEASES[0].with_name("6c9e282")])
def test_a_stated_batch_wins_over_the_one_that_the_run_began_with(files):
    record.run("encoder-base", "global_train_batch_size=8")
    assert [line["tokens"] <= 8 * 32 for line in metrics("encoder-base")] == [False] * 3 + [True] * 2


@pytest.mark.parametrize("release", [RELEASES[0].with_name("6c9e282")])
def test_a_sweep_resumes_a_job_of_an_earlier_encoder_recipe(files, recorded):
    shutil.copytree("encoder-tiny", "sweep/seed=17", symlinks=True)
    command("sweep", *record.RUNS["encoder-tiny"][:-1], "seed=17,18", "save_folder=sweep")
    assert_alike([line["loss"] for line in metrics("sweep/seed=17")], recorded["resumed"]["encoder-tiny"]["losses"])


def test_the_stored_tokenizer_gives_the_stored_corpus_again(files):
    manifest = convert("text", "again", "--tokenizer", "tokenizer", "--max_seq_len", 32, 64, "--pack")
    earlier = json.loads(Path("corpus/manifest.json").read_text())
    assert manifest["tokenizer_fingerprint"] == earlier["tokenizer_fingerprint"]
    for view in (view for split in earlier["splits"].values() for view in split["views"]):
        for column in json.loads(Path("corpus", view["path"], "index.json").read_text())["shards"][0]["column_names"]:
            ours, theirs = (
                [row.tolist() for row in stored(Path(c, view["path"]), column)] for c in ("again", "corpus")
            )
            assert ours == theirs


def test_the_exports_own_code_agrees_with_todays(files):
    ids = torch.tensor([[2, 9, 4, 11, 3]])
    then = AutoModelForMaskedLM.from_pretrained("export", trust_remote_code=True)
    assert not isinstance(then, MosaicBertForMaskedLM)
    torch.testing.assert_close(MosaicBertForMaskedLM.from_pretrained("export")(ids).logits, then(ids).logits)
