"""Hub data sets, through the real clients and a hub on loopback."""

import io
import json
import time
import zipfile
from pathlib import Path

import huggingface_hub
import pytest
from conversions import shrink
from corpus.mock_hub import RATE_LIMIT, Hub, card, packed, point_clients_at
from helpers import command, convert, make_documents, refusal, stored, tree
from pyarrow import compress, parquet, table

from bert_recipes.corpus import segments as conversion
from bert_recipes.corpus.routing import SMALL_SPLITS

DOCUMENTS = make_documents(130)
TRAIN = {f"en/c4-train.{n:05}-of-00004.json.gz": packed(DOCUMENTS[n * 30 : n * 30 + 30]) for n in range(4)}
VALIDATION = {"en/c4-validation.00000-of-00001.json.gz": packed(DOCUMENTS[120:])}
C4 = {"README.md": card(train="en/c4-train.*.json.gz", validation="en/c4-validation.*.json.gz"), **TRAIN, **VALIDATION}
NO_VALIDATION = {"README.md": card(train="en/c4-train.*.json.gz"), **TRAIN}
FIRST, SECOND, THIRD, LAST = TRAIN
FLAGS = ("--data_subset", "en", "--splits", "train", "val")


@pytest.fixture
def pauses(monkeypatch):
    """The seconds that were waited for, none of which pass."""
    seconds = []
    monkeypatch.setattr(time, "sleep", seconds.append)
    return seconds


@pytest.fixture
def hub(monkeypatch, tmp_path, pauses):
    server = Hub()
    server.commit(C4)
    point_clients_at(server, monkeypatch, tmp_path)
    shrink(monkeypatch.setattr)
    yield server
    server.shutdown()
    server.server_close()


def fail(hub, name, *faults, method="GET"):
    """The next requests for that file meet these faults, and later ones succeed."""
    left = list(faults)
    hub.fault = lambda asked, path: left.pop(0) if left and asked == method and path.endswith(name) else None


def stop_at(hub, name, capsys, *flags, out="out"):
    fail(hub, name, (403, {"X-Error-Message": "Not now"}))
    assert "Not now" in refusal(capsys, command, "convert", "--dataset", "c4", "--out_root", out, *flags)


def texts(root="out"):
    return stored(f"{root}/train", "text") + stored(f"{root}/val", "text")


def test_c4_is_fetched_once_in_whole_files_that_do_not_pile_up(hub):
    on_disk = []
    hub.fault = lambda *_: on_disk.append(len([*Path().rglob("*.json.gz")]))
    manifest = convert("c4", "my [c4]", "--data_subset", "en")
    assert set(manifest["splits"]) == {"train", "train_small", "val"}
    assert texts("my [c4]") == DOCUMENTS
    assert hub.served == dict.fromkeys(TRAIN | VALIDATION, 1)
    assert sum(path.endswith(".json.gz") for _, path in hub.requests) == 2 * len(hub.served)
    assert max(on_disk) == 2
    assert not [*Path().rglob("*.json.gz")]
    assert json.loads(Path("my [c4]/revisions.json").read_text())["datasets"] == {"allenai/c4": hub.head}


@pytest.mark.parametrize("method", ["HEAD", "GET"])
def test_a_long_rate_limit_is_waited_out_for_as_long_as_the_hub_asks(hub, pauses, capsys, method):
    fail(hub, THIRD, *[RATE_LIMIT] * 15, method=method)
    convert("c4", "out", *FLAGS)
    assert texts() == DOCUMENTS
    assert {*hub.served.values()} == {1}
    assert {*pauses} == {56}
    assert (
        f"(HTTP 429). For a higher one, set HF_TOKEN to a token from your Hugging Face account. Asking for {THIRD}"
        in (capsys.readouterr().err)
    )


@pytest.mark.parametrize("fault", [(503, {}), "cut", "garble"])
def test_a_failed_transfer_is_repeated_and_loses_no_text(hub, capsys, fault):
    fail(hub, SECOND, *[fault] * (2 if fault == "garble" else 7))
    convert("c4", "out", *FLAGS)
    assert texts() == DOCUMENTS
    assert " again" in capsys.readouterr().err


