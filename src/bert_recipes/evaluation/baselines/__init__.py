"""Cheap models that need no encoder, to show what a fine-tuned one is worth. They use only NumPy and torch.

With SciPy and scikit-learn installed, transformers would import them at every start.
"""
