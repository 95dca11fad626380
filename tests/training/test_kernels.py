"""The GPU path, as far as a CPU can show it. Graphs are traced for real, but no code is generated from them."""

import contextlib
import copy
import dataclasses
import random

import numpy as np
import pytest
import torch
from helpers import NO_DROPOUT, masked_lm, metrics, refusal, state, train
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode

from bert_recipes import distributed
from bert_recipes.config.load import load_recipe
from bert_recipes.data.batch import Batch
from bert_recipes.model import MosaicBertConfig, MosaicBertForMaskedLM, attention, backends, blocks, cpu
from bert_recipes.training.hardware import compiling, kernels
from bert_recipes.training.hardware.device import Hardware
from bert_recipes.training.hardware.memory import PeakTracker
from bert_recipes.training.resolve import resolve

OPTIONS = {"pre_norm": True, "rope_theta": 1e4, "layer_windows": [0, 8], "input_mixing": True, "neighbour_mixing": True}


@pytest.fixture
def graphs(monkeypatch):
    counter, real = CompileCounterWithBackend("aot_eager"), torch.compile
    torch._dynamo.reset()
    monkeypatch.setattr(torch, "compile", lambda function, **options: real(function, **{"backend": counter, **options}))
    yield counter
    torch._dynamo.reset()


def tiny(backend, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 48}
    config = MosaicBertConfig.for_vocabulary(
        100, **sizes, hidden_dropout_prob=0.0, attention_backend=backend, **options
    )
    return masked_lm(MosaicBertForMaskedLM(config))


def random_batch(seed):
    rng = random.Random(seed)
    lengths = sorted((rng.randint(20, 100) for _ in range(rng.randint(3, 9))), reverse=True)
    ids = np.array([rng.randrange(100) for _ in range(sum(lengths))])
    return Batch(ids, np.where(ids < rng.choice([1, 30, 60]), ids, -100), lengths)


@pytest.mark.parametrize("backend", ["sdpa", "flex"])
@pytest.mark.usefixtures("flex_on_cpu")
def test_compiled_blocks_have_no_graph_break_are_compiled_once_and_give_the_same_gradients(graphs, backend):
    plain, compiled, counts = tiny("sdpa"), tiny(backend), []
    compiled.encoder.set_compiled(True)  # With `fullgraph`, a graph break is an error.
    for seed in range(16):
        results = [
            (loss := m(random_batch(seed)), *torch.autograd.grad(loss, m.parameters())) for m in (plain, compiled)
        ]
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-6)
        counts.append(graphs.frame_count)
    assert counts[0] == counts[-1] == 1


def test_with_options_one_more_graph_serves_both_stages(graphs):
    plain, compiled = tiny("sdpa", **OPTIONS), tiny("sdpa", **OPTIONS)
    compiled.encoder.set_compiled(True)
    for seed in range(6):
        batch = dataclasses.replace(random_batch(seed), is_causal=seed < 3)
        results = [(loss := m(batch), *torch.autograd.grad(loss, m.parameters())) for m in (plain, compiled)]
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-6)
        assert graphs.frame_count == 2


@pytest.mark.parametrize("options", [{}, OPTIONS])
@pytest.mark.parametrize("backend", [cpu.sdpa_by_length, attention.sdpa_padded])
def test_forward_and_backward_never_read_a_value_back_from_the_device(monkeypatch, backend, options):
    """Fake tensors have no values, so `item`, `nonzero` or a boolean index would raise."""
    monkeypatch.setitem(backends.BACKENDS, "sdpa", backend)
    objective = tiny("sdpa", **options)
    with FakeTensorMode(allow_non_fake_inputs=True), torch.autocast("cpu", torch.bfloat16):
        gradients = torch.autograd.grad(objective(random_batch(0)), objective.parameters())
    assert [g.shape for g in gradients] == [p.shape for p in objective.parameters()]


def test_compiled_and_eager_checkpoints_interchange(data, graphs):
    same = [*data, *NO_DROPOUT, "precision=fp32", "optimizer.lr=1e-4", "eval_loader=null"]
    train(*same, "save_folder=eager")
    for stop, compiled in ((3, "false"), (7, "true"), (10, "false")):
        train(*same, f"stop_at={stop}ba", f"model.compile={compiled}")
    assert graphs.frame_count > 0
    torch.testing.assert_close(state("runs/test")["model"], state("eager")["model"], rtol=0, atol=2e-5)


