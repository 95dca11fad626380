import re

import numpy as np
import pytest
import torch
from helpers import assert_same_run, metrics, state, train

from bert_recipes.config.load import load_recipe
from bert_recipes.data.order import Batching
from bert_recipes.training.optimizer import build_optimizer
from bert_recipes.training.schedule import Schedule
from bert_recipes.training.timeline import Progress, Timeline


def test_the_update_is_nvidias():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(5, 4), torch.nn.LayerNorm(4)).double()
    optimizer = build_optimizer(load_recipe("bert-large-lamb"), model, width=1024)
    weights = [parameter.detach().numpy().copy() for parameter in model.parameters()]
    first, second = ([np.zeros_like(w) for w in weights] for _ in range(2))
    for step, scale in enumerate((5, 0.01, 1), 1):
        optimizer.zero_grad()
        optimizer.step()  # A skipped step must not count.
        for parameter in model.parameters():
            parameter.grad = scale * torch.randn_like(parameter)
        gradients = [parameter.grad.numpy().copy() for parameter in model.parameters()]
        norm = max(np.sqrt(sum((g**2).sum() for g in gradients)), 1)
        optimizer.step()
        for w, m, v, g, parameter in zip(weights, first, second, gradients, model.parameters(), strict=True):
            m[:], v[:] = 0.9 * m + 0.1 * g / norm, 0.999 * v + 0.001 * (g / norm) ** 2
            update = m / (1 - 0.9**step) / (np.sqrt(v / (1 - 0.999**step)) + 1e-6)
            if w.ndim > 1:
                update += 0.01 * w
                update *= np.linalg.norm(w) / np.linalg.norm(update)
            w -= 6e-3 * update
            np.testing.assert_allclose(parameter.detach(), w, rtol=1e-9)


def test_the_two_lamb_recipes_follow_each_other_and_resume_exactly(data):
    sizes = {"num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    run = [*data, *(f"model.model_config.{k}={v}" for k, v in sizes.items()), "global_train_batch_size=8"]
    run += ["max_duration=4ba", "eval_loader=null", "callbacks.optimizer_monitor=true"]
    train(*run, recipe="bert-large-lamb")
    run.append("load_path=runs/bert-large-lamb")
    for more in (["save_folder=whole"], ["stop_at=2ba"], []):
        train(*run, *more, recipe="bert-large-lamb-512")
    assert_same_run("runs/bert-large-lamb-512", "whole")
    (optimizer,) = state("whole")["optimizers"].values()
    assert {float(moments["step"]) for moments in optimizer["state"].values()} == {8}
    assert metrics("whole")[2]["lr"] == pytest.approx(4e-3 * 0.5**0.5)


def test_adamws_decay_is_not_carried_over_to_lamb(capsys):
    assert load_recipe("test/main", ["optimizer.name=lamb"]).optimizer.weight_decay == 0.01
    assert "where the default is 0.01" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["decoupled_adamw", "muon"])
def test_biases_and_norms_can_be_spared_from_decay(name):
    model = torch.nn.Sequential(torch.nn.Sequential(torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.LayerNorm(3))))
    overrides = [f"optimizer.name={name}", "optimizer.weight_decay=0.5", "optimizer.decay_biases_and_norms=false"]
    optimizer, before = build_optimizer(load_recipe("test/main", overrides), model, width=32), []
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
        before.append(parameter.detach() * (0.5 if parameter.ndim > 1 else 1))
    optimizer.step()
    torch.testing.assert_close(list(model.parameters()), before)


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ("name=polynomial_with_warmup power=2", {10: 0.5, 20: 1, 60: 0.25}),
        ("name=polynomial_with_warmup decay_from_start=true", {10: 0.5, 20: 0.8**0.5, 75: 0.5}),
        ("name=warmup_stable_decay t_decay=0.4dur alpha_f=0.2", {10: 0.5, 40: 1, 60: 1, 80: 0.6}),
        ("name=warmup_stable_decay t_decay=500ba", {20: 1, 60: 0.5}),
    ],
)
def test_schedules(settings, shares):
    scheduler = [f"scheduler.{setting}" for setting in f"t_warmup=20ba alpha_f=0 {settings}".split()]
    recipe = load_recipe("test/main", ["max_duration=100ba", "optimizer.lr=1", *scheduler])
    schedule = Schedule(recipe, Timeline(Batching(80, 8, True), 128, Progress(), recipe.max_duration))
    assert {done: schedule.learning_rate(done + 1) for done in shares} == pytest.approx(shares)


def test_a_batch_of_65536_is_one_step_of_bounded_microbatches(data, capsys):
    sizes = {"num_hidden_layers": 1, "hidden_size": 4, "num_attention_heads": 1, "intermediate_size": 4}
    run = [*data, *(f"model.model_config.{k}={v}" for k, v in sizes.items()), "max_duration=1ba", "max_seq_len=4"]
    train(
        *run, "train_loader.dataset.epoch_size=65536", "eval_loader=null", recipe="bert-large-lamb", microbatch="auto"
    )
    assert int(re.findall(r"microbatch: (\d+) of each rank's 65536", capsys.readouterr().out)[0]) <= 32768
    assert state("runs/bert-large-lamb")["timestamp"]["Timestamp"]["sample"] == 65536
