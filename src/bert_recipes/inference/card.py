"""An export's model card: what the user says of the model, the phases that it went through, and its scores."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCard
from tabulate import tabulate

from bert_recipes.checkpoints.folder import RunFolder
from bert_recipes.checkpoints.metadata import read_metadata
from bert_recipes.checkpoints.reader import Checkpoint
from bert_recipes.checkpoints.record import Record
from bert_recipes.checkpoints.sources import Phase
from bert_recipes.console import notice
from bert_recipes.encoders.loading import Trained
from bert_recipes.encoders.sentence import sentence_head_of
from bert_recipes.errors import UserError, first_line
from bert_recipes.options import TARGET
from bert_recipes.runlog import METRICS, RECIPE, last_evaluation, last_probes

# Loggers name accounts, and may hold keys. The others say only where something was kept.
_LEFT_OUT = ("loggers", "save_folder", "load_path", "data_local", "data_remote", "local", "remote")
_NO_PATHS = ("labels", "label_separator", "text_column", "text_pair_column", "label_column")  # A slash is text here.
_QUERY = re.compile(r"(?<=\S)\?\S*=\S*")
_HERE = '"PATH_TO_THIS_FOLDER"'
_LORA = """
To train a classifier on it with LoRA:

```python
import peft
from transformers import AutoModelForSequenceClassification

base = AutoModelForSequenceClassification.from_pretrained({here}{trust})
model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", target_modules="all-linear"))
```

After training, save it with `model.save_pretrained("adapter")`.
Load it with `peft.PeftModel.from_pretrained(base, "adapter")`.
"""
_RECIPE_BLOCK = re.compile(r"(?<=## Recipe\n\n```yaml\n).*?(?=^```$)", re.DOTALL | re.MULTILINE)
_OLD_ORIGIN = re.compile(r"(?<=It began from `)(/|\w+://)[^`]*")  # Cards of earlier releases have its whole path.


def without_folders(text: str) -> str:
    """Returns the last part of a path or a URL. Any other text stays as it is."""
    return re.split(r"[/@]", _QUERY.sub("", text).rstrip("/"))[-1] if "/" in text else text


def _stated(values: Any) -> Any:
    if isinstance(values, str):
        return without_folders(values)
    if isinstance(values, list):
        return [_stated(value) for value in values]
    if not isinstance(values, dict):
        return values
    kept = {
        name: value if name in _NO_PATHS else _stated(value)
        for name, value in values.items()
        if value is not None and name not in _LEFT_OUT
    }
    return {name: value for name, value in kept.items() if value != {} or values[name] == {}}


def public_recipe(recipe: dict[str, Any]) -> str:
    """Returns the recipe as YAML, without paths, accounts, or the options of custom callbacks, which may hold keys."""
    callbacks = {
        name: {TARGET: options[TARGET]} if isinstance(options, dict) and TARGET in options else options
        for name, options in recipe.get("callbacks", {}).items()
    }
    stated = _stated({**recipe, "callbacks": callbacks or None})
    return yaml.safe_dump(stated, sort_keys=False, allow_unicode=True)


@dataclass(frozen=True)
class Facts:
    """What only the user knows."""

    languages: Sequence[str] = ()
    license: str | None = None
    corpus: str | None = None
    scores: str | None = None  # A file with the output of `evaluate --json`.


def _read_scores(file: str, source: Checkpoint) -> dict[str, Any]:
    """Returns the line that is about these very weights. A run's folder may since have come to stand for others."""
    fix = f"Write it with `bert-recipes evaluate {source.path} ... --json > FILE`."
    try:
        lines = [json.loads(line) for line in Path(file).read_text("utf-8-sig").splitlines() if line.strip()]
        matching = [line for line in lines if source.matches(line.get("weights_id"))]
    except (OSError, ValueError, AttributeError) as error:
        raise UserError(f"--scores {file} cannot be read: {first_line(error)}. {fix}") from None
    if not matching:
        raise UserError(f"{file} has scores of other models, but none of the weights in {source.path}. {fix}")
    return matching[-1]


