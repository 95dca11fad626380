"""Lays out what `plan`, `doctor`, `benchmark` and `predict` return, for people."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TextIO

from bert_recipes.benchmarks import Row
from bert_recipes.console import amount, print_line

if TYPE_CHECKING:
    from bert_recipes.inference.predictor import Predictor

_DOCTORS_COLUMNS = ("case", "model", "precision", "tokens_per_second", "over_stock", "over_modernbert", "peak_mib")


def _time_span(hours: dict[str, float]) -> str:
    units = (("days", 1 / 24), ("hours", 1), ("minutes", 60), ("seconds", 3600))
    unit, factor = next((unit for unit in units if hours["low"] * unit[1] >= 2), units[-1])
    return f"{hours['low'] * factor:,.1f} to {hours['high'] * factor:,.1f} {unit}"


def _recommendation(chosen: dict[str, Any]) -> list[str]:
    best, present = chosen["vocab_size"], chosen["corpus_vocab_size"]
    vocabulary = f"A vocabulary of {best:,} suits it."
    if present and not best / 1.5 <= present <= best * 1.5:
        vocabulary += (
            f" The corpus has {present:,}: run `bert-recipes tokenizer --vocab_size {best}`, and convert again."
        )
    summary = f"Recommended: {chosen['recipe']} for {chosen['max_duration']}, with a dropout of {chosen['dropout']:g}."
    return [summary, vocabulary, "", f"  {chosen['command']}"]


def plan_table(plan: dict[str, Any]) -> str:
    disk, cost = ", ".join(f"{name} {amount(size)}" for name, size in plan["disk"].items()), plan["cost"]
    rows = {
        "parameters": f"{plan['parameters']:,}",
        "steps": f"{plan['steps']:,}",
        "real tokens": f"about {plan['tokens']:,}",
        "passes": "unknown without the data" if plan["passes"] is None else f"{plan['passes']:,.4g}",
        "microbatch": f"{plan['microbatch_size']} ({plan['largest_microbatch_size']} of a rank's batch would fit)",
        "accumulation": f"{plan['accumulation_steps']} microbatch(es) a step, on each of {plan['ranks']} rank(s)",
        "peak memory": f"about {plan['peak_memory_bytes'] / 2**30:.1f} GiB a rank, in {plan['precision']}",
        "checkpoint": f"about {amount(plan['checkpoint_bytes'])}",
        "disk to rent": f"about {amount(plan['disk_bytes'])} ({disk})",
        "time": _time_span(plan["hours"]),
        "cost": f"{cost['low']:,.2f} to {cost['high']:,.2f}" if cost else "give --price",
    }
    table = [f"  {name:<14}{value}" for name, value in rows.items()]
    assumptions = [f"  - {text}" for text in plan["assumptions"]]
    advice = _recommendation(plan["recommendation"]) if "recommendation" in plan else []
    return "\n".join([*advice, "", "Estimates:", *table, "", "They assume:", *assumptions])


def _cell(value: Any) -> str:
    if isinstance(value, dict):
        return f"{_cell(value['median'])} ({_cell(value['min'])} to {_cell(value['max'])})"
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.2f}"
    return "" if value is None else str(value)


def _measurements(rows: Sequence[Row]) -> str:
    """Aligns the columns itself, since `doctor` also runs where `tabulate` is not installed."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    table = [columns, *([_cell(row.get(name)) for name in columns] for row in rows)]
    widths = [max(len(line[index]) for line in table) for index in range(len(columns))]
    lines = ["  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip() for line in table]
    if any(isinstance(value, dict) for row in rows for value in row.values()):
        lines.append("Figures are medians over the rounds, with the lowest and the highest.")
    return "\n".join(lines)


def benchmark_table(report: dict[str, Any]) -> str:
    hardware = ", ".join(f"{name}: {value}" for name, value in report["hardware"].items())
    return f"{hardware}\n{_measurements(report['results'])}"


def check_line(check: Row) -> str:
    return f"{check['status']:<8} {check['name']}: {check['detail']}"


def doctor_table(report: dict[str, Any]) -> str:
    return _measurements([{name: row[name] for name in _DOCTORS_COLUMNS} for row in report["results"]])


@dataclass
class PredictionPrinter:
    """Prints predictions as lines of JSON while they come, or as one table at the end."""

    stream: TextIO
    as_json: bool
    _predictor: "Predictor | None" = None
    _inputs: list[tuple[str, ...]] = field(default_factory=list)
    _predictions: list[Any] = field(default_factory=list)

    def add(self, predictor: "Predictor", inputs: list[tuple[str, ...]], predictions: list[Any]) -> None:
        if not self.as_json:
            self._predictor = predictor
            self._inputs += inputs
            self._predictions += predictions
            return
        sizes = predictor.last_sizes if len(predictor.last_sizes) == len(inputs) else [(0, False)] * len(inputs)
        for texts, prediction, (_, is_cut) in zip(inputs, predictions, sizes, strict=True):
            line = {**dict(zip(predictor.input_keys, texts, strict=False)), "prediction": prediction}
            line |= {"truncated": True} if is_cut else {}
            print_line(json.dumps(line, ensure_ascii=(self.stream.encoding or "").lower() != "utf-8"), self.stream)

    def finish(self) -> None:
        from bert_recipes.inference.predictor import as_table

        if self._predictor:
            print_line(as_table(self._predictor, self._inputs, self._predictions), self.stream)
