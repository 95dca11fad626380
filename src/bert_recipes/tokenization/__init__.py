"""Loads, saves, trains and imports tokenizers."""
