"""ALiBi self-attention over flat tokens.

A back end is a function `(lengths, slopes) -> attend`. It is called once a forward pass, and builds its indices
from host integers, so nothing waits for the device. Each block then calls `attend(qkv, dropout)`, which takes
(tokens, 3, heads, size) and gives (tokens, heads, size). A token attends to its own sequence only, with a bias of
`-slope * distance`.
"""

import contextlib
import functools
import importlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .ops import dropout as drop
from .products import is_emulated

Attend = Callable[[Tensor, float], Tensor]
Backend = Callable[[Sequence[int], Tensor], Attend]

FLEX_BLOCK = 128
_HIDDEN = -3e4  # The bias of a padding key. It is finite in fp16.
_LONGEST_BY_PRODUCTS = 512
_FEWEST_SCORES_BY_PRODUCTS = 1 << 15  # For each head.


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


def _without_autocast(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    return torch.autocast(x.device.type, enabled=False) if x.is_cpu or x.is_cuda else contextlib.nullcontext()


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


def _by_products(run: Tensor, bias: Tensor, dropout: float) -> Tensor:
    """The formula as it is written. `run` is (rows, length, 3, heads, size)."""
    q, k, v = run.permute(2, 0, 3, 1, 4).contiguous().unbind()
    scores = (q * q.shape[-1] ** -0.5 @ k.mT).add_(bias)
    return drop(scores.softmax(-1), dropout) @ v


def sdpa_by_length(lengths: Sequence[int], slopes: Tensor) -> Attend:
    """One call for each run of equally long sequences, with no padding at all.

    A CPU's fused kernel is slow in bf16. Plain bf16 products are three times as fast, but keep the attention matrix,
    and each new shape costs a compilation. Long sequences and small runs therefore take the fused kernel in fp32.
    """
    runs = [(length, len(list(run))) for length, run in itertools.groupby(lengths)]
    bias = functools.cache(_bias(max(lengths), slopes).to)

    def attend(qkv: Tensor, dropout: float) -> Tensor:
        contexts, is_cpu_bf16 = [], qkv.is_cpu and qkv.dtype == torch.bfloat16
        has_products = is_cpu_bf16 and not is_emulated(qkv)
        for (length, count), flat in zip(runs, qkv.split([length * count for length, count in runs]), strict=True):
            run = flat.unflatten(0, (count, length))
            with _without_autocast(qkv):
                if has_products and length <= _LONGEST_BY_PRODUCTS and count * length**2 >= _FEWEST_SCORES_BY_PRODUCTS:
                    context = _by_products(run, bias(run.dtype)[:, :, :length, :length], dropout)
                else:
                    q, k, v = _heads_first(run.float() if is_cpu_bf16 else run)
                    context = F.scaled_dot_product_attention(q, k, v, bias(q.dtype)[:, :, :length, :length], dropout)
            contexts.append(context.transpose(1, 2).flatten(0, 1).to(qkv.dtype))
        return contexts[0] if len(contexts) == 1 else torch.cat(contexts)

    return attend


def sdpa_padded(lengths: Sequence[int], slopes: Tensor) -> Attend:
    """One call on a padded grid. Each row has its own bias, which also hides the row's padding."""
    rows, longest = len(lengths), -(-max(lengths) // 8) * 8  # Fused kernels want multiples of 8.
    real = torch.arange(longest) < torch.tensor(lengths)[:, None]
    slots = to_device(torch.cat([torch.arange(n) + row * longest for row, n in enumerate(lengths)]), slopes.device)

    @functools.cache
    def bias(dtype: torch.dtype) -> Tensor:
        """(rows, heads, longest, longest), which all blocks share."""
        return torch.where(to_device(real, slopes.device)[:, None, None], _bias(longest, slopes).to(dtype), _HIDDEN)

    def attend(qkv: Tensor, dropout: float) -> Tensor:
        grid = qkv.new_zeros(rows * longest, *qkv.shape[1:]).index_copy_(0, slots, qkv)
        q, k, v = _heads_first(grid.unflatten(0, (rows, longest)))
        context = F.scaled_dot_product_attention(q, k, v, bias(q.dtype), dropout)
        return context.transpose(1, 2).flatten(0, 1).index_select(0, slots)

    return attend


def sdpa(lengths: Sequence[int], slopes: Tensor) -> Attend:
    # On a CPU arithmetic is dear and calls are cheap. On a GPU it is the other way round.
    return (sdpa_by_length if slopes.device.type == "cpu" else sdpa_padded)(lengths, slopes)


def on_grid(real: Tensor, slopes: Tensor) -> Attend:
    """For tokens that still have their padding, where `real` is (rows, length). No shape depends on a value."""
    position = real.to(slopes.dtype).cumsum(1)
    distance = (position[:, :, None] - position[:, None]).abs()
    bias = (-slopes[:, None, None] * distance[:, None]).masked_fill(~real[:, None, None], _HIDDEN)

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


def with_any_rows(x: Tensor) -> Tensor:
    """The same tensor, marked so that one compiled graph serves any number of rows, and no other size varies.

    It is no view any more, since a view would tie the graph to the shape of the tensor that it is a view of.
    """
    x = torch.ops.aten._unsafe_view(x.contiguous(), x.shape)
    torch._dynamo.mark_dynamic(x, 0)
    torch._dynamo.mark_static(x, [*range(1, x.ndim)])
    return x


def _flex_kernel(qkv: Tensor, slopes: Tensor, mask: Any) -> Tensor:
    from torch.nn.attention.flex_attention import flex_attention

    def alibi(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return score - slopes[head] * (query - key).abs()

    q, k, v = _heads_first(qkv[None])
    context: Any = flex_attention(q, k, v, score_mod=alibi, block_mask=mask)
    return context[0].transpose(0, 1)


@functools.cache
def _compiled_flex_kernel() -> Any:
    return torch.compile(_flex_kernel, dynamic=True, fullgraph=True)


def flex(lengths: Sequence[int], slopes: Tensor) -> Attend:
    """All tokens as one long sequence, with a mask at the boundaries. On a CPU it is slow, and serves for tests."""
    mask = flex_block_mask(lengths, slopes.device)

    def attend(qkv: Tensor, dropout: float) -> Tensor:
        with _without_autocast(qkv):  # So that the check and the run share their graphs.
            if not qkv.is_cuda or torch.compiler.is_compiling():
                return _flex_kernel(qkv, slopes, mask)
            torch._dynamo.mark_static(slopes)
            return _compiled_flex_kernel()(with_any_rows(qkv), slopes, mask)

    return attend


BACKENDS: dict[str, Backend] = {"flash": flash, "flex": flex, "sdpa": sdpa}
