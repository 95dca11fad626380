"""Which rank made a step slow, and why. On the others its delay shows only as time in a collective."""

import statistics
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

from bert_recipes import distributed
from bert_recipes.console import notice

_SPIKE = 1.5  # Times the median step.
_LEAST_SECONDS = 0.1
_LEAST_SHARE = 0.25  # Of the step.
_FIRST_STEPS = 5  # These have no median to stand out from.
_STEPS_BETWEEN_CHECKS = 50  # A rank that is always slow makes no spike.
_PARTS = ("data", "compute", "optimizer", "checkpoint")


class Split(NamedTuple):
    """One rank's own seconds in a step, and its tokens."""

    data: float
    compute: float
    optimizer: float
    checkpoint: float
    tokens: float


def _cause(late: Split, usual: Split) -> tuple[str, float, str]:
    """Returns the part of the step with the largest delay, that delay, and an explanation."""
    part = max(_PARTS, key=lambda part: getattr(late, part) - getattr(usual, part))
    delay = getattr(late, part) - getattr(usual, part)
    tokens = f"{late.tokens:,.0f} tokens against {usual.tokens:,.0f}"
    if part == "compute" and late.tokens > 1.2 * usual.tokens:
        return "longer_batch", delay, f"its batch was longer ({tokens}). Shards converted with --pack are more even"
    words = {
        "data": "it waited for its data loader. Check its disk or network, and train_loader.num_workers",
        "compute": f"it computed more slowly ({tokens}). Check for throttling or another process on its device",
        "optimizer": "its optimizer step was slow. Check for throttling or another process on its device",
        "checkpoint": "it wrote or removed a checkpoint",
    }
    return part, delay, words[part]


def _median(splits: Iterable[Split]) -> Split:
    return Split(*map(statistics.median, zip(*splits, strict=True)))


class Stragglers:
    """Ranks compare their times only at a spike, and now and then. All see a spike alike, since Composer hands every
    rank the step time of rank 0.
    """

    def __init__(self) -> None:
        self._seconds: deque[float] = deque(maxlen=31)
        self._splits: deque[Split] = deque(maxlen=31)
        self._steps = self._found = 0

    def judge(self, step: int, seconds: float, split: Split) -> dict[str, Any]:
        """Returns what to add to the step's line in the log."""
        self._steps += 1
        if self._steps == 1:  # It pays for starting up.
            return {}
        usual = statistics.median(self._seconds or [seconds])
        is_spike = seconds > max(_SPIKE * usual, usual + _LEAST_SECONDS)
        verdict = {}
        if is_spike or self._steps <= _FIRST_STEPS or step % _STEPS_BETWEEN_CHECKS == 0:
            verdict = self._compare(step, seconds, usual if is_spike else None, distributed.all_gather(split))
        self._seconds.append(seconds)
        self._splits.append(split)
        return verdict

    def _compare(self, step: int, seconds: float, usual: float | None, splits: list[Split]) -> dict[str, Any]:
        busy = [sum(split[: len(_PARTS)]) for split in splits]
        rank = busy.index(max(busy))
        least = max(_LEAST_SECONDS, _LEAST_SHARE * seconds)
        others = [split for other, split in enumerate(splits) if other != rank]
        cause, delay, words = _cause(splits[rank], _median(others or splits))
        is_one_rank = delay > least
        if not is_one_rank and usual:
            cause, delay, words = _cause(splits[rank], _median(self._splits))
            is_one_rank = not others
        if delay <= least:
            if not usual:
                return {}
            cause = "other"
            is_one_rank = False
            words = "the time went outside the loader, the model and the optimizer"
            words += ". Check the loggers and the machine's load" + ", and the network between the ranks" * bool(others)
        is_normal = cause == "checkpoint" or (cause == "longer_batch" and not others)
        self._found += not is_normal
        if not is_normal and (self._found <= 4 or self._found.bit_count() == 1):
            who = f"Rank {rank} was {delay:.2f} s late" if is_one_rank else "No one rank was late"
            why = f"{who}: {words}" if others else words[0].upper() + words[1:]
            against = f", against a usual {usual:.2f} s" if usual else ""
            count = f" That makes {self._found:,} slow steps; metrics.jsonl has all." if self._found > 4 else ""
            notice(f"Step {step:,} took {seconds:.2f} s{against}. {why}.{count}")
        if not is_one_rank:
            return {"late_cause": cause}
        # A process that runs alone is nobody's straggler. The report tells that from the lack of `late_among`.
        return {"late_cause": cause, "late_rank": rank, **({"late_among": len(splits)} if others else {})}
