"""Reads the data of embedders and rerankers: pairs, triplets, scored pairs, and BEIR folders."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from bert_recipes.console import notice
from bert_recipes.data.inputs import Role
from bert_recipes.errors import UserError
from bert_recipes.labelled.columns import DefaultColumns, bare_name
from bert_recipes.labelled.overlap import KeyedFile, Selection, folded, key_of
from bert_recipes.labelled.rows import Row, Sheet, list_of, number_of, text_of
from bert_recipes.readers.decoding import record_lines
from bert_recipes.readers.options import ReadOptions
from bert_recipes.readers.records import json_records
from bert_recipes.readers.tables import split_line

_MOST_NEGATIVE_COLUMNS = 50
_SCORES = ("score", "similarity", "similarityscore", "label")
_VERDICTS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
PAIRS = DefaultColumns(
    texts=("query", "anchor", "question", "sentence1", "text1", "texta", "sentencea", "title"),
    seconds=(
        *("positive", "pos", "positives", "passage", "document", "answer", "context"),
        *("sentence2", "text2", "textb", "sentenceb", "text"),
    ),
    optional=(
        ("negative", "neg", "negatives", "hardnegative", "hardnegatives"),
        *((f"negative{number}",) for number in range(_MOST_NEGATIVE_COLUMNS + 1)),
        _SCORES,
    ),
)


@dataclass(frozen=True)
class Example:
    query: str
    positive: str
    negatives: list[str]


@dataclass
class Retrieval:
    """Queries that are each ranked against all documents."""

    name: str
    queries: list[str]
    documents: list[str]
    gains: list[dict[int, float]]  # For each query: its relevant documents' numbers, and how relevant they are.
    query_documents: dict[int, int] = field(default_factory=dict)  # The document that a query itself is, as in ArguAna.
    untitled: dict[int, str] = field(default_factory=dict)  # Relevant documents' texts without their titles.

    @property
    def texts(self) -> list[str]:
        return [*self.queries, *self.documents]

    @property
    def with_roles(self) -> list[tuple[str, Role | None]]:
        return [*((text, "query") for text in self.queries), *((text, "document") for text in self.documents)]

    def examples(self) -> list[Example]:
        judged = zip(self.queries, self.gains, strict=True)
        return [Example(query, self.documents[number], []) for query, gains in judged for number in gains]

    def keyed(self) -> KeyedFile:
        """A query's keys are those of its pair with each relevant document, with and without the title."""
        rows = [
            {pair_key(query, text) for n in gains for text in (self.documents[n], self.untitled.get(n)) if text}
            for query, gains in zip(self.queries, self.gains, strict=True)
        ]
        return KeyedFile(self.name, rows)

    def with_queries(self, selection: Selection) -> "Retrieval":
        """All documents stay, so that the other queries get no easier."""
        own = {new: self.query_documents[old] for new, old in enumerate(selection.kept) if old in self.query_documents}
        return replace(
            self, queries=selection.pick(self.queries), gains=selection.pick(self.gains), query_documents=own
        )


@dataclass
class ScoredPairs:
    name: str
    texts: list[str] = field(default_factory=list)  # Each pair's two, in turn.
    scores: list[float] = field(default_factory=list)

    @property
    def with_roles(self) -> list[tuple[str, Role | None]]:
        return [(text, None) for text in self.texts]


def _texts(cell: Any, where: str) -> list[str]:
    """A cell has a text or a list of them. In a CSV file, such a list is spelt with quotes."""
    is_spelt = isinstance(cell, str) and cell.strip().startswith(("['", '["', "[]"))
    items = cell if isinstance(cell, list) else list_of(cell) if is_spelt else None
    return [text for item in ([cell] if items is None else items) if (text := text_of(item, where))]


def pair_key(first: str, second: str) -> int:
    """The order does not count, since a similarity is the same both ways."""
    return key_of(*sorted([first, second], key=folded))


def keys_of_pairs(row: Row) -> list[int]:
    return [pair_key(text_of(row.texts[0], row.where), text) for text in _texts(row.texts[1], row.where)]


def _numbers(sheet: Sheet, column: int) -> list[float | None]:
    return [number_of(str(row.labels[column]).strip(), sheet.decimal_comma) for row in sheet.rows]


def _score_column(sheet: Sheet) -> int | None:
    """Returns the further column that judges each pair, and so holds no negatives, if there is one."""
    for column, name in enumerate(sheet.columns.labels):
        has_numbers = sum(number is not None for number in _numbers(sheet, column)) > len(sheet.rows) / 2
        if has_numbers or bare_name(name) in _SCORES:
            return column
    return None


