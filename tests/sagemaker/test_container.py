"""The image's real entry point, in a mock of SageMaker's folders."""

import contextlib
import json
import shutil
import signal
import sys
import tarfile
from pathlib import Path

import pytest
from helpers import (
    ROOT,
    assert_same_run,
    command,
    metrics,
    predictions,
    read_only,
    refusal,
    results,
    saved_steps,
    shell,
    started,
    state,
    train,
    wait_for,
)
from ranks import finish_on_ranks, free_port
from safetensors.torch import load_file

from bert_recipes.console import amount
from bert_recipes.sagemaker.container import CheckpointSync, recipe_and_overrides

ENTRY = json.loads((ROOT / "Dockerfile").read_text().partition("ENTRYPOINT")[2])
HOSTS = ["127.0.0.1", "localhost"]


def mock_root(name, settings, host=None, **channels):
    root = Path(name).absolute()
    (root / "input/config").mkdir(parents=True, exist_ok=True)
    (root / "input/config/hyperparameters.json").write_text(json.dumps({"sagemaker_region": '"x"', **settings}))
    resources = {
        "current_host": host or "algo-1",
        "hosts": HOSTS if host else ["algo-1"],
        "network_interface_name": "lo",
    }
    (root / "input/config/resourceconfig.json").write_text(json.dumps(resources))
    for channel, source in channels.items():
        target = root / "input/data" / channel
        target.mkdir(parents=True, exist_ok=True)
        shutil.copytree(source, target, dirs_exist_ok=True) if source.is_dir() else shutil.copy(source, target)
    return root


def as_after_a_restart(folder, copy):
    """Links are gone, and the sync has left its markers."""
    shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("latest-*", "*.sagemaker-ignore"))
    for path in list(copy.iterdir()):
        path.with_name(f"{path.name}.sagemaker-uploaded").touch()


def test_two_hosts_are_stopped_and_resume_to_a_checked_export(corpus):
    run = {"max_duration": "100000ba", "device": '"cpu"', "save_interval": "3ba", "device_train_microbatch_size": "4"}
    run["eval_interval"] = "0ba"

    @contextlib.contextmanager
    def job(attempt, settings):
        port = str(free_port())
        roots = [
            mock_root(f"{attempt}{n}", {"recipe": '"test/main"', **settings}, HOSTS[n], data=corpus) for n in (0, 1)
        ]
        envs = [{"BERT_RECIPES_ML_ROOT": str(root), "MASTER_PORT": port} for root in roots]
        with started(*ENTRY, "train", env=envs[0]) as first, started(*ENTRY, "train", env=envs[1]) as second:
            yield first, second

    with job("a", run) as hosts:
        wait_for(hosts[0], "saved ")
        hosts[1].send_signal(signal.SIGTERM)
        outputs = [host.communicate(timeout=100)[0] for host in hosts]
    assert [host.returncode for host in hosts] == [143, 143], outputs
    steps = len(metrics("a0/checkpoints"))
    assert saved_steps("a0/checkpoints")[-1] == steps
    assert not any(Path(f"a{n}", name).exists() for n in (0, 1) for name in ("model", "output/failure"))

    for n in (0, 1):
        as_after_a_restart("a0/checkpoints", Path(f"b{n}/checkpoints"))
    run["stop_at"] = f"{steps + 2}ba"
    with job("b", run) as hosts:
        outputs = [host.communicate(timeout=200)[0] for host in hosts]
    assert [host.returncode for host in hosts] == [0, 0], outputs
    weights = {key: own for key, own in load_file("b0/model/model.safetensors").items() if ".pooler." not in key}
    padded = {key: state("b0/checkpoints")["model"][f"model.{key}"] for key in weights}
    assert f" + {amount(2 * sum(tensor.nbytes for tensor in padded.values()))} = " in outputs[0]  # In the disk check.
    finish_on_ranks(f"data_local={corpus}", *(f"{key}={value}" for key, value in run.items()))
    assert_same_run("b0/checkpoints", "runs/test")
    assert all(tensor.equal(padded[key][: len(tensor)]) for key, tensor in weights.items())
    assert not [*Path("b0/model").glob("*.pt"), *Path("b0/model").glob(".*"), *Path("b1").glob("model")]


