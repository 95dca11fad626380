"""Words what a run did, for the report's table."""

import math
import statistics
from collections import Counter

from bert_recipes.reporting.runs import PROBE, Run, number, probe_keys, series

ABSENT = "-"


def _shown(value: float, form: str) -> str:
    return format(value, form) if math.isfinite(value) else ABSENT


def _state(run: Run) -> str:
    if run.failure:
        errors = [line for line in run.failure.splitlines() if line.startswith("error: ")]
        return f"failed, {errors[-1] if errors else run.failure}"
    if not run.steps:
        return "no step yet"
    seconds_left = number(run.steps[-1], "seconds_left")
    if seconds_left == 0 or run.results.get("finished"):
        return "at its last step"
    if seconds_left > 0:
        return f"running or stopped, {seconds_left / 3600:.2f} hours left"
    return ABSENT


def _slow_steps(run: Run) -> str:
    """Names a late rank only where there were several. An older log shows that only by naming one above 0."""
    slow = [line for line in run.steps if "late_cause" in line]
    is_old_with_ranks = any(line.get("late_rank") and "late_among" not in line for line in slow)
    causes: Counter[str] = Counter()
    for line in slow:
        is_one_of_several = "late_rank" in line and ("late_among" in line or is_old_with_ranks)
        causes[f"{line['late_cause']}" + (f" on rank {line['late_rank']}" if is_one_of_several else "")] += 1
    return "; ".join(f"{count:,} for {what}" for what, count in causes.most_common(5)) or "none"


def progress(run: Run) -> dict[str, str]:
    last = run.steps[-1] if run.steps else {}
    return {
        "State": _state(run),
        "Steps": _shown(number(last, "steps"), ",.0f"),
        "Real tokens": _shown(number(last, "tokens_seen"), ",.0f"),
        "Hours": _shown(number(last, "hours"), ".3g"),
        "Phases, restarts": f"{len(run.phases) + 1}, {len(run.restarts)}",
    }


def scores(run: Run) -> dict[str, str]:
    metric, evaluation = run.metric, run.evaluations[-1] if run.evaluations else {}
    form = ".2%" if metric.startswith("accuracy") else ".4f"
    rows = {
        "Last validation loss": _shown(number(evaluation, "eval_loss"), ".4f"),
        f"Last validation {metric}": _shown(number(evaluation, f"eval_{metric}"), form),
    }
    if math.isfinite(best := number(run.results, metric)):
        rows[f"Best validation {metric}"] = f"{best:{form}} at step {number(run.results, 'step'):,.0f}"
    if isinstance(test := run.results.get("test"), dict):
        rows[f"Test {metric}"] = _shown(number(test, metric), form)
    return rows


def probes(run: Run) -> dict[str, str]:
    rows = {}
    for key in probe_keys([run]):
        line = next(line for line in reversed(run.probes) if key in line)
        score, low, high = (_shown(number(line, key + end), ".3f") for end in ("", "/low", "/high"))
        rows[f"Last probe: {key.removeprefix(PROBE)}"] = score + ("" if low == ABSENT else f" ({low} to {high})")
    return rows


def speed(run: Run) -> dict[str, str]:
    def median(key: str) -> float:
        return statistics.median([value for value in series(run.steps, key) if math.isfinite(value)] or [math.nan])

    return {
        "Tokens a second, median": _shown(median("tokens_per_second"), ",.0f"),
        "FLOP utilisation, median": _shown(median("mfu"), ".0%"),
        "Padding share, median": _shown(median("padding_share"), ".0%"),
        "Slow steps": _slow_steps(run),
    }
