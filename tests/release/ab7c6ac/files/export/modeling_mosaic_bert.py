"""MosaicBERT: the modules of bert_recipes.model, joined."""

from .configuration_mosaic_bert import MosaicBertConfig

"""Matrix products for training in fp32 on a CPU.

PyTorch gives them to MKL, which on AMD's CPUs is a quarter slower than the oneDNN that PyTorch also ships. The choice
goes by the vendor and not by a timing, so that a machine always rounds the same way.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._python_dispatch import _get_current_dispatch_mode


def _is_amd() -> bool:
    try:
        with Path("/proc/cpuinfo").open() as info:
            return "AuthenticAMD" in info.read(200)
    except OSError:
        return False


HAS_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
USE_ONEDNN = HAS_ONEDNN and _is_amd()


def on_cpu_in_fp32(x: Tensor) -> bool:
    """And not being compiled or traced: those want plain operators, and do their own fusing."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return x.device.type == "cpu" and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _suits_onednn(x: Tensor) -> bool:
    watched = _get_current_dispatch_mode() is not None  # PyTorch's FLOP counter would not know oneDNN's operator.
    return USE_ONEDNN and x.numel() > 0 and not watched


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, outside autograd. `weight` may be a transposed view at no cost, but `x` is then copied."""
    return (onednn_linear if _suits_onednn(x) else F.linear)(x, weight, bias)


class LayerGradient:
    """The gradient of a linear layer with many more outputs than inputs, summed over chunks of rows."""

    def __init__(self) -> None:
        self._sums: list[Tensor] = []

    def add(self, x: Tensor, grad: Tensor) -> None:
        if _suits_onednn(x):  # Transposed, so that it is the small matrix which oneDNN copies.
            part = onednn_linear(x.T, grad.T).T
            weight = self._sums[0].add_(part) if self._sums else part
        else:
            weight = self._sums[0].addmm_(grad.T, x) if self._sums else grad.T @ x
        self._sums = [weight, self._sums[1].add_(grad.sum(0)) if self._sums else grad.sum(0)]

    def of_weight_and_bias(self) -> list[Tensor]:
        return [part.contiguous() for part in self._sums]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return product(x, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        return (
            product(grad, weight.T) if for_x else None,
            grad.T @ x if for_weight else None,  # Here the copy would cost oneDNN its lead.
            grad.sum(0) if for_bias else None,
        )


def _may_bypass(layer: nn.Module, x: Tensor) -> bool:
    """Adapters, quantizers and hooks need the layer itself to be called."""
    if not on_cpu_in_fp32(x) or not layer.training or type(layer) is not nn.Linear:
        return False
    hooks = (layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks)
    return not any(hooks) and "forward" not in vars(layer)


def project(layer: Any, x: Tensor) -> Tensor:
    """`layer(x)` for flat tokens."""
    return _Linear.apply(x, layer.weight, layer.bias) if USE_ONEDNN and _may_bypass(layer, x) else layer(x)


def project_halves(layer: Any, x: Tensor) -> tuple[Tensor, ...]:
    """`layer(x).chunk(2, dim=1)` for a layer without bias. On a CPU each half is contiguous, which GELU needs."""
    if not _may_bypass(layer, x):
        return layer(x).chunk(2, dim=1)
    return tuple(_Linear.apply(x, half, None) for half in layer.weight.chunk(2))


"""Dropout, the gated unit and the decoder's loss, each with a plain form and a faster one for fp32 on a CPU."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


ROWS_PER_CHUNK = 384


