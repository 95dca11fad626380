"""TensorBoard and wandb, with their own commands."""

import json
import re
import struct
import urllib.request
from pathlib import Path

import pytest
from helpers import metrics, refusal, shell, started, train, wait_for
from ranks import free_port
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

from bert_recipes.config.load import load_recipe
from bert_recipes.training.components import check_loggers

_BLOCK, _HEADER = 32768, 7


def wandb_records(path):
    """An offline run is a LevelDB log. A record may be cut at a block's end, and kinds 1 and 4 are its last part."""
    data, at, record = path.read_bytes(), _HEADER, b""
    while at + _HEADER <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        record, at = record + data[at + _HEADER : at + _HEADER + length], at + _HEADER + length
        at += -at % _BLOCK if -at % _BLOCK < _HEADER else 0
        if kind in (1, 4):
            yield Record.FromString(record)
            record = b""


def test_tensorboard_and_wandb_get_the_losses_and_wandb_the_checkpoints(data):
    wandb = ["loggers.wandb.project=test", "loggers.wandb.log_artifacts=true"]
    train(*data, "loggers.tensorboard=true", *wandb, "progress_bar=true")
    losses = pytest.approx([line["loss"] for line in metrics("runs/test")])
    events = EventAccumulator("runs/test/tensorboard/test").Reload()
    assert [event.value for event in events.Scalars("loss/train/total")] == losses
    (log,) = Path("wandb").glob("offline-run-*/*.wandb")
    items = [item for record in wandb_records(log) for item in record.history.item]
    assert [float(i.value_json) for i in items if "loss/train/total" in (i.key, *i.nested_key)] == losses
    assert {"ep0-ba5-rank0.pt", "ep1-ba10-rank0.pt"} <= {record.artifact.name for record in wandb_records(log)}


def test_the_tensorboard_command_serves():
    with started("tensorboard", "--logdir", Path.cwd(), "--host", "127.0.0.1", "--port", port := free_port()) as board:
        wait_for(board, f"at http://127.0.0.1:{port}")
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/data/environment") as answer:
            assert json.load(answer)["data_location"] == str(Path.cwd())


def test_an_online_run_is_refused_until_wandb_login_has_taken_a_key_of_86_characters(data, capsys, monkeypatch):
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    for name, value in {"WANDB_MODE": "online", "NETRC": Path.cwd() / "netrc", "WANDB_CONFIG_DIR": Path.cwd()}.items():
        monkeypatch.setenv(name, str(value))
    assert "Run `wandb login`" in refusal(capsys, train, *data, "loggers.wandb.project=test")
    key = "wandb_v1_" + "a" * 27 + "_" + "b" * 49
    shell("wandb", "login", "--no-verify", key)
    assert len(re.search(r"password (\w+)", Path("netrc").read_text())[1]) == 86
    check_loggers(load_recipe("test/main", [*data, "loggers.wandb.project=test"]))
