"""The CPU's bf16 operators against the plain formula in fp64."""

import copy

import pytest
import torch
from transformers import BertConfig, BertForMaskedLM

from bert_recipes.encoders.interface import adapt_to_cpu_bf16
from bert_recipes.model import MosaicBertConfig, MosaicBertForMaskedLM, attention, cpu, heads
from bert_recipes.model.backends import relative_error

pytestmark = pytest.mark.usefixtures("either_bf16")
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}


def mosaic_bert():
    return MosaicBertForMaskedLM(MosaicBertConfig(64, **SIZES, hidden_dropout_prob=0.0, initializer_range=0.1))


def stock_bert():
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return BertForMaskedLM(BertConfig(vocab_size=64, **SIZES, **no_dropout, initializer_range=0.1))


@pytest.mark.parametrize("build", [mosaic_bert, stock_bert])
def test_every_gradient_of_a_large_batch_is_right(build):
    """torch's own bf16 LayerNorm would be off by a third on this many tokens, and the loss takes several chunks."""
    torch.manual_seed(0)
    model, ids = build().train(), torch.randint(1, 8, (70, 120))
    plain, mask = copy.deepcopy(model).double(), (torch.arange(120) < torch.tensor([120] * 68 + [50, 3])[:, None])
    batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": torch.where(mask, ids, -100)}
    if build is stock_bert:
        adapt_to_cpu_bf16(model)
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(**batch).loss
    expected = plain(**batch).loss
    (loss + expected).backward()
    assert 1e-6 < relative_error(loss, expected) < 0.005
    for (name, ours), theirs in zip(model.named_parameters(), plain.parameters(), strict=True):
        if not name.endswith("key.bias"):  # Its true gradient is 0.
            assert relative_error(ours.grad, theirs.grad, order=2) < 0.04, name


@pytest.mark.parametrize("lengths", [[520, 200, 200, 9], [64] * 9 + [1]])
def test_attention_is_right_on_either_side_of_its_limits(lengths):
    torch.manual_seed(0)
    qkv, slopes = torch.randn(sum(lengths), 3, 2, 16).bfloat16(), attention.alibi_slopes(2, torch.device("cpu"))
    upstream, results = torch.randn(sum(lengths), 2, 16), []
    for backend, dtype in ((cpu.sdpa_by_length, torch.bfloat16), (attention.textbook, torch.float64)):
        leaf = qkv.to(dtype).requires_grad_()
        output = backend(lengths, slopes)(leaf.unbind(1), 0.0)
        results.append((output, *torch.autograd.grad(output, leaf, upstream.to(dtype))))
    assert all(relative_error(ours, plain) < 0.02 for ours, plain in zip(*results, strict=True))


def test_attention_dropout_drops_and_keeps_the_mean():
    torch.manual_seed(0)
    attend = cpu.sdpa_by_length([200] * 4, attention.alibi_slopes(2, torch.device("cpu")))
    context = attend(torch.ones(3, 800, 2, 8).bfloat16().unbind(), 0.3).float()
    assert context.mean() == pytest.approx(1, abs=0.02)
    assert context.std() > 0.03


def test_a_target_that_the_model_rules_out_has_its_large_loss():
    bias = torch.tensor([0.0, -60.0], requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        loss = heads.decoder_loss(torch.zeros(1, 4), torch.zeros(2, 4), bias, torch.tensor([1]), 2)
    assert loss.item() == pytest.approx(60, abs=0.01)
    assert torch.autograd.grad(loss, bias)[0].tolist() == [1, -1]
