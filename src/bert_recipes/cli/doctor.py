"""Implements `bert-recipes doctor`. It needs no Composer, so this module also runs by itself."""

import contextlib
import json
import sys
from collections.abc import Sequence
from typing import Any

from bert_recipes.cli.messages import Parser, user_errors

_SHOWN_COLUMNS = ("case", "model", "precision", "tokens_per_second", "over_stock", "over_modernbert", "peak_mib")


def main(argv: Sequence[str] | None = None, prog: str | None = None) -> None:
    parser = Parser(
        prog=prog,
        description="Check this machine's card, driver and kernels, take real steps, and time them beside stock "
        "BERT and ModernBERT. The exit status is 1 if a check fails.",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--device", choices=["cpu", "gpu"], help="the default is a GPU if there is one")
    with user_errors():
        args = parser.parse_args(argv)

    from bert_recipes.benchmarks.report import print_table
    from bert_recipes.doctor.examine import examine

    progress = sys.stderr if args.json else sys.stdout

    def show(check: dict[str, Any]) -> None:
        print(f"{check['status']:<8} {check['name']}: {check['detail']}", file=progress, flush=True)

    with contextlib.redirect_stdout(sys.stderr):  # Only the report goes to stdout.
        report = examine(args.device, show)
    if args.json:
        print(json.dumps(report, indent=2))
    elif report["results"]:
        print_table([{name: row[name] for name in _SHOWN_COLUMNS} for row in report["results"]])
    if not report["ok"]:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
