"""Each scorer against a plain loop over the `transformers` model, and what all of them promise to a training run."""

import copy
import math
import random

import numpy as np
import pytest
import torch
from helpers import CLS, MASK, PAD, SEP, WORDS, ids_of, make_documents, make_tokenizer

from bert_recipes.data.masking import Masker
from bert_recipes.errors import UserError
from bert_recipes.evaluation.linear_probe import Example, LinearProbe, ProbeData
from bert_recipes.evaluation.minimal_pairs import MinimalPairs, Pair, pseudo_log_likelihoods
from bert_recipes.evaluation.passages import Stream
from bert_recipes.evaluation.text_loss import TextLoss
from bert_recipes.evaluation.word_order import WordOrder
from bert_recipes.inference import running
from bert_recipes.tokenization.tokenizer import Tokenizer


@torch.no_grad()
def log_probabilities(encoder, ids):
    return encoder.model.eval()(input_ids=torch.tensor([ids])).logits[0, :, :100].log_softmax(1)


def plain_pll(encoder, text):
    ids = [CLS, *ids_of(text), SEP]
    masked = ((place, [*ids[:place], MASK, *ids[place + 1 :]]) for place in range(1, len(ids) - 1))
    return sum(float(log_probabilities(encoder, row)[place, ids[place]]) for place, row in masked)


def tagging(count=30):
    rng = random.Random(0)
    sentences = [rng.choices(range(4), k=rng.randint(1, 12)) for _ in range(count)]
    rows = [Example([WORDS[word] for word in words], [word % 2 for word in words]) for words in sentences]
    return ProbeData(rows[:-10], rows[-10:], ["O", "B-PER"], tagging=True)


def all_scorers(tokenizer):
    texts = make_documents(30, longest=20)
    streams = [Stream("text", texts)]
    pairs = [Pair(text, text + " w1") for text in texts[:5]]
    kinds = ((TextLoss, streams), (WordOrder, streams), (MinimalPairs, pairs), (LinearProbe, tagging()))
    return [kind(data, tokenizer, 32) for kind, data in kinds]


def test_pseudo_log_likelihood_is_that_of_a_plain_loop(encoder, tokenizer, monkeypatch):
    monkeypatch.setitem(running.TOKENS_A_BATCH, "cpu", 50)
    monkeypatch.setattr("bert_recipes.inference.batching.ROWS_SORTED_AT_ONCE", 7)
    texts = make_documents(8, longest=9)
    ours = pseudo_log_likelihoods(encoder, tokenizer, tokenizer.encode(texts))
    expected = [plain_pll(encoder, text) for text in texts]
    assert ours == pytest.approx(expected, abs=1e-3)

    ranked = [text for _, text in sorted(zip(expected, texts, strict=True), reverse=True)]
    pairs = [Pair(ranked[0], ranked[1], "a"), Pair(ranked[2], ranked[3], "a"), Pair(ranked[5], ranked[4], "b")]
    scorer = MinimalPairs([*pairs, Pair("w1 w2", "W1  w2", "b"), Pair("w1 " * 20, "w2", "b")], tokenizer, 16)
    assert {key: score.value for key, score in scorer.score(encoder).scores.items()} == {
        "pairs_accuracy": 0.5,
        "pairs_ties": 0.25,
        "pairs_accuracy/paradigm/a": 1,
        "pairs_accuracy/paradigm/b": 0,
    }
    assert scorer.counts == {"pairs": 4, "pairs_left_out": 1}


def test_loss_and_accuracy_are_those_of_a_plain_loop(encoder, tokenizer):
    texts = make_documents(25, longest=30)
    losses, hits = [], []
    for number, text in enumerate(texts):
        ids = np.array([CLS, *ids_of(text), SEP])
        batch = Masker(tokenizer, 0.15, 0)(ids, [len(ids)], [number], 0)
        scores = log_probabilities(encoder, batch.input_ids.tolist())[batch.positions]
        losses += (-scores[range(len(scores)), batch.targets]).tolist()
        hits += (scores.argmax(1).numpy() == batch.targets).tolist()
    alone = TextLoss([Stream("a", texts)], tokenizer, 32).score(encoder).scores
    assert (alone["loss"].value, alone["accuracy"].value) == pytest.approx((np.mean(losses), np.mean(hits)), abs=1e-4)
    assert [key for key in alone if key.startswith("loss/")] == ["loss/length/1-16", "loss/length/17-32"]

    beside = TextLoss([Stream("b", make_documents(9, seed=1)), Stream("a", texts)], tokenizer, 32).score(encoder).scores
    for name in ("loss", "bits_per_character"):
        assert beside[f"{name}/stream/a"].value == pytest.approx(alone[name].value, abs=1e-4)


def test_bits_per_character_count_the_same_words_for_any_tokenizer(encoder, tmp_path):
    """A model that gives all 7 tokens the same probability pays for one token a word, or for two."""
    encoder.model.get_output_embeddings().weight.data.zero_()
    streams = [Stream("text", ["ab " * 30] * 10)]
    bits = []
    for name, words in (("whole", ["ab", "c"]), ("split", ["a", "##b"])):
        scorer = TextLoss(streams, Tokenizer(str(make_tokenizer(tmp_path / name, words))), 64)
        bits.append(scorer.score(encoder).scores["bits_per_character"].value)
    assert bits == pytest.approx([math.log2(7) / 2, math.log2(7)])


