"""Recipes: YAML and overrides in, frozen dataclasses out. Nothing here imports torch."""
