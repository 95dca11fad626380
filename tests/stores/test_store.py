"""Runs and conversions on a real S3 server."""

import threading
from pathlib import Path

import pytest
from conversions import damaged_on_the_way
from google.api_core import exceptions as google
from helpers import assert_same_run, convert, make_documents, refusal, snapshot, train, write_lines
from ranks import Fault

from bert_recipes.cli.main import main
from bert_recipes.corpus import segments as conversion
from bert_recipes.corpus import writers
from bert_recipes.errors import UserError
from bert_recipes.stores import lease
from bert_recipes.stores.outages import is_outage

DATASET = "train_loader.dataset"


def keys(bucket, prefix):
    return sorted(item.key.removeprefix(prefix) for item in bucket.objects.filter(Prefix=prefix))


def fetch_run(bucket, name):
    Path("copy").mkdir(exist_ok=True)
    bucket.download_file(f"run/{name}", "copy/latest-rank0.pt")
    bucket.download_file("run/metrics.jsonl", "copy/metrics.jsonl")
    return "copy"


@pytest.fixture
def new_disk(monkeypatch, tmp_path_factory):
    def change():
        folder = tmp_path_factory.mktemp("disk")
        monkeypatch.setattr("tempfile.tempdir", str(folder))
        return folder

    change()
    return change


@pytest.fixture
def flags(monkeypatch, tokenizer_dir):
    """For the converter, with 200 documents in `a.txt` and shards of some kilobytes."""
    real = writers.MDSWriter
    monkeypatch.setattr(writers, "MDSWriter", lambda **options: real(**{"size_limit": 2000, **options}))
    monkeypatch.setattr(conversion, "CHARACTERS_PER_SEGMENT", 5000)
    write_lines(Path("a.txt"), make_documents(200))
    return ["--tokenizer", tokenizer_dir, "--max_seq_len", 128, "--val_fraction", 0.05]


def upload(bucket, flags):
    main([*map(str, ["convert", "--dataset", "a.txt", "--out_root", f"s3://{bucket.name}/corpus", *flags])])
    return f"data_remote=s3://{bucket.name}/corpus"


def test_the_converter_writes_the_same_corpus_into_a_store_a_shard_at_a_time(
    bucket, flags, new_disk, monkeypatch, capsys
):
    convert("a.txt", "local", *flags)
    disk, on_disk, add = new_disk(), [], writers.SplitWriter.add
    monkeypatch.setattr(
        writers.SplitWriter, "add", lambda *given: (on_disk.append(len([*disk.rglob("shard.*")])), add(*given))
    )
    upload(bucket, flags)
    files = {str(path.relative_to("local")): path for path in Path("local").rglob("[!.]*") if path.is_file()}
    assert keys(bucket, "corpus/") == sorted([".lease", *files])
    assert all(bucket.Object(f"corpus/{n}").get()["Body"].read() == path.read_bytes() for n, path in files.items())
    assert max(on_disk) <= 2 < len(snapshot("local/train/128")) - 3
    assert f"s3://{bucket.name}/corpus/train already exists" in refusal(capsys, upload, bucket, flags)


def test_a_failed_conversion_leaves_no_corpus_goes_on_from_an_empty_disk_and_takes_more_splits(bucket, flags, capsys):
    text = Path("a.txt").read_bytes()
    Path("b.txt").write_bytes(text[:100].rpartition(b" ")[0])
    flags = [*flags, "--dataset", "a.txt", "b.txt", "--workers", 1]
    with damaged_on_the_way("b.txt"):
        refusal(capsys, upload, bucket, [*flags, "--splits", "train"])
    assert not [key for key in keys(bucket, "corpus/") if key.endswith(("index.json", "manifest.json"))]
    upload(bucket, [*flags, "--splits", "train"])
    assert "kept from an earlier try" in capsys.readouterr().out
    train(upload(bucket, [*flags, "--splits", "val"]), "data_local=cache", "device=cpu", "max_duration=1ba")


class Outage(Fault):
    def __init__(self, server, seconds, step):
        super().__init__("", step)
        self.server, self.seconds = server, seconds

    def strike(self):
        self.server.stop()
        if self.seconds:
            threading.Timer(self.seconds, self.server.start).start()


