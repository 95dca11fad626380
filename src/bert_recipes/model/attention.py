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
