"""What real stores do and moto does not: empty pages, refusals, older protocols, and other clouds."""

import base64
import errno
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from azure.core.exceptions import ServiceRequestError
from google.auth.credentials import AnonymousCredentials
from helpers import assert_same_run, command, metrics, refusal, train, tree
from stores.servers import AzureBlobs, intercept, serving, xml_error
from werkzeug import Response

from bert_recipes.checkpoints.folder import RunFolder, open_checkpoint
from bert_recipes.config.load import load_recipe
from bert_recipes.data.batch import Request
from bert_recipes.data.dataset import MaskedDataset
from bert_recipes.data.downloads import remedy
from bert_recipes.errors import UserError
from bert_recipes.stores.location import Store
from bert_recipes.stores.outages import is_outage
from bert_recipes.tokenization.tokenizer import Tokenizer

STOPPED = Path(__file__).parents[1] / "release/ab7c6ac/files/stopped/ep0-ba3-rank0.pt"
SHARD = "train/128/shard.00000.mds"
REFUSALS = [(403, "AccessDenied"), (400, "ExpiredToken"), (403, "InvalidAccessKeyId")]


@pytest.fixture(params=["s3", "gs"])
def root(request, bucket, monkeypatch):
    """The bucket's address on S3, and on Google Cloud Storage with an HMAC key."""
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", os.environ["S3_ENDPOINT_URL"])
    monkeypatch.setenv("GCS_KEY", "testing")
    monkeypatch.setenv("GCS_SECRET", "testing")
    return f"{request.param}://{bucket.name}"


@pytest.fixture
def first_sample(tokenizer_dir):
    """Opens a corpus, and returns a function that reads its first sample."""

    def opened(*overrides):
        recipe = load_recipe("test/main", ["data_local=cache", "train_loader.dataset.download_retry=1", *overrides])
        dataset = MaskedDataset(recipe.train_loader.dataset, Tokenizer(str(tokenizer_dir)), 0)
        return lambda: dataset.batch(Request([0], 0, 0)).input_ids.tolist()

    return opened


def put_corpus(bucket, corpus):
    for name, data in tree(corpus).items():
        if name == "manifest.json" or name.startswith("train/128"):
            bucket.put_object(Key=f"corpus/{name}", Body=data)


def refusing(text, status, code):
    return lambda request: xml_error(status, code) if text in request.path else None


def empty_page_first(request):
    if "list-type" not in request.args:
        return None
    if "continuation-token" in request.args:
        request.environ["QUERY_STRING"] = request.environ["QUERY_STRING"].replace("continuation-token=", "ignored=")
        return None
    more = "<IsTruncated>true</IsTruncated><KeyCount>0</KeyCount><NextContinuationToken>2</NextContinuationToken>"
    return Response(f"<ListBucketResult>{more}</ListBucketResult>")


def test_a_listing_goes_on_past_a_page_with_no_keys(root, bucket, s3):
    bucket.upload_file(str(STOPPED), f"run/{STOPPED.name}")
    intercept(s3, empty_page_first)
    assert RunFolder(f"{root}/run").newest().step == 3
    assert RunFolder(f"{root}/unused").newest() is None


def test_a_run_resumes_past_a_page_with_no_keys(bucket, s3, data, capsys):
    run = [*data, f"save_folder=s3://{bucket.name}/run", "max_duration=2ba", "eval_loader=null"]
    train(*run, "stop_at=1ba")
    intercept(s3, empty_page_first)
    capsys.readouterr()
    train(*run)
    assert "ep0-ba1-rank0.pt (step 1)" in capsys.readouterr().out


@pytest.mark.parametrize(("status", "code"), REFUSALS)
def test_a_checkpoint_that_is_refused_is_not_passed_over(root, bucket, s3, status, code):
    for name in (STOPPED.name, "ep0-ba9-rank0.pt"):
        bucket.upload_file(str(STOPPED), f"run/{name}")
    intercept(s3, refusing("-ba9-", status, code))
    for location in (f"{root}/run", f"{root}/run/ep0-ba9-rank0.pt"):
        with pytest.raises(UserError, match=rf"refuses access: .*\({code}\).* Renew the credentials"):
            open_checkpoint(location)


