"""Recipes: YAML and overrides in, checked dataclasses out."""
