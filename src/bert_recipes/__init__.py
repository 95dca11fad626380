"""Pre-train a BERT-style encoder on your own text. The public Python API is `bert_recipes.model`."""
