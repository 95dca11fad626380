"""Train: `composer main.py RECIPE [key=value ...]`, or `python main.py ...` for one process."""

from bert_recipes.cli.main import run_rank

if __name__ == "__main__":
    run_rank()
