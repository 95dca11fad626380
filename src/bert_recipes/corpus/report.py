"""Reports what became of each input's documents, and whether the tokenizer suits the text."""

import itertools
from collections import Counter
from collections.abc import Iterator

from bert_recipes.console import notice, say
from bert_recipes.corpus.routing import Item
from bert_recipes.errors import UserError
from bert_recipes.readers.inputs import Input
from bert_recipes.readers.plain import LONGEST_DOCUMENT
from bert_recipes.tokenization.preview import show_first
from bert_recipes.tokenization.tokenizer import Tokenizer

MOST_UNKNOWN = 0.05
TOKENS_BEFORE_JUDGING = 200_000
_MOST_UNKNOWN_IN_ONE = 0.25
_NOTEWORTHY_UNKNOWN = 0.01
_DOCUMENTS_LOOKED_AT = 20
_SKIPPED = {"short": "short ones", "duplicate": "duplicates", "tokenless": "tokenless ones"}
_OWN_TOKENIZER = "`bert-recipes tokenizer` trains one on your text"


def report_input(entry: Input, tally: Counter[str], has_tokens: bool, allow_unknown: bool) -> None:
    """Prints one input's counts. It raises if the input gave nothing, or too many unknown tokens."""

    def counted(documents: int, label: str, tokens: int) -> str:
        return f"{documents:,} {label}" + (f" ({tokens:,} tokens)" if has_tokens and tokens else "")

    tokens = sum(tally[f"{outcome} tokens"] for outcome in ("written", *_SKIPPED))
    facts = [counted(tally["read"] + tally["empty"], "documents read", 0 if tally["elsewhere"] else tokens)]
    facts += [counted(tally["written"], "written", tally["written tokens"])]
    facts += [
        counted(tally[outcome], f"{label} skipped", tally[f"{outcome} tokens"])
        for outcome, label in {"empty": "empty ones", **_SKIPPED}.items()
        if tally[outcome]
    ]
    if tally["elsewhere"]:
        facts.append(f"{tally['elsewhere']:,} left to other splits or parts")
    if tally["written tokens"]:
        facts.append(f"{tally['unknown'] / tally['written tokens']:.2%} unknown tokens")
    say(f"{entry.name} ({entry.form()}): {', '.join(facts)}")
    if tally["cuts"]:
        notice(f"{entry.name} has text of over {LONGEST_DOCUMENT:,} characters. {tally['cuts']:,} cut(s) divide it.")
    if tally["short"] + tally["tokenless"] == tally["read"] and not (entry.may_be_short and tally["short"]):
        cause = "shorter than --min_length" if tally["short"] else "without a token that the tokenizer makes"
        raise UserError(f"{entry.name} yields nothing: its documents are all {cause}. Change that, or leave it out.")
    if tally["unknown"] > max(_MOST_UNKNOWN_IN_ONE * tally["written tokens"], 100) and not allow_unknown:
        raise UserError(
            f"{tally['unknown'] / tally['written tokens']:.0%} of the tokens of {entry.name} are unknown. "
            f"Leave it out, pass --allow_unknown, or use another tokenizer: {_OWN_TOKENIZER}."
        )


def note_short_val(taken: dict[str, int]) -> None:
    notice(
        f"The source has no validation split, so val holds the {taken['val']:,} documents that were held out while "
        "train_small was filled, and the rest is not read. A later --splits train leaves these documents out."
    )


def check_unknown(tokenizer: Tokenizer, total: Counter[str], allowed: bool, is_final: bool) -> None:
    tokens = total["written tokens"]
    if not tokens or (tokens < TOKENS_BEFORE_JUDGING and not is_final):
        return
    rate = total["unknown"] / tokens
    finding = f"{rate:.1%} of {tokens:,} tokens are unknown to the tokenizer {tokenizer.name}"
    if rate > MOST_UNKNOWN and not allowed:
        raise UserError(
            f"{finding}, so it is not made for this text. {_OWN_TOKENIZER}. To go on with it, pass --allow_unknown."
        )
    if is_final and rate > _NOTEWORTHY_UNKNOWN:
        notice(f"{finding}. {_OWN_TOKENIZER}.")


def _strips_accents(tokenizer: Tokenizer, sample: str) -> bool:
    """Returns whether the tokenizer drops accents. An English one reads Turkish so, without any unknown token."""

    def beyond_ascii(text: str) -> int:
        return sum(letter.isalpha() and not letter.isascii() for letter in text)

    before = beyond_ascii(sample)
    return before > max(len(sample) / 100, 3) and beyond_ascii(tokenizer.normalized(sample)) < 0.8 * before


def with_tokenizer_check(items: Iterator[Item], tokenizer: Tokenizer) -> Iterator[Item]:
    """Yields the items, and checks each input's first ones for a tokenizer mismatch that gives no unknown token.

    It never reads ahead, so that the router's position is that of the last item yielded.
    """

    def warn_about_accents(name: str, first: list[str]) -> bool:
        """Returns whether there was anything to warn about."""
        strips = _strips_accents(tokenizer, " ".join(first))
        if strips:
            notice(f"The tokenizer {tokenizer.name} takes the accents off letters in {name}. {_OWN_TOKENIZER}.")
        return strips

    has_reported = False
    has_shown = False
    for name, of_input in itertools.groupby(items, lambda item: item.input):
        first = []
        for item in itertools.islice(of_input, _DOCUMENTS_LOOKED_AT):
            if isinstance(item.document, str):
                first.append(item.document[:2000])
                if not has_shown:
                    show_first(tokenizer, tokenizer.frame(tokenizer.encode(first)[0]))
                    has_shown = True
            elif not has_reported:
                say(f"Check that this reads as text: {tokenizer.pretrained.decode(item.document.ids[:40])}")
                has_reported = True
            yield item
        has_reported = has_reported or warn_about_accents(name, first)
        yield from of_input
