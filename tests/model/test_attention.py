import dataclasses
import itertools
import sys
import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bert_recipes.model import attention, backends, cpu
from bert_recipes.model.attention import WHOLE, Window, alibi_slopes, textbook
from bert_recipes.model.backends import Workload, verified_backend

CPU = torch.device("cpu")
WORK = Workload(CPU, torch.float32, 6, 16, 0.0)
LENGTHS = [9, 9, 4, 1, 140]
WINDOWS = [WHOLE, Window(right=0), Window(3, 3), Window(5, 0)]


def assert_matches_textbook(backend, device=CPU, dtype=torch.float32, tolerance=1e-5, stated_slopes=(None, [])):
    torch.manual_seed(0)
    qkv = torch.randn(sum(LENGTHS), 3, 6, 16, device=device).to(dtype).float().requires_grad_()
    upstream = torch.randn(sum(LENGTHS), 6, 16, device=device)
    for window, stated in itertools.product(WINDOWS, stated_slopes):
        slopes = alibi_slopes(6, device, stated)
        outputs = (
            backend(LENGTHS, slopes, window)(qkv.to(dtype).unbind(1), 0.0).float(),
            textbook(LENGTHS, slopes, window)(qkv.unbind(1), 0.0),
        )
        actual, expected = ((output, *torch.autograd.grad(output, qkv, upstream)) for output in outputs)
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def test_slopes_are_the_published_ones():
    published = [2**-e for e in (1, 2, 3, 4, 5, 6, 7, 8, 0.5, 1.5, 2.5, 3.5)]
    assert alibi_slopes(12, CPU).tolist() == pytest.approx(published)


def test_stated_slopes_are_taken_as_they_are_or_as_the_ends_of_a_series():
    assert alibi_slopes(4, CPU, [0.5, 0.0625]).tolist() == pytest.approx([0.5, 0.25, 0.125, 0.0625])
    assert alibi_slopes(3, CPU, [1, 0, 0.5]).tolist() == [1, 0, 0.5]
    assert alibi_slopes(2, CPU, []).tolist() == alibi_slopes(2, CPU, [0, 0]).tolist() == []


@pytest.mark.parametrize("backend", [backends.sdpa, cpu.sdpa_by_length, attention.sdpa_padded, attention.flex])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 5e-2), (torch.float16, 1e-2)])
@pytest.mark.usefixtures("flex_on_cpu")
def test_a_backend_gives_the_textbook_outputs_and_gradients(backend, dtype, tolerance):
    assert_matches_textbook(backend, dtype=dtype, tolerance=tolerance)


@given(st.lists(st.integers(1, 70), min_size=1, max_size=5), st.integers(0, 40), st.integers(0, 40), st.booleans())
def test_the_band_gives_the_textbook_outputs_wherever_sequences_and_tiles_end(lengths, left, right, has_alibi):
    qkv = torch.randn(3, sum(lengths), 2, 8, generator=torch.Generator().manual_seed(0)).unbind()
    arguments = (lengths, alibi_slopes(2, CPU, None if has_alibi else []), Window(left, right))
    torch.testing.assert_close(cpu.sdpa_banded(*arguments)(qkv, 0.0), textbook(*arguments)(qkv, 0.0))


@given(st.lists(st.integers(1, 300), min_size=1, max_size=6), st.sampled_from(WINDOWS))
def test_flex_visits_exactly_the_tiles_in_which_a_query_sees_a_key(lengths, window):
    """Only the GPU kernel reads the tiles, so the outputs on a CPU do not show a mistake in them."""
    same = torch.block_diag(*(torch.ones(n, n) for n in lengths))
    same = same.triu(-(window.left or len(same))).tril(len(same) if window.right is None else window.right)
    expected = torch.nn.functional.max_pool2d(same[None], attention.FLEX_BLOCK, ceil_mode=True)[0]
    assert torch.equal(attention.flex_block_mask(lengths, CPU, window).to_dense()[0, 0].float(), expected)


