"""The interface for scoring a model, the scores that need no task, and their intervals."""
