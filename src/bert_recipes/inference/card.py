"""An export's model card, from what its run recorded."""

import re
from pathlib import Path
from typing import Any

import yaml
from tabulate import tabulate

from bert_recipes.checkpoints.folder import RunFolder
from bert_recipes.checkpoints.reader import RECORD_KEY, Checkpoint
from bert_recipes.checkpoints.record import Record
from bert_recipes.config.parsing import TARGET
from bert_recipes.console import notice
from bert_recipes.encoders.loading import Trained
from bert_recipes.errors import UserError
from bert_recipes.runlog import METRICS, RECIPE, last_evaluation

_PRIVATE = ("loggers",)  # They name accounts, and may hold keys.
_SECRET_IN_URL = re.compile(r"(?<=://)[^/\s]*@|(?<=\S)\?\S*=\S*")


def _stated(values: Any) -> Any:
    if not isinstance(values, dict):
        return _SECRET_IN_URL.sub("", values) if isinstance(values, str) else values
    kept = {name: _stated(value) for name, value in values.items() if value is not None and name not in _PRIVATE}
    return {name: value for name, value in kept.items() if value != {} or values[name] == {}}


def _public(recipe: dict[str, Any]) -> dict[str, Any]:
    """Leaves out the options of the user's own callbacks, which may hold an address or a key to report to."""
    callbacks = {
        name: {TARGET: options[TARGET]} if isinstance(options, dict) and TARGET in options else options
        for name, options in recipe.get("callbacks", {}).items()
    }
    return _stated({**recipe, "callbacks": callbacks})


def _scores(source: Checkpoint, record: Record) -> dict[str, Any]:
    """Returns the checkpoint's own scores, or else the last ones up to its step in the log of its run's folder."""
    if record.scores:
        return record.scores
    folder = RunFolder(source.path.rpartition("/")[0] or ".")
    try:
        is_its_own = yaml.safe_load(folder.read_text(RECIPE) or "{}").get("run_name") == record.recipe["run_name"]
        return last_evaluation(folder.read_text(METRICS), source.step) if is_its_own else {}
    except UserError:
        return {}


def _training(source: Checkpoint) -> str:
    if (record := source.record) is None:
        steps = f" after {source.step:,} steps" if source.step else ""
        return f"It was exported from `{Path(source.path).name}`{steps}, which holds no recipe or metrics."
    done = "fine-tuned" if record.is_finetuning else "pre-trained"
    text = f"It was {done} for {source.step:,} of {record.total_steps:,} steps, at up to {record.length} tokens."
    if record.origins and not record.recipe.get("random_init"):
        text += f" It began from `{_stated(record.origins[0].path)}`."
    if scores := {name: value for name, value in _scores(source, record).items() if name != "distinct_predictions"}:
        text += f"\n\nOn its evaluation data:\n\n{tabulate([scores], 'keys', 'github', floatfmt='.4f')}"
    else:
        text += " No evaluation is on record."
        notice(f"No evaluation is on record beside {source.path}, so the model card has no metrics.")
    recipe = yaml.safe_dump(_public(record.recipe), sort_keys=False, allow_unicode=True)
    return f"{text}\n\n## Recipe\n\n```yaml\n{recipe}```"


def model_card(trained: Trained) -> str:
    source, config = trained.source, trained.model.config
    earlier = Path(source.path, "README.md")
    if RECORD_KEY in (source.model_config or {}) and earlier.is_file():  # An export of an export.
        return earlier.read_text("utf-8")
    trust = ", trust_remote_code=True" if trained.encoder.remote_code() else ""
    front = {"library_name": "transformers", "pipeline_tag": trained.head.pipeline, "tags": ["bert-recipes"]}
    parameters = trained.model.num_parameters()
    has_labels = trained.head.name in ("classify", "tag")
    labels = f" Its outputs are: {', '.join(map(str, config.id2label.values()))}." if has_labels else ""
    return f"""---
{yaml.safe_dump(front, sort_keys=False)}---

# {source.record.recipe["run_name"] if source.record else config.model_type}

A `{type(trained.model).__name__}` with {config.num_hidden_layers} layers and {parameters:,} parameters.{labels}

```python
from transformers import pipeline

predict = pipeline("{trained.head.pipeline}", "PATH_TO_THIS_FOLDER"{trust})
```

## Training

{_training(source)}
"""
