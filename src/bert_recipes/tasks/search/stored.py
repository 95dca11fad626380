"""Keeps in a run's folder what it has ranked before training. Another machine could break ties in another way."""

import hashlib
import json
from collections.abc import Callable

from bert_recipes import distributed
from bert_recipes.errors import UserError
from bert_recipes.training.plan import Plan
from bert_recipes.training.start import Start

FILE = "rankings.json"
FORMAT_VERSION = 1

Rankings = list[list[int]]


class StoredRankings:
    def __init__(self, start: Start | None) -> None:
        self._earlier: dict[str, Rankings] = {}
        self._used: dict[str, Rankings] = {}
        if start and start.own_record and start.folder and (text := start.folder.read_text(FILE)):
            where = f"{start.folder.location}/{FILE}"
            try:
                if (stored := json.loads(text))["format_version"] > FORMAT_VERSION:
                    raise UserError(f"{where} is from a later release. Upgrade bert-recipes.")
                self._earlier = {**stored["rankings"]}
            except (ValueError, KeyError, TypeError):
                raise UserError(f"{where} is damaged. Delete it, and it is computed again.") from None

    def get(self, rank: Callable[[], Rankings], *settings: object) -> Rankings:
        """Returns rank 0's result. `settings` are all that decides it."""
        key = hashlib.sha256(ascii(settings).encode()).hexdigest()
        self._used[key] = distributed.broadcast(self._earlier.get(key) or rank())
        return self._used[key]

    def write(self, plan: Plan) -> None:
        if plan.start.folder and not plan.is_rehearsal and distributed.rank() == 0 and self._used != self._earlier:
            plan.start.folder.write_text(FILE, json.dumps({"format_version": FORMAT_VERSION, "rankings": self._used}))
