"""Reads documents from plain text, WikiExtractor output and FASTA, however long the lines are."""

import html
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from bert_recipes.errors import UserError
from bert_recipes.readers.decoding import pieces
from bert_recipes.readers.options import ReadOptions

LONGEST_DOCUMENT = 5_000_000  # Characters. A longer text becomes several documents, so that memory stays flat.
LAYOUTS = {
    "line": "a document per line",
    "block": "a document per block between blank lines",
    "file": "one document",
    "wiki": "WikiExtractor output, a document per article",
}
_WIKI_START = re.compile(r"<doc( [^\n]*)?>")
# What WikiExtractor leaves of the markup, escaped or not. Other things in angle brackets may be the text's own.
_WIKI_MARKUP = re.compile(
    r"<(ns|parentid|revision|timestamp)>[^<\n]*</\1>|__(?:NO|FORCE)?(?:TOC|EDITSECTION)__|"
    r"</?(?:a|b|i|u|s|p|br|em|strong|sub|sup|small|big|span|div|center|font|blockquote|poem|ref|references|nowiki"
    r"|onlyinclude|includeonly|noinclude|templatestyles|section)(?:\s+[\w-]+\s*=[^<>\n]{0,500})?\s*/?>",
    re.IGNORECASE,
)
_WIKI_ESCAPE = re.compile("&(?:lt|gt|amp|quot);")
_SNIFFED_LINES = 2000
_LONGEST_USUAL_BLOCK = 200  # Lines. Where blank lines are rarer than that, they are strays and not separators.
_FEW_BLOCKS = 10


class Continuation(str):
    """A further part of a text that was too long for one document."""


def cut_point(text: str, start: int, most: int) -> int:
    """Returns where to end a part of at most `most` characters: before white space, if its second half has any."""
    if len(text) - start <= most:
        return len(text)
    for space in " \n":
        if (found := text.rfind(space, start + most // 2 + 1, start + most + 1)) > 0:
            return found
    return start + most


def parts(text: str, most: int) -> Iterator[str]:
    start = 0
    while start < len(text):
        stop = cut_point(text, start, most)
        yield Continuation(text[start:stop]) if start else text if stop == len(text) else text[:stop]
        start = stop


def _lines(path: Path, options: ReadOptions) -> Iterator[str]:
    """Yields each line without the white space around it, and an overlong one in parts."""
    line = ""
    kind = str
    for piece in pieces(path, options):
        line += piece
        while (stop := cut_point(line, 0, LONGEST_DOCUMENT)) < len(line):
            yield kind(line[:stop].strip())
            line = line[stop:]
            kind = Continuation
        if line.endswith("\n"):
            yield kind(line.strip())
            line = ""
            kind = str
    if line:
        yield kind(line.strip())


def _joined(lines: Iterable[str], between: str = "\n") -> Iterator[str]:
    held: list[str] = []
    size = 0
    kind = str
    for line in lines:
        if held and size + len(line) > LONGEST_DOCUMENT:
            yield kind(between.join(held).strip())
            held = []
            size = 0
            kind = Continuation
        held.append(line)
        size += len(line) + 1
    if held:
        yield kind(between.join(held).strip())


def layout_of(path: Path, options: ReadOptions) -> str:
    """Returns the file's layout, a key of `LAYOUTS`. WikiExtractor output is recognised whatever is stated."""
    filled = []
    size = 0
    for line in itertools.dropwhile(lambda line: not line, _lines(path, options)):
        if _WIKI_START.fullmatch(line):
            return "wiki"
        filled.append(bool(line))
        if len(filled) == _SNIFFED_LINES or (size := size + len(line)) > LONGEST_DOCUMENT:
            break
    if options.documents != "auto":
        return options.documents
    blocks = sum(is_text for is_text, _ in itertools.groupby(filled))
    if blocks < 2 or len(filled) / blocks > _LONGEST_USUAL_BLOCK:
        return "line"
    if blocks < _FEW_BLOCKS and sum(filled) > 4 * blocks**2:  # The fewer the blocks, the less they prove.
        raise UserError(
            f"{path} begins with {sum(filled):,} documents and a stray blank line or so, or with {blocks} documents "
            "between blank lines. For the first, pass --documents line, and for the second --documents block."
        )
    return "block"


def _is_wiki_tag(line: str) -> bool:
    return line == "</doc>" or bool(_WIKI_START.fullmatch(line))


def without_markup(text: str) -> str:
    if "<" not in text and "&" not in text and "__" not in text:  # Many times faster than the patterns.
        return text.strip()
    text = _WIKI_ESCAPE.sub(lambda escape: html.unescape(escape[0]), text)
    return _WIKI_MARKUP.sub(lambda tag: " " if "br" in tag[0][:4].lower() else "", text).strip()


def read_plain(path: Path, options: ReadOptions) -> Iterator[str]:
    layout = layout_of(path, options)
    lines = _lines(path, options)
    if layout == "line":
        yield from filter(None, lines)
    elif layout == "file":
        yield from _joined(lines)
    elif layout == "block":
        for is_text, block in itertools.groupby(lines, bool):
            yield from _joined(block) if is_text else ()
    else:
        for is_tag, article in itertools.groupby(lines, _is_wiki_tag):
            yield from () if is_tag else _joined(filter(None, map(without_markup, article)))


def read_fasta(path: Path, options: ReadOptions) -> Iterator[str]:
    """Yields each record's sequence, without its name and its line breaks."""
    lines = (line for line in _lines(path, options) if line and not line.startswith(";"))
    for number, (is_name, record) in enumerate(itertools.groupby(lines, lambda line: line.startswith(">"))):
        if number == 0 and not is_name:
            raise UserError(f"{path} is not FASTA, which begins with '>'. If it is plain text, rename it to .txt.")
        yield from () if is_name else _joined(record, between="")
