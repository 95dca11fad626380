import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from streaming import Stream as StreamingStream

from bert_recipes.data.options import Dataset, Stream, Weighting
from bert_recipes.data.order import Batching, Cursor, Mix, StreamOrder, even_sample
from bert_recipes.data.shares import epoch_shares, weights

SIZES = {"large": 9000, "medium": 900, "small": 100}
PLAIN = Dataset(streams={name: Stream() for name in SIZES})
ROOTS = [9000**0.5, 30, 10]


@pytest.mark.parametrize(
    ("weighting", "expected"),
    [
        (Weighting(), [0.9, 0.09, 0.01]),
        (Weighting(temperature=2), [root / sum(ROOTS) for root in ROOTS]),
        (Weighting(temperature=1e6), [1 / 3] * 3),
        (Weighting({"large": 0.5}), [0.5, 0.45, 0.05]),
        (Weighting({"large": 0.6}, 2), [0.6, 0.3, 0.1]),
        (Weighting({"large": 0}), [0, 0.9, 0.1]),
        (Weighting({"medium": 0.7, "small": 0.3}), [0, 0.7, 0.3]),
        (Weighting({"large": 2, "medium": 1, "small": 1}), [0.5, 0.25, 0.25]),
    ],
)
def test_stated_shares_hold_and_the_others_divide_the_rest(weighting, expected):
    wanted, shares = weights(PLAIN, SIZES, weighting), epoch_shares(PLAIN, SIZES, weighting)
    assert [wanted.get(name, 0) / 1e9 for name in SIZES] == pytest.approx(expected, abs=1e-5)
    assert sum(shares) == sum(size for size, share in zip(SIZES.values(), expected, strict=True) if share)
    assert shares == pytest.approx([sum(shares) * share for share in expected], abs=1)


def test_a_corpus_beside_streams_with_proportions_counts_by_its_size():
    config = Dataset(streams={"large": Stream(proportion=1), "medium": Stream(proportion=2), "small": Stream()})
    assert epoch_shares(config, SIZES, Weighting()) == [3300, 6600, 100]


@given(
    st.lists(st.integers(1, 10**10), min_size=1, max_size=5), st.sampled_from(["proportion", "own", None]), st.data()
)
def test_the_streams_own_keys_give_the_shares_that_streaming_gives(sizes, kind, data):
    """Stored runs were trained with those."""
    own = st.fixed_dictionaries({"repeat": st.floats(1, 3)}) | st.fixed_dictionaries({"samples": st.integers(1, 99)})
    keys = {
        "proportion": st.fixed_dictionaries({kind: st.floats(0.01, 5)}),
        "own": own | st.just({}),
        None: st.just({}),
    }
    stated = [data.draw(keys[kind]) for _ in sizes]
    epoch_size = None if kind == "own" else data.draw(st.none() | st.integers(1, 999))
    theirs = [StreamingStream(local=".", **{k.replace("samples", "choose"): v for k, v in s.items()}) for s in stated]
    StreamingStream.apply_weights(theirs, np.array(sizes), epoch_size, 9176)
    config = Dataset(streams={str(n): Stream(**values) for n, values in enumerate(stated)}, epoch_size=epoch_size)
    ours = epoch_shares(config, dict(zip(config.streams, sizes, strict=True)), Weighting())
    assert ours == [stream.choose for stream in theirs]


@given(st.integers(8, 40), st.integers(1, 8), st.booleans(), st.integers(0, 7), st.integers(0, 30))
def test_the_samples_between_two_cursors_are_those_of_the_steps(samples, size, drop_last, offset, steps):
    batching = Batching(samples, size, drop_last)
    start, _ = batching.advance(Cursor(2, offset), 0)
    stop, read = batching.advance(start, steps)
    assert batching.samples_between(start, stop) == read


def test_a_small_stream_keeps_a_part_of_an_evaluations_sample():
    sizes = [100_000, 500, 3]
    mix = Mix([StreamOrder([number], [size], None) for number, size in enumerate(sizes)], sizes)
    assert even_sample(mix, 60, least=10).shares == [46, 11, 3]
    assert even_sample(mix, 2, least=1).shares == [1, 1, 1]