def test_a_run_lives_in_a_store_through_outages_and_empty_disks(bucket, s3, flags, new_disk, monkeypatch, capsys):
    convert("a.txt", "local", *flags)
    run = ["device=cpu", "max_duration=30ba", "save_interval=10ba", "eval_interval=0ba", "global_train_batch_size=8"]
    run += [f"{DATASET}.shuffle_block_size=30", f"{DATASET}.predownload=0", f"{DATASET}.download_retry=1"]
    train(*run, "data_local=local", "save_folder=whole")
    run += [upload(bucket, flags), "data_local=null", f"{DATASET}.cache_limit=14000"]
    run += [f"save_folder=s3://{bucket.name}/run"]
    for step, stop, what in ((2, 9, "corpus"), (10, 14, "run")):
        with monkeypatch.context() as patch:
            Outage(s3, 2, step).install(patch.setattr)
            train(*run, f"stop_at={stop}ba")
        assert f"s3://{bucket.name}/{what} answers again" in capsys.readouterr().err
        disk = new_disk()
    with monkeypatch.context() as patch:
        Outage(s3, None, 16).install(patch.setattr)
        assert "Once the store is back" in refusal(capsys, train, *run, "store_timeout=1s")
    assert "cannot be reached" in refusal(capsys, train, *run)
    s3.start()
    train(*run)
    assert_same_run(fetch_run(bucket, "ep1-ba30-rank0.pt"), "whole", evaluations=slice(-1, None))
    assert [key for key in keys(bucket, "run/") if key.endswith(".pt")] == ["ep0-ba20-rank0.pt", "ep1-ba30-rank0.pt"]
    assert sum(path.stat().st_size for path in disk.glob("*/train/128/shard*")) <= 14000
    assert not list(disk.rglob("*.pt"))


def test_a_corrupt_checkpoint_in_a_store_is_set_aside(bucket, data, new_disk):
    train(*data, "save_folder=whole")
    train(*data, f"save_folder=s3://{bucket.name}/run")
    bucket.put_object(Key="run/ep1-ba10-rank0.pt", Body=b"PK")
    train(*data, f"save_folder=s3://{bucket.name}/run")
    assert "ep1-ba10-rank0.pt.corrupt" in keys(bucket, "run/")
    assert_same_run(fetch_run(bucket, "ep1-ba10-rank0.pt"), "whole")


@pytest.mark.parametrize(("body", "message"), [(None, "cannot be fetched"), (b"rubbish", "is corrupt")])
def test_a_bad_shard_in_a_store_is_named_without_waiting(bucket, flags, capsys, body, message):
    run = [upload(bucket, flags), "data_local=cache", "device=cpu", "max_duration=1ep", "store_timeout=1h"]
    shard = bucket.Object("corpus/train/128/shard.00002.mds")
    shard.put(Body=body) if body else shard.delete()
    error = refusal(capsys, train, *run, "train_loader.num_workers=1", f"{DATASET}.download_retry=1")
    assert f"s3://{bucket.name}/corpus/train/128/shard.00002.mds {message}" in error
    assert not Path("cache/train/128/shard.00002.mds").exists()


def test_a_live_writer_on_another_machine_keeps_a_run_out_and_a_dead_one_does_not(bucket, data, capsys, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.5)
    folder = f"s3://{bucket.name}/run"
    run = [*data, f"save_folder={folder}", "max_duration=1ba"]
    with lease.Lease(folder, "taken"):
        assert "Another run is writing" in refusal(capsys, train, *run)
    assert keys(bucket, "run/") == [".lease"]
    with lease.Lease(folder, "taken") as displaced:
        displaced._write = lambda text: None  # As if its machine were cut off.
        train(*run)
        bucket.put_object(Key="run/.lease", Body=b"another 3")
        with pytest.raises(UserError, match="taken"):
            displaced.check(displaced._store)
    assert "ep0-ba1-rank0.pt" in keys(bucket, "run/")


def test_googles_server_errors_are_outages_and_its_refusals_are_not():
    errors = [google.ServiceUnavailable(""), google.RetryError("", google.TooManyRequests("")), google.Forbidden("")]
    assert [*map(is_outage, errors)] == [True, True, False]
