"""Turn text into MDS shards: `python convert_dataset.py --help`."""

from bert_recipes.cli.main import run_command

if __name__ == "__main__":
    run_command("convert")
