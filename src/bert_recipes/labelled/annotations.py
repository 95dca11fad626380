"""Reads the exports of fastText, spaCy, Prodigy, doccano and Label Studio as ordinary rows."""

from pathlib import Path
from typing import Any

from bert_recipes.console import notice
from bert_recipes.errors import UserError
from bert_recipes.labelled.cells import unwrap_single_labels
from bert_recipes.labelled.columns import Columns, ColumnSpec
from bert_recipes.labelled.rows import FASTTEXT, Row, Sheet
from bert_recipes.readers.decoding import record_lines
from bert_recipes.readers.options import ReadOptions

Record = tuple[str, Any]  # Its place, and its value.
_VERDICTS = ("accept", "reject", "ignore")


def is_fasttext(path: Path, options: ReadOptions) -> bool:
    first = next(filter(str.strip, record_lines(path, options)), "")
    return "\t" not in first and any(word.startswith(FASTTEXT) for word in first.split())


def read_fasttext(path: Path, options: ReadOptions, spec: ColumnSpec) -> Sheet:
    if spec.named or options.table_settings:
        raise UserError(f"{path} is in fastText's format, which has no columns. Leave out the settings for tables.")
    rows = []
    for number, line in enumerate(record_lines(path, options), 1):
        where = f"{path}, line {number},"
        labels = [word.removeprefix(FASTTEXT) for word in line.split() if word.startswith(FASTTEXT)]
        text = " ".join(word for word in line.split() if not word.startswith(FASTTEXT))
        if text and not labels and not spec.unlabelled:
            raise UserError(f"{where} has no word that begins with {FASTTEXT}. Give it a label, or remove it.")
        if text or labels:
            rows.append(Row(where, [text], [labels]))
    unwrap_single_labels(rows)
    return Sheet(str(path), "fastText", Columns(("text",), (FASTTEXT,)), rows)


def _left_out(records: list[Record], kept: list[Record], reason: str) -> list[Record]:
    if not kept:
        raise UserError(f"{records[0][0]} and all the rows after it {reason}. Give an export with finished rows.")
    if len(kept) < len(records):
        places = {where for where, _ in kept}
        first = next((where for where, _ in records if where not in places), records[0][0])
        notice(f"{len(records) - len(kept):,} row(s) {reason}, and are left out. {first} is the first.")
    return kept


def _with_single_labels(records: list[Record]) -> list[Record]:
    """Unwraps the labels if each is a list of one. These tools store a list even where one class can be chosen."""
    if all(len(row["label"]) == 1 and isinstance(row["label"][0], str | int) for _, row in records):
        return [(where, {**row, "label": row["label"][0]}) for where, row in records]
    return records


def _prodigy(records: list[Record], tagging: bool) -> list[Record]:
    accepted = [(where, row) for where, row in records if row.get("answer") == "accept"]
    records = _left_out(records, accepted, "were not accepted in Prodigy")
    if tagging and any("spans" in row for _, row in records):
        return [(where, {**row, "tokens": row.get("text"), "tags": row.get("spans", [])}) for where, row in records]
    if all(isinstance(row.get("accept"), list) for _, row in records):
        return _with_single_labels([(where, {**row, "label": row["accept"]}) for where, row in records])
    return records


def _answers_of(annotation: dict[str, Any], spec: ColumnSpec) -> list[Any]:
    """Returns an annotation's spans or classes. `label_column` chooses among several of the form's questions."""
    results = annotation["result"]
    if spec.labels:
        results = [result for result in results if result.get("from_name") == spec.labels[0]]
    results = [result for result in results if (result.get("type") == "labels") == spec.tagging and "value" in result]
    if not spec.tagging and len(names := sorted({str(result.get("from_name")) for result in results})) > 1:
        raise UserError(f"The annotations answer several questions. Set label_column to {' or '.join(names)}.")
    values = [result["value"] for result in results]
    if spec.tagging:
        return sorted(values, key=lambda value: value["start"])
    return sorted(label for value in values for label in value.get("choices") or [value["rating"]])


def _label_studio(records: list[Record], spec: ColumnSpec) -> list[Record]:
    kept = []
    for where, task in records:
        try:
            finished = (annotation for annotation in task["annotations"] if not annotation.get("was_cancelled"))
            answers = [_answers_of(annotation, spec) for annotation in finished]
        except (KeyError, TypeError, AttributeError):
            raise UserError(
                f"{where} has annotations that are no choices, ratings or text spans. Export those."
            ) from None
        if any(other != answers[0] for other in answers):
            raise UserError(f"{where} has annotations that disagree. Keep one of them.")
        if answers and (answers[0] or spec.tagging):
            kept.append((where, {**task["data"], "label": answers[0]}))
    kept = _with_single_labels(_left_out(records, kept, "have no finished annotation in Label Studio"))
    # The task's own data may have a column of the same kind, such as labels from before the annotation.
    name = spec.labels[0] if spec.labels else "ner_tags" if spec.tagging else "label"
    return [(where, {**row, name: row["label"]}) for where, row in kept]


def _is_spacy_pair(record: Any) -> bool:
    return isinstance(record, list) and [*map(type, record)] == [str, dict]


def _spacy(records: list[Record], tagging: bool) -> list[Record]:
    """Takes `[text, {"entities": ...}]`, also under `annotations` as spaCy's annotators write, and `Doc.to_json`."""
    rows = []
    for where, record in records:
        listed = record.get("annotations") if isinstance(record, dict) and "classes" in record else None
        if isinstance(listed, list):
            rows += [(f"{where} text {number},", row) for number, row in enumerate(listed, 1) if row is not None]
        else:
            rows.append((where, record))
    rows = [(where, {"text": row[0], **row[1]} if _is_spacy_pair(row) else row) for where, row in rows]
    documents = [(where, row) for where, row in rows if tagging and isinstance(row, dict) and "text" in row]
    key = next((key for key in ("ents", "spans") if any(row.get(key) for _, row in documents)), None)
    has_tags = any(name in row for _, row in documents[:1] for name in ("tags", "ner_tags", "labels", "label"))
    if key and len(documents) == len(rows) and not has_tags:
        return [(where, {**row, "tokens": row["text"], "tags": row.get(key, [])}) for where, row in documents]
    return rows or records


def from_annotation_tool(records: list[Record], spec: ColumnSpec) -> tuple[str, list[Record]]:
    """Returns the name of the JSON file's format, and its records with a plain text and label each."""
    records = records if spec.defaults else _spacy(records, spec.tagging)
    rows = [row for _, row in records]
    if spec.defaults or not all(isinstance(row, dict) for row in rows):
        return "JSON", records
    if all(isinstance(row.get("data"), dict) and isinstance(row.get("annotations"), list) for row in rows):
        tasks = [(where, row["data"]) for where, row in records]
        return "Label Studio", tasks if spec.unlabelled else _label_studio(records, spec)
    has_verdicts = sum(row.get("answer") in _VERDICTS for row in rows) > len(rows) / 2
    if has_verdicts and not spec.unlabelled and "answer" not in spec.named:
        return "Prodigy", _prodigy(records, spec.tagging)
    return "JSON", records
