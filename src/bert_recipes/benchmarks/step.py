"""Real tokens a second over forward, backward and optimizer, for our models and their peers on the same batches.

It needs only torch and transformers: `PYTHONPATH=src python -m bert_recipes.cli.benchmark step`.
"""

import copy
import os
import platform
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from bert_recipes.benchmarks import Case, Row, ratios, spread
from bert_recipes.console import notice
from bert_recipes.data.batch import Batch
from bert_recipes.encoders import modernbert
from bert_recipes.encoders.interface import HEADS, adapt_to_cpu_bf16, autocast
from bert_recipes.encoders.mosaic import MosaicEncoder
from bert_recipes.model import MosaicBertConfig, MosaicBertForMaskedLM
from bert_recipes.model.attention import to_device
from bert_recipes.model.backends import Workload, verified_backend
from bert_recipes.model.cpu import HAS_ONEDNN, is_emulated, onednn_linear, product
from bert_recipes.model.modeling import IGNORED_LABEL
from bert_recipes.training.hardware.cards import DTYPES, automatic_precision, prepare_gpu
from bert_recipes.training.hardware.memory import PeakTracker, keep_freed_memory

VOCAB = 30522
MASK_RATE = 0.3
_MEDIAN_LENGTH, _LENGTH_SIGMA = 270, 1.05  # Of C4's documents, which are about log-normal.
# The options of the encoder recipes, which are not read from them since this runs without OmegaConf.
ENCODER: dict[str, Any] = {
    **modernbert.OUR_OPTIONS,
    "layer_windows": [0, 4, 4],
    "rope_theta": 10000,
    "local_rope_theta": 100,
    "hidden_dropout_prob": 0.0,
    "layer_norm_eps": 1e-5,
    "classifier_pooling": "mean",
    "classifier_transform": True,
}
_PEERS = {"over_stock": "stock_bert", "over_modernbert": "modernbert"}
GPU_STEPS_PER_ROUND = 10  # So that the host can run ahead of the device, as it does in training.


def describe_machine(device: torch.device) -> Row:
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
    cpu = names[0].partition(":")[2].strip() if names else platform.processor()
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else cpu,
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "threads": torch.get_num_threads(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "torch": str(torch.__version__),
        "transformers": transformers.__version__,
    }


def make_batch(case: Case, seed: int) -> dict[str, Tensor]:
    """Returns a batch that is padded to its longest row, as a collator would."""
    generator = torch.Generator().manual_seed(seed)
    drawn = _MEDIAN_LENGTH * (_LENGTH_SIGMA * torch.randn(case.batch, generator=generator)).exp()
    lengths = drawn.clamp(case.length if case.full_rows else 3, case.length).long().sort(descending=True).values
    real = torch.arange(int(lengths[0])) < lengths[:, None]
    ids = torch.randint(1000, VOCAB, real.shape, generator=generator) * real
    masked = (torch.rand(real.shape, generator=generator) < MASK_RATE) & real
    return {"input_ids": ids, "attention_mask": real.long(), "labels": torch.where(masked, ids, IGNORED_LABEL)}


def useful_flops(case: Case, batch: dict[str, Tensor]) -> float:
    """Counts our models' matrix products, forward and backward, without padding, recomputation or unmasked outputs."""
    lengths, masked = batch["attention_mask"].sum(1), int((batch["labels"] != IGNORED_LABEL).sum())
    tokens, width = int(lengths.sum()), case.width
    qkv, tail = 3 * width**2, 13 * width**2
    blocks = case.layers * (tokens * qkv + 2 * width * int((lengths**2).sum()))
    blocks += ((case.layers - 1) * tokens + masked) * tail
    return 6.0 * (blocks + masked * width * (width + VOCAB))


class Peer:
    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype) -> None:
        self.model = model.to(device).train()
        self._device = device
        self._dtype = dtype
        self._encoder = MosaicEncoder(model, HEADS["fill-mask"]) if isinstance(model, MosaicBertForMaskedLM) else None
        self._optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
        self._scaler = torch.GradScaler(device.type, enabled=dtype == torch.float16)

    def _loss(self, batch: dict[str, Tensor]) -> Tensor:
        if self._encoder is None:
            return self.model(**{name: to_device(value, self._device) for name, value in batch.items()}).loss
        # As in the trainer, the indices are worked out on the host. That is part of the time.
        real = batch["attention_mask"].bool()
        flat = Batch(batch["input_ids"][real].numpy(), batch["labels"][real].numpy(), real.sum(1).tolist())
        return self._encoder.masked_lm_loss(flat)

    def _backward(self, batch: dict[str, Tensor]) -> None:
        with autocast(self._device, self._dtype):
            loss = self._loss(batch)
        self._scaler.scale(loss).backward()

    def _update(self) -> None:
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()

    def steps(self, batches: list[dict[str, Tensor]]) -> None:
        for batch in batches:
            self._backward(batch)
            self._update()

    def warm_up(self, batches: list[dict[str, Tensor]]) -> int:
        """Gives the peak bytes in tensors: weights, two moments, and all that forward and backward hold."""
        resident = 3 * sum(p.numel() * p.element_size() for p in self.model.parameters())
        if self._device.type == "cuda":
            self.steps(batches)
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            self.steps(batches)
            return resident + torch.cuda.max_memory_allocated() - before
        with PeakTracker() as tracker:
            self._backward(batches[0])
        self._update()
        return resident + tracker.peak


