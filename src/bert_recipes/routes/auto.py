"""One search from its start to its end: the data, the models, the routes and the outcome."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bert_recipes.console import notice, say
from bert_recipes.errors import UserError
from bert_recipes.evaluation.sampling import spread_numbers
from bert_recipes.readers.inputs import Source
from bert_recipes.routes.costs import TINY, Machine, Published
from bert_recipes.routes.journal import Journal, open_journal
from bert_recipes.routes.outcome import conclude
from bert_recipes.routes.rows import Splits
from bert_recipes.routes.search import Search
from bert_recipes.routes.steps import Steps
from bert_recipes.routes.text import draw_text
from bert_recipes.suites.jobs import folder_name

# The first is strong on sentences, and the second on names. The third is half of the second, for a short budget.
# The last is the strongest in most of its hundred languages, but needs the most steps.
DEFAULT_MODELS = (
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "google-bert/bert-base-multilingual-cased",
    "distilbert/distilbert-base-multilingual-cased",
    "FacebookAI/xlm-roberta-base",
)
_VALIDATION_CHARACTERS_A_SECOND = (
    200  # Of the budget. A base-size model then reads them in a tenth of it, on two cores.
)
_FEWEST_VALIDATION_ROWS = 300
_TEXT_SHARE = 0.25  # The sample has as much text as `encoder-tiny` trains on in this share of the budget.
_TEXT_BYTES = (1e6, 200e6)  # The least and the most.


@dataclass(frozen=True)
class Request:
    folder: Path
    budget: float  # In seconds.
    splits: Splits
    text: Source | None
    models: Sequence[str]  # With none, they are the default ones.
    most_milliseconds: float | None
    device: str | None

    @property
    def inputs(self) -> str:
        files = [entry.identity for entries in self.text.splits.values() for entry in entries] if self.text else []
        parts = [self.splits.train.digest, self.splits.validation.digest, self.splits.keys, sorted(files)]
        return hashlib.sha256(ascii(parts).encode()).hexdigest()


def _with_affordable_validation(request: Request, journal: Journal) -> Splits:
    rows = request.splits.validation
    affordable = int(len(rows) * _VALIDATION_CHARACTERS_A_SECOND * request.budget / max(rows.characters, 1))
    count = journal.decided("validation rows", lambda: min(max(affordable, _FEWEST_VALIDATION_ROWS), len(rows)))
    if count < len(rows):
        notice(f"To keep to the budget, the routes are scored on {count:,} of the {len(rows):,} validation rows.")
    return replace(request.splits, validation=rows.only(spread_numbers(len(rows), count)))


def _name_of(location: str, journal: Journal) -> str:
    """Returns the last part of the model's location, with a number if another model has had that name."""

    def unused() -> str:
        taken = {str(name).casefold() for key, name in journal.state.decisions.items() if key.startswith("name of ")}
        name = folder_name(location.rstrip("/").rpartition("/")[2])[:60]
        numbered = (f"{name}-{number}" if number > 1 else name for number in range(1, len(taken) + 2))
        return next(own for own in numbered if own.casefold() not in taken)

    return journal.decided(f"name of {location.rstrip('/')}", unused)


def _models(request: Request, splits: Splits, journal: Journal) -> dict[str, Published | str]:
    """A model that the user has named must be there. For a default one that is not, the result has the reason."""
    models: dict[str, Published | str] = {}
    for location in request.models or DEFAULT_MODELS:
        name = _name_of(location, journal)
        try:
            models[name] = Published.look_up(location, name, splits.validation)
        except UserError as error:
            if request.models:
                raise
            notice(str(error))
            models[name] = "the hub does not give it"
    return models


def search(request: Request, steps: Steps, began: float) -> dict[str, Any]:
    """Returns the content of results.json. `began` is `time.monotonic()` at the command's start."""
    folder, budget, most = request.folder, request.budget, request.most_milliseconds
    machine = Machine.measured(request.device)
    with open_journal(folder, request.inputs, began) as journal:
        splits = _with_affordable_validation(request, journal)
        options = [budget, [*request.models], None if request.text else most]
        if journal.state.finished_with != options:
            say(f"device: {machine.device}; {max(budget - journal.spent, 0):,.0f} of {budget:,.0f} s are left")
            models = _models(request, splits, journal)
            size = min(max(_TEXT_SHARE * budget / machine.training(TINY, 1, 0), _TEXT_BYTES[0]), _TEXT_BYTES[1])
            text = draw_text(request.text, request.splits, round(size), folder / "data" / "text")
            with journal.changing() as state:
                state.not_tried, state.finished_with = {}, None
            keys = splits.write(folder / "data")
            routes = Search(
                folder, budget, journal, steps, machine, splits, keys, text, bool(request.text), most or math.inf
            )
            routes.run(models, are_defaults=not request.models)
            with journal.changing() as state:
                state.finished_with = None if routes.has_failed else options
        return conclude(folder, journal, splits, budget, most)
