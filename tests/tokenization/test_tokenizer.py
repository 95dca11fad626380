import json
import random
import re
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
from helpers import command, refusal, tree, write_lines
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer, BertTokenizerFast

from bert_recipes.corpus.tokenizer_sample import draw
from bert_recipes.data.masking import Masker, Words
from bert_recipes.readers.options import ReadOptions
from bert_recipes.readers.sources import open_source
from bert_recipes.tokenization import tokenizer as tokenizer_module
from bert_recipes.tokenization.files import save_tokenizer
from bert_recipes.tokenization.tokenizer import Tokenizer

KINDS = ["wordpiece", "bpe", "unigram"]
SENTENCES = [
    "İstanbul ışıkları IRMAK üzerinde çoğalıyor",
    "Blåbærsyltetøy fra Ålesund er godt",
    "हिन्दी भाषा में किताबें लिखी जाती हैं",
    "ภาษาไทยเขียนติดกันโดยไม่เว้นวรรค" * 5,
    "中文没有空格",
    "A literal [MASK] , <mask> , <s> or [SEP] ( “ quoted ” ) .",
]
WORDS = " ".join(SENTENCES).split()


def make(out, *flags):
    command("tokenizer", "--out", out, *flags)
    return AutoTokenizer.from_pretrained(out)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    rng = random.Random(0)
    return write_lines(tmp_path_factory.mktemp("text") / "a.txt", [" ".join(rng.sample(WORDS, 9)) for _ in range(200)])


@pytest.fixture(scope="module", params=KINDS)
def trained(request, text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained") / request.param  # A worker may come back to a kind.
    make(folder, "--dataset", text, "--type", request.param, "--vocab_size", 300)
    return Tokenizer(str(folder))


def test_every_script_survives_with_its_case_and_accents(trained):
    assert trained.size <= 300
    for sentence, ids in zip(SENTENCES, trained.encode(SENTENCES), strict=True):
        assert not {*ids} & {*trained.special_ids}
        assert trained.pretrained.decode(ids).replace(" ", "") == sentence.replace(" ", "")


def test_special_tokens_and_the_pair_template(trained):
    tokenizer, is_bpe = trained.pretrained, trained.name.endswith("bpe")
    (a,), (b,) = (tokenizer.encode(text, add_special_tokens=False)[-1:] for text in "AB")
    pair, first, last = tokenizer("A", "B"), tokenizer.cls_token_id, tokenizer.sep_token_id
    ids = [n for n in pair["input_ids"] if n in (a, b, first, last)]
    assert ids == [first, a, last, *[last] * is_bpe, b, last]
    assert ("token_type_ids" not in pair) if is_bpe else pair["token_type_ids"][-2:] == [1, 1]
    assert tokenizer.encode(f"er {tokenizer.mask_token}")[-3:-1] == [tokenizer.encode("er")[-2], trained.mask_id]
    assert Tokenizer.from_files("copy", trained.to_files()).fingerprint == trained.fingerprint


@given(st.lists(st.sampled_from([word for word in WORDS if len(word) < 20]), min_size=1, max_size=60))
def test_cutting_a_long_text_changes_no_token(trained, words):
    (whole,) = trained.encode([" ".join(words)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokenizer_module, "_CHARACTERS_AT_ONCE", 45)
        assert trained.encode([" ".join(words)])[0].tolist() == whole.tolist()


def check_whole_words(tokenizer):
    words = ["Blåbærsyltetøy", ",", "ışıkları", "(", "किताबें", ")", "üzerinde", ".", "Ålesund"]
    (ids,) = tokenizer.encode(["Blåbærsyltetøy, ışıkları(किताबें) üzerinde. Ålesund"])
    ids = tokenizer.frame(ids).astype(np.int64)
    starts = Words(tokenizer).starts(ids, np.arange(len(ids)))
    found = [tokenizer.pretrained.decode(ids[starts == start]).strip() for start in np.unique(starts)[1:-1]]
    assert found == words
    assert len(ids) > len(words) + 2
    batch = Masker(tokenizer, 0.3, 0, whole_words=True)(np.tile(ids, 900), [len(ids)] * 900, np.arange(900), 1)
    picked = (batch.labels != -100).reshape(900, -1)
    assert (picked == picked[:, starts]).all()
    assert picked[:, 1:-1].mean() == pytest.approx(0.3, abs=0.03)


def test_whole_words_are_masked_together(trained):
    check_whole_words(trained)


def test_whole_words_and_literal_names_with_robertas_tokenizer():
    tokenizer = Tokenizer("roberta-base")
    check_whole_words(tokenizer)
    assert not {*tokenizer.encode(["<s> </s> <pad> <unk> [MASK] [SEP]"])[0]} & {*tokenizer.special_ids}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--lowercase"], "istanbul irmak çoğalıyor हिन्दी"),
        (["--lowercase", "turkish"], "istanbul ırmak çoğalıyor हिन्दी"),
        (["--strip_accents"], "Istanbul IRMAK cogalıyor हिन्दी"),
    ],
)
def test_case_and_accents_are_separate_options(text, flags, expected):
    tokenizer = make("out", "--dataset", text, "--vocab_size", 300, *flags)
    assert tokenizer.decode(tokenizer.encode("İstanbul IRMAK çoğalıyor हिन्दी")[1:-1]) == expected