def test_a_words_later_tokens_are_predicted_from_its_earlier_ones(encoder, tmp_path):
    tokenizer = Tokenizer(str(make_tokenizer(tmp_path / "split", ["a", "##b", *WORDS[:93]])))
    first = log_probabilities(encoder, [CLS, MASK, MASK, SEP])[1, 5]
    second = log_probabilities(encoder, [CLS, 5, MASK, SEP])[2, 6]
    scores = TextLoss([Stream("text", ["ab"] * 40)], tokenizer, 16).score(encoder).scores
    assert scores["bits_per_character"].value == pytest.approx(-float(first + second) / math.log(2) / 2, abs=1e-4)


def test_word_order_is_that_of_a_plain_loop_and_takes_stored_ids(encoder, tokenizer):
    texts = [" ".join(random.Random(seed).sample(WORDS[:92], 3)) for seed in range(40)]
    wins = []
    for first, second, third in map(ids_of, texts):
        scores = log_probabilities(encoder, [CLS, first, MASK, MASK, SEP])
        wins.append(bool(scores[2, second] + scores[3, third] > scores[2, third] + scores[3, second]))
    stored = [np.array([CLS, *ids_of(text), SEP, PAD], np.uint16) for text in texts]
    for passages in (texts, stored):
        assert WordOrder([Stream("val", passages)], tokenizer, 16).score(encoder).scores["word_order"].value == np.mean(
            wins
        )
    capped = WordOrder([Stream("val", stored)], tokenizer, 16, limit=7)
    assert (capped.counts, capped.tokens) == ({"word_order_sentences": 7}, 35)


def test_a_model_of_word_frequencies_wins_no_word_order(encoder, tokenizer):
    head = encoder.model.get_output_embeddings()
    head.weight.data.zero_()
    head.bias.data.normal_()
    scores = WordOrder([Stream("text", make_documents(30))], tokenizer, 64).score(encoder).scores
    assert (scores["word_order"].value, scores["word_order_ties"].value) == (0, 1)


def test_the_probe_reads_each_word_at_its_own_place_however_sentences_are_cut(encoder, tokenizer):
    data = tagging()
    _, dev = LinearProbe(data, tokenizer, 16).features(encoder)
    with torch.no_grad():
        rows = ([CLS, *ids_of(" ".join(row.texts)), SEP] for row in data.dev)
        expected = [encoder.model.eval().base_model(torch.tensor([ids]))[0][0, 1:-1] for ids in rows]
    torch.testing.assert_close(torch.from_numpy(dev), torch.cat(expected), atol=1e-4, rtol=0)
    assert LinearProbe(data, tokenizer, 6).features(encoder)[1].shape == dev.shape


def test_scoring_leaves_no_trace(encoder, tokenizer, capfd):
    encoder.model.get_input_embeddings().eval()
    modes = [module.training for module in encoder.modules()]
    weights = copy.deepcopy(encoder.state_dict())
    states = (torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate())
    for scorer in all_scorers(tokenizer):
        steps = []
        scores = scorer.score(encoder, lambda *step, steps=steps: steps.append(step)).scores
        with torch.autocast("cpu", torch.bfloat16):
            assert scorer.score(encoder).scores == scores
        assert steps[-1][0] == steps[-1][1]
        assert all(score.low <= score.value <= score.high for score in scores.values())
    assert [module.training for module in encoder.modules()] == modes
    torch.testing.assert_close(encoder.state_dict(), weights, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in encoder.parameters())
    assert torch.equal(torch.get_rng_state(), states[0])
    assert (np.random.get_state()[1] == states[1]).all()
    assert random.getstate() == states[2]
    assert capfd.readouterr() == ("", "")


def test_no_batch_exceeds_its_tokens(encoder, tokenizer, monkeypatch):
    monkeypatch.setitem(running.TOKENS_A_BATCH, "cpu", 100)
    sizes = []
    encoder.model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].numel()))
    for scorer in all_scorers(tokenizer):
        scorer.score(encoder)
    assert 50 < max(sizes) <= 100


def test_data_that_cannot_be_scored_is_refused(tokenizer):
    with pytest.raises(UserError, match="foreign has too little text"):
        TextLoss([Stream("known", make_documents(9)), Stream("foreign", ["xx yy"] * 50)], tokenizer, 16)
    with pytest.raises(UserError, match="no sentence with two words to swap"):
        WordOrder([Stream("text", ["w1 w2", "w1 w2 w2 w2"])], tokenizer, 16)
    with pytest.raises(UserError, match="fit in 4 tokens"):
        MinimalPairs([Pair("w1 w2 w3", "w1")], tokenizer, 4)


def test_a_diverged_model_wins_nothing_and_raises_nothing(encoder, tokenizer):
    encoder.model.get_input_embeddings().weight.data.fill_(math.nan)
    scores = {
        key: score.value for scorer in all_scorers(tokenizer) for key, score in scorer.score(encoder).scores.items()
    }
    assert math.isnan(scores["loss"] + scores["probe_accuracy"])
    assert scores["accuracy"] == scores["word_order"] == scores["pairs_accuracy"] == 0