def test_flash_is_called_as_its_documentation_says(monkeypatch):
    """The kernel needs a GPU, so a stand-in with its signature checks the arguments and what they mean."""

    def varlen(q, k, v, cu_q, cu_k, longest_q, longest_k, dropout_p=0.0, *, window_size=(-1, -1), alibi_slopes=None):
        assert (cu_q.dtype, cu_k.tolist(), longest_q, longest_k, dropout_p) == (torch.int32, cu_q.tolist(), 140, 140, 0)
        assert alibi_slopes is None or (alibi_slopes.dtype, alibi_slopes.shape) == (torch.float32, (6,))
        window = Window(*(None if side == -1 else side + 0 for side in window_size))
        slopes = torch.zeros(6) if alibi_slopes is None else alibi_slopes
        return textbook(cu_q.diff().tolist(), slopes, window)((q, k, v), dropout_p)

    monkeypatch.setitem(sys.modules, "flash_attn", types.SimpleNamespace(flash_attn_varlen_func=varlen))
    assert_matches_textbook(attention.flash)


@pytest.mark.gpu
@pytest.mark.parametrize("has_alibi", [False, True])
@pytest.mark.parametrize("name", backends.BACKENDS)
def test_gpu_kernels_give_the_textbook_outputs_and_gradients(name, has_alibi):
    gpu = torch.device("cuda")
    if reason := backends.obstacle(name, Workload(gpu, torch.float16, 6, 16, 0.0, has_alibi)):
        pytest.skip(reason)
    assert_matches_textbook(backends.BACKENDS[name], gpu, torch.float16, 1e-2, [None if has_alibi else []])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_auto_gives_its_reason(dtype):
    name, reason = verified_backend("auto", dataclasses.replace(WORK, dtype=dtype), pytest.fail)
    assert name == "sdpa"
    assert reason.startswith("flash-attn needs a CUDA GPU")


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("flash", {}, "CUDA GPU"),
        ("flash", {"device": torch.device("cuda")}, "fp16 or bf16"),
        ("varlen", {}, "no ALiBi"),
        ("varlen", {"has_alibi": False, "dropout": 0.1}, "no attention dropout"),
        ("varlen", {"has_alibi": False, "head_size": 12}, "8 divides"),
        ("varlen", {"has_alibi": False}, "CUDA GPU"),
        ("flex", {"dropout": 0.1}, "no attention dropout"),
        ("triton", {}, "no such back end"),
    ],
)
def test_an_unavailable_backend_is_an_error(name, changes, reason):
    for choose in (backends.usable_backend, lambda *arguments: verified_backend(*arguments, pytest.fail)):
        with pytest.raises(ValueError, match=f"'{name}' is unavailable.*{reason}"):
            choose(name, dataclasses.replace(WORK, **changes))


def forgets_the_keys_gradient(lengths, slopes, window):
    def attend(qkv, dropout):
        return backends.sdpa(lengths, slopes, window)([qkv[0], qkv[1].detach(), qkv[2]], dropout)

    return attend


@pytest.mark.parametrize(
    ("faulty", "symptom"),
    [
        (lambda lengths, slopes, window: backends.sdpa(lengths, slopes / 2, window), "wrong outputs"),
        (lambda lengths, slopes, window: backends.sdpa([sum(lengths)], slopes, window), "wrong outputs"),
        (lambda lengths, slopes, window: backends.sdpa(lengths, slopes * torch.nan, window), "wrong outputs"),
        (lambda lengths, slopes, window: backends.sdpa(lengths, slopes), "wrong outputs"),
        (forgets_the_keys_gradient, "wrong gradients"),
        (lambda lengths, slopes, window: 1 / 0, "crashed"),
    ],
)
def test_a_faulty_kernel_is_passed_over_loudly_under_auto_and_is_otherwise_an_error(monkeypatch, faulty, symptom):
    monkeypatch.setitem(backends.BACKENDS, "flash", faulty)
    monkeypatch.setattr(backends, "obstacle", lambda name, work: None)
    work, warnings = dataclasses.replace(WORK, dtype=torch.bfloat16), []
    assert verified_backend("auto", work, warnings.append)[0] == "sdpa"
    assert [symptom in warning for warning in warnings] == [True]
    with pytest.raises(ValueError, match=symptom):
        verified_backend("flash", work, pytest.fail)
