"""The encoder recipes, shrunk, through every stage of a model's life."""

import json
import math
import re
from collections import Counter
from pathlib import Path
from unittest import mock

import onnxruntime
import pytest
import torch
from helpers import (
    ALIBI_AND_MIXING,
    SMALL_ENCODER,
    assert_same_run,
    command,
    finetune,
    metrics,
    moments,
    predictions,
    refusal,
    results,
    state,
    stored,
    train,
)
from ranks import InMuonExchange, finish_on_ranks, run_ranks

from bert_recipes import load_model
from bert_recipes.benchmarks.step import ENCODER
from bert_recipes.config.files import shipped_recipes
from bert_recipes.config.load import load_recipe
from bert_recipes.data.dataset import MaskedDataset
from bert_recipes.encoders.loading import restore
from bert_recipes.model import attention, backends

C = "model.model_config"


def train_encoder(*overrides, recipe="encoder-tiny", **options):
    train(*SMALL_ENCODER, *overrides, recipe=recipe, **options)


def causal_steps(folder="runs/test"):
    return [line["step"] for line in metrics(folder, "causal")]


@pytest.fixture(scope="module")
def pretrained(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    train_encoder(f"data_local={corpus}", "device=cpu", "max_duration=200ba", f"save_folder={folder}")
    return folder


def test_it_learns_to_tell_left_from_right(pretrained, capsys):
    assert causal_steps(pretrained) == [*range(1, 51)]
    assert metrics(pretrained, "eval_loss")[-1]["eval_loss"] < 1.5  # Word frequencies give 4.5.
    starts = range(10, 80)
    runs = [" ".join(f"w{start + place}" for place in range(6)) for start in starts]
    for template, right, mirrored in (("{} [MASK]", 6, -1), ("[MASK] {}", -1, 6)):
        guesses = [own[0]["token_str"] for own in predictions(capsys, pretrained, *map(template.format, runs))]
        offsets = Counter(int(guess[1:]) - start for guess, start in zip(guesses, starts, strict=True))
        assert offsets[right] > max(20, 3 * offsets[mirrored])


def test_with_mixing_it_learns_that_sooner_and_from_two_words(data, capsys):
    train_encoder(*data, *ALIBI_AND_MIXING, "max_duration=80ba", "probes=null")
    assert predictions(capsys, "runs/test", "w10 w11 [MASK]")[0][0]["token_str"] == "w12"
    assert predictions(capsys, "runs/test", "[MASK] w10 w11")[0][0]["token_str"] == "w9"


def test_a_resume_is_exact_within_the_causal_stage_at_its_end_and_after_it(data):
    run = [*data, "final_mlm_probability=0.1", "mlm_span_length=2", f"{C}.hidden_dropout_prob=0.1", "eval_interval=0ba"]
    run += ["causal_until=3ba", "sampled_softmax_until=7ba"]
    train_encoder(*run, "save_folder=whole")
    for stop in ("stop_at=2ba", "stop_at=3ba", "stop_at=6ba", "stop_at=null"):
        train_encoder(*run, stop)
    assert causal_steps() == [1, 2, 3]
    assert_same_run("whole", "runs/test", evaluations=slice(-1, None))


def test_ranks_and_microbatches_change_neither_stage_nor_the_sampled_softmax(data):
    run = [*data, "precision=fp32", "max_duration=3ba", "causal_until=1ba", "optimizer.lr=1e-6", "probes=null"]
    run += ["sampled_softmax_until=2ba", "max_seq_len=16"]  # Few tokens, so that each rank lacks the other's targets.
    train_encoder(*run, "save_folder=one")
    finish_on_ranks(*SMALL_ENCODER, *run, "device_train_microbatch_size=3", recipe="encoder-tiny")
    torch.testing.assert_close(moments("runs/test"), moments("one"), rtol=1e-3, atol=1e-7)
    one, two = ([line["loss"] for line in metrics(folder)] for folder in ("one", "runs/test"))
    assert two == pytest.approx(one, rel=1e-5)


def test_a_rank_that_dies_in_muons_exchange_leaves_the_last_step_saved_and_the_resume_exact(data):
    run = [
        *SMALL_ENCODER,
        *data,
        "max_duration=5ba",
        "eval_interval=0ba",
        "probes=null",
        "device_train_microbatch_size=4",
    ]
    finish_on_ranks(*run, "save_folder=whole", recipe="encoder-tiny")
    statuses, outputs = run_ranks(*run, recipe="encoder-tiny", fault=InMuonExchange("SIGKILL", step=4, rank=1))
    assert statuses == [1, -9]
    assert "Step 3 is saved" in outputs[0]
    finish_on_ranks(*run, recipe="encoder-tiny")
    assert_same_run("whole", "runs/test")


def test_the_softmax_is_sampled_until_its_step_and_alike_in_all_microbatches(data, monkeypatch):
    is_sampled, make = [], MaskedDataset.batch

    def watched(dataset, request):
        batch = make(dataset, request)
        is_sampled.append((request.step, batch.candidates is not None))
        return batch

    monkeypatch.setattr(MaskedDataset, "batch", watched)
    run = [*data, "precision=fp32", "max_duration=3ba", "sampled_softmax_until=2ba", "optimizer.lr=1e-6", "probes=null"]
    train_encoder(*run, "save_folder=one")
    assert {step for step, flag in is_sampled if flag} == {1, 2}
    train_encoder(*run, "device_train_microbatch_size=3")
    torch.testing.assert_close(moments("runs/test"), moments("one"), rtol=1e-3, atol=1e-7)


def test_a_longer_run_and_a_later_phase_do_not_go_back_to_the_causal_stage(data, capsys):
    train_encoder(*data, "max_duration=4ba", "causal_until=0.5dur")
    train_encoder(*data, "max_duration=12ba", "causal_until=0.5dur")
    assert causal_steps() == [1, 2]
    train_encoder(*data, "load_path=runs/test", "save_folder=next")
    assert causal_steps("next") == []
    assert "causal stage: none" in capsys.readouterr().out


def test_the_masking_rate_moves_in_a_line_after_the_causal_stage(data, monkeypatch):
    shares, make = {}, MaskedDataset.batch

    def watched(dataset, request):
        batch = make(dataset, request)
        shares[request.step] = batch.target_count / (len(batch.input_ids) - 2 * len(batch.lengths))
        return batch

    monkeypatch.setattr(MaskedDataset, "batch", watched)
    rates = ["mlm_probability=0.7", "final_mlm_probability=0.1"]
    train_encoder(*data, *rates, "max_duration=4ba", "causal_until=1ba", "global_train_batch_size=50")
    assert shares[1] > 1  # Each token but the last is a target, special ones too.
    assert [shares[step] for step in (2, 3, 4)] == pytest.approx([0.7, 0.4, 0.1], abs=0.04)


def test_the_decoder_starts_at_the_corpus_frequencies(data, corpus):
    train_encoder(*data, "max_duration=1ba")  # The first step has a rate of 0.
    counts = Counter(token for ids in stored(corpus / "train/128", "input_ids") for token in ids.tolist())
    expected = [math.log((counts[token] + 1) / (counts.total() + 100)) for token in range(100)]
    assert restore("runs/test").model.get_output_embeddings().bias[:100].tolist() == pytest.approx(expected)


def test_the_embeddings_start_from_the_neighbours_in_the_corpus(data, capsys):
    def start(*overrides):
        train_encoder(*data, "max_duration=20ba", "stop_at=1ba", *overrides)  # The first step has a rate of 0.
        return load_model(overrides[-1].partition("=")[2])

    def next_word_is_closer(model):
        """Returns the share of words that are more like the word after them than like a distant one."""
        words = torch.nn.functional.normalize(model.get_input_embeddings().weight[5:100])
        return ((words * words.roll(1, 0)).sum(1) > (words * words.roll(40, 0)).sum(1)).float().mean()

    assert next_word_is_closer(start("cooccurrence_embeddings=false", "save_folder=drawn")) < 0.7
    assert "embeddings:" not in capsys.readouterr().out
    model = start("save_folder=counted")
    assert next_word_is_closer(model) > 0.95
    assert metrics("counted")[0]["loss"] < metrics("drawn")[0]["loss"] + 1  # Unscaled logits would add 3.


def test_an_untied_decoder_keeps_its_input_at_full_size(data):
    train_encoder(*data, "max_duration=1ba", "model.model_config.tie_word_embeddings=false")
    assert restore("runs/test").model.cls.predictions.transform.LayerNorm.weight.unique().tolist() == [1]


def test_neighbours_are_counted_once_and_in_proportion_to_the_run(data, capsys):
    run = [*data, "max_duration=2ba", "global_train_batch_size=3"]
    command("plan", "encoder-tiny", *SMALL_ENCODER, *run)
    train_encoder(*run, "stop_at=1ba")
    train_encoder(*run)
    train_encoder(*run, "load_path=runs/test", "save_folder=next")
    assert re.findall(r"counting neighbours in (\d+)", capsys.readouterr().out) == ["24"]


@pytest.mark.parametrize("optimizer", ["muon", "decoupled_adamw", "lamb"])
def test_each_kind_of_parameter_has_its_rate_scaled_to_the_width(data, optimizer):
    rates = ["optimizer.lr=1e-3", "optimizer.embedding_lr_scale=3", "optimizer.vector_lr_scale=5"]
    constant = ["scheduler.alpha_f=1", "max_duration=3ba"]
    train_encoder(*data, f"optimizer.name={optimizer}", "optimizer.momentum=null", *rates, *constant)
    (saved,) = state("runs/test")["optimizers"].values()
    rate_of = {name.split("bert.")[-1]: group["lr"] for group in saved["param_groups"] for name in group["params"]}
    names = ("encoder.layer.0.mlp.wo.weight", "embeddings.word_embeddings.weight", "encoder.final_norm.weight")
    assert [rate_of[name] for name in names] == pytest.approx([2e-3, 6e-3, 1e-2])  # 32 is a quarter of lr_width.
    assert metrics("runs/test")[-1]["lr"] == pytest.approx(2e-3)


def test_later_phases_keep_the_model_and_the_long_one_changes_its_reach(pretrained, data, capsys):
    short = [*data, "max_duration=2ba", "global_train_batch_size=4"]
    train(*short, f"load_path={pretrained}", recipe="encoder-512")
    said = capsys.readouterr().err
    assert "model_config" not in said
    assert "max_seq_len is 512, but the sequences" in said
    before = metrics("runs/encoder-512", "eval_loss")[0]
    assert (before["step"], before["eval_loss"] < 1.5) == (0, True)
    train(*short, "load_path=runs/encoder-512", "max_seq_len=512", recipe="encoder-long")
    assert "rope_theta changes from 10000" in capsys.readouterr().err
    config = restore("runs/encoder-long").model.config
    assert (config.hidden_size, config.rope_theta, config.layer_windows) == (32, 160000, ENCODER["layer_windows"])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["causal_until=10ba"], "leaves no step for masked-LM"),
        (["causal_until=1dur"], "below 1dur"),
        (["model.name=hf_bert"], "pass causal_until=null sampled_softmax_until=null cooccurrence_embeddings=null"),
        (["optimizer.name=lamb", "optimizer.momentum=0.9"], "optimizer.betas"),
        ([f"{C}.alibi_slopes=[1,2,3]"], "needs 2 slopes"),
    ],
)
def test_settings_that_cannot_work_are_refused(data, capsys, overrides, message):
    assert message in refusal(capsys, train_encoder, *data, *overrides)


