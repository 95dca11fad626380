"""`max_duration` as a time. The steps' costs are stated, so that no test depends on the machine's speed."""

import json
from pathlib import Path

import pytest
from helpers import FAST, assert_same_run, make_documents, metrics, refusal, train, write_lines
from ranks import finish_on_ranks

from bert_recipes.config.load import load_recipe
from bert_recipes.data.order import Batching
from bert_recipes.options import Duration
from bert_recipes.training import clock
from bert_recipes.training.resolve import resolve, with_steps
from bert_recipes.training.timeline import Progress, Timeline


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
    train(*data, "max_duration=24h", "stop_at=4ba")  # 10 steps take 78,000 s, with 2 evaluations and 2 saves.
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
    costs.append(clock.Costs(step=1, evaluation=0, save=0, probes=[(Duration.parse("1dur"), 4000)]))
    message = refusal(capsys, train, *data, "max_duration=1h")
    assert "a step takes 1 s, the probes 4,000 s. Raise it, or lower probes.limit." in message
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("more", "steps"),
    [
        ({}, 83),  # With 9 evaluations and 2 saves.
        ({"start": 10, "test": 20}, 56),
        ({"probes": [(Duration.parse("0.25dur"), 5), (Duration.parse("20ba"), 3)]}, 57),
        ({"probes": [(Duration.parse("30s"), 10)]}, 50),
        ({"test": 95}, 0),
    ],
)
def test_all_the_work_is_counted(more, steps):
    timeline = Timeline(Batching(1000, 10, True), 128, Progress(), Duration.parse("1e8ba"))
    costs = clock.Costs(step=1, evaluation=1, save=4, **more)
    assert clock.steps_within(100, costs, timeline, Duration.parse("10ba"), Duration.parse("50ba")) == steps


@pytest.mark.parametrize(("batches", "done", "seconds"), [(5, 5, 7), (100, 2, 1.3 * 102)])
def test_long_work_is_timed_on_its_first_batches(batches, done, seconds):
    spent = []
    forecast = clock.Forecast(10, clock=lambda: sum(spent))

    def work():
        for number in range(1, batches + 1):
            spent.append(3 if number == 1 else 1)
            forecast.progress(number, batches)

    assert (forecast.seconds_of(work), len(spent)) == (pytest.approx(seconds), done)


def test_probes_are_timed_and_sized_to_the_budget(data):
    pairs = [{"sentence_good": text, "sentence_bad": f"w0 {text}"} for text in make_documents(200, longest=8)]
    write_lines(Path("pairs.jsonl"), map(json.dumps, pairs))
    run = [*data, "max_duration=1m", "probes.pairs=pairs.jsonl", "device_train_microbatch_size=64"]
    plan = resolve(load_recipe("test/main", [*run, "cooccurrence_embeddings=true"]))
    said = [" ".join(message.text for message in with_steps(plan, steps).messages) for steps in (10, 10**6)]
    assert ["probes.pairs scores at most 32 items" in text for text in said] == [True, True]
    rare = resolve(load_recipe("test/main", [*run, "probes.interval=1dur"]))
    assert not any("at most" in message.text for message in with_steps(rare, 10**6).messages)
    measured = clock._measure(plan, 100)
    assert [seconds > 0 for _, seconds in measured.probes] == [True, True]  # With word order.


def test_the_test_file_is_timed(trained):
    files = [f"train_file={trained}/train.csv", f"eval_file={trained}/dev.csv", f"test_file={trained}/dev.csv"]
    run = [f"load_path={trained}/pretrained", *FAST, *files, "max_duration=1m", "device_train_microbatch_size=8"]
    measured = clock._measure(resolve(load_recipe("classification", run)), 100)
    assert measured.test > measured.save > 0


def test_two_ranks_time_their_steps_and_agree(data):
    said = finish_on_ranks(*data, "max_duration=2m", "stop_at=3ba", "device_train_microbatch_size=4")
    assert said.count("steps fit") == 1
    assert [line["step"] for line in metrics("runs/test")] == [1, 2, 3]
