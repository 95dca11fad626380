from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from bert_recipes.data.order import Batching, Cursor, Mix, StreamOrder

shard_sizes = st.lists(st.integers(1, 9), min_size=1, max_size=12)


@given(shard_sizes, st.none() | st.integers(0, 99), st.none() | st.integers(1, 30), st.integers(0, 200))
def test_each_pass_has_each_sample_once_and_any_position_is_reached_directly(sizes, seed, block, start):
    total = sum(sizes)
    whole = StreamOrder([0], sizes, seed, block).take(0, 300 + 2 * total)
    assert sorted(whole[:total]) == sorted(whole[total : 2 * total]) == list(range(total))
    assert StreamOrder([0], sizes, seed, block).take(start, start + 20).tolist() == whole[start : start + 20].tolist()


def test_passes_and_seeds_differ_and_shards_are_mixed():
    first, second = StreamOrder([0], [100] * 4, 1).take(0, 800).reshape(2, 400)
    assert first.tolist() != second.tolist() != StreamOrder([0], [100] * 4, 2).take(400, 800).tolist()
    assert len(set(first[:40] // 100)) == 4


def test_the_order_never_changes():
    """A checkpoint stores only a position in it."""
    assert StreamOrder([0], [3, 4, 2], 17, 8).take(0, 12).tolist() == [5, 2, 3, 1, 4, 6, 0, 7, 8, 1, 2, 7]


def test_a_corpus_the_size_of_c4_is_entered_anywhere_without_listing_it():
    ids = StreamOrder([0], [250_000] * 6400, 17, 500_000).take(1_599_000_000, 1_599_004_096)
    assert len(set(ids)) == 4096


@given(st.lists(st.integers(0, 40), min_size=1, max_size=4).filter(any), st.integers(1, 9), st.integers(0, 3))
def test_an_epoch_has_each_streams_share_and_batches_have_its_proportions(shares, batch, epoch):
    mix = Mix([StreamOrder([n], [10], 0) for n in range(len(shares))], shares)
    batches = [mix.take(epoch, start, min(start + batch, mix.size)) for start in range(0, mix.size, batch)]
    counts = Counter(np.concatenate(batches) // 10)
    assert [counts[n] for n in range(len(shares))] == shares
    for ids in batches:
        for n, share in enumerate(shares):
            assert abs((ids // 10 == n).sum() - len(ids) * share / mix.size) < len(shares)


def test_a_downsampled_stream_is_seen_whole_over_the_epochs_unless_fixed():
    for fixed, distinct in ((False, 12), (True, 4)):
        mix = Mix([StreamOrder([0], [12], 0)], [4], fixed)
        assert len({int(i) for epoch in range(3) for i in mix.take(epoch, 0, 4)}) == distinct


@given(st.integers(8, 40), st.integers(1, 8), st.booleans(), st.integers(0, 30))
def test_advancing_at_once_equals_stepping(samples, size, drop_last, steps):
    epoch = offset = read = 0
    for _ in range(steps):
        taken = min(size, samples - offset)
        offset, read = offset + taken, read + taken
        if samples - offset < (size if drop_last else 1):
            epoch, offset = epoch + 1, 0
    assert Batching(samples, size, drop_last).advance(Cursor(), steps) == (Cursor(epoch, offset), read)
