"""Signals and failures on real ranks, at chosen moments."""

import signal
from pathlib import Path

import pytest
from helpers import assert_same_run, metrics, saved_steps, train, write_lines
from ranks import CONTEXT, Fault, finish_on_ranks, job_in, run_ranks

RUN, FAILURE = "runs/test", Path("runs/test/failure.txt")
SETTINGS = ["max_duration=14ba", "eval_interval=7ba", "save_interval=0ba", "global_eval_batch_size=4"]


@pytest.fixture(scope="module")
def whole(corpus, tmp_path_factory):
    """The uninterrupted run's folder, by rank count."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("whole"))
        for ranks in (1, 2):
            finish_on_ranks(f"data_local={corpus}", "device=cpu", *SETTINGS, f"save_folder=on{ranks}", ranks=ranks)
        return {ranks: Path(f"on{ranks}").absolute() for ranks in (1, 2)}


@pytest.mark.parametrize(
    ("ranks", "fault", "workers", "saved"),
    [
        (1, Fault("SIGINT", step=3), 0, 3),
        (1, Fault("group:SIGTERM", step=13), 2, 13),
        (2, Fault("group:SIGUSR1", step=6, rank=1), 1, 6),
        (2, Fault("SIGTERM", evaluation=2, rank=1), 0, 7),
        (1, Fault("SIGUSR1", evaluation=6), 0, 14),
        (1, Fault("SIGTERM hang", step=4), 1, 3),
        (2, Fault("SIGTERM hang", step=7, rank=1), 0, 6),
    ],
    ids=["step", "workers", "one rank", "evaluation", "last evaluation", "long step", "long step on rank 1"],
)
def test_a_signal_saves_and_the_same_command_ends_where_it_would_have(data, whole, ranks, fault, workers, saved):
    grace = "grace_period=2s" if "hang" in fault.actions else "grace_period=60s"
    run = [*data, *SETTINGS, f"train_loader.num_workers={workers}", grace]
    statuses, outputs = run_ranks(*run, ranks=ranks, fault=fault)
    name = fault.actions.split()[0].rpartition(":")[2]
    assert statuses == [128 + signal.Signals[name]] * ranks, outputs
    last_line = outputs[0].splitlines()[-1]
    assert last_line.startswith(f"Stopped by {name}. Step {saved} is saved in {RUN}/")
    assert last_line.endswith("Run the same command to go on.")
    assert "Traceback" not in "".join(outputs)
    assert saved_steps(RUN) == [saved]
    assert not FAILURE.exists()
    finish_on_ranks(*run, ranks=ranks)
    assert_same_run(RUN, whole[ranks])


def test_a_run_whose_output_has_lost_its_reader_still_saves(data):
    statuses, _ = run_ranks(*data, ranks=1, fault=Fault("unpipe SIGINT", step=3))
    assert (statuses, saved_steps(RUN)) == ([130], [3])


def test_two_jobs_share_one_remote_and_its_cache(corpus, whole):
    run = [f"data_remote={corpus}", "data_local=../cache", "device=cpu", *SETTINGS]
    jobs = [CONTEXT.Process(target=job_in, args=(Path(name).absolute(), run)) for name in "ab"]
    for job in jobs:
        job.start()
    for job, name in zip(jobs, "ab", strict=True):
        job.join(120)
        assert_same_run(f"{name}/{RUN}", whole[1])


def test_a_signal_in_the_first_step_that_outlasts_the_grace_period_saves_nothing(data):
    statuses, (output,) = run_ranks(*data, "grace_period=1s", ranks=1, fault=Fault("SIGTERM hang", step=1))
    assert (statuses, saved_steps(RUN)) == ([143], [])
    assert "No step has been saved" in output


@pytest.mark.parametrize(
    ("fault", "status", "cause"),
    [
        (Fault("raise", step=4, rank=1), 1, "error: rank 1: KeyError: 'the root cause'"),
        (Fault("raise", step=4, rank=0), 1, "error: rank 0: KeyError: 'the root cause'"),
        (Fault("oom", step=4, rank=1), 2, "device_train_microbatch_size below 4"),
        (Fault("oom", evaluation=1, rank=1), 2, "device_eval_batch_size below 4"),
        (Fault("SIGKILL", step=4, rank=1), 1, "error: rank 1: It was killed"),
    ],
    ids=["rank 1", "rank 0", "memory", "memory in evaluation", "killed"],
)
def test_a_failure_is_traced_to_its_rank_and_loses_no_completed_step(data, whole, fault, status, cause):
    statuses, outputs = run_ranks(*data, *SETTINGS, fault=fault)
    assert statuses == [status, -9 if fault.actions == "SIGKILL" else status], outputs
    assert cause in outputs[0].splitlines()[-2]
    assert outputs[0].endswith(FAILURE.read_text())
    assert ("in strike" in FAILURE.read_text()) == (fault.actions == "raise")  # The traceback.
    assert saved_steps(RUN) == [3 if fault.step else 7]
    if fault.actions == "SIGKILL":
        finish_on_ranks(*data, *SETTINGS)
        assert_same_run(RUN, whole[2])
        assert not FAILURE.exists()


def test_the_loss_of_rank_0_is_recorded_by_another(data):
    statuses, outputs = run_ranks(*data, fault=Fault("SIGKILL", step=4))
    assert statuses == [-9, 1]
    assert FAILURE.read_text().startswith("error: rank 0: It was killed")
    assert FAILURE.read_text() in outputs[1]


def test_nodes_whose_recipes_differ_are_refused(data):
    for node in (0, 1):
        write_lines(Path(f"node{node}/mine.yaml"), ["extends: test/main", f"mlm_probability: 0.{node + 2}"])
    statuses, outputs = run_ranks(*data, nodes=True, recipe="mine.yaml")
    assert statuses == [2, 2]
    assert all("The ranks have different recipes or data" in output for output in outputs)


def test_a_mistake_on_one_node_is_printed_on_all(corpus):
    Path("node0").mkdir()
    Path("node0/shards").symlink_to(corpus)
    statuses, outputs = run_ranks("data_local=shards", "device=cpu", nodes=True)
    assert statuses == [2, 2]
    assert all("error: rank 1: The data folder shards does not exist" in output for output in outputs)


def test_nodes_that_share_no_disk_are_told_so_at_the_start(data):
    assert "Some nodes do not see runs/test" in finish_on_ranks(*data, "stop_at=1ba", nodes=True)
    statuses, outputs = run_ranks(*data, nodes=True)
    assert statuses == [2, 2]
    assert "different checkpoints" in outputs[0]


def test_three_ranks_resume_exactly_inside_phase_2(data):
    run = [*data, "global_train_batch_size=6", "eval_loader=null", "max_duration=5ba"]
    train(*run, "save_folder=first")
    run += ["load_path=first", "max_seq_len=512"]
    finish_on_ranks(*run, "save_folder=whole", ranks=3)
    assert run_ranks(*run, ranks=3, fault=Fault("SIGTERM", step=2, rank=2))[0] == [143] * 3
    finish_on_ranks(*run, ranks=3)
    assert_same_run(RUN, "whole")


def test_another_rank_and_worker_count_goes_on_with_the_same_batches(data):
    run = [*data, "model.model_config.hidden_dropout_prob=0", "max_duration=14ba", "optimizer.lr=1e-5"]
    train(*run, "save_folder=whole")
    train(*run, "stop_at=5ba")
    assert "not exact" in finish_on_ranks(*run, "train_loader.num_workers=2")
    for key in ("loss", "tokens", "eval_loss", "eval_samples"):
        expected = [line[key] for line in metrics("whole", key)]
        assert [line[key] for line in metrics(RUN, key)] == pytest.approx(expected, rel=1e-5)