@pytest.mark.parametrize("change", [f"{C}.rope_theta=500", f"{C}.input_mixing=true"])
def test_a_resume_refuses_other_options(data, capsys, change):
    train_encoder(*data, "stop_at=1ba")
    assert change.partition("=")[0] in refusal(capsys, train_encoder, *data, change)


@pytest.mark.parametrize(
    ("recipe", "kind", "metric"), [("classification", "csv", "accuracy"), ("token-classification", "conll", "f1")]
)
def test_it_is_fine_tuned_and_exported_with_onnx(pretrained, trained, capsys, recipe, kind, metric):
    files = [f"train_file={trained}/train.{kind}", f"eval_file={trained}/dev.{kind}"]
    finetune(pretrained, *files, "max_duration=4ep", "save_folder=tuned", recipe=recipe)
    assert results("tuned")[metric] == 1
    command("export", "tuned", "out", "--onnx")
    assert json.loads(Path("out/config.json").read_text())["model_type"] == "modernbert"
    ids = torch.randint(5, 100, (3, 170))
    mask = torch.stack([torch.arange(170) < end for end in (170, 169, 5)])
    inputs = {"input_ids": ids, "attention_mask": mask.long()}
    (logits,) = onnxruntime.InferenceSession("out/model.onnx").run(None, {k: v.numpy() for k, v in inputs.items()})
    real = mask if logits.ndim == 3 else slice(None)
    expected = restore("tuned").model(**inputs).logits
    torch.testing.assert_close(torch.tensor(logits)[real], expected[real], atol=1e-4, rtol=1e-4)


