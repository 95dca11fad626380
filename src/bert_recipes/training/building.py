"""Builds a task's objective on the CPU, fills it from the checkpoint, and tries it on a made-up batch."""

import fnmatch
from dataclasses import dataclass

import torch
from composer.utils import reproducibility
from torch import nn

from bert_recipes.checkpoints.weights import load_extras
from bert_recipes.config.components import TASKS, task_component
from bert_recipes.config.schema import Freeze, PretrainingRecipe
from bert_recipes.console import notice, say
from bert_recipes.encoders.interface import HEADS, Encoder
from bert_recipes.encoders.loading import ENCODERS
from bert_recipes.encoders.swaps import check_for_swap
from bert_recipes.encoders.used_rows import UsedRows, used_tokens
from bert_recipes.errors import UserError, first_line, suggest
from bert_recipes.options import class_name
from bert_recipes.training.hardware.flops import Flops, count_flops
from bert_recipes.training.objective import Objective
from bert_recipes.training.plan import Plan, check_best_metric

_TRIAL_LENGTH = 8
_FOR_METRICS = ("predictions", "targets")
_NAMES_SHOWN = 3
_ROW_WISE_OPTIMIZERS = ("decoupled_adamw", "muon")  # One row's update does not depend on the others, as LAMB's does.


@dataclass(frozen=True)
class Built:
    objective: Objective  # On the run's device.
    flops: Flops
    means: list[str]  # The sums that an evaluation turns into means.
    thawing: list[torch.nn.Parameter]  # They are frozen for the run's first steps.

    @property
    def metric_names(self) -> list[str]:
        return [*self.means, *self.objective.metrics()]


def _build_encoder(plan: Plan) -> Encoder:
    """Returns the encoder with random weights, or with those that `model.use_pretrained` asks for."""
    recipe, config = plan.recipe, plan.config
    kind = ENCODERS[recipe.model.name]
    head = HEADS[plan.task.head]
    is_pretrained = recipe.model.use_pretrained and not plan.start.checkpoint
    model = kind.new_model(recipe, config, head, is_pretrained, plan.hardware.composer_precision)
    if recipe.model.gradient_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise UserError(f"{config.model_type} models have no gradient checkpointing. Switch that setting off.")
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return kind(model, head, plan.tokenizer.pad_id)


def _check_tokenizer_is_its_own(plan: Plan, encoder: Encoder) -> None:
    """Stating the model's vocab_size says that its rows are meant to be as they are."""
    recipe, source = plan.recipe, plan.start.checkpoint
    is_trained = (source or recipe.model.use_pretrained) and not recipe.discards_weights
    if not is_trained or recipe.model.model_config.vocab_size:
        return
    if_its_own = f"pass model.model_config.vocab_size={plan.config.vocab_size}"
    check_for_swap(encoder, plan.tokenizer, source or str(recipe.model.pretrained_model_name), if_its_own)


def _check_model_runs(encoder: Encoder) -> None:
    """Some configs build a model that fails only on its first input."""
    ids = torch.ones(2, _TRIAL_LENGTH, dtype=torch.long)
    try:
        with encoder.dry_run(), torch.no_grad():
            encoder.eval().model(input_ids=ids, attention_mask=ids, **encoder.head.further_inputs(ids))
    except (RuntimeError, ValueError, IndexError, AssertionError) as error:
        kind = encoder.config.model_type
        raise UserError(f"This {kind} model does not run: {first_line(error)}. Check model.model_config.") from None


def _apply_roles(objective: Objective) -> None:
    """Checks `frozen`, `unsaved` and `exported`, and freezes what the first of them names."""
    owner = type(objective).__name__
    parts = {key.partition(".")[0] for key in objective.state_dict()}
    for role in ("frozen", "unsaved", "exported"):
        names = getattr(objective, role)
        valid = parts if role == "frozen" else parts - {"model"}
        if isinstance(names, str):
            raise UserError(f'{owner}.{role} must be a tuple of names, such as ("{names}",).')
        if unknown := [name for name in names if name not in valid]:
            hint = suggest(unknown[0], valid, "names")
            raise UserError(f"{owner}.{role} names '{unknown[0]}', which is none of its further models. {hint}")
    if lost := [name for name in objective.unsaved if name not in objective.frozen or name in objective.exported]:
        raise UserError(
            f"{owner}.{lost[0]} is unsaved, so it can be neither trained nor exported. "
            "Name it in `frozen` and not in `exported`, or let it be saved."
        )
    for name in objective.frozen:
        getattr(objective, name).requires_grad_(False)


def _freeze_unreached(objective: Objective) -> None:
    """DistributedDataParallel would wait for the gradient of a parameter that the loss does not depend on."""
    parameters = objective.trained_parameters()
    loss = objective(objective.probe_batch(_TRIAL_LENGTH))
    if not (isinstance(loss, torch.Tensor) and loss.ndim == 0 and loss.requires_grad):
        raise UserError(f"{type(objective).__name__}.loss must return a scalar tensor that has a gradient. Mend it.")
    gradients = torch.autograd.grad(loss, [*parameters.values()], allow_unused=True)
    unreached = [name for name, gradient in zip(parameters, gradients, strict=True) if gradient is None]
    for name in unreached:
        parameters[name].requires_grad_(False)
    if unreached:
        say(f"not trained, as the loss does not use them: {', '.join(key.removeprefix('model.') for key in unreached)}")


