"""Reads minimal pairs from files with BLiMP's or MultiBLiMP's columns."""

from pathlib import Path

from bert_recipes.errors import UserError
from bert_recipes.evaluation.pairs import Pair
from bert_recipes.labelled.cells import label_of, text_of
from bert_recipes.labelled.columns import MissingColumns, Wanted
from bert_recipes.labelled.rows import NoRows, Sheet
from bert_recipes.labelled.sources import read_file
from bert_recipes.readers.options import ReadOptions

# Each has the columns of the acceptable sentence, the unacceptable one and the paradigm, which a file may lack.
_LAYOUTS = (("sentence_good", "sentence_bad", "UID"), ("sen", "wrong_sen", "phenomenon"))


def _sheet(name: str, options: ReadOptions) -> Sheet:
    """Reads the file in the first layout that fits it."""
    wanted = ", or ".join(f"'{good}' and '{bad}'" for good, bad, _ in _LAYOUTS)
    found = ""
    for good, bad, paradigm in _LAYOUTS:
        for labels in ((paradigm,), ()):
            try:
                return read_file(name, options, Wanted(good, bad, labels, unlabelled=True))
            except MissingColumns as error:
                found = error.listed
            except NoRows:
                raise UserError(f"{name} has no pairs. Give a file with the columns {wanted}.") from None
    raise UserError(f"{name} has the columns {found}. Minimal pairs need {wanted}. Rename the columns.")


def read_pairs(name: str, options: ReadOptions | None = None) -> list[Pair]:
    """Returns a file's pairs. One that names no paradigm belongs to a paradigm with the file's name."""
    sheet = _sheet(name, options or ReadOptions())
    pairs = []
    for row in sheet.rows:
        good, bad = (text_of(text, row.where) for text in row.texts)
        if not good or not bad:
            raise UserError(f"{row.where} has an empty sentence. Fill it in, or remove the row.")
        paradigm = label_of(row.labels[0], row.where) if row.labels else ""
        pairs.append(Pair(good, bad, paradigm or Path(name).name))
    return pairs