def as_in_a_run(config: MosaicBertConfig, device: torch.device, dtype: torch.dtype) -> MosaicBertForMaskedLM:
    """Builds our model with the attention kernel that a run would choose, and on a GPU with compiled blocks."""
    work = Workload.of(config, device, dtype, training=True)
    config.attention_backend, reason = verified_backend("auto", work, notice)
    print(f"{dtype}, attention {config.attention_backend} ({reason})", file=sys.stderr)
    model = MosaicBertForMaskedLM(config)
    MosaicEncoder(model, HEADS["fill-mask"]).set_compiled(device.type == "cuda")
    return model


def _model(name: str, case: Case, device: torch.device, dtype: torch.dtype) -> Any:
    """Builds a model with the dropout of its own recipe. On a GPU, its blocks are compiled.

    `modernbert` is the very model that `encoder` is, in the class of `transformers` and with its sparse prediction.
    """
    config = MosaicBertConfig.for_vocabulary(VOCAB, **case.sizes, **({} if name == "mosaic_bert" else ENCODER))
    if name in ("mosaic_bert", "encoder"):
        return as_in_a_run(config, device, dtype)
    build = partial(transformers.AutoModelForMaskedLM.from_config, attn_implementation="sdpa")
    if name == "stock_bert":
        model = build(transformers.BertConfig(**case.sizes, max_position_embeddings=max(case.length, 512)))
        blocks = model.bert.encoder.layer
    else:
        settings = modernbert.stock_settings(config, HEADS["fill-mask"]) or {}
        settings |= dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0)
        settings |= {"vocab_size": config.vocab_size, "sparse_prediction": True}  # Its table is padded like ours.
        model = build(transformers.ModernBertConfig(**settings))
        blocks = model.model.layers
    if device.type == "cuda":
        for block in blocks:
            block.compile()
    elif dtype == torch.bfloat16:
        adapt_to_cpu_bf16(model)
    return model


def seconds_of(device: torch.device, work: Callable[..., object], *arguments: Any) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    work(*arguments)
    wait()
    return time.perf_counter() - start


def matrix_peaks(device: torch.device, dtype: torch.dtype) -> tuple[float, float]:
    """Returns the FLOP/s of a large square product, by `torch.mm` in its fastest layout and by PyTorch's best library.

    Each is kept up for long enough to meet a step's disturbances.
    """
    side, repeats = (8192, 8) if device.type == "cuda" else (2048, 3)
    a, b, out = (torch.randn(side, side, device=device, dtype=dtype) for _ in range(3))

    def speed(multiply: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor) -> float:
        return 2 * side**3 * repeats / seconds_of(device, lambda: [multiply(x, y).shape for _ in range(repeats)])

    if is_emulated(a):  # PyTorch's own would take minutes, and no peer uses it.
        return speed(product, a, b), speed(product, a, b)
    plain = max(speed(partial(torch.mm, out=out), *pair) for pair in ((a, b), (a.T, b), (a, b.T)))
    return plain, max(plain, speed(onednn_linear, a, b) if device.type == "cpu" and HAS_ONEDNN else 0)


def prepare_process(device: torch.device) -> None:
    """Applies the trainer's settings. Here they help the peers as well."""
    torch.set_flush_denormal(True)
    keep_freed_memory(large_blocks_too=True)  # Else stock BERT would spend most of a step faulting its logits in.
    torch._dynamo.config.recompile_limit = 64  # Beyond the limit, a peer's block would run uncompiled.
    if device.type == "cuda":
        prepare_gpu(device)


def measure(case: Case, device: torch.device, rounds: int, precision: str, models: Sequence[str]) -> list[Row]:
    precision = automatic_precision(device)[0] if precision == "auto" else precision
    dtype = DTYPES[precision]
    steps = GPU_STEPS_PER_ROUND if device.type == "cuda" else 1
    prepare_process(device)
    torch.manual_seed(0)
    print(case, file=sys.stderr)
    peers = {name: Peer(_model(name, case, device, dtype), device, dtype) for name in models}
    ours = [name for name in models if name not in _PEERS.values()]
    if device.type == "cpu" and dtype == torch.bfloat16:  # To show what the precision is worth on this processor.
        peers |= {f"{name} in fp32": Peer(copy.deepcopy(peers[name].model), device, torch.float32) for name in ours}
    warm_up, *timed = ([make_batch(case, n * steps + i) for i in range(steps)] for n in range(rounds + 1))
    warm_up[0] = make_batch(replace(case, full_rows=True), 0)  # The worst case, for the peak and for the allocator.
    memory = {name: peer.warm_up(warm_up) for name, peer in peers.items()}
    speeds: dict[str, list[float]] = {name: [] for name in peers}
    flops_a_token, peaks = [], []
    for batches in timed:
        peaks.append(matrix_peaks(device, dtype))
        tokens = sum(int(batch["attention_mask"].sum()) for batch in batches)
        for name, peer in peers.items():
            speeds[name].append(tokens / seconds_of(device, peer.steps, batches))
        flops_a_token.append(sum(useful_flops(case, batch) for batch in batches) / tokens)

    def row_of(name: str) -> Row:
        compared = {**_PEERS, "over_fp32": f"{name} in fp32"}
        row: Row = {
            "case": case.name,
            "rows": "full" if case.full_rows else "c4",
            "model": name,
            "precision": precision,
            "compiled": device.type == "cuda",
            "tokens_per_second": spread(speeds[name]),
            **{key: ratios(speeds[name], speeds[other]) for key, other in compared.items() if other in speeds},
            "peak_mib": memory[name] / 2**20,
        }
        if name in ours:
            achieved = [flops * speed for flops, speed in zip(flops_a_token, speeds[name], strict=True)]
            for kind, peak in zip(("torch_mm", "matrix_peak"), zip(*peaks, strict=True), strict=True):
                row |= {f"share_of_{kind}": ratios(achieved, peak), f"{kind}_gflops": spread(peak)["median"] / 1e9}
        return row

    return [*map(row_of, models)]
