"""ALiBi self-attention over flat tokens.

Every back end is a function `(qkv, layout, dropout) -> context`, where `qkv` is (tokens, 3, heads, size) and
`context` is (tokens, heads, size). A token attends to its own sequence only, with a bias of `-slope * distance`.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F


def alibi_slopes(heads: int) -> list[float]:
    """2^-1 ... 2^-8 for 8 heads. Heads beyond a power of two take the slopes that lie between those."""
    whole = 1 << (heads.bit_length() - 1)
    exponents = [i + 1.0 for i in range(whole)] + [i + 0.5 for i in range(heads - whole)]
    return [2 ** (-8 * exponent / whole) for exponent in exponents]


class Layout:
    """How flat tokens divide into sequences. Built from host integers, so that nothing waits for the device.

    One layout serves all blocks of a forward pass, and they share the tensors that it makes.
    """

    def __init__(self, lengths: Sequence[int], heads: int, device: torch.device) -> None:
        self.lengths = list(lengths)
        self.longest = max(self.lengths)
        self.device = device
        self.slopes = self._to_device(torch.tensor(alibi_slopes(heads), dtype=torch.float32))

    def _to_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, non_blocking=True)

    @functools.cached_property
    def boundaries(self) -> Tensor:
        return self._to_device(torch.tensor([0, *itertools.accumulate(self.lengths)], dtype=torch.int32))

    @functools.cached_property
    def slots(self) -> Tensor:
        """Where each token sits in a flattened (sequences, longest) grid."""
        rows = [torch.arange(length) + row * self.longest for row, length in enumerate(self.lengths)]
        return self._to_device(torch.cat(rows))

    @functools.cached_property
    def bias(self) -> Tensor:
        """(1, heads, longest, longest): a shorter sequence uses its top left corner."""
        position = torch.arange(self.longest, device=self.device)
        return -self.slopes.view(1, -1, 1, 1) * (position[:, None] - position).abs()


Backend = Callable[[Tensor, Layout, float], Tensor]


def flash(qkv: Tensor, layout: Layout, dropout: float) -> Tensor:
    from flash_attn import flash_attn_varlen_qkvpacked_func

    return flash_attn_varlen_qkvpacked_func(
        qkv, layout.boundaries, layout.longest, dropout_p=dropout, alibi_slopes=layout.slopes
    )


def sdpa(qkv: Tensor, layout: Layout, dropout: float) -> Tensor:
    # On a CPU arithmetic is dear and calls are cheap. On a GPU it is the other way round.
    return (sdpa_by_length if qkv.device.type == "cpu" else sdpa_padded)(qkv, layout, dropout)


def sdpa_by_length(qkv: Tensor, layout: Layout, dropout: float) -> Tensor:
    """One call for each run of equally long sequences, with no padding at all."""
    runs = [(length, len(list(run))) for length, run in itertools.groupby(layout.lengths)]
    bias = layout.bias.to(qkv.dtype)
    contexts = []
    for (length, count), run in zip(runs, qkv.split([length * count for length, count in runs]), strict=True):
        # Each is (count, heads, length, size).
        q, k, v = (part.transpose(1, 2) for part in run.unflatten(0, (count, length)).unbind(2))
        context = F.scaled_dot_product_attention(q, k, v, bias[:, :, :length, :length], dropout)
        contexts.append(context.transpose(1, 2).flatten(0, 1))
    return contexts[0] if len(contexts) == 1 else torch.cat(contexts)


def sdpa_padded(qkv: Tensor, layout: Layout, dropout: float) -> Tensor:
    """One call on a padded grid.

    Masking the padding through the bias would need a bias per sequence. Instead q and k get extra channels whose
    product is 0 for a real key and hugely negative for padding, so all sequences share one bias.
    """
    _, _, heads, size = qkv.shape
    rows = len(layout.lengths)
    grid = qkv.new_zeros(rows * layout.longest, 3, heads, size + 8)  # Fused kernels want a multiple of 8.
    grid[:, 1, :, size] = -1024
    tokens = F.pad(qkv, (0, 8))
    tokens[:, 0, :, size] = 64
    grid = grid.index_copy(0, layout.slots, tokens)
    q, k, v = (part.transpose(1, 2) for part in grid.unflatten(0, (rows, layout.longest)).unbind(2))
    context = F.scaled_dot_product_attention(q, k, v, layout.bias.to(qkv.dtype), dropout, scale=size**-0.5)
    return context[..., :size].transpose(1, 2).flatten(0, 1).index_select(0, layout.slots)


BACKENDS: dict[str, Backend] = {"flash": flash, "sdpa": sdpa}


def _flash_obstacle(device: torch.device, dtype: torch.dtype, head_size: int) -> str | None:
    if device.type != "cuda":
        return f"flash-attn needs a CUDA GPU, and the device is {device.type}"
    if dtype not in (torch.float16, torch.bfloat16):
        return f"flash-attn needs fp16 or bf16, and the precision is {dtype}"
    if head_size > 256:
        return f"flash-attn takes heads of up to 256 channels, and these have {head_size}"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "flash-attn needs an Ampere or newer GPU"
    try:
        import flash_attn
    except ImportError as error:
        return f"flash-attn does not import ({error}); it is the package's `flash` extra"
    if tuple(int(part) for part in flash_attn.__version__.split(".")[:2]) < (2, 4):
        return f"flash-attn {flash_attn.__version__} has no ALiBi, which came with 2.4"
    return None


@functools.cache
def choose_backend(wanted: str, device: torch.device, dtype: torch.dtype, head_size: int) -> tuple[str, str]:
    """The name of the back end to use, and the reason. Raises `ValueError` if `wanted` cannot run."""
    if wanted not in ("auto", *BACKENDS):
        raise ValueError(f"There is no attention back end '{wanted}'. Use auto, {' or '.join(BACKENDS)}.")
    if wanted == "sdpa":
        return "sdpa", "as asked"
    obstacle = _flash_obstacle(device, dtype, head_size)
    if obstacle is None:
        return "flash", "as asked" if wanted == "flash" else "flash-attn is installed and suits this GPU and precision"
    if wanted == "flash":
        raise ValueError(f"The attention back end 'flash' is unavailable: {obstacle}.")
    return "sdpa", obstacle