def test_a_rate_limit_at_any_request_of_the_listing_changes_nothing(hub, monkeypatch):
    """`datasets` takes some failed requests for missing files, and would then read other text."""
    hub.page_size = 3
    described = card(train="en/c4-train.*.json.gz", validation="other/held.json.gz").strip(b"-\n")
    files = {"README.md": card(train=FIRST), ".huggingface.yaml": described, **TRAIN}
    hub.commit(files | {"other/held.json.gz": packed(DOCUMENTS[120:])})
    for number in range(99):
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(Path(f"cache{number}").absolute()))
        hub.requests.clear()
        hub.fault = lambda *_, number=number: RATE_LIMIT if len(hub.requests) == number + 1 else None
        convert("c4", f"out{number}", *FLAGS)
        assert texts(f"out{number}") == DOCUMENTS, hub.requests[number]
        if hub.requests[number][1].endswith(FIRST):
            break
    assert 5 < number < 98


def test_an_outage_that_does_not_end_is_an_error_that_keeps_what_is_done(hub, pauses, capsys):
    hub.fault = lambda method, path: (500, {}) if method == "GET" and path.endswith(LAST) else None
    assert "out of service (HTTP 500)" in refusal(capsys, convert, "c4", "out", *FLAGS)
    assert sum(pauses) >= 3600
    hub.fault = lambda *_: None
    convert("c4", "out", *FLAGS)
    assert texts() == DOCUMENTS
    assert {*hub.served.values()} == {1}


@pytest.mark.parametrize(
    ("files", "more"),
    [
        (C4, ["--splits", "val", "train", "train_small", "--deduplicate"]),
        (NO_VALIDATION | {LAST: TRAIN[FIRST]}, ["--val_fraction", 0.2, "--deduplicate", "--min_length", 30]),
        (NO_VALIDATION, ["--val_fraction", 1e-9]),
    ],
    ids=["with validation", "held out", "none held out"],
)
def test_a_rerun_reads_the_same_revision_and_fetches_no_file_twice(
    hub, tokenizer_dir, capsys, monkeypatch, files, more
):
    monkeypatch.setitem(SMALL_SPLITS, "train_small", ("train", 70))
    flags = [*FLAGS, "--tokenizer", tokenizer_dir, "--max_seq_len", 16, *more]
    hub.commit(files)
    convert("c4", "whole", *flags)
    report = [line for line in capsys.readouterr().out.splitlines() if "documents read" in line]
    hub.served.clear()
    for name in (SECOND, THIRD, LAST):
        stop_at(hub, name, capsys, *flags)
        hub.commit(files | {FIRST: packed(["changed"]), LAST: packed([name])})
    convert("c4", "out", *flags)
    assert tree("out") == tree("whole")
    assert {*hub.served.values()} == {1}
    assert report == [line for line in capsys.readouterr().out.splitlines() if "documents read" in line]


def test_a_rerun_into_a_store_goes_on_from_an_empty_disk(hub, bucket, capsys, monkeypatch, tmp_path_factory):
    out = f"s3://{bucket.name}/corpus"
    convert("c4", "whole", *FLAGS, "--deduplicate")
    hub.served.clear()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path_factory.mktemp("disk")))
    stop_at(hub, LAST, capsys, *FLAGS, "--deduplicate", out=out)
    hub.commit(C4 | {LAST: packed(["changed"])})
    monkeypatch.setattr("tempfile.tempdir", str(disk := tmp_path_factory.mktemp("disk")))
    command("convert", "--dataset", "c4", "--out_root", out, *FLAGS, "--deduplicate")
    objects = {item.key.removeprefix("corpus/"): item.get()["Body"].read() for item in bucket.objects.all()}
    assert {name: data for name, data in objects.items() if name != ".lease"} == tree("whole")
    assert hub.served[FIRST] == 1
    assert not [*disk.rglob("*.json.gz")]