def _literal(text: object) -> str:
    """Returns the user's text as inline code, so that no markup in it takes effect."""
    line = " ".join(str(text).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"{fence} {line} {fence}" if "`" in line else f"`{line}`"


def _describe_phase(phase: Phase) -> str:
    if phase["kind"] == "source":
        return f"It began as {_literal(phase['name'])}."
    if phase["kind"] == "adapted":
        return f"It was adapted, to have {' and '.join(phase['changes'])}."
    return (
        f"It was {phase['kind']} on the task {_literal(phase['task'])}, up to step {phase['step']:,} of "
        f"{phase['total_steps']:,}. A step had {phase['batch_size']:,} samples of up to {phase['max_seq_len']} tokens."
    )


def _logged_scores(source: Checkpoint, record: Record) -> dict[str, Any]:
    """Returns the checkpoint's own scores, or else the last ones up to its step in the log of its run's folder."""
    if record.scores:
        return record.scores
    folder = RunFolder(source.path.rpartition("/")[0] or ".")
    try:
        if yaml.safe_load(folder.read_text(RECIPE) or "{}").get("run_name") != record.recipe["run_name"]:
            return {}
        log = folder.read_text(METRICS)
    except UserError:
        return {}
    scores = last_evaluation(log, source.step)
    return {**scores, **last_probes(log, scores["step"])} if scores else {}


def _last_phase(source: Checkpoint, record: Record) -> str:
    scores = _logged_scores(source, record)
    if shown := {name: value for name, value in scores.items() if name != "distinct_predictions"}:
        text = f"On the last phase's evaluation data:\n\n{tabulate([shown], 'keys', 'github', floatfmt='.4f')}"
    else:
        text = "No evaluation of the last phase is on record."
        notice(f"No evaluation is on record beside {source.path}, so the model card has no metrics.")
    return f"\n{text}\n\n## Recipe\n\n```yaml\n{public_recipe(record.recipe)}```\n"


def _new_card(trained: Trained, phases: Sequence[Phase]) -> str:
    source, config = trained.source, trained.model.config
    record = None if phases[-1]["kind"] == "adapted" else source.record
    trust = ", trust_remote_code=True" if trained.encoder.remote_code() else ""
    front: dict[str, Any] = {"library_name": "transformers", "pipeline_tag": trained.head.pipeline}
    front["tags"] = ["bert-recipes"]
    if "/" in phases[0].get("name", ""):  # Only a hub id has kept its slash.
        front["base_model"] = phases[0]["name"]
    title = _literal(without_folders(record.recipe["run_name"]) if record else config.model_type)
    size = f"{config.num_hidden_layers} layers and {trained.model.num_parameters():,} parameters"
    has_labels = trained.head.name in ("classify", "tag")
    labels = f" Its outputs are: {', '.join(map(_literal, config.id2label.values()))}." if has_labels else ""
    history = "\n".join(f"{number}. {_describe_phase(phase)}" for number, phase in enumerate(phases, 1))
    usage = f'from transformers import pipeline\n\npredict = pipeline("{trained.head.pipeline}", {_HERE}{trust})'
    if sentence_head_of(source):
        front |= {"library_name": "sentence-transformers", "pipeline_tag": "sentence-similarity"}
        usage = f"from sentence_transformers import SentenceTransformer\n\nmodel = SentenceTransformer({_HERE}{trust})"
    return f"""---
{yaml.safe_dump(front, sort_keys=False)}---

# {title}

A `{type(trained.model).__name__}` with {size}.{labels}

```python
{usage}
```
{"" if trained.head.generates else _LORA.format(here=_HERE, trust=trust)}
## Training

{history}
{_last_phase(source, record) if record else ""}"""


def _earlier_card(source: Checkpoint) -> str | None:
    """Returns the card of an export that is exported again. It has the recipe, which the config has not."""
    path = Path(source.path, "README.md")
    if not read_metadata(source.model_config) or not path.is_file():
        return None
    text = _OLD_ORIGIN.sub(lambda origin: without_folders(origin[0]), path.read_text("utf-8"))
    return _RECIPE_BLOCK.sub(lambda block: public_recipe(yaml.safe_load(block[0])), text)


def _with_section(text: str, title: str, content: str) -> str:
    """Puts a section before the one on training, in place of any that has its title."""
    text = re.sub(rf"^## {title}\n.*?(?=^## |\Z)", "", text, flags=re.DOTALL | re.MULTILINE)
    before, heading, after = text.partition("## Training\n")
    return f"{before.rstrip()}\n\n## {title}\n\n{content}\n\n{heading}{after}"


def _score_table(scores: dict[str, Any]) -> str:
    rows = [
        [f"`{name}`", value, *scores[f"{name}_interval"]]
        for name, value in scores.items()
        if f"{name}_interval" in scores
    ]
    table = tabulate(rows, ["Measure", "Score", "From", "To"], "github", floatfmt=".4f")
    return f"These are from `bert-recipes evaluate`, with 95% intervals.\n\n{table}"


def model_card(trained: Trained, phases: Sequence[Phase], facts: Facts) -> str:
    is_unchanged = phases == read_metadata(trained.source.model_config).get("history")
    is_older = phases[-1]["kind"] == "source"
    try:
        earlier = _earlier_card(trained.source) if is_unchanged or is_older else None
        card = ModelCard(earlier or _new_card(trained, phases))
    except (yaml.YAMLError, ValueError, AttributeError) as error:
        raise UserError(
            f"The README.md in {trained.source.path} cannot be read: {first_line(error)}. Mend it, or move it away."
        ) from None
    if facts.languages:
        card.data.language = [*facts.languages]
    if facts.license:
        card.data.license = facts.license
    if facts.corpus:
        card.text = _with_section(card.text, "Corpus", _literal(facts.corpus))
    if facts.scores:
        card.text = _with_section(card.text, "Scores", _score_table(_read_scores(facts.scores, trained.source)))
    return card.content
