"""Making a tokenizer: training one on a sample of text, or importing a vocabulary."""
