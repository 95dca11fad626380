import gzip
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    CLS,
    MASK,
    SEP,
    WORDS,
    convert,
    ids_of,
    make_documents,
    make_tokenizer,
    refusal,
    stored,
    write_lines,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from bert_recipes.corpus import routing as splits
from bert_recipes.tokenization.tokenizer import Tokenizer

DOCUMENTS = make_documents(40)
TRAIN_ONLY = ("--splits", "train")


@pytest.fixture
def text():
    return write_lines(Path("in.txt"), DOCUMENTS)


@pytest.fixture
def c4():
    for split, files, count in (("train", 2, 15), ("validation", 1, 8)):
        for number in range(files):
            path = Path(f"c4/en/c4-{split}.{number:05}-of-{files:05}.json.gz")
            path.parent.mkdir(parents=True, exist_ok=True)
            rows = [
                {"text": f"{split} {number} {i}", "timestamp": "2019-04-25T12:57:54Z", "url": "u"} for i in range(count)
            ]
            path.write_bytes(gzip.compress("".join(json.dumps(row) + "\n" for row in rows).encode()))
    return Path("c4").resolve()


@settings(max_examples=15)
@given(st.lists(st.integers(1, 70), min_size=1, max_size=8), st.sets(st.integers(3, 40), min_size=1, max_size=3))
def test_every_token_lands_in_each_view_in_framed_sequences(tokenizer_dir, sizes, lengths):
    documents = [" ".join(WORDS[n : n + size]) for n, size in enumerate(sizes)]
    with tempfile.TemporaryDirectory() as folder:
        source, out = write_lines(Path(folder, "in.txt"), documents), Path(folder, "out")
        manifest = convert(source, out, *TRAIN_ONLY, "--tokenizer", tokenizer_dir, "--max_seq_len", *lengths)
        assert (manifest["splits"]["train"]["documents"], manifest["splits"]["train"]["tokens"]) == (
            len(sizes),
            sum(sizes),
        )
        for length in lengths:
            sequences = stored(out / "train" / str(length), "input_ids")
            assert all(
                s.dtype == np.uint16 and 3 <= len(s) <= length and (s[0], s[-1]) == (CLS, SEP) for s in sequences
            )
            assert [token for s in sequences for token in s[1:-1]] == ids_of(" ".join(documents))


def test_text_shards_have_the_originals_layout(text):
    manifest = convert(text, "out", *TRAIN_ONLY)
    assert stored("out/train", "text") == DOCUMENTS
    assert (manifest["format_version"], manifest["tokenizer_fingerprint"]) == (2, None)
    assert manifest["splits"]["train"]["tokens"] is None


@pytest.mark.parametrize("fraction", [1e-9, 0.3, 1 - 1e-9])
@pytest.mark.parametrize("count", [2, 40])
def test_validation_is_held_out_by_document_and_neither_split_is_empty(fraction, count):
    convert(write_lines(Path("in.txt"), DOCUMENTS[:count]), "out", "--val_fraction", fraction)
    train, val = stored("out/train", "text"), stored("out/val", "text")
    assert train and val
    assert sorted(train + val) == sorted(DOCUMENTS[:count])


def test_the_held_out_share_is_the_one_asked_for_and_copies_stay_together():
    convert(write_lines(Path("in.txt"), [str(n % 2000) for n in range(4000)]), "out", "--val_fraction", 0.2)
    train, val = stored("out/train", "text"), stored("out/val", "text")
    assert len(val) / 4000 == pytest.approx(0.2, abs=0.03)
    assert not {*train} & {*val}


@pytest.mark.parametrize("how", ["card", "no card", "files"])
def test_a_folder_laid_out_as_c4_gives_the_originals_splits(c4, how, monkeypatch):
    monkeypatch.setitem(splits.SMALL_SPLITS, "train_small", ("train", 20))
    monkeypatch.setitem(splits.SMALL_SPLITS, "val_small", ("val", 3))
    if how == "card":
        files = [{"split": split, "path": f"en/c4-{split}.*.json.gz"} for split in ("train", "validation")]
        (c4 / "README.md").write_text(
            f"---\nconfigs: {json.dumps([{'config_name': 'en', 'data_files': files}])}\n---\n"
        )
    subset = [] if how == "files" else ["--data_subset", "en"]
    convert(c4, "out", *subset, "--splits", "train_small", "val")
    manifest = convert(c4, "out", *subset, "--splits", "train", "val_small")
    counts = {name: split["documents"] for name, split in manifest["splits"].items()}
    assert counts == {"train": 30, "train_small": 20, "val": 8, "val_small": 3}
    assert stored("out/train_small", "text") == stored("out/train", "text")[:20]
    assert stored("out/val", "text") == [f"validation 0 {i}" for i in range(8)]


