"""The blocks of `transformers` on the real tokens alone."""

import numpy as np
import pytest
import torch
from transformers import AutoConfig

from bert_recipes.data.batch import Batch
from bert_recipes.encoders.huggingface import HuggingFaceEncoder
from bert_recipes.encoders.interface import HEADS
from bert_recipes.encoders.unpadded import LAYOUTS

LENGTHS = [60, 9, 9, 3]


def new_encoder(kind, head):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
    config = AutoConfig.for_model(kind, vocab_size=100, pad_token_id=0, initializer_range=0.3, hidden_dim=24, **sizes)
    return HuggingFaceEncoder(HEADS[head].auto_class.from_config(config), HEADS[head]).eval()


def new_batch(head):
    ids = np.random.default_rng(0).integers(5, 100, sum(LENGTHS))
    is_first = np.concatenate([np.arange(length) == 0 for length in LENGTHS])
    return Batch(ids, np.where(is_first if head == "classify" else ids % 3 == 0, 0, -100), LENGTHS)


def gradients(encoder, outputs):
    return torch.autograd.grad(outputs.sin().sum(), [*encoder.parameters()], allow_unused=True)


@pytest.mark.parametrize("head", ["classify", "tag"])
@pytest.mark.parametrize("kind", [*LAYOUTS, "mpnet"])
def test_logits_and_gradients_are_those_of_each_sequence_alone(kind, head):
    encoder, batch = new_encoder(kind, head), new_batch(head)
    assert encoder.pads_batches == (kind == "mpnet")
    alone = [encoder.model(row[None]).logits for row in torch.from_numpy(batch.input_ids).split(LENGTHS)]
    expected = torch.cat(alone) if head == "classify" else torch.cat(alone, 1)[0, batch.positions]
    for module in encoder.modules():  # The faster products serve in training only.
        module.training = isinstance(module, torch.nn.Linear)
    logits = encoder.logits(batch)
    torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(gradients(encoder, logits), gradients(encoder, expected), rtol=1e-3, atol=1e-4)


def test_the_blocks_see_no_padding_and_the_last_one_feeds_only_what_is_read():
    encoder, rows = new_encoder("bert", "classify"), []
    for layer in encoder.model.bert.encoder.layer:
        layer.intermediate.dense.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    encoder.logits(new_batch("classify"))
    assert rows == [sum(LENGTHS), len(LENGTHS)]


def test_a_hook_on_a_block_is_still_called():
    encoder, calls = new_encoder("bert", "classify"), []
    encoder.model.bert.encoder.layer[0].register_forward_hook(lambda *_: calls.append(1))
    encoder.logits(new_batch("classify"))
    assert calls


def test_gradient_checkpointing_repeats_the_dropout():
    encoder, batch, found = new_encoder("bert", "tag").train(), new_batch("tag"), []
    for _ in range(2):
        torch.manual_seed(1)
        found.append(gradients(encoder, encoder.logits(batch)))
        encoder.model.gradient_checkpointing_enable({"use_reentrant": False})
    torch.testing.assert_close(*found, rtol=0, atol=0)
    assert not torch.equal(encoder.logits(batch), encoder.logits(batch))


def test_a_batch_without_targets_reaches_every_weight():
    encoder, batch = new_encoder("bert", "tag").train(), new_batch("tag")
    batch.labels[:] = -100
    assert not any(gradient is None or gradient.any() for gradient in gradients(encoder, encoder.logits(batch)))
