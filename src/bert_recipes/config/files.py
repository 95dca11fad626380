"""Finds recipe files, and reads and writes their YAML. A name that looks like a number stays as it was typed."""

import codecs
import copy
import functools
import re
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from bert_recipes.errors import UserError, first_line, suggest

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the recipes inside the package. A checkout has them at its root.
_SHIPPED = _PACKAGE / "yamls" if (_PACKAGE / "yamls").is_dir() else _PACKAGE.parents[1] / "yamls"
GLUE_TASKS = _SHIPPED / "finetuning/glue/tasks.yaml"
_PLAIN_NUMBER = re.compile(r"0|-?[1-9][0-9]*")
_RESOLVER = yaml.resolver.Resolver()


def shipped_recipes() -> dict[str, Path]:
    """Returns them by name: `mosaic-bert-base` for `yamls/main/mosaic-bert-base.yaml`, and `test/main` for others."""
    paths = sorted(path for path in _SHIPPED.rglob("*.yaml") if path != GLUE_TASKS)
    return {path.relative_to(_SHIPPED).with_suffix("").as_posix().removeprefix("main/"): path for path in paths}


def find_recipe(name: str, beside: Path = Path()) -> Path:
    path = beside / Path(name).expanduser()
    if path.is_file():
        return path
    shipped = shipped_recipes()
    short = name.removeprefix("yamls/").removeprefix("main/").removesuffix(".yaml")
    short = f"finetuning/{short}" if f"finetuning/{short}" in shipped else short
    if short not in shipped:
        raise UserError(f"There is no recipe file {path}. {suggest(short, shipped, 'names of shipped recipes')}")
    return shipped[short]


@functools.lru_cache
def _mapping_in(text: str) -> Any:
    """Returns the keys of a YAML text, or None if it is no mapping. A sweep reads the same few texts for every job."""
    if not isinstance(yaml.compose(text, yaml.SafeLoader), yaml.MappingNode):
        return None
    return OmegaConf.to_container(OmegaConf.create(with_spellings_kept(text)))


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
        if (values := _mapping_in(text)) is None:
            raise UserError(f"{path} is not a recipe: it must hold lines of the form `key: value`.")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise UserError(f"{path}, line {line}, is not UTF-8. Save the file as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{where} is not valid YAML: {error.problem}.") from None
    except (OSError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise UserError(f"{path} cannot be read as a recipe: {first_line(error)}.") from None
    return copy.deepcopy(values)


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
