"""Runs `bert-recipes benchmark` as `python -m bert_recipes.cli.benchmark`, in a clone that is not installed."""

from bert_recipes.cli.main import run_command

if __name__ == "__main__":
    run_command("benchmark")
