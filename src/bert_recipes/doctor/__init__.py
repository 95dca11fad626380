"""Checks that a machine computes the model rightly, and how fast. It needs only torch and transformers."""