def test_segments_without_bookmarks_are_compared_once_and_kept(hub, capsys):
    convert("c4", "whole", *FLAGS)
    stop_at(hub, LAST, capsys, *FLAGS)
    records = sorted(Path("out/.incomplete/.segments").iterdir())
    for record in records:
        values = json.loads(record.read_text())
        record.write_text(json.dumps({key: values[key] for key in ("digest", "splits", "tallies", "shards")}))
    # The release ab7c6ac gave this digest to the same segment.
    assert json.loads(records[0].read_text())["digest"].startswith("3217753504934d70")
    shard = Path("out/.incomplete/train/shard.00000.mds").stat()
    hub.served.clear()
    stop_at(hub, LAST, capsys, *FLAGS)
    convert("c4", "out", *FLAGS)
    assert tree("out") == tree("whole")
    assert Path("out/train/shard.00000.mds").stat().st_mtime_ns == shard.st_mtime_ns
    assert hub.served[FIRST] == 1


def test_other_flags_or_another_revision_are_not_mixed_with_an_earlier_try(hub, capsys):
    stop_at(hub, LAST, capsys, *FLAGS, "--min_length", 100)
    stop_at(hub, LAST, capsys, *FLAGS)
    hub.commit(C4 | {SECOND: packed(["changed"])})
    convert("c4", "out", *FLAGS, "--data_revision", "main")
    assert texts() == [*DOCUMENTS[:30], "changed", *DOCUMENTS[60:]]
    assert "This corpus began with revision" in capsys.readouterr().err


def test_downloads_do_not_pile_up_where_few_documents_are_taken(hub, monkeypatch):
    monkeypatch.setattr(conversion, "_DOWNLOADED_BYTES_PER_SEGMENT", 1)
    monkeypatch.setattr("bert_recipes.corpus.survey.SURVEYED", 1)  # Validation is chosen from one file.
    monkeypatch.setattr("bert_recipes.corpus.survey._FEWEST_DOWNLOADS", 1)
    hub.commit(NO_VALIDATION)
    on_disk = []
    hub.fault = lambda *_: on_disk.append(len([*Path().rglob("*.json.gz")]))
    convert("c4", "out", "--data_subset", "en", "--splits", "val", "--val_fraction", 0.2)
    assert max(on_disk) == 2  # That file, and the one that is being read.


@pytest.mark.parametrize("files", [C4, NO_VALIDATION], ids=["with validation", "without"])
def test_a_trial_fetches_only_what_it_needs_and_the_full_run_follows_it(hub, monkeypatch, files):
    monkeypatch.setitem(SMALL_SPLITS, "train_small", ("train", 5))
    hub.commit(files)
    hub.listed_sizes = {LAST: 10**15}
    fraction = [] if files is C4 else ["--val_fraction", 0.2]
    convert("c4", "out", "--data_subset", "en", "--splits", "train_small", "val", *fraction)
    assert {*hub.served} == {FIRST, *VALIDATION} & {*files}
    hub.listed_sizes = {}
    hub.commit(files | {FIRST: packed(["changed"])})
    convert("c4", "out", "--data_subset", "en", "--splits", "train")
    train, val = stored("out/train", "text"), stored("out/val", "text")
    assert stored("out/train_small", "text") == train[:5]
    assert val and not {*val} & {*train}


def test_a_data_set_too_large_for_the_disk_is_refused_after_one_file_that_is_kept(hub, capsys):
    hub.listed_sizes = {LAST: 10**15}
    error = refusal(capsys, convert, "c4", "out", *FLAGS)
    assert "TB of disk, and out has" in error and "--tokenizer" in error and "--skip_disk_check" in error
    assert {*hub.served} <= {FIRST, *VALIDATION}
    hub.listed_sizes = {}
    convert("c4", "out", *FLAGS)
    assert {*hub.served.values()} == {1}


