"""Makes a command's parser from the signature of its function, and calls that function with what was parsed."""

import inspect
from argparse import ArgumentParser, ArgumentTypeError, Namespace, RawDescriptionHelpFormatter
from collections.abc import Callable, Sequence
from typing import Any, Generic, NoReturn, TypeVar

from bert_recipes.api.signatures import Parameter, description_of, parameters_of
from bert_recipes.cli.output import print_result
from bert_recipes.errors import UserError, suggest

_R = TypeVar("_R")


class Parser(ArgumentParser):
    """Raises a `UserError` for a wrong command line, and suggests the nearest flag for a misspelt one."""

    def __init__(self, prog: str | None, description: str, epilog: str | None = None) -> None:
        super().__init__(prog, description=description, epilog=epilog, formatter_class=RawDescriptionHelpFormatter)

    def parse(self, argv: Sequence[str] | None) -> Namespace:
        """Parses flags and positional arguments, in any order."""
        parsed, unknown = self.parse_known_intermixed_args(argv)
        if not unknown:
            return parsed
        message = f"unrecognized arguments: {' '.join(unknown)}"
        if not unknown[0].startswith("--"):
            self.error(message)
        flags = [flag for action in self._actions for flag in action.option_strings if flag.startswith("--")]
        misspelt = unknown[0].split()[0].partition("=")[0]
        raise UserError(f"{message}. {suggest(misspelt, flags, 'flags')}")

    def _print_message(self, message: str, file: Any = None) -> None:
        """Prints the help or the version. argparse would ignore a failure."""
        print_result(message.removesuffix("\n"), file)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


class CommandParser(Parser, Generic[_R]):
    """Has a positional argument for each positional parameter of `function`, and a flag for each keyword.

    `spellings` has further arguments of `add_argument` for some parameters. Among them, `flags` gives the flags'
    names, which also makes a flag of a positional parameter. `None` leaves the parameter off the command line, as
    `**keys` and callbacks named `on_...` always are.
    """

    def __init__(
        self,
        function: Callable[..., _R],
        prog: str | None,
        epilog: str | None = None,
        /,
        **spellings: dict[str, Any] | None,
    ) -> None:
        super().__init__(prog, description_of(function), epilog)
        self._function = function
        self._parameters = [
            parameter
            for parameter in parameters_of(function)
            if parameter.kind != inspect.Parameter.VAR_KEYWORD
            and not parameter.name.startswith("on_")
            and spellings.get(parameter.name, {}) is not None
        ]
        for parameter in self._parameters:
            self._add(parameter, {**(spellings.get(parameter.name) or {})})

    def _add(self, parameter: Parameter, spelling: dict[str, Any]) -> None:
        is_keyword = parameter.kind == inspect.Parameter.KEYWORD_ONLY
        flags = spelling.pop("flags", [f"--{parameter.name}"] if is_keyword else [])
        settings = _value_settings(parameter)
        if flags:
            settings |= {"dest": parameter.name, "required": parameter.is_required}
        elif parameter.kind == inspect.Parameter.VAR_POSITIONAL:
            settings |= {"nargs": "*", "default": []}
        elif not parameter.is_required:
            settings |= {"nargs": "?"}
        if not flags:
            settings.pop("metavar", None)
        has_default = parameter.default not in (None, False, (), inspect.Parameter.empty)
        settings["help"] = parameter.help + (f" The default is {parameter.default}." if has_default else "")
        settings["help"] = (settings["help"] + spelling.pop("note", "")).replace("%", "%%")
        self.add_argument(*(flags or [parameter.name]), **settings | spelling)

    def call(self, args: Namespace, **further: Any) -> _R:
        """Calls the function. It applies its own default for each argument that is left out."""
        positional, named = [], {}
        for parameter in self._parameters:
            value = getattr(args, parameter.name)
            if parameter.kind == inspect.Parameter.VAR_POSITIONAL:
                positional += value
            elif parameter.kind == inspect.Parameter.KEYWORD_ONLY:
                named[parameter.name] = value
            else:
                positional.append(value)
        return self._function(*positional, **named | further)


def _value_settings(parameter: Parameter) -> dict[str, Any]:
    """Returns the arguments of `add_argument` that say which values a parameter takes, and how many."""
    if parameter.is_unchecked:
        return {}
    if parameter.is_switch and not (parameter.value_type or parameter.choices):
        return {"action": "store_true"}

    def parse(text: str) -> Any:
        try:
            return parameter.parse(text)
        except ValueError:
            raise ArgumentTypeError(f"'{text}' is not {parameter.description}") from None

    settings: dict[str, Any] = {"nargs": "?", "const": True} if parameter.is_switch else {"nargs": parameter.count}
    if parameter.value_type is None:
        return settings | {"choices": parameter.choices}
    settings["type"] = parse if parameter.range or parameter.choices else parameter.value_type
    return settings | ({"metavar": "N"} if parameter.value_type is int else {})
