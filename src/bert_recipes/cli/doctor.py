"""Runs `bert-recipes doctor` as `python -m bert_recipes.cli.doctor`, in a clone that is not installed."""

from bert_recipes.cli.main import run_command

if __name__ == "__main__":
    run_command("doctor")
