import os

os.environ.update(
    OMP_NUM_THREADS="1",  # The suite runs several processes.
    TOKENIZERS_PARALLELISM="false",
    WANDB_MODE="offline",
    WANDB_BASE_URL="http://127.0.0.1:9",
    WANDB_ERROR_REPORTING="false",
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_MAX_ATTEMPTS="1",  # So that outages reach our own waiting at once.
    HF_HUB_DISABLE_TELEMETRY="1",
    ORT_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
)

import functools
import gc
import sys
import uuid

import pytest
import torch
from composer.utils import collect_env
from helpers import (
    convert,
    finetune,
    labelled_rows,
    make_documents,
    make_tokenizer,
    tagged_sentences,
    train,
    write_conll,
    write_csv,
    write_lines,
)
from hypothesis import settings

from bert_recipes.model import cpu

# Each of these would otherwise take about a tenth of a tiny run: Python going through all the libraries' objects, and
# Composer going through its own files at every save.
gc.set_threshold(20_000, 20, 100)
collect_env.get_composer_commit_hash = functools.cache(collect_env.get_composer_commit_hash)

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    if wandb := sys.modules.get("wandb"):
        wandb.teardown()  # It would keep writing to this test's folder.


@pytest.fixture(scope="session")
def tokenizer_dir(tmp_path_factory):
    return make_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="session")
def corpus(tmp_path_factory, tokenizer_dir):
    """Views at 16, 64, 128 and 512 tokens. At 128, `train` has 50 samples and `val` has 13."""
    folder = tmp_path_factory.mktemp("corpus")
    write_lines(folder / "text/train.txt", make_documents(50))
    write_lines(folder / "text/val.txt", make_documents(13, seed=1))
    convert(folder / "text", folder / "shards", "--tokenizer", tokenizer_dir, "--max_seq_len", 16, 64, 128, 512)
    return folder / "shards"


@pytest.fixture
def data(corpus):
    """The overrides that train on `corpus`, on a CPU whatever the machine has."""
    return [f"data_local={corpus}", "device=cpu"]


@pytest.fixture
def flex_on_cpu(monkeypatch):
    """The latest torch refuses FlexAttention's backward pass on a CPU, though its uncompiled form still has one."""
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *tensors: None)


@pytest.fixture(params=["emulated", "native"])
def either_bf16(request, monkeypatch):
    if request.param == "native" and not cpu.NATIVE_BF16:
        pytest.skip("this CPU has no bf16 instructions")
    monkeypatch.setattr(cpu, "NATIVE_BF16", request.param == "native")


class S3:
    """A real S3 server on loopback, which can go away and come back with its objects."""

    port, server = 0, None

    def start(self):
        from moto.server import ThreadedMotoServer  # The GPU tests then run on a machine without it.

        self.server = ThreadedMotoServer("127.0.0.1", self.port, verbose=False)
        self.server.start()
        self.port = self.server.get_host_and_port()[1]

    def stop(self):
        self.server.stop()
        self.server._server.server_close()


@pytest.fixture
def s3(monkeypatch):
    server = S3()
    server.start()
    monkeypatch.setenv("S3_ENDPOINT_URL", f"http://127.0.0.1:{server.port}")
    yield server
    server.stop()


@pytest.fixture
def bucket(s3):
    import boto3

    resource = boto3.resource("s3", endpoint_url=os.environ["S3_ENDPOINT_URL"])
    return resource.create_bucket(Bucket=f"test-{uuid.uuid4().hex}")


@pytest.fixture(scope="session")
def trained(tmp_path_factory, corpus):
    """A folder with the runs `pretrained`, `classifier` and `tagger`, and the labelled data of the last two."""
    folder = tmp_path_factory.mktemp("trained")
    for kind, make, write in (("csv", labelled_rows, write_csv), ("conll", tagged_sentences, write_conll)):
        write(folder / f"train.{kind}", rows := make(64, 0))
        write(folder / f"dev.{kind}", [row for row in make(64, 1) if row not in rows][:21])
    train(f"data_local={corpus}", "device=cpu", "max_duration=2ba", f"save_folder={folder}/pretrained")
    for run, kind, recipe in (("classifier", "csv", "classification"), ("tagger", "conll", "token-classification")):
        files = [f"train_file={folder}/train.{kind}", f"eval_file={folder}/dev.{kind}", f"save_folder={folder}/{run}"]
        finetune(folder / "pretrained", *files, "max_duration=4ep", recipe=recipe)
    return folder
