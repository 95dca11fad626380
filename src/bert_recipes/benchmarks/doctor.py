"""Checks that a machine computes the model rightly, and then how fast. It needs only torch and transformers.

Each check computes something on the device, and compares it with the plain formula in fp64 on the host.
"""

import copy
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from bert_recipes.benchmarks import HEAD_SIZE, MODELS, Case, Row, step
from bert_recipes.benchmarks.all_reduce import sum_over_ranks
from bert_recipes.console import print_line
from bert_recipes.data.batch import Batch
from bert_recipes.encoders.interface import HEADS, Encoder, autocast
from bert_recipes.encoders.mosaic import MosaicEncoder
from bert_recipes.errors import UserError, first_line
from bert_recipes.model import MosaicBertConfig, MosaicBertForMaskedLM, backends, heads
from bert_recipes.model.backends import BACKENDS, Workload
from bert_recipes.model.cpu import NATIVE_BF16
from bert_recipes.model.modeling import IGNORED_LABEL
from bert_recipes.optim.muon import Muon, orthogonalise
from bert_recipes.training.hardware.cards import DTYPES, ask_driver, automatic_precision, usable_device
from bert_recipes.training.hardware.compiling import compile_and_check

Outcome = tuple[Literal["ok", "failed", "skipped"], str]

_VOCAB = 1024
_TOLERANCE = {torch.float32: 0.01, torch.float16: 0.02, torch.bfloat16: 0.06}  # Of a norm. fp32 may be TF32.
_MUON_TOLERANCE = 0.1  # The iteration magnifies bf16's rounding.
_LOSS_SCALE = 256  # Keeps fp16 gradients from underflowing.
_MOST_STEPS = 200
_ROWS = 16
_LENGTH = 16
_PATTERNS = 4
_LEARNED_LOSS = 0.5  # Knowing only which tokens occur would give ln 4, or 1.39.
FORMAT_VERSION = 1
_ROUNDS = 3
_CPU_CASE = Case(4, 256, 128, 16)
_GPU_BATCHES = ((60, 256), (30, 128), (0, 32))  # From this many GiB on, stock BERT and its peers fit this batch.


def _judged(actual: dict[str, Tensor], expected: dict[str, Tensor], tolerance: float) -> Outcome:
    errors = {name: backends.relative_error(actual[name], expected[name], order=2) for name in expected}
    for name, error in errors.items():
        if not error <= tolerance:
            return "failed", f"{name} is off by {error:.1%}, and rounding explains {tolerance:.0%}"
    return "ok", f"within {max(errors.values()):.2%} of the plain formula"


def _labelled_batch(generator: torch.Generator) -> Batch:
    """Makes rows that each repeat one token, with a third masked. Only attention can tell what is under a mask."""
    tokens = torch.randint(2, 2 + _PATTERNS, (_ROWS, 1), generator=generator).expand(-1, _LENGTH)
    real = torch.arange(_LENGTH) < torch.randint(8, _LENGTH + 1, (_ROWS, 1), generator=generator)
    masked = (torch.rand(real.shape, generator=generator) < 1 / 3) & real
    ids = torch.where(masked, 1, tokens)
    labels = torch.where(masked, tokens, IGNORED_LABEL)
    return Batch(ids[real].numpy(), labels[real].numpy(), real.sum(1).tolist())


def _has_learned(losses: list[float]) -> bool:
    return 0 <= losses[-1] < _LEARNED_LOSS < losses[0]


