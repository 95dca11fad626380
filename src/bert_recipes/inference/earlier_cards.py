"""Model cards of earlier releases. They have no checksum that would show an edit, and may hold paths and keys."""

import re

import yaml

from bert_recipes.config.environment import ANY_KEY
from bert_recipes.config.public import public_yaml

_CODE = r"`[^\n]*`"
_TABLE = r"(\|[^\n]*\|\n)+"
_HERE = r'"PATH_TO_THIS_FOLDER"(,\ trust_remote_code=True)?\)\n'
_PHASE = rf"""(began\ as\ {_CODE}|was\ adapted,\ to\ have\ [\w,\ ]+
    |was\ [\w-]+\ on\ the\ task\ {_CODE},\ up\ to\ step\ [\d,]+\ of\ [\d,]+\.
        \ A\ step\ had\ [\d,]+\ samples\ of\ up\ to\ \d+\ tokens)"""
# All that those releases wrote, in its order. Empty lines are left out.
_AS_WRITTEN = re.compile(
    rf"""---\n
    ((base_model|library_name|license|pipeline_tag):\ \S+\n | language:\n(-\ \S+\n)+ | tags:\n-\ bert-recipes\n)+
    ---\n
    \#\ ({_CODE}|\S+)\n
    A\ `\w+`\ with\ \d+\ layers\ and\ [\d,]+\ parameters\.(\ Its\ outputs\ are:\ [^\n]*\.)?\n
    ```python\nfrom\ \w+\ import\ \w+\n\w+\ =\ \w+\(("[\w-]+",\ )?{_HERE}```\n
    (To\ train\ a\ classifier\ on\ it\ with\ LoRA:\n```python\nimport\ peft\nfrom\ transformers\ import\ \w+\n
        base\ =\ [\w.]+\({_HERE}model\ =\ peft[^\n]*"all-linear"\)\)\n```\n
        After\ training,\ save\ it\ with\ {_CODE}\.\nLoad\ it\ with\ {_CODE}\.\n)?
    (\#\#\ Corpus\n{_CODE}\n | \#\#\ Scores\nThese\ are\ from\ {_CODE},\ with\ 95%\ intervals\.\n{_TABLE})*
    \#\#\ Training\n
    ((\d+\.\ It\ {_PHASE}\.\n)+
        |It\ was\ exported\ from\ {_CODE}(\ after\ [\d,]+\ steps)?,\ which\ holds\ no\ recipe\ or\ metrics\.\n
        |It\ was\ [\w-]+\ for\ [\d,]+\ of\ [\d,]+\ steps,\ at\ up\ to\ \d+\ tokens\.(\ It\ began\ from\ {_CODE}\.)?
            (\ No\ evaluation\ is\ on\ record\.)?\n)
    (On\ (its|the\ last\ phase's)\ evaluation\ data:\n{_TABLE}
        |No\ evaluation\ of\ the\ last\ phase\ is\ on\ record\.\n)?
    (\#\#\ Recipe\n```yaml\n([^`\#\n][^\n]*\n)*```\n)?""",
    re.VERBOSE,
)
_RECIPE_BLOCK = re.compile(r"(?<=## Recipe\n\n```yaml\n).*?(?=^```$)", re.DOTALL | re.MULTILINE)
_ORIGIN = re.compile(r"(It (?:began from|began as|was exported from)) (`+) ?(.*?) ?\2(?=[., ])")


def is_as_written(card: str) -> bool:
    """Returns whether the card has only the lines that an earlier release wrote. A changed figure does not show."""
    return bool(_AS_WRITTEN.fullmatch("".join(f"{line}\n" for line in card.splitlines() if line.strip())))


def made_public(card: str, title: str) -> str:
    """Returns the card without what its run may have taken from the environment. The user's own edits stay."""
    for origin in _ORIGIN.finditer(card):
        card = card.replace(origin[0], f"{origin[1]} another model").replace(f"base_model: {origin[3]}\n", "")
    if block := _RECIPE_BLOCK.search(card):
        recipe = yaml.safe_load(block[0])
        card = card.replace(block[0], public_yaml(recipe, [ANY_KEY]))
        card = re.sub(rf"(?m)^# `* ?{re.escape(str(recipe.get('run_name')))} ?`*$", lambda _: f"# {title}", card)
    return card