def test_a_model_with_alibi_and_mixing_is_exported_with_its_code_and_with_onnx(data):
    train_encoder(*data, *ALIBI_AND_MIXING)
    command("export", "runs/test", "out", "--onnx")
    assert json.loads(Path("out/config.json").read_text())["neighbour_mixing"]
    ids = torch.randint(5, 100, (3, 70))
    mask = torch.stack([torch.arange(70) >= start for start in (0, 1, 50)]).long()
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}
    (logits,) = onnxruntime.InferenceSession("out/model.onnx").run(None, {k: v.numpy() for k, v in inputs.items()})
    torch.testing.assert_close(torch.tensor(logits), restore("out").model(**inputs).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("recipe", [name for name in shipped_recipes() if name.startswith("encoder-")])
def test_every_recipe_evaluates_a_bounded_part_and_is_exported_as_modernbert(pretrained, data, recipe):
    loaded = load_recipe(recipe, ["load_path=any"])
    evaluations = 4 if loaded.eval_interval.unit == "dur" else loaded.max_duration.value / loaded.eval_interval.value
    assert 0 < evaluations * loaded.eval_subset_num_batches < 0.2 * loaded.max_duration.value
    start = [f"load_path={pretrained}"] if loaded.load_mode == "new_phase" else []
    train_encoder(*data, *start, "max_seq_len=64", "max_duration=2ba", "probes=null", recipe=recipe)
    command("export", "runs/test", "out")
    assert not [*Path("out").glob("*.py")]
    assert json.loads(Path("out/config.json").read_text())["architectures"] == ["ModernBertForMaskedLM"]


def test_the_step_benchmark_times_the_recipes_model():
    config = load_recipe("encoder-base").model.model_config
    assert {name: getattr(config, name) or value * 0 for name, value in ENCODER.items()} == ENCODER


def test_the_largest_attention_logit_is_logged_with_each_evaluation(pretrained, corpus):
    assert all(line["max_attention_logit"] > 0 for line in metrics(pretrained, "eval_loss"))
    encoder, ids = restore(str(pretrained)).encoder, stored(corpus / "val/128", "input_ids")[0].astype("int64")
    largest = []

    def recording(lengths, slopes, window):
        def attend(qkv, dropout):
            logits = torch.einsum("qhs,khs->hqk", *qkv[:2]) / 4
            reach = window.left or len(ids)
            largest.append(
                max(logits.diagonal(own, 1, 2).max() for own in range(1 - len(ids), len(ids)) if abs(own) <= reach)
            )
            return attention.textbook(lengths, slopes, window)(qkv, dropout)

        return attend

    with mock.patch.dict(backends.BACKENDS, sdpa=recording), torch.no_grad():
        encoder.model(torch.from_numpy(ids)[None])
    assert encoder.largest_attention_logit(ids) == pytest.approx(float(max(largest)), rel=1e-4)