def concatenated(text, tokenizer_dir, *flags):
    convert(text, "out", *TRAIN_ONLY, "--tokenizer", tokenizer_dir, "--concat_tokens", 16, *flags)
    return [np.frombuffer(tokens, np.int64).tolist() for tokens in stored("out/train", "tokens")]


def test_concatenation_keeps_its_last_buffer(text, tokenizer_dir):
    rows = concatenated(text, tokenizer_dir, "--bos_text", "w1", "--eos_text", "[SEP]")
    assert {len(row) for row in rows[:-1]} == {16}
    expected = [token for document in DOCUMENTS for token in (*ids_of("w1 " + document), SEP)]
    assert [token for row in rows for token in row[1:-1]] == expected


def test_no_wrap_starts_each_sequence_with_a_document_and_reports_what_it_discards(tokenizer_dir, capsys):
    text = write_lines(Path("in.txt"), [" ".join(WORDS[:20]), " ".join(WORDS[30:47])])
    assert [row[1:-1] for row in concatenated(text, tokenizer_dir, "--no_wrap")] == [
        ids_of(" ".join(WORDS[start : start + 14])) for start in (0, 30)
    ]
    assert "discarded 9 tokens" in capsys.readouterr().err


def test_a_tokenizer_saved_with_truncation_loses_nothing_and_special_names_stay_text(tokenizer_dir):
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_dir)
    tokenizer("w1", truncation=True, max_length=5, padding="max_length")
    tokenizer.save_pretrained("truncating")
    (ids,) = Tokenizer("truncating").encode(["w1 w2 w3 w4 w5 w6 [MASK]"])
    assert ids.tolist() == ids_of("w1 w2 w3 w4 w5 w6 [ mask ]")
    assert MASK not in ids


def test_a_large_vocabulary_gets_four_bytes_a_token():
    make_tokenizer("large", [f"w{n}" for n in range(70_000)])
    convert(write_lines(Path("in.txt"), ["w69999"]), "out", *TRAIN_ONLY, "--tokenizer", "large")
    assert stored("out/train/512", "input_ids")[0].tolist() == [CLS, 70_004, SEP]