def examples_of(sheet: Sheet) -> list[Example]:
    """A row with several positives gives an example for each."""
    if (column := _score_column(sheet)) is not None:
        raise UserError(
            f"{sheet.name} has scores or labels in '{sheet.columns.labels[column]}', "
            "and training takes every pair as a match. "
            "Keep only the matching pairs, without that column. Scored pairs can be the eval_file."
        )
    examples = []
    for row in sheet.rows:
        query, positives = text_of(row.texts[0], row.where), _texts(row.texts[1], row.where)
        if not (query and positives):
            raise UserError(f"{row.where} lacks its query or its positive. Add it, or remove the row.")
        negatives = [text for cell in row.labels for text in _texts(cell, row.where)]
        examples += [Example(query, positive, negatives) for positive in positives]
    return examples


def as_retrieval(name: str, examples: Sequence[Example], corpus: Sequence[str] = ()) -> Retrieval:
    documents = {text: number for number, text in enumerate(dict.fromkeys(corpus))}
    gains: dict[str, dict[int, float]] = {}
    for example in examples:
        gains.setdefault(example.query, {})[documents.setdefault(example.positive, len(documents))] = 1
        for negative in example.negatives:
            documents.setdefault(negative, len(documents))
    return Retrieval(name, [*gains], [*documents], [*gains.values()])


def evaluation_of(sheet: Sheet) -> Retrieval | ScoredPairs:
    """Without scores, each query is ranked against all the file's positives and negatives."""
    if (column := _score_column(sheet)) is None:
        return as_retrieval(sheet.name, examples_of(sheet))
    pairs = ScoredPairs(sheet.name)
    for row, score in zip(sheet.rows, _numbers(sheet, column), strict=True):
        if score is None:
            raise UserError(f"{row.where} has no number in '{sheet.columns.labels[column]}'. Mend it, or remove it.")
        pairs.texts += [text_of(text, row.where) for text in row.texts]
        pairs.scores.append(score)
    return pairs


def is_graded(sheet: Sheet) -> bool:
    return _score_column(sheet) is not None


def _grade(row: Row, column: int, sheet: Sheet) -> float:
    cell = str(row.labels[column]).strip()
    if (grade := _VERDICTS.get(cell.lower(), number_of(cell, sheet.decimal_comma))) is None:
        raise UserError(f"{row.where} has no number in '{sheet.columns.labels[column]}'. Mend it, or remove it.")
    return grade


def graded(sheet: Sheet) -> tuple[list[Example], Retrieval]:
    """Reads rows that say how relevant each is. Above 0 is relevant, and lower rows of its query are its negatives."""
    column, by_query = _score_column(sheet) or 0, defaultdict[str, dict[str, float]](dict)
    for row in sheet.rows:
        by_query[text_of(row.texts[0], row.where)][text_of(row.texts[1], row.where)] = _grade(row, column, sheet)
    examples = [
        Example(query, text, [other for other in grades if grades[other] < grade])
        for query, grades in by_query.items()
        for text, grade in grades.items()
        if grade > 0 and (grade > min(grades.values()) or len({*grades.values()}) == 1)
    ]
    if not examples:
        raise UserError(f"{sheet.name} has no row with a label above 0. Give the relevant pairs a 1.")
    data = as_retrieval(sheet.name, examples, [text for grades in by_query.values() for text in grades])
    numbers = {text: number for number, text in enumerate(data.documents)}
    data.gains = [
        {numbers[text]: grade for text, grade in by_query[query].items() if grade > 0} for query in data.queries
    ]
    return examples, data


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
        if cells[1] not in numbers:
            absent.append(line)
        elif gain > 0:
            gains.setdefault(cells[0], {})[numbers[cells[1]]] = gain
    if absent:
        problem = f"{path}, line {absent[0]}, names a document that the corpus lacks. {len(absent):,} line(s) do."
        if len(absent) > len(gains):
            raise UserError(f"{problem} Give the corpus that goes with it.")
        notice(f"{problem} They are left out.")
    if not gains:
        raise UserError(f"{path} marks no document as relevant. Give a split that does.")
    query_documents = {
        number: numbers[query]
        for number, query in enumerate(gains)
        if query in documents and documents[query].endswith(queries[query]) and numbers[query] not in gains[query]
    }
    texts, starts = [*documents.values()], [*titles.values()]
    untitled = {number: texts[number][starts[number] :] for relevant in gains.values() for number in relevant}
    return Retrieval(name, [queries[query] for query in gains], texts, [*gains.values()], query_documents, untitled)
