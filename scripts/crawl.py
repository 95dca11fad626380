"""Builds a crawl with known faults out of good documents, and counts what a cleaning has left of both."""

import base64
import random
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from bert_recipes.tokenization.word_breaks import UNSPACED

SITES = 20
_PAGES_A_GOOD_DOCUMENT = {"exact copy": 0.15, "near-copy": 0.45, "foreign document": 0.1, "broken document": 0.09}
_SHARE_WITH = {"foreign paragraph": 0.04, "test sentence": 0.08, "address": 0.08}
_COPIES_OF_ONE = 40


def _units(text: str) -> list[str]:
    """Words with their spaces, or the characters of a script that has none."""
    return re.findall(rf"{UNSPACED.pattern}{{1,2}}\s*|\S+\s*", text)


def _shingles(text: str) -> set[int]:
    units = [unit.strip() for unit in _units(text)]
    return {hash((*units[start : start + 6],)) for start in range(len(units) - 5)}


@dataclass
class Crawl:
    good: Sequence[str]
    pages: list[str] = field(default_factory=list)
    copies: Counter[str] = field(default_factory=Counter)
    planted: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # A piece of each, by its kind.


class _Sites:
    def __init__(self, rng: random.Random, words: Sequence[str]) -> None:
        def phrase(count: int) -> str:
            return "".join(rng.choices(words, k=count)).strip()

        banners = [f"{phrase(30)}." for _ in range(3)]
        self._rng = rng
        self._sites = [
            (
                [" | ".join(phrase(1) for _ in range(7)), *(phrase(2) for _ in range(rng.randint(0, 6)))],
                rng.choice(banners),
                [phrase(4), f"© {phrase(9)}"],
                phrase(2),
            )
            for _ in range(SITES)
        ]

    def page(self, body: str, crawl: Crawl | None = None) -> str:
        rng = self._rng
        menu, banner, footer, label = rng.choice(self._sites)
        date = f"{label} {rng.randint(1, 28)}.{rng.randint(1, 12)}.{rng.randint(2005, 2025)}"
        if crawl:
            crawl.planted["repeated line"] += [f"\n{line}\n" for line in (*menu, banner, date, *footer)]
        return "\n".join([*menu, banner, date, body, *footer])


def _edited(text: str, rng: random.Random, words: Sequence[str]) -> str:
    """Changes 1% to 5% of the words, and cuts a fifth off every third copy."""
    units, share = _units(text), rng.uniform(0.01, 0.05)
    for place in rng.sample(range(len(units)), max(round(share * len(units)), 1)):
        units[place] = rng.choice(words).strip() + units[place][len(units[place].rstrip()) :]
    return "".join(units[: round(len(units) * rng.choice([1, 1, 0.8]))]).strip()


def _broken(text: str, rng: random.Random) -> str:
    lines = [line for line in text.split("\n") if line.strip()]
    misread = text.encode().decode("cp1252", "replace")
    kinds = [
        "".join(letter if rng.random() > 0.05 else "\ufffd" for letter in text),
        "\n".join(f'<div class="c{rng.randrange(10**6)}"><p>{line[:60]}</p></div>' for line in lines),
        "\n".join(" ".join(f"{rng.uniform(0, 999):.2f}" for _ in range(12)) for _ in range(20)),
        base64.encodebytes(rng.randbytes(900)).decode().strip(),
        " ".join([max(lines, key=len)[:40]] * 40),
    ]
    return rng.choice(kinds + [misread] * (len(misread) > len(text) + 3))


def _address(rng: random.Random) -> str:
    name, v4 = f"user{rng.randrange(10**6)}", ".".join(str(rng.randint(1, 223)) for _ in range(4))
    return rng.choice([f"{name}@post.example.org", v4, ":".join(f"{rng.randrange(1 << 16):x}" for _ in range(8))])


def build(good: Sequence[str], spare: Sequence[str], foreign: Sequence[str], tests: Sequence[str]) -> Crawl:
    """`spare` is more text in the language, which is planted in broken forms. `tests` are the sentences to exclude."""
    rng, crawl = random.Random(0), Crawl(good)
    words = [unit.replace("\n", "") for text in good[:200] for unit in _units(text) if unit.strip().isalpha()]
    sites, paragraphs = _Sites(rng, words), [line for text in foreign for line in text.split("\n") if len(line) > 200]
    bodies = []
    for text in good:
        lines = text.split("\n")
        for kind in (kind for kind, share in _SHARE_WITH.items() if rng.random() < share):
            piece = _address(rng) if kind == "address" else rng.choice(tests if kind == "test sentence" else paragraphs)
            place = rng.randrange(len(lines))
            lines[place] += f"\n{piece}" if kind == "foreign paragraph" else f" {piece}"
            crawl.planted[kind].append(piece)
        bodies.append("\n".join(lines))
    originals = [sites.page(body, crawl) for body in bodies]
    crawl.pages += originals
    for kind, share in _PAGES_A_GOOD_DOCUMENT.items():
        for number in range(round(share * len(good))):
            if kind == "exact copy":
                crawl.pages.append(rng.choice(originals))
            elif kind == "near-copy":
                crawl.pages.append(
                    sites.page(_edited(bodies[0] if number < _COPIES_OF_ONE else rng.choice(bodies), rng, words))
                )
            else:
                body = rng.choice(foreign) if kind == "foreign document" else _broken(rng.choice(spare), rng)
                crawl.pages.append(sites.page(body))
                crawl.planted[kind].append(max(body.split("\n"), key=len).strip())
            crawl.copies[kind] += "copy" in kind
    rng.shuffle(crawl.pages)
    return crawl


def families(crawl: Crawl, texts: Sequence[str]) -> list[int | None]:
    """Returns the good document that each text is a version of."""
    owner = {shingle: number for number, text in enumerate(crawl.good) for shingle in _shingles(text)}
    found = []
    for shingles in map(_shingles, texts):
        ((number, count),) = Counter(owner[own] for own in shingles if own in owner).most_common(1) or [(None, 0)]
        found.append(number if number is not None and count > len(_shingles(crawl.good[number])) / 5 else None)
    return found


def judged(crawl: Crawl, kept: Sequence[str]) -> dict[str, tuple[int, int]]:
    """Returns for each kind of fault, and for the good text, how many are gone and how many there were."""
    whole, numbers = "\n" + "\n".join(kept) + "\n", families(crawl, kept)
    counts = Counter(number for number in numbers if number is not None)
    results = {"copy": (crawl.copies.total() - (counts.total() - len(counts)), crawl.copies.total())}
    lines = Counter(f"\n{line}\n" for line in whole.split("\n"))
    for kind, pieces in crawl.planted.items():
        left = sum(
            min(lines[piece] if piece[0] == "\n" else whole.count(piece), count)
            for piece, count in Counter(pieces).items()
        )
        results[kind] = len(pieces) - left, len(pieces)
    results["good document"] = len(crawl.good) - len(counts), len(crawl.good)
    return results
