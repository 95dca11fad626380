"""What `convert` holds out of a crawl that has not been cleaned."""

import json
import random
import shlex
from pathlib import Path

import pytest
from conversions import shrink
from crawls import articles, edited, kept, page, write_pages
from helpers import command, convert, refusal, stored, write_lines

from bert_recipes.corpus import survey
from bert_recipes.corpus.held_out import key_of
from bert_recipes.corpus.routing import SMALL_SPLITS


def crawl(script="latin", twinned=150, files=1):
    """Writes 300 articles, some in two versions. It returns each page's article."""
    good = articles(300, script)
    bodies = [*enumerate(good), *((number, edited(good[number], number, 6)) for number in range(twinned))]
    random.Random(0).shuffle(bodies)
    pages = {page(body, place): number for place, (number, body) in enumerate(bodies)}
    for file in range(files):
        write_pages(f"in/{file:02}.jsonl", [*pages][file::files])
    return pages


def sides(pages, root="out"):
    return [[pages[text] for text in stored(f"{root}/{split}", "text")] for split in ("train", "val")]


@pytest.mark.parametrize("script", ["latin", "han"])
def test_val_has_no_twin_in_train_and_nothing_is_lost(script, capsys):
    pages = crawl(script)
    convert("in", "out", "--val_fraction", 0.1)
    train, val = sides(pages)
    assert not {*train} & {*val}
    assert len(val) == sum(key_of(text) < 0.1 * 2**64 for text in pages)
    assert len(train + val) == len(pages)
    printed = capsys.readouterr().out
    assert "66.7% of the documents have a copy or a near-copy, and 37.5% of the lines" in printed
    command(*shlex.split(printed.partition("output of: bert-recipes")[2].splitlines()[0]))
    convert("cleaned", "again")
    assert len(kept("cleaned")) == 300
    assert "output of" not in capsys.readouterr().out


def test_where_all_have_twins_those_of_val_are_skipped_and_counted(capsys):
    pages = crawl(twinned=300)
    convert("in", "out", "--val_fraction", 0.05)
    train, val = sides(pages)
    assert len(val) > 20
    assert not {*train} & {*val}
    assert f"{len(pages) - len(train + val)} near-copies of val's skipped" in capsys.readouterr().out
    assert {*train, *val} == {*range(300)}


def test_twins_in_files_that_were_not_surveyed_stay_out_of_train_in_every_part(monkeypatch):
    monkeypatch.setattr(survey, "SURVEYED", 50_000)
    pages = crawl(files=30)
    whole = convert("in", "out", "--val_fraction", 0.05)
    train, val = sides(pages)
    assert 12 < len(val) < 35
    assert not {*train} & {*val}
    for part in range(2):
        convert("in", f"part{part}", "--val_fraction", 0.05, "--part", part, "--num_parts", 2)
    command("merge", "part0", "part1", "--out_root", "merged")
    assert sides(pages, "merged") == [train, val]
    assert json.loads(Path("merged/manifest.json").read_text()) == whole
    assert Path("merged/held-out.npz").read_bytes() == Path("out/held-out.npz").read_bytes()


def test_a_split_that_is_added_later_keeps_to_the_trials_val(monkeypatch, capsys):
    monkeypatch.setitem(SMALL_SPLITS, "train_small", ("train", 100))
    pages = crawl()
    convert("in", "out", "--splits", "train_small", "val", "--val_fraction", 0.2)
    Path("out/held-out.npz").rename("away.npz")
    assert "held-out.npz is missing" in refusal(capsys, convert, "in", "out", "--splits", "train")
    Path("away.npz").rename("out/held-out.npz")
    convert("in", "out", "--splits", "train")
    train, val = sides(pages)
    assert len(val) > 10
    assert {*train} == {*range(300)} - {*val}


def test_a_released_corpus_goes_on_holding_out_by_hashes():
    pages = crawl()
    manifest = convert("in", "out", "--splits", "val", "--val_fraction", 0.1)
    del manifest["held_out"]
    Path("out/manifest.json").write_text(json.dumps(manifest | {"format_version": 1}))
    Path("out/held-out.npz").unlink()
    convert("in", "out", "--splits", "train")
    assert stored("out/train", "text") == [text for text in pages if key_of(text) >= 0.1 * 2**64]


def test_a_released_conversion_resumes_with_its_hashes(monkeypatch, capsys):
    pages = crawl(files=2)
    shrink(monkeypatch.setattr)
    second = Path("in/01.jsonl").read_text()
    Path("in/01.jsonl").write_text("{")
    with monkeypatch.context() as released:
        released.setattr("bert_recipes.corpus.convert.survey", lambda *_: None)
        released.setattr("bert_recipes.corpus.staging._RECORD_VERSION", 2)
        refusal(capsys, convert, "in", "out", "--val_fraction", 0.1)
    Path("in/01.jsonl").write_text(second)
    assert convert("in", "out", "--val_fraction", 0.1)["held_out"] is None
    assert {*stored("out/val", "text")} == {text for text in pages if key_of(text) < 0.1 * 2**64}
    assert "converted again" not in capsys.readouterr().err


def test_val_comes_from_where_the_text_is_and_a_shared_menu_costs_no_page(monkeypatch):
    monkeypatch.setattr(survey, "SURVEYED", 100_000)
    for number, text in enumerate(articles(20, seed=1)):
        write_pages(f"in/a{number}.jsonl", [text])
    menu = articles(1, seed=2, paragraphs=3)[0]
    write_pages("in/z.jsonl", large := [*articles(300), *(f"{menu}\n{text}" for text in articles(300, seed=3))])
    convert("in", "out", "--val_fraction", 0.05)
    train, val = (stored(f"out/{split}", "text") for split in ("train", "val"))
    assert 15 < len({*val} & {*large}) < 45
    assert len(train + val) == 620


def test_val_is_capped(capsys):
    crawl()
    convert("in", "out", "--val_fraction", 0.5, "--val_mb", 0.02)
    assert 18_000 < sum(len(text.encode()) for text in stored("out/val", "text")) <= 20_000
    assert "val is kept to 0.02 MB" in capsys.readouterr().err
    assert "--val_mb is for" in refusal(capsys, convert, "in", "other", "--splits", "train", "--val_mb", 1)


def test_a_users_own_val_is_kept_and_its_leak_is_reported(capsys):
    good = articles(50)
    write_pages("in/train.jsonl", good[:45])
    write_pages("in/val.jsonl", val := [*good[45:], *map(edited, good[:5])])
    convert("in", "out")
    assert stored("out/val", "text") == val
    assert "50% of val has a near-copy in train" in capsys.readouterr().err


def test_a_file_of_the_users_is_not_replaced(capsys):
    crawl()
    write_pages("out/held-out.npz", ["mine"])
    assert "no file of a conversion" in refusal(capsys, convert, "in", "out")
    assert "mine" in Path("out/held-out.npz").read_text()


def test_a_corpus_of_near_copies_keeps_its_training_text(capsys):
    text = " ".join(f"w{number}" for number in range(90))
    manifest = convert(write_lines(Path("a.txt"), [f"{text} x{number}" for number in range(4)]), "out")
    assert [manifest["splits"][name]["documents"] for name in ("train", "val")] == [3, 1]
    assert "They stay in train" in capsys.readouterr().err
