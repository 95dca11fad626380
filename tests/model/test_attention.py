import sys
import types

import pytest
import torch

from bert_recipes.model import attention
from bert_recipes.model.attention import Layout, alibi_slopes, choose_backend

CPU = torch.device("cpu")
LENGTHS = [9, 9, 4, 1, 9]


def textbook(qkv, lengths, slopes):
    contexts = []
    for sequence in qkv.split(lengths):
        q, k, v = sequence.unbind(1)
        position = torch.arange(len(q), device=q.device)
        scores = torch.einsum("ihd,jhd->hij", q, k) / q.shape[-1] ** 0.5
        scores = scores - slopes[:, None, None] * (position[:, None] - position).abs()
        contexts.append(torch.einsum("hij,jhd->ihd", scores.softmax(-1), v))
    return torch.cat(contexts)


def assert_matches_textbook(backend, device=CPU, dtype=torch.float32, tolerance=1e-5):
    torch.manual_seed(0)
    qkv = torch.randn(sum(LENGTHS), 3, 6, 16, device=device).to(dtype).float().requires_grad_()
    upstream = torch.randn(sum(LENGTHS), 6, 16, device=device)
    slopes = torch.tensor(alibi_slopes(6), device=device)
    outputs = backend(qkv.to(dtype), Layout(LENGTHS, 6, device), 0.0).float(), textbook(qkv, LENGTHS, slopes)
    actual, expected = ((output, *torch.autograd.grad(output, qkv, upstream)) for output in outputs)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def test_slopes_are_the_published_ones():
    assert alibi_slopes(12) == pytest.approx([2**-e for e in (1, 2, 3, 4, 5, 6, 7, 8, 0.5, 1.5, 2.5, 3.5)])


@pytest.mark.parametrize("backend", [attention.sdpa_by_length, attention.sdpa_padded])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 5e-2), (torch.float16, 1e-2)])
def test_sdpa_gives_the_textbook_outputs_and_gradients(backend, dtype, tolerance):
    assert_matches_textbook(backend, dtype=dtype, tolerance=tolerance)


def test_flash_is_called_as_its_documentation_says(monkeypatch):
    """The kernel needs a GPU, so a stand-in with its signature checks the arguments and what they mean."""

    def varlen(qkv, cu_seqlens, max_seqlen, dropout_p=0.0, *, alibi_slopes=None):
        assert (cu_seqlens.dtype, alibi_slopes.dtype, max_seqlen, dropout_p) == (torch.int32, torch.float32, 9, 0)
        return textbook(qkv, cu_seqlens.diff().tolist(), alibi_slopes)

    monkeypatch.setitem(sys.modules, "flash_attn", types.SimpleNamespace(flash_attn_varlen_qkvpacked_func=varlen))
    assert_matches_textbook(attention.flash)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["sdpa", "flash"])
def test_gpu_kernels_give_the_textbook_outputs_and_gradients(name):
    if name == "flash":
        pytest.importorskip("flash_attn")
    assert_matches_textbook(attention.BACKENDS[name], torch.device("cuda"), torch.float16, 1e-2)


def test_auto_gives_its_reason_and_an_unavailable_backend_is_an_error():
    assert choose_backend("auto", CPU, torch.float32, 64) == (
        "sdpa",
        "flash-attn needs a CUDA GPU, and the device is cpu",
    )
    assert "fp16 or bf16" in choose_backend("auto", torch.device("cuda"), torch.float32, 64)[1]
    with pytest.raises(ValueError, match=r"'flash' is unavailable.*CUDA"):
        choose_backend("flash", CPU, torch.bfloat16, 64)
    with pytest.raises(ValueError, match="no attention back end 'triton'"):
        choose_backend("triton", CPU, torch.float32, 64)