def test_the_fingerprint_follows_behaviour_and_never_changes(tokenizer_dir):
    tokenizer = Tokenizer(str(tokenizer_dir))
    assert Tokenizer.from_files("copy", tokenizer.to_files()).fingerprint == tokenizer.fingerprint
    cased, uncased = (make_tokenizer(f"t{lower}", ["the"], lower) for lower in (False, True))
    assert Tokenizer(cased).fingerprint != Tokenizer(uncased).fingerprint
    # Manifests store it.
    assert tokenizer.fingerprint == "5999ee0916ea3d55e26712457528605a95f02c4158392b545b6cec5239bf85f9"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max_seq_len 128", "no effect without --tokenizer"),
        ("--eos_text x", "no effect without --concat_tokens"),
        ("--tokenizer T --concat_tokens 8 --max_seq_len 8", "Keep one"),
        ("--tokenizer T --max_seq_len 2", "leaves no room"),
        ("--tokenizer ./missing", "cannot be loaded"),
        ("--val_fraction 5", "below 1"),
        ("--compression rar", "Use zstd"),
        ("--splits trian", "Did you mean 'train'"),
        ("--documents file", "single document"),
        ("--data_subset en", "Leave it out"),
        ("--tokeniser T", "Did you mean '--tokenizer'"),
        ("--encoding klingon", "unknown"),
        ("--text_column body", "for JSON and tables"),
        ("--pack", "no effect without --tokenizer"),
        ("--part 0", "no effect without --num_parts"),
        ("--part 2 --num_parts 2", "from 0 to 1"),
        ("--min_length 9999", "in.txt yields nothing"),
        ("--dataset *.jsonl", "nothing matches"),
        ("--dataset missing.txt", "does not exist"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_corpus(text, tokenizer_dir, capsys, flags, message):
    flags = [tokenizer_dir if flag == "T" else flag for flag in flags.split()]
    assert message in refusal(capsys, convert, text, "out", *flags)
    assert list(Path().glob("out/[!.]*")) == []


def test_an_existing_corpus_is_never_overwritten_or_mixed(text, tokenizer_dir, capsys):
    before = convert(text, "out", *TRAIN_ONLY)
    assert "already exists" in refusal(capsys, convert, text, "out")
    assert "without --tokenizer" in refusal(
        capsys, convert, text, "out", "--splits", "val", "--tokenizer", tokenizer_dir
    )
    assert "also be in training" in refusal(capsys, convert, text, "out", "--splits", "val")
    assert json.loads(Path("out/manifest.json").read_text()) == before
    shutil.rmtree("out/train")
    assert set(convert(text, "out")["splits"]) == {"train", "val"}


def test_what_is_skipped_is_counted_for_each_input(tokenizer_dir, capsys):
    write_lines(
        Path("in/train.jsonl"), [json.dumps({"text": t}) for t in ("w1 w2", "", "w3", "w1 w2", "w4 w5 w6", "\0" * 5)]
    )
    write_lines(Path("in/val.txt"), ["w4 w5 w6"])
    manifest = convert("in", "out", "--tokenizer", tokenizer_dir, "--min_length", 3, "--deduplicate")
    assert [(split["documents"], split["tokens"]) for split in manifest["splits"].values()] == [(1, 2), (1, 3)]
    assert (
        "in/train.jsonl (JSON Lines): 6 documents read (8 tokens), 1 written (2 tokens), 1 empty ones skipped, "
        "1 short ones skipped (1 tokens), 2 duplicates skipped (5 tokens), 1 tokenless ones skipped, "
        "0.00% unknown tokens"
    ) in capsys.readouterr().out


def test_the_wrong_tokenizer_stops_a_conversion_or_is_pointed_out(tokenizer_dir, capsys):
    text = write_lines(Path("in.txt"), ["w1 w2 w3 ภาษา", "w1 w2 w3 w4 ŵ5 ŵ6 ŵ7 ŵ8"])
    assert "8.3% of 12 tokens are unknown" in refusal(capsys, convert, text, "out", "--tokenizer", tokenizer_dir)
    convert(text, "out", "--tokenizer", tokenizer_dir, "--allow_unknown")
    assert "takes the accents off" in capsys.readouterr().err


@settings(max_examples=15)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=30), st.integers(3, 30), st.integers(0, 3))
def test_packing_keeps_every_sequence_whole(tokenizer_dir, sizes, length, open_packs):
    flags = [*TRAIN_ONLY, "--tokenizer", tokenizer_dir, "--max_seq_len", length]
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr("bert_recipes.corpus.writers._OPEN_PACKS", open_packs)
        source = write_lines(Path(folder, "in.txt"), [" ".join(WORDS[n : n + size]) for n, size in enumerate(sizes)])
        convert(source, f"{folder}/plain", *flags)
        convert(source, f"{folder}/packed", *flags, "--pack")
        ids, lengths = (stored(f"{folder}/packed/train/{length}", column) for column in ("input_ids", "lengths"))
        assert max(map(len, ids)) <= length
        pieces = [piece for row, own in zip(ids, lengths, strict=True) for piece in np.split(row, own.cumsum()[:-1])]
        assert sorted(map(list, pieces)) == sorted(map(list, stored(f"{folder}/plain/train/{length}", "input_ids")))


def test_one_long_line_becomes_documents_with_all_its_tokens(tokenizer_dir, monkeypatch, capsys):
    monkeypatch.setattr("bert_recipes.readers.plain.LONGEST_DOCUMENT", 1000)
    monkeypatch.setattr("bert_recipes.tokenization.tokenizer._CHARACTERS_AT_ONCE", 100)
    line = " ".join(DOCUMENTS)
    convert(write_lines(Path("in.txt"), [line]), "out", *TRAIN_ONLY, "--tokenizer", tokenizer_dir)
    assert [token for row in stored("out/train/128", "input_ids") for token in row[1:-1]] == ids_of(line)
    assert f"{len(line) // 1000} cut(s) divide it" in capsys.readouterr().err


def test_one_input_in_another_script_is_not_lost_among_the_rest(tokenizer_dir, capsys):
    inputs = [write_lines(Path("a.txt"), DOCUMENTS * 9), write_lines(Path("b.txt"), ["ภาษา"] * 200)]
    assert "100% of the tokens of b.txt" in refusal(capsys, convert, inputs, "out", "--tokenizer", tokenizer_dir)
