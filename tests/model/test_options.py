"""The options beyond the published MosaicBERT: no leaks, and the same results on every path."""

import pytest
import torch

from bert_recipes.model import (
    MosaicBertConfig,
    MosaicBertForMaskedLM,
    MosaicBertForSequenceClassification,
    attention,
    backends,
    cpu,
    positions,
)

SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 48}
OPTIONS = {
    "pre_norm": True,
    "use_bias": False,
    "rope_theta": 1000.0,
    "local_rope_theta": 100.0,
    "alibi_slopes": [0.5, 0.02],
    "layer_windows": [0, 4],
    "input_mixing": True,
    "neighbour_mixing": True,
    "classifier_pooling": "mean",
    "classifier_transform": True,
}
MODERNBERT = {"alibi_slopes": [], "input_mixing": False, "neighbour_mixing": False, "type_vocab_size": 0}
LENGTHS = [20, 20, 7, 1]
BACKENDS = [cpu.sdpa_by_length, attention.sdpa_padded, attention.flex]


def model_with(kind=MosaicBertForMaskedLM, **changes):
    """All weights are random, also those that start at zero."""
    torch.manual_seed(0)
    model = kind(MosaicBertConfig(**{**SIZES, **OPTIONS, "hidden_dropout_prob": 0.0, **changes}))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return model.eval()


def flat_states(model, ids, lengths=LENGTHS, is_causal=False):
    return model._states_at(ids, lengths, torch.arange(len(ids)), is_causal=is_causal)


def random_ids():
    return torch.randint(1, 64, (sum(LENGTHS),), generator=torch.Generator().manual_seed(1))


def changed_by(model, place, is_causal):
    """Returns the tokens whose states move at all when the token at `place` is another."""
    ids = random_ids()
    other = ids.clone()
    other[place] = ids[place] % 63 + 1
    with torch.no_grad():
        moved = flat_states(model, ids, is_causal=is_causal) != flat_states(model, other, is_causal=is_causal)
    return moved.any(1).nonzero().flatten().tolist()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.usefixtures("flex_on_cpu")
def test_nothing_leaks_across_sequences_or_from_the_future(monkeypatch, backend):
    monkeypatch.setitem(backends.BACKENDS, "sdpa", backend)
    model = model_with()
    for place in (20, 39):
        assert changed_by(model, place, is_causal=False) == [*range(20, 40)]
    for place in (20, 30, 39):
        assert changed_by(model, place, is_causal=True) == [*range(place, 40)]


def test_a_window_reaches_as_far_as_it_says():
    model = model_with(num_hidden_layers=2, layer_windows=[3, 1], input_mixing=False, neighbour_mixing=False)
    assert changed_by(model, 10, is_causal=False) == [*range(6, 15)]


@pytest.mark.parametrize("is_causal", [False, True])
def test_the_grid_gives_the_flat_states_and_gradients_wherever_the_padding_is(is_causal):
    model, ids = model_with(), random_ids()
    real = torch.zeros(4, 25, dtype=torch.bool)
    real[0, :20] = real[1, 5:] = real[2, 2:16:2] = real[3, 9] = True
    grid = torch.zeros(4, 25, dtype=torch.long).masked_scatter(real, ids)
    on_grid = model._states_at(grid.flatten(), real, real.flatten().nonzero().flatten(), is_causal=is_causal)
    upstream = torch.randn_like(on_grid)
    parameters = [*model.bert.parameters()]
    results = [
        (states, *torch.autograd.grad(states, parameters, upstream))
        for states in (on_grid, flat_states(model, ids, is_causal=is_causal))
    ]
    torch.testing.assert_close(*results, atol=2e-3, rtol=1e-3)


def test_the_fast_rotation_has_the_gradient_of_the_plain_one(monkeypatch):
    qkv = torch.randn(sum(LENGTHS), 3, 2, 16, requires_grad=True)
    rotation = positions.rotation_of(LENGTHS, 100.0, 16, torch.float32, qkv.device)
    fast = torch.stack(positions.rotate(qkv, rotation))
    monkeypatch.setattr(positions, "has_cpu_form", lambda _: False)
    upstream = torch.randn_like(fast)
    plain = torch.stack(positions.rotate(qkv, rotation))
    results = [(own, *torch.autograd.grad(own, qkv, upstream)) for own in (fast, plain)]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("use_bias", [False, True])
@pytest.mark.parametrize("use_onednn", [False, True])
def test_turning_pairs_as_complex_numbers_gives_the_same_states_and_gradients(monkeypatch, use_bias, use_onednn):
    monkeypatch.setattr(cpu, "USE_ONEDNN", use_onednn and cpu.HAS_ONEDNN)
    model = model_with(use_bias=use_bias).train()
    upstream = torch.randn(sum(LENGTHS), SIZES["hidden_size"])
    with monkeypatch.context() as patch:
        patch.setattr(positions, "rotate", None)  # The fast form must not fall back on it.
        fast = flat_states(model, random_ids())
    monkeypatch.setattr(positions, "may_reorder_in_fp32", lambda *_: False)
    plain = flat_states(model, random_ids())
    results = [(own, *torch.autograd.grad(own, [*model.bert.parameters()], upstream)) for own in (fast, plain)]
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("option", ["rope_theta", "input_mixing", "neighbour_mixing", None])
def test_each_new_position_signal_tells_left_from_right_and_alibi_does_not(option):
    off = {"rope_theta": None, "local_rope_theta": None, "input_mixing": False, "neighbour_mixing": False}
    model, ids = model_with(**{**off, **({option: OPTIONS[option]} if option else {})}), random_ids()[:9]
    forwards, backwards = flat_states(model, ids, [9]), flat_states(model, ids.flip(0), [9]).flip(0)
    assert torch.allclose(forwards, backwards, atol=1e-4) == (option is None)


def test_a_rows_mean_leaves_out_its_padding():
    model, ids = model_with(MosaicBertForSequenceClassification), random_ids()[:18].view(2, 9)
    mask = torch.arange(9) < torch.tensor([[4], [9]])
    torch.testing.assert_close(model(ids, mask).logits[:1], model(ids[:1, :4]).logits)


@pytest.mark.usefixtures("either_bf16")
def test_bf16_and_gradient_checkpointing_follow_fp32():
    model, ids = model_with().train(), random_ids()[:40].view(2, 20)
    expected = torch.autograd.grad(model(ids, labels=ids).loss, [*model.parameters()])
    model.gradient_checkpointing_enable({"use_reentrant": False})
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(ids, labels=ids).loss
    for ours, plain in zip(torch.autograd.grad(loss, [*model.parameters()]), expected, strict=True):
        assert (ours - plain).norm() < 0.15 * plain.norm()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 30}, "in pairs"),
        ({"layer_windows": [0]}, "local_rope_theta has no effect"),
        ({"alibi_slopes": [1, 2, 3]}, "needs 2 slopes"),
        ({"alibi_slopes": [], "rope_theta": None, "local_rope_theta": None}, "knows no positions"),
        ({"classifier_pooling": "max"}, "cls or mean"),
    ],
)
def test_options_that_contradict_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        model_with(**changes)
