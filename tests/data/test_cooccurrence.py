"""Word vectors from counts of neighbours."""

import numpy as np
import pytest
import torch

from bert_recipes.data import cooccurrence
from bert_recipes.data.cooccurrence import count_neighbours, word_vectors
from bert_recipes.data.masking import next_token_batch


def batch_of(sequences):
    return next_token_batch(np.concatenate(sequences), [len(sequence) for sequence in sequences])


def counted(sequences, vocabulary):
    batch = batch_of(sequences)
    return count_neighbours([batch], np.bincount(batch.input_ids, minlength=vocabulary))


def test_the_counts_are_those_of_every_pair_within_a_sequence(monkeypatch):
    monkeypatch.setattr(cooccurrence, "_MOST_COUNTS", 12 * 3 * 7)  # It leaves room for seven contexts.
    random = np.random.RandomState(0)
    sequences = [random.randint(12, size=length) for length in (30, 9, 6, 5, 2, 1, 17)]
    commonest = random.permutation(12).tolist()
    expected = torch.zeros(12, 3, 12, dtype=torch.int32)
    for sequence in sequences:
        for here, token in enumerate(sequence):
            for there, other in enumerate(sequence):
                if 0 < abs(there - here) <= 5:
                    expected[token, {-1: 0, 1: 1}.get(there - here, 2), commonest.index(other)] += 1
    frequencies = np.array([100 - commonest.index(token) for token in range(12)])
    counts = count_neighbours([batch_of(sequences[:4]), batch_of(sequences[4:])], frequencies)
    assert torch.equal(counts, expected[:, :, :7])


def test_words_that_stand_in_the_same_places_get_similar_vectors():
    random = np.random.RandomState(0)
    sentences = [10 * np.arange(4) + random.randint(10, size=4) for _ in range(4000)]  # Four kinds of ten words.
    torch.manual_seed(0)
    vectors = word_vectors(counted(sentences, 40), 4)
    similarity = vectors @ vectors.T
    is_same_kind = torch.arange(40) // 10 == torch.arange(40)[:, None] // 10
    assert similarity[is_same_kind].min() > similarity[~is_same_kind].max()


@pytest.mark.parametrize("sequences", [[[0, 1, 2, 1]], [[1]], [[1] * 50]])
def test_a_tiny_text_still_gives_each_token_a_vector_of_its_own(sequences):
    torch.manual_seed(0)
    vectors = word_vectors(counted(sequences, 6), 64)
    torch.testing.assert_close(vectors.norm(dim=1), torch.ones(6))
    assert (vectors @ vectors.T).fill_diagonal_(0).max() < 0.9
