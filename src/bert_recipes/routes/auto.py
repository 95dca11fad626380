"""One search from its start to its end: the data, the models, the routes and the outcome."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from bert_recipes.checkpoints.sources import is_finetuned, open_model
from bert_recipes.console import notice, say
from bert_recipes.errors import UserError
from bert_recipes.evaluation.sampling import spread_numbers
from bert_recipes.labelled.overlap import KeyedFile, SeenRows
from bert_recipes.paths import hub_id
from bert_recipes.readers.inputs import Source
from bert_recipes.routes.attempts import MOST_FOR_THE_TEST, Attempts
from bert_recipes.routes.costs import TINY, Machine, Published
from bert_recipes.routes.journal import Journal, open_journal
from bert_recipes.routes.outcome import conclude
from bert_recipes.routes.rows import Rows, Splits
from bert_recipes.routes.search import LookUp, Search
from bert_recipes.routes.steps import Steps
from bert_recipes.routes.text import RawText, draw_text, without_learnt_rows
from bert_recipes.suites.jobs import folder_name

# The first is strong on sentences, and the second on names. The third is half of the second, for a short budget.
# The last is the strongest in most of its hundred languages, but needs the most steps.
DEFAULT_MODELS = (
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "google-bert/bert-base-multilingual-cased",
    "distilbert/distilbert-base-multilingual-cased",
    "FacebookAI/xlm-roberta-base",
)
# For each second of the budget. A base-size model reads so much validation text in a tenth of it, on two cores.
_VALIDATION_CHARACTERS, _MOST_TEXT_BYTES = 200, 50_000
_FEWEST_VALIDATION_ROWS, _FEWEST_TEST_ROWS = 300, 2000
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
    affordable = int(len(rows) * _VALIDATION_CHARACTERS * request.budget / max(rows.characters, 1))
    count = journal.decided("validation rows", lambda: min(max(affordable, _FEWEST_VALIDATION_ROWS), len(rows)))
    if count < len(rows):
        notice(f"To keep to the budget, the routes are scored on {count:,} of the {len(rows):,} validation rows.")
    return replace(request.splits, validation=rows.only(spread_numbers(len(rows), count)))


def _affordable_test(rows: Rows, budget: float, journal: Journal) -> Rows:
    slowest = max(route.seconds_a_character for route in journal.routes.values())
    affordable = int(len(rows) * MOST_FOR_THE_TEST * budget / (slowest * max(rows.characters, 1)))
    count = journal.decided(f"test rows of {rows.digest}", lambda: min(max(affordable, _FEWEST_TEST_ROWS), len(rows)))
    if count < len(rows):
        notice(f"To keep to the budget, {count:,} of the {len(rows):,} test rows are scored. `evaluate` scores all.")
    return rows.only(spread_numbers(len(rows), count))


def _identity(location: str, splits: Splits) -> str:
    """Returns what tells a model from any other. It refuses one that was trained on rows that are scored here."""
    if name := hub_id(location):
        return name
    source = open_model(location)
    if source.record:
        trained = SeenRows.from_plain(source.record.seen_rows).trained
        for rows in filter(None, (splits.validation, splits.test)):
            if not trained.isdisjoint(KeyedFile.of(rows.sheet, rows.task.row_keys).all_keys()):
                raise UserError(
                    f"{location} was trained on rows of {rows.sheet.name} that are scored here, so it would win "
                    "unfairly. Name the model that it started from, or give other rows as --eval_file and --test_file."
                )
    elif is_finetuned(source):
        notice(f"{location} is a fine-tuned export. If it was trained on rows that are scored here, it wins unfairly.")
    return source.identity


def _name_of(location: str, identity: str, journal: Journal) -> str:
    """Returns the last part of the model's location, with a number if another model has had that name."""

    def unused() -> str:
        taken = {str(name).casefold() for key, name in journal.state.decisions.items() if key.startswith("name of ")}
        name = folder_name(location.rstrip("/").rpartition("/")[2])[:60]
        numbered = (f"{name}-{number}" if number > 1 else name for number in range(1, len(taken) + 2))
        return next(own for own in numbered if own.casefold() not in taken)

    return journal.decided(f"name of {identity}", unused)


def _look_up(request: Request, location: str, name: str, validation: Rows) -> LookUp:
    """A model that the user has named must be there, which is checked at once. A default one can wait."""
    look_up = partial(Published.look_up, location, name, validation, is_trimmed=bool(request.text))
    if request.models:
        model = look_up()
        return lambda: model

    def if_given() -> Published | None:
        try:
            return look_up()
        except UserError as error:
            notice(str(error))
            return None

    return if_given


def _draw_text(request: Request, machine: Machine, journal: Journal, text: RawText) -> str | None:
    """Draws the sample, unless an earlier command has. Returns the hash of the test rows that it was kept free of."""

    def draw() -> str | None:
        size = min(_TEXT_SHARE * request.budget / machine.training(TINY, 1, 0), _MOST_TEXT_BYTES * request.budget)
        draw_text(request.text, request.splits, round(min(max(size, _TEXT_BYTES[0]), _TEXT_BYTES[1])), text)
        return request.splits.test.digest if request.splits.test else None

    return journal.decided("text without the test rows", draw)


def search(request: Request, steps: Steps, began: float) -> dict[str, Any]:
    """Returns the content of results.json. `began` is `time.monotonic()` at the command's start."""
    folder, budget, most = request.folder, request.budget, request.most_milliseconds
    machine = Machine.measured(request.device)
    locations = {_identity(location, request.splits): location for location in request.models or DEFAULT_MODELS}
    with open_journal(folder, request.inputs, began) as journal:
        splits, text = _with_affordable_validation(request, journal), RawText(folder / "data" / "text")
        names = {_name_of(location, identity, journal): location for identity, location in locations.items()}
        options = [budget, [*names], None if request.text else most]
        is_finished = journal.state.finished_with == options
        if not is_finished:
            say(f"device: {machine.device}; {max(budget - journal.spent, 0):,.0f} of {budget:,.0f} s are left")
            if journal.state.routes:
                say("Finished routes stay as they are. To make them anew with this budget, name another --out.")
            models = {name: _look_up(request, own, name, splits.validation) for name, own in names.items()}
        kept_free_of = _draw_text(request, machine, journal, text)
        if request.text and splits.test and splits.test.digest != kept_free_of:
            splits = replace(splits, test=without_learnt_rows(splits.test, text))
        if not is_finished:
            with journal.changing() as state:
                state.models, state.not_tried, state.finished_with = [*names], {}, None
            work = Attempts(folder, budget, journal, steps, machine, splits, splits.write(folder / "data"), text)
            Search(work, bool(request.text), most or math.inf).run(models, are_defaults=not request.models)
            with journal.changing() as state:
                state.finished_with = None if work.has_failed else options
        if splits.test:
            splits = replace(splits, test=_affordable_test(splits.test, budget, journal))
        return conclude(folder, journal, splits, budget, most)