def test_a_denied_object_is_missing_only_if_a_listing_says_so(bucket, s3):
    bucket.put_object(Key="run/.lease", Body=b"another 3")
    store = Store(f"s3://{bucket.name}/run")
    intercept(s3, refusing("/run/", 403, "AccessDenied"))
    assert store.read_text(".leas") == ""
    with pytest.raises(UserError, match="refuses access"):
        store.read_text(".lease")
    intercept(s3, refusing("/", 403, "AccessDenied"))
    with pytest.raises(UserError, match="Without s3:ListBucket"):
        store.read_text(".leas")


def test_a_checkpoint_that_is_listed_but_gone_is_told_of(bucket, s3, capsys):
    for name in (STOPPED.name, "ep0-ba9-rank0.pt"):
        bucket.upload_file(str(STOPPED), f"run/{name}")
    intercept(s3, refusing("-ba9-", 404, "NoSuchKey"))
    assert open_checkpoint(f"s3://{bucket.name}/run").step == 3
    assert "ep0-ba9-rank0.pt is listed but is not there" in capsys.readouterr().err


def test_composers_links_are_followed(bucket):
    bucket.upload_file(str(STOPPED), "elsewhere/file.pt")
    bucket.put_object(Key="run/mine.pt.symlink", Body=b"elsewhere/file.pt")
    assert [open_checkpoint(f"s3://{bucket.name}/run/{name}").step for name in ("mine.pt", "mine.pt.symlink")] == [3, 3]
    assert open_checkpoint(f"s3://{bucket.name}/run/other.pt") is None


@pytest.mark.parametrize(("status", "code"), REFUSALS[:2])
def test_a_refused_corpus_asks_for_credentials(root, bucket, s3, corpus, first_sample, status, code):
    put_corpus(bucket, corpus)
    read = first_sample(f"data_remote={root}/corpus")
    intercept(s3, refusing("/corpus/", status, code))
    with pytest.raises(UserError, match=rf"{SHARD} cannot be fetched: .*\({code}\).* Renew the credentials"):
        read()
    with pytest.raises(UserError, match=rf"corpus refuses access: .*\({code}\)"):
        first_sample(f"data_remote={root}/corpus")
    intercept(s3, refusing(SHARD, 500, "InternalError"))
    with pytest.raises(UserError, match="Once the store is back"):
        read()
    intercept(s3, lambda request: None)
    assert read() == first_sample(f"data_local={corpus}")()


def test_shards_with_no_manifest_need_no_permission_to_list(bucket, s3, corpus, first_sample):
    for name, data in tree(corpus / "train/128").items():
        bucket.put_object(Key=f"old/train/{name}", Body=data)
    intercept(s3, lambda request: None if "/old/train/" in request.path else xml_error(403, "AccessDenied"))
    assert first_sample(f"data_remote=s3://{bucket.name}/old")() == first_sample(f"data_local={corpus}")()


def test_a_full_disk_is_not_blamed_on_the_shard():
    assert remedy(OSError(errno.ENOSPC, "No space left on device")).startswith("Make room")


def rejecting_checksums(request):
    names = [name for name in request.headers.keys() if "checksum" in name.lower() or "trailer" in name.lower()]  # noqa: SIM118
    return xml_error(400, "InvalidArgument") if names else None


def test_a_server_that_rejects_checksums_gets_none_unless_the_user_asks(root, s3, monkeypatch):
    intercept(s3, rejecting_checksums)
    store = Store(root)
    for text in ("small", "in several parts " * 600_000):
        store.write_text("file", text)
        assert store.read_text("file") == text
    Path("config").write_text("[default]\nrequest_checksum_calculation = when_supported\n")
    for setting in (("AWS_REQUEST_CHECKSUM_CALCULATION", "when_supported"), ("AWS_CONFIG_FILE", "config")):
        with monkeypatch.context() as patch, pytest.raises(UserError, match="InvalidArgument"):
            patch.setenv(*setting)
            Store(root).write_text("file", "small")


