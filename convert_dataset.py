"""Turn text into MDS shards: `python convert_dataset.py --help`."""

from bert_recipes.cli.convert import main

if __name__ == "__main__":
    main()
