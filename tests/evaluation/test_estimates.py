import math

import numpy as np
import pytest

from bert_recipes.evaluation.estimates import Estimate, mean_loss, proportion, student_t
from bert_recipes.evaluation.sampling import sample_in_one_pass, spread_numbers


@pytest.mark.parametrize("documents", [20, 100])
def test_intervals_cover_the_truth_when_documents_differ(documents):
    """Each document has a rate of its own. An interval over tokens would cover the truth in a third of the trials."""
    rng = np.random.default_rng(0)
    covered = []
    for _ in range(400):
        units = np.repeat(np.arange(documents), rng.integers(1, 200, documents))
        hits = rng.random(len(units)) < rng.beta(3, 3, documents)[units]
        covered.append(
            [score.low < 0.5 < score.high for score in (proportion(hits, 1, units), mean_loss(hits, 1, units))]
        )
    assert np.mean(covered, 0) == pytest.approx(0.95, abs=0.03)


def test_an_interval_is_that_of_a_bootstrap():
    rng = np.random.default_rng(0)
    counts = rng.integers(1, 30, 300)
    totals = counts * rng.gamma(9, 0.5, 300)
    draws = rng.integers(300, size=(4000, 300))
    expected = np.percentile(totals[draws].sum(1) / counts[draws].sum(1), [2.5, 97.5])
    score = mean_loss(totals, counts, np.arange(300))
    assert [score.low, score.high] == pytest.approx(expected, abs=0.02)


def test_little_data_gives_no_certainty():
    assert proportion([1] * 10, 1, range(10)).low < 0.73  # The exact binomial bound is 0.69.
    assert proportion([0] * 10, 1, range(10)).high > 0.27
    assert proportion([1, 0], 1, [7, 7]) == Estimate(0.5, 0, 1)
    assert mean_loss([3.0], [2], [0]) == Estimate(1.5, 0, math.inf)


def test_samples_are_even_and_follow_no_stride():
    numbers = spread_numbers(1000, 100)
    assert [number // 10 for number in numbers] == list(range(100))
    for sample in (numbers, sample_in_one_pass(iter(range(1000)), 100)):
        assert sample == sorted(set(sample))
        assert 35 < sum(number % 2 for number in sample) < 65
        assert 35 < sum(number < 500 for number in sample) < 65
    assert spread_numbers(3, 100) == sample_in_one_pass(range(3), 100) == [0, 1, 2]


def test_students_t_is_that_of_the_published_tables():
    published = {1: 12.706, 2: 4.303, 4: 2.776, 10: 2.228, 120: 1.980, 10**8: 1.960}
    assert {freedom: student_t(freedom) for freedom in published} == pytest.approx(published, abs=1e-3)
