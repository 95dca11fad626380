"""The recipe's optimizer: a built-in one, or any subclass of `torch.optim.Optimizer`."""

import inspect
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer, Rprop
from torch.utils._pytree import tree_leaves

from bert_recipes.checkpoints.reader import Checkpoint, can_be_read_back
from bert_recipes.checkpoints.weights import load_moments
from bert_recipes.config.components import construct, import_class, require_subclass
from bert_recipes.config.schema import Recipe
from bert_recipes.config.validation import check_options
from bert_recipes.console import notice
from bert_recipes.encoders.interface import block_of
from bert_recipes.errors import UserError, first_line
from bert_recipes.model import cpu
from bert_recipes.optim.adamw import FusedDecoupledAdamW, Resumable, Scales, decay_groups
from bert_recipes.optim.muon import MOMENTUM, Muon
from bert_recipes.optim.options import CustomOptimizer
from bert_recipes.optim.options import Optimizer as BuiltInOptimizer
from bert_recipes.training.objective import Objective

_NAMES = "parameter_names"  # Beside a custom optimizer's state in a checkpoint, which only numbers them.


def width_scale(recipe: Recipe, width: int) -> float:
    """Returns the factor on all learning rates. An update's spectral norm grows as the root of the width."""
    stated_for = recipe.optimizer.lr_width if isinstance(recipe.optimizer, BuiltInOptimizer) else None
    return math.sqrt(stated_for / width) if stated_for else 1.0


def _layer_scales(decay: float, model: nn.Module) -> dict[Tensor, float]:
    """The head has the full rate. Each block below it, and then the embeddings, has `decay` times the rate above."""
    parameters = {name: weight for name, weight in model.named_parameters() if name.startswith("model.")}
    layers = max((block + 1 for name in parameters if (block := block_of(name)) is not None), default=0)
    if not layers:
        raise UserError("optimizer.layer_lr_decay needs numbered layers, which this model has not. Leave it out.")
    scales: dict[Tensor, float] = {}
    for name, parameter in parameters.items():
        if (block := block_of(name)) is not None:
            scales[parameter] = decay ** (layers - block)
        elif "embedding" in name or "input_mixing" in name:
            scales[parameter] = decay ** (layers + 1)
    return scales


def _lr_scales(settings: BuiltInOptimizer, model: nn.Module) -> Scales:
    vectors = [parameter for parameter in model.parameters() if parameter.ndim == 1]
    tables = [module.weight for module in model.modules() if isinstance(module, nn.Embedding)]
    scales: dict[Tensor, float] = {
        **dict.fromkeys(vectors, settings.vector_lr_scale or 1.0),
        **dict.fromkeys(tables, settings.embedding_lr_scale or 1.0),
    }
    by_layer = _layer_scales(settings.layer_lr_decay, model) if settings.layer_lr_decay else {}
    return scales | {parameter: scale * scales.get(parameter, 1.0) for parameter, scale in by_layer.items()}


def _built_in(settings: BuiltInOptimizer, lr: float, model: nn.Module, is_cpu_bf16: bool) -> Optimizer:
    decay, decay_vectors = settings.weight_decay, bool(settings.decay_biases_and_norms)
    options = (lr, settings.betas, settings.eps)
    scales = _lr_scales(settings, model)
    if settings.name == "lamb":
        from bert_recipes.optim.lamb import Lamb  # timm takes seconds to import.

        return Lamb(decay_groups(model.parameters(), lr, decay, decay_vectors, scales), *options)
    if settings.name == "muon":
        momentum = MOMENTUM if settings.momentum is None else settings.momentum
        return Muon(model, *options, decay, decay_vectors, is_cpu_bf16 and cpu.NATIVE_BF16, scales, momentum)
    return FusedDecoupledAdamW(model.parameters(), *options, decay, decay_vectors, scales)


def _one_iteration_a_step(options: dict[str, Any]) -> dict[str, Any]:
    """L-BFGS would compute the loss again within a step. The trainer computes one gradient a step."""
    if options.get("max_iter", 1) != 1 or options.get("line_search_fn"):
        raise UserError("LBFGS gets one gradient a step here. Leave out optimizer.max_iter and line_search_fn.")
    return {**options, "max_iter": 1}