def test_flex_trains_as_sdpa_does(data, capsys, flex_on_cpu):
    short = [*data, "precision=fp32", "max_duration=2ba", "eval_loader=null"]
    assert "serves only for tests" in refusal(capsys, train, *short, "model.attention_backend=flex", microbatch="auto")
    for backend in ("sdpa", "flex"):
        train(*short, f"model.attention_backend={backend}", f"save_folder={backend}", "device_train_microbatch_size=8")
    assert [line["loss"] for line in metrics("flex")] == pytest.approx([line["loss"] for line in metrics("sdpa")])


def without_attention(block, x, context, rate):
    return blocks._tail(block, x, 0 * context, rate)


def wrong_in_evaluation(block, x, context, rate):
    return blocks._tail(block, x, context, rate) * (1 if torch.is_grad_enabled() else 2)


@pytest.mark.parametrize(
    ("compiled", "symptom"),
    [
        (lambda *_: 1 / 0, "cannot be compiled"),
        (without_attention, "other gradients"),
        (wrong_in_evaluation, "other outputs"),
    ],
)
def test_a_failed_compilation_is_an_error_and_under_auto_a_loud_fallback(data, capsys, monkeypatch, compiled, symptom):
    monkeypatch.setattr(torch, "compile", lambda *_, **__: compiled)
    assert symptom in refusal(capsys, train, *data, "model.compile=true")
    recipe = load_recipe("test/main", [*data, "model.compile=auto"])
    objective, as_if_gpu = tiny("sdpa"), Hardware(torch.device("cuda"), "fp32", "")
    kernels.compile_blocks(recipe, as_if_gpu, objective, resolve(recipe).train_loader, 4)
    assert symptom in capsys.readouterr().err
    assert objective(random_batch(0)).isfinite()


@pytest.mark.parametrize("is_wrong", [lambda rows: rows > 256, lambda rows: rows <= 256])
def test_a_graph_that_is_wrong_only_at_one_size_is_found(monkeypatch, is_wrong):
    def compiled(block, x, context, rate):
        return (without_attention if is_wrong(len(x)) else blocks._tail)(block, x, context, rate)

    monkeypatch.setattr(torch, "compile", lambda *_, **__: compiled)
    assert "other gradients" in kernels.compile_and_check(tiny("sdpa").encoder, torch.float32, [100] * 9)


def test_the_check_passes_right_code_on_weights_that_magnify_rounding_and_leaves_them_as_they_were(monkeypatch):
    """As in a trained model, attention is sharp. The stand-in for the compiler only rounds less than bf16 does."""

    def in_fp32(function, **options):
        return lambda block, x, *rest: torch.autocast("cpu", enabled=False)(function)(
            block, x, *(own.float() if torch.is_tensor(own) else own for own in rest)
        )

    monkeypatch.setattr(torch, "compile", in_fp32)
    encoder = tiny("sdpa", pre_norm=True).encoder
    with torch.no_grad():
        for block in encoder.model.bert.encoder.layer:
            block.attention.self["Wqkv"].weight.mul_(100)
    before = copy.deepcopy(encoder.state_dict())
    assert kernels.compile_and_check(encoder, torch.bfloat16, [100] * 4) is None
    torch.testing.assert_close(encoder.state_dict(), before, rtol=0, atol=0)
    encoder.set_compiled(False)
    monkeypatch.setattr(compiling, "_fresh_weights", contextlib.nullcontext)
    assert "other gradients" in kernels.compile_and_check(encoder, torch.bfloat16, [100] * 4)


def test_a_problem_on_another_rank_leaves_this_one_uncompiled_too(data, capsys, monkeypatch, graphs):
    recipe = load_recipe("test/main", [*data, "model.compile=auto"])
    objective, loader = tiny("sdpa"), resolve(recipe).train_loader
    monkeypatch.setattr(distributed, "all_gather", lambda own: [own, "The blocks cannot be compiled"])
    kernels.compile_blocks(recipe, Hardware(torch.device("cuda"), "fp32", ""), objective, loader, 4)
    assert "cannot be compiled, so they run uncompiled" in capsys.readouterr().err
    assert objective.model.bert.encoder.compiled_parts is None


def test_padding_the_states_takes_as_many_operations_for_any_number_of_rows():
    encoder, operations = tiny("sdpa").encoder, []
    for lengths in ([2, 1], [2, 1] * 20):
        flat = torch.arange(float(sum(lengths)))[:, None].requires_grad_()
        with PeakTracker() as tracker:
            grid = encoder.padded(flat, lengths, -1)
            grid.sum().backward()
        assert grid[:2, :, 0].tolist() == [[0, 1], [2, -1]]
        operations.append(tracker.operations)
    assert operations[0] == operations[1]
