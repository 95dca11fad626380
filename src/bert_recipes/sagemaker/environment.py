"""Builds a job's environment variables. Their values may be secrets, so no message shows one."""

import os
import re
from collections.abc import Sequence
from typing import Any

from bert_recipes.errors import UserError

# SageMaker's limits are checked here, since its own error message could quote the values.
_MOST_VARIABLES = 100
_LONGEST = 512


def named_variables(flags: Sequence[str]) -> dict[str, str]:
    """Parses the `--env` flags. Each is NAME=VALUE, or a NAME whose value comes from this process's environment."""
    variables = {}
    for number, flag in enumerate(flags, 1):
        name, has_value, value = flag.partition("=")
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) or len(name) > _LONGEST:
            raise UserError(f"--env number {number} does not begin with a variable's name. Write NAME or NAME=VALUE.")
        if not has_value and not os.environ.get(name):
            raise UserError(f"--env {name} has no value in this shell. Export it, or write --env {name}=VALUE.")
        variables[name] = value if has_value else os.environ[name]
        if len(variables[name]) > _LONGEST:
            raise UserError(f"The value of --env {name} is over SageMaker's limit of {_LONGEST} characters.")
    if len(variables) > _MOST_VARIABLES:
        raise UserError(f"--env names {len(variables)} variables, and SageMaker takes {_MOST_VARIABLES}. Name fewer.")
    return variables


def without_values(request: dict[str, Any]) -> dict[str, Any]:
    """Returns the request with the variables' values hidden, so that it can be printed."""
    if "Environment" not in request:
        return request
    return {**request, "Environment": dict.fromkeys(request["Environment"], "(hidden)")}