def _custom(settings: CustomOptimizer, parameters: Iterable[Tensor]) -> Optimizer:
    cls = import_class(str(settings._target_), "optimizer")
    require_subclass(cls, Optimizer, "torch.optim.Optimizer", "optimizer")
    first_argument = [*inspect.signature(cls).parameters][:1]
    options = check_options(cls, {"lr": settings.lr, **settings.others}, "optimizer", supplied=first_argument)
    if not issubclass(cls, LBFGS):
        return construct(cls, "optimizer", [*parameters], **options)
    optimizer = construct(cls, "optimizer", [*parameters], **_one_iteration_a_step(options))
    # With one iteration, the closure's value decides nothing, and the gradient is already there.
    optimizer.register_step_pre_hook(lambda _, arguments, __: (arguments[:1], {"closure": lambda: torch.zeros(())}))
    return optimizer


def _after_trial_step(settings: CustomOptimizer) -> tuple[Optimizer, int]:
    """Returns the optimizer after one step on a matrix and a vector, and the bytes of those."""
    parameters = [nn.Parameter(torch.ones(shape)) for shape in ((64, 64), (64,))]
    optimizer = _custom(settings, parameters)
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    try:
        optimizer.step()
    except (RuntimeError, TypeError, AssertionError) as error:
        raise UserError(
            f"{settings._target_} cannot take a step: {first_line(error)}. "
            "Use an optimizer whose step() takes dense gradients, and needs no closure."
        ) from error
    return optimizer, sum(parameter.nbytes for parameter in parameters)


def check_optimizer(recipe: Recipe) -> None:
    """Tries a custom optimizer out, so that a mistake shows before the data and the model are loaded."""
    if not isinstance(recipe.optimizer, CustomOptimizer):
        return
    optimizer, _ = _after_trial_step(recipe.optimizer)
    if not can_be_read_back(optimizer.state_dict()):
        raise UserError(
            f"The state of {recipe.optimizer._target_} holds Python objects, which a checkpoint cannot. "
            "Keep only tensors, numbers, texts, lists and dicts in its state and its parameter groups."
        )
    if isinstance(optimizer, Rprop):
        notice("The scheduler has no effect on Rprop, which takes optimizer.lr as its first step size only.")


def state_copies(recipe: Recipe) -> int:
    """Returns the size of the optimizer's state, in copies of the weights. A built-in one has two at most."""
    if not isinstance(recipe.optimizer, CustomOptimizer):
        return 2
    optimizer, weight_bytes = _after_trial_step(recipe.optimizer)
    state_bytes = sum(leaf.nbytes for leaf in tree_leaves(optimizer.state_dict()) if isinstance(leaf, Tensor))
    history = 2 * optimizer.defaults["history_size"] if isinstance(optimizer, LBFGS) else 0
    return math.ceil(round(state_bytes / weight_bytes, 1)) + history


def build_optimizer(recipe: Recipe, model: nn.Module, width: int, is_cpu_bf16: bool = False) -> Optimizer:
    if isinstance(recipe.optimizer, CustomOptimizer):
        return _custom(recipe.optimizer, (parameter for parameter in model.parameters() if parameter.requires_grad))
    scale = width_scale(recipe, width)
    return _built_in(recipe.optimizer, scale * recipe.optimizer.lr, model, is_cpu_bf16)


def scheduled_shares(recipe: Recipe, optimizer: Optimizer) -> list[float]:
    """Returns each parameter group's share of the scheduled learning rate. It is empty if no schedule applies."""
    if isinstance(optimizer, Rprop):
        return []
    return [float(group["lr"]) / recipe.optimizer.lr for group in optimizer.param_groups]


def custom_state(objective: Objective, optimizer: Optimizer) -> dict[str, Any]:
    """Returns what a checkpoint holds of a custom optimizer."""
    return {**optimizer.state_dict(), _NAMES: [*objective.trained_parameters()]}


def restore_optimizer(objective: Objective, optimizer: Optimizer, checkpoint: Checkpoint, tokens: int) -> None:
    """Loads what the optimizer has accumulated. Its options stay the recipe's. `tokens` is the tokenizer's size."""
    if isinstance(optimizer, Resumable):
        return load_moments(objective, optimizer, checkpoint, tokens)
    stored = dict(checkpoint.optimizer_state)
    if stored.pop(_NAMES) != [*objective.trained_parameters()]:
        raise UserError(f"{checkpoint.path} has optimizer state for other parameters. Pass load_mode=weights.")
    options = {"lr", *inspect.signature(type(optimizer)).parameters} - {"params"}
    groups = zip(stored["param_groups"], optimizer.param_groups, strict=True)
    stored["param_groups"] = [{**old, **{name: new[name] for name in options & new.keys()}} for old, new in groups]
    optimizer.load_state_dict(stored)
