"""`max_duration` as a time. The steps' costs are stated, so that no test depends on the machine's speed."""

import pytest
from helpers import assert_same_run, metrics, refusal, train
from ranks import finish_on_ranks

from bert_recipes.training import clock


@pytest.fixture
def costs(monkeypatch):
    """The steps are still timed, and then these figures replace the result."""
    stated, measure = [], clock._measure

    def replaced(setup, budget):
        assert measure(setup, 0).step > 0
        return stated.pop()

    monkeypatch.setattr(clock, "_measure", replaced)
    return stated


def test_the_steps_are_settled_once_and_the_run_is_an_ordinary_one(data, costs):
    costs.append(clock.Costs(step=7000, evaluation=3000, save=1000))
    train(*data, "max_duration=24h", "stop_at=4ba")  # 10 steps take 82,000 s, with 3 evaluations and 3 saves.
    train(*data, "max_duration=24h")
    train(*data, "max_duration=24h")
    train(*data, "max_duration=10ba", "save_folder=counted")
    assert_same_run("runs/test", "counted", evaluations=slice(-1, None))


def test_another_time_is_fitted_anew_from_where_the_run_is(data, costs):
    costs.extend([clock.Costs(step=50_000, evaluation=0, save=0), clock.Costs(step=40_000, evaluation=0, save=0)])
    train(*data, "max_duration=24h")
    train(*data, "max_duration=48h")
    assert [line["step"] for line in metrics("runs/test")] == [*range(1, 2 + 3 + 1)]


def test_a_time_that_holds_no_step_is_refused(data, costs, capsys):
    costs.append(clock.Costs(step=4000, evaluation=0, save=0))
    assert "too little for a step" in refusal(capsys, train, *data, "max_duration=1h")


def test_two_ranks_time_their_steps_and_agree(data):
    said = finish_on_ranks(*data, "max_duration=2m", "stop_at=3ba", "device_train_microbatch_size=4")
    assert said.count("steps fit") == 1
    assert [line["step"] for line in metrics("runs/test")] == [1, 2, 3]
