import torch
from composer.optim import DecoupledAdamW

from bert_recipes.optim.adamw import FusedDecoupledAdamW


def test_it_takes_the_same_steps_as_composers():
    results = []
    for kind in (DecoupledAdamW, FusedDecoupledAdamW):
        torch.manual_seed(0)
        weight = torch.nn.Parameter(torch.randn(5, 7))
        optimizer = kind([weight], lr=1e-2, betas=(0.9, 0.98), eps=1e-6, weight_decay=9e-4)
        for factor in (0.1, 1.0, 0.5, 0.2):
            optimizer.param_groups[0]["lr"] = 1e-2 * factor
            weight.grad = torch.randn(5, 7)
            optimizer.step()
        results.append((weight, optimizer.report_per_parameter_metrics(weight, "w", {})["l2_norm/moment/w"]))
    torch.testing.assert_close(*results)
