"""The recipe's `freeze`: parameters that stay as they are, for the whole run or for its first steps."""

import fnmatch

from torch import nn

from bert_recipes.config.schema import Freeze, Recipe
from bert_recipes.console import say
from bert_recipes.errors import UserError
from bert_recipes.training.objective import Objective
from bert_recipes.training.start import Start, changed_keys
from bert_recipes.training.timeline import Timeline

_NAMES_SHOWN = 3


def frozen_steps(recipe: Recipe, start: Start, timeline: Timeline) -> int:
    """Returns the last step of `freeze.until`. A run that is past it does not freeze again when it is made longer."""
    if not (recipe.freeze and recipe.freeze.until):
        return 0
    if (resumed := start.resumed) and resumed.record:
        is_over = timeline.start.step >= resumed.record.frozen_steps
        if is_over and not any(key.startswith("freeze") for key in changed_keys(recipe, resumed)):
            return resumed.record.frozen_steps
    return timeline.first_step_at(recipe.freeze.until)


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
