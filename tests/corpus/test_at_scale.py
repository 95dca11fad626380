"""Workers, kills, parts and merging, with segments of some kilobytes."""

import json
import time
from pathlib import Path

import pytest
from conversions import damaged_on_the_way, is_killed, shrink
from helpers import command, convert, make_documents, refusal, stored, train, tree, write_lines

DOCUMENTS = make_documents(120)


@pytest.fixture
def flags(monkeypatch, tokenizer_dir):
    shrink(monkeypatch.setattr)
    for number in range(3):
        write_lines(Path(f"in/{number}.txt"), DOCUMENTS[number * 40 : number * 40 + 45])
    return ["--tokenizer", tokenizer_dir, "--max_seq_len", 16, 128, "--val_fraction", 0.1]


def test_any_worker_count_writes_the_same_bytes_at_any_time(flags, monkeypatch):
    convert("in", "one", *flags, "--workers", 1, "--compression", "gz", "--pack")
    monkeypatch.setattr(time, "time", lambda: 1e9)
    convert("in", "five", *flags, "--workers", 5, "--compression", "gz", "--pack")
    assert tree("one") == tree("five")
    train("data_local=five", "device=cpu", "max_duration=1ba", "train_loader.dataset.validate_hash=xxh64")


@pytest.mark.slow
def test_a_conversion_killed_before_any_of_its_renames_goes_on_to_the_same_bytes(flags, capsys):
    flags = [*flags, "--deduplicate"]
    convert("in", "whole", *flags)
    for renames in range(1, 99):
        if not is_killed(["--dataset", "in", "--out_root", f"out{renames}", *flags], renames):
            break
        assert not Path(f"out{renames}/manifest.json").exists()
        if renames == 3:
            assert "has not finished" in refusal(
                capsys, train, "data_local=out3", "device=cpu", f"tokenizer_name={flags[1]}"
            )
        convert("in", f"out{renames}", *flags)
        assert tree(f"out{renames}") == tree("whole")
    assert renames > 10
    output = capsys.readouterr()
    assert "kept from an earlier try" in output.out
    assert "has now been finished" in output.err


@pytest.mark.parametrize("change", ["text", "flags"])
def test_an_earlier_try_with_other_text_or_flags_is_not_mixed_in(flags, capsys, change):
    with damaged_on_the_way("in/2.txt"):
        refusal(capsys, convert, "in", "out", *flags)
    if change == "text":
        write_lines(Path("in/1.txt"), DOCUMENTS[:3])
    else:
        flags = [*flags, "--max_seq_len", 64]
    convert("in", "out", *flags)
    assert "converted again" in capsys.readouterr().err
    convert("in", "whole", *flags)
    assert tree("out") == tree("whole")
    assert sorted(Path("out/train").iterdir()) == [
        Path("out", *p.parts[1:]) for p in sorted(Path("whole/train").iterdir())
    ]


def in_parts(count, *flags):
    for part in range(count):
        convert("in", f"part{part}", *flags, "--part", part, "--num_parts", count)
    return [f"part{part}" for part in reversed(range(count))]


@pytest.mark.parametrize(("count", "more"), [(2, []), (20, []), (2, ["--deduplicate"])])
def test_merged_parts_hold_what_one_conversion_does(flags, count, more):
    whole = convert("in", "whole", *flags, *more)
    command("merge", *in_parts(count, *flags, *more), "--out_root", "merged")
    assert json.loads(Path("merged/manifest.json").read_text()) == whole
    for view in ("train/16", "val/128"):
        merged, expected = ([*map(list, stored(f"{root}/{view}", "input_ids"))] for root in ("merged", "whole"))
        assert merged == expected if (count, more) == (2, []) else sorted(merged) == sorted(expected)
    train("data_local=merged", "device=cpu", "max_duration=1ba")


def test_parts_that_do_not_make_a_corpus_are_refused(flags, capsys):
    parts = in_parts(2, *flags)
    convert("in", "other", *flags, "--documents", "block", "--part", 1, "--num_parts", 2)
    assert "only a part" in refusal(capsys, train, "data_local=part0", "device=cpu")
    Path("part1/train/16/shard.00000.mds").write_bytes(b"cut")
    for given, message in (
        (["part0"], "missing: 1"),
        (["part0", *parts], "twice"),
        (["part0", "other"], "other inputs or flags"),
        (["part0", "in"], "has not finished"),
        (parts, "cut short"),
    ):
        assert message in refusal(capsys, command, "merge", *given, "--out_root", "merged")
    assert not tree("merged")


def test_a_hub_data_set_is_shared_out_by_its_files():
    for number in range(4):
        write_lines(Path(f"hub/en/train-{number}.jsonl"), [json.dumps({"text": f"{number} {n}"}) for n in range(5)])
    write_lines(Path("hub/en/validation.jsonl"), [json.dumps({"text": f"v {n}"}) for n in range(6)])
    for part in range(2):
        convert(Path("hub").resolve(), f"part{part}", "--data_subset", "en", "--part", part, "--num_parts", 2)
    command("merge", "part0", "part1", "--out_root", "merged")
    assert {text[0] for text in stored("part1/train", "text")} == {"2", "3"}
    assert [len({*stored(f"merged/{split}", "text")}) for split in ("train", "val")] == [20, 6]
