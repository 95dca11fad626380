import copy

import pytest
import torch
from optim.muon_rank import take_steps
from ranks import CONTEXT

from bert_recipes.model import MosaicBertConfig, MosaicBertForMaskedLM
from bert_recipes.optim.adamw import FusedDecoupledAdamW
from bert_recipes.optim.muon import Muon, orthogonalise


def by_svd(matrix):
    """The iteration applies one polynomial to each singular value, five times."""
    u, s, vt = torch.linalg.svd(matrix.double() / matrix.norm(), full_matrices=False)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return (u * s @ vt).float()


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_singular_values_end_near_one_and_zero_stays_zero(shape):
    torch.manual_seed(0)
    matrices = torch.stack([torch.randn(shape) * 1e-5, torch.zeros(shape)])
    result = orthogonalise(matrices)
    assert torch.linalg.svdvals(result[0]).tolist() == pytest.approx([1] * 8, abs=0.35)
    assert result[1].abs().max() == 0


def test_matrices_take_muons_step_and_the_rest_adamws():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model = MosaicBertForMaskedLM(MosaicBertConfig(vocab_size=64, **sizes))
    twin, name = copy.deepcopy(model), "bert.encoder.layer.0.mlp.gated_layers.weight"
    options = (0.01, (0.9, 0.98), 1e-6, 1e-3)
    optimizers = Muon(model, *options), FusedDecoupledAdamW(twin.parameters(), *options)
    expected, momentum = model.get_parameter(name).detach().clone(), 0
    for lr in (0.01, 0.004):
        for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            ours.grad = theirs.grad = torch.randn_like(ours)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
            optimizer.step()
        grad = model.get_parameter(name).grad
        momentum = 0.95 * momentum + grad
        update = torch.cat([by_svd(half) for half in (grad + 0.95 * momentum).chunk(2)])
        expected = expected * (1 - 1e-3 * lr / 0.01) - lr * 0.2 * 16**0.5 * update
    torch.testing.assert_close(model.get_parameter(name).detach(), expected)
    differing = [key for key, value in model.named_parameters() if not torch.equal(value, twin.get_parameter(key))]
    assert [key.split(".")[-2] for key in differing] == ["Wqkv", "dense", "gated_layers", "wo"]


@pytest.mark.parametrize("most", [1, 200, 1 << 20])
def test_how_many_matrices_share_a_call_does_not_change_the_step(monkeypatch, most):
    monkeypatch.setattr("bert_recipes.optim.muon._ELEMENTS_PER_STACK_ELSEWHERE", most)
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 16}
    model, expected = MosaicBertForMaskedLM(MosaicBertConfig(vocab_size=64, **sizes)), {}
    for name, weight in model.bert.encoder.named_parameters():
        weight.grad = torch.randn_like(weight)
        if weight.ndim == 2:
            parts = weight.grad.chunk({"Wqkv": 3, "gated_layers": 2}.get(name.split(".")[-2], 1))
            expected[name] = weight.detach() - 0.002 * max(parts[0].shape) ** 0.5 * torch.cat([*map(by_svd, parts)])
    Muon(model, 0.01, (0.9, 0.98), 1e-6, 0).step()
    torch.testing.assert_close({name: model.bert.encoder.get_parameter(name).detach() for name in expected}, expected)


def test_a_weight_alone_in_its_call_is_rounded_as_in_a_stack(monkeypatch):
    sizes = {"hidden_size": 64, "num_hidden_layers": 8, "num_attention_heads": 2, "intermediate_size": 96}

    def after_a_step(most):
        monkeypatch.setattr("bert_recipes.optim.muon._ELEMENTS_PER_STACK_ELSEWHERE", most)
        torch.manual_seed(0)
        model = MosaicBertForMaskedLM(MosaicBertConfig(vocab_size=64, **sizes))
        for weight in model.parameters():
            weight.grad = torch.randn_like(weight)
        Muon(model, 0.01, (0.9, 0.98), 1e-6, 0).step()
        return model.state_dict()

    torch.testing.assert_close(after_a_step(1), after_a_step(1 << 20), rtol=0, atol=0)


def test_bf16_gives_nearly_the_same_update():
    matrix = torch.randn(16, 48, generator=torch.Generator().manual_seed(0))
    (rounded,) = orthogonalise(matrix[None], in_bf16=True)
    assert 1e-4 < (rounded - by_svd(matrix)).norm() / rounded.norm() < 0.08


@pytest.mark.parametrize(("ranks", "machines", "in_bf16"), [(2, 1, False), (5, 1, True), (4, 2, False)])
def test_the_ranks_of_a_machine_share_the_matrices_and_end_with_one_ranks_weights(tmp_path, ranks, machines, in_bf16):
    jobs = [(0, 1, 1), *((rank, ranks, machines) for rank in range(ranks))]
    processes = [CONTEXT.Process(target=take_steps, args=(*job, tmp_path, in_bf16), daemon=True) for job in jobs]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
    (expected, whole), *shared = (torch.load(f"{rank}-of-{count}.pt") for rank, count, _ in jobs)
    for weights, _ in shared:
        torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    counts = [matrices for _, matrices in shared]
    assert (whole, sum(counts)) == (14, 14 * machines)
    assert max(counts) <= 7
