"""Reads the data of embedders and rerankers: pairs, triplets, and pairs with a score or a verdict."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from bert_recipes.console import notice
from bert_recipes.data.inputs import Role
from bert_recipes.errors import UserError
from bert_recipes.labelled.columns import NO_COLUMN, DefaultColumns, Records, bare_name
from bert_recipes.labelled.options import LabelledOptions
from bert_recipes.labelled.overlap import KeyedFile, Selection, folded, key_of
from bert_recipes.labelled.rows import Row, Sheet, number_of, structure_of, text_of, verdict_of

_MOST_NEGATIVE_COLUMNS = 50
_SCORES: tuple[str, ...] = (
    "score",
    "similarity",
    "similarityscore",
    "label",
    "isduplicate",
    "relevance",
    "relevant",
    "isrelevant",
)
_SCORES += ("ismatch", "isparaphrase", "isselected", "goldlabel", "relatednessscore")


def _with_selected_passages(records: Records) -> Records:
    """MS MARCO's own JSON has a query's passages in one cell, with those that answer it marked."""
    for where, record in records:
        passages = record.get("passages") if isinstance(record, dict) else None
        if isinstance(passages, dict) and {"is_selected", "passage_text"} <= passages.keys():
            passages = [dict(zip(passages, row, strict=True)) for row in zip(*passages.values(), strict=False)]
        if isinstance(passages, list) and all(isinstance(own, dict) and "is_selected" in own for own in passages):
            sides = [[own for own in passages if bool(own["is_selected"]) == side] for side in (True, False)]
            record = {**record, "positive": sides[0], "negative": sides[1]}
        yield where, record


PAIRS = DefaultColumns(
    texts=("query", "anchor", "question", "question1", "sentence1", "text1", "texta", "sentencea", "title"),
    seconds=(
        *(
            "positive",
            "pos",
            "positives",
            "positivectxs",
            "positivepassages",
            "passage",
            "document",
            "answer",
            "context",
        ),
        *("question2", "sentence2", "text2", "textb", "sentenceb", "text"),
    ),
    optional=(
        ("negative", "neg", "negatives", "hardnegative", "hardnegatives", "hardnegativectxs", "negativepassages"),
        *((f"negative{number}",) for number in range(_MOST_NEGATIVE_COLUMNS + 1)),
    ),
    scores=_SCORES,
    flattened=_with_selected_passages,
)


@dataclass(frozen=True)
class Example:
    query: str
    positive: str
    negatives: list[str]


def at_hand(gains: dict[int, float]) -> list[int]:
    """Returns those of a query's relevant documents that the corpus has."""
    return [number for number in gains if number >= 0]


