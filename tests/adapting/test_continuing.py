"""Going on from a published encoder: with no masked-LM head, and through a causal stage."""

import numpy as np
import pytest
import torch
import transformers
from adapting.models import published
from helpers import assert_same_run, command, convert, metrics, refusal, state, train

from bert_recipes.config.load import load_recipe
from bert_recipes.data.masking import next_token_batch
from bert_recipes.encoders.loading import restore
from bert_recipes.training.building import build_objective
from bert_recipes.training.resolve import resolve

RUN = "runs/continued-pretraining"
KEYS = ["data_local=corpus", "max_seq_len=16", "global_train_batch_size=8", "device=cpu", "precision=fp32"]


def without_head(tokenizers, kind, head="AutoModel", **changes):
    """Writes the model `old` with another head, or none, and a corpus for it."""
    published(tokenizers, kind, "wordpiece" if kind == "albert" else None, **changes)
    getattr(transformers, head).from_pretrained("old").save_pretrained("old")
    convert(tokenizers / "old.txt", "corpus", "--tokenizer", "old", "--max_seq_len", 16, "--val_fraction", 0.2)


@pytest.mark.parametrize("kind", ["bert", "distilbert", "xlm-roberta"])
def test_in_the_causal_stage_a_token_is_scored_as_if_the_text_ended_there(tokenizers, kind):
    published(tokenizers, kind)
    encoder, ids = restore("old").encoder, np.arange(5, 17)

    def logits(tokens, lengths):
        return torch.cat([*encoder.masked_lm_logits(next_token_batch(tokens, lengths))])

    whole = logits(ids, [8, 4])
    torch.testing.assert_close(whole[:3], logits(ids[:4], [4]), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(whole[7:], logits(ids[8:], [4]), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(whole[0], encoder.model(torch.tensor([[5]])).logits[0, 0], atol=1e-4, rtol=1e-4)
    assert not torch.allclose(whole[2], logits(np.array([9, 6, 7, 8]), [4])[2], atol=1e-3)


@pytest.mark.parametrize(
    ("kind", "head", "start"),
    [
        ("bert", "AutoModel", ["continued-pretraining", "load_path=old"]),
        ("xlm-roberta", "AutoModelForSequenceClassification", ["continued-pretraining", "load_path=old"]),
        ("modernbert", "AutoModel", ["continued-pretraining", "load_path=old"]),
        ("distilbert", "AutoModel", ["domain-adaptation", "model.pretrained_model_name=old"]),
    ],
)
def test_a_new_head_starts_at_the_tokens_frequencies_on_the_old_encoder(tokenizers, kind, head, start, capsys):
    without_head(tokenizers, kind, head)
    source, plan = restore("old"), resolve(load_recipe(start[0], [*start[1:], *KEYS]))
    encoder = build_objective(plan).objective.encoder.eval()
    assert "as the source has no masked-LM head" in capsys.readouterr().out
    batch = next(iter(plan.eval_loader))
    torch.testing.assert_close(encoder.states(batch), source.encoder.states(batch), atol=1e-4, rtol=1e-4)
    chances = encoder.model.get_output_embeddings().bias[: plan.tokenizer.size].exp()
    assert chances.sum().item() == pytest.approx(1, abs=1e-4)
    assert chances[source.tokenizer.encode(["the the"])[0][-1]] > 20 * chances[source.tokenizer.mask_id]


def test_a_run_resumes_exactly_across_the_end_of_its_causal_stage(tokenizers):
    without_head(tokenizers, "bert")
    keys = ["load_path=old", *KEYS, "max_duration=6ba", "eval_interval=0ba"]
    train(*keys, "save_folder=whole", recipe="continued-pretraining")
    for stop in ("2ba", "null"):
        train(*keys, f"stop_at={stop}", recipe="continued-pretraining", microbatch=4096)
    assert_same_run("whole", RUN, slice(-1, None))
    assert [bool(line.get("causal")) for line in metrics(RUN)] == [True] * 3 + [False] * 3
    assert state(RUN)["model"]["model.cls.predictions.bias"].std() > 0
    command("export", RUN, "out")
    assert restore("out").head.name == "fill-mask"


def test_an_architecture_that_cannot_be_causal_goes_without_unless_that_is_asked_for(tokenizers, capsys):
    without_head(tokenizers, "albert", embedding_size=8)
    keys = ["load_path=old", *KEYS, "max_duration=2ba", "freeze=null"]
    assert "Pass causal_until=null" in refusal(capsys, train, *keys, "causal_until=1ba", recipe="continued-pretraining")
    train(*keys, recipe="continued-pretraining")
    assert "causal stage: none, as this albert model" in capsys.readouterr().out
    assert not any(line.get("causal") for line in metrics(RUN))