def test_a_server_that_counts_as_aws_keeps_its_checksums(bucket, s3, monkeypatch):
    monkeypatch.setattr("bert_recipes.stores.s3._AWS_HOSTS", (f":{s3.port}",))
    intercept(s3, rejecting_checksums)
    with pytest.raises(UserError, match="InvalidArgument"):
        Store(f"s3://{bucket.name}").write_text("file", "small")


def test_a_shard_from_google_has_its_name_only_once_it_is_whole(corpus, first_sample, monkeypatch):
    files, halfway, go_on, served = tree(corpus), threading.Event(), threading.Event(), []

    def slowly(data):
        yield data[:100]
        halfway.set()
        go_on.wait(60)
        yield data[100:]

    def answer(request):
        name = request.path.partition("/o/corpus/")[2]
        served.append(name)
        body = slowly(files[name]) if name == SHARD else files.get(name)
        return Response(body, 200, {"Content-Length": len(files[name])}) if body else Response(status=404)

    monkeypatch.setattr("google.auth.default", lambda **_: (AnonymousCredentials(), "project"))
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "project")
    with serving(answer) as address, ThreadPoolExecutor(2) as pool:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", address)
        one, other = (first_sample("data_remote=gs://bucket/corpus") for _ in range(2))
        first = pool.submit(one)
        assert halfway.wait(60)
        has_its_name = Path("cache", SHARD).exists()
        second = pool.submit(other)
        go_on.set()
        assert first.result() == second.result() == first_sample(f"data_local={corpus}")()
    assert not has_its_name
    assert served.count(SHARD) == 1


@pytest.fixture
def azure(monkeypatch):
    service, key = AzureBlobs(), base64.b64encode(b"testing").decode()
    with serving(service) as address:
        monkeypatch.setenv(
            "AZURE_STORAGE_CONNECTION_STRING", f"AccountName=me;AccountKey={key};BlobEndpoint={address}/me"
        )
        monkeypatch.delenv("AZURE_ACCOUNT_NAME", raising=False)
        yield service


def test_a_conversion_and_a_run_live_in_azure(azure, corpus, tokenizer_dir, data, capsys):
    remote = "azure://me.blob.core.windows.net/box/corpus"
    flags = ["--tokenizer", tokenizer_dir, "--max_seq_len", 128]
    command("convert", "--dataset", corpus.parent / "text", "--out_root", remote, *flags)
    run = ["max_duration=3ba", "save_interval=1ba", "eval_interval=1ba", "save_num_checkpoints_to_keep=2"]
    train(*run, *data, "save_folder=whole")
    run += ["device=cpu", "data_local=cache", f"data_remote={remote}", "save_folder=azure://box/run"]
    train(*run, "stop_at=2ba")
    azure.denied = "ba2"
    assert "refuses access" in refusal(capsys, train, *run)
    azure.denied, azure.blobs["run/ep0-ba2-rank0.pt"] = None, b"PK"
    shutil.rmtree("cache")
    train(*run)
    saved = sorted(name.removeprefix("run/") for name in azure.blobs if "-ba" in name)
    assert saved == ["ep0-ba2-rank0.pt", "ep0-ba2-rank0.pt.corrupt", "ep0-ba3-rank0.pt"]
    assert azure.blobs["run/ep0-ba2-rank0.pt.corrupt"] == b"PK"
    for name, own in (("latest-rank0.pt", "ep0-ba3-rank0.pt"), ("metrics.jsonl", "metrics.jsonl")):
        Store("azure://me/box/run").download(own, Path("copy", name))
    assert len(metrics("copy")) == 3
    assert_same_run("copy", "whole")


def test_a_wrong_azure_address_is_not_an_empty_folder(azure):
    with pytest.raises(UserError, match="ContainerNotFound"):
        Store("azure://other/run").read_text(".lease")
    with pytest.raises(UserError, match="names no container"):
        Store("azure://me.blob.core.windows.net").names()
    assert is_outage(ServiceRequestError("Connection refused"))
