"""Scorers, which take predictions and the right answers."""
