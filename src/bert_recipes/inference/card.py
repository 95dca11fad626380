"""An export's model card: what the user says of the model, the phases that it went through, and its scores."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCard

from bert_recipes.checkpoints.metadata import read_metadata
from bert_recipes.checkpoints.reader import Checkpoint
from bert_recipes.checkpoints.record import Record
from bert_recipes.checkpoints.sources import Phase, phases_of
from bert_recipes.config.public import HIDDEN, public_recipe, public_yaml
from bert_recipes.encoders.loading import Trained
from bert_recipes.encoders.sentence import sentence_head_of
from bert_recipes.errors import UserError, first_line
from bert_recipes.inference.card_code import usage_code
from bert_recipes.inference.card_scores import evaluated_scores, has_collapsed, own_scores
from bert_recipes.inference.card_windows import long_texts_section
from bert_recipes.inference.earlier_cards import made_public
from bert_recipes.inference.edits import CARD
from bert_recipes.inference.markdown import literal
from bert_recipes.inference.trials import input_names

_HERE = '"PATH_TO_THIS_FOLDER"'
_COLLAPSED = "\n**This model has collapsed:** it gave nearly all of its evaluation data the same answer.\n"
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


@dataclass(frozen=True)
class Facts:
    """What only the user knows."""

    languages: Sequence[str] = ()
    license: str | None = None
    corpus: str | None = None
    scores: str | None = None  # A file with the output of `evaluate --json`.


def _describe_phase(phase: Phase) -> str:
    if phase["kind"] == "source":
        return f"It began as {literal(phase['name']) if 'name' in phase else 'another model'}."
    if phase["kind"] == "adapted":
        return f"It was adapted, to have {' and '.join(phase['changes'])}."
    text = (
        f"It was {phase['kind']} on the task {literal(phase['task'])}, up to step {phase['step']:,} of "
        f"{phase['total_steps']:,}. A step had {phase['batch_size']:,} samples of up to {phase['max_seq_len']} tokens."
    )
    if "cooled_from" in phase:
        text += f" It was cooled down from step {phase['cooled_from']:,} of a longer run."
    for mix in phase.get("mixes", ()):
        shares = ", ".join(f"{literal(name)} {share:.1%}" for name, share in mix["shares"].items())
        text += f"\n    - From step {mix['first_step']:,}, its data was: {shares}."
    return text


def _last_phase(source: Checkpoint, record: Record) -> str:
    recipe = public_yaml(record.recipe, record.private_keys)
    return f"\n{own_scores(source, record)}\n\n## Recipe\n\n```yaml\n{recipe}```\n"


def _title(trained: Trained, record: Record | None) -> str:
    name = public_recipe(record.recipe, record.private_keys)["run_name"] if record else HIDDEN
    return literal(trained.model.config.model_type if name == HIDDEN else name)


def _new_card(trained: Trained, phases: Sequence[Phase]) -> str:
    source, config = trained.source, trained.model.config
    record = None if phases[-1]["kind"] == "adapted" else source.record
    trust = ", trust_remote_code=True" if trained.encoder.remote_code() else ""
    front: dict[str, Any] = {"library_name": "transformers", "pipeline_tag": trained.head.pipeline}
    front["tags"] = ["bert-recipes"]
    if "/" in phases[0].get("name", ""):  # The hub takes only an id with its owner.
        front["base_model"] = phases[0]["name"]
    size = f"{config.num_hidden_layers} layers and {trained.model.num_parameters():,} parameters"
    has_labels = trained.head.name in ("classify", "tag")
    labels = f" Its outputs are: {', '.join(map(literal, config.id2label.values()))}." if has_labels else ""
    history = "\n".join(f"{number}. {_describe_phase(phase)}" for number, phase in enumerate(phases, 1))
    usage = usage_code(trained, _HERE + trust, "token_type_ids" in input_names(trained))
    if head := sentence_head_of(source):
        front |= {"library_name": "sentence-transformers", "pipeline_tag": "sentence-similarity"}
        usage = f"from sentence_transformers import SentenceTransformer\n\nmodel = SentenceTransformer({_HERE}{trust})"
        if head.prepared.query or head.prepared.document:
            usage += '\nquery, document = model.encode_query("A question?"), model.encode_document("A passage.")'
    if trained.metadata.get("reranks"):
        front |= {"library_name": "sentence-transformers", "pipeline_tag": "text-ranking"}
        usage = f"from sentence_transformers import CrossEncoder\n\nmodel = CrossEncoder({_HERE}{trust})"
        usage += '\nscores = model.predict([("A question?", "A passage.")])'
    return f"""---
{yaml.safe_dump(front, sort_keys=False)}---

# {_title(trained, record)}
{_COLLAPSED if has_collapsed(source) else ""}
A `{type(trained.model).__name__}` with {size}.{labels}

```python
{usage}
```
{long_texts_section(trained, _HERE + trust)}{"" if trained.head.generates else _LORA.format(here=_HERE, trust=trust)}
## Training

{history}
{_last_phase(source, record) if record else ""}"""


def _earlier_card(trained: Trained) -> str | None:
    """Returns the card of an export that is exported again. It has the recipe, which the config has not."""
    source = trained.source
    path, metadata = Path(source.path, CARD), read_metadata(source.model_config)
    if not metadata or not path.is_file():
        return None
    text = path.read_text("utf-8-sig")
    return text if "sha256" in metadata else made_public(text, _title(trained, None))


def _with_section(text: str, title: str, content: str) -> str:
    """Puts a section before the one on training, in place of any that has its title."""
    text = re.sub(rf"^## {title}\n.*?(?=^## |\Z)", "", text, flags=re.DOTALL | re.MULTILINE)
    before, heading, after = text.partition("## Training\n")
    return f"{before.rstrip()}\n\n## {title}\n\n{content}\n\n{heading}{after}"


def model_card(trained: Trained, phases: Sequence[Phase], facts: Facts) -> str:
    try:
        earlier = _earlier_card(trained) if phases == phases_of(trained.source) else None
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
        card.text = _with_section(card.text, "Corpus", literal(facts.corpus))
    if facts.scores:
        card.text = _with_section(card.text, "Scores", evaluated_scores(facts.scores, trained.source))
    return card.content
