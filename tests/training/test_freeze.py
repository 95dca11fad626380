import pytest
import torch
from helpers import NO_DROPOUT, assert_same_run, moments, refusal, state, train
from ranks import finish_on_ranks

BLOCKS = ["freeze.patterns='*.layer.*'", "scheduler.t_warmup=0ba"]
EACH_STEP = ["save_interval=1ba", "save_num_checkpoints_to_keep=-1", "probes=null"]


def moved(folder, first, last):
    before, after = (state(folder, f"ep0-ba{step}-rank0.pt")["model"] for step in (first, last))
    return {name for name in before if not torch.equal(before[name], after[name])}


@pytest.mark.parametrize("optimizer", ["name=muon", "name=decoupled_adamw", "name=lamb", "_target_=torch.optim.AdamW"])
def test_frozen_parameters_wait_and_the_run_resumes_exactly_on_either_side(data, optimizer):
    run = [*data, *BLOCKS, *EACH_STEP, "freeze.until=3ba", "max_duration=5ba", f"optimizer.{optimizer}"]
    train(*run, "save_folder=whole")
    everything = {*state("whole")["model"]}
    assert moved("whole", 1, 3) == {name for name in everything if ".layer." not in name}
    assert moved("whole", 3, 4) == everything
    for stop in ("2ba", "3ba", "null"):
        train(*run, f"stop_at={stop}")
    assert_same_run("whole", "runs/test", slice(-1, None))


def test_two_ranks_freeze_as_one_does_and_resume_exactly(data):
    run = [*data, *BLOCKS, *EACH_STEP, *NO_DROPOUT, "freeze.until=2ba", "max_duration=4ba", "precision=fp32"]
    run += ["device_train_microbatch_size=2"]
    finish_on_ranks(*run, "save_folder=whole")
    assert not any(".layer." in name for name in moved("whole", 1, 2))
    finish_on_ranks(*run, "stop_at=1ba")
    finish_on_ranks(*run)
    assert_same_run("whole", "runs/test", slice(-1, None))
    train(*run, "save_folder=alone")
    torch.testing.assert_close(moments("alone"), moments("whole"), rtol=1e-2, atol=1e-5)


def test_what_is_frozen_for_good_has_no_moments_and_trains_in_the_next_phase(data):
    finish_on_ranks(*data, *BLOCKS, *EACH_STEP, "max_duration=2ba")
    assert not any(".layer." in name for name in moments("runs/test"))
    train(*data, *EACH_STEP, "max_duration=3ba", "load_path=runs/test", "load_mode=new_phase", "save_folder=next")
    assert moved("next", 2, 3) == {*state("next")["model"]}


def test_a_run_that_is_made_longer_does_not_freeze_again(data):
    run = [*data, *BLOCKS, *EACH_STEP, "freeze.until=0.5dur", "scheduler.alpha_f=1"]
    train(*run, "max_duration=2ba")
    train(*run, "max_duration=20ba", "stop_at=3ba")
    assert moved("runs/test", 2, 3) == {*state("runs/test")["model"]}


@pytest.mark.parametrize(
    ("patterns", "message"),
    [("embeddings", "matches no parameter"), ("'*'", "nothing would be trained"), ("[]", "not empty")],
)
def test_a_wrong_pattern_is_named(data, capsys, patterns, message):
    assert message in refusal(capsys, train, *data, f"freeze.patterns={patterns}")