def _keep_mask(like: Tensor, p: float) -> tuple[Tensor, float]:
    """A mask of zeros and ones, and the scale that keeps the mean. `p` is rounded to a multiple of 2^-16.

    PyTorch's CPU dropout draws a random double per element on one thread. Cutting each 64-bit draw into four
    16-bit words is several times faster.
    """
    dropped = min(round(p * 65536), 65535)
    draws = torch.empty(-(-like.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    words = draws.view(torch.int16)[: like.numel()].view(like.shape)
    return torch.ge(words, dropped - 32768, out=torch.empty_like(words)), 65536 / (65536 - dropped)


def dropout(x: Tensor, p: float) -> Tensor:
    if p == 0:
        return x
    if not on_cpu_in_fp32(x):
        return F.dropout(x, p)
    keep, scale = _keep_mask(x, p)
    return x * keep.float().mul_(scale)


class _GatedUnit(torch.autograd.Function):
    """Stores one product less than autograd would, and has dropout's mask in both factors already."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, value: Tensor, p: float) -> Tensor:
        active, masked_value = F.gelu(gate), value
        if p > 0:
            keep, scale = _keep_mask(gate, p)
            mask = keep.float().mul_(scale)
            active.mul_(mask)
            masked_value = mask.mul_(value)
        ctx.save_for_backward(gate, active, masked_value)
        return active * value

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        gate, active, masked_value = ctx.saved_tensors
        grad_active = grad * masked_value
        grad_gate = torch.ops.aten.gelu_backward(grad_active, gate)
        return grad_gate, torch.mul(grad, active, out=grad_active), None


def gated_unit(gate: Tensor, value: Tensor, p: float) -> Tensor:
    """Dropout of GELU(gate) times value."""
    return _GatedUnit.apply(gate, value, p) if on_cpu_in_fp32(gate) else dropout(F.gelu(gate) * value, p)


class _DecoderLoss(torch.autograd.Function):
    """Works through the rows in chunks and takes the gradients on the way, so the logits never exist whole."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> Tensor:
        loss, grad_states, table = states.new_zeros(()), [], LayerGradient()
        chunks = max(-(-len(states) // ROWS_PER_CHUNK), 1)
        for chunk, target in zip(states.tensor_split(chunks), targets[:, None].tensor_split(chunks), strict=True):
            logits = product(chunk, weight, bias)
            loss -= torch.log_softmax(logits, 1, out=logits).gather(1, target).sum()
            grad = logits.exp_().scatter_add_(1, target, logits.new_full(target.shape, -1))
            grad_states.append(product(grad, weight.T))
            table.add(chunk, grad)
            del logits, grad  # Before the next chunk's are made.
        ctx.save_for_backward(torch.cat(grad_states), *table.of_weight_and_bias())
        return loss

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *(saved * grad for saved in ctx.saved_tensors), None


def _without_padding_ids(bias: Tensor, vocab: int) -> Tensor:
    """Makes the ids from `vocab` on impossible. They stay in the products, which are faster on aligned rows."""
    if vocab < len(bias):
        bias = F.pad(bias[:vocab], (0, len(bias) - vocab), value=-1e4)  # Finite in fp16, and exp() of it is 0.
    return bias


def decoder_loss(states: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, vocab: int) -> Tensor:
    """The summed cross-entropy of `states @ weight.T + bias` over the first `vocab` ids."""
    if on_cpu_in_fp32(states) and torch.is_grad_enabled():
        return _DecoderLoss.apply(states, weight, _without_padding_ids(bias, vocab), targets)
    return F.cross_entropy(decoder_logits(states, weight, bias, vocab).float(), targets, reduction="sum")


def decoder_logits(states: Tensor, weight: Tensor, bias: Tensor, vocab: int) -> Tensor:
    return F.linear(states, weight, _without_padding_ids(bias, vocab))


"""ALiBi self-attention over flat tokens.

A back end is a function `(lengths, slopes) -> attend`. It is called once a forward pass, and builds its indices
from host integers, so nothing waits for the device. Each block then calls `attend(qkv, dropout)`, which takes
(tokens, 3, heads, size) and gives (tokens, heads, size). A token attends to its own sequence only, with a bias of
`-slope * distance`.
"""

import functools
import importlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

Attend = Callable[[Tensor, float], Tensor]
Backend = Callable[[Sequence[int], Tensor], Attend]

FLEX_BLOCK = 128


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def alibi_slopes(heads: int, device: torch.device) -> Tensor:
    """2^-1 ... 2^-8 for 8 heads. Heads beyond a power of two take the slopes that lie between those."""
    whole = 1 << (heads.bit_length() - 1)
    exponents = [i + 1.0 for i in range(whole)] + [i + 0.5 for i in range(heads - whole)]
    return to_device(torch.tensor([2 ** (-8 * e / whole) for e in exponents], dtype=torch.float32), device)


def _bias(length: int, slopes: Tensor) -> Tensor:
    """(1, heads, length, length). A shorter sequence uses its top left corner."""
    position = torch.arange(length, device=slopes.device)
    return -slopes.view(1, -1, 1, 1) * (position[:, None] - position).abs()


def _heads_first(qkv: Tensor) -> list[Tensor]:
    """(rows, length, 3, heads, size) to q, k and v of (rows, heads, length, size)."""
    return [part.transpose(1, 2) for part in qkv.unbind(2)]


def textbook(lengths: Sequence[int], slopes: Tensor) -> Attend:
    """The definition, without dropout, that the kernels are checked against."""

    def attend(qkv: Tensor, dropout: float) -> Tensor:
        contexts = []
        for sequence in qkv.split(list(lengths)):
            q, k, v = _heads_first(sequence[None])
            scores = q @ k.mT / q.shape[-1] ** 0.5 + _bias(len(sequence), slopes)
            contexts.append((scores.softmax(-1) @ v)[0].transpose(0, 1))
        return torch.cat(contexts)

    return attend


def flash(lengths: Sequence[int], slopes: Tensor) -> Attend:
    # Not an import statement, which transformers would take as a requirement of an exported model.
    kernel = importlib.import_module("flash_attn").flash_attn_varlen_qkvpacked_func
    boundaries = to_device(torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32), slopes.device)
    longest = max(lengths)
    return lambda qkv, dropout: kernel(qkv, boundaries, longest, dropout_p=dropout, alibi_slopes=slopes)


def sdpa_by_length(lengths: Sequence[int], slopes: Tensor) -> Attend:
    """One call for each run of equally long sequences, with no padding at all."""
    runs = [(length, len(list(run))) for length, run in itertools.groupby(lengths)]
    bias = _bias(max(lengths), slopes)

    def attend(qkv: Tensor, dropout: float) -> Tensor:
        contexts = []
        for (length, count), run in zip(runs, qkv.split([length * count for length, count in runs]), strict=True):
            q, k, v = _heads_first(run.unflatten(0, (count, length)))
            context = F.scaled_dot_product_attention(q, k, v, bias[:, :, :length, :length].to(q.dtype), dropout)
            contexts.append(context.transpose(1, 2).flatten(0, 1))
        return contexts[0] if len(contexts) == 1 else torch.cat(contexts)

    return attend


def sdpa_padded(lengths: Sequence[int], slopes: Tensor) -> Attend:
    """One call on a padded grid.

    Masking the padding through the bias would need a bias per sequence. Instead q and k get extra channels whose
    product is 0 for a real key and hugely negative for padding, so all sequences share one bias.
    """
    rows, longest = len(lengths), -(-max(lengths) // 8) * 8  # Fused kernels want multiples of 8.
    slots = to_device(torch.cat([torch.arange(n) + row * longest for row, n in enumerate(lengths)]), slopes.device)
    bias = _bias(longest, slopes)

    def attend(qkv: Tensor, dropout: float) -> Tensor:
        _, _, heads, size = qkv.shape
        grid = qkv.new_zeros(rows * longest, 3, heads, size + 8)
        grid[:, 1, :, size] = -1024
        tokens = F.pad(qkv, (0, 8))
        tokens[:, 0, :, size] = 64
        q, k, v = _heads_first(grid.index_copy(0, slots, tokens).unflatten(0, (rows, longest)))
        context = F.scaled_dot_product_attention(q, k, v, bias.to(q.dtype), dropout, scale=float(size) ** -0.5)
        return context[..., :size].transpose(1, 2).flatten(0, 1).index_select(0, slots)

    return attend


def sdpa(lengths: Sequence[int], slopes: Tensor) -> Attend:
    # On a CPU arithmetic is dear and calls are cheap. On a GPU it is the other way round.
    return (sdpa_by_length if slopes.device.type == "cpu" else sdpa_padded)(lengths, slopes)


def on_grid(real: Tensor, slopes: Tensor) -> Attend:
    """For tokens that still have their padding, where `real` is (rows, length). No shape depends on a value."""
    position = real.to(slopes.dtype).cumsum(1)
    distance = (position[:, :, None] - position[:, None]).abs()
    bias = (-slopes[:, None, None] * distance[:, None]).masked_fill(~real[:, None, None], -3e4)

    def attend(qkv: Tensor, dropout: float) -> Tensor:
        q, k, v = _heads_first(qkv.reshape(real.shape[0], real.shape[1], 3, qkv.shape[2], qkv.shape[3]))
        return F.scaled_dot_product_attention(q, k, v, bias.to(q.dtype), dropout).transpose(1, 2).flatten(0, 1)

    return attend


def flex_block_mask(lengths: Sequence[int], device: torch.device) -> Any:
    """Which tiles of the tokens x tokens matrix hold two tokens of one sequence, worked out without that matrix."""
    from torch.nn.attention.flex_attention import BlockMask

    tokens = sum(lengths)
    tiles = -(-tokens // FLEX_BLOCK)
    counts = torch.tensor(lengths)
    ends = counts.cumsum(0)
    owner = torch.repeat_interleave(counts, output_size=tokens)  # The sequence that each token belongs to.
    starts = torch.arange(tiles) * FLEX_BLOCK
    first = (ends - counts)[owner[starts]] // FLEX_BLOCK
    last = (ends[owner[(starts + FLEX_BLOCK).clamp(max=tokens) - 1]] - 1) // FLEX_BLOCK
    visited = (last - first + 1, (first[:, None] + torch.arange(tiles)) % tiles)
    number, which = (to_device(part.int(), device)[None, None] for part in visited)
    owner = to_device(F.pad(owner, (0, tiles * FLEX_BLOCK - tokens), value=-1), device)
    return BlockMask.from_kv_blocks(
        number,
        which,
        BLOCK_SIZE=FLEX_BLOCK,
        mask_mod=lambda batch, head, query, key: owner[query] == owner[key],
        seq_lengths=(tokens, tokens),
    )


@functools.cache
def _compiled_flex() -> Any:
    from torch.nn.attention.flex_attention import flex_attention

    return torch.compile(flex_attention, dynamic=True)


def flex(lengths: Sequence[int], slopes: Tensor) -> Attend:
    """All tokens as one long sequence, with a mask at the boundaries. On a CPU it is slow, and serves for tests."""
    from torch.nn.attention.flex_attention import flex_attention

    mask = flex_block_mask(lengths, slopes.device)

    def alibi(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return score - slopes[head] * (query - key).abs()

    def attend(qkv: Tensor, dropout: float) -> Tensor:
        kernel = _compiled_flex() if qkv.is_cuda and not torch.compiler.is_compiling() else flex_attention
        q, k, v = _heads_first(qkv[None])
        return kernel(q, k, v, score_mod=alibi, block_mask=mask)[0].transpose(0, 1)

    return attend


BACKENDS: dict[str, Backend] = {"flash": flash, "flex": flex, "sdpa": sdpa}


"""Which attention back end can run where, and whether it computes the right thing there."""

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass

import torch


# Of the largest value in the reference. A wrong bias or boundary is off by ten times as much.
_TOLERANCE = {torch.float32: 5e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}  # fp32 may be TF32 on a GPU.


@dataclass(frozen=True)
class Workload:
    device: torch.device
    dtype: torch.dtype
    heads: int
    head_size: int
    dropout: float


def _flash_obstacle(work: Workload) -> str | None:
    if work.device.type != "cuda":
        return f"flash-attn needs a CUDA GPU, and the device is {work.device.type}"
    if work.dtype not in (torch.float16, torch.bfloat16):
        return f"flash-attn needs fp16 or bf16, and the precision is {work.dtype}"
    if work.head_size > 256:
        return f"flash-attn takes heads of up to 256 channels, and these have {work.head_size}"
    if torch.cuda.get_device_capability(work.device) < (8, 0):
        return "flash-attn needs an Ampere or newer GPU"
    try:
        flash_attn = importlib.import_module("flash_attn")
    except ImportError as error:
        return f"flash-attn does not import ({error}); it is the package's `flash` extra"
    if tuple(int(part) for part in flash_attn.__version__.split(".")[:2]) < (2, 4):
        return f"flash-attn {flash_attn.__version__} has no ALiBi, which came with 2.4"
    return None


@functools.cache
def obstacle(name: str, work: Workload) -> str | None:
    """Why a back end cannot run, if it cannot."""
    if name not in BACKENDS:
        return f"there is no such back end, only auto, {', '.join(BACKENDS)}"
    if name == "flex" and work.dropout:
        return "FlexAttention has no attention dropout"
    if name == "flex" and work.device.type == "cuda" and torch.cuda.get_device_capability(work.device) < (8, 0):
        return "FlexAttention needs an Ampere or newer GPU"
    return _flash_obstacle(work) if name == "flash" else None


def usable_backend(wanted: str, work: Workload) -> str:
    """The model's own choice, which takes no time. It leaves out `flex`, whose compilation only training repays."""
    if wanted == "auto":
        return "sdpa" if obstacle("flash", work) else "flash"
    if reason := obstacle(wanted, work):
        raise ValueError(f"The attention back end '{wanted}' is unavailable: {reason}.")
    return wanted


def malfunction(name: str, work: Workload) -> str | None:
    """What goes wrong when a back end's outputs and gradients are compared with the textbook's, if anything."""
    slopes, generator = alibi_slopes(work.heads, work.device), torch.Generator().manual_seed(0)
    for lengths in ([150, 70, 33, 3], [130, 130, 90, 1]):  # Two shapes, as compiled kernels must follow a change.
        shape = (sum(lengths), 4, work.heads, work.head_size)
        values = torch.randn(shape, generator=generator).to(work.device, work.dtype).float()
        qkv, upstream = values[:, :3].clone().requires_grad_(), values[:, 3]
        expected = textbook(lengths, slopes)(qkv, 0.0)
        try:
            actual = BACKENDS[name](lengths, slopes)(qkv.to(work.dtype), 0.0).float()
            gradients = [torch.autograd.grad(output, qkv, upstream)[0] for output in (actual, expected)]
        except Exception as error:  # Compilers and kernels fail in ways of their own.
            return f"{name} crashed on a test input ({type(error).__name__}: {str(error).strip()[:200]!r})"
        for what, (ours, theirs) in {"outputs": (actual, expected), "gradients": gradients}.items():
            error_size = float(((ours - theirs).abs().max() / theirs.abs().max()).detach())
            if not error_size <= _TOLERANCE[work.dtype]:
                return f"{name} gives wrong {what} on a test input (off by {error_size:.1%})"
    return None


def verified_backend(wanted: str, work: Workload, warn: Callable[[str], None]) -> tuple[str, str]:
    """The back end to train with, and the reason. Under `auto`, one that malfunctions is passed over with a warning."""
    candidates = ["flash", "flex", "sdpa"] if work.device.type == "cuda" else ["flash", "sdpa"]
    reasons = []
    for name in candidates if wanted == "auto" else [wanted]:
        if reason := obstacle(name, work):
            reasons.append(reason)
        elif reason := malfunction(name, work):
            reasons.append(reason)
            if wanted == "auto":
                warn(f"{reason}, so it is not used.")
        else:
            why = "; ".join(reasons) or ("the fastest here" if wanted == "auto" else "as asked")
            return name, f"{why}; checked against the plain formula"
    raise ValueError(f"The attention back end '{wanted}' is unavailable: {'; '.join(reasons)}.")


"""The two ways between (batch, length, ...) and the flat tokens that the blocks work on."""

from collections.abc import Sequence

import torch
from torch import Tensor


# What the blocks know of the sequences: their lengths, or with padding kept, which places of the grid are real.
Rows = Sequence[int] | Tensor


class Unpadding:
    """Drops the padding. Rows go longest first, so equal lengths are adjacent."""

    def __init__(self, real: Tensor, device: torch.device) -> None:
        self.shape, self._device, real = real.shape, device, real.cpu()
        self._lengths, self._order = real.sum(1).sort(descending=True, stable=True)
        self.rows: Rows = [length for length in self._lengths.tolist() if length]
        if not self.rows:
            raise ValueError("attention_mask is 0 everywhere, so there is nothing to encode.")
        self._index = to_device(torch.arange(real.numel()).view(self.shape)[self._order][real[self._order]], device)

    def flatten(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self._index)

    def restore(self, flat: Tensor) -> Tensor:
        """Padding comes back as zeros."""
        padded = flat.new_zeros(self.shape[0] * self.shape[1], flat.shape[1])
        return padded.index_copy_(0, self._index, flat).unflatten(0, self.shape)

    def first_tokens(self) -> Tensor:
        """Where each row begins among the flat tokens."""
        starts = (self._lengths.cumsum(0) - self._lengths).clamp(max=len(self._index) - 1)
        return to_device(starts[self._order.argsort()], self._device)


class Grid:
    """Keeps the padding, for tracers and for XLA, which cannot follow shapes that depend on values."""

    def __init__(self, real: Tensor, device: torch.device) -> None:
        self.rows = real.to(device)

    def flatten(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1)

    def restore(self, flat: Tensor) -> Tensor:
        return flat.reshape(self.rows.shape[0], self.rows.shape[1], flat.shape[1]) * self.rows[:, :, None]

    def first_tokens(self) -> Tensor:
        count, length = self.rows.shape
        return torch.arange(count, device=self.rows.device) * length + self.rows.int().argmax(1)


Layout = Unpadding | Grid


def layout_of(tokens: Tensor, attention_mask: Tensor | None) -> Layout:
    """`tokens` are ids or embeddings."""
    is_traced = torch.jit.is_tracing() or torch.compiler.is_exporting()
    if attention_mask is None:
        real = torch.ones(tokens.shape[:2], dtype=torch.bool)
    elif not is_traced and attention_mask.shape != tokens.shape[:2]:
        shapes = tuple(attention_mask.shape), tuple(tokens.shape[:2])
        raise ValueError(f"attention_mask has shape {shapes[0]}, but the input has {shapes[1]}.")
    else:
        real = attention_mask != 0
    return (Grid if is_traced or tokens.device.type == "xla" else Unpadding)(real, tokens.device)


"""MosaicBERT. It departs from BERT in these ways:

- There is no position table. Attention has an ALiBi bias, so any length works.
- The feed-forward layer is a gated linear unit.
- Padding is removed before the embeddings, and tokens stay flat, (tokens, hidden), to the end.
- In training, the last block's tail and the head run on the masked positions only.
- Under autocast, LayerNorm runs in the low precision too.

Modules are named so that parameters have the keys of the published checkpoints.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedModel
from transformers.activations import ACT2FN
from transformers.modeling_outputs import BaseModelOutput, BaseModelOutputWithPooling, MaskedLMOutput


IGNORED_LABEL = -100
_BUCKET = 128  # For compiled blocks, token counts are rounded up to a multiple of this.


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None


class LowPrecisionLayerNorm(nn.LayerNorm):
    """Autocast would run LayerNorm in fp32, which doubles its memory traffic."""

    def __init__(self, config: MosaicBertConfig) -> None:
        super().__init__(config.hidden_size, eps=config.layer_norm_eps)

    def forward(self, x: Tensor) -> Tensor:
        if (low := _autocast_dtype(x)) is None:
            return super().forward(x)
        with torch.autocast(x.device.type, enabled=False):
            return F.layer_norm(x.to(low), self.normalized_shape, self.weight.to(low), self.bias.to(low), self.eps)


class Embeddings(nn.Module):
    def __init__(self, config: MosaicBertConfig) -> None:
        super().__init__()
        self.word_embeddings = nn.Embedding(config.vocab_size, config.hidden_size, padding_idx=config.pad_token_id)
        self.token_type_embeddings = nn.Embedding(config.type_vocab_size, config.hidden_size)
        self.LayerNorm = LowPrecisionLayerNorm(config)
        self.dropout = config.hidden_dropout_prob

    def forward(self, words: Tensor, token_type_ids: Tensor | None) -> Tensor:
        table = self.token_type_embeddings
        x = words + (table.weight[0] if token_type_ids is None else table(token_type_ids))
        return dropout(self.LayerNorm(x), self.dropout if self.training else 0.0)


class Attention(nn.Module):
    def __init__(self, config: MosaicBertConfig) -> None:
        super().__init__()
        self.config = config
        width = config.hidden_size
        self.self = nn.ModuleDict({"Wqkv": nn.Linear(width, 3 * width)})
        self.output = nn.ModuleDict({"dense": nn.Linear(width, width), "LayerNorm": LowPrecisionLayerNorm(config)})

    def forward(self, x: Tensor, attend: Attend, positions: Tensor | None) -> Tensor:
        config = self.config
        heads = config.num_attention_heads
        qkv = project(self.self["Wqkv"], x).reshape(-1, 3, heads, config.hidden_size // heads)
        dropped = config.attention_probs_dropout_prob if self.training else 0.0
        context = attend(qkv, dropped).flatten(1)  # (tokens, hidden)
        if positions is not None:
            x, context = x.index_select(0, positions), context.index_select(0, positions)
        update = dropout(project(self.output["dense"], context), config.hidden_dropout_prob if self.training else 0.0)
        return self.output["LayerNorm"](x + update)


class GatedMlp(nn.Module):
    def __init__(self, config: MosaicBertConfig) -> None:
        super().__init__()
        self.gated_layers = nn.Linear(config.hidden_size, 2 * config.intermediate_size, bias=False)
        self.wo = nn.Linear(config.intermediate_size, config.hidden_size)
        self.layernorm = LowPrecisionLayerNorm(config)
        self.dropout = config.hidden_dropout_prob

    def forward(self, x: Tensor) -> Tensor:
        gate, value = project_halves(self.gated_layers, x)
        return self.layernorm(x + project(self.wo, gated_unit(gate, value, self.dropout if self.training else 0.0)))


class Block(nn.Module):
    def __init__(self, config: MosaicBertConfig) -> None:
        super().__init__()
        self.attention = Attention(config)
        self.mlp = GatedMlp(config)

    def forward(self, x: Tensor, attend: Attend, positions: Tensor | None) -> Tensor:
        """With `positions`, all tokens are attended to, but only those rows are computed further."""
        return self.mlp(self.attention(x, attend, positions))


def _run_block(block: nn.Module, x: Tensor, attend: Attend, positions: Tensor | None) -> Tensor:
    return block(x, attend, positions)


class Encoder(nn.Module):
    _gradient_checkpointing_func: Any  # Set by `gradient_checkpointing_enable`.

    def __init__(self, config: MosaicBertConfig) -> None:
        super().__init__()
        self.config = config
        self.layer = nn.ModuleList(Block(config) for _ in range(config.num_hidden_layers))
        self.gradient_checkpointing = False
        self.compiled_block: Callable[..., Tensor] | None = None  # One compiled function serves all blocks.

    def _attend(self, x: Tensor, lengths: Rows) -> Attend:
        config, heads = self.config, self.config.num_attention_heads
        if isinstance(lengths, Tensor):
            return on_grid(lengths, alibi_slopes(heads, x.device))
        dropped = config.attention_probs_dropout_prob if self.training else 0.0
        work = Workload(x.device, _autocast_dtype(x) or x.dtype, heads, config.hidden_size // heads, dropped)
        name = usable_backend(config.attention_backend, work)
        # A call for each length would be another graph for each batch.
        backend = sdpa_padded if name == "sdpa" and self.compiled_block else BACKENDS[name]
        return backend(lengths, alibi_slopes(heads, x.device))

    def forward(
        self, x: Tensor, lengths: Rows, positions: Tensor | None = None, keep_all: bool = False
    ) -> list[Tensor]:
        """The last block's output at `positions`, after the input and every other block's output if `keep_all`."""
        tokens, outputs = x.shape[0], (x if positions is None else positions).shape[0]
        if self.compiled_block and not isinstance(lengths, Tensor):
            x, lengths, positions = _bucketed(x, lengths, positions)
        attend, run, earlier = self._attend(x, lengths), self.compiled_block or _run_block, []
        for index, block in enumerate(self.layer, 1):
            if keep_all:
                earlier.append(x[:tokens])
            arguments = (block, x, attend, positions if index == len(self.layer) else None)
            if self.gradient_checkpointing and self.training:
                x = self._gradient_checkpointing_func(run, *arguments)
            else:
                x = run(*arguments)
        return [*earlier, x[:outputs] if self.compiled_block else x]


def _bucketed(x: Tensor, lengths: Sequence[int], positions: Tensor | None) -> tuple[Tensor, list[int], Tensor | None]:
    """Adds filler sequences and positions, whose results are thrown away.

    Shapes are then few, suit the kernels' tiles, and are never 0 or 1, for which the compiler makes special graphs.
    """
    filler, longest = -len(x) % _BUCKET, max(lengths)
    whole, rest = divmod(filler, longest)
    if positions is not None:
        positions = F.pad(positions, (0, -len(positions) % _BUCKET if len(positions) else _BUCKET))
    return F.pad(x, (0, 0, 0, filler)), [*lengths, *[longest] * whole, *[rest] * bool(rest)], positions


class MosaicBertPreTrainedModel(PreTrainedModel):
    config_class = MosaicBertConfig
    base_model_prefix = "bert"
    supports_gradient_checkpointing = True
    _no_split_modules: ClassVar = ["Block"]

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Linear | nn.Embedding):
            nn.init.normal_(module.weight, std=self.config.initializer_range)
        elif isinstance(module, nn.LayerNorm):
            nn.init.ones_(module.weight)
        if isinstance(module, nn.Linear | nn.LayerNorm) and module.bias is not None:
            nn.init.zeros_(module.bias)

    def _compile_blocks(self, enabled: bool) -> None:
        """Parameters and their names stay as they are."""
        compiled = torch.compile(_run_block, dynamic=True, fullgraph=True) if enabled else None
        self.base_model.encoder.compiled_block = compiled

    def _states_at(self, input_ids: Tensor, rows: Rows, positions: Tensor, types: Tensor | None = None) -> Tensor:
        """For the trainer, whose tokens are flat from the start: the final states at `positions`."""
        embeddings = self.base_model.embeddings
        return self.base_model.encoder(embeddings(embeddings.word_embeddings(input_ids), types), rows, positions)[-1]

    def _result(self, output: Any, return_dict: bool | None) -> Any:
        as_dict = self.config.return_dict if return_dict is None else return_dict
        return output if as_dict else output.to_tuple()


class MosaicBertModel(MosaicBertPreTrainedModel):
    """The encoder. Hidden states are zero at padding, and padding takes up no distance wherever it stands."""

    def __init__(self, config: MosaicBertConfig, add_pooling_layer: bool = False) -> None:
        super().__init__(config)
        self.embeddings = Embeddings(config)
        self.encoder = Encoder(config)
        width = config.hidden_size
        self.pooler: Any = nn.ModuleDict({"dense": nn.Linear(width, width)}) if add_pooling_layer else None
        self.post_init()

    def _pool(self, first_states: Tensor) -> Tensor:
        return torch.tanh(self.pooler["dense"](first_states))

    def get_input_embeddings(self) -> nn.Embedding:
        return self.embeddings.word_embeddings

    def set_input_embeddings(self, value: nn.Embedding) -> None:
        self.embeddings.word_embeddings = value

    def _embed(
        self,
        input_ids: Tensor | None,
        attention_mask: Tensor | None,
        token_type_ids: Tensor | None,
        inputs_embeds: Tensor | None,
    ) -> tuple[Tensor, Layout]:
        given = [tensor for tensor in (input_ids, inputs_embeds) if tensor is not None]
        if len(given) != 1:
            raise ValueError("Pass either input_ids or inputs_embeds.")
        layout = layout_of(given[0], attention_mask)
        flat = layout.flatten(given[0])
        words = flat if input_ids is None else self.embeddings.word_embeddings(flat)
        types = None if token_type_ids is None else layout.flatten(token_type_ids.expand(given[0].shape[:2]))
        return self.embeddings(words, types), layout

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> BaseModelOutput:
        keep_all = wants_hidden_states(self.config, output_attentions, output_hidden_states)
        x, layout = self._embed(input_ids, attention_mask, token_type_ids, inputs_embeds)
        flat = self.encoder(x, layout.rows, keep_all=keep_all)
        states = tuple(map(layout.restore, flat))
        fields = {"last_hidden_state": states[-1], "hidden_states": states if keep_all else None}
        if self.pooler is None:
            return self._result(BaseModelOutput(**fields), return_dict)
        pooled = self._pool(flat[-1][layout.first_tokens()])
        return self._result(BaseModelOutputWithPooling(pooler_output=pooled, **fields), return_dict)


def wants_hidden_states(config: MosaicBertConfig, attentions: bool | None, hidden_states: bool | None) -> bool:
    if attentions:
        raise ValueError("output_attentions is not available: MosaicBERT's kernels never form the attention matrix.")
    return config.output_hidden_states if hidden_states is None else hidden_states


class MaskedLMHead(nn.Module):
    def __init__(self, config: MosaicBertConfig) -> None:
        super().__init__()
        self.config = config
        dense = nn.Linear(config.hidden_size, config.hidden_size)
        self.transform = nn.ModuleDict({"dense": dense, "LayerNorm": LowPrecisionLayerNorm(config)})
        self.activation = ACT2FN[config.hidden_act]
        self.decoder = nn.Linear(config.hidden_size, config.vocab_size)

    def _decoder_inputs(self, states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        states = self.transform["LayerNorm"](self.activation(self.transform["dense"](states)))
        return states, self.decoder.weight, self.decoder.bias

    @property
    def _vocab(self) -> int:
        return self.config.real_vocab_size or self.config.vocab_size

    def forward(self, states: Tensor) -> Tensor:
        return decoder_logits(*self._decoder_inputs(states), self._vocab)

    def loss(self, states: Tensor, targets: Tensor) -> Tensor:
        """The mean cross-entropy, or 0 when there is no target."""
        return decoder_loss(*self._decoder_inputs(states), targets, self._vocab) / max(len(targets), 1)


class MosaicBertForMaskedLM(MosaicBertPreTrainedModel):
    """In training mode, a call with `labels` returns the loss and no logits, which is where the speed comes from."""

    # transformers 5 reads this as a mapping, and transformers 4 as the list of its keys.
    _tied_weights_keys: ClassVar = {"cls.predictions.decoder.weight": "bert.embeddings.word_embeddings.weight"}

    def __init__(self, config: MosaicBertConfig) -> None:
        super().__init__(config)
        self.bert = MosaicBertModel(config)
        self.cls = nn.ModuleDict({"predictions": MaskedLMHead(config)})
        self.post_init()

    @property
    def _head(self) -> Any:
        return self.cls["predictions"]

    def get_output_embeddings(self) -> nn.Linear:
        return self._head.decoder

    def set_output_embeddings(self, value: nn.Linear) -> None:
        self._head.decoder = value

    def resize_token_embeddings(self, new_num_tokens: int | None = None, *args: Any, **kwargs: Any) -> nn.Embedding:
        table = super().resize_token_embeddings(new_num_tokens, *args, **kwargs)
        if new_num_tokens is not None:  # Added tokens must not be mistaken for the table's padding.
            self.config.real_vocab_size = new_num_tokens
        return table

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> MaskedLMOutput:
        keep_all = wants_hidden_states(self.config, output_attentions, output_hidden_states)
        x, layout = self.bert._embed(input_ids, attention_mask, token_type_ids, inputs_embeds)
        if labels is not None:
            labels = layout.flatten(labels)
            positions = (labels != IGNORED_LABEL).nonzero().squeeze(1)
            if self.training and not keep_all:
                masked = self.bert.encoder(x, layout.rows, positions)[-1]
                return self._result(MaskedLMOutput(loss=self._head.loss(masked, labels[positions])), return_dict)
        states = self.bert.encoder(x, layout.rows, keep_all=keep_all)
        output = MaskedLMOutput(
            loss=None if labels is None else self._head.loss(states[-1][positions], labels[positions]),
            logits=None if labels is not None and self.training else self._head(layout.restore(states[-1])),
            hidden_states=tuple(layout.restore(flat) for flat in states) if keep_all else None,
        )
        return self._result(output, return_dict)


"""MosaicBERT with the heads for fine-tuning. They take and give what BERT's do."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F
from transformers.modeling_outputs import QuestionAnsweringModelOutput, SequenceClassifierOutput, TokenClassifierOutput



def _dropout(config: MosaicBertConfig) -> nn.Dropout:
    rate = getattr(config, "classifier_dropout", None)
    return nn.Dropout(config.hidden_dropout_prob if rate is None else rate)


def sequence_loss(logits: Tensor, labels: Tensor, problem_type: str | None) -> Tensor:
    """The mean over rows. With no `problem_type`, it is told from the labels, as transformers does."""
    if problem_type == "regression" or (problem_type is None and logits.shape[1] == 1):
        return F.mse_loss(logits.float(), labels.float().view_as(logits))
    if problem_type == "multi_label_classification" or (problem_type is None and labels.is_floating_point()):
        return F.binary_cross_entropy_with_logits(logits.float(), labels.float())
    return F.cross_entropy(logits.float(), labels.view(-1))


class MosaicBertForSequenceClassification(MosaicBertPreTrainedModel):
    """It reads each row's first token, so the last block's tail runs on that token alone."""

    def __init__(self, config: MosaicBertConfig) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels
        self.bert = MosaicBertModel(config, add_pooling_layer=True)
        self.dropout = _dropout(config)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)
        self.post_init()

    def _head(self, states: Tensor) -> Tensor:
        return self.classifier(self.dropout(self.bert._pool(states)))

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> SequenceClassifierOutput:
        keep_all = wants_hidden_states(self.config, output_attentions, output_hidden_states)
        x, layout = self.bert._embed(input_ids, attention_mask, token_type_ids, inputs_embeds)
        first = layout.first_tokens()
        states = self.bert.encoder(x, layout.rows, None if keep_all else first, keep_all)
        logits = self._head(states[-1][first] if keep_all else states[-1])
        output = SequenceClassifierOutput(
            loss=None if labels is None else sequence_loss(logits, labels, self.config.problem_type),
            logits=logits,
            hidden_states=tuple(map(layout.restore, states)) if keep_all else None,
        )
        return self._result(output, return_dict)


class MosaicBertForTokenClassification(MosaicBertPreTrainedModel):
    def __init__(self, config: MosaicBertConfig) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels
        self.bert = MosaicBertModel(config)
        self.dropout = _dropout(config)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)
        self.post_init()

    def _head(self, states: Tensor) -> Tensor:
        return self.classifier(self.dropout(states))

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> TokenClassifierOutput:
        inputs = (input_ids, attention_mask, token_type_ids, inputs_embeds, output_attentions, output_hidden_states)
        encoded = self.bert(*inputs, return_dict=True)
        logits = self._head(encoded.last_hidden_state)
        loss = None if labels is None else F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())
        return self._result(TokenClassifierOutput(loss, logits, encoded.hidden_states), return_dict)


class MosaicBertForQuestionAnswering(MosaicBertPreTrainedModel):
    def __init__(self, config: MosaicBertConfig) -> None:
        super().__init__(config)
        self.bert = MosaicBertModel(config)
        self.qa_outputs = nn.Linear(config.hidden_size, 2)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        start_positions: Tensor | None = None,
        end_positions: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> QuestionAnsweringModelOutput:
        inputs = (input_ids, attention_mask, token_type_ids, inputs_embeds, output_attentions, output_hidden_states)
        encoded = self.bert(*inputs, return_dict=True)
        starts, ends = (logits.contiguous() for logits in self.qa_outputs(encoded.last_hidden_state).unbind(2))
        loss: Any = None
        if start_positions is not None and end_positions is not None:
            beyond = starts.shape[1]  # An answer outside this window does not count.
            loss = sum(
                F.cross_entropy(logits.float(), places.view(-1).clamp(0, beyond), ignore_index=beyond) / 2
                for logits, places in ((starts, start_positions), (ends, end_positions))
            )
        return self._result(QuestionAnsweringModelOutput(loss, starts, ends, encoded.hidden_states), return_dict)
