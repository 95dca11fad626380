"""What a task of each stage does. It reads the folders of the stages before it, and writes only files of its own."""

import itertools
import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bert_recipes.cleaning import copies, lines
from bert_recipes.cleaning.addresses import masked
from bert_recipes.cleaning.broken import fault_of
from bert_recipes.cleaning.excluded import Excluded
from bert_recipes.cleaning.languages import language_to_remove, without_foreign_paragraphs
from bert_recipes.cleaning.report import Removed, plain
from bert_recipes.cleaning.shards import ENDING, Record, records_in, save_array, writing
from bert_recipes.corpus.routing import documents_in
from bert_recipes.readers.inputs import Input

_FINAL_LEVEL = 6
_BLANK_LINES = re.compile(r"\n\s*\n")


@dataclass(frozen=True)
class Step:
    """A step that needs one document at a time. It may remove all of it, and else some passages."""

    reason: str
    fault_of: Callable[[str], str | None] = lambda text: None
    stripped: Callable[[str], tuple[str, list[str]]] = lambda text: (text, [])


@dataclass(frozen=True)
class Reader:
    """Cuts each group of inputs into shards, masks the addresses, and writes the keys of the lines."""

    groups: Sequence[Sequence[Input]]
    folder: Path
    shard_characters: int
    skipped: Sequence[str]

    def _records(self, task: int, counts: Counter[str], found: Counter[str]) -> Iterator[Record]:
        for entry in self.groups[task]:
            for file in entry.files:
                file.download_to(self.folder / "downloads" / str(task))
                for text in map(str, documents_in(file, Counter())):
                    found[entry.name] += 1
                    text = text if "addresses" in self.skipped else masked(text, counts)
                    counts.update(documents=1, characters=len(text))
                    yield {"text": text, "source": entry.name}
                file.release()

    def __call__(self, task: int) -> dict[str, Any]:
        counts, found = Counter[str](), Counter[str]()
        names: list[str] = []
        records = self._records(task, counts, found)
        for first in records:
            names.append(name := f"{task}-{len(names)}")
            keys, size = array("Q"), 0
            with writing(self.folder / f"{name}{ENDING}") as write:
                for record in itertools.chain([first], records):
                    write(record)
                    if "lines" not in self.skipped:
                        keys.frombytes(lines.keys_of(record["text"]).tobytes())
                    if (size := size + len(record["text"])) >= self.shard_characters:
                        break
            save_array(self.folder / f"{name}.npy", np.sort(np.frombuffer(keys, np.uint64)))
            counts["keys"] += len(keys)
        return {"shards": names, "counts": counts, "found": found}


@dataclass(frozen=True)
class Filter:
    """Applies the steps to a shard, and signs what is left for the search for copies."""

    shards: Sequence[Path]  # Without their endings.
    counted: Path
    counting_tasks: int
    folder: Path
    skipped: Sequence[str]
    languages: frozenset[str]
    excluded_sizes: Sequence[int]

    def _steps(self, shard: int) -> Iterator[Step]:
        if "lines" not in self.skipped:
            path = self.shards[shard]
            texts = (record["text"] for record in records_in(path.with_suffix(ENDING)))
            repeated = lines.RepeatedLines(path.with_suffix(".npy"), self.counted, self.counting_tasks, texts)
            yield Step("repeated_lines", stripped=repeated.stripped)
        if "broken" not in self.skipped:
            yield Step("broken", fault_of)
        if self.languages:
            parts = (partial(own, wanted=self.languages) for own in (language_to_remove, without_foreign_paragraphs))
            yield Step("language", *parts)  # type: ignore[arg-type]
        if self.excluded_sizes:
            excluded = Excluded(np.load(self.folder / "excluded.npy"), self.excluded_sizes)
            yield Step("excluded", stripped=excluded.stripped)

    def __call__(self, shard: int) -> dict[str, Any]:
        steps = [*self._steps(shard)]
        removed = {step.reason: Removed() for step in steps}

        def kept_texts(keep: Callable[[Record], object], remove: Callable[[Record], object]) -> Iterator[str]:
            for record in records_in(self.shards[shard].with_suffix(ENDING)):
                text, verdict = _filtered(record["text"], steps, removed)
                if verdict:
                    remove(record | verdict)
                else:
                    keep(record | {"text": text})
                    yield text

        with writing(self.folder / f"{shard}{ENDING}") as keep, writing(self.folder / f"{shard}-out{ENDING}") as remove:
            texts = kept_texts(keep, remove)
            copies.sign((text for text in texts if "copies" not in self.skipped), self.folder, shard)
        return plain(removed)


def _filtered(text: str, steps: Sequence[Step], removed: dict[str, Removed]) -> tuple[str, Record | None]:
    """Returns what is left of a document, and the reason if that is nothing."""
    for step in steps:
        detail = step.fault_of(text)
        rest, passages = ("", []) if detail else step.stripped(text)
        if not rest.strip():
            removed[step.reason].add_document(text, detail)
            return "", {"reason": step.reason} | ({"detail": detail} if detail else {})
        if passages:
            rest = _BLANK_LINES.sub("\n\n", rest).strip()
            removed[step.reason].add_passages(passages, len(text) - len(rest))
            text = rest
    return text, None


@dataclass(frozen=True)
class Writer:
    """Takes the copies out of a shard, and writes its two files as they will be published."""

    names: Sequence[str]
    filtered: Path
    paired: Path | None
    folder: Path

    def __call__(self, shard: int) -> dict[str, Any]:
        found = copies.copies_in(shard, self.filtered, self.paired) if self.paired else {}
        removed = {"exact_copy": Removed(), "near_copy": Removed()} if self.paired else {}
        counts, name = Counter[str](), f"{self.names[shard]}{ENDING}"
        with (
            writing(self.folder / "kept" / name, _FINAL_LEVEL) as keep,
            writing(self.folder / "removed" / name, _FINAL_LEVEL) as remove,
        ):
            for record in records_in(self.filtered / f"{shard}-out{ENDING}"):
                remove(record)
                counts["removed"] += 1
            for number, record in enumerate(records_in(self.filtered / f"{shard}{ENDING}")):
                record["id"] = f"{shard}-{number}"
                if number in found:
                    is_exact, original = found[number]
                    reason = "exact_copy" if is_exact else "near_copy"
                    remove(record | {"reason": reason, "copy_of": "-".join(map(str, original))})
                    removed[reason].add_document(record["text"])
                    counts["removed"] += 1
                else:
                    keep({"text": record["text"], "id": record["id"]})
                    counts.update(documents=1, characters=len(record["text"]))
        for side, count in (("kept", counts["documents"]), ("removed", counts["removed"])):
            if not count:
                (self.folder / side / name).unlink()
        return {"counts": counts, "removed": plain(removed)}
