"""Next-token targets and masked spans."""

import itertools

import numpy as np
import pytest
from helpers import CLS, SEP

from bert_recipes.data.masking import Masker, next_token_batch
from bert_recipes.tokenization.tokenizer import Tokenizer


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
