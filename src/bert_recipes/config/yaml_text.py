"""Reads and writes a recipe's YAML, so that a name that looks like a number stays as it was typed."""

import re
from typing import Any

import yaml

_PLAIN_NUMBER = re.compile(r"0|-?[1-9][0-9]*")
_RESOLVER = yaml.resolver.Resolver()


def with_spellings_kept(text: str) -> str:
    """Quotes `010`, `2024_01` and `1:30`, which YAML reads as 8, 202401 and 90. A key that needs a number parses it."""
    for token in reversed([*yaml.scan(text.replace("\t", " "))]):  # Unlike OmegaConf's, this scanner takes no tabs.
        if not (isinstance(token, yaml.ScalarToken) and token.plain) or _PLAIN_NUMBER.fullmatch(token.value):
            continue
        if _RESOLVER.resolve(yaml.ScalarNode, token.value, (True, False)) == "tag:yaml.org,2002:int":
            text = f"{text[: token.start_mark.index]}'{token.value}'{text[token.end_mark.index :]}"
    return text


class _Dumper(yaml.SafeDumper):
    """Also quotes a text such as `1e3`, which OmegaConf reads as a number and PyYAML does not."""


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?[\d_.]+[eE][-+]?\d+$"), [*"-+.0123456789"])


def to_text(values: dict[str, Any]) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