@dataclass
class Retrieval:
    """Queries that are each ranked against all documents."""

    name: str
    queries: list[str]
    documents: list[str]
    gains: list[dict[int, float]]  # For each query: its relevant documents' numbers, and how relevant they are.
    # A number below 0 is of a document that the corpus lacks, which no ranking can find.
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
        return [Example(query, self.documents[number], []) for query, gains in judged for number in at_hand(gains)]

    def keyed(self) -> KeyedFile:
        """A query's keys are those of its pair with each relevant document, with and without the title."""
        rows = [
            {
                pair_key(query, text)
                for n in at_hand(gains)
                for text in (self.documents[n], self.untitled.get(n))
                if text
            }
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


def _passage(item: Any, where: str) -> str:
    """An object is its title and its text, as in BEIR."""
    if isinstance(item, dict) and (key := next((key for key in ("text", "passage_text") if key in item), None)):
        return f"{text_of(item.get('title'), where)} {text_of(item[key], where)}".strip()
    return text_of(item, where)


def _texts(cell: Any, where: str) -> list[str]:
    """A cell has a passage or a list of them. In a CSV file, such a list is spelt with quotes."""
    is_spelt = isinstance(cell, str) and cell.strip().startswith(("['", '["', "[]", "[{"))
    items = structure_of(cell) if is_spelt else cell
    return [text for item in (items if isinstance(items, list) else [items]) if (text := _passage(item, where))]


def pair_key(first: str, second: str) -> int:
    """The order does not count, since a similarity is the same both ways."""
    return key_of(*sorted([first, second], key=folded))


def keys_of_pairs(row: Row) -> list[int]:
    return [pair_key(text_of(row.texts[0], row.where), text) for text in _texts(row.texts[1], row.where)]


def _number(cell: Any, sheet: Sheet) -> float | None:
    number = number_of(str(cell).strip(), sheet.decimal_comma)
    return verdict_of(cell) if number is None else number


def _numbers(sheet: Sheet, column: int) -> list[float | None]:
    return [_number(row.labels[column], sheet) for row in sheet.rows]


def check_verdicts(sheet: Sheet, options: LabelledOptions) -> Sheet:
    """Raises if a column that is not read may say which pairs match."""
    if sheet.verdicts and not (is_graded(sheet) or options.label_column == NO_COLUMN):
        name = sheet.verdicts[0]
        raise UserError(
            f"{sheet.name} has yes or no in '{name}'. If that says which pairs match, set label_column={name}. "
            f"If all of them match, set label_column={NO_COLUMN}."
        )
    return sheet


def _score_column(sheet: Sheet) -> int | None:
    """Returns the further column that judges each pair, and so holds no negatives, if there is one."""
    for column, name in enumerate(sheet.columns.labels):
        has_numbers = sum(number is not None for number in _numbers(sheet, column)) > len(sheet.rows) / 2
        if has_numbers or bare_name(name) in _SCORES:
            return column
    return None


def has_verdicts(sheet: Sheet) -> bool:
    """Returns whether each row says yes or no. Numbers that stand for named classes may mean anything."""
    if (column := _score_column(sheet)) is None or sheet.label_names:
        return False
    return all(verdict_of(row.labels[column]) is not None for row in sheet.rows)


def examples_of(sheet: Sheet) -> list[Example]:
    """A row with several positives gives an example for each. Of rows with a verdict, only the matches do."""
    if (column := _score_column(sheet)) is not None:
        name = sheet.columns.labels[column]
        if has_verdicts(sheet):
            examples = graded(sheet)[0]
            notice(
                f"{len(examples):,} pairs of {sheet.name} match by '{name}'. The others are their queries' negatives."
            )
            return examples
        odd = next((row for row in sheet.rows if verdict_of(row.labels[column]) is None), sheet.rows[0])
        raise UserError(
            f"{odd.where} has '{odd.labels[column]}' in '{name}', and training needs to know which pairs match. "
            f"Write 1 for those and 0 for the others. If all do, set label_column={NO_COLUMN}. "
            "Scored pairs can be the eval_file."
        )
    examples, rows = [], [row for row in sheet.rows if row.texts[1] not in ([], "[]")] or sheet.rows
    if len(rows) < len(sheet.rows):
        notice(f"{len(sheet.rows) - len(rows):,} row(s) of {sheet.name} list no positive, and are left out.")
    for row in rows:
        query, positives = text_of(row.texts[0], row.where), _texts(row.texts[1], row.where)
        if not (query and positives):
            raise UserError(
                f"{row.where} lacks its query or its positive. Add it, or remove the row. "
                "For documents alone, pass task.from_documents=true."
            )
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
    if (grade := _number(row.labels[column], sheet)) is None:
        raise UserError(f"{row.where} has no number in '{sheet.columns.labels[column]}'. Mend it, or remove it.")
    return grade


def graded(sheet: Sheet) -> tuple[list[Example], Retrieval]:
    """Reads rows that say how relevant each is. Above 0 is relevant, and lower rows of its query are its negatives."""
    column, by_query = _score_column(sheet) or 0, defaultdict[str, dict[str, float]](dict)
    for row in sheet.rows:
        grades, others = by_query[text_of(row.texts[0], row.where)], row.labels[:column] + row.labels[column + 1 :]
        for text in (text for cell in others for text in _texts(cell, row.where)):
            grades.setdefault(text, 0)
        grades |= dict.fromkeys(_texts(row.texts[1], row.where), _grade(row, column, sheet))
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