@torch.no_grad()
def _evaluation_means(objective: Objective) -> list[str]:
    outputs = objective.evaluate(objective.probe_batch(_TRIAL_LENGTH))
    method = f"{type(objective).__name__}.evaluate"
    metrics = objective.metrics()
    needed = [*(() if "loss" in metrics else ("loss",)), *(_FOR_METRICS if metrics else ())]
    if missing := [name for name in needed if name not in outputs]:
        raise UserError(f"{method} returns no '{missing[0]}'. Add it.")
    means = [name for name in outputs if name not in _FOR_METRICS]
    if unsummed := [name for name in means if torch.as_tensor(outputs[name]).ndim]:
        raise UserError(f"{method} returns several numbers as '{unsummed[0]}'. Return their sum.")
    return means


def _load_further_models(plan: Plan, objective: Objective) -> None:
    start = plan.start
    if start.checkpoint is None:
        return
    record = start.checkpoint.record
    is_same_task = record is None or record.class_name("task") == class_name(plan.recipe.task)
    is_wanted = start.mode != "weights" or (is_same_task and not plan.recipe.discards_weights)
    further = {key: value for key, value in objective.saved_weights().items() if not key.startswith("model.")}
    load_extras(further, start.checkpoint, is_wanted, is_required=start.mode != "weights")


def _train_used_rows_only(plan: Plan, encoder: Encoder) -> None:
    """Leaves the rows that the data never reads out of training. A task of the user's own may read any row."""
    recipe, model = plan.recipe, encoder.model
    table = model.get_input_embeddings()
    scores_tokens = encoder.head.name == "fill-mask" or encoder.head.generates
    if isinstance(recipe, PretrainingRecipe):  # Its corpus is not in memory.
        return
    is_built_in = task_component(recipe.task).name in TASKS and class_name(recipe.optimizer) in _ROW_WISE_OPTIMIZERS
    if scores_tokens or not is_built_in or type(table) is not nn.Embedding:
        return
    names = [name for name, weight in model.named_parameters(remove_duplicate=False) if weight is table.weight]
    moments = plan.start.resumed.moments.get(f"model.{names[0]}", {}) if plan.start.resumed else {}
    began_with_all_rows = len(moments.get("exp_avg", ())) >= plan.tokenizer.size
    ids = used_tokens(plan.train_loader.dataset)
    if len(names) == 1 and not began_with_all_rows and len(ids) < plan.tokenizer.size:
        model.set_input_embeddings(UsedRows(table, ids))
        say(f"embeddings: {len(ids):,} of {len(table.weight):,} rows are trained, as the data has no other tokens")


def build_objective(plan: Plan) -> Built:
    recipe, config = plan.recipe, plan.config
    reproducibility.seed_all(recipe.seed)
    encoder = _build_encoder(plan)
    plan.task.load_weights(plan, encoder)
    _check_tokenizer_is_its_own(plan, encoder)
    size = f"{config.num_hidden_layers} x {config.hidden_size}"
    tokens = f"tokenizer: {plan.tokenizer.name}, {plan.tokenizer.size:,} tokens"
    say(f"model: {recipe.model.name}, {size}, {encoder.model.num_parameters():,} parameters; {tokens}")
    _check_model_runs(encoder)

    _train_used_rows_only(plan, encoder)
    objective = plan.task.objective(plan, encoder)
    plan.task.check_objective(objective)
    _apply_roles(objective)
    _load_further_models(plan, objective)
    if plan.start.checkpoint:
        plan.start.checkpoint.release_weights()  # The plan lives as long as the run.
    objective.eval()
    with encoder.dry_run():
        _freeze_unreached(objective)
        thawing = freeze(objective, recipe.freeze, plan.frozen_steps, plan.timeline.start.step + 1)
        is_sampled = plan.curriculum.sampled_softmax_steps > plan.timeline.start.step
        built = Built(objective, count_flops(objective, is_sampled), _evaluation_means(objective), thawing)
    if is_sampled and not built.flops.per_candidate:
        notice(f"sampled_softmax_until has no effect, since {type(objective).__name__} does not call masked_lm_loss.")
    objective.train().to(plan.hardware.device)

    check_best_metric(plan.task.best_metric, built.metric_names)
    return built


def _matching(objective: Objective, patterns: list[str]) -> list[nn.Parameter]:
    """A tied parameter has several names, and any of them selects it."""
    named = objective.named_parameters(remove_duplicate=False)
    trained = {name.removeprefix("model."): parameter for name, parameter in named if parameter.requires_grad}
    chosen: dict[nn.Parameter, None] = {}
    for pattern in patterns:
        if not (names := fnmatch.filter(trained, pattern)):
            examples = ", ".join([*trained][:: max(len(trained) // _NAMES_SHOWN, 1)])
            raise UserError(
                f"freeze.patterns has '{pattern}', which matches no parameter. A pattern must match a whole name, "
                f"and * stands for any text. Names are like these: {examples}."
            )
        chosen |= dict.fromkeys(trained[name] for name in names)
    if len(chosen) == len({*trained.values()}):
        raise UserError("freeze.patterns matches every parameter, so nothing would be trained. Narrow it.")
    return [*chosen]


def freeze(objective: Objective, settings: Freeze | None, last_step: int, first_step: int) -> list[nn.Parameter]:
    """Freezes what is frozen for good, and returns what is frozen up to `last_step`.

    Those keep their gradients, since DistributedDataParallel and the compiled blocks are built for a fixed set.
    """
    if settings is None:
        return []
    patterns = [settings.patterns] if isinstance(settings.patterns, str) else settings.patterns
    parameters = _matching(objective, patterns)
    count = sum(parameter.numel() for parameter in parameters)
    if settings.until is None:
        say(f"frozen: {count:,} parameters, for the whole run")
        for parameter in parameters:
            parameter.requires_grad_(False)
        return []
    if first_step <= last_step:
        say(f"frozen: {count:,} parameters, up to step {last_step:,}")
    return parameters