@pytest.mark.parametrize(("kind", "stops"), [("albert", [2, 4]), ("roberta", [4])])
@pytest.mark.slow
def test_one_host_trains_a_baseline_from_a_read_only_channel_and_resumes(corpus, kind, stops):
    sizes = {"num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    run = {f"model.model_config.{name}": str(value) for name, value in sizes.items()}
    run |= {"device": "cpu", "max_duration": "4ba", "global_train_batch_size": "4", "device_train_microbatch_size": "4"}
    run["eval_interval"] = "2ba"  # A run evaluates where it stops.
    root = None
    for stop in stops:
        if root:
            as_after_a_restart(root / "checkpoints", Path(f"until{stop}/checkpoints"))
        root = mock_root(f"until{stop}", {"recipe": f"{kind}-base", "stop_at": f"{stop}ba", **run}, data=corpus)
        with read_only(root / "input") as as_user:
            done = shell(*as_user, *ENTRY, "train", env={"BERT_RECIPES_ML_ROOT": str(root), "TMPDIR": str(Path.cwd())})
    assert ("(step 2)" in done.stdout) == (len(stops) > 1)
    train(f"data_local={corpus}", *(f"{key}={value}" for key, value in run.items()), recipe=f"{kind}-base")
    assert_same_run(root / "checkpoints", f"runs/{kind}-base")
    assert json.loads((root / "model/config.json").read_text())["model_type"] == kind


@pytest.fixture
def in_this_process(monkeypatch):
    """The entry point sets the mirror for good."""
    monkeypatch.setenv("BERT_RECIPES_ML_ROOT", "ml")
    monkeypatch.setattr("bert_recipes.durable._mirror", None)
    return lambda: command("sagemaker", "train")


def test_fine_tuning_takes_an_earlier_jobs_archive(trained, in_this_process, capsys):
    command("export", trained / "pretrained", "earlier")
    with tarfile.open("model.tar.gz", "w:gz") as archive:
        archive.add("earlier", ".")
    settings = {
        "recipe": "classification",
        "max_duration": "2ba",
        "device": "cpu",
        "device_train_microbatch_size": "32",
    }
    mock_root("ml", settings, model=Path("model.tar.gz"), train=trained / "train.csv", validation=trained / "dev.csv")
    in_this_process()
    assert results("ml/checkpoints")["samples"] == 21
    assert predictions(capsys, "ml/model", "w1")[0]["label"] in ("high", "low")


def test_another_ranks_failure_opens_the_failure_file(corpus, in_this_process, monkeypatch):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(
        "import os, sys, time\n"
        "if os.environ.get('RANK'):\n"
        "    from bert_recipes.supervision.watch import Watch\n"
        "    with Watch(30):\n"
        "        time.sleep(60 * (os.environ['RANK'] == '0'))\n"
        "        os.environ['LOCAL_RANK'] = '0'\n"
        "        raise KeyError('the root cause')\n"
    )
    monkeypatch.setenv("PYTHONPATH", "site", prepend=":")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    mock_root("ml", {"recipe": "test/main", "device": "cpu"}, data=corpus)
    with pytest.raises(SystemExit) as stop:
        in_this_process()
    assert stop.value.code == 1
    text = Path("ml/output/failure").read_text()
    assert text.startswith("KeyError: 'the root cause' (rank 1)")
    assert "Traceback" in text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "There is no hyper-parameter `recipe`"),
        ({"recipe": "test/main", "optimizer.lrr": "1"}, "Unknown key 'optimizer.lrr'"),
        ({"recipe": "test/main", "save_folder": "/opt/ml/model"}, "That save_folder would be lost"),
        ({"recipe": "test/main", "autoresume": "False"}, "With autoresume=false"),
    ],
)
def test_a_mistake_opens_the_failure_file(corpus, in_this_process, capsys, settings, message):
    mock_root("ml", settings, data=corpus)
    assert message in refusal(capsys, in_this_process)
    assert Path("ml/output/failure").read_text().startswith(message)


def test_values_name_files_in_channels_and_a_spare_channel_is_told_of(trained, capsys):
    settings = {
        "recipe": "token-classification",
        "train_file": "train.conll",
        "eval_file": "None",
        "load_path": "start",
    }
    root = mock_root(
        "ml", settings, data=trained / "train.conll", start=trained / "pretrained", spare=trained / "dev.csv"
    )
    (root / "input/config/checkpointconfig.json").write_text('{"LocalPath": "/opt/ml/kept"}')
    found = {key: value.strip('"') for key, value in recipe_and_overrides(root, root)[1].items()}
    assert found["train_file"] == f"{root}/input/data/data/train.conll"
    assert (found["eval_file"], found["load_path"]) == ("null", f"{root}/input/data/start")
    assert (found["save_folder"], found["grace_period"]) == (f"{root}/kept", "100s")
    assert "Nothing reads the channel spare" in capsys.readouterr().err


@pytest.mark.parametrize(("markers", "kept"), [({}, [1, 5]), ({1: "uploaded", 2: "uploaded", 3: "uploading"}, [2, 5])])
def test_the_last_checkpoint_that_has_reached_s3_is_not_pruned(data, monkeypatch, markers, kept):
    monkeypatch.setattr("bert_recipes.durable._mirror", CheckpointSync())
    Path("runs/test").mkdir(parents=True)
    for step, marker in markers.items():
        Path(f"runs/test/ep0-ba{step}-rank0.pt.sagemaker-{marker}").touch()
    train(*data, "max_duration=5ba", "save_interval=1ba", "save_num_checkpoints_to_keep=1")
    assert saved_steps("runs/test") == kept


def test_anything_else_runs_as_a_command():
    assert shell(*ENTRY, sys.executable, "-c", "print('hello'); exit(3)", status=3).stdout == "hello\n"
    assert "Try `bert-recipes plan`" in shell(*ENTRY, "plan", status=2).stderr
