"""Both kinds of model behind `Encoder`."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import command, finetune, masked_lm, state, train
from transformers import AutoModelForMaskedLM, BertConfig, BertForMaskedLM

import bert_recipes
from bert_recipes.data.batch import Batch
from bert_recipes.model import MosaicBertConfig, MosaicBertForMaskedLM

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
TABLE, DECODER = "bert.embeddings.word_embeddings.weight", "cls.predictions.decoder.weight"


def new_model(kind, **settings):
    torch.manual_seed(0)
    if kind == "mosaic_bert":
        return MosaicBertForMaskedLM(MosaicBertConfig.for_vocabulary(100, **SIZES, **settings))
    return BertForMaskedLM(BertConfig(vocab_size=100, **SIZES, **settings))


@pytest.mark.parametrize("kind", ["mosaic_bert", "hf_bert"])
def test_outputs_at_the_targets_are_the_models_own(kind):
    encoder = masked_lm(new_model(kind)).encoder.eval()
    lengths = [90, 7, 3]
    ids = np.random.default_rng(0).integers(5, 100, sum(lengths))
    batch = Batch(ids, np.where(ids % 3 == 0, ids, -100), lengths)
    alone = [encoder.model(row[None], output_hidden_states=True) for row in torch.from_numpy(ids).split(lengths)]
    states = torch.cat([output.hidden_states[-1][0] for output in alone])[batch.positions]
    logits = torch.cat([output.logits[0] for output in alone])[batch.positions]
    torch.testing.assert_close(encoder.states(batch), states)
    torch.testing.assert_close(torch.cat([*encoder.masked_lm_logits(batch)]), logits)
    loss = torch.nn.functional.cross_entropy(logits, torch.from_numpy(batch.targets))
    torch.testing.assert_close(encoder.masked_lm_loss(batch), loss)


@pytest.mark.parametrize("kind", ["mosaic_bert", "hf_bert"])
def test_a_stored_config_is_kept_whole(kind, data, trained, tokenizer_dir):
    source = new_model(kind, tie_word_embeddings=False, classifier_dropout=0.35)
    source.save_pretrained("source")
    bert_recipes.load_tokenizer(trained / "pretrained").save_pretrained("source")
    train(*data, "load_path=source", f"model.name={kind}", "max_duration=2ba", "optimizer.lr=1e-6")
    weights = state("runs/test")["model"]
    for key in (TABLE, DECODER):
        torch.testing.assert_close(weights[f"model.{key}"], source.state_dict()[key], rtol=0, atol=1e-4)
    assert not torch.allclose(weights[f"model.{TABLE}"], weights[f"model.{DECODER}"], atol=1e-3)

    command("export", "runs/test", "out")
    exported = AutoModelForMaskedLM.from_pretrained("out", trust_remote_code=True)
    assert torch.equal(exported.state_dict()[DECODER], weights[f"model.{DECODER}"][:100])
    assert json.loads(Path("out/config.json").read_text())["classifier_dropout"] == 0.35
    finetune("runs/test", f"train_file={trained}/train.csv", "max_duration=1ba")
    assert bert_recipes.load_model("runs/classification").config.classifier_dropout == 0.35