@dataclass
class Checks:
    """The checks of one architecture, whose options are `options`.

    `work` has the heads of the model that is benchmarked afterwards, which can then reuse what was compiled.
    """

    work: Workload
    options: dict[str, Any] = field(default_factory=dict)
    backend: str | None = None  # The fastest that has passed.

    def of_machine(self) -> dict[str, Callable[[], Outcome]]:
        """Returns the checks that are the same for any architecture."""
        return {
            "matrix products": self.products,
            "all-reduce": self.all_reduce,
            "chunked loss": self.loss,
            "Muon": self.muon,
        }

    def of_model(self) -> dict[str, Callable[[], Outcome]]:
        return {
            **{f"attention: {name}": partial(self.attention, name) for name in BACKENDS},
            "whole model": self.model,
            "compiled blocks": self.compiled,
            "training": self.training,
        }

    def _encoder(self) -> Encoder:
        torch.manual_seed(0)
        width = self.work.heads * self.work.head_size
        config = MosaicBertConfig(
            _VOCAB,
            hidden_size=width,
            num_hidden_layers=2,
            num_attention_heads=self.work.heads,
            intermediate_size=4 * width,
            attention_backend=self.backend or "sdpa",
            **self.options,
        )
        return MosaicEncoder(MosaicBertForMaskedLM(config), HEADS["fill-mask"]).to(self.work.device)

    def products(self) -> Outcome:
        """Checks a matrix product on every GPU. The other checks run on the first."""
        a, b = torch.randn(2, 256, 256, generator=torch.Generator().manual_seed(0)).to(self.work.dtype)
        gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
        devices = gpus if self.work.device.type == "cuda" else [self.work.device]
        actual = {f"the product on {device}": a.to(device) @ b.to(device) for device in devices}
        return _judged(actual, dict.fromkeys(actual, a.double() @ b.double()), _TOLERANCE[self.work.dtype])

    def all_reduce(self) -> Outcome:
        """Starts a process for each GPU, or two for a CPU."""
        backend, ranks = ("nccl", torch.cuda.device_count()) if self.work.device.type == "cuda" else ("gloo", 2)
        rate = sum_over_ranks(backend, ranks)
        speed = f", at {rate / 1e9:.1f} GB of gradient a second" if ranks > 1 else ""
        return "ok", f"{backend} gives the right sum on {ranks} rank(s){speed}"

    def attention(self, name: str) -> Outcome:
        if name == "flex" and self.work.device.type == "cpu":
            return "skipped", "a run takes FlexAttention only on a GPU"
        if name == "flex" and self.backend:
            return "skipped", f"a run takes {self.backend}, which needs no compiling"
        if reason := backends.obstacle(name, self.work):
            return "skipped", reason
        if reason := backends.self_test(name, self.work):
            return "failed", reason
        self.backend = self.backend or name
        return "ok", "outputs and gradients agree with the plain formula"

    def loss(self) -> Outcome:
        """Checks the chunked loss, with enough rows for two chunks."""
        device = self.work.device
        generator = torch.Generator().manual_seed(0)
        vocab = 30528
        rows = heads.rows_per_chunk(torch.empty(0, device=device, dtype=self.work.dtype), vocab) + 1
        inputs = [torch.randn(shape, generator=generator) / 2 for shape in ((rows, 64), (vocab, 64), (vocab,))]
        targets = torch.randint(vocab, (rows,), generator=generator)

        def with_gradients(loss: Tensor, leaves: list[Tensor]) -> dict[str, Tensor]:
            names = ("the loss", "the states' gradient", "the table's gradient", "the bias's gradient")
            return dict(zip(names, (loss, *torch.autograd.grad(loss, leaves)), strict=True))

        plain = [tensor.clone().requires_grad_() for tensor in inputs]  # In fp32: fp64 would take 3 GB.
        expected = with_gradients(F.cross_entropy(F.linear(*plain), targets, reduction="sum"), plain)
        states, table, bias = ours = [tensor.to(device).requires_grad_() for tensor in inputs]
        with autocast(device, self.work.dtype):
            loss = heads.decoder_loss(states, table, bias, targets.to(device), vocab)
        return _judged(with_gradients(loss, ours), expected, _TOLERANCE[self.work.dtype])

    def model(self) -> Outcome:
        """Checks the loss and every parameter's gradient. fp64 takes none of the fast operators."""
        ours = self._encoder().eval()
        batch = _labelled_batch(torch.Generator().manual_seed(0))
        plain = copy.deepcopy(ours).to("cpu", torch.float64)
        plain.config.attention_backend = "sdpa"

        def results(encoder: Encoder, dtype: torch.dtype) -> dict[str, Tensor]:
            with autocast(encoder.device, dtype):
                loss = encoder.masked_lm_loss(batch)
            (loss * _LOSS_SCALE).backward()
            return {
                "the loss": loss,
                **{f"the gradient of {name}": p.grad for name, p in encoder.model.named_parameters()},
            }

        return _judged(results(ours, self.work.dtype), results(plain, torch.float32), _TOLERANCE[self.work.dtype])

    @property
    def _muon_in_bf16(self) -> bool:
        return self.work.device.type == "cpu" and self.work.dtype == torch.bfloat16 and NATIVE_BF16

    def muon(self) -> Outcome:
        matrices = torch.randn(4, 128, 512, generator=torch.Generator().manual_seed(0))
        actual = orthogonalise(matrices.to(self.work.device), self._muon_in_bf16)
        return _judged({"the update": actual}, {"the update": orthogonalise(matrices.double())}, _MUON_TOLERANCE)

    def compiled(self) -> Outcome:
        if self.work.device.type == "cpu":
            return "skipped", "a run compiles only on a GPU, unless it is told to"
        if problem := compile_and_check(self._encoder(), self.work.dtype, [128] * 128):
            return "failed", problem
        return "ok", "outputs and gradients agree with the plain blocks'"

    def training(self) -> Outcome:
        """Takes real steps, as a run does: with dropout, Muon and AdamW, loss scaling, and compiled on a GPU."""
        device, dtype = self.work.device, self.work.dtype
        generator = torch.Generator().manual_seed(0)
        encoder = self._encoder()
        losses: list[float] = []
        encoder.set_compiled(device.type == "cuda")
        optimizer = Muon(encoder.model, 1e-3, (0.9, 0.98), 1e-6, 0.0, in_bf16=self._muon_in_bf16)
        scaler = torch.GradScaler(device.type, _LOSS_SCALE, enabled=dtype == torch.float16)
        while len(losses) < _MOST_STEPS and not (losses and _has_learned(losses)):
            with autocast(device, dtype):
                loss = encoder.masked_lm_loss(_labelled_batch(generator))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            losses.append(float(loss.detach()))
        course = f"the loss went from {losses[0]:.2f} to {losses[-1]:.2f} in {len(losses)} steps"
        if not _has_learned(losses):
            return "failed", f"{course}, and should fall below {_LEARNED_LOSS}"
        return "ok", course


