"""`clean` as a whole: its folder, its report, its refusals, and kills."""

import json
import shlex
import signal
from pathlib import Path

import pytest
from corpus.mock_hub import Hub, card, packed, point_clients_at
from crawls import articles, edited, kept, page, removed, run_until_killed, shrink, write_pages
from helpers import command, convert, full_disk, refusal, stored, tree, write_csv, write_lines
from ranks import CONTEXT

from bert_recipes import UserError, clean

GOOD = articles(40)
PAGES = [page(text, number) for number, text in enumerate([*GOOD, *GOOD[:5], *map(edited, GOOD[5:12]), "1 2 3 4"])]
FLAGS = ("--dataset", "in", "--out", "out")


@pytest.fixture
def crawl():
    write_pages("in/a.jsonl", PAGES[:25])
    write_csv("in/b.csv", [(text, "x") for text in PAGES[25:]])


def test_the_folder_is_an_input_and_the_report_says_what_went(crawl, capsys):
    before = tree("in")
    command("clean", *FLAGS)
    printed = capsys.readouterr().out
    assert tree("in") == before
    assert kept() == GOOD
    assert [line.split()[:2] for line in printed.splitlines() if line.startswith(("read", "near", "kept"))] == [
        ["read", "53"],
        ["near-copies", "7"],
        ["kept", "40"],
    ]
    assert "    'Log in'" in printed or "    'Published" in printed
    assert {record["source"] for record in removed()} == {"in/b.csv"}
    convert("out", "corpus", "--splits", "train")
    assert stored("corpus/train", "text") == GOOD

    finished = tree("out")
    capsys.readouterr()
    command("clean", *FLAGS, "--json")
    report = json.loads(capsys.readouterr().out)
    assert report["read"]["characters"] == sum(
        own["characters"] for own in (*report["removed"].values(), report["kept"])
    )
    assert "other flags" in refusal(capsys, command, "clean", *FLAGS, "--skip", "lines")
    assert tree("out") == finished


def test_many_tasks_remove_what_one_does(crawl, monkeypatch):
    whole = clean("in", "whole")
    shrink(monkeypatch.setattr)
    assert clean("in", "out", workers=3) == whole
    assert kept() == GOOD
    assert len([*Path("out").glob("*.gz")]) > 3
    clean("in", "alone", workers=1)
    assert tree("alone") == tree("out")


def test_splits_stay_and_training_loses_its_copies_of_theirs():
    write_pages("in/train.jsonl", [*map(edited, GOOD[:4]), *GOOD[4:]])
    write_pages("in/valid.jsonl", GOOD[:2])
    write_pages("in/test.jsonl", GOOD[2:4])
    clean("in", "in/cleaned")
    convert("in/cleaned", "corpus")
    assert (stored("corpus/val", "text"), stored("corpus/train", "text")) == (GOOD[:2], GOOD[4:])


def test_a_step_that_takes_most_of_the_text_stops_and_its_advice_works(capsys):
    write_pages("in/a.jsonl", GOOD * 3)
    message = refusal(capsys, command, "clean", *FLAGS)
    assert "67% of the text would be removed as exact copies" in message
    assert "unfinished cleaning" in refusal(capsys, convert, "out", "corpus")
    command("clean", *FLAGS, *message.partition("add ")[2].partition(",")[0].split())
    assert kept() == GOOD


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ("--out in", "already has other files"),
        ("--out in/a.jsonl", "already has other files"),
        ("--out s3://bucket/x", "on a disk"),
        ("--out out --exclude none.csv", "--exclude: none.csv does not exist"),
        ("--out out --exclude short.txt", "no text of 3 words"),
        ("--out out --exclude in", "does not name the text itself"),
        ("--out out --allow_most language", "has no effect"),
        ("--out out --text_column body", "has no 'body'"),
        ("--out out --dataset in empty.txt", "empty.txt holds no text"),
        ("--out out --workers 0", "above 0"),
    ],
)
def test_mistakes(crawl, capsys, flags, wanted):
    write_lines(Path("short.txt"), ["good", "bad"])
    Path("empty.txt").write_text("\n")
    before = tree("in")
    assert wanted in refusal(capsys, command, "clean", "--dataset", "in", *flags.split())
    assert tree("in") == before
    assert not kept()


def test_a_full_disk_is_named_and_the_same_command_goes_on(crawl):
    with full_disk(3000), pytest.raises(UserError, match="File too large"):
        clean("in", "out")
    clean("in", "out")
    assert kept() == GOOD


@pytest.mark.parametrize(
    ("marker", "victim"),
    [("1-1.npy", "command"), ("sketches/2", "command"), ("out/part-00002", "command"), ("sketches/2", "task")],
)
def test_a_kill_changes_nothing(crawl, monkeypatch, marker, victim):
    process = CONTEXT.Process(target=run_until_killed, args=(Path.cwd(), marker, victim))
    process.start()
    process.join(120)
    assert Path("struck").exists()
    assert process.exitcode == (-signal.SIGKILL if victim == "command" else 0)
    shrink(monkeypatch.setattr)
    clean("in", "whole")
    if marker != "1-1.npy":  # What has been read is not read again.
        monkeypatch.setattr("bert_recipes.cleaning.stages.documents_in", None)
    clean("in", "out")
    assert tree("out") == tree("whole")


def test_a_file_that_changes_before_a_rerun_is_read_anew(crawl):
    with pytest.raises(UserError, match="--exclude"):
        clean("in", "out", exclude="in")
    Path("in/a.jsonl").write_text(Path("in/a.jsonl").read_text().replace("Lid", "Zzz"))
    clean("in", "out")
    assert kept()[20].startswith("Zzz")


@pytest.mark.parametrize("job", ["clean", "convert --executor local"])
def test_a_hub_data_set_is_fetched_by_the_tasks(job, monkeypatch, tmp_path):
    hub = Hub()
    files = {f"en/train-{n}.json.gz": packed(GOOD[n * 10 : n * 10 + 10]) for n in range(4)}
    hub.commit({"README.md": card(train="en/train-*.json.gz"), **files})
    point_clients_at(hub, monkeypatch, tmp_path)
    shrink(monkeypatch.setattr)
    out = ["--out", "out"] if job == "clean" else ["--out_root", "out", "--splits", "train"]
    try:
        command(*shlex.split(job), "--dataset", "c4", "--data_subset", "en", *out)
    finally:
        hub.shutdown()
        hub.server_close()
    assert (kept() if job == "clean" else stored("out/train", "text")) == GOOD
    assert not [*Path("out").rglob("train-*.json.gz")]
