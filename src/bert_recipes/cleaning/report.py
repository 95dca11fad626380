"""Counts what each step removes, keeps examples of it, and stops a step that would remove most of the text."""

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import xxhash

from bert_recipes.errors import UserError

_EXAMPLES = 3
_EXAMPLE_CHARACTERS = 110
# Each reason for a removal, in the order of the steps: its step, what it is called, and why it may take most of a text.
REASONS: dict[str, tuple[str, str, str]] = {
    "repeated_lines": ("lines", "repeated lines", "The documents may be made from one template."),
    "broken": ("broken", "broken text", "Check --encoding and --text_column."),
    "language": ("language", "other languages", "Check --language. It takes several codes."),
    "excluded": ("exclude", "overlap with --exclude", "Check that --exclude does not name the text itself."),
    "exact_copy": ("copies", "exact copies", "Check that --dataset does not have the same files several times."),
    "near_copy": ("copies", "near-copies", "The documents may be made from one template."),
}


@dataclass
class Removed:
    """What went for one reason."""

    documents: int = 0  # Whole ones.
    passages: int = 0  # Lines and sentences of other documents.
    characters: int = 0
    details: dict[str, int] = field(default_factory=dict)  # Whole documents, by their language or their fault.
    examples: list[str] = field(default_factory=list)

    def _add_examples(self, texts: Iterable[str]) -> None:
        """Keeps those with the lowest hashes, which are a random few however the work is shared."""
        distinct = {*self.examples, *(text.strip()[:_EXAMPLE_CHARACTERS] for text in texts)}
        self.examples = sorted(distinct, key=lambda text: xxhash.xxh3_64_intdigest(text.encode()))[:_EXAMPLES]

    def add_document(self, text: str, detail: str | None = None) -> None:
        self.add(Removed(1, 0, len(text), {detail: 1} if detail else {}, [text]))

    def add_passages(self, texts: Sequence[str], characters: int) -> None:
        self.add(Removed(0, len(texts), characters, {}, [*texts]))

    def add(self, other: "Removed") -> None:
        self.documents += other.documents
        self.passages += other.passages
        self.characters += other.characters
        for detail, count in other.details.items():
            self.details[detail] = self.details.get(detail, 0) + count
        self._add_examples(other.examples)


def summed(results: Iterable[dict[str, Any]]) -> dict[str, Removed]:
    """Adds up the tasks' `Removed`, which they give as plain values by reason."""
    totals: dict[str, Removed] = {}
    for result in results:
        for reason, values in result.items():
            totals.setdefault(reason, Removed()).add(Removed(**values))
    return totals


def plain(removed: dict[str, Removed]) -> dict[str, Any]:
    return {reason: dataclasses.asdict(own) for reason, own in removed.items()}


def _commonest(details: dict[str, int]) -> str:
    ranked = sorted(details.items(), key=lambda item: (-item[1], item[0]))
    return ", ".join(f"{detail} {count:,}" for detail, count in ranked[:6])


def check_most_is_left(removed: dict[str, Removed], characters: int, allowed: Collection[str]) -> None:
    """Raises if a step takes over half of what the steps before it have left of `characters`."""
    for reason, own in removed.items():
        step, title, cause = REASONS[reason]
        if own.characters > characters / 2 and step not in allowed:
            details = f" ({_commonest(own.details)})" if own.details else ""
            raise UserError(
                f"{own.characters / characters:.0%} of the text would be removed as {title}{details}, such as "
                f"{own.examples[0]!r}. {cause} If that is right, add --allow_most {step}"
                + ("." if step in ("language", "exclude") else f", or else --skip {step}.")
            )
        characters -= own.characters


def table(report: dict[str, Any]) -> str:
    """Returns the text for a report's JSON."""
    total = report["read"]["characters"]

    def row(title: str, counts: dict[str, Any]) -> str:
        passages = f"{counts['passages']:,}" if counts.get("passages") else ""
        return f"{title:<24}{counts['documents']:>12,}{passages:>12}{counts['characters'] / total:>13.1%}"

    lines = [f"{'':<24}{'documents':>12}{'passages':>12}{'of the text':>13}", row("read", report["read"])]
    for reason, own in report["removed"].items():
        lines.append(f"{row(REASONS[reason][1], own)}  {_commonest(own['details'])}".rstrip())
        lines += [f"    {example!r}" for example in own["examples"]]
    lines.append(row("kept", report["kept"]))
    if masked := report["masked"]:
        lines.append(f"Masked {masked['emails']:,} e-mail and {masked['ips']:,} IP addresses.")
    return "\n".join(lines)