def _case(device: torch.device) -> Case:
    if device.type == "cpu":
        return _CPU_CASE
    gib = torch.cuda.get_device_properties(device).total_memory / 2**30
    return Case(12, 768, 128, next(batch for least, batch in _GPU_BATCHES if gib >= least))


def _build(device: torch.device) -> Outcome:
    if device.type == "cpu":
        return "ok", f"torch {torch.__version__} on the CPU"
    cards, driver = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name(device)}", ask_driver("driver_version")
    return "ok", f"{cards}, driver {driver or 'unknown'}, torch {torch.__version__} with CUDA {torch.version.cuda}"


def examine(wanted_device: str | None, show: Callable[[Row], None]) -> dict[str, Any]:
    """Runs the checks and then the step benchmark. Each check is given to `show` as soon as it has ended."""
    report: dict[str, Any] = {"format_version": FORMAT_VERSION, "ok": True, "hardware": None, "precision": None}
    report |= {"checks": [], "results": []}

    def attempt(name: str, check: Callable[[], Outcome]) -> None:
        try:
            status, detail = check()
        except UserError as error:
            status, detail = "failed", str(error)
        except Exception as error:  # A broken card, driver or compiler fails in ways of its own.
            status, detail = "failed", f"{type(error).__name__}: {first_line(error)}"
        report["checks"].append({"name": name, "status": status, "detail": detail})
        report["ok"] &= status != "failed"
        show(report["checks"][-1])

    def speed() -> Outcome:
        if not report["ok"]:
            return "skipped", "the speed of wrong results means nothing"
        print_line("Timing MosaicBERT, stock BERT, ModernBERT and the recommended encoder.", sys.stderr)
        report["results"] = step.measure(case, device, _ROUNDS, "auto", MODELS)
        return (
            "ok",
            f"the encoder takes {report['results'][-1]['tokens_per_second']['median']:,.0f} real tokens a second",
        )

    attempt("card, driver and torch", lambda: _build(usable_device(wanted_device)))
    if not report["ok"]:
        return report
    device = usable_device(wanted_device)
    case, precision = _case(device), automatic_precision(device)[0]
    report["hardware"] = {
        **step.describe_machine(device),
        "cuda": torch.version.cuda,
        "driver": ask_driver("driver_version"),
    }
    report["precision"] = precision
    step.prepare_process(device)
    work = Workload(device, DTYPES[precision], case.width // HEAD_SIZE, HEAD_SIZE, 0.0)
    architectures = {"encoder": Checks(replace(work, has_alibi=False), step.ENCODER), "MosaicBERT": Checks(work)}
    for name, check in Checks(work).of_machine().items():
        attempt(name, check)
    for architecture, checks in architectures.items():
        for name, check in checks.of_model().items():
            attempt(f"{name} ({architecture})", check)
    attempt("speed", speed)
    return report
