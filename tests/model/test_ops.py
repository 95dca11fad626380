import pytest
import torch
from torch.nn import functional as F

from bert_recipes.model import blocks, cpu, heads


@pytest.fixture(params=[False, True], ids=["mkl", "onednn"], autouse=True)
def library(request, monkeypatch):
    if request.param and not cpu.HAS_ONEDNN:
        pytest.skip("this build of torch has no oneDNN")
    monkeypatch.setattr(cpu, "USE_ONEDNN", request.param)


def with_gradients(output, *inputs):
    return output, *torch.autograd.grad(output, inputs, torch.linspace(1, 2, output.numel()).view(output.shape))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("p", [0.001, 0.1, 0.5])
def test_dropout_drops_its_share_independently_and_keeps_the_mean(p, dtype):
    torch.manual_seed(0)
    dropped = blocks.dropout(torch.ones(4001, 499, dtype=dtype), p).float()
    zero = (dropped == 0).float()
    assert zero.mean() == pytest.approx(p, abs=0.003 * p**0.5)
    assert dropped.mean() == pytest.approx(1, abs=0.005)
    assert (zero[:, 1:] * zero[:, :-1]).mean() == pytest.approx(p * p, abs=0.003)
    for part in range(8):  # Each part of a 64-bit draw.
        assert zero.flatten()[part::8].mean() == pytest.approx(p, abs=0.006)


@pytest.mark.parametrize("p", [0.0, 0.3])
def test_gated_unit_equals_its_formula(p):
    x = torch.randn(7, 20, requires_grad=True)
    torch.manual_seed(0)
    fast = blocks.gated_unit(*x.chunk(2, dim=1), p)
    torch.manual_seed(0)
    plain = blocks.dropout(F.gelu(x[:, :10]) * x[:, 10:], p)
    torch.testing.assert_close(with_gradients(fast, x), with_gradients(plain, x))


@pytest.mark.parametrize("rows", [0, 1, 10, 23])
def test_chunked_loss_equals_cross_entropy(rows, monkeypatch):
    monkeypatch.setattr(heads, "ROWS_PER_CHUNK", 5)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((rows, 8), (64, 8), (64,))]
    targets = torch.randint(50, (rows,))
    plain = F.cross_entropy(F.linear(*inputs)[:, :50], targets, reduction="sum")
    fast = heads.decoder_loss(*inputs, targets, 50)
    torch.testing.assert_close(with_gradients(3 * fast, *inputs), with_gradients(3 * plain, *inputs))


@pytest.mark.parametrize("rows", [0, 1, 23])
def test_projections_equal_their_layers(rows):
    x, layer, bare = torch.randn(rows, 8, requires_grad=True), torch.nn.Linear(8, 6), torch.nn.Linear(8, 6, False)
    halves = torch.cat(cpu.project_halves(bare, x), 1)
    for fast, plain in ((cpu.project(layer, x), layer), (halves, bare)):
        inputs = (x, *plain.parameters())
        torch.testing.assert_close(with_gradients(fast, *inputs), with_gradients(plain(x), *inputs))


def test_a_layer_that_was_hooked_or_replaced_is_really_called():
    x, hooked = torch.randn(3, 8), torch.nn.Linear(8, 6, False)
    hooked.register_forward_hook(lambda module, inputs, output: output + 1)
    for layer in (hooked, torch.nn.Sequential(hooked)):
        assert torch.equal(cpu.project(layer, x), hooked(x))
        assert torch.equal(torch.cat(cpu.project_halves(layer, x), 1), hooked(x))


@pytest.mark.parametrize("rows", [0, 1, 23])
def test_the_gpus_form_of_the_loss_equals_cross_entropy_under_a_loss_scale(rows, monkeypatch):
    """A CPU takes that form in fp16. The scale is itself too large for fp16."""
    monkeypatch.setattr(heads, "LOGITS_PER_GPU_CHUNK", 1)
    monkeypatch.setattr(heads, "_FEWEST_GPU_ROWS", 5)
    torch.manual_seed(0)
    inputs = [torch.randn(shape).div(2).requires_grad_() for shape in ((rows, 8), (64, 8), (64,))]
    targets = torch.randint(50, (rows,))
    plain = F.cross_entropy(F.linear(*inputs)[:, :50], targets, reduction="sum")
    with torch.autocast("cpu", torch.float16):
        fast = heads.decoder_loss(*inputs, targets, 50)
    scaled = ([loss, *torch.autograd.grad(loss * 2**16 / 1000, inputs[1:])] for loss in (fast, plain))
    torch.testing.assert_close(*scaled, rtol=0.01, atol=0.3)


def test_a_rate_that_is_a_tensor_drops_as_much():
    torch.manual_seed(0)
    assert blocks.dropout(torch.ones(1000), torch.tensor(0.0)).eq(1).all()
    dropped = blocks.dropout(torch.ones(500, 500), torch.tensor(0.25))
    assert dropped.unique().tolist() == pytest.approx([0, 4 / 3])
    assert dropped.mean() == pytest.approx(1, abs=0.005)
