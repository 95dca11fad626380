"""Going on from a published encoder that has no masked-LM head."""

import pytest
import torch
import transformers
from adapting.models import published
from helpers import assert_same_run, command, convert, state, train

from bert_recipes.config.load import load_recipe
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


@pytest.mark.parametrize("kind", ["bert", "albert", "xlm-roberta", "distilbert", "modernbert"])
def test_the_head_is_trained_first_and_alone_and_the_run_resumes_exactly(tokenizers, kind):
    without_head(tokenizers, kind, **({"embedding_size": 8} if kind == "albert" else {}))
    keys = ["load_path=old", *KEYS, "max_duration=10ba", "eval_interval=0ba"]
    train(*keys, "save_folder=whole", recipe="continued-pretraining")
    train(*keys, "stop_at=2ba", recipe="continued-pretraining")
    early = state(RUN)["model"]
    train(*keys, recipe="continued-pretraining")
    assert_same_run("whole", RUN, slice(-1, None))
    source = [weight for weight in restore("old").model.parameters() if weight.ndim == 2]

    def unchanged(weights):
        return sum(any(torch.equal(own[: len(old)], old) for own in weights) for old in source)

    # A pooler is dropped, and ALBERT's projection of its embeddings is not frozen.
    assert unchanged(early.values()) >= len(source) - 2 > 5
    assert unchanged(state(RUN)["model"].values()) == 0
    command("export", RUN, "out")
    assert restore("out").head.name == "fill-mask"
