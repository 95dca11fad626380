"""Tries the routes from the cheapest up, and gives the time to those that lead.

A head on frozen states shows within a minute which published model knows the language, and that one is fine-tuned
first. Each later route gets a share of the time that is then left, so time that one does not need passes to the next.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from bert_recipes.checkpoints.metadata import ModelMetadata
from bert_recipes.console import notice, say
from bert_recipes.errors import UserError
from bert_recipes.evaluation.baselines.labels import MOST_CHARACTERS, fit_linear
from bert_recipes.evaluation.estimates import Estimate
from bert_recipes.evaluation.paired import difference, plain_difference
from bert_recipes.inference.replacing import replacing_export
from bert_recipes.routes import measuring
from bert_recipes.routes.costs import TINY, Machine, Published, Size, token_count
from bert_recipes.routes.journal import LINEAR, Journal, Route
from bert_recipes.routes.rows import Splits
from bert_recipes.routes.steps import Steps
from bert_recipes.routes.text import RawText
from bert_recipes.suites.jobs import folder_name
from bert_recipes.tasks.linear import LinearExport
from bert_recipes.tasks.tagging import unspaced_unit
from bert_recipes.tokenization.tokenizer import Tokenizer
from bert_recipes.training.defaults import usual_epochs

Keys = dict[str, Any]

# Shares of the whole budget.
_FROZEN_ROWS_SHARE = 0.025  # For one model to read the training rows.
_FROZEN_SHARE = 0.1  # No further default model is looked at once the heads have taken this.
_MOST_FOR_THE_TEST = 0.3
# Shares of the time that is left.
_LEADER_SHARE = 0.5
_FOLLOWER_SHARE = 0.12
_CONTINUING_SHARE = 0.3
_PRETRAINING_SHARES = {True: 0.35, False: 0.55}  # The key says whether a published model is ahead, and will teach.
_TEACHER_SHARE = 0.45  # Of the student's time.

_GAIN_OF_FINE_TUNING = 0.12  # A model whose frozen score is further behind the linear one will hardly catch up.
_MOST_LENGTHENING = 1.03  # If trimming gives the validation rows more tokens than this, it has had too little text.
_FEWEST_ROWS, _FEWEST_STEPS = 200, 100
_FEWEST_CONTINUED_TOKENS = 1e6
_PASSES = {"encoder-tiny": 10, "language-transfer": 3}  # The most, over the raw text.
_TOKENS_A_STEP = 32 * 128
_STUDENT_EPOCHS = (4, 8)  # The fewest and the most.
_MOST_TAUGHT_ROWS = 200_000
_SAVING = {"save_interval": "3m"}


class NotTried(Exception):
    """Its text is the reason."""


def _minutes(seconds: float) -> str:
    return f"{seconds / 60:,.0f} min" if seconds >= 100 else f"{max(seconds, 0):.0f} s"


def _require(seconds: float, share: float) -> None:
    if seconds > share:
        raise NotTried(f"it needs about {_minutes(seconds)}, and its share of the time is {_minutes(share)}")


@dataclass
class Search:
    folder: Path
    budget: float
    journal: Journal
    steps: Steps
    machine: Machine
    splits: Splits
    data_keys: Keys
    text: RawText
    has_raw_text: bool
    most_milliseconds: float
    has_failed: bool = False

    @property
    def _routes(self) -> dict[str, Route]:
        return self.journal.state.routes

    @property
    def _left(self) -> float:
        """The seconds that are left for routes, beside those for the test and the report."""
        slowest = max((route.seconds_a_character for route in self._routes.values()), default=0)
        test = 1.3 * slowest * self.splits.test.characters if self.splits.test else 0
        return 0.985 * self.budget - self.journal.spent - 5 - min(test, _MOST_FOR_THE_TEST * self.budget)

    def run(self, models: Mapping[str, Published | str], are_defaults: bool) -> None:
        """`models` are by their names. A text says why one is not at hand."""
        self._attempt(LINEAR, dict, self._linear)
        ranked = self._ranked_by_frozen_heads(models, are_defaults)
        for place, (model, frozen) in enumerate(ranked):
            self._fine_tuned(model, frozen, is_first=not place)
        if not self.has_raw_text:
            self._leave_out("continued, from scratch and student", "they need raw text, from --text")
            return
        for model, _ in ranked[:1]:
            self._continued(model)
        if self._from_scratch():
            self._student()

    # What all routes share.

    def _leave_out(self, name: str, reason: str) -> None:
        with self.journal.changing() as state:
            state.not_tried[name] = reason

    def _attempt(self, name: str, plan: Callable[[], Keys], make: Callable[[Keys, Path], Path]) -> Route | None:
        """`plan` returns the route's settings, or raises `NotTried`. `make` takes those and a folder, and exports."""
        if route := self._routes.get(name):
            self.steps.adopt(self.folder / route.export, route.commands)
            return route
        try:
            keys = self.journal.decided(name, plan)
            say(f"== {name}, with {_minutes(self.budget - self.journal.spent)} left")
            route = self._measured(name, make(keys, self.folder / "routes" / folder_name(name)))
        except NotTried as reason:
            self._leave_out(name, str(reason))
            return None
        except UserError as error:
            if name == LINEAR:
                raise
            notice(f"{name} has failed, and the search goes on. {error}")
            self._leave_out(name, f"it failed. {error}")
            self.has_failed = True
            return None
        with self.journal.changing() as state:
            state.routes[name] = route
        metric = self.splits.validation.metric
        say(f"  {metric} {route.score:.3f}, {route.megabytes:.1f} MB, {route.milliseconds:.2f} ms")
        return route

    @cached_property
    def _linear_score(self) -> Estimate:
        rows = self.splits.validation
        return rows.score(measuring.predictions(self.folder / self._routes[LINEAR].export, rows)[0])

    def _measured(self, name: str, export: Path) -> Route:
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
            seconds / max(rows.characters, 1),
        )

    def _ending(self, size: Size) -> float:
        """Returns the seconds that a route takes beside its run's steps."""
        return size.overhead + 2 * self.machine.reading(size, self.splits.validation.characters)

    def _trained(self, recipe: str, keys: Keys, place: Path, size: Size) -> Path:
        """Fine-tunes, and returns the export."""
        keys = {**keys, **self.data_keys, "device": self.machine.device, "baselines": False, **_SAVING}
        run = self.steps.run_recipe(recipe, keys, place / "run", self._left - size.overhead / 2)
        return self.steps.export(run, place / "export")

    def _steps(self, rows: float) -> int:
        return math.ceil(rows / (16 if self.splits.train.task.labels_each_word else 32))

    def _fine_tuning_seconds(self, size: Size) -> tuple[float, float]:
        """Returns the seconds of the shortest run that is worth making, and of one of the usual length."""
        train, steps = self.splits.train, self._steps(len(self.splits.train))
        epoch = self.machine.training(size, train.characters, steps)
        evaluation = self.machine.reading(size, self.splits.validation.characters)
        usual = usual_epochs(self.splits.recipe, steps) * (epoch + evaluation)
        return epoch * min(1, _FEWEST_STEPS / steps) + 2 * self._ending(size), usual + self._ending(size)

    def _length(self, size: Size, share: float) -> Keys:
        """Returns the keys of a fine-tuning run that ends within `share` seconds."""
        shortest, usual = self._fine_tuning_seconds(size)
        if usual <= share:
            return {}
        _require(shortest, share)
        return {"max_duration": f"{share - self._ending(size):.0f}s", "eval_interval": "1dur"}

    def _pretraining(self, recipe: str, size: Size, share: float) -> Keys:
        """Returns the keys of a run on the raw text that ends within `share` seconds."""
        characters = _PASSES[recipe] * self.text.size
        whole = self.machine.training(size, characters, characters * size.tokens_a_character / _TOKENS_A_STEP)
        return {"max_duration": f"{_PASSES[recipe]}ep" if whole + size.overhead <= share else f"{share:.0f}s"}

    def _pretrained(self, recipe: str, keys: Keys, tokenizer: Path | str, place: Path) -> Path:
        flags: Keys = {"dataset": self.text.folder, "out_root": place / "corpus", "tokenizer": tokenizer}
        flags |= {"max_seq_len": keys.get("max_seq_len", 128), "pack": True}
        corpus = self.steps.run_command("convert", [], flags, place / "corpus" / "manifest.json")
        keys = {**keys, "data_local": corpus, "eval_interval": "1dur", "eval_subset_num_batches": 4, "probes": None}
        keys |= {"device": self.machine.device, **_SAVING}
        return self.steps.run_recipe(recipe, keys, place / "pretraining", self._left)

    # The routes.

    def _linear(self, keys: Keys, place: Path) -> Path:
        train = self.splits.train
        model = fit_linear(train.cells, train.labels, max(MOST_CHARACTERS, round(2000 * self.budget)))
        metadata: ModelMetadata = {"pairs": len(train.sheet.columns.texts) == 2}
        if train.task.labels_each_word:
            metadata |= {"entities": train.labels.are_entities, **unspaced_unit(train.sheet)}
        with replacing_export(place / "export", LINEAR) as staged:
            LinearExport(model, metadata).write(staged)
        return place / "export"

    def _start_of(self, model: Published) -> Keys:
        """Returns the keys that start a run from the trimmed model, or from the whole one if trimming harms it."""
        out = self.folder / "trimmed" / folder_name(model.name)
        flags = {"trim": True, "dataset": self.text.first, "overwrite": True}
        trimmed = self.steps.run_command("adapt", [model.location, out], flags, out / "config.json")

        def keeps_words() -> bool:
            lengthening = token_count(Tokenizer(str(trimmed)), self.splits.validation) / model.validation_tokens
            if lengthening > _MOST_LENGTHENING:
                say(
                    f"  Trimmed, it would need {lengthening - 1:.0%} more tokens. It stays whole, for want of raw text."
                )
            return lengthening <= _MOST_LENGTHENING

        start: Keys = {
            "load_path": trimmed if self.journal.decided(f"trim {model.name}", keeps_words) else model.location
        }
        return start | ({"max_seq_len": model.longest_input} if (model.longest_input or 256) < 256 else {})

    def _ranked_by_frozen_heads(
        self, models: Mapping[str, Published | str], are_defaults: bool
    ) -> list[tuple[Published, Route]]:
        train, began = self.splits.train, self.journal.decided("start of the heads", lambda: self.journal.spent)
        ranked: list[tuple[Published, Route]] = []

        def plan(model: Published) -> Keys:
            if are_defaults and ranked and self.journal.spent - began > _FROZEN_SHARE * self.budget:
                raise NotTried("the models before it have used the time for frozen heads")
            a_row = self.machine.reading(model.size, train.characters / len(train))
            rows = min(max(int(_FROZEN_ROWS_SHARE * self.budget / a_row), _FEWEST_ROWS), len(train), 10_000)
            own = rows * a_row + model.size.overhead + self._ending(model.size)
            _require(own + (self._fine_tuning_seconds(model.size)[0] if ranked else 0), _LEADER_SHARE * self._left)
            return {"task.fitted_rows": rows}

        def make(model: Published, keys: Keys, place: Path) -> Path:
            return self._trained(f"frozen-{self.splits.recipe}", self._start_of(model) | keys, place, model.size)

        for name, model in models.items():
            if isinstance(model, str):
                self._leave_out(name, model)
                self.has_failed = True
            elif route := self._attempt(f"frozen {name}", partial(plan, model), partial(make, model)):
                ranked.append((model, route))
        # Without raw text there is no student, so a model that is too slow to serve is of no use.
        most = math.inf if self.has_raw_text else self.most_milliseconds
        return sorted(ranked, key=lambda pair: (pair[1].milliseconds > most, -pair[1].score))

    def _fine_tuned(self, model: Published, frozen: Route, is_first: bool) -> None:
        def plan() -> Keys:
            if not self.has_raw_text:
                return self._length(model.size, self._left)
            is_promising = frozen.score + _GAIN_OF_FINE_TUNING >= self._routes[LINEAR].score
            if is_first and is_promising:
                return self._length(model.size, _LEADER_SHARE * self._left)
            if self._fine_tuning_seconds(model.size)[1] > _FOLLOWER_SHARE * self._left:
                raise NotTried(
                    f"its frozen head is {'behind another' if is_promising else 'far behind the linear'} model"
                )
            return {}

        def make(keys: Keys, place: Path) -> Path:
            return self._trained(self.splits.recipe, self._start_of(model) | keys, place, model.size)

        kind = "trimmed" if self.journal.state.decisions[f"trim {model.name}"] else "fine-tuned"
        self._attempt(f"{kind} {model.name}", plan, make)

    def _continued(self, model: Published) -> None:
        size = model.size

        def plan() -> Keys:
            characters = min(_FEWEST_CONTINUED_TOKENS / size.tokens_a_character, self.text.size)
            fine_tuning, share = self._fine_tuning_seconds(size)[1], _CONTINUING_SHARE * self._left
            _require(self.machine.training(size, characters, 0) + size.overhead + fine_tuning, share)
            return self._pretraining("language-transfer", size, share - fine_tuning)

        def make(keys: Keys, place: Path) -> Path:
            start = self._start_of(model)
            keys = {**start, **keys, "max_seq_len": min(model.longest_input or 128, 128), "global_train_batch_size": 32}
            continued = self._pretrained("language-transfer", keys, start["load_path"], place)
            return self._trained(self.splits.recipe, start | {"load_path": continued}, place, size)

        self._attempt(f"continued {model.name}", plan, make)

    def _tiny_encoder(self) -> Path:
        """Returns the run that has pre-trained `encoder-tiny` on the raw text."""
        place = self.folder / "routes" / "from-scratch"
        letters = len({*self.text.first.read_text("utf-8")})
        vocabulary = min(max(self.text.size // 1000, 1000), 8000) + 2 * letters
        flags = {"dataset": self.text.first, "out": place / "tokenizer", "vocab_size": vocabulary}
        tokenizer = self.steps.run_command("tokenizer", [], flags, place / "tokenizer" / "tokenizer.json")
        return self._pretrained("encoder-tiny", self.journal.state.decisions["from scratch"], tokenizer, place)

    def _from_scratch(self) -> Route | None:
        def plan() -> Keys:
            has_teacher = max(self._routes.values(), key=lambda route: route.score).name != LINEAR
            share = _PRETRAINING_SHARES[has_teacher] * self._left
            _require(self.machine.training(TINY, _FEWEST_STEPS * _TOKENS_A_STEP / TINY.tokens_a_character, 0), share)
            _require(self._fine_tuning_seconds(TINY)[0] + 2 * TINY.overhead, self._left - share)
            return self._pretraining("encoder-tiny", TINY, share)

        def make(_: Keys, place: Path) -> Path:
            start = {"load_path": self._tiny_encoder()}
            length = self.journal.decided("fine-tuning from scratch", lambda: self._length(TINY, 0.6 * self._left))
            return self._trained(self.splits.recipe, start | length, place, TINY)

        if not (route := self._attempt("from scratch", plan, make)):
            self._leave_out("student", "it starts from the encoder from scratch")
        return route

    def _student(self) -> None:
        train = self.splits.train
        teachers = (route for name, route in self._routes.items() if name != LINEAR and not name.startswith("student"))
        teacher = max(teachers, key=lambda route: route.score)

        def plan() -> Keys:
            if len(train.sheet.columns.texts) == 2:
                raise NotTried("raw text has no pairs for a teacher to label")
            share, characters = self._left - 2 * self._ending(TINY), train.characters / len(train)
            teaching = teacher.seconds_a_character * characters
            if self.machine.device == "gpu":
                teaching /= 20  # It was timed on the CPU.
            learning = self.machine.training(TINY, characters, self._steps(1000) / 1000)
            fewest, most = _STUDENT_EPOCHS
            _require(_FEWEST_ROWS * teaching + fewest * learning * (_FEWEST_ROWS + len(train)), share)
            fitting = min(
                _TEACHER_SHARE * share / teaching,
                (share - fewest * learning * len(train)) / (teaching + fewest * learning),
            )
            rows = max(int(min(fitting, self.text.size / characters, _MOST_TAUGHT_ROWS)), _FEWEST_ROWS)
            is_ample = rows * teaching + most * learning * (rows + len(train)) <= 0.8 * share
            return {"task.unlabelled_rows": rows, "max_duration": f"{most}ep" if is_ample else f"{share:.0f}s"}

        def make(keys: Keys, place: Path) -> Path:
            sources = {"task.teacher": self.folder / teacher.export, "task.unlabelled": self.text.folder}
            keys = {"load_path": self._tiny_encoder(), **sources, **keys}
            return self._trained(f"distilled-{self.splits.recipe}", keys, place, TINY)

        self._attempt(f"student of {teacher.name}", plan, make)
