"""Implements `bert-recipes report`, which draws the logs of runs as one HTML page."""

from collections.abc import Sequence
from pathlib import Path

from bert_recipes.cli.messages import Parser, user_errors
from bert_recipes.console import say
from bert_recipes.durable import replacing, temporary_for
from bert_recipes.errors import UserError


def _write(path: Path, content: bytes) -> None:
    try:
        with replacing(path, temporary_for(path)) as file:
            file.write(content)
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be written: {getattr(error, 'strerror', error)}. Name another file.") from None
    say(f"Wrote {path}")


def _with_bare_png_marked(argv: Sequence[str]) -> list[str]:
    """Rewrites `--png` as `--png=` unless a .png file follows, so that argparse does not take a run for its value."""
    following = [*argv[1:], ""]
    return [
        "--png=" if word == "--png" and not following[index].lower().endswith(".png") else word
        for index, word in enumerate(argv)
    ]


def main(argv: Sequence[str], prog: str) -> None:
    parser = Parser(prog=prog, description="Draw what runs did, live or ended, as one self-contained page.")
    parser.add_argument("runs", nargs="+", metavar="run", help="a save_folder; its later phases are included")
    parser.add_argument("-o", "--out", type=Path, default=Path("report.html"), help="the default is report.html")
    parser.add_argument("--png", nargs="?", const="", metavar="FILE", help="a picture too; by default beside the page")
    with user_errors():
        args = parser.parse_intermixed_args(_with_bare_png_marked(argv))
        out = args.out.expanduser()
        page = out / "report.html" if out.is_dir() else out
        picture = Path(args.png).expanduser() if args.png else page.with_suffix(".png")
        if page.suffix.lower() not in (".html", ".htm") or picture.suffix.lower() != ".png":
            raise UserError("--out must end in .html, and --png in .png.")

        from bert_recipes.reporting.charts import as_png
        from bert_recipes.reporting.page import as_html
        from bert_recipes.reporting.runs import load_runs

        runs = load_runs(*args.runs)
        _write(page, as_html(runs).encode(errors="replace"))
        if args.png is not None:
            _write(picture, as_png(runs))
