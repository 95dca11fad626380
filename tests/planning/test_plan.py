import json
from pathlib import Path

import pytest
from helpers import command, metrics, refusal, train


def plan(capsys, *arguments):
    capsys.readouterr()
    command("plan", *arguments, "--json")
    output = capsys.readouterr()
    return json.loads(output.out), output.err


def test_the_base_recipe_is_planned_without_its_data_or_its_gpus(capsys):
    found, said = plan(capsys, "mosaic-bert-base", "--gpu", "A100-80GB", "--gpus", 8, "--price", 2)
    assert (found["parameters"], found["steps"], found["microbatch_size"]) == (137_400_384, 70_000, 512)
    low, high = found["hours"]["low"], found["hours"]["high"]
    assert low < 9.65 < high < 3 * low  # The original implementation's run.
    assert found["cost"]["high"] == pytest.approx(16 * high)
    assert found["disk_bytes"] > 3 * found["checkpoint_bytes"] > 9 * 4 * found["parameters"]
    assert "NOT CHECKED" in said
    assert not list(Path().iterdir())


@pytest.mark.parametrize("overrides", [[], ["optimizer.name=muon"], ["model.name=hf_bert", "max_duration=12ep"]])
def test_a_plan_agrees_with_the_run(data, capsys, overrides):
    run = [*data, "global_train_batch_size=50", *overrides]
    found, _ = plan(capsys, "test/main", *run)
    assert not Path("runs").exists()
    train(*run)
    lines = metrics("runs/test")
    assert (found["steps"], found["passes"], found["tokens"]) == (
        len(lines),
        len(lines),
        sum(line["tokens"] for line in lines),
    )
    assert found["checkpoint_bytes"] == pytest.approx(Path("runs/test/latest-rank0.pt").stat().st_size, rel=0.05)
    assert bool(found["warnings"]) == (len(lines) > 10)


def test_a_plan_counts_the_work_of_each_stage(data, capsys):
    run = ["test/main", *data, "global_train_batch_size=5"]
    stages = ([], ["causal_until=0.5dur"], ["final_mlm_probability=0.05"])
    usual, causal, sparser = (plan(capsys, *run, *stage)[0]["flops"] for stage in stages)
    assert sparser < usual < causal


def test_a_smaller_gpu_takes_more_microbatches_and_refuses_one_too_large(capsys):
    run = ["test/main", "global_train_batch_size=512"]
    roomy, _ = plan(capsys, *run, "--gpu", "t4")
    tight, _ = plan(capsys, *run, "--gpu_memory", 1.3, "--gpu_tflops", 10)
    assert (roomy["microbatch_size"], roomy["precision"]) == (512, "amp_fp16")
    assert tight["accumulation_steps"] == -(-512 // tight["microbatch_size"]) > 1
    assert tight["peak_memory_bytes"] < 1.3 * 2**30 < roomy["peak_memory_bytes"]
    too_large = [*run, "device_train_microbatch_size=512", "--gpu", "t4", "--gpu_memory", 1.3]
    fitting, _ = plan(capsys, *run, "--gpu", "t4", "--gpu_memory", 1.3)
    assert f"device_train_microbatch_size={fitting['microbatch_size']} or auto" in refusal(
        capsys, command, "plan", *too_large
    )


def test_a_tiny_model_waits_for_the_host_whatever_the_gpu(data, capsys):
    """On the mock GPU, whose kernels take no time, a step of this recipe takes about 27 ms."""
    run = ["encoder-tiny", data[0], "eval_interval=0ba", "save_folder=null"]
    older, newer = (plan(capsys, *run, "--gpu", card)[0] for card in ("a100", "h100"))
    assert older["hours"] == newer["hours"]
    low, high = (3600 * newer["hours"][end] / newer["steps"] for end in ("low", "high"))
    assert 0.01 < low < 0.027 < high < 0.05


@pytest.mark.parametrize("card", ["B200", "RTX 5090"])
def test_the_newest_cards_are_planned_with_the_stack_that_they_need(capsys, card):
    found, _ = plan(capsys, "test/main", "--gpu", card)
    assert found["precision"] == "amp_bf16"
    assert any("Only the latest stack" in warning for warning in found["warnings"])


def test_it_says_what_a_load_path_keeps_and_plans_fine_tuning(trained, data, capsys):
    command("plan", "test/main", *data, f"load_path={trained}/pretrained", "max_seq_len=512")
    output = capsys.readouterr().out
    assert all(
        text in output for text in ("kept: weights, optimizer moments", "reset: clock", "Estimates:", "They assume:")
    )
    found, _ = plan(
        capsys, "classification", f"load_path={trained}/pretrained", f"train_file={trained}/train.csv", "--gpu", "l4"
    )
    assert (found["steps"], found["passes"]) == (40, 20)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--gpu a100 --gpus 3", "does not divide among 3"),
        ("--gpus 2 device=cpu", "needs a --gpu"),
        ("--gpu v100 precision=amp_bf16", "needs an Ampere"),
        ("--gpu t4 model.attention_backend=flash", "needs an Ampere"),
        ("--gpu_tflops 3", "Give both"),
        ("--gpu t4 eval_loader.dataset.split=vall", "Did you mean 'val'"),
        ("--gpu t4 load_path=nowhere.pt", "does not exist"),
        ("--gpu t4 data_local=absent max_duration=2ep", "cannot be planned without it"),
    ],
)
def test_it_makes_the_checks_of_a_run(corpus, capsys, arguments, message):
    assert message in refusal(capsys, command, "plan", "test/main", f"data_local={corpus}", *arguments.split())


def test_gradient_checkpointing_lowers_the_estimate(data, capsys):
    run = ["test/main", data[0], "model.model_config.num_hidden_layers=4", "--gpu", "v100"]
    plain, saving = (plan(capsys, *run, f"model.gradient_checkpointing={on}")[0] for on in (False, True))
    assert saving["peak_memory_bytes"] < plain["peak_memory_bytes"]


def test_a_remote_corpus_gives_the_same_count_of_tokens(corpus, capsys):
    here, there = (
        plan(capsys, "test/main", f"data_{place}={corpus}", "--gpu", "l4")[0] for place in ("local", "remote")
    )
    assert there["tokens"] == here["tokens"]
