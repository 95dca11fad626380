"""Words and swaps for each kind of tokenizer, in scripts with spaces and without."""

import numpy as np
import pytest
from helpers import command, write_lines

from bert_recipes.evaluation.passages import Segmenter, Stream, chunks_of
from bert_recipes.evaluation.word_order import WordOrder
from bert_recipes.tokenization.tokenizer import Tokenizer

TEXTS = {
    "english": "The quick brown foxes jumped over it. Then they slept well.",
    "hindi": "मैं आज बाज़ार जा रहा हूँ। वह घर पर है।",
    "chinese": "我今天去市场买东西。他在家里看书。",
    "japanese": "わたしはきょうがっこうへいきます。かれはほんをよみます。",
    "thai": "ฉันจะไปตลาดวันนี้เพื่อซื้อผลไม้",
}


@pytest.fixture(scope="module", params=["wordpiece", "bpe", "unigram"])
def own(request, tmp_path_factory):
    """Its training text has the letters in many orders, so that no whole sentence becomes a token."""
    folder = tmp_path_factory.mktemp(request.param)
    rng = np.random.default_rng(0)
    lines = ["".join(rng.permutation([*text])) for text in TEXTS.values() for _ in range(20)]
    flags = ["--type", request.param, "--vocab_size", 400 if request.param == "bpe" else 280]
    command("tokenizer", "--dataset", write_lines(folder / "text.txt", lines), "--out", folder / "out", *flags)
    return Tokenizer(str(folder / "out"))


def test_words_are_found_in_every_script(own):
    found = {}
    for language, text in TEXTS.items():
        found[language] = [word.text for word in Segmenter(own).words(own.encode([text])[0]) if word.text]
        assert "".join(found[language]) == text.replace(" ", "")
    assert found["english"][:4] == ["The", "quick", "brown", "foxes"]
    assert found["hindi"][:2] == ["मैं", "आज"]
    assert min(len(found[language]) for language in ("chinese", "japanese", "thai")) > 6


def test_every_script_has_swaps_that_keep_the_spaces_in_place(own):
    for language, text in TEXTS.items():
        scorer = WordOrder([Stream(language, [text])], own, 256)
        assert scorer.counts["word_order_sentences"] == (1 if language == "thai" else 2)
        for query in scorer._inputs:
            orders = [query.ids.copy(), query.ids.copy()]
            orders[0][query.places], orders[1][query.places] = query.tokens.T
            true, swapped = (own.pretrained.decode(ids, skip_special_tokens=True) for ids in orders)
            assert true != swapped
            assert sorted(true) == sorted(swapped)


def test_long_passages_are_cut_between_words_and_lose_nothing(own):
    text = TEXTS["english"]
    windows = chunks_of([Stream("text", [text])], own, 14, None)
    assert max(len(window.ids) for window in windows) <= 14 < len(own.encode([text])[0])
    words = [word.text for window in windows for word in window.words if word.text]
    assert words == text.replace(".", " .").split()
