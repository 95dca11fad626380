"""From a recipe to a finished run. Read `resolve.py` first."""