def test_parts_fetch_their_own_files_and_must_have_one_revision(hub, capsys):
    first = hub.head
    convert("c4", "part0", *FLAGS, "--part", 0, "--num_parts", 2)
    assert {*hub.served} == {FIRST, SECOND, *VALIDATION}
    hub.commit(C4 | {LAST: packed(["changed"])})
    convert("c4", "newer", *FLAGS, "--part", 1, "--num_parts", 2)
    assert f"--data_revision {first}" in refusal(capsys, command, "merge", "part0", "newer", "--out_root", "out")
    convert("c4", "part1", *FLAGS, "--part", 1, "--num_parts", 2, "--data_revision", first)
    command("merge", "part0", "part1", "--out_root", "out")
    assert sorted(texts()) == sorted(DOCUMENTS)
    assert first in Path("out/revisions.json").read_text()


def test_parquet_zip_and_zstd_files_are_read_with_no_card(hub):
    lines = "\n".join(json.dumps({"text": text}) for text in DOCUMENTS).encode()
    rows, archive = io.BytesIO(), io.BytesIO()
    parquet.write_table(table({"text": DOCUMENTS}), rows)
    with zipfile.ZipFile(archive, "w") as files:
        files.writestr("a.jsonl", lines)
    forms = {
        "train-00000-of-00001.parquet": rows.getvalue(),
        "train.zip": archive.getvalue(),
        "train.jsonl.zst": compress(lines, "zstd", asbytes=True),
    }
    for name, data in forms.items():
        hub.commit({f"data/{name}": data})
        convert("allenai/c4", f"out-{name}", "--splits", "train")
        assert stored(f"out-{name}/train", "text") == DOCUMENTS
    assert {*hub.served} == {f"data/{name}" for name in forms}


def test_a_data_set_with_several_subsets_is_not_read_until_one_is_named(hub, capsys):
    subsets = [{"config_name": name, "data_files": file} for name, file in (("en", FIRST), ("tr", SECOND))]
    hub.commit(C4 | {"README.md": f"---\nconfigs: {json.dumps(subsets)}\n---\n".encode()})
    assert "Name one with --data_subset: en, tr" in refusal(capsys, convert, "c4", "out", "--splits", "train")
    convert("c4", "out", "--data_subset", "tr", "--splits", "train")
    assert stored("out/train", "text") == DOCUMENTS[30:60]


def test_the_tokenizer_command_fetches_only_its_sample_and_conversion_uses_that_copy(hub):
    command(
        "tokenizer", "--dataset", "c4", "--data_subset", "en", "--out", "t", "--vocab_size", 60, "--sample_mb", 3e-4
    )
    assert {*hub.served} == {FIRST}
    convert("c4", "out", *FLAGS)
    assert {*hub.served.values()} == {1}
    assert [*Path("cache").rglob(Path(FIRST).name)]


@pytest.mark.parametrize(
    ("flags", "fault", "message"),
    [
        (["--dataset", "nobody/nothing"], None, "the hub does not have it"),
        (["--data_subset", "fr"], None, "'fr' not found"),
        (["--data_revision", "v9"], None, "has no such revision"),
        (["--text_column", "body"], None, "has no 'body'"),
        ([], (403, {"X-Error-Code": "GatedRepo"}), "Accept the terms on its page on the hub, and set HF_TOKEN"),
        ([], "garble", "arrives damaged each time"),
    ],
)
def test_what_waiting_cannot_mend_is_named_at_once(hub, pauses, capsys, flags, fault, message):
    hub.fault = lambda method, path: fault if path.endswith(FIRST) else None
    assert message in refusal(capsys, convert, "c4", "out", *FLAGS, *flags)
    assert not pauses


def test_a_file_that_is_cut_short_on_the_hub_is_an_error_and_an_empty_one_is_not(hub, capsys):
    hub.commit(C4 | {SECOND: TRAIN[SECOND][:-40]})
    assert f"{SECOND} of allenai/c4 cannot be read" in refusal(capsys, convert, "c4", "out", *FLAGS)
    hub.commit(C4 | {SECOND: packed([])})
    convert("c4", "out", *FLAGS, "--data_revision", "main")
    assert texts() == DOCUMENTS[:30] + DOCUMENTS[60:]
