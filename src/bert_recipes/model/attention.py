"""Self-attention over flat tokens.

A back end is a function `(lengths, slopes, window) -> attend`. It is called once a forward pass for each window, and
builds its indices from host integers, so nothing waits for the device. Each block then calls `attend(qkv, dropout)`.
The queries, the keys, the values and the result are each (tokens, heads, size). A token attends to the part of its own
sequence that is within the window, with ALiBi's bias of `-slope * distance`. Without ALiBi, `slopes` is empty.
"""

import contextlib
import functools
import importlib
import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


class Window(NamedTuple):
    """How many tokens to its left and to its right a token sees. With 0 to the right, attention is causal."""

    left: int | None = None  # None sets no limit.
    right: int | None = None


WHOLE = Window()
QKV = Sequence[Tensor]  # They are three tensors, since stacking them would copy the values, and all gradients.
Attend = Callable[[QKV, float], Tensor]
Backend = Callable[[Sequence[int], Tensor, Window], Attend]

FLEX_BLOCK = 128  # FlexAttention works on square tiles of this many tokens a side.
# With wider tiles of keys, or with 64-bit integers in the mask and the bias, the forward kernel spills registers.
_FLEX_OPTIONS: Any = {"fwd_BLOCK_N": 64}
HIDDEN_SCORE = -3e4  # It hides a key from the softmax, and is still finite in fp16.


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies a host tensor to `device` without waiting for the work that is queued there."""
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def _published_slopes(heads: int) -> list[float]:
    """Returns 2^-1 ... 2^-8 for 8 heads. Heads beyond a power of two get the slopes in between."""
    power_of_two = 1 << (heads.bit_length() - 1)
    exponents = [i + 1.0 for i in range(power_of_two)] + [i + 0.5 for i in range(heads - power_of_two)]
    return [2 ** (-8 * exponent / power_of_two) for exponent in exponents]


def alibi_slopes(heads: int, device: torch.device, stated: Sequence[float] | None = None) -> Tensor:
    """Returns each head's slope, or none at all. `stated` is the config's `alibi_slopes`."""
    if stated is None:
        slopes = _published_slopes(heads)
    elif not any(stated):
        return torch.empty(0, device=device)
    elif len(stated) == heads:
        slopes = [*stated]
    else:
        first, last = stated
        slopes = [first * (last / first) ** (head / max(heads - 1, 1)) for head in range(heads)]
    return to_device(torch.tensor(slopes, dtype=torch.float32), device)


def bias_at(offsets: Tensor, slopes: Tensor, window: Window) -> Tensor:
    """Turns each key's offset from its query, (rows, 1, queries, keys), into a bias for each head, or for all."""
    bias = -slopes.view(1, -1, 1, 1) * offsets.abs() if slopes.numel() else torch.zeros_like(offsets).float()
    if window.left is not None:
        bias = bias.masked_fill(offsets < -window.left, HIDDEN_SCORE)
    if window.right is not None:
        bias = bias.masked_fill(offsets > window.right, HIDDEN_SCORE)
    return bias


def bias_matrix(length: int, slopes: Tensor, window: Window) -> Tensor:
    """Returns the bias, of shape (1, heads, length, length). A shorter sequence uses its top left corner."""
    position = torch.arange(length, device=slopes.device)
    return bias_at((position - position[:, None])[None, None], slopes, window)


def without_autocast(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    return torch.autocast(x.device.type, enabled=False) if x.is_cpu or x.is_cuda else contextlib.nullcontext()


def heads_first(qkv: QKV, rows: Any = 1) -> list[Tensor]:
    """Views each (rows * length, heads, size) as (rows, heads, length, size)."""
    return [part.reshape(rows, -1, part.shape[1], part.shape[2]).transpose(1, 2) for part in qkv]


def split_tokens(qkv: QKV, tokens: Sequence[int]) -> list[QKV]:
    """Cuts the tokens into runs. A single run is not cut, which spares its gradient a copy."""
    return [qkv] if len(tokens) == 1 else [*zip(*(part.split(list(tokens)) for part in qkv), strict=True)]


def textbook(lengths: Sequence[int], slopes: Tensor, window: Window = WHOLE) -> Attend:
    """Computes attention by its definition, without dropout. The kernels are checked against this."""

    def attend(qkv: QKV, dropout: float) -> Tensor:
        contexts = []
        for sequence in split_tokens(qkv, lengths):
            q, k, v = heads_first(sequence)  # Each is (1, heads, length, size).
            scores = q @ k.mT / q.shape[-1] ** 0.5 + bias_matrix(q.shape[2], slopes, window)
            contexts.append((scores.softmax(-1) @ v)[0].transpose(0, 1))  # (length, heads, size)
        return torch.cat(contexts)

    return attend


def _flash_arguments(lengths: Sequence[int], device: torch.device) -> tuple[Tensor, Tensor, int, int]:
    """Returns the sequences' boundaries and the longest length, for the queries and for the keys."""
    boundaries = to_device(torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32), device)
    return boundaries, boundaries, max(lengths), max(lengths)


