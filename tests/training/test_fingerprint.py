"""A stored result is reused only for the same keys, data and models."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import ROOT, WORDS, convert, finetune, make_documents, make_tokenizer, refusal, train, write_lines
from release import record
from safetensors.torch import load_file, save_file
from transformers import BertConfig, BertForMaskedLM

from bert_recipes.checkpoints.identity import sampled_identity
from bert_recipes.checkpoints.reader import read_checkpoint
from bert_recipes.checkpoints.sources import open_model
from bert_recipes.config.load import load_recipe
from bert_recipes.errors import UserError
from bert_recipes.training.resolve import resolve

RELEASE = ROOT / "tests/release/6c9e282/files"
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
OWN_TASK = """
from bert_recipes.tasks.mlm import MaskedLM

class Guided(MaskedLM):
    def __init__(self, guide: str):
        self.guide = guide
"""


def save_model(folder="model"):
    torch.manual_seed(0)
    BertForMaskedLM(BertConfig(vocab_size=100, **SIZES)).save_pretrained(folder)
    return make_tokenizer(Path(folder))


def change_a_late_weight(folder):
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    weights["bert.embeddings.word_embeddings.weight"][-1, -1] += 1e-3
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def plan_of(*overrides, recipe="test/main"):
    return resolve(load_recipe(recipe, [*map(str, overrides)]))


def refused(*overrides, **recipe):
    with pytest.raises(UserError) as error:
        plan_of(*overrides, **recipe)
    return str(error.value)


@pytest.mark.parametrize(
    "change",
    [
        change_a_late_weight,
        lambda folder: make_tokenizer(folder, WORDS[::-1]),
        lambda folder: make_tokenizer(folder, lowercase=False),
        lambda folder: change_config(folder, hidden_act="relu"),
        lambda folder: write_lines(folder / "1_Pooling/config.json", ['{"pooling_mode_cls_token": true}']),
    ],
)
def test_different_models_differ(change):
    folder = save_model()
    before = open_model("model").identity
    change(folder)
    assert not open_model("model").matches(before)


def test_a_copy_is_the_same_model_however_it_is_opened_and_an_earlier_identity_matches():
    shutil.copytree(save_model(), "copy")
    change_config(Path("copy"), transformers_version="9.0")
    model, copy = read_checkpoint(Path("model")), open_model("copy")
    earlier = sampled_identity(0, model.weights)
    copy.release_weights()
    assert (copy.identity, copy.matches(earlier)) == (model.identity, True)
    assert model.identity != earlier
    released = json.loads((RELEASE / "tuned/results.json").read_text())["started_from"][0]["identity"]
    assert open_model(f"{RELEASE}/export").matches(released)
    assert not model.matches(released)


def test_the_identity_of_a_released_model_never_changes():
    assert open_model(f"{RELEASE}/export").identity == "4c1bae8a95661d475f3085eb23a72a21"


@pytest.fixture(scope="module")
def finished(tmp_path_factory, corpus):
    run = [f"data_local={corpus}", "device=cpu", "precision=fp32", "max_duration=2ba", "probes=null"]
    run += [f"save_folder={tmp_path_factory.mktemp('finished')}"]
    train(*run, "model.model_config.classifier_dropout=0.3")
    return run


@pytest.mark.parametrize(
    "change",
    [
        "cooccurrence_embeddings=true",
        "unigram_bias=true",
        "precision=amp_bf16",
        "eval_loader.dataset.split=train",
        "eval_loader.dataset.mlm_probability=0.4",
        "eval_subset_num_batches=1",
        "callbacks.early_stopper.patience=1ba",
        "model.model_config.classifier_dropout=null",
    ],
)
def test_a_finished_run_names_the_key_that_has_changed(finished, change):
    message = refused(*finished, "model.model_config.classifier_dropout=0.3", change)
    assert f"the change to {change.partition('=')[0].removesuffix('.patience')}" in message


def test_a_finished_run_takes_what_leaves_its_result_as_it_is(finished, corpus, tokenizer_dir):
    run = [*finished, "model.model_config.classifier_dropout=0.3"]
    shutil.copytree(corpus, "moved")
    same = ["data_local=moved", "precision=auto", f"tokenizer_name={tokenizer_dir}", "save_interval=1ba"]
    assert not plan_of(*run, *same, "model.model_config.layer_norm_eps=1e-12").timeline.has_steps

    write_lines(Path("text/val.txt"), make_documents(13, seed=2))
    convert("text", "other", "--tokenizer", tokenizer_dir, "--max_seq_len", 128)
    assert "eval_loader.dataset.local" in refused(*run, "eval_loader.dataset.local=other")
    shutil.copytree("other/val/128", "moved/val/128", dirs_exist_ok=True)
    assert "data_local" in refused(*run, "data_local=moved")


def test_a_resume_refuses_a_key_that_acted_before_the_first_step_and_names_one_that_comes_too_late(finished):
    run = [*finished, "max_duration=4ba"]
    assert "has unigram_bias=null. It acts only before the first step" in refused(*run, "unigram_bias=true")
    plan = plan_of(*run, "unigram_bias=false", "sampled_softmax_until=1ba")
    said = " ".join(message.text for message in plan.messages)
    assert "The change to sampled_softmax_until has no effect" in said
    assert "classifier_dropout is now unset, so the run keeps its 0.3" in said


@pytest.mark.parametrize(
    ("key", "more"),
    [
        ("task.teacher", ["task=distillation"]),
        ("task.guide", ["task._target_=guided_task.Guided"]),
        ("model.pretrained_model_name", ["model.name=hf_bert", "model.use_pretrained=true", "model.model_config=null"]),
    ],
)
def test_every_model_that_a_run_reads_counts_by_its_content(data, key, more):
    write_lines(Path("guided_task.py"), [OWN_TASK])
    folder = save_model("models/first")
    run = [*data, *more, "max_duration=1ba", "probes=null", f"{key}={folder}"]
    train(*run)
    shutil.copytree(folder, "models/moved")
    change_a_late_weight(folder)
    for duration in ("1ba", "2ba"):
        assert f"Name that one in {key}" in refused(*run, f"max_duration={duration}")
    shutil.rmtree(folder)
    moved = [f"{key}=models/moved"] * key.startswith("task.")
    assert not plan_of(*run, *moved).timeline.has_steps


def test_a_finished_phase_is_not_the_result_of_a_run_from_random_weights(data, trained):
    run = [*data, "max_duration=1ba", "probes=null"]
    train(*run, f"load_path={trained}/pretrained")
    assert "the change to load_path" in refused(*run)
    assert not plan_of(*run, "load_path=null").timeline.has_steps


def test_fine_tuning_names_its_changed_key_or_file(trained, capsys):
    shutil.copy(trained / "dev.conll", "dev.conll")
    run = [trained / "pretrained", f"train_file={trained}/train.conll", "eval_file=dev.conll", "max_duration=1ba"]
    finetune(*run, recipe="token-classification")

    def message(*changes):
        return refusal(capsys, finetune, *run, *changes, recipe="token-classification")

    assert "tag_kind" in message("tag_kind=words")
    assert "eval_interval" in message("eval_interval=5ba")
    assert "The best checkpoint so far was chosen by it" in message("best_metric=loss", "max_duration=2ba")


def test_a_run_that_the_last_release_wrote_is_finished_for_its_own_command_only():
    shutil.copytree(RELEASE, ".", symlinks=True, dirs_exist_ok=True)
    for name in ("stopped", "encoder-tiny", "encoder-base", "encoder-long", "tuned"):
        recipe, *run = record.RUNS[name]
        run.append("stop_at=2ep" if name == "tuned" else "stop_at=3ba")
        assert not plan_of(*run, recipe=recipe).timeline.has_steps
        assert "eval_subset_num_batches" in refused(*run, "eval_subset_num_batches=7", recipe=recipe)
