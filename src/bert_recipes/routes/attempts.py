"""What all routes share: the time that is left, runs that are sized to a share of it, and a finished route's record."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from bert_recipes.checkpoints.folder import RunFolder
from bert_recipes.console import notice, say
from bert_recipes.errors import UserError
from bert_recipes.evaluation.estimates import Estimate
from bert_recipes.evaluation.paired import difference, plain_difference
from bert_recipes.routes import measuring
from bert_recipes.routes.costs import Machine, Size
from bert_recipes.routes.journal import LINEAR, Journal, Route
from bert_recipes.routes.rows import Splits
from bert_recipes.routes.steps import Steps
from bert_recipes.routes.text import RawText
from bert_recipes.suites.jobs import folder_name
from bert_recipes.training.defaults import usual_epochs

Keys = dict[str, Any]

FEWEST_STEPS = 100
TOKENS_A_STEP = 32 * 128  # In pre-training.
MOST_FOR_THE_TEST = 0.3  # Of the budget.
_SAFE_SHARE = 0.85  # A run that is estimated to need more of its time than this is given that time as its length.
_OVERRUN = 1.3  # A run is stopped after this many times its share, and what it has learnt by then is used.
_BYTES_FOR_WHOLE_BATCHES = 200_000  # Less text may not fill one.
_OF_EVERY_RUN = {"save_interval": "3m"}


class NotTried(Exception):
    """Its text is the reason."""


class Sized(NamedTuple):
    """The keys that make a run fit its share of the time."""

    keys: Keys
    seconds: float


def minutes(seconds: float) -> str:
    return f"{seconds / 60:,.0f} min" if seconds >= 100 else f"{max(seconds, 0):.0f} s"


def require(seconds: float, share: float) -> None:
    if seconds > share:
        raise NotTried(f"it needs about {minutes(seconds)}, and its share of the time is {minutes(share)}")


@dataclass
class Attempts:
    folder: Path
    budget: float
    journal: Journal
    steps: Steps
    machine: Machine
    splits: Splits
    data_keys: Keys
    text: RawText
    has_failed: bool = False

    @property
    def left(self) -> float:
        """The seconds that are left for routes, beside those for the test and the report."""
        slowest = max((route.seconds_a_character for route in self.journal.routes.values()), default=0)
        test = 1.3 * slowest * self.splits.test.characters if self.splits.test else 0
        return 0.985 * self.budget - self.journal.spent - 5 - min(test, MOST_FOR_THE_TEST * self.budget)

    # A route.

    def leave_out(self, name: str, reason: str) -> None:
        with self.journal.changing() as state:
            state.not_tried[name] = reason

    def place_of(self, name: str) -> Path:
        return self.folder / "routes" / folder_name(name)

    def sized(self, name: str, plan: Callable[[], Sized]) -> Sized:
        return Sized(*self.journal.decided(name, plan))

    def attempt(
        self, name: str, model: str | None, plan: Callable[[], Sized], make: Callable[[Sized, Path], Path]
    ) -> Route | None:
        """Returns the route, unless it is not tried or fails.

        Args:
            model: The name of the published model that it depends on.
            plan: It sizes the route's run, or raises `NotTried`.
            make: It takes that and a folder, and returns the export.
        """
        if route := self.journal.routes.get(name):
            self.steps.adopt(self.folder / route.export, route.commands)
            return route
        place = self.place_of(name)
        try:
            sized = self.sized(name, plan)
            say(f"== {name}, with {minutes(self.budget - self.journal.spent)} left")
            route = self._measured(name, model, make(sized, place))
        except NotTried as reason:
            self.leave_out(name, str(reason))
            return None
        except UserError as error:
            if name == LINEAR:
                raise
            self._note_failure(name, place, error)
            return None
        with self.journal.changing() as state:
            state.routes[name] = route
        if (place / "run").exists():  # The export has its weights.
            RunFolder(str(place / "run")).remove_checkpoints()
        metric = self.splits.validation.metric
        say(f"  {metric} {route.score:.3f}, {route.megabytes:.1f} MB, {route.milliseconds:.2f} ms")
        return route

    def _note_failure(self, name: str, place: Path, error: UserError) -> None:
        """A route that has saved nothing is sized anew by the next command, which may have more time."""
        notice(f"{name} has failed, and the search goes on. {error}")
        self.has_failed = True
        with self.journal.changing() as state:
            state.not_tried[name] = f"it failed. {error}"
            for question, runs in ((name, "*"), (f"fine-tuning {name}", "run")):
                if not any(place.glob(f"{runs}/*-rank0.pt")):
                    state.decisions.pop(question, None)

    @cached_property
    def _linear_score(self) -> Estimate:
        rows = self.splits.validation
        return rows.score(measuring.predictions(self.folder / self.journal.routes[LINEAR].export, rows)[0])

    def _measured(self, name: str, model: str | None, export: Path) -> Route:
        rows = self.splits.validation
        predictions, seconds = measuring.predictions(export, rows)
        score = rows.score(predictions)
        if not math.isfinite(score.value):
            raise UserError("Its predictions are not numbers, so its training has diverged.")
        lead = None if name == LINEAR else difference(self._linear_score, score)
        return Route(
            name,
            score.value,
            measuring.megabytes(export),
            measuring.milliseconds(export, rows),
            export.relative_to(self.folder).as_posix(),
            [] if name == LINEAR else self.steps.lines_of(export),
            plain_difference(rows.metric, lead) if lead else None,
            model,
            seconds / max(rows.characters, 1),
        )

    # Fine-tuning.

    def ending(self, size: Size) -> float:
        """Returns the seconds that a route takes beside its run: to start it, and to export and score the model."""
        return size.overhead + self.machine.serving(size, self.splits.validation.characters)

    def fine_tuning_seconds(self, size: Size) -> tuple[float, float]:
        """Returns the seconds of the shortest run that is worth making, and of one of the usual length."""
        train = self.splits.train
        steps = math.ceil(len(train) / (16 if train.task.labels_each_word else 32))  # The two recipes' batches.
        epoch = self.machine.training(size, train.characters, steps)
        evaluation = self.machine.reading(size, self.splits.validation.characters)
        usual = usual_epochs(self.splits.recipe, steps) * (epoch + evaluation)
        return epoch * min(1, FEWEST_STEPS / steps) + 2 * self.ending(size), usual + self.ending(size)

    def fine_tuning(self, size: Size, share: float) -> Sized:
        shortest, usual = self.fine_tuning_seconds(size)
        if usual <= _SAFE_SHARE * share:
            return Sized({}, share)
        require(shortest, share)
        return Sized({"max_duration": f"{min(share, usual) - self.ending(size):.0f}s", "eval_interval": "1dur"}, share)

    def fine_tuned(self, recipe: str, start: Keys, sized: Sized, place: Path, size: Size) -> Path:
        """Returns the export."""
        keys = {**start, **sized.keys, **self.data_keys, "baselines": False, "device": self.machine.device}
        keys["allow_unknown"] = True  # The scores will show what that costs.
        limit = min(_OVERRUN * sized.seconds, self.left - self.ending(size) / 2)
        return self.steps.export(
            self.steps.run_recipe(recipe, keys | _OF_EVERY_RUN, place / "run", limit), place / "export"
        )

    # Pre-training.

    def pretraining(self, size: Size, passes: int, share: float) -> Sized:
        characters = passes * self.text.size
        whole = self.machine.training(size, characters, characters * size.tokens_a_character / TOKENS_A_STEP)
        is_ample = whole + size.overhead <= _SAFE_SHARE * share
        return Sized({"max_duration": f"{passes}ep" if is_ample else f"{share:.0f}s"}, share)

    def pretrained(self, recipe: str, start: Keys, sized: Sized, tokenizer: Path | str, place: Path) -> Path:
        """Returns the run. One that has ended is not started again, even if it was stopped short."""
        run = place / "pretraining"

        def train() -> list[str]:
            flags: Keys = {"dataset": self.text.folder, "out_root": place / "corpus", "tokenizer": tokenizer}
            flags |= {"max_seq_len": start.get("max_seq_len", 128), "pack": True}
            corpus = self.steps.run_command("convert", [], flags, place / "corpus" / "manifest.json")
            keys = {**start, **sized.keys, "data_local": corpus, "eval_interval": "1dur", "eval_subset_num_batches": 4}
            keys |= {"train_loader.drop_last": False} if self.text.size < _BYTES_FOR_WHOLE_BATCHES else {}
            keys |= {"probes": None, "model.compile": False, "device": self.machine.device, **_OF_EVERY_RUN}
            return self.steps.lines_of(
                self.steps.run_recipe(recipe, keys, run, min(_OVERRUN * sized.seconds, self.left))
            )

        self.steps.adopt(run, self.journal.decided(f"commands of {place.name}", train))
        return run
