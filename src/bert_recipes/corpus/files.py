"""Local files to documents: plain text, WikiExtractor output and JSON Lines, each also gzipped."""

import codecs
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bert_recipes.errors import UserError, first_line

_KINDS = {".txt": "text", ".jsonl": "json", ".ndjson": "json", ".json": "json"}
_MARKS = {  # UTF-32's little-endian mark begins with UTF-16's, so it comes first.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
# A byte that did not decode, or the NULs of UTF-16 text that has no byte-order mark.
_UNDECODED = re.compile("[\ud800-\udfff]|\x00[^\x00]\x00[^\x00]\x00")
_SURROGATE = re.compile("[\ud800-\udfff]")
_WIKI_START = re.compile(r"<doc( [^\n]*)?>")
_SNIFFED_LINES = 2000
_LONGEST_USUAL_BLOCK = 200  # Lines. Where blank lines are rarer than that, they are strays and not separators.
LAYOUTS = {
    "line": "a document per line",
    "block": "a document per block between blank lines",
    "file": "one document",
    "wiki": "WikiExtractor output, a document per article",
}


@dataclass(frozen=True)
class ReadOptions:
    documents: str = "auto"
    text_column: str = "text"
    encoding: str = "utf-8"


def file_kind(path: Path) -> str | None:
    """`text` or `json`, or None for a file that is not read."""
    name = path.name.lower().removesuffix(".gz")
    return "text" if re.fullmatch(r"wiki_\d+", name) else _KINDS.get(Path(name).suffix)


def describe(path: Path, options: ReadOptions) -> str:
    return "JSON Lines" if file_kind(path) == "json" else LAYOUTS[_layout(path, options)]


def read_documents(path: Path, options: ReadOptions) -> Iterator[str]:
    if file_kind(path) == "json":
        yield from _json_documents(path, options)
        return
    layout, lines = _layout(path, options), _lines(path, options)
    if layout == "line":
        yield from filter(None, lines)
    elif layout == "file":
        yield "\n".join(lines).strip()
    elif layout == "block":
        yield from ("\n".join(block) for filled, block in itertools.groupby(lines, bool) if filled)
    else:
        yield from _articles(lines)


def text_of(row: Any, column: str, where: str) -> str:
    """The text in a JSON object or a data set's row. A null counts as an empty document."""
    if not isinstance(row, dict):
        raise UserError(f'{where} is not a JSON object. Each line must look like {{"{column}": "..."}}.')
    name = column if column in row else next((name for name in row if name.strip().lower() == column.lower()), None)
    if name is None:
        raise UserError(f"{where} has no '{column}', only {', '.join(row)}. Name the right one with --text_column.")
    if not isinstance(row[name], str | None):
        raise UserError(f"{where}: '{name}' holds {type(row[name]).__name__}, not text. See --text_column.")
    text = row[name] or ""
    # JSON can escape half of a surrogate pair, which is no character and cannot be stored.
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def _lines(path: Path, options: ReadOptions) -> Iterator[str]:
    """Each line without the white space around it."""
    number = 0
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as raw:
            start = raw.peek(4)
            encoding = next((name for mark, name in _MARKS.items() if start.startswith(mark)), options.encoding)
            for number, line in enumerate(io.TextIOWrapper(raw, encoding, "surrogateescape"), 1):
                if ("\0" in line or not line.isascii()) and _UNDECODED.search(line):
                    raise UserError(
                        f"{path}, line {number}, is not {encoding} text. "
                        "Name the files' encoding, as in --encoding cp1252 or --encoding utf-16-le."
                    )
                # Files that were joined end to end have byte-order marks in the middle too.
                yield line.lstrip("\ufeff").strip()
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise UserError(
            f"{path} cannot be read after line {number}: {first_line(error)}. Replace the file, or leave it out."
        ) from None


def _layout(path: Path, options: ReadOptions) -> str:
    sample = list(itertools.islice(itertools.dropwhile(lambda line: not line, _lines(path, options)), _SNIFFED_LINES))
    if any(_WIKI_START.fullmatch(line) for line in sample):
        return "wiki"
    if options.documents != "auto":
        return options.documents
    blocks = sum(filled for filled, _ in itertools.groupby(sample, bool))
    return "block" if blocks > 1 and len(sample) / blocks <= _LONGEST_USUAL_BLOCK else "line"


def _articles(lines: Iterable[str]) -> Iterator[str]:
    for is_tag, part in itertools.groupby(lines, lambda line: line == "</doc>" or bool(_WIKI_START.fullmatch(line))):
        if not is_tag and (article := "\n".join(filter(None, part))):
            yield article


def _json_documents(path: Path, options: ReadOptions) -> Iterator[str]:
    for number, line in enumerate(_lines(path, options), 1):
        if line:
            where = f"{path}, line {number},"
            if line[0] == "[":
                raise UserError(f"{where} starts a JSON array. Write one object a line, as `jq -c '.[]'` does.")
            try:
                row = json.loads(line, strict=False)
            except json.JSONDecodeError as error:
                raise UserError(f"{where} is not JSON ({error.msg}). Each line must be one whole object.") from None
            yield text_of(row, options.text_column, where)
