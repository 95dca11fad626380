"""Reads the rows of an .xlsx file."""

from collections.abc import Iterator
from pathlib import Path

from bert_recipes.errors import UserError, suggest
from bert_recipes.readers.decoding import unreadable
from bert_recipes.readers.options import ReadOptions


def is_spreadsheet(path: Path) -> bool:
    return path.suffix.lower() == ".xlsx"


def _chosen(path: Path, names: list[str], filled: list[str], options: ReadOptions) -> str:
    if options.sheet and options.sheet not in names:
        raise UserError(f"{path} has no sheet '{options.sheet}'. {suggest(options.sheet, names, 'sheets')}")
    if not options.sheet and len(filled) > 1:
        raise UserError(f"{path} has the sheets {', '.join(filled)}. Name one with {options.setting('sheet', 'NAME')}.")
    return options.sheet or (filled or names)[0]


def spreadsheet_rows(path: Path, options: ReadOptions) -> Iterator[tuple[int, list[str]]]:
    """Yields each row's number and its cells as text, for empty rows too. A formula gives its saved value."""
    import openpyxl
    from openpyxl.utils.escape import unescape

    try:
        with path.open("rb") as file:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            for sheet in book:
                sheet.reset_dimensions()  # Some programs store too small a size, which would hide rows.
            filled = [sheet.title for sheet in book if sheet.sheet_state == "visible" and any(map(any, sheet.values))]
            for number, row in enumerate(book[_chosen(path, book.sheetnames, filled, options)].values, 1):
                yield number, ["" if cell is None else unescape(str(cell)) for cell in row]
    except UserError:
        raise
    except Exception as error:  # The archive, the XML parser and openpyxl each raise their own kinds.
        raise unreadable(path, error) from None
