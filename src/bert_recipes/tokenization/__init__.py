"""The tokenizer, its files, its training and its import."""
