import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bert_recipes.tokenization.shingles import HashedWords, HashIndex


def words_of(text):
    words = HashedWords(text)
    return [text[start:end] for start, end in zip(words.starts, words.ends, strict=True)]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("«Hei», sa 2 barn.", ["Hei", "sa", "2", "barn"]),
        ("नमस्ते दुनिया।", ["नमस्ते", "दुनिया"]),
        ("我们喜欢Python语言。好", ["我们", "喜欢", "Python", "语言", "好"]),
        ("😀ฉันกินข้าว ok", ["ฉัน", "กิน", "ข้าว", "ok"]),
        ("", []),
    ],
)
def test_words_are_found_with_and_without_spaces(text, words):
    assert words_of(text) == words


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        ("Ọ̀rọ̀ ÀTÀ\u00adRÍ, ni.", "oro  atari\nni", True),
        ("ILIK su İÇ", "ılık su iç", True),
        ("ＡＢＣ d e", "abc d e", True),
        ("a b c", "b a c", False),
        ("का ग म", "कि ग म", False),
        ("가 나 다", "고 나 다", False),
    ],
)
def test_only_letters_and_their_order_count(one, other, is_same):
    assert (HashedWords(one).runs(3).tolist() == HashedWords(other).runs(3).tolist()) == is_same


@given(st.text(), st.text())
def test_a_run_has_one_hash_wherever_it_stands(before, after):
    (wanted,) = HashedWords("three whole words").runs(3)
    assert wanted in HashedWords(f"{before} three whole words {after}").runs(3)


def test_the_hashes_of_stored_corpora_stay():
    assert HashedWords("En gammel bok, 北京").shingles(5).tolist() == [7691880293282897049]


@given(st.sets(st.integers(0, 2**64 - 1)), st.lists(st.integers(0, 2**64 - 1)))
def test_an_index_finds_just_what_it_has(held, others):
    wanted = np.array([*others, *held], np.uint64)
    index = HashIndex(np.array(sorted(held), np.uint64))
    where, places = index.find(wanted)
    assert wanted[where].tolist() == index.hashes[places].tolist() == [n for n in wanted.tolist() if n in held]
