"""Next-token targets, masked spans, and the sampled softmax."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import CLS, SEP, masked_lm

from bert_recipes.data.batch import Batch
from bert_recipes.data.masking import STRIDE, Masker, choose_candidates, joint_candidates, next_token_batch
from bert_recipes.model import MosaicBertConfig, MosaicBertForMaskedLM
from bert_recipes.tokenization.tokenizer import Tokenizer

SIZES = {"num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}


def test_the_next_token_never_comes_from_another_sequence():
    batch = next_token_batch(np.array([CLS, 7, 8, SEP, CLS, 9, SEP]), [4, 3])
    assert batch.labels.tolist() == [7, 8, SEP, -100, 9, SEP, -100]
    assert batch.is_causal


@pytest.mark.parametrize("span", [1, 3])
def test_spans_keep_the_rate_and_have_their_length(tokenizer_dir, span):
    masker = Masker(Tokenizer(str(tokenizer_dir)), 0.2, seed=0, span_length=span)
    picked = masker(np.full(100_000, 7), [1000] * 100, np.arange(100), step=1).labels == 7
    runs = [len([*run]) for is_picked, run in itertools.groupby(picked) if is_picked]
    assert picked.mean() == pytest.approx(0.2, abs=0.01)
    assert np.mean(runs) == pytest.approx(span / 0.8, rel=0.05)  # Two picked spans may touch.


def test_candidates_hold_the_targets_and_over_a_round_weigh_each_token_once():
    targets = np.array([901, 3, 3, 40])
    weights = np.zeros(1001)
    for step in range(STRIDE):
        candidates = choose_candidates(targets, 1001, step)
        assert len(candidates.ids) in (128, 192)
        assert candidates.ids[candidates.places_of(targets)].tolist() == targets.tolist()
        np.add.at(weights, candidates.ids, np.exp(candidates.log_weights))
    assert weights / STRIDE == pytest.approx(np.ones(1001))


def test_the_ranks_candidates_join_to_those_of_the_whole_batch():
    targets = np.array([901, 3, 3, 40, 1000, 8, 993])
    for step in range(STRIDE):
        parts = [choose_candidates(targets[rank::3], 1001, step) for rank in range(3)]
        np.testing.assert_equal(joint_candidates(parts), choose_candidates(targets, 1001, step))


@pytest.mark.parametrize("is_hooked", [False, True])
@pytest.mark.parametrize("targets", [[5, 17, 5], [5, 17, 199]])  # The filler may repeat a target.
def test_the_sampled_loss_and_its_gradients_are_those_of_the_weighted_softmax(targets, is_hooked):
    encoder = masked_lm(MosaicBertForMaskedLM(MosaicBertConfig.for_vocabulary(200, **SIZES))).encoder.eval()
    decoder = encoder.model.get_output_embeddings()
    if is_hooked:
        decoder.register_forward_hook(lambda *_: None)
    batch = Batch(np.array([7, 8, 9]), np.array(targets), [3])
    weights = torch.zeros(256)
    weights[2:200:STRIDE] = STRIDE
    weights[targets] = 1
    (logits,) = encoder.masked_lm_logits(batch)
    expected = ((logits.exp() * weights).sum(1).log() - logits[range(3), targets]).mean()
    actual = encoder.masked_lm_loss(replace(batch, candidates=choose_candidates(batch.targets, 200, step=10)))
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, [*decoder.parameters()]) for loss in (actual, expected)))
