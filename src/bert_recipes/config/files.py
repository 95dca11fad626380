"""Finding recipe files, and reading one into plain values."""

import codecs
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from bert_recipes.config.yaml_text import with_spellings_kept
from bert_recipes.errors import UserError, first_line, suggest

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the recipes inside the package. A checkout has them at its root.
_SHIPPED = _PACKAGE / "yamls" if (_PACKAGE / "yamls").is_dir() else _PACKAGE.parents[1] / "yamls"
GLUE_TASKS = _SHIPPED / "finetuning/glue/tasks.yaml"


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


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
        if not isinstance(yaml.compose(text, yaml.SafeLoader), yaml.MappingNode):
            raise UserError(f"{path} is not a recipe: it must hold lines of the form `key: value`.")
        values: Any = OmegaConf.to_container(OmegaConf.create(with_spellings_kept(text)))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise UserError(f"{path}, line {line}, is not UTF-8. Save the file as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{where} is not valid YAML: {error.problem}.") from None
    except (OSError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise UserError(f"{path} cannot be read as a recipe: {first_line(error)}.") from None
    return values
