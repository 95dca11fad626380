"""Truncation gives what the tokenizer's own does."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bert_recipes.data import inputs
from bert_recipes.tokenization.tokenizer import Tokenizer

TEXTS = st.lists(st.sampled_from(["w1", "w2", "[MASK]", "?", " " * 40]), max_size=30).map(" ".join)


@pytest.fixture(scope="module", params=["right", "left"])
def tokenizer(request, tokenizer_dir):
    loaded = Tokenizer(str(tokenizer_dir))
    loaded.pretrained.truncation_side = request.param
    return loaded


@given(st.lists(TEXTS, min_size=1, max_size=2), st.integers(5, 24))
def test_rows_are_cut_as_the_tokenizer_cuts_them(tokenizer, row, longest):
    (ours,) = inputs.encode_texts(tokenizer, [row], longest)
    batch = [row[0] if len(row) == 1 else tuple(row)]
    (theirs,) = tokenizer.pretrained(batch, truncation=True, max_length=longest).encodings
    assert (ours.ids.tolist(), ours.segments.tolist()) == (theirs.ids, theirs.type_ids)
    assert ours.is_cut == bool(theirs.overflowing)


@pytest.mark.parametrize("start", ["", " " * 30_000])
def test_a_long_text_keeps_its_first_tokens(tokenizer_dir, start):
    tokenizer = Tokenizer(str(tokenizer_dir))
    (long,), (short,) = (inputs.encode_texts(tokenizer, [[start + "w1 w2 " * n] * 2], 16) for n in (20_000, 20))
    assert (long.ids.tolist(), long.is_cut) == (short.ids.tolist(), True)
