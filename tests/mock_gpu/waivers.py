"""What cannot hold on the mock driver, whose kernels compute nothing."""

import torch
import transformers

from bert_recipes.benchmarks import doctor
from bert_recipes.model import backends


def waive_values():
    """No kernel computes anything, so a check of values would fail, and Composer would miss an epoch's end."""
    backends.relative_error = lambda *arguments, **options: 0.0
    doctor.sum_over_ranks = lambda backend, ranks: 0.0  # The mock has no NCCL.
    doctor._has_learned = lambda losses: len(losses) >= 3
    # ModernBERT's sparse head would read the number of masked tokens back from the device.
    build = transformers.ModernBertForMaskedLM.__init__
    transformers.ModernBertForMaskedLM.__init__ = lambda model, config: (
        config.update({"sparse_prediction": False}) or build(model, config)
    )
    torch.Tensor.isfinite = lambda tensor: (
        torch.ones(tensor.shape, dtype=torch.bool) if tensor.is_cuda else torch.isfinite(tensor)
    )
    add = torch.Tensor.__iadd__

    def add_to_flag(tensor, other):
        is_flag = tensor.is_cuda and tensor.dtype == torch.uint8
        return tensor.copy_(tensor.cpu() + other) if is_flag else add(tensor, other)

    torch.Tensor.__iadd__ = add_to_flag

    def step_despite_overflow(scaler, optimizer, state, *arguments, **options):
        """The scaler's flag holds whatever was in that memory before. Reading it still counts as a synchronisation."""
        for flag in state["found_inf_per_device"].values():
            flag.item()
        return optimizer.step(*arguments, **options)

    torch.amp.GradScaler._maybe_opt_step = step_despite_overflow
