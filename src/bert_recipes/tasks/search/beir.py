"""Reads BEIR folders: a corpus, queries, and judgements of which documents are relevant."""

from pathlib import Path

from bert_recipes.console import notice
from bert_recipes.errors import UserError
from bert_recipes.labelled.rows import number_of, text_of
from bert_recipes.readers.decoding import record_lines
from bert_recipes.readers.options import ReadOptions
from bert_recipes.readers.records import json_records
from bert_recipes.readers.tables import split_line
from bert_recipes.tasks.search.data import Retrieval, at_hand


def is_beir(name: str) -> bool:
    path = Path(name).expanduser()
    return path.is_dir() or path.parent.name == "qrels"


def beir_documents(folder: Path, options: ReadOptions) -> list[str]:
    return [*_by_id(folder, "corpus", options)[0].values()]


def beir_files(name: str) -> list[Path]:
    """Returns every file that may be read for this folder, or for this split of one."""
    path = Path(name).expanduser()
    folder = path if path.is_dir() else path.parent.parent
    return sorted([*folder.glob("*.jsonl*"), *folder.glob("qrels/*.tsv")])


def _judgements_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    splits = [file for file in sorted(path.glob("qrels/*.tsv")) if file.stem != "train"]
    if len(splits) > 1:
        raise UserError(f"{path} has several splits. Name one: {' or '.join(map(str, splits))}.")
    if not splits:
        raise UserError(f"{path} is no BEIR folder, with corpus.jsonl, queries.jsonl and qrels/test.tsv. Give one.")
    return splits[0]


def _by_id(folder: Path, stem: str, options: ReadOptions) -> tuple[dict[str, str], dict[str, int]]:
    """Returns each title with its text by its id, and the length of each title."""
    if (path := next(iter(sorted(folder.glob(f"{stem}.jsonl*"))), None)) is None:
        raise UserError(f"{folder} has no {stem}.jsonl. A BEIR folder needs it.")
    texts, titles = {}, {}
    for where, record in json_records(path, options, "text"):
        if not (isinstance(record, dict) and {"_id", "text"} <= record.keys()):
            raise UserError(f'{where} must look like {{"_id": "...", "text": "..."}}. Mend it.')
        if (name := str(record["_id"])) in texts:
            raise UserError(f"{where} has the _id {name} again. Give each its own.")
        title = text_of(record.get("title"), where)
        texts[name], titles[name] = f"{title} {text_of(record['text'], where)}".strip(), len(title)
    return texts, titles


def read_beir(name: str, options: ReadOptions) -> Retrieval:
    """A document is its title and its text. Only the queries that have a relevant document are taken."""
    path = _judgements_file(Path(name).expanduser())
    (queries, _), (documents, titles) = (_by_id(path.parent.parent, stem, options) for stem in ("queries", "corpus"))
    numbers = {document: number for number, document in enumerate(documents)}
    gains: dict[str, dict[int, float]] = {}
    absent = []
    for line, text in enumerate(record_lines(path, options), 1):
        cells = split_line(text, "\t")
        gain = number_of(cells[-1]) if len(cells) == 3 else None
        if not any(cells) or (line == 1 and len(cells) == 3 and gain is None):  # That is the header.
            continue
        if gain is None or cells[0] not in queries:
            raise UserError(
                f"{path}, line {line}, must have the _id of a query, that of a document, and a score, with tabs "
                "between them. Mend it, or remove it."
            )
        if gain > 0:
            if cells[1] not in documents:
                absent.append(line)
            gains.setdefault(cells[0], {})[numbers.setdefault(cells[1], -len(absent))] = gain
    if absent:
        problem = f"{path}, line {absent[0]}, names a document that the corpus lacks. {len(absent):,} line(s) do."
        if len(absent) > sum(len(at_hand(own)) for own in gains.values()):
            raise UserError(f"{problem} Give the corpus that goes with it.")
        notice(f"{problem} They count as missed.")
    if not gains:
        raise UserError(f"{path} marks no document as relevant. Give a split that does.")
    query_documents = {
        number: numbers[query]
        for number, query in enumerate(gains)
        if query in documents and documents[query].endswith(queries[query]) and numbers[query] not in gains[query]
    }
    texts, starts = [*documents.values()], [*titles.values()]
    untitled = {number: texts[number][starts[number] :] for own in gains.values() for number in at_hand(own)}
    return Retrieval(name, [queries[query] for query in gains], texts, [*gains.values()], query_documents, untitled)
