"""`bert-recipes evaluate`, on model folders with random weights."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from helpers import (
    WORDS,
    command,
    convert,
    labelled_rows,
    make_documents,
    make_tokenizer,
    refusal,
    tagged_sentences,
    write_conll,
    write_csv,
    write_lines,
)
from streaming import MDSWriter
from transformers import BertConfig, BertForMaskedLM, BertForSequenceClassification

from bert_recipes.evaluation.evaluate import load_for_scoring
from bert_recipes.evaluation.linear_probe import read_probe_data
from bert_recipes.evaluation.minimal_pairs import Pair, read_pairs
from bert_recipes.evaluation.text_files import read_corpus
from bert_recipes.model import MosaicBertConfig, MosaicBertForMaskedLM

SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
PAIRS = [Pair("w1 w2", "w2 w1", "order"), Pair('w3, "w4"', "w3 w5", "choice"), Pair("w6", "w6", "same")]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """`bert` numbers its tokens in another order than `mosaic` and the corpus do."""
    folder = tmp_path_factory.mktemp("models")
    torch.manual_seed(1)
    config = BertConfig(vocab_size=100, max_position_embeddings=64, **SIZES)
    for name, model, words in (
        ("mosaic", MosaicBertForMaskedLM(MosaicBertConfig(vocab_size=104, **SIZES)), WORDS),
        ("bert", BertForMaskedLM(config), WORDS[::-1]),
        ("classifier", BertForSequenceClassification(config), WORDS),
    ):
        model.save_pretrained(make_tokenizer(folder / name, words))
    return folder


@pytest.fixture(autouse=True)
def files(models, in_empty_folder):
    for model in models.iterdir():
        Path(model.name).symlink_to(model)
    write_lines(Path("a.txt"), make_documents(13, seed=1))
    write_lines(Path("b.jsonl"), [json.dumps({"text": text}) for text in make_documents(30, seed=2)])
    keys = ("sentence_good", "sentence_bad", "UID")
    write_lines(Path("pairs.jsonl"), [json.dumps(dict(zip(keys, pair, strict=True))) for pair in PAIRS])
    for split, seed in (("train", 0), ("dev", 1)):
        write_conll(f"{split}.conll", tagged_sentences(40, seed))
        write_csv(f"{split}.csv", labelled_rows(60, seed))


def evaluate(capsys, *arguments):
    capsys.readouterr()
    command("evaluate", *arguments, "--json", "--device", "cpu")
    out, err = capsys.readouterr()
    return [json.loads(line) for line in out.splitlines()], err


EVERYTHING = ["--text", "a.txt", "b.jsonl", "--pairs", "pairs.jsonl", "--probe", "train.conll", "dev.conll"]


def test_json_has_a_line_for_each_model_with_plain_numbers_and_intervals(capsys):
    lines, err = evaluate(capsys, "mosaic", "bert", "random:mosaic", *EVERYTHING)
    assert [(line["model"], line["format_version"]) for line in lines] == [
        (name, 1) for name in ("mosaic", "bert", "random:mosaic")
    ]
    for line in lines:
        for key in ("loss", "accuracy", "bits_per_character", "word_order", "pairs_accuracy", "probe_accuracy"):
            low, high = line[f"{key}_interval"]
            assert 0 <= low <= line[key] <= high <= (1 if "loss" not in key and "bits" not in key else 9)
        assert line["loss"] == pytest.approx(4.6, abs=0.1)
        assert line["probe_accuracy"] == line["probe_f1"] == 1 > line["probe_majority"]
        assert [*line["by_stream"]] == ["a.txt", "b.jsonl"]
        assert "33-64" in line["by_length"]
        assert line["by_paradigm"]["same"] == {"pairs_accuracy": 0, "pairs_accuracy_interval": [0, 1]}
    assert lines[0]["loss"] != lines[2]["loss"]
    assert "100% bert: pairs" in err


def test_the_table_has_a_column_for_each_model(capsys):
    command("evaluate", "mosaic", "bert", *EVERYTHING, "--limit", 20, "--device", "cpu", "--details")
    header, _, *rows = capsys.readouterr().out.splitlines()
    assert header.split()[-2:] == ["mosaic", "bert"]
    for title in ("Masked-LM loss", "  b.jsonl", "  33-64 tokens", "Word order", "  choice", "  on random weights"):
        row = next(row for row in rows if row.startswith(title))
        assert len(re.findall(r"[\d.]+%? \([\d.]+-[\d.]+\)", row)) == 2
    assert re.search(r"\(probe train rows\) +20 +20", "\n".join(rows))


def test_a_classifier_can_be_probed_beside_its_random_twin(capsys):
    (own, twin), _ = evaluate(capsys, "classifier", "random:classifier", "--probe", "train.csv", "dev.csv")
    assert own["probe_accuracy"] > 0.8
    assert own["probe_majority"] == 30 / 59  # One row is in both files.
    assert own["probe_accuracy_random"] == twin["probe_accuracy"]
    assert "loss" not in own


def test_the_readers_advice_works_as_it_is_written(capsys):
    write_csv("odd.csv", labelled_rows(60, 0), ("body", "kind"))
    Path("odd.csv").write_bytes(Path("odd.csv").read_text().encode("utf-16-le"))
    keys = ["text_column=body", "label_column=kind", "labels=[high,low,unseen]", "encoding=utf-16-le"]
    found, _ = evaluate(capsys, "--probe", "odd.csv", "odd.csv", *keys, "problem_type=single_label", "mosaic")
    assert found == evaluate(capsys, "mosaic", "--probe", "train.csv", "train.csv")[0]


def test_random_weights_are_new_and_the_same_each_time():
    for name in ("mosaic", "bert"):
        own, one, other = (load_for_scoring(prefix + name, None).trained.model for prefix in ("", "random:", "random:"))
        torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)
        assert not torch.equal(own.get_input_embeddings().weight, one.get_input_embeddings().weight)
        assert one.get_output_embeddings().weight is one.get_input_embeddings().weight


def test_a_corpus_scores_as_its_text_does_with_any_tokenizer(capsys, corpus):
    from_corpus, err = evaluate(capsys, "mosaic", "bert", "--text", corpus)
    from_file, _ = evaluate(capsys, "mosaic", "bert", "--text", "a.txt")
    assert from_corpus == from_file
    assert err.count("made with another tokenizer than that of bert") == err.count("another tokenizer") == 1
    assert evaluate(capsys, "mosaic", "--text", corpus, "--split", "train")[0][0]["counts"]["sequences"] == 50


def test_shards_of_text_need_no_manifest(capsys):
    with MDSWriter(out="old/val", columns={"text": "str"}, compression="zstd") as writer:
        for text in make_documents(13, seed=1):
            writer.write({"text": text})
    assert evaluate(capsys, "mosaic", "--text", "old")[0] == evaluate(capsys, "mosaic", "--text", "a.txt")[0]


@pytest.mark.parametrize("flags", [[], ["--pack"]])
def test_a_corpus_tells_which_sequences_share_a_document(flags, tokenizer_dir, tokenizer):
    write_lines(Path("text/train.txt"), [f"{word} " * (3 + number * 7 % 40) for number, word in enumerate(WORDS[:30])])
    convert("text", "shards", "--tokenizer", tokenizer_dir, "--max_seq_len", 16, *flags)
    stream = read_corpus("shards", "train", None, 25, tokenizer)
    owners = {(int(ids[1]), document) for ids, document in zip(stream.passages, stream.documents, strict=True)}
    assert len(owners) == len({*stream.documents}) == len({word for word, _ in owners}) > 10
    shutil.rmtree("shards/train/documents")
    assert len({*read_corpus("shards", "train", None, 25, tokenizer).documents}) == 25


def test_pairs_are_read_in_both_layouts():
    assert read_pairs("pairs.jsonl") == PAIRS
    write_csv(
        "data.tsv", [("deu", *pair) for pair in PAIRS], ("lang", "sen", "wrong_sen", "phenomenon"), delimiter="\t"
    )
    assert read_pairs("data.tsv") == PAIRS
    write_csv("bare.csv", [pair[1::-1] for pair in PAIRS], ("sentence_bad", "sentence_good"))
    assert read_pairs("bare.csv") == [pair._replace(paradigm="bare.csv") for pair in PAIRS]


def test_tagging_files_are_told_from_classification_files():
    expected = read_probe_data("train.conll", "dev.conll")
    for split, seed in (("train", 0), ("dev", 1)):
        shutil.copy(f"{split}.conll", f"{split}.txt")
        rows = [
            dict(zip(("tokens", "ner_tags"), zip(*s, strict=True), strict=True)) for s in tagged_sentences(40, seed)
        ]
        write_lines(Path(f"{split}.jsonl"), map(json.dumps, rows))
    assert expected.tagging
    assert read_probe_data("train.txt", "dev.txt") == read_probe_data("train.jsonl", "dev.jsonl") == expected
    write_csv("chinese.csv", [*[("很好", "好")] * 120, (), *[("很差", "坏")] * 20])
    assert not read_probe_data("chinese.csv", "chinese.csv").tagging
    assert not read_probe_data("train.csv", "dev.csv").tagging


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("mosaic", "nothing to score"),
        ("mosaic --text gone.txt", "gone.txt does not exist"),
        ("mosaic --text empty.txt", "empty.txt has no text"),
        ("mosaic --text a.txt a.txt", "named twice"),
        ("mosaic --text a.txt --split test", "--split is for a corpus"),
        ("mosaic --text a.txt --text_column body", "--text_column is for JSON"),
        ("mosaic --text b.jsonl --documents line", "--documents is for plain text"),
        ("mosaic --text a.txt --probe train.csv dev.csv --sheet one", "--sheet one has no effect"),
        ("mosaic --text CORPUS --split test", "has no split 'test'"),
        ("mosaic --text CORPUS/val", "is a part of a corpus"),
        ("mosaic --text CORPUS --encoding cp1252", "--encoding has no effect"),
        ("mosaic --pairs pairs.jsonl --label_column x", "--label_column is for --probe"),
        ("mosaic --pairs train.csv", "has the columns 'text', 'label'. Minimal pairs need 'sentence_good'"),
        ("mosaic --pairs empty.txt", "empty.txt has no pairs"),
        ("mosaic --pairs half.csv", "half.csv, line 2, has an empty sentence"),
        ("mosaic classifier --pairs pairs.jsonl --json", "classifier has no masked-LM head"),
        ("mosaic bert --text a.txt --max_seq_len 100", "table of bert ends at 64"),
        ("random: --text a.txt", "names no architecture"),
        ("mosaic --probe scores.csv scores.csv", "numbers on a scale"),
        ("mosaic --probe half.csv half.csv", "text_column=NAME and label_column=NAME"),
        ("mosaic --probe half.csv half.csv", "For a tag on each word, set --probe_task tag"),
        ("mosaic --probe words.txt words.txt", "--probe_task tag or classify"),
        ("mosaic --probe train.conll dev.conll --probe_task classify", "has a tag for each word"),
        ("mosaic --probe train.csv dev.csv --limit 1", "one class only"),
    ],
)
def test_mistakes_are_named(capsys, corpus, arguments, message):
    Path("empty.txt").touch()
    write_csv("half.csv", [("w1", ""), ("w2", "w3")], ("sen", "wrong_sen"))
    write_csv("scores.csv", [(f"w1 w{number}", number / 7) for number in range(9)])
    write_lines(Path("words.txt"), ["w1\tO", "w2\tB-PER", "w3\tO", "w4\tO"])
    assert message in refusal(capsys, command, "evaluate", *arguments.replace("CORPUS", str(corpus)).split())
