"""Architectures of transformers, and what the loader's options mean for a run."""

from pathlib import Path

import pytest
import torch
import transformers
from helpers import (
    CLS,
    NO_DROPOUT,
    PAD,
    SEP,
    assert_same_run,
    convert,
    locked_only,
    make_documents,
    metrics,
    moments,
    refusal,
    train,
    write_lines,
)
from ranks import finish_on_ranks

from bert_recipes.checkpoints.folder import open_checkpoint
from bert_recipes.config.load import load_recipe
from bert_recipes.training.resolve import resolve

SIZES = {"num_hidden_layers": 2, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32}
TINY = [*(f"model.model_config.{name}={value}" for name, value in SIZES.items()), "global_train_batch_size=4"]
RUN = "runs/test"


@pytest.fixture(scope="module")
def long_data(tmp_path_factory, tokenizer_dir):
    """With sequences that reach the last position."""
    folder = tmp_path_factory.mktemp("long")
    documents = [" ".join(make_documents(25, seed=seed)) for seed in range(4)]
    convert(write_lines(folder / "a.txt", documents), folder / "shards", "--tokenizer", tokenizer_dir)
    return [f"data_local={folder}/shards", "device=cpu"]


@pytest.mark.parametrize("name", ["roberta", "albert", "modernbert"])
def test_each_recipe_goes_from_128_to_512_and_resumes_there(long_data, name, capsys):
    run = [*long_data, *TINY, "max_duration=3ba", "optimizer.name=muon"]
    train(*run, "save_folder=first", recipe=f"{name}-base", microbatch="auto")
    assert "head: on masked positions only" in capsys.readouterr().out
    run += ["load_path=first", "max_seq_len=512"]
    for more in (["save_folder=whole"], ["save_folder=resumed", "stop_at=2ba"], ["save_folder=resumed"]):
        train(*run, *more, recipe=f"{name}-base")
    assert_same_run("resumed", "whole", evaluations=slice(-1, None))
    assert metrics("whole")[0]["tokens"] > 1000
    checkpoint = open_checkpoint("whole")
    config = checkpoint.model_config
    assert (config["model_type"], config["vocab_size"]) == (name, 100)
    assert [config[f"{role}_token_id"] for role in ("pad", "bos", "eos")] == [PAD, CLS, SEP]
    assert any("momentum" in stored for stored in checkpoint.moments.values())
    assert load_recipe("whole/recipe.yaml").model == load_recipe(f"{name}-base", run).model


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("bert", ""),
        ("electra", "embedding_size=8"),
        ("deberta-v2", "relative_attention=true"),
        (
            "distilbert",
            "hidden_dim=8 intermediate_size=null hidden_dropout_prob=null attention_probs_dropout_prob=null",
        ),
    ],
)
def test_any_architecture_trains_alike_with_its_head_on_masked_positions(data, kind, settings):
    run = [*data, "model.name=hf_bert", f"model.model_type={kind}", "max_duration=1ba", "eval_loader=null"]
    run += [f"model.model_config.{setting}" for setting in settings.split()]
    train(*run)
    train(*run, "model.sparse_head=false", "save_folder=whole", microbatch="auto")
    torch.testing.assert_close(moments(RUN), moments("whole"), rtol=1e-3, atol=1e-7)


@locked_only
def test_an_architecture_with_unused_weights_trains_on_two_ranks(data):
    run = [*data, "model.name=hf_bert", "model.model_type=roberta", "max_duration=3ba", "eval_loader=null"]
    finish_on_ranks(*run, "model.model_config.position_embedding_type=relative_key")
    assert len(metrics(RUN)) == 3


@pytest.mark.parametrize(
    ("recipe", "override", "message"),
    [
        ("roberta-base", "max_seq_len=513", "position table ends at 512"),
        ("albert-base", "model.model_config.embeding_size=8", "Did you mean 'embedding_size'"),
        ("albert-base", "model.model_config.embedding_size=big", "must be of the kind of 128"),
        ("albert-base", "model.model_type=alberto", "Did you mean 'albert'"),
        ("modernbert-base", "model.model_config.hidden_dropout_prob=0.1", "not a setting of modernbert"),
        ("mosaic-bert-base", "model.model_config.embedding_size=8", "Unknown key"),
        ("mosaic-bert-base", "model.model_type=albert", "model.name=hf_bert"),
        ("mosaic-bert-base", "scheduler.power=2", "no effect on linear"),
    ],
)
def test_a_mistake_is_named(data, capsys, recipe, override, message):
    assert message in refusal(capsys, train, *data, *TINY, override, recipe=recipe)


def test_domain_adaptation_starts_at_the_models_own_loss(data, tokenizer_dir):
    config = transformers.RobertaConfig(vocab_size=128, pad_token_id=PAD, initializer_range=0.5, **SIZES)
    model = transformers.RobertaForMaskedLM(config).eval()
    model.save_pretrained("published")
    transformers.AutoTokenizer.from_pretrained(tokenizer_dir).save_pretrained("published")
    run = [*data, "model.pretrained_model_name=published", "global_train_batch_size=16", "max_duration=1ba"]
    run += ["precision=fp32"]
    (batch,) = resolve(load_recipe("domain-adaptation", run)).eval_loader
    rows = [row for row in batch.split(1) if row.target_count]
    losses = [model(torch.tensor(row.input_ids)[None], labels=torch.tensor(row.labels)[None]).loss for row in rows]
    own = sum(loss.item() * row.target_count for loss, row in zip(losses, rows, strict=True)) / batch.target_count
    train(*run, recipe="domain-adaptation")
    first = metrics("runs/domain-adaptation", "eval_loss")[0]
    assert (first["step"], first["eval_loss"]) == (0, pytest.approx(own, rel=1e-5))


@pytest.mark.parametrize("model", ["mosaic_bert", "hf_bert"])
def test_packed_documents_train_as_they_would_alone(tokenizer_dir, model):
    write_lines(Path("in/train.txt"), make_documents(40, 30))
    write_lines(Path("in/val.txt"), make_documents(9, 30))
    manifest = convert("in", "packed", "--tokenizer", tokenizer_dir, "--max_seq_len", 128, "--pack")
    samples = [split["views"][0]["sequences"] for split in manifest["splits"].values()]
    assert samples[0] < 8
    run = ["data_local=packed", "device=cpu", f"model.name={model}", *NO_DROPOUT, "max_duration=1ba"]
    run += [f"global_train_batch_size={samples[0]}", "whole_word_masking=true", "precision=fp32"]
    (batch,) = resolve(load_recipe("test/main", run)).train_loader
    assert (len(batch.lengths), batch.samples) == (40, samples[0])
    assert all(len(part.lengths) * max(part.lengths) <= 256 for part in batch.split(2))
    assert batch.input_ids[torch.tensor([0, *batch.lengths[:-1]]).cumsum(0)].tolist() == [CLS] * 40
    train(*run)
    train(*run, "device_train_microbatch_size=1", "save_folder=small")
    torch.testing.assert_close(moments(RUN), moments("small"), rtol=1e-3, atol=1e-7)
    assert metrics("small", "eval_loss")[0]["eval_samples"] == samples[1]


def test_the_mix_recipe_reads_both_corpora(corpus, capsys):
    Path("both").mkdir()
    for name in ("wikipedia", "books"):
        Path("both", name).symlink_to(corpus)
    train("data_remote=both", "device=cpu", *TINY, "max_duration=1ba", recipe="mosaic-bert-wiki-books")
    assert "mix: from step 1, wikipedia 75%, books 25%" in capsys.readouterr().out