@pytest.mark.parametrize("kind", ["wordpiece", "bpe"])
def test_the_same_command_gives_the_same_tokenizer_and_a_report(text, kind, capsys):
    for out in ("one", "two"):
        make(out, "--dataset", text, "--type", kind, "--vocab_size", 330, "--sample_mb", 0.02)
    assert tree("one") == tree("two")
    assert re.search(r"held-out words: \d\.\d\d tokens per word, .* 0\.00% unknown", capsys.readouterr().out)


def test_the_sample_is_capped_seeded_and_from_all_inputs():
    for name in "ab":
        write_lines(Path(f"in/{name}.txt"), [" ".join(f"{name}{n:05}" for n in range(30_000))])
    source = open_source(["in"], None, ReadOptions(), Path("out"))
    texts, held_out = draw(source, 80_000, 0)
    assert 77_000 < len("".join([*texts, *held_out])) <= 80_000
    assert 0.3 < np.mean([passage[0] == "a" for passage in texts]) < 0.7
    assert held_out and not {*held_out} & {*texts}
    assert draw(source, 80_000, 0)[0] == texts != draw(source, 80_000, 1)[0]


def test_an_imported_vocabulary_gives_berts_ids(capsys):
    tokens = ["[PAD]", "[unused0]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "bla", "##bær", ",", "中", "er", "ℝ"]
    tokens += [f"w{number}" for number in range(2000)]
    bert = BertTokenizerFast(str(write_lines(Path("clean.txt"), tokens)))
    Path("vocab.txt").write_bytes("\r\n".join([*tokens, "", ""]).encode("utf-8-sig"))
    assert "Pass --lowercase" in refusal(capsys, make, "out", "--import_file", "vocab.txt")
    ours = make("out", "--import_file", "vocab.txt", "--lowercase", "--strip_accents")
    assert ours("Blåbær, 中x", "ER [MASK]") == bert("Blåbær, 中x", "ER [MASK]")
    assert len(ours) == len(tokens)


@pytest.mark.parametrize(
    "options",
    [{"model_type": "unigram"}, {"model_type": "bpe", "byte_fallback": True, "control_symbols": ["[CLS]", "[MASK]"]}],
)
def test_an_imported_sentencepiece_model_keeps_its_ids(text, options, capsys):
    size = 400 if options.get("byte_fallback") else 130
    sentencepiece.SentencePieceTrainer.train(
        input=text, model_prefix="sp", vocab_size=size, hard_vocab_limit=False, num_threads=1, minloglevel=2, **options
    )
    make("out", "--import_file", "sp.model", "--dataset", text)
    assert "not cut exactly" not in capsys.readouterr().err
    texts, ours = [*SENTENCES, " ﬁn  er\ngodt "], Tokenizer("out")
    assert [ids.tolist() for ids in ours.encode(texts)] == sentencepiece.SentencePieceProcessor("sp.model").encode(
        texts
    )
    check_whole_words(ours)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "Pass --dataset"),
        ("--dataset T --vocab_size 50", "characters alone need"),
        ("--dataset T --vocab_size 50 --type bpe", "need 261"),
        ("--dataset T --vocab_size 50 --type unigram", "characters alone need"),
        ("--dataset one.txt", "too little text"),
        ("--import_file one.txt", "no line [UNK]"),
        ("--import_file one.model", "no SentencePiece model"),
        ("--import_file one.txt --vocab_size 9", "no effect on an import"),
        ("--dataset T --out .", "already exists"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(text, capsys, flags, message):
    for name in ("one.txt", "one.model"):
        write_lines(Path(name), ["a"])
    assert message in refusal(capsys, make, "out", *(text if flag == "T" else flag for flag in flags.split()))
    assert not Path("out").exists()


def test_further_special_tokens_are_saved_as_both_releases_of_transformers_read_them(tokenizer_dir):
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_dir, additional_special_tokens=["<extra_id_0>"])
    save_tokenizer(tokenizer, Path("saved"))
    assert not json.loads(Path("saved/tokenizer_config.json").read_text()).get("extra_special_tokens")
    assert "<extra_id_0>" in AutoTokenizer.from_pretrained("saved").all_special_tokens