def _window_size(window: Window) -> tuple[int, ...]:
    return tuple(-1 if side is None else side for side in window)


def varlen(lengths: Sequence[int], slopes: Tensor, window: Window = WHOLE) -> Attend:
    """Calls the FlashAttention that PyTorch has built in, which takes neither ALiBi nor dropout."""
    kernel = importlib.import_module("torch.nn.attention.varlen").varlen_attn
    sequences = _flash_arguments(lengths, slopes.device)
    return lambda qkv, dropout: kernel(*qkv, *sequences, window_size=_window_size(window))


def flash(lengths: Sequence[int], slopes: Tensor, window: Window = WHOLE) -> Attend:
    """Calls flash-attn's kernel for sequences of different lengths, which has ALiBi built in."""
    # transformers would take an import statement for a requirement of the exported model.
    kernel = importlib.import_module("flash_attn").flash_attn_varlen_func
    sequences = _flash_arguments(lengths, slopes.device)
    options = {"window_size": _window_size(window), "alibi_slopes": slopes if slopes.numel() else None}
    return lambda qkv, dropout: kernel(*qkv, *sequences, dropout_p=dropout, **options)


def sdpa_padded(lengths: Sequence[int], slopes: Tensor, window: Window = WHOLE) -> Attend:
    """Pads the sequences to one length and makes one call. Each row has its own bias, which also hides its padding."""
    rows = len(lengths)
    longest = -(-max(lengths) // 8) * 8  # Fused kernels want a multiple of 8.
    real = torch.arange(longest) < torch.tensor(lengths)[:, None]  # (rows, longest)
    # This is where each token lies in the flattened grid.
    slots = to_device(torch.cat([torch.arange(n) + row * longest for row, n in enumerate(lengths)]), slopes.device)

    @functools.cache
    def bias(dtype: torch.dtype) -> Tensor:
        """Returns the bias that all blocks share, of shape (rows, heads, longest, longest)."""
        is_real_key = to_device(real, slopes.device)[:, None, None]  # (rows, 1, 1, longest)
        return torch.where(is_real_key, bias_matrix(longest, slopes, window).to(dtype), HIDDEN_SCORE)

    def attend(qkv: QKV, dropout: float) -> Tensor:
        # (tokens, heads, size) -> (rows * longest, heads, size) -> (rows, heads, longest, size)
        grids = [part.new_zeros(rows * longest, *part.shape[1:]).index_copy_(0, slots, part) for part in qkv]
        q, k, v = heads_first(grids, rows)
        context = F.scaled_dot_product_attention(q, k, v, bias(q.dtype), dropout)
        # (rows, heads, longest, size) -> (rows * longest, heads, size) -> (tokens, heads, size)
        return context.transpose(1, 2).flatten(0, 1).index_select(0, slots)

    return attend


def offsets_on_grid(real: Tensor) -> Tensor:
    """Returns how far each key is to the right of each query: (rows, queries, keys). Padding takes up no distance."""
    position = real.float().cumsum(1)
    return position[:, None] - position[:, :, None]


def on_grid(real: Tensor, slopes: Tensor, window: Window = WHOLE) -> Attend:
    """Attends over tokens that still have their padding. No shape depends on a value, so it can be traced.

    `real` is (rows, length), and is False at padding.
    """
    # The bias is (rows, heads, length, length).
    bias = bias_at(offsets_on_grid(real)[:, None], slopes, window).masked_fill(~real[:, None, None], HIDDEN_SCORE)

    def attend(qkv: QKV, dropout: float) -> Tensor:
        q, k, v = heads_first(qkv, real.shape[0])
        context = F.scaled_dot_product_attention(q, k, v, bias.to(q.dtype), dropout)
        return context.transpose(1, 2).flatten(0, 1)  # (rows * length, heads, size)

    return attend


def places_in_sequences(lengths: Sequence[int], device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns for each token how many of its sequence come before it, and how many after it.

    They are worked out on `device`, since a GPU would stand idle while the host went through the tokens.
    """
    tokens = sum(lengths)
    counts = to_device(torch.tensor(lengths), device)
    owner = torch.repeat_interleave(counts, output_size=tokens)  # The sequence that each token belongs to.
    after = counts.cumsum(0)[owner] - 1 - torch.arange(tokens, device=device)
    return counts[owner] - 1 - after, after


def flex_block_mask(lengths: Sequence[int], device: torch.device, window: Window = WHOLE) -> "BlockMask":
    """Finds the tiles of the tokens x tokens matrix in which a query sees a key, without forming the matrix.

    Each query's range of keys is data, so one compiled kernel serves all lengths and windows.
    """
    from torch.nn.attention.flex_attention import BlockMask

    tokens = sum(lengths)
    tiles = -(-tokens // FLEX_BLOCK)
    before, after = places_in_sequences(lengths, device)
    queries, all_tiles = torch.arange(tokens, device=device), torch.arange(tiles, device=device)
    first_key = queries - (before if window.left is None else before.clamp(max=window.left))
    last_key = queries + (after if window.right is None else after.clamp(max=window.right))
    # A tile of queries needs the keys from its first query's first to its last query's last.
    tile_starts = all_tiles * FLEX_BLOCK
    tile_ends = (tile_starts + FLEX_BLOCK).clamp(max=tokens)
    first_key_tile = first_key[tile_starts] // FLEX_BLOCK
    key_tile_counts = last_key[tile_ends - 1] // FLEX_BLOCK - first_key_tile + 1  # (tiles,)
    key_tiles = (first_key_tile[:, None] + all_tiles) % tiles  # (tiles, tiles), with the needed ones first
    first, last = (F.pad(keys.int(), (0, tiles * FLEX_BLOCK - tokens)) for keys in (first_key, last_key))
    return BlockMask.from_kv_blocks(
        key_tile_counts.int()[None, None],  # The two new axes are for the batch and the heads.
        key_tiles.int()[None, None],
        BLOCK_SIZE=FLEX_BLOCK,
        mask_mod=lambda batch, head, query, key: (first[query] <= key) & (key <= last[query]),
        seq_lengths=(tokens, tokens),
    )


def with_any_rows(x: Tensor) -> Tensor:
    """Marks `x` so that one compiled graph serves any number of rows, while its other sizes stay fixed.

    The result does not count as a view, since a view would tie the graph to the shape of its base tensor.
    """
    x = torch.ops.aten._unsafe_view(x.contiguous(), x.shape)
    torch._dynamo.mark_dynamic(x, 0)
    torch._dynamo.mark_static(x, [*range(1, x.ndim)])
    return x


def _flex_kernel(qkv: QKV, slopes: Tensor, mask: "BlockMask") -> Tensor:
    from torch.nn.attention.flex_attention import flex_attention

    def alibi(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return score - slopes[head] * (query.float() - key.float()).abs()

    q, k, v = heads_first(qkv)  # Each is (1, heads, tokens, size).
    context: Any = flex_attention(q, k, v, alibi if slopes.numel() else None, mask, kernel_options=_FLEX_OPTIONS)
    return context[0].transpose(0, 1)  # (tokens, heads, size)


@functools.cache
def _compiled_flex_kernel() -> Callable[..., Tensor]:
    return torch.compile(_flex_kernel, dynamic=True, fullgraph=True)


def flex(lengths: Sequence[int], slopes: Tensor, window: Window = WHOLE) -> Attend:
    """Treats all tokens as one long sequence, masked at the boundaries. On a CPU it is slow, and only tests use it."""
    mask = flex_block_mask(lengths, slopes.device, window)

    def attend(qkv: QKV, dropout: float) -> Tensor:
        with without_autocast(slopes):  # The self-test and the run can then share their compiled graphs.
            if not slopes.is_cuda or torch.compiler.is_compiling():
                return _flex_kernel(qkv, slopes, mask)
            torch._dynamo.mark_static(slopes)
            return _compiled_flex_kernel()([*map(with_any_rows, qkv)], slopes, mask)

    return attend
