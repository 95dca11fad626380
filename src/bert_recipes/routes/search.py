"""Tries the routes from the cheapest up, and gives the time to those that lead.

A head on frozen states shows within minutes which published model knows the language, and that one is fine-tuned
first. Each later route gets a share of the time that is then left, so time that one does not need passes to the next.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from bert_recipes.checkpoints.sources import open_model
from bert_recipes.console import say
from bert_recipes.encoders.loading import head_of
from bert_recipes.evaluation.baselines.labels import MOST_CHARACTERS, fit_linear
from bert_recipes.inference.replacing import replacing_export
from bert_recipes.routes.attempts import FEWEST_STEPS, TOKENS_A_STEP, Attempts, Keys, NotTried, Sized, require
from bert_recipes.routes.costs import TINY, Published, token_count
from bert_recipes.routes.hard_rows import ROWS_A_SECOND, write_hard_rows
from bert_recipes.routes.journal import LINEAR, Route
from bert_recipes.tasks.linear import LinearExport
from bert_recipes.tokenization.tokenizer import Tokenizer

LookUp = Callable[[], Published | None]  # It returns None for a model that the hub does not give.

# Shares of the whole budget.
_FROZEN_ROWS_SHARE = 0.025  # For one model to read the training rows.
_FROZEN_SHARE = 0.1  # No further default model is looked at once the heads need this.
# Shares of the time that is left.
_LEADER_SHARE = 0.5
_FOLLOWER_SHARE = 0.12
_CONTINUING_SHARE = 0.3
_PRETRAINING_SHARES = {True: 0.35, False: 0.55}  # The key says whether a published model is ahead, and will teach.
_SCRATCH_TUNING_SHARE = 0.6
_TEACHER_SHARE, _PICKING_SHARE = 0.6, 0.03  # Of the student's time.

_GAIN_OF_FINE_TUNING = 0.12  # A model whose frozen score is further behind the linear one will hardly catch up.
_MOST_LENGTHENING = 1.03  # If trimming gives the validation rows more tokens than this, it has had too little text.
_LINEAR_CHARACTERS_A_SECOND, _MOST_LINEAR_CHARACTERS = 2000, 10_000_000
_FEWEST_ROWS, _MOST_FROZEN_ROWS, _MOST_TAUGHT_ROWS = 200, 10_000, 200_000
_FEWEST_CONTINUED_TOKENS = 1e6
_CONTINUING_PASSES, _PRETRAINING_PASSES = 3, 10  # The most, over the raw text.
_STUDENT_EPOCHS = (3, 8)  # The fewest and the most.
_STUDENT_BATCH = 32
_CANDIDATES_A_ROW = 10
_SCRATCH = "from scratch"


@dataclass
class Search:
    work: Attempts
    has_raw_text: bool
    most_milliseconds: float

    def run(self, models: Mapping[str, LookUp], are_defaults: bool) -> None:
        """`models` are by their names."""
        self.work.attempt(LINEAR, None, lambda: Sized({}, 0), self._linear)
        ranked = self._ranked_by_frozen_heads(models, are_defaults)
        for place, (model, frozen) in enumerate(ranked):
            self._fine_tuned(model, frozen, is_first=not place)
        if not self.has_raw_text:
            return self.work.leave_out("continued, from scratch and student", "they need raw text, from --text")
        for model, _ in ranked[:1]:
            self._continued(model)
        self._from_scratch()
        self._student()

    def _linear(self, sized: Sized, place: Path) -> Path:
        train, affordable = self.work.splits.train, round(_LINEAR_CHARACTERS_A_SECOND * self.work.budget)
        most = min(max(affordable, MOST_CHARACTERS), _MOST_LINEAR_CHARACTERS)
        model = fit_linear(train.cells, train.as_read[1], most)
        with replacing_export(place / "export", LINEAR) as staged:
            LinearExport(model, train.metadata).write(staged)
        return place / "export"

    # From a published model.

    def _start_of(self, model: Published) -> Keys:
        """Returns the keys that start a run from the trimmed model, or from the whole one if trimming harms it."""
        work = self.work
        out, flags = work.folder / "trimmed" / model.name, {"trim": True, "dataset": work.text.first, "overwrite": True}
        trimmed = work.steps.run_command("adapt", [model.location, out], flags, out / "config.json")

        def keeps_words() -> bool:
            lengthening = token_count(Tokenizer(str(trimmed)), work.splits.validation) / model.validation_tokens
            if lengthening > _MOST_LENGTHENING:
                say(f"  Trimmed on so little text, it would need {lengthening - 1:.0%} more tokens, so it stays whole.")
            return lengthening <= _MOST_LENGTHENING

        is_trimmed = work.journal.decided(f"trim {model.name}", keeps_words)
        start: Keys = {"load_path": trimmed if is_trimmed else model.location}
        return start | ({"max_seq_len": model.longest_input} if (model.longest_input or 256) < 256 else {})

    def _ranked_by_frozen_heads(
        self, models: Mapping[str, LookUp], are_defaults: bool
    ) -> list[tuple[Published, Route]]:
        work, train = self.work, self.work.splits.train
        ranked: list[tuple[Published, Route]] = []

        def rows_and_seconds(model: Published) -> tuple[int, float]:
            a_row = work.machine.reading(model.size, train.characters / len(train))
            rows = min(max(int(_FROZEN_ROWS_SHARE * work.budget / a_row), _FEWEST_ROWS), len(train), _MOST_FROZEN_ROWS)
            return rows, rows * a_row + 2 * work.ending(model.size)

        def plan(model: Published) -> Sized:
            rows, seconds = rows_and_seconds(model)
            share = _LEADER_SHARE * work.left
            require(seconds + (work.fine_tuning_seconds(model.size)[0] if ranked else 0), share)
            return Sized({"task.fitted_rows": rows}, share)

        def make(model: Published, sized: Sized, place: Path) -> Path:
            return work.fine_tuned(f"frozen-{work.splits.recipe}", self._start_of(model), sized, place, model.size)

        for name, look_up in models.items():
            is_late = are_defaults and sum(rows_and_seconds(own)[1] for own, _ in ranked) > _FROZEN_SHARE * work.budget
            if is_late and f"frozen {name}" not in work.journal.state.decisions:
                work.leave_out(f"frozen {name}", "the models before it have used the time for frozen heads")
            elif (model := look_up()) is None:
                work.leave_out(f"frozen {name}", "the hub does not give it")
                work.has_failed = True
            elif route := work.attempt(f"frozen {name}", name, partial(plan, model), partial(make, model)):
                ranked.append((model, route))
        # Without raw text there is no student, so a model that is too slow to serve is of no use.
        most = math.inf if self.has_raw_text else self.most_milliseconds
        return sorted(ranked, key=lambda pair: (pair[1].milliseconds > most, -pair[1].score))

    def _fine_tuned(self, model: Published, frozen: Route, is_first: bool) -> None:
        work = self.work

        def plan() -> Sized:
            if not self.has_raw_text:
                return work.fine_tuning(model.size, work.left)
            is_promising = frozen.score + _GAIN_OF_FINE_TUNING >= work.journal.routes[LINEAR].score
            if is_first and is_promising:
                return work.fine_tuning(model.size, _LEADER_SHARE * work.left)
            if work.fine_tuning_seconds(model.size)[1] > _FOLLOWER_SHARE * work.left:
                behind = "behind another model's" if is_promising else "far behind the linear model"
                raise NotTried(f"its frozen head is {behind}")
            return work.fine_tuning(model.size, _FOLLOWER_SHARE * work.left)

        def make(sized: Sized, place: Path) -> Path:
            return work.fine_tuned(work.splits.recipe, self._start_of(model), sized, place, model.size)

        kind = "trimmed" if work.journal.state.decisions[f"trim {model.name}"] else "fine-tuned"
        work.attempt(f"{kind} {model.name}", model.name, plan, make)

    def _continued(self, model: Published) -> None:
        work, size, name = self.work, model.size, f"continued {model.name}"
        fine_tuning = work.fine_tuning_seconds(size)[1]

        def plan() -> Sized:
            characters = min(_FEWEST_CONTINUED_TOKENS / size.tokens_a_character, work.text.size)
            share = _CONTINUING_SHARE * work.left
            require(work.machine.training(size, characters, 0) + size.overhead + fine_tuning, share)
            return work.pretraining(size, _CONTINUING_PASSES, share - fine_tuning)

        def make(sized: Sized, place: Path) -> Path:
            start = self._start_of(model)
            keys = {**start, "max_seq_len": min(model.longest_input or 128, 128), "global_train_batch_size": 32}
            if head_of(open_model(str(start["load_path"]))).name == "fill-mask":
                keys["freeze"] = None
            start["load_path"] = work.pretrained("continued-pretraining", keys, sized, start["load_path"], place)
            tuning = work.sized(f"fine-tuning {name}", lambda: work.fine_tuning(size, _LEADER_SHARE * work.left))
            return work.fine_tuned(work.splits.recipe, start, tuning, place, size)

        work.attempt(name, model.name, plan, make)

    # From scratch.

    def _tiny_encoder(self) -> Path:
        """Returns the run that has pre-trained `encoder-tiny` on the raw text."""
        work, place = self.work, self.work.place_of(_SCRATCH)
        letters = len({*work.text.first.read_text("utf-8")})
        vocabulary = min(max(work.text.size // 1000, 1000), 8000) + 2 * letters
        flags = {"dataset": work.text.first, "out": place / "tokenizer", "vocab_size": vocabulary}
        tokenizer = work.steps.run_command("tokenizer", [], flags, place / "tokenizer" / "tokenizer.json")
        return work.pretrained("encoder-tiny", {}, Sized(*work.journal.state.decisions[_SCRATCH]), tokenizer, place)

    def _from_scratch(self) -> None:
        work = self.work

        def plan() -> Sized:
            has_teacher = max(work.journal.routes.values(), key=lambda route: route.score).name != LINEAR
            share = _PRETRAINING_SHARES[has_teacher] * work.left
            characters = FEWEST_STEPS * TOKENS_A_STEP / TINY.tokens_a_character
            require(work.machine.training(TINY, characters, FEWEST_STEPS) + TINY.overhead, share)
            require(work.fine_tuning_seconds(TINY)[0] + TINY.overhead, _SCRATCH_TUNING_SHARE * (work.left - share))
            return work.pretraining(TINY, _PRETRAINING_PASSES, share)

        def make(sized: Sized, place: Path) -> Path:
            start = {"load_path": self._tiny_encoder()}
            plan_tuning = partial(work.fine_tuning, TINY, _SCRATCH_TUNING_SHARE * work.left)
            return work.fine_tuned(
                work.splits.recipe, start, work.sized(f"fine-tuning {_SCRATCH}", plan_tuning), place, TINY
            )

        work.attempt(_SCRATCH, None, plan, make)

    def _student_size(self, teacher: Route) -> Sized:
        work, train = self.work, self.work.splits.train
        if len(train.sheet.columns.texts) == 2:
            raise NotTried("raw text has no pairs for a teacher to label")
        share, characters = (
            (0.97 - _PICKING_SHARE * train.task.labels_each_word) * work.left - 1.5 * work.ending(TINY),
            train.characters / len(train),
        )
        teaching = teacher.seconds_a_character * characters * work.machine.cpu_flops / work.machine.flops  # For a row.
        learning = work.machine.training(TINY, characters, 1 / _STUDENT_BATCH)  # For a row and an epoch.
        fewest, most = _STUDENT_EPOCHS
        require(_FEWEST_ROWS * teaching + fewest * learning * (_FEWEST_ROWS + len(train)), share)
        learnt = (share - fewest * learning * len(train)) / (teaching + fewest * learning)
        rows = min(_TEACHER_SHARE * share / teaching, learnt, work.text.size / characters, _MOST_TAUGHT_ROWS)
        is_ample = rows * teaching + most * learning * (rows + len(train)) <= 0.8 * share
        length = f"{most}ep" if is_ample else f"{share:.0f}s"
        keys = {"task.unlabelled_rows": max(int(rows), _FEWEST_ROWS), "global_train_batch_size": _STUDENT_BATCH}
        return Sized({**keys, "max_duration": length}, share)

    def _unlabelled(self, sized: Sized, place: Path) -> Path:
        """Returns the text for the teacher. Where that can tag only a small part of it, the part is picked."""
        work, train, count = self.work, self.work.splits.train, sized.keys["task.unlabelled_rows"]
        candidates = int(min(_PICKING_SHARE * sized.seconds * ROWS_A_SECOND, _CANDIDATES_A_ROW * count))
        if (
            not train.task.labels_each_word
            or min(candidates, work.text.size * len(train) / train.characters) < 2 * count
        ):
            return work.text.folder
        if not (path := place / "unlabelled.jsonl").exists():
            write_hard_rows(work.folder / work.journal.routes[LINEAR].export, work.text, train, candidates, count, path)
        return path

    def _student(self) -> None:
        work = self.work
        teachers = [route for name, route in work.journal.routes.items() if not name.startswith((LINEAR, "student"))]
        if not (teachers and f"commands of {work.place_of(_SCRATCH).name}" in work.journal.state.decisions):
            return work.leave_out("student", "it needs a teacher, and the pre-trained encoder from scratch")
        teacher = max(teachers, key=lambda route: route.score)

        def make(sized: Sized, place: Path) -> Path:
            start = {"load_path": self._tiny_encoder(), "task.teacher": work.folder / teacher.export}
            start["task.unlabelled"] = self._unlabelled(sized, place)
            return work.fine_tuned(f"distilled-{work.splits.recipe}", start, sized, place, TINY)

        work.attempt(f"student of {teacher.name}", teacher.model, partial(self._student_size, teacher), make)
