"""Stops at labels that can be read in two ways, and names the key that chooses."""

from collections import Counter
from collections.abc import Sequence

from bert_recipes.console import notice
from bert_recipes.errors import UserError
from bert_recipes.labelled.cells import label_of, number_of
from bert_recipes.labelled.marked import Marked, all_rows
from bert_recipes.labelled.options import LabelledOptions
from bert_recipes.labelled.rows import Sheet
from bert_recipes.labelled.spans import OUTSIDE, has_entities, parse_tag

_RARE = 0.1  # Of the rows.


def check_spellings_of_numbers(options: LabelledOptions, sheets: Sequence[Sheet], is_regression: bool) -> None:
    """Codes such as 250.0 and 250.00 are two classes. In a table, 2.0 beside 2 is only how programs write a number."""
    first: dict[float | str, Marked] = {}
    for sheet, row in all_rows(sheets):
        for cell in row.labels[0] if isinstance(row.labels[0], list) else row.labels[:1]:
            label = cell.strip().removeprefix("+") if isinstance(cell, str) else ""
            number = number_of(label, sheet.decimal_comma)
            if number is None or label in (options.labels or ()) or (sheet.delimiter and is_regression):
                continue
            plain = label.removesuffix(".0").removesuffix(",0") if sheet.delimiter else label
            reading = number if is_regression else label_of(label, row.where, sheet.decimal_comma)
            other, where = first.setdefault(reading, (plain, row.where))
            if other != plain:
                raise UserError(
                    f"{row.where} has the label '{label}', and {where} has the same number spelt otherwise. "
                    "If they are two classes, list all in labels=[...]. "
                    "If not, spell them alike, or set problem_type=regression."
                )


def check_minus_one(train: list[Marked]) -> None:
    """Data sets mark a row without a label as -1, but -1, 0 and 1 are a usual scale too."""
    counts = Counter(label for label, _ in train)
    others = sorted(counts.keys() - {"-1"})
    is_scale = any(label.startswith("-") for label in others) or (
        {*others} <= {"0", "1"} and (len(others) < 2 or counts["-1"] >= _RARE * len(train))
    )
    if counts["-1"] and not is_scale:
        where = next(where for label, where in train if label == "-1")
        listed = ",".join(others) if len(others) < 10 else "..."
        raise UserError(
            f"{where} has the label -1, which may mark a row without a label. To leave the {counts['-1']:,} such "
            f"row(s) out, set labels=[{listed}]. If it is a class, set labels=[-1,{listed}]."
        )


def tags_are_entities(options: LabelledOptions, names: list[str], train: list[Marked]) -> bool:
    """`O` means "outside any entity", but some sets of parts of speech have such a tag too."""
    if options.tag_kind or not has_entities(names):
        return options.tag_kind == "entities"
    counts = Counter(label for label, _ in train)
    outside = sum(counts[name] for name in OUTSIDE)
    roles = [parse_tag(name) for name in names if name not in OUTSIDE]
    if all(roles) or any(role and role[0] == "B" and role[1] for role in roles) or outside > len(train) / 2:
        return True
    if outside < max(counts.values()):
        notice("O is not the commonest tag, so each word is scored. If the tags are entities, set tag_kind=entities.")
        return False
    raise UserError(
        f"The tags ({', '.join(names[:8])}) are entities with O between them, or classes of words such as parts of "
        "speech. For the first, set tag_kind=entities, and for the second tag_kind=words."
    )
