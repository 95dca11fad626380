"""The `report` command."""

from pathlib import Path

from bert_recipes.api.options import path_texts
from bert_recipes.api.signatures import PathLike, PathLikes, command
from bert_recipes.console import say
from bert_recipes.durable import replacing, temporary_for
from bert_recipes.errors import UserError

_REPORT = "report.html"


@command
def report(runs: PathLikes, *, out: PathLike = _REPORT, png: bool | PathLike = False, overwrite: bool = False) -> Path:
    """Draws what runs did, live or ended, as one self-contained HTML page.

    Args:
        runs: Each is a save_folder. Its later phases and its cooldowns are included.
        out: The page to write, or a folder for it.
        png: Write a picture too: to this file, or else beside the page.
        overwrite: Also replace a file that is no earlier report, or that has been edited.

    Returns:
        The page's path.
    """
    page = Path(out).expanduser()
    page = page / _REPORT if page.is_dir() else page
    picture = page.with_suffix(".png") if isinstance(png, bool) else Path(png).expanduser()
    if page.suffix.lower() not in (".html", ".htm") or picture.suffix.lower() != ".png":
        raise UserError("--out must end in .html, and --png in .png.")

    from bert_recipes.reporting.checksums import is_unedited_report
    from bert_recipes.reporting.runs import load_runs

    for path in (page, picture) if png else (page,):
        if not overwrite and path.is_file() and not is_unedited_report(path):
            raise UserError(f"{path} is no earlier report, or has been edited. Name another file, or pass --overwrite.")
    loaded = load_runs(*path_texts(runs))

    from bert_recipes.reporting.charts import as_png
    from bert_recipes.reporting.page import as_html

    for run in loaded if len(loaded) > 1 else ():
        say(f"{run.colour + 1}: {run.name}")  # The page has no paths.
    _write(page, as_html(loaded).encode())
    if png:
        _write(picture, as_png(loaded))
    return page


def _write(path: Path, content: bytes) -> None:
    try:
        with replacing(path, temporary_for(path)) as file:
            file.write(content)
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be written: {getattr(error, 'strerror', error)}. Name another file.") from None
    say(f"Wrote {path}")
